"""Time Liger-Kernel's tests from an empty kernel cache, with and without compiling ahead.

A first run records the timings and the kernel list. Every later run starts with an empty cache
folder and no .gpushard folder, as in a fresh checkout.

It runs the tests of liger_suite.py at -n 4, or with --autotuned the 24 tests of test_dyt.py. The
ratio to xdist includes the gain from preloading. Seconds of compiling are summed over the workers.
They include looking kernels up in the cache, and the kernels that torch.compile generates, which
cannot be recorded.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from common import PASSED_OR_FAILED, Usage, check_targets, measure, print_table
from liger_suite import FILES, PYTEST

AUTOTUNED = ["test/transformers/test_dyt.py"]
GPUSHARD = [sys.executable, "-m", "pytest_gpushard"]
AHEAD = "--gpushard-compile-ahead"
MIN_READY, MAX_COMPILING_SECONDS, MAX_RATIO = 0.99, 5, 0.6


def start_afresh(project: Path) -> None:
    for folder in (project / ".gpushard", Path(os.environ["TRITON_CACHE_DIR"]).parent):
        shutil.rmtree(folder, ignore_errors=True)


def run_tests(project: Path, *arguments: str) -> Usage:
    usage = measure([*PYTEST, *arguments], project, PASSED_OR_FAILED)
    if not usage.outcomes["passed"]:
        sys.exit(f"{usage.output[-4000:]}\nNo test passed. This benchmark needs a GPU.")
    for line in usage.output.splitlines():
        if line.startswith("gpushard:"):
            print(line, file=sys.stderr)
    return usage


def compiling(project: Path, *options: str) -> dict:
    """Merge the last run, and return what its tests spent on compiling."""
    merge = measure([*GPUSHARD, "merge", "--json", *options], project, PASSED_OR_FAILED)
    report, _ = json.JSONDecoder().raw_decode(merge.output, merge.output.index("{"))
    return report["groups"][0]["compiling"]


def row(way: str, usage: Usage, figures: dict | None = None) -> list[str]:
    cells = [way, f"{usage.wall_seconds:.1f}"]
    if figures is None:
        return [*cells, "", ""]
    return [*cells, f"{figures['seconds']:.1f}", f"{figures['ready']} of {figures['kernels']}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Liger-Kernel 0.8.5's unpacked source")
    parser.add_argument("--autotuned", action="store_true", help=f"run only {AUTOTUNED[0]}")
    arguments = parser.parse_args()
    files = AUTOTUNED if arguments.autotuned else FILES
    with tempfile.TemporaryDirectory(prefix="gpushard-benchmark-") as name:
        project = shutil.copytree(arguments.folder, Path(name, "liger"))
        os.environ["TRITON_CACHE_DIR"] = str(Path(name, "caches", "triton"))
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(name, "caches", "inductor"))
        first = run_tests(project, AHEAD, *files)
        rows = [row("gpushard, with no list yet", first, compiling(project, "--update-timings"))]

        start_afresh(project)
        plain = run_tests(project, "-pno:gpushard", "--dist=worksteal", *files)
        rows.append(row("xdist, --dist worksteal", plain))

        start_afresh(project)
        beside = run_tests(project, AHEAD, *files)
        rows.append(row(AHEAD, beside, compiling(project)))

        start_afresh(project)
        command = measure([*GPUSHARD, "kernels", "compile"], project)
        print(command.output, file=sys.stderr)
        rows.append(row("gpushard kernels compile", command))
        (project / "gpushard-kernels.json.gz").unlink()  # Now only the cache can help.
        after = run_tests(project, AHEAD, *files)
        figures = compiling(project)
        rows.append(row("the tests after that", after, figures))
    print_table(["way", "wall s", "compiling in tests, s", "kernels ready"], rows)
    recorded = figures["kernels"] - sum(figures["not_covered"].values())
    ready, ratio = figures["ready"] / recorded, beside.wall_seconds / plain.wall_seconds
    seconds = figures["seconds"]
    check_targets(
        {
            "the outcome counts of xdist": plain.outcomes == beside.outcomes == after.outcomes,
            f"{ready:.1%} of recorded kernels ready, at least {MIN_READY:.0%}": ready >= MIN_READY,
            f"{seconds:.1f} s of compiling after that, at most {MAX_COMPILING_SECONDS}": (
                seconds <= MAX_COMPILING_SECONDS
            ),
            f"takes {ratio:.2f} of xdist's time, at most {MAX_RATIO}": ratio <= MAX_RATIO,
        }
    )


if __name__ == "__main__":
    main()
