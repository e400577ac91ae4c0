"""Real shards draw from a queue on a real server."""

import json
import os
import shutil
import signal
import sys
import time
from collections import Counter
from xml.etree import ElementTree

import pytest

from pytest_gpushard.receipts import read_receipt
from tests.live_queue.conftest import GATE, SHORT_LEASE
from tests.schemas import validate
from tests.suite import wait_for
from tests.test_docs import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals")

STUCK = """
    import os
    def test_first(): pass
    def test_stuck(gate): assert "BREAK" not in os.environ
    def test_last(): pass
"""


def read(path):
    return read_receipt(path, print)


def names(ids):
    return [each.rpartition("::")[2] for each in ids]


def write_stuck_suite(suite):
    """Shard 2's first claim holds all of test_a.py, and shard 1 has the far longer test_b.py."""
    suite.write("test_a.py", STUCK)
    suite.write("test_b.py", "def test_b(): pass")
    short = {f"test_a.py::test_{name}": 1 for name in ("first", "stuck", "last")}
    suite.durations(short | {"test_b.py::test_b": 100})


def test_a_shard_starts_with_its_own_files_and_a_late_one_runs_nothing(shards, suite):
    tests = suite.files(4, 3)
    suite.write(
        "test_0.py",
        """
        import pathlib, pytest
        @pytest.fixture(scope="module", autouse=True)
        def costly():
            with open("setups.log", "a") as log: log.write("x")
        def test_0(): pass
        def test_1(): pass
        def test_2(): pass
        """,
    )
    suite.durations(dict.fromkeys(tests, 1))
    planned = suite.run("--shard=2/2", "--collect-only", "-q").stdout.lines
    planned = [line for line in planned if "::" in line]

    first = shards.run(2)
    first.assert_outcomes(passed=12)
    first.stdout.fnmatch_lines(
        [
            "gpushard: shard 2/2 has 12 tests in 4 files in a shared queue, and starts with 6 *",
            "*12 tests from the queue: 6 planned for this shard, 6 taken from other shards",
        ]
    )
    ran = suite.ran()
    assert (ran[:6], sorted(ran)) == (planned, tests)
    assert (suite.path / "setups.log").read_text() == "x", "one claim must go on from the last"
    assert "Not proved: that nothing failed on shard 1" in shards.merge().output

    late = shards.run(1)
    assert (late.ret, suite.ran()) == (0, [])
    assert "ran no test, since other shards" in late.stdout.str()
    merged = shards.merge("--update-timings")
    assert merged.output.endswith("passed: 12 tests ran exactly once\n")
    assert "gpushard-timings.json: " in merged.output

    client = shards.server.client()
    assert all(0 < client.ttl(key) <= 7 * 24 * 3600 for key in client.scan_iter())
    schema = json.loads((ROOT / "data/schemas/receipt.schema.json").read_text())
    records = list(map(json.loads, suite.receipt_paths()[0].read_text().splitlines()))
    assert records[0]["version"] == 2, "an older merge must refuse this receipt"
    for record in records:
        validate(record, schema)

    suite.receipt_paths()[0].unlink()
    status, group = shards.verdict()
    assert (status, sorted(group["problems"][0]["tests"])) == (3, tests)


def test_phases_groups_crashes_and_retries_work_as_without_a_queue(shards, suite):
    suite.write(
        "test_a.py",
        """
        import os, pathlib, pytest

        def once(name):
            is_first = not os.path.exists(name)
            pathlib.Path(name).touch()
            return is_first

        @pytest.mark.gpu_regression
        def test_speed(): pass
        @pytest.mark.serial
        def test_alone(): pass
        def test_crash():
            if once("crashed"): os._exit(1)
        def test_flaky(): assert not once("failed")
        @pytest.mark.xdist_group("g")
        def test_one(): pass
        def test_between(): pass
        @pytest.mark.xdist_group("g")
        def test_two(): pass
        def test_listed(): assert False
        """,
    )
    suite.write("list.json", '{"version": 1, "tests": [{"test": "test_a.py::test_listed"}]}')
    result = shards.run(1, "-n2", "--reruns=1", "--gpushard-disabled=list.json")
    result.assert_outcomes(passed=7, skipped=1)
    spans = suite.spans()
    assert spans["test_one"].pid == spans["test_two"].pid
    for alone in map(spans.get, ("test_alone", "test_speed")):
        others = [each for each in spans.values() if each is not alone]
        assert all(e.pid != alone.pid and not alone.start < e.end < alone.end for e in others)
    status, group = shards.verdict()
    flaky = sorted(names(each["test"] for each in group["flaky"]))
    assert (status, flaky) == (0, ["test_crash", "test_flaky"])


