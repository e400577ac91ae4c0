"""The manual's commands run and print its samples, its settings load, and its links lead somewhere.

A ``text``, ``json`` or ``diff`` block is a sample: the whole output of the last command before it,
with a line ``...`` wherever it leaves lines out. A block with ``title="NAME"`` is a file instead,
which later commands can read.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import time
from collections import namedtuple
from pathlib import Path
from unittest import mock

import click
import pytest
import yaml

from pytest_gpushard.disabled.formats import parse_issue
from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.loader import load_settings
from tests.fakes.artifacts import FakeArtifacts
from tests.fakes.clocks import ClockedGpus
from tests.fakes.github import REPO, FakeGitHub
from tests.kernels.test_kernels import variant

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "data" / "samples"
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "benchmarks/README.md", *sorted(ROOT.glob("examples/*/README.md"))]
REFERENCE = runpy.run_path(str(ROOT / "docs/reference.py"))
COMMANDS = dict(REFERENCE["commands"]())

FENCE = re.compile(r'^ *(`{3,})(\w*)(?: title="(.+?)")?\n(.*?)^ *\1$', re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:exec )?((?:pytest|gpushard) .*)")
Block = namedtuple("Block", "language title body")
INPUT_LANGUAGES = ("sh", "yaml", "toml", "python")

# A command exits 0, unless the page says otherwise, as in "gpushard merge  # exits 3".
STATED_EXIT = re.compile(r"# exits (\d)$")
# Only these parts of a sample may differ from the output.
VARIABLE = {
    r"\b\d+\.\d+s\b": "SECONDS",
    r"\b[0-9a-f]{12}\b": "DIGEST",
    r"={3,}": "===",  # pytest centres a line, whose length depends on the seconds.
}

# These pages use examples/basic. A page that maps to True starts with its timings.
ON_THE_EXAMPLE = {"README": False, "tutorial": False, "settings": False}
ON_THE_EXAMPLE |= {"sharding": True, "timings": True, "matrix": True}
EXAMPLE_TIMINGS = Path(__file__).with_name("example-timings.json")

# The other pages use this project, which has been through one run and its merge.
PROJECT = {
    "pyproject.toml": "[tool.gpushard]\ndisabled = ['disabled-tests.json']",
    "disabled-tests.json": '{"version": 1, "tests": [{"test": "tests/test_ops.py::test_old"}]}',
    "tests/test_ops.py": "def test_dot(): pass\ndef test_old(): pass",
    "tests/test_dot.py": "def test_dot(): pass\ndef test_tf32(): pass",
    "tests/regression/test_speed.py": "def test_speed(): pass",
    "tests/runtime/test_compile.py": f"""
        import os, pathlib
        def test_compile():
            for name, text in {variant(factor=5)!r}.items():
                file = pathlib.Path(os.environ["TRITON_CACHE_DIR"], name)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
    """,
}
COPIES = {
    "reports/junit.xml": "pytest-junit.xml",
    "test-times.json": "pytorch-test-times.json",
    "test-class-times.json": "pytorch-test-class-times.json",
    "disabled-tests-condensed.json": "disabled-pytorch.json",
}
FAILS_ON_TRY = """
    import itertools
    TRIES = itertools.count(1)
    def test_{name}():
        error = {error} if next(TRIES) == {number} else 0
        assert error < {limit}
