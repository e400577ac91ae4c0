"""Fail tests that got slower or ran without their lock, and list what was measured."""

from collections.abc import Generator

import pytest

from pytest_gpushard import _compat
from pytest_gpushard.benchmarks.baselines import baseline_path, read_baselines
from pytest_gpushard.model import REGRESSION, Attempt, ClockState, Measurement
from pytest_gpushard.reports.measurements import measurement_lines, objection
from pytest_gpushard.workers.feature import Feature
from pytest_gpushard.workers.run import Run

MEASURED = pytest.StashKey[list[Measurement]]()


def locked_mhz(run: Run, item: pytest.Item) -> int:
    return _clock(run).mhz if run.phase_of(item) == REGRESSION else 0


def _clock(run: Run) -> ClockState:
    state: ClockState = run.handover.get("clock", ClockState())
    return state


class ClockCheck(Feature):
    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        run = self._run
        if run.phase_of(item) == REGRESSION and _clock(run).refusal:
            if not run.settings.allow_unlocked:
                _compat.forbid_reruns_here(item)
                pytest.fail(_clock(run).refusal, pytrace=False)
            item.user_properties.append(("gpushard_clock", "unlocked"))


class RegressionJudge(Feature):
    """Registered when a test first takes ``gpu_benchmark``."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._run.is_confirming:
            return report
        # The speed of a kernel that gives wrong results is worth neither judging nor keeping.
        if call.when == "call" and (measured := item.stash.get(MEASURED, None)) and report.passed:
            self._run.notes["measurements"] = tuple(measured)
            objections = "\n".join(filter(None, map(objection, measured)))
            if objections and not hasattr(report, "wasxfail"):
                report.outcome, report.longrepr = "failed", objections
        return report


class RegressionSummary(Feature):
    def __init__(self, run: Run) -> None:
        self._measured: list[Attempt] = []
        if (named := run.settings.baseline) and not named.exists():
            run.warn(
                f"the baseline file {named} does not exist, so no kernel can be found slower. "
                "Check the path, or make it with: gpushard merge --update-baseline"
            )
        run.handover["baselines"] = read_baselines(baseline_path(run.settings))
        run.remarked.listen(self._note)

    def _note(self, attempt: Attempt) -> None:
        if attempt.measurements and attempt.final:
            self._measured.append(attempt)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._measured:
            terminalreporter.section("benchmarks")
            for line in measurement_lines(self._measured):
                terminalreporter.write_line(line)
