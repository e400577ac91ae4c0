"""Finding and reading the timings that a plan is made from."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import MAX_SECONDS, FileTimings, Filters, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.timings import load_table, native
from pytest_gpushard.timings.native import DurationFilter, rounded
from tests.schemas import validate

DATA = Path(__file__).parents[2] / "data"
SAMPLE = DATA / "samples" / "timings.json"
SCHEMA = json.loads((DATA / "schemas" / "timings.schema.json").read_text())


def load(root, warn=pytest.fail, **values):
    return load_table(Settings(root, values), warn)


def parse(text):
    return native.Reader(json.loads(text), "file", DurationFilter("file")).tables()


def ours(**table):
    return json.dumps({"version": 1, "configs": {"default": table}})


def test_the_sample_fits_the_schema_and_is_as_we_write_it():
    text = SAMPLE.read_text()
    validate(json.loads(text), SCHEMA)
    assert native.render(parse(text)) == text


names = st.text(max_size=6)
seconds = st.floats(0, MAX_SECONDS).map(rounded)
durations = st.dictionaries(names, seconds, max_size=3)
sets = st.frozensets(names, max_size=2)
files = st.builds(FileTimings, durations, seconds, durations, durations, sets, sets)
tables = st.builds(
    TimingTable,
    st.dictionaries(st.sampled_from(["a.py", "é/b c.py"]), files),
    st.integers(1, 64),
    seconds,
    st.builds(Filters, names, names, st.tuples(names), st.tuples(names)),
    preload=st.lists(names, max_size=2).map(tuple),
)


@given(st.dictionaries(names, tables, max_size=2))
def test_every_field_survives_writing(configs):
    text = native.render(configs)
    validate(json.loads(text), SCHEMA)
    assert parse(text) == configs


def test_the_named_file_beats_ours_which_beats_pytest_splits(tmp_path):
    assert load(tmp_path).path is None
    assert load(tmp_path).table == TimingTable()
    (tmp_path / ".test_durations").write_text('{"split.py::test": 1}')
    assert list(load(tmp_path).table.files) == ["split.py"]
    (tmp_path / "gpushard-timings.json").write_text(ours(files={"ours.py": {}}))
    assert list(load(tmp_path).table.files) == ["ours.py"]
    assert list(load(tmp_path, timings=tmp_path / ".test_durations").table.files) == ["split.py"]
    with pytest.raises(GpushardError, match=r"gone\.json .* does not exist"):
        load(tmp_path, timings=tmp_path / "gone.json")


def test_a_config_falls_back_to_default_and_then_to_nothing(tmp_path):
    warnings = []
    assert load(tmp_path, timings=SAMPLE, config="h100").table.filters.markexpr == "gpu"
    assert load(tmp_path, warnings.append, timings=SAMPLE, config="a10").table.workers == 4
    (tmp_path / "gpushard-timings.json").write_text(native.render({"h100": TimingTable()}))
    assert load(tmp_path, warnings.append, config="a10").table == TimingTable()
    assert "'default' stand in" in warnings[0]
    assert "it has: 'h100'" in warnings[1]


@pytest.mark.parametrize("shape", [dict, list])
@pytest.mark.parametrize(
    "encode",
    [str.encode, lambda text: text.encode("utf-16"), lambda text: gzip.compress(text.encode())],
)
def test_pytest_splits_keys_become_plain(tmp_path, shape, encode):
    pairs = [("v@2\\a.py::one@gpu", 1), ("v@2/a.py::two[a@b]", 2), ("v@2/a.py::T::t[\\::@]@g", 3)]
    (tmp_path / ".test_durations").write_bytes(encode(json.dumps(shape(pairs))))
    assert load(tmp_path).table.files == {
        "v@2/a.py": FileTimings({"one": 1, "two[a@b]": 2, "T::t[\\::@]": 3})
    }


@pytest.mark.parametrize("ours_too", [False, True])
def test_impossible_values_are_dropped_with_one_warning(tmp_path, ours_too):
    bad = [float("nan"), float("inf"), -1, "2", None, True, 1.6e9, 10**400, []]
    tests = {"good": 1.5} | {f"bad{i}": value for i, value in enumerate(bad)}
    flat = json.dumps({f"a.py::{name}": value for name, value in tests.items()})
    text = ours(files={"a.py": {"tests": tests}}) if ours_too else flat
    (tmp_path / "gpushard-timings.json").write_text(text)
    warnings = []
    assert load(tmp_path, warnings.append).table.files["a.py"].tests == {"good": 1.5}
    [warning] = warnings
    assert "dropped 9 impossible durations (first: 'a.py::bad0' is nan)" in warning


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (SAMPLE.read_text()[:300], "truncated"),
        ("<!DOCTYPE html><html>", "HTML"),
        ('{"version": 2}', "Upgrade"),
        ('{"version": 1}', '"configs" must be an object'),
        ('{"message": "Not Found"}', "holds no timings"),
        ("[1, 2]", "holds no timings"),
        (ours(files={}, workers=0), '"workers"'),
        (ours(files={"a.py": {"alone": "test"}}), "\"alone\" of 'a.py'"),
        (ours(files={}, filters={"keyword": 3}), '"keyword"'),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "gpushard-timings.json").write_text(text)
    with pytest.raises(GpushardError, match=rf"gpushard-timings\.json.*{cause}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("suite", "tests", "files"), [("localstack", 5143, 255), ("pennylane-jax", 15221, 225)]
)
def test_real_durations(corpus, tmp_path, suite, tests, files):
    table = load(tmp_path, timings=corpus / "durations" / f"{suite}.json.gz").table
    assert len(table.files) == files
    assert sum(len(each.tests) for each in table.files.values()) == tests


def test_loading_imports_no_xml_parser_and_no_lock():
    code = "import sys, pytest_gpushard.timings; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"xml", "pyexpat", "filelock"} & set(modules)
