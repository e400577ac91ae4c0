"""Take networkx's own suite through shards, a merge and shards again, beside pytest-split.

Each tool gets a fresh venv outside the checkout. gpushard is installed twice from the last
commit: as a wheel and by its git URL. Every lap's outcomes are compared with plain pytest's.

The suite is networkx 3.6.1, run with --pyargs and without NumPy and SciPy, on 4 shards.
pytest-split takes its durations from the plain run. Start-up is the time until the end of
collection, averaged over the shards. test_kcutsets.py::test_configuration works on an unseeded
random graph, so it can take minutes and spoil both its own lap and the plan of the next one.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from common import (
    OURS,
    PASSED_OR_FAILED,
    SPLIT_ALGORITHMS,
    check_targets,
    label,
    measure,
    print_table,
    shard_options,
)

CHECKOUT = Path(__file__).resolve().parent.parent
NUM_SHARDS = 4
# All venvs hold gpushard's own dependencies, so that start-up differs only by the tool.
SHARED_PACKAGES = ("networkx", "pytest", "pytest-xdist", "pytest-rerunfailures")

# A witness that owes nothing to either tool. It names a test by its module, because node ids
# outside rootdir are not unique.
WITNESS = """
import json, time
import pytest

seen = {"outcomes": []}

def pytest_collection_finish():
    seen["startup"] = time.process_time()

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" or not report.passed:
        name = item.nodeid.partition("::")[2]
        seen["outcomes"].append(f"{item.module.__name__}::{name} {report.when} {report.outcome}")
    return report

def pytest_unconfigure():
    with open("witness.json", "w") as file:
        json.dump(seen, file)
"""

Lap = list[dict[str, Any]]


class Project:
    """A venv with networkx and one tool, and an empty folder to run them from."""

    def __init__(self, folder: Path, requirement: object) -> None:
        self.bin = folder / "venv" / "bin"
        self.root = folder / "project"
        self.root.mkdir(parents=True, exist_ok=True)
        (self.root / "pytest.ini").write_text("[pytest]\n")
        (self.root / "witness.py").write_text(WITNESS)
        measure([sys.executable, "-m", "venv", "--without-pip", self.bin.parent], folder)
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        measure([*pip, "install", *SHARED_PACKAGES, requirement], folder)
        self.pytest("--collect-only")  # No contender should pay for the first compilation.

    def pytest(self, *options: str) -> dict[str, Any]:
        command = [self.bin / "python", "-m", "pytest", "-q", "-pwitness", "--pyargs", "networkx"]
        witness = self.root / "witness.json"
        witness.unlink(missing_ok=True)
        usage = measure([*command, *options], self.root, PASSED_OR_FAILED)
        return {**json.loads(witness.read_text()), "cpu": usage.cpu_seconds}

    def lap(self, contender: str) -> Lap:
        shards = range(1, NUM_SHARDS + 1)
        return [self.pytest(*shard_options(contender, shard, NUM_SHARDS)) for shard in shards]

    def merge(self) -> None:
        command = [self.bin / "gpushard", "merge", "--update-timings"]
        print(measure(command, self.root, PASSED_OR_FAILED).output, file=sys.stderr)


def run_peers(folder: Path) -> dict[str, Lap]:
    project = Project(folder, "pytest-split")
    laps = {"plain pytest": [project.pytest("--store-durations")]}
    return laps | {label(algorithm): project.lap(algorithm) for algorithm in SPLIT_ALGORITHMS}


def run_ours(source: str, folder: Path) -> dict[str, Lap]:
    requirement: object = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        measure([sys.executable, "-m", "pip", "wheel", "--no-deps", requirement], folder)
        (requirement,) = folder.glob("*.whl")
    project = Project(folder, requirement)
    laps = {}
    for lap in ("no timings", "with timings"):
        laps[f"{OURS} from {source}, {lap}"] = project.lap(OURS)
        project.merge()
    return laps


STAGES: dict[str, Callable[[Path], dict[str, Lap]]] = {
    "peers": run_peers,
    "wheel": partial(run_ours, "wheel"),
    "git": partial(run_ours, "git"),
}


def run_stage(name: str, work: Path) -> dict[str, Lap]:
    """Run a stage, unless an earlier call finished it in the same folder."""
    saved = work / f"{name}.json"
    if not saved.exists():
        work.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=work))
        saved.write_text(json.dumps(STAGES[name](folder)))
    return json.loads(saved.read_text())


def outcomes(lap: Lap) -> Counter[str]:
    return Counter(outcome for shard in lap for outcome in shard["outcomes"])


def report(laps: dict[str, Lap]) -> None:
    expected = outcomes(laps["plain pytest"])
    rows, targets = [], {}
    for name, lap in laps.items():
        found = outcomes(lap)
        differences = (found - expected) + (expected - found)
        for difference in sorted(differences)[:10]:
            print(f"{name}: {found[difference]} times {difference}", file=sys.stderr)
        seconds = [shard["cpu"] for shard in lap]
        startup = mean(shard["startup"] for shard in lap)
        balance = max(seconds) / mean(seconds)
        figures = [f"{max(seconds):.1f}", f"{balance:.2f}", f"{startup:.2f}"]
        rows.append([name, found.total(), differences.total(), *figures])
        if name.startswith(OURS):
            targets[f"{name}: the outcomes of plain pytest"] = not differences
    headings = ["slowest shard, CPU s", "over the mean", "start-up, CPU s"]
    print_table(["run", "outcomes", "that differ", *headings], rows)
    check_targets(targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="keep the venvs here, and reuse finished stages")
    parser.add_argument("--sources", nargs="*", choices=["wheel", "git"], default=["wheel", "git"])
    arguments = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)  # It would hide the packages of each venv.
    with tempfile.TemporaryDirectory(prefix="gpushard-networkx-") as scratch:
        work = (arguments.work or Path(scratch)).resolve()
        laps: dict[str, Lap] = {}
        for stage in ["peers", *arguments.sources]:
            laps |= run_stage(stage, work)
    report(laps)


if __name__ == "__main__":
    main()
