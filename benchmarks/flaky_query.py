"""Time ``gpushard flaky`` on 5,000,000 attempts, beside one SQL pass over the same table.

The history has 25,000 tests over 200 runs of 8 shards, with 1,000 flaky tests, 50 broken tests, and
one run in which every test fails. The figure is the median of three runs of the whole command, with
the file in the page cache. It grows with the number of failures, and not of passes.
"""

import random
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing

from common import check_targets, print_table, run_gpushard, scratch_project

from pytest_gpushard.history import open_history
from pytest_gpushard.model import Attempt, Group, Header, Origin, Receipt

TESTS, RUNS, SHARDS = 25_000, 200, 8
FLAKY, BROKEN, RATE = 1_000, 50, 0.05
BROKEN_RUN = 100
"""In this run every test fails."""


def receipts_of(run: int, rng: random.Random) -> Iterator[Receipt]:
    for shard in range(SHARDS):
        attempts = []
        for test in range(shard, TESTS, SHARDS):
            passed = Attempt(f"tests/test_{test // 100}.py::test_{test}", "passed", elapsed=1.0)
            failed = passed._replace(outcome="failed", message="AssertionError: not close")
            if test < FLAKY and rng.random() < RATE:
                attempts.append(failed._replace(final=False))
            attempts.append(failed if test >= TESTS - BROKEN or run == BROKEN_RUN else passed)
        origin = Origin(f"commit{run}", "main", str(run))
        header = Header(f"{run}-{shard}", run, shard + 1, Group(num_shards=SHARDS), origin)
        yield Receipt(header, attempts=attempts)


def main() -> None:
    rng = random.Random(0)
    with scratch_project() as folder:
        path = folder / ".gpushard" / "history.db"
        with open_history(path) as history:
            for run in range(RUNS):
                history.add(receipts_of(run, rng))
        usages = [run_gpushard(folder, "flaky") for _ in range(3)]
        with closing(sqlite3.connect(path)) as database:
            started = time.perf_counter()
            sql = "SELECT count(*), sum(outcome >= 4) FROM attempts GROUP BY test"
            attempts = sum(count for count, _ in database.execute(sql))
            scan = time.perf_counter() - started
    usage = sorted(usages, key=lambda each: each.wall_seconds)[1]
    print(usage.output.splitlines()[0], end="\n\n")
    seconds = (usage.wall_seconds, usage.cpu_seconds, scan)
    print_table(
        ["attempts", "`gpushard flaky`", "its CPU time", "one `GROUP BY test`", "ratio"],
        [[f"{attempts:,}", *(f"{each:.2f} s" for each in seconds), f"{seconds[0] / scan:.2f}"]],
    )
    check_targets({"answers in under 2 s": usage.wall_seconds < 2})


if __name__ == "__main__":
    main()
