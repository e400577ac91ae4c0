"""``gpushard disabled sync``, against a GitHub look-alike on loopback."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.disabled.changes import aggregate_draft, single_draft
from pytest_gpushard.disabled.entries import Entry
from pytest_gpushard.disabled.formats import parse_issue
from pytest_gpushard.disabled.triage import Disable
from tests.fakes.github import REPO, TOKEN, Answer, FakeGitHub

OLD = '{"version": 1, "tests": [{"test": "old.py::test_old"}]}'
EMPTY_PAGE = {"total_count": 0, "incomplete_results": False, "items": []}


@pytest.fixture
def hub(monkeypatch):
    with FakeGitHub() as hub:
        yield hub.install(monkeypatch)


@pytest.fixture
def output(pytester):
    path = pytester.path / "disabled.json"
    path.write_text(OLD)
    return path


@pytest.fixture
def sync(gpushard, hub, output):
    def run(*arguments):
        source = () if "--url" in arguments else ("--repo", REPO)
        return gpushard("disabled", "sync", "--output", output, *source, *arguments)

    return run


def listed(path):
    return {row["test"]: row.get("platforms", []) for row in json.loads(path.read_text())["tests"]}


def test_single_and_aggregate_issues_make_the_list(hub, sync, output):
    hub.page_size = 2
    hub.add_issue("DISABLED test_x (__main__.Suite)", "Platforms: Linux, rocm\r\nflaky")
    hub.add_issue("DISABLED a.py::test_a[1, 2]")
    body = "Disable the following tests:\r\n```\r\ntest_y (m.S): win\r\nb.py::test_b\r\n```"
    hub.add_issue("DISABLED MULTIPLE in b.py", body)
    hub.add_issue("DISABLED a.py::test_closed", state="closed")
    hub.add_issue("DISABLED pull / linux / test (xla)")
    hub.add_issue("Why is a.py::test_z disabled?")
    result = sync()
    assert listed(output) == {
        "test_x (__main__.Suite)": ["linux", "rocm"],
        "a.py::test_a[1, 2]": [],
        "test_y (m.S)": ["win"],
        "b.py::test_b": [],
    }
    assert "- old.py::test_old\n" in result.stdout
    assert f"+ test_y (m.S) on win {hub.issues[3]['html_url']}\n" in result.stdout
    assert "4 added, 1 removed" in result.stdout
    again = json.loads(sync("--json").stdout)
    assert (again["entries"], again["added"], again["removed"]) == (4, [], [])


def test_a_strangers_issue_counts_only_with_the_label(hub, sync, output):
    for author in ("OWNER", "MEMBER", "COLLABORATOR", "CONTRIBUTOR"):
        hub.add_issue(f"DISABLED {author.lower()}.py", by=author)
    hub.add_issue("DISABLED labelled.py", by="NONE", labels=["Skipped"])
    assert "issues/4 is ignored" in sync("--label", "skipped").output
    assert set(listed(output)) == {"owner.py", "member.py", "collaborator.py", "labelled.py"}


def test_a_private_members_issue_counts(hub, sync, output):
    for role in ("admin", "maintain", "triage", "read", "admin"):
        hub.add_issue(f"DISABLED {role}.py", **hub.add_private_member(f"a-{role}", role))
    assert "issues/4 is ignored" in sync().output
    assert set(listed(output)) == {"admin.py", "maintain.py", "triage.py"}
    assert sum(each.path.endswith("/permission") for each in hub.requests) == 4


@pytest.mark.parametrize(
    ("answer", "code"), [(Answer(403, {}), 0), (Answer(403, {}, {"Retry-After": 3600}), 2)]
)
def test_a_hidden_role_is_no_role_but_a_rate_limit_is_an_error(hub, sync, answer, code):
    hub.add_issue("DISABLED a.py", **hub.add_private_member("someone"))
    hub.script += [None, answer]
    result = sync("--force")
    assert (result.exit_code, "is ignored" in result.output) == (code, code == 0)


def test_one_server_error_does_not_end_a_sync(hub, sync, output):
    hub.add_issue("DISABLED a.py")
    hub.script.append(Answer(502, b"<html>"))
    assert (sync().exit_code, listed(output)) == (0, {"a.py": []})


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ([Answer(200, b"<!DOCTYPE html><title>Unicorn!</title>")], "HTML"),
        ([None, *[Answer(502, b"<html>")] * 4], "HTTP 502"),
        ([None, Answer(200, {**EMPTY_PAGE, "incomplete_results": True})], "incomplete"),
        ([None, Answer(200, EMPTY_PAGE)], "counted 2 issues but gave 1"),
        ([Answer(200, {**EMPTY_PAGE, "total_count": 1001})], "stops at 1,000"),
        ([Answer(200, [])], "not a page"),
        ([Answer(200, {**EMPTY_PAGE, "items": [7]})], "not an issue"),
        ([Answer(401, {"message": f"Bad {TOKEN}"})], "valid token"),
        ([Answer(429, {}, {"Retry-After": 3600})], "rate limit"),
    ],
)
def test_a_bad_answer_leaves_the_file_even_when_forced(hub, sync, output, script, words):
    hub.page_size = 1
    hub.add_issue("DISABLED a.py")
    hub.add_issue("DISABLED b.py")
    hub.script += script
    result = sync("--force")
    assert (result.exit_code, output.read_text()) == (2, OLD)
    assert words in result.output
    assert TOKEN not in result.output


def test_a_list_that_comes_back_empty_needs_force(sync, output):
    assert (sync().exit_code, output.read_text()) == (2, OLD)
    assert (sync("--force").exit_code, listed(output)) == (0, {})
    assert sync().exit_code == 0


def test_a_newer_file_is_never_replaced(hub, sync, output):
    hub.add_issue("DISABLED a.py")
    output.write_text('{"version": 99}')
    assert (sync("--force").exit_code, output.read_text()) == (2, '{"version": 99}')


def test_a_published_list_is_mirrored_without_the_token(hub, sync, output):
    hub.script.append(Answer(200, {"test_x (__main__.S)": ["7", "issues/7", ["mac"]]}))
    assert sync("--url", f"{hub.url}/list.json").exit_code == 0
    assert listed(output) == {"test_x (__main__.S)": ["mac"]}
    assert "Authorization" not in hub.requests[0].headers


@pytest.mark.parametrize("body", [b"{}", b"<html></html>", b""])
def test_a_bad_published_list_leaves_the_file(hub, sync, output, body):
    hub.script += [Answer(200, body)] * 5
    result = sync("--url", f"{hub.url}/list.json")
    assert (result.exit_code, output.read_text()) == (2, OLD)
    assert re.search("empty|HTML", result.output)


def test_pytorchs_real_issues_are_read(corpus, hub, sync, output):
    page = json.loads((corpus / "pytorch" / "disabled-tests-search.json").read_text())
    for item in page["items"]:
        hub.add_issue(item["title"], item["body"])
    assert sync().exit_code == 0
    assert listed(output)["test_fd_sharing (__main__.TestMultiprocessing)"] == ["linux", "win"]


def test_a_repository_name_cannot_extend_the_search(hub, sync):
    assert sync("--repo", "acme/kernels is:closed").exit_code == 2
    assert hub.requests == []


@given(
    parameters=st.text("ab :,/[]<>@#*`\\é", max_size=12),
    reason=st.text() | st.just("x\nPlatforms: win\n```\n@team"),
    platforms=st.sampled_from([(), ("h100", "rocm")]),
)
def test_what_triage_writes_is_read_back(parameters, reason, platforms):
    entry = Entry(f"a.py::test_a[{parameters}]", reason, platforms=platforms)
    flaky = {entry.test: Disable(entry.test, (), entry.reason, first_error=entry.reason)}
    drafts = [single_draft(entry, flaky), aggregate_draft("a.py", [entry], flaky)]
    valid = [draft for draft in drafts if draft.is_valid]
    assert valid or "```" in parameters
    for draft in valid:
        assert parse_issue(draft.title, draft.body, "", print) == [
            Entry(entry.test, platforms=platforms)
        ]
        prose = re.sub(r"(?ms)^```$.*?^```$", "", draft.body)
        assert "@" not in prose
        assert "test_a" not in prose


def test_an_error_stays_text_in_an_issue_and_loses_its_secrets():
    error = "@team\n```\nPlatforms: rocm https://me:hunter2@example.invalid/x"
    entry = Entry("a.py::t")
    draft = single_draft(entry, {entry.test: Disable(entry.test, (), "", error, 1, 4)})
    assert draft.is_valid
    assert draft.body.splitlines().count("```") == 2
    assert "Rate: 25.0% (1 of 4 attempts failed)" in draft.body
    assert r"@team\n```\nPlatforms: rocm https://***@example.invalid/x" in draft.body
