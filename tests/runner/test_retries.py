"""Only a pass makes up for a failure, and marks and lists cover only a test's own."""

import json
import sys

import pytest

from tests.merge.test_merge import problems

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals")

DEAD = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"
TWICE = """
import ctypes, os, time, pytest
{mark}
def test_it():
    if not os.path.exists("seen"):
        open("seen", "w").close()
        {first}
    {then}
"""


def twice(suite, first, then="pass", mark=""):
    suite.write("test_a.py", TWICE.format(first=first, then=then, mark=mark))


def quarantine(suite, *names):
    tests = [{"test": f"test_a.py::{name}", "action": "quarantine"} for name in names]
    suite.write("list.json", json.dumps({"version": 1, "tests": tests}))
    return "--gpushard-disabled=list.json"


@pytest.mark.parametrize("then", ["pytest.skip('gone')", "pytest.xfail('gone')"])
@pytest.mark.parametrize(
    ("first", "workers"), [("assert 0", "-n0"), ("assert 0", "-n1"), ("os._exit(1)", "-n1")]
)
def test_a_retry_that_skips_has_failed(suite, gpushard, first, workers, then):
    twice(suite, first, then)
    result = suite.run("--gpushard", "--reruns=3", workers)
    assert result.parseoutcomes() == {"failed": 1, "rerun": 1}
    result.stdout.fnmatch_lines(["The retry*(gone), and only a pass makes up for a failure."])
    assert problems(gpushard) == (1, {})


@pytest.mark.parametrize(
    "dodge",
    [
        "def test_it(): pytest.skip() if AGAIN else 1 / 0",
        "if not AGAIN:\n def test_it(): 1 / 0",
        "pytest.skip(allow_module_level=True) if AGAIN else 1 / 0",
    ],
)
def test_a_rerun_job_must_pass_what_failed(suite, gpushard, monkeypatch, dodge):
    suite.files(1, 1)
    suite.write("test_a.py", f"import os, pytest\nAGAIN = os.getenv('GITHUB_RUN_ATTEMPT')\n{dodge}")
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    assert suite.run("--gpushard").ret != 0
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert suite.run("--gpushard").ret == 0
    code, found = problems(gpushard)
    assert (code, list(found)) == (1, ["failed-then-skipped"])


def test_a_failed_test_may_be_disabled_before_the_rerun(suite, gpushard):
    suite.write("test_a.py", "def test_it(): assert 0\ndef test_other(): pass")
    suite.run("--gpushard")
    suite.write("list.txt", "test_a.py::test_it")
    suite.run("--gpushard-disabled=list.txt")
    assert problems(gpushard) == (0, {})


@pytest.mark.parametrize("wait", ["ctypes.PyDLL(None).sleep(30)", "time.sleep(1.02)"])
def test_a_test_that_outlasts_its_timeout_has_failed(suite, wait):
    suite.write("test_a.py", f"import ctypes, time\ndef test_1(): {wait}\ndef test_2(): pass")
    suite.run("--gpushard-timeout=1").assert_outcomes(failed=1, passed=1)
    assert suite.ran() == ["test_a.py::test_1", "test_a.py::test_2"]


@pytest.mark.parametrize(
    ("first", "option", "mark", "is_retried"),
    [
        (DEAD, "--rerun-except=illegal memory", "", False),
        (DEAD, "--only-rerun=TimeoutError", "", False),
        (DEAD, "--only-rerun=RuntimeError", "", True),
        (DEAD, "-v", "@pytest.mark.flaky(reruns=1, condition=False)", False),
        ("os.abort()", "--rerun-except=SIGABRT", "", False),
        ("os.abort()", "--only-rerun=AssertionError", "", False),
        ("os.abort()", "--only-rerun=crashed", "", True),
        ("os.abort()", "-v", "@pytest.mark.flaky(reruns=1, condition='1 > 2')", False),
        ("os.abort()", "-v", "@pytest.mark.flaky(reruns=1, only_rerun=['Value'])", False),
        ("time.sleep(60)", "--only-rerun=TimeoutError", "", True),
    ],
)
def test_every_retry_obeys_the_filters(suite, first, option, mark, is_retried):
    twice(suite, first, mark=mark)
    result = suite.run("--gpushard-timeout=2", "--reruns=1", option)
    assert result.parseoutcomes() == ({"passed": 1, "rerun": 1} if is_retried else {"failed": 1})


@pytest.mark.parametrize("first", ["assert 0", "os._exit(1)"])
def test_fail_on_flaky_of_rerunfailures_works_with_workers(suite, gpushard, first):
    twice(suite, first)
    assert suite.run("--gpushard", "-n1", "--reruns=1", "--fail-on-flaky").ret == 7
    assert gpushard("merge").exit_code == 1


