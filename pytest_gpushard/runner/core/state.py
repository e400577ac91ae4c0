"""What the scheduler knows of each worker and each slot.

A test is named by its index in the run's manifest, which is that of the first worker to collect.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_gpushard.runner.core.protocol import Started
from pytest_gpushard.work import FixtureStep, Manifest, Unit

Activity = Literal["", "test", "teardown"]


@dataclass(eq=False)
class Slot:
    """A place for one worker: a queue and a share of the GPUs. It outlives a crashed worker."""

    number: int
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
