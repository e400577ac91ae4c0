"""The merge's verdict on the receipts of a queue."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.merge.verdict import Status
from pytest_gpushard.merge.verify import verify
from pytest_gpushard.model import (
    Attempt,
    Closing,
    FileRecord,
    Group,
    Header,
    Origin,
    PlanRecord,
    Receipt,
)

NAMES = ("a", "b", "c")


def receipt(shard, verdicts, *, attempt=1, killed=False, queue="q", names=NAMES, **fields):
    """``verdicts`` are pairs of a test's name and its outcome."""
    origin, group = Origin("commit", run="7", attempt=attempt), Group(num_shards=3)
    header = Header(f"{shard}.{attempt}", attempt, shard, group, origin, queued=True)
    attempts = [Attempt(f"t.py::{name}", outcome) for name, outcome in verdicts]
    closing = None if killed else Closing("finished", int(any(a.failed for a in attempts)), 9.0)
    files = [FileRecord("t.py", owned=names)]
    return Receipt(header, PlanRecord("plan", queue=queue), files, attempts, closing, **fields)


def passes(names):
    return [(name, "passed") for name in names]


def kinds(*receipts):
    (group,) = verify(receipts).groups
    return [each.kind for each in group.problems]


runs = st.tuples(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["passed", "failed"])), st.booleans()
)


@given(st.dictionaries(st.integers(1, 3), st.lists(runs, min_size=1, max_size=2), min_size=1))
def test_green_means_a_verdict_for_each_test_and_no_failure_that_stands(shards):
    receipts, standing = [], []
    for shard, own in shards.items():
        for attempt, (verdicts, killed) in enumerate(own, 1):
            receipts.append(receipt(shard, verdicts.items(), attempt=attempt, killed=killed))
        standing += {n: outcome for verdicts, _ in own for n, outcome in verdicts.items()}.items()
    (group,) = verify(receipts).groups
    ran = [name for name, _ in standing]
    failed = {f"t.py::{name}" for name, outcome in standing if outcome == "failed"}
    assert (group.status is Status.PASSED) == (set(ran) == set(NAMES) and not failed)
    assert {each.key for _, each in group.failures} == failed
    assert sorted(each.key for each in group.finals) == [f"t.py::{n}" for n in sorted(set(ran))]
    assert sorted(group.ran_twice) == [f"t.py::{name}" for name in NAMES if ran.count(name) > 1]


def test_two_queues_do_not_prove_a_run_together_but_a_failure_in_either_counts():
    assert kinds(receipt(1, passes("ab")), receipt(2, passes("c"), queue="new")) == ["lost-tests"]
    old, new = receipt(1, [("a", "failed")]), receipt(2, passes(NAMES), queue="new")
    assert verify([old, new]).status is Status.FAILED
    assert verify([old, new, receipt(1, [], attempt=2, queue="new")]).status is Status.PASSED


def test_two_tests_with_one_id_are_not_proved_by_two_runs_of_the_first():
    halves = [receipt(shard, passes("a"), names=("a", "a"), killed=True) for shard in (1, 2)]
    assert kinds(*halves) == ["lost-tests"]
    assert kinds(*halves, receipt(3, passes("aa"), names=("a", "a"))) == []


def test_a_fault_of_a_killed_shard_stands_until_its_tests_have_run_again():
    first = receipt(1, passes("a"), killed=True, faults=["worker gw0 crashed between tests."])
    other = receipt(2, passes("bc"))
    assert kinds(first, other) == ["exit-status"]
    assert kinds(first, other, receipt(1, [], attempt=2)) == ["lost-tests"]
    assert kinds(first, other, receipt(1, passes("a"), attempt=2)) == []


def test_a_skip_does_not_make_up_for_a_failure():
    first = receipt(1, [("a", "failed"), *passes("bc")])
    assert kinds(first, receipt(1, [("a", "skipped")], attempt=2)) == ["failed-then-skipped"]
