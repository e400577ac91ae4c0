"""Run a test several times in a row, as ``Seams.repeats`` or ``Seams.conduct`` asks."""

import warnings
from collections.abc import Generator
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.pytest import (
    base_temp,
    finish_teardown,
    forget_failed_subtests,
    own_modules,
    run_once,
    shared_inputs,
    unreported,
)
from pytest_gpushard.model import Attempt
from pytest_gpushard.runner.api import Conduct, Feature, Repeats, Run, forget_last_error
from pytest_gpushard.runner.attempts import AttemptObserver
from pytest_gpushard.runner.review import is_allowed_failure
from pytest_gpushard.support.snapshot import Snapshot

_SHARED = (
    "It got the first try's parameters and fixtures, but globals and the project's files as the "
    "earlier tries left them."
)


class _SharedState:
    """Keeps the tries of one test from changing each other, or later tests.

    Every try starts with the parameters, class and wider fixtures that the first one got. The
    modules' globals are put back only after the last try, because a global often says that
    something has been done, such as registering an operator, that cannot be done twice.
    """

    def __init__(self, item: pytest.Item, wider_fixtures: set[pytest.FixtureDef[Any]]) -> None:
        self._item = item
        self._wider_fixtures = wider_fixtures
        self._modules = own_modules(item)
        self._before_first: Snapshot | None = None
        self._after_first: Snapshot | None = None
        self._is_last = False

    def begin_try(self, *, is_last: bool) -> None:
        """Undo what the previous try did to the test's inputs."""
        self._is_last = is_last
        if self._before_first is None:
            return
        if self._after_first is None:
            self._after_first = self._snapshot(*self._modules)
        self._before_first.restore()

    def enter_test(self) -> None:
        """Note that the wider fixtures are set up, and that the test's own code is next."""
        if self._is_last:
            # The earliest finalizer runs last, but still before those of wider fixtures.
            self._item.addfinalizer(self.end)
        elif self._before_first is None:
            self._before_first = self._snapshot()

    def add_fixture(self, value: object) -> None:
        """Save a wider fixture that the test asks for while it runs."""
        if self._before_first is not None:
            self._before_first.add([value])

    def end(self) -> None:
        """Leave everything as the first try left it."""
        if self._after_first is not None:
            self._after_first.restore()

    def _snapshot(self, *more: object) -> Snapshot:
        snapshot = Snapshot(self._modules, base_temp(self._item.config))
        snapshot.add([*shared_inputs(self._item, self._wider_fixtures), *more])
        return snapshot


class Repeater(Feature):
    """Replaces pytest's run protocol for a repeated test, and so pytest-rerunfailures' retries."""

    def __init__(self, run: Run, observer: AttemptObserver) -> None:
        self._run = run
        self._observer = observer
        self._has_logged_failure = False
        self._timer: tuple[pytest.Item | None, Any] = (None, None)
        self._wider_fixtures: set[pytest.FixtureDef[Any]] = set()
        self._state: _SharedState | None = None
        self._is_in_test = False

    @pytest.hookimpl(tryfirst=True)  # Before pytest's and pytest-rerunfailures' own protocols.
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        repeats, conduct = self._run.repeats_of(item), self._run.seams.conduct
        if not repeats and not conduct:
            return None
        seconds: list[float] = []
        properties = len(item.user_properties)
        self._state = state = _SharedState(item, self._wider_fixtures)
        try:
            if conduct and not repeats:
                self._hand_over(item, nextitem, conduct, state)
            while repeats and self._try(item, nextitem, repeats, seconds, state):
                del item.user_properties[properties:]
                self._restart_timer(item)
        finally:
            self._state = None
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            self._enter_test()
            return (yield)
        self._wider_fixtures.add(fixturedef)
        value = yield
        if self._state:
            self._state.add_fixture(value)
        return value

    @pytest.hookimpl(tryfirst=True)  # Before pytest calls the test.
    def pytest_runtest_call(self) -> None:
        self._enter_test()

    def _enter_test(self) -> None:
        if self._state and not self._is_in_test:
            self._is_in_test = True
            self._state.enter_test()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note a failed subtest. It is logged at once, and is not among the reports of its try."""
        self._has_logged_failure |= report.failed or is_allowed_failure(report)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)  # Before pytest-timeout ends the call.
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        self._timer = item, settings

    def _restart_timer(self, item: pytest.Item) -> None:
        """Give each try the whole limit of pytest-timeout, which would time all tries as one."""
        timed, settings = self._timer
        if timed is item and not settings.func_only:
            item.config.hook.pytest_timeout_cancel_timer(item=item)
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)

    def _try(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        repeats: Repeats,
        seconds: list[float],
        state: _SharedState,
    ) -> bool:
        """Run the test once, and add its time to ``seconds``. Return whether to run it again."""
        started = walltime.now()
        is_last = len(seconds) + 1 >= repeats.tries
        self._has_logged_failure = self._is_in_test = False
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        forget_failed_subtests(item)
        state.begin_try(is_last=is_last)
        # Between tries, keep the fixtures of the class, module and session set up.
        reports = run_once(item, nextitem if is_last else item.parent, log=False)
        seconds.append(walltime.now() - started)
        has_time = repeats.has_time(seconds)
        goes_on = has_time and not is_last and not self._must_end(item, repeats, reports)
        if not goes_on and not is_last:
            reports = self._finish(item, nextitem, state, reports)
        if goes_on and repeats.is_strict:
            self._observer.add_unlogged(reports)
        else:
            for report in reports:
                if report.failed and len(seconds) > 1:
                    report.sections.append(("gpushard", f"This was try {len(seconds)}. {_SHARED}"))
                item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return goes_on

    def _hand_over(
        self, item: pytest.Item, nextitem: pytest.Item | None, conduct: Conduct, state: _SharedState
    ) -> None:
        """Let a feature try the test, and log the reports that it returns."""
        run, properties = self._run, len(item.user_properties)
        has_run = False

        def try_once() -> tuple[list[pytest.TestReport], Attempt]:
            nonlocal has_run
            del item.user_properties[properties:]
            self._is_in_test, run.is_confirming = False, has_run
            self._restart_timer(item)
            run.events.progressed()
            state.begin_try(is_last=False)
            # Only the first try's warnings are shown.
            with warnings.catch_warnings(record=has_run), unreported(item) as subtests:
                setup, *others = run_once(item, item.parent, log=False)
            has_run, run.is_confirming = True, False
            forget_last_error()
            reports = [setup, *subtests, *others]
            return reports, self._observer.sum_up(item, reports)

        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = self._finish(item, nextitem, state, conduct(item, try_once))
        forget_failed_subtests(item, keep=sum(x.failed and hasattr(x, "context") for x in reports))
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _finish(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        state: _SharedState,
        reports: list[pytest.TestReport],
    ) -> list[pytest.TestReport]:
        """Tear down the fixtures that were kept for a further try, and add a failure of that."""
        state.end()
        if (failure := finish_teardown(item, nextitem)) is None:
            return reports
        if not self._run.is_poisoned:
            self._run.draft.cause, self._run.draft.may_be_allowed = "teardown", False
        return [*reports, failure] if reports[-1].failed else [*reports[:-1], failure]

    def _must_end(
        self, item: pytest.Item, repeats: Repeats, reports: list[pytest.TestReport]
    ) -> bool:
        if self._run.is_poisoned or item.session.shouldfail or item.session.shouldstop:
            return True
        if any(report.skipped and not hasattr(report, "wasxfail") for report in reports):
            return True
        has_failed = self._has_logged_failure or any(report.failed for report in reports)
        return repeats.is_strict and has_failed
