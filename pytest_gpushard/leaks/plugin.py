"""Implement the mode ``mem-leak-check``, which fails the tests that leak memory."""

import gc
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from pytest_gpushard.compat.pytest import (
    base_temp,
    finish_teardown,
    fixture_value,
    forget_instance,
    own_modules,
    route_attempts,
    run_once,
    shared_inputs,
    unreported,
)
from pytest_gpushard.compat.rerunfailures import forbid_reruns_here
from pytest_gpushard.leaks.leftovers import Leftover, find_holders, find_leftovers
from pytest_gpushard.leaks.probes import Meter, Reading, built_in_probes
from pytest_gpushard.leaks.verdict import Judge, failure_text, growth_lines
from pytest_gpushard.model import GROWTH, Attempt
from pytest_gpushard.runner.api import Feature, Run, as_usage_error, forget_last_error
from pytest_gpushard.support.snapshot import Snapshot


def in_main_process(run: Run) -> Iterator[Feature]:
    """List the tests that grew."""
    if run.runs_tests:
        yield LeakSummary(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Measure each test."""
    yield LeakCheck(run)


class LeakCheck(Feature):
    """Measure memory around each attempt, and fail a leak before the reports are logged.

    The measured window holds the test and its function-scoped fixtures.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._before: Reading | None = None
        self._is_in_window = False
        self._has_garbage = True
        self._wider_fixtures: set[pytest.FixtureDef[Any]] = set()

    def pytest_collection_finish(self) -> None:
        """Set up the probes. This waits for collection, since any conftest may add some."""
        run = self._run
        added = run.config.hook.pytest_gpushard_leak_probes(config=run.config)
        probes = [*built_in_probes(), *(probe for each in added for probe in each)]
        with as_usage_error():
            self._meter = Meter(probes, dict(run.settings.leak_threshold), run.warn)
        self._judge = Judge(self._meter)
        route_attempts(run.config, self._attempt)
        # What the imports made lives as long as the run, so later collections need not visit it.
        gc.collect()
        gc.freeze()
        if not run.worker:
            run.config.add_cleanup(gc.unfreeze)  # pytest may be running inside another program.

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        """Keep fixtures of a wider scope out of the window, by reading again after each."""
        if fixturedef.scope == "function":
            self._is_in_window = True
            return (yield)
        self._wider_fixtures.add(fixturedef)
        try:
            return (yield)
        finally:
            if self._before is not None and not self._is_in_window:
                self._before = self._meter.read()

    def pytest_runtest_call(self) -> None:
        self._is_in_window = True

    def _attempt(
        self, item: pytest.Item, log: bool = True, nextitem: pytest.Item | None = None
    ) -> list[pytest.TestReport]:
        """Run and judge one attempt, in place of pytest's ``runtestprotocol``."""
        # Old garbage that is freed during the test would hide a leak of the same size.
        self._before = self._meter.read_collected() if self._has_garbage else self._meter.read()
        self._is_in_window = False
        reports = self._run_once(item)
        before, self._before = self._before, None
        is_judged = _passed(reports) and not item.get_closest_marker("no_leak_check")
        # Judging collects garbage if memory grew, so only a test that is not judged leaves any.
        self._has_garbage = not is_judged and any(report.when == "call" for report in reports)
        if is_judged and len(reports) == 3:  # Setup, call and teardown all ran.
            self._check(item, before, reports[1])
        if (failure := finish_teardown(item, nextitem)) and not reports[-1].failed:
            reports[-1] = failure
        if log:
            for report in reports:
                item.ihook.pytest_runtest_logreport(report=report)
        return reports

    def _check(self, item: pytest.Item, before: Reading, call: pytest.TestReport) -> None:
        """Judge a test, and leave what it shares with later tests as its first run left it."""
        snapshots: list[Snapshot] = []
        finding = self._judge.judge(
            before,
            lambda: snapshots.append(self._snapshot_of(item)),
            lambda: self._run_again(item),
            lambda: find_leftovers(item.config.rootpath),
            lambda leftovers: self._explain(item, leftovers),
        )
        self._run.attach(GROWTH, *finding.growth)
        if any(growth.verdict == "leak" for growth in finding.growth):
            call.outcome = "failed"
            call.longrepr = failure_text(finding.growth, finding.leftovers)
            forbid_reruns_here(item)
        for snapshot in snapshots:
            snapshot.restore()
            self._has_garbage = True

    def _snapshot_of(self, item: pytest.Item) -> Snapshot:
        modules = own_modules(item)
        snapshot = Snapshot(modules, base_temp(item.config))
        snapshot.add([*shared_inputs(item, self._wider_fixtures), *modules])
        return snapshot

    def _run_once(self, item: pytest.Item) -> list[pytest.TestReport]:
        self._meter.start_run()
        reports = run_once(item, item.parent, log=False)
        forget_instance(item)
        forget_last_error()
        return reports

    def _run_again(self, item: pytest.Item) -> bool:
        """Run the test unreported, and return whether it passed.

        Its warnings and properties are dropped, because keeping them would look like a leak.
        """
        run = self._run
        run.events.progressed()
        properties = len(item.user_properties)
        run.is_confirming = True
        try:
            with warnings.catch_warnings(record=True), unreported(item):
                passed = _passed(self._run_once(item))
        finally:
            run.is_confirming = False
        del item.user_properties[properties:]
        if not passed:
            gc.collect()
        run.events.progressed()
        return passed

    def _explain(self, item: pytest.Item, leftovers: Sequence[Leftover]) -> list[str]:
        near: dict[str, object] = {}
        if module := getattr(item, "module", None):
            near[module.__name__] = module
        for fixture in self._wider_fixtures:
            if (value := fixture_value(fixture)) is not None:
                near[f"fixture {fixture.argname}"] = value
        holders = find_holders([e.example for e in leftovers if e.example is not None], near)
        lines = []
        for description, example in leftovers:
            if id(example) in holders:
                lines.append(f"{description}, held by {holders[id(example)]}")
            else:
                lines.append(description)
        return lines


def _passed(reports: list[pytest.TestReport]) -> bool:
    return all(report.passed and not hasattr(report, "wasxfail") for report in reports)


class LeakSummary(Feature):
    """List the tests whose memory grew, in the terminal summary."""

    def __init__(self, run: Run) -> None:
        self._grown: list[Attempt] = []
        run.events.notable_attempt.listen(self._note)

    def _note(self, attempt: Attempt) -> None:
        if attempt.growth:
            self._grown.append(attempt)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("memory")
        for line in growth_lines(self._grown, verbose=terminalreporter.verbosity > 0):
            terminalreporter.write_line(line)
