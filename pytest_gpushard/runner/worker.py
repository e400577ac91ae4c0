"""Run the tests that the controller queues, and give back those that it asks for.

pytest's hooks get the next test as ``nextitem``, and None in a process's last test. So xdist's loop
takes the next test off the queue before it runs the present one. Our loop takes it as late as it
can, usually as the teardown begins, so an idle worker can still have it until then.
"""

import io
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.pytest import finish_teardown, shared_parameters
from pytest_gpushard.compat.rerunfailures import (
    count_failures_with,
    passes_rerun_filters,
    rerun_condition_holds,
    rerun_count,
    rerun_delay,
    rerun_filter,
)
from pytest_gpushard.compat.torch import end_compile_pools_quickly
from pytest_gpushard.compat.xdist import XdistWorker
from pytest_gpushard.keys import join_key
from pytest_gpushard.model import Attempt
from pytest_gpushard.runner import failures, supervisor
from pytest_gpushard.runner.api import Feature, Run, WorkerConfig
from pytest_gpushard.runner.channel import pack_report, send
from pytest_gpushard.runner.children import prepare_children
from pytest_gpushard.runner.core.protocol import (
    CRASH_ERRORS,
    Abandoned,
    AsksForNext,
    Collected,
    DebuggerSays,
    Ended,
    Failing,
    InSharedFixture,
    Message,
    Progressed,
    Retiring,
    RetryRule,
    Started,
    TearingDown,
    TestsReturned,
    TornDown,
    Warned,
)
from pytest_gpushard.runner.preload.libraries import package_of
from pytest_gpushard.runner.preload.quick_exit import expect_abrupt_exit
from pytest_gpushard.runner.process import record_stacks
from pytest_gpushard.work import PARALLEL, Findings, Manifest, Observation

_HEAD_START_SECONDS = 10.0
"""How long we let pytest-timeout act on a mark first, since it can keep the worker alive."""
_PASS_NEXTITEM_ON = ("_pytest", "pytest_gpushard", "pytest_rerunfailures")
"""Their ``pytest_runtest_protocol`` hooks need ``nextitem`` only for the teardown."""


class _Unknown(pytest.Item):
    """A placeholder for a next test that is not known yet. It keeps only session fixtures."""

    def runtest(self) -> None:
        raise NotImplementedError


