"""The shards leave their coverage to the merge, which never passes a threshold by mistake."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from coverage import CoverageData

from tests.merge.test_merge import DATA
from tests.schemas import validate

pytest.importorskip("pytest_cov")

# Six of the eight statements run: the four definitions, and one more in each shard.
KERNELS = "".join(f"def {name}():\n return 1\n" for name in "abcd")
TEST = """
    import os, kernels
    def test_{0}(): kernels.{0}()
    def test_more():
        if os.path.exists("more"): kernels.c()
        if os.path.exists("crash"): os._exit(1)
        assert not os.path.exists("broken")
"""


@pytest.fixture(autouse=True)
def project(suite):
    suite.write("kernels.py", KERNELS)
    for name in "ab":
        suite.write(f"test_{name}.py", TEST.format(name))
    suite.durations({f"test_{n}.py::test_{t}": 1 for n in "ab" for t in (n, "more")})


def run(suite, *options, state=None):
    if state:
        suite.write(state, "")
    result = suite.run("--cov=kernels", *options, beside=["pytest_cov"], isolated=True)
    if state:
        (suite.path / state).unlink()
    return result


def run_shards(suite, *options):
    for shard in (1, 2):
        assert run(suite, f"--shard={shard}/2", *options).ret == 0


def merged(gpushard, *options):
    """Return the exit code, the total and the kinds of the problems."""
    result = gpushard("merge", "--json", *options)
    data = json.loads(result.stdout)
    validate(data, json.loads((DATA / "schemas/merge.schema.json").read_text()))
    (group,) = data["groups"]
    total = group["coverage"] and group["coverage"]["percent"]
    return result.exit_code, total, [each["kind"] for each in group["problems"]]


def archives():
    return sorted(Path(".gpushard/runs").glob("*.coverage.zip"))


def edit_note(path, **changes):
    with zipfile.ZipFile(path) as zipped:
        members = {name: zipped.read(name) for name in zipped.namelist()}
    members["note.json"] = json.dumps(json.loads(members["note.json"]) | changes)
    with zipfile.ZipFile(path, "w") as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)


def test_only_whole_data_passes_the_threshold(suite, gpushard, monkeypatch):
    run_shards(suite, "--cov-fail-under=75")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    assert merged(gpushard) == (0, 75, [])
    assert "Coverage is 75%, and 75% is required." in Path("summary.md").read_text()
    assert "Coverage is 75%" in gpushard("merge", "--html=report.html").stdout
    assert "Coverage is 75%" in Path("report.html").read_text()

    first, second = archives()
    whole, unknown = first.read_bytes(), (3, None, ["unknown-coverage"])
    in_data = whole.index(b"data.sqlite") + 200
    for damage in (
        first.unlink,
        lambda: first.write_bytes(whole[: len(whole) // 2]),
        lambda: first.write_bytes(whole[:in_data] + bytes(20) + whole[in_data + 20 :]),
        lambda: shutil.copy(second, first),
        lambda: edit_note(first, version=2),
        lambda: edit_note(first, reported={"../kernels.py": ""}),
    ):
        damage()
        assert merged(gpushard) == unknown
        first.write_bytes(whole)
    monkeypatch.setitem(sys.modules, "coverage", None)
    assert merged(gpushard) == unknown


def test_a_replaced_attempt_does_not_lift_the_total(suite, gpushard):
    suite.write(".coveragerc", "[report]\nfail_under = 75.01\nprecision = 2")
    run(suite, "--shard=1/2", state="more")
    run_shards(suite)
    assert merged(gpushard) == (1, 75, ["low-coverage"])
    # A release that knows no threshold must refuse the receipt.
    header = json.loads(suite.receipt_paths()[-1].read_text().partition("\n")[0])
    assert (header["version"], header["min_coverage"]) == (3, 75.01)


@pytest.mark.parametrize("option", ["--gpushard", "--shard=1/1"])
def test_a_run_of_all_tests_keeps_its_threshold(suite, option):
    result = run(suite, option, "--cov-fail-under=80")
    assert (result.ret, result.parseoutcomes()) == (1, {"passed": 4})


def test_another_machine_needs_no_sources_and_writes_only_in_its_folder(
    suite, gpushard, monkeypatch, tmp_path
):
    outside = tmp_path / "outside.xml"
    reports = [f"xml:{outside}", "lcov:link/outside.xml", f"json:{suite.path}/out/c.json", "html"]
    run_shards(suite, "--cov-fail-under=75", *(f"--cov-report={each}" for each in reports))
    outside.unlink()
    shutil.copytree(".gpushard/runs", tmp_path / "merge/.gpushard/runs")
    Path("kernels.py").unlink()
    monkeypatch.chdir(tmp_path / "merge")
    Path("link").symlink_to(tmp_path)
    assert merged(gpushard) == (0, 75, [])
    assert json.loads(Path("out/c.json").read_text())["totals"]["covered_lines"] == 6
    assert Path("htmlcov/index.html").exists()
    assert not outside.exists()


def test_a_source_that_holds_a_secret_is_not_passed_on(suite, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abcdef")
    suite.write("kernels.py", KERNELS + "login = dict(key='hf_0123456789abcdef')\n")
    mark = "@pytest.mark.parametrize('token', [os.environ['HF_TOKEN']])"
    suite.write("test_c.py", f"import kernels, os, pytest\n{mark}\ndef test(token): kernels.d()")
    run(suite, "--shard=1/1", "--cov-context=test")
    with zipfile.ZipFile(*archives()) as zipped:
        assert b"test[***HF_TOKEN]" in zipped.read("data.sqlite")
        assert not any(b"hf_0123" in zipped.read(name) for name in zipped.namelist())


def test_mapped_paths_and_a_file_that_does_not_compile(suite, gpushard):
    suite.write(".coveragerc", "[paths]\nsource =\n  .\n  */site-packages\n")
    suite.write("unused/__init__.py", "return 1\n")
    run_shards(suite, "--cov=unused", "--cov-fail-under=75")
    assert merged(gpushard) == (0, 75, [])


@pytest.mark.parametrize(("mishap", "tests"), [("", 1), ("lost", 2), ("crash", 2)])
def test_resume_reuses_only_what_has_its_data(suite, gpushard, mishap, tests):
    options = ["--cov-fail-under=75", "--gpushard-resume"]
    workers, state = ("-n1", "crash") if mishap == "crash" else ("-n0", "broken")
    assert run(suite, "--shard=1/2", workers, *options, state=state).ret == 1
    if mishap == "lost":
        archives()[0].unlink()
    suite.ran()
    assert run(suite, "--shard=1/2", workers, *options).ret == 0
    assert len(suite.ran()) == tests
    local = CoverageData(".coverage")  # A later command may append to it.
    local.read()
    assert 2 in local.lines(str(suite.path / "kernels.py"))
    run(suite, "--shard=2/2", *options)
    assert merged(gpushard) == (0, 75, [])


def test_a_queue_and_its_re_run(suite, gpushard, valkey_server, monkeypatch):
    options = ["--cov-fail-under=75", f"--gpushard-queue={valkey_server.url}"]
    monkeypatch.setenv("GITHUB_RUN_ID", "7")
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "1")
    assert run(suite, "--shard=1/2", *options, state="broken").ret == 1
    assert run(suite, "--shard=2/2", *options).ret == 0
    suite.ran()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert run(suite, "--shard=1/2", *options).ret == 0
    assert len(suite.ran()) == 2
    assert merged(gpushard) == (0, 75, [])
