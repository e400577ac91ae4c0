"""Receipts and ``gpushard merge``: no way to a false green."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_gpushard.model import Header, WorkerRecord
from pytest_gpushard.receipts import ReceiptWriter, read_receipt
from tests.schemas import validate

DATA = Path(__file__).parents[2] / "data"


def problems(gpushard, *arguments):
    result = gpushard("merge", "--json", *arguments)
    data = json.loads(result.stdout)
    validate(data, json.loads((DATA / "schemas/merge.schema.json").read_text()))
    found = [*data["problems"], *(each for group in data["groups"] for each in group["problems"])]
    return result.exit_code, {problem["kind"]: problem for problem in found}


def test_a_shard_with_other_timings_is_named_with_the_tests(suite, gpushard):
    tests = suite.files(1, 6)
    suite.durations(dict.fromkeys(tests, 1))
    suite.run("--shard=1/3")
    suite.run("--shard=2/3")
    suite.durations(dict.fromkeys(tests, 1) | {tests[0]: 50, tests[1]: 50})
    suite.run("--shard=3/3")
    ran = suite.ran()
    wrong = {test for test in tests if ran.count(test) != 1}
    code, found = problems(gpushard, "--update-timings")
    assert (code, found["other-plan"]["shards"]) == (3, [3])
    assert set(found["other-plan"]["tests"]) == wrong != set()
    assert not (suite.path / "gpushard-timings.json").exists()


def test_a_file_missing_from_one_checkout(suite, gpushard):
    suite.durations(dict.fromkeys(suite.files(2, 1), 1))
    suite.run("--shard=1/2")
    suite.write("test_new.py", "def test(): pass")
    suite.run("--shard=2/2")
    code, found = problems(gpushard)
    assert (code, found["other-files"]["tests"]) == (3, ["test_new.py"])


def test_a_missing_shard_fails_the_merge_and_the_junit_report(suite, gpushard):
    suite.files(1, 4)
    suite.run("--shard=1/2")
    code, found = problems(gpushard, "--junit=report.xml")
    assert (code, found["missing-shard"]["shards"]) == (3, [2])
    assert ElementTree.parse("report.xml").findall(".//error")


def test_no_receipt_is_no_success(suite, gpushard):
    assert problems(gpushard)[0] == 3
    assert gpushard("merge", "nowhere").exit_code == 2
    assert gpushard("merge", "pytest.ini").exit_code == 2


def test_a_process_that_dies_with_status_0(suite, gpushard):
    suite.write("test_a.py", "import os\ndef test_1(): pass\ndef test_2(): os._exit(0)")
    suite.run("--gpushard", isolated=True)
    code, found = problems(gpushard)
    assert (code, found["incomplete-shard"]["tests"]) == (3, ["test_a.py::test_2"])


def test_leaving_early_with_status_0_is_not_green(suite, gpushard):
    suite.write("test_a.py", "import pytest\ndef test_1(): pytest.exit('', 0)\ndef test_2(): pass")
    result = suite.run("--gpushard")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*2 tests ended with no outcome*"])
    assert problems(gpushard)[0] == 3


def test_a_receipt_cut_anywhere_is_incomplete(suite, gpushard):
    suite.files(1, 2)
    suite.run("--gpushard")
    (path,) = suite.receipt_paths()
    whole = path.read_bytes()
    for length in range(0, len(whole) - 2, 41):
        path.write_bytes(whole[:length])
        assert gpushard("merge").exit_code == 3, length
    path.write_bytes(whole)
    assert gpushard("merge").exit_code == 0


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_receipts_read_however_they_were_saved(tmp_path, save):
    sample = DATA / "samples/receipt.jsonl"
    (tmp_path / "copy").write_bytes(save(sample.read_text()))
    copy, original = (read_receipt(each, pytest.fail) for each in (tmp_path / "copy", sample))
    assert (copy.attempts, copy.closing) == (original.attempts, original.closing)


def test_workers_are_read_back_up_to_an_absurd_number(tmp_path):
    workers = [
        WorkerRecord("gw0", 1.0, 9.0, 3.0, 1.5, "serial", True, {"torch": 1.0, "numpy": 0.5}),
        WorkerRecord("gw1", 1.0, 2.0),
    ]
    writer = ReceiptWriter(tmp_path, Header("id", 0.0))
    writer.write_all([*workers, WorkerRecord("gw2", 1.0, 1e308)])
    writer.close()
    warnings = []
    read = read_receipt(writer.path, warnings.append).workers
    assert read == workers
    assert list(read[0].libraries) == ["torch", "numpy"]
    assert 'line 4: "ended" must be a number within' in warnings[0]


def test_a_newer_receipt_is_refused(suite, gpushard):
    suite.write("r.jsonl", '{"type":"header","version":99}')
    result = gpushard("merge", "r.jsonl")
    assert (result.exit_code, "Upgrade" in result.output) == (2, True)


@pytest.mark.parametrize("workers", [(), ("-n1",)])
def test_tests_left_by_x_count_as_not_run(suite, gpushard, workers):
    suite.write("test_a.py", "def test_1(): assert 0\ndef test_2(): pass\ndef test_3(): pass")
    suite.run("--gpushard", "-x", *workers)
    code, found = problems(gpushard)
    assert (code, found["not-run"]["tests"]) == (1, ["test_a.py::test_2", "test_a.py::test_3"])


@pytest.mark.parametrize("workers", [(), ("-n1",)])
def test_a_file_that_cannot_be_imported_fails(suite, gpushard, workers):
    suite.files(1, 1)
    suite.write("test_broken.py", "import nowhere")
    suite.run("--gpushard", *workers)
    result = gpushard("merge")
    assert result.exit_code == 1
    assert "ERROR test_broken.py" in result.output


def test_a_run_that_another_plugin_failed(suite, gpushard):
    suite.files(1, 1)
    suite.conftest("def pytest_sessionfinish(session): session.exitstatus = 7")
    suite.run("--gpushard")
    code, found = problems(gpushard)
    assert (code, list(found)) == (1, ["exit-status"])


def test_the_latest_attempt_counts_but_no_older_run_stands_in(suite, gpushard, monkeypatch):
    suite.write(
        "test_a.py", "import os\ndef test_1(): assert os.getenv('OK')\ndef test_2(): test_1()"
    )
    monkeypatch.setenv("GITHUB_RUN_ID", "10")
    suite.run("--shard=1/2")
    monkeypatch.setenv("OK", "1")
    suite.run("--shard=2/2")
    assert problems(gpushard)[0] == 1
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    suite.run("--shard=1/2")
    assert problems(gpushard)[0] == 0

    monkeypatch.setenv("GITHUB_RUN_ID", "11")
    assert list(problems(gpushard)[1]) == ["no-receipts"]
    suite.run("--shard=1/2")
    assert list(problems(gpushard)[1]) == ["missing-shard"]
    assert problems(gpushard, "--run=10")[0] == 0


def test_no_older_commit_stands_in(suite, gpushard, monkeypatch):
    suite.files(1, 2)
    for shard in (1, 2):
        monkeypatch.setenv("GITHUB_SHA", str(shard) * 40)
        suite.run(f"--shard={shard}/2")
    assert problems(gpushard)[1]["missing-shard"]["shards"] == [1]


def test_groups_are_verified_apart(suite, gpushard):
    suite.files(1, 2)
    suite.run("--shard=1/2", "--gpushard-tag=gpu=a100")
    suite.run("--shard=2/2", "--gpushard-tag=gpu=h100")
    assert gpushard("merge").output.count("left no receipt") == 2


def test_merging_twice_or_in_copies_changes_nothing(suite, gpushard):
    suite.files(2, 2)
    suite.shards(2)
    assert gpushard("merge", "--update-timings").exit_code == 0
    timings = (suite.path / "gpushard-timings.json").read_bytes()
    shutil.copytree(".gpushard/runs", "artifacts/deep")
    result = gpushard("merge", ".gpushard", "artifacts", "--update-timings")
    assert "passed: 4 tests" in result.output
    assert (suite.path / "gpushard-timings.json").read_bytes() == timings


def test_a_checkout_that_cannot_be_written_still_runs(suite):
    suite.files(1, 1)
    suite.write(".gpushard", "a file in the folder's place stops even root")
    result = suite.run("--gpushard")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*warning: cannot write a receipt*--gpushard-dir*"])


def test_a_disk_that_fills_within_a_line_leaves_the_receipt_incomplete(suite, gpushard):
    suite.write("conftest.py", "")
    suite.write(
        "test_a.py",
        """
        import pathlib, resource
        USUAL = resource.getrlimit(resource.RLIMIT_FSIZE)
        def test_fills_the_disk():
            (receipt,) = pathlib.Path(".gpushard/runs").iterdir()
            resource.setrlimit(resource.RLIMIT_FSIZE, (receipt.stat().st_size + 20, USUAL[1]))
        def test_frees_it():
            resource.setrlimit(resource.RLIMIT_FSIZE, USUAL)
        """,
    )
    result = suite.run("--gpushard", "-q", isolated=True)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*warning: cannot write a receipt*File too large*"])
    assert gpushard("merge").exit_code == 3


@pytest.mark.parametrize("workers", [(), ("-n1",)])
def test_each_outcome_is_recorded_as_the_schema_says(suite, monkeypatch, workers):
    monkeypatch.setenv("GITHUB_TOKEN", "ghs_secret")
    suite.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.fixture
        def bad_teardown():
            yield
            raise OSError("late")
        def test_passed(): pass
        def test_failed(): raise ValueError(os.environ["GITHUB_TOKEN"])
        def test_error(bad_teardown): pass
        def test_skipped(): pytest.skip("why")
        @pytest.mark.xfail
        def test_xfailed(): assert 0
        @pytest.mark.xfail
        def test_xpassed(): pass
        """,
    )
    suite.run("--gpushard", *workers)
    attempts = suite.receipt().attempts
    assert len(attempts) == 6
    assert all(attempt.key.endswith(f"test_{attempt.outcome}") for attempt in attempts)
    assert {(a.message, a.line) for a in attempts} >= {("ValueError: ***", 8), ("why", 0)}
    schema = json.loads((DATA / "schemas/receipt.schema.json").read_text())
    for path in (*suite.receipt_paths(), DATA / "samples/receipt.jsonl"):
        assert "ghs_secret" not in path.read_text()
        for line in path.read_text().splitlines():
            validate(json.loads(line), schema)


