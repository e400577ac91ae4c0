"""Find the files that differ from the base branch. It never fetches or changes the repository."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.github.actions import read_event
from pytest_gpushard.model import TimingTable
from pytest_gpushard.support.files import content_digest, lookup_text
from pytest_gpushard.support.git import GitError, offline_git
from pytest_gpushard.support.paths import FileKeys

_TARGET_BRANCH_VARIABLES = (
    *("GITHUB_BASE_REF", "SYSTEM_PULLREQUEST_TARGETBRANCH", "BITBUCKET_PR_DESTINATION_BRANCH"),
    *("BUILDKITE_PULL_REQUEST_BASE_BRANCH", "CHANGE_TARGET"),
)
_DEFAULT_BRANCHES = ("origin/HEAD", "origin/main", "origin/master", "main", "master")


class Changes(NamedTuple):
    """Holds changed files, named as in the keys of tests."""

    tracked: set[str]
    """The files that were edited, added or deleted. Untracked files are not among them."""
    added: set[str]
    """The files that were added, or are untracked."""


def find_changes(root: Path, environ: Mapping[str, str], table: TimingTable, warn: Warn) -> Changes:
    """Return the uncommitted changes, and those of the commits since the base branch.

    Where git cannot tell, the test files are compared with their digests in the timings. That is
    only a fallback, because old timings also show all that other people have edited since.
    """
    changes = Changes(set(), set())
    try:
        repository = _Repository(root, environ)
        repository.add_uncommitted(changes)
        named = _bases_named_by_ci(environ)
        if base := repository.find_base(named):
            repository.add_committed(changes, base)
            return changes
        problem = f"{named[0] if named else 'the default branch'} is not in this clone"
        fix = "Fetch it before the run (actions/checkout: fetch-depth: 0, GitLab: GIT_DEPTH: 0)."
    except GitError as error:
        problem, fix = str(error), "Run in a checkout that git can read."
    digests = {file: timings.digest for file, timings in table.files.items() if timings.digest}
    changes.tracked.update(
        file for file, digest in digests.items() if content_digest(root / file) not in ("", digest)
    )
    unseen = "source files" if digests else "any file"
    warn(f"failures-first cannot see committed edits to {unseen}: {problem}. {fix}")
    return changes


def _bases_named_by_ci(environ: Mapping[str, str]) -> list[str]:
    """Return the revisions that the CI system gives for what the change is based on."""
    branches = (environ.get(name, "") for name in _TARGET_BRANCH_VARIABLES)
    bases = [f"origin/{branch.removeprefix('refs/heads/')}" for branch in branches if branch]
    if bases and environ.get("GITHUB_REF", "").endswith("/merge"):
        # GitHub tests a pull request as a merge into its base, which fetch-depth: 2 includes.
        bases.append(f"{environ.get('GITHUB_SHA', 'HEAD')}^1")
    try:
        event = read_event(environ)
    except GpushardError:
        event = {}  # A container is often given the variable without the file.
    commits = [
        lookup_text(event, "pull_request", "base", "sha"),
        lookup_text(event, "merge_group", "base_sha"),
        "" if bases else lookup_text(event, "before"),  # In a pull request: the previous push.
        environ.get("CI_MERGE_REQUEST_DIFF_BASE_SHA") or environ.get("CI_COMMIT_BEFORE_SHA", ""),
    ]
    # The first push of a branch has only zeros for the commit before it.
    bases += (commit for commit in commits if commit.strip("0"))
    default = environ.get("CI_DEFAULT_BRANCH") or lookup_text(event, "repository", "default_branch")
    if default and not bases:
        return [f"origin/{default}"]
    return bases


class _Repository:
    """Asks git about the repository that holds the rootdir."""

    def __init__(self, root: Path, environ: Mapping[str, str]) -> None:
        self._root = root.resolve()
        self._keys = FileKeys(self._root)
        self._environ = environ
        self._top = Path(self._git("rev-parse", "--show-toplevel"))

    def find_base(self, named: list[str]) -> str:
        """Return the commit to compare with, or ``""`` if this clone has none."""
        for commit in filter(None, map(self._commit, named)):
            # A shallow clone may hold both commits without the history that joins them.
            return self._merge_base(commit) or commit
        for commit in filter(None, map(self._commit, _DEFAULT_BRANCHES)):
            base = self._merge_base(commit)
            # After a push to the default branch, that branch hides what the push changed.
            return "" if named and base == self._commit("HEAD") else base
        return ""

    def add_uncommitted(self, changes: Changes) -> None:
        """Add what is staged, edited or untracked."""
        # Unlike git diff, git status can be told not to refresh the index.
        options = ("--porcelain", "-z", "--no-renames", "--untracked-files=all")
        entries = self._git("status", *options, "--ignore-submodules").split("\0")
        for entry in filter(None, entries):
            self._add(changes, entry[:2], entry[3:])

    def add_committed(self, changes: Changes, base: str) -> None:
        """Add what differs between ``base`` and the commit that is checked out."""
        options = ("-r", "-z", "--no-renames", "--name-status")
        fields = self._git("diff-tree", *options, base, "HEAD", "--").split("\0")
        for status, path in zip(fields[::2], fields[1::2], strict=False):
            self._add(changes, status, path)

    def _add(self, changes: Changes, status: str, path: str) -> None:
        file = self._keys.key(self._top / path)
        if status != "??":
            changes.tracked.add(file)
        if status == "??" or "A" in status:
            changes.added.add(file)

    def _commit(self, revision: str) -> str:
        return self._ask("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")

    def _merge_base(self, commit: str) -> str:
        return self._ask("merge-base", commit, "HEAD")

    def _ask(self, *arguments: str) -> str:
        """Return git's answer, or ``""`` if it has none."""
        try:
            return self._git(*arguments)
        except GitError:
            return ""

    def _git(self, *arguments: str) -> str:
        return offline_git(self._root, *arguments, environ=self._environ).removesuffix("\n")