class WorkerLoop(Feature):
    """Replaces pytest's test loop in a worker, and reports each step to the controller."""

    def __init__(self, run: Run, worker: WorkerConfig) -> None:
        self._run = run
        self._worker = worker
        self._xdist = XdistWorker(run.config)
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()
        self._queue_is_all = self._stopping = self._awaits_answer = False
        self._index = 0
        self._next_index: int | None = None
        self._given: pytest.Item | None = None
        """The ``nextitem`` with which the running test began."""
        self._announced: pytest.Item | None = None
        """The ``nextitem`` that its teardown gets."""
        self._is_guess = False
        self._collected: dict[pytest.Item, int] = {}
        self._debugger = WorkerDebugger(run.config, self._stop_timeout)
        self._debugger.register(run.config)
        self._histories: dict[int, tuple[int, str]] = {}
        self._started: Started | None = None
        self._is_in_attempt = self._has_verdict = self._has_failed_report = False
        self._deadline = math.inf
        self._reports: list[bytes] = []
        self._ended: tuple[Observation, Attempt] | None = None
        # Only the controller knows which failures count: it retries some.
        self._maxfail, self._failures = run.config.option.maxfail or 0, 0
        run.config.option.maxfail = 0
        run.events.collected.listen(self._send_manifest)
        run.warn.listen(lambda message: self._send(Warned(message)))
        run.events.observed.listen(self._end_attempt)
        run.events.read.listen(self._send)
        run.events.progressed.listen(self._restart_timeout)
        run.events.in_shared_fixture.listen(lambda step: self._send(InSharedFixture(step)))
        run.events.poisoned.listen(self._retire)
        run.events.worn_out.listen(self._retire)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        record_stacks(self._worker.stacks_file)
        count_failures_with(self._run.config, lambda: self._histories.get(self._index, (0, ""))[0])

    def pytest_unconfigure(self) -> None:
        end_compile_pools_quickly()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # Fix the key now: xdist may yet append a group to the id.
        self._run.locate(item)
        self._collected[item] = len(self._collected)

    @pytest.hookimpl(tryfirst=True)  # Before xdist's loop, which this one replaces.
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if self._run.settings.timeout and supervisor.IS_SUPPORTED:
            prepare_children(self._worker.stacks_file.parent)
        self._xdist.take_over(self._obey, self._keep_report)
        time.sleep(vars(session.config)["workerinput"].get("rampdelay", 0))
        session.config.pluginmanager.add_hookcall_monitoring(self._before_hook, lambda *_: None)
        # A plugin that takes nextitem with the whole protocol must get the real one at once.
        decides_early = any(
            "nextitem" in hook.argnames
            and package_of(hook.function.__module__) not in _PASS_NEXTITEM_ON
            for hook in session.config.hook.pytest_runtest_protocol.get_hookimpls()
        )
        unknown = _Unknown.from_parent(session, name="")
        previous: pytest.Item | None = None
        while not (session.shouldfail or session.shouldstop) and self._take_test():
            item = session.items[self._index]
            # The last teardown kept fixtures for a test that another worker has taken since.
            if previous and self._announced not in (item, unknown):
                self._tear_down(previous, item)
            if decides_early:
                self._decide_next()
            else:
                self._guess_next(unknown)
            if self._stopping:  # The run has stopped while we waited.
                self._announced = unknown
                break
            self._run_item(item, self._announced)
            previous = item
        if previous and self._announced:
            self._tear_down(previous, None)
        return True

    def pytest_runtest_logstart(self) -> None:
        self._flush()
        if not self._is_in_attempt:
            self._begin_attempt()

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Outermost, to see the final report.
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed:
            error = call.excinfo.value if call.excinfo else RuntimeError(report.longreprtext)
            may_retry = passes_rerun_filters(item, report, error)
            if self._run.draft.cause:  # pytest-rerunfailures leaves this one to us.
                may_retry = may_retry and rerun_condition_holds(item, error)
            self._send(Failing(failures.failure_text(report), may_retry))
        if report.when == "teardown" and (delay := rerun_delay(item)):
            self._restart_timeout(extra_seconds=delay)
        return report

    def _send_manifest(self, manifest: Manifest) -> None:
        # pytest also finishes a collection that an error cut short.
        if sys.exc_info()[1] is None:
            run, items = self._run, self._session.items
            keeps_order = must_keep_order(run, items, self._collected)
            scopes = fixture_scopes(run, items)
            later = (place for place, phase in manifest.phases.items() if phase != PARALLEL)
            needs = {place: run.rules.needs[items[place]] for place in later}
            manifest = manifest._replace(keeps_order=keeps_order, scopes=scopes, needs=needs)
            if keeps_order and any("order" in item.keywords for item in items):
                manifest = manifest._replace(has_order_marks=True)
            self._send(Collected(manifest))

    def _take_test(self) -> bool:
        """Wait for a test, and make it the running one. Return False to stop."""
        with self._changed:
            if self._next_index is not None:
                self._queue.appendleft(self._next_index)
            self._changed.wait_for(
                lambda: self._stopping or (self._queue and not self._awaits_answer)
            )
            if not self._stopping:
                self._index, self._next_index = self._queue.popleft(), None
            return not self._stopping

    def _guess_next(self, unknown: pytest.Item) -> None:
        """Name a next test for the time being. ``_before_hook`` puts the real one in its place."""
        with self._changed:
            self._announced = None if self._queue_is_all else unknown
            if self._queue:
                self._announced = self._session.items[self._queue[0]]
            self._is_guess = True

    def _before_hook(self, name: str, hooks: object, arguments: Any) -> None:
        # A test that is repeated gets its own parent as nextitem, until its last try.
        if name != "pytest_runtest_teardown" or arguments["nextitem"] is not self._given:
            return
        if self._has_failed_report and 0 < self._maxfail <= self._failures + 1:
            self._announced, self._is_guess = None, False  # As in pytest, this test is the last.
        elif self._is_guess:
            self._decide_next()
        arguments["nextitem"] = self._announced

    def _decide_next(self) -> None:
        """Keep the next test for this worker. If it has none, ask whether one will come."""

        def is_known() -> bool:
            return bool(self._queue) or self._queue_is_all or self._stopping

        with self._changed:
            must_ask = not is_known()
            if must_ask:
                self._pause_timeout()
                self._send(AsksForNext(self._index))
                self._changed.wait_for(is_known)
            self._announced, self._is_guess = None, False
            if self._queue and not self._stopping:
                self._next_index = self._queue.popleft()
                self._announced = self._session.items[self._next_index]
        if must_ask and self._is_in_attempt:
            self._restart_timeout()

    def _run_item(self, item: pytest.Item, following: pytest.Item | None) -> None:
        self._has_verdict, self._given = False, following
        self._xdist.point_at(self._index)
        if self._index in self._histories:
            self._run.rules.first_failures[item] = self._histories[self._index][1]
        self._started = Started(
            self._index,
            item.nodeid,
            item.location,
            rule_for(self._run, item),
            self._timeout_of(item),
        )
        self._begin_attempt()
        try:  # The verdict waits until every plugin's wrapper has returned, since one may crash.
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        finally:
            self._flush()
        if not self._has_verdict:
            self._send(Abandoned(self._index))

    def _begin_attempt(self) -> None:
        assert self._started
        self._is_in_attempt = True
        self._deadline = walltime.now() + (self._started.timeout or math.inf)
        self._send(self._started)

    def _restart_timeout(self, extra_seconds: float = 0.0) -> None:
        if self._started and self._started.timeout:
            self._stay_if_overdue()
            self._deadline = walltime.now() + self._started.timeout + extra_seconds
            self._send(Progressed(self._started.timeout + extra_seconds))

    def _pause_timeout(self) -> None:
        """Keep a wait for the controller from counting against the running test."""
        if self._is_in_attempt and self._started and self._started.timeout:
            self._stay_if_overdue()
            self._deadline = math.inf
            self._send(Progressed(0.0))

    def _stop_timeout(self) -> None:
        """Turn the timeout off for the rest of this test, because a debugger has started."""
        self._started = self._started and self._started._replace(timeout=0.0)
        self._deadline = math.inf
        self._send(Progressed(0.0))

    def _stay_if_overdue(self) -> None:
        """Wait to be killed, so that a test that ends between two checks still times out."""
        if walltime.now() > self._deadline:
            threading.Event().wait()

    def _timeout_of(self, item: pytest.Item) -> float:
        """Return the setting, or the test's own ``timeout`` mark where there is a setting."""
        timeout = self._run.settings.timeout
        if not timeout or (mark := item.get_closest_marker("timeout")) is None:
            return timeout
        try:
            own = max(float(mark.args[0] if mark.args else mark.kwargs["timeout"]), 0.0)
        except (KeyError, TypeError, ValueError):
            return timeout
        if own and item.config.pluginmanager.has_plugin("timeout"):
            return own + min(own, _HEAD_START_SECONDS)
        return own

    def _tear_down(self, previous: pytest.Item, following: pytest.Item | None) -> None:
        """End the fixtures that were kept for a test that has not come."""
        self._send(TearingDown(self._timeout_of(previous)))
        started = walltime.now()
        report = finish_teardown(previous, following)
        # In a poisoned process every teardown may fail, and the culprit is already named.
        if report and not self._run.is_poisoned:
            findings: Findings = {
                "message": failures.failure_message(report),
                "details": failures.failure_text(report),
                "cause": "teardown",
            }
            data = previous.config.hook.pytest_report_to_serializable(
                config=previous.config, report=report
            )
            seen = Observation("error", findings, started)
            self._send(Ended(seen, [pack_report(data)], is_late=True))
        self._send(TornDown())

    def _keep_report(self, data: dict[str, Any]) -> None:
        self._reports.append(pack_report(data))
        self._has_failed_report |= data["outcome"] == "failed"

    def _end_attempt(self, seen: Observation, attempt: Attempt) -> None:
        self._ended = seen, attempt

    def _flush(self) -> None:
        """Send the attempt that has ended, with its reports."""
        if self._ended is None:
            return
        seen, attempt = self._ended
        self._stay_if_overdue()
        self._is_in_attempt = False
        self._has_verdict |= attempt.final
        self._failures += attempt.fails_the_job
        waits = self._awaits_answer = bool(self._maxfail) and attempt.fails_the_job
        self._send(Ended(seen, self._reports, self._has_failed_report, waits))
        self._ended, self._reports, self._has_failed_report = None, [], False

    def _retire(self) -> None:
        self._stopping = True
        expect_abrupt_exit()
        self._send(Retiring())

    def _obey(self, command: str, arguments: dict[str, Any]) -> None:
        """Carry out a command of the controller. execnet calls this in its own thread.

        - ``queue`` adds tests, and says whether more may follow.
        - ``return_tests`` asks for units back, for an idle worker.
        - ``answer`` brings a line of input for the debugger.
        - ``go_on`` says that the last failure has not stopped the run.
        - ``shutdown`` ends the loop after the running test.
        """
        with self._changed:
            if command == "queue":
                self._queue.extend(arguments["items"])
                self._queue_is_all = arguments["is_all"]
                self._histories.update(arguments["histories"])
            elif command == "return_tests":
                self._return_tests(arguments["units"])
            elif command == "answer":
                self._debugger.answers.put(arguments["line"])
            elif command == "go_on":
                self._awaits_answer = False
            elif command == "shutdown":
                self._stopping = True
            self._changed.notify()

    def _return_tests(self, units: Sequence[Sequence[int]]) -> None:
        """Give back those of the units that have not begun, for an idle worker to take."""
        waiting = set(self._queue) - {self._next_index}
        given = {item for unit in units if waiting.issuperset(unit) for item in unit}
        self._queue = deque(item for item in self._queue if item not in given)
        self._send(TestsReturned(sorted(given), self._next_index))

    def _send(self, message: Message) -> None:
        send(self._run.config, message)


