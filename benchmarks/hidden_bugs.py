"""Measure the mode stress and the causes that bisect names, on a real GPU.

`planted` runs `planted/bugs.py` normally a few times, and then under stress. It bisects each
bug from a normal run's failure, or from that of stress if no normal run has failed.

`liger` stresses ten files of Liger-Kernel 0.8.5, and `opinfo` PyTorch's OpInfo samples. Both print
every finding, and every attempt that another has followed.

`cost` runs Liger-Kernel's files normally, and then with one repeat of stress, and compares the
tests' times. Fill the kernel cache first, as by `liger`.
"""

import argparse
import json
import os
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
PLANTED = Path(__file__).resolve().with_name("planted")


def run(project: Path, name: str, *options: str) -> dict[str, Attempt]:
    """Run pytest with its receipt in a folder of that name, and return each test's verdict."""
    folder = project / ".gpushard" / name
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "pytest", "-q", f"--gpushard-dir={folder}", *options]
    usage = measure(command, project, PASSED_OR_FAILED)
    print(f"{name}: {usage.wall_seconds:.1f} s, {dict(usage.outcomes)}", file=sys.stderr)
    (path,) = find_receipts([folder / "runs"])
    attempts = read_receipt(path, print).attempts
    for each in attempts:
        if not each.final:
            print("tried again:", each.key, each.cause, each.message[:200], file=sys.stderr)
    return {each.key: each for each in attempts if each.final}


def cause_in(attempt: Attempt) -> str:
    return next((each.cause for each in EXPLANATIONS.of(attempt)), "")


def planted_cause(key: str) -> str:
    name = key.partition("::test_")[2].replace("_", "-")
    return next((cause for cause in get_args(FlakeCause) if name.startswith(cause)), "")


def bisect(project: Path, key: str, source: str) -> dict[str, object]:
    command = [sys.executable, "-m", "pytest_gpushard", "bisect", key, f".gpushard/{source}/runs"]
    output = measure([*command, "--json", "-n2", "--time-budget=400"], project, (0, 3)).output
    found, _ = json.JSONDecoder().raw_decode(output, output.index("\n{") + 1)
    print(key, source, found["verdict"], found["cause"], found["evidence"], file=sys.stderr)
    return found


def planted() -> None:
    with scratch_project() as project, ThreadPoolExecutor(16) as pool:
        shutil.copy(PLANTED / "bugs.py", project / "tests/test_bugs.py")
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


def findings(project: Path, arguments: Sequence[str], repeats: int) -> None:
    stressed = run(project, "stress", *arguments, STRESS, f"--gpushard-repeats={repeats}")
    for key, attempt in stressed.items():
        if attempt.failed:
            print(key, attempt.message[:200], *EXPLANATIONS.of(attempt), sep="\n  ")
        for each in STRESSED.of(attempt):
            if each.note:
                print(key, each.note)


def cost(project: Path, arguments: Sequence[str]) -> None:
    log = project / ".gpushard" / "recording.log"
    log.unlink(missing_ok=True)
    os.environ |= {"RECORDING_LOG": str(log), "PYTHONPATH": str(PLANTED)}
    normal = run(project, "normal", *arguments, "-ptime_recording")
    recording = sum(map(float, log.read_text().split())) / sum(x.elapsed for x in normal.values())
    once = run(project, "once", *arguments, STRESS, "--gpushard-repeats=1")
    plain = [key for key, each in once.items() if each.passed and STRESSED.of(each) == ((1, ""),)]
    repeat = sum(once[key].elapsed for key in plain) / sum(normal[key].elapsed for key in plain)
    print_table(["Recording", "One repeat"], [[f"{recording:.2%}", f"{repeat:.2f}"]])
    check_targets({"recording costs 1%": recording <= 0.01, "a repeat costs 1.2": repeat <= 1.2})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=("planted", "liger", "opinfo", "cost"))
    parser.add_argument("source", type=Path, nargs="?", help="Liger-Kernel's unpacked source")
    parser.add_argument("--repeats", type=int, default=10)
    arguments, options = parser.parse_known_args()
    liger = [*SUITES["liger"].arguments, "-olog_cli=false", *options]
    if arguments.suite == "planted":
        planted()
    elif arguments.suite == "liger":
        findings(arguments.source.resolve(), liger, arguments.repeats)
    elif arguments.suite == "cost":
        cost(arguments.source.resolve(), liger)
    else:
        with project_with("opinfo") as project:
            tests = "tests/test_opinfo.py::TestOperatorsCUDA"
            findings(project, ["-n4", tests, *options], arguments.repeats)


if __name__ == "__main__":
    main()
