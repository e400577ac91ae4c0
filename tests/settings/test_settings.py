"""Flags, variables and the table; and the plugin's silence when none is given."""

import sys

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import Globs
from pytest_gpushard.settings.loader import load_settings


@pytest.fixture
def load(tmp_path):
    def load(table="", flags=None, encoding="utf-8", **environ):
        (tmp_path / "pyproject.toml").write_text(f"[tool.gpushard]\n{table}", encoding=encoding)
        return load_settings(tmp_path, tmp_path / "cwd", flags or {}, environ)

    return load


def test_precedence(load):
    table = "history-runs = 1\n[tool.gpushard.configs.h100]\nhistory-runs = 2"
    chosen = {"GPUSHARD_CONFIG": "h100"}
    assert load(table).history_runs == 1
    assert load(table, **chosen).history_runs == 2
    assert load(table, **chosen, GPUSHARD_HISTORY_RUNS="3").history_runs == 3
    assert load(table, {"history-runs": "4"}, GPUSHARD_HISTORY_RUNS="3").history_runs == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_start_from_where_they_were_given(load, tmp_path, encoding):
    assert load("timings = 'ci\\t.json'", encoding=encoding).timings == tmp_path / "ci/t.json"
    assert load(GPUSHARD_TIMINGS="t.json").timings == tmp_path / "cwd/t.json"


def test_a_table_can_be_given_as_text(load):
    assert dict(load(GPUSHARD_TRIAGE="jobs=0,max-share=5%").triage) == {
        "jobs": 0,
        "max-share": 0.05,
    }


def test_lists_split_at_commas_outside_brackets(load):
    assert load(GPUSHARD_TOGETHER="a.py::t[1,2], b.py").together == ("a.py::t[1,2]", "b.py")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("togehter = []", "unknown key 'togehter'. Did you mean 'together'"),
        ("[tool.gpushard.configs.x]\ncollect = 'some'", "must be one of: own, all"),
        ("timings = 'https://example.invalid/t.json'", "not a URL"),
        ("tag = ['h100']", "KEY=VALUE"),
        ("[tool.gpushard.triage]\njbos = 1", r"unknown key 'jbos'. Did you mean 'jobs'\?$"),
        ("[tool.gpushard.triage]\nzz = 1", "unknown key 'zz'. The keys are jobs, lookback-hours"),
        ("[tool.gpushard.triage]\njobs = 1.5", "jobs must be a whole number, 0 or more"),
        ("[tool.gpushard.triage]\nquiet_days = nan", "quiet-days must be a number, 0 or more"),
        ("triage = 3", "must be a table, or KEY=VALUE"),
        ("shard = = 1", "not valid TOML"),
    ],
)
def test_bad_tables(load, table, message):
    with pytest.raises(GpushardError, match=message):
        load(table)


@pytest.mark.parametrize(
    "environ",
    [
        {"SHARD_NUMBER": "2", "NUM_TEST_SHARDS": "3"},
        {"GITLAB_CI": "true", "CI_NODE_INDEX": "2", "CI_NODE_TOTAL": "3"},
        {"SYSTEM_JOBPOSITIONINPHASE": "2", "SYSTEM_TOTALJOBSINPHASE": "3"},
        {"SEMAPHORE_JOB_INDEX": "2", "SEMAPHORE_JOB_COUNT": "3"},
        {"CIRCLE_NODE_INDEX": "1", "CIRCLE_NODE_TOTAL": "3"},
        {"BUILDKITE_PARALLEL_JOB": "1", "BUILDKITE_PARALLEL_JOB_COUNT": "3"},
        {"BITBUCKET_PARALLEL_STEP": "1", "BITBUCKET_PARALLEL_STEP_COUNT": "3"},
        {"TEST_SHARD_INDEX": "1", "TEST_TOTAL_SHARDS": "3"},
    ],
)
def test_auto_asks_the_ci_system_and_only_when_told_to(load, environ):
    assert load("shard = 'auto'", **environ).shard == (2, 3)
    assert load(**environ).shard is None


def test_auto_edge_cases(load):
    assert load("shard = 'auto'", GITLAB_CI="true", CI_NODE_TOTAL="1").shard == (1, 1)
    pytorch = {"SHARD_NUMBER": "1", "NUM_TEST_SHARDS": "2", "TEST_CONFIG": "inductor"}
    assert load("shard = 'auto'", **pytorch).config == "inductor"
    with pytest.raises(GpushardError, match="no CI system"):
        load("shard = 'auto'", CI_NODE_INDEX="0", CI_NODE_TOTAL="2")


