"""``matrix filter``: PyTorch's rules, from options and from events."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.matrix.pytorch import NIGHTLY_CRON, Rules, filter_rows
from pytest_gpushard.matrix.trigger import Trigger, trigger_of
from tests.fakes.github import REPO, FakeGitHub
from tests.fakes.http import FakeServer

MATRIX = """{ include: [
  { config: "default", shard: 1, num_shards: 1, runner: "gpu", extra: 1 },
  { config: "xla", shard: 1, num_shards: 1, runner: "cpu" },
]}"""
MARKS = ("mem_leak_check", "rerun_disabled_tests", "unstable")
JOB = ("--workflow=pull", "--job-name=linux-cuda-test / filter")


@pytest.fixture
def run(gpushard, pytester, monkeypatch):
    """Returns each row as its config and marks, the step outputs, and the warnings."""
    file = pytester.path / "outputs"
    monkeypatch.setenv("GITHUB_OUTPUT", str(file))

    def run(*arguments, matrix=MATRIX):
        result = gpushard("matrix", "filter", matrix, *arguments)
        assert result.exit_code == 0, result.output
        outputs = dict(line.split("=", 1) for line in file.read_text().splitlines())
        assert outputs["test-matrix"] == result.stdout.strip()
        rows = json.loads(result.stdout)["include"]
        names = ["+".join([row["config"], *filter(None, map(row.get, MARKS))]) for row in rows]
        return names, outputs, result.stderr

    return run


def listing(job, workflow="pull", platform="linux-cuda-build"):
    return json.dumps({"name": ["user", "7", "https://x.invalid/7", workflow, platform, job]})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--label=other"], ["default", "xla"]),
        (["--label=test-config/xla"], ["xla"]),
        (["--label=test-config/typo"], []),
        (["--selected-test-configs=slow, XLA"], ["xla"]),
        (["--schedule=0 0 * * *"], ["default", "xla"]),
        (["--label=enable-mem-leak-check"], ["default", "xla"]),
        (["--label=enable-mem-leak-check", *JOB], ["default+mem_leak_check", "xla+mem_leak_check"]),
        (["--label=test-config/xla", f"--schedule={NIGHTLY_CRON}"], ["xla+rerun_disabled_tests"]),
        (
            ["--label=test-config/xla", "--schedule=1 2 * * *", "--nightly-cron=1 2 * * *", *JOB],
            ["xla+mem_leak_check", "xla+rerun_disabled_tests"],
        ),
    ],
)
def test_labels_and_crons_choose_the_rows(run, arguments, expected):
    rows, outputs, _ = run(*arguments)
    assert (rows, outputs["is-test-matrix-empty"]) == (expected, str(not expected))


def test_a_row_with_a_schedule_runs_only_then(run):
    matrix = """{include: [{config: a}, {config: b, schedule: "0 1 * * *"},
        {config: c, schedule: ["0 1 * * *", "0 2 * * *"]}]}"""
    assert run(matrix=matrix)[0] == ["a"]
    assert run("--schedule=0 1 * * *", matrix=matrix)[0] == ["a", "b", "c"]
    assert run("--schedule=0 2 * * *", matrix=matrix)[0] == ["a", "c"]


@pytest.mark.parametrize(
    ("jobs", "left"),
    [
        *((listing(job), []) for job in ("", "build", "test", "build-and-test")),
        (listing("test (xla)"), ["default"]),
        (listing("build-and-test (xla)"), ["default"]),
        (listing("lint"), ["default", "xla"]),
        (listing("", workflow="trunk"), ["default", "xla"]),
        (listing("", platform="linux"), ["default", "xla"]),
    ],
)
def test_listed_jobs_are_removed_or_marked(run, pytester, jobs, left):
    file = pytester.makefile(".json", jobs=jobs)
    assert run(*JOB, "--disabled-jobs", file)[0] == left
    assert run(*JOB, "--disabled-jobs", file, "--branch=nightly")[0] == ["default", "xla"]
    rows, outputs, _ = run(*JOB, "--unstable-jobs", file)
    assert rows == [name if name in left else f"{name}+unstable" for name in ("default", "xla")]
    assert outputs["is-unstable"] == str(not left)


def test_pytorchs_own_lists(run, corpus):
    lists = [
        f"--{kind}-jobs={corpus}/pytorch/{kind}-jobs.json" for kind in ("disabled", "unstable")
    ]
    rocm = "--job-name=linux-jammy-rocm-py3_10-gfx1100 / build"
    assert run(*lists, "--workflow=rocm", rocm)[0] == ["xla"]
    xla = "--job-name=linux-jammy-py3_9-clang9-xla / build"
    assert run(*lists, "--workflow=pull", xla)[0] == ["default", "xla+unstable"]


def test_a_list_that_cannot_be_fetched_counts_as_empty(run):
    with FakeServer() as server:
        assert run(*JOB, "--disabled-jobs", server.serve("/jobs", listing("test")))[0] == []
        rows, _, warning = run(*JOB, "--disabled-jobs", server.serve("/broken", "<html>"))
    assert (rows, "counts as empty" in warning) == (["default", "xla"], True)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        *((each, "True") for each in ("--branch=main", f"--tag=trunk/{'a' * 40}")),
        *((each, "True") for each in ("--label=keep-going", "--pr-body=a [keep-going] b")),
        *((each, "False") for each in ("--tag=trunk/abc", "--pr-body=keep-going")),
    ],
)
def test_keep_going(run, argument, expected):
    assert run(argument)[1]["keep-going"] == expected


def test_the_event_and_the_commits_supply_the_inputs(run, pytester, monkeypatch):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    commit = ["commit", "--allow-empty", "-m"]
    base = ["update-ref", "refs/remotes/origin/main", "HEAD"]
    for command in (["init"], [*commit, "Fix #1"], base, [*commit, "Close #9"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    request = {"body": "Fixes #5 [ci-no-td]", "labels": [{"name": "test-config/xla"}]}
    event = pytester.makefile(".json", event=json.dumps({"pull_request": request}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(event))
    monkeypatch.setenv("GITHUB_BASE_REF", "main")
    rows, outputs, _ = run()
    assert (rows, outputs["reenabled-issues"]) == (["xla"], "5,9")
    assert (outputs["ci-no-td"], outputs["ci-no-test-timeout"]) == ("True", "False")


def test_a_ciflow_tag_names_its_pull_request(run, monkeypatch):
    monkeypatch.setenv("GITHUB_REF", "refs/tags/ciflow/inductor/1")
    monkeypatch.setenv("GITHUB_REPOSITORY", REPO)
    with FakeGitHub().install(monkeypatch) as github:
        github.add_issue("A change", labels=["test-config/xla"], pull_request={})
        assert run()[0] == ["xla"]


def test_a_matrix_may_have_no_rows(run):
    assert run(matrix="{include: []}")[1]["is-test-matrix-empty"] == "True"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{include: [{schedule: 3}]}"], "row 1: its schedule is no cron"),
        ([MATRIX, "--disabled-jobs=absent.json"], "cannot read absent.json"),
        ([json.dumps({"include": [{}] * 129}), *JOB, f"--schedule={NIGHTLY_CRON}"], "258 rows"),
    ],
)
def test_bad_input_is_explained(gpushard, arguments, message):
    result = gpushard("matrix", "filter", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


KEYS = st.sampled_from(["pull_request", "labels", "name", "body", "user", "login", "schedule"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text("ab"),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, VALUES))
def test_an_event_that_asks_for_nothing_loses_no_row(event):
    trigger = trigger_of(event, {"GITHUB_EVENT_NAME": "schedule"})
    rows = [{"config": "a", "extra": 1}, {"config": "b"}]
    assert filter_rows(rows, trigger, Rules("cuda"), print) == rows
    assert trigger.branch == Trigger().branch
