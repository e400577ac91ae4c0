"""Choose how many shards each config gets, and assign benchmarks to runners."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import mean

from pytest_gpushard.keys import Globs, join_key
from pytest_gpushard.model import TimingTable
from pytest_gpushard.sharding.inventory import Inventory
from pytest_gpushard.sharding.plan import Plan, make_plan
from pytest_gpushard.support.longest_first import longest_first

_NO_REAL_GAIN = 1.02
"""A plan within this factor of the fastest one is not worth more runners."""


class Sizer:
    """Makes and caches one config's plans, for any number of shards."""

    def __init__(self, inventory: Inventory, together: Globs) -> None:
        self.plan = cache(lambda shards: make_plan(inventory, shards, together))

    def seconds(self, shards: int) -> float:
        """Return the expected time of the slowest shard when there are ``shards`` of them."""
        plan: Plan = self.plan(shards)
        return max(load.seconds for load in plan.loads)

    def fewest(self, target: float, most: int) -> int:
        """Return the fewest shards, up to ``most``, that finish within ``target`` seconds.

        If ``most`` shards miss the target, return the fewest that are nearly as fast as ``most``.
        """
        enough = 1
        while enough < most and self.seconds(enough) > target:
            enough = min(2 * enough, most)
        goal = target
        if self.seconds(enough) > target:
            goal = self.seconds(enough) * _NO_REAL_GAIN
        counts = range(1, enough + 1)
        return counts[bisect_left(counts, True, key=lambda count: self.seconds(count) <= goal)]


def shard_counts(sizers: Mapping[str, Sizer], target: float, runners: int) -> dict[str, int]:
    """Return the number of shards for each config, using at most ``runners`` in all.

    While there are too many shards, take one from the config that would be fastest without it.
    """
    counts = {
        name: sizer.fewest(target, runners - len(sizers) + 1) for name, sizer in sizers.items()
    }
    while sum(counts.values()) > runners:
        spare = (name for name, count in counts.items() if count > 1)
        counts[min(spare, key=lambda name: sizers[name].seconds(counts[name] - 1))] -= 1
    return counts


def recorded_seconds(names: Sequence[str], table: TimingTable) -> dict[str, float]:
    """Return each benchmark's recorded time, which is the sum of its tests' times.

    A test belongs to a benchmark if its id has the name as a whole word, or as ``test_NAME``.
    """
    either = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    word = re.compile(rf"(?<!\w)(?:test_)?({either})(?!\w)")
    seconds: defaultdict[str, float] = defaultdict(float)
    for path, file in table.files.items():
        for test, each in (*file.tests.items(), *file.totals.items()):
            # Take the last match: a parameter is more specific than a function or a file.
            if found := word.findall(join_key(path, test)):
                seconds[found[-1]] += each
    return dict(seconds)


def assign(names: Sequence[str], runners: int, seconds: Mapping[str, float]) -> list[list[str]]:
    """Share benchmarks among at most ``runners`` jobs, so that the jobs take about equally long.

    A benchmark with no recorded time counts as the mean of the others. With no times at all, the
    result is round robin. Each job lists its benchmarks in the order of ``names``.
    """
    typical = mean(seconds.values()) if seconds else 1.0
    jobs = longest_first(names, min(len(names), runners), lambda name: seconds.get(name, typical))
    positions = {name: position for position, name in enumerate(names)}
    return [sorted(job, key=positions.__getitem__) for job in jobs]
