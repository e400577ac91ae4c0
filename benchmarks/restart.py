"""Time the gap from a crash or a dead GPU context to the next test, with and without preloading.

The tests keep their own log of times. One healthy run comes first, so that gpushard knows that
the suite imports torch. Without a GPU, a slow stand-in for it is preloaded by name.

The stand-in takes 2 s to import. With --gpu, the suite trips a real device-side assert. Each figure
is the median of three faults at -n 1.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import (
    OURS,
    PASSED_OR_FAILED,
    check_targets,
    measure,
    print_table,
    run_gpushard,
    scratch_project,
)

NO_PRELOAD = "gpushard, preload off"
OPTIONS = {
    OURS: ["--gpushard"],
    NO_PRELOAD: ["--gpushard", "--gpushard-preload=off"],
    "xdist": ["-pno:gpushard"],
}
# xdist does not replace a worker whose context is dead.
FAULTS = {"crash": (OURS, NO_PRELOAD, "xdist"), "dead context": (OURS, NO_PRELOAD)}
STEPS = {"start": "the next test's start", "operation": "its first finished CUDA operation"}
MAX_SECONDS = {"start": 0.5, "operation": 1.0}

SLOW_LIBRARY = "import time\ntime.sleep(2)\n"
ON_THE_CPU = """
import slow_library

def operate():
    pass

def kill_context():
    raise RuntimeError("CUDA error: device-side assert triggered")
"""
ON_THE_GPU = """
import torch

def operate():
    assert torch.ones(8, device="cuda").sum().item() == 8

def kill_context():
    torch._assert_async(torch.zeros(1, device="cuda"))
    torch.cuda.synchronize()
"""
# The log decides which test fails, so every second one does, in whatever order they run.
TESTS = """
import os
import time
import pytest

ROUNDS = {rounds}

def log(step):
    with open("times.log", "a+") as file:
        print(step, time.time(), file=file)
        file.seek(0)
        return file.read().split()

@pytest.mark.parametrize("case", range(2 * ROUNDS + 1))
def test_case(case):
    log("start")
    operate()
    words = log("operation")
    if words.count("start") % 2 or words.count("fault") == ROUNDS:
        return
    if os.environ["FAULT"] == "crash":
        log("fault")
        os._exit(1)
    if os.environ["FAULT"] == "dead context":
        try:
            kill_context()
        finally:
            log("fault")
"""


def run_suite(project: Path, way: str, fault: str, rounds: int) -> dict[str, list[float]]:
    """Return, for each step of a test, the seconds from each fault until that step came next."""
    log = project / "times.log"
    log.write_text("")
    os.environ["FAULT"] = fault
    command = [sys.executable, "-m", "pytest", "-q", "-n1", f"--max-worker-restart={2 * rounds}"]
    usage = measure([*command, *OPTIONS[way]], project, PASSED_OR_FAILED if fault else (0,))
    gaps: dict[str, list[float]] = {step: [] for step in STEPS}
    waiting: dict[str, float] = {}
    for step, time in map(str.split, log.read_text().splitlines()):
        if step == "fault":
            waiting = dict.fromkeys(STEPS, float(time))
        elif step in waiting:
            gaps[step].append(float(time) - waiting.pop(step))
    if fault and len(gaps["operation"]) != rounds:
        sys.exit(f"{usage.output[-4000:]}\n{way} did not go on after each {fault}.")
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="use torch and a real GPU")
    parser.add_argument("--rounds", type=int, default=3, help="how many faults each run has")
    arguments = parser.parse_args()
    prelude, steps = (ON_THE_GPU, list(STEPS)) if arguments.gpu else (ON_THE_CPU, ["start"])
    if not arguments.gpu:
        OPTIONS[OURS].append("--gpushard-preload=slow_library")
    with scratch_project() as project, tempfile.TemporaryDirectory() as libraries:
        Path(libraries, "slow_library.py").write_text(SLOW_LIBRARY)
        paths = filter(None, [libraries, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        tests = prelude + TESTS.format(rounds=arguments.rounds)
        (project / "tests" / "test_it.py").write_text(tests)
        run_suite(project, OURS, "", arguments.rounds)
        run_gpushard(project, "merge", "--update-timings")
        results = {
            (fault, way): run_suite(project, way, fault, arguments.rounds)
            for fault, ways in FAULTS.items()
            for way in ways
        }
    rows, targets = [], {}
    for (fault, way), gaps in results.items():
        cells = []
        for step in steps:
            seconds, limit = median(gaps[step]), MAX_SECONDS[step]
            cells.append(f"{seconds:.2f} ({min(gaps[step]):.2f} to {max(gaps[step]):.2f})")
            if way == OURS:
                targets[f"{fault} to {STEPS[step]}: at most {limit} s"] = seconds <= limit
        rows.append([fault, way, *cells])
    print_table(["event", "way", *(f"median s to {STEPS[step]}" for step in steps)], rows)
    check_targets(targets)


if __name__ == "__main__":
    main()