SHARED = """
import os, time, pytest
@pytest.fixture(scope="{scope}")
def shared():
    {setup}
    yield
    {teardown}
{mark}
def test_it(shared): pass
"""


@pytest.mark.parametrize(
    ("scope", "setup", "teardown"),
    [
        ("session", "pass", "os.abort()"),
        ("module", "pass", "time.sleep(60)"),
        ("class", "os.abort()", "pass"),
        ("session", DEAD, "pass"),
    ],
)
def test_quarantine_does_not_cover_a_shared_fixtures_death(suite, gpushard, scope, setup, teardown):
    suite.write("test_a.py", SHARED.format(scope=scope, setup=setup, teardown=teardown, mark=""))
    assert suite.run("--gpushard-timeout=2", quarantine(suite, "test_it")).ret == 1
    assert gpushard("merge").exit_code == 1


def test_quarantine_covers_the_tests_own_fixture(suite, gpushard):
    suite.write(
        "test_a.py", SHARED.format(scope="function", setup="", teardown="os.abort()", mark="")
    )
    assert suite.run("-n1", quarantine(suite, "test_it")).ret == 0
    assert gpushard("merge").exit_code == 0


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_xfail_does_not_cover_a_shared_fixtures_teardown(suite, gpushard, workers):
    source = SHARED.format(scope="module", setup="", teardown="1 / 0", mark="@pytest.mark.xfail")
    suite.write("test_a.py", source)
    assert suite.run("--gpushard", workers).ret == 1
    assert gpushard("merge").exit_code == 1


CONTEXT = f"""
import pytest
dead = []
def launch():
    if dead: {DEAD}
def test_first(): {{first}}
{{mark}}
def test_second():
    {{second}}
    launch()
def test_third(): launch()
"""


@pytest.mark.parametrize("mark", ["@pytest.mark.xfail", ""])
def test_a_covered_test_that_kills_the_context_spares_the_next(suite, gpushard, mark):
    suite.write("test_a.py", CONTEXT.format(first="pass", mark=mark, second="dead.append(1)"))
    listed = quarantine(suite, "test_other" if mark else "test_second")
    suite.run("-n1", listed).assert_outcomes(passed=2, xfailed=1)
    assert gpushard("merge").exit_code == 0


@pytest.mark.parametrize("mark", ["@pytest.mark.xfail", ""])
def test_nothing_covers_the_damage_from_an_earlier_test(suite, gpushard, mark):
    suite.write("test_a.py", CONTEXT.format(first="dead.append(1)", mark=mark, second=""))
    result = suite.run("-n1", quarantine(suite, "test_other" if mark else "test_second"))
    result.stdout.fnmatch_lines(["*test_second met a dead GPU context*An earlier test*"])
    assert (result.ret, gpushard("merge").exit_code) == (1, 1)


def test_a_context_that_dies_in_teardown_is_that_tests_fault(suite):
    suite.conftest("def pytest_gpushard_dead_context(): return os.getenv('LOST')")
    suite.write(
        "test_a.py",
        """
        import os
        def test_first(request): request.addfinalizer(lambda: os.environ.update(LOST="gone"))
        def test_second(): pass
        """,
    )
    suite.run("-n1", quarantine(suite, "test_second")).assert_outcomes(passed=2, errors=1)


def test_a_skips_reason_is_no_dead_context(suite):
    suite.write(
        "test_a.py",
        "import pytest\ndef test_1(): pytest.skip('illegal memory access')\ndef test_2(): pass",
    )
    suite.run("--gpushard").assert_outcomes(passed=1, skipped=1)


@pytest.mark.parametrize("fault", ["os.abort()", "1 / 0", DEAD])
def test_no_retry_covers_a_shared_fixtures_teardown(suite, gpushard, fault):
    source = SHARED.format(scope="module", setup="", teardown=fault, mark="")
    suite.write("test_a.py", source + "def test_without_it(): pass")
    assert suite.run("--gpushard", "-n1", "--reruns=2").ret == 1
    assert gpushard("merge").exit_code == 1


@pytest.mark.parametrize("fault", ["raise OSError('late')", "os._exit(3)"])
def test_an_error_after_a_workers_last_verdict_is_recorded_beside_it(suite, fault):
    suite.conftest(
        """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_teardown(item):
            item.session.shouldstop = "enough"  # The next test has been named, and never comes.
            return (yield)
        """
    )
    suite.write(
        "test_a.py",
        f"""
        import os, pytest
        @pytest.fixture(scope="module", autouse=True)
        def shared():
            yield
            {fault}
        def test_first(): pass
        def test_second(): pass
        """,
    )
    assert suite.run("--gpushard", "-n1").ret != 0
    first = [(a.outcome, a.final, a.cause) for a in suite.receipt().attempts if "first" in a.key]
    assert first == [("passed", True, ""), ("error", False, "teardown")]
