"""Keep one comment on a pull request up to date."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from pytest_gpushard.ci.actions import read_event
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.github import GitHub, GitHubError

MAX_COMMENT_BYTES = 65_000
"""GitHub takes 65,536 characters, and our marker needs a few."""

_MEMBERS = ("OWNER", "MEMBER", "COLLABORATOR")


def keep_comment(environ: Mapping[str, str], topic: str, markdown: str, warn: Warn) -> None:
    """Post ``markdown``, or put it in place of this job's last comment on ``topic``.

    A comment is a courtesy, so whatever stands in its way is only a notice.
    """
    try:
        number, repository = _pull_request(environ), environ.get("GITHUB_REPOSITORY", "")
        if number is None or not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
            warn("no comment is posted, since this run is not for a pull request.")
        elif not environ.get("GITHUB_TOKEN"):
            warn("no comment is posted. Give this step GITHUB_TOKEN.")
        else:
            with GitHub(environ, warn) as github:
                _post(
                    github, f"/repos/{repository}/issues", number, _marker(environ, topic), markdown
                )
    except GitHubError as error:
        if error.status in (403, 404):
            warn(
                "no comment is posted, since the token is read-only, as a fork's always is. "
                "Otherwise give the job `pull-requests: write`."
            )
        else:
            warn(f"no comment is posted: {error}")
    except GpushardError as error:
        warn(f"no comment is posted: {error}")


def _post(github: GitHub, issues: str, number: int, marker: str, markdown: str) -> None:
    body = f"{marker}\n{markdown}"
    comments = github.items(f"{issues}/{number}/comments")
    ours = next((each for each in comments if _is_ours(each, marker)), None)
    if ours is None:
        github.call("POST", f"{issues}/{number}/comments", {"body": body})
    elif ours["body"] != body:
        github.call("PATCH", f"{issues}/comments/{ours['id']}", {"body": body})


def _marker(environ: Mapping[str, str], topic: str) -> str:
    """Two workflows on one pull request must not overwrite each other's verdicts."""
    job = f"{environ.get('GITHUB_WORKFLOW', '')}/{environ.get('GITHUB_JOB', '')}"
    return f"<!-- gpushard {topic} {hashlib.sha256(job.encode()).hexdigest()[:8]} -->"


def _is_ours(comment: Any, marker: str) -> bool:
    if not isinstance(comment, dict) or type(comment.get("id")) is not int:
        return False
    # Anyone can paste the marker, and could then rewrite what looks like our verdict.
    is_person = isinstance(comment.get("user"), dict) and comment["user"].get("type") == "User"
    is_outsider = is_person and comment.get("author_association") not in _MEMBERS
    return str(comment.get("body")).startswith(marker) and not is_outsider


def _pull_request(environ: Mapping[str, str]) -> int | None:
    request = read_event(environ).get("pull_request")
    if isinstance(request, dict) and type(request.get("number")) is int:
        return int(request["number"])
    match = re.fullmatch(r"refs/pull/([0-9]{1,12})/\w+", environ.get("GITHUB_REF", ""))
    return int(match[1]) if match else None
