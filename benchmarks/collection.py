"""Time one shard of 16 collecting from 100,000 tests in 500 files, beside pytest-split.

Both tools get the same log-normal durations, and both import every file. The command is ``pytest
--collect-only`` for shard 1, with the bytecode already cached. Each figure is the best of three
runs.
"""

import argparse
import json
import random
from pathlib import Path

from common import (
    CONTENDERS,
    OURS,
    SPLIT_ALGORITHMS,
    Usage,
    check_targets,
    label,
    print_table,
    run_gpushard,
    run_pytest,
    scratch_project,
    shard_options,
)

FILES = 500
FUNCTIONS_PER_FILE = 10
CASES_PER_FUNCTION = 20
NUM_SHARDS = 16
MAX_TIME_RATIO = 0.2
MAX_MEMORY_RATIO = 0.3

FUNCTION = """
@pytest.mark.parametrize("case", range({cases}))
def test_{number}(case):
    pass
"""


def write_suite(folder: Path) -> None:
    """Write the tests, and the same made-up durations in each tool's own format."""
    numbers = range(FUNCTIONS_PER_FILE)
    functions = [FUNCTION.format(number=number, cases=CASES_PER_FUNCTION) for number in numbers]
    names = [f"test_{number}[{case}]" for number in numbers for case in range(CASES_PER_FUNCTION)]
    generator = random.Random(0)
    durations = {}
    for number in range(FILES):
        path = f"tests/test_{number:03}.py"
        (folder / path).write_text("\n".join(["import pytest", *functions]))
        durations |= {f"{path}::{name}": generator.lognormvariate(-3, 1) for name in names}
    (folder / ".test_durations").write_text(json.dumps(durations))
    run_gpushard(folder, "timings", "import", ".test_durations")


def collect(folder: Path, contender: str) -> Usage:
    return run_pytest(folder, "--collect-only", "-q", *shard_options(contender, 1, NUM_SHARDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each; the best counts")
    repeats = parser.parse_args().repeats
    with scratch_project() as folder:
        write_suite(folder)
        run_pytest(folder, "--collect-only", "-q")  # No contender pays for the first compilation.
        rounds = [{name: collect(folder, name) for name in CONTENDERS} for _ in range(repeats)]
    seconds = {name: min(each[name].cpu_seconds for each in rounds) for name in CONTENDERS}
    mib = {name: min(each[name].peak_mib for each in rounds) for name in CONTENDERS}
    print_table(
        ["tool", "CPU s", "peak MiB"],
        [[label(name), f"{seconds[name]:.2f}", f"{mib[name]:.0f}"] for name in CONTENDERS],
    )
    time_ratio = seconds[OURS] / min(seconds[name] for name in SPLIT_ALGORITHMS)
    memory_ratio = mib[OURS] / min(mib[name] for name in SPLIT_ALGORITHMS)
    check_targets(
        {
            f"{time_ratio:.2f} of the time, at most {MAX_TIME_RATIO}": time_ratio <= MAX_TIME_RATIO,
            f"{memory_ratio:.2f} of the memory, at most {MAX_MEMORY_RATIO}": (
                memory_ratio <= MAX_MEMORY_RATIO
            ),
        }
    )


if __name__ == "__main__":
    main()
