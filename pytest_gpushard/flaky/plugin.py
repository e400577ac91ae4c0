"""Repeat new tests, and report flaky ones in the terminal and in pytest's ``--junitxml``."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpushard.compat.pytest import JunitState
from pytest_gpushard.flaky.detection import Flake, find_flakes, flake_line
from pytest_gpushard.keys import join_key
from pytest_gpushard.model import Attempt, FileRecord, Filters, Group, Receipt
from pytest_gpushard.receipts import receipts_at_hand
from pytest_gpushard.runner.api import Feature, Repeats, Run
from pytest_gpushard.support.commands import reproduction
from pytest_gpushard.support.text import listing, one_line, plural
from pytest_gpushard.work import Manifest

if TYPE_CHECKING:
    from pytest_gpushard.timings import LoadedTable

_RERUNFAILURES_FLAKY_STATUS = 7
_MOST_COMMANDS = 3
_LARGE_SHARE = 0.25
_MANY = 100
"""Up to this many new tests are believable in any suite, if few old ones are gone."""
_RECORD = "`gpushard merge` records them, with --update-timings or --push."


def in_main_process(run: Run) -> Iterator[Feature]:
    """Report the flaky tests, and say which new tests the workers repeat."""
    if run.runs_tests and not run.group.mode_rules.repeats_tests:
        yield FlakySummary(run)
        if run.config.getoption("xmlpath", None):
            yield OneCasePerTest(run)
    if run.runs_tests and not run.settings.replay:
        yield HowToReproduce(run)
    if run.is_distributed:
        yield from where_tests_run(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Repeat the new tests."""
    if run.settings.repeat_new > 1 and not run.settings.replay:
        yield NewTests(run)


class HowToReproduce(Feature):
    """This feature prints the commands that reproduce the first failures."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._id = ""
        self._failures: dict[str, Attempt] = {}
        run.events.began.listen(self._note_beginning)
        run.events.notable_attempt.listen(self._note)

    def _note_beginning(self, now: Receipt, at_hand: Sequence[Receipt]) -> None:
        self._id = now.header.id

    def _note(self, attempt: Attempt) -> None:
        if attempt.fails_the_job and len(self._failures) < _MOST_COMMANDS:
            self._failures.setdefault(attempt.key, attempt)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._failures or terminalreporter.config.getoption("tbstyle") == "no":
            return
        for receipt in receipts_at_hand(self._run.settings.runs_dir, lambda h: h.id == self._id):
            terminalreporter.section("to reproduce")
            for attempt in self._failures.values():
                commands = reproduction(receipt, attempt)
                terminalreporter.write_line(one_line(commands.command))
                if commands.in_order:
                    terminalreporter.write_line(one_line(f"  or alone: {commands.alone}"))


class FlakySummary(Feature):
    """This feature lists the flaky tests, and fails the run if ``fail-on-flaky`` is set."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._retried: dict[str, list[Attempt]] = {}
        self._flakes: list[Flake] = []
        run.events.notable_attempt.listen(self._note)

    def _note(self, attempt: Attempt) -> None:
        """Keep the attempts of tests that were retried."""
        if not attempt.final or attempt.key in self._retried:
            self._retried.setdefault(attempt.key, []).append(attempt)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            self._flakes = find_flakes([each for tries in self._retried.values() for each in tries])
            if self._run.settings.fail_on_flaky and (counted := self._counted()):
                flaky = plural(len(counted), "flaky test")
                self._run.events.failed(
                    f"this run fails because it has {flaky} and fail-on-flaky is set.", ""
                )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Apply pytest-rerunfailures' --fail-on-flaky, which cannot see tests in workers."""
        is_asked = session.config.getoption("fail_on_flaky", False)
        if is_asked and session.exitstatus == 0 and self._counted():
            session.exitstatus = _RERUNFAILURES_FLAKY_STATUS

    def _counted(self) -> list[Flake]:
        """Return the flakes that may fail the run, which leaves out allowed failures."""
        return [flake for flake in self._flakes if flake.may_fail_the_run]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._flakes:
            terminalreporter.section("flaky tests", yellow=True)
            for line in listing(map(flake_line, self._flakes), limit=50, indent=""):
                terminalreporter.write_line(line)


