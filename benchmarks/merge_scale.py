"""Merge the receipts of 1,000,000 tests on 256 shards, and of a tenth as many tests.

Each test file has 200 passing tests. The script measures one ``gpushard merge --update-timings``,
which checks the receipts, fills an empty history and writes the timings file. pytest-split has no
such step to compare with.
"""

import argparse
import random
import time
from pathlib import Path

from common import Usage, check_targets, print_table, run_gpushard, scratch_project

from pytest_gpushard.model import Attempt, Closing, FileRecord, Group, Header, Origin, PlanRecord
from pytest_gpushard.receipts import ReceiptWriter

NUM_SHARDS = 256
TESTS_PER_FILE = 200
MAX_GROWTH = 12

NAMES = tuple(f"test_{index // 20}[{index % 20}]" for index in range(TESTS_PER_FILE))


def write_receipt(folder: Path, shard: int, paths: list[str]) -> None:
    """Write what a shard would: every file it met, and one passing attempt of each own test."""
    generator = random.Random(shard)
    now = time.time()
    own_paths = paths[shard - 1 :: NUM_SHARDS]
    origin = Origin(commit="c0ffee", branch="main", run="1")
    header = Header(f"{shard:012x}", now, shard, Group(num_shards=NUM_SHARDS), origin)
    writer = ReceiptWriter(folder, header)
    writer.write(PlanRecord("9f2c41"))
    writer.write_all(
        FileRecord(path, owned=NAMES) if path in own_paths else FileRecord(path, "foreign")
        for path in paths
    )
    for key in (f"{path}::{name}" for path in own_paths for name in NAMES):
        elapsed = round(generator.lognormvariate(-3, 1), 4)
        writer.write(Attempt(key, "passed", now, elapsed))
        now += elapsed
    writer.write(Closing("finished", 0, now))
    writer.close()


def merge(tests: int) -> Usage:
    paths = [f"tests/test_{number:04}.py" for number in range(tests // TESTS_PER_FILE)]
    with scratch_project() as folder:
        for shard in range(1, NUM_SHARDS + 1):
            write_receipt(folder / ".gpushard" / "runs", shard, paths)
        return run_gpushard(folder, "merge", "--update-timings")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=1_000_000, help="size of the larger suite")
    tests = parser.parse_args().tests
    usages = {size: merge(size) for size in (tests // 10, tests)}
    print_table(
        ["tests", "CPU s", "peak MiB"],
        [
            [f"{size:,}", f"{usage.cpu_seconds:.1f}", f"{usage.peak_mib:.0f}"]
            for size, usage in usages.items()
        ],
    )
    small, large = usages.values()
    growth = {
        "time": large.cpu_seconds / small.cpu_seconds,
        "memory": large.peak_mib / small.peak_mib,
    }
    check_targets(
        {
            f"{ratio:.1f} times the {name}, at most {MAX_GROWTH}": ratio <= MAX_GROWTH
            for name, ratio in growth.items()
        }
    )


if __name__ == "__main__":
    main()
