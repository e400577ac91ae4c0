"""Phases, what stays together, and who takes over what."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.runner.core.balance import assign, take_over
from pytest_gpushard.work import Unit

SLEEPERS = """
import time, pytest
@pytest.mark.parametrize("n", range({count}))
def test_{name}(n): time.sleep({seconds})
"""


def sleepers(suite, name, count, seconds=0.02, file=None):
    suite.write(file or f"test_{name}.py", SLEEPERS.format(name=name, count=count, seconds=seconds))


def pids(spans, prefix):
    return {span.pid for name, span in spans.items() if name.startswith(prefix)}


def test_serial_tests_overlap_nothing_and_get_a_fresh_process(suite, gpushard):
    sleepers(suite, "parallel", 20)
    sleepers(suite, "globbed", 1, file="runtime/test_cache.py")
    suite.conftest("def pytest_configure(): open('pids', 'a').write(f'{os.getpid()} ')")
    suite.write(
        "test_0.py",
        """
        import os, pytest
        @pytest.mark.serial
        def test_marked():
            controller, *parallel, own = map(int, open("pids").read().split())
            assert len(parallel) == 3 and own == os.getpid()
            assert not any(os.path.exists(f"/proc/{pid}") for pid in parallel)
        """,
    )
    result = suite.run("-n3", "--gpushard-serial=runtime/**", "--junitxml=out.xml")
    result.assert_outcomes(passed=22)
    spans = suite.spans()
    last_parallel = max(span.end for name, span in spans.items() if "parallel" in name)
    assert last_parallel < min(spans["test_marked"].start, spans["test_globbed[0]"].start)
    assert (suite.path / "out.xml").read_text().count("<testcase") == 22
    assert [attempt.phase for attempt in suite.receipt().attempts][-3:] == [
        "parallel",
        "serial",
        "serial",
    ]
    assert gpushard("merge").exit_code == 0


def test_without_xdist_serial_tests_run_last(suite):
    suite.write(
        "test_a.py", "import pytest\n@pytest.mark.serial\ndef test_1(): pass\ndef test_2(): pass"
    )
    suite.run("--gpushard", "--strict-markers")
    assert suite.ran() == ["test_a.py::test_2", "test_a.py::test_1"]


def test_tests_kept_together_follow_their_serial_member(suite):
    suite.write(
        "test_a.py",
        "import pytest\nclass TestA:\n @pytest.mark.serial\n def test_1(self): pass\n"
        " def test_2(self): pass\ndef test_3(): pass",
    )
    suite.run("--gpushard-together=*::TestA")
    assert [test[-1] for test in suite.ran()] == ["3", "1", "2"]


def test_shards_are_balanced_over_both_phases(suite):
    tests = suite.files(5, 1)
    files = {test.partition("::")[0]: {"tests": {"test_0": 10}} for test in tests}
    suite.write(
        "gpushard-timings.json",
        json.dumps({"version": 1, "configs": {"default": {"workers": 4, "files": files}}}),
    )
    assert [tests[0]] in suite.shards(2, "--gpushard-serial=test_0.py")


def test_the_longest_tests_start_first(suite):
    tests = suite.files(1, 12)
    suite.durations(dict.fromkeys(tests, 0.01) | {tests[10]: 5, tests[11]: 5})
    suite.run("--gpushard", "-n2")
    firsts = {}
    for attempt in suite.receipt().attempts:
        firsts.setdefault(attempt.worker, attempt.key)
    assert set(firsts.values()) == set(tests[10:])


def test_an_idle_worker_takes_over_from_a_stuck_one(suite):
    suite.write(
        "test_a.py",
        """
        import os, time, pytest
        @pytest.fixture(scope="module", autouse=True)
        def shared(): pass
        def test_stuck():
            deadline = time.monotonic() + 30
            while len(open("ran.log").readlines()) < 9:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        @pytest.mark.parametrize("n", range(3))
        def test_behind(n): pass
        """,
    )
    sleepers(suite, "quick", 4, seconds=0)
    suite.write("test_z.py", "def test_last(): pass")
    suite.run("--gpushard", "-n2").assert_outcomes(passed=9)


def test_a_worker_starts_again_for_tests_that_wait_behind_a_stuck_one(suite):
    suite.write(
        "test_a.py",
        """
        import time
        def test_stuck():
            deadline = time.monotonic() + 30
            while "test_behind" not in open("ran.log").read():
                assert time.monotonic() < deadline
                time.sleep(0.01)
        def test_behind(): pass
        """,
    )
    suite.write("test_b.py", "def test_quick(): pass")
    # By these figures, taking test_behind over is not worth the set-up until seconds have passed.
    files = {
        "test_a.py": {"tests": {"test_stuck": 0.01, "test_behind": 0.01}, "setups": {"": 0.5}},
        "test_b.py": {"tests": {"test_quick": 0.5}},
    }
    timings = {"version": 1, "configs": {"default": {"files": files}}}
    suite.write("gpushard-timings.json", json.dumps(timings))
    suite.conftest(
        "@pytest.fixture(autouse=True)\ndef slow(request):\n"
        " time.sleep(0.5 * (request.node.name == 'test_quick'))"
    )
    suite.run("--gpushard", "-n2").assert_outcomes(passed=3)


LAST_TESTS = """
def note(word):
    with open(f"steps-{{os.getpid()}}", "a") as file:
        print(word, file=file)

