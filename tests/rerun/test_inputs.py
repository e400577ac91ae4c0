"""A result is reused only with equal inputs, by a resumed shard and by the merge alike."""

import json
import shutil
import sys

import pytest

from pytest_gpushard.receipts.inputs import file_digests, installed_packages, variable_digests
from tests.merge.test_merge import problems

RESUME = "--gpushard-resume"
HEAD = (
    "import glob, os, pathlib, sqlite3, subprocess, sys\nfrom multiprocessing import get_context\n"
)
FLAKY = "import os\ndef test_flaky(): assert not os.path.exists('outage')\n"


@pytest.fixture(autouse=True)
def project(suite, monkeypatch):
    suite.write("conftest.py", "")  # The usual one copies every variable.
    suite.write("data/golden.txt", "1")
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "1")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of packages outside the project."""
    folder = tmp_path / "site-packages"
    (folder / "dep-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    return folder


def second_attempt(suite, monkeypatch, change, *arguments):
    """Run twice, with a change between. Returns the second header's line on what it reuses."""
    assert suite.run(RESUME, *arguments).ret == 0
    change()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    monkeypatch.setenv("RUNNER_NAME", "another")
    return next(line for line in suite.run(RESUME, "-v", *arguments).outlines if " resum" in line)


READS_A_VARIABLE = {
    "by name": "os.getenv('MODE')",
    "by its absence": "'MODE' in os.environ",
    "as bytes": "os.environb.get(b'MODE')",
    "in a copy": "dict(os.environ).get('MODE')",
    "in a spawned child": "child = get_context('spawn').Process(); child.start(); child.join()",
    "in a child": "subprocess.run(['sh', '-c', ': $MODE'])",
}


@pytest.mark.parametrize("read", READS_A_VARIABLE.values(), ids=READS_A_VARIABLE)
def test_a_variable_that_the_suite_reads_counts(suite, monkeypatch, read):
    suite.write("test_a.py", f"{HEAD}def test_a(): {read}")
    line = second_attempt(suite, monkeypatch, lambda: monkeypatch.setenv("MODE", "fast"))
    assert line.endswith("the variable MODE has changed.")


@pytest.mark.parametrize("place", ["conftest.py", "test_a.py"])
def test_what_a_worker_reads_as_it_imports_counts(suite, monkeypatch, place):
    suite.write("test_a.py", "def test_a(): pass\n")
    with open(place, "a") as file:
        file.write(f"{HEAD}if 'PYTEST_XDIST_WORKER' in os.environ: os.getenv('MODE')")
    line = second_attempt(suite, monkeypatch, lambda: monkeypatch.setenv("MODE", "fast"), "-n1")
    assert line.endswith("the variable MODE has changed.")


@pytest.mark.parametrize("name", ["CUDA_LAUNCH_BLOCKING", "TRITON_INTERPRET", "DEP_BACKEND"])
def test_a_variable_that_compiled_code_may_read_counts(suite, monkeypatch, site, name):
    suite.files(1, 1)
    line = second_attempt(suite, monkeypatch, lambda: monkeypatch.setenv(name, "1"))
    assert line.endswith(f"the variable {name} has changed.")


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_variables_and_files_that_no_test_reads_do_not_count(suite, monkeypatch, site, workers):
    suite.write("pytest.ini", f"[pytest]\npythonpath = {site}")
    (site / "progress.py").write_text("import os\nOWN = [n for n in os.environ if 'BAR_' in n]")
    suite.write("test_a.py", "import progress\ndef test_a(tmp_path): open('log.txt', 'w').close()")

    def change():
        for name in ("UNREAD", "HOSTNAME", "GITHUB_TOKEN", "RUNNER_TEMP"):
            monkeypatch.setenv(name, "other")
        for name in ("data/golden.txt", "log.txt", "junit.xml"):
            suite.write(name, "2")

    assert "1 result reused" in second_attempt(suite, monkeypatch, change, workers)


ASKS_FOR_THE_RUNNER = {
    "def test_b(): os.getenv('RUNNER_NAME')": "1 result reused",
    "def test_b(): os.environ.copy(), os.path.expandvars('$RUNNER_NAME')": "2 results reused",
    "NAME = os.getenv('RUNNER_NAME')": "the variable RUNNER_NAME has changed",
    "@pytest.fixture(scope='module', autouse=True)\ndef name(): os.getenv('RUNNER_NAME')": "NAME",
}


@pytest.mark.parametrize("source", ASKS_FOR_THE_RUNNER)
def test_a_variable_of_the_job_counts_only_where_the_project_asks(suite, monkeypatch, source):
    suite.write("test_a.py", f"import os, pytest\n{source}\ndef test_a(): pass")
    assert ASKS_FOR_THE_RUNNER[source] in second_attempt(suite, monkeypatch, lambda: None)


