"""Find the tests in some receipts that are flaky, or that earlier tests made fail."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_gpushard.model import Attempt, Header, Receipt
from pytest_gpushard.support.commands import bisect_command
from pytest_gpushard.support.text import plural


class Flake(NamedTuple):
    """A flake is a test that both failed and passed, with how often it did each."""

    first_failure: Attempt
    failures: int
    passes: int

    @property
    def key(self) -> str:
        """Return the test's key."""
        return self.first_failure.key

    @property
    def may_fail_the_run(self) -> bool:
        """Return whether ``fail-on-flaky`` applies, which it does not to an allowed failure."""
        return not self.first_failure.excused


def find_flakes(attempts: Sequence[Attempt]) -> list[Flake]:
    """Return the flaky tests among ``attempts``, which must be in the order in which they ran.

    A test that never passed is broken, not flaky. ``history/failures.py`` asks the same in SQL.
    """
    failures: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        if attempt.may_be_flake:
            failures.setdefault(attempt.key, []).append(attempt)
    passes = Counter(a.key for a in attempts if a.key in failures and a.passed)
    return [Flake(each[0], len(each), passes[key]) for key, each in failures.items() if passes[key]]


def flake_line(flake: Flake, label: str = "FLAKY") -> str:
    """Return the line that reports a flaky test in the terminal."""
    tally = f"failed {flake.failures:,} of {plural(flake.failures + flake.passes, 'attempt')}"
    return f"{label} {flake.key} - {tally}, first with: {flake.first_failure.message}"


def find_polluted(
    own: Sequence[Receipt], same_run: Iterable[Receipt], other_runs: Iterable[Receipt]
) -> dict[str, str]:
    """Return the bisect command of each likely polluted test that failed in ``own``, by its key.

    Such a test failed only in used processes, and passed in a fresh one. The other receipts add
    to the evidence if they ran the same commit with the same config and tags.
    """
    failed_in: dict[str, Receipt] = {}
    for receipt in own:
        for each in receipt.attempts:
            if each.may_be_flake:
                failed_in.setdefault(each.key, receipt)
    if not failed_in:
        return {}
    # Without a commit, nothing shows that another run had the same code.
    others = [*same_run, *(each for each in other_runs if each.header.origin.commit)]
    peers = [
        each
        for each in others
        if _code(each.header) == _code(own[-1].header)
        and each.header.group.mode_rules.counts_flakes
    ]
    fresh = [r.attempts[at] for r in (*own, *peers) for at in r.fresh_positions]
    passed = {each.key for each in fresh if each.passed}
    failed = {each.key for each in fresh if each.may_be_flake}
    return {
        key: bisect_command(key, receipt.source and os.path.relpath(receipt.source))
        for key, receipt in failed_in.items()
        if key in passed and key not in failed
    }


def _code(header: Header) -> tuple[object, ...]:
    return header.group.config, header.group.tags, header.origin.commit
