"""Let a failure be seen and recorded without failing the job."""

import traceback
from collections.abc import Generator

import pytest

from pytest_gpushard.workers.feature import Feature
from pytest_gpushard.workers.run import Run

_EXCUSED = "gpushard_excused"


def excuse(report: pytest.TestReport, reason: str) -> None:
    """Show the failure as an expected one, which pytest and other plugins already understand."""
    report.outcome = "skipped"
    vars(report).update({"wasxfail": reason, _EXCUSED: True})


def is_excused(report: pytest.TestReport) -> bool:
    return hasattr(report, _EXCUSED)


class Excuser(Feature):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._subtest_failed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """A shared fixture that fails to end is not the fault of whichever test came last."""
        error = call.excinfo.value if call.excinfo and call.when == "teardown" else None
        if error and item in self._run.excuses and _is_from_shared_fixture(error):
            self._run.notes["cause"] = "teardown"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        """Acts only now, so that pytest-rerunfailures has seen the failure for what it is."""
        is_shared = report.when == "teardown" and self._run.notes.get("cause") == "teardown"
        if self._run.item and not is_shared and (reason := self._run.excuses.get(self._run.item)):
            is_subtest = hasattr(report, "context")
            # pytest would yet fail a passing test for its subtests.
            inherits = self._subtest_failed and report.when == "call" and not is_subtest
            self._subtest_failed = is_subtest and (self._subtest_failed or report.failed)
            if report.failed or (inherits and report.passed):
                excuse(report, reason)
        return (yield)


def _is_from_shared_fixture(error: BaseException) -> bool:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        isinstance(owner, pytest.FixtureDef) and owner.scope != "function" for owner in owners
    ) or any(map(_is_from_shared_fixture, getattr(error, "exceptions", ())))
