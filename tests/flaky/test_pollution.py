"""Which tests are marked as likely polluted, and where the mark shows."""

import itertools
import json
import shlex
from html import unescape
from pathlib import Path

import pytest

from pytest_gpushard.flaky.ranking import rank_flaky
from pytest_gpushard.history import open_history
from pytest_gpushard.history.packing import pack_receipts, unpack_receipts
from pytest_gpushard.merge.reports.markdown import summary_blocks
from pytest_gpushard.merge.reports.terminal import verdict_lines
from pytest_gpushard.merge.verify import verify
from pytest_gpushard.model import Attempt, Group, Header, Origin, Receipt
from pytest_gpushard.support.commands import bisect_command
from tests.schemas import validate

SCHEMA = Path(__file__).parents[2] / "data/schemas/merge.schema.json"
PASS = Attempt("a.py::t", "passed")
FAIL = Attempt("a.py::t", "failed", message="assert 0")
OTHER = Attempt("a.py::other", "passed")
SKIP = Attempt("a.py::other", "skipped")
CLOCK = itertools.count()


def job(*attempts, commit="abc", run="1", **group):
    started = next(CLOCK)
    header = Header(f"id{started}", started, 1, Group(**group), Origin(commit, run=run))
    return Receipt(header, attempts=attempts, source="r.jsonl")


def on(worker, attempt):
    return attempt._replace(worker=f"gw{worker}")


MARKED = {
    "new worker": [job(on(0, OTHER), on(0, FAIL), on(1, PASS))],
    "workers side by side": [job(on(0, OTHER), on(1, SKIP), on(0, FAIL), on(1, PASS))],
    "resumed": [job(OTHER, FAIL, FAIL), job(PASS)],
    "another run": [job(PASS, run="0"), job(OTHER, FAIL)],
    "last failed": [job(OTHER, FAIL), job(PASS, partial=True)],
    "victim when fresh": [job(FAIL._replace(cause="oom"), PASS), job(OTHER, FAIL)],
}
NOT_MARKED = {
    "retried in place": [job(OTHER, FAIL, PASS)],
    "never fresh": [job(OTHER, FAIL), job(OTHER, PASS)],
    "first on its worker": [job(on(0, OTHER), on(1, FAIL), on(2, PASS))],
    "only its own attempt before": [job(PASS, FAIL)],
    "only a skip before": [job(SKIP, FAIL), job(PASS)],
    "failed when fresh too": [job(FAIL, PASS, run="0"), job(OTHER, FAIL), job(PASS)],
    "other commit": [job(PASS, commit="old", run="0"), job(OTHER, FAIL, PASS)],
    "unknown commit": [job(PASS, commit="", run="0"), job(OTHER, FAIL, PASS, commit="")],
    "other config": [job(PASS, config="h100"), job(OTHER, FAIL, PASS)],
    "victim": [job(on(0, OTHER), on(0, FAIL._replace(cause="oom")), on(1, PASS))],
}


@pytest.mark.parametrize("story", [*MARKED, *NOT_MARKED])
def test_the_merge_the_history_and_the_store_agree_on_the_mark(tmp_path, story):
    receipts = (MARKED | NOT_MARKED)[story]
    expected = [PASS.key] if story in MARKED else []
    assert [key for group in verify(receipts).groups for key in group.polluted] == expected
    stored = unpack_receipts(pack_receipts(receipts), "the store")
    for name, each in (("local", receipts), ("pulled", stored)):
        with open_history(tmp_path / name) as history:
            history.add(each)
            ranking = rank_flaky(history)["default"]
        assert [test.key for test in ranking if test.likely_polluted] == expected


def test_a_failure_from_before_the_migration_gives_no_mark(tmp_path):
    with open_history(tmp_path / "history.db") as history:
        history.add([job(OTHER, FAIL)])
        history.database.execute("UPDATE attempts SET fresh = NULL")
        history.database.conn.commit()
        history.add([job(PASS)])
        assert [test.likely_polluted for test in rank_flaky(history)["default"]] == [False]


def test_an_id_that_looks_like_an_option_stays_an_argument():
    assert bisect_command("-a.py::t") == "gpushard bisect -- -a.py::t"


def test_a_failure_that_passed_in_another_run_has_the_command_below_it():
    verdict = verify(MARKED["another run"])
    command = "gpushard bisect a.py::t r.jsonl"
    assert f"(shard 1)\n    likely polluted: {command}\n" in "\n".join(verdict_lines(verdict))
    assert f"\n**Likely polluted:** `{command}`" in "".join(summary_blocks(verdict))


def test_a_resumed_job_puts_the_mark_in_every_report(suite, gpushard, monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", "a" * 40)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(suite.write("summary.md", "")))
    suite.write(
        "test_a.py",
        """
        import pytest
        state = []
        def test_polluter(): state.append(1)
        @pytest.mark.parametrize("case", ["<b>it's `$x`"])
        def test_victim(case): assert not state
        """,
    )
    key = "test_a.py::test_victim[<b>it's `$x`]"
    assert suite.run("--gpushard").ret == 1
    (receipt,) = suite.receipt_paths()
    assert suite.run("--gpushard-resume").ret == 1  # It passes alone, and fails in the replay.

    merged = json.loads(gpushard("merge", "--json", "--html=report.html").stdout)
    validate(merged, json.loads(SCHEMA.read_text()))
    (flake,) = merged["groups"][0]["flaky"]
    command = flake["bisect"]
    assert flake["likely_polluted"]
    assert shlex.split(command)[:3] == ["gpushard", "bisect", key]
    assert Path(shlex.split(command)[3]).samefile(receipt)
    assert f"\n    likely polluted: {command}\n" in gpushard("merge").stdout
    assert f"**Likely polluted:** `` {command} ``" in Path("summary.md").read_text()
    page = Path("report.html").read_text(encoding="utf-8")
    assert "likely polluted" in page
    assert "<b>it" not in page
    assert command in unescape(page)

    command = shlex.join(["gpushard", "bisect", key])
    assert gpushard("flaky").stdout.endswith(f"likely polluted: {command}\n")
    (test,) = json.loads(gpushard("flaky", "--json").stdout)["configs"]["default"]["tests"]
    assert (test["likely_polluted"], test["bisect"]) == (True, command)
