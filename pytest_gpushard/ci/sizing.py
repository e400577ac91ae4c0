"""Choose how many shards each config gets."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache

from pytest_gpushard.keys import Globs
from pytest_gpushard.planning import Inventory, Plan, make_plan

_NO_REAL_GAIN = 1.02


class Sizer:
    """The plans of one config, for any number of shards."""

    def __init__(self, inventory: Inventory, together: Globs) -> None:
        self.plan = cache(lambda shards: make_plan(inventory, shards, together))

    def seconds(self, shards: int) -> float:
        plan: Plan = self.plan(shards)
        return max(load.seconds for load in plan.loads)

    def fewest(self, target: float, most: int) -> int:
        """Where the target is out of reach, the fewest that come as near as ``most`` do."""
        enough = 1
        while enough < most and self.seconds(enough) > target:
            enough = min(2 * enough, most)
        goal = target if self.seconds(enough) <= target else self.seconds(enough) * _NO_REAL_GAIN
        counts = range(1, enough + 1)
        return counts[bisect_left(counts, True, key=lambda count: self.seconds(count) <= goal)]


def shard_counts(sizers: Mapping[str, Sizer], target: float, runners: int) -> dict[str, int]:
    """With too few runners, shards are taken from the config that misses them least."""
    counts = {
        name: sizer.fewest(target, runners - len(sizers) + 1) for name, sizer in sizers.items()
    }
    while sum(counts.values()) > runners:
        spare = (name for name, count in counts.items() if count > 1)
        counts[min(spare, key=lambda name: sizers[name].seconds(counts[name] - 1))] -= 1
    return counts
