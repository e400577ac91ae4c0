"""Sum up the reports of each run of a test as one attempt, in the process that runs it."""

import os
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.pytest import count_unittest_subtest
from pytest_gpushard.model import Activity, Attempt, Outcome
from pytest_gpushard.receipts.format import masked
from pytest_gpushard.runner import failures
from pytest_gpushard.runner.api import AttemptDraft, Feature, Run
from pytest_gpushard.runner.channel import text_of
from pytest_gpushard.runner.fingerprints import Fingerprints
from pytest_gpushard.runner.reads import watch_reads
from pytest_gpushard.runner.review import is_allowed_failure
from pytest_gpushard.support.secrets import Secrets
from pytest_gpushard.work import FixtureStep

_SKIP_MARKS = ("skip", "skipif")
_SCOPES = {"session": "session", "package": "session", "module": "module", "class": "class"}
_MAX_ERRORS = 10
"""An attempt keeps the texts of this many failed subtests."""


class AttemptObserver(Feature):
    """Watches pytest's reports, and records an attempt whenever a run of a test ends."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._fixtures = SharedFixtureTimer(run.events.in_shared_fixture)
        self._fixtures.register(run.config)
        self._reports: list[pytest.TestReport] = []
        self._failures: list[pytest.TestReport] = []
        self._secrets: list[Secrets] = []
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

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """Note the secrets at the time of an error, since a teardown may remove their variables."""
        if call.excinfo and len(self._secrets) < _MAX_ERRORS:
            self._secrets.append(Secrets(os.environ))

    @pytest.hookimpl(trylast=True)  # After the plugins that change a report.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def add_unlogged(self, reports: list[pytest.TestReport]) -> None:
        """Count reports for the present attempt, although no plugin hears of them."""
        self._reports += reports

    def pytest_exception_interact(self, report: pytest.TestReport) -> None:
        if self._run.item and report.failed:
            self._failures.append(report)
            if hasattr(report, "context"):
                count_unittest_subtest(self._run.item)

    def _end_attempt(self, item: pytest.Item, *, is_last: bool) -> None:
        run, reports, now = self._run, self._reports, walltime.now()
        self._number += 1
        attempt = Attempt(
            self._key,
            "passed",
            self._started,
            now - self._started,
            self._fixtures.take(),
            self._worker,
            is_last,
            self._number,
            phase=run.phase.name,
        )
        if run.rules.allowed_failures and item in run.rules.allowed_failures:
            attempt = attempt._replace(excused=True)
        if run.seams.repeats and run.must_always_pass(item):
            attempt = attempt._replace(repeat=True)
        if item.user_properties or self._output.is_wanted:
            attempt = self._output.add_to(attempt, reports)
        if self._failures:
            # The `flaky` package does not log a failure that it retries.
            if not is_last and not any(map(_is_failure, reports)):
                reports = self._failures
            self._failures = []
        for report in reports:
            if report.outcome != "passed" or hasattr(report, "wasxfail"):
                attempt = _with_outcome(attempt, item, reports)
                if attempt.by_mark and item in run.rules.listed_skips:
                    attempt = attempt._replace(listed=True)
                if not run.worker:  # For a worker, the controller has them in the manifest.
                    attempt = attempt._replace(values=self._fingerprints.of(item))
                break
        while self._secrets:
            attempt = masked(attempt, self._secrets.pop())
        if self._watcher.job_variables:
            attempt = attempt._replace(variables=self._watcher.take_job_variables())
            if attempt.shared:  # A fixture may pass them on to any later test.
                self._watcher.variables.update(attempt.variables)
        draft = run.draft
        if draft.cause or draft.attachments or not draft.may_be_allowed:
            attempt = attempt._replace(
                cause=draft.cause,
                attachments=draft.attachments,
                excused=attempt.excused and draft.may_be_allowed,
            )
            run.draft = AttemptDraft()
        self._reports, self._started = [], now
        run.record(attempt)


class _JunitOutput:
    """Keeps what pytest's own JUnit report would hold beside a test's outcome."""

    def __init__(self, config: pytest.Config) -> None:
        has_junit = config.pluginmanager.has_plugin("junitxml")
        self._logging = config.getini("junit_logging") if has_junit else "no"
        self.is_wanted = self._logging != "no"
        self._logs_passes = self.is_wanted and config.getini("junit_log_passing_tests")

    def add_to(self, attempt: Attempt, reports: list[pytest.TestReport]) -> Attempt:
        """Return the attempt with the test's properties and captured output."""
        last = reports[-1]
        properties = tuple(
            (text_of(name), failures.storable(text_of(value), failures.MAX_DETAILS))
            for name, value in last.user_properties
        )
        out = err = ""
        if self._logs_passes or not all(report.passed for report in reports):
            if self._logging in ("log", "all") and last.caplog:
                out = f"{last.caplog}\n"
            if self._logging in ("system-out", "out-err", "all"):
                out += last.capstdout
            if self._logging in ("system-err", "out-err", "all"):
                err = last.capstderr
        out, err = (failures.storable(text, failures.MAX_DETAILS) for text in (out, err))
        return attempt._replace(properties=properties, stdout=out, stderr=err)


