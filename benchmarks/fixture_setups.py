"""Count how often four shards build the module fixtures of 24 files, beside pytest-split.

Each file has a module fixture of 0.5 s and 20 tests of 0.02 s. Each tool records its timings in one
run of the whole suite, and then runs the shards one after another. The tests only sleep, so the
figure is the wall time of one run, including start-up.
"""

from pathlib import Path
from typing import NamedTuple

from common import (
    CONTENDERS,
    OURS,
    check_targets,
    label,
    print_table,
    record_timings,
    run_pytest,
    scratch_project,
    shard_options,
)

FILES = 24
TESTS_PER_FILE = 20
NUM_SHARDS = 4
MAX_SETUPS = 26

TEST_FILE = f"""
import time
import pytest

def log(event):
    with open("events.log", "a") as file:
        print(event, file=file)

@pytest.fixture(scope="module")
def model():
    log("setup")
    time.sleep(0.5)

@pytest.mark.parametrize("case", range({TESTS_PER_FILE}))
def test_case(model, case):
    log("test")
    time.sleep(0.02)
"""


class Lap(NamedTuple):
    tests: int
    setups: int
    slowest_seconds: float


def run_lap(folder: Path, contender: str) -> Lap:
    log = folder / "events.log"
    log.write_text("")
    slowest = max(
        run_pytest(folder, *shard_options(contender, shard, NUM_SHARDS)).wall_seconds
        for shard in range(1, NUM_SHARDS + 1)
    )
    events = log.read_text().split()
    return Lap(events.count("test"), events.count("setup"), slowest)


def main() -> None:
    with scratch_project() as folder:
        for number in range(FILES):
            (folder / "tests" / f"test_{number:02}.py").write_text(TEST_FILE)
        record_timings(folder)
        laps = {contender: run_lap(folder, contender) for contender in CONTENDERS}
    print_table(
        ["tool", "tests run", "set-ups", "slowest shard, wall s"],
        [
            [label(name), lap.tests, lap.setups, f"{lap.slowest_seconds:.1f}"]
            for name, lap in laps.items()
        ],
    )
    check_targets(
        {
            "every test ran": laps[OURS].tests == FILES * TESTS_PER_FILE,
            f"at most {MAX_SETUPS} set-ups": laps[OURS].setups <= MAX_SETUPS,
            "fastest": min(laps, key=lambda name: laps[name].slowest_seconds) == OURS,
        }
    )


if __name__ == "__main__":
    main()
