"""Split the workers' time into parts that add up to it.

A receipt's whole is its workers times its wall time, whether or not each worker was alive.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pytest_gpushard.model import Attempt, Receipt, is_possible
from pytest_gpushard.time_spent import SPENT, Spent
from pytest_gpushard.time_spent.workers import TimesRow, possible_attempts, worker_rows


@dataclass
class Tally:
    """Adds up the seconds of attempts, and their ``Spent`` values."""

    busy: float = 0.0
    fixtures: float = 0.0
    tuning: float = 0.0
    compiling: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    compiling_to_tune: float = 0.0
    shared: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, spent: Spent) -> None:
        """Count a value, unless it has an impossible time."""
        named = (*spent.compiling.values(), *spent.shared.values())
        if all(map(is_possible, (spent.fixtures, spent.tuning, spent.compiling_to_tune, *named))):
            self.fixtures += spent.fixtures
            self.tuning += spent.tuning
            self.compiling_to_tune += spent.compiling_to_tune
            for name, seconds in spent.compiling.items():
                self.compiling[name] += seconds
            for name, seconds in spent.shared.items():
                self.shared[name] += seconds


class Split:
    """Holds the time of one receipt, in seconds of one worker."""

    def __init__(self, receipt: Receipt) -> None:
        self.receipt = receipt
        self.workers = max(receipt.header.workers, 1)
        self.wall = receipt.seconds
        if not is_possible(self.wall):
            self.wall = 0.0
        self.rows = worker_rows(receipt)
        self.beside, self.alone = Tally(), Tally()
        """The tests of the parallel phase, whose time the workers share, and the others."""
        self.longest = self.parallel_seconds = 0.0
        """The parallel phase's longest test, and its time from the first test to the last."""
        self.filled_the_gpu = False
        firsts = self._add_up(possible_attempts(receipt))
        self._startup = _startup(receipt, firsts, self.rows, self.workers, self.wall)

    def _add_up(self, attempts: Iterable[Attempt]) -> dict[str, float]:
        """Return when each worker began its first test. A merge may pass a million attempts."""
        firsts: dict[str, float] = {}
        begin, end = math.inf, -math.inf
        for attempt in attempts:
            started, elapsed, tally = attempt.started, attempt.elapsed, self.alone
            if attempt.worker not in firsts:
                firsts[attempt.worker] = started
            if attempt.phase == "parallel":
                tally = self.beside
                if started < begin:
                    begin = started
                if started + elapsed > end:
                    end = started + elapsed
                if elapsed > self.longest:
                    self.longest = elapsed
            tally.busy += elapsed
            if attempt.cause == "oom":
                self.filled_the_gpu = True
            if attempt.attachments:
                for spent in SPENT.of(attempt):
                    tally.add(spent)
        self.parallel_seconds = max(end - begin, 0.0)
        return firsts

    @property
    def parts(self) -> dict[str, float]:
        """Return the parts. Each gets at most what is left, since a receipt's clocks may be off."""
        tallies, whole = (self.beside, self.alone), self.workers * self.wall
        left = busy = min(sum(each.busy for each in tallies), whole)
        parts = {"startup": min(self._startup, whole - busy)}
        for name, seconds in (
            ("compiling", sum(sum(each.compiling.values()) for each in tallies)),
            ("tuning", sum(each.tuning for each in tallies)),
            ("fixtures", sum(each.fixtures for each in tallies)),
        ):
            parts[name] = min(seconds, left)
            left -= parts[name]
        return parts | {"tests": left, "idle": whole - busy - parts["startup"]}

    @property
    def is_measured(self) -> bool:
        """Return whether it tells compiling, tuning and fixtures from the tests' own time."""
        return self.receipt.usage is not None or not self.receipt.attempts


def _startup(
    receipt: Receipt,
    firsts: Mapping[str, float],
    rows: Iterable[TimesRow],
    workers: int,
    wall: float,
) -> float:
    """Return the wait for the first worker's launch, and what each worker then took to start."""
    began, recorded = receipt.header.started, {row.name: row for row in rows}
    # The main process has no record, nor has a worker that was alive when its shard was killed.
    earliest = sorted(firsts, key=firsts.__getitem__)[:workers]
    unrecorded = [max(firsts[name] - began, 0) for name in earliest if name not in recorded]
    launch = min([wall, *unrecorded, *(row.launched for row in recorded.values())])
    return (
        launch * workers
        + sum(first - launch for first in unrecorded)
        + sum(row.seconds.startup + row.seconds.imports for row in recorded.values())
    )
