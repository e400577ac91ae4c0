"""failures-first moves the suspect files to the front, and changes nothing else."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.model import TimingTable
from pytest_gpushard.ordering import Suspects
from pytest_gpushard.ordering.changes import Changes, find_changes
from pytest_gpushard.runner.core.balance import assign
from pytest_gpushard.work import Unit
from tests.git import commit, git

FIRST = "--gpushard-order=failures-first"
PASSES = "def test(): pass\n"


def start_branch(suite):
    suite.write(".gitignore", "*.log\n__pycache__\n")
    git("init", "-qb", "main")
    commit()
    git("checkout", "-qb", "topic")


def edit(*files):
    for file in map(Path, files):
        file.write_text(file.read_text() + "\n# edited\n")


def files_run(suite):
    """The files in the order they ran, each without ``test_`` and ``.py``."""
    return " ".join(test.partition(".py")[0].removeprefix("test_") for test in suite.ran())


def test_each_reason_moves_a_file_and_the_plan_stays(suite):
    for name in ("a", "b_softmax", "c", "d", "f"):
        suite.write(f"test_{name}.py", PASSES)
    suite.write("test_g.py", "def test_1(): pass\ndef test_2(): assert 0")
    suite.write("csrc/SoftMax.cu", "")
    start_branch(suite)
    edit("test_c.py", "csrc/SoftMax.cu")
    commit()
    edit("test_d.py")
    suite.write("test_e.py", PASSES)
    suite.run("--gpushard")
    plan = suite.receipt().plan.digest
    assert files_run(suite) == "a b_softmax c d e f g g"

    result = suite.run(FIRST, "-v")
    assert files_run(suite) == "g g c d e b_softmax a f"
    why = "1 failed recently, 2 edited, 1 new, 1 named after an edited source file"
    result.stdout.fnmatch_lines(["gpushard: plan *", f"gpushard: 5 files go first: {why}"])
    result.stdout.no_fnmatch_line("*warning*")
    assert suite.receipt().plan.digest == plan
    assert not Path(".gpushard/history.db").exists()

    suite.run(FIRST, f"--gpushard-replay={suite.receipt_paths()[0]}")
    assert files_run(suite) == "a b_softmax c d e f g g"


def test_the_history_counts_for_a_week_and_may_be_damaged(suite, gpushard, monkeypatch):
    suite.write("test_a.py", PASSES)
    suite.write("test_b.py", "def test(): assert 0")
    suite.run("--gpushard")
    assert gpushard("merge").exit_code == 1
    shutil.rmtree(".gpushard/runs")
    suite.ran()
    suite.run(FIRST)
    assert files_run(suite) == "b a"

    with monkeypatch.context() as patch:
        later = walltime.now() + 8 * 24 * 3600
        patch.setattr(walltime, "now", lambda: later)
        suite.run(FIRST, "--collect-only", "-v").stdout.fnmatch_lines(["*no file goes first*"])

    suite.write(".gpushard/history.db", "not a database" * 100)
    suite.write(".gpushard/runs/torn.jsonl", '{"outcome":"failed"')
    suite.run(FIRST).stdout.fnmatch_lines(["*does without the history*damaged*"])
    assert files_run(suite) == "b a"


def test_a_re_run_does_not_move_a_victim_before_its_polluter(suite, gpushard, monkeypatch):
    suite.write("test_a.py", "def test(request): request.config.polluted = True")
    suite.write("test_b.py", "def test(request): assert not hasattr(request.config, 'polluted')")
    monkeypatch.setenv("GPUSHARD_STORE", "store")
    monkeypatch.setenv("CI_COMMIT_TIMESTAMP", "2026-01-01T00:00:00+00:00")
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    for attempt in "12":  # The second finds the failure in a receipt, the history and the store.
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", attempt)
        suite.run(FIRST).assert_outcomes(passed=1, failed=1)
        assert gpushard("merge", "--push").exit_code == 1
    monkeypatch.setenv("GITHUB_RUN_ID", "2")
    suite.run(FIRST, "--collect-only").stdout.fnmatch_lines(["*1 failed recently*"])


def test_without_git_the_timings_show_edited_and_new_files(suite, gpushard, monkeypatch):
    suite.files(3, 1)
    suite.run("--gpushard")
    assert gpushard("merge", "--update-timings").exit_code == 0
    suite.ran()
    edit("test_2.py")
    suite.write("test_3.py", PASSES)
    monkeypatch.setenv("PATH", "")
    result = suite.run(FIRST)
    assert files_run(suite) == "2 3 0 1"
    result.stdout.fnmatch_lines(["*edits to source files: git cannot be run*", "*1 edited, 1 new"])


def test_phases_dependencies_and_order_marks_hold(suite):
    pytest.importorskip("pytest_order")
    pytest.importorskip("pytest_dependency")
    marks = {
        "b": "dependency(name='b', scope='session')",
        "c": "serial",
        "d": "dependency(depends=['b'], scope='session')",
        "e": "serial",
        "f": "order(0)",
        "g": "order(-1)",
    }
    suite.write("test_a.py", PASSES)
    for name, mark in marks.items():
        suite.write(f"test_{name}.py", f"import pytest\n@pytest.mark.{mark}\n{PASSES}")
    start_branch(suite)
    edit("test_d.py", "test_e.py", "test_g.py")
    result = suite.run(FIRST, beside=("pytest_order", "dependency"))
    result.assert_outcomes(passed=7)
    assert files_run(suite) == "f b d a g e c"
    result.stdout.fnmatch_lines(["*4 files go first: 3 edited, 1 bound to one of those"])


def test_each_worker_starts_with_a_suspect_and_long_tests_keep_their_place(suite):
    tests = suite.files(4, 3)
    # By length alone, the two short files would go to the same worker.
    lengths = {"0": 10, "1": 6, "2": 2, "3": 2}
    suite.durations({t: lengths[t[5]] * (0.8 if t.endswith("2") else 0.1) for t in tests})
    start_branch(suite)
    edit("test_2.py", "test_3.py")
    result = suite.run(FIRST, "-n2")
    result.assert_outcomes(passed=12)
    result.stdout.fnmatch_lines(["gpushard: 2 files go first: 2 edited"])
    attempts = suite.receipt().attempts
    firsts = {attempt.worker: attempt.key for attempt in reversed(attempts)}
    assert sorted(firsts.values()) == ["test_2.py::test_0", "test_3.py::test_0"]


def test_spreading_the_suspects_keeps_the_balance():
    units = [Unit((n,), f"file{n}", 1.0, priority=1) for n in range(4)]
    units += [Unit((n,), f"file{n}", seconds) for n, seconds in enumerate([9, 5, 4], 4)]
    queues = assign(units, 2, lambda _: 0.0)
    assert [sum(unit.priority for unit in queue) for queue in queues] == [2, 2]
    assert [sum(unit.seconds for unit in queue) for queue in queues] == [11, 11]


@pytest.mark.parametrize(
    ("source", "test", "score"),
    [
        ("ops/layer_norm.py", "tests/test_layernorm_backward.py", 1),
        ("csrc/layer_norm_kernel.cu", "layer_norm_test.py", 1),
        ("ops/attention/__init__.py", "test_attention.py", 1),
        ("ops/max.py", "test_softmax.py", 0),
        ("docs/softmax.md", "test_softmax.py", 0),
        ("test_softmax.py", "test_softmax_backward.py", 0),
        ("__init__.py", "tests.py", 0),
    ],
)
def test_names_match_by_whole_words(source, test, score):
    assert Suspects.of((), Changes({source}, set()), TimingTable()).score(test) == score


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """Its topic edits one.py and then two.py, and its main has since edited other.py."""
    folder = tmp_path_factory.mktemp("origin")
    git("init", "-qb", "main", cwd=folder)
    git("config", "uploadpack.allowFilter", "true", cwd=folder)
    (folder / "sub").mkdir()
    commits = {}
    for name, branch in ("root", "main"), ("one", "topic"), ("two", "topic"), ("other", "main"):
        if commits:
            git("checkout", "-q", *(["-b"] if name == "one" else []), branch, cwd=folder)
        (folder / "sub" / f"{name}.py").write_text(name)
        commits[name] = commit(folder)
    git("checkout", "-qb", "pull", cwd=folder)
    git("merge", "-q", "--no-ff", "-m", "merge", "topic", cwd=folder)
    git("checkout", "-q", "main", cwd=folder)
    return folder, commits


PULL_REQUEST = {"GITHUB_BASE_REF": "main", "GITHUB_REF": "refs/pull/1/merge"}


@pytest.mark.parametrize(
    ("clone", "variables", "before", "expected"),
    [
        ("-b topic", {}, "", "one two"),
        ("-b topic", {}, "one", "two"),
        ("-b topic", {}, "0" * 40, "one two"),
        ("-b topic", {}, "f" * 40, "one two"),  # The commit that a force push replaced.
        ("-b topic", {"CI_MERGE_REQUEST_DIFF_BASE_SHA": "one"}, "", "two"),
        ("-b pull", PULL_REQUEST, "one", "one two"),
        ("-b pull --depth=2", PULL_REQUEST, "", "one two"),
        ("-b pull --depth=1", PULL_REQUEST, "", "origin/main is not in this clone*fetch-depth"),
        ("-b main --depth=1", {}, "root", " is not in this clone*fetch-depth"),
        ("-b topic --filter=tree:0", {}, "", "git says"),
    ],
)
def test_the_base_comes_from_what_the_clone_has(
    origin, tmp_path, clone, variables, before, expected
):
    folder, commits = origin
    work, event = tmp_path / "clone", tmp_path / "event.json"
    git("clone", "-q", *clone.split(), folder.as_uri(), work)
    event.write_text(json.dumps({"before": commits.get(before, before)}))
    environ = {name: commits.get(value, value) for name, value in variables.items()}
    environ |= {"GITHUB_EVENT_PATH": str(event), "PATH": str(Path(shutil.which("git")).parent)}
    (work / "sub/root.py").touch()  # This tempts git to refresh its index.

    def repository():
        return {path: path.read_bytes() for path in work.glob(".git/**/*") if path.is_file()}

    untouched, warnings = repository(), []
    changes = find_changes(work / "sub", environ, TimingTable(), warnings.append)
    assert repository() == untouched
    if warnings:
        pytest.LineMatcher(warnings).fnmatch_lines([f"*edits to any file: *{expected}*"])
    else:
        assert changes.tracked == {f"{name}.py" for name in expected.split()}
