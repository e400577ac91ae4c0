"""A resumed shard runs only what it must, and the merge still proves the whole."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.merge.test_merge import DATA, problems
from tests.schemas import validate
from tests.suite import wait_for

RESUME = "--gpushard-resume"
BROKEN = "import os, pytest\ndef broken(name): return os.path.exists(name)\n"
TESTS = """
def test_a(): pass
def test_b(): assert not broken("b")
def test_c(): assert not broken("c")
"""


@pytest.fixture(autouse=True)
def project(suite):
    suite.write("test_x.py", BROKEN + TESTS)


@pytest.fixture
def in_ci(monkeypatch):
    """Returns a function that starts the next attempt."""
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "1")
    return lambda: monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")


def attempt(suite, *arguments, broken="", **options):
    """Run with the named things broken. Returns the exit status, what ran, and the output."""
    for name in broken:
        suite.write(name, "")
    result = suite.run(RESUME, "-v", *arguments, **options)
    for name in broken:
        (suite.path / name).unlink()
    ran = " ".join(sorted(each.partition("::test_")[2] for each in suite.ran()))
    return result.ret, ran, result.stdout.str()


def test_a_chain_runs_less_each_time_and_is_joined(suite, gpushard, monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", "abc")
    assert attempt(suite, broken="bc")[:2] == (1, "a b c")
    assert attempt(suite, broken="c")[:2] == (1, "b c")
    assert gpushard("merge").exit_code == 1
    status, ran, output = attempt(suite)
    assert (status, ran) == (0, "c")
    assert "resuming: 2 results reused from 2 earlier attempts, 1 test left to run" in output
    assert attempt(suite)[:2] == (0, "")

    merged = gpushard("merge", "--json", "--junit=j.xml", "--html=r.html", "--update-timings")
    (group,) = json.loads(merged.stdout)["groups"]
    assert (merged.exit_code, group["outcomes"]) == (0, {"passed": 3})
    assert [(f["test"][-1], f["failures"], f["passes"]) for f in group["flaky"]] == [
        ("b", 1, 1),
        ("c", 2, 1),
    ]
    junit = (suite.path / "j.xml").read_text()
    assert (junit.count("<testcase"), junit.count("<flakyFailure")) == (3, 3)
    assert "test_a" in (suite.path / "gpushard-timings.json").read_text()
    with closing(sqlite3.connect(suite.path / ".gpushard/history.db")) as history:
        assert history.execute("SELECT count(*) FROM attempts").fetchone() == (6,)
    assert "test_c" in gpushard("flaky", "--json").stdout
    assert gpushard("merge", "--fail-on-flaky").exit_code == 1
    schema = json.loads((DATA / "schemas/receipt.schema.json").read_text())
    for line in suite.receipt_paths()[1].read_text().splitlines():
        validate(json.loads(line), schema)


def test_a_missing_link_fails_the_merge_and_is_not_resumed(suite, gpushard):
    for broken in ("b", "b", ""):
        attempt(suite, broken=broken)
    suite.receipt_paths()[1].unlink()  # It has no result that is reused, but it has a failure.
    status, found = problems(gpushard)
    assert (status, list(found)) == (3, ["missing-attempt"])
    assert attempt(suite)[:2] == (0, "a b c")
    assert gpushard("merge").exit_code == 0


def test_a_reader_that_cannot_join_sees_an_incomplete_shard(suite, gpushard):
    attempt(suite, broken="b")
    attempt(suite)
    path = suite.receipt_paths()[-1]
    path.write_text(path.read_text().replace('"resumes"', '"x"').replace('"reused"', '"y"'))
    assert list(problems(gpushard)[1]) == ["incomplete-shard"]


def test_a_pass_does_not_hide_a_later_failure_that_the_shard_never_saw(suite, gpushard):
    attempt(suite, broken="b")
    attempt(suite, "--gpushard-dir=elsewhere", broken="c")
    assert attempt(suite)[:2] == (0, "b")
    shutil.copytree(suite.path / "elsewhere/runs", suite.path / ".gpushard/runs/late")
    assert "FAILED test_x.py::test_c" in gpushard("merge").stdout
    assert attempt(suite)[:2] == (0, "c")


def test_workers_resume_downloaded_receipts_of_their_own_shard(suite, gpushard, in_ci):
    suite.write("test_y.py", BROKEN + TESTS)
    first = [attempt(suite, f"--shard={n}/2", broken="b")[1] for n in (1, 2)]
    runs = suite.path / ".gpushard/runs"
    runs.rename(suite.path / "artifact")
    shutil.copytree(suite.path / "artifact", runs / "attempt-1")
    in_ci()
    assert first == ["a b c", "a b c"]
    assert attempt(suite, "--shard=1/2", "-n1")[:2] == (0, "b")
    assert attempt(suite, "--shard=2/2")[:2] == (0, "b")
    assert gpushard("merge").stdout.endswith(
        "passed: 6 tests ran, at least 2 of them more than once\n"
    )


def test_the_second_command_of_a_job_is_no_re_run(suite, in_ci):
    attempt(suite)
    _, ran, output = attempt(suite)
    assert (ran, "a second command is no re-run" in output) == ("a b c", True)
    in_ci()  # Nothing shows which of the two this one repeats.
    assert attempt(suite)[1] == "a b c"


def test_a_re_run_may_have_other_scheduling(suite, gpushard, in_ci):
    suite.write("b", "")
    suite.run("--gpushard", "-n2")
    (suite.path / "b").unlink()
    suite.ran()
    in_ci()
    assert attempt(suite, "-n0", "--reruns=1", "-v")[:2] == (0, "b")
    assert problems(gpushard) == (0, {})


def test_after_sigkill_an_open_fixture_is_used_again(suite, gpushard):
    source = """
