"""From flaky to disabled to healthy to enabled, through real runs, merges and commands."""

import itertools
import json
from dataclasses import fields
from pathlib import Path

import pytest

from pytest_gpushard.disabled.cli import triage
from pytest_gpushard.disabled.triage import Thresholds
from pytest_gpushard.settings.loader import load_settings
from tests.fakes.github import REPO, FakeGitHub, timestamp

LIST = "disabled.json"
STEADY = "test_kernels.py::test_steady"
TESTS = """
import pathlib
import pytest

def test_steady(): pass

@pytest.mark.parametrize("case", {cases!r})
def test_shaky(case, tries={{}}):
    tries[case] = tries.get(case, 0) + 1
    assert tries[case] > 1 or case not in pathlib.Path("sick.txt").read_text().splitlines()
"""


def shaky(case):
    return f"test_kernels.py::test_shaky[{case}]"


class Project:
    def __init__(self, suite, gpushard, monkeypatch):
        self.suite, self.gpushard, self.monkeypatch = suite, gpushard, monkeypatch
        self.run_ids = itertools.count(1)
        monkeypatch.setenv("GITHUB_SHA", "a" * 40)
        monkeypatch.setenv("GITHUB_REF_NAME", "main")
        suite.write(LIST, '{"version": 1, "tests": []}')

    def write(self, *cases):
        self.suite.write("test_kernels.py", TESTS.format(cases=cases))
        self.sick(*cases)

    def sick(self, *cases):
        self.suite.write("sick.txt", "\n".join(cases))

    def job(self, *arguments):
        """One green CI run and its merge. Returns the tests that ran."""
        self.monkeypatch.setenv("GITHUB_RUN_ID", str(next(self.run_ids)))
        assert self.suite.run(f"--gpushard-disabled={LIST}", "--reruns=1", *arguments).ret == 0
        merged = self.gpushard("merge")
        assert merged.exit_code == 0, merged.output
        return set(self.suite.ran())

    def night(self, repeats):
        return self.job("--gpushard-mode=rerun-disabled-tests", f"--gpushard-repeats={repeats}")

    def triage(self, *arguments, exits=0):
        target = () if "--disabled" in arguments else ("--repo", REPO)
        result = self.gpushard("disabled", "triage", *target, *arguments)
        assert result.exit_code == exits, result.output
        return result.output

    def sync(self, *arguments):
        result = self.gpushard("disabled", "sync", "--repo", REPO, "--output", LIST, *arguments)
        assert result.exit_code == 0, result.output
        return self.listed()

    def listed(self):
        rows = json.loads((self.suite.path / LIST).read_text())["tests"]
        return {row["test"]: row.get("platforms", []) for row in rows}


@pytest.fixture
def hub(monkeypatch):
    with FakeGitHub() as hub:
        yield hub.install(monkeypatch)


@pytest.fixture
def project(hub, suite, gpushard, monkeypatch):
    return Project(suite, gpushard, monkeypatch)


def test_the_whole_life_of_a_flaky_test_at_the_default_thresholds(project, hub):
    test = shaky("<b>@team: #1, x")
    project.write("<b>@team: #1, x")
    for _ in range(2):
        project.job()
    assert "Nothing to disable" in project.triage("--apply")
    project.job()
    assert f"disable {test}\n  Flaky in 3 jobs" in project.triage()
    assert hub.writes == []

    assert "Opened" in project.triage("--apply")
    rate, error, replay, command = hub.issues[1]["body"].split("```")[1].splitlines()[2:]
    assert rate == "  Rate: 50.0% (3 of 6 attempts failed)"
    assert error.startswith("  First error: ")
    assert "1 > 1" in error
    assert replay.endswith(f"pytest --gpushard-replay=RECEIPT '--gpushard-replay-until={test}'")
    assert command == f"  Find the cause: gpushard bisect '{test}'"
    assert "Nothing to disable" in project.triage("--apply")
    assert project.sync() == {test: []}
    assert project.job() == {STEADY}

    project.sick()
    assert project.night(150) == {test}
    output = project.triage("--apply")
    assert "Nothing to disable" in output
    assert "14 more days without a change to its entry." in output
    hub.issues[1]["updated_at"] = timestamp(days_ago=15)
    assert "Closed" in project.triage("--apply")
    assert "Nothing to disable" in project.triage("--apply")
    assert (len(hub.issues), hub.issues[1]["state"]) == (1, "closed")
    (comment,) = hub.comments[1]
    assert "Passed 150 times" in comment["body"]
    assert project.sync("--force") == {}
    assert project.job() == {STEADY, test}