def test_a_killed_shards_tests_go_to_the_others(shards, suite):
    """It has the real lease, and the survivor runs out of work just after the death."""
    write_stuck_suite(suite)
    suite.write("test_b.py", "def test_b(gate): pass")
    survivor = shards.start_until(1, "test_b")
    victim = shards.start_until(2, "test_stuck")
    shards.wait_until_told(1)
    os.killpg(victim.pid, signal.SIGKILL)
    shards.let_go("test_b")
    assert survivor.wait(60) == 0
    ran = Counter(names(suite.ran()))
    assert ran == {"test_b": 1, "test_first": 1, "test_stuck": 2, "test_last": 1}
    merged = shards.merge("--junit=report.xml", "--html=report.html")
    assert merged.exit_code == 0
    assert "shard 2/2: 1 test in" in merged.output
    assert merged.output.endswith("passed: 4 tests ran, some perhaps more than once\n")
    cases = ElementTree.parse(suite.path / "report.xml").findall(".//testcase")
    assert [len(case) for case in cases] == [0, 0, 0, 0]


def test_a_stuck_test_keeps_its_lease_and_nobody_waits_for_it(shards, suite, monkeypatch):
    write_stuck_suite(suite)
    suite.conftest(GATE + SHORT_LEASE)
    stuck = shards.start_until(2, "test_stuck")
    os.kill(int((suite.path / "test_stuck.waits").read_text()), signal.SIGSTOP)
    client = shards.server.client()
    (beats,) = client.keys("*:beats")
    ((_, began),) = client.zrange(beats, 0, 0, withscores=True)
    wait_for(lambda: client.zrange(beats, 0, 0, withscores=True)[0][1] > began + 2000)
    with suite.start(*shards.arguments(1)) as other:
        assert other.wait(60) == 0
    assert names(suite.ran()) == ["test_first", "test_stuck", "test_b"]

    stuck.terminate()  # It then hands its tests back at once.
    assert stuck.wait(60) == 2
    assert client.keys("*:leases") == []
    assert shards.verdict()[0] == 3
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert shards.run(2).ret == 0
    assert names(suite.ran()) == ["test_stuck", "test_last"]
    assert shards.verdict()[0] == 0


def test_a_failure_counts_in_either_run_of_a_test_until_its_job_is_run_again(
    shards, suite, monkeypatch
):
    write_stuck_suite(suite)
    suite.conftest(GATE + SHORT_LEASE)
    with monkeypatch.context() as patch:
        patch.setenv("BREAK", "1")
        paused = shards.start_until(2, "test_stuck")
    shards.wait_until_told(1)
    paused.send_signal(signal.SIGSTOP)
    with suite.start(*shards.arguments(1)) as other:
        assert other.wait(60) == 0
    paused.send_signal(signal.SIGCONT)
    os.set_blocking(paused.stdout.fileno(), False)
    wait_for(lambda: b"silent for too long" in paused.stdout.buffer.readline())
    time.sleep(0.5)  # The worker hears of it just after the user does.
    shards.let_go("test_stuck")
    assert paused.wait(60) == 1
    assert Counter(names(suite.ran()))["test_last"] == 1, "it must drop what it had not begun"
    status, group = shards.verdict()
    assert (status, group["ran_twice"], group["ran"]) == (1, ["test_a.py::test_stuck"], 4)
    assert "RAN TWICE test_a.py::test_stuck" in shards.merge().output

    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    again = shards.run(2)
    assert (again.ret, names(suite.ran())) == (0, ["test_first", "test_stuck"])
    assert "repeats its earlier tests: the variable BREAK has changed" in again.stdout.str()
    assert shards.merge().output.endswith("passed: 4 tests ran, 2 of them more than once\n")


POLLUTED = """
    import os
    def test_innocent(): pass
    def test_polluter(): os.environ["POLLUTED"] = "1"
    def test_victim(): assert "POLLUTED" not in os.environ
"""


