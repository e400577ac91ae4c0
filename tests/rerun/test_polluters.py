"""A re-run does not hide a polluter: a pass counts only after the tests that it failed after."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.model import Attempt, Header, Receipt
from pytest_gpushard.receipts.reuse import order_suspects
from tests.merge.test_merge import problems

RESUME = "--gpushard-resume"
POLLUTED = """
    import os, time
    STATE = []
    def test_polluter(): STATE.append(1)
    def test_innocent(): pass
    def test_victim():
        if STATE: {}
    def test_flaky(): assert not os.path.exists("outage")
"""


@pytest.fixture(autouse=True)
def next_attempt(monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    attempts = iter("1234")
    return lambda: monkeypatch.setenv("GITHUB_RUN_ATTEMPT", next(attempts))


def names(ids):
    return " ".join(each.partition("::test_")[2] for each in ids)


@pytest.mark.parametrize(
    ("symptom", "options"),
    [
        ("assert 0", ["-n0"]),
        ("assert 0", ["-n1", "--reruns=1"]),
        ("os.abort()", ["-n1"]),
        ("time.sleep(100)", ["--gpushard-timeout=2"]),
    ],
)
def test_a_victim_that_passes_alone_stays_red(suite, gpushard, next_attempt, symptom, options):
    suite.write("test_x.py", POLLUTED.format(symptom))
    for _ in range(2):
        next_attempt()
        suite.ran()
        result = suite.run(RESUME, "--junitxml=own.xml", *options)
        assert result.ret != 0
    assert names(suite.ran()).startswith("victim")
    assert names(suite.replayed()).startswith("polluter innocent victim")
    result.stdout.fnmatch_lines(["*test_victim passes alone, but fails again after 2 other tests*"])
    assert "test_polluter" not in (suite.path / "own.xml").read_text()
    status, found = problems(gpushard)
    assert (status, list(found)) == (1, ["order-dependent"])
    assert "gpushard bisect test_x.py::test_victim" in found["order-dependent"]["cure"]


def test_one_replay_judges_each_failure_of_a_process(suite, gpushard, next_attempt):
    suite.write("test_x.py", POLLUTED.format("assert 0"))
    outage = suite.write("outage", "")
    next_attempt()
    suite.run(RESUME)
    outage.unlink()
    next_attempt()
    suite.run(RESUME)
    assert names(suite.replayed()) == "polluter innocent victim flaky"
    assert problems(gpushard)[1]["order-dependent"]["tests"] == ["test_x.py::test_victim"]


def test_a_flaky_test_is_replayed_once_and_only_after_it_has_passed(suite, gpushard, next_attempt):
    suite.write("test_x.py", POLLUTED.format("pass"))
    outage = suite.write("outage", "")
    next_attempt()
    suite.run(RESUME)
    outage.unlink()
    for replayed in ("polluter innocent victim flaky", ""):
        next_attempt()
        assert (suite.run(RESUME).ret, names(suite.replayed())) == (0, replayed)
    merged = gpushard("merge")
    assert (merged.exit_code, "FLAKY test_x.py::test_flaky" in merged.output) == (0, True)


def test_a_test_that_has_failed_alone_needs_no_replay(suite, gpushard, next_attempt):
    suite.write("test_x.py", POLLUTED.format("pass"))
    outage = suite.write("outage", "")
    for status in (1, 1, 0):
        next_attempt()
        assert suite.run(RESUME).ret == status
        if suite.receipt().resumes:
            outage.unlink(missing_ok=True)
    assert (suite.replayed(), gpushard("merge").exit_code) == ([], 0)


def test_a_pass_whose_job_died_before_the_replay_is_not_reused(suite, gpushard, next_attempt):
    killer = "\n    def test_last(): os.path.exists('kill') and os.kill(os.getpid(), 9)\n"
    suite.write("test_x.py", POLLUTED.format("assert 0") + killer)
    kill = suite.write("kill", "")
    for _ in range(2):
        next_attempt()
        assert suite.run(RESUME, isolated=True).ret == -9
    kill.unlink()
    suite.ran()
    next_attempt()
    assert (suite.run(RESUME, isolated=True).ret, names(suite.ran())) == (1, "victim last")
    assert gpushard("merge").exit_code == 1


@pytest.mark.parametrize(("lack", "status"), [("STATE", 1), ("is_first_try()", 0)])
def test_the_retry_of_a_test_that_ran_out_of_memory_hides_no_leak(suite, gpushard, lack, status):
    suite.write(
        "test_x.py",
        f"""
        import os, pytest
        pytestmark = pytest.mark.xdist_group("g")
        STATE = []
        def is_first_try(): return not os.path.exists("tried") and not os.mkdir("tried")
        def test_leak(): STATE.append(1)
        def test_large():
            if {lack}: raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        """,
    )
    assert (suite.run("--gpushard", "-n2").ret, gpushard("merge").exit_code) == (status, status)
    assert names(suite.replayed()) == "leak large"


def test_maxfail_does_not_part_a_polluter_from_its_victim(suite, next_attempt):
    suite.write("test_x.py", POLLUTED.format("pass") + "\n    def test_late(): assert not STATE")
    outage = suite.write("outage", "")
    next_attempt()
    suite.run(RESUME, "-x")
    outage.unlink()
    next_attempt()
    suite.run(RESUME, "-x").assert_outcomes(passed=4, failed=1)


def test_a_job_that_was_cancelled_in_a_hang_runs_everything(suite, next_attempt, monkeypatch):
    monkeypatch.setattr("pytest_gpushard.runner.receipt._LEAST_HANG_SECONDS", 0.1)
    suite.write("test_x.py", POLLUTED.format("time.sleep(0.2); raise KeyboardInterrupt"))
    for _ in range(2):
        next_attempt()
        result = suite.pytester.runpytest(*suite.arguments(RESUME, "-v"), no_reraise_ctrlc=True)
        assert (result.ret, names(suite.ran())) == (2, "polluter innocent victim")
    assert "test_victim seemed to hang" in result.stdout.str()


def test_a_victim_is_followed_to_the_id_that_it_has_in_the_replay(suite, next_attempt):
    suite.write(
        "test_x.py",
        """
        import os, pytest
        STATE, STEP = [], -1 if "GPUSHARD_CONFIRMING" in os.environ else 1
        def test_polluter(): STATE.append(1)
        @pytest.mark.parametrize("case", [("victim",), ("immune",)][::STEP])
        def test_case(case): assert not STATE or case == ("immune",)
        """,
    )
    for _ in range(2):
        next_attempt()
        assert suite.run(RESUME).ret == 1
    assert len(suite.replayed()) == 3


SUITES_OF_THEIR_OWN = {
    "a lock": (
        "import fcntl\nLOCK = open('gpu.lock', 'w')\n"
        "def pytest_configure(): fcntl.flock(LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "def pytest_unconfigure(): LOCK.close()",
        [],
    ),
    "no cache": ("", ["-pno:cacheprovider", "--strict-config"]),
    "a hard exit": ("def pytest_sessionfinish(exitstatus): os._exit(exitstatus)", []),
}


@pytest.mark.parametrize(
    ("conftest", "options"), SUITES_OF_THEIR_OWN.values(), ids=SUITES_OF_THEIR_OWN
)
def test_the_replay_fails_no_flaky_test(suite, gpushard, next_attempt, conftest, options):
    suite.conftest(conftest)
    suite.write("test_x.py", POLLUTED.format("pass"))
    outage = suite.write("outage", "")
    for _ in range(2):
        next_attempt()
        suite.run(RESUME, *options, isolated=True)
        outage.unlink(missing_ok=True)
    assert (len(suite.replayed()), gpushard("merge").exit_code) == (4, 0)


def test_a_run_that_cannot_be_replayed_reuses_nothing(suite, next_attempt):
    suite.write("test_x.py", POLLUTED.format("assert 0"))
    for _ in range(2):
        next_attempt()
        result = suite.pytester.runpytest(*suite.arguments(RESUME), plugins=[object()])
        result.assert_outcomes(passed=3, failed=1)


@given(st.lists(st.lists(st.sampled_from("abpv"), unique=True), min_size=1, max_size=4))
def test_no_order_clears_a_test_that_always_fails_after_its_polluter(orders):
    receipts = []
    for order in orders:
        fails = "p" in order and "v" in order[order.index("p") :]
        attempts = [Attempt(key, "failed" if key == "v" and fails else "passed") for key in order]
        receipts.append(Receipt(Header("id", 0.0), attempts=attempts))
    has_failed = any(each.failed for receipt in receipts for each in receipt.attempts)
    assert list(order_suspects(receipts)) == ["v"] * has_failed
