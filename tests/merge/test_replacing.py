"""Only a true re-run replaces a receipt, and no old receipt fills a gap."""

import json

import pytest

from pytest_gpushard.support.secrets import masked_words
from tests.merge.test_merge import problems

DEVICE = """
def pytest_addoption(parser):
    for name in ("--device", "--port", "--hub-token"): parser.addoption(name)
def pytest_runtest_call(item):
    assert "cuda" not in (item.config.getoption("device"), os.getenv("DEVICE"))
"""


@pytest.fixture(autouse=True)
def project(suite):
    suite.conftest(DEVICE)
    suite.files(2, 1)


@pytest.fixture(params=["locally", "in CI"])
def anywhere(request, monkeypatch):
    if request.param == "in CI":
        monkeypatch.setenv("GITHUB_RUN_ID", "1")
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "1")


def groups(gpushard):
    data = json.loads(gpushard("merge", "--json").stdout)
    return {group["name"]: group["status"] for group in data["groups"]}


def test_a_second_command_is_a_group_of_its_own(suite, gpushard, anywhere):
    for shard in (1, 2):
        for device in (["--device", "cuda"], ["--device=cpu"]):
            suite.run(f"--shard={shard}/2", f"--port={shard}", *device)
    assert groups(gpushard) == {
        "default options=--device=cpu": "passed",
        "default options=--device=cuda": "failed",
    }
    assert "test_0" not in gpushard("flaky", "--json").stdout


def test_one_job_may_differ_in_its_variables_alone(suite, gpushard, monkeypatch):
    monkeypatch.setenv("CI_PIPELINE_ID", "1")
    monkeypatch.setenv("CI_JOB_ID", "10")
    for device in ("cuda", "cpu"):
        monkeypatch.setenv("DEVICE", device)
        suite.run("--gpushard")
    assert groups(gpushard) == {"default": "failed", "default command=2": "passed"}
    monkeypatch.setenv("CI_JOB_ID", "11")
    suite.run("--gpushard")
    assert gpushard("merge").exit_code == 0


def test_options_that_only_shape_the_output_make_no_other_command(suite, gpushard, anywhere):
    suite.write("test_a.py", "def test(): assert open('ran.log').read().count('test_a') > 1")
    assert suite.run("--gpushard", "--device", "cpu", "--junitxml=1.xml").ret == 1
    assert suite.run("--gpushard", "-vs", "--device=cpu", "--junitxml=2.xml").ret == 0
    assert groups(gpushard) == {"default": "passed"}


def test_shards_with_different_options_are_said_to_differ(suite, gpushard):
    for shard in (1, 2):
        suite.run(f"--shard={shard}/2", f"--port={shard}")
    result = gpushard("merge")
    assert (result.exit_code, "the shards differ in --port" in result.output) == (0, True)


