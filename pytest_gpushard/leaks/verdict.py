"""Decide whether a test leaks, which means that its memory grows every time it runs.

Each step of the check costs more than the one before, and most tests are cleared by the first.
"""

import math
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pytest_gpushard import walltime
from pytest_gpushard.leaks.caches import BoundedCaches
from pytest_gpushard.leaks.leftovers import Leftover
from pytest_gpushard.leaks.meter import Meter, Reading
from pytest_gpushard.model import Growth, GrowthVerdict

CONFIRMING_RUNS = 3
_FILLING_ROUNDS = (4, 1, 8, 1, 16, 1)
"""The runs between readings, which in all fill a cache of 32 entries. A long round shows a cache
that is cleared when it is full, and a single run shows one that stays full."""
_FILLING_SECONDS = 10.0
_FILLING_HOST_BYTES = 512 << 20
_FILLING_DEVICE_BYTES = 2560 << 20
"""Enough for cuBLAS's workspaces, forward and backward, on each of torch's 32 streams."""
_TRACED_FRAMES = 10


@dataclass(frozen=True)
class Finding:
    """The growth that a test showed and, for a leak, lines on what it left behind."""

    growth: tuple[Growth, ...] = ()
    leftovers: Sequence[str] = ()


class Judge:
    """Judges the tests of one process."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._seconds_left = _FILLING_SECONDS
        """Only tests that do leak use this up, so a job with many leaks still ends soon."""

    def judge(
        self,
        before: Reading,
        prepare: Callable[[], object],
        run_again: Callable[[], bool],
        find: Callable[[], list[Leftover]],
        describe: Callable[[list[Leftover]], list[str]],
    ) -> Finding:
        """Judge a test that has just passed. ``run_again`` returns whether it passed once more.

        ``prepare`` is called before the first extra run. ``find`` is called once growth is
        confirmed, while allocations are still traced, and ``describe`` right after tracing ends.
        """
        meter = self._meter
        if not (grown := meter.growth(before, meter.read())):
            return Finding()
        after = meter.read_collected()
        if _is_level(meter, grown, before, after):
            return Finding()
        first = meter.growth(before, after)
        prepare()
        after = meter.read()
        if not run_again():
            return _noted(first, "unconfirmed")
        if _is_level(meter, grown, after, meter.read_collected()):
            return _noted(first, "once")
        # A test that replaces an older object leaves garbage that only a full collection frees.
        if _is_level(meter, grown, before, meter.read_collected(fully=True)):
            return Finding()

        # Emptying caches makes later tests fill them again, so it waits until growth has repeated.
        with _tracing():
            repeats: list[Reading] = []
            reading = meter.read_released()
            while len(repeats) < CONFIRMING_RUNS:
                if not run_again():
                    return _noted(first, "unconfirmed")
                previous, reading = reading, meter.read_released()
                repeats.append(meter.growth(previous, reading))
                if not (steady := _common(*repeats)):
                    meter.keep_caches_empty()
                    return _noted(first, "once")
            leftovers = find()
        lines = describe(leftovers)
        del leftovers  # They would keep alive what a cache lets go of.
        # Without tracing, which is slow, growth may show only in the counters that first saw it.
        if self._fills_a_cache(first | steady, steady, run_again):
            return _noted(first, "once")
        leaks = (Growth(*each, tuple(r[each] for r in repeats), "leak") for each in steady)
        return Finding(tuple(leaks), lines)

    def _fills_a_cache(
        self, growing: Reading, sizes: Reading, run_again: Callable[[], bool]
    ) -> bool:
        """Return whether caches of limited size explain why the counters of ``growing`` grow.

        Caches that declare their limit are emptied. Any other shows itself only by getting full.
        The growth, by ``sizes`` in each run, stands if a run fails or a limit is reached.
        """
        meter, caches = self._meter, BoundedCaches()
        if not run_again():
            return False
        # An emptied cache needs no filling, so a single run shows whether it was the cause.
        rounds = (1, *_FILLING_ROUNDS) if caches.drop_growth() else _FILLING_ROUNDS
        started, runs, reading = walltime.now(), 0, None
        for count in rounds:
            runs += count
            deadline = started + self._seconds_left if runs > 1 else math.inf
            if walltime.now() >= deadline or not _fits(sizes, runs):
                break
            previous = meter.read_released() if reading is None else reading
            if not all(walltime.now() < deadline and run_again() for _ in range(count)):
                break
            caches.drop_growth()
            reading = meter.read_released()
            if not (growing := _common(growing, meter.growth(previous, reading))):
                return True
        self._seconds_left -= walltime.now() - started
        return False


def _common(first: Reading, *others: Reading) -> Reading:
    """Return the part of a reading whose counters are in all the others too."""
    return {counter: size for counter, size in first.items() if all(counter in r for r in others)}


def _fits(growth: Reading, runs: int) -> bool:
    """Return whether so many runs of a test may keep their memory."""
    return all(
        size * runs <= (_FILLING_HOST_BYTES if device == "host" else _FILLING_DEVICE_BYTES)
        for (_, device), size in growth.items()
    )


def _is_level(meter: Meter, grown: Reading, before: Reading, collected: Reading) -> bool:
    """Return whether no counter has grown since ``before``, and none of ``grown`` has fallen.

    A counter that fell may have lost the garbage of earlier tests, which could hide a leak.
    """
    fallen = meter.growth(collected, before)
    return not meter.growth(before, collected) and fallen.keys().isdisjoint(grown)


def _noted(grown: Reading, verdict: GrowthVerdict) -> Finding:
    return Finding(tuple(Growth(*counter, (size,), verdict) for counter, size in grown.items()))


@contextmanager
def _tracing() -> Iterator[None]:
    if tracemalloc.is_tracing():
        yield
        return
    tracemalloc.start(_TRACED_FRAMES)
    try:
        yield
    finally:
        tracemalloc.stop()
