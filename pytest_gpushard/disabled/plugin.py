"""Apply the disabled lists to a pytest run.

A normal run skips or quarantines the listed tests. The nightly mode, ``rerun-disabled-tests``, runs
only those tests, many times each, to find out which of them pass again.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.disabled.entries import Entry, Matcher, file_of
from pytest_gpushard.disabled.lists import (
    Platform,
    in_force,
    load_entries,
    reenabled_issues,
    with_moves,
)
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import Attempt, ListedTest
from pytest_gpushard.modes import RERUN_DISABLED
from pytest_gpushard.runner.api import Feature, Repeats, Run, SharedKey
from pytest_gpushard.support.secrets import MASK, Secrets
from pytest_gpushard.support.text import listing
from pytest_gpushard.timings.moves import find_moves


@dataclass(frozen=True)
class _Lists:
    entries: list[Entry]
    in_force: list[Entry]
    device_types: frozenset[str]


_LISTS = SharedKey[_Lists]("disabled")


def in_main_process(run: Run) -> Iterator[Feature]:
    """Load the lists once, so that every worker uses the same entries."""
    if not run.settings.disabled:
        raise GpushardError(
            f"the mode {RERUN_DISABLED.name} has no list to take its tests from. "
            "Give --gpushard-disabled=PATH_OR_URL."
        )
    run.shared[_LISTS] = _read_lists(run)
    if run.group.mode == RERUN_DISABLED.name and run.runs_tests:
        yield RepeatSummary(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Apply the lists to the tests."""
    yield DisabledTests(run)
    if run.group.mode == RERUN_DISABLED.name:
        yield NightlyRepeats(run)


def _read_lists(run: Run) -> _Lists:
    settings = run.settings
    entries = load_entries(settings, run.warn)
    paths = filter(None, map(file_of, entries))
    entries = with_moves(entries, find_moves(settings.root, paths, run.timings.table), run.warn)
    platform = Platform.detect(
        run.devices, os.environ, settings.config, settings.platform, settings.configs
    )
    reenabled = reenabled_issues(os.environ, run.warn)
    applying = in_force(entries, platform, reenabled, walltime.today(), run.warn)
    return _Lists(entries, applying, frozenset(platform.device_types))


class DisabledTests(Feature):
    """Skips each disabled test, or makes it an allowed failure."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lists = run.shared[_LISTS]
        self._matcher = Matcher(self._lists.entries, self._lists.device_types)
        self._in_force = set(map(id, self._lists.in_force))
        self._matched: set[int] = set()
        self._secrets = Secrets(os.environ)
        self._unread_files: set[str] = set()
        self._disabled: dict[pytest.Item, Entry] = {}
        self._is_nightly = run.group.mode == RERUN_DISABLED.name
        run.events.selected.listen(self._apply)
        if self._is_nightly and not run.settings.replay:  # A replay chooses its own tests.
            run.seams.selections["the disabled lists"] = self._disabled.__contains__

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Match the test against the lists before filters and sharding can remove it.

        An entry for a removed test therefore still counts as matched.
        """
        file, name = self._run.locate(item)
        entries = self._matcher.match(file, name)
        if MASK in name:  # An entry may have the id as pytest shows it.
            entries = [*entries, *self._matcher.match(file, item.nodeid.partition("::")[2])]
        if entries:
            self._matched.update(map(id, entries))
            if applying := [entry for entry in entries if id(entry) in self._in_force]:
                # If entries disagree, skipping wins over quarantine.
                self._disabled[item] = min(applying, key=lambda entry: entry.action != "skip")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Note files that failed or skipped collection: their entries count as matched."""
        if not report.passed:
            self._unread_files.add(report.nodeid.partition("::")[0])

    def _apply(self, items: list[pytest.Item]) -> None:
        """Mark the disabled tests, and record for the receipt which entries matched."""
        run = self._run
        for item, entry in self._disabled.items():
            why = " ".join(filter(None, (entry.reason, entry.issue))) or f"listed in {entry.place}"
            if self._is_nightly:
                run.rules.allowed_failures[item] = f"disabled: {why}"
            elif entry.action == "quarantine":
                run.rules.allowed_failures[item] = f"quarantined: {why}"
            else:
                item.add_marker(pytest.mark.skip(reason=f"disabled: {why}"))
                run.rules.listed_skips.add(item)
        run.rules.listed = [
            self._listed(entry) for entry in self._lists.entries if self._can_tell(entry)
        ]

    def _can_tell(self, entry: Entry) -> bool:
        """Return whether this run would have collected the entry's test, if that test exists."""
        if id(entry) in self._matched:
            return True
        run, file = self._run, file_of(entry)
        if run.group.selection.filters.node_ids:
            return False  # Node ids on the command line collect only part of a file.
        return file is None or run.group.selection.covers(file) or not run.file_keys.exists(file)

    def _listed(self, entry: Entry) -> ListedTest:
        return ListedTest(
            self._secrets.mask_id(entry.test),
            matched=id(entry) in self._matched or file_of(entry) in self._unread_files,
            applies=id(entry) in self._in_force,
            action=entry.action,
            reason=entry.reason,
            issue=entry.issue,
            added=entry.added.isoformat() if entry.added else "",
        )


class NightlyRepeats(Feature):
    """Has each test run up to ``repeats`` times, within the time budget."""

    def __init__(self, run: Run) -> None:
        self._deadline = run.started + run.settings.time_budget
        workers: int = getattr(run.config, "workerinput", {}).get("workercount", 1)
        self._workers = workers * run.sharing_shards
        self._done = 0
        self._allowance = 0.0
        repeats = Repeats(run.settings.repeats, self._has_time)
        run.seams.repeats = lambda item: repeats

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Give the test its share of the time that is left, so that all get their turn."""
        left = self._deadline - walltime.now()
        if left <= 0:
            item.add_marker(pytest.mark.skip(reason="the time budget is used up"))
        self._allowance = left / max(len(item.session.items) / self._workers - self._done, 1)
        self._done += 1
        return (yield)

    def _has_time(self, seconds: Sequence[float]) -> bool:
        # The first try alone is no guide, since it also sets up fixtures and compiles kernels.
        return len(seconds) == 1 or sum(seconds) * (1 + 1 / len(seconds)) <= self._allowance


class RepeatSummary(Feature):
    """Prints the outcomes of each repeated test at the end of the run."""

    def __init__(self, run: Run) -> None:
        self._tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)
        run.events.attempted.listen(self._count)

    def _count(self, attempt: Attempt) -> None:
        self._tallies[attempt.key][attempt.outcome] += 1

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("disabled tests, run again")
        rows = [
            f"{', '.join(f'{count} {outcome}' for outcome, count in tally.most_common())}: {key}"
            for key, tally in self._tallies.items()
        ]
        for line in listing(rows or ["This shard has none."], limit=200, indent=""):
            terminalreporter.write_line(line)
