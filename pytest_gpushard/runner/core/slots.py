"""Keep every slot busy: start and dismiss its workers, and move tests between the queues.

The tests run round after round. ``allocate`` says how many slots a round has, and with which GPUs.
A round begins when every process of the last one is gone, so no GPU is ever given out twice.

pytest's hooks must learn that a test is a worker's last while that test still runs. So a worker
asks for more then, and ``_occupy`` finds it some or tells it that none will come.

With a ``WorkSource`` the slots start empty, and each claims more tests whenever it has none.

A test is named by its index in the run's manifest, which is that of the first worker to collect.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from pytest_gpushard.keys import Globs
from pytest_gpushard.runner.core import protocol
from pytest_gpushard.runner.core.balance import (
    Costs,
    Machine,
    allocate,
    assign,
    make_units,
    take_over,
)
from pytest_gpushard.runner.core.fitting import needs_of_large_tests
from pytest_gpushard.runner.core.protocol import Started
from pytest_gpushard.work import (
    FixtureStep,
    GpuMemory,
    Launch,
    Manifest,
    Phase,
    Round,
    Unit,
    WorkSource,
)

Activity = Literal["", "test", "teardown"]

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


@dataclass(eq=False)
class Slot:
    """A place for one worker: a queue and a share of the GPUs. It outlives a crashed worker."""

    number: int
    launch: Launch = Launch()
    worker: "Worker | None" = None
    is_launching: bool = False
    """A worker is being started, and has no name yet."""
    queue: dict[int, Unit] = field(default_factory=dict)
    """The tests that still need a verdict, in running order, each with its unit."""
    pinned: int | None = None
    """A test that waits for its retry in this slot's next, fresh process."""
    is_closed: bool = False
    """Its worker was shut down because no work was left."""
    start_seconds: float = 0.0
    """How long its last worker took to start and collect."""
    may_claim: bool = True
    """False once a ``WorkSource`` has had nothing for it."""
    false_starts: int = 0
    """How many workers in a row have died without starting a test."""

    def add(self, units: Iterable[Unit]) -> None:
        """Put units at the end of the queue."""
        self.queue |= {test: unit for unit in units for test in unit.tests}

    @property
    def wants_tests(self) -> bool:
        """Whether the queue is empty, or has only the test after which its worker asks for more."""
        if not self.queue:
            return True
        worker = self.worker
        return worker is not None and len(self.queue) == 1 and worker.asks_after in self.queue

    def waiting(self) -> list[Unit]:
        """Return the units that another slot could take over: those not yet begun."""
        held = {self.pinned}
        if self.worker and (self.worker.state == "working" or self.worker.activity == "test"):
            held.add(next(iter(self.queue), None))
        if self.worker and self.worker.state == "working":
            held.add(self.worker.next_test)
        units = (unit for test, unit in self.queue.items() if test == unit.tests[0])
        return [unit for unit in units if held.isdisjoint(unit.tests)]


@dataclass(eq=False)
class Worker:
    """One worker process, from its launch until its exit."""

    name: str
    slot: Slot
    since: float
    """When it began what it is doing now."""
    state: Literal["starting", "ready", "working", "leaving", "gone"] = "starting"
    manifest: Manifest | None = None
    last_test: Started | None = None
    activity: Activity = ""
    timeout: float = 0.0
    """How long its activity may take. 0 is no limit."""
    in_shared_fixture: FixtureStep = ""
    failure: str = ""
    """How the running attempt has failed so far."""
    may_retry: bool = True
    """Whether the filters of pytest-rerunfailures allow a retry after that failure."""
    awaits_answer: bool = False
    """It starts no test until it hears whether its last failure stops the run."""
    has_ended_session: bool = False
    may_crash: bool = False
    """A crash as it leaves is no news, because we killed it or have reported its fault."""
    overdue: str = ""
    """Why we killed it, if it missed a deadline."""
    thief: Slot | None = None
    """The idle slot for which it has been asked to return tests."""
    asks_after: int | None = None
    """The test whose successor it waits to hear of."""
    asked_at: float = 0.0
    next_test: int | None = None
    """A test that it has refused to return."""
    has_last_test: bool = False
    """It has been told that no more tests will come."""
    _items: Sequence[int] = ()
    _tests: dict[int, int] = field(default_factory=dict)

    def align(self, items: Sequence[int]) -> None:
        """Take, for each test of the run, its index among this worker's own items."""
        self._items = items
        self._tests = {item: test for test, item in enumerate(items)}

    def items_of(self, tests: Iterable[int]) -> list[int]:
        """Translate tests of the run into this worker's items."""
        return [self._items[test] for test in tests]

    def test_of(self, item: int) -> int:
        """Translate one of this worker's items into a test of the run."""
        return self._tests[item]

    def begin(self, activity: Activity, now: float, timeout: float = 0.0) -> None:
        """Note what the worker does from now on, and restart the clock of its deadline."""
        self.activity, self.since, self.timeout = activity, now, timeout

    def leave(self, now: float) -> None:
        """Note that the worker takes no more tests. A running test keeps its own deadline."""
        self.state, self.asks_after = "leaving", None
        if not self.activity:
            self.begin("", now)


