"""The setting ``select`` in real runs, merges and plans."""

import json
import shutil
import sys

import pytest

from tests.fakes import FAKE_TRITON_GPU, needs_triton
from tests.git import git

needs_monitoring = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
LIBRARY = "def one(): return 1\ndef two(): return 2\n"
TESTS = """
    import os, pytest, library
    @pytest.mark.parametrize("case", range(4))
    def test_one(case): assert library.one() == 1
    def test_two(): assert library.two() == 2
    def test_variable(): assert os.environ.get("SIZE") != "large"
"""
ONES = [f"test_a.py::test_one[{case}]" for case in range(4)]
ALL = [*ONES, "test_a.py::test_two", "test_a.py::test_variable"]
# The usual witness copies the environment, and so would depend on all of it.
WITNESS = """
    import json, pytest
    @pytest.fixture(autouse=True)
    def witness(request): print(json.dumps(request.node.nodeid), file=open("ran.log", "a"))
"""


@pytest.fixture
def project(suite, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Files are edited within a second.
    suite.write("conftest.py", WITNESS)
    suite.write("library.py", LIBRARY)
    suite.write("test_a.py", TESTS)
    suite.write("README.md", "")
    suite.write("pyproject.toml", "[tool.gpushard]\nselect = 'affected'")
    git("init", "-q", "-b", "main", cwd=suite.path)
    git("add", "library.py", "README.md", cwd=suite.path)
    git("commit", "-qm", "First", cwd=suite.path)
    return suite


@pytest.fixture
def recorded(project, gpushard):
    result = project.run()
    result.stdout.fnmatch_lines(["gpushard: every test runs, since no inputs are recorded yet*"])
    assert project.ran() == ALL
    assert "the inputs of 6 tests" in gpushard("merge", "--update-timings").output
    shutil.rmtree(project.path / ".gpushard" / "runs")
    return project


@needs_monitoring
def test_shards_share_the_affected_tests_and_the_merge_accounts_for_the_rest(recorded, gpushard):
    timings = (recorded.path / "gpushard-timings.json").read_text()
    recorded.write("library.py", LIBRARY.replace("return 1", "return 0 + 1"))
    recorded.write("test_new.py", "def test(): pass")
    first, second = recorded.shards(2)
    assert sorted(first + second) == [*ONES, "test_new.py::test"]
    assert first
    assert second
    merged = gpushard("merge", "--update-timings")
    commit = git("rev-parse", "HEAD", cwd=recorded.path)[:12]
    assert f"passed: 5 ran; 2 are unaffected since {commit}, where they passed" in merged.output
    assert (recorded.path / "gpushard-timings.json").read_text() == timings
    (group,) = json.loads(gpushard("merge", "--json").stdout)["groups"]
    assert group["unaffected"]["tests"] == ALL[4:]
    assert "since one in library.py has changed" in gpushard("plan", "--why", ONES[0]).output
    assert "It is left out" in gpushard("plan", "--why", ALL[4]).output


@needs_monitoring
def test_prose_needs_no_job_and_a_run_with_nothing_to_do_is_green(recorded, gpushard):
    def jobs():
        return json.loads(gpushard("matrix", "shards", "--target-minutes=9").stdout)["include"]

    recorded.write("README.md", "New words.")
    recorded.write("library.py", f"# New words.\n{LIBRARY}")
    assert jobs() == []
    assert recorded.run("-n1").ret == 0
    assert recorded.ran() == []
    assert "passed: 0 ran; 6 are unaffected" in gpushard("merge").output
    recorded.write("library.py", f"import missing\n{LIBRARY}")  # Only pytest can show this error.
    assert [job["shard"] for job in jobs()] == [1]
    assert recorded.run().ret == pytest.ExitCode.INTERRUPTED


@needs_monitoring
def test_a_variable_selects_its_readers_and_a_package_or_option_every_test(
    recorded, gpushard, monkeypatch
):
    assert recorded.run("--shard=1/2").ret == 0
    monkeypatch.setenv("SIZE", "small")
    assert recorded.run("--shard=2/2").ret == 0
    merged = gpushard("merge")
    assert merged.exit_code == 3
    assert "shard 2 did not find 1 test unaffected" in merged.output
    recorded.ran()
    recorded.run()
    assert recorded.ran() == ["test_a.py::test_variable"]
    recorded.run("--runxfail").stdout.fnmatch_lines(["*since pytest's options*"])
    assert recorded.ran() == ALL
    (recorded.path / "site" / "torch-9.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(recorded.path / "site")
    recorded.run().stdout.fnmatch_lines(["*since the package torch has changed*"])
    assert recorded.ran() == ALL


@needs_monitoring
def test_failed_flaky_and_tied_tests_run_and_an_audit_names_a_missed_failure(project, gpushard):
    project.write(
        "test_a.py",
        """
        import os, pytest
        TRIES = iter([0])
        def test_fails(): assert 0
        def test_flaky(): assert next(TRIES, 1)
        @pytest.mark.xdist_group("g")
        def test_tied(): pass
        def test_unseen(): assert not os.path.exists("marker")
        """,
    )
    project.run("--reruns=1")
    gpushard("merge", "--update-timings")
    project.ran()
    project.run()
    assert project.ran() == [f"test_a.py::test_{x}" for x in ("fails", "flaky", "tied")]
    shutil.rmtree(project.path / ".gpushard" / "runs")
    project.write("marker", "")
    project.run("--gpushard-select=audit")
    output = gpushard("merge").output
    assert "would have left out 1 of 4 tests" in output
    assert "MISSED test_a.py::test_unseen" in output


@needs_monitoring
def test_in_ci_only_the_default_branch_records_and_it_always_audits(
    project, gpushard, monkeypatch, tmp_path
):
    def in_ci(run, branch, *shard):
        monkeypatch.setenv("GITHUB_RUN_ID", run)
        git("checkout", "-qB", branch, cwd=project.path)
        for each in shard or ["--shard=1/1"]:
            assert project.run(each).ret == 0
        return sorted(project.ran()), gpushard("merge", "--push").output

    monkeypatch.setenv("GPUSHARD_STORE", str(tmp_path / "store"))
    ran, output = in_ci("1", "topic")
    assert (ran, "record of the tests' inputs" in output) == (ALL, False)
    ran, output = in_ci("2", "main")
    assert (ran, "with a new record of the tests' inputs" in output) == (ALL, True)
    project.write("library.py", LIBRARY.replace("return 2", "return 1 + 1"))
    ran, output = in_ci("3", "main")
    assert (ran, "would have left out 5 of 6 tests" in output) == (ALL, True)
    # Shards go by a record that no later push replaces. A single one takes the newest.
    assert in_ci("4", "topic", "--shard=1/2", "--shard=2/2")[0] == [ALL[4]]
    assert in_ci("5", "topic")[0] == []


@needs_monitoring
def test_coverage_is_measured_beside_tracing_and_its_threshold_spares_a_selection(
    project, gpushard, monkeypatch
):
    pytest.importorskip("pytest_cov")
    monkeypatch.setenv("COVERAGE_CORE", "sysmon")
    options = "--cov=library", "--cov-fail-under=100"
    project.write("library.py", LIBRARY.replace(": ", ":\n    "))
    assert project.run(*options, beside=["pytest_cov"], isolated=True).ret == 0
    assert gpushard("merge", "--update-timings").exit_code == 0
    project.write("library.py", LIBRARY.replace(": ", ":\n    ").replace("2", "1 + 1"))
    project.ran()
    assert project.run(*options, beside=["pytest_cov"], isolated=True).ret == 0
    assert project.ran() == [ALL[4]]
    merged = gpushard("merge")
    assert merged.exit_code == 0
    assert "the 100% of coverage, since only affected tests ran" in merged.output


@needs_monitoring
@needs_triton
def test_a_triton_kernel_counts_with_its_callees(project, gpushard):
    kernels = """
        import triton, triton.language as tl
        @triton.jit
        def helper(x): return x + 1
        @triton.jit
        def first(X): tl.store(X, helper(1.0))
        @triton.jit
        def second(X): tl.store(X, 2.0)
    """
    shutil.copy(FAKE_TRITON_GPU, project.path)
    project.write("library.py", kernels)
    project.write(
        "test_a.py",
        """
        import triton, triton.language as tl, triton_gpu, library
        triton_gpu.Driver.launcher_cls = lambda *_: lambda *_: None
        def test_first(): library.first[(1,)](triton.MockTensor(tl.float32))
        def test_again(): library.first[(1,)](triton.MockTensor(tl.float32))
        def test_second(): library.second[(1,)](triton.MockTensor(tl.float32))
        """,
    )
    assert project.run(isolated=True).ret == 0
    gpushard("merge", "--update-timings")
    project.write("library.py", kernels.replace("x + 1", "x + 2"))
    whys = [gpushard("plan", "--why", f"test_a.py::test_{x}") for x in ("first", "again", "second")]
    assert ["helper in library.py" in each.output for each in whys] == [True, True, False]
    assert "It is left out" in whys[2].output


@needs_monitoring
def test_a_run_of_some_files_cannot_count_on_the_imports_of_the_others(project, gpushard):
    project.write("fast.py", "")
    project.write("library.py", "try: import fast; HAS = 1\nexcept ImportError: HAS = 0")
    project.write("test_a.py", "import library\ndef test(): assert library.HAS")
    project.write("test_b.py", "import fast\ndef test(): pass")
    assert project.run().ret == 0
    gpushard("merge", "--update-timings")
    project.write("fast.py", "import missing")
    project.run("test_a.py").assert_outcomes(failed=1)


def test_a_damaged_or_newer_record_runs_every_test(project):
    for text in ("{", '{"version": 99}'):
        project.write("gpushard-inputs.json.gz", text)
        result = project.run()
        assert (result.ret, project.ran()) == (0, ALL)
        cause = "gpushard-inputs.json.gz" if sys.version_info >= (3, 12) else "needs Python 3.12"
        assert cause in result.stdout.str()


@needs_monitoring
def test_a_re_run_cannot_leave_out_a_test_that_has_failed(recorded, gpushard, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    git("checkout", "-qb", "topic", cwd=recorded.path)
    monkeypatch.setenv("SIZE", "large")
    assert recorded.run().ret == 1
    monkeypatch.delenv("SIZE")
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert recorded.run().ret == 0
    assert gpushard("merge").exit_code == 1
