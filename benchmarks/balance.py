"""Balance on five real suites, beside both of pytest-split's algorithms.

Needs pytest-split, and GPUSHARD_CORPUS naming a folder that holds durations/*.json.gz.

No test runs: the script adds up the durations that PennyLane Lightning, LocalStack, PennyLane, sbi
and verilog-pcie publish. pytest-split gets the tests in the order of those files. Each cell has:

1. the imbalance, which is the slowest shard's time divided by the ideal. The ideal is the time of
   the mean shard, or of the longest test if that is longer;
2. the number of shards that a file is spread over, on average;
3. the share of files that stay on one shard.

For stale timings, it plans from an older revision of the durations, and judges by the newer one. A
single plan is partly luck, so it also makes 21, changing each old duration at random by up to 2%.
The planner's threshold for spreading a long file was tuned on those two suites.
"""

import gzip
import json
import os
import random
import statistics
import sys
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.keys import split_key
from pytest_gpushard.model import FileTimings, TimingTable
from pytest_gpushard.sharding.inventory import inventory_from_timings
from pytest_gpushard.sharding.plan import make_plan

SUITES = ("lightning-qubit", "localstack", "pennylane-jax", "sbi", "verilog-pcie")
STALE_SUITES = ("localstack", "pennylane-jax")
FRESH_TARGET = 1.02
STALE_TARGET = 1.12
NOISE = 0.02
DRAWS = 21


class Item(NamedTuple):
    """All that pytest-split reads of a test."""

    nodeid: str


def read_corpus(name):
    corpus = os.environ.get("GPUSHARD_CORPUS")
    if not corpus:
        sys.exit("Set GPUSHARD_CORPUS to the folder of real-world files.")
    return json.loads(gzip.decompress(Path(corpus, name).read_bytes()))


def gpushard_owners(recorded, keys, num_shards):
    tests = defaultdict(dict)
    for key, seconds in recorded.items():
        file, name = split_key(key)
        tests[file][name] = seconds
    table = TimingTable({file: FileTimings(times) for file, times in tests.items()})
    plan = make_plan(inventory_from_timings(table, lambda file: True), num_shards)
    return {key: plan.owner(*split_key(key)) for key in keys}


def split_owners(algorithm, recorded, keys, num_shards):
    from pytest_split.algorithms import Algorithms

    groups = Algorithms[algorithm].value(num_shards, [Item(key) for key in keys], recorded)
    return {item.nodeid: shard for shard, group in enumerate(groups) for item in group.selected}


CONTENDERS = (
    gpushard_owners,
    partial(split_owners, "least_duration"),
    partial(split_owners, "duration_based_chunks"),
)


def imbalance(owners, actual, num_shards):
    """The slowest shard over the best that any plan could do."""
    loads = Counter()
    for key, shard in owners.items():
        loads[shard] += actual[key]
    return max(loads.values()) / max(sum(actual.values()) / num_shards, *actual.values())


def describe(owners, actual, num_shards):
    pairs = {(split_key(key)[0], shard) for key, shard in owners.items()}
    spread = Counter(file for file, _ in pairs)
    whole = sum(count == 1 for count in spread.values()) / len(spread)
    ratio = imbalance(owners, actual, num_shards)
    return f"{ratio:.3f}, {len(pairs) / len(spread):.2f}, {whole:.0%}"


def compare(suite, recorded, actual, num_shards):
    """Print one row, and return our imbalance."""
    plans = [owners_for(recorded, actual, num_shards) for owners_for in CONTENDERS]
    cells = [describe(owners, actual, num_shards) for owners in plans]
    print(f"| {suite} | {num_shards} | {' | '.join(cells)} |")
    return imbalance(plans[0], actual, num_shards)


def with_noise(recorded, seed):
    draw = random.Random(seed).uniform
    return {key: seconds * draw(1 - NOISE, 1 + NOISE) for key, seconds in recorded.items()}


def compare_with_noise(suite, recorded, actual, num_shards):
    """One stale plan is one draw of luck, so print the median and range of many."""
    tables = [with_noise(recorded, seed) for seed in range(DRAWS)]
    cells = []
    for owners_for in CONTENDERS:
        ratios = [imbalance(owners_for(t, actual, num_shards), actual, num_shards) for t in tables]
        cells.append(f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"| {suite} | {num_shards} | {' | '.join(cells)} |")


def heading(title):
    print(f"\n{title}\n")
    print("| suite | shards | gpushard | `least_duration` | `duration_based_chunks` |")
    print("|---|---|---|---|---|")


def main():
    current = {suite: read_corpus(f"durations/{suite}.json.gz") for suite in SUITES}
    heading("Current timings: imbalance, shards per file, files left whole")
    fresh = [compare(s, current[s], current[s], n) for s in SUITES for n in (4, 8, 16)]
    heading("Planned on older timings")
    older = {suite: read_corpus(f"durations/{suite}.older.json.gz") for suite in STALE_SUITES}
    stale = [compare(suite, older[suite], current[suite], 8) for suite in STALE_SUITES]
    heading(f"The same with {NOISE:.0%} noise: median imbalance and range of {DRAWS} draws")
    for suite in STALE_SUITES:
        compare_with_noise(suite, older[suite], current[suite], 8)
    print(f"\nWorst with current timings: {max(fresh):.3f} (target {FRESH_TARGET})")
    print(f"Worst with older timings: {max(stale):.3f} (target {STALE_TARGET})")
    return int(max(fresh) > FRESH_TARGET or max(stale) > STALE_TARGET)


if __name__ == "__main__":
    sys.exit(main())
