"""Read this job's shard, commit and CI run from CI variables and git."""

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import Origin
from pytest_gpushard.modes import LEAK_CHECK, RERUN_DISABLED
from pytest_gpushard.support.git import git_output
from pytest_gpushard.support.text import whole_number

_JOB_VARIABLES = (
    *("GITHUB_JOB", "RUNNER_NAME", "RUNNER_TRACKING_ID", "CI_JOB_NAME", "SYSTEM_JOBNAME"),
    *("SEMAPHORE_JOB_NAME", "CIRCLE_JOB", "BUILDKITE_STEP_ID"),
)
_EXECUTION_VARIABLES = (
    *("GITHUB_RUN_ATTEMPT", "CI_JOB_ID", "SYSTEM_JOBATTEMPT", "SEMAPHORE_JOB_ID"),
    *("CIRCLE_BUILD_NUM", "BUILDKITE_JOB_ID", "BITBUCKET_STEP_RUN_NUMBER", "BUILD_TAG"),
)
_STEP_NOISE = re.compile(
    r"_|SHLVL|OLDPWD|PYTEST_CURRENT_TEST|GPUSHARD_RESUME|GITHUB_.*|SYSTEM_TASK.*|TASK_DISPLAYNAME"
)
"""Variables that change from step to step of a job without anyone having set them."""
_OF_THE_JOB = re.compile(
    r"(GITHUB|RUNNER|ACTIONS|CI|GITLAB|BUILD|BUILDKITE|SYSTEM|AGENT|CIRCLE|SEMAPHORE|BITBUCKET|JOB"
    r"|KUBERNETES|SLURM|GPUSHARD|PYTEST|SSH|TERM|TMUX|XDG|DBUS|VSCODE)_.*|.*_VISIBLE_DEVICES"
    r"|ZE_AFFINITY_MASK|HOSTNAME|HOME|USER|USERNAME|LOGNAME|PWD|OLDPWD|TMPDIR|TEMP|TMP|SHLVL|_"
    r"|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|ImageVersion|TERM|TMUX|STY|WINDOWID|COLUMNS|LINES"
)
_MODE_VARIABLES = {
    "PYTORCH_TEST_CUDA_MEM_LEAK_CHECK": LEAK_CHECK.name,
    "PYTORCH_TEST_RERUN_DISABLED_TESTS": RERUN_DISABLED.name,
}


class _ShardVariables(NamedTuple):
    position: str
    total: str
    first: int
    only_with: str = ""


_SHARD_VARIABLES = (
    _ShardVariables("SHARD_NUMBER", "NUM_TEST_SHARDS", 1),
    _ShardVariables("TEST_SHARD_INDEX", "TEST_TOTAL_SHARDS", 0),
    # Other tools reuse GitLab's names and count from 0.
    _ShardVariables("CI_NODE_INDEX", "CI_NODE_TOTAL", 1, only_with="GITLAB_CI"),
    _ShardVariables("SYSTEM_JOBPOSITIONINPHASE", "SYSTEM_TOTALJOBSINPHASE", 1),
    _ShardVariables("SEMAPHORE_JOB_INDEX", "SEMAPHORE_JOB_COUNT", 1),
    _ShardVariables("CIRCLE_NODE_INDEX", "CIRCLE_NODE_TOTAL", 0),
    _ShardVariables("BUILDKITE_PARALLEL_JOB", "BUILDKITE_PARALLEL_JOB_COUNT", 0),
    _ShardVariables("BITBUCKET_PARALLEL_STEP", "BITBUCKET_PARALLEL_STEP_COUNT", 0),
)


class _RunVariables(NamedTuple):
    run: str
    commit: str
    branch: str
    attempt: str = ""


