"""A red run explains itself: failures by cause, each with what earlier runs show about it."""

import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.history.packing import pack_receipts, receipt_token
from pytest_gpushard.merge.earlier_runs import Project
from pytest_gpushard.merge.precedents import with_precedents
from pytest_gpushard.merge.verdict import Failed, by_cause
from pytest_gpushard.merge.verify import verify
from pytest_gpushard.model import Attempt, Group, Header, Origin, Receipt
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Addition, open_store
from pytest_gpushard.store.index import StoredRun
from tests.schemas import validate

SCHEMA = Path(__file__).parents[2] / "data/schemas/merge.schema.json"
PASS = Attempt("a.py::t", "passed")
FAIL = Attempt("a.py::t", "failed", message="assert 1 < 0")
RETRIED = (FAIL._replace(final=False), PASS._replace(number=2))
CLOCK = itertools.count(1)


def job(commit, *attempts, branch="trunk", run="", **group):
    started = next(CLOCK)
    origin = Origin(commit, branch, run or f"run{started}")
    return Receipt(Header(f"id{started}", started, 1, Group(**group), origin), attempts=attempts)


def precedent(folder, stored, current):
    settings, runs = Settings(folder, {"store": folder / "store"}), []
    for each in stored:
        header, origin = each.header, each.header.origin
        series, tokens = (header.group.config, header.group.mode), (receipt_token(each),)
        is_default = origin.branch == "trunk"
        run = StoredRun(*series, header.started, tokens, origin.run, origin.branch, is_default)
        runs.append((run, pack_receipts([each])))
    with open_store(settings) as store:
        store.add(lambda: Addition(runs), 100)
    (group,) = with_precedents(verify([current]), Project(settings, lambda _: settings)).groups
    return group.precedents[FAIL.key].text if group.precedents else None


FLAKE = "known flake: it both failed and passed on 1 recent commit"
STORIES = {
    "fixed": ([job("a", FAIL), job("b", PASS)], "new: passed on trunk at b"),
    "added": (
        [job("a", PASS._replace(key="a.py::u"))],
        "new: no recent run of trunk has this test",
    ),
    "skipped": (
        [job("a", FAIL), job("b", PASS._replace(outcome="skipped"))],
        "new: skipped on trunk at b",
    ),
    "broken, and once not run": (
        [job("a", FAIL), job("b", PASS), job("c", FAIL), job("d"), job("e", FAIL)],
        "also fails on trunk since c",
    ),
    "long broken": (
        [job("a", PASS), *(job(f"b{n}", FAIL) for n in range(45))],
        "also fails on trunk since b0",
    ),
    "never passed": ([job("a", FAIL), job("b", FAIL)], "also fails on trunk since at least a"),
    "other error": (
        [job("a", PASS), job("b", FAIL._replace(message="KeyError"))],
        "also fails on trunk since b, with another error",
    ),
    "other numbers": (
        [job("a", PASS), job("b", FAIL._replace(message="assert 900 < 0"))],
        "also fails on trunk since b, with other numbers",
    ),
    "old commit re-run": (
        [job("a", PASS, run="1"), job("b", FAIL), job("a", PASS, run="1")],
        "also fails on trunk since b",
    ),
    "retried": ([job("a", *RETRIED), job("b", PASS)], FLAKE),
    "re-run": ([job("a", FAIL, run="1"), job("a", PASS, run="1")], FLAKE),
    "flaked elsewhere": ([job("a", PASS), job("b", *RETRIED, branch="other")], FLAKE),
    "flaked here": ([job("a", PASS), job("b", *RETRIED, branch="pr")], "new: passed on trunk at a"),
    "broken elsewhere": ([job("a", PASS), job("b", FAIL, branch="x")], "new: passed on trunk at a"),
    "other jobs": ([job("a", FAIL, config="h100"), job("a", FAIL, tags=(("py", "3"),))], None),
}


@pytest.mark.parametrize("story", STORIES)
def test_what_earlier_runs_show(tmp_path, story):
    stored, expected = STORIES[story]
    assert precedent(tmp_path, stored, job("z", FAIL, branch="pr")) == expected


