"""The leak check on a real GPU, beside PyTorch's CudaMemoryLeakCheck.

The planted leaks are tensors of 4 B, 64 KiB and 32 MiB, a pinned tensor of 64 KiB, and 32 MiB each
through cudaMalloc, CuPy and JAX. The clean tests cover matmul, convolution, FFT, autograd, pinned
copies, Triton kernels and torch.compile, at -n 4. The added time is the mean over 100 tests, minus
the mean without a check. PyTorch's check skips garbage collection while no tensor is alive.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import OURS, check_targets, measure, print_table, scratch_project

SUITES = Path(__file__).with_name("leak_suites")
PEER, UNCHECKED = "PyTorch", "no check"
CHECKS = {PEER: ["-pno:gpushard", "-ppeer"], OURS: ["--gpushard-mode=mem-leak-check"]}
VERDICTS = {PEER: "CUDA driver API confirmed a leak", OURS: "Memory leak:"}
PLANTED, CLEAN = 7, 540


@contextmanager
def project_with(suite: str) -> Iterator[Path]:
    with scratch_project() as folder:
        shutil.copy(SUITES / "peer.py", folder)
        shutil.copy(SUITES / f"{suite}.py", folder / "tests" / f"test_{suite}.py")
        yield folder


def run(folder: Path, *options: str) -> str:
    """Failures are results here. What pytest printed goes to stderr."""
    output = measure(
        [sys.executable, "-m", "pytest", "--tb=short", *options], folder, (0, 1)
    ).output
    print(output, file=sys.stderr)
    return output


def seconds_a_test(*options: str) -> dict[str, float]:
    with project_with("cost") as folder:
        measure([sys.executable, "-m", "pytest", "-q", *options], folder)
        return json.loads((folder / "seconds.json").read_text())


def added_milliseconds(rounds: int) -> dict[str, dict[str, float]]:
    """By case and check: the median of interleaved rounds, less that without a check."""
    ways = {UNCHECKED: ["-pno:gpushard"], **CHECKS}
    laps = [{way: seconds_a_test(*ways[way]) for way in ways} for _ in range(rounds)]
    print(laps, file=sys.stderr)

    def median(way: str, case: str) -> float:
        return 1000 * statistics.median(lap[way][case] for lap in laps)

    return {
        case: {check: median(check, case) - median(UNCHECKED, case) for check in CHECKS}
        for case in laps[0][UNCHECKED]
    }


def leaks_failed(check: str) -> list[str]:
    with project_with("planted") as folder:
        output = run(folder, *CHECKS[check])
    parts = re.split(r"^_+ test_(\w+) _+$", output, flags=re.MULTILINE)
    failures = zip(parts[1::2], parts[2::2], strict=True)
    return [name for name, text in failures if VERDICTS[check] in text]


def clean_tests_passed() -> int:
    with project_with("clean") as folder:
        output = run(folder, "-q", "-n4", *CHECKS[OURS])
    return sum(map(int, re.findall(r"(\d+) passed", output.splitlines()[-1])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often to time a clean test")
    rounds = parser.parse_args().rounds
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    costs = added_milliseconds(rounds)
    failed = {check: leaks_failed(check) for check in CHECKS}
    alarms = CLEAN - clean_tests_passed()
    print_table(
        ["measure", *CHECKS],
        [
            *(
                [f"cost on a clean test, {case}", *(f"{each:.2f} ms" for each in cost.values())]
                for case, cost in costs.items()
            ),
            [f"of {PLANTED} planted leaks, failed", *(", ".join(each) for each in failed.values())],
            [f"false alarms in {CLEAN} tests at -n 4", "not run", alarms],
        ],
    )
    check_targets(
        {
            "at most 2 ms on a clean test": all(cost[OURS] <= 2 for cost in costs.values()),
            "every planted leak fails": len(failed[OURS]) == PLANTED,
            "no false alarm": alarms == 0,
        }
    )


if __name__ == "__main__":
    main()
