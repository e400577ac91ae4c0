"""Tell a run of the default branch from one of a pull request or a tag."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_gpushard.github.actions import read_event
from pytest_gpushard.support.files import lookup
from pytest_gpushard.support.git import git_output

_USUAL_DEFAULTS = ("main", "master")
_NOT_A_BRANCH = (
    *("CI_MERGE_REQUEST_ID", "CI_EXTERNAL_PULL_REQUEST_IID", "CI_COMMIT_TAG", "BITBUCKET_PR_ID"),
    *("BUILDKITE_PULL_REQUEST", "CIRCLE_PR_NUMBER", "SEMAPHORE_GIT_PR_NUMBER"),
    "SYSTEM_PULLREQUEST_PULLREQUESTID",
)
"""CI systems set these for a pull request or a tag. Buildkite otherwise gives ``false``."""


def is_default_branch(branch: str, root: Path, environ: Mapping[str, str]) -> bool:
    """Return whether a run on this branch tested the default branch's own code."""
    event = read_event(environ)
    if _is_for_other_code(branch, event, environ):
        return False
    default = (
        lookup(event, "repository", "default_branch")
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
    earlier = lookup(event, "workflow_run")
    return bool(
        "pull_request" in event
        or lookup(event, "issue", "pull_request") is not None
        or lookup(event, "client_payload", "pull_request") is not None
        or str(lookup(earlier, "event")).startswith(("pull_request", "issue_comment"))
        or lookup(earlier, "head_branch") not in (None, branch)
        or environ.get("GITHUB_REF_TYPE") == "tag"
        or any(environ.get(name, "") not in ("", "false") for name in _NOT_A_BRANCH)
    )