"""
# Before a page's command that contains the words, tests/ gets this file as its only one.
FAULTS = {
    ("merging", "merge    # exits 1"): (
        "test_dot.py",
        "import math\ndef test_small(): math.dot()\ndef test_large(): math.dot()",
    ),
    ("recovery", "--gpushard-timeout"): (
        "test_dot.py",
        "import ctypes\ndef test_a(): pass\ndef test_crash(): ctypes.string_at(0)\n"
        "def test_b(): pass",
    ),
    ("recovery", "--gpushard-resume"): (
        "test_dot.py",
        "def test_a(): assert 0\ndef test_b(): pass\ndef test_c(): pass",
    ),
    ("flaky", "--reruns"): (
        "test_sum.py",
        FAILS_ON_TRY.format(name="sum", number=1, error=0.3, limit=0.1),
    ),
    ("hidden-bugs", "tests/test_noise.py"): (
        "test_noise.py",
        "import random\ndef test_noise(): assert random.Random(0).random() > 0.3",
    ),
    ("flaky", "gpushard bisect"): (
        "test_precision.py",
        "import os\ndef test_fast(): os.environ['ALLOW_TF32'] = '1'\n"
        "def test_exact(): assert 'ALLOW_TF32' not in os.environ",
    ),
    ("flaky", "--gpushard-repeat-new"): (
        "test_new.py",
        FAILS_ON_TRY.format(name="tf32", number=7, error=0.013, limit=0.01),
    ),
    ("leaks", "mem-leak-check"): (
        "test_leak.py",
        "RESULTS = []\ndef test_keeps_result():\n    RESULTS.append(bytearray(8 << 20))",
    ),
}


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCE.sub("", text_of(page))


def blocks_of(page):
    return [Block(*parts) for _, *parts in FENCE.findall(text_of(page))]


def blocks(page, language):
    return [block.body for block in blocks_of(page) if block.language == language]


def file_in(page, title):
    (body,) = (block.body for block in blocks_of(ROOT / page) if block.title == title)
    return body


def is_sample(block):
    return not block.title and block.language not in INPUT_LANGUAGES


def run_lines(node):
    """The ``run:`` values of a workflow, or of a piece of one."""
    if isinstance(node, dict):
        yield from [node["run"]] if "run" in node else run_lines(list(node.values()))
    elif isinstance(node, list):
        for each in node:
            yield from run_lines(each)


def commands_in(block):
    if block.language == "sh":
        lines = block.body.replace("\\\n", "").splitlines()
    elif block.language == "yaml":
        lines = run_lines(yaml.safe_load(block.body))
    else:
        return []
    return [match[1] for line in lines if (match := COMMAND.fullmatch(line.strip()))]


def shown_commands(page):
    return [line for block in blocks_of(page) for line in commands_in(block)]


def shows(sample, output):
    """Whether the sample is the output, apart from the variable parts and the lines left out."""
    for pattern, name in VARIABLE.items():
        sample, output = re.sub(pattern, name, sample), re.sub(pattern, name, output)
    lines = sample.splitlines()
    pattern = "".join(r"(?:.*\n)*" if line == "..." else re.escape(line) + "\n" for line in lines)
    return bool(set(lines) - {"...", ""} and re.fullmatch(pattern, output.rstrip("\n") + "\n"))


def check_options(line):
    """Of a command that may be incomplete, as one in a sentence is."""
    words = shlex.split(line, comments=True)
    flags = {word.partition("=")[0] for word in words if word.startswith("--")}
    if words[0] == "pytest":
        known = {"--gpushard", *(each.flag for each in Settings.declared().values())}
        assert {flag for flag in flags if "gpushard" in flag} <= known, line
        return
    path = max((path for path in COMMANDS if f"{line} ".startswith(f"{path} ")), key=len)
    rest = words[len(path.split()) :]
    if isinstance(COMMANDS[path], click.Group):
        assert not rest or rest[0].startswith(("-", "...")), line
    known = {flag for each in COMMANDS[path].params for flag in each.opts + each.secondary_opts}
    assert flags <= {"--help", *known}, line


@pytest.fixture
def github(monkeypatch):
    monkeypatch.setenv("GITHUB_REPOSITORY", REPO)
    with FakeGitHub() as server, FakeArtifacts(server) as artifacts:
        server.add_issue("DISABLED tests/test_ops.py::test_old")
        artifacts.add("kernels", variant())
        yield server.install(monkeypatch)


class Reader:
    """Types a page's commands into a project, and compares what they print with its samples."""

    def __init__(self, page, suite, gpushard, monkeypatch):
        self._page, self._suite, self._gpushard = page.stem, suite, gpushard
        self._monkeypatch = monkeypatch
        self._output = None
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setenv("TRITON_CACHE_DIR", str(suite.path / "own-cache"))
        for name, sample in COPIES.items():
            suite.write(name, text_of(SAMPLES / sample))
        if self._page in ON_THE_EXAMPLE:
            self._start_on_the_example()
        else:
            self._start_on_the_project()

    def _start_on_the_example(self):
        (self._suite.path / "pytest.ini").unlink()
        shutil.copytree(ROOT / "examples/basic", self._suite.path, dirs_exist_ok=True)
        # The example's tests need not sleep, because a real run has recorded their timings.
        self._monkeypatch.setattr(time, "sleep", lambda seconds: None)
        if ON_THE_EXAMPLE[self._page]:
            shutil.copy(EXAMPLE_TIMINGS, "gpushard-timings.json")

    def _write_the_project(self):
        for name, text in PROJECT.items():
            self._suite.write(name, text)

    def _start_on_the_project(self):
        self._write_the_project()
        self._type("pytest --gpushard")
        self._type("gpushard merge --update-timings")
        self._suite.write(".test_durations", json.dumps(dict.fromkeys(self._suite.ran(), 1.0)))

    def follow(self, block):
        if block.title:
            self._suite.write(block.title, block.body)
        if is_sample(block):
            assert self._output is not None, f"No command prints this sample:\n{block.body}"
            assert shows(block.body, self._output), f"{block.body}\nbut it prints\n\n{self._output}"
        self._output = None
        for line in commands_in(block):
            self._bring_what_it_needs(line)
            output = self._type(line).replace(str(self._suite.path), "/home/me/demo")
            self._output = re.sub(r" -p no:\S+| --maxprocesses=1", "", output)  # We added these.
            if self._page in ON_THE_EXAMPLE and "--update-timings" in line:
                shutil.copy(EXAMPLE_TIMINGS, "gpushard-timings.json")

    def _type(self, line):
        program, *words = map(self._expand, shlex.split(line, comments=True))
        if program == "pytest":
            # Workers are slow to start, so one will do. A clock lock needs a process of its own,
            # and so does the leak check, which would find our own objects.
            isolated = "clocks" in line or "leak" in line
            with mock.patch.dict(os.environ):  # The polluter changes it.
                result = self._suite.run(*words, "--maxprocesses=1", isolated=isolated)
            status, output = result.ret, result.stdout.str()
        else:
            result = self._gpushard(*words)
            status, output = result.exit_code, result.stdout
        stated = STATED_EXIT.search(line)
        assert status == (int(stated[1]) if stated else 0), f"{line}\n{output}"
        return output

    def _bring_what_it_needs(self, line):
        """Do what the page leaves to the CI system, or to an earlier day."""
        suite = self._suite
        for (page, words), (name, text) in FAULTS.items():
            if page == self._page and words in line:
                shutil.rmtree("tests")
                suite.write(f"tests/{name}", text)
        if "merge    # exits 1" in line or "bisect" in line:
            self._type("pytest --gpushard  # exits 1")
            shutil.copy(suite.receipt_paths()[-1], "receipt.jsonl")
        if "--gpushard-repeat-new" in line:  # Without the old tests, it would look like a rename.
            self._write_the_project()
        if "--gpushard-resume" in line:
            self._type(line)
        if "merge receipts" in line:
            self._type("pytest --gpushard")
            shutil.copytree(suite.path / ".gpushard/runs", "receipts")
        if "--shard auto" in line:
            self._monkeypatch.setenv("SHARD_NUMBER", "1")
            self._monkeypatch.setenv("NUM_TEST_SHARDS", "1")

    @staticmethod
    def _expand(word):
        matrix = {"include": [{"config": "default", "shard": 1, "num_shards": 1}]}
        return {"$MATRIX": json.dumps(matrix), "reports/*.xml": "reports/junit.xml"}.get(word, word)


