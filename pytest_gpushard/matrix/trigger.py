"""Find out what started a workflow, from its event, GitHub's API and git."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.github import REPOSITORY, GitHub
from pytest_gpushard.github.actions import read_event
from pytest_gpushard.support.files import lookup, lookup_text
from pytest_gpushard.support.git import GitError, run_git
from pytest_gpushard.support.text import whole_number


@dataclass(frozen=True)
class Trigger:
    """Holds the facts about a workflow's start that decide which jobs it runs."""

    workflow: str = ""
    branch: str = ""
    """For a pull request, the branch that it comes from."""
    tag: str = ""
    cron: str = ""
    author: str = ""
    body: str = ""
    labels: frozenset[str] = frozenset()

    @property
    def tagged_pull_request(self) -> int | None:
        """Return the pull request number in a ``ciflow/NAME/NUMBER`` tag, or None."""
        match = re.fullmatch(r"ciflow/[^/]+/([0-9]{1,12})", self.tag)
        return int(match[1]) if match else None

    def asks_for(self, switch: str) -> bool:
        """Return whether the pull request has the label ``switch``, or ``[switch]`` in its body."""
        return switch in self.labels or f"[{switch}]" in self.body

    def with_request(self, request: Any) -> "Trigger":
        """Return a copy with the author, body and labels of a pull request in GitHub's JSON."""
        labels = lookup(request, "labels")
        if not isinstance(labels, list):
            labels = []
        return replace(
            self,
            author=lookup_text(request, "user", "login"),
            body=lookup_text(request, "body"),
            labels=frozenset(lookup_text(label, "name") for label in labels),
        )


def trigger_of(event: Mapping[str, Any], environ: Mapping[str, str]) -> Trigger:
    """Return the trigger that a GitHub Actions event and its environment describe."""
    ref = environ.get("GITHUB_REF", "")
    trigger = Trigger(
        workflow=environ.get("GITHUB_WORKFLOW", ""),
        branch=environ.get("GITHUB_HEAD_REF") or _after("refs/heads/", ref),
        tag=_after("refs/tags/", ref),
        cron=lookup_text(event, "schedule")
        if environ.get("GITHUB_EVENT_NAME") == "schedule"
        else "",
    )
    return trigger.with_request(event.get("pull_request"))


def with_pull_request(
    trigger: Trigger, number: int | None, environ: Mapping[str, str], warn: Warn
) -> Trigger:
    """Return the trigger with the details of a pull request, fetched from GitHub.

    ``number`` or a ``ciflow`` tag names the pull request. With neither, nothing is fetched.
    """
    if (number := number or trigger.tagged_pull_request) is None:
        return trigger
    repository = environ.get("GITHUB_REPOSITORY", "")
    if not REPOSITORY.fullmatch(repository):
        raise GpushardError(
            f"cannot look up pull request {number}. Set GITHUB_REPOSITORY to OWNER/NAME."
        )
    with GitHub(environ, warn) as github:
        return trigger.with_request(github.call("GET", f"/repos/{repository}/issues/{number}"))


def first_comment(issue: str, environ: Mapping[str, str], warn: Warn) -> str:
    """Return the text of the first comment on an issue, which is given as ``OWNER/NAME#N``."""
    repo, _, number = issue.partition("#")
    if not REPOSITORY.fullmatch(repo) or whole_number(number) is None:
        raise GpushardError(f"{issue!r} names no issue. Write OWNER/NAME#NUMBER.")
    with GitHub(environ, warn) as github:
        comments = github.call("GET", f"/repos/{repo}/issues/{number}/comments?per_page=1")
    if not isinstance(comments, list) or not comments:
        raise GpushardError(f"{issue} has no comment. Put the settings in its first one.")
    return lookup_text(comments[0], "body")


def commit_subjects(environ: Mapping[str, str], warn: Warn) -> str:
    """Return the subjects of the commits that the base branch lacks, or "" if no base is known."""
    default = lookup_text(read_event(environ), "repository", "default_branch")
    if not (base := environ.get("GITHUB_BASE_REF") or default):
        return ""
    command = ["log", "--format=%s", f"refs/remotes/origin/{base}..HEAD", "--"]
    try:
        output = run_git(Path.cwd(), command)
    except GitError as error:
        warn(
            f"git cannot list the commits since origin/{base}, so their subjects re-enable no "
            f"test: {error}. Check out with `fetch-depth: 0`."
        )
        return ""
    return output.decode(errors="replace")


def _after(prefix: str, ref: str) -> str:
    return ref.removeprefix(prefix) if ref.startswith(prefix) else ""
