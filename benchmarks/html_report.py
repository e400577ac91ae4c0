"""Write the report of 100,000 tests, and open it in headless Chromium beside one of 1,000.

The generated receipts have 10 shards with 8 workers each, and one test in 200 fails. The time to
open runs from navigation to the first frame after loading, as the median of five loads.
"""

import random
import sys
import time
from pathlib import Path
from statistics import median

from common import check_targets, measure, print_table, scratch_project

from pytest_gpushard.model import Attempt, Closing, FileRecord, Group, Header, Origin, PlanRecord
from pytest_gpushard.receipts import ReceiptWriter

sys.path.append(str(Path(__file__).parents[1]))
from tests.chromium import Chromium, find_chromium

SIZES = (1_000, 100_000)
NUM_SHARDS = 10
WORKERS = 8
FAILING_SHARE = 0.005
REPEATS = 5
MAX_SECONDS = 2

NAMES = tuple(f"test_kernel_{index // 20}[float16-{index % 20}]" for index in range(100))
TRACEBACK = "    assert_close(kernel(left, right), reference(left, right))\n" * 30


def write_receipt(folder: Path, shard: int, paths: list[str]) -> None:
    generator = random.Random(shard)
    now = time.time()
    own_paths = paths[shard - 1 :: NUM_SHARDS]
    group, origin = Group(num_shards=NUM_SHARDS), Origin(commit="c0ffee", run="1")
    writer = ReceiptWriter(folder, Header(f"{shard:012x}", now, shard, group, origin, WORKERS))
    writer.write(PlanRecord("9f2c41"))
    writer.write_all(
        FileRecord(path, owned=NAMES) if path in own_paths else FileRecord(path, "foreign")
        for path in paths
    )
    free_at = {f"gw{number}": now for number in range(WORKERS)}
    exit_status = 0
    for key in (f"{path}::{name}" for path in own_paths for name in NAMES):
        worker = min(free_at, key=free_at.get)
        elapsed = round(generator.lognormvariate(-2, 1), 4)
        attempt = Attempt(key, "passed", free_at[worker], elapsed, worker=worker)
        if generator.random() < FAILING_SHARE:
            attempt = attempt._replace(outcome="failed", message="not close", details=TRACEBACK)
            exit_status = 1
        writer.write(attempt)
        free_at[worker] += elapsed
    writer.write(Closing("finished", exit_status, max(free_at.values())))
    writer.close()


def measure_report(tests: int) -> tuple[float, float, float]:
    """The CPU seconds that ``--html`` adds, the page's megabytes, and the seconds to open it."""
    paths = [f"tests/unit/test_{number:04}.py" for number in range(tests // len(NAMES))]
    with scratch_project() as folder:
        for shard in range(1, NUM_SHARDS + 1):
            write_receipt(folder / "runs", shard, paths)
        merge = [sys.executable, "-m", "pytest_gpushard", "merge", "runs"]
        plain = measure([*merge, "--dir=plain"], folder, accept=(0, 1))
        with_page = measure([*merge, "--html=report.html"], folder, accept=(0, 1))
        page = folder / "report.html"
        with Chromium(folder / "profile") as browser:
            seconds = median(browser.open(page) for _ in range(REPEATS))
            assert browser.texts("#matches") == [f"{tests:,}"]
        return with_page.cpu_seconds - plain.cpu_seconds, page.stat().st_size / 1e6, seconds


def main() -> None:
    if not find_chromium():
        sys.exit("This benchmark needs Chromium on PATH.")
    results = {tests: measure_report(tests) for tests in SIZES}
    print_table(
        ["tests", "CPU s added to the merge", "MB", "s to open"],
        [[f"{tests:,}", *(f"{each:.2f}" for each in row)] for tests, row in results.items()],
    )
    small, large = (seconds for *_, seconds in results.values())
    target = (
        f"opens in {large:.2f} s ({large / small:.1f} times the small one), under {MAX_SECONDS}"
    )
    check_targets({target: large < MAX_SECONDS})


if __name__ == "__main__":
    main()
