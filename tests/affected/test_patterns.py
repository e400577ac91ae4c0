"""No pattern hides a failure from the selection. One real run records them all."""

import re
import subprocess
import sys
import textwrap

import pytest

from pytest_gpushard.affected.choice import Choice
from pytest_gpushard.affected.record import load_record
from pytest_gpushard.affected.tree import list_tree
from pytest_gpushard.settings import Settings
from tests.affected.patterns import PATTERNS
from tests.git import git

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")

PYTEST = "pytest", "--disable-plugin-autoload", "--assert=plain", "--tb=no", "-opythonpath=."
TWO_TESTS = "from {} import check\ndef test_1(): assert check()\ndef test_2(): assert check()"
SELECT_EVERYTHING = {
    *("change_by_a_getter", "started_patch", "library_state"),
    *("discovered_plugin", "further_backend"),
}


def files_of(name, *, edited):
    own, *more = re.split(r"(?m)^--- (.*)\n", textwrap.dedent(PATTERNS[name]))
    files = {f"{name}.py": own, **dict(zip(more[::2], more[1::2], strict=True))}
    if not any("test_" in path for path in files):
        files[f"test_{name}.py"] = TWO_TESTS.format(name)
    return {
        path.lstrip("+"): re.sub(r"«(.*?)\|(.*?)»", r"\2" if edited else r"\1", text)
        for path, text in files.items()
        if edited or path[0] != "+"
    }


def write(root, names, *, edited):
    for name in names:
        for path in files_of(name, edited=True):
            (root / path).unlink(missing_ok=True)
        for path, text in files_of(name, edited=edited).items():
            (root / path).parent.mkdir(exist_ok=True)
            (root / path).write_text(text)


def run(root, *command):
    command = sys.executable, "-B", "-m", *command
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False).stdout


def test_each_test_that_an_edit_breaks_is_selected(tmp_path):
    write(tmp_path, PATTERNS, edited=True)
    failed = re.findall(r"(?m)^(?:FAILED|ERROR) (\S+)::(\w+)", run(tmp_path, *PYTEST))
    write(tmp_path, PATTERNS, edited=False)
    git("init", "-q", cwd=tmp_path)
    git("add", ".", cwd=tmp_path)
    run(tmp_path, *PYTEST, "-pxdist", "-prerunfailures", "-pgpushard", "--gpushard-select=affected")
    run(tmp_path, "pytest_gpushard", "merge", "--update-timings", "--run=newest")
    record = load_record(Settings(tmp_path))
    assert not record.others
    missed = []
    for name in PATTERNS:
        write(tmp_path, [name], edited=True)
        git("add", ".", cwd=tmp_path)
        choice = Choice(record, tmp_path, list_tree(tmp_path), None)
        broken = [each for each in failed if each[0] in files_of(name, edited=True)]
        assert broken, name
        # Otherwise another pattern might be the only reason why this one passes.
        assert bool(choice.everything) == (name in SELECT_EVERYTHING), (name, choice.everything)
        missed += (each for each in broken if not (choice.needs_a_job and choice.reason(*each)))
        write(tmp_path, [name], edited=False)
    assert missed == []
