"""Time examples/triton in one command, beside the two commands that plain xdist needs."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from common import OURS, check_targets, measure, print_table

EXAMPLE = Path(__file__).parents[1] / "examples" / "triton"
STOCK = "-pno:gpushard"
TWO_COMMANDS = "xdist, two commands"
WAYS = {
    OURS: [["-n8"]],
    TWO_COMMANDS: [[STOCK, "-n8", "--ignore=tests/runtime"], [STOCK, "tests/runtime"]],
    "xdist, all at once": [[STOCK, "-n8"]],
}


class Lap(NamedTuple):
    seconds: float
    passed: int
    failed: int


def run_lap(commands: list[list[str]]) -> Lap:
    """Run on a new copy of the example, with empty caches for each command."""
    seconds, outcomes = 0.0, Counter[str]()
    with tempfile.TemporaryDirectory(prefix="gpushard-benchmark-") as name:
        project = Path(name, "project")
        shutil.copytree(EXAMPLE, project, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        for options in commands:
            for variable in ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
                os.environ[variable] = tempfile.mkdtemp(dir=name)
            usage = measure([sys.executable, "-m", "pytest", "-q", *options], project, (0, 1))
            seconds += usage.wall_seconds
            for count, outcome in re.findall(
                r"(\d+) (passed|failed|error)", usage.output.splitlines()[-1]
            ):
                outcomes[outcome] += int(count)
    if not outcomes["passed"]:
        sys.exit(f"{usage.output}\nNo test passed. This benchmark needs a GPU, torch and Triton.")
    return Lap(seconds, outcomes["passed"], outcomes["failed"] + outcomes["error"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often to run each way")
    laps: dict[str, list[Lap]] = {way: [] for way in WAYS}
    for _ in range(parser.parse_args().rounds):
        for way, commands in WAYS.items():
            laps[way].append(run_lap(commands))
            print(way, laps[way][-1], file=sys.stderr)
    print_table(
        ["way", "wall s", "passed", "failed"],
        [
            [way, *(", ".join(f"{round(x, 1)}" for x in xs) for xs in zip(*each, strict=True))]
            for way, each in laps.items()
        ],
    )
    expected = laps[TWO_COMMANDS][0].passed
    check_targets(
        {"all pass in one command": all(x.passed == expected and not x.failed for x in laps[OURS])}
    )


if __name__ == "__main__":
    main()
