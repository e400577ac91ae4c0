"""Measure the setting select beside pytest-testmon, on a clone of a real project.

mutations  Records the suite, and then makes one seeded edit at a time. A plain run of the whole
           suite tells which tests fail. A failure is missed if a tool would leave that test out.
           Edits that break the collection, or that hang, are drawn again.
commits    Goes through the last commits in order. Each tool selects against the commit before, and
           the selected tests are weighed by their times in one full run.
cost       Compares the CPU time of a run that records with one that does not.
kernels    For Liger-Kernel's source, on a GPU. Each edit makes one Triton function fail to compile,
           or one of their helpers raise an error. Every test then runs once, with all the edits
           for which it would be left out.
scale      Selects among 100,000 tests of a made-up project. It takes no source.

Further arguments go to pytest.
"""

import argparse
import ast
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import mutants
from common import PASSED_OR_FAILED, check_targets, measure, print_table, scratch_project
from gpu_suites import SUITES

from pytest_gpushard.affected.choice import Choice
from pytest_gpushard.affected.record import load_record
from pytest_gpushard.affected.tree import list_tree
from pytest_gpushard.keys import join_key
from pytest_gpushard.receipts import find_receipts, read_receipt
from pytest_gpushard.settings import Settings

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-pno:cacheprovider"]
PLAIN = ["-pno:gpushard", "-pno:pytest-testmon"]
PEER = ["-pno:gpushard", "--testmon"]
ANY_STATUS = range(6)
PATIENCE = 25


def git(project: Path, *arguments: str) -> list[str]:
    return subprocess.check_output(["git", *arguments], cwd=project, text=True).splitlines()


def record(project: Path, options: Sequence[str]) -> dict[str, float]:
    """Run every test, keep the record, and return each test's seconds."""
    shutil.rmtree(project / ".gpushard", ignore_errors=True)
    measure([*PYTEST, "--gpushard-select=audit", *options], project, ANY_STATUS)
    (path,) = find_receipts([project / ".gpushard" / "runs"])
    merge = [sys.executable, "-m", "pytest_gpushard", "merge", "--update-timings"]
    measure(merge, project, ANY_STATUS)
    return {each.key: each.elapsed for each in read_receipt(path, print).attempts}


def left_out(project: Path) -> set[str]:
    if (recorded := load_record(Settings(project))) is None:
        return set()
    choice = Choice(recorded, project, list_tree(project), None)
    return {join_key(file, name) for file, names in choice.unaffected().items() for name in names}


def listed(output: str, outcomes: str) -> set[str]:
    """Return the tests that pytest's short summary has with these outcomes."""
    lines = re.findall(rf"^(?:{outcomes}) (.*)", output, re.MULTILINE)
    return {re.match(r"[^\[ ]*(\[.*?\](?= - |$))?", line)[0] for line in lines}


@contextmanager
def edited(file: Path, text: bytes) -> Iterator[None]:
    """Python trusts bytecode by the source's second and size, so each version gets its own time."""

    def write(data: bytes) -> None:
        earlier = file.stat().st_mtime - 2
        file.write_bytes(data)
        os.utime(file, (earlier, earlier))

    original = file.read_bytes()
    write(text)
    try:
        yield
    finally:
        write(original)


def mutations(project: Path, options: Sequence[str], count: int) -> None:
    tests = record(project, options)
    measure([*PYTEST, *PEER, *options], project)
    recorded = load_record(Settings(project))
    files = sorted({*recorded.modules, *recorded.files} - recorded.tests.keys())
    files = [each for each in files if each in recorded.tree and (project / each).is_file()]
    rows: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for mutant in mutants.draw(project, files, 2 * count):
        if sum(row["edits"] for row in rows.values()) == count:
            break
        with edited(project / mutant.file, mutant.text):
            command = ["timeout", PATIENCE, *PYTEST, *PLAIN, "-rfE", "--timeout=3", *options]
            plain = measure(command, project, range(-64, 256))
            if "during collection" in plain.output or not plain.outcomes["passed"]:
                continue
            failed, ours = listed(plain.output, "FAILED|ERROR") & tests.keys(), left_out(project)
            peer = set()
            if failed:
                listing = [*PYTEST, *PEER, "--testmon-nocollect", "--collect-only", *options]
                peer = failed - set(measure(listing, project, ANY_STATUS).output.splitlines())
        rows[mutant.kind].update(edits=1, harmful=bool(failed), ours=bool(failed & ours))
        rows[mutant.kind].update(peer=bool(peer), run=len(tests) - len(ours))
        if failed & ours:
            print("MISSED", mutant[:3], sorted(failed & ours)[:3], file=sys.stderr)
    rows["all"] = sum(rows.values(), Counter())
    print_table(
        ["Edit", "Edits", "Fail a test", "gpushard misses", "testmon misses", "Tests that we run"],
        [
            [
                kind,
                *(row[each] for each in ("edits", "harmful", "ours", "peer")),
                f"{row['run'] / row['edits'] / len(tests):.0%}",
            ]
            for kind, row in rows.items()
        ],
    )
    check_targets({"no failure is missed": not rows["all"]["ours"]})


