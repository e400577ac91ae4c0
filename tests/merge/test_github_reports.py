"""What a merge shows on GitHub: the step summary, annotations and one comment."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.support.text import code, fit
from tests.fakes.github import REPO, Answer, FakeGitHub

HOSTILE = """
import pytest
@pytest.mark.parametrize("text", ["a`b|<img src=x>@everyone, $(id)"])
def test(text):
    raise ValueError("100%\\n::error::forged ##[error]")
"""


def test_summary_and_annotations_keep_text_as_text(suite, gpushard, monkeypatch):
    suite.write("sub/test_a.py", HOSTILE)
    suite.run("--gpushard")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(suite.path.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    (annotation,) = [
        line for line in gpushard("merge").output.splitlines() if line.startswith("::")
    ]
    assert annotation.startswith(f"::error file={suite.path.name}/sub/test_a.py,line=5,title=")
    assert "@everyone%2C $(id)]::ValueError: 100%25%0AReproduce it with: pytest " in annotation

    summary = (suite.path / "summary.md").read_text().splitlines()
    assert summary[0] == "## gpushard failed: 1 of 1 test failed"
    assert "**`default`**: 1 planned, 1 ran: 1 failed." in summary
    (key,) = suite.ran()
    assert f"`` {key} ``: `ValueError: 100%`" in summary
    command = shlex.split(summary[summary.index("```sh") + 1])
    plugins_off = [word for each in suite.arguments() for word in ("-p", each.removeprefix("-p"))]
    assert command == ["pytest", key, "--gpushard-dir=.gpushard/alone", *plugins_off]


def test_github_limits_hold(suite, gpushard, monkeypatch):
    # The first cause has many tests, and must leave annotations for the others.
    names = ["same"] * 10 + [f"name{number}" for number in range(15)]
    suite.write("test_a.py", "".join(f"def test_{n}(): {name}\n" for n, name in enumerate(names)))
    suite.run("--gpushard", "--tb=no")
    summary = suite.write("summary.md", "x" * ((1 << 20) - 800))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    result = gpushard("merge", "--json")
    assert json.loads(result.stdout)["exit_code"] == 1
    assert result.stderr.count("::error ") == 10
    assert result.stderr.count("'same' is not defined") == 1
    assert summary.stat().st_size <= 1 << 20
    assert "Cut short to fit" in summary.read_text()


@pytest.fixture
def github(suite, monkeypatch):
    monkeypatch.setenv(
        "GITHUB_EVENT_PATH", str(suite.write("event.json", '{"pull_request": {"number": 1}}'))
    )
    with FakeGitHub() as fake:
        fake.install(monkeypatch)
        monkeypatch.setenv("GITHUB_REPOSITORY", REPO)
        fake.add_issue("A change")
        yield fake


def test_one_comment_is_kept_up_to_date(suite, gpushard, github):
    for body in ("assert 0", "pass"):
        suite.write("test_a.py", f"def test(): {body}")
        suite.run("--gpushard")
        gpushard("merge", "--comment")
    (comment,) = github.comments[1]
    assert "gpushard passed" in comment["body"]

    comment.update(user={"type": "User"}, author_association="NONE")
    gpushard("merge", "--comment")
    assert len(github.comments[1]) == 2


def test_a_comment_by_a_private_members_token_is_kept_up_to_date(suite, gpushard, github):
    suite.files(1, 1)
    suite.run("--gpushard")
    gpushard("merge", "--comment")
    github.comments[1][0].update(github.add_private_member("someone"))
    gpushard("merge", "--comment")
    assert len(github.comments[1]) == 1


def test_each_call_of_a_reusable_workflow_has_its_own_comment(suite, gpushard, github, monkeypatch):
    monkeypatch.setenv("GITHUB_JOB", "merge")
    monkeypatch.setenv("GITHUB_RUN_ID", "7")
    suite.files(1, 1)
    suite.run("--gpushard")
    for callers in (["cuda", "rocm"], ["rocm", "cuda"]):
        github.jobs = [{"name": "plan", "runner_name": "0", "status": "completed"}]
        for runner, caller in enumerate(callers):
            job = {"name": f"{caller} / merge", "runner_name": str(runner), "status": "in_progress"}
            github.jobs.append(job)
            monkeypatch.setenv("RUNNER_NAME", str(runner))
            assert "actions: read" not in gpushard("merge", "--comment").stderr
        assert len(github.comments[1]) == 2


def test_without_job_names_each_config_has_its_own_comment(suite, gpushard, github, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "7")
    monkeypatch.setenv("RUNNER_NAME", "runner")
    github.jobs = None
    suite.files(1, 1)
    for config in ("cuda", "rocm"):
        suite.run(f"--gpushard-config={config}", f"--gpushard-dir={config}")
    for config in ("cuda", "rocm", "cuda"):
        assert "actions: read" in gpushard("merge", f"{config}/runs", "--comment").stderr
    assert ["`cuda`" in each["body"] for each in github.comments[1]] == [True, False]


def test_a_read_only_token_gives_a_notice(suite, gpushard, github):
    suite.files(1, 1)
    suite.run("--gpushard")
    github.script = [None, Answer(403, {"message": "Resource not accessible by integration"})]
    result = gpushard("merge", "--comment")
    assert (result.exit_code, "read-only" in result.stderr) == (0, True)


@given(st.lists(st.text()), st.integers(100, 400))
def test_fitting_never_passes_the_limit(texts, limit):
    assert len(fit(map(code, texts), limit).encode()) <= limit
