"""Time the search for one polluter among 1,000 tests, compared with detect-test-pollution.

Both tools get the same suite and the order in which its last test failed. The run that shows the
failure is not timed, and neither is listing the tests for detect-test-pollution.

The tests are quick, and import PyTorch for the CPU. The polluter changes the default dtype, and is
placed early, in the middle and late. Each figure is the wall time of one search.
"""

import json
import os
import sys
from pathlib import Path

from common import (
    OURS,
    PASSED_OR_FAILED,
    check_targets,
    measure,
    print_table,
    run_gpushard,
    scratch_project,
)

NUM_FILES = 20
TESTS_PER_FILE = 50
POLLUTER_POSITIONS = (137, 520, 871)
MAX_RATIO = 0.5

THEIRS = "detect-test-pollution"
TWO_PROCESSES = "gpushard -n 2"
VICTIM = "tests/test_victim.py::test_victim"

HARMLESS = "assert torch.ones(4).sum() == 4"
POLLUTING = "torch.set_default_dtype(torch.float64)"
POLLUTED = "assert torch.ones(4).dtype == torch.float32"


def write_tests(path: Path, bodies: dict[str, str]) -> None:
    tests = [f"def {name}():\n    {body}\n" for name, body in bodies.items()]
    path.write_text("\n".join(["import torch\n", *tests]))


def write_suite(folder: Path, position: int) -> list[str]:
    """Return the tests that run before the victim. The one at ``position``, from 1, pollutes."""
    earlier = []
    for file in range(NUM_FILES):
        path = f"tests/test_{file:02}.py"
        numbers = range(file * TESTS_PER_FILE + 1, (file + 1) * TESTS_PER_FILE + 1)
        bodies = {f"test_{n}": POLLUTING if n == position else HARMLESS for n in numbers}
        write_tests(folder / path, bodies)
        earlier += [f"{path}::{name}" for name in bodies]
    path, name = VICTIM.split("::")
    write_tests(folder / path, {name: POLLUTED})
    return earlier


def time_ours(folder: Path, polluter: str, processes: int) -> float:
    usage = run_gpushard(folder, "bisect", VICTIM, "--json", "-n", str(processes))
    # Progress comes first in the output.
    result, _ = json.JSONDecoder().raw_decode(usage.output, usage.output.index("{"))
    if (result["verdict"], result["polluters"]) != ("polluted", [polluter]):
        sys.exit(f"{usage.output}\n{OURS} did not name {polluter}")
    return usage.wall_seconds


def time_theirs(folder: Path, polluter: str, earlier: list[str]) -> float:
    (folder / "order.txt").write_text("\n".join([*earlier, VICTIM]))
    options = [f"--failing-test={VICTIM}", "--testids-file=order.txt"]
    usage = measure([Path(sys.executable).with_name(THEIRS), *options], folder)
    if f"-> the polluting test is: {polluter}" not in usage.output.splitlines():
        sys.exit(f"{usage.output}\n{THEIRS} did not name {polluter}")
    return usage.wall_seconds


def compare(position: int) -> dict[str, float]:
    with scratch_project() as folder:
        earlier = write_suite(folder, position)
        polluter = earlier[position - 1]
        command = [sys.executable, "-m", "pytest", "-q", "--gpushard"]
        failing_run = measure(command, folder, PASSED_OR_FAILED)
        if failing_run.outcomes != {"passed": len(earlier), "failed": 1}:
            sys.exit(f"{failing_run.output}\nOnly {VICTIM} should have failed")
        return {
            THEIRS: time_theirs(folder, polluter, earlier),
            OURS: time_ours(folder, polluter, processes=1),
            TWO_PROCESSES: time_ours(folder, polluter, processes=2),
        }


def main() -> None:
    rows = []
    targets = {}
    for position in POLLUTER_POSITIONS:
        seconds = compare(position)
        ratio = seconds[OURS] / seconds[THEIRS]
        cells = [f"{value:.1f}" for value in seconds.values()]
        rows.append([position, *cells, f"{ratio:.2f}", f"{os.getloadavg()[0]:.1f}"])
        targets[f"position {position}: at most {MAX_RATIO} of {THEIRS}'s time"] = ratio <= MAX_RATIO
    times = [f"{tool}, s" for tool in (THEIRS, OURS, TWO_PROCESSES)]
    print_table(["Polluter's position", *times, "Ratio, one process", "Load average"], rows)
    check_targets(targets)


if __name__ == "__main__":
    main()