class OneCasePerTest(Feature):
    """This feature gives a retried test one case in pytest's own ``--junitxml`` report.

    It removes what pytest wrote for each attempt that is retried. If the test passes in the end,
    the earlier failures are added to its case as flakes.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._before: JunitState | None = None
        self._failures: defaultdict[str, list[Attempt]] = defaultdict(list)
        run.events.attempted.listen(self._end_attempt)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self) -> Generator[None, Any, Any]:
        """Save the JUnit report's state before pytest adds an attempt's first report to it."""
        if self._before is None:
            self._before = JunitState(self._run.config)
        return (yield)

    def _end_attempt(self, attempt: Attempt) -> None:
        before, self._before = self._before, None
        if before and not attempt.final and attempt.cause != "teardown":
            before.restore()
        if attempt.may_be_flake and not attempt.final:
            self._failures[attempt.key].append(attempt)
        elif before and attempt.final and attempt.passed:
            for failure in self._failures.pop(attempt.key, ()):
                from pytest_gpushard.receipts.junit import flake_element

                before.add_to_newest_case(flake_element(failure))


class NewTests(Feature):
    """This feature has each new test run ``repeat-new`` times, and says so.

    Every process finds the new tests from its own manifest. Each new test brings an equal share of
    the time budget for its extra tries, and leaves what it does not use to the later ones.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._new: set[str] = set()
        self._repeats = Repeats(run.settings.repeat_new, self._has_time, is_strict=True)
        self._granted = self._spent = 0.0
        self._cut = 0
        if not run.group.mode_rules.repeats_tests:  # Such a mode has its own repeats.
            run.seams.repeats = lambda item: self._repeats if run.key(item) in self._new else None
        run.events.collected.listen(self._choose)
        run.events.attempted.listen(self._count_cut)

    def _choose(self, manifest: Manifest) -> None:
        run = self._run
        try:
            new = find_new(run.timings, run.group, manifest.files, run.file_keys.exists)
        except CannotTellError as reason:
            run.add_to_header(f"repeating no new tests: {reason}")
            return
        self._new = new.intersection(manifest.keys)
        if self._new or run.shows_details:
            tests = plural(len(self._new), "new test")
            run.add_to_header(f"repeating {tests}, {self._repeats.tries:,} times each")

    def _has_time(self, seconds: Sequence[float]) -> bool:
        budget, worker = self._run.settings.time_budget, self._run.worker
        if len(seconds) == 1:  # The first try is free, and brings the test's share of the budget.
            workers = (worker.slots if worker else 1) * self._run.sharing_shards
            self._granted += budget * workers / len(self._new)
        else:
            self._spent += seconds[-1]
        return self._spent < min(self._granted, budget)

    def _count_cut(self, attempt: Attempt) -> None:
        is_early = attempt.repeat and attempt.final and attempt.number < self._repeats.tries
        if is_early and not attempt.cause and (attempt.passed or attempt.outcome == "xfailed"):
            self._cut += 1

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._cut:
            terminalreporter.write_line(
                f"gpushard: {plural(self._cut, 'new test')} ran fewer than "
                f"{self._repeats.tries:,} times, as the time budget was used up. "
                "Raise --gpushard-time-budget.",
                yellow=True,
            )


class CannotTellError(Exception):
    """Old tests would look new. The text gives the cause and the fix."""


def find_new(
    timings: "LoadedTable", group: Group, files: Sequence[FileRecord], exists: Callable[[str], bool]
) -> set[str]:
    """Return the keys of the new tests in the files that this shard imported.

    Their share is taken of the whole suite, which the timings describe, and not of this shard.
    """
    _check_fit(timings, group)
    known = timings.table.files
    # A filter hides tests, so that they would seem to be gone.
    sees_whole_files = timings.table.filters == group.selection.filters and not group.partial
    new: set[str] = set()
    gone = sum(len(file.tests) for path, file in known.items() if not exists(path))
    seen = 0
    for file in files:
        names = {*file.owned, *file.others}
        seen += len(names)
        recorded = known.get(file.path)
        if recorded is None:
            new.update(join_key(file.path, name) for name in names)
        # A file with a total, or one that was skipped as it was imported, has tests without names.
        elif recorded.tests and not recorded.totals:
            new.update(join_key(file.path, name) for name in names - recorded.tests.keys())
            if sees_whole_files and file.status == "collected":
                gone += len(recorded.tests.keys() - names)
    suite = max(sum(len(file.tests) for file in known.values()) - gone + len(new), seen)
    if len(new) > _LARGE_SHARE * suite and (2 * gone >= len(new) or len(new) > _MANY):
        raise CannotTellError(
            f"{len(new):,} of {suite:,} tests have no timings, which looks like a rename. {_RECORD}"
        )
    return new


def _check_fit(timings: "LoadedTable", group: Group) -> None:
    """Raise ``CannotTellError`` unless the timings name the old tests of this run."""
    if not group.mode_rules.gives_timings:
        raise CannotTellError(f"the mode is {group.mode}. Use repeat-new in a normal run.")
    if not timings.table.files or timings.config != group.config:
        raise CannotTellError(f"config {group.config} has no timings to tell them by. {_RECORD}")
    if timings.table.filters not in (Filters(), group.selection.filters):
        raise CannotTellError(
            f"the timings know only the tests of {timings.table.filters.describe()}. "
            "Give this job its own --gpushard-config."
        )