def test_bazel_is_told_that_sharding_works(suite, monkeypatch):
    suite.files(1, 2)
    monkeypatch.setenv("TEST_SHARD_INDEX", "0")
    monkeypatch.setenv("TEST_TOTAL_SHARDS", "2")
    monkeypatch.setenv("TEST_SHARD_STATUS_FILE", str(suite.path / "status"))
    suite.run("--shard", "auto").assert_outcomes(passed=1)
    assert (suite.path / "status").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shard 0/2", "numbered from 1 to 2"),
        ("--shard 3 --num-shards 2", "numbered from 1 to 2"),
        ("--shard 1", "needs --num-shards"),
        ("--num-shards 2", "needs --shard"),
        ("--shard 1/2 --num-shards 3", "both give the number"),
        ("--shard 1/2 --gpushard-timings=nowhere.json", "nowhere.json"),
        ("--shard 1/2 --gpushard-timings=pytest.ini -n1", "pytest.ini"),
    ],
)
def test_usage_errors(suite, arguments, message):
    suite.files(1, 1)
    result = suite.run(*arguments.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_a_moved_rootdir_is_refused(suite):
    suite.files(1, 1)
    suite.write("ci/pytest.ini", "[pytest]")
    suite.write("ci/timings.json", "{}")
    result = suite.run("--gpushard-timings", "ci/timings.json")
    result.stderr.fnmatch_lines(["*moved its rootdir*--gpushard-timings=ci/timings.json*"])


@pytest.mark.usefixtures("no_shortcuts")
def test_unused_it_does_nothing(suite, monkeypatch):
    monkeypatch.setenv("GPUSHARD_CORPUS", "no setting of ours")
    suite.write("pyproject.toml", "[project]\ndependencies = ['pytest-gpushard']")
    suite.write(
        "test_a.py",
        """
        import sys
        def test():
            heavy = {"click", "filelock", "requests", "sqlite_utils", "pynvml", "jinja2", "yaml"}
            assert not heavy & sys.modules.keys()
            assert "pytest_gpushard.model" not in sys.modules
        """,
    )
    result = suite.run("--no-header", isolated=True)
    result.assert_outcomes(passed=1)
    assert "gpushard" not in result.stdout.str()
    assert not (suite.path / ".gpushard").exists()


def test_an_empty_table_switches_it_on(suite):
    suite.files(1, 1)
    suite.write("pyproject.toml", "[tool.gpushard]")
    suite.run("--collect-only")
    assert suite.receipt_paths() == []
    suite.run()
    assert suite.receipt().closing.reason == "finished"


def test_a_nested_run_is_not_sharded(suite, monkeypatch):
    suite.write("pyproject.toml", "[tool.gpushard]")
    suite.write("inner.py", "def test_1(): pass\ndef test_2(): pass")
    command = [sys.executable, "-m", "pytest", *suite.arguments("inner.py")]
    suite.write(
        "test_outer.py",
        f"""
        import subprocess
        def test():
            assert b"2 passed" in subprocess.check_output({command!r})
        """,
    )
    monkeypatch.setenv("GPUSHARD_SHARD", "1/2")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--shard 1/2")
    suite.run().assert_outcomes(passed=1)
    assert len(suite.receipt_paths()) == 1


@pytest.mark.parametrize(
    ("pattern", "key", "covered"),
    [
        ("tests/runtime/**", "tests/runtime/deep/test_a.py::test", True),
        ("tests\\runtime", "tests/runtime/test_a.py::test", True),
        ("tests/runtime", "tests/runtime2/test_a.py::test", False),
        ("tests/*.py", "tests/deep/test_a.py::test", False),
        ("test_a.py", "tests/test_a.py::test", True),
        ("*::TestA", "tests/test_a.py::TestA::test[x/y]", True),
        ("test_a.py::test_add", "test_a.py::test_add_bias", False),
        ("test_a.py::test[a*]", "test_a.py::test[a/b::c]", True),
    ],
)
def test_globs(pattern, key, covered):
    assert Globs([pattern]).covers(key) is covered
