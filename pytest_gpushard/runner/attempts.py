"""Observe each run of a test, in the process that runs it.

The reports of one run become an ``Observation``, and that an ``Attempt`` for this process's
listeners. A worker sends the observation on, and the controller makes the attempt that is stored.
"""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.pytest import count_unittest_subtest
from pytest_gpushard.model import Activity, Attempt, Outcome
from pytest_gpushard.runner import failures
from pytest_gpushard.runner.api import AttemptDraft, Events, Feature, Run
from pytest_gpushard.runner.fingerprints import Fingerprints
from pytest_gpushard.runner.reads import watch_reads
from pytest_gpushard.runner.review import is_allowed_failure
from pytest_gpushard.support.secrets import Secrets
from pytest_gpushard.work import Findings, FixtureStep, Observation, make_attempt

_SKIP_MARKS = ("skip", "skipif")
_SCOPES = {"session": "session", "package": "session", "module": "module", "class": "class"}
_MAX_ERRORS = 10
"""An attempt keeps the texts of this many failed subtests."""


class AttemptObserver(Feature):
    """Watches pytest's reports, and records an attempt whenever a run of a test ends."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._fixtures = SharedFixtureTimer(run.events)
        self._fixtures.register(run.config)
        self._reports: list[pytest.TestReport] = []
        self._failures: list[pytest.TestReport] = []
        self._started = 0.0
        self._number = 0
        self._key = ""
        self._fingerprints = Fingerprints()
        self._worker = run.worker.name if run.worker else ""
        self._watcher = watch_reads(run.config)
        self._output = _JunitOutput(run.config)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        run = self._run
        run.item, self._number, self._reports = item, 0, []
        self._key, self._started = run.running[""] = (run.key(item), walltime.now())
        if run.seams.repeats and run.must_always_pass(item):
            run.events.doing(Activity("trying", self._key))
        try:
            result = yield
        except BaseException:
            # An interrupt after the teardown, as in a wait for a retry, leaves a whole attempt.
            if self._reports and self._reports[-1].when == "teardown":
                self._end_attempt(item, is_last=True)
            raise
        if self._reports:
            self._end_attempt(item, is_last=True)
        return result

    @pytest.hookimpl(tryfirst=True)  # Before the worker's loop sends that attempt.
    def pytest_runtest_logstart(self) -> None:
        """End the previous attempt, since a second start of one test is a retry or a repeat."""
        if self._reports and self._run.item:
            self._end_attempt(self._run.item, is_last=False)
            self._run.running[""] = (self._key, self._started)

    @pytest.hookimpl(trylast=True)  # After the plugins that change a report.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def add_unlogged(self, reports: list[pytest.TestReport]) -> None:
        """Count reports for the present attempt, although no plugin hears of them."""
        self._reports += reports

    def sum_up(self, item: pytest.Item, reports: list[pytest.TestReport]) -> Attempt:
        """Return how one try has ended, without recording it."""
        findings: Findings = {}
        outcome = self._explain(item, reports, findings, has_shared=False)
        return Attempt(self._key, outcome, **findings)

    def pytest_exception_interact(self, report: pytest.TestReport) -> None:
        if self._run.item and report.failed:
            self._failures.append(report)
            if hasattr(report, "context"):
                count_unittest_subtest(self._run.item)

    def _end_attempt(self, item: pytest.Item, *, is_last: bool) -> None:
        run, now = self._run, walltime.now()
        for listener in run.events.attempt_ending.listeners:  # Quicker than calling the event.
            listener(self._reports, self._started, now)
        seen = self._observe(item, now, is_last)
        self._number += 1
        self._reports, self._started = [], now
        # For a worker, the controller has the values in the manifest.
        values = () if seen.outcome == "passed" or run.worker else self._fingerprints.of(item)
        attempt = make_attempt(
            seen, self._key, self._worker, run.phase, self._number, seen.is_last, values
        )
        run.record(attempt)
        if run.worker:
            run.events.observed(seen, attempt)

    def _observe(self, item: pytest.Item, now: float, is_last: bool) -> Observation:
        """Sum up the attempt under way. Each branch is one that a plain pass does not take."""
        run, draft, reports = self._run, self._run.draft, self._reports
        shared = self._fixtures.take()
        outcome: Outcome = "passed"
        findings: Findings = {}
        if run.rules.allowed_failures and run.excuse() is not None:
            findings["excused"] = True
        if run.seams.repeats and run.must_always_pass(item):
            findings["repeat"] = True
        if item.user_properties or self._output.is_wanted:
            findings |= self._output.of(reports, failures.with_present_secrets(draft.secrets))
        if self._failures:
            # The `flaky` package does not log a failure that it retries.
            if not is_last and not any(map(_is_failure, reports)):
                reports = self._failures
            self._failures = []
        for report in reports:
            if report.outcome != "passed" or hasattr(report, "wasxfail"):
                outcome = self._explain(item, reports, findings, has_shared=bool(shared))
                is_last = is_last and all(str(each.outcome) != "rerun" for each in reports)
                break
        if self._watcher.job_variables:
            findings["variables"] = self._watcher.take_job_variables()
            if shared:  # A fixture may pass them on to any later test.
                self._watcher.variables.update(findings["variables"])
        if draft.cause or draft.attachments or draft.secrets or not draft.may_be_allowed:
            findings |= {"cause": draft.cause, "attachments": draft.attachments}
            run.draft = AttemptDraft()
        return Observation(outcome, findings, self._started, now - self._started, shared, is_last)

    def _explain(
        self,
        item: pytest.Item,
        reports: list[pytest.TestReport],
        findings: Findings,
        *,
        has_shared: bool,
    ) -> Outcome:
        """Return the outcome of some reports, and add why to the findings."""
        if failed := [report for report in reports if _is_failure(report)]:
            secrets = failures.with_present_secrets(self._run.draft.secrets)
            first, kept = failed[0], failed[:_MAX_ERRORS]
            labels = "".join(_label(report, "\n", secrets) for report in kept)
            findings |= {
                "message": _label(first, " ", secrets) + failures.failure_message(first, secrets),
                "details": labels + failures.failure_text(*kept, secrets=secrets),
                "line": failures.failure_line(first, item),
                "broke_fixture": has_shared and failed[-1].when == "teardown",
            }
            return "failed" if first.when == "call" else "error"
        # A subtest that is skipped or expected to fail does not decide for its test.
        for report in (report for report in reports if not hasattr(report, "context")):
            if hasattr(report, "wasxfail") or report.skipped:
                secrets = failures.with_present_secrets(self._run.draft.secrets)
                by_mark = report.when == "setup" and any(m in item.keywords for m in _SKIP_MARKS)
                findings |= {
                    "message": failures.skip_reason(report, secrets),
                    "by_mark": by_mark,
                    "listed": by_mark and item in self._run.rules.listed_skips,
                }
                return _marked_outcome(report)
        return "passed"


class _JunitOutput:
    """Keeps what pytest's own JUnit report would hold beside a test's outcome."""

    def __init__(self, config: pytest.Config) -> None:
        has_junit = config.pluginmanager.has_plugin("junitxml")
        self._logging = config.getini("junit_logging") if has_junit else "no"
        self.is_wanted = self._logging != "no"
        self._logs_passes = self.is_wanted and config.getini("junit_log_passing_tests")

    def of(self, reports: list[pytest.TestReport], secrets: Sequence[Secrets]) -> Findings:
        """Return a test's properties and captured output."""

        def stored(value: object) -> str:
            return failures.storable(failures.text_of(value), failures.MAX_DETAILS, secrets)

        last = reports[-1]
        out = err = ""
        if self._logs_passes or not all(report.passed for report in reports):
            if self._logging in ("log", "all") and last.caplog:
                out = f"{last.caplog}\n"
            if self._logging in ("system-out", "out-err", "all"):
                out += last.capstdout
            if self._logging in ("system-err", "out-err", "all"):
                err = last.capstderr
        properties = tuple((stored(name), stored(value)) for name, value in last.user_properties)
        return {"properties": properties, "stdout": stored(out), "stderr": stored(err)}


