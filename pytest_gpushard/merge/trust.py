"""Tell from the CI system whether a job may write to the store, and whether its timings count."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_gpushard.github.actions import read_event
from pytest_gpushard.support.git import git_output

_USUAL_DEFAULTS = ("main", "master")
_NOT_A_BRANCH = (
    *("CI_MERGE_REQUEST_ID", "CI_EXTERNAL_PULL_REQUEST_IID", "CI_COMMIT_TAG", "BITBUCKET_PR_ID"),
    *("BUILDKITE_PULL_REQUEST", "CIRCLE_PR_NUMBER", "SEMAPHORE_GIT_PR_NUMBER"),
    "SYSTEM_PULLREQUEST_PULLREQUESTID",
)
"""CI systems set these for a pull request or a tag. Buildkite otherwise gives ``false``."""


def is_read_only(environ: Mapping[str, str]) -> bool:
    """Return whether this job tests a fork's pull request, or Dependabot's. Neither may write."""
    request = _field(read_event(environ), "pull_request")
    source, target = (_field(request, side, "repo", "full_name") for side in ("head", "base"))
    projects = [environ.get(f"CI_MERGE_REQUEST_{side}PROJECT_ID") for side in ("SOURCE_", "")]
    is_dependabot = environ.get("GITHUB_ACTOR") == "dependabot[bot]"
    return bool(source != target or projects[0] != projects[1] or is_dependabot)


def is_default_branch(branch: str, root: Path, environ: Mapping[str, str]) -> bool:
    """Return whether a run on this branch tested the default branch's own code."""
    event = read_event(environ)
    if _is_for_other_code(branch, event, environ):
        return False
    default = (
        _field(event, "repository", "default_branch")
        or environ.get("CI_DEFAULT_BRANCH")
        or environ.get("BUILDKITE_PIPELINE_DEFAULT_BRANCH")
        or git_output(root, "symbolic-ref", "--short", "refs/remotes/origin/HEAD")
        .decode(errors="replace")
        .strip()
        .removeprefix("origin/")
    )
    if default:
        return bool(branch == default)
    # A run outside git and CI has no branch, so there is no other for it to disturb.
    return branch in _USUAL_DEFAULTS or not (branch or git_output(root, "rev-parse", "HEAD"))


def _is_for_other_code(branch: str, event: Mapping[str, Any], environ: Mapping[str, str]) -> bool:
    """Return whether the job is for a pull request or a tag, whatever its branch is called.

    A comment, ``pull_request_target`` and ``workflow_run`` all name the default branch, and a
    fork's branch may be called main.
    """
    earlier = _field(event, "workflow_run")
    return bool(
        "pull_request" in event
        or _field(event, "issue", "pull_request") is not None
        or _field(event, "client_payload", "pull_request") is not None
        or str(_field(earlier, "event")).startswith(("pull_request", "issue_comment"))
        or _field(earlier, "head_branch") not in (None, branch)
        or environ.get("GITHUB_REF_TYPE") == "tag"
        or any(environ.get(name, "") not in ("", "false") for name in _NOT_A_BRANCH)
    )


def _field(document: Any, *names: str) -> Any:
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document
