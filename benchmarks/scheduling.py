"""Compare the scheduler with xdist's load and worksteal: tails, fixtures or empty (default all).

tails: 200 sleeping tests in 10 files, at -n 4. Their durations are log-normal (sigma 1.5) and add
up to 20 s, so the ideal is 5 s. The long tests are spread out, placed at random, or adjacent. The
figure runs from the first test's start to the last test's end. The targets apply only with timings,
because without them gpushard cannot know which tests are long.

fixtures: the suite of fixture_setups.py, at -n 4.

empty: 10,000 empty tests at -n 2, as the best of three runs.

gpushard runs each suite once to record its timings. xdist's modes run with gpushard turned off.
"""

import math
import random
import sys
from pathlib import Path
from statistics import NormalDist, median

import fixture_setups
from common import OURS, check_targets, print_table, run_gpushard, run_pytest, scratch_project

UNTIMED = "gpushard, no timings"
# The untimed run comes first, because it records the timings for the next.
OPTIONS = {
    UNTIMED: ["--gpushard"],
    OURS: ["--gpushard"],
    "load": ["-pno:gpushard", "--dist=load"],
    "worksteal": ["-pno:gpushard", "--dist=worksteal"],
}
WORKERS = 4
TESTS = 200
TESTS_PER_FILE = 20
TOTAL_SECONDS = 20
EMPTY_ROUNDS = 3
FIXTURE_ROUNDS = 7

SLEEPING_FILE = """
import time
import pytest

SECONDS = {seconds}

@pytest.mark.parametrize("case", range(len(SECONDS)))
def test_case(case):
    started = time.time()
    time.sleep(SECONDS[case])
    with open("events.log", "a") as file:
        print(started, time.time(), file=file)
"""
EMPTY_FILE = "".join(f"def test_{number}(): pass\n" for number in range(100))

Targets = dict[str, bool]


def write_files(folder: Path, texts: list[str]) -> None:
    for number, text in enumerate(texts):
        (folder / "tests" / f"test_{number:03}.py").write_text(text)


def run_lap(folder: Path, contender: str, workers: int = WORKERS) -> tuple[float, list[str]]:
    """The run's wall time, and the words that its tests logged."""
    log = folder / "events.log"
    log.write_text("")
    usage = run_pytest(folder, f"-n{workers}", *OPTIONS[contender])
    if contender == UNTIMED:
        run_gpushard(folder, "merge", "--update-timings")
    return usage.wall_seconds, log.read_text().split()


def layouts() -> dict[str, list[float]]:
    """The quantiles of a log-normal distribution, in three orders."""
    normal = NormalDist(sigma=1.5)
    weights = [math.exp(normal.inv_cdf((rank + 0.5) / TESTS)) for rank in range(TESTS)]
    rising = [weight * TOTAL_SECONDS / sum(weights) for weight in weights]
    files = TESTS // TESTS_PER_FILE
    return {
        "spread": [seconds for file in range(files) for seconds in rising[file::files]],
        "random": random.Random(0).sample(rising, TESTS),
        "adjacent": rising,
    }


def spans_over_ideal(seconds: list[float]) -> dict[str, float]:
    ideal = max(sum(seconds) / WORKERS, *seconds)
    files = [seconds[start : start + TESTS_PER_FILE] for start in range(0, TESTS, TESTS_PER_FILE)]
    ratios = {}
    with scratch_project() as folder:
        write_files(folder, [SLEEPING_FILE.format(seconds=each) for each in files])
        for contender in OPTIONS:
            moments = [float(word) for word in run_lap(folder, contender)[1]]
            if len(moments) != 2 * TESTS:
                sys.exit(f"{contender} ran {len(moments) // 2} of {TESTS} tests")
            ratios[contender] = (max(moments) - min(moments)) / ideal
    return ratios


def tails() -> Targets:
    ratios = {layout: spans_over_ideal(seconds) for layout, seconds in layouts().items()}
    print_table(
        ["scheduler", *ratios],
        [[name, *(f"{each[name]:.3f}" for each in ratios.values())] for name in OPTIONS],
    )
    return {
        "at most 1.05 times the ideal": all(each[OURS] <= 1.05 for each in ratios.values()),
        "never behind load or worksteal": all(
            each[OURS] <= min(each["load"], each["worksteal"]) for each in ratios.values()
        ),
    }


def fixtures() -> Targets:
    laps: dict[str, list[float]] = {name: [] for name in OPTIONS}
    setups = {}
    with scratch_project() as folder:
        write_files(folder, [fixture_setups.TEST_FILE] * fixture_setups.FILES)
        run_pytest(folder, "--collect-only")  # So that nobody pays for the bytecode.
        for contender in (*OPTIONS, *(OURS, "worksteal") * (FIXTURE_ROUNDS - 1)):
            wall_seconds, events = run_lap(folder, contender)
            laps[contender].append(wall_seconds)
            setups[contender] = events.count("setup")
    seconds = {name: median(each) for name, each in laps.items()}
    print_table(
        ["scheduler", "set-ups", "wall s"],
        [[name, setups[name], f"{seconds[name]:.2f}"] for name in OPTIONS],
    )
    return {
        f"at most {fixture_setups.MAX_SETUPS} set-ups": setups[OURS] <= fixture_setups.MAX_SETUPS,
        "fixtures no slower than worksteal": seconds[OURS] <= seconds["worksteal"],
    }


def empty() -> Targets:
    laps: dict[str, list[float]] = {name: [] for name in OPTIONS if name != UNTIMED}
    with scratch_project() as folder:
        write_files(folder, [EMPTY_FILE] * 100)
        run_lap(folder, UNTIMED, workers=2)
        for _ in range(EMPTY_ROUNDS):
            for contender, seconds in laps.items():
                seconds.append(run_lap(folder, contender, workers=2)[0])
    best = {name: min(seconds) for name, seconds in laps.items()}
    print_table(
        ["scheduler", "wall s", "over load"],
        [[name, f"{each:.2f}", f"{each / best['load']:.2f}"] for name, each in best.items()],
    )
    return {"empty tests at most 1.10 times load": best[OURS] <= 1.10 * best["load"]}


def main() -> None:
    parts = {part.__name__: part for part in (tails, fixtures, empty)}
    names = sys.argv[1:] or list(parts)
    if not set(names) <= set(parts):
        sys.exit(__doc__)
    targets: Targets = {}
    for name in names:
        print(f"\n{name}\n")
        targets |= parts[name]()
    check_targets(targets)


if __name__ == "__main__":
    main()
