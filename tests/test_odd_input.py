"""Files as people save them, and values that no sane writer produces."""

import codecs
import gzip
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pytest_gpushard import command
from pytest_gpushard.benchmarks.baselines import (
    Baseline,
    new_baselines,
    read_baselines,
    update_baselines,
)
from pytest_gpushard.benchmarks.problems import parse_problems
from pytest_gpushard.disabled.entries import BadEntry, parse_target
from pytest_gpushard.disabled.lists import load_entries
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import Globs
from pytest_gpushard.matrix.pytorch import parse_job_list
from pytest_gpushard.matrix.rows import parse_matrix, read_matrix
from pytest_gpushard.model import MEASUREMENTS, Attempt, Measurement
from pytest_gpushard.receipts import read_receipt
from pytest_gpushard.settings import Settings, kinds
from pytest_gpushard.settings.loader import load_settings
from pytest_gpushard.settings.project import find_project
from pytest_gpushard.support.ci_env import detect_origin, detect_shard
from pytest_gpushard.support.downloads import read_source
from pytest_gpushard.support.files import parse_json, read_text
from pytest_gpushard.timings import load_table
from pytest_gpushard.timings.importer import Export

SAMPLES = Path(__file__).parent.parent / "data" / "samples"


def settings_with(path, name, value):
    return Settings(path.parent, {name: value})


def table_of(path):
    return load_table(settings_with(path, "timings", path), pytest.fail).table


def entries_of(path):
    return load_entries(settings_with(path, "disabled", (path,)), pytest.fail)


def jobs_of(path):
    return read_source(path, path.parent, lambda *args: parse_job_list(*args, pytest.fail), print)


READERS = {
    "receipt.jsonl": lambda path: read_receipt(path, pytest.fail),
    "timings.json": table_of,
    "pytest-split-durations.json": table_of,
    "pytest-junit.xml": Export.read,
    "pytorch-test-times.json": Export.read,
    "pytorch-test-class-times.json": Export.read,
    "disabled.json": entries_of,
    "disabled.txt": entries_of,
    "disabled-pytorch.json": entries_of,
    "baseline.json": read_baselines,
    "problems.json": lambda path: read_source(path, path.parent, parse_problems, pytest.fail),
    "jobs.json": jobs_of,
    "matrix.yml": lambda path: read_matrix(str(path)),
    "pyproject.toml": lambda path: load_settings(path.parent, path.parent, {}, {}).values,
    "tox.ini": lambda path: find_project(path.parent).testpaths,
}
TEXTS = {
    "jobs.json": '{"a":\n["me", "1", "url", "pull", "linux", "test"]}\n',
    "matrix.yml": "include:\n  - config: é\n",
    "pyproject.toml": '[tool.gpushard]\nserial = ["é.py"]\n',
    "tox.ini": "[pytest]\ntestpaths =\n  é\n  b\n",
}
FORMS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize(
    ("name", "form"),
    # Every pytest run looks into pyproject.toml, so that is never unpacked.
    [(n, f) for n in READERS for f in FORMS if (n, f) != ("pyproject.toml", "gzip")],
)
def test_how_a_file_is_saved_changes_nothing(tmp_path, name, form):
    text = TEXTS.get(name) or (SAMPLES / name).read_text(encoding="utf-8")
    path = tmp_path / name
    path.write_bytes(text.encode())
    plain = READERS[name](path)
    path.write_bytes(FORMS[form](text))
    assert plain
    assert READERS[name](path) == plain


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_another_encoding_is_refused_with_its_line(tmp_path, start):
    (tmp_path / "a.txt").write_bytes(start + "a\né".encode("latin-1"))
    with pytest.raises(GpushardError, match=r"a\.txt, line 2: this is not UTF-8 text"):
        read_text(tmp_path / "a.txt")


