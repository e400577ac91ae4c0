"""Measure the mode stress and the causes that bisect names, on a real GPU.

`planted` runs `planted/bugs.py` normally a few times, and then under stress. It bisects each
bug from a normal run's failure, or from that of stress if no normal run has failed.

`liger` stresses ten files of Liger-Kernel 0.8.5, and `opinfo` PyTorch's OpInfo samples. Both print
every finding. The cost of a repeat is the tests' time that the further repeats add, per repeat, as
a share of the tests' time in a normal run. Both runs have a filled kernel cache.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

from common import PASSED_OR_FAILED, check_targets, measure, print_table, scratch_project
from gpu_suites import SUITES
from leaks_gpu import project_with

from pytest_gpushard.model import EXPLANATIONS, Attempt, FlakeCause
from pytest_gpushard.receipts import find_receipts, read_receipt
from pytest_gpushard.stress import STRESSED

STRESS = "--gpushard-mode=stress"
NORMAL_RUNS = 4


def run(project: Path, name: str, *options: str) -> dict[str, Attempt]:
    """Run pytest with its receipt in a folder of that name, and return each test's verdict."""
    folder = project / ".gpushard" / name
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "pytest", "-q", f"--gpushard-dir={folder}", *options]
    usage = measure(command, project, PASSED_OR_FAILED)
    print(f"{name}: {usage.wall_seconds:.1f} s, {dict(usage.outcomes)}", file=sys.stderr)
    (path,) = find_receipts([folder / "runs"])
    return {each.key: each for each in read_receipt(path, print).attempts if each.final}


def cause_in(attempt: Attempt) -> str:
    return next((each.cause for each in EXPLANATIONS.of(attempt)), "")


def planted_cause(key: str) -> str:
    name = key.partition("::test_")[2].replace("_", "-")
    return next((cause for cause in get_args(FlakeCause) if name.startswith(cause)), "")


def bisect(project: Path, key: str, source: str) -> dict[str, object]:
    command = [sys.executable, "-m", "pytest_gpushard", "bisect", key, f".gpushard/{source}/runs"]
    output = measure([*command, "--json", "-n2"], project, (0, 3)).output
    found, _ = json.JSONDecoder().raw_decode(output, output.index("\n{") + 1)
    print(key, source, found["verdict"], found["cause"], found["evidence"], file=sys.stderr)
    return found


def planted() -> None:
    with scratch_project() as project, ThreadPoolExecutor(16) as pool:
        shutil.copy(Path(__file__).with_name("planted") / "bugs.py", project / "tests/test_bugs.py")
        names = [f"normal-{number}" for number in range(NORMAL_RUNS)]
        stressing = pool.submit(run, project, "stress", STRESS, "-n4", "--gpushard-repeats=20")
        normal = dict(zip(names, pool.map(lambda x: run(project, x), names), strict=True))
        stressed = stressing.result()
        for key, attempt in stressed.items():
            if attempt.failed:
                print(key, *EXPLANATIONS.of(attempt), file=sys.stderr)
        bugs = {key: cause for key in stressed if (cause := planted_cause(key))}
        searches = {}
        for key in bugs:
            runs = {**normal, "stress": stressed}
            if source := next((name for name in runs if runs[name][key].failed), None):
                searches[key] = source, pool.submit(bisect, project, key, source)
        named = {key: search.result() for key, (_, search) in searches.items()}
    causes = {key: named[key]["cause"] if key in named else None for key in bugs}
    rows = [
        [
            key.partition("::")[2],
            sum(each[key].failed for each in normal.values()),
            cause_in(stressed[key]) or "not found",
            f"{named[key]['verdict']}, {causes[key]}" if key in named else "",
        ]
        for key in bugs
    ]
    print_table(["Planted bug", f"Failures in {NORMAL_RUNS} runs", "stress", "bisect"], rows)
    right = sum(causes[key] == cause for key, cause in bugs.items())
    claims = [*causes.items(), *((key, cause_in(stressed[key])) for key in bugs)]
    wrong = [key for key, cause in claims if cause not in (bugs[key], "unknown", "", None)]
    alarms = [key for key, each in stressed.items() if key not in bugs and not each.passed]
    check_targets(
        {
            f"bisect names 90% of the causes: {right} of {len(bugs)}": right >= 0.9 * len(bugs),
            f"no wrong cause: {wrong}": not wrong,
            "stress finds every planted bug": all(stressed[key].failed for key in bugs),
            f"no false alarm in {len(stressed) - len(bugs)} right tests: {alarms}": not alarms,
        }
    )


def real_suite(project: Path, arguments: Sequence[str], repeats: int) -> None:
    stressed = run(project, "stress", *arguments, STRESS, f"--gpushard-repeats={repeats}")
    for key, attempt in stressed.items():
        if attempt.failed:
            print(key, attempt.message[:200], *EXPLANATIONS.of(attempt), sep="\n  ")
        for each in STRESSED.of(attempt):
            if each.note:
                print(key, each.note)
    normal = run(project, "normal", *arguments)
    once = run(project, "once", *arguments, STRESS, "--gpushard-repeats=1")
    plain = [key for key, each in stressed.items() if STRESSED.of(each) == ((repeats, ""),)]
    plain = [key for key in plain if stressed[key].passed]
    # The first run has compiled, so its first tries are left out by the count of a second one.
    again = run(project, "again", *arguments, STRESS, "--gpushard-repeats=3")
    plain = [key for key in plain if again[key].passed and once[key].passed]
    usual, first, three = (sum(x[key].elapsed for key in plain) for x in (normal, once, again))
    ratios = {"the first try": first / usual, "each further try": (three - first) / 2 / usual}
    print_table(["Cost", "Share of a normal run"], [[k, f"{v:.2f}"] for k, v in ratios.items()])
    check_targets({f"{name} costs at most 1.2": ratio <= 1.2 for name, ratio in ratios.items()})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=("planted", "liger", "opinfo"))
    parser.add_argument("source", type=Path, nargs="?", help="Liger-Kernel's unpacked source")
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.suite == "planted":
        planted()
    elif arguments.suite == "liger":
        options = [*SUITES["liger"].arguments, "-olog_cli=false"]
        real_suite(arguments.source.resolve(), options, arguments.repeats)
    else:
        with project_with("opinfo") as project:
            tests = "tests/test_opinfo.py::TestOperatorsCUDA"
            real_suite(project, ["-n4", tests], arguments.repeats)


if __name__ == "__main__":
    main()
