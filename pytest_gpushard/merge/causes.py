"""Group a run's failures by cause, so that every report gives each error once."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_gpushard.keys import split_key
from pytest_gpushard.model import Attempt, FileRecord, Receipt
from pytest_gpushard.support.text import plural, without_escapes

NOT_COLLECTED = "could not be collected"

_INCIDENTAL = re.compile(
    r"(?<=\bat )0x[0-9a-fA-F]+"  # An object's address.
    r"|(?<=\bid=')\d+"  # A mock's address.
    r"|(?<=^worker )\S+"  # The worker that crashed or hung.
    r"|pytest-of-[^/\\]+[/\\]pytest-\d+(?:[/\\]popen-\w+)?[/\\]\w+"  # A test's tmp_path.
)
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")


class Precedent(NamedTuple):
    """A precedent says what earlier runs show about a test that has failed."""

    kind: Literal["new", "also-fails", "known-flake"]
    text: str
    branch: str = ""
    """This is the default branch, if the store has a run of it."""
    commit: str = ""
    """This is where the test began to fail on that branch, or else where it last ran there."""


class Failed(NamedTuple):
    """This is a test that fails the run, or a file that could not be collected."""

    receipt: Receipt
    attempt: Attempt
    precedent: Precedent | None = None

    @property
    def is_file(self) -> bool:
        """Return whether this is a file that could not be collected."""
        return not split_key(self.attempt.key)[1] and self.attempt.message.startswith(NOT_COLLECTED)

    @property
    def is_known(self) -> bool:
        """Return whether the test has failed before."""
        return self.precedent is not None and self.precedent.kind != "new"


@dataclass(frozen=True)
class FailureCause:
    """A cause holds the failures that have the same error."""

    failures: tuple[Failed, ...]

    @property
    def message(self) -> str:
        """Return the first failure's message, which stands for all."""
        return self.failures[0].attempt.message

    @property
    def count(self) -> str:
        """Return how many failed, such as ``20 tests``."""
        return plural(len(self.failures), "file" if self.failures[0].is_file else "test")

    @property
    def precedent(self) -> Precedent | None:
        """Return the precedent that all the failures share, if they do."""
        first = self.failures[0].precedent
        return first if all(each.precedent == first for each in self.failures) else None

    def own_message(self, failed: Failed) -> str:
        """Return a failure's message if it says more than that of the cause, or else ""."""
        message = failed.attempt.message
        return "" if essence(message) == essence(self.message) else message


def by_cause(failures: Iterable[Failed]) -> list[FailureCause]:
    """Group the failures. Those that have failed before come last, also within a cause.

    Failures have one cause if their messages are equal, or if they come from one line of a test
    file and differ only in numbers, as when a parametrized test misses its tolerance.
    """
    by_message: defaultdict[Hashable, list[Failed]] = defaultdict(list)
    for each in _known_last(failures):
        by_message[each.attempt.outcome, essence(each.attempt.message)].append(each)
    causes: defaultdict[Hashable, list[Failed]] = defaultdict(list)
    for identity, equal in by_message.items():
        first = equal[0].attempt
        places = {(split_key(each.attempt.key)[0], each.attempt.line) for each in equal}
        if first.line and len(places) == 1:
            causes[first.outcome, without_numbers(first.message), places.pop()] += equal
        else:
            causes[identity] += equal
    return [FailureCause(tuple(_known_last(each))) for each in causes.values()]


def as_attempt(file: FileRecord) -> Attempt:
    """Return a file that could not be collected as a failed attempt, with the error's last line."""
    errors = re.findall(r"^E +(\S.*)", without_escapes(file.message), re.MULTILINE)
    message = ": ".join([NOT_COLLECTED, *errors[-1:]]).rstrip()
    return Attempt(file.path, "error", message=message, details=file.message)


def without_numbers(message: str) -> str:
    """Return a message without its numbers, and without what differs from process to process."""
    return _NUMBER.sub("#", essence(message))


def essence(message: str) -> str:
    """Return a message without what differs from process to process."""
    return _INCIDENTAL.sub("", message)


def _known_last(failures: Iterable[Failed]) -> list[Failed]:
    return sorted(failures, key=lambda each: each.is_known)
