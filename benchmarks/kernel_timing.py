"""Check gpu_benchmark on examples/regression: its figures beside do_bench's, and its verdicts.

The GPU's clocks are left alone.

do_bench uses its default durations and returns its median. It runs straight after gpu_benchmark,
and again after a rest: on an idle GPU, a short measurement can end before the power cap slows the
kernel.

For the verdicts, one run records the baselines. Then 20 unchanged runs alternate with 20 in which
the kernels do 10% more work. Each is a pytest session with the default tolerance and no retries.
"""

import argparse
import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pytest
from common import check_targets, print_table, run_gpushard

from pytest_gpushard.benchmarks.measurement import measure
from pytest_gpushard.gpu import visible_devices
from pytest_gpushard.model import Attempt
from pytest_gpushard.receipts import read_receipt

EXAMPLE = Path(__file__).parents[1] / "examples" / "regression"
AGREEMENT = 0.03
REST_SECONDS = 0.5
LAUNCH_BOUND = "add 2^20"  # No target: do_bench's figure for it includes part of the launch.
# Importing torch would take most of each run. The import does not start CUDA.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "triton", "pytest"])


def workloads() -> dict[str, Callable[[], object]]:
    """The example's two, then one that is far heavier and one that is far lighter."""
    import torch

    sys.path.insert(0, str(EXAMPLE))
    kernels = importlib.import_module("kernels")

    def matmul(side: int, depth: int) -> Callable[[], object]:
        a = torch.randn(side, depth, dtype=torch.float16, device="cuda")
        b = torch.randn(depth, side, dtype=torch.float16, device="cuda")
        return lambda: kernels.matmul(a, b)

    def add(size: int) -> Callable[[], object]:
        x, y = torch.randn(2, size, device="cuda")
        return lambda: kernels.add(x, y)

    return {
        "matmul 4096 x 4096 x 5120": matmul(4096, 5120),
        "add 2^26": add(2**26),
        "matmul 8192 x 8192 x 8192": matmul(8192, 8192),
        LAUNCH_BOUND: add(2**20),
    }


def compare_with_do_bench(pairs: int) -> dict[str, bool]:
    from triton.testing import do_bench

    devices = visible_devices(os.environ)
    rows, targets = [], {}
    for name, fn in workloads().items():
        rested, ours, warm = [], [], []
        for _ in range(pairs):
            time.sleep(REST_SECONDS)
            rested.append(do_bench(fn, return_mode="median") / 1000)
            timing = measure(fn, devices)
            warm.append(do_bench(fn, return_mode="median") / 1000)
            ours.append(timing.median)
            print(name, rested[-1], timing, warm[-1], file=sys.stderr)
        gap = median(ours) / median(warm) - 1
        rows.append([name, describe(ours), describe(warm), f"{gap:+.1%}", describe(rested)])
        if name != LAUNCH_BOUND:
            targets[f"{name} is within {AGREEMENT:.0%} of do_bench"] = abs(gap) <= AGREEMENT
    print_table(["kernel", "gpushard µs", "do_bench µs", "gap", "do_bench after a rest"], rows)
    return targets


def describe(seconds: list[float]) -> str:
    return f"{median(seconds) * 1e6:.1f} ({min(seconds) * 1e6:.1f} to {max(seconds) * 1e6:.1f})"


def run_session(project: Path, extra_work: float) -> None:
    os.chdir(project)
    os.environ["EXTRA_WORK"] = str(extra_work)
    with open("pytest.log", "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
    sys.exit(pytest.main(["-q"]))


def run_example(project: Path, extra_work: float) -> list[Attempt]:
    shutil.rmtree(project / ".gpushard", ignore_errors=True)
    process = PROCESSES.Process(target=run_session, args=(project, extra_work))
    process.start()
    process.join()
    (receipt,) = (project / ".gpushard" / "runs").glob("*.jsonl")
    attempts = list(read_receipt(receipt, print).attempts)
    if not attempts or not all(attempt.measurements for attempt in attempts):
        output = (project / "pytest.log").read_text()
        sys.exit(f"{output}\nA test measured nothing. This needs a GPU, torch and Triton.")
    for attempt in attempts:
        print(extra_work, attempt.key, attempt.outcome, *attempt.measurements, file=sys.stderr)
    return attempts


def count_verdicts(runs: int) -> dict[str, bool]:
    """Record a baseline, then alternate unchanged and heavier runs, each a new process."""
    results: dict[tuple[str, float], list[Attempt]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="gpushard-benchmark-") as name:
        project = Path(name, "project")
        leftovers = shutil.ignore_patterns(".*", "__pycache__", "gpushard-baseline.json")
        shutil.copytree(EXAMPLE, project, ignore=leftovers)
        run_example(project, 0)
        run_gpushard(project, "merge", "--update-baseline")
        for extra_work in (0, 0.1) * runs:
            for attempt in run_example(project, extra_work):
                results[attempt.key.rpartition("::")[2], extra_work].append(attempt)
    rows, targets = [], {}
    for (test, extra_work), attempts in sorted(results.items()):
        taken = [attempt.measurements[0] for attempt in attempts]
        changes = [each.median / each.baseline - 1 for each in taken]
        passed = sum(attempt.outcome == "passed" for attempt in attempts)
        caught = sum(a.failed and a.measurements[0].comparison == "slower" for a in attempts)
        span = f"{min(changes):+.1%} to {max(changes):+.1%}"
        spread = f"{max(each.spread for each in taken):.1%}"
        rows.append([test, f"{extra_work:.0%}", passed, caught, span, spread])
        goal, count = ("with more work fails", caught) if extra_work else ("passes", passed)
        targets[f"{test} {goal} {runs} of {runs} runs"] = count == runs
    headings = ["test", "extra work", "passed", "failed as slower", "change", "widest spread"]
    print_table(headings, rows)
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="pytest runs of each kind, or 0")
    parser.add_argument("--pairs", type=int, default=5, help="timings beside do_bench, or 0")
    options = parser.parse_args()
    # The verdicts come first, while this process has nothing on the GPU.
    targets = count_verdicts(options.runs) if options.runs else {}
    check_targets(targets | (compare_with_do_bench(options.pairs) if options.pairs else {}))


if __name__ == "__main__":
    main()
