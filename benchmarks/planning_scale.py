"""Planning 1,000,000 tests onto 256 shards, against a tenth of them.

Each figure comes from a new process. It covers the inventory, the plan and asking for each test's
owner. Memory is the growth of the peak resident size, so this needs Linux or macOS.

The generated files have 200 tests each, and each figure is the best of three runs.
"""

import multiprocessing
import random
import resource
import sys
import time

from pytest_gpushard.model import FileTimings, TimingTable
from pytest_gpushard.sharding.inventory import inventory_from_timings
from pytest_gpushard.sharding.plan import make_plan

SIZES = (100_000, 1_000_000)
NUM_SHARDS = 256
TESTS_PER_FILE = 200
ROUNDS = 3
TARGET = 12


def make_table(size):
    """Files of 4 classes of 5 functions of 10 tests, with log-normal times by file and test."""
    draw = random.Random(0).lognormvariate
    files = {}
    for number in range(size // TESTS_PER_FILE):
        scale = draw(-2, 1)
        tests = {
            f"Test{index // 50}::test_{index // 10}[{index % 10}]": scale * draw(0, 1)
            for index in range(TESTS_PER_FILE)
        }
        files[f"tests/test_{number}.py"] = FileTimings(tests)
    return TimingTable(files)


def peak_mib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def measure(size):
    table = make_table(size)
    memory, started = peak_mib(), time.process_time()
    plan = make_plan(inventory_from_timings(table, lambda file: True), NUM_SHARDS)
    for file, timings in table.files.items():
        for name in timings.tests:
            plan.owner(file, name)
    return time.process_time() - started, peak_mib() - memory


def main():
    print("| tests | CPU time | memory |\n|---|---|---|")
    figures = []
    for size in SIZES:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            seconds, memory = min(pool.apply(measure, [size]) for _ in range(ROUNDS))
        figures.append((seconds, memory))
        print(f"| {size:,} | {seconds:.2f} s | {memory:.0f} MiB |")
    ratios = [large / small for small, large in zip(*figures, strict=True)]
    print(f"| ratio (target {TARGET}) | {ratios[0]:.1f} | {ratios[1]:.1f} |")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