# The reference repeats the examples of the help, which stand alone: their options are checked.
FOLLOWED = [page for page in MANUAL if shown_commands(page) and page != REFERENCE["PAGE"]]


@each_of(FOLLOWED)
def test_a_page_runs_and_prints_its_samples(page, suite, gpushard, github, machine, monkeypatch):
    reader = Reader(page, suite, gpushard, monkeypatch)
    if any("clocks" in line for line in shown_commands(page)):
        ClockedGpus(machine, monkeypatch, "nvidia-smi")
    for block in blocks_of(page):
        reader.follow(block)


@each_of(PAGES)
def test_no_sample_goes_unchecked(page):
    assert "```" not in prose_of(page), "this block has a form that the test cannot read"
    samples = [block.body for block in blocks_of(page) if is_sample(block)]
    if page.stem == "architecture":  # Its text blocks are diagrams.
        samples = [each for each in samples if "gpushard: " in each]
    assert page in FOLLOWED or not samples


@pytest.mark.parametrize(
    ("sample", "is_right"),
    [
        ("plan 0123456789ab\n2 passed in 9.99s\ndone\n", True),
        ("...\n2 passed in 9.99s\n...\n", True),
        ("...\n3 passed in 0.10s\n...\n", False),
        ("...\n2 passed\n...\n", False),
        ("...\n2 passed in 0.10s\n", False),
        ("plan e35dbfebf414\ndone\n", False),
        ("...\ndone\n...\nplan e35dbfebf414\n...\n", False),
        ("...\n", False),
    ],
)
def test_a_sample_may_differ_only_in_its_variable_parts(sample, is_right):
    assert shows(sample, "plan e35dbfebf414\n2 passed in 0.10s\ndone\n") == is_right


