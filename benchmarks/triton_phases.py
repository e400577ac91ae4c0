"""Time examples/triton in one command, beside the two commands that plain xdist needs.

The 88 tests run at -n 8, and every command starts with empty kernel caches. One more run of xdist
in a single command shows that the tests in tests/runtime fail unless they run alone.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median
from typing import NamedTuple

from common import OURS, PASSED_OR_FAILED, check_targets, measure, print_table, run_gpushard

EXAMPLE = Path(__file__).parents[1] / "examples" / "triton"
STOCK = "-pno:gpushard"
TWO_COMMANDS = "xdist, two commands"
WAYS = {
    OURS: [["-n8"]],
    TWO_COMMANDS: [[STOCK, "-n8", "--ignore=tests/runtime"], [STOCK, "tests/runtime"]],
}
ALL_AT_ONCE = [[STOCK, "-n8"]]
"""One lap of this shows that the tests in ``tests/runtime`` have to run alone."""
MAX_RATIO = 0.8


class Lap(NamedTuple):
    seconds: float
    passed: int
    failed: int


def run_lap(commands: list[list[str]], timings: Path) -> Lap:
    """Run on a new copy of the example, with empty caches for each command.

    The first lap records the timings, and each later copy has them, as a fresh checkout would.
    """
    seconds, outcomes = 0.0, Counter[str]()
    with tempfile.TemporaryDirectory(prefix="gpushard-benchmark-") as name:
        project = Path(name, "project")
        shutil.copytree(EXAMPLE, project, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        if timings.exists():
            shutil.copy(timings, project)
        for options in commands:
            for variable in ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
                os.environ[variable] = tempfile.mkdtemp(dir=name)
            command = [sys.executable, "-m", "pytest", "-q", *options]
            usage = measure(command, project, PASSED_OR_FAILED)
            seconds += usage.wall_seconds
            outcomes += usage.outcomes
        if not timings.exists():
            run_gpushard(project, "merge", "--update-timings")
            shutil.copy(project / timings.name, timings)
    if not outcomes["passed"]:
        sys.exit(f"{usage.output}\nNo test passed. This benchmark needs a GPU, torch and Triton.")
    return Lap(seconds, outcomes["passed"], outcomes["failed"] + outcomes["error"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often to run each way")
    rounds = parser.parse_args().rounds
    laps: dict[str, list[Lap]] = {way: [] for way in WAYS}
    with tempfile.TemporaryDirectory(prefix="gpushard-benchmark-") as name:
        timings = Path(name, "gpushard-timings.json")
        laps["gpushard, no timings"] = [run_lap(WAYS[OURS], timings)]
        for _ in range(rounds):
            for way, commands in WAYS.items():
                laps[way].append(run_lap(commands, timings))
                print(way, laps[way][-1], file=sys.stderr)
        laps["xdist, all at once"] = [run_lap(ALL_AT_ONCE, timings)]
    print_table(
        ["way", "wall s", "passed", "failed"],
        [
            [way, *(", ".join(f"{round(x, 1)}" for x in xs) for xs in zip(*each, strict=True))]
            for way, each in laps.items()
        ],
    )
    expected = laps[TWO_COMMANDS][0].passed
    all_pass = all(lap.passed == expected and not lap.failed for lap in laps[OURS])
    one, two = (median(lap.seconds for lap in laps[way]) for way in (OURS, TWO_COMMANDS))
    target = f"one command takes {one / two:.2f} of the two commands' time, at most {MAX_RATIO}"
    check_targets({"all pass in one command": all_pass, target: one / two <= MAX_RATIO})


if __name__ == "__main__":
    main()
