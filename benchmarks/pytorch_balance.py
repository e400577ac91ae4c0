"""PyTorch's 799-file table, planned by gpushard and by a model of PyTorch's own algorithm.

Both plans are costed as PyTorch costs a shard: its serial pieces one after another, then the
longest of three lanes, in which no piece is over 600 s. Needs GPUSHARD_CORPUS.

PyTorch's CI orders files by their relevance to a change, so "longest first" is the best case for
its algorithm. A ratio within 0.5% counts as a tie, because PyTorch's pieces of a file are assumed
to be equal, while gpushard's are estimated from 20,000 generated function names.
"""

import math
import sys
from collections import Counter
from typing import NamedTuple

from balance import read_corpus

from pytest_gpushard.keys import Globs
from pytest_gpushard.model import FileTimings, TimingTable
from pytest_gpushard.sharding.inventory import inventory_from_timings
from pytest_gpushard.sharding.plan import make_plan

JOB = "linux-jammy-cuda13.0-py3.10-gcc11"
SERIAL_FILES = ("inductor/test_flex_attention", "inductor/test_max_autotune", "test_nn")
LANES = 3
PIECE_SECONDS = 600
MARGIN = 0.005
"""Our shares are sampled through a hash, while PyTorch is credited with exactly equal pieces."""
PROBES = 20_000
"""Made-up function names with which the shares of a sliced file are measured."""


class Piece(NamedTuple):
    seconds: float
    serial: bool


def pieces_of(file, seconds):
    count = max(math.ceil(seconds / PIECE_SECONDS), 1)
    return [Piece(seconds / count, file in SERIAL_FILES)] * count


def longest_first(pieces):
    return sorted(pieces, key=lambda piece: -piece.seconds)


def cost(pieces):
    lanes = [0.0] * LANES
    for piece in pieces:
        if not piece.serial:
            lanes[lanes.index(min(lanes))] += piece.seconds
    return sum(piece.seconds for piece in pieces if piece.serial) + max(lanes)


def pytorch_shards(pieces, num_shards):
    """Serial pieces go to as few shards as will do, then the others to the cheapest."""
    shards = [[] for _ in range(num_shards)]
    serial = sum(piece.seconds for piece in pieces if piece.serial)
    total = serial + sum(piece.seconds for piece in pieces if not piece.serial) / LANES
    serial_shards = max(math.ceil(serial / total * num_shards), 1)
    last_limit = serial % (total / num_shards)
    if last_limit <= 0.01:
        last_limit = total / num_shards
    eligible = shards[:serial_shards]
    for piece in (piece for piece in pieces if piece.serial):
        if len(eligible) == serial_shards > 1 and cost(eligible[-1]) > last_limit:
            eligible.pop()
        min(eligible, key=cost).append(piece)
    for piece in (piece for piece in pieces if not piece.serial):
        min(shards, key=cost).append(piece)
    return shards


def gpushard_shards(times, num_shards):
    files = {f"test/{file}.py": FileTimings(totals={"": times[file]}) for file in times}
    alone = Globs(f"test/{file}.py" for file in SERIAL_FILES)
    table = TimingTable(files, workers=LANES)
    plan = make_plan(inventory_from_timings(table, lambda file: True, alone), num_shards)
    shards = [[] for _ in range(num_shards)]
    for file, path in zip(times, files, strict=True):
        is_cut = sum(plan.collects(load.shard, path) for load in plan.loads) > 1
        probes = PROBES if is_cut else 1
        owners = Counter(plan.owner(path, f"test_{number}") for number in range(probes))
        for shard, count in owners.items():
            shards[shard - 1] += pieces_of(file, times[file] * count / probes)
    return [longest_first(shard) for shard in shards]


def main():
    times = read_corpus("pytorch/test-times.json.gz")[JOB]["default"]
    pieces = [piece for file in sorted(times) for piece in pieces_of(file, times[file])]
    print(f"{len(times)} files, {len(pieces)} pieces. The slowest shard:\n")
    print("| shards | gpushard | PyTorch, longest first | PyTorch, by name | ratio to the better |")
    print("|---|---|---|---|---|")
    ratios = []
    for num_shards in (2, 5, 8, 16, 32):
        plans = [
            gpushard_shards(times, num_shards),
            pytorch_shards(longest_first(pieces), num_shards),
            pytorch_shards(pieces, num_shards),
        ]
        slowest = [max(map(cost, shards)) for shards in plans]
        ratios.append(slowest[0] / min(slowest[1:]))
        cells = " | ".join(f"{seconds:.0f} s" for seconds in slowest)
        print(f"| {num_shards} | {cells} | {ratios[-1]:.3f} |")
    return int(max(ratios) > 1 + MARGIN)


if __name__ == "__main__":
    sys.exit(main())
