"""What triage proposes, from receipts in a real history."""

import itertools

import pytest

from pytest_gpushard.disabled.triage import DAY, HOUR, Listed, Thresholds, gather, propose
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.history import open_history
from pytest_gpushard.model import (
    Attempt,
    Group,
    Header,
    ListedTest,
    Origin,
    Receipt,
)
from pytest_gpushard.modes import RERUN_DISABLED

NOW = 100 * DAY
KEY, OTHER = "a.py::t[1]", "a.py::t[2]"
ENTRY = Listed("a.py::t", NOW - 14 * DAY)
IDS = itertools.count()


def job(attempts, age=HOUR, branch="main", listed=(), **group):
    name = str(next(IDS))
    header = Header(name, NOW - age, 1, Group(**group), Origin(name, branch))
    return Receipt(header, attempts=attempts, listed=listed)


def tries(*outcomes, key=KEY):
    return [Attempt(key, outcome) for outcome in outcomes]


def flakes(count=3, keys=(KEY,), **fields):
    attempts = [each for key in keys for each in tries("failed", "passed", key=key)]
    return [job(attempts, **fields) for _ in range(count)]


def night(passes=150, *others, key=KEY, age=DAY):
    return job(tries(*["passed"] * passes, *others, key=key), age, mode=RERUN_DISABLED.name)


@pytest.fixture
def triage(tmp_path):
    def run(receipts, entry=None, **limits):
        thresholds = Thresholds(**limits)
        with open_history(tmp_path / f"{next(IDS)}.db") as history:
            history.add(receipts)
            evidence = gather(history, since=thresholds.since(NOW))
        return propose(evidence, lambda _: entry, thresholds, NOW)

    return run


def test_three_flaky_jobs_disable_a_test_once(triage):
    receipts = [*flakes(2, branch="topic"), *flakes(1, config="h100")]
    proposals = triage(receipts)
    (only,) = proposals.disable
    assert (only.key, only.configs, proposals.refusal) == (KEY, ("default", "h100"), "")
    assert only.evidence == "Flaky in 3 jobs of default, h100 in the last 6 hours, seen on main."
    assert not triage(receipts, ENTRY).disable


@pytest.mark.parametrize(
    ("receipts", "disabled"),
    [
        pytest.param(flakes(branch=""), True, id="no branch known"),
        pytest.param(flakes(branch="topic"), False, id="not on main"),
        pytest.param([job(tries("failed", "failed", "failed", "passed"))], False, id="one job"),
        pytest.param(flakes(2) + flakes(1, age=7 * HOUR), False, id="too long ago"),
        pytest.param([job(tries("failed")) for _ in range(9)], False, id="broken"),
        pytest.param([*flakes(age=3 * HOUR), night(age=2 * HOUR)], False, id="just enabled"),
        pytest.param([night(age=2 * HOUR), *flakes()], True, id="relapsed"),
    ],
)
def test_what_is_disabled(triage, receipts, disabled):
    assert bool(triage(receipts).disable) == disabled


QUARANTINE = [ListedTest("a.py::t", matched=True, applies=True, action="quarantine")]


@pytest.mark.parametrize(
    ("receipts", "enabled"),
    [
        pytest.param([night(100), night(50, age=7 * DAY)], True, id="healthy"),
        pytest.param([night(149), night(age=8 * DAY)], False, id="too few"),
        pytest.param([night(), night(0, "failed", age=6 * DAY)], False, id="one failure"),
        pytest.param([night(), night(0, "failed", age=8 * DAY)], True, id="old failure"),
        pytest.param([night(), *flakes(1)], False, id="flaky now"),
        pytest.param([*flakes(age=2 * HOUR), night(age=HOUR)], True, id="fixed since"),
        pytest.param([night(), night(9, key=OTHER)], False, id="sibling unproven"),
        pytest.param([night(), job(tries("skipped", key=OTHER))], False, id="sibling not rerun"),
        pytest.param([night(), night(0, "skipped", key=OTHER)], True, id="sibling skips itself"),
        pytest.param([night(0, "skipped")], False, id="only skips"),
        pytest.param([job(tries("passed") * 150)], False, id="passes where not disabled"),
        pytest.param([job(tries("passed") * 150, listed=QUARANTINE)], True, id="quarantined"),
    ],
)
def test_what_is_enabled(triage, receipts, enabled):
    assert [each.test for each in triage(receipts, ENTRY).enable] == [ENTRY.test] * enabled


def test_an_entry_that_changed_lately_is_left_alone(triage):
    assert not triage([night()], Listed(KEY, NOW - 13 * DAY)).enable
    (only,) = triage([night()], Listed(KEY, NOW + 1), quiet_days=0).enable
    assert only.evidence == "Passed 150 times, with no failure, in the last 7 days."


def test_a_broken_machine_is_refused_however_large_the_other_configs(triage):
    large = job([Attempt(f"b.py::t{n}", "passed") for n in range(1000)])
    keys = [f"a.py::t{n}" for n in range(6)]
    assert not triage([large, *flakes(keys=keys)]).refusal
    proposals = triage([large, *flakes(keys=keys, config="h100")])
    assert "6 of the 6 tests of h100" in proposals.refusal
    assert len(proposals.disable) == 6


@pytest.mark.parametrize("days", [-1, float("nan")])
def test_an_impossible_threshold_is_named(days):
    with pytest.raises(GpushardError, match="quiet_days"):
        Thresholds(quiet_days=days)


@pytest.mark.parametrize(
    ("receipts", "entry", "lacks"),
    [
        (flakes(2), None, ["1 more flaky job within 6 hours"]),
        (flakes(3, branch="topic"), None, ["a flaky job on main or master"]),
        (flakes(3, age=DAY), None, ["3 flaky jobs within 6 hours"]),
        ([night(100)], ENTRY, ["50 more passes"]),
        ([night(), night(149, key=OTHER)], ENTRY, [f"1 more pass of {OTHER}"]),
        ([night(), night(0, "failed", age=2 * DAY)], ENTRY, ["5 more days without a failure"]),
        (
            [night(1)],
            Listed(KEY, NOW - 4.5 * DAY),
            ["149 more passes", "10 more days without a change to its entry"],
        ),
    ],
)
def test_a_near_miss_says_what_it_waits_for(triage, receipts, entry, lacks):
    proposals = triage(receipts, entry)
    (waiting,) = proposals.waiting
    assert (waiting.decision, list(waiting.waits_for)) == ("enable" if entry else "disable", lacks)
    assert not proposals.disable + proposals.enable


def test_tests_that_are_decided_or_far_from_it_do_not_wait(triage):
    assert triage(flakes(3)).waiting == triage(flakes(1, age=DAY)).waiting == ()
    assert triage([night()], ENTRY).waiting == triage([night(0, "failed")], ENTRY).waiting == ()
