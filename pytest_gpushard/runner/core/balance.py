"""Work out who gets what: the GPUs of each worker, and the tests of each worker.

``allocate`` shares out the GPUs. ``make_units`` groups the tests, ``Costs`` estimates them, and
``assign`` and ``take_over`` spread them. Nothing here knows what a worker is doing.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from pytest_gpushard.keys import Globs, join_key, split_key
from pytest_gpushard.model import TimingTable
from pytest_gpushard.support.longest_first import longest_first
from pytest_gpushard.support.ties import connected
from pytest_gpushard.timings.estimates import Estimator
from pytest_gpushard.work import (
    Launch,
    Manifest,
    Needs,
    Observation,
    SetupSeconds,
    Unit,
    priority_of,
    ties_of,
)

_GOOD_ENOUGH = 1.01
_CUTS_PER_WORKER = 8
_LONG_SHARE = 0.03
"""A unit is long when it takes this much of one worker's share, and stands out in its file."""


class Machine(NamedTuple):
    """What there is to share out. A GPU is its place in the machine's list."""

    workers: int
    """How many may run at once."""
    gpus: tuple[int, ...] = ()
    """Those that the caller made visible."""
    usable: tuple[int, ...] = ()
    """Those of them that one process can use together."""
    spreads: bool = True
    """Whether each of several workers gets one GPU, and not all of them."""
    pins: Mapping[int, tuple[int, ...]] = {}
    """By slot, the GPUs that the user has chosen for its workers."""
    keeps_apart: bool = True
    """False if workers would get in each other's way even with GPUs of their own."""
    memory: int = 0
    """The bytes of its smallest GPU, or 0 if that is unknown."""
    caps_memory: bool = False
    """Whether each worker is held to an even share of its GPU's memory."""


