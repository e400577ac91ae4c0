"""Run a disabled test again in the pull request that claims to fix it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_gpushard.disabled.entries import Entry
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.sources import parse_json, read_text

_REPOSITORY = r"[\w.-]{1,100}/[\w.-]{1,100}"
_ISSUE_URL = re.compile(rf"https?://[^/\s]{{1,255}}/({_REPOSITORY})/issues/")
_CLOSING = re.compile(
    r"\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):?[ \t]+"
    rf"(?:{_ISSUE_URL.pattern}|({_REPOSITORY})?#)([0-9]{{1,12}})\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reenabled:
    numbers: frozenset[int] = frozenset()
    """Issues given by number alone, which count in any repository."""
    closed: frozenset[tuple[str, int]] = frozenset()
    """The repository and number of each issue that the pull request closes."""
    repository: str = ""
    """Ours, in lower case, if it is known."""

    def covers(self, entry: Entry) -> bool:
        number = entry.issue_number if self.numbers or self.closed else None
        if number is None:
            return False
        if number in self.numbers:
            return True
        if url := _ISSUE_URL.match(entry.issue):
            # Where our repository is unknown, a plain "#N" may mean any.
            return (url[1].lower(), number) in self.closed or ("", number) in self.closed
        return "://" not in entry.issue and (self.repository, number) in self.closed


def reenabled_issues(environ: Mapping[str, str], warn: Warn | None = None) -> Reenabled:
    """The issues in ``REENABLED_ISSUES``, and those that the pull request says it closes."""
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
    """The issues that follow a closing keyword: ``#N``, or in full if in ``repository``."""
    ours = repository.lower()
    return list(dict.fromkeys(number for owner, number in _references(text, ours) if owner == ours))


def _references(text: str, ours: str) -> Iterator[tuple[str, int]]:
    for in_url, in_short_form, number in _CLOSING.findall(text):
        yield (in_url or in_short_form or ours).lower(), int(number)


def _pull_request_text(event_path: str) -> str:
    if event_path:
        match parse_json(read_text(Path(event_path)), event_path, "Check GITHUB_EVENT_PATH."):
            case {"pull_request": dict(request)}:
                return f"{request.get('title') or ''}\n{request.get('body') or ''}"
    return ""