def _label(report: pytest.TestReport, separator: str, secrets: Sequence[Secrets]) -> str:
    """Return a subtest's name and parameters, to go before its text. Other reports have none."""
    if not hasattr(report, "context"):
        return ""
    label = (report.head_line or "").removeprefix(report.location[2]).strip()
    return failures.storable(label, failures.MAX_MESSAGE, secrets) + separator


def _is_failure(report: pytest.TestReport) -> bool:
    return report.outcome in ("failed", "rerun") or is_allowed_failure(report)


def _marked_outcome(report: pytest.TestReport) -> Outcome:
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return "skipped"


class SharedFixtureTimer(Feature):
    """Times the fixtures that tests share, so that the first and last test do not pay for them."""

    def __init__(self, events: Events) -> None:
        self._announce, self._ran = events.in_shared_fixture, events.shared_fixture_ran
        self._seconds: dict[str, float] = {}
        self._open: list[tuple[str, FixtureStep, str]] = []
        self._since = 0.0

    def take(self) -> dict[str, float] | None:
        """Return the seconds spent in each scope since the last call, or None if there are none."""
        if not self._seconds:
            return None
        seconds, self._seconds = self._seconds, {}
        return {scope: round(each, 5) for scope, each in seconds.items()}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        scope = _SCOPES.get(fixturedef.scope)
        if scope is None:
            return (yield)
        # Finalizers run last to first, so these two enclose the fixture's own.
        fixturedef.addfinalizer(self._leave)
        self._enter(scope, "setup", fixturedef.argname)
        try:
            return (yield)
        finally:
            self._leave()
            fixturedef.addfinalizer(lambda: self._enter(scope, "teardown", fixturedef.argname))

    def _enter(self, scope: str, step: FixtureStep, name: str) -> None:
        self._charge()
        self._open.append((scope, step, name))
        self._announce(step)

    def _leave(self) -> None:
        self._charge()
        self._open.pop()
        self._announce(self._open[-1][1] if self._open else "")

    def _charge(self) -> None:
        """Add the time since the last change to the innermost fixture. One can start another."""
        now = walltime.now()
        if self._open:
            scope, _, name = self._open[-1]
            self._ran(name, self._since, now)
            self._seconds[scope] = self._seconds.get(scope, 0.0) + now - self._since
        self._since = now
