"""``repeat-new``, through real runs and merges."""

import json
import shutil
from collections import Counter
from xml.etree import ElementTree

import pytest

REPEAT = "--gpushard-repeat-new=4"
NEW = "test_new.py::test_new"
SHAKY = """
import os, pathlib, time
import pytest

def is_try(number, name="tries"):
    with open(name, "a") as file:
        file.write("x")
    return len(pathlib.Path(name).read_text()) == number

@pytest.mark.flaky(reruns=2)
def test_new():
    assert not is_try(3), "third try"
"""


@pytest.fixture
def old(suite):
    tests = suite.files(3, 4)
    suite.durations(dict.fromkeys(tests, 1.0))
    return tests


def cases(path):
    found = ElementTree.parse(path).iter("testcase")
    return sorted((case.get("name"), *(each.tag for each in case)) for case in found)


def test_new_tests_are_repeated_and_reported_once(suite, old, gpushard):
    suite.write(
        "test_new.py",
        """
        import pytest
        def answer():
            '''
            >>> answer()
            42
            '''
            return 42
        def test_new(record_property): record_property("a", 1)
        def test_skipped(): pytest.skip()
        """,
    )
    result = suite.run(REPEAT, "--junitxml=own.xml", "--doctest-modules")
    result.assert_outcomes(passed=14, skipped=1)
    result.stdout.fnmatch_lines(["gpushard: repeating 3 new tests, 4 times each"])
    result.stdout.no_fnmatch_line("*time budget*")
    counts = Counter(suite.ran())
    assert (counts[NEW], counts["test_new.py::test_skipped"], counts[old[0]]) == (4, 1, 1)
    tries = [each for each in suite.receipt().attempts if each.key == NEW]
    assert [(a.repeat, a.final) for a in tries] == [(True, False)] * 3 + [(True, True)]
    assert tries[-1].properties == (("a", "1"),)

    merged = gpushard("merge", "--junit=all.xml", "--update-timings")
    assert "15 tests ran, 2 of them more than once" in merged.output
    assert len(cases(suite.path / "own.xml")) == len(cases(suite.path / "all.xml")) == 15
    suite.run(REPEAT, "--doctest-modules", "-v").stdout.fnmatch_lines(["*repeating 0 new tests*"])


def test_a_failed_try_outlasts_retries_and_a_resume(suite, old, gpushard, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    suite.write("test_new.py", SHAKY)
    arguments = (REPEAT, "--reruns=2", "--gpushard-resume", "--junitxml=own.xml")
    result = suite.run(*arguments)
    result.assert_outcomes(passed=12, failed=1)
    result.stdout.fnmatch_lines(["This was try 3. *", f"FLAKY {NEW} - failed 1 of 3 attempts*"])
    assert [c for c in cases(suite.path / "own.xml") if "test_new" in c] == [
        ("test_new", "failure")
    ]
    assert gpushard("merge").exit_code == 1
    assert NEW in gpushard("flaky").output

    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    resumed = suite.run(*arguments)
    resumed.stdout.fnmatch_lines([f"*{NEW} failed a try in an earlier attempt*"])
    assert resumed.ret == gpushard("merge").exit_code == 1

    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "3")
    assert suite.run(REPEAT, "--reruns=2").ret == 0
    merged = gpushard("merge")
    assert merged.exit_code == 1
    assert "1 new test failed a try, and passed when the job ran again" in merged.output


@pytest.mark.parametrize("kept", ["store", "history", "history and timings"])
def test_a_failed_try_outlasts_a_re_run_of_all_jobs(suite, old, gpushard, monkeypatch, kept):
    suite.write("test_new.py", SHAKY)
    options = {"store": ["--store=./store", "--push"], "history": []}.get(
        kept, ["--update-timings"]
    )
    monkeypatch.setenv("CI_COMMIT_TIMESTAMP", "2020-01-01T00:00:00+00:00")

    def attempt(run, number):
        shutil.rmtree(".gpushard" if kept == "store" else ".gpushard/runs", ignore_errors=True)
        monkeypatch.setenv("GITHUB_RUN_ID", run)
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", number)
        return suite.run(REPEAT).ret, gpushard("merge", *options)

    assert attempt("1", "1")[0] == 1
    for number in "23":
        status, merged = attempt("1", number)
        assert (status, merged.exit_code) == (0, 1)
        assert "1 new test failed a try in an earlier attempt" in merged.output
        assert "third try" in merged.output
    assert attempt("2", "1")[1].exit_code == 0


