"""Tests that passed in the last recorded run do not begin to skip in silence."""

import json
import shutil
from pathlib import Path

import pytest

from tests.merge.test_merge import problems

TIMINGS = Path("gpushard-timings.json")
KERNELS = """
import os, pytest
@pytest.mark.parametrize("n", range(5))
def test_kernel(n):
    if n < int(os.getenv("BROKEN", 0)): pytest.skip("no CUDA")
    assert not os.getenv("FAILING")
@pytest.mark.skip
@pytest.mark.parametrize("n", range(9))
def test_never(n): pass
"""


@pytest.fixture
def run(suite, monkeypatch):
    """Run the suite on a machine that has kept only the timings, with so many tests broken."""
    suite.write("test_a.py", KERNELS)

    def run(broken, *options):
        shutil.rmtree(".gpushard", ignore_errors=True)
        monkeypatch.setenv("BROKEN", str(broken))
        suite.run("--gpushard", *options)

    return run


@pytest.fixture
def recorded(run, gpushard):
    run(0)
    assert problems(gpushard, "--update-timings") == (0, {})


def named(gpushard):
    (group,) = json.loads(gpushard("merge", "--json").stdout)["groups"]
    return [each["test"] for each in group["newly_skipped"]]


@pytest.mark.usefixtures("recorded")
def test_a_few_new_skips_are_named_in_every_report(run, gpushard, monkeypatch):
    run(2)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    merged = gpushard("merge", "--html=report.html")
    assert (merged.exit_code, merged.output.endswith("; 2 tests newly skipped\n")) == (0, True)
    section = Path("report.html").read_text().partition('id="skips"')[2].partition("</section>")[0]
    for text in (merged.output, Path("summary.md").read_text(), section):
        assert "test_a.py::test_kernel[1]" in text
        assert "no CUDA" in text
        assert "test_never" not in text
    assert named(gpushard) == ["test_a.py::test_kernel[0]", "test_a.py::test_kernel[1]"]


@pytest.mark.parametrize("record", ["--update-timings", "--push"])
def test_most_fail_every_merge_until_they_are_accepted(run, gpushard, monkeypatch, record):
    if record == "--push":
        monkeypatch.setenv("GPUSHARD_STORE", str(Path.cwd() / "store"))
    run(0)
    assert problems(gpushard, record) == (0, {})
    for _ in ("the run", "a re-run"):
        run(3)
        for _ in ("the merge", "the same again"):
            code, found = problems(gpushard, record)
            assert (code, len(found["newly-skipped"]["tests"])) == (1, 3)
    assert "--accept-skips" in found["newly-skipped"]["cure"]
    run(3)
    assert problems(gpushard, record, "--accept-skips") == (0, {})
    run(3)
    assert (problems(gpushard), named(gpushard)) == ((0, {}), [])


@pytest.mark.usefixtures("recorded")
def test_a_run_that_fails_in_between_hides_nothing(run, gpushard, monkeypatch):
    monkeypatch.setenv("FAILING", "1")
    run(0)
    assert problems(gpushard, "--update-timings") == (1, {})
    run(5)
    assert "newly-skipped" in problems(gpushard)[1]


@pytest.mark.parametrize("file", ["gpu/test_b.py", "gpu/conftest.py"])
def test_a_file_or_folder_that_skips_on_import_counts_with_its_tests(suite, gpushard, file):
    suite.files(1, 1)
    suite.write("gpu/test_b.py", "def test_0(): pass\ndef test_1(): pass")
    suite.shards(2)
    assert problems(gpushard, "--update-timings") == (0, {})
    shutil.rmtree(".gpushard")
    suite.write(file, "import pytest\npytest.importorskip('no_triton')")
    suite.shards(2)
    code, found = problems(gpushard, "--update-timings")
    assert code == 1
    assert found["newly-skipped"]["tests"] == ["gpu/test_b.py::test_0", "gpu/test_b.py::test_1"]
    assert problems(gpushard, "--update-timings", "--accept-skips") == (0, {})
    assert named(gpushard) == []


@pytest.mark.usefixtures("recorded")
def test_only_a_list_can_excuse_a_skip(suite, run, gpushard):
    suite.write("list.txt", "test_a.py::test_kernel")
    run(0, "--gpushard-disabled=list.txt")
    assert (problems(gpushard), named(gpushard)) == ((0, {}), [])
    suite.write("test_a.py", KERNELS.replace("no CUDA", "disabled: no CUDA"))
    run(5)
    assert "newly-skipped" in problems(gpushard)[1]


@pytest.mark.usefixtures("recorded")
def test_no_alarm_from_another_config_or_from_timings_without_outcomes(run, gpushard):
    run(5, "--gpushard-config=cpu")
    assert (problems(gpushard), named(gpushard)) == ((0, {}), [])
    document = json.loads(TIMINGS.read_text())
    del document["configs"]["default"]["files"]["test_a.py"]["not_passed"]
    TIMINGS.write_text(json.dumps(document))
    run(5)
    assert (problems(gpushard), named(gpushard)) == ((0, {}), [])


def test_a_store_that_cannot_be_read_lets_no_mass_of_skips_pass(suite, run, gpushard):
    run(5)
    suite.write("store/00000001-index.json", "{")
    code, found = problems(gpushard, "--store=./store")
    assert (code, list(found)) == (3, ["unknown-skips"])
    assert problems(gpushard, "--store=./store", "--accept-skips") == (0, {})
