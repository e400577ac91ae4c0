"""Build the page's rows for failures, flakes, new skips, leaks, benchmarks and disabled tests."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple

from pytest_gpushard.benchmarks.report import label
from pytest_gpushard.flaky.detection import Flake
from pytest_gpushard.flaky.ranking import RunResult
from pytest_gpushard.leaks.verdict import largest, leaked_objects
from pytest_gpushard.merge.causes import FailureCause, Precedent
from pytest_gpushard.merge.reports.terminal import replay_command, rerun_command
from pytest_gpushard.merge.verify import GroupVerdict, Verdict
from pytest_gpushard.model import Attempt, Group, ListedTest, Measurement, Receipt
from pytest_gpushard.support.text import without_escapes

_STATEMENT = re.compile(r"^(?:E +(?P<marked>.+)(?:\nE(?: .*)?$)*|(?P<bare>\S.*))", re.MULTILINE)
"""This matches a block of lines that pytest marks with ``E``, or any unindented line."""
NamedGroups = Sequence[tuple[str, GroupVerdict]]
"""Each pair holds a group's name on the page and its verdict."""


class Traceback(NamedTuple):
    """A traceback is split in three, so that the page can highlight and scroll to the error."""

    before: str
    error: str
    after: str


@dataclass(frozen=True)
class Failure:
    """This row shows one failed attempt, or a file that could not be collected."""

    group: str
    shard: int
    attempt: Attempt
    message: str
    traceback: Traceback
    rerun: str
    replay: str
    receipt_name: str
    """This names the file that the ``replay`` command reads."""
    excused: bool
    bisect: str
    """This is the bisect command if the test is likely polluted, or else empty."""
    first_message: str = ""
    """This says how the test failed before it was retried, if that was different."""
    precedent: Precedent | None = None
    cause: FailureCause | None = None
    """This is set if other failures have the same cause."""
    own_message: str = ""
    """This is the message, if it says more than that of the cause."""


@dataclass(frozen=True)
class Flaky:
    """This row shows a flaky test, with its first failure and its recent results."""

    flake: Flake
    failure: Failure
    recent: Sequence[RunResult]


@dataclass(frozen=True)
class NewSkip:
    """This row shows a test that passed in the last recorded run and now skips."""

    group: str
    key: str
    reason: str


@dataclass(frozen=True)
class Leak:
    """This row shows a test that leaked memory."""

    group: str
    shard: int
    attempt: Attempt
    is_new: bool
    objects: Sequence[str]
    """These lines say what leaked, and what holds it."""
    failure: int | None
    """This is the number of the test's row among the failures, if it has one."""


@dataclass(frozen=True)
class Benchmark:
    """This row shows one measurement."""

    group: str
    shard: int
    name: str
    measurement: Measurement

    @property
    def change(self) -> float:
        """Return the change from the baseline as a fraction: 0.1 means 10% slower."""
        baseline = self.measurement.baseline
        return self.measurement.median / baseline - 1 if baseline else 0.0


@dataclass(frozen=True)
class Disabled:
    """This row shows one entry of a disabled list, with its age in days."""

    entry: ListedTest
    days: int | None
    is_unmatched: bool

    @property
    def link(self) -> str:
        """Return the issue if it is a web address, or else "". Other schemes could run code."""
        return self.entry.issue if self.entry.issue.startswith(("https://", "http://")) else ""


def failures(groups: NamedGroups) -> list[Failure]:
    """Return a row for each failure. Allowed failures come last."""
    found = [failure for name, group in groups for failure in _failures_of(name, group)]
    return sorted(found, key=lambda each: each.excused)


def _failures_of(name: str, group: GroupVerdict) -> Iterator[Failure]:
    rows = {id(each.attempt): each for each in _failed_tests(name, group)}
    for cause in group.causes:
        for each in cause.failures:
            if each.is_file:
                row = replace(_failure(name, group, each.receipt, each.attempt), replay="")
            else:
                row = rows.pop(id(each.attempt))
            if len(cause.failures) > 1:
                row = replace(row, cause=cause, own_message=cause.own_message(each))
            yield replace(row, precedent=each.precedent)
    yield from rows.values()  # These were allowed to fail.


def _failed_tests(name: str, group: GroupVerdict) -> Iterator[Failure]:
    for receipt in group.receipts:
        firsts: dict[str, Attempt] = {}
        for each in (each for each in receipt.attempts if each.failed):
            first = firsts.setdefault(each.key, each)
            if each.final:
                failure = _failure(name, group, receipt, each)
                # The message of a crash names the worker, which is a new one each time.
                if first.message.replace(first.worker, each.worker) != each.message:
                    failure = replace(failure, first_message=without_escapes(first.message))
                yield failure


