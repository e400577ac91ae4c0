"""Share a nightly mode's time budget out over successive nights.

A test that the budget leaves out is recorded as skipped and ``unchecked``. So it is no lost test,
and no report counts it as checked. ``turns.py`` remembers whose turn is next.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pytest_gpushard.model import Attachment, Attempt
from pytest_gpushard.support.text import listing, plural

LEFT_OUT = "the time budget is used up"
"""Why a test that has not had its turn is unchecked."""
SPENT_FIXTURE = "stress has used up a fixture that cannot be set up twice in one process"
WAITING = (LEFT_OUT, SPENT_FIXTURE)
"""A test that is unchecked for one of these reasons keeps its place in the line."""
SOURCES = Attachment("source_digests", str)
"""A digest of the test's code, by which a later night notices an edit."""


@dataclass
class Tally:
    """Sorts the verdicts of a run by whether their tests were checked."""

    checked: int = 0
    skipped: int = 0
    left_out: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    """The tests that could not be checked, each with the reason."""

    @classmethod
    def of(cls, finals: Iterable[Attempt]) -> "Tally":
        """Return the tally of these verdicts."""
        tally = cls()
        for attempt in finals:
            tally.add(attempt)
        return tally

    def add(self, attempt: Attempt) -> None:
        """Count an attempt if it is its test's verdict."""
        if not attempt.final:
            return
        if attempt.unchecked == LEFT_OUT:
            self.left_out.append(attempt.key)
        elif attempt.unchecked:
            self.not_checked[attempt.key] = attempt.unchecked
        elif attempt.outcome == "skipped":
            self.skipped += 1
        else:
            self.checked += 1

    @property
    def has_gaps(self) -> bool:
        """Whether a test that a normal run would run was not checked."""
        return bool(self.left_out or self.not_checked)

    @property
    def is_in_vain(self) -> bool:
        """Whether there were tests to check, and none was."""
        return self.has_gaps and not self.checked

    def lines(self, mode: str, limit: int) -> Iterator[str]:
        """Yield the counts, and up to ``limit`` of the tests that could not be checked."""
        counts = {
            "left out by the time budget": len(self.left_out),
            "could not be checked": len(self.not_checked),
            "skipped": self.skipped,
        }
        tests = plural(self.checked + sum(counts.values()), "test")
        rest = "".join(f", {count:,} {words}" for words, count in counts.items() if count)
        yield f"{mode} checked {self.checked:,} of {tests}{rest}"
        rows = (f"NOT CHECKED {key} - {reason}" for key, reason in self.not_checked.items())
        yield from listing(rows, limit, indent="")
