"""Hold what a merge has found: its problems, its failures by cause, and its status.

A merge fails if a test failed, a file could not be collected, or a check found a ``Problem``.
A group whose jobs the CI matrix marks as unstable cannot fail the merge.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_gpushard.code_coverage.combining import Total
from pytest_gpushard.flaky.detection import Flake
from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.merge.table import Table
from pytest_gpushard.model import Attempt, FileRecord, FileStatus, Group, Receipt, Shard
from pytest_gpushard.support.text import plural, without_escapes
from pytest_gpushard.time_spent.report import TimeSpent

_KINDS_WHERE_ALL_TESTS_RAN = (
    *("exit-status", "teardown-error", "flaky", "cut-group", "none-checked"),
    *("low-coverage", "unknown-coverage"),
)

_INCIDENTAL = re.compile(
    r"(?<=\bat )0x[0-9a-fA-F]+"  # An object's address.
    r"|(?<=\bid=')\d+"  # A mock's address.
    r"|(?<=^worker )\S+"  # The worker that crashed or hung.
    r"|pytest-of-[^/\\]+[/\\]pytest-\d+(?:[/\\]popen-\w+)?[/\\]\w+"  # A test's tmp_path.
)
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")


class Status(IntEnum):
    """A status is the result of a merge, and its value is the exit code. The highest one wins."""

    PASSED = 0
    FAILED = 1
    INCOMPLETE = 3


@dataclass(frozen=True)
class Problem:
    """A problem is one fault that a check found in the receipts."""

    kind: str
    """This is a stable name for programs, such as ``missing-shard``."""
    message: str
    cure: str
    """This tells the user how to fix it. The field's name is a key of the JSON output."""
    shards: tuple[int, ...] = ()
    tests: tuple[str, ...] = ()
    status: Status = Status.INCOMPLETE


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
    is_file: bool = False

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


@dataclass(frozen=True)
class GroupVerdict:
    """A group verdict holds the results of one group: the shards that split one suite."""

    group: Group
    table: Table
    problems: Sequence[Problem]
    unstable: bool = False
    """If True, the CI matrix allows this group to fail without failing the merge."""
    unproved: Sequence[str] = ()
    """These notes say what the receipts do not prove. They do not fail the merge."""
    polluted: Mapping[str, str] = field(default_factory=dict)
    """This maps the key of each likely polluted test to its bisect command."""
    coverage: Total | None = None
    """This is the code coverage of all shards together, if they measured it."""
    newly_skipped: Mapping[str, str] = field(default_factory=dict)
    """This maps each test that passed in the last recorded run, and now skips, to the reason."""
    precedents: Mapping[str, Precedent] = field(default_factory=dict)
    """This maps the key of a failure to what earlier runs show about it."""
    new_leaks: Collection[str] = ()
    """These tests leaked, and the history had not seen that."""
    root: Path = Path()
    """This is the rootdir in the merge's own checkout."""

    def with_problems(self, *problems: Problem) -> "GroupVerdict":
        """Return this verdict with further problems."""
        return replace(self, problems=[*self.problems, *problems])

    def with_unproved(self, limit: str) -> "GroupVerdict":
        """Return this verdict with one more thing that it does not prove."""
        return replace(self, unproved=[*self.unproved, limit])

    @property
    def shards(self) -> Sequence[Shard]:
        """Return the shards that left a receipt."""
        return self.table.shards

    @property
    def finals(self) -> list[Attempt]:
        """Return the verdict on each test."""
        return self.table.finals

    @property
    def attempts_by_shard(self) -> dict[int, Sequence[Attempt]]:
        """Return each shard's attempts, with the retries that came before the verdicts."""
        return {shard.header.shard: shard.attempts for shard in self.shards}

    @property
    def every_attempt(self) -> Iterator[Attempt]:
        """Return the attempts of all the runs that the shards' results build on."""
        return (each for shard in self.shards for run in shard.runs for each in run.attempts)

    @property
    def ran_twice(self) -> Sequence[str]:
        """Return the tests that a queue gave to a second shard, as after a lease expired."""
        return self.table.queue.ran_twice if self.table.queue else ()

    @cached_property
    def failures(self) -> list[tuple[Receipt, Attempt]]:
        """Return the verdicts that fail the job, each with its receipt."""
        return self.table.verdicts(attrgetter("fails_the_job")) if self.table.tries else []

    @cached_property
    def causes(self) -> list[FailureCause]:
        """Return the broken files and the failures, grouped by cause."""
        files = {f.path: (r, f) for r in self.table.latest for f in r.files if f.status == "error"}
        found = [Failed(r, _as_attempt(file), is_file=True) for r, file in files.values()]
        found += (Failed(*each) for each in self.failures)
        return by_cause(f._replace(precedent=self.precedents.get(f.attempt.key)) for f in found)

    @cached_property
    def leaks(self) -> list[Attempt]:
        """Return the final attempts that leaked memory."""
        return [attempt for attempt in self.finals if attempt.leaked]

    @cached_property
    def time_spent(self) -> TimeSpent:
        """Return where the workers' time went, in every attempt of the jobs."""
        return TimeSpent.of(self.table.latest, self.table.earlier)

    @cached_property
    def flakes(self) -> list[Flake]:
        """Return the tests that both failed and passed, if the history counts them too."""
        return self.table.flakes if self.group.mode_rules.counts_flakes else []

    @cached_property
    def order_dependent(self) -> set[str]:
        """Return the tests among ``flakes`` that did not fail at random, but after other tests."""
        return self.tests_of("order-dependent")

    def tests_of(self, *kinds: str) -> set[str]:
        """Return the tests that the problems of these kinds name."""
        return {test for each in self.problems if each.kind in kinds for test in each.tests}

    @cached_property
    def broken_files(self) -> list[FileRecord]:
        """Return the files that could not be collected."""
        return self.files_with("error")

    def files_with(self, status: FileStatus) -> list[FileRecord]:
        """Return the files that have this status on any shard, each once."""
        files = (file for receipt in self.table.latest for file in receipt.files)
        return list({file.path: file for file in files if file.status == status}.values())

    @property
    def outcomes(self) -> Counter[str]:
        """Count the tests by outcome. An allowed failure counts as ``excused``."""
        return Counter("excused" if a.is_excused_failure else a.outcome for a in self.finals)

    @property
    def planned(self) -> int:
        """Return the number of tests that the shards had to run."""
        return sum(len(shard.owned) for shard in self.shards)

    @property
    def is_complete(self) -> bool:
        """Return True if each selected test has one verdict, whatever its outcome."""
        return not self.broken_files and all(
            each.kind in _KINDS_WHERE_ALL_TESTS_RAN for each in self.problems
        )

    @property
    def selected_by(self) -> list[str]:
        """Return what narrowed the run to some of its tests."""
        return sorted({name for each in self.shards if each.plan for name in each.plan.selected_by})

    @cached_property
    def unaffected(self) -> list[str]:
        """Return the tests that ``select`` has left out. Every shard lists them all."""
        files = (file for receipt in self.table.latest for file in receipt.files)
        return sorted({join_key(file.path, name) for file in files for name in file.unaffected})

    @property
    def unaffected_since(self) -> str:
        """Return the commit at which the tests that were left out have passed."""
        return max((each.plan.unaffected_since for each in self.shards if each.plan), default="")

    @property
    def is_whole_suite(self) -> bool:
        """Return whether no selection narrowed the run, so that an absent test is a missing one."""
        return self.accounts_for_every_test and not self.unaffected

    @property
    def accounts_for_every_test(self) -> bool:
        """Return whether each test of the suite had to run, or else is known to be unaffected."""
        return not (self.selected_by or self.group.partial or self.group.mode_rules.selects_tests)

    def lists_all_tests_of(self, file: str) -> bool:
        """Return whether a test of this file that has no verdict here no longer exists."""
        selection = self.group.selection
        is_unfiltered = self.is_whole_suite and not selection.filters.describe()
        return is_unfiltered and self.is_complete and selection.covers(file)

    @property
    def gives_timings(self) -> bool:
        """Return whether the run shows how long the whole suite takes."""
        return self.is_complete and self.is_whole_suite and self.group.mode_rules.gives_timings

    @property
    def status(self) -> Status:
        """Return the worst status among the group's tests, files and problems."""
        failed = Status.FAILED if self.failures or self.broken_files else Status.PASSED
        return max([failed, *(problem.status for problem in self.problems)])