def test_bytes_that_are_not_text_fail_a_merge_only_in_a_receipt(gpushard, pytester):
    receipt = (SAMPLES / "receipt.jsonl").read_bytes()
    folder = pytester.mkdir("runs")
    (folder / "good.jsonl").write_bytes(receipt)
    plain = gpushard("merge", folder).exit_code
    (folder / "other.jsonl").write_bytes(b'{"a": "\xff"}')
    assert gpushard("merge", folder).exit_code == plain
    (folder / "good.jsonl").write_bytes(receipt + b"\xff")
    result = gpushard("merge", folder)
    assert result.exit_code == 3
    assert "good.jsonl holds bytes that are not text" in result.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n// why\n"b": 2}', "line 2: JSON allows no comments"),
        ("[1, 2, ]", "line 1: JSON allows no comma before a closing bracket"),
        ("```json\n[]\n```", "line 1: JSON allows no Markdown fence"),
        ("[1, 2,", "is truncated"),
    ],
)
def test_a_slip_in_json_is_named(text, message):
    with pytest.raises(GpushardError, match=message):
        parse_json(text, "a.json", "Correct it.")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pytest.ini", '[pytest]\naddopts = -k "a', "addopts: no closing quotation"),
        ("pytest.toml", "pytest = 1", "pytest is no table"),
        ("pytest.toml", "[pytest]\ntestpaths = 1", "testpaths must be text"),
        ("pytest.toml", '[pytest]\ntestpaths = ["a\\u0000/*"]', "testpaths must be text"),
        ("pyproject.toml", "tool = 1", "tool is no table"),
        ("pyproject.toml", "[[tool.pytest.ini_options]]", "ini_options is no table"),
        ("pyproject.toml", "[tool.pytest]\npython_files = [[]]", "python_files must be text"),
    ],
)
def test_a_fault_in_the_options_of_pytest_is_named(tmp_path, name, text, message):
    if name == "pytest.toml" and pytest.version_tuple < (9,):
        pytest.skip("pytest reads pytest.toml from version 9 on")
    (tmp_path / name).write_text(text)
    with pytest.raises(GpushardError, match=f"{name}: {message}"):
        find_project(tmp_path)


def test_a_path_with_a_nul_is_refused(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.gpushard]\ndir = "a\\u0000"')
    with pytest.raises(GpushardError, match="without a NUL"):
        load_settings(tmp_path, tmp_path, {}, {})


def test_open_brackets_in_a_list_take_no_time():
    brackets = "[" * 1_000_000
    assert kinds.texts(f"a[1,2]b,{brackets},c", Path()) == ("a[1,2]b", brackets, "c")


def test_a_yaml_number_that_overflows_is_refused():
    with pytest.raises(GpushardError, match="a value that JSON cannot"):
        parse_matrix("include: " + "1:" * 200 + "1.0", "the matrix")


@pytest.mark.parametrize(
    ("pattern", "start", "end"),
    [
        ("*a" * 20 + "b", "a" * 80, "b"),
        ("a.py::t[" + "*-" * 20 + "x]", "a.py::t[" + "1-" * 80, "x]"),
        ("**/" * 30 + "x", "a/" * 30, "x"),
        ("*" * 30 + "x", "a" * 80, "x"),
    ],
    ids=["name", "parameters", "folders", "stars"],
)
def test_many_stars_do_not_backtrack(pattern, start, end):
    globs = Globs([pattern, "*c*d"])
    assert globs.covers(start + end)
    assert not globs.covers(start)


@given(st.text("ab*?", max_size=8), st.text("ab", max_size=8))
def test_stars_in_parameters_match_as_in_a_shell(pattern, parameters):
    covered = Globs([f"*.py::t*[{pattern}]"]).covers(f"a.py::test[{parameters}]")
    assert covered is fnmatchcase(parameters, pattern)


def test_too_many_double_stars_are_refused():
    with pytest.raises(GpushardError, match="at most 3 times"):
        Globs(["**a" * 4])


def pattern_of(text):
    return parse_target(f't[r"{text}"]@regexp').pattern


@pytest.mark.parametrize("step", [".*", ".*?", ".*a", ".*a-"])
def test_many_stars_in_a_disabled_pattern_do_not_backtrack(step):
    pattern = pattern_of(step * 6 + "x")
    assert not pattern.match("a-" * 500)
    assert pattern.match("a-" * 500 + "xax")


PIECES = (".*", ".*?", "a", "b", "ab", "|", "$", r"\.*", "[].*a.*]", "(.*a.*)", "(?#.*a.*)")


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.text("ab.]\n", max_size=8))
def test_a_disabled_pattern_matches_as_written(text, parameters):
    assume(text.count("*") <= 6)
    assert bool(pattern_of(text).match(parameters)) is bool(re.match(text, parameters))


def test_clashing_flags_make_a_bad_entry():
    with pytest.raises(BadEntry, match="is invalid"):
        pattern_of("(?a)(?u)x")


