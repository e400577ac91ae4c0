"""Measure what a crash, a dead context and SIGTERM cost, beside xdist with rerunfailures.

It uses no GPU. To simulate a dead context, test 4 of 40 raises an exception with CUDA's error text,
and so does every later test in the same process, at -n 1 and without retries. The crash runs at -n
2, and SIGTERM goes to the main process of four busy workers.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from common import OURS, check_targets, print_table, scratch_project

OPTIONS = {OURS: "--gpushard", "stock": "-pno:gpushard"}
WORKERS = 4
PATIENCE_SECONDS = 20

CRASHING_FILE = """
import os
import pytest

@pytest.mark.parametrize("case", range(10))
def test_case(case):
    if case == 3:
        os._exit(1)
"""
# It stands in for CUDA: once the error has come, every later call in that process raises it.
STICKY_FILE = """
import pytest

is_dead = False

@pytest.mark.parametrize("case", range(1, 41))
def test_case(case):
    global is_dead
    is_dead = is_dead or case == 4
    if is_dead:
        raise RuntimeError("CUDA error: device-side assert triggered")
"""
WAITING_FILE = """
import os
import pathlib
import time
import pytest

@pytest.mark.parametrize("case", range(4))
def test_case(case):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(120)
"""


class Ending(NamedTuple):
    exit_status: int
    passed: int
    failed: int


def run_to_end(text: str, *options: str) -> Ending:
    with scratch_project() as folder:
        (folder / "tests" / "test_it.py").write_text(text)
        command = [sys.executable, "-m", "pytest", "-q", *options]
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    summary = process.stdout.splitlines()[-1]
    counts = {word: int(count) for count, word in re.findall(r"(\d+) (passed|failed)", summary)}
    return Ending(process.returncode, counts.get("passed", 0), counts.get("failed", 0))


def running(pids: list[str]) -> list[int]:
    """A zombie has let go of its GPU, so it counts as gone."""
    command = ["ps", "-o", "pid=", "-o", "stat=", "-p", ",".join(pids)]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return [int(pid) for pid, state in map(str.split, lines) if not state.startswith("Z")]


def seconds_until(condition: Callable[[], bool]) -> float:
    started = time.perf_counter()
    while not condition():
        if time.perf_counter() - started > PATIENCE_SECONDS:
            return float("inf")
        time.sleep(0.01)
    return time.perf_counter() - started


def seconds_after_sigterm(option: str) -> float:
    """Signal only the controller, as a CI runner does, while every worker is in a test."""
    with scratch_project() as folder:
        for number in range(WORKERS):
            (folder / "tests" / f"test_{number}.py").write_text(WAITING_FILE)
        command = [sys.executable, "-m", "pytest", f"-n{WORKERS}", option]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet) as controller:
            seconds_until(lambda: len(list(folder.glob("*.pid"))) == WORKERS)
            pids = [path.stem for path in folder.glob("*.pid")]
            controller.terminate()
            if len(pids) != WORKERS:
                sys.exit(f"only {len(pids)} of {WORKERS} workers started")
            seconds = seconds_until(lambda: not running(pids))
            for pid in running(pids):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    return seconds


def main() -> None:
    crash, sticky, sigterm = {}, {}, {}
    for name, option in OPTIONS.items():
        crash[name] = run_to_end(CRASHING_FILE, option, "-n2", "--reruns=10")
        sticky[name] = run_to_end(STICKY_FILE, option, "-n1")
        sigterm[name] = seconds_after_sigterm(option)
    outcomes = "exit {}, {} passed, {} failed"
    print_table(
        ["event", *OPTIONS],
        [
            ["1 of 10 tests kills its worker", *(outcomes.format(*x) for x in crash.values())],
            ["sticky error at test 4 of 40", *(outcomes.format(*x) for x in sticky.values())],
            ["SIGTERM to last worker gone, s", *(f"{x:.2f}" for x in sigterm.values())],
        ],
    )
    check_targets(
        {
            "a crash fails one test, and the rest run": crash[OURS] == Ending(1, 9, 1),
            "a sticky error fails one test": sticky[OURS] == Ending(1, 39, 1),
            "no worker is left two seconds after SIGTERM": sigterm[OURS] <= 2,
        }
    )


if __name__ == "__main__":
    main()