@pytest.fixture(scope="session")
def shared(): yield
def test_a(shared): pass
def test_b(shared): pass
def test_c():
    if broken("c"): os.kill(os.getpid(), 9)
def test_d(): pass
"""
    suite.write("test_x.py", BROKEN + source)
    assert attempt(suite, broken="c", isolated=True)[:2] == (-9, "a b c")
    assert attempt(suite, isolated=True)[:2] == (0, "a c d")
    assert (gpushard("merge").exit_code, suite.replayed()) == (0, [])


@pytest.mark.parametrize("death", ["os.abort()", "os._exit(0)", "ctypes.CDLL(None).exit(1)"])
def test_a_crash_without_workers_is_not_taken_for_a_kill(suite, gpushard, death):
    source = "import ctypes, faulthandler\nfaulthandler.enable()\nSTATE = []\n"
    source += f"def test_a(): STATE.append(1)\ndef test_b(): STATE and {death}"
    suite.write("test_x.py", BROKEN + source)
    first = suite.run(RESUME, isolated=True)
    assert ("Fatal Python error" in first.stderr.str()) == (death == "os.abort()")
    wait_for(lambda: suite.receipt().faults)
    suite.ran()
    _, ran, output = attempt(suite, isolated=True)
    assert (ran, "pytest itself crashed" in output) == ("a b", True)
    assert gpushard("merge").exit_code == 3


UNITS = {
    "group": ("@pytest.mark.xdist_group('g')\n", ()),
    "dependency": ("@pytest.mark.dependency()\n", ()),
    "together": ("", ("--gpushard-together=test_y.py",)),
    "loadfile": ("", ("--dist=loadfile",)),
}


@pytest.mark.parametrize("tie", UNITS)
def test_a_failed_test_runs_with_those_that_it_is_tied_to(suite, tie):
    mark, arguments = UNITS[tie]
    source = f"{mark}def test_p(): pass\n{mark}def test_q(): assert not broken('q')"
    suite.write("test_y.py", BROKEN + source)
    attempt(suite, *arguments, broken="q")
    assert attempt(suite, *arguments)[:2] == (0, "p q")


def test_which_outcomes_and_ids_are_reused(suite, gpushard):
    source = """
@pytest.mark.xfail
def test_xfail(): assert False
@pytest.mark.skip
def test_marked(): pass
@pytest.mark.skipif(broken("s"), reason="no GPU")
def test_lacked(): pass
def test_skipped(): pytest.skip()
def test_quarantined(): assert False
@pytest.mark.parametrize("n", [1, 2])
def test_plain(n): assert n == 1 or not broken("s")
@pytest.mark.parametrize("n", [(1,), (2,)][:: 1 if broken("s") else -1])
def test_hidden(n): assert n == (1,) or not broken("s")
def test_twice(): pass
"""
    suite.write("test_x.py", BROKEN + source)
    suite.conftest("""
def pytest_pycollect_makeitem(collector, name):
    if name == "test_twice":
        return [pytest.Function.from_parent(collector, name=name) for _ in "12"]
""")
    listed = [{"test": "test_x.py::test_quarantined", "action": "quarantine"}]
    suite.write("list.json", json.dumps({"version": 1, "tests": listed}))
    attempt(suite, "--gpushard-disabled=list.json", broken="s")
    status, ran, output = attempt(suite, "--gpushard-disabled=list.json")
    assert ran == "hidden[n0] hidden[n1] lacked plain[2] quarantined skipped twice twice"
    assert "3 results reused" in output
    assert (status, gpushard("merge").exit_code) == (0, 0)


def test_the_merge_compares_the_values_that_ran(suite, gpushard):
    source = """