@pytest.fixture(scope="session", autouse=True)
def server():
    note("up")
    yield
    note("down")

@pytest.hookimpl(tryfirst=True)
def {hook}(item, nextitem):
    note("last" if nextitem is None else "more")
"""


@pytest.mark.parametrize("hook", ["pytest_runtest_teardown", "pytest_runtest_protocol"])
@pytest.mark.parametrize("has_queue", [False, True], ids=["plan", "live queue"])
def test_hooks_see_no_next_test_exactly_in_each_workers_last(
    suite, request, monkeypatch, hook, has_queue
):
    suite.conftest(LAST_TESTS.format(hook=hook))
    sleepers(suite, "quick", 8, seconds=0)
    sleepers(suite, "slow", 8, seconds=0.05)
    sleepers(suite, "alone", 2, seconds=0)
    options = ["-n2", "--gpushard-serial=test_alone.py", "--gpushard-timeout=60"]
    if has_queue:
        url = request.getfixturevalue("valkey_server").url
        options += ["--shard=1/1", f"--gpushard-queue={url}"]
        monkeypatch.setenv("GITHUB_RUN_ID", "7")
    suite.run(*options).assert_outcomes(passed=18)
    workers = [file.read_text().split() for file in suite.path.glob("steps-*")]
    assert len(workers) == 3
    for steps in workers:
        assert [step for step in steps if step != "up"][-2:] == ["last", "down"]
        assert steps.count("up") == steps.count("last") == 1


@pytest.mark.parametrize(
    "how", ["--dist=loadfile", "--dist=loadscope", "--gpushard-together=test_*.py"]
)
def test_what_is_asked_to_stay_together_does(suite, how):
    sleepers(suite, "many", 12)
    sleepers(suite, "few", 1)
    suite.run("--gpushard", "-n2", how).assert_outcomes(passed=13)
    assert len(pids(suite.spans(), "test_many")) == 1


def test_a_group_stays_on_one_worker_across_files(suite):
    for name in "ab":
        suite.write(
            f"test_{name}.py",
            SLEEPERS.format(name=name, count=4, seconds=0.02)
            + "pytestmark = pytest.mark.xdist_group('g')",
        )
    suite.run("--gpushard", "-n2", "--dist=loadgroup").assert_outcomes(passed=8)
    assert len(pids(suite.spans(), "test")) == 1


@pytest.mark.parametrize("options", [("-n2", "--dist=each"), ("--dist=load", "--tx=ssh=localhost")])
def test_a_mode_that_cannot_be_honoured_is_refused(suite, options):
    suite.files(1, 1)
    assert suite.run("--gpushard", *options).ret == pytest.ExitCode.USAGE_ERROR


def test_after_x_nothing_starts(suite):
    suite.write("test_a.py", "def test_1(): assert 0\ndef test_2(): pass")
    sleepers(suite, "slow", 30, seconds=0.3)
    sleepers(suite, "serial", 1)
    result = suite.run("-x", "-n2", "--gpushard-serial=test_serial.py", "--dist=loadfile")
    assert result.ret != 0
    ran = suite.ran()
    assert len(ran) < 10
    assert not [test for test in ran if "serial" in test or "test_2" in test]


def test_workers_that_order_tests_differently_agree(suite):
    suite.files(1, 10)
    suite.conftest(
        """
        def pytest_collection_modifyitems(items):
            if os.environ["PYTEST_XDIST_WORKER"] == "gw1":
                items.reverse()
        """
    )
    suite.run("--gpushard", "-n2").assert_outcomes(passed=10)
    assert len(set(suite.ran())) == 10


def test_an_import_that_fails_in_one_worker_is_named_as_the_cause(suite):
    suite.write(
        "test_a.py",
        """
        import os
        if os.path.exists("full"): raise MemoryError("the GPU is full")
        def test_crashes():
            os.mkdir("full")
            os._exit(1)
        def test_next(): pass
        """,
    )
    result = suite.run("--gpushard", "-n1")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*only worker gw* failed to collect test_a.py: *the GPU is full*"])


def test_workers_that_collect_different_tests_fail_the_run(suite):
    suite.write(
        "test_a.py",
        "import os, pytest\n@pytest.mark.parametrize('n', [os.getpid()])\ndef test(n): pass",
    )
    result = suite.run("--gpushard", "-n2")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*collected other tests than the first worker*"])


def test_items_with_one_id_and_doctests_all_run(suite, gpushard):
    suite.write("test_a.py", '"""\n>>> 1\n1\n"""\ndef test(): pass')
    result = suite.run(
        "--gpushard", "-n2", "--doctest-modules", "--keep-duplicates", "test_a.py", "test_a.py"
    )
    result.assert_outcomes(passed=4)
    assert gpushard("merge").exit_code == 0


def test_a_session_fixture_that_fails_to_end_fails_the_run(suite, gpushard):
    suite.files(2, 2)
    suite.conftest(
        "@pytest.fixture(scope='session', autouse=True)\ndef bad():\n yield\n"
        " raise OSError('stuck')"
    )
    assert suite.run("--gpushard", "-n2").ret == 1
    result = gpushard("merge")
    assert (result.exit_code, "OSError: stuck" in result.output) == (1, True)


def test_a_usage_error_in_a_worker_is_one(suite):
    suite.write("test_a.py", "import pytest\n@pytest.mark.gpus('two')\ndef test(): pass")
    result = suite.run("--gpushard", "-n1")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "gpus(2)" in result.stderr.str()


@st.composite
def units(draw):
    rows = draw(st.lists(st.tuples(st.sampled_from("abcde"), st.floats(0, 100)), max_size=60))
    return [Unit((place,), file, seconds) for place, (file, seconds) in enumerate(sorted(rows))]


@given(units(), st.integers(1, 6), st.floats(0, 2))
def test_dealing_and_taking_over_lose_nothing(units, workers, setup):
    queues = assign(units, workers, lambda file: setup)
    assert len(queues) == workers
    assert sorted(unit.tests for queue in queues for unit in queue) == [
        unit.tests for unit in units
    ]
    for queue in queues:
        taken = take_over(queue, 0, lambda file: setup)
        assert taken == queue[len(queue) - len(taken) :]


def test_files_stay_whole_when_balance_allows():
    units = [Unit((n,), f"file{n // 20}", 0.02) for n in range(480)]
    assert (
        sum(len({unit.scope for unit in queue}) for queue in assign(units, 4, lambda _: 0.5)) == 24
    )
    assert take_over(units[:20], 0.1, lambda _: 0.5) == []
    assert take_over(units[:20], 5.0, lambda _: 0.5) != []


def test_a_glob_that_matches_nothing_gets_a_warning(suite):
    suite.write("unit/runtime/test_a.py", "def test(): pass")
    suite.run("--gpushard-serial=runtime/**").stdout.fnmatch_lines(["*glob*matches no file*"])
    suite.run("--gpushard-serial=unit/runtime/**").stdout.no_fnmatch_line("*matches no file*")


def test_the_failure_that_stops_the_run_is_the_last_test_for_hooks(suite):
    suite.conftest("def pytest_runtest_teardown(nextitem): nextitem or open('last', 'w').close()")
    suite.write("test_a.py", "def test_1(): assert 0\ndef test_2(): pass")
    suite.run("--gpushard", "-n1", "-x").assert_outcomes(failed=1)
    assert (suite.path / "last").exists()
