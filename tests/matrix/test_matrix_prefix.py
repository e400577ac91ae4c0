"""``matrix runner-prefix``."""

import json

import pytest

from pytest_gpushard.matrix.pytorch import Run, enabled_experiments, parse_rollout
from tests.fakes.github import REPO, FakeGitHub

SETTINGS = """```
experiments:
  other: {rollout_perc: 0, all_branches: true}
  lf: {rollout_perc: 100}
  extra: {rollout_perc: 100, default: false}
---
@in,lf,other:250
@out,-lf
@never,other:0
#@comment,-lf
```"""


@pytest.fixture
def prefix(gpushard, pytester):
    def prefix(*arguments, settings=SETTINGS):
        file = [pytester.makefile(".txt", settings=settings)] if settings else []
        result = gpushard("matrix", "runner-prefix", *file, *arguments)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)["label-type"], result.stderr

    return prefix


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--user=comment", "lf."),
        ("--user=In", "lf.other."),
        ("--user=in --canary", "lf.c.other."),
        ("--user=in --user=out", "other."),
        ("--user=in --user=never", "lf."),
        ("--user=in --branch=release/2.9", "other."),
        ("--branch=maintenance", "lf."),
        ("--opt-out=lf", ""),
        ("--arc --user=in", "lf-"),
        ("--arc --user=in --user=out", "mt-"),
        ("--arc --label=no-runner-experiments", "mt-"),
        ("--eligible=extra", "extra."),
        ("--user=in --eligible=extra --eligible=other", "other."),
        ("--user=in --label=no-runner-experiments", ""),
    ],
)
def test_the_first_rule_that_applies_decides(prefix, arguments, expected):
    assert prefix(*arguments.split())[0] == expected


def test_the_draw_follows_the_run_and_the_percentage():
    rollout = parse_rollout("experiments: {lf: {rollout_perc: 25}}\n---", "settings", print)

    def draws():
        return [bool(enabled_experiments(rollout, Run(str(run), "", ()))) for run in range(2000)]

    assert draws() == draws()
    assert 440 < sum(draws()) < 560


@pytest.mark.parametrize(
    "settings",
    [
        "experiments: [\n---",
        "experiments: [lf]\n---",
        "experiments: {lf: {rollout_perc: many}}\n---",
        "experiments: {lf: {rollout_percent: 100}}\n---",
        "experiments: {-lf: {rollout_perc: 100}}\n---",
        "<html>",
    ],
)
def test_bad_settings_give_a_warning_and_no_prefix(prefix, settings):
    label, warning = prefix(settings=settings)
    assert (label, "settings.txt" in warning) == ("", True)


def test_under_actions_the_settings_come_from_an_issue(prefix, pytester, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTOR", "in")
    monkeypatch.setenv("GITHUB_OUTPUT", str(pytester.path / "outputs"))
    with FakeGitHub().install(monkeypatch) as github:
        github.add_issue("Experiments")
        assert "has no comment" in prefix(f"--issue={REPO}#1", settings=None)[1]
        github.comments[1].append({"body": SETTINGS.replace("\n", "\r\n")})
        prefix(f"--issue={REPO}#1", settings=None)
    assert (pytester.path / "outputs").read_text() == "label-type=\nlabel-type=lf.other.\n"
