"""The state machine that keeps workers busy, phase after phase, until each test has a verdict.

It does no I/O itself. The controller gives it one input at a time, and carries out the actions that
it returns. Here one worker crashes in the first of two tests, and is replaced::

    input                                actions
    Launched("gw0", slot=0)
    Received("gw0", Collected(...))      AnnounceTests
    Ready("gw0"), then Begin()           Send("gw0", "queue", items=[0, 1])
    Received("gw0", Started(item=0))     AnnounceStart
    Crashed("gw0", ...)                  Publish(a failed attempt), Release("gw0")
    Published("gw0", "settled")
    Exited("gw0")                        Start(slot=0)
    Launched("gw1", slot=0)
    ... Ready("gw1")
    Tick(...)                            Send("gw1", "queue", items=[1])
    Received("gw1", Ended(item=1))       Publish(a passed attempt)
    Published("gw1", "settled")          Send("gw1", "shutdown")
    Received("gw1", Finished())          Release("gw1")
    Exited("gw1")                        Finish

A worker ends early when it crashes, misses a deadline (``deadlines.py``), or retires with a dead
GPU context. ``_needs_new_worker`` decides whether its slot then gets another.

pytest's hooks must learn that a test is a worker's last while that test still runs. So a worker
asks for more then, and ``_occupy`` finds it some or tells it that none will come.

With a ``WorkSource`` the slots start empty, and each claims more tests whenever it has none.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.model import Attempt
from pytest_gpushard.runner.core import faults, protocol
from pytest_gpushard.runner.core.balance import Costs, assign, make_units, take_over
from pytest_gpushard.runner.core.faults import EXIT_SECONDS, Retries, overdue
from pytest_gpushard.runner.core.protocol import RetryDecision
from pytest_gpushard.runner.core.state import Slot, Worker
from pytest_gpushard.support.parameter_values import match_items
from pytest_gpushard.support.text import duration
from pytest_gpushard.work import PARALLEL, SERIAL, Manifest, Phase, Stop, Unit, WorkSource

_MAX_FALSE_STARTS = 5
_PATIENCE_SECONDS = 1.0
"""How long a worker that asks for its next test waits for another worker to return some."""


@dataclass(frozen=True)
class SchedulerConfig:
    """The settings and options that the scheduler's decisions depend on."""

    slots: int
    """How many workers the parallel phase has. xdist starts these first ones itself."""
    dist: str = "load"
    together: Sequence[str] = ()
    timeout: float = 0.0
    start_timeout: float = 0.0
    max_crashes: int | None = None
    allows_retries: bool = True
    """False where tests are repeated on purpose, as in the nightly rerun."""


