"""Time collecting 100,000 tests with a list of 5,000 disabled ones, and without.

The command is ``pytest --collect-only``, and the list disables 7,680 of the tests. The figure is
the CPU time of the best of three runs.
"""

import argparse
import json
import random
import time
from pathlib import Path

from common import check_targets, print_table, run_pytest, scratch_project

from pytest_gpushard.disabled.entries import Matcher
from pytest_gpushard.disabled.formats import parse_list

FILES = 500
FUNCTIONS_PER_FILE = 10
CASES_PER_FUNCTION = 20
ENTRIES = 5000
MAX_OVERHEAD = 0.05

METHOD = """
    @pytest.mark.parametrize("case", range({cases}))
    def {name}(self, case):
        pass
"""


def write_suite(folder: Path) -> list[tuple[str, str]]:
    """Returns each test's file and name."""
    tests = []
    for number in range(FILES):
        file = f"tests/test_{number:03}.py"
        names = [f"test_{number}_{each}" for each in range(FUNCTIONS_PER_FILE)]
        methods = [METHOD.format(name=name, cases=CASES_PER_FUNCTION) for name in names]
        (folder / file).write_text("import pytest\nclass TestOps:" + "".join(methods))
        cases = range(CASES_PER_FUNCTION)
        tests += [(file, f"TestOps::{name}[{case}]") for name in names for case in cases]
    return tests


def make_list(tests: list[tuple[str, str]]) -> str:
    """Mostly node ids, with 1% each of functions, bare names, patterns and PyTorch's form."""
    rows = []
    for number, (file, name) in enumerate(random.Random(0).sample(tests, ENTRIES)):
        function = name.partition("[")[0]
        method = function.partition("::")[2]
        forms = {
            0: f"{file}::{function}",
            1: method,
            2: f'{file}::{function}[r".*7$"]@regexp',
            3: f"{method} (__main__.TestOps)",
        }
        rows.append({"test": forms.get(number % 100, f"{file}::{name}"), "issue": str(number)})
    return json.dumps({"version": 1, "tests": rows})


def time_matching(text: str, tests: list[tuple[str, str]]) -> tuple[float, int]:
    """CPU seconds to read, index and match, and how many tests matched."""
    started = time.process_time()
    matcher = Matcher(parse_list(text, "list", print), {"cpu"})
    matched = sum(1 for file, name in tests if matcher.match(file, name))
    return time.process_time() - started, matched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each; the best counts")
    repeats = range(parser.parse_args().repeats)
    options = {"no list": "--gpushard", "the list": "--gpushard-disabled=list.json"}
    with scratch_project() as folder:
        tests = write_suite(folder)
        text = make_list(tests)
        (folder / "list.json").write_text(text)
        run_pytest(folder, "--collect-only", "-q")  # Neither pays for the first compilation.
        rounds = [
            {
                name: run_pytest(folder, "--collect-only", "-q", option).cpu_seconds
                for name, option in options.items()
            }
            for _ in repeats
        ]
    runs = {name: sorted(each[name] for each in rounds) for name in options}
    print_table(
        ["collecting with", "best CPU s", "worst CPU s"],
        [[name, f"{each[0]:.2f}", f"{each[-1]:.2f}"] for name, each in runs.items()],
    )
    seconds, matched = min(time_matching(text, tests) for _ in repeats)
    print(f"\nReading and matching alone: {seconds:.2f} CPU s, {matched:,} tests matched.")
    overhead = runs["the list"][0] / runs["no list"][0] - 1
    check_targets({f"adds {overhead:.1%}, at most {MAX_OVERHEAD:.0%}": overhead <= MAX_OVERHEAD})


if __name__ == "__main__":
    main()
