"""Decide whether a test leaks, which means that its memory grows every time it runs.

Each step of the check costs more than the one before, and most tests are cleared by the first.
"""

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
_FILLING_ROUNDS = (4, 8, 16)
"""Runs between two looks at whether growth has ended. In all they fill a cache of 32 entries."""
_FILLING_SECONDS = 10.0
_FILLING_HOST_BYTES = 512 << 20
_FILLING_DEVICE_BYTES = 2560 << 20
"""Enough for cuBLAS's workspaces, forward and backward, on each of torch's 32 streams."""
_TRACED_FRAMES = 10


@dataclass(frozen=True)
class Finding:
    """The growth that a test showed and, for a leak, the objects that it left behind."""

    growth: tuple[Growth, ...] = ()
    leftovers: Sequence[Leftover] = ()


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
        explain: Callable[[], list[Leftover]],
    ) -> Finding:
        """Judge a test that has just passed. ``run_again`` returns whether it passed once more.

        ``prepare`` is called before the first extra run. ``explain`` is called for a leak only,
        while its allocations are still traced.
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
            if not (steady := self._beyond_caches(steady, run_again)):
                return _noted(first, "once")
            leaks = (Growth(*each, tuple(r[each] for r in repeats), "leak") for each in steady)
            return Finding(tuple(leaks), explain())

    def _beyond_caches(self, steady: Reading, run_again: Callable[[], bool]) -> Reading:
        """Return the counters of ``steady`` whose growth no cache of limited size explains.

        Caches that declare their limit are emptied. Any other shows itself only by getting full.
        The growth has been confirmed already, so it stands if a run fails or a limit is reached.
        """
        meter, caches = self._meter, BoundedCaches()

        def read() -> Reading:
            caches.drop_growth()
            return meter.read_released()

        if not run_again():
            return steady
        has_filled_a_cache = caches.drop_growth()
        if not has_filled_a_cache and self._seconds_left <= 0:
            return steady
        reading = meter.read_released()
        started, runs = walltime.now(), 0

        def may_run() -> bool:
            nonlocal runs
            runs += 1
            return walltime.now() - started < self._seconds_left and _fits(steady, runs)

        # An emptied cache needs no filling, so a round of no runs shows whether it was the cause.
        for count in (0, *_FILLING_ROUNDS) if has_filled_a_cache else _FILLING_ROUNDS:
            if not all(may_run() and run_again() for _ in range(count)):
                break
            if count:
                # A cache that is cleared when it is full has shrunk by now.
                previous, reading = reading, read()
                steady = _common(steady, meter.growth(previous, reading))
            if steady and not run_again():
                break
            previous, reading = reading, read()
            if not (steady := _common(steady, meter.growth(previous, reading))):
                return {}
        self._seconds_left -= walltime.now() - started
        return steady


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
