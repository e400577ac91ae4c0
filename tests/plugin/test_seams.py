"""A feature narrows a run, and adds data to it, without the runner or the merge knowing of it."""

import json
import re
from pathlib import Path

import pytest

import pytest_gpushard
from pytest_gpushard.model import Attachment
from pytest_gpushard.modes import MODES, NORMAL
from tests.suite import together

A_FEATURE = """
from pytest_gpushard.model import Attachment
from pytest_gpushard.plugin.fixtures import RUN

LENGTHS = Attachment("lengths", int)

def pytest_sessionstart(session):
    if "ONLY" in os.environ:
        selections = session.config.stash[RUN].seams.selections
        selections["a name"] = lambda item: item.name == os.environ["ONLY"]

def pytest_runtest_call(item):
    item.config.stash[RUN].attach(LENGTHS, len(item.name), len(item.nodeid))
"""


@pytest.mark.parametrize("shards", [1, 2])
def test_a_selection_is_recorded_and_costs_no_timings(suite, gpushard, monkeypatch, shards):
    suite.files(1, 3)
    suite.conftest(A_FEATURE)
    suite.shards(shards)
    assert gpushard("merge", "--update-timings").exit_code == 0
    timings = (suite.path / "gpushard-timings.json").read_text()

    monkeypatch.setenv("ONLY", "test_1")
    assert together(suite.shards(shards)) == ["test_0.py::test_1"]
    assert suite.receipt().plan.selected_by == ("a name",)
    merged = gpushard("merge", "--update-timings", "--strict", "--json")
    assert (merged.exit_code, json.loads(merged.stdout)["unseen"]) == (0, [])
    assert (suite.path / "gpushard-timings.json").read_text() == timings


@pytest.mark.parametrize("workers", [0, 1])
def test_attached_values_reach_the_receipt(suite, workers):
    suite.files(1, 2)
    suite.conftest(A_FEATURE)
    assert suite.run("--gpushard", f"-n{workers}").ret == 0
    lengths = Attachment("lengths", int)
    assert list(map(lengths.of, suite.receipt().attempts)) == [(6, 17), (6, 17)]


@pytest.mark.parametrize("folder", ["merge", "store", "runner"])
def test_the_core_names_neither_a_mode_nor_triton(folder):
    names = [name for name in MODES if name != NORMAL.name]
    named = re.compile("|".join([*names, "LEAK_CHECK", "RERUN_DISABLED"]))
    files = list((Path(pytest_gpushard.__file__).parent / folder).rglob("*.py"))
    assert files
    for file in files:
        text = file.read_text()
        assert not named.search(text), file
        assert "triton" not in text.lower(), file
