"""What the plugin costs when it is unused, and when it is on, beside pytest without it.

Install it from a wheel first: pytest also reads the list of a plugin's files at each start.

With --instructions, valgrind counts CPU instructions. Without it, the script compares wall times,
which need a quiet machine to resolve differences this small. The runs are one test with the plugin
unused, and 10,000 empty tests in 50 files with the plugin on, without timings and with them.
"""

import argparse
import re
import sys
from pathlib import Path
from statistics import median

from common import check_targets, measure, print_table, run_gpushard, run_pytest, scratch_project

START_ROUNDS = 100
SUITE_ROUNDS = 7
FILES, TESTS_IN_EACH = 50, 200
WITHOUT = "-pno:gpushard"

LIST_MODULES = """
import sys
def test(): print("modules:", *sorted({name.partition(".")[0] for name in sys.modules}))
"""


def added_seconds(rounds: int, folder: Path, *variants: list[str]) -> tuple[float, list[float]]:
    """The median wall time without the plugin, and the median of what each variant adds to it.

    Each is compared with the run just before, so that drift cancels out.
    """
    bare, added = [], [[] for _ in variants]
    for _ in range(rounds):
        for options, differences in zip(variants, added, strict=True):
            bare.append(run_pytest(folder, WITHOUT).wall_seconds)
            differences.append(run_pytest(folder, *options).wall_seconds - bare[-1])
    return median(bare), list(map(median, added))


def added_instructions(_: int, folder: Path, *variants: list[str]) -> tuple[float, list[float]]:
    """The same in instructions, which do not depend on what else the machine does."""

    def count(options: list[str]) -> int:
        run_pytest(folder, *options)  # So that the bytecode is cached.
        valgrind = ["env", "PYTHONHASHSEED=0", "valgrind", "--tool=cachegrind", "--cache-sim=no"]
        command = [*valgrind, "--cachegrind-out-file=/dev/null", sys.executable, "-m", "pytest"]
        output = measure([*command, "-q", *options], folder).output
        return int(re.findall(r"I\s+refs:\s+([\d,]+)", output)[-1].replace(",", ""))

    bare = count([WITHOUT])
    return bare, [count(options) - bare for options in variants]


def modules(folder: Path, *options: str) -> set[str]:
    output = measure([sys.executable, "-m", "pytest", "-qs", *options], folder).output
    return set(output.partition("modules:")[2].splitlines()[0].split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instructions", action="store_true", help="count them with valgrind")
    counts = parser.parse_args().instructions
    compare = added_instructions if counts else added_seconds
    with scratch_project() as folder:
        (folder / "tests/test_start.py").write_text(LIST_MODULES)
        imported = modules(folder) - modules(folder, WITHOUT) - sys.stdlib_module_names
        start, (unused,) = compare(START_ROUNDS, folder, [])
        start_seconds = run_pytest(folder, WITHOUT).wall_seconds if counts else start
    with scratch_project() as folder:
        for file in range(FILES):
            tests = "".join(f"def test_{number}(): pass\n" for number in range(TESTS_IN_EACH))
            (folder / f"tests/test_{file}.py").write_text(tests)
        run_pytest(folder, "--gpushard")
        run_gpushard(folder, "merge", "--update-timings", "--timings=recorded.json")
        variants = ["--gpushard"], ["--gpushard-timings=recorded.json"]
        suite, (on, timed) = compare(SUITE_ROUNDS, folder, *variants)
    unused_ms = 1000 * start_seconds * unused / start
    print_table(
        ["Measure", f"Without, {'instructions' if counts else 's'}", "Added"],
        [
            ["Start, unused", f"{start:.3g}", f"{unused / start:.1%}, or {unused_ms:.1f} ms"],
            ["10,000 empty tests, on", f"{suite:.3g}", f"{on / suite:.1%}"],
            ["The same, with timings", f"{suite:.3g}", f"{timed / suite:.1%}"],
        ],
    )
    check_targets(
        {
            "unused, at most 5 ms": unused_ms <= 5,
            "unused, no third-party module": imported == {"pytest_gpushard"},
            "on, at most 5%": max(on, timed) <= 0.05 * suite,
        }
    )


if __name__ == "__main__":
    main()
