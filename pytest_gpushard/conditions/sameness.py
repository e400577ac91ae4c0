"""Decide whether two attempts have failed in the same way.

A search for a polluter or a cause must follow one failure, or it would explain another.
"""

import re

from pytest_gpushard.model import Attempt

_VARYING = r"""'[^']*'|"[^"]*"|\[.*\]|\{.*\}|\(.*\)|<.*>|\S*(?:[\d/\\]|\b(?:nan|inf)\b)\S*"""
"""The parts of a message that may differ from one failure to the next: values, ids and paths."""
_WORDS = 8


def is_same_failure(failure: Attempt, other: Attempt, *, same_source: bool = True) -> bool:
    """Return whether ``other`` repeats the failure. Lines count only in the same source."""
    if not other.failed or _kind(failure) != _kind(other):
        return False
    if _kind(failure):
        return True
    is_same_place = failure.outcome == other.outcome and (
        failure.line == other.line or not same_source
    )
    return is_same_place and _gist(failure.message) == _gist(other.message)


def _kind(attempt: Attempt) -> str:
    """Return how a failure ended its process or its GPU context, or "" for an ordinary one."""
    if attempt.cause in ("poisoned", "suspected"):
        return "dead context"
    return attempt.cause if attempt.cause in ("crash", "timeout") else ""


def _gist(message: str) -> list[str]:
    """Return an error's type and its first words that do not vary. An assert's are all values."""
    if message.startswith(("assert ", "AssertionError: assert ")):
        return ["assert"]
    kind, _, rest = message.partition(":")
    return [re.sub(_VARYING, "", kind), *re.sub(_VARYING, " ", rest).split()[:_WORDS]]