def test_a_re_run_cannot_pass_while_the_store_is_unreadable(suite, old, gpushard, monkeypatch):
    suite.write("test_new.py", "def test_new(): pass")
    suite.write("store/00000001-index.json", "{")
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    for number, status in (("1", 0), ("2", 3)):
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", number)
        suite.run(REPEAT)
        assert gpushard("merge", "--store=./store").exit_code == status


def test_with_a_worker_no_death_is_retried(suite, old, gpushard):
    deaths = """
def test_steady(): pass
def test_crash():
    if is_try(2, "crash"): os._exit(1)
def test_dead():
    if is_try(2, "dead"): raise RuntimeError("CUDA error: an illegal memory access was encountered")
"""
    suite.write("test_new.py", SHAKY + deaths)
    result = suite.run(REPEAT, "-n1", "--reruns=2", "--junitxml=own.xml", isolated=True)
    result.assert_outcomes(passed=13, failed=3)
    result.stdout.fnmatch_lines(["gpushard: repeating 4 new tests, 4 times each"])
    finals = [each for each in suite.receipt().attempts if each.final and each.repeat]
    assert {a.key.partition("::test_")[2]: (a.number, a.failed) for a in finals} == {
        "new": (3, True),
        "crash": (2, True),
        "dead": (2, True),
        "steady": (4, False),
    }
    assert len(cases(suite.path / "own.xml")) == 16
    assert gpushard("merge").exit_code == 1


@pytest.mark.parametrize("is_quarantined", [False, True])
def test_a_subtest_fails_a_try_and_quarantine_excuses_it(suite, old, gpushard, is_quarantined):
    if not hasattr(pytest, "Subtests"):
        pytest.skip("needs the subtests of pytest 9")
    subtest = "def test_sub(subtests):\n    with subtests.test(): assert not is_try(2, 'sub')\n"
    suite.write("test_new.py", SHAKY + subtest)
    keys = [NEW, "test_new.py::test_sub"] * is_quarantined
    listed = [{"test": key, "action": "quarantine"} for key in keys]
    suite.write("list.json", json.dumps({"version": 1, "tests": listed}))
    result = suite.run(REPEAT, "--gpushard-disabled=list.json")
    assert result.ret == gpushard("merge").exit_code == int(not is_quarantined)
    assert suite.ran().count("test_new.py::test_sub") == 2


def test_the_budget_cuts_only_extra_tries(suite, old):
    suite.write(
        "test_new.py",
        """
        import time, pytest
        @pytest.fixture(scope="module")
        def shared():
            yield
            open("torn-down", "x").close()
        @pytest.mark.parametrize("case", range(3))
        def test_new(case, shared): time.sleep(0.03)
        """,
    )
    result = suite.run(REPEAT, "--gpushard-time-budget=0.02", "test_new.py", "test_0.py")
    result.assert_outcomes(passed=7)
    result.stdout.fnmatch_lines(["*3 new tests ran fewer than 4 times, as the time budget*"])
    assert [n for key, n in Counter(suite.ran()).items() if NEW in key] == [2, 1, 1]
    assert (suite.path / "torn-down").exists()


def test_each_try_has_the_whole_limit_of_pytest_timeout(suite, old):
    pytest.importorskip("pytest_timeout")
    test = "import signal\ndef test_new(): assert signal.setitimer(signal.ITIMER_REAL, 50)[0] > 60"
    suite.write("test_new.py", test)
    suite.run(REPEAT, "--timeout=100", NEW, beside=["timeout"]).assert_outcomes(passed=1)
    assert suite.ran() == [NEW] * 4