def test_a_job_of_a_matrix_does_not_hide_its_twins_failure(suite, gpushard, monkeypatch):
    suite.write("test_a.py", "import os\ndef test(): assert os.environ['RUNNER_NAME'] == 'two'")
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    for runner in ("one", "two"):
        monkeypatch.setenv("RUNNER_NAME", runner)
        suite.run("--gpushard")
    assert list(problems(gpushard)[1]) == ["ambiguous-shard"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_from_before_an_edit_does_not_stand_in(suite, gpushard):
    suite.files(2, 1)
    for command in (
        "init",
        "add test_1.py",
        "-c user.name=t -c user.email=t@example.invalid commit -m t",
    ):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    suite.shards(2)
    suite.write("test_1.py", "def test_0(): assert 0")
    suite.run("--shard=1/2")
    assert list(problems(gpushard)[1]) == ["missing-shard"]


def test_a_suite_whose_files_all_skip_is_not_green(suite, gpushard):
    suite.durations(dict.fromkeys(suite.files(2, 1), 1))
    for number in (0, 1):
        suite.write(f"test_{number}.py", "import pytest\npytest.importorskip('no_torch')")
    suite.shards(2)
    result = gpushard("merge")
    assert (result.exit_code, result.output.count("SKIPPED test_")) == (1, 2)


def test_a_first_table_takes_the_projects_standing_filter(suite, gpushard):
    suite.durations(dict.fromkeys(suite.files(2, 1), 1))
    for _ in range(2):
        suite.shards(2, "-m", "not slow")
        assert gpushard("merge", "--update-timings").exit_code == 0
    assert "foreign" in {file.status for file in suite.receipt().files}


def test_receipts_without_a_run_id_count_only_for_their_commit(suite, gpushard, monkeypatch):
    suite.files(1, 1)
    monkeypatch.setenv("GITHUB_SHA", "a" * 40)
    suite.run("--gpushard")
    assert problems(gpushard, "--run=7")[0] == 3
    monkeypatch.setenv("GITHUB_RUN_ID", "7")
    assert problems(gpushard)[0] == 0
    monkeypatch.setenv("GITHUB_SHA", "b" * 40)
    assert problems(gpushard)[0] == 3
