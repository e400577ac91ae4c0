"""Estimate what this run would have cost with other numbers of shards."""

from dataclasses import dataclass
from statistics import median

from pytest_gpushard.keys import Globs
from pytest_gpushard.merge.reports.html.timeline import idle_seconds
from pytest_gpushard.merge.verify import GroupVerdict
from pytest_gpushard.model import TimingTable
from pytest_gpushard.sharding.planner import inventory_from_timings, make_plan
from pytest_gpushard.timings.refresh import refresh


@dataclass(frozen=True)
class Forecast:
    """A forecast is the estimated time and cost of the run with one number of shards."""

    shards: int
    wall_seconds: float
    gpu_minutes: float


def forecasts(group: GroupVerdict, together: Globs) -> list[Forecast]:
    """Plan the measured times again for several numbers of shards.

    Return nothing unless the group is a complete, full run in the normal mode.
    """
    if not group.is_complete or group.group.partial or group.group.mode != "normal":
        return []
    table = refresh(TimingTable(), [group.receipts], {}, "", lambda _: None)
    inventory = inventory_from_timings(table, keep=lambda _: True)
    if not inventory.timed:
        return []
    idle = median(idle_seconds(each.as_written) for each in group.receipts)
    overhead = max(idle - table.startup_seconds, 0)  # The plan already counts the start-up.
    now = group.group.num_shards
    counts = {1, now // 2, now, now + 1, now * 2, now * 4} - {0}
    found = []
    for count in sorted(each for each in counts if each <= max(now, len(group.finals))):
        seconds = [load.seconds + overhead for load in make_plan(inventory, count, together).loads]
        found.append(Forecast(count, max(seconds), sum(seconds) / 60))
    return found
