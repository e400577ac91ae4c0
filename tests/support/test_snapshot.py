"""A snapshot puts objects back in place, and leaves alone what must keep in step with the world."""

import copy
import io
import random
import sqlite3
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.support import snapshot as module
from pytest_gpushard.support.snapshot import Snapshot


def saved(*roots, temp=None):
    snapshot = Snapshot([sys.modules[__name__]], temp)
    snapshot.add(roots)
    return snapshot


@dataclass(slots=True)
class Box:
    held: object


def holders(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(st.integers(0, 9), inner)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, deque)),
        *(dicts.map(kind) for kind in (dict, OrderedDict, lambda d: defaultdict(list, d))),
        *(inner.map(kind) for kind in (Box, lambda held: SimpleNamespace(held=held))),
    )


LEAVES = st.integers() | st.binary().map(bytearray) | st.text("ab").map(Counter)


def spoil(value):
    if hasattr(value, "held"):
        spoil(value.held)
        value.held = None
    elif not isinstance(value, int):
        for each in value.values() if isinstance(value, dict) else value:
            spoil(each)
        if isinstance(value, dict):
            value["more"] = value.popitem() if value else 1
        elif not isinstance(value, tuple):
            value.append(7)
            value.reverse()


@given(st.recursive(LEAVES, holders, max_leaves=10))
def test_nested_data_comes_back_each_time(value):
    expected, snapshot = repr(copy.deepcopy(value)), saved(value)
    for _ in range(2):
        spoil(value)
        snapshot.restore()
        assert repr(value) == expected


def test_what_has_a_position_goes_back_to_it():
    numbers, text, generator = iter([1, 2]), io.StringIO("ab"), random.Random(0)

    def draw():
        return next(numbers), text.read(1), generator.random()

    snapshot, first = saved([numbers, text, generator]), draw()
    snapshot.restore()
    assert draw() == first


def test_a_database_in_memory_loses_its_new_rows():
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1)")
        snapshot = saved(database)
        database.execute("INSERT INTO t VALUES (2)")
        database.commit()
        snapshot.restore()
        assert database.execute("SELECT n FROM t").fetchall() == [(1,)]


def test_only_temporary_files_that_no_variable_names_come_back(tmp_path, monkeypatch):
    folders = own, cache, project = [tmp_path / name for name in ("temp/a", "temp/b", "project")]
    monkeypatch.setenv("KERNEL_CACHE", str(cache))
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "old").write_text("old")
    snapshot = saved(str(own), cache, project, temp=tmp_path / "temp")
    for folder in folders:
        (folder / "old").write_text("new")
        (folder / "new").mkdir()
        (folder / "new" / "link").symlink_to(project)
    snapshot.restore()
    states = [((each / "old").read_text(), (each / "new").exists()) for each in folders]
    assert states == [("old", False), ("new", True), ("new", True)]


def test_threads_and_open_files_are_left_alone(tmp_path):
    with ThreadPoolExecutor(1) as pool, (tmp_path / "log").open("w") as log:
        holder = {"log": log}
        snapshot = saved(pool, holder)
        pool.submit(int)
        holder["log"] = None
        snapshot.restore()
        assert (len(pool._threads), holder) == (1, {"log": None})


def test_copies_stay_within_the_limit(monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 1000)
    large, small = bytearray(2000), bytearray(1)
    snapshot = saved(large, small)
    large[0] = small[0] = 1
    snapshot.restore()
    assert (large[0], small[0]) == (1, 0)


def test_arrays_and_seeded_generators_come_back_and_unseeded_ones_go_on():
    numpy = pytest.importorskip("numpy")
    array, generators = numpy.zeros(4), [numpy.random.default_rng(seed) for seed in (0, None)]
    snapshot = saved(array, generators)
    array += 1
    first = [each.random() for each in generators]
    snapshot.restore()
    assert not array.any()
    assert [each.random() in first for each in generators] == [True, False]


def test_a_model_and_its_optimizer_lose_a_step():
    torch = pytest.importorskip("torch")
    model, matrix = torch.nn.Linear(2, 2), torch.arange(6.0).view(2, 3)
    optimizer, weight = torch.optim.Adam(model.parameters()), model.weight.tolist()
    snapshot = saved(model, optimizer, matrix)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    model.half().eval().requires_grad_(False)
    matrix.t_().add_(1)
    snapshot.restore()
    assert (model.weight.tolist(), model.weight.grad, optimizer.state) == (weight, None, {})
    assert model.training
    assert model.weight.requires_grad
    assert matrix.tolist() == [[0, 1, 2], [3, 4, 5]]
