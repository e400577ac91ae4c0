"""The processes that ``tests/fakes/site/warm_python.py`` forks can stand for new ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks only on Linux")

LOOK = """
import json, os, pathlib, sys

def test_look():
    pathlib.Path("seen.json").write_text(json.dumps({
        "is forked": "warm_python" in sys.modules,
        "parent": os.getppid(),
        "has its own session": os.getsid(0) == os.getpid(),
        "arguments": sys.argv,
        "path": sys.path,
        "variables": {name: os.environ[name] for name in os.environ if "XDIST" not in name},
        "hash": hash("text"),
        "libraries": sorted({"click", "coverage", "numpy", "pynvml"} & sys.modules.keys()),
    }))
"""


@pytest.fixture(autouse=True)
def _one_hash_seed(suite, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED", "1"))
    suite.write("test_a.py", LOOK)


def look(suite, *arguments, **options):
    command = [sys.executable, "-m", "pytest", *suite.arguments(*arguments)]
    subprocess.run(command, check=True, **options)
    return json.loads(Path("seen.json").read_text())


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_fork_sees_what_a_new_process_does(suite, monkeypatch, tmp_path, workers):
    look(suite)  # The server starts before these changes.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SET_LATER", "1")
    forked = look(suite, workers, start_new_session=True)
    new = look(suite, workers, preexec_fn=os.setsid)
    assert (forked.pop("is forked"), new.pop("is forked")) == (True, False)
    if workers != "-n0":
        del forked["parent"], new["parent"]
    assert forked == new


def test_processes_that_would_draw_their_hash_seeds_are_not_forked(suite, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    assert not look(suite)["is forked"]


def test_a_project_that_shadows_an_imported_module_is_not_forked(suite):
    suite.write("readline.py", "")
    assert not look(suite)["is forked"]


@pytest.mark.usefixtures("no_shortcuts")
def test_a_test_may_ask_for_new_processes(suite):
    assert not look(suite)["is forked"]