# Each run id stays the same when one job of the run is repeated.
_RUN_VARIABLES = (
    _RunVariables("GITHUB_RUN_ID", "GITHUB_SHA", "GITHUB_REF_NAME", "GITHUB_RUN_ATTEMPT"),
    _RunVariables("CI_PIPELINE_ID", "CI_COMMIT_SHA", "CI_COMMIT_REF_NAME"),
    _RunVariables(
        "BUILD_BUILDID", "BUILD_SOURCEVERSION", "BUILD_SOURCEBRANCHNAME", "SYSTEM_JOBATTEMPT"
    ),
    _RunVariables("SEMAPHORE_WORKFLOW_ID", "SEMAPHORE_GIT_SHA", "SEMAPHORE_GIT_BRANCH"),
    _RunVariables("CIRCLE_WORKFLOW_WORKSPACE_ID", "CIRCLE_SHA1", "CIRCLE_BRANCH"),
    _RunVariables("BUILDKITE_BUILD_ID", "BUILDKITE_COMMIT", "BUILDKITE_BRANCH"),
    _RunVariables("BITBUCKET_BUILD_NUMBER", "BITBUCKET_COMMIT", "BITBUCKET_BRANCH"),
)


def detect_shard(environ: Mapping[str, str]) -> tuple[str, str]:
    """Return this job's ``I/N``, counted from 1, and the variables that it came from."""
    for position, total, first, only_with in _SHARD_VARIABLES:
        if only_with and not environ.get(only_with):
            continue
        index, count = environ.get(position, "").strip(), environ.get(total, "").strip()
        if not index and not count:
            continue
        origin = f"{position} and {total}"
        if (matrix := _matrix_of(position, environ)) and count != "1":
            raise GpushardError(
                f"--shard auto found {origin}, but they number the jobs of {matrix}. Each of "
                "those would run only a part of the tests. Give --shard I/N, and give each row "
                "of the matrix its own --gpushard-tag."
            )
        if not index and count == "1":
            return "1/1", origin
        if whole_number(index) is None or whole_number(count) is None:
            raise GpushardError(
                f"--shard auto found {position}={index!r} and {total}={count!r}. "
                "Set both to whole numbers, or give --shard I/N."
            )
        return f"{int(index) + 1 - first}/{count}", origin
    raise GpushardError(
        "--shard auto found no CI system's shard variables. Give --shard I/N, or set "
        "SHARD_NUMBER and NUM_TEST_SHARDS (GitHub Actions sets none by itself)."
    )


def acknowledge_sharding(origin: str) -> None:
    """Touch Bazel's status file, because Bazel fails a sharded test that does not."""
    status_file = os.environ.get("TEST_SHARD_STATUS_FILE")
    if status_file and origin.startswith("TEST_SHARD_INDEX"):
        try:
            Path(status_file).touch()
        except OSError as error:
            raise GpushardError(
                f"cannot touch {status_file}: {error.strerror}. Check TEST_SHARD_STATUS_FILE."
            ) from None


def implied_settings(environ: Mapping[str, str], *, auto_shard: bool) -> dict[str, tuple[str, str]]:
    """Return the settings that PyTorch's variables imply, each as its value and variable."""
    implied = {}
    if auto_shard and environ.get("TEST_CONFIG"):
        implied["config"] = (environ["TEST_CONFIG"], "TEST_CONFIG")
    for variable, mode in _MODE_VARIABLES.items():
        if environ.get(variable) == "1":
            implied["mode"] = (mode, variable)
    return implied


def ci_job(environ: Mapping[str, str]) -> str:
    """Return a token that differs between the jobs of one attempt at a run."""
    names = "/".join(environ.get(variable, "") for variable in _JOB_VARIABLES)
    return _digest(names.encode(errors="replace")) if names.strip("/") else ""


def ci_execution(environ: Mapping[str, str]) -> str:
    """Return a token that all commands of one CI job share, and that its re-run does not."""
    ids = "/".join(environ.get(variable, "") for variable in _EXECUTION_VARIABLES)
    return _digest(ascii([ci_job(environ), ids]).encode()) if ids.strip("/") else ""