def test_the_files_that_no_command_reads_mean_what_their_pages_say(suite, gpushard):
    body = file_in("docs/disabled.md", "issue.md")
    entries = parse_issue("DISABLED MULTIPLE on H100", body, "https://example.org/1", pytest.fail)
    assert [list(each.platforms) for each in entries] == [["h100"], []]

    suite.write("skips.txt", file_in("docs/disabled.md", "skips.txt"))
    rows = gpushard("disabled", "list", "--disabled=skips.txt").output.splitlines()[:3]
    assert sorted(row.split()[0] for row in rows) == ["elsewhere", "skip", "skip"]

    suite.write("jobs.json", file_in("docs/matrix.md", "jobs.json"))
    job = ("--workflow=inductor", "--job-name=linux-rocm / test", "--disabled-jobs=jobs.json")
    result = gpushard("matrix", "filter", "{include: [{config: slow}, {config: fast}]}", *job)
    assert json.loads(result.stdout) == {"include": [{"config": "fast"}]}


def test_the_readme_takes_its_figures_from_one_row_of_the_benchmarks():
    section = text_of(ROOT / "README.md").split("## Headline figures")[1].split("\n## ")[0]
    _, _, *rows = (line for line in section.splitlines() if line.startswith("|"))
    assert rows
    for row in rows:
        ours, theirs = (cell.split(":")[-1].strip() for cell in row.split("|")[2:4])
        cells = rf"\| {re.escape(ours)} \|(.*\|)? {re.escape(theirs)} \|"
        assert re.search(cells, text_of(ROOT / "docs/benchmarks.md")), row


@each_of(PAGES)
def test_every_command_and_flag_that_is_named_exists(page):
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose_of(page))]
    for line in [*shown_commands(page), *(m[1] for m in map(COMMAND.fullmatch, spans) if m)]:
        check_options(line)
    check_options(" ".join(["pytest", *re.findall(r"--gpushard-[a-z][a-z-]*", text_of(page))]))


@each_of([page for page in PAGES if blocks(page, "python")])
def test_python_compiles(page):
    for block in blocks(page, "python"):
        compile(block, page.name, "exec")


@each_of([page for page in PAGES if blocks(page, "toml")])
def test_toml_loads_as_settings(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "pyproject.toml").write_text(block, encoding="utf-8")
        settings = load_settings(tmp_path, tmp_path, {}, {})
        assert settings.values or settings.configs, block


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose_of(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@each_of(PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists(), file.name
        assert not anchor or anchor in anchors_of(file), f"{file.name}#{anchor}"


def test_the_readme_links_every_page():
    readme, *pages = MANUAL
    assert {page.resolve() for page in pages} <= {file for file, _ in links_of(readme)}


def test_every_benchmark_is_listed():
    listing = text_of(ROOT / "benchmarks/README.md")
    scripts = {script.name for script in ROOT.glob("benchmarks/*.py")} - {"common.py"}
    assert set(re.findall(r"`(\w+\.py)`", listing)) == scripts


def test_the_reference_is_fresh():
    cure = "docs/reference.md is stale. Run: python docs/reference.py"
    assert text_of(REFERENCE["PAGE"]) == REFERENCE["render"](), cure
