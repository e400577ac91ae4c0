"""Pack a kernel cache for upload as a GitHub artifact, and download the latest such artifact."""

import gzip
import hashlib
import io
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.github import GitHub, GitHubError, check_repository, those_of
from pytest_gpushard.kernels.diff.archives import entries
from pytest_gpushard.kernels.diff.variants import read_variants
from pytest_gpushard.support.files import lookup_text, replacing

# Other events, such as workflow_run and issue_comment, carry the default branch's name even
# when they build a pull request's code.
_TRUSTED_EVENTS = ("push", "schedule", "workflow_dispatch")


def pack(cache: Path, output: Path, warn: Warn) -> int:
    """Write the files that a comparison reads to a gzipped tar, and return the variant count.

    The tar records no times, owners or modes, so equal caches give equal bytes.
    """
    if not cache.is_dir():
        raise GpushardError(f"{cache} is not a folder. Name the one that Triton compiled into.")
    variants = read_variants(cache, (), warn)
    needed = {
        f"{each.stem}.{suffix}" for each in variants for suffix in ("json", "ttir", each.suffix)
    }
    with (
        replacing(output) as file,
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed,
        tarfile.TarFile(mode="w", fileobj=packed, format=tarfile.GNU_FORMAT) as archive,
    ):
        for path, read in entries(cache):
            if path in needed:
                content = read()
                header = tarfile.TarInfo(path)
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
    return len(variants)


@dataclass(frozen=True)
class Artifact:
    """An artifact holds a downloaded zip, and names the workflow run that uploaded it."""

    run: int
    branch: str
    commit: str
    content: bytes


class _Run(NamedTuple):
    id: int
    repository_id: int
    head_repository_id: int
    """For a fork's run, this differs from ``repository_id``."""
    head_branch: str
    head_sha: str = ""


class _Listed(NamedTuple):
    id: int
    name: str
    workflow_run: _Run
    expired: bool = False
    digest: str | None = None


def fetch_latest(
    github: GitHub, repo: str, name: str, *, branch: str, workflow: str, this_run: str
) -> Artifact:
    """Download the newest artifact called ``name`` that a trusted run of ``branch`` uploaded.

    An empty ``branch`` means the default branch. Artifacts of ``this_run`` are ignored, so that a
    run is never compared with itself.
    """
    check_repository(repo)
    actions = f"/repos/{repo}/actions"
    try:
        branch = branch or lookup_text(github.call("GET", f"/repos/{repo}"), "default_branch")
        if not branch:
            raise GpushardError(f"GitHub names no default branch for {repo}. Give --branch.")
        listed = those_of(
            _Listed, github.items(f"{actions}/artifacts", under="artifacts", name=name)
        )
        # By run, because re-running an old commit makes a newer artifact of older code.
        for each in sorted(listed, key=lambda each: (each.workflow_run.id, each.id), reverse=True):
            run = each.workflow_run
            is_own = run.head_repository_id == run.repository_id and run.head_branch == branch
            if not is_own or each.name != name or each.expired or str(run.id) == this_run:
                continue
            if not _is_trusted(github.call("GET", f"{actions}/runs/{run.id}"), workflow):
                continue
            content = _download(github, f"{actions}/artifacts/{each.id}/zip", each.digest or "")
            if content is not None:
                return Artifact(run.id, branch, run.head_sha, content)
    except GitHubError as error:
        if error.status not in (401, 403):
            raise
        raise GitHubError(f"{error} Artifacts need `actions: read`.", error.status) from None
    maker = f"{workflow} on {branch}" if workflow else branch
    raise GpushardError(
        f"there is no reference yet: no run of {maker} in {repo} has left an unexpired artifact "
        f"named {name!r}. Upload one from a push, a schedule or a manual run of that branch."
    )


def _is_trusted(run: object, workflow: str) -> bool:
    """Return whether a trusted event started the run, and it is of ``workflow`` if one is given."""
    path = lookup_text(run, "path").partition("@")[0]
    names = ("", path, path.rpartition("/")[2], lookup_text(run, "name"))
    return lookup_text(run, "event") in _TRUSTED_EVENTS and workflow in names


def _download(github: GitHub, path: str, digest: str) -> bytes | None:
    """Return an artifact's verified bytes, or None if it has expired since it was listed."""
    try:
        content = github.download(path)
    except GitHubError as error:
        if error.status == 410:
            return None
        raise
    found = f"sha256:{hashlib.sha256(content).hexdigest()}"
    if digest.startswith("sha256:") and digest != found:
        raise GpushardError("the download does not match the artifact's digest. Try again.")
    return content