def commits(project: Path, options: Sequence[str], count: int) -> None:
    shares = []
    for number, commit in enumerate(git(project, "rev-list", "--first-parent", "HEAD")[count::-1]):
        git(project, "checkout", "--quiet", commit)
        ours = left_out(project)
        seconds = record(project, options)
        output = measure([*PYTEST, *PEER, "-rA", *options], project, ANY_STATUS).output
        peer = listed(output, "PASSED|FAILED|ERROR|XFAIL|XPASS")
        if number and (total := sum(seconds.values())):
            selected = seconds.keys() - ours, seconds.keys() & peer
            shares.append([sum(seconds[key] for key in each) / total for each in selected])
            print(commit[:12], *(f"{each:.2f}" for each in shares[-1]), file=sys.stderr)
    ours, peer = map(statistics.mean, zip(*shares, strict=True))
    print_table(["Commits", "gpushard", "testmon"], [[len(shares), f"{ours:.2f}", f"{peer:.2f}"]])
    check_targets({"at most half of the time": ours <= 0.5, "no more than testmon": ours <= peer})


def cost(project: Path, options: Sequence[str], count: int) -> None:
    ways = {
        "plain pytest": PLAIN,
        "gpushard": ["-pno:pytest-testmon", "--gpushard"],
        "recording": ["-pno:pytest-testmon", "--gpushard-select=audit"],
        "testmon": [*PEER, "--testmon-noselect"],
    }
    seconds = defaultdict(list)
    for _ in range(count):
        for name, way in ways.items():
            usage = measure([*PYTEST, *way, *options], project, PASSED_OR_FAILED)
            seconds[name].append(usage.cpu_seconds)
            print(
                f"{name}: {usage.cpu_seconds:.2f} CPU s in {usage.wall_seconds:.2f}",
                file=sys.stderr,
            )
    least = {name: min(each) for name, each in seconds.items()}
    ours, peer = least["recording"] / least["gpushard"], least["testmon"] / least["plain pytest"]
    print_table(["gpushard", "testmon"], [[f"{ours - 1:.1%}", f"{peer - 1:.1%}"]])
    check_targets({"recording costs at most 5%": ours <= 1.05})