@pytest.mark.parametrize("n", [(1,), (2,)][:: -1 if broken("r") else 1])
def test_hidden(n): pass
"""
    suite.write("test_x.py", BROKEN + source)
    suite.durations({f"test_x.py::test_hidden[n{n}]": 100 for n in (0, 1)})
    attempt(suite, "--shard=1/2")
    attempt(suite, "--shard=2/2", broken="r")
    assert attempt(suite, "--shard=2/2")[:2] == (0, "")
    assert list(problems(gpushard)[1]) == ["lost-values"]


BLAMELESS = {
    "failed to tear down": """
@pytest.fixture(scope="session", autouse=True)
def shared():
    yield
    assert not os.path.exists("z")
""",
    "exited with status 1": """
def pytest_sessionfinish(session):
    if os.path.exists("z"): session.exitstatus = 1
""",
}


@pytest.mark.parametrize("reason", BLAMELESS)
def test_a_failure_that_no_test_caused_runs_everything(suite, reason):
    suite.conftest(BLAMELESS[reason])
    assert attempt(suite, broken="z")[0] == 1
    status, ran, output = attempt(suite, broken="z")
    assert (status, ran, reason in output) == (1, "a b c", True)


def test_a_receipt_cut_off_after_its_last_test_runs_everything(suite):
    attempt(suite)
    (path,) = suite.receipt_paths()
    path.write_text(path.read_text()[:-5])
    assert attempt(suite)[1] == "a b c"


def test_a_shard_that_fail_on_flaky_failed_runs_everything(suite):
    source = "def test_f():\n    if not broken('f'): open('f', 'w').close(); assert False"
    suite.write("test_y.py", BROKEN + source)
    arguments = ("--reruns=1", "--gpushard-fail-on-flaky")
    attempt(suite, *arguments, broken="b")
    _, ran, output = attempt(suite, *arguments)
    assert (ran, "failed outside its tests" in output) == ("a b c f", True)


CHANGES = {
    "test_x.py has changed": lambda suite, _: suite.write("test_x.py", BROKEN + TESTS + "#"),
    "new.py has changed": lambda suite, _: suite.write("new.py", ""),
    "the variable DEVICE": lambda _, patch: patch.setenv("DEVICE", "cpu"),
    "another plan": lambda suite, _: suite.durations({"test_x.py::test_a": 5}),
    "no earlier receipt": lambda _, patch: patch.setenv("PYTEST_ADDOPTS", "--runxfail"),
    "other options or settings": lambda _, patch: patch.setenv("GPUSHARD_REPEAT_NEW", "3"),
    "another build": lambda _, patch: patch.setenv("BUILD_NUMBER", "2"),
    "this run and command": lambda _, patch: patch.setenv("GITHUB_RUN_ID", "2"),
    "the commit": lambda _, patch: patch.setenv("GITHUB_SHA", "abc"),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_after_a_change_everything_runs(suite, monkeypatch, reason):
    attempt(suite, broken="b")
    CHANGES[reason](suite, monkeypatch)
    _, ran, output = attempt(suite)
    assert (ran, reason in output) == ("a b c", True)


def test_another_gpu_runs_everything(suite):
    attempt(suite, broken="b")
    (path,) = suite.receipt_paths()
    path.write_text(path.read_text().replace('"device":""', '"device":"H100"', 1))
    assert attempt(suite)[1] == "a b c"


def test_commands_that_differ_only_in_variables_are_not_paired_up(suite, monkeypatch, in_ci):
    for device in ("cuda", "cpu"):
        monkeypatch.setenv("DEVICE", device)
        assert attempt(suite, broken="b")[1] == "a b c"
    in_ci()
    monkeypatch.setenv("DEVICE", "cuda")
    assert attempt(suite)[1] == "a b c"


@pytest.mark.parametrize("skip", ["pytest.skip('disabled: x')", "pytest.xfail('disabled: x')"])
def test_a_skip_is_not_taken_for_a_listed_one_by_its_text(suite, gpushard, skip):
    suite.write("test_x.py", BROKEN + f"def test_a(): assert not broken('a'); {skip}")
    suite.write("list.txt", "test_x.py::test_other")
    attempt(suite, "--gpushard-disabled=list.txt", broken="a")
    assert attempt(suite, "--gpushard-disabled=list.txt")[0] == 0
    assert list(problems(gpushard)[1]) == ["failed-then-skipped"]
    suite.write("list.txt", "test_x.py::test_a")
    attempt(suite, "--gpushard-disabled=list.txt")
    assert problems(gpushard) == (0, {})
