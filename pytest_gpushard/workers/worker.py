"""The controller's view of one worker, and of the place that it fills."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_gpushard import clock
from pytest_gpushard.workers.messages import Started
from pytest_gpushard.workers.process import WorkerProcess
from pytest_gpushard.workers.units import Unit


@dataclass(eq=False)
class Slot:
    """A queue and a share of the GPUs. They stay when the slot's worker is replaced."""

    number: int
    worker: "Worker | None" = None
    queue: dict[int, Unit] = field(default_factory=dict)
    """The tests that still need a verdict, in running order, each with its unit."""
    pinned: int | None = None
    """A test that awaits its retry in this slot's next, fresh process."""
    is_closed: bool = False
    """Its worker was sent home for want of work."""
    false_starts: int = 0
    """Workers in a row that died without having started a test."""

    def add(self, units: Iterable[Unit]) -> None:
        self.queue |= {test: unit for unit in units for test in unit.tests}

    def waiting(self) -> list[Unit]:
        """The units that another slot could take over."""
        is_busy = self.worker and (self.worker.state == "working" or self.worker.in_attempt)
        held = {self.pinned, next(iter(self.queue), None) if is_busy else None}
        firsts = (unit for test, unit in self.queue.items() if test == unit.tests[0])
        return [unit for unit in firsts if held.isdisjoint(unit.tests)]


@dataclass(eq=False)
class Worker:
    name: str
    slot: Slot
    process: WorkerProcess
    node: Any = None
    state: Literal["starting", "ready", "working", "leaving", "gone"] = "starting"
    since: float = field(default_factory=clock.now)
    """When it began what it is doing."""
    keys: Sequence[str] = ()
    last_test: Started | None = None
    activity: Literal["", "test", "teardown"] = ""
    in_attempt: bool = False
    failure: str = ""
    """How the attempt under way has failed so far."""
    overdue: str = ""
    """Why we killed it, if we did."""
    thief: Slot | None = None
    """The slot for which it has been asked to give tests up."""
    _items: dict[int, int] = field(default_factory=dict)
    _tests: dict[int, int] = field(default_factory=dict)

    @property
    def has_finished(self) -> bool:
        return hasattr(self.node, "workeroutput") or self.process.has_exited

    def align(self, keys: Sequence[str]) -> None:
        """Match its items to the manifest's tests, which another process may order otherwise."""
        places = defaultdict(list)
        for item in reversed(range(len(self.keys))):
            places[self.keys[item]].append(item)
        self._items = {test: places[key].pop() for test, key in enumerate(keys)}
        self._tests = {item: test for test, item in self._items.items()}

    def items_of(self, tests: Iterable[int]) -> list[int]:
        return [self._items[test] for test in tests]

    def test_of(self, item: int) -> int:
        return self._tests[item]

    def begin(self, activity: Literal["", "test", "teardown"]) -> None:
        self.activity, self.since = activity, clock.now()

    def command(self, name: str, **arguments: object) -> None:
        # If it has just died, the news is on its way.
        with suppress(OSError):
            self.node.sendcommand(name, **arguments)
