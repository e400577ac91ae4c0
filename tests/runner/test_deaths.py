"""The merge hears of a death of the main process, which no controller watches."""

import pytest

from tests.merge.test_merge import problems
from tests.suite import wait_for

HEAD = "import atexit, ctypes, os, threading, time\nlibc = ctypes.CDLL(None)\n"
BAD_EXITS = {
    "handler": "atexit.register(os.abort)",
    "status": "atexit.register(os._exit, 3)",
    "teardown": "global keep; keep = type('T', (), {'__del__': staticmethod(os.abort)})()",
    "destructor": "getattr(libc, '__cxa_atexit')(libc.abort, None, None)",
}


@pytest.mark.parametrize("statement", BAD_EXITS.values(), ids=BAD_EXITS)
@pytest.mark.usefixtures("no_shortcuts")
def test_a_crash_as_python_exits_fails_the_merge_and_is_not_resumed(suite, gpushard, statement):
    suite.write("test_a.py", f"{HEAD}def test_a(): {statement}")
    assert suite.run("--shard=1/1", isolated=True).ret != 0
    status, found = problems(gpushard)
    assert (status, list(found)) == (1, ["exit-status"])
    assert suite.run("--shard=1/1", "--gpushard-resume", isolated=True).ret != 0


def test_a_crash_of_the_controller_as_it_exits_fails_the_merge(suite, gpushard):
    suite.files(1, 1)
    suite.conftest(HEAD + "'PYTEST_XDIST_WORKER' in os.environ or atexit.register(os.abort)")
    assert suite.run("--shard=1/1", "-n1", isolated=True).ret != 0
    assert gpushard("merge").exit_code == 1


def test_a_job_that_is_killed_as_it_waits_for_a_thread_fails_the_merge(suite, gpushard):
    thread = "threading.Thread(target=time.sleep, args=[100]).start()"
    suite.write("test_a.py", f"{HEAD}def test_a(): {thread}")
    with suite.start("--shard=1/1") as process:
        wait_for(lambda: any("exiting" in p.read_text() for p in suite.path.glob(".gpu*/runs/*")))
        process.kill()
    assert gpushard("merge").exit_code == 1


@pytest.mark.parametrize(
    "conftest", ["atexit.register(os._exit, 0)", "atexit.register(lambda: os._exit(0))"]
)
def test_a_suite_may_skip_pythons_teardown(suite, gpushard, conftest):
    suite.files(1, 1)
    suite.conftest(HEAD + conftest)
    assert (suite.run("--shard=1/1", isolated=True).ret, gpushard("merge").exit_code) == (0, 0)


@pytest.mark.usefixtures("no_shortcuts")  # It waits for every child.
def test_the_children_of_a_test_may_die_as_they_like(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import multiprocessing, os, pickle, pytest
        def test_no_child_of_ours(): pytest.raises(ChildProcessError, os.wait)
        def test_pickle(): assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        @pytest.mark.parametrize("end", [os.abort, lambda: os._exit(1), int])
        def test_child(end):
            child = multiprocessing.get_context("fork").Process(target=end)
            child.start()
            child.join()
        """,
    )
    assert (suite.run("--shard=1/1", isolated=True).ret, gpushard("merge").exit_code) == (0, 0)


@pytest.mark.parametrize("fatal_try", [1, 2])
def test_a_death_in_a_try_without_workers_is_a_failed_try(suite, gpushard, monkeypatch, fatal_try):
    suite.durations(dict.fromkeys(suite.files(1, 8), 1))
    source = f"TRIES = []\ndef test_new():\n    TRIES.append(1)\n    if len(TRIES) == {fatal_try}"
    suite.write("test_new.py", f"{HEAD}{source} and os.path.exists('x'): os.kill(os.getpid(), 9)")
    arguments = "--shard=1/1", "--gpushard-repeat-new=3", "-n0"
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    unlucky = suite.write("x", "")
    assert suite.run(*arguments, isolated=True).ret == -9
    unlucky.unlink()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert suite.run(*arguments).ret == 0
    assert list(problems(gpushard)[1]) == ["failed-try"]
