"""What the plugin costs when it is unused, and when it is on, beside pytest without it.

Install it from a wheel first: pytest also reads the list of a plugin's files at each start.
"""

import sys
from pathlib import Path

from common import check_targets, measure, print_table, run_gpushard, run_pytest, scratch_project

START_ROUNDS = 60
SUITE_ROUNDS = 9
FILES, TESTS_IN_EACH = 50, 200
WITHOUT = "-pno:gpushard"

LIST_MODULES = """
import sys
def test(): print("modules:", *sorted({name.partition(".")[0] for name in sys.modules}))
"""


def best_of(rounds: int, folder: Path, *variants: tuple[str, ...]) -> list[float]:
    """The least wall time of each, taken in turns so that drift hits all alike."""
    laps = [[run_pytest(folder, *each).wall_seconds for each in variants] for _ in range(rounds)]
    return [min(times) for times in zip(*laps, strict=True)]


def modules(folder: Path, *options: str) -> set[str]:
    output = measure([sys.executable, "-m", "pytest", "-qs", *options], folder).output
    return set(output.partition("modules:")[2].splitlines()[0].split())


def main() -> None:
    with scratch_project() as folder:
        (folder / "tests/test_start.py").write_text(LIST_MODULES)
        added = modules(folder) - modules(folder, WITHOUT) - sys.stdlib_module_names
        bare_start, unused_start = best_of(START_ROUNDS, folder, (WITHOUT,), ())
    with scratch_project() as folder:
        for file in range(FILES):
            tests = "".join(f"def test_{number}(): pass\n" for number in range(TESTS_IN_EACH))
            (folder / f"tests/test_{file}.py").write_text(tests)
        run_pytest(folder, "--gpushard")
        run_gpushard(folder, "merge", "--update-timings", "--timings=recorded.json")
        variants = (WITHOUT,), ("--gpushard",), ("--gpushard-timings=recorded.json",)
        bare, on, timed = best_of(SUITE_ROUNDS, folder, *variants)
    extra_ms = 1000 * (unused_start - bare_start)
    print_table(
        ["Measure", "Without", "With", "Difference"],
        [
            ["Start, unused", f"{bare_start:.3f} s", f"{unused_start:.3f} s", f"{extra_ms:.1f} ms"],
            ["10,000 empty tests, on", f"{bare:.2f} s", f"{on:.2f} s", f"{on / bare - 1:+.1%}"],
            [
                "The same, with timings",
                f"{bare:.2f} s",
                f"{timed:.2f} s",
                f"{timed / bare - 1:+.1%}",
            ],
        ],
    )
    check_targets(
        {
            "unused, at most 5 ms": extra_ms <= 5,
            "unused, no third-party module": added == {"pytest_gpushard"},
            "on, at most 5%": max(on, timed) <= 1.05 * bare,
        }
    )


if __name__ == "__main__":
    main()
