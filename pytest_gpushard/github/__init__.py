"""Call GitHub's REST API one request at a time, following pages and waiting out rate limits."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from pytest_gpushard import walltime
from pytest_gpushard.decode import DecodeError, decode_as
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.support.downloads import printable
from pytest_gpushard.support.files import decode, lookup, lookup_text, parse_json
from pytest_gpushard.support.http import Client, Response, WebError, origin

T = TypeVar("T")

REPOSITORY = re.compile(r"[\w-][\w.-]*/(?!\.+$)[\w.-]+", re.ASCII)
"""``OWNER/NAME``. A name of only dots would lead to another path of the API."""
_TRY_LATER = "Check GITHUB_API_URL, or try again later."

_SECONDARY_LIMIT_SECONDS = 60.0
_FIXES = {
    401: "Set GITHUB_TOKEN to a valid token.",
    403: "Give GITHUB_TOKEN the permission for this, such as `issues: write`.",
    404: "Check the repository's name, and that GITHUB_TOKEN may read it.",
    410: "It has expired, or is turned off in the repository's settings.",
    422: "Check the repository's name, and that GITHUB_TOKEN may read it.",
}

_PUBLIC_API = "https://api.github.com"
MAX_WAIT = 300.0
"""The default for the total seconds that one client may wait for rate limits."""
_MAX_REPLY_BYTES = 256 << 20
_MAX_PAGES = 1000
_SEARCH_CAP = 1000

_MAX_TRIES = 6
_DEADLINE_SECONDS = 600.0
"""The time limit for one request, which may download a large artifact."""
_SECONDS_BETWEEN_WRITES = 1.0
_MEMBERS = ("OWNER", "MEMBER", "COLLABORATOR")
_HEADERS = {
    "Accept": "application/vnd.github+json",
    "X-GitHub-Api-Version": "2022-11-28",
}


class GitHubError(GpushardError):
    """A call to GitHub failed. ``status`` is the HTTP status, or None if none caused it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Return whether the token lacks a permission, which GitHub often reports as a 404."""
        return self.status in (403, 404) and not isinstance(self, RateLimitError)


class RateLimitError(GitHubError):
    """A rate limit lasted longer than the client may wait. Its status may be 403."""


@dataclass(frozen=True)
class _Reply(Response):
    """Holds GitHub's response to one request."""

    call: str
    """The method and the address without its query, which may hold a signature."""

    def json(self) -> Any:
        """Return the parsed body. Raise ``GitHubError`` if it is not JSON."""
        source = f"the answer to {self.call}"
        try:
            return parse_json(decode(self.body, source), source, _TRY_LATER)
        except GpushardError as error:
            raise GitHubError(str(error), self.status) from None

    @property
    def message(self) -> str:
        """Return GitHub's own error message, or "" if there is none."""
        try:
            return lookup_text(self.json(), "message")
        except GitHubError:
            return ""

    @property
    def fix(self) -> str:
        """Return a sentence that says how to fix a failure with this status."""
        return _FIXES.get(self.status, _TRY_LATER)

    def rate_limit_wait(self, now: float, earlier_waits: int) -> float | None:
        """Return how many seconds a rate limit asks us to wait, or None if there is no limit."""
        if self.status not in (403, 429):
            return None
        if (seconds := self._number("retry-after")) is not None:
            return max(seconds, 0.0)
        reset = self._number("x-ratelimit-reset")
        if reset is not None and self._number("x-ratelimit-remaining") == 0:
            return max(reset - now, 0.0) + 1  # Our clock may be a little ahead of GitHub's.
        if self.status == 429 or "rate limit" in self.message.lower():
            return _SECONDARY_LIMIT_SECONDS * 2.0**earlier_waits
        return None

    def _number(self, header: str) -> float | None:
        try:
            number = float(self.headers.get(header, ""))
        except ValueError:
            return None
        return number if math.isfinite(number) else None


