"""Talk to a GitHub Actions run: its event, outputs, summary, annotations and comment."""

import hashlib
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.github import REPOSITORY, GitHub, GitHubError, those_of
from pytest_gpushard.support.files import lookup, parse_json, read_text

MAX_JOBS = 256
_MAX_SUMMARY_BYTES = 1 << 20
"""GitHub drops the whole summary if it is longer."""
MAX_ANNOTATIONS = 10
_MAX_MESSAGE = 4096
_MAX_OUTPUT_BYTES = 1_000_000
_MAX_EVENT_BYTES = 64 << 20
MAX_COMMENT_BYTES = 65_000
"""GitHub takes 65,536 characters, and our marker needs a few."""


def read_event(environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the event that started the workflow, or an empty dict outside Actions."""
    if not (name := environ.get("GITHUB_EVENT_PATH")):
        return {}
    fix = "Check GITHUB_EVENT_PATH."
    event = parse_json(read_text(Path(name), limit=_MAX_EVENT_BYTES), name, fix)
    return event if isinstance(event, dict) else {}


def write_outputs(environ: Mapping[str, str], outputs: Mapping[str, str]) -> None:
    """Set step outputs. Outside Actions this does nothing."""
    if not (file := environ.get("GITHUB_OUTPUT")):
        return
    text = "".join(_output(name, value) for name, value in outputs.items())
    if len(text.encode("utf-16-le", "replace")) > _MAX_OUTPUT_BYTES:
        raise GpushardError(
            "the step's outputs exceed GitHub's limit of 1 MB. Make the matrix smaller."
        )
    try:
        _append(file, text)
    except OSError as error:
        raise GpushardError(
            f"cannot write {file}: {error.strerror}. Check GITHUB_OUTPUT."
        ) from None


def summary_room(environ: Mapping[str, str]) -> int:
    """Return how many more bytes fit in the step's summary, or 0 outside Actions."""
    if not (name := environ.get("GITHUB_STEP_SUMMARY")):
        return 0
    file = Path(name)
    return _MAX_SUMMARY_BYTES - (file.stat().st_size if file.is_file() else 0)


def write_summary(environ: Mapping[str, str], markdown: str, warn: Warn) -> None:
    """Append to the step's summary, or warn if that fails. Outside Actions this does nothing."""
    if not (file := environ.get("GITHUB_STEP_SUMMARY")):
        return
    if len(markdown.encode("utf-8", "backslashreplace")) > summary_room(environ):
        warn("this step's summary is full, so nothing was added. Run gpushard in its own step.")
        return
    try:
        _append(file, markdown)
    except OSError as error:
        warn(f"cannot write {file}: {error.strerror}. Check GITHUB_STEP_SUMMARY.")


def annotation(level: str, message: str, **properties: object) -> str:
    """Return the line that makes Actions show ``message``, at ``file`` and ``line`` if given."""
    named = ",".join(
        f"{name}={_escape(str(value)[:_MAX_MESSAGE]).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in properties.items()
        if value
    )
    return f"::{level} {named}::{_escape(message[:_MAX_MESSAGE])}"


def keep_comment(
    environ: Mapping[str, str], topic: str, markdown: str, warn: Warn, *, subject: str = ""
) -> None:
    """Post ``markdown``, or replace this job's earlier comment on ``topic`` with it.

    ``subject`` says what the comment is about. It tells jobs of the same id apart if GitHub does
    not give their full names. Any failure is only a warning.
    """
    try:
        number, repository = _pull_request(environ), environ.get("GITHUB_REPOSITORY", "")
        if number is None or not REPOSITORY.fullmatch(repository):
            warn("no comment is posted, since this run is not for a pull request.")
        elif not environ.get("GITHUB_TOKEN"):
            warn("no comment is posted. Give this step GITHUB_TOKEN.")
        else:
            with GitHub(environ, warn) as github:
                job = _job_name(github, repository, environ, warn)
                if job is None:
                    job = environ.get("GITHUB_JOB", "") + subject
                _post(github, repository, number, _marker(environ, topic, job), markdown)
    except GpushardError as error:
        if isinstance(error, GitHubError) and error.is_refusal:
            warn(
                "no comment is posted, since the token is read-only, as a fork's is by default. "
                "Otherwise give the job `pull-requests: write`."
            )
        else:
            warn(f"no comment is posted: {error}")


def _escape(text: str) -> str:
    encodable = text.encode("utf-8", "backslashreplace").decode()
    return encodable.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _output(name: str, value: str) -> str:
    if "\n" not in value and "\r" not in value:
        return f"{name}={value}\n"
    delimiter = uuid.uuid4().hex
    return f"{name}<<{delimiter}\n{value}\n{delimiter}\n"


def _append(file: str, text: str) -> None:
    with open(file, "a", encoding="utf-8", errors="backslashreplace", newline="\n") as stream:
        stream.write(text)


class _Job(NamedTuple):
    name: str
    status: str
    runner_name: str


def _job_name(github: GitHub, repo: str, environ: Mapping[str, str], warn: Warn) -> str | None:
    """Return this job's full name, such as ``cuda / merge``, or None if GitHub does not give it.

    ``GITHUB_JOB`` is the same in every call of a reusable workflow and in every row of a matrix.
    No variable holds the full name, so this looks for the job that is running on this runner.
    """
    run, runner = environ.get("GITHUB_RUN_ID", ""), environ.get("RUNNER_NAME")
    if not run.isdecimal() or not runner:
        return None
    try:
        jobs = github.items(f"/repos/{repo}/actions/runs/{run}/jobs", under="jobs")
    except GitHubError as error:
        if not error.is_refusal:
            raise
        jobs = []
    names = [
        job.name
        for job in those_of(_Job, jobs)
        if job.status == "in_progress"
        # A hosted runner's name may have dashes in the variable and spaces in the API.
        and job.runner_name.replace(" ", "-") == runner.replace(" ", "-")
    ]
    if len(names) == 1:
        return names[0]
    warn(
        "GitHub does not give this job's full name, so a job of the same id may share its "
        "comment. Check that the job has `actions: read`."
    )
    return None


def _post(github: GitHub, repo: str, number: int, marker: str, markdown: str) -> None:
    issues = f"/repos/{repo}/issues"
    body = f"{marker}\n{markdown}"
    comments = github.items(f"{issues}/{number}/comments")
    ours = next((each for each in comments if _is_ours(github, repo, each, marker)), None)
    if ours is None:
        github.call("POST", f"{issues}/{number}/comments", {"body": body})
    elif ours["body"] != body:
        github.call("PATCH", f"{issues}/comments/{ours['id']}", {"body": body})


def _marker(environ: Mapping[str, str], topic: str, job: str) -> str:
    """Return the hidden first line by which a job finds its own comment again."""
    name = f"{environ.get('GITHUB_WORKFLOW', '')}/{job}".encode(errors="replace")
    return f"<!-- gpushard {topic} {hashlib.sha256(name).hexdigest()[:8]} -->"


def _is_ours(github: GitHub, repo: str, comment: Any, marker: str) -> bool:
    """Return whether a comment has our marker, and comes from a bot or a member."""
    match comment:
        case {"id": int(), "body": str(body), "user": {"type": "User"}} if body.startswith(marker):
            # Anyone can paste the marker, and could then rewrite what looks like our verdict.
            return github.is_by_member(repo, comment)
        case {"id": int(), "body": str(body)}:
            return body.startswith(marker)
    return False


def _pull_request(environ: Mapping[str, str]) -> int | None:
    """Return the number of the pull request that this run is for, or None."""
    if type(number := lookup(read_event(environ), "pull_request", "number")) is int:
        return number
    match = re.fullmatch(r"refs/pull/([0-9]{1,12})/\w+", environ.get("GITHUB_REF", ""))
    return int(match[1]) if match else None
