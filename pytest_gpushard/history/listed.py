"""Which attempts of a receipt were made while a list disabled their test."""

import re

from pytest_gpushard.model import RERUN_DISABLED, Receipt

_BOUNDARY = re.compile(r"/|::|\[|$")


def listed_keys(receipt: Receipt) -> set[str]:
    """Entries that are no node ids go unnoticed in a normal run, where they only ever skip."""
    if receipt.header.group.mode == RERUN_DISABLED:
        return {attempt.key for attempt in receipt.attempts}
    keys = {attempt.key for attempt in receipt.attempts if attempt.excused}
    if entries := {each.test.rstrip("/") for each in receipt.listed if each.applies}:
        keys.update(
            attempt.key
            for attempt in receipt.attempts
            if any(attempt.key[: end.start()] in entries for end in _BOUNDARY.finditer(attempt.key))
        )
    return keys