def test_a_re_run_takes_its_failures_but_hides_no_polluter_and_bisect_finds_that(
    shards, suite, gpushard, monkeypatch
):
    suite.write("test_a.py", POLLUTED)
    suite.durations({"test_a.py::test_innocent": 1})
    suite.write("pytest.ini", f"[pytest]\naddopts = {' '.join(suite.arguments())}")
    monkeypatch.setenv("GPUSHARD_QUEUE", shards.server.url)
    shards.run(1, "--gpushard-dir=first").assert_outcomes(passed=2, failed=1)
    (receipt,) = suite.path.glob("first/runs/*")
    suite.run(f"--gpushard-replay={receipt}", isolated=True).assert_outcomes(passed=2, failed=1)
    found = json.loads(gpushard("bisect", "test_a.py::test_victim", receipt, "--json").stdout)
    assert found["polluters"] == ["test_a.py::test_polluter"]

    suite.ran()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert shards.run(1, "--gpushard-dir=first").ret == 1
    assert (names(suite.ran()), len(suite.replayed())) == (["test_victim"], 3)
    merged = shards.merge("first")
    assert (merged.exit_code, "only without them" in merged.output) == (1, True)
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "3")  # With no receipt at hand, it reuses nothing.
    shards.run(1, "--gpushard-dir=third").assert_outcomes(passed=2, failed=1)


def test_a_re_run_reuses_only_what_has_the_same_inputs(shards, suite, monkeypatch):
    suite.write(
        "test_a.py",
        """
        import os
        def test_flaky(): assert not os.path.exists("outage")
        def test_data(): assert open("data.txt").read() == "good"
        """,
    )
    suite.write("data.txt", "good")
    outage = suite.write("outage", "")
    assert shards.run(1).ret == 1
    outage.unlink()
    suite.ran()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert (shards.run(1).ret, names(suite.ran()), shards.verdict()[0]) == (0, ["test_flaky"], 0)
    suite.write("data.txt", "bad")
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "3")
    shards.run(1).assert_outcomes(passed=1, failed=1)
    assert shards.verdict()[0] == 1


def test_the_same_command_twice_in_one_job_gets_two_queues(shards, suite):
    suite.files(1, 2)
    for _ in range(2):
        shards.run(1).assert_outcomes(passed=2)
    assert len({each.plan.queue for each in map(read, suite.receipt_paths())}) == 2


