"""How a test's cause reaches the history, the ranking, triage and its issues."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.history import open_history, record_explanation
from pytest_gpushard.history.packing import pack_receipts, unpack_receipts
from pytest_gpushard.history.store import following_moves
from pytest_gpushard.model import EXPLANATIONS, Attempt, Explanation, Group, Header, Origin, Receipt
from tests.fakes.github import REPO, FakeGitHub

KEY = "a.py::t"
PASS, FAIL, OTHER = Attempt(KEY, "passed"), Attempt(KEY, "failed"), Attempt("a.py::o", "passed")
SEED = Explanation("seed", ("It fails with 3 of 20 seeds.",))
MEMORY = Explanation("uninitialized-memory")
POLLUTER = Explanation("polluted", ("It fails after a.py::o.",))
HISTORY = Path(".gpushard/history.db")


def job(age, *attempts, mode="normal"):
    header = Header(str(age), walltime.now() - age, 1, Group(mode=mode), Origin("c", run=str(age)))
    return Receipt(header, attempts=attempts)


def night(age, explanation):
    return job(age, FAIL._replace(attachments=EXPLANATIONS.holding(explanation)), mode="stress")


def push(*receipts):
    """Add receipts to the history as they come back from a store."""
    with open_history(HISTORY) as history:
        history.add(unpack_receipts(pack_receipts(receipts), "the store"))
        return history.explanations()


@pytest.fixture
def victim(suite):
    """A test that failed after another in three jobs, and passed first in a fourth."""
    push(*(job(age, OTHER, FAIL) for age in (30, 20, 10)), job(5, PASS))


def test_the_latest_known_cause_is_kept_until_its_runs_are_gone(suite, monkeypatch):
    assert push(night(90, Explanation("unknown"))) == {KEY: Explanation("unknown")}
    assert push(night(70, SEED), night(80, MEMORY), night(60, Explanation("unknown"))) == {
        KEY: SEED
    }
    with open_history(HISTORY) as history:
        with following_moves(history, lambda paths: {"a.py": "b.py"}):
            assert history.explanations() == {"b.py::t": SEED}
        history.prune(2)
        assert history.explanations() == {KEY: SEED}
    push(night(50, Explanation("unknown")))
    with open_history(HISTORY) as history:
        history.prune(1)
        assert history.explanations() == {}
    monkeypatch.setenv("API_TOKEN", "hunter2hunter2")
    assert b"hunter2" not in pack_receipts([night(1, Explanation("seed", ("hunter2hunter2",)))])


def test_a_cause_makes_no_history_and_migrates_an_old_one(suite):
    record_explanation(HISTORY, KEY, POLLUTER)
    assert not HISTORY.exists()
    push(job(9, OTHER))
    with closing(sqlite3.connect(HISTORY)) as old:
        old.executescript("DROP TABLE explanations; PRAGMA user_version = 4")
    record_explanation(HISTORY, KEY, POLLUTER)
    assert push(job(8, PASS)) == {KEY: POLLUTER}


def test_triage_leaves_a_victim_enabled_and_names_its_polluter(victim, gpushard):
    command = ("disabled", "triage", "--disabled=list.json", "--apply")
    assert f"Find the polluter: gpushard bisect {KEY}\n" in gpushard(*command).stdout
    record_explanation(HISTORY, KEY, POLLUTER)
    assert "Cause: polluted. It fails after a.py::o." in gpushard(*command).stdout
    proposals = json.loads(gpushard(*command, "--json").stdout)
    assert ([each["key"] for each in proposals["bisect"]], proposals["disable"]) == ([KEY], [])
    assert not Path("list.json").exists()


def test_a_pass_in_a_replay_clears_the_other_tests(victim, gpushard):
    push(replace(job(1, PASS), replayed={KEY}))
    assert f"disable {KEY}" in gpushard("disabled", "triage", "--disabled=list.json").stdout


def test_a_nights_cause_reaches_the_ranking_and_the_issue(victim, gpushard, monkeypatch):
    push(night(1, SEED))
    (test,) = json.loads(gpushard("flaky", "--json").stdout)["configs"]["default"]["tests"]
    assert (test["cause"], test["likely_polluted"], test["attempts"]) == ("seed", False, 4)
    for arguments in ([], [KEY]):
        assert "cause: seed. It fails with 3 of 20 seeds." in gpushard("flaky", *arguments).stdout
    with FakeGitHub() as hub:
        hub.install(monkeypatch)
        gpushard("disabled", "triage", "--repo", REPO, "--apply")
    assert "\n  Cause: seed. It fails with 3 of 20 seeds.\n" in hub.issues[1]["body"]
