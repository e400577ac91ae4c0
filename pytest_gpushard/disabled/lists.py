"""Load the lists that the settings name, and pick the entries that apply to this run.

An entry does not apply if it is for another platform, if it has expired, or if the pull request
under test says that it fixes the entry's issue.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.disabled.entries import Entry
from pytest_gpushard.disabled.formats import parse_list
from pytest_gpushard.disabled.matcher import file_of
from pytest_gpushard.disabled.platforms import Platform
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.keys import is_under
from pytest_gpushard.settings import Settings
from pytest_gpushard.support import downloads
from pytest_gpushard.support.files import parse_json, read_text

_REPOSITORY = r"[\w.-]{1,100}/[\w.-]{1,100}"
_ISSUE_URL = re.compile(rf"https?://[^/\s]{{1,255}}/({_REPOSITORY})/issues/")
_CLOSING = re.compile(
    r"\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):?[ \t]+"
    rf"(?:{_ISSUE_URL.pattern}|({_REPOSITORY})?#)([0-9]{{1,12}})\b",
    re.IGNORECASE,
)
MAX_WARNINGS = 5
"""How many warnings of each kind a test run shows."""


class Parsed(NamedTuple):
    """A parsed list holds its valid entries, and a message for each bad one."""

    entries: list[Entry]
    problems: list[str]
    """These are shown later, once it is known whether a URL's new or cached copy is used."""
    is_blank: bool = False
    """The text holds nothing at all, as after a fault of its publisher."""


def load_entries(settings: Settings, warn: Warn) -> list[Entry]:
    """Return the entries of every list.

    An unreadable file is an error. A URL that cannot be reached only causes a warning.
    """
    entries: list[Entry] = []
    for source in dict.fromkeys(settings.disabled):
        try:
            parsed = read_list(source, settings, warn)
        except downloads.Unavailable as error:
            warn(f"{error} There is no earlier copy, so this list disables nothing.")
            continue
        _warn_briefly(parsed.problems, "bad entries", warn)
        entries += parsed.entries
    return entries


def with_moves(entries: Iterable[Entry], moves: Mapping[str, str], warn: Warn) -> list[Entry]:
    """Return the entries with the new paths of moved files. A folder's gives one for each file."""
    followed, notes = [], []
    for entry in entries:
        path = moves and file_of(entry)
        if not path or not (files := [moves[old] for old in moves if is_under(old, path)]):
            followed.append(entry)
            continue
        _, separator, name = entry.test.partition("::")
        followed += (replace(entry, test=file + separator + name) for file in files)
        where = files[0] if path in moves else posixpath.commonpath(files)
        notes.append(f"{entry.place}: the entry follows {path} to {where}. Update its path.")
    _warn_briefly(notes, "entries of moved files", warn)
    return followed


def read_list(source: Path | str, settings: Settings, warn: Warn) -> Parsed:
    """Read one file or URL. If a URL fails or is suddenly blank, use its last good copy."""
    return downloads.read_source(source, settings.downloads_dir, parse, warn, _emptied)


def parse(text: str, source: str) -> Parsed:
    """Parse a list's text, and collect its problems instead of warning about them."""
    problems: list[str] = []
    entries = parse_list(text, source, problems.append)
    return Parsed(entries, problems, is_blank=not text.strip("{}[] \t\r\n"))


def in_force(
    entries: Iterable[Entry], platform: Platform, reenabled: "Reenabled", today: date, warn: Warn
) -> list[Entry]:
    """Return the entries that apply to this run, and warn about unknown labels and expiry."""
    entries = list(entries)
    here = [each for each in entries if platform.holds(each)]
    _warn_briefly(label_problems(entries, platform), "unknown labels", warn)
    _warn_briefly(expiry_problems(here, today), "expired entries", warn)
    return [each for each in here if not has_expired(each, today) and not reenabled.covers(each)]


def has_expired(entry: Entry, today: date) -> bool:
    """Return whether the entry's last day is before ``today``."""
    return entry.expires is not None and entry.expires < today