def _with_outcome(attempt: Attempt, item: pytest.Item, reports: list[pytest.TestReport]) -> Attempt:
    if failed := [report for report in reports if _is_failure(report)]:
        first = failed[0]
        labels = "".join(_labelled(report, "", "\n") for report in failed[:_MAX_ERRORS])
        return attempt._replace(
            outcome="failed" if first.when == "call" else "error",
            final=attempt.final and all(str(report.outcome) != "rerun" for report in failed),
            message=_labelled(first, failures.failure_message(first), " "),
            details=labels + failures.failure_text(*failed[:10]),
            line=failures.failure_line(first, item),
            broke_fixture=bool(attempt.shared) and failed[-1].when == "teardown",
        )
    # A subtest that is skipped or expected to fail does not decide for its test.
    for report in (report for report in reports if not hasattr(report, "context")):
        if hasattr(report, "wasxfail") or report.skipped:
            return attempt._replace(
                outcome=_marked_outcome(report),
                message=failures.skip_reason(report),
                by_mark=report.when == "setup" and any(m in item.keywords for m in _SKIP_MARKS),
            )
    return attempt


def _labelled(report: pytest.TestReport, text: str, separator: str) -> str:
    """Put a subtest's name and parameters before its text."""
    if not hasattr(report, "context"):
        return text
    label = (report.head_line or "").removeprefix(report.location[2]).strip()
    return failures.storable(label, failures.MAX_MESSAGE) + separator + text


def _is_failure(report: pytest.TestReport) -> bool:
    return report.outcome in ("failed", "rerun") or is_allowed_failure(report)


def _marked_outcome(report: pytest.TestReport) -> Outcome:
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return "skipped"


class SharedFixtureTimer(Feature):
    """Times the fixtures that tests share, so that the first and last test do not pay for them."""

    def __init__(self, announce: Callable[[FixtureStep], None]) -> None:
        self._announce = announce
        self._seconds: dict[str, float] = {}
        self._open: list[tuple[str, FixtureStep]] = []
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
        self._enter(scope, "setup")
        try:
            return (yield)
        finally:
            self._leave()
            fixturedef.addfinalizer(lambda: self._enter(scope, "teardown"))

    def _enter(self, scope: str, step: FixtureStep) -> None:
        self._charge()
        self._open.append((scope, step))
        self._announce(step)

    def _leave(self) -> None:
        self._charge()
        self._open.pop()
        self._announce(self._open[-1][1] if self._open else "")

    def _charge(self) -> None:
        """Add the time since the last change to the innermost fixture. One can start another."""
        now = walltime.now()
        if self._open:
            scope, _ = self._open[-1]
            self._seconds[scope] = self._seconds.get(scope, 0.0) + now - self._since
        self._since = now
