"""Whatever a table, a variable or an earlier flag turns on, the command line can turn off."""

import json

import click
import pytest

from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.loader import load_settings
from pytest_gpushard.settings.project import find_project
from tests.cli.test_command_line import commands

SWITCHES = [each for each in Settings.declared().values() if each.is_switch]
FLAKY = "import os\ndef test(): assert os.path.exists('ran') or open('ran', 'w').close()"


@pytest.mark.parametrize("setting", SWITCHES, ids=lambda each: each.name)
@pytest.mark.parametrize(
    ("endings", "value"), [(["", "=false"], False), (["=false", ""], True), (["=true"], True)]
)
def test_the_last_flag_of_a_switch_wins(pytester, monkeypatch, setting, endings, value):
    words = [*(setting.flag + each for each in endings), "test_a.py"]
    pytester.makepyfile(test_a="")
    config = pytester.parseconfig(*words)
    assert (config.getoption(setting.flag), config.args) == (value, ["test_a.py"])
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(words))
    assert find_project(pytester.path).flags == {setting.name: value}


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_resume_can_be_turned_off(suite, monkeypatch, workers):
    suite.files(2, 1)
    suite.write("pyproject.toml", "[tool.gpushard]\nresume = true")
    monkeypatch.setenv("GPUSHARD_RESUME", "true")
    for _ in range(2):
        words = workers, "--gpushard-resume", "test_0.py", "--gpushard-resume=false"
        suite.run(*words).assert_outcomes(passed=1)


def test_a_switch_of_the_command_can_be_turned_off(suite, gpushard, monkeypatch):
    suite.write("test_a.py", FLAKY)
    assert suite.run("--gpushard", "--reruns=1").ret == 0
    suite.write("pyproject.toml", "[tool.gpushard]\nfail-on-flaky = true")
    monkeypatch.setenv("GPUSHARD_FAIL_ON_FLAKY", "true")
    assert gpushard("merge").exit_code == 1
    assert gpushard("merge", "--fail-on-flaky", "--gpushard-fail-on-flaky=false").exit_code == 0
    assert gpushard("merge", "--fail-on-flaky=false", "--fail-on-flaky", ".gpushard").exit_code == 1
    assert gpushard("merge", "--fail-on-flaky=maybe").exit_code == 2
    words = "--fail-on-flaky=false", "--push", "--push=false", "--json=true"
    assert json.loads(gpushard("merge", *words).stdout)["status"] == "passed"


def test_every_switch_of_every_command_can_be_turned_off():
    leaves = [each for _, each in commands() if not isinstance(each, click.Group)]
    switches = [(c, o) for c in leaves for o in c.params if getattr(o, "is_flag", False)]
    assert switches
    for command, option in switches:
        words = [option.opts[0], f"{option.opts[0]}=false"]
        context = command.make_context("gpushard", words, resilient_parsing=True)
        assert context.params[option.name] is False


def test_a_value_that_looks_like_a_switch_stays_a_value(suite, gpushard):
    words = "test_a.py", "--disabled=list.json", "--reason", "--quarantine=true"
    assert gpushard("disabled", "add", *words).exit_code == 0
    (entry,) = json.loads((suite.path / "list.json").read_text())["tests"]
    assert (entry["reason"], entry["action"]) == ("--quarantine=true", "skip")


@pytest.mark.parametrize("name", ["store", "queue", "keep-cache", "clocks", "problems", "replay"])
def test_off_undoes_the_table(tmp_path, name):
    value = "redis://localhost" if name == "queue" else "auto"
    (tmp_path / "pyproject.toml").write_text(f"[tool.gpushard]\n{name} = '{value}'")
    assert load_settings(tmp_path, tmp_path, {}, {}).values[name]
    assert load_settings(tmp_path, tmp_path, {name: "off"}, {}).values[name] is None


@pytest.mark.parametrize("name", [n for n, each in Settings.declared().items() if each.repeatable])
def test_an_empty_flag_empties_a_list(tmp_path, name):
    (tmp_path / "pyproject.toml").write_text(f"[tool.gpushard]\n{name} = 'jobs=1'")
    assert load_settings(tmp_path, tmp_path, {}, {}).values[name]
    assert load_settings(tmp_path, tmp_path, {name: [""]}, {}).values[name] == ()
