"""However pytest ends, it ends soon, names the true cause, and its receipt says so."""

import sys
import time
from pathlib import Path

import pytest

from tests.merge.test_merge import problems
from tests.suite import is_running, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")

IN_TESTS = "import atexit\nif os.getenv('PYTEST_XDIST_WORKER') or not os.getenv('WORKERS'):\n "


@pytest.fixture(params=["-n0", "-n1"])
def workers(request, monkeypatch):
    monkeypatch.delenv("WORKERS", raising=False)
    if request.param != "-n0":
        monkeypatch.setenv("WORKERS", "1")
    return request.param


def output(result):
    return result.stdout.str() + result.stderr.str()


@pytest.mark.parametrize(
    "hook",
    [
        "def pytest_unconfigure(): raise OSError('too late')",
        "def pytest_configure(config): config.add_cleanup(lambda: open('too late'))",
        "def pytest_sessionfinish(): raise OSError('too late')",
        "def pytest_sessionfinish(): pytest.exit('too late', 9)",
    ],
)
def test_an_error_after_the_tests_fails_the_merge(suite, gpushard, workers, hook):
    suite.files(1, 1)
    suite.conftest(IN_TESTS + hook)
    result = suite.run("--gpushard", workers, isolated=True)
    assert result.ret == suite.receipt().closing.exit_status != 0
    assert "too late" in output(result)
    merge = gpushard("merge")
    assert (merge.exit_code != 0, "too late" in merge.output) == (True, True)


@pytest.mark.parametrize(
    "hook",
    ["atexit.register(os.abort)", "def pytest_unconfigure(): os.abort()"],
)
@pytest.mark.usefixtures("no_shortcuts")
def test_a_worker_that_crashes_as_it_exits_fails_the_run(suite, gpushard, monkeypatch, hook):
    monkeypatch.setenv("WORKERS", "1")
    suite.files(1, 1)
    suite.conftest(IN_TESTS + hook)
    assert suite.run("--gpushard", "-n1").ret == 1
    code, found = problems(gpushard)
    assert (code, "SIGABRT" in found["exit-status"]["message"]) == (1, True)


@pytest.mark.parametrize("leave", ["os._exit(0)", "raise SystemExit(0)"])
def test_leaving_by_hand_after_the_session_is_no_crash(suite, gpushard, workers, leave):
    suite.files(1, 1)
    suite.conftest(f"def pytest_unconfigure(): {leave}")
    assert suite.run("--gpushard", workers, isolated=True).ret == 0
    assert problems(gpushard) == (0, {})


@pytest.mark.parametrize("hook", ["runtest_protocol", "collection_modifyitems", "configure"])
def test_an_error_in_a_workers_hook_is_shown_alone(suite, gpushard, monkeypatch, hook):
    monkeypatch.setenv("WORKERS", "1")
    suite.files(1, 2)
    suite.conftest(IN_TESTS + f"def pytest_{hook}(): raise OSError('my hook broke')")
    result = suite.run("--gpushard", "-n2")
    assert result.ret == pytest.ExitCode.INTERNAL_ERROR
    result.stdout.fnmatch_lines([f"INTERNALERROR>*in pytest_{hook}", "*OSError: my hook broke"])
    assert "gpushard" not in result.stdout.str().partition("INTERNALERROR")[2].replace(
        "pytest-", ""
    )
    assert "my hook broke" in problems(gpushard)[1]["incomplete-shard"]["message"]


def test_a_conftest_that_fails_only_in_a_worker(suite, monkeypatch):
    monkeypatch.setenv("WORKERS", "1")
    suite.files(1, 1)
    suite.conftest(IN_TESTS + "raise OSError('no such device')")
    result = suite.run("--gpushard", "-n1")
    assert (result.ret, "no such device" in output(result)) == (3, True)


@pytest.mark.parametrize("argument", ["nowhere", "test_0.py::nothing", "-m=and and"])
def test_a_usage_error_under_workers_is_only_that(suite, argument):
    suite.files(1, 1)
    result = suite.run("--gpushard", "-n2", argument)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "ERROR: " in output(result)
    assert "gpushard: worker" not in output(result)