def _failure(name: str, group: GroupVerdict, receipt: Receipt, attempt: Attempt) -> Failure:
    message = without_escapes(attempt.message)
    return Failure(
        group=name,
        shard=receipt.header.shard,
        attempt=attempt,
        message=message,
        traceback=split_at_error(without_escapes(attempt.details), message),
        rerun=rerun_command(receipt, attempt.key),
        replay=replay_command(receipt, attempt.key),
        receipt_name=os.path.basename(receipt.source),
        excused=attempt.excused or group.unstable,
        bisect=group.polluted.get(attempt.key, ""),
    )


def split_at_error(text: str, message: str) -> Traceback:
    """Split ``text`` at the error that ``message`` sums up, or else at the last one marked."""
    found = None
    for match in _STATEMENT.finditer(text):
        if message.startswith((match["marked"] or match["bare"]).rstrip()):
            found = match
            break
        if match["marked"]:
            found = match
    if found is None:
        return Traceback(text, "", "")
    return Traceback(text[: found.start()], found[0], text[found.end() :])


def flakes(
    groups: NamedGroups, recent: Mapping[Group, Mapping[str, Sequence[RunResult]]]
) -> list[Flaky]:
    """Return a row for each flaky test. Those that flaked most in recent runs come first."""
    found = []
    for name, group in groups:
        by_key = {flake.key: flake for flake in group.flakes}
        history = recent.get(group.group, {})
        # The failure may be in the receipt of an earlier attempt of the job.
        for receipt in group.as_written:
            for each in receipt.attempts:
                if (flake := by_key.get(each.key)) and each is flake.first_failure:
                    failure = _failure(name, group, receipt, each)
                    found.append(Flaky(flake, failure, history.get(each.key, ())))
    return sorted(found, key=lambda each: (-each.recent.count("flake"), each.flake.key))


def new_skips(groups: NamedGroups) -> list[NewSkip]:
    """Return a row for each test that has begun to skip."""
    return [
        NewSkip(name, key, without_escapes(reason))
        for name, group in groups
        for key, reason in group.newly_skipped.items()
    ]


def leaks(groups: NamedGroups, shown: Sequence[Failure]) -> list[Leak]:
    """Return a row for each leaking test, the largest leak first. Rows link to ``shown``."""
    numbers = {(each.group, each.attempt.key): number for number, each in enumerate(shown, 1)}
    found = [
        Leak(
            name,
            receipt.header.shard,
            attempt,
            is_new=attempt.key in group.new_leaks,
            objects=leaked_objects(without_escapes(attempt.details)),
            failure=numbers.get((name, attempt.key)),
        )
        for name, group in groups
        for receipt in group.receipts
        for attempt in receipt.attempts
        if attempt.final and attempt.leaked
    ]
    return sorted(found, key=lambda each: (-largest(each.attempt.growth).size, each.attempt.key))


def benchmarks(groups: NamedGroups) -> list[Benchmark]:
    """Return a row for each measurement, the worst regression first."""
    found = [
        Benchmark(name, receipt.header.shard, label(attempt, each), each)
        for name, group in groups
        for receipt in group.receipts
        for attempt in receipt.attempts
        if attempt.final
        for each in attempt.measurements
    ]
    order = ("slower", "faster", "new", "same")
    return sorted(found, key=lambda b: (order.index(b.measurement.comparison), -abs(b.change)))


def disabled(verdict: Verdict, today: date) -> list[Disabled]:
    """Return a row for each distinct entry, the oldest first and the undated last."""
    entries: dict[tuple[str, ...], ListedTest] = {}
    for group in verdict.groups:
        for each in (entry for receipt in group.receipts for entry in receipt.listed):
            identity = (each.test, each.action, each.reason, each.issue, each.added)
            if each.applies or identity not in entries:
                entries[identity] = each
    unmatched = set(verdict.unmatched_entries)
    found = [Disabled(each, _age(each, today), each.test in unmatched) for each in entries.values()]
    return sorted(found, key=lambda each: (each.days is None, -(each.days or 0), each.entry.test))


def _age(entry: ListedTest, today: date) -> int | None:
    try:
        return max((today - date.fromisoformat(entry.added)).days, 0)
    except ValueError:
        return None
