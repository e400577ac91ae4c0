"""Ask GitHub and git for what an event leaves out."""

import re
import subprocess
from collections.abc import Mapping

from pytest_gpushard.ci.actions import read_event
from pytest_gpushard.ci.trigger import Trigger, text_at
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.github import GitHub

_REPOSITORY = r"[\w.-]+/[\w.-]+"


def with_pull_request(
    trigger: Trigger, number: int | None, environ: Mapping[str, str], warn: Warn
) -> Trigger:
    """Look up the pull request that ``number`` or a ``ciflow`` tag names, if either does."""
    if (number := number or trigger.tagged_pull_request) is None:
        return trigger
    repository = environ.get("GITHUB_REPOSITORY", "")
    if not re.fullmatch(_REPOSITORY, repository):
        raise GpushardError(
            f"cannot look up pull request {number}. Set GITHUB_REPOSITORY to OWNER/NAME."
        )
    with GitHub(environ, warn) as github:
        return trigger.about(github.call("GET", f"/repos/{repository}/issues/{number}"))


def first_comment(issue: str, environ: Mapping[str, str], warn: Warn) -> str:
    """``issue`` is ``OWNER/NAME#N``."""
    if not (match := re.fullmatch(rf"({_REPOSITORY})#([0-9]+)", issue)):
        raise GpushardError(f"{issue!r} names no issue. Write OWNER/NAME#NUMBER.")
    with GitHub(environ, warn) as github:
        comments = github.call("GET", f"/repos/{match[1]}/issues/{match[2]}/comments?per_page=1")
    if not isinstance(comments, list) or not comments:
        raise GpushardError(f"{issue} has no comment. Put the settings in its first one.")
    return text_at(comments[0], "body")


def commit_subjects(environ: Mapping[str, str], warn: Warn) -> str:
    """Those of the commits that the base branch lacks. Empty where no event names a base."""
    default = text_at(read_event(environ), "repository", "default_branch")
    if not (base := environ.get("GITHUB_BASE_REF") or default):
        return ""
    command = ["git", "log", "--format=%s", f"refs/remotes/origin/{base}..HEAD", "--"]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        warn(
            f"git cannot list the commits since origin/{base}, so their subjects re-enable no "
            "test. Check out with `fetch-depth: 0`."
        )
        return ""
    return output.decode(errors="replace")
