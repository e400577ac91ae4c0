"""Name the one change that would save most.

Every estimate is an upper bound on the seconds that a shard would save, so they can be compared.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from pytest_gpushard.support.text import duration, plural
from pytest_gpushard.time_spent.split import Split, Tally

_LEAST_SHARE = 0.1
_LEAST_SECONDS = 1.0
_BUSY_GPU = 0.5
"""Above this share, more workers would mostly wait for each other."""
_BUSY_WORKERS = 0.8
"""Below this share, the workers lack tests already."""


class Advice(NamedTuple):
    """Holds one change."""

    change: str
    """A stable name for programs."""
    seconds: float
    """The most that it would save a shard."""
    text: str


_Idea = tuple[str, float, str]
"""A change, its seconds, and the words that begin its sentence."""


def best_advice(splits: Sequence[Split]) -> Advice | None:
    """Return the best change for these shards' latest receipts, or None if none is worth making."""
    if not splits or any(each.receipt.usage is None or each.receipt.was_cut_off for each in splits):
        return None
    change, seconds, words = max(_ideas(splits), key=lambda idea: idea[1])
    wall = fmean(each.wall for each in splits)
    if seconds < max(_LEAST_SECONDS, _LEAST_SHARE * wall):
        return None
    whose = "of the run" if len(splits) == 1 else "a shard"
    if change in ("timings", "queue") and len(splits) > 1:
        whose = "of the slowest shard"
    saving = f"{duration(seconds)} {whose}"
    if change == "shards":
        saving = f"{duration(seconds * len(splits))} of GPU time in all, but take longer"
    return Advice(change, round(seconds, 3), f"{words}, which would save up to {saving}.")


def _ideas(splits: Sequence[Split]) -> Iterator[_Idea]:
    """Yield the changes. Of two that save the same, the first is the better one."""

    def mean(setting: str, saving: Callable[[Split], float]) -> float:
        return fmean(saving(each) if _is_unused(each, setting) else 0 for each in splits)

    words = 'Set autotune = "reuse" and record a run, to skip timing the same configs again'
    yield "autotune", mean("autotune", _of_tuning), words
    words = "Set cache-dir to a folder that CI keeps between runs, to skip compiling again"
    yield "cache-dir", mean("cache-dir", _of_kept_cache), words
    words = "Set compile-ahead = true and record a run, to compile kernels on idle cores"
    yield "compile-ahead", mean("compile-ahead", _of_compiling_ahead), words
    words = 'Set preload = "auto", so that later workers need not import the libraries again'
    yield "preload", mean("preload", _of_preloading), words
    workers = min(max(2 * splits[0].workers, 4), *map(_cores, splits))
    saving = mean("workers", partial(_of_more_workers, workers))
    yield "workers", saving, f"Run with -n {workers} to use the free cores"
    yield from _slowest_fixture(splits)
    yield from _better_balance(splits)
    yield from _fewer_shards(splits)


def _is_unused(split: Split, setting: str) -> bool:
    return split.receipt.usage is not None and setting in split.receipt.usage.unused


def _cores(split: Split) -> int:
    return split.receipt.usage.cores if split.receipt.usage else 0


def _on_the_clock(split: Split, part: Callable[[Tally], float]) -> float:
    """Return the wall time that a part of the tests takes."""
    return min(part(split.beside) / split.workers + part(split.alone), split.wall)


def _of_tuning(split: Split) -> float:
    return _on_the_clock(split, lambda each: each.tuning + each.compiling_to_tune)


def _of_kept_cache(split: Split) -> float:
    beyond = {"other", *(split.receipt.usage.own_caches if split.receipt.usage else ())}
    return _on_the_clock(
        split, lambda each: sum(each.compiling[name] for name in each.compiling.keys() - beyond)
    )


def _of_compiling_ahead(split: Split) -> float:
    spare_cores = max(_cores(split) - split.workers, 0)
    seconds = split.beside.compiling.get("triton", 0) * spare_cores / (spare_cores + split.workers)
    return seconds / split.workers


def _of_preloading(split: Split) -> float:
    """Return the imports of the workers after the first ones, which wait for them in any case."""
    later = sorted(split.rows, key=lambda row: row.launched)[split.workers :]
    return sum(
        row.seconds.imports / (split.workers if row.phase == "parallel" else 1) for row in later
    )


def _at_best(split: Split, workers: int) -> float:
    """Return how long the parallel phase would take if its tests were spread evenly."""
    shared = sum(split.beside.shared.values())  # Each worker pays for these again.
    return max((split.beside.busy - shared) / workers + shared / split.workers, split.longest)


def _of_more_workers(workers: int, split: Split) -> float:
    receipt, now = split.receipt, split.parallel_seconds
    if workers <= split.workers or split.beside.busy < _BUSY_WORKERS * split.workers * now:
        return 0.0
    gpu_busy = receipt.usage.gpu_busy if receipt.usage and receipt.header.device else 0.0
    if gpu_busy is None or gpu_busy > _BUSY_GPU or split.filled_the_gpu:
        return 0.0
    # Without -n, a run would gain the start-up of its workers.
    starting = 0.0 if split.rows else split.parts["startup"]
    return now - max(_at_best(split, workers), gpu_busy * split.wall) - starting


def _slowest_fixture(splits: Sequence[Split]) -> Iterator[_Idea]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for split in splits:
        for tally, workers in ((split.beside, split.workers), (split.alone, 1)):
            for name, each in tally.shared.items():
                seconds[name] += each / workers / len(splits)
    if seconds:
        name = max(seconds, key=seconds.__getitem__)
        yield "fixture", seconds[name], f"Speed up the shared fixture {name!r}"


def _better_balance(splits: Sequence[Split]) -> Iterator[_Idea]:
    receipts = [each.receipt for each in splits]
    # A queue balances already, and a resumed shard runs only a part of its tests.
    if any(each.header.queued or each.resumes for each in receipts):
        return
    if sum(each.workers for each in splits) == 1:
        return
    slowest = max(splits, key=lambda each: each.wall)
    even = fmean(_at_best(each, each.workers) for each in splits)
    longest = max(each.longest for each in splits)
    saving = slowest.parallel_seconds - max(even, longest)
    if not any(each.plan and each.plan.timed for each in receipts):
        words = "Record timings with gpushard merge --update-timings, to spread the tests evenly"
        yield "timings", saving, words
    elif len(splits) > 1:
        saving = min(saving, slowest.wall - fmean(each.wall for each in splits))
        yield "queue", saving, "Set queue, so that a shard that is done takes tests from the others"


def _fewer_shards(splits: Sequence[Split]) -> Iterator[_Idea]:
    startup = fmean(each.parts["startup"] / each.workers for each in splits)
    is_resumed = any(each.receipt.resumes for each in splits)
    if len(splits) > 1 and not is_resumed and startup > fmean(each.wall for each in splits) / 2:
        fewer = len(splits) // 2
        words = f"Use {plural(fewer, 'shard')} to pay for start-up less often"
        yield "shards", startup * (1 - fewer / len(splits)), words
