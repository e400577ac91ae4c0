"""Correct each report that would let a fault pass, before any other plugin logs it.

Show and record a failure without letting it fail the job, as quarantine does.

A feature names such tests in ``run.rules.allowed_failures``.
"""

import gc
from collections.abc import Generator

import pytest

from pytest_gpushard.compat.pytest import is_from_shared_teardown, muted_terminal
from pytest_gpushard.compat.rerunfailures import forbid_reruns_here
from pytest_gpushard.gpu.health import CudaDriver, is_out_of_memory, tells_of_dead_context
from pytest_gpushard.model import Attempt
from pytest_gpushard.runner import failures
from pytest_gpushard.runner.api import Feature, Run, forget_last_error


class ReportReview(Feature):
    """Applies three rules. They share one hook, since it runs three times for every test.

    1. A test that leaves the GPU context dead has failed.
    2. No xfail mark, quarantine or retry covers a shared fixture's teardown.
    3. Only a pass makes up for a failure, so a retry that skips or xfails has failed.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._health = HealthCheck(run)
        self._shared_step = ""
        run.events.in_shared_fixture.listen(self._note_shared_fixture)
        if not run.group.mode_rules.repeats_tests:  # Repeats are no retries.
            run.events.notable_attempt.listen(self._note_failure)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        shared_step, self._shared_step = self._shared_step, ""
        # Kernels fail after their launch, so any step can pass and leave a dead context behind.
        if not (error or shared_step or call.when == "call" or self._health.can_ask):
            return report
        has_killed_context = self._health.check(item, report, error)
        if has_killed_context and shared_step and call.when != "call":
            self._uncover(report)
            if shared_step == "teardown":
                self._run.draft.cause = "teardown"
        elif error is not None and is_from_shared_teardown(error):
            # A retry of the test would not repeat that teardown.
            forbid_reruns_here(item)
            if hasattr(report, "wasxfail") or item in self._run.rules.allowed_failures:
                self._run.draft.cause = "teardown"
                self._uncover(report)
        elif report.skipped and item in self._run.rules.first_failures:
            self._refuse_skip(item, report)
        return report

    def _note_shared_fixture(self, step: str) -> None:
        """Remember a teardown rather than a set-up, if both have run since the last report."""
        if step and self._shared_step != "teardown":
            self._shared_step = step

    def _note_failure(self, attempt: Attempt) -> None:
        if attempt.failed and not attempt.final and self._run.item:
            self._run.rules.first_failures.setdefault(self._run.item, attempt.message)

    def _uncover(self, report: pytest.TestReport) -> None:
        """Make a failure count even under an xfail mark or quarantine."""
        self._run.draft.may_be_allowed = False
        if vars(report).pop("wasxfail", None) is not None:
            report.outcome = "failed"

    def _refuse_skip(self, item: pytest.Item, report: pytest.TestReport) -> None:
        if hasattr(report, "context"):
            return  # A subtest does not decide for its test.
        outcome = "xfailed" if hasattr(report, "wasxfail") else "was skipped"
        reason = failures.skip_reason(report) or "no reason given"
        vars(report).pop("wasxfail", None)
        report.outcome = "failed"
        report.longrepr = (
            f"{self._run.rules.first_failures[item]}\n"
            f"The retry {outcome} ({reason}), and only a pass makes up for a failure."
        )
        forbid_reruns_here(item)


class HealthCheck:
    """Notices a test that ran out of GPU memory, or left the GPU context dead."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._driver = CudaDriver()
        self._ask_plugins = run.config.hook.pytest_gpushard_dead_context
        self._runs_in_parallel = run.worker is not None and run.worker.runs_in_parallel
        self._first: pytest.Item | None = None
        self.can_ask = False
        """Whether a driver or a hook answered last time, so that a quiet death would be seen."""
        run.events.notable_attempt.listen(self._release_frames)

    def check(
        self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None
    ) -> bool:
        """Return whether the context has just died, and if so mark the report and the run."""
        run = self._run
        if run.is_poisoned:
            return False
        self._first = self._first or item
        reason, is_certain = self._poison(item, report, error)
        if reason:
            # Words alone may come from what an earlier test did to the context.
            run.draft.cause = "poisoned" if is_certain or item is self._first else "suspected"
            self._blame(item, report, reason)
        elif error and report.failed and self._runs_in_parallel and is_out_of_memory(error):
            run.draft.cause = "oom"
            forbid_reruns_here(item)
        return bool(reason)

    def _poison(
        self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None
    ) -> tuple[str, bool]:
        """Return why the context is dead, or "", and whether this test surely killed it."""
        hook = self._ask_plugins
        has_hook = bool(hook.get_hookimpls())
        if has_hook and (reason := hook(item=item, report=report)):
            return reason if isinstance(reason, str) else "a plugin says so", True
        code = self._driver.sticky_error(thorough=error is not None or bool(self._run.worker))
        self.can_ask = has_hook or code is not None
        if code:
            return f"the CUDA driver answers with error {code}", True
        if error is None or code is not None:
            return "", False
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            error = error.__context__  # Its own text is a reason that someone wrote.
        words = tells_of_dead_context(error) if error else ""
        return words and f"the error says {words!r}", False

    def _blame(self, item: pytest.Item, report: pytest.TestReport, reason: str) -> None:
        run = self._run
        message = f"This test left the GPU context dead: {reason}."
        if not report.failed and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", message
        else:
            report.sections.append(("gpushard", message))
        run.is_poisoned = True
        forbid_reruns_here(item)
        run.events.poisoned()
        is_harmless = item is item.session.items[-1] and run.draft.cause == "poisoned"
        if not run.worker and not is_harmless:
            item.session.shouldfail = (
                f"gpushard: {item.nodeid} left the GPU context dead, so every later test would "
                "fail. Run with -n 1 or more to go on in a fresh process."
            )

    def _release_frames(self, attempt: Attempt) -> None:
        # A failure's traceback holds its tensors, and the retry may need the room.
        if attempt.failed and (not attempt.final or attempt.cause == "oom"):
            forget_last_error()
            gc.collect()