def test_a_pushed_run_is_not_its_own_precedent(tmp_path):
    runs = [job("a", PASS), job("b", FAIL), job("c", FAIL)]
    assert precedent(tmp_path, runs, runs[1]) == "new: passed on trunk at a"


def sizes(*failures):
    attempts = (FAIL._replace(message=message, line=line) for message, line in failures)
    return [len(cause.failures) for cause in by_cause(Failed(job("a"), a) for a in attempts)]


def test_what_counts_as_one_cause():
    assert sizes(("<A at 0x7f01> is odd", 1), ("<A at 0x7fe2> is odd", 2)) == [2]
    assert sizes(("worker gw0 crashed", 1), ("worker gw1 crashed", 2)) == [2]
    assert sizes(("assert 0.31 < 0.1", 1), ("assert 2e-01 < 0.1", 1)) == [2]
    assert sizes(("assert 0.31 < 0.1", 1), ("assert 0.2 < 0.1", 2)) == [1, 1]
    assert sizes(("no name float16", 1), ("no name float32", 1)) == [1, 1]


@given(st.lists(st.tuples(st.text("a1 ", max_size=3), st.integers(0, 2))))
def test_grouping_loses_no_failure(failures):
    assert sum(sizes(*failures)) == len(failures)


TESTS = """
import lib
def test_a(): lib.dot()
def test_b(): lib.dot()
def test_old(): assert lib.OLD
"""


def test_every_report_explains_a_red_run(suite, gpushard, monkeypatch):
    suite.write("test_a.py", TESTS)
    for name in "bc":
        suite.write(f"test_{name}.py", "from lib import dot\ndef test(): pass")
    event = suite.write("event.json", '{"repository": {"default_branch": "trunk"}}')
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(event))
    monkeypatch.setenv("GITHUB_EVENT_NAME", "push")
    for commit, branch, code in (
        ("a", "trunk", "dot, OLD = int, True"),
        ("b", "trunk", "dot, OLD = int, False"),
        ("c", "topic", "inner, OLD = int, False"),
    ):
        suite.write("lib.py", code)
        monkeypatch.setenv("GITHUB_RUN_ID", commit)
        monkeypatch.setenv("GITHUB_SHA", commit * 40)
        monkeypatch.setenv("GITHUB_REF_NAME", branch)
        monkeypatch.setenv("GITHUB_REF", f"refs/heads/{branch}")
        suite.run("--gpushard", "--continue-on-collection-errors")
        gpushard("merge", "--store=./store", "--push")

    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    result = gpushard("merge", "--store=./store", "--html=report.html")
    renamed = "AttributeError: module 'lib' has no attribute 'dot'"
    assert result.exit_code == 1
    assert (
        f"  FAILED 2 tests - {renamed}\n"
        "    new: passed on trunk at bbbbbbb\n"
        "    test_a.py::test_a (shard 1)\n"
        "    test_a.py::test_b (shard 1)\n"
        "    reproduce the first: pytest --gpushard-replay="
    ) in result.output
    assert "\n  FAILED test_a.py::test_old - assert False" in result.output
    summary, page = ((suite.path / name).read_text() for name in ("summary.md", "report.html"))
    assert summary.count(renamed) == 1
    assert page.count('<div class="cause">') == 2
    for report in (result.output, summary, page):
        assert "2 files" in report
        assert "new: collected on trunk at bbbbbbb" in report
        assert "new: passed on trunk at bbbbbbb" in report
        assert "also fails on trunk since bbbbbbb" in report

    data = json.loads(gpushard("merge", "--store=./store", "--json").stdout)
    validate(data, json.loads(SCHEMA.read_text()))
    (group,) = data["groups"]
    assert [len(cause["tests"]) for cause in group["causes"]] == [2, 2, 1]
    assert group["precedents"][-1]["commit"] == "b" * 40

    for file in (suite.path / "store").glob("*-run-*"):
        file.write_bytes(b"damaged")
    result = gpushard("merge", "--store=./store")
    assert (result.exit_code, "on trunk" in result.output) == (1, False)
    assert "not compared with earlier runs" in result.stderr