@pytest.mark.parametrize(("code", "status"), [(None, 2), (42, 42), (3, 3), (0, 1)])
def test_pytest_exit_keeps_its_reason_and_code(suite, gpushard, workers, code, status):
    suite.write("test_a.py", f"import pytest\ndef test(): pytest.exit('no licence', {code})")
    result = suite.run("--gpushard", workers)
    assert (result.ret, "no licence" in output(result)) == (status, True)
    assert "crashed" not in output(result)
    assert "pytest.exit: no licence" in problems(gpushard)[1]["incomplete-shard"]["message"]


HANGS = """
import pathlib, signal, time

def wait():
    {prepare}
    pathlib.Path("started").touch(); time.sleep(60)

def test_hangs(): wait()
def test_waits(): pass
"""
STACK = "test_a.py:5 in wait, called from test_a.py:7 in test_hangs."


@pytest.mark.parametrize(
    ("workers", "prepare", "least_seconds", "kind"),
    [
        ("-n0", "pass", 0, "hung-test"),
        ("-n1", "pass", 0, "hung-test"),
        ("-n1", "signal.signal(signal.SIGINT, signal.SIG_IGN)", 0, "hung-test"),
        ("-n0", "pass", 600, "stopped-test"),
    ],
)
def test_the_merge_shows_where_a_cancelled_test_was(
    suite, gpushard, workers, prepare, least_seconds, kind
):
    suite.write("test_a.py", HANGS.format(prepare=prepare).lstrip())
    suite.conftest(
        f"""
        from pytest_gpushard.runner import receipt
        receipt._LEAST_HANG_SECONDS = {least_seconds}
        """
    )
    with suite.start("--gpushard", workers) as process:
        wait_for((suite.path / "started").exists)
        time.sleep(0.3)  # The controller hears of the test's start a moment later.
        process.terminate()
        process.communicate()
    status, found = problems(gpushard)
    assert (status, found[kind]["tests"]) == (3, ["test_a.py::test_hangs"])
    assert found[kind]["message"].endswith(STACK)
    assert found["incomplete-shard"]["tests"] == ["test_a.py::test_waits"]


def test_the_merge_names_the_test_of_a_killed_runs_worker(suite, gpushard):
    suite.write("test_a.py", HANGS.format(prepare="pass").lstrip())
    runs = suite.path / ".gpushard" / "runs"
    with suite.start("--gpushard", "--gpushard-heartbeat=0.2", "-n1") as process:
        wait_for((suite.path / "started").exists)
        wait_for(lambda: any('"running"' in each.read_text() for each in runs.glob("*.jsonl")))
        process.kill()
    assert problems(gpushard)[1]["hung-test"]["tests"] == ["test_a.py::test_hangs"]


def test_the_merge_shows_where_a_killed_run_hung(suite, gpushard):
    suite.write("test_a.py", HANGS.format(prepare="pass").lstrip())
    runs = suite.path / ".gpushard" / "runs"
    with suite.start("--gpushard", "--gpushard-heartbeat=0.2") as process:
        wait_for((suite.path / "started").exists)
        wait_for(lambda: any("in wait" in each.read_text() for each in runs.glob("*.jsonl")))
        process.kill()
    assert problems(gpushard)[1]["hung-test"]["message"].endswith(STACK)