_EXCUSED = "gpushard_excused"


def allow_failure(report: pytest.TestReport, reason: str) -> None:
    """Turn a failure into an expected one, which pytest and other plugins already understand."""
    report.outcome = "skipped"
    vars(report).update({"wasxfail": reason, _EXCUSED: True})


def is_allowed_failure(report: pytest.TestReport) -> bool:
    """Return whether ``allow_failure`` has changed this report."""
    return hasattr(report, _EXCUSED)


class AllowedFailures(Feature):
    """Allows the failures of the named tests, in the process that runs them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._subtest_failed = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Before any plugin logs the report.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        """Change the report only now, so that pytest-rerunfailures has seen the real failure."""
        is_own = self._run.draft.may_be_allowed
        if (
            self._run.item
            and is_own
            and (reason := self._run.rules.allowed_failures.get(self._run.item))
        ):
            is_subtest = hasattr(report, "context")
            # pytest would yet fail a passing test for its subtests.
            inherits = self._subtest_failed and report.when == "call" and not is_subtest
            if is_subtest:
                self._subtest_failed |= report.failed
            elif report.when != "setup":  # A repeat or retry logs its set-up after its subtests.
                self._subtest_failed = False
            if report.failed or (inherits and report.passed):
                allow_failure(report, reason)
        return (yield)


class SubtestLetters(Feature):
    """Drops the letters that pytest prints while it is capturing, which no terminal shows.

    To suspend capturing instead would undo a redirection that the test itself has made.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @staticmethod
    def register_if_needed(run: Run, items: list[pytest.Item]) -> None:
        """Spare a suite without unittest the cost of a wrapper around every report."""
        is_captured = run.config.getoption("capture", "") == "fd"
        is_new = not run.config.pluginmanager.has_plugin("gpushard-SubtestLetters")
        if is_captured and is_new and any(hasattr(item, "addSubTest") for item in items):
            SubtestLetters(run).register(run.config)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        if not (hasattr(report, "context") and hasattr(self._run.item, "addSubTest")):
            return (yield)
        with muted_terminal(self._run.config):
            return (yield)
