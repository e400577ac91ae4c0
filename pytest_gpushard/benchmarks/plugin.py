"""Implement the ``gpu_benchmark`` and ``gpu_problem`` fixtures, and judge what is measured.

A test fails if it is slower than its baseline, or if its clock lock was refused or did not hold.
"""

import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict

import pytest

from pytest_gpushard.benchmarks.baselines import (
    Baseline,
    Subject,
    baseline_of,
    compare,
    read_baselines,
    subject_of,
)
from pytest_gpushard.benchmarks.problems import Problem, parse_problems
from pytest_gpushard.benchmarks.report import measurement_lines, objection
from pytest_gpushard.compat.rerunfailures import forbid_reruns_here
from pytest_gpushard.gpu import visible_devices
from pytest_gpushard.keys import fold
from pytest_gpushard.model import MEASUREMENTS, Attempt, ClockState, Measurement
from pytest_gpushard.runner.api import CLOCK_STATE, Feature, Run, SharedKey
from pytest_gpushard.work import REGRESSION

_BASELINES = SharedKey[dict[Subject, Baseline]]("baselines")
_PROBLEMS = SharedKey[list[Problem]]("problems")
_JUDGE = "gpushard-RegressionJudge"
_MEASURED = pytest.StashKey[list[Measurement]]()


def in_main_process(run: Run) -> Iterator[Feature]:
    """Read the baselines and the problems once, so that all workers have the same."""
    yield RegressionSummary(run)
    if source := run.settings.problems:
        from pytest_gpushard.support.downloads import read_source

        cache = run.settings.downloads_dir
        run.shared[_PROBLEMS] = read_source(source, cache, parse_problems, run.warn)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Check the clocks and parametrize the problems, if the settings name them."""
    if run.settings.clocks:
        yield ClockCheck(run)
    if run.settings.problems:
        yield Problems(run)


class GpuBenchmark:
    """The value of the ``gpu_benchmark`` fixture: call it to time a function.

    If the plugin is off, it still measures, but compares with no baseline.
    """

    def __init__(self, item: pytest.Item, run: Run | None) -> None:
        self._item = item
        self._run = run
        self._measured: list[Measurement] = []
        item.stash[_MEASURED] = self._measured
        if run and not run.config.pluginmanager.has_plugin(_JUDGE):
            RegressionJudge(run).register(run.config)

    def __call__(
        self,
        fn: Callable[[], object],
        *,
        bytes: float | None = None,
        flops: float | None = None,
        name: str = "",
        tolerance: float | None = None,
    ) -> Measurement:
        """Time ``fn``, and return the measurement.

        If ``fn`` is slower than its baseline, the test fails after it has ended. ``bytes`` and
        ``flops`` are what one call moves and computes. ``name`` tells several measurements in one
        test apart. ``tolerance`` overrides the setting of that name.
        """
        # Every run loads this module, and few of them measure anything.
        from pytest_gpushard.benchmarks.measurement import measure

        run, item = self._run, self._item
        if any(each.name == name for each in self._measured):
            name = f"{name} #{len(self._measured) + 1}".strip()
        mhz = locked_mhz(run, item) if run else 0
        problem = getattr(item, "funcargs", {}).get("gpu_problem")
        measurement = Measurement(
            **asdict(measure(fn, visible_devices(os.environ), mhz)),
            name=name,
            locked_mhz=mhz,
            bytes=None if bytes is None else float(bytes),
            flops=None if flops is None else float(flops),
            problem=problem.labels() if isinstance(problem, Problem) else {},
        )
        if run:
            if run.worker and run.worker.runs_in_parallel:
                run.warn("gpu_benchmark ran beside other tests. Mark its tests gpu_regression.")
            baseline = baseline_of(subject_of(run.key(item), measurement), run.shared[_BASELINES])
            allowed = run.settings.tolerance if tolerance is None else tolerance
            measurement = compare(measurement, baseline, allowed)
        self._measured.append(measurement)
        return measurement


class RegressionJudge(Feature):
    """Record a test's measurements, and fail it if one is too slow or its clock did not hold.

    It is registered when a test first uses ``gpu_benchmark``.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._run.is_confirming:  # The leak check is running the test again, unreported.
            return report
        # Ignore the measurements of a failed test: its kernel may give wrong results.
        if call.when == "call" and (measured := item.stash.get(_MEASURED, None)) and report.passed:
            self._run.attach(MEASUREMENTS, *measured)
            objections = "\n".join(filter(None, map(objection, measured)))
            if objections and not hasattr(report, "wasxfail"):
                report.outcome, report.longrepr = "failed", objections
        return report


class ClockCheck(Feature):
    """Fail each regression test if the clocks could not be locked.

    With ``allow-unlocked``, the test runs and is marked as unlocked instead.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(tryfirst=True)  # Before pytest's own hook, which sets up the fixtures.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        run = self._run
        if run.phase_of(item) == REGRESSION and _clock(run).refusal:
            if not run.settings.allow_unlocked:
                forbid_reruns_here(item)
                pytest.fail(_clock(run).refusal, pytrace=False)
            item.user_properties.append(("gpushard_clock", "unlocked"))


class RegressionSummary(Feature):
    """Load the baselines for the run, and list the measurements in the terminal summary."""

    def __init__(self, run: Run) -> None:
        self._measured: list[Attempt] = []
        if (named := run.settings.baseline) and not named.exists():
            run.warn(
                f"the baseline file {named} does not exist, so no kernel can be found slower. "
                "Check the path, or make it with: gpushard merge --update-baseline"
            )
        run.shared[_BASELINES] = read_baselines(run.settings.baseline_path)
        run.events.notable_attempt.listen(self._note)

    def _note(self, attempt: Attempt) -> None:
        if attempt.measurements and attempt.final:
            self._measured.append(attempt)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._measured:
            terminalreporter.section("benchmarks")
            for line in measurement_lines(self._measured):
                terminalreporter.write_line(line)


class Problems(Feature):
    """Parametrize each test that takes ``gpu_problem`` with the problems that it asks for."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "gpu_problem" in metafunc.fixturenames:
            mark = metafunc.definition.get_closest_marker("gpu_problems")
            every = self._run.shared[_PROBLEMS]
            chosen = every
            if mark:
                wanted = {fold(str(each)) for each in mark.args}
                chosen = [each for each in every if fold(each.kernel_type) in wanted]
            if mark and not chosen:
                kinds = ", ".join(sorted({each.kernel_type for each in every}))
                self._run.warn(
                    f"{metafunc.definition.nodeid} is skipped: it asks for problems of type "
                    f"{', '.join(map(str, mark.args))}, and the list has only {kinds}."
                )
            metafunc.parametrize("gpu_problem", chosen, ids=[each.id for each in chosen])


def locked_mhz(run: Run, item: pytest.Item) -> int:
    """Return the clock that is locked while this test runs, in MHz, or 0 if none is."""
    return _clock(run).mhz if run.phase_of(item) == REGRESSION else 0


def _clock(run: Run) -> ClockState:
    return run.shared[CLOCK_STATE] if CLOCK_STATE in run.shared else ClockState()
