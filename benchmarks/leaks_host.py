"""The leak check without a GPU: planted leaks, its cost on empty tests, and networkx's suite.

The planted leaks keep 8 MiB each: as many small objects, as one large object, and through malloc.
The time for the empty tests is the median of three runs.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import sys
from pathlib import Path

from common import check_targets, measure, print_table, run_pytest, scratch_project

MODE = "--gpushard-mode=mem-leak-check"
PLANTED = """
import ctypes
KEPT = []
def test_small_objects(): KEPT.append([bytes(223) for _ in range(32_768)])
def test_one_object(): KEPT.append(bytearray(8 << 20))
def test_malloc(): ctypes.CDLL(None).malloc(8 << 20)
"""
EMPTY_RUNS = {"plugin off": "-pno:gpushard", "plugin on": "--gpushard", "leak check": MODE}


def run_checked(folder: Path, *options: str) -> tuple[int, str]:
    """The number of leaks, and pytest's last line. All that it printed goes to stderr."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", MODE, *options]
    output = measure(command, folder, (0, 1)).output
    print(output, file=sys.stderr)
    return output.count("\nMemory leak:"), output.splitlines()[-1]


def planted_leaks_failed() -> int:
    with scratch_project() as folder:
        (folder / "tests" / "test_planted.py").write_text(PLANTED)
        return run_checked(folder)[0]


def empty_seconds(rounds: int) -> dict[str, float]:
    """Medians of interleaved runs of 3,000 tests, after one that writes the bytecode."""
    with scratch_project() as folder:
        tests = "".join(f"def test_{number}(): pass\n" for number in range(100))
        for file in range(30):
            (folder / "tests" / f"test_{file}.py").write_text(tests)
        run_pytest(folder)
        laps = [
            {name: run_pytest(folder, option).wall_seconds for name, option in EMPTY_RUNS.items()}
            for _ in range(rounds)
        ]
    print(laps, file=sys.stderr)
    return {name: statistics.median(lap[name] for lap in laps) for name in EMPTY_RUNS}


def check_networkx(package: str, workers: int) -> tuple[int, str]:
    with scratch_project() as folder:
        shutil.copytree(package, folder / "networkx")
        return run_checked(folder, f"-n{workers}", "networkx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often to time the empty tests")
    parser.add_argument("--workers", type=int, default=8, help="for networkx's suite")
    arguments = parser.parse_args()
    if (networkx := importlib.util.find_spec("networkx")) is None:
        sys.exit("This benchmark needs networkx: pip install 'networkx[default]'")
    os.environ["OMP_NUM_THREADS"] = "1"
    failed = planted_leaks_failed()
    seconds = empty_seconds(arguments.rounds)
    alarms, outcomes = check_networkx(networkx.submodule_search_locations[0], arguments.workers)
    print_table(
        ["measure", "result"],
        [
            ["of 3 planted leaks of 8 MiB, failed", failed],
            *([f"3,000 empty tests, {name}", f"{each:.2f} s"] for name, each in seconds.items()),
            ["leaks reported in networkx's suite", f"{alarms} ({outcomes})"],
        ],
    )
    check_targets(
        {
            "every planted leak fails": failed == 3,
            "empty tests at most twice as long": seconds["leak check"] <= 2 * seconds["plugin off"],
            "no alarm in networkx": alarms == 0 and "passed" in outcomes,
        }
    )


if __name__ == "__main__":
    main()
