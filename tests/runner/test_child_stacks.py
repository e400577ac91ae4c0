"""A timeout shows where the test's child processes are, and until then they notice nothing."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")

RANKS = """
import ctypes, os, subprocess, sys

def all_reduce():
    open(f"ready-{os.getpid()}", "w").close()
    ctypes.PyDLL(None).sleep(600)

if __name__ == "__main__" and "RANK" in os.environ:
    all_reduce()
elif __name__ == "__main__":  # As torchrun does, give each rank a session of its own.
    command = [sys.executable, __file__]
    for rank in "01":
        last = subprocess.Popen(command, env={**os.environ, "RANK": rank}, start_new_session=True)
    last.wait()
"""
TESTS = """
import glob, multiprocessing, os, subprocess, sys, time
import pytest, ranks

LOOK = "import sys; print(sys.path, getattr(sys.modules.get('sitecustomize'), '__file__', None))"
def look():
    child = subprocess.run([sys.executable, "-c", LOOK], capture_output=True)
    return child.stdout, child.stderr
BEFORE = look()

def forked(): ranks.all_reduce()

@pytest.fixture
def children():
    multiprocessing.get_context("fork").Process(target=forked).start()
    multiprocessing.get_context("spawn").Process(target=ranks.all_reduce).start()
    subprocess.Popen([sys.executable, "ranks.py", "--token=hunter2hunter2"])
    subprocess.Popen(["sleep", "600"])

@pytest.mark.timeout(60)
def test_children_are_as_ever(children):
    assert look() == BEFORE
    while len(glob.glob("ready-*")) < 4:
        time.sleep(0.01)

def test_hangs():
    multiprocessing.active_children()[0].join()
"""


@pytest.mark.usefixtures("no_shortcuts")  # It tells a fork by its command line.
def test_a_timeout_shows_the_stacks_of_all_children(suite):
    suite.write("ranks.py", RANKS)
    suite.write("test_a.py", TESTS)
    result = suite.run("--gpushard-timeout=0.5")
    result.assert_outcomes(passed=1, failed=1)
    details = suite.receipt().attempts[-1].details
    for lines in (
        ["worker gw0 hung*", "*in test_hangs", "Child process *"],
        ["Child process *: forked by the worker", "*", "*in all_reduce", "*in forked"],
        ["Child process *spawn_main*", "*", "*in all_reduce"],
        ["Child process *ranks.py '--token=*'", "*", "*in _try_wait"],
        ["Child process *, rank 0: *ranks.py", "Child process *, rank 1: *", "*", "*in all_reduce"],
        ["Child process *: sleep 600", "No stack: *"],
    ):
        result.stdout.fnmatch_lines(lines)
        pytest.LineMatcher(details.splitlines()).fnmatch_lines(lines)
    assert "hunter2" not in result.stdout.str()