@dataclass(frozen=True)
class Verdict:
    """A verdict holds the results of all groups of one run."""

    groups: Sequence[GroupVerdict]
    set_aside: Sequence[Receipt]
    """These receipts were ignored, because they belong to other runs or commits."""
    problems: Sequence[Problem]
    """These are the problems that belong to no single group."""

    def checked(self, check: Callable[[GroupVerdict], GroupVerdict]) -> "Verdict":
        """Return this verdict with a check applied to each group."""
        return replace(self, groups=list(map(check, self.groups)))

    @property
    def counted_groups(self) -> list[GroupVerdict]:
        """Return the groups, except ``--lf`` runs whose tests a full run already counts."""
        full = {each.group for each in self.groups if not each.group.partial}
        return [each for each in self.groups if each.group in full or each.group.whole not in full]

    @property
    def unmatched_entries(self) -> list[str]:
        """Return the entries of the disabled lists that match no test on any shard.

        Return none if a group is incomplete, because its missing tests might match.
        """
        if any(each.status is Status.INCOMPLETE for each in self.groups):
            return []
        listed = [test for each in self.groups for r in each.table.latest for test in r.listed]
        return sorted({each.test for each in listed} - {e.test for e in listed if e.matched})

    @property
    def status(self) -> Status:
        """Return the status of the merge. Unstable groups do not affect it."""
        counted = [each.status for each in self.groups if not each.unstable]
        return max([Status.PASSED, *counted, *(each.status for each in self.problems)])


def name_shards(shards: Iterable[int]) -> str:
    """Return ``shard 3``, ``shards 1 and 3`` or ``shards 1, 2 and 3``."""
    *most, last = map(str, sorted(shards))
    return f"shards {', '.join(most)} and {last}" if most else f"shard {last}"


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


def without_numbers(message: str) -> str:
    """Return a message without its numbers, and without what differs from process to process."""
    return _NUMBER.sub("#", essence(message))


def essence(message: str) -> str:
    """Return a message without what differs from process to process."""
    return _INCIDENTAL.sub("", message)


def _as_attempt(file: FileRecord) -> Attempt:
    """Return a file that could not be collected as a failed attempt, with the error's last line."""
    errors = re.findall(r"^E +(\S.*)", without_escapes(file.message), re.MULTILINE)
    message = ": ".join(["could not be collected", *errors[-1:]]).rstrip()
    return Attempt(file.path, "error", message=message, details=file.message)


def _known_last(failures: Iterable[Failed]) -> list[Failed]:
    return sorted(failures, key=lambda each: each.is_known)
