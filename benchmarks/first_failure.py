"""Measure the time to the first failure with failures-first, beside the default order.

A git repository has 20 source files and 20 test files, each with 10 tests that sleep for 0.04 s.
One test fails, and the clue is what points to its file. Two unrelated source files are always
edited too. A figure is the wall time from the start of ``pytest -x`` to the failure, as the mean of
three runs with the failure early, in the middle and late in the suite.
"""

import shutil
import sys
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from common import check_targets, measure, print_table, run_gpushard, run_pytest, scratch_project

FILES = 20
BROKEN_FILES = (3, 10, 16)
"""The failure is early, in the middle and late in the default order."""
HARMLESS_EDITS = (6, 13)
ORDERS = ("default", "failures-first")
CLUES = ("failed before", "edited test", "edited source", "none")
MAX_RATIO = 0.6

TEST_FILE = """
import os, pathlib, time
import pytest

@pytest.mark.parametrize("case", range(10))
def test_case(case):
    time.sleep(0.04)
    if case == 5 and pathlib.Path("broken.log").read_text() == os.path.basename(__file__):
        pathlib.Path("failed.log").write_text(str(time.time()))
        pytest.fail("broken")
"""


class Lap(NamedTuple):
    seconds: float
    """From the start of the command to its first failure."""
    passed: float
    """How many tests passed until the run stopped. Unlike the time, it hardly depends on load."""


def git(folder: Path, *arguments: str) -> None:
    measure(["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments], folder)


def edit(file: Path) -> None:
    file.write_text(file.read_text() + "# edited\n")


def write_project(folder: Path) -> None:
    (folder / "pytest.ini").write_text("[pytest]\ntestpaths = tests\naddopts = -p no:randomly\n")
    (folder / "ops").mkdir()
    for number in range(FILES):
        (folder / f"ops/op{number:02}.py").write_text("")
        (folder / f"tests/test_op{number:02}.py").write_text(TEST_FILE)
    (folder / ".gitignore").write_text("*.log\n__pycache__\n")
    (folder / "broken.log").write_text("")
    run_pytest(folder, "--gpushard")
    run_gpushard(folder, "merge", "--update-timings")
    git(folder, "init", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "Start")


def run_until_failure(folder: Path, *options: str) -> Lap:
    started = time.time()
    # With workers, -x ends the run with status 2.
    usage = measure([sys.executable, "-m", "pytest", "-q", "-x", *options], folder, accept=(1, 2))
    return Lap(float((folder / "failed.log").read_text()) - started, usage.outcomes["passed"])


def run_lap(folder: Path, clue: str, broken: int, *options: str) -> Lap:
    git(folder, "reset", "--hard")
    shutil.rmtree(folder / ".gpushard")
    test = folder / f"tests/test_op{broken:02}.py"
    (folder / "broken.log").write_text(test.name)
    for number in HARMLESS_EDITS:
        edit(folder / f"ops/op{number:02}.py")
    if clue == "failed before":
        run_until_failure(folder, "--gpushard", str(test))
    elif clue == "edited test":
        edit(test)
    elif clue == "edited source":
        edit(folder / f"ops/op{broken:02}.py")
    return run_until_failure(folder, *options)


def mean_lap(folder: Path, clue: str, workers: int, order: str) -> Lap:
    options = (f"-n{workers}", f"--gpushard-order={order}")
    laps = [run_lap(folder, clue, broken, *options) for broken in BROKEN_FILES]
    return Lap(mean(lap.seconds for lap in laps), mean(lap.passed for lap in laps))


def main() -> None:
    rows, ratios = [], {}
    with scratch_project() as folder:
        write_project(folder)
        for clue, workers in [*((clue, 0) for clue in CLUES), ("edited test", 2)]:
            default, first = (mean_lap(folder, clue, workers, order) for order in ORDERS)
            ratio = ratios[clue, workers] = first.seconds / default.seconds
            cells = [f"{lap.seconds:.1f} s, {lap.passed:.0f} tests" for lap in (default, first)]
            rows.append([clue, workers, *cells, f"{ratio:.2f}"])
    print_table(["clue", "workers", *ORDERS, "ratio of times"], rows)
    worst = max(ratio for (clue, _), ratio in ratios.items() if clue != "none")
    check_targets({f"with a clue, at most {MAX_RATIO} of the default time": worst <= MAX_RATIO})


if __name__ == "__main__":
    main()