def must_keep_order(
    run: Run, items: Sequence[pytest.Item], collected: Mapping[pytest.Item, int]
) -> bool:
    """Return whether an option, a plugin or a parametrized fixture has chosen the order.

    Otherwise the controller is free to start with the longest tests.
    """
    option = run.config.getoption
    if run.settings.replay or run.seams.test_priorities:
        return True
    if run.seams.priorities or option("failedfirst", False) or option("newfirst", False):
        return True
    if not option("loadscopereorder", True) or any("order" in item.keywords for item in items):
        return True
    return any(
        collected.get(first, 0) > collected.get(second, 0)
        and run.phase_of(first) == run.phase_of(second)
        for first, second in pairwise(items)
    )


def fixture_scopes(run: Run, items: Sequence[pytest.Item]) -> dict[int, str]:
    """Name, by place in ``items``, the parameters of the shared fixtures that a test uses.

    Tests with the same name are best run in one stretch. For a fixture wider than a module, the
    name has no file, so that such a stretch spans files.
    """
    scopes = {}
    for place, item in enumerate(items):
        if parameters := shared_parameters(item):
            wide = [each for each in parameters if each[0] in ("session", "package")]
            scopes[place] = join_key("" if wide else run.locate(item)[0], str(wide or parameters))
    return scopes