@pytest.mark.filterwarnings("error")
def test_a_pattern_that_python_warns_of_still_applies():
    assert pattern_of("[[a]").match("[")


def receipt_with(tmp_path, fields, warn):
    header, *_, closing = (SAMPLES / "receipt.jsonl").read_text().splitlines()
    attempt = {"type": "attempt", "key": "a.py::t", "outcome": "passed", **fields}
    (tmp_path / "a.jsonl").write_text("\n".join([header, json.dumps(attempt), closing]))
    return read_receipt(tmp_path / "a.jsonl", warn)


@pytest.mark.parametrize(
    "fields",
    [
        {"growth": [{"probe": "a", "device": "", "sizes": [10**400], "verdict": "leak"}]},
        {"measurements": [{"median": 0.5, "spread": 0, "samples": 1, "flops": 1e308}]},
    ],
)
def test_a_number_that_would_overflow_leaves_its_receipt_incomplete(tmp_path, fields):
    warnings = []
    receipt = receipt_with(tmp_path, fields, warnings.append)
    assert (receipt.attempts, receipt.closing) == ([], None)
    assert re.search(r'line 2: .*"(sizes|flops)" of item 1 of .* of zero, not 1', warnings[0])


def test_a_vanishing_time_gives_no_infinite_rate(tmp_path):
    fields = {"measurements": [{"median": 1e-320, "spread": 0, "samples": 1, "flops": 1}]}
    (attempt,) = receipt_with(tmp_path, fields, pytest.fail).attempts
    assert attempt.measurements[0].flops_per_second is None


@pytest.mark.parametrize("figures", [(1e18, 0.0), (1e-15, 0.0), (0.5, -1.0)])
def test_an_impossible_measurement_does_not_spoil_the_baseline_file(tmp_path, figures):
    measurements = (Measurement(*figures, 1, name="odd"), Measurement(0.25, 0.1, 1))
    fresh = new_baselines(
        [Attempt("a.py::t", "passed", attachments=MEASUREMENTS.holding(*measurements))]
    )
    path = update_baselines(Settings(tmp_path), fresh)
    assert list(read_baselines(path).values()) == [Baseline(0.25, 0.1)]


def merge_with(gpushard, pytester, old, new, *options):
    text = (SAMPLES / "receipt.jsonl").read_text()
    assert old in text
    timed = '"line":2,"measurements":[{"median":0.5,"spread":0,"samples":1}]'
    path = pytester.makefile(".jsonl", text.replace(old, new).replace('"line":2', timed))
    return gpushard("merge", path, *options)


def test_a_receipt_cannot_add_lines_to_the_notes_of_a_merge(gpushard, pytester):
    tags = r'"tags":[["a","b\n::error::c"]]'
    result = merge_with(gpushard, pytester, '"tags":[]', tags, "--update-timings")
    assert r"Timings not taken from default a=b\n::error::c" in result.output
    assert "\n::error" not in result.output


def test_a_warning_stays_on_one_line(capsys):
    command.warn("a\n::error::b\x1b[0m")
    assert capsys.readouterr().err == "gpushard: warning: a\\n::error::b\\x1b[0m\n"


def test_an_endless_run_id_is_no_workflow_number(gpushard, pytester):
    run = f'"run":"{"9" * 5000}"'
    merge_with(gpushard, pytester, '"run":""', run, "--run=newest", "--pytorch-results=a.json")
    (record,) = json.loads((pytester.path / "a.json").read_text())
    assert "workflow_id" not in record


def test_an_endless_number_in_a_variable_is_no_number(tmp_path):
    assert detect_origin(tmp_path, {"GITHUB_RUN_ATTEMPT": "9" * 5000}).attempt == 1
    with pytest.raises(GpushardError, match="Set both to whole numbers"):
        detect_shard({"SHARD_NUMBER": "9" * 5000, "NUM_TEST_SHARDS": "2"})


@pytest.mark.parametrize(
    "line", ["repeats = 0x" + "f" * 5000, "dir" + ".a" * 2000 + " = 1"], ids=["long", "deep"]
)
def test_an_endless_value_in_the_table_is_refused(tmp_path, line):
    (tmp_path / "pyproject.toml").write_text(f"[tool.gpushard]\n{line}")
    with pytest.raises(GpushardError, match=r"pyproject\.toml"):
        load_settings(tmp_path, tmp_path, {}, {})