@pytest.mark.parametrize("fault", ["time.sleep(60)", "os.abort()"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_another_plugins_wrapper_is_part_of_the_test(suite, fault, when):
    suite.files(1, 2)
    suite.conftest(
        f"""
        def maybe(item, when):
            if (item.name, when) == ("test_0", "{when}") and not os.path.exists("seen"):
                open("seen", "w").close()
                {fault}
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_protocol(item):
            maybe(item, "before")
            result = yield
            maybe(item, "after")
            return result
        """
    )
    result = suite.run("--gpushard-timeout=1.5", "--reruns=1")
    assert result.parseoutcomes() == {"passed": 2, "rerun": 1}


STRAYS = """
import os, subprocess, time
def test_1():
    # One loses its parent and its variables, and one holds the worker's pipes.
    subprocess.run("/bin/sleep 600 & echo $! > pids", shell=True, env={{}}, start_new_session=True)
    if not (child := os.fork()):
        os.setsid()
        time.sleep(600)
    open("pids", "a").write(f"{{child}} ")
    {end}
def test_2():
    assert {spared} == all(os.path.exists(f"/proc/{{pid}}") for pid in open("pids").read().split())
"""


@pytest.mark.parametrize(
    ("end", "spared"), [("os.abort()", False), ("time.sleep(600)", False), ("pass", True)]
)
def test_no_child_outlives_its_dead_worker_or_the_run(suite, end, spared):
    suite.write("test_a.py", STRAYS.format(end=end, spared=spared))
    result = suite.run("--gpushard-timeout=2", "--gpushard-serial=*::test_2")
    result.assert_outcomes(passed=1 + spared, failed=1 - spared)
    assert not any(map(is_running, Path("pids").read_text().split()))


def test_no_child_outlives_a_killed_controller(suite):
    suite.write("test_a.py", STRAYS.format(end="time.sleep(600)", spared=False))
    pids = suite.write("pids", "")
    with suite.start("--gpushard", "-n1") as process:
        wait_for(lambda: len(pids.read_text().split()) == 2)
        process.kill()
    wait_for(lambda: not any(map(is_running, pids.read_text().split())), seconds=10)


def test_a_worker_that_reads_no_commands_does_not_block_the_controller(suite):
    suite.write("test_a.py", "import ctypes\ndef test_stuck(): ctypes.PyDLL(None).sleep(600)")
    suite.conftest(
        """
        def pytest_testnodeready(node):
            send = node.sendcommand
            def flood(name, **arguments):
                send(name, **arguments)
                time.sleep(0.5)
                send("noise", text="x" * (1 << 20))
            node.sendcommand = flood
        """
    )
    suite.run("--gpushard-timeout=2", isolated=True).assert_outcomes(failed=1)


def test_a_worker_that_hangs_in_its_last_clean_up_is_killed(suite, monkeypatch):
    monkeypatch.setattr("pytest_gpushard.runner.core.faults._LEAST_SECONDS", 1)
    suite.files(1, 1)
    suite.conftest(
        "def pytest_unconfigure(config): time.sleep(600 * hasattr(config, 'workerinput'))"
    )
    result = suite.run("--gpushard", "-n1")
    assert (result.ret, "the time for leaving" in output(result)) == (1, True)


def test_the_supervisor_is_out_of_a_suites_sight(suite):
    suite.conftest(
        "import signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "os.environ.setdefault('CONTROLLER', str(os.getpid()))"
    )
    suite.write(
        "test_a.py", "import os\ndef test(): assert str(os.getppid()) == os.getenv('CONTROLLER')"
    )
    result = suite.run("--gpushard", "-n1", isolated=True)
    assert (result.ret, "warning" in output(result)) == (0, False)


def test_a_message_that_xdist_cannot_read_ends_the_run(suite, gpushard):
    suite.conftest(
        """
        def pytest_configure_node(node):
            send = node.putevent
            def put(event):
                if event[0] == "warning_recorded":
                    raise ValueError("unreadable")
                send(event)
            node.putevent = put
        """
    )
    suite.write(
        "test_a.py", "import warnings\ndef test_1(): warnings.warn('x')\ndef test_2(): pass"
    )
    result = suite.run("--gpushard", "-n1", isolated=True)
    assert result.ret == pytest.ExitCode.INTERNAL_ERROR
    assert "ValueError: unreadable" in output(result)
    assert "KeyError" not in output(result)
    assert gpushard("merge").exit_code == 3


def test_a_worker_does_not_wait_for_inductors_compilers(suite):
    suite.write(
        "test_a.py",
        """
        import atexit, pathlib, subprocess, sys, types

        def test():
            process = subprocess.Popen(["sleep", "60"])
            pools = types.SimpleNamespace(_pool_set=[types.SimpleNamespace(process=process)])
            sys.modules["torch._inductor.async_compile"] = pools
            atexit.register(lambda: pathlib.Path("status").write_text(str(process.wait(300))))
        """,
    )
    suite.run("--gpushard", "-n1", isolated=True).assert_outcomes(passed=1)
    assert (suite.path / "status").read_text() == "-9"