def rule_for(run: Run, item: pytest.Item) -> RetryRule:
    """Return what the options and marks of pytest-rerunfailures allow for a test.

    It is found out before the test starts, since the controller needs it when the worker is dead.
    """
    if run.must_always_pass(item):
        return RetryRule(must_always_pass=True)
    if not (reruns := rerun_count(item)):
        return RetryRule()
    only, never = (_patterns(item, name) for name in ("only_rerun", "rerun_except"))
    never += tuple(
        f"^{error.__name__}:"
        for error in CRASH_ERRORS.values()
        if not rerun_condition_holds(item, error("the worker died"))
    )
    return RetryRule(reruns, only, never)


def _patterns(item: pytest.Item, name: str) -> tuple[str, ...]:
    """Return a filter as regular expressions. It may also name exception classes."""
    patterns = []
    for entry in rerun_filter(item, name):
        if isinstance(entry, type):
            names = [each.__name__ for each in CRASH_ERRORS.values() if issubclass(each, entry)]
            patterns.append(f"^(?:{'|'.join(names)}):")
        else:
            patterns.append(getattr(entry, "pattern", entry))
    return tuple(patterns)


class WorkerDebugger(Feature):
    """Connects pdb's input and output to the controller, and stops the test's timeout."""

    def __init__(self, config: pytest.Config, stop_timeout: Callable[[], None]) -> None:
        self._stop_timeout = stop_timeout
        self.answers: SimpleQueue[str] = SimpleQueue()
        self._terminal = _RemoteTerminal(config, self.answers)

    def pytest_enter_pdb(self, pdb: Any) -> None:
        self._stop_timeout()
        pdb.stdin = pdb.stdout = self._terminal
        pdb.use_rawinput = False


class _RemoteTerminal(io.TextIOBase):
    def __init__(self, config: pytest.Config, answers: "SimpleQueue[str]") -> None:
        self._config = config
        self._answers = answers

    def write(self, text: str) -> int:
        send(self._config, DebuggerSays(str(text)))
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        send(self._config, DebuggerSays("", awaits_answer=True))
        return self._answers.get()
