"""A feature narrows a run, and adds data to it, without the runner or the merge knowing of it."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import pytest_gpushard
from pytest_gpushard.merge import features
from pytest_gpushard.merge_api import Artifact
from pytest_gpushard.model import Attachment
from pytest_gpushard.modes import MODES, NORMAL
from pytest_gpushard.plugin import features as plugin_features
from pytest_gpushard.settings import Settings
from tests.plugin import example_feature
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
    files = [each for each in files if each.name != "features.py"]  # It only lists the features.
    assert files
    for file in files:
        text = file.read_text()
        assert not named.search(text), file
        assert "triton" not in text.lower(), file


@pytest.mark.parametrize("keeping", [["--update-timings"], ["--push", "--store=kept"]])
def test_a_features_data_reaches_the_reports_and_outlasts_the_receipts(
    suite, gpushard, monkeypatch, request, keeping
):
    report = example_feature.ThreadReport()
    for table, entry in ((features.FEATURES, report), (features.ARTIFACTS, report.artifact)):
        table.append(entry)
        request.addfinalizer(table.pop)
    monkeypatch.setitem(sys.modules, "pytest_gpushard.example.plugin", example_feature)
    monkeypatch.setitem(plugin_features.FEATURES, "example", lambda run: True)
    tests = suite.files(1, 2)

    for options in ([], ["-k", "test_1"]):
        shutil.rmtree(suite.path / ".gpushard", ignore_errors=True)
        assert suite.run("--gpushard", *options).ret == 0
        merged = gpushard("merge", "--html=report.html", *keeping)
        (count,) = example_feature.THREADS.of(suite.receipt().attempts[-1])
        for text in (merged.output, (suite.path / "report.html").read_text()):
            assert f"{tests[1]} left {count} threads" in text
    assert json.loads(gpushard("merge", "--json").stdout)["groups"][0]["threads"] == {
        tests[1]: count
    }
    store = suite.path / "kept" if "--push" in keeping else None
    kept = report.artifact.load(Settings(suite.path, {"store": store}))
    assert list(kept.read(example_feature.Document, 1, "").configs["default"]) == tests


def test_a_name_that_would_damage_stored_data_is_refused():
    with pytest.raises(ValueError, match="outcome"):
        Attachment("outcome", str)
    for name in ("runs", "two-words"):
        with pytest.raises(ValueError, match=name):
            type("Bad", (Artifact,), {"name": name})
