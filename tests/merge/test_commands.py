"""The commands that reports print for a failure."""

import shlex
from html import unescape
from pathlib import Path

import pytest

from pytest_gpushard.model import EXPLANATIONS, Attempt, Explanation, FileRecord, Header, Receipt
from pytest_gpushard.support.commands import reproduction

FAIL, OTHER = Attempt("a.py::t", "failed"), Attempt("a.py::other", "passed")
DRAWN = FAIL._replace(attachments={"conditions": [{}]})
SEEDED = FAIL._replace(attachments=DRAWN.attachments | EXPLANATIONS.holding(Explanation("seed")))
BARE = "pytest a.py::t --gpushard-dir=.gpushard/alone"
RESTORED = "pytest a.py::t --gpushard-replay=r.jsonl"
IN_ORDER = "pytest --gpushard-replay=r.jsonl --gpushard-replay-until=a.py::t"


@pytest.mark.parametrize(
    ("attempts", "files", "source", "first", "alone"),
    [
        ([FAIL], 1, "r.jsonl", BARE, BARE),
        ([OTHER, FAIL], 1, "r.jsonl", IN_ORDER, BARE),
        ([OTHER._replace(worker="gw1"), FAIL], 1, "r.jsonl", BARE, BARE),
        ([FAIL], 2, "r.jsonl", IN_ORDER, BARE),
        ([DRAWN], 1, "r.jsonl", RESTORED, RESTORED),
        ([OTHER, DRAWN], 1, "r.jsonl", IN_ORDER, RESTORED),
        ([OTHER, SEEDED], 2, "r.jsonl", RESTORED, RESTORED),
        ([OTHER, DRAWN], 2, "", BARE, BARE),
    ],
)
def test_which_command_comes_first(attempts, files, source, first, alone):
    records = [FileRecord(f"{number}.py") for number in range(files)]
    receipt = Receipt(Header("id", 0), files=records, attempts=attempts, source=source)
    commands = reproduction(receipt, attempts[-1])
    assert (commands.command, commands.alone) == (first, alone)


def test_every_report_reproduces_an_order_dependent_failure(suite, gpushard, monkeypatch):
    suite.write("test_a.py", "S = []\ndef test_a(): S.append(1)\ndef test_b(): assert not S")
    lines = suite.run("--gpushard").stdout.lines
    command = lines[next(at for at, line in enumerate(lines) if "= to reproduce =" in line) + 1]
    suite.run(*shlex.split(command)[1:]).assert_outcomes(passed=1, failed=1)

    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    output = gpushard("merge", "--html=report.html", "--junit=report.xml").output
    assert f"\n    reproduce it: {command}\n" in output
    assert f"%0AReproduce it with: {command}\n" in output
    for name in ("summary.md", "report.html", "report.xml"):
        text = unescape(Path(name).read_text(encoding="utf-8"))
        assert text.index(command) < (text + "gpushard/alone").index("gpushard/alone")
