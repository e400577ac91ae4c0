"""The merge, the history, the store and JUnit follow the same rules, and the headline is true."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.flaky.ranking import rank_flaky
from pytest_gpushard.history import open_history
from pytest_gpushard.history.packing import pack_receipts, unpack_receipts
from pytest_gpushard.history.schema import OUTCOMES
from pytest_gpushard.merge.reports.exports import junit_cases
from pytest_gpushard.merge.reports.terminal import headline, verdict_lines
from pytest_gpushard.merge.verdict import Status
from pytest_gpushard.merge.verify import failing_on_flakes, verify
from pytest_gpushard.model import (
    Attempt,
    Closing,
    FileRecord,
    Group,
    Header,
    Inputs,
    Origin,
    PlanRecord,
    Receipt,
)
from pytest_gpushard.modes import LEAK_CHECK, MODES
from pytest_gpushard.store import access

A, B = Attempt("t.py::a", "passed", elapsed=1.0), Attempt("t.py::b", "passed", elapsed=1.0)
B_FAILS = B._replace(outcome="failed")


def job(*attempts, attempt=1, mode="normal", owned=("a", "b"), reused=(), inputs=None, **plan):
    header = Header(
        f"id{attempt}", attempt, 1, Group(mode=mode), Origin("c0ffee", "", "7", attempt)
    )
    closing = Closing("finished", int(any(each.fails_the_job for each in attempts)), 9.0)
    files = [FileRecord("t.py", owned=owned, reused=reused)]
    return Receipt(header, PlanRecord("plan", **plan), files, attempts, closing, inputs=inputs)


def from_history(receipts):
    """Return each flaky test's failures and passes, and each test's usual times."""
    with TemporaryDirectory() as folder, open_history(Path(folder, "history.db")) as history:
        history.add(receipts)
        flaky = rank_flaky(history).get("default", [])
        return {t.key: (t.failures, t.passes) for t in flaky}, history.recent_seconds("default")


tries = st.lists(
    st.tuples(st.sampled_from(OUTCOMES), st.sampled_from(["", "", "crash", "oom", "suspected"])),
    min_size=1,
    max_size=3,
)


@given(
    st.lists(st.tuples(tries, tries), min_size=1, max_size=2),
    st.sampled_from(list(MODES)),
    st.booleans(),
)
def test_every_reader_finds_the_same_flakes_and_plain_passes(jobs, mode, excused):
    receipts = []
    for number, stories in enumerate(jobs, 1):
        attempts = [
            test._replace(
                outcome=outcome, cause=cause, number=n, final=n == len(story), excused=excused
            )
            for test, story in zip((A, B), stories, strict=True)
            for n, (outcome, cause) in enumerate(story, 1)
        ]
        receipts.append(job(*attempts, attempt=number, mode=mode))
    (group,) = verify(receipts).groups
    flakes = {each.key: (each.failures, each.passes) for each in group.flakes}

    in_history, seconds = from_history(receipts)
    assert in_history == flakes
    assert from_history(unpack_receipts(pack_receipts(receipts), "store")) == (flakes, seconds)
    plain = {each.key for r in receipts for each in r.attempts if each.is_plain_pass}
    assert seconds.keys() == (plain if MODES[mode].gives_timings else set())
    for verdict, failures in junit_cases(group.table):
        if verdict.passed:
            assert len(failures) == flakes.get(verdict.key, (0, 0))[0]


def test_a_history_that_left_out_unexpected_passes_gets_them_back(tmp_path):
    path = tmp_path / "history.db"
    with open_history(path) as history:
        history.add([job(A, B_FAILS._replace(final=False), B._replace(outcome="xpassed"))])
    with closing(sqlite3.connect(path)) as old, old:
        old.execute("DELETE FROM passes WHERE test = (SELECT id FROM tests WHERE key = ?)", [B.key])
        old.execute("DROP TABLE explanations")
        old.execute("PRAGMA user_version = 3")
    with open_history(path) as history:
        (flaky,) = rank_flaky(history)["default"]
    assert (flaky.key, flaky.failures, flaky.passes) == (B.key, 1, 1)


def test_a_test_that_depends_on_its_order_is_not_called_flaky():
    first = replace(job(A, B_FAILS, inputs=Inputs()), source="first.jsonl")
    second = job(B, attempt=2, reused=("a",), resumes=("id1",), inputs=Inputs())
    verdict = failing_on_flakes(verify([first, second]), lambda config: True)
    assert [each.kind for each in verdict.groups[0].problems] == ["order-dependent"]
    report = "".join(verdict_lines(verdict))
    assert "FLAKY" not in report
    assert f"ORDER-DEPENDENT {B.key}" in report


def test_fail_on_flaky_holds_in_a_mode_that_counts_no_flakes():
    verdict = verify([job(A, B_FAILS._replace(final=False), B, mode=LEAK_CHECK.name)])
    assert failing_on_flakes(verdict, lambda config: True).status is Status.FAILED


RESUMED = job(B, attempt=2, reused=("a",), resumes=("id1",))
HEADLINES = {
    "plain": ([job(A, B)], "ran exactly once"),
    "one key for two tests": ([job(A, A, owned=("a", "a"))], "ran exactly once"),
    "retry": ([job(A, B_FAILS._replace(final=False), B)], "ran, 1 of them twice"),
    "repeats": ([job(A, *[B._replace(final=False)] * 2, B)], "ran, 1 of them more than once"),
    "re-run": ([job(A, B_FAILS), job(A, B, attempt=2)], "ran, 2 of them twice"),
    "resumed": ([job(A, B_FAILS), RESUMED], "ran, 1 of them twice"),
    "killed": ([replace(job(A), closing=None), RESUMED], "ran, some perhaps more than once"),
    "exited": (
        [replace(job(A), closing=Closing("finished", 1, 1.0)), RESUMED],
        "ran, some perhaps more than once",
    ),
    "replayed": (
        [job(A, B_FAILS), replace(RESUMED, replayed={B.key})],
        "ran, at least 1 of them more than once",
    ),
    "re-run of all jobs": ([job(A, B, attempt=2)], "ran, some perhaps more than once"),
    "leak check": ([job(A, B, mode=LEAK_CHECK.name)], "ran, some perhaps more than once"),
    "narrowed": ([job(A, B, selected_by=("x",))], "of a partial run; the others are not proved"),
}


@pytest.mark.parametrize("story", HEADLINES)
def test_the_headline_claims_only_what_the_receipts_show(story):
    receipts, ending = HEADLINES[story]
    assert headline(verify(receipts)) == f"passed: 2 tests {ending}"


def test_a_reused_verdict_stays_in_the_receipt_that_recorded_it():
    first = job(A, B_FAILS)
    table = verify([first, RESUMED]).groups[0].table
    assert table.receipts == [first, RESUMED]
    assert table.verdicts(lambda each: True) == [(first, A), (RESUMED, B)]


def test_a_merge_connects_to_the_store_once(suite, gpushard, monkeypatch, tmp_path):
    suite.write("test_a.py", "import pytest\ndef test_a(): assert 0\ndef test_b(): pytest.skip()")
    suite.run("--gpushard")
    connections = []
    monkeypatch.setattr(
        access, "Folder", lambda p, real=access.Folder: connections.append(p) or real(p)
    )
    merged = gpushard("merge", "--push", "--strict", f"--store={tmp_path / 'store'}")
    assert "Pushed 1 receipt" in merged.output
    assert len(connections) == 1