class GitHub:
    """This client calls the API at ``GITHUB_API_URL``, and sends ``GITHUB_TOKEN`` only there.

    Paths start with a slash. Every failure raises ``GitHubError``.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        warn: Warn,
        *,
        max_wait: float = MAX_WAIT,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._api = (environ.get("GITHUB_API_URL", "").strip() or _PUBLIC_API).rstrip("/")
        self._token = environ.get("GITHUB_TOKEN", "").strip()
        if origin(self._api) is None:
            raise GitHubError(f"GITHUB_API_URL is not an HTTP address like {_PUBLIC_API}. Fix it.")
        if not (self._token.isascii() and self._token.isprintable()):
            raise GitHubError("GITHUB_TOKEN contains invalid characters. Set it again.")
        self._warn = warn
        self._sleep = sleep
        self._wait_left = max_wait
        self._next_write = 0.0
        self._roles: dict[tuple[str, str], bool] = {}
        self._client = Client(
            seconds=_DEADLINE_SECONDS,
            max_bytes=_MAX_REPLY_BYTES,
            token=self._token,
            token_url=self._api,
        )

    def __enter__(self) -> "GitHub":
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Send a request, and return the JSON of its reply."""
        return self._request(method, self._api + path, body).json()

    def download(self, path: str) -> bytes:
        """Return the bytes at ``path``, which may redirect to another host."""
        return self._request("GET", self._api + path).body

    def items(self, path: str, *, under: str = "", **query: str) -> list[Any]:
        """Return the items of every page. If a page is an object, ``under`` names their key."""
        return [item for page in self._pages(path, query) for item in _items(page, under, path)]

    def search_issues(self, query: str) -> list[Any]:
        """Return every matching issue, oldest first. Raise an error if some may be missing."""
        found: list[Any] = []
        total = 0
        for page in self._pages("/search/issues", {"q": query, "sort": "created", "order": "asc"}):
            found += _items(page, "items", "the search")
            if page.get("incomplete_results"):
                raise GitHubError("GitHub's search gave incomplete results. Try again later.")
            if isinstance(page.get("total_count"), int):
                total = max(total, page["total_count"])
            if total > _SEARCH_CAP:
                raise GitHubError(
                    f"{total:,} issues match, and GitHub's search stops at {_SEARCH_CAP:,}. "
                    "Close some, or fold them into aggregate issues."
                )
        if len(found) < total:
            raise GitHubError(
                f"GitHub's search counted {total:,} issues but gave {len(found):,}. Try again."
            )
        return found

    def is_by_member(self, repo: str, item: Mapping[str, Any]) -> bool:
        """Return whether an owner, member or collaborator of ``repo`` wrote an issue or comment.

        ``author_association`` shows a member whose membership is private as an outsider, so an
        outsider's role in the repository is looked up too. That needs a token.
        """
        if item.get("author_association") in _MEMBERS:
            return True
        match item.get("user"):
            case {"type": "User", "login": str(login)} if self._token:
                if (repo, login) not in self._roles:
                    self._roles[repo, login] = self._has_role(repo, login)
                return self._roles[repo, login]
        return False

    def _has_role(self, repo: str, login: str) -> bool:
        """Return whether a user has at least the triage role.

        Read access is not enough, because everyone has it in a public repository.
        """
        path = f"/repos/{repo}/collaborators/{quote(login, safe='')}/permission"
        try:
            answer = self.call("GET", path)
        except GitHubError as error:
            if error.is_refusal:
                return False
            raise
        match answer:
            case {"permission": "admin" | "write"} | {"role_name": "triage"}:
                return True
        return False

    def _pages(self, path: str, query: Mapping[str, str]) -> Iterator[Any]:
        url = f"{self._api}{path}?{urlencode({**query, 'per_page': 100})}"
        seen: set[str] = set()
        while url not in seen and len(seen) < _MAX_PAGES:
            seen.add(url)
            reply = self._request("GET", url)
            yield reply.json()
            if reply.next_url is None:
                return
            if origin(reply.next_url) != origin(self._api):
                raise GitHubError(f"the next page of {path} is on another host. {_TRY_LATER}")
            url = reply.next_url
        raise GitHubError(f"the pages of {path} do not end. {_TRY_LATER}")

    def _request(self, method: str, url: str, body: object = None) -> _Reply:
        """Send a request, and try again after a rate limit while there is time left to wait."""
        for waits in range(_MAX_TRIES):
            if method != "GET":
                self._pace_writes()
            reply = self._send(method, url, body)
            if 200 <= reply.status < 300:
                return reply
            seconds = reply.rate_limit_wait(walltime.now(), waits)
            if seconds is None:
                raise GitHubError(f"{self._failure(reply)} {reply.fix}", reply.status)
            if seconds > self._wait_left or waits == _MAX_TRIES - 1:
                break
            self._warn(f"GitHub's rate limit is reached; waiting {seconds:.0f} s.")
            self._wait_left -= seconds
            self._sleep(seconds)
        fix = "Try again later" if self._token else "Set GITHUB_TOKEN"
        raise RateLimitError(
            f"{self._failure(reply)} The rate limit outlasts the time allowed for waiting. {fix}.",
            reply.status,
        )

    def _pace_writes(self) -> None:
        # Only github.com limits how fast issues and comments are created.
        if origin(self._api) == origin(_PUBLIC_API):
            self._sleep(max(self._next_write - walltime.now(), 0.0))
            self._next_write = walltime.now() + _SECONDS_BETWEEN_WRITES

    def _send(self, method: str, url: str, body: object) -> _Reply:
        call = self._shown(f"{method} {printable(url)}")
        try:
            response = self._client.request(method, url, _HEADERS, body)
        except WebError as error:
            raise GitHubError(f"{call} failed ({error}). {_TRY_LATER}") from None
        return _Reply(**vars(response), call=call)

    def _failure(self, reply: _Reply) -> str:
        words = f" ({self._shown(reply.message)})" if reply.message else ""
        return f"{reply.call} gave HTTP {reply.status}{words}."

    def _shown(self, text: str) -> str:
        """Return a server's text as one short line, with the token hidden."""
        hidden = text.replace(self._token, "***") if self._token else text
        return "".join(each if each.isprintable() else " " for each in hidden[:300])


def check_repository(repo: str) -> None:
    """Raise an error unless the value of ``--repo`` names a repository."""
    if not REPOSITORY.fullmatch(repo):
        raise GpushardError(f"{repo!r} is not a repository. Give --repo OWNER/NAME.")


def those_of(kind: type[T], items: Iterable[object]) -> Iterator[T]:
    """Yield each item of a reply as a ``kind``, and pass over those of another shape."""
    for item in items:
        with suppress(DecodeError):
            yield decode_as(kind, item)


def _items(page: object, under: str, source: str) -> list[Any]:
    items = lookup(page, under) if under else page
    if not isinstance(items, list):
        raise GitHubError(f"the answer from {source} is not a page of results. {_TRY_LATER}")
    return items