def expiry_problems(entries: Iterable[Entry], today: date) -> list[str]:
    """Return a message for each expired entry."""
    return [
        f"{each.place}: {each.test!r} expired on {each.expires}, so it runs again. "
        "Remove the entry, or move its date."
        for each in entries
        if has_expired(each, today)
    ]


def label_problems(entries: Iterable[Entry], platform: Platform) -> list[str]:
    """Return a message for each unknown platform label, naming the first place that uses it."""
    places: dict[str, list[str]] = {}
    for entry in entries:
        for label in platform.unknown_labels(entry):
            places.setdefault(label, []).append(entry.place)
    problems = []
    for label, (where, *others) in places.items():
        if others:
            where += f" (and {len(others):,} more)"
        problems.append(
            f"{where}: the platform {label!r} is unknown and disables nothing here. "
            "Correct it, or add it to the `platform` setting of the jobs that it describes."
        )
    return problems


def _emptied(new: Parsed, old: Parsed) -> str:
    """Doubt only what looks like a fault. A list that says it has no entries enables its tests."""
    is_faulty = new.is_blank or (new.problems and not new.entries)
    return "is suddenly empty" if old.entries and is_faulty else ""


def _warn_briefly(problems: list[str], kind: str, warn: Warn) -> None:
    for problem in problems[:MAX_WARNINGS]:
        warn(problem)
    if len(problems) > MAX_WARNINGS:
        warn(f"{kind}: {len(problems) - MAX_WARNINGS:,} more. `gpushard disabled check` lists all.")


@dataclass(frozen=True)
class Reenabled:
    """The tests that these issues disable run again, because the issues are being fixed."""

    numbers: frozenset[int] = frozenset()
    """Issues given by number alone, which count in any repository."""
    closed: frozenset[tuple[str, int]] = frozenset()
    """The repository and number of each issue that the pull request closes."""
    repository: str = ""
    """The repository under test, in lower case, or empty if it is unknown."""

    def covers(self, entry: Entry) -> bool:
        """Return whether the entry's issue is one of these."""
        if not self.numbers and not self.closed:
            return False
        number = entry.issue_number
        if number is None:
            return False
        if number in self.numbers:
            return True
        if url := _ISSUE_URL.match(entry.issue):
            # If our repository is unknown, a plain "#N" matches issue N of any repository.
            return (url[1].lower(), number) in self.closed or ("", number) in self.closed
        return "://" not in entry.issue and (self.repository, number) in self.closed


def reenabled_issues(environ: Mapping[str, str], warn: Warn | None = None) -> Reenabled:
    """Return the issues in ``REENABLED_ISSUES``, and those that the pull request closes."""
    words = re.split(r"[\s,]+", environ.get("REENABLED_ISSUES", ""))
    numbers = {int(word.lstrip("#")) for word in words if re.fullmatch(r"#?[0-9]{1,12}", word)}
    ours = environ.get("GITHUB_REPOSITORY", "").lower()
    try:
        text = _pull_request_text(environ.get("GITHUB_EVENT_PATH", ""))
    except GpushardError as error:
        text = ""
        if warn:
            warn(f"{error} Tests that the pull request fixes stay disabled.")
    return Reenabled(frozenset(numbers), frozenset(_references(text, ours)), ours)


def closed_by(text: str, repository: str = "") -> list[int]:
    """Return the issue numbers that ``text`` closes in ``repository``, as in "Fixes #12"."""
    ours = repository.lower()
    return list(dict.fromkeys(number for owner, number in _references(text, ours) if owner == ours))


def _references(text: str, ours: str) -> Iterator[tuple[str, int]]:
    """Yield the repository and number of each issue that follows a closing keyword."""
    for in_url, in_short_form, number in _CLOSING.findall(text):
        yield (in_url or in_short_form or ours).lower(), int(number)


def _pull_request_text(event_path: str) -> str:
    if event_path:
        match parse_json(read_text(Path(event_path)), event_path, "Check GITHUB_EVENT_PATH."):
            case {"pull_request": dict(request)}:
                return f"{request.get('title') or ''}\n{request.get('body') or ''}"
    return ""
