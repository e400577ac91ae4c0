"""Read and edit a repository's ``DISABLED ...`` issues, and sync a list with their entries."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpushard.decode import decode_as
from pytest_gpushard.disabled.entries import Entry
from pytest_gpushard.disabled.formats import parse_issue, parse_list, render
from pytest_gpushard.errors import GpushardError, NewerVersionError, Warn
from pytest_gpushard.github import GitHub, GitHubError, check_repository
from pytest_gpushard.support.files import read_text, write_stored
from pytest_gpushard.support.text import plural

DEFAULT_LABEL = "disabled-test"


@dataclass(frozen=True)
class Issue:
    """An issue disables the tests that it names, as long as it is open and counts."""

    number: int
    title: str
    body: str
    url: str
    is_open: bool
    counts: bool
    """Whether it has one of our labels, or an owner, member or collaborator wrote it."""
    created: datetime | None
    updated: datetime | None

    @property
    def is_aggregate(self) -> bool:
        """Return whether the issue lists its tests in its body instead of its title."""
        return self.title.startswith("DISABLED MULTIPLE ")

    def entries(self, warn: Warn) -> list[Entry]:
        """Return the issue's entries, dated the day on which it was opened."""
        added = self.created.date() if self.created else None
        parsed = parse_issue(self.title, self.body, self.url, warn)
        return [replace(entry, added=added) for entry in parsed]


class _Label(NamedTuple):
    name: str


class _Item(NamedTuple):
    number: int
    title: str
    html_url: str
    state: str = "open"
    body: str | None = None
    labels: tuple[_Label, ...] | None = None
    created_at: str | None = None
    updated_at: str | None = None


class Tracker:
    """A tracker reads, opens and edits the ``DISABLED`` issues of one repository.

    Any of ``labels`` makes an issue count. New issues get the first one.
    """

    def __init__(self, github: GitHub, repo: str, labels: Sequence[str]) -> None:
        check_repository(repo)
        self.repo = repo
        self.label = labels[0]
        self._github = github
        self._labels = {label.casefold() for label in labels}
        self._path = f"/repos/{repo}/issues"

    def open_issues(self) -> list[Issue]:
        """Return the open ``DISABLED`` issues that GitHub's search finds."""
        query = f"repo:{self.repo} is:issue is:open in:title DISABLED"
        return [each for each in self._read(self._github.search_issues(query)) if each.is_open]

    def known_issues(self) -> list[Issue]:
        """Return the open issues, and all open or closed issues that have our label.

        The labelled ones are listed directly, because GitHub's search sees changes late.
        """
        found = {issue.number: issue for issue in self.open_issues()}
        labelled = self._read(self._github.items(self._path, labels=self.label, state="all"))
        found.update((issue.number, issue) for issue in labelled)
        return [found[number] for number in sorted(found)]

    def open(self, title: str, body: str) -> Issue:
        """Open an issue with our label. Raise an error if the new issue would not count."""
        fields = {"title": title, "body": body, "labels": [self.label]}
        issue = self._issue(self._github.call("POST", self._path, fields))
        if not issue.counts:
            raise GpushardError(
                f"GitHub dropped the label {self.label} from {issue.url}, so it disables nothing. "
                "Add the label there, and use a token that may set labels."
            )
        return issue

    def edit(self, issue: Issue, comment: str, **fields: str) -> None:
        """Change an issue's fields, then comment on it.

        In that order, a retry after a failure never repeats the comment.
        """
        self._github.call("PATCH", f"{self._path}/{issue.number}", fields)
        self._github.call("POST", f"{self._path}/{issue.number}/comments", {"body": comment})

    def _read(self, items: Iterable[Any]) -> list[Issue]:
        """Return the ``DISABLED`` issues among GitHub's items, once each and sorted by number."""
        issues = {}
        for item in items:
            issue = self._issue(item)
            if issue.title.startswith("DISABLED ") and "pull_request" not in item:
                issues[issue.number] = issue
        return [issues[number] for number in sorted(issues)]

    def _issue(self, item: Any) -> Issue:
        try:
            read = decode_as(_Item, item)
            labels = {label.name.casefold() for label in read.labels or ()}
            return Issue(
                number=read.number,
                title=read.title.strip(),
                body=(read.body or "").replace("\r\n", "\n"),
                url=read.html_url.strip(),
                is_open=read.state == "open",
                counts=bool(labels & self._labels) or self._github.is_by_member(self.repo, item),
                created=_time(read.created_at),
                updated=_time(read.updated_at),
            )
        except ValueError:
            raise GitHubError(
                f"the answer for {self.repo} holds something that is not an issue. "
                "Check GITHUB_API_URL, or try again later."
            ) from None


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text.replace("Z", "+00:00")) if text else None


@dataclass(frozen=True)
class Changes:
    """A sync added and removed these entries.

    An entry whose issue, platforms or action changed appears in both lists.
    """

    added: list[Entry]
    removed: list[Entry]


def entries_from_issues(tracker: Tracker, warn: Warn) -> list[Entry]:
    """Return the entries of the open issues that count, and warn about the other issues."""
    entries = []
    for issue in tracker.open_issues():
        if issue.counts:
            entries += issue.entries(warn)
        else:
            warn(
                f"{issue.url} is ignored: its author is no owner, member or collaborator. "
                f"Label it {tracker.label} to make it count."
            )
    return entries


def replace_list(path: Path, entries: Sequence[Entry], *, force: bool) -> Changes:
    """Write ``entries`` to ``path``, and return what changed.

    Without ``force``, this refuses to empty a list or to replace one that cannot be parsed.
    """
    old = _entries_in(path, force)
    if old and not entries and not force:
        raise GpushardError(
            f"the new list is empty, so {path} was not changed and still holds "
            f"{plural(len(old), 'entry', 'entries')}. "
            "If no test is disabled any more, give --force."
        )
    write_stored(path, render(entries))
    return Changes(added=_absent_from(old, entries), removed=_absent_from(entries, old))


def _entries_in(path: Path, force: bool) -> list[Entry]:
    if not path.is_file() or not path.stat().st_size:
        return []
    try:
        return parse_list(read_text(path), str(path), lambda message: None)
    except NewerVersionError:  # Not even --force may overwrite a newer format.
        raise
    except GpushardError as error:
        if force:
            return []
        raise GpushardError(f"{error} Or give --force to replace it.") from None


def _absent_from(others: Iterable[Entry], entries: Iterable[Entry]) -> list[Entry]:
    """Return the ``entries`` that ``others`` lacks, sorted by test."""

    def identity(entry: Entry) -> object:
        return entry.test, entry.issue, frozenset(entry.platforms), entry.action

    known = set(map(identity, others))
    absent = (entry for entry in entries if identity(entry) not in known)
    return sorted(absent, key=lambda entry: entry.test)
