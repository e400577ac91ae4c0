"""Timings, history and list entries follow the files that move."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_gpushard.settings import Settings
from pytest_gpushard.timings import load_table, moved_files
from tests.git import commit, git

DOT = "def test_dot(): pass\ndef test_tf32(): pass\ndef test_int8(): pass\n"
ADD = "def test_add(): pass\n"
FLAKY = """
    import pathlib
    def test_flaky():
        mark = pathlib.Path("mark.log")
        if not mark.exists():
            mark.touch()
            assert False
        mark.unlink()
"""


@pytest.fixture
def project(suite, gpushard):
    """A committed suite in old/unit, with timings."""
    suite.write(".gitignore", "*.log\n__pycache__\n")
    suite.write("old/unit/test_dot.py", DOT)
    suite.write("old/unit/test_add.py", ADD)
    assert suite.run("--gpushard").ret == 0
    assert gpushard("merge", "--update-timings").exit_code == 0
    git("init", "-qb", "main")
    commit()
    return suite


def forget_history():
    """Leave one commit, as in the clone of a CI job."""
    shutil.rmtree(".git")
    git("init", "-qb", "main")
    Path(".git/shallow").write_text(commit() + "\n")


def timed(project):
    return sorted(load_table(Settings(project.path), pytest.fail).table.files)


@pytest.mark.parametrize("then", [lambda: None, commit, forget_history])
def test_timings_follow_a_moved_folder(project, then):
    git("mv", "old", "new")
    project.write("new/unit/test_dot.py", DOT + "def test_more(): pass\n")
    project.write("new/unit/test_add.py", ADD + "# Edited.\n")
    then()
    assert timed(project) == ["new/unit/test_add.py", "new/unit/test_dot.py"]


def test_a_file_is_followed_through_several_moves_and_a_merge(project):
    git("checkout", "-qb", "topic")
    git("mv", "old/unit/test_add.py", "test_sum.py")
    commit()
    git("checkout", "-q", "main")
    git("merge", "-q", "--no-ff", "--no-edit", "topic")
    git("mv", "test_sum.py", "test_total.py")
    commit()
    project.write("test_total.py", "def test_other(): pass\n")
    assert timed(project) == ["old/unit/test_dot.py", "test_total.py"]


@pytest.mark.parametrize(
    ("then", "functions"),
    [
        (forget_history, "dot tf32"),
        (forget_history, "dot tf32 int8 a b c"),
        (commit, "dot tf32 int8"),
    ],
)
def test_a_deleted_file_is_not_taken_for_another_of_its_name(project, then, functions):
    git("rm", "-q", "old/unit/test_dot.py")
    commit()
    text = "".join(f"def test_{each}(): assert 0\n" for each in functions.split())
    project.write("other/test_dot.py", text)
    then()
    assert moved_files(Settings(project.path), ["old/unit/test_dot.py"]) == {}


def test_an_update_remembers_the_old_path_for_a_clone_without_history(project, gpushard):
    git("mv", "old", "new")
    for _ in range(2):
        shutil.rmtree(".gpushard")
        assert project.run("--gpushard", isolated=True).ret == 0
        assert "0 added" in gpushard("merge", "--update-timings").output
    project.write("new/unit/test_add.py", "def test_rewritten(): pass\n")
    forget_history()
    assert moved_files(Settings(project.path), ["old/unit/test_add.py"]) == {
        "old/unit/test_add.py": "new/unit/test_add.py"
    }


@pytest.mark.parametrize("entry", ["old/unit/test_add.py::test_add", "old/unit", "old/"])
@pytest.mark.parametrize("then", [commit, forget_history])
def test_an_entry_follows_only_its_own_tests(project, entry, then):
    project.write("skip.txt", entry)
    git("mv", "old", "new")
    project.write("new/unit/test_fresh.py", "def test_fresh(): assert True\n")
    then()
    project.ran()
    result = project.run("--gpushard", "--gpushard-disabled=skip.txt", isolated=True)
    assert result.ret == 0
    ran = {each.rpartition("::")[2] for each in project.ran()}
    dot = {"test_dot", "test_tf32", "test_int8"} if "::" in entry else set()
    assert ran == {"test_fresh", *dot}
    result.stdout.fnmatch_lines(["*skip.txt*the entry follows old* to new*"])


def test_check_names_the_new_path(project, gpushard):
    project.write("skip.txt", "old/unit/test_add.py::test_add")
    git("mv", "old/unit/test_add.py", "test_sum.py")
    assert "'test_sum.py'" in gpushard("disabled", "check", "--disabled=skip.txt").output


def test_the_history_joins_both_paths_and_is_not_rewritten(project, gpushard):
    def flake():
        assert project.run("--gpushard", "--reruns=1", isolated=True).ret == 0
        assert gpushard("merge").exit_code == 0

    def flaky():
        return gpushard("flaky", "--json").stdout

    def proposals(entries):
        project.write("list.json", json.dumps({"version": 1, "tests": entries}))
        options = ["--disabled=list.json", "--jobs=2", "--json"]
        return json.loads(gpushard("disabled", "triage", *options).stdout)["disable"]

    project.write("old/test_flaky.py", FLAKY)
    commit()
    flake()
    git("mv", "old", "new")
    commit()
    flake()
    assert "new/test_flaky.py" in flaky()
    assert "old/" not in flaky()
    assert [each["failures"] for each in proposals([])] == [2]
    assert proposals([{"test": "old/test_flaky.py::test_flaky"}]) == []
    git("checkout", "-qf", "HEAD~")
    assert "old/test_flaky.py" in flaky()


def test_a_moved_failure_is_not_new(project, gpushard, monkeypatch):
    monkeypatch.setenv("GPUSHARD_STORE", str(project.path / "store.log"))
    project.write("old/test_broken.py", "def test_broken(): assert False")
    commit()
    assert project.run("--gpushard", isolated=True).ret == 1
    assert "Pushed" in gpushard("merge", "--push").output
    git("checkout", "-qb", "topic")
    git("mv", "old", "new")
    commit()
    assert project.run("--gpushard", isolated=True).ret == 1
    assert "also fails on main" in gpushard("merge").output
