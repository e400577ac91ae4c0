"""A worker's loop: run what the controller queues, and give back what it asks for.

xdist's own loop holds each test until it knows the next, and that next one can then no longer
go to an idle worker. This one only peeks.
"""

import marshal
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_gpushard import _compat, clock
from pytest_gpushard.model import Attempt
from pytest_gpushard.workers import failures
from pytest_gpushard.workers.feature import Feature
from pytest_gpushard.workers.messages import (
    Abandoned,
    Collected,
    Ended,
    Failing,
    GaveUp,
    Location,
    Message,
    Progressed,
    Refused,
    Resting,
    Retiring,
    Started,
    TeardownFailed,
    TearingDown,
    Warned,
)
from pytest_gpushard.workers.run import Run
from pytest_gpushard.workers.stacks import record_stacks


class _Unknown(pytest.Item):
    """Stands for a next test that is not known yet: only session fixtures outlive this one."""

    def runtest(self) -> None:
        raise NotImplementedError


class WorkerLoop(Feature):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._input = run.worker_input
        self._xdist = _compat.XdistWorker(run.config)
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()
        self._queue_is_all = self._stopping = self._awaits_answer = False
        self._index = 0
        self._has_verdict = False
        self._reports: list[bytes] = []
        self._attempt: Attempt | None = None
        # Only the controller knows which failures count: it retries some.
        self._stops_at_failures = bool(run.config.option.maxfail)
        run.config.option.maxfail = 0
        run.collected.listen(lambda manifest: self._send(Collected(manifest)))
        run.warn.listen(lambda message: self._send(Warned(message)))
        run.attempted.listen(self._end_attempt)
        run.progressed.listen(lambda: self._send(Progressed()))
        run.poisoned.listen(self._retire)

    def pytest_sessionstart(self) -> None:
        record_stacks(self._input["gpushard_stacks"])
        _compat.hasten_rerun_counts(self._run.config)

    def pytest_sessionfinish(self) -> None:
        if isinstance(error := sys.exc_info()[1], pytest.UsageError):
            self._send(Refused(tuple(map(str, error.args))))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # Fix the key now: xdist may yet append a group to the id.
        self._run.locate(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._xdist.take_over(self._obey, self._keep_report)
        time.sleep(self._input.get("rampdelay", 0))
        unknown = _Unknown.from_parent(session, name="")
        previous: pytest.Item | None = None
        announced: pytest.Item | None = None
        while not (session.shouldfail or session.shouldstop) and (step := self._next()):
            self._index, following = step
            item = session.items[self._index]
            if previous and announced not in (item, unknown):
                self._tear_down(previous, item)
            if following is not None:
                announced = session.items[following]
            else:
                announced = None if self._queue_is_all else unknown
            self._run_item(item, announced)
            previous = item
        if previous and announced:
            self._tear_down(previous, None)
        return True

    def pytest_runtest_logstart(self, nodeid: str, location: Location) -> None:
        self._send(Started(self._index, nodeid, location))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and report.when != "teardown":
            self._send(Failing(failures.failure_text(report)))
        if report.when == "teardown" and _compat.delays_reruns(item):
            self._send(Resting())
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        self._flush()

    def _next(self) -> tuple[int, int | None] | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopping or (self._queue and not self._awaits_answer)
            )
            if self._stopping:
                return None
            return self._queue.popleft(), self._queue[0] if self._queue else None

    def _run_item(self, item: pytest.Item, following: pytest.Item | None) -> None:
        self._has_verdict = False
        self._xdist.point_at(self._index)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        self._flush()
        if not self._has_verdict:
            self._send(Abandoned(self._index))

    def _tear_down(self, previous: pytest.Item, following: pytest.Item | None) -> None:
        """End the fixtures that were kept for a test that has not come."""
        self._send(TearingDown())
        started = clock.now()
        report = _compat.finish_teardown(previous, following)
        # In a poisoned process every teardown may fail, and the culprit is already named.
        if report and not self._run.is_poisoned:
            attempt = Attempt(
                self._run.key(previous),
                "error",
                started,
                worker=self._run.worker_id,
                final=False,
                message=failures.failure_message(report),
                details=failures.failure_text(report),
                cause="teardown",
            )
            data = previous.config.hook.pytest_report_to_serializable(
                config=previous.config, report=report
            )
            self._send(TeardownFailed(attempt, marshal.dumps(data)))
        self._send(Resting())

    def _keep_report(self, data: dict[str, Any]) -> None:
        # Unlike pickle, this takes no object that would make the controller import a framework.
        self._reports.append(marshal.dumps(data))

    def _end_attempt(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def _flush(self) -> None:
        if (attempt := self._attempt) is None:
            return
        self._has_verdict |= attempt.final
        waits = self._awaits_answer = self._stops_at_failures and attempt.fails_the_job
        self._send(Ended(self._index, attempt, self._reports, waits))
        self._attempt, self._reports = None, []

    def _retire(self) -> None:
        self._stopping = True
        self._send(Retiring())

    def _obey(self, command: str, arguments: dict[str, Any]) -> None:
        """Called in execnet's thread."""
        with self._changed:
            if command == "queue":
                self._queue.extend(arguments["items"])
                self._queue_is_all = arguments["is_all"]
            elif command == "give_up":
                self._give_up(arguments["units"])
            elif command == "go_on":
                self._awaits_answer = False
            elif command == "shutdown":
                self._stopping = True
            self._changed.notify()

    def _give_up(self, units: Sequence[Sequence[int]]) -> None:
        waiting = set(self._queue)
        given = {item for unit in units if waiting.issuperset(unit) for item in unit}
        self._queue = deque(item for item in self._queue if item not in given)
        self._send(GaveUp(sorted(given)))

    def _send(self, message: Message) -> None:
        self._input["gpushard_channel"].send(pickle.dumps(message))
