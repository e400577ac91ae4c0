"""Decide whether a test leaks, and describe the growth of its memory.

Each step of the check costs more than the one before, and most tests are cleared by the first.
"""

import functools
import gc
import math
import tracemalloc
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pytest_gpushard import walltime
from pytest_gpushard.decode import encode
from pytest_gpushard.leaks.leftovers import Leftover
from pytest_gpushard.leaks.probes import Meter, Reading
from pytest_gpushard.merge_api import MergeFeature, Results
from pytest_gpushard.model import Attempt, Growth, GrowthVerdict
from pytest_gpushard.modes import LEAK_CHECK
from pytest_gpushard.support.text import listing, plural, size_text

_CONFIRMING_RUNS = 3
_FILLING_ROUNDS = (4, 1, 8, 1, 16, 1)
"""The runs between readings, which in all fill a cache of 32 entries. A long round shows a cache
that is cleared when it is full, and a single run shows one that stays full."""
_FILLING_SECONDS = 10.0
_FILLING_HOST_BYTES = 512 << 20
_FILLING_DEVICE_BYTES = 2560 << 20
"""Enough for cuBLAS's workspaces, forward and backward, on each of torch's 32 streams."""
_TRACED_FRAMES = 10

_LRU_CACHE = type(functools.lru_cache(len))

_HEADINGS: dict[GrowthVerdict, str] = {
    "leak": "leaked",
    "unconfirmed": "grew, but could not be run again, so a leak is unconfirmed",
    "once": "grew only once, which is no leak",
}
_OBJECTS_HEADING = "What leaked:"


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
            while len(repeats) < _CONFIRMING_RUNS:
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
            # That single run is made even if the time is used up.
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


class BoundedCaches:
    """Every ``functools.lru_cache`` with a ``maxsize``, and every ``deque`` with a ``maxlen``."""

    def __init__(self) -> None:
        gc.unfreeze()  # Frozen objects are not listed, and most caches are made by an import.
        found: list[Any] = [each for each in gc.get_objects() if type(each) in (_LRU_CACHE, deque)]
        self._queues = [(each, list(each)) for each in found if type(each) is deque and each.maxlen]
        self._functions = {
            each: each.cache_info().currsize
            for each in found
            if type(each) is _LRU_CACHE and each.cache_info().maxsize
        }

    def drop_growth(self) -> bool:
        """Free what the caches have gained, and return whether any had gained something."""
        has_grown = False
        for queue, old in self._queues:
            if len(queue) > len(old):
                queue.clear()
                queue.extend(old)
                has_grown = True
        for function, size in self._functions.items():
            if function.cache_info().currsize > size:
                function.cache_clear()  # There is no way to drop single entries.
                self._functions[function] = 0
                has_grown = True
        return has_grown


def failure_text(growth: Sequence[Growth], objects: Sequence[str]) -> str:
    """Return the failure message of a leaking test. ``objects`` describes what leaked."""
    lines = [f"Memory leak: {growth_summary(growth)}."]
    for each in growth:
        sizes = ", ".join(f"{size:,}" for size in each.sizes)
        lines.append(f"  {each.probe} on {each.device} grew on each repeat: {sizes} bytes")
    if objects:
        lines += [_OBJECTS_HEADING, *(f"  {line}" for line in objects)]
    return "\n".join([*lines, "If this is meant, mark the test with no_leak_check."])


def leaked_objects(details: str) -> list[str]:
    """Return the ``objects`` that ``failure_text`` wrote into a failure, each with its holder."""
    lines = details.partition(f"\n{_OBJECTS_HEADING}\n")[2].splitlines()
    return [line.strip() for line in takewhile(lambda line: line.startswith("  "), lines)]


def by_size(attempts: Iterable[Attempt], verdict: GrowthVerdict) -> list[Attempt]:
    """Return the attempts whose growth has this verdict, largest first."""
    found = [each for each in attempts if each.growth and each.growth[0].verdict == verdict]
    return sorted(found, key=lambda each: (-largest(each.growth).size, each.key))


def largest(growth: Sequence[Growth]) -> Growth:
    """Return the growth of the counter that grew most."""
    return max(growth, key=lambda each: each.size)


def growth_lines(
    attempts: Sequence[Attempt], *, new: Collection[str] = (), verbose: bool = False
) -> Iterator[str]:
    """Yield the summary of the tests that grew, by verdict and largest first.

    ``new`` holds the keys of the leaking tests that the history had not seen.
    """
    if not by_size(attempts, "leak"):
        yield "No test leaked."
    for verdict, heading in _HEADINGS.items():
        if found := by_size(attempts, verdict):
            yield f"{plural(len(found), 'test')} {heading}:"
            limit = 5 if verdict == "once" and not verbose else 200
            yield from listing((_row(attempt, new) for attempt in found), limit)


class LeakReport(MergeFeature):
    """Gives the tests that grew in a merge's summary, and the leaks in its JSON."""

    def summary(self, results: Results) -> Iterable[str]:
        if results.group.mode != LEAK_CHECK.name:
            return ()
        return growth_lines(results.finals, new=results.new_leaks)

    def data(self, results: Results) -> dict[str, Any]:
        leaks = [
            {"test": a.key, "new": a.key in results.new_leaks, "growth": encode(a.growth)}
            for a in by_size(results.finals, "leak")
        ]
        return {"leaks": leaks}


def _row(attempt: Attempt, new: Collection[str]) -> str:
    row = f"{attempt.key}: {growth_summary(attempt.growth)}"
    return f"NEW {row}" if attempt.key in new else row


def growth_summary(growth: Sequence[Growth]) -> str:
    """Describe the largest growth in a few words, such as ``32 MiB a run (torch, cuda:0)``."""
    most = largest(growth)
    size = size_text(most.size)
    if most.verdict == "leak":
        size = f"{size} a run"
    elif most.probe == "python":  # Until a leak is confirmed, it gives only an upper bound.
        size = f"up to {size}"
    return f"{size} ({most.probe}, {most.device})"
