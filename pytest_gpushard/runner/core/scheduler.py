"""The state machine that follows what the workers do, until each test has a verdict.

It does no I/O itself. The controller gives it one input at a time, and carries out the actions that
it returns. Here one worker crashes in the first of two tests, and is replaced::

    input                                actions
    Launched("gw0", slot=0)
    Received("gw0", Collected(...))      AnnounceTests
    Ready("gw0"), then Begin()           Send("gw0", "queue", items=[0, 1])
    Received("gw0", Started(item=0))     AnnounceStart
    Crashed("gw0", ...)                  Publish(a failure, to be answered), Release("gw0")
    Published("gw0", "settled")
    Exited("gw0")                        Start(slot=0)
    Launched("gw1", slot=0)
    ... Ready("gw1")
    Tick(...)                            Send("gw1", "queue", items=[1])
    Received("gw1", Ended(...))          Publish(a pass), Send("gw1", "shutdown")
    Received("gw1", Finished())          Release("gw1")
    Exited("gw1")                        Finish

This file decides what each result, crash and missed deadline means, by the rules of ``faults.py``.
After each, the ``Dispatcher`` of ``slots.py`` decides which worker runs what.
"""

from collections.abc import Sequence

from pytest_gpushard.keys import split_key
from pytest_gpushard.runner.core import faults, protocol
from pytest_gpushard.runner.core.balance import Costs
from pytest_gpushard.runner.core.faults import EXIT_SECONDS, Retries, overdue
from pytest_gpushard.runner.core.protocol import RetryDecision
from pytest_gpushard.runner.core.slots import Dispatcher, SchedulerConfig, Worker
from pytest_gpushard.support.parameter_values import match_items
from pytest_gpushard.support.text import duration
from pytest_gpushard.work import ALONE, SERIAL, Observation, Round, Stop, WorkSource

_MAX_FALSE_STARTS = 5
_FREE_A_WORKER = (
    protocol.Ended,
    protocol.AsksForNext,
    protocol.TestsReturned,
    protocol.ChoosesGpus,
)
"""After these messages there may be work to hand out."""