def ci_step(environ: Mapping[str, str], options: object) -> str:
    """Return a token that differs between a CI job's commands, if variables or options do."""
    if not ci_execution(environ):
        return ""
    variables = sorted(each for each in environ.items() if not _STEP_NOISE.fullmatch(each[0]))
    return _digest(ascii([variables, options]).encode())


def describes_the_job(variable: str) -> bool:
    """Return whether a variable says where a job runs, or holds what the recorded command covers.

    Such a variable differs between jobs. Libraries read it all the time, to no effect on a verdict.
    """
    return _OF_THE_JOB.fullmatch(variable) is not None


def ci_run(environ: Mapping[str, str]) -> str:
    """Return the id of this process's CI run, or ``""`` outside CI."""
    return _first(environ, "run")


def is_ci(environ: Mapping[str, str]) -> bool:
    """Return whether this process runs in a CI system, even one whose run ids we do not know."""
    says_so = environ.get("CI", "").lower() not in ("", "0", "false")
    return says_so or bool(ci_run(environ) or ci_execution(environ))


def detect_origin(root: Path, environ: Mapping[str, str]) -> Origin:
    """Return the commit, branch and CI run of this process.

    The commit comes from git if possible. The branch comes from the CI system if possible, because
    a detached checkout has none.
    """
    commit, _, branch = (
        git_output(root, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
        .decode(errors="replace")
        .strip()
        .partition("\n")
    )
    if branch == "HEAD":  # The checkout is detached.
        branch = ""
    branch = _ci_branch(commit, environ) or branch
    # Outside CI, people edit between runs. The digest keeps a merge from mixing those runs.
    if (
        commit
        and not ci_run(environ)
        and (changes := git_output(root, "diff", "--no-ext-diff", "HEAD"))
    ):
        commit += f"+{_digest(changes)}"
    attempt = whole_number(_first(environ, "attempt"))
    return Origin(
        commit=commit or _first(environ, "commit"),
        branch=branch,
        run=ci_run(environ),
        attempt=1 if attempt is None else attempt,
    )


def platform_name() -> str:
    """Return the operating system and Python version, as a receipt records them."""
    return f"{sys.platform} py{sys.version_info.major}.{sys.version_info.minor}"


def commit_time(root: Path, environ: Mapping[str, str]) -> float | None:
    """Return when the commit under test was made, or None if that is unknown."""
    seconds = git_output(root, "log", "-1", "--no-show-signature", "--format=%ct").strip()
    if seconds.isdigit():
        return float(seconds)
    try:
        return datetime.strptime(environ["CI_COMMIT_TIMESTAMP"], "%Y-%m-%dT%H:%M:%S%z").timestamp()
    except (KeyError, ValueError):
        return None


def _matrix_of(position: str, environ: Mapping[str, str]) -> str:
    """Return the kind of CI matrix that set the shard variables, or ``""`` if none did."""
    if position == "CI_NODE_INDEX" and re.search(r": \[.*\]$", environ.get("CI_JOB_NAME", "")):
        return "GitLab's parallel:matrix"
    is_azure_matrix = environ.get("SYSTEM_PARALLELEXECUTIONTYPE") == "MultiConfiguration"
    if position == "SYSTEM_JOBPOSITIONINPHASE" and is_azure_matrix:
        return "a matrix strategy"
    return ""


def _ci_branch(commit: str, environ: Mapping[str, str]) -> str:
    """Return the branch that the CI system names, or the commit if the job checked out another.

    For a comment and most other events, GitHub names the default branch, whatever the job tests.
    """
    names_its_code = environ.get("GITHUB_EVENT_NAME", "push") in ("push", "pull_request")
    if commit and not names_its_code and environ.get("GITHUB_SHA", commit) != commit:
        return commit[:12]
    return _first(environ, "branch")


def _first(environ: Mapping[str, str], field: str) -> str:
    """Return the first value that any CI system gives for a field of ``_RunVariables``."""
    values = (environ.get(getattr(variables, field), "") for variables in _RUN_VARIABLES)
    return next(filter(None, values), "")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
