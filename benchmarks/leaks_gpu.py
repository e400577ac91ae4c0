"""The leak check on a real GPU, beside PyTorch's CudaMemoryLeakCheck."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import OURS, check_targets, measure, print_table, scratch_project

SUITES = Path(__file__).with_name("leak_suites")
PEER = "PyTorch"
CHECKS = {PEER: ["-pno:gpushard", "-ppeer"], OURS: ["--gpushard-mode=mem-leak-check"]}
VERDICTS = {PEER: "CUDA driver API confirmed a leak", OURS: "Memory leak:"}
PLANTED, CLEAN = 6, 500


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


def milliseconds_a_test(*options: str) -> float:
    with project_with("cost") as folder:
        run(folder, "-q", *options)
        return 1000 * float((folder / "seconds").read_text())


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
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    unchecked = milliseconds_a_test("-pno:gpushard")
    cost = {check: milliseconds_a_test(*options) - unchecked for check, options in CHECKS.items()}
    failed = {check: leaks_failed(check) for check in CHECKS}
    alarms = CLEAN - clean_tests_passed()
    print_table(
        ["measure", *CHECKS],
        [
            ["cost on a clean test", *(f"{each:.2f} ms" for each in cost.values())],
            [f"of {PLANTED} planted leaks, failed", *(", ".join(each) for each in failed.values())],
            [f"false alarms in {CLEAN} tests at -n 4", "not run", alarms],
        ],
    )
    check_targets(
        {
            "at most 2 ms on a clean test": cost[OURS] <= 2,
            "every planted leak fails": len(failed[OURS]) == PLANTED,
            "no false alarm": alarms == 0,
        }
    )


if __name__ == "__main__":
    main()