class Scheduler:
    """Turns each input into the actions that it calls for."""

    def __init__(
        self, config: SchedulerConfig, costs: Costs, source: WorkSource | None = None
    ) -> None:
        self._retries = Retries()
        self.dispatcher = Dispatcher(config, costs, source, self._retries.history_of)
        self.stopped_by: tuple[str, Stop] | None = None
        """The first worker whose pytest was cut short, and why."""
        self._workers = self.dispatcher.workers
        self._config = config
        self._costs = costs
        self._source = source
        self._has_manifest = False
        self._awaits_answer = False
        """``Published`` is the next input, unless pytest first says that the run is stopping."""
        self._crashes = 0
        self._now = 0.0
        self._actions: list[protocol.Action] = []

    def listens_to(self, name: str) -> bool:
        """Return whether a worker's messages count. After a missed deadline they come too late."""
        worker = self._workers.get(name)
        return worker is not None and worker.state != "gone" and not worker.overdue

    def handle(self, event: protocol.Input, now: float) -> list[protocol.Action]:
        """Take one input, and return what the controller must do."""
        dispatcher = self.dispatcher
        self._now, self._actions = dispatcher.now, dispatcher.actions = now, []
        match event:
            case protocol.Received() if self.listens_to(event.worker):
                self._on_message(self._workers[event.worker], event.message)
                if isinstance(event.message, _FREE_A_WORKER) and not self._awaits_answer:
                    dispatcher.advance()
            case protocol.Published():
                self._awaits_answer = False
                self._settle(self._workers[event.worker], event.decision)
                dispatcher.advance()
            case protocol.Tick():
                self._kill_overdue_workers(event)
                if self._source and (revoked := self._source.pop_revoked()):
                    dispatcher.give_up(revoked)
                dispatcher.advance()
            case protocol.Launched():
                slot = dispatcher.slots[event.slot]
                slot.is_launching = False
                slot.worker = self._workers[event.worker] = Worker(event.worker, slot, now)
            case protocol.Ready() if event.worker in self._workers:
                self._on_ready(self._workers[event.worker])
            case protocol.Begin():
                if self._has_manifest and not (dispatcher.has_begun or dispatcher.is_stopping):
                    dispatcher.begin()
                dispatcher.advance()
            case protocol.SessionEnded() if event.worker in self._workers:
                self._workers[event.worker].has_ended_session = True
                self._workers[event.worker].begin("", now)
            case protocol.Crashed():
                self._on_crash(self._workers[event.worker], event)
            case protocol.GaveUp():
                self._workers[event.worker].may_crash = True
                self._release(self._workers[event.worker], has_crashed=False)
            case protocol.Exited():
                self._on_exit(self._workers.pop(event.worker), event)
                dispatcher.advance()
            case protocol.Stopping():
                dispatcher.is_stopping = True
        return self._actions

    # What workers say

    def _on_ready(self, worker: Worker) -> None:
        if worker.state != "starting" or worker.manifest is None:
            return  # Without a manifest its collection broke off, and it is about to say why.
        worker.state, worker.slot.start_seconds = "ready", self._now - worker.since
        expected = self.dispatcher.manifest
        if mismatch := faults.collection_mismatch(worker.name, expected, worker.manifest):
            self._abort(mismatch)
        else:
            worker.align(match_items(expected, worker.manifest))

    def _on_message(self, worker: Worker, message: protocol.Message) -> None:
        now = self._now
        match message:
            case protocol.Started():
                self._on_started(worker, message)
            case protocol.Ended() if message.is_late:
                self._publish_late(worker, message.seen, message.reports)
            case protocol.Ended():
                self._costs.learn(self._last_key(worker), message.seen)
                worker.awaits_answer = message.awaits_answer
                self._publish(worker, message.seen, message.reports, message.has_failed_report)
            case protocol.AsksForNext() if worker.state == "working" and not worker.has_last_test:
                worker.asks_after, worker.asked_at = worker.test_of(message.item), now
            case protocol.Abandoned():
                self._settle(worker, "settled")
            case protocol.Progressed():
                worker.begin("test", now, message.timeout)
            case protocol.InSharedFixture():
                worker.in_shared_fixture = message.step
            case protocol.Failing():
                worker.failure = worker.failure or message.text
                worker.may_retry &= message.may_retry
            case protocol.TearingDown():
                worker.begin("teardown", now, message.timeout)
            case protocol.TornDown():
                worker.begin("", now)
            case protocol.ChoosesGpus():
                self.dispatcher.machine = self.dispatcher.machine._replace(keeps_apart=False)
            case protocol.Retiring():  # With a dead GPU context, its exit may well crash.
                worker.may_crash = True
                worker.leave(now)
            case protocol.TestsReturned() if worker.thief:
                thief, worker.thief = worker.thief, None
                if message.next_item is not None:
                    worker.next_test = worker.test_of(message.next_item)
                self.dispatcher.move(list(map(worker.test_of, message.items)), worker.slot, thief)
            case protocol.Collected():
                worker.manifest = message.manifest
                if not self._has_manifest:
                    self._has_manifest = True
                    self.dispatcher.take(message.manifest)
                    self._actions.append(protocol.AnnounceTests(self.dispatcher.manifest))
            case Stop():
                self._stop(worker, message)
            case protocol.Finished():
                if worker.state != "leaving":
                    self._abort(
                        f"worker {worker.name} ended its session before it was told to. "
                        "Look for a plugin that replaces pytest_runtestloop."
                    )
                self._release(worker, has_crashed=False)

    def _on_started(self, worker: Worker, started: protocol.Started) -> None:
        assert worker.manifest
        worker.slot.false_starts = 0
        worker.begin("test", self._now, started.timeout)
        key = self.dispatcher.manifest.keys[worker.test_of(started.item)]
        # Where ids name only positions, this worker may know the test under another id.
        if (own_key := worker.manifest.keys[started.item]) != key:
            nodeid = started.nodeid.replace(split_key(own_key)[1], split_key(key)[1])
            started = started._replace(nodeid=nodeid)
        worker.last_test = started
        self._actions.append(protocol.AnnounceStart(worker.name, key, started))

    # What becomes of a test

    def _publish(
        self,
        worker: Worker,
        seen: Observation,
        reports: Sequence[bytes] | None,
        has_failed_report: bool,
    ) -> None:
        """Decide whether an attempt is its test's last, and have it logged and recorded."""
        started, test = worker.last_test, self._last_test(worker)
        assert started
        reruns_used = self._retries.reruns_used[test]
        decision: RetryDecision | None = "settled" if seen.is_last else "retrying"
        # Running out of memory beside other tests is no result of a repeat either.
        if self._config.allows_retries or (seen.cause == "oom" and has_failed_report):
            if seen.is_last and not self.dispatcher.is_stopping:
                decision = self._retries.decide(
                    worker, test, seen, has_failed_report=has_failed_report
                )
            if fault := self._retries.note(worker, test, seen, decision):
                self._actions.append(protocol.Fail(f"{self._last_key(worker)} {fault}"))
        # Only pytest knows whether a plugin wants a retry, or whether --maxfail is reached.
        waits = self._awaits_answer = decision is None or worker.awaits_answer
        self._actions.append(
            protocol.Publish(
                worker.name, test, started, seen, reports, decision, reruns_used, waits
            )
        )
        if decision and not waits:
            self._settle(worker, decision)

    def _publish_late(
        self, worker: Worker, seen: Observation, reports: Sequence[bytes] | None
    ) -> None:
        """Have an error logged and recorded that came after the verdict of a worker's last test."""
        started, test = worker.last_test, self._last_test(worker)
        assert started
        self._actions.append(protocol.Publish(worker.name, test, started, seen, reports, "late"))

    def _settle(self, worker: Worker, decision: RetryDecision) -> None:
        """Take the worker's last test off its queue, or keep it for a retry."""
        assert worker.last_test
        slot, test = worker.slot, self._last_test(worker)
        worker.failure, worker.may_retry = "", True
        if decision == "retrying":
            worker.begin("test", self._now, worker.last_test.timeout)
            return
        worker.begin("", self._now)
        if decision == "retry-fresh":
            slot.pinned = test
        else:
            slot.queue.pop(test, None)
        if decision == "retry-alone":
            self.dispatcher.postpone(test, Round(SERIAL, ALONE))
        if worker.awaits_answer and not self.dispatcher.is_stopping:
            self.dispatcher.command(worker, "go_on")
        worker.awaits_answer = False

    def _last_test(self, worker: Worker) -> int:
        assert worker.last_test
        return worker.test_of(worker.last_test.item)

    def _last_key(self, worker: Worker) -> str:
        return self.dispatcher.manifest.keys[self._last_test(worker)]

    # How workers end

    def _kill_overdue_workers(self, tick: protocol.Tick) -> None:
        timeouts = self._config.timeout, self._config.start_timeout
        for worker in (self._workers[name] for name in tick.living if self.listens_to(name)):
            worker.overdue = overdue(worker, tick.queued_at, *timeouts)
            if worker.overdue:
                self._actions.append(protocol.Kill(worker.name, dump_stacks=True))

    def _on_crash(self, worker: Worker, crash: protocol.Crashed) -> None:
        if crash.traceback:
            reason = crash.traceback.strip().rpartition("\n")[2]
            self._stop(worker, Stop("error", reason, details=crash.traceback))
        elif worker.state == "leaving" and not worker.activity:
            self._fail_if_unclean(worker, crash.end, "as it finished")
        else:
            self._blame(worker, crash.end)
            self._crashes += 1
            limit = self._config.max_crashes
            if limit is not None and self._crashes > limit:
                self._abort(f"more workers crashed than --max-worker-restart={limit} allows.")
        self._release(worker, has_crashed=True)

    def _blame(self, worker: Worker, end: protocol.ProcessEnd) -> None:
        """Fail the test that a dead worker was running, or the run if it was running none."""
        if worker.activity:
            is_allowed = self._last_test(worker) in self.dispatcher.manifest.allowed_failures
            seen = faults.observe_death(worker, end, self._now, is_allowed=is_allowed)
            if worker.activity == "teardown":
                self._publish_late(worker, seen, None)
            else:
                self._publish(worker, seen, None, has_failed_report=True)
        elif worker.last_test:
            message = faults.crash_outside_tests(worker, end, "between tests")
            self._actions.append(protocol.Fail(message, end.stacks))
        else:
            self._note_false_start(worker, end)

    def _note_false_start(self, worker: Worker, end: protocol.ProcessEnd) -> None:
        worker.slot.false_starts += 1
        how = f"{worker.name} {worker.overdue or end.description}"
        # A crash may be chance, but a hang would cost the whole start-timeout again.
        if worker.overdue or worker.slot.false_starts >= _MAX_FALSE_STARTS:
            self._abort(
                f"no worker gets as far as a test: {how}. "
                "Look at what the test files and conftests do as they are imported.",
                end.stacks,
            )
        elif worker.slot.false_starts == 1:
            message = f"worker {how} before its first test, and is replaced."
            self._actions.append(protocol.Warn(message))

    def _release(self, worker: Worker, *, has_crashed: bool) -> None:
        worker.state, worker.thief, worker.asks_after = "gone", None, None
        # After a clean exit, a server that one of its fixtures started may serve other workers.
        kill_children = has_crashed or worker.may_crash
        self._actions.append(protocol.Release(worker.name, has_crashed, kill_children))

    def _on_exit(self, worker: Worker, event: protocol.Exited) -> None:
        worker.slot.worker = None
        if event.was_killed:
            message = (
                f"worker {worker.name} did not exit after its pytest had finished, and was killed "
                f"after {duration(EXIT_SECONDS)}. "
                "Look for a thread that a test left running."
            )
            self._actions.append(protocol.Warn(message))
        elif event.end:
            self._fail_if_unclean(worker, event.end, "as Python exited")

    def _fail_if_unclean(self, worker: Worker, end: protocol.ProcessEnd, when: str) -> None:
        if not end.is_clean and not worker.may_crash:
            message = faults.crash_outside_tests(worker, end, when)
            self._actions.append(protocol.Fail(message, end.stacks))

    def _stop(self, worker: Worker, stop: Stop) -> None:
        """Stop the run for the reason that cut a worker's pytest short."""
        worker.begin("", self._now)
        worker.leave(self._now)
        worker.may_crash = True
        self.stopped_by = self.stopped_by or (worker.name, stop)
        self.dispatcher.is_stopping = True
        self._actions.append(protocol.StopRun())

    def _abort(self, message: str, details: str = "") -> None:
        """Fail the run and stop it, unless it is stopping already."""
        if not self.dispatcher.is_stopping:
            self.dispatcher.is_stopping = True
            self._actions += [protocol.Fail(message, details), protocol.StopRun()]
