"""What counts as flaky in the history, and how ``gpushard flaky`` ranks it."""

import itertools
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.flaky.ranking import rank_flaky, recent_runs, wilson_interval
from pytest_gpushard.history import open_history
from pytest_gpushard.model import Attempt, Group, Header, Origin, Receipt
from pytest_gpushard.modes import RERUN_DISABLED

PASS = Attempt("a.py::t", "passed")
FAIL = Attempt("a.py::t", "failed", elapsed=30.0, message="assert 0")
CLOCK = itertools.count()


def job(*attempts, commit="abc", run="", **group):
    started = next(CLOCK)
    header = Header(f"id{started}", started, 1, Group(**group), Origin(commit, run=run))
    return Receipt(header, attempts=attempts)


@pytest.fixture
def history(tmp_path):
    with open_history(tmp_path / "history.db") as opened:
        yield opened


def counts(history):
    return [(each.failures, each.attempts) for each in rank_flaky(history)["default"]]


FLAKY = {
    "retried": [job(FAIL, PASS, commit="")],
    "re-run job": [job(FAIL, run="1"), job(PASS, run="1")],
    "one commit": [job(PASS, run="1"), job(FAIL, run="2")],
    "one run": [job(FAIL, commit="", run="1"), job(PASS, commit="", run="1")],
    "quarantined": [job(FAIL._replace(excused=True)), job(PASS)],
    "nightly": [
        job(PASS._replace(final=False), FAIL._replace(excused=True), mode=RERUN_DISABLED.name)
    ],
}
NOT_FLAKY = {
    "broken": [job(FAIL, FAIL), job(FAIL)],
    "fixed": [job(FAIL), job(PASS, commit="def")],
    "other config": [job(FAIL), job(PASS, config="h100")],
    "other tags": [job(FAIL), job(PASS, tags=(("cuda", "13"),))],
    "unknown code": [job(FAIL, commit=""), job(PASS, commit="")],
    "other run": [job(FAIL, commit="", run="1"), job(PASS, commit="", run="2")],
    "victim": [job(FAIL._replace(cause="suspected", final=False), PASS)],
    "leak": [job(FAIL, mode="mem-leak-check"), job(PASS)],
    "skipped": [job(FAIL), job(PASS._replace(outcome="skipped"))],
}


@pytest.mark.parametrize("story", [*FLAKY, *NOT_FLAKY])
def test_flaky_means_both_outcomes_on_the_same_code(history, story):
    history.add((FLAKY | NOT_FLAKY)[story])
    assert counts(history) == ([(1, 2)] if story in FLAKY else [])


def test_the_rate_follows_replaced_and_pruned_receipts(history):
    whole = job(FAIL, PASS, PASS, run="2")
    history.add([job(PASS, commit="old", run="1"), replace(whole, attempts=(FAIL, PASS))])
    history.add([whole, job(FAIL, commit="broken", run="3"), job(PASS, run="2")])
    assert counts(history) == [(1, 5)]
    history.prune(1)
    assert counts(history) == [(1, 4)]


def test_recent_runs_come_newest_last(history):
    victim = FAIL._replace(cause="oom")
    stories = [[FAIL], [PASS], [FAIL, FAIL], [victim], [FAIL, PASS], [victim, PASS]]
    history.add(job(*each, commit=str(n)) for n, each in enumerate(stories))
    runs = recent_runs(history, "default", [PASS.key, "new"], limit=4)
    assert runs == {PASS.key: ["pass", "fail", "flake", "pass"], "new": []}


def test_the_interval_matches_newcombes_worked_example():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@given(st.integers(1, 10**6), st.integers(1, 10**6))
def test_the_interval_holds_the_rate(failures, passes):
    low, high = wilson_interval(failures, failures + passes)
    assert 0 <= low < failures / (failures + passes) < high <= 1


def test_the_command_ranks_each_config(pytester, gpushard):
    rare = [each._replace(key="rare\x1b") for each in (FAIL, PASS, PASS, PASS)]
    with open_history(pytester.path / ".gpushard" / "history.db") as history:
        history.add([job(*rare, FAIL, FAIL, PASS), job(PASS, config="h100")])
    assert gpushard("flaky").output.splitlines() == [
        "default: 2 flaky tests, 1.5 minutes lost",
        "    rate     95% interval        failed  minutes  test",
        "   66.7%   20.8% to 93.9%        2 of 3      1.0  a.py::t",
        "   25.0%    4.6% to 69.9%        1 of 4      0.5  rare\\x1b",
        "",
        "h100: no flaky tests",
    ]
    data = json.loads(gpushard("flaky", "--json", "--config=default", "--top=1").output)
    (config,) = data["configs"].values()
    assert config["flaky"] == 2
    assert [(each["key"], each["message"]) for each in config["tests"]] == [(PASS.key, "assert 0")]
    assert gpushard("flaky", "--config=typo").exit_code == 2


def test_without_a_history_the_command_says_how_to_get_one(pytester, gpushard):
    result = gpushard("flaky")
    assert result.exit_code == 2
    assert "gpushard merge" in result.output
    assert not (pytester.path / ".gpushard").exists()


def test_a_real_retry_reaches_the_ranking(suite, gpushard):
    suite.pytester.makepyfile(
        test_a="""
        tries = []
        def test_flaky():
            tries.append(1)
            assert len(tries) > 1
        def test_broken(): assert False
        """
    )
    suite.run("--gpushard", "--reruns=2", isolated=True)
    gpushard("merge")
    (test,) = json.loads(gpushard("flaky", "--json").output)["configs"]["default"]["tests"]
    assert (test["key"], test["rate"]) == ("test_a.py::test_flaky", 0.5)


def test_one_tests_results_come_newest_first(gpushard, pytester):
    others = [PASS._replace(key=f"a.py::u[{n}]") for n in range(2)]
    with open_history(pytester.path / ".gpushard" / "history.db") as history:
        history.add([job(PASS, *others), job(FAIL, PASS, commit="b" * 40), job(FAIL, commit="c")])
    table = re.sub(r" 00:\d\d ", " 00:00 ", gpushard("flaky", "t", "--top=2").stdout)
    assert table.splitlines()[2:] == [
        "default: 3 jobs, 1 passed, 1 flaky, 1 failed",
        "  started (UTC)     commit   branch  result",
        "  1970-01-01 00:00  c        -       failed  assert 0",
        "  1970-01-01 00:00  bbbbbbb  -       flaky   failed 1 of 2 attempts, first with: assert 0",
        "  and 1 more; raise --top to see them",
    ]
    results = json.loads(gpushard("flaky", "a.py::t", "--json").stdout)["results"]["default"]
    assert [each["result"] for each in results] == ["failed", "flaky", "passed"]
    for test, message in (("a.py::u", "names 2 tests"), ("a.py::tt", "Did you mean a.py::t?")):
        result = gpushard("flaky", test)
        assert (result.exit_code, message in result.stderr) == (2, True)