def test_what_a_preloaded_library_has_read_counts(suite, monkeypatch, site):
    (site / "slow.py").write_text("import os\nos.getenv('MODE')")
    suite.write("test_a.py", "import slow\ndef test_a(): pass")
    options = "-n1", "--gpushard-preload=slow"
    assert suite.run(*options, isolated=True).ret == 0
    receipt = suite.receipt()
    assert ([each.forked for each in receipt.workers], "MODE" in receipt.variables) == (
        [True],
        True,
    )


READS_A_FILE = {
    "open": ("open('data/golden.txt').close()", "data/golden.txt"),
    "pathlib": ("pathlib.Path('data', 'golden.txt').read_bytes()", "data/golden.txt"),
    "sqlite": ("sqlite3.connect('data/golden.txt').close()", "data/golden.txt"),
    "child": ("subprocess.run('cat golden.txt', shell=True, cwd='data')", "data/golden.txt"),
    "ctypes": ("pytest.raises(OSError, lambda: ctypes.CDLL('data/golden.txt'))", "data/golden.txt"),
    "glob": ("glob.glob('data/*')", "data/"),
    "like site-packages": ("glob.glob('our-packages/*')", "our-packages/"),
    "missing": ("pytest.raises(OSError, lambda: open('data/new.txt'))", "data/new.txt"),
}


@pytest.mark.parametrize(("read", "name"), READS_A_FILE.values(), ids=READS_A_FILE)
def test_a_file_that_the_suite_opens_counts(suite, monkeypatch, read, name):
    suite.write("test_a.py", f"{HEAD}import ctypes, pytest\ndef test_a(): {read}")

    def change():
        suite.write("data/golden.txt", "2")
        suite.write("data/new.txt", "")
        suite.write("our-packages/new.txt", "")

    assert second_attempt(suite, monkeypatch, change).endswith(f": {name} has changed.")


def test_a_file_of_the_checkout_above_the_rootdir_counts(suite, monkeypatch):
    (suite.path / ".git").mkdir()
    monkeypatch.setenv("HOME", str(suite.path.parent))
    suite.write("tests/pytest.ini", "[pytest]")
    suite.write("tests/test_a.py", "def test_a(): open('data/golden.txt').close()")
    line = second_attempt(suite, monkeypatch, lambda: suite.write("data/golden.txt", "2"), "tests")
    assert line.endswith("../data/golden.txt has changed.")


def test_a_large_file_goes_by_its_content(tmp_path):
    for name, last in (("a", b"0"), ("copy", b"0"), ("other", b"1")):
        (tmp_path / name).write_bytes(bytes(17 << 20) + last)
    digests = file_digests(tmp_path, ["a", "copy", "other"])
    assert digests["a"] == digests["copy"] != digests["other"]


def test_watching_calls_nothing_that_a_test_has_mocked(suite):
    suite.write(
        "test_a.py",
        """
        import os, subprocess, pytest
        from unittest import mock
        @pytest.mark.parametrize("name", ["path.isfile", "path.abspath", "getcwd", "stat"])
        def test_a(name):
            with mock.patch(f"os.{name}") as mocked:
                open("data/golden.txt").close()
                subprocess.run(["/bin/echo", "data/golden.txt"])
            mocked.assert_not_called()
        """,
    )
    suite.run("--gpushard").assert_outcomes(passed=4)


@pytest.mark.usefixtures("no_shortcuts")
def test_the_last_finalisers_can_still_use_files(suite):
    suite.write(
        "test_a.py",
        """
        import os, sys
        class Late:
            def __del__(self, mkdir=os.mkdir): mkdir("finalised")
        sys.kept_to_the_end = Late()
        def test_a(): pass
        """,
    )
    assert suite.run("--gpushard", isolated=True).ret == 0
    assert (suite.path / "finalised").exists()