def test_the_command_is_recorded_without_its_secrets(suite, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--port=1")
    suite.run("--gpushard", "--hub-token", "hunter22")
    assert suite.receipt().header.options[-1] == ("--hub-token=***",)
    assert suite.receipt().header.command[0] == "--port=1"
    assert "hunter22" not in suite.receipt_paths()[0].read_text()


@pytest.mark.parametrize(
    ("typed", "recorded"),
    [
        ("--api-key=abc --db-password abc", "--api-key=*** --db-password ***"),
        (
            "--gpushard-env=HF_TOKEN=abc -o aws_secret=abc",
            "--gpushard-env=HF_TOKEN=*** -o aws_secret=***",
        ),
        ("--url=https://me:abc@host/a?sig=abc", "--url=https://***@host/a?***"),
        (
            "--header=Authorization:abc --any=xx12345678xx",
            "--header=Authorization:*** --any=xx***xx",
        ),
        ("--max-tokens=5 --tokenizer=bpe a.py::test_key::b --monkey=1",) * 2,
    ],
)
def test_masking(typed, recorded):
    assert " ".join(masked_words(typed.split(), {"MY_SECRET": "12345678"})) == recorded


@pytest.mark.parametrize("death", ["import no_such_module", "os._exit(0)"])
def test_a_run_that_dies_in_a_conftest_is_not_replaced_by_an_older(
    suite, gpushard, monkeypatch, anywhere, death
):
    suite.conftest(f"if os.path.exists('broken'): {death}")
    suite.shards(2)
    broken = suite.write("broken", "")
    suite.run("--shard=1/2", isolated=True)
    code, found = problems(gpushard)
    assert (code, found["incomplete-shard"]["shards"]) == (3, [1])
    broken.unlink()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    suite.run("--shard=1/2")
    assert problems(gpushard) == (0, {})


def test_a_mistyped_option_is_forgotten_once_the_shard_has_run(suite, gpushard):
    assert suite.run("--shard=1/2", "--no-such-option").ret == 4
    assert list(problems(gpushard)[1]) == ["no-receipts"]
    suite.shards(2)
    assert problems(gpushard) == (0, {})


@pytest.mark.parametrize("edited", ["test_1.py", "kernels.py", "conftest.py"])
def test_without_git_an_edit_still_outdates_receipts(suite, gpushard, edited):
    suite.write("kernels.py", "")
    suite.write("test_1.py", "def test_0(): import kernels")
    suite.shards(2)
    with open(edited, "a") as file:
        file.write("\nEDITED = True\n")
    assert list(problems(gpushard)[1]) == ["outdated"]
    assert gpushard("merge", "--run=newest").exit_code == 0
    suite.run("--shard=1/2")
    assert list(problems(gpushard)[1]) == ["missing-shard"]
    suite.run("--shard=2/2")
    assert problems(gpushard) == (0, {})


def test_a_receipt_that_lost_its_start_is_not_passed_over(suite, gpushard):
    suite.shards(1)
    suite.shards(1)
    suite.receipt_paths()[-1].write_bytes(b"\0" * 100)
    assert list(problems(gpushard)[1]) == ["unreadable-receipt"]


FAILS_ONCE = "import os\ndef test_1(): pass\ndef test_2(): assert not os.getenv('OUTAGE')\n"


def test_a_partial_run_says_what_it_does_not_prove(suite, gpushard, monkeypatch):
    suite.write("test_0.py", FAILS_ONCE + "def test_3(): pass\ndef test_4(): pass")
    monkeypatch.setenv("OUTAGE", "1")
    suite.run()
    monkeypatch.delenv("OUTAGE")
    suite.shards(2, "--lf")
    result = gpushard("merge")
    assert result.exit_code == 0
    assert "Not proved: the tests that --lf or --sw left out (at least" in result.output
    assert "exactly once" not in result.output


def test_a_partial_run_still_notices_lost_tests(suite, gpushard, monkeypatch):
    suite.write(
        "test_0.py", "import os\nfor n in os.environ['NAMES']: exec(f'def test_{n}(): pass')"
    )
    suite.durations({f"test_0.py::test_{name}": 1 for name in "abcd"})
    for shard, names in ((1, "abcd"), (2, "")):
        monkeypatch.setenv("NAMES", names)
        suite.run(f"--shard={shard}/2", "--lf")
    assert "lost-tests" in problems(gpushard)[1]


def test_last_failed_neither_replaces_a_full_run_nor_counts_twice(suite, gpushard, monkeypatch):
    suite.write("test_a.py", FAILS_ONCE)
    monkeypatch.setenv("OUTAGE", "1")
    suite.run("--gpushard")
    suite.run("--gpushard", "--lf")
    assert gpushard("merge").output.endswith("failed: 1 of 4 tests failed\n")
    monkeypatch.delenv("OUTAGE")
    suite.run("--gpushard", "--lf")
    assert gpushard("merge").exit_code == 1
    suite.run("--gpushard")
    assert gpushard("merge").output.endswith("passed: 4 tests ran, 4 of them more than once\n")


@pytest.mark.parametrize("second", [["--gpushard-config=h100"], ["--gpushard", "test_1.py"]])
def test_no_other_job_stands_in_for_one_that_died_in_a_conftest(
    suite, gpushard, monkeypatch, second
):
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    suite.conftest("if os.getenv('GITHUB_JOB') == 'first': import no_such_module")
    for job, arguments in (("first", ["--gpushard", "test_0.py"]), ("second", second)):
        monkeypatch.setenv("GITHUB_JOB", job)
        suite.run(*arguments)
    code, found = problems(gpushard)
    assert (code, list(found)) == (3, ["incomplete-shard"])


def test_a_rerun_job_may_draw_another_port(suite, gpushard, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    for attempt, shard, device in ((1, 1, "cuda"), (1, 2, "cpu"), (2, 1, "cpu")):
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", str(attempt))
        monkeypatch.setenv("DEVICE", device)
        suite.run(f"--shard={shard}/2", f"--port={attempt}{shard}")
    assert problems(gpushard) == (0, {})


def test_commands_that_differ_only_in_a_masked_value(suite, gpushard, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "1")
    for token in "ab":
        suite.run("--gpushard", f"--hub-token={token}")
    assert len(groups(gpushard)) == 2


def test_an_edit_does_not_drop_the_failure_of_other_files(suite, gpushard):
    suite.run("--gpushard", "test_0.py", "--device=cuda")
    suite.write("test_0.py", "def test_0(): assert 0")
    suite.run("--gpushard", "test_1.py")
    assert list(problems(gpushard)[1]) == ["outdated"]


def test_a_file_that_each_run_generates_outdates_nothing(suite, gpushard):
    suite.conftest("time.sleep(0.02)\nopen('test_made.py', 'w').write(f'# {time.time()}')")
    suite.shards(2)
    assert problems(gpushard) == (0, {})
