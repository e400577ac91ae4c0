"""Time ten test files of Liger-Kernel with a kept kernel cache, beside xdist's worksteal.

A first run fills the kernel cache and records the timings. Each later gpushard run has those
timings and no .gpushard folder, as in a fresh checkout.

The files hold 366 tests of Liger-Kernel 0.8.5, and run at -n 4. Preloading does not save each
worker's import of Liger's own code and peft, nor its first call of torch.compile, which starts
Inductor's compile processes.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median
from typing import NamedTuple

from common import OURS, PASSED_OR_FAILED, check_targets, measure, print_table

KERNELS = (
    *("rms_norm", "layer_norm", "rope", "geglu", "softmax"),
    *("group_norm", "poly_norm", "kl_div", "sparsemax", "relu_squared"),
)
FILES = [f"test/transformers/test_{name}.py" for name in KERNELS]
# The dtensor tests need 8 GPUs. Liger's own pyproject.toml puts its `src` on the path.
PYTEST = [sys.executable, "-m", "pytest", "-q", "-n4", "-k", "not dtensor", "-o", "log_cli=false"]
PEER = "xdist, --dist worksteal"
WAYS = {PEER: ["-pno:gpushard", "--dist=worksteal"], OURS: ["--gpushard"]}
MAX_RATIO = 0.8


class Lap(NamedTuple):
    seconds: float
    outcomes: Counter[str]

    @property
    def summary(self) -> str:
        return ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items())


def run_lap(project: Path, way: str) -> Lap:
    shutil.rmtree(project / ".gpushard", ignore_errors=True)
    usage = measure([*PYTEST, *WAYS[way], *FILES], project, PASSED_OR_FAILED)
    lap = Lap(usage.wall_seconds, usage.outcomes)
    if not lap.outcomes["passed"]:
        sys.exit(f"{usage.output[-4000:]}\nNo test passed. This benchmark needs a GPU.")
    print(f"{way}: {lap.summary} in {lap.seconds:.1f} s", file=sys.stderr)
    for line in usage.output.splitlines():
        if line.startswith(("gpushard:", "FAILED", "ERROR")):
            print(f"  {line}", file=sys.stderr)
    return lap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Liger-Kernel 0.8.5's unpacked source")
    parser.add_argument("--rounds", type=int, default=3, help="how often to run each way")
    arguments = parser.parse_args()
    if not (arguments.folder / FILES[0]).exists():
        parser.error(f"{arguments.folder} has no {FILES[0]}. Unpack the source distribution there.")
    laps: dict[str, list[Lap]] = {way: [] for way in WAYS}
    with tempfile.TemporaryDirectory(prefix="gpushard-benchmark-") as name:
        project = shutil.copytree(arguments.folder, Path(name, "liger"))
        print("warm-up with ", end="", file=sys.stderr)
        run_lap(project, OURS)
        merge = [sys.executable, "-m", "pytest_gpushard", "merge", "--update-timings"]
        print(measure(merge, project, PASSED_OR_FAILED).output, file=sys.stderr)
        for _ in range(arguments.rounds):
            for way in WAYS:
                laps[way].append(run_lap(project, way))
    print_table(
        ["way", "wall s", "outcomes"],
        [
            [way, ", ".join(f"{lap.seconds:.1f}" for lap in each), each[-1].summary]
            for way, each in laps.items()
        ],
    )
    seconds = {way: median(lap.seconds for lap in each) for way, each in laps.items()}
    ratio = seconds[OURS] / seconds[PEER]
    expected = laps[PEER][0].outcomes
    check_targets(
        {
            "the outcome counts of xdist": all(lap.outcomes == expected for lap in laps[OURS]),
            f"takes {ratio:.2f} of xdist's time, at most {MAX_RATIO}": ratio <= MAX_RATIO,
        }
    )


if __name__ == "__main__":
    main()