def allocate(needs: Needs, machine: Machine) -> list[Launch]:
    """Return a launch for each worker that may run tests with these needs at the same time."""
    if needs.gpus:
        at_once = min(machine.workers, len(machine.usable) // needs.gpus)
        # Where the user chooses the GPUs, we cannot tell that two workers have different ones.
        if needs.alone or machine.pins or not (machine.spreads and machine.keeps_apart):
            at_once = 1
        starts = range(0, max(at_once, 1) * needs.gpus, needs.gpus)
        shares = [machine.pins.get(0, machine.usable[at : at + needs.gpus]) for at in starts]
    elif needs.alone or machine.workers == 1:
        shares = [machine.pins.get(0, machine.gpus)]
    else:
        shares = _spread(machine, needs.sharers or machine.workers)
    users = Counter(gpu for share in shares for gpu in share)
    return [Launch(share, max(map(users.__getitem__, share), default=1)) for share in shares]


def _spread(machine: Machine, sharers: int) -> list[tuple[int, ...]]:
    """Return the GPUs of workers that may share them. An unpinned one gets the least used.

    The list ends before the first worker that would be more than ``sharers`` on its GPU.
    """
    users = Counter(gpu for share in machine.pins.values() for gpu in share)
    shares: list[tuple[int, ...]] = []
    for slot in range(machine.workers):
        share = machine.pins.get(slot, machine.gpus)
        if slot not in machine.pins and machine.spreads and share:
            share = (min(share, key=users.__getitem__),)
            users.update(share)
        if share and shares.count(share) == sharers:
            break
        shares.append(share)
    return shares


def make_units(
    manifest: Manifest, seconds: Mapping[int, float], dist: str, together: Globs
) -> list[Unit]:
    """Return the units for the tests in ``seconds``, which are those of one round."""
    uncut = {join_key(file.path, name) for file in manifest.files for name in file.uncut}
    ties = {
        test: ties_of(manifest.keys[test], manifest.groups.get(test, ()), dist, together, uncut)
        for test in seconds
    }
    # Nothing tells the results of two tests with one id apart, unless one worker has them all.
    counts = Counter(manifest.keys[test] for test in seconds)
    for test, own in ties.items():
        if counts[key := manifest.keys[test]] > 1:
            own.append(("id", key))
    return [
        Unit(
            tuple(tests),
            _scope_of(manifest, tests[0]),
            sum(seconds[test] for test in tests),
            priority_of(manifest.keys[tests[0]], manifest.priorities),
            manifest.round_of(tests[0]).needs,
        )
        for tests in connected(ties)
    ]


def _scope_of(manifest: Manifest, test: int) -> str:
    return manifest.scopes.get(test) or split_key(manifest.keys[test])[0]


class Costs:
    """Estimates in the timings' seconds, which may pass slower or faster than on this machine."""

    def __init__(self, table: TimingTable) -> None:
        self._files = table.files
        self._estimator = Estimator(table)
        self._expected = self._actual = 0.0
        self._recorded_session, self._session = table.session_seconds, 0.0
        self._setups: dict[str, float] = {}

    def test(self, key: str) -> float:
        """Return the expected seconds of a test."""
        return self._estimator.seconds(*split_key(key))

    def setup(self, scope: str) -> float:
        """Return the expected seconds for setting up the shared fixtures of a unit's scope."""
        if not (file := split_key(scope)[0]):  # It spans files.
            return self.scaled(self._session) or self._recorded_session
        if file in self._setups:
            return self.scaled(self._setups[file])
        if file in self._files:
            return self._files[file].setups.get("", 0.0)
        return self.scaled(sum(self._setups.values()) / len(self._setups)) if self._setups else 0.0

    def scaled(self, real_seconds: float) -> float:
        """Convert seconds on this machine into the timings' seconds."""
        return real_seconds * (self._expected / self._actual if self._actual > 0 else 1.0)

    def learn(self, key: str, seen: Observation) -> None:
        """Correct the estimates with an attempt that has just ended."""
        file, name = split_key(key)
        shared = seen.shared or {}
        self._expected += self._estimator.seconds(file, name)
        self._actual += seen.elapsed - sum(shared.values())
        self._setups[file] = max(self._setups.get(file, 0.0), shared.get("module", 0.0))
        self._session = max(self._session, shared.get("session", 0.0))


class _Piece(NamedTuple):
    """A file, or a part of one. The worker that runs it must set up the file's fixtures."""

    units: list[Unit]
    seconds: float


def assign(units: Sequence[Unit], workers: int, setup: SetupSeconds) -> list[list[Unit]]:
    """Return a queue for each worker. Each priority is spread over them all, the highest first."""
    if workers == 1:
        return [list(units)]

    def seconds_of(queue: list[Unit]) -> float:
        return sum(unit.seconds for unit in queue)

    by_priority: dict[int, list[Unit]] = {}
    for unit in units:
        by_priority.setdefault(unit.priority, []).append(unit)
    highest, *lower = sorted(by_priority, reverse=True) or [0]
    queues = _balanced(by_priority.get(highest, []), workers, setup)
    for priority in lower:
        more = sorted(_balanced(by_priority[priority], workers, setup), key=seconds_of)
        for queue in sorted(queues, key=seconds_of):
            queue += more.pop()
    return queues


def _balanced(units: Sequence[Unit], workers: int, setup: SetupSeconds) -> list[list[Unit]]:
    """Return a queue for each worker, with the longest work first.

    A file is cut only where that shortens the run, since each part sets up its fixtures again.
    """
    if not units:
        return [[] for _ in range(workers)]

    def piece(units: list[Unit]) -> _Piece:
        return _Piece(units, setup(units[0].scope) + sum(unit.seconds for unit in units))

    def deal(pieces: list[_Piece]) -> list[list[_Piece]]:
        return longest_first(pieces, workers, attrgetter("seconds"))

    by_scope: dict[str, list[Unit]] = {}
    for unit in units:
        by_scope.setdefault(unit.scope, []).append(unit)
    pieces = [piece(each) for each in by_scope.values()]
    share = sum(each.seconds for each in pieces) / workers
    ideal = max(share, *(setup(unit.scope) + unit.seconds for unit in units))

    best = latest = deal(pieces)
    for _ in range(_CUTS_PER_WORKER * workers):
        cuttable = [each for each in max(latest, key=_load) if len(each.units) > 1] or [
            each for each in pieces if len(each.units) > 1
        ]
        if _span(best) <= ideal * _GOOD_ENOUGH or not cuttable:
            break
        largest = max(cuttable, key=lambda each: each.seconds)
        pieces = [each for each in pieces if each is not largest]
        pieces += map(piece, _cut(largest.units))
        latest = deal(pieces)
        if _span(latest) < _span(best) * 0.998:
            best = latest
    return [_in_running_order(queue, share * _LONG_SHARE) for queue in best]


def take_over(waiting: Sequence[Unit], busy_seconds: float, setup: SetupSeconds) -> list[Unit]:
    """Return the units to move from the end of a busy worker's queue to an idle worker.

    The list is empty if setting their fixtures up again would cost more than it saves. The busy
    worker has spent ``busy_seconds`` on its present test. All figures are in the units' own
    estimate of seconds.
    """
    if not waiting:
        return []
    remaining = sum(unit.seconds for unit in waiting)
    start, taken = len(waiting), 0.0
    while start and (not taken or taken + waiting[start - 1].seconds <= remaining / 2):
        start -= 1
        taken += waiting[start].seconds or 1e-9
    scope = waiting[start].scope
    if scope != waiting[0].scope:
        # A file that has not been started moves whole, which costs nothing.
        while waiting[start - 1].scope == scope:
            start -= 1
    elif scope != waiting[-1].scope:
        # Leave the file that is under way, and take only the later ones.
        while waiting[start].scope == scope:
            start += 1
    elif remaining + busy_seconds <= 2 * setup(scope):
        return []
    return list(waiting[start:])


def _load(queue: Iterable[_Piece]) -> float:
    return sum(piece.seconds for piece in queue)


def _span(queues: Iterable[list[_Piece]]) -> float:
    return max(map(_load, queues))


def _cut(units: list[Unit]) -> tuple[list[Unit], list[Unit]]:
    """Split units in two: take out one that dominates, or else halve them in their order."""
    sums = list(accumulate(unit.seconds for unit in units))
    longest = max(units, key=lambda unit: unit.seconds)
    if longest.seconds > sums[-1] / 3:
        return [longest], [unit for unit in units if unit is not longest]
    middle = min(range(1, len(units)), key=lambda place: abs(sums[place - 1] - sums[-1] / 2))
    return units[:middle], units[middle:]


def _in_running_order(pieces: list[_Piece], long_seconds: float) -> list[Unit]:
    """Order a worker's units file by file. Long ones go first, so that the rest can be shared."""
    by_scope: dict[str, list[Unit]] = {}
    for piece in pieces:
        by_scope.setdefault(piece.units[0].scope, []).extend(piece.units)

    def length_if_long(unit: Unit, bar: float = long_seconds) -> float:
        return unit.seconds if unit.seconds > bar else 0.0

    for units in by_scope.values():
        bar = max(long_seconds, 2 * min(unit.seconds for unit in units))
        units.sort(key=lambda unit: (-length_if_long(unit, bar), unit.tests[0]))
    files = sorted(by_scope.values(), key=lambda units: -max(map(length_if_long, units)))
    return [unit for units in files for unit in units]