STATEFUL = """
import pytest
SEEN, CASE = [], {"values": [1, 2]}
@pytest.fixture(scope="session")
def registry(): return {}
@pytest.fixture(scope="module")
def trainer(registry):
    registry["steps"] = 0
    yield registry
    assert SEEN == [1]
@pytest.fixture(scope="module")
def late(): return []
@pytest.fixture
def stepped(trainer): trainer["steps"] += 1
def test_old_before(trainer): trainer["steps"] += 10
@pytest.mark.parametrize("case", [CASE])
def test_new(case, stepped, trainer, request):
    SEEN.append(1)
    case["values"].reverse()
    request.getfixturevalue("late").append(1)
    assert (case["values"], trainer["steps"]) == ([2, 1], 11)
    assert request.getfixturevalue("late") == [1]
def test_old_after(trainer, late):
    assert (CASE["values"], trainer["steps"], late, SEEN) == ([2, 1], 11, [1], [1])
class TestNew:
    @classmethod
    def setup_class(cls): cls.items = [1]
    def test_pops(self): assert self.items.pop() == 1
"""


@pytest.mark.parametrize("option", ["-n0", "-n1", "--gpushard-time-budget=0.000001"])
def test_a_try_changes_neither_the_next_try_nor_a_later_test(suite, old, option):
    suite.write("test_new.py", STATEFUL)
    known = [*old, "test_new.py::test_old_before", "test_new.py::test_old_after"]
    suite.durations(dict.fromkeys(known, 1.0))
    suite.run(REPEAT, option, "test_new.py").assert_outcomes(passed=4)
    assert suite.ran().count(f"{NEW}[case0]") == (2 if "budget" in option else 4)


def test_a_small_shard_is_no_rename(suite, old):
    suite.write("test_0.py", "def test_renamed(): pass\ndef test_too(): pass\n")
    counts = Counter(test for shard in suite.shards(3, REPEAT) for test in shard)
    assert counts == {"test_0.py::test_renamed": 4, "test_0.py::test_too": 4} | Counter(old[4:])


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("rename", "8 of 13 tests have no timings, which looks like a rename"),
        ("no timings", "config default has no timings"),
        ("config", "config cuda has no timings"),
        ("filter", "the timings know only the tests of -k 'test_0'"),
    ],
)
def test_nothing_is_repeated_if_old_tests_would_look_new(suite, old, gpushard, case, reason):
    if case == "rename":
        suite.durations({key.replace("_0.py", "_gone.py"): 1.0 for key in old[:8]} | {NEW: 1.0})
        suite.write("test_new.py", "def test_new(): pass")
    elif case != "config":
        (suite.path / ".test_durations").unlink()
    if case == "filter":
        suite.run("--gpushard", "-k", "test_0")
        assert gpushard("merge", "--update-timings").exit_code == 0
        suite.ran()
    result = suite.run(REPEAT, *["--gpushard-config=cuda"] * (case == "config"))
    result.stdout.fnmatch_lines([f"gpushard: repeating no new tests: {reason}*"])
    assert set(Counter(suite.ran()).values()) == {1}


def test_a_file_known_by_its_total_has_no_new_tests(suite):
    tests = suite.files(1, 2)
    suite.write("test_new.py", "def test_new(): pass")
    table = {"files": {"test_0.py": {"totals": {"": 5.0}}}}
    suite.write("gpushard-timings.json", json.dumps({"version": 1, "configs": {"default": table}}))
    assert suite.run(REPEAT).ret == 0
    assert Counter(suite.ran()) == Counter(tests) | Counter({NEW: 4})


def test_a_name_that_a_try_has_taken_is_not_handed_out_again(suite, old):
    suite.write(
        "test_new.py",
        """
        import os, pytest
        COUNT = 0
        def take_a_name():
            global COUNT
            COUNT += 1
            os.mkdir(f"global-{COUNT}")
        @pytest.fixture(scope="session")
        def factory():
            made = []
            return lambda: made.append(os.mkdir(f"made-{len(made)}"))
        def test_one(factory): factory(), take_a_name()
        def test_two(factory): factory(), take_a_name()
        """,
    )
    assert suite.run("--gpushard-repeat-new=3").ret == 0
    assert (suite.path / "global-6").exists()
