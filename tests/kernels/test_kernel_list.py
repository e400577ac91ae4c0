"""The kernel list follows the runs, and refuses what it cannot read."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.kernels.ahead import COMPILATIONS, Compilation, Recipe, kernel_list
from pytest_gpushard.kernels.ahead.kernel_list import (
    KernelList,
    KernelLists,
    likely_tests,
)
from pytest_gpushard.kernels.autotune import TUNINGS, Tuning
from pytest_gpushard.merge_api import Kept
from pytest_gpushard.model import (
    Attempt,
    FileTimings,
    Group,
    Selection,
    TimingTable,
)
from pytest_gpushard.settings import Settings
from tests.schemas import validate

SCHEMA = Path(__file__).parents[2] / "data" / "schemas" / "kernels.schema.json"
A, B, C = (Recipe("kernels", name, "sm90", "{}") for name in "abc")
FILE_NAME = "gpushard-kernels.json.gz"
TABLES = {"default": TimingTable({"t.py": FileTimings(dict.fromkeys("xyz", 1.0))})}


def attempt(name, outcome, *compilations):
    return Attempt(f"t.py::{name}", outcome, attachments=COMPILATIONS.holding(*compilations))


def groups(*attempts):
    return [SimpleNamespace(group=Group(), attempts_by_shard={1: attempts})]


def test_a_pass_replaces_a_tests_kernels_and_a_failure_only_adds():
    tests = {f"t.py::{name}": (A,) for name in ("x", "y", "z")} | {"t.py::deleted": (C,)}
    old = {"default": KernelList(tests, {A: 1.0, C: 1.0}), "other": KernelList()}
    run = groups(
        attempt("x", "passed", Compilation("b", 0.256, recipe=B)),
        attempt("y", "failed", Compilation("b", cached=True), Compilation("d", obstacle="odd")),
    )
    new = KernelLists().refresh(Kept(kernel_list.render(old).decode(), "old"), run, TABLES)
    assert kernel_list.parse(Kept(new.data.decode(), "new")) == {
        "default": KernelList(
            {"t.py::x": (B,), "t.py::y": (A, B), "t.py::z": (A,)}, {A: 1.0, B: 0.26}
        ),
        "other": KernelList(),
    }


def test_the_file_changes_only_with_the_kernels(tmp_path):
    contents = []
    for seconds, cached in ((0.001, True), (2.0, False), (3.0, False), (0.001, True)):
        run = groups(attempt("x", "passed", Compilation("a", seconds, cached, A)))
        KernelLists().update_file(Settings(tmp_path, {}), run, TABLES)
        contents.append((tmp_path / FILE_NAME).read_bytes())
    assert kernel_list.load_list(Settings(tmp_path, {})).seconds == {A: 2.0}
    assert contents[0] != contents[1] == contents[2] == contents[3]


RECIPES = st.builds(Recipe, st.text(), st.text(), st.text(), st.text())


@given(st.dictionaries(st.text(), st.lists(RECIPES, max_size=3).map(tuple), max_size=4))
def test_any_list_is_read_as_it_was_written(tmp_path, tests):
    lists = {"default": KernelList(tests, {each: 0.5 for own in tests.values() for each in own})}
    (tmp_path / FILE_NAME).write_bytes(data := kernel_list.render(lists))
    validate(json.loads(data), json.loads(SCHEMA.read_text()))
    assert kernel_list.parse(KernelLists().load(Settings(tmp_path, {}))) == lists


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 3}', "version 3"),
        ('{"version": 1, "configs": {"a": {"kernels": [], "tests": {"t": [0]}}}}', "not listed"),
        ('{"version": 1, "configs": {"a": {"kernels": [], "tests": {"t": [-1]}}}}', "from 0"),
    ],
)
def test_a_bad_or_newer_list_is_refused_untouched(tmp_path, text, message):
    (tmp_path / FILE_NAME).write_text(text)
    run = groups(attempt("x", "passed", Compilation("a", recipe=A)))
    with pytest.raises(GpushardError, match=message):
        KernelLists().update_file(Settings(tmp_path, {}), run, TABLES)
    assert (tmp_path / FILE_NAME).read_text() == text


def test_the_first_guess_takes_the_selected_files_in_turn(tmp_path):
    keys = ["a/x.py::1", "a/x.py::2", "a/y.py::1", "b/z.py::1"]
    guess = likely_tests(keys, Settings(tmp_path, {}), Selection(paths=("a",)))
    assert guess == ["a/x.py::1", "a/y.py::1", "a/x.py::2"]


@pytest.mark.parametrize(("autotune", "needed"), [("full", [A, B]), ("reuse", [A]), ("first", [A])])
def test_a_kernel_that_lost_is_compiled_only_for_real_tuning(tmp_path, autotune, needed):
    compiled = COMPILATIONS.holding(Compilation("a", recipe=A), Compilation("b", recipe=B))
    tuned = TUNINGS.holding(Tuning("k", "tuned", "N: 1", "source", "key", "a", ("b",)))
    run = groups(Attempt("t.py::x", "passed", attachments=compiled | tuned))
    KernelLists().update_file(Settings(tmp_path, {}), run, TABLES)
    # A later run without compile-ahead records winners alone, and must lose no kernel.
    run = groups(Attempt("t.py::x", "passed", attachments=tuned))
    KernelLists().update_file(Settings(tmp_path, {}), run, TABLES)
    listed = kernel_list.load_list(Settings(tmp_path, {"autotune": autotune}))
    assert list(listed.needed_by(["t.py::x"])) == needed