class Dispatcher:
    """The half of the scheduler that hands out work. It adds what must be done to ``actions``.

    ``history_of`` gives what a worker must know of a test's earlier failures.
    """

    manifest: Manifest

    def __init__(
        self,
        config: SchedulerConfig,
        costs: Costs,
        source: WorkSource | None,
        history_of: Callable[[int], object],
    ) -> None:
        self.machine = Machine(config.slots)
        self.gpu_memory = GpuMemory()
        self.slots = [Slot(number, is_launching=True) for number in range(config.slots)]
        self.workers: dict[str, Worker] = {}
        """The workers whose process may still exist, by name."""
        self.has_begun = self.is_stopping = self.is_finished = False
        self.now = 0.0
        self.actions: list[protocol.Action] = []
        self._config = config
        self._costs = costs
        self._source = source
        self._history_of = history_of
        self._round = Round()
        self._later: dict[Round, list[int]] = {}
        """The tests that wait for their round."""
        self._taken_back = Slot(-1)
        """Holds the tests that left the present round, to take turns in another."""

    @property
    def all_have_collected(self) -> bool:
        """Whether every slot has a worker that waits for its first tests."""
        return all(slot.worker and slot.worker.state == "ready" for slot in self.slots)

    def first_starts(self, machine: Machine) -> list[protocol.Start]:
        """Take the machine, and return how the first workers must be started."""
        self.machine = machine
        for slot, launch in zip(self.slots, allocate(self._round.needs, machine), strict=True):
            slot.launch = launch
        return [protocol.Start(slot.number, slot.launch) for slot in self.slots]

    def expected_order(self) -> list[str]:
        """Return the keys of the queued tests, by when each is expected to start."""
        starts: dict[int, float] = {}
        for slot in self.slots:
            seconds = (unit.seconds / len(unit.tests) for unit in slot.queue.values())
            starts.update(zip(slot.queue, accumulate(seconds, initial=0.0), strict=False))
        return [self.manifest.keys[test] for test in sorted(starts, key=starts.__getitem__)]

    # Rounds and workers

    def take(self, manifest: Manifest) -> None:
        """Take the run's tests. Those that are too large to run side by side get later rounds."""
        self.manifest = manifest
        if self.gpu_memory.peaks:
            tests = range(len(manifest.keys))
            units = self._units_of(test for test in tests if manifest.round_of(test) == Round())
            large = needs_of_large_tests(units, manifest.keys, self.gpu_memory, self.machine)
            if large and manifest.has_order_marks:  # No later test may overtake one that waits.
                first, fewest = min(large), min(large.values(), key=lambda needs: needs.sharers)
                large = {
                    t: fewest for unit in units if max(unit.tests) >= first for t in unit.tests
                }
            self.manifest = manifest._replace(needs={**manifest.needs, **large})
        if self._source:
            self._join(self._source)

    def begin(self) -> None:
        """Share out the tests of the first round, and keep the others for theirs."""
        self.has_begun = True
        if not self._source:
            self._set_aside(range(len(self.manifest.keys)))
            self._fill_queues(self._units_of(self._later.pop(self._round, [])))

    def postpone(self, test: int, until: Round) -> None:
        """Keep a test for a later round."""
        self._later.setdefault(until, []).append(test)

    def _set_aside(self, tests: Iterable[int]) -> None:
        for test in tests:
            self.postpone(test, self.manifest.round_of(test))

    def advance(self) -> None:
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
            if self._round.needs.gpus and len(self.slots) > 1 and not self.machine.keeps_apart:
                # The suite has only now chosen its own GPUs or port, which these workers share.
                self._take_back(range(len(self.manifest.keys)), self._taken_back)
            elif self._source and self.has_begun:
                self._claim_for_empty_slots(self._source)
            for slot in self.slots:
                if self._needs_new_worker(slot):
                    slot.is_launching = True
                    self.actions.append(protocol.Start(slot.number, slot.launch))
                elif self.has_begun and slot.worker and slot.worker.state == "ready":
                    slot.worker.state = "working"
                    self._send_tests(slot.worker, list(slot.queue))
            for slot in self.slots:
                if self.has_begun and slot.worker and slot.wants_tests:
                    self._occupy(slot.worker)
                elif slot.is_closed and not slot.queue and not slot.is_launching:
                    self._relieve_a_stuck_worker(slot)
        if not self.workers and not any(slot.is_launching for slot in self.slots):
            self._next_round()

    def _needs_new_worker(self, slot: Slot) -> bool:
        """Return whether to start a worker for a slot, as a round's first or as a replacement.

        A slot stays taken until its old process has exited, and so has released its GPU memory.
        """
        if slot.worker or slot.is_launching:
            return False
        if slot.queue or not self.has_begun:  # Tests are handed out once all have collected.
            return True
        return not slot.is_closed and self._has_backlog()

    def _has_backlog(self) -> bool:
        return any(len(slot.queue) > 1 for slot in self.slots)

    def _next_round(self) -> None:
        self._set_aside(self._taken_back.queue)
        self._taken_back.queue.clear()
        if self._source and not self.is_stopping:
            self._set_aside(self._source.claim_any_phase())
            if not self._later and self._source.may_have_more():
                return  # The next tick asks again.
        if self.is_stopping or not self._later:
            self.is_finished = True
            self.actions.append(protocol.Finish())
            return
        # An earlier round comes again only if a source has more tests for it.
        phase, self._round = self._round.phase, min(self._later)
        units = self._units_of(sorted(self._later.pop(self._round)))
        launches = allocate(self._round.needs, self.machine)
        if not self._source:  # No more tests can turn up, so spare the workers that would idle.
            del launches[len(units) :]
        self.slots = [Slot(number, launch) for number, launch in enumerate(launches)]
        self._fill_queues(units)
        if self._round.phase != phase:
            self.actions.append(protocol.EnterPhase(self._round.phase))
        self.advance()

    def _dismiss(self, worker: Worker) -> None:
        """Shut down a worker that is not needed. One that is still importing is simply killed."""
        if worker.state == "starting":
            worker.may_crash = True
            self.actions.append(protocol.Kill(worker.name))
        else:
            self.command(worker, "shutdown")
        worker.slot.is_closed = True
        worker.leave(self.now)

    # Sharing out tests

    def _units_of(self, tests: Iterable[int]) -> list[Unit]:
        manifest, config = self.manifest, self._config
        seconds = {test: self._costs.test(manifest.keys[test]) for test in tests}
        return make_units(manifest, seconds, config.dist, Globs(config.together))

    def _fill_queues(self, units: Sequence[Unit]) -> None:
        queues = assign(units, len(self.slots), self._costs.setup)
        if self.manifest.keeps_order:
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
        elif not asked or self.now - idle.asked_at > _PATIENCE_SECONDS:
            if own_request:  # What it returns now goes back into its own queue.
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
            is_stuck = self.now - worker.since > _PATIENCE_SECONDS + closed.start_seconds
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
            self.move([test for unit in units for test in unit.tests], victim, thief)
            return True
        busy = self._costs.scaled(self.now - owner.since)
        if owner.thief or not (units := take_over(waiting, busy, self._costs.setup)):
            return False
        owner.thief = thief
        self.command(owner, "return_tests", units=[owner.items_of(unit.tests) for unit in units])
        return True

    def move(self, tests: Sequence[int], victim: Slot, thief: Slot) -> None:
        """Move tests that no worker holds from one queue to another."""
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
            for item, history in zip(items, map(self._history_of, tests), strict=True)
            if history
        }
        is_all = worker.has_last_test or (len(self.slots) == 1 and not self._source)
        if is_all:
            worker.asks_after = None
        self.command(worker, "queue", items=items, is_all=is_all, histories=histories)
        if not worker.activity:
            worker.begin("", self.now)

    def command(self, worker: Worker, name: str, **arguments: object) -> None:
        """Send a worker a command."""
        self.actions.append(protocol.Send(worker.name, name, arguments))

    # Claiming tests from a source

    def _join(self, source: WorkSource) -> None:
        """Give the source all tests, in units."""
        self._set_aside(range(len(self.manifest.keys)))
        units: dict[Phase, list[Unit]] = {}
        for (phase, _), tests in self._later.items():
            units.setdefault(phase, []).extend(self._units_of(tests))
        self._later.clear()
        self.manifest = source.join(self.manifest, units, self._costs.setup)

    def _claim_for_empty_slots(self, source: WorkSource) -> None:
        for slot in self.slots:
            if not slot.wants_tests or not slot.may_claim:
                continue
            claimed = source.claim()
            # Another machine may have sorted a test into another round than we do.
            round_of = self.manifest.round_of
            self._set_aside(test for test in claimed if round_of(test) != self._round)
            units = self._units_of(test for test in claimed if round_of(test) == self._round)
            slot.add(units)
            if not units:
                slot.may_claim = False
                continue
            if slot.worker and slot.worker.state == "working":
                self._send_tests(slot.worker, [test for unit in units for test in unit.tests])
            for other in self.slots:  # Tests have turned up, so there may be more.
                other.may_claim = True

    def give_up(self, tests: Collection[int]) -> None:
        """Drop those of the tests that have not begun, since they now run elsewhere."""
        self._take_back(tests, Slot(-1))

    def _take_back(self, tests: Collection[int], holder: Slot) -> None:
        """Move those of the tests that have not begun to a slot that has no worker."""
        for slot in self.slots:
            units = [unit.tests for unit in slot.waiting() if unit.tests[0] in tests]
            worker = slot.worker
            if worker is None or worker.state != "working":
                self.move([test for unit in units for test in unit], slot, holder)
            elif units and not worker.thief:
                worker.thief = holder
                self.command(worker, "return_tests", units=list(map(worker.items_of, units)))