def kernels(project: Path, options: Sequence[str], count: int) -> None:
    options = [*SUITES["liger"].arguments, "-olog_cli=false", *options]
    tests = record(project, options)
    modules = load_record(Settings(project)).modules
    # The files of the operators that ran, whose functions include the helpers.
    files = [x for x in modules if "/ops/" in x and any(u.ran_in_tests for u in modules[x].units)]
    kernels, helpers = [], []
    for file in files:
        ran = {unit.label for unit in modules[file].units if unit.ran == "in-tests"}
        for node in ast.parse((project / file).read_bytes()).body:
            if isinstance(node, ast.FunctionDef):
                place = file, node.body[-1].lineno, node.body[-1].col_offset
                if any("jit" in ast.unparse(each) for each in node.decorator_list):
                    kernels.append((*place, f"tl.static_assert(False, '{node.name}')"))
                elif node.name in ran:
                    helpers.append((*place, f"raise AssertionError('{node.name}')"))
    random.Random(0).shuffle(helpers)
    edits = [*kernels, *helpers][:count]

    def with_edits(file: str, chosen: Sequence[tuple[str, int, int, str]]) -> bytes:
        lines = (project / file).read_bytes().splitlines(keepends=True)
        for _, line, indent, text in sorted((x for x in chosen if x[0] == file), reverse=True):
            lines.insert(line - 1, f"{' ' * indent}{text}\n".encode())
        return b"".join(lines)

    omitted_by = defaultdict(list)
    for edit in edits:
        with edited(project / edit[0], with_edits(edit[0], [edit])):
            omitted = left_out(project)
        print(f"{edit[3]}: {len(tests) - len(omitted)} tests run", file=sys.stderr)
        for key in omitted:
            omitted_by[key].append(edit)
    groups = defaultdict(list)
    for key, chosen in omitted_by.items():
        groups[tuple(chosen)].append(key)

    def failures(chosen: Sequence[tuple[str, int, int, str]], keys: Sequence[str]) -> set[str]:
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(project, Path(folder, "copy"), ignore=lambda *_: ["__pycache__"])
            for file in {each[0] for each in chosen}:
                (copy / file).write_bytes(with_edits(file, chosen))
            plain = ["-pno:gpushard", "-olog_cli=false", f"-n{min(len(keys) // 50, 3)}"]
            usage = measure([*PYTEST, *plain, *keys], copy, PASSED_OR_FAILED)
        print(f"{len(chosen)} edits: {dict(usage.outcomes)}", file=sys.stderr)
        assert usage.outcomes.total() == len(keys), usage.output[-2000:]
        return listed(usage.output, "FAILED|ERROR")

    with ThreadPoolExecutor(12) as pool:
        control = pool.submit(failures, edits, list(tests))
        missed = set().union(*pool.map(failures, groups, groups.values()))
    share = 1 - sum(map(len, omitted_by.values())) / len(edits) / len(tests)
    row = [len(edits), len(tests), len(control.result()), f"{share:.0%}", len(missed)]
    print_table(["Edits", "Tests", "Fail with all edits", "Run for one edit", "Missed"], [row])
    check_targets(
        {
            "the edits fail some tests, and leave some out": bool(control.result()) and share < 1,
            f"no failure is missed: {sorted(missed)[:5]}": not missed,
        }
    )


def scale() -> None:
    """Each test runs 40 of 10,000 functions in 200 modules, and few tests run the same ones."""
    with scratch_project() as project:
        for number in range(200):
            functions = (f"def f{n}(x):\n    return x + WIDTH + {n}\n" for n in range(50))
            (project / f"tests/lib{number}.py").write_text("WIDTH = 1\n" + "".join(functions))
        for number in range(1000):
            chance = random.Random(number)
            modules = [f"lib{each}" for each in chance.sample(range(200), 8)]
            lines = [f"import pytest, {', '.join(modules)}"]
            for test in range(20):
                calls = [f"{chance.choice(modules)}.f{chance.randrange(50)}(x)" for _ in range(40)]
                lines += ["@pytest.mark.parametrize('x', range(5))", f"def test_{test}(x):"]
                lines += [f"    {' + '.join(calls[:35])}", f"    if x: {' + '.join(calls[35:])}"]
            (project / f"tests/test_{number}.py").write_text("\n".join(lines) + "\n")
        tests = record(project, ["--assert=plain"])
        size = (project / "gpushard-inputs.json.gz").stat().st_size / 1e6
        with edited(project / "tests/lib0.py", b"WIDTH = 2\n" + b"def f0(x): pass\n"):
            started = time.process_time()
            selected = len(tests) - len(left_out(project))
            seconds = time.process_time() - started
    row = [len(tests), selected, f"{seconds:.1f} s", f"{size:.1f} MB"]
    print_table(["Tests", "Selected", "Selecting", "The record"], [row])
    check_targets({"3 s to select": seconds <= 3, "20 MB for the record": size <= 20})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    counts = {"mutations": 250, "commits": 100, "cost": 5, "kernels": 30}
    parser.add_argument("measure", choices=[*counts, "scale"])
    parser.add_argument("source", type=Path, nargs="?", help="a clone, which is left as it is")
    parser.add_argument("--count", type=int, help="how many edits, commits or rounds")
    arguments, options = parser.parse_known_args()
    if arguments.measure == "scale":
        return scale()
    with tempfile.TemporaryDirectory(prefix="gpushard-") as folder:
        project = Path(folder, "project")
        shutil.copytree(arguments.source, project, ignore=shutil.ignore_patterns("__pycache__"))
        run = globals()[arguments.measure]
        return run(project, options, arguments.count or counts[arguments.measure])


if __name__ == "__main__":
    main()
