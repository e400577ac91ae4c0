"""The rows about single tests, the most urgent first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

from pytest_gpushard.flakes.detection import Flake
from pytest_gpushard.history.ranking import RunResult
from pytest_gpushard.model import Attempt, Group, ListedTest, Measurement
from pytest_gpushard.reports.leaks import by_size, largest
from pytest_gpushard.reports.measurements import label
from pytest_gpushard.reports.verdict import NewLeaks, replay_command, rerun_command
from pytest_gpushard.verify import GroupVerdict, Verdict

NamedGroups = Sequence[tuple[str, GroupVerdict]]


@dataclass(frozen=True)
class Failure:
    group: str
    key: str
    message: str
    details: str
    rerun: str
    replay: str = ""
    notes: Sequence[str] = field(default_factory=list)
    excused: bool = False


@dataclass(frozen=True)
class Flaky:
    group: str
    flake: Flake
    recent: Sequence[RunResult]


@dataclass(frozen=True)
class Leak:
    group: str
    attempt: Attempt
    is_new: bool


@dataclass(frozen=True)
class Benchmark:
    group: str
    name: str
    measurement: Measurement

    @property
    def change(self) -> float:
        baseline = self.measurement.baseline
        return self.measurement.median / baseline - 1 if baseline else 0.0


@dataclass(frozen=True)
class Disabled:
    entry: ListedTest
    days: int | None
    is_unmatched: bool

    @property
    def link(self) -> str:
        """The issue, if it is a web address. Any other scheme could run code."""
        return self.entry.issue if self.entry.issue.startswith(("https://", "http://")) else ""


def failures(groups: NamedGroups) -> list[Failure]:
    found = [failure for name, group in groups for failure in _failures_of(name, group)]
    return sorted(found, key=lambda each: each.excused)


def _failures_of(name: str, group: GroupVerdict) -> Iterator[Failure]:
    for file in group.broken_files:
        rerun = rerun_command(group.group, file.path)
        yield Failure(name, file.path, "could not be collected", file.message, rerun)
    for receipt in group.receipts:
        for each in receipt.attempts:
            if each.final and each.failed:
                notes = [each.cause, f"shard {receipt.header.shard}", each.worker]
                yield Failure(
                    name,
                    each.key,
                    each.message,
                    each.details,
                    rerun_command(group.group, each.key),
                    replay_command(receipt, each.key),
                    [note for note in notes if note],
                    each.excused or group.unstable,
                )


def flakes(
    groups: NamedGroups, recent: Mapping[Group, Mapping[str, Sequence[RunResult]]]
) -> list[Flaky]:
    found = [
        Flaky(name, flake, recent.get(group.group, {}).get(flake.key, ()))
        for name, group in groups
        for flake in group.flakes
    ]
    return sorted(found, key=lambda each: (-each.recent.count("flake"), each.flake.key))


def leaks(groups: NamedGroups, new: NewLeaks) -> list[Leak]:
    found = [
        Leak(name, attempt, attempt.key in new.get(group.group, ()))
        for name, group in groups
        for attempt in by_size(group.leaks, "leak")
    ]
    return sorted(found, key=lambda each: -largest(each.attempt.growth).size)


def benchmarks(groups: NamedGroups) -> list[Benchmark]:
    found = [
        Benchmark(name, label(attempt, each), each)
        for name, group in groups
        for attempt in group.finals
        for each in attempt.measurements
    ]
    order = ("slower", "faster", "new", "same")
    return sorted(found, key=lambda b: (order.index(b.measurement.comparison), -abs(b.change)))


def disabled(verdict: Verdict, today: date) -> list[Disabled]:
    """Each entry once, the oldest first and the undated last."""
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
