"""Time a real GPU suite with gpushard, as a share of xdist's worksteal with empty caches.

A first run records the timings, the kernel list and the peaks of memory. Every timed run has a
fresh copy of the project, with those files or without, and an empty home and temporary folder, so
that no compiler finds a cache. Times are of the whole process. Give `--records` only files from
the same model of GPU, since another model's winners are not reused. The sources are:

    fla           fla-org/flash-linear-attention at bc3b101d
    liger, dyt    Liger-Kernel 0.8.5
    optax         Optax 0.2.9
    helion        pytorch/helion at ef091f41
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common import PASSED_OR_FAILED, Usage, check_targets, measure, print_table

GPUSHARD = [sys.executable, "-m", "pytest_gpushard"]
AHEAD, REUSE = "--gpushard-compile-ahead", "--gpushard-autotune=reuse"
RECORDED = "gpushard-*.json*"
MIN_COMPILED = 0.99


class Way(NamedTuple):
    name: str
    options: Sequence[str]
    target: float
    has_records: bool = True
    keeps_cache: bool = False


class Suite(NamedTuple):
    arguments: Sequence[str]
    ways: Sequence[Way]
    peer_variables: Mapping[str, str] = {}


def files(pattern: str, names: str) -> list[str]:
    return [pattern.format(name) for name in names.split()]


# Liger's dtensor tests need 8 GPUs.
LIGER = ["-n4", "-k", "not dtensor"]
SUITES = {
    "fla": Suite(
        [
            "-n4",
            *files("tests/{}.py", "ops/test_hgrn modules/test_l2norm modules/test_token_shift"),
        ],
        [
            Way("reuse", [AHEAD, REUSE], 0.2),
            Way("first", ["--gpushard-autotune=first"], 0.35, has_records=False),
        ],
    ),
    "dyt": Suite([*LIGER, "test/transformers/test_dyt.py"], [Way("reuse", [AHEAD, REUSE], 0.3)]),
    "liger": Suite(
        LIGER
        + files(
            "test/transformers/test_{}.py",
            "rms_norm layer_norm rope geglu softmax group_norm poly_norm kl_div sparsemax "
            "relu_squared",
        ),
        [Way("compile-ahead", [AHEAD], 0.5)],
    ),
    "optax": Suite(
        [
            *("-n4", "-pno:benchmark"),
            *files("optax/losses/_{}_test.py", "regression segmentation smoothing ranking"),
        ],
        [Way("default settings", [], 1.0), Way("kept cache", [], 0.45, keeps_cache=True)],
        {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    ),
    "helion": Suite(
        [
            "-nauto",
            *files(
                "test/test_{}.py",
                "atomic_ops broadcasting loops reductions masking matmul views grid control_flow "
                "closures constexpr reduce associative_scan",
            ),
        ],
        [Way("compile-ahead", [AHEAD], 0.7)],
    ),
}


class Bench:
    """Runs commands on fresh copies of one project."""

    def __init__(self, source: Path, suite: Suite, records: Path, scratch: Path) -> None:
        self.source, self.suite, self.records, self.scratch = source, suite, records, scratch
        self.project = scratch / "project"

    def afresh(self, *, has_records: bool) -> None:
        for folder in (self.project, self.scratch / "home"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.source, self.project, ignore=shutil.ignore_patterns("__pycache__"))
        (self.scratch / "home").mkdir()
        for file in self.records.glob(RECORDED) if has_records else ():
            shutil.copy(file, self.project)

    def run(self, command: Sequence[str], variables: Mapping[str, str] = {}) -> Usage:
        home = str(self.scratch / "home")
        given = {"HOME": home, "TMPDIR": home, **variables}
        assignments = (f"{name}={value}" for name, value in given.items())
        return measure(["env", *assignments, *command], self.project, PASSED_OR_FAILED)

    def test(self, name: str, *options: str, variables: Mapping[str, str] = {}) -> Usage:
        pytest = [sys.executable, "-m", "pytest", "-q", "-o", "log_cli=false"]
        usage = self.run([*pytest, *self.suite.arguments, *options], variables)
        print(f"{name}: {usage.wall_seconds:.1f} s, {dict(usage.outcomes)}", file=sys.stderr)
        for line in usage.output.splitlines():
            if line.startswith(("gpushard:", "FAILED", "ERROR")):
                print(f"  {line:.200}", file=sys.stderr)
        return usage

    def merge(self, *options: str) -> None:
        print(self.run([*GPUSHARD, "merge", *options]).output[-1500:], file=sys.stderr)

    def record(self) -> None:
        self.afresh(has_records=False)
        usage = self.test("recording", AHEAD)
        if not usage.outcomes["passed"]:
            sys.exit(f"{usage.output[-4000:]}\nNo test passed. This benchmark needs a GPU.")
        self.merge("--update-timings")
        self.records.mkdir(parents=True, exist_ok=True)
        for file in self.project.glob(RECORDED):
            shutil.copy(file, self.records)

    def time(self, way: Way) -> Usage:
        options = ["--gpushard", *way.options]
        if way.keeps_cache:
            options.append(f"--gpushard-cache-dir={self.scratch / 'kept'}")
            self.afresh(has_records=way.has_records)
            self.test("filling the cache", *options)
        self.afresh(has_records=way.has_records)
        usage = self.test(way.name, *options)
        self.merge()
        return usage

    def share_compiled(self) -> float:
        """Compile the recorded kernels with no GPU, and return the share that worked."""
        self.afresh(has_records=True)
        output = self.run([*GPUSHARD, "kernels", "compile", "--json"]).output
        data, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
        done, skipped = data["compiled"] + data["cached"], data["skipped"]
        print(f"{done} kernels compiled, and these not: {skipped[:5]}", file=sys.stderr)
        return done / (done + len(skipped))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("source", type=Path, help="the project's unpacked source")
    parser.add_argument("--records", type=Path, help="keep the first run's files here, or use them")
    parser.add_argument("--no-peer", action="store_true", help="leave out xdist and the targets")
    arguments = parser.parse_args()
    suite = SUITES[arguments.suite]
    for name in [name for name in os.environ if "CACHE" in name]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="gpushard-") as name:
        bench = Bench(
            arguments.source, suite, arguments.records or Path(name, "records"), Path(name)
        )
        if any(bench.records.glob(RECORDED)):
            bench.afresh(has_records=False)
            bench.test("reading the libraries from disk", "-pno:gpushard", "-n0", "--collect-only")
        else:
            bench.record()
        ours = {way.name: bench.time(way) for way in suite.ways}
        targets = {}
        if arguments.suite == "fla":
            share = bench.share_compiled()
            targets[f"{share:.1%} compile with no GPU"] = share >= MIN_COMPILED
        if arguments.no_peer:
            return
        bench.afresh(has_records=False)
        options = ("-pno:gpushard", "--dist=worksteal")
        peer = bench.test("xdist", *options, variables=suite.peer_variables)
    rows = []
    for way in suite.ways:
        usage = ours[way.name]
        ratio = usage.wall_seconds / peer.wall_seconds
        seconds = (f"{each.wall_seconds:.1f} s" for each in (usage, peer))
        rows.append([f"{arguments.suite}, {way.name}", *seconds, f"{ratio:.2f}", way.target])
        targets[f"{way.name} has the outcomes of xdist"] = usage.outcomes == peer.outcomes
        targets[f"{way.name} takes at most {way.target} of its time"] = ratio <= way.target
    print_table(["Suite", "gpushard", "xdist", "Ratio", "Target"], rows)
    check_targets(targets)


if __name__ == "__main__":
    main()