ENDINGS = {
    "crash": ("not hasattr(session.config, 'workerinput')", "os.kill(os.getpid(), 9)"),
    "hang": ("hasattr(session.config, 'workerinput')", "open('hangs', 'w'); time.sleep(100)"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_death_after_the_last_test_is_no_preemption(shards, suite, ending):
    suite.files(1, 2)
    suite.conftest("def pytest_sessionfinish(session):\n    if {}: {}".format(*ENDINGS[ending]))
    with suite.start(*shards.arguments(1)) as process:
        if ending == "hang":
            wait_for((suite.path / "hangs").exists)
            process.terminate()
        process.communicate(timeout=60)
    status, group = shards.verdict()
    assert (status, "after its last test" in group["problems"][0]["message"]) == (1, True)


@pytest.mark.parametrize("key", ["*:open", "*:leases", "*:log:*", "*[0-9a-f]:2"])
def test_a_queue_that_has_lost_a_key_is_opened_anew(shards, suite, monkeypatch, key):
    write_stuck_suite(suite)
    process = shards.start_until(2, "test_stuck")
    shards.wait_until_told(1)
    client = shards.server.client()
    assert client.delete(*client.keys(key)) == 1
    process.terminate()
    process.wait(60)
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    shards.run(2).assert_outcomes(passed=4)
    assert shards.verdict()[0] == 0


def test_a_re_run_repeats_the_tests_of_a_receipt_that_was_lost(shards, suite, monkeypatch):
    write_stuck_suite(suite)
    suite.conftest(GATE + SHORT_LEASE)
    victim = shards.start_until(2, "test_stuck")
    shards.wait_until_told(1)
    os.killpg(victim.pid, signal.SIGKILL)
    shutil.rmtree(suite.path / ".gpushard")
    suite.ran()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    with suite.start(*shards.arguments(2)) as again:
        assert again.wait(60) == 0
    assert sorted(names(suite.ran())) == ["test_b", "test_first", "test_last", "test_stuck"]
    assert shards.verdict()[0] == 0


def test_a_failed_teardown_stays_red_until_all_its_tests_have_run_again(shards, suite, monkeypatch):
    suite.files(1, 2)
    suite.conftest("""
        @pytest.fixture(scope="session", autouse=True)
        def shared():
            yield
            assert os.environ["GITHUB_RUN_ATTEMPT"] == "2"
    """)
    assert shards.run(1).ret == 1
    status, group = shards.verdict()
    assert (status, group["problems"]) == (1, [])  # As in pytest, it is the last test's error.
    suite.ran()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert (shards.run(1).ret, len(suite.ran()), shards.verdict()[0]) == (0, 2, 0)


def test_a_server_that_loses_the_queue_gives_an_error_and_no_false_green(shards, suite):
    write_stuck_suite(suite)
    process = shards.start_until(2, "test_stuck")
    shards.server.restart()
    shards.let_go("test_stuck")
    assert "has lost the queue" in process.communicate(timeout=60)[0]
    assert process.returncode == 2
    status, group = shards.verdict()
    assert (status, group["problems"][0]["tests"]) == (3, ["test_b.py::test_b"])

    shards.run(1).assert_outcomes(passed=4)  # It opens a new queue.
    status, group = shards.verdict()
    assert (status, len(group["ran_twice"])) == (0, 3)


def test_a_shard_with_other_tests_is_refused(shards, suite):
    suite.files(1, 2)
    assert shards.run(1).ret == 0
    suite.ran()
    suite.files(1, 3)
    refused = shards.run(2)
    assert (refused.ret, suite.ran()) == (2, [])
    assert "opened the queue: it has test_0.py::test_2" in refused.stdout.str()
    status, group = shards.verdict()
    assert (status, group["problems"][0]["kind"]) == (3, "other-tests")


def test_a_shard_with_a_broken_import_leaves_the_queue_to_the_others(shards, suite, monkeypatch):
    suite.files(1, 2)
    suite.write("test_b.py", "import os\nos.environ['PRESENT']\ndef test_b(): pass")
    assert (shards.run(1).ret, suite.ran()) == (2, [])
    monkeypatch.setenv("PRESENT", "1")
    shards.run(2).assert_outcomes(passed=3)
    assert shards.verdict()[0] == 1


def test_each_value_runs_once_where_ids_name_only_positions(shards, suite, monkeypatch):
    suite.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.mark.parametrize("case", [(each,) for each in os.environ["ORDER"]])
        def test_value(case):
            with open("values.log", "a") as log: log.write(case[0])
            assert case != ("a",)
        """,
    )
    for shard, order in ((1, "abcdef"), (2, "fedcba")):
        monkeypatch.setenv("ORDER", order)
        shards.run(shard, *(["-x"] if shard == 1 else []))
    assert sorted((suite.path / "values.log").read_text()) == list("abcdef")
    status, group = shards.verdict()
    assert (status, group["problems"], group["ran"]) == (1, [], 6)
    assert all(shard["tests"] for shard in group["shards"])


def test_other_commands_and_edited_code_get_queues_of_their_own(shards, suite, monkeypatch):
    suite.files(1, 1)
    suite.conftest("def pytest_addoption(parser): parser.addoption('--device')")
    for device in ("cuda", "cpu"):
        shards.run(1, f"--device={device}").assert_outcomes(passed=1)
    monkeypatch.delenv("GITHUB_RUN_ID")
    shards.run(1).assert_outcomes(passed=1)
    suite.write("test_0.py", "import os\ndef test_new(): assert 'BREAK' not in os.environ")
    shards.run(1).assert_outcomes(passed=1)
    monkeypatch.setenv("BREAK", "1")  # Outside CI, no verdict is reused.
    shards.run(1).assert_outcomes(failed=1)


def test_a_run_that_is_no_shard_ignores_the_queue(suite):
    suite.files(1, 1)
    result = suite.run("--gpushard-queue=redis://127.0.0.1:1")
    result.assert_outcomes(passed=1)
    assert "the queue is not used" in result.stdout.str()


def test_tests_with_other_needs_come_from_the_queue_round_by_round(
    shards, suite, machine, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    suite.write(
        "test_a.py",
        """
        import os, pytest
        marks = {4: pytest.mark.serial, 2: pytest.mark.gpus(2), 1: pytest.mark.gpus(1)}
        @pytest.mark.parametrize("gpus", [pytest.param(n, marks=marks[n]) for n in (2, 1, 4) * 2])
        def test(gpus): assert len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) == gpus
        """,
    )
    shards.run(1).assert_outcomes(passed=6)
    assert {attempt.phase for attempt in suite.receipt().attempts} == {"serial"}