def test_the_same_life_in_a_json_list(project, hub):
    options = ("--disabled", LIST, "--apply", "--jobs=1", "--passes=3", "--quiet-days=0")
    project.write("a")
    project.job()
    (proposal,) = json.loads(project.triage(*options, "--json"))["disable"]
    assert proposal["key"] == shaky("a")
    assert "Nothing to disable" in project.triage(*options)
    assert project.job() == {STEADY}
    project.sick()
    project.night(3)
    assert f"enable {shaky('a')}" in project.triage(*options)
    assert "Nothing to disable" in project.triage(*options)
    assert (project.listed(), hub.requests) == ({}, [])


def test_an_aggregate_issue_loses_only_the_cured_lines(project, hub):
    options = ("--apply", "--jobs=1", "--passes=2", "--quiet-days=0")
    project.write(*"abcde")
    project.job()
    project.triage(*options)
    assert list(project.sync()) == [shaky(case) for case in "abcde"]
    assert hub.issues[1]["body"].count("gpushard bisect") == 5
    project.sick(*"bd")
    project.night(2)
    project.triage(*options)
    assert list(project.sync()) == [shaky("b"), shaky("d")]
    assert "Nothing to disable" in project.triage(*options)
    assert [each.method for each in hub.writes] == ["POST", "PATCH", "POST"]


def test_a_closed_issue_is_reopened_only_by_a_later_flake(project, hub):
    project.write("a")
    project.job()
    title = f"DISABLED {shaky('a')}"
    issue = hub.add_issue(title, "Platforms: win", labels=["disabled-test"], state="closed")
    issue["updated_at"] = timestamp(days_ago=-1)
    assert "Nothing to disable" in project.triage("--apply", "--jobs=1")
    issue["updated_at"] = timestamp(days_ago=1)
    assert "Reopened" in project.triage("--apply", "--jobs=1")
    assert project.sync() == {shaky("a"): []}
    assert (len(hub.issues), len(hub.comments[1])) == (1, 1)
    assert f"gpushard bisect '{shaky('a')}'" in hub.comments[1][0]["body"]


@pytest.mark.parametrize("target", [(), ("--disabled", LIST)], ids=["issues", "list"])
def test_a_test_is_disabled_only_in_the_configs_where_it_is_flaky(project, hub, target):
    project.write("a")
    for config, platforms in (("h100", ["h100"]), ("a100", ["a100", "h100"])):
        assert shaky("a") in project.job(f"--gpushard-config={config}")
        project.triage(*target, "--apply", "--jobs=1")
        assert (project.listed() if target else project.sync()) == {shaky("a"): platforms}
        assert "Nothing to disable" in project.triage(*target, "--apply", "--jobs=1")
    assert len(hub.issues) == (0 if target else 1)


def test_a_lagging_search_and_a_strangers_issue_change_nothing(project, hub):
    hub.search_lags = True
    hub.add_issue(f"DISABLED {shaky('a')}", by="NONE")
    project.write("a")
    project.job()
    for _ in range(2):
        project.triage("--apply", "--jobs=1")
    assert len(hub.writes) == 1


def test_a_dropped_label_is_an_error_and_breeds_no_second_issue(project, hub):
    hub.keeps_labels = False
    project.write("a")
    project.job()
    for _ in range(2):
        assert "disables nothing" in project.triage("--apply", "--jobs=1", exits=2)
    assert len(hub.issues) == 1


def test_a_broken_machine_disables_nothing(project, hub):
    project.write(*"abcdef")
    project.job()
    assert "broken machine" in project.triage("--apply", "--jobs=1", exits=1)
    assert hub.writes == []
    assert "Opened" in project.triage("--apply", "--jobs=1", "--max-share=0.9")


def test_thresholds_come_from_the_table_and_options_override_it(project, hub):
    project.write("a", "b")
    project.job()
    table = "[tool.gpushard.triage]\njobs = 1\naggregate-from = 2\ndefault-branch = {}"
    project.suite.write("pyproject.toml", table.format("['trunk']"))
    assert "it needs a flaky job on trunk." in project.triage()
    assert f"disable {shaky('a')}" in project.triage("--default-branch=main")
    project.suite.write("pyproject.toml", table.format("[]"))
    assert "2 more flaky jobs" in project.triage("--jobs=3")
    project.triage("--apply")
    assert [each["title"].split()[1] for each in hub.issues.values()] == ["MULTIPLE"]


def test_the_manual_shows_every_threshold_with_its_default(tmp_path):
    page = (Path(__file__).parents[2] / "docs/disabled.md").read_text()
    table = page[page.index("[tool.gpushard.triage]") :].split("```")[0]
    (tmp_path / "pyproject.toml").write_text(table)
    shown = {f"--{key}": value for key, value in load_settings(tmp_path, tmp_path, {}, {}).triage}
    defaults = {option.opts[0]: option.default for option in triage.params}
    assert shown == {flag: defaults[flag] for flag in shown}
    assert len(shown) == len(fields(Thresholds)) + 1


def test_triage_without_a_history_says_so(project):
    assert "gpushard merge" in project.triage(exits=2)