class Scheduler:
    """Decides which worker runs which test, and when a worker is started, killed or replaced."""

    _manifest: Manifest

    def __init__(
        self, config: SchedulerConfig, costs: Costs, source: WorkSource | None = None
    ) -> None:
        self.slots = [Slot(number, is_launching=True) for number in range(config.slots)]
        self.workers: dict[str, Worker] = {}
        """The workers whose process may still exist, by name."""
        self.has_begun = self.is_stopping = self.is_finished = False
        self.stopped_by: tuple[str, Stop] | None = None
        """The first worker whose pytest was cut short, and why."""
        self._config = config
        self._costs = costs
        self._source = source
        self._phase = PARALLEL
        self._retries = Retries()
        self._has_manifest = False
        self._later_phases: dict[Phase, list[int]] = {}
        self._crashes = 0
        self._now = 0.0
        self._actions: list[protocol.Action] = []

    @property
    def all_have_collected(self) -> bool:
        """Whether every slot has a worker that waits for its first tests."""
        return all(slot.worker and slot.worker.state == "ready" for slot in self.slots)

    def expected_order(self) -> list[str]:
        """Return the keys of the queued tests, by when each is expected to start."""
        starts: dict[int, float] = {}
        for slot in self.slots:
            seconds = (unit.seconds / len(unit.tests) for unit in slot.queue.values())
            starts.update(zip(slot.queue, accumulate(seconds, initial=0.0), strict=False))
        return [self._manifest.keys[test] for test in sorted(starts, key=starts.__getitem__)]

    def listens_to(self, name: str) -> bool:
        """Return whether a worker's messages count. After a missed deadline they come too late."""
        worker = self.workers.get(name)
        return worker is not None and worker.state != "gone" and not worker.overdue

    def handle(self, event: protocol.Input, now: float) -> list[protocol.Action]:
        """Take one input, and return what the controller must do."""
        self._now, self._actions = now, []
        match event:
            case protocol.Received() if self.listens_to(event.worker):
                self._on_message(self.workers[event.worker], event.message)
                if isinstance(event.message, protocol.AsksForNext | protocol.TestsReturned):
                    self._advance()
            case protocol.Published():
                self._on_published(self.workers[event.worker], event.decision)
                self._advance()
            case protocol.Tick():
                self._kill_overdue_workers(event)
                if self._source and (revoked := self._source.pop_revoked()):
                    self._give_up(revoked)
                self._advance()
            case protocol.Launched():
                slot = self.slots[event.slot]
                slot.is_launching = False
                slot.worker = self.workers[event.worker] = Worker(event.worker, slot, now)
            case protocol.Ready() if event.worker in self.workers:
                self._on_ready(self.workers[event.worker])
            case protocol.Begin():
                self._begin()
                self._advance()
            case protocol.SessionEnded() if event.worker in self.workers:
                self.workers[event.worker].has_ended_session = True
                self.workers[event.worker].begin("", now)
            case protocol.Crashed():
                self._on_crash(self.workers[event.worker], event)
            case protocol.GaveUp():
                self.workers[event.worker].may_crash = True
                self._release(self.workers[event.worker], has_crashed=False)
            case protocol.Exited():
                self._on_exit(self.workers.pop(event.worker), event)
                self._advance()
            case protocol.Stopping():
                self.is_stopping = True
        return self._actions

    # Phases and workers

    def _begin(self) -> None:
        if self.has_begun or self.is_stopping or not self._has_manifest:
            return
        self.has_begun = True
        if not self._source:
            self._set_aside(range(len(self._manifest.keys)))
            self._fill_queues(self._later_phases.pop(PARALLEL, []))

    def _set_aside(self, tests: Iterable[int]) -> None:
        """Keep each test for its phase."""
        for test in tests:
            self._later_phases.setdefault(self._phase_of(test), []).append(test)

    def _phase_of(self, test: int) -> Phase:
        return self._manifest.phases.get(test, PARALLEL)

    def _advance(self) -> None:
        """Do whatever the state of the slots calls for. It is safe to call at any time."""
        if self.is_finished:
            return
        if self.is_stopping:
            for worker in self.workers.values():
                if worker.state not in ("leaving", "gone"):
                    self._dismiss(worker)
        else:
            for worker in self.workers.values():
                if worker.has_last_test and worker.state == "working" and not worker.slot.queue:
                    self._dismiss(worker)
            if self._source and self.has_begun:
                self._claim_for_empty_slots(self._source)
            for slot in self.slots:
                if self._needs_new_worker(slot):
                    slot.is_launching = True
                    self._actions.append(protocol.Start(slot.number))
                elif self.has_begun and slot.worker and slot.worker.state == "ready":
                    slot.worker.state = "working"
                    self._send_tests(slot.worker, list(slot.queue))
            for slot in self.slots:
                if self.has_begun and slot.worker and slot.wants_tests:
                    self._occupy(slot.worker)
                elif slot.is_closed and not slot.queue and not slot.is_launching:
                    self._relieve_a_stuck_worker(slot)
        if not self.workers and not any(slot.is_launching for slot in self.slots):
            self._next_phase()

    def _needs_new_worker(self, slot: Slot) -> bool:
        """Return whether to start a worker for a slot, as a phase's first or as a replacement.

        A slot stays taken until its old process has exited, and so has released its GPU memory.
        """
        if slot.worker or slot.is_launching:
            return False
        if slot.queue or not self.has_begun:
            return True
        return not slot.is_closed and self._has_backlog()

    def _has_backlog(self) -> bool:
        return any(len(slot.queue) > 1 for slot in self.slots)

    def _next_phase(self) -> None:
        if self._source and not self.is_stopping:
            self._set_aside(self._source.claim_any_phase())
            if not self._later_phases and self._source.may_have_more():
                return  # The next tick asks again.
        if self.is_stopping or not self._later_phases:
            self.is_finished = True
            self._actions.append(protocol.Finish())
            return
        # The parallel phase comes again only if a source has more tests for it.
        phase = self._phase = min(self._later_phases)
        self.slots = list(map(Slot, range(self._config.slots if phase == PARALLEL else 1)))
        self._fill_queues(self._later_phases.pop(phase))
        self._actions.append(protocol.EnterPhase(phase))
        self._advance()

    def _dismiss(self, worker: Worker) -> None:
        """Shut down a worker that is not needed. One that is still importing is simply killed."""
        if worker.state == "starting":
            worker.may_crash = True
            self._actions.append(protocol.Kill(worker.name))
        else:
            self._command(worker, "shutdown")
        worker.slot.is_closed = True
        worker.leave(self._now)

    def _kill_overdue_workers(self, tick: protocol.Tick) -> None:
        timeouts = self._config.timeout, self._config.start_timeout
        for worker in (self.workers[name] for name in tick.living if self.listens_to(name)):
            worker.overdue = overdue(worker, tick.queued_at, *timeouts)
            if worker.overdue:
                self._actions.append(protocol.Kill(worker.name, dump_stacks=True))

    # Sharing out tests

    def _units_of(self, tests: Iterable[int]) -> list[Unit]:
        manifest, config = self._manifest, self._config
        seconds = {test: self._costs.test(manifest.keys[test]) for test in tests}
        return make_units(manifest, seconds, config.dist, Globs(config.together))

    def _fill_queues(self, tests: Sequence[int]) -> None:
        queues = assign(self._units_of(sorted(tests)), len(self.slots), self._costs.setup)
        if self._manifest.keeps_order:
            queues = [sorted(queue, key=lambda unit: unit.tests) for queue in queues]
        for slot, queue in zip(self.slots, queues, strict=True):
            slot.add(queue)

    def _occupy(self, idle: Worker) -> None:
        """Give a worker that wants tests some of another slot, or else let it finish."""
        if idle.state == "starting" and not self._has_backlog():
            self._dismiss(idle)
        if idle.state != "working":
            return
        others = [slot for slot in self.slots if slot is not idle.slot]
        asked = [slot.worker for slot in others if slot.worker and slot.worker.thief]
        waiting = {slot: units for slot in others if (units := slot.waiting())}
        own_request = next((worker for worker in asked if worker.thief is idle.slot), None)
        for victim in sorted(waiting, key=lambda s: -sum(unit.seconds for unit in waiting[s])):
            if not own_request and self._steal(idle.slot, victim, waiting[victim]):
                return
        if not idle.slot.queue:
            if not waiting and not asked:
                self._dismiss(idle)
        # It waits within a test, and a worker whose test holds the GIL may never answer.
        elif not asked or self._now - idle.asked_at > _PATIENCE_SECONDS:
            if own_request:
                own_request.thief = own_request.slot
            idle.has_last_test = True
            self._send_tests(idle, [])

    def _relieve_a_stuck_worker(self, closed: Slot) -> None:
        """Take tests for a new worker, if a test runs far longer than expected and holds them up.

        The slot's last worker could not wait to see that, since it had to end its last test.
        """
        if any(worker.thief is closed for worker in self.workers.values()):
            return
        for worker in self.workers.values():
            is_stuck = self._now - worker.since > _PATIENCE_SECONDS + closed.start_seconds
            if worker.state != "working" or not worker.activity or not is_stuck:
                continue
            if self._steal(closed, worker.slot, worker.slot.waiting()):
                return

    def _steal(self, thief: Slot, victim: Slot, waiting: Sequence[Unit]) -> bool:
        """Move tests to ``thief``, or ask their worker for them. Return False if neither pays."""
        owner = victim.worker
        if owner is None or owner.state != "working":
            # No worker holds these tests, so there is nobody to ask.
            units = take_over(waiting, float("inf"), self._costs.setup)
            self._move([test for unit in units for test in unit.tests], victim, thief)
            return True
        busy = self._costs.scaled(self._now - owner.since)
        if owner.thief or not (units := take_over(waiting, busy, self._costs.setup)):
            return False
        owner.thief = thief
        self._command(owner, "return_tests", units=[owner.items_of(unit.tests) for unit in units])
        return True

    def _move(self, tests: Sequence[int], victim: Slot, thief: Slot) -> None:
        chosen = set(tests)
        moved = {test: unit for test, unit in victim.queue.items() if test in chosen}
        for test in moved:
            del victim.queue[test]
        thief.queue |= moved
        if moved and thief.worker and thief.worker.state == "working":
            self._send_tests(thief.worker, list(moved))

    def _send_tests(self, worker: Worker, tests: list[int]) -> None:
        items = worker.items_of(tests)
        histories = {
            item: history
            for item, history in zip(items, map(self._retries.history_of, tests), strict=True)
            if history
        }
        is_all = worker.has_last_test or (len(self.slots) == 1 and not self._source)
        if is_all:
            worker.asks_after = None
        self._command(worker, "queue", items=items, is_all=is_all, histories=histories)
        if not worker.activity:
            worker.begin("", self._now)

    def _command(self, worker: Worker, name: str, **arguments: object) -> None:
        self._actions.append(protocol.Send(worker.name, name, arguments))

    # Claiming tests from a source

    def _join(self, source: WorkSource) -> None:
        self._set_aside(range(len(self._manifest.keys)))
        units = {phase: self._units_of(tests) for phase, tests in self._later_phases.items()}
        self._later_phases.clear()
        self._manifest = source.join(self._manifest, units, self._costs.setup)

    def _claim_for_empty_slots(self, source: WorkSource) -> None:
        for slot in self.slots:
            if not slot.wants_tests or not slot.may_claim:
                continue
            claimed = source.claim()
            # Another machine may have sorted a test into another phase than we do.
            self._set_aside(test for test in claimed if self._phase_of(test) != self._phase)
            units = self._units_of(t for t in claimed if self._phase_of(t) == self._phase)
            slot.add(units)
            if not units:
                slot.may_claim = False
                continue
            if slot.worker and slot.worker.state == "working":
                self._send_tests(slot.worker, [test for unit in units for test in unit.tests])
            for other in self.slots:  # Tests have turned up, so there may be more.
                other.may_claim = True

    def _give_up(self, tests: Collection[int]) -> None:
        """Drop those of the tests that have not begun, since they now run elsewhere."""
        nowhere = Slot(-1)
        for slot in self.slots:
            units = [unit.tests for unit in slot.waiting() if unit.tests[0] in tests]
            worker = slot.worker
            if worker is None or worker.state != "working":
                self._move([test for unit in units for test in unit], slot, nowhere)
            elif units and not worker.thief:
                worker.thief = nowhere
                self._command(worker, "return_tests", units=list(map(worker.items_of, units)))

    # What workers say

    def _on_ready(self, worker: Worker) -> None:
        if worker.state != "starting" or worker.manifest is None:
            return  # Without a manifest its collection broke off, and it is about to say why.
        worker.state, worker.slot.start_seconds = "ready", self._now - worker.since
        if mismatch := faults.collection_mismatch(worker.name, self._manifest, worker.manifest):
            self._abort(mismatch)
        else:
            worker.align(match_items(self._manifest, worker.manifest))

    def _on_message(self, worker: Worker, message: protocol.Message) -> None:
        now = self._now
        match message:
            case protocol.Started():
                self._on_started(worker, message)
            case protocol.Ended():
                self._costs.learn(message.attempt)
                worker.awaits_answer = message.awaits_answer
                attempt = message.attempt._replace(key=self._last_key(worker))
                self._publish(worker, attempt, message.reports, message.has_failed_report)
            case protocol.AsksForNext() if worker.state == "working" and not worker.has_last_test:
                worker.asks_after, worker.asked_at = worker.test_of(message.item), now
            case protocol.Abandoned():
                self._on_published(worker, "settled")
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
            case protocol.TeardownFailed():
                attempt = message.attempt._replace(key=self._last_key(worker))
                self._publish_teardown_error(worker, attempt, message.report)
            case protocol.Retiring():
                worker.may_crash = True
                worker.leave(now)
            case protocol.TestsReturned() if worker.thief:
                thief, worker.thief = worker.thief, None
                if message.next_item is not None:
                    worker.next_test = worker.test_of(message.next_item)
                self._move([worker.test_of(item) for item in message.items], worker.slot, thief)
            case protocol.Collected():
                worker.manifest = message.manifest
                if not self._has_manifest:
                    self._manifest, self._has_manifest = message.manifest, True
                    if self._source:
                        self._join(self._source)
                    self._actions.append(protocol.AnnounceTests(self._manifest))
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
        key = self._manifest.keys[worker.test_of(started.item)]
        # Where ids name only positions, this worker may know the test under another id.
        if (own_key := worker.manifest.keys[started.item]) != key:
            nodeid = started.nodeid.replace(split_key(own_key)[1], split_key(key)[1])
            started = started._replace(nodeid=nodeid)
        worker.last_test = started
        self._actions.append(protocol.AnnounceStart(worker.name, key, started))

    def _publish(
        self,
        worker: Worker,
        attempt: Attempt,
        reports: Sequence[bytes] | None,
        has_failed_report: bool,
    ) -> None:
        started, test = worker.last_test, self._last_test(worker)
        assert started
        if attempt.outcome != "passed":
            attempt = attempt._replace(values=self._manifest.values.get(test, ()))
        reruns_used = self._retries.reruns_used(test)
        decision: RetryDecision | None = "settled" if attempt.final else "retrying"
        if self._config.allows_retries:
            if attempt.final and not self.is_stopping:
                decision = self._retries.decide(
                    worker, test, attempt, has_failed_report=has_failed_report
                )
            if fault := self._retries.note(test, attempt, decision, started.retry):
                self._actions.append(protocol.Fail(fault))
        self._actions.append(
            protocol.Publish(worker.name, test, started, attempt, reports, decision, reruns_used)
        )

    def _publish_teardown_error(
        self, worker: Worker, attempt: Attempt, report: bytes | None
    ) -> None:
        assert worker.last_test
        self._actions.append(
            protocol.PublishTeardownError(worker.name, worker.last_test, attempt, report)
        )

    def _on_published(self, worker: Worker, decision: RetryDecision) -> None:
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
            self._later_phases.setdefault(SERIAL, []).append(test)
        if worker.awaits_answer and not self.is_stopping:
            self._command(worker, "go_on")
        worker.awaits_answer = False

    def _last_test(self, worker: Worker) -> int:
        assert worker.last_test
        return worker.test_of(worker.last_test.item)

    def _last_key(self, worker: Worker) -> str:
        return self._manifest.keys[self._last_test(worker)]

    # How workers end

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
            attempt = faults.attempt_for_death(worker, self._last_key(worker), end, self._now)
            if worker.activity == "teardown":
                self._publish_teardown_error(worker, attempt, None)
                return
            is_allowed = self._last_test(worker) in self._manifest.allowed_failures
            assert worker.last_test
            attempt = attempt._replace(
                excused=is_allowed and not worker.in_shared_fixture,
                repeat=worker.last_test.retry.must_always_pass,
            )
            self._publish(worker, attempt, None, has_failed_report=True)
        elif worker.last_test:
            message = faults.crash_outside_tests(worker, end, "between tests")
            self._actions.append(protocol.Fail(message, end.stacks))
        else:
            self._note_false_start(worker, end)

    def _note_false_start(self, worker: Worker, end: protocol.ProcessEnd) -> None:
        worker.slot.false_starts += 1
        how = f"{worker.name} {worker.overdue or end.description}"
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
        self.is_stopping = True
        self._actions.append(protocol.StopRun())

    def _abort(self, message: str, details: str = "") -> None:
        """Fail the run and stop it, unless it is stopping already."""
        if not self.is_stopping:
            self.is_stopping = True
            self._actions += [protocol.Fail(message, details), protocol.StopRun()]