def test_a_module_beside_the_project_counts(suite, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sibling.py").write_text("")
    suite.write("test_a.py", "def test_a(): import sibling")
    line = second_attempt(suite, monkeypatch, lambda: (tmp_path / "sibling.py").write_text("#"))
    assert line.endswith("sibling.py has changed.")


def upgrade(site):
    (site / "dep-1.0.dist-info").rename(site / "dep-2.0.dist-info")


def install_another_commit(site):
    link = {"vcs_info": {"commit_id": "abc"}}
    (site / "dep-1.0.dist-info/direct_url.json").write_text(json.dumps(link))


def uninstall(site):
    (site / "dep-1.0.dist-info").rmdir()


@pytest.mark.parametrize("change", [upgrade, install_another_commit, uninstall])
def test_every_package_counts(suite, monkeypatch, site, change):
    suite.files(1, 1)
    line = second_attempt(suite, monkeypatch, lambda: change(site))
    assert line.endswith("the package dep has changed.")


def test_the_packages_are_those_that_importlib_finds():
    from importlib.metadata import distributions

    names = {each.name.lower().replace("-", "_").replace(".", "_") for each in distributions()}
    assert installed_packages().keys() == names


def test_a_receipt_holds_no_value_and_too_little_of_a_secret_to_check_a_guess(suite, monkeypatch):
    values = {"PASSWORD_PROD": "hunter22", "DATABASE": "db://me:hunter23@host", "MODE": "hunter24"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    suite.write("test_a.py", f"{HEAD}def test_a(): os.environ.copy()")
    suite.run("--gpushard")
    assert "hunter2" not in suite.receipt_paths()[0].read_text()
    assert [len(suite.receipt().inputs.variables[name]) for name in values] == [4, 4, 12]


def test_a_variable_is_the_same_in_another_checkout(tmp_path):
    first, second = (
        variable_digests(
            {"PYTHONPATH": f"{root}:{root}/src:{sys.prefix}/lib", "TOP": str(root)}, root
        )
        for root in (tmp_path / "runner1", tmp_path / "runner2")
    )
    assert first == second


WORLDS = {
    "the package dep": lambda suite, patch, site: upgrade(site),
    "the variable MODE": lambda suite, patch, site: patch.setenv("MODE", "new"),
    "data/golden.txt": lambda suite, patch, site: suite.write("data/golden.txt", "2"),
}


def two_shards(suite):
    """Shard 1 reads the inputs and passes. Shard 2 reads none of them, and fails this once."""
    suite.write(
        "test_a.py", f"{HEAD}def test_a(): os.getenv('MODE'), open('data/golden.txt').close()"
    )
    suite.write("test_b.py", FLAKY)
    suite.durations({"test_a.py::test_a": 2, "test_b.py::test_flaky": 1})
    outage = suite.write("outage", "")
    assert [suite.run(f"--shard={n}/2").ret for n in (1, 2)] == [0, 1]
    outage.unlink()


@pytest.mark.parametrize("counts_attempts", [True, False])
@pytest.mark.parametrize("what", WORLDS)
def test_the_merge_keeps_no_shard_from_before_a_change(
    suite, gpushard, monkeypatch, site, what, counts_attempts
):
    two_shards(suite)
    WORLDS[what](suite, monkeypatch, site)
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT" if counts_attempts else "CI_JOB_ID", "2")
    assert suite.run("--shard=2/2").ret == 0
    status, found = problems(gpushard)
    assert (status, found["other-inputs"]["shards"]) == (3, [1])
    assert found["other-inputs"]["message"].startswith(f"{what} has changed")
    suite.run("--shard=1/2")
    assert problems(gpushard) == (0, {})


def test_the_merge_counts_a_variable_that_a_child_may_have_read(suite, gpushard, monkeypatch):
    suite.conftest("")  # It copies every variable.
    two_shards(suite)
    monkeypatch.setenv("BACKEND", "new")
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    suite.run("--shard=2/2")
    assert list(problems(gpushard)[1]) == ["other-inputs"]


def test_the_merge_lets_runners_differ_from_each_other(suite, gpushard, monkeypatch, site):
    suite.write("test_a.py", f"{HEAD}def test_a(): os.getenv('PORT'), os.getenv('RUNNER_TEMP')")
    suite.write("test_b.py", f"{HEAD}def test_b(): pass")
    suite.durations({"test_a.py::test_a": 2, "test_b.py::test_b": 1})
    for attempt, shard in ((1, 1), (1, 2), (2, 2)):
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", str(attempt))
        monkeypatch.setenv("PORT", f"{attempt}{shard}")
        monkeypatch.setenv("RUNNER_TEMP", str(attempt))
        suite.run(f"--shard={shard}/2")
        shutil.rmtree(site / "dep-1.0.dist-info", ignore_errors=True)
    merged = gpushard("merge")
    assert (merged.exit_code, "the shards differ in the package dep" in merged.output) == (0, True)


@pytest.mark.parametrize("what", ["the package dep", "data/golden.txt"])
def test_outside_ci_a_change_between_two_shards_fails_the_merge(
    suite, gpushard, monkeypatch, site, what
):
    monkeypatch.delenv("GITHUB_RUN_ID")
    monkeypatch.delenv("GITHUB_RUN_ATTEMPT")
    two_shards(suite)
    suite.receipt_paths()[-1].unlink()
    WORLDS[what](suite, monkeypatch, site)
    suite.run("--shard=2/2")
    assert gpushard("merge").exit_code == 3
    suite.run("--shard=1/2")
    assert gpushard("merge").exit_code == 0


def test_a_file_that_the_suite_rewrites_outdates_nothing(suite, gpushard, monkeypatch):
    monkeypatch.delenv("GITHUB_RUN_ID")
    tests = "def test_a(): open('data/golden.txt').close()\n"
    tests += "def test_b(): pathlib.Path('data/golden.txt').write_text('2')"
    suite.write("test_a.py", HEAD + tests)
    suite.shards(1)
    assert problems(gpushard) == (0, {})


def test_a_command_after_an_upgrade_does_not_replace_the_one_before(suite, gpushard, site):
    suite.write("test_b.py", FLAKY)
    outage = suite.write("outage", "")
    suite.run("--gpushard")
    outage.unlink()
    upgrade(site)
    assert (suite.run("--gpushard").ret, gpushard("merge").exit_code) == (0, 1)
