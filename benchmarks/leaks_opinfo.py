"""The leak check on PyTorch's OpInfo tests on a real GPU, beside a normal run.

It runs the float32 samples of the operators in op_db at -n 8, with a filled kernel cache. They run
as plain functions, and as methods of PyTorch's TestCase, which take a new stream on each run.
"""

import argparse
import statistics
import sys
from pathlib import Path

from common import check_targets, print_table, run_pytest
from leaks_gpu import project_with

NORMAL, CHECKED = "normal run", "leak check"
RUNS = {NORMAL: "--gpushard", CHECKED: "--gpushard-mode=mem-leak-check"}
STYLES = {
    "plain functions": "tests/test_opinfo.py::test_operator",
    "PyTorch's TestCase": "tests/test_opinfo.py::TestOperatorsCUDA",
}


def median_seconds(folder: Path, rounds: int, *options: str) -> dict[str, float]:
    """Medians of interleaved runs. A false alarm fails its run, and that stops the benchmark."""
    times: dict[str, list[float]] = {name: [] for name in RUNS}
    for _ in range(rounds):
        for name, option in RUNS.items():
            usage = run_pytest(folder, option, *options)
            times[name].append(usage.wall_seconds)
            print(*options, name, usage.output.splitlines()[-1], file=sys.stderr)
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often to time each run")
    parser.add_argument("--workers", type=int, default=8)
    arguments = parser.parse_args()
    workers = f"-n{arguments.workers}"
    with project_with("opinfo") as folder:
        # The first run fills PyTorch's cache of compiled kernels.
        run_pytest(folder, RUNS[NORMAL], workers, STYLES["plain functions"])
        seconds = {
            style: median_seconds(folder, arguments.rounds, workers, tests)
            for style, tests in STYLES.items()
        }
    ratios = {style: each[CHECKED] / each[NORMAL] for style, each in seconds.items()}
    print_table(
        ["tests written as", *RUNS, "ratio"],
        [
            [style, *(f"{each:.1f} s" for each in seconds[style].values()), f"{ratio:.2f}"]
            for style, ratio in ratios.items()
        ],
    )
    check_targets({f"{style}: a ratio of at most 1.5": ratios[style] <= 1.5 for style in STYLES})


if __name__ == "__main__":
    main()
