"""Send calls one at a time, follow pages and redirects, and wait out rate limits."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urljoin, urlsplit

from pytest_gpushard import __version__, clock
from pytest_gpushard.errors import Warn
from pytest_gpushard.github.replies import TRY_LATER, GitHubError, Reply

if TYPE_CHECKING:
    from requests import PreparedRequest

PUBLIC_API = "https://api.github.com"
MAX_WAIT = 300.0
"""The seconds that one client spends on rate limits, in all, unless told otherwise."""
MAX_REPLY_BYTES = 256 << 20
MAX_PAGES = 1000
SEARCH_CAP = 1000

_MAX_REDIRECTS = 5
_MAX_TRIES = 6
_TIMEOUT_SECONDS = 30
_SECONDS_BETWEEN_WRITES = 1.0
_HEADERS = {
    "Accept": "application/vnd.github+json",
    "User-Agent": f"pytest-gpushard/{__version__}",
    "X-GitHub-Api-Version": "2022-11-28",
}


class GitHub:
    """The API at ``GITHUB_API_URL``. ``GITHUB_TOKEN`` goes to that origin and to no other.

    Paths start with a slash. Every failure is a ``GitHubError``.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        warn: Warn,
        *,
        max_wait: float = MAX_WAIT,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        import requests

        self._api = (environ.get("GITHUB_API_URL", "").strip() or PUBLIC_API).rstrip("/")
        self._token = environ.get("GITHUB_TOKEN", "").strip()
        if _origin(self._api) is None:
            raise GitHubError(f"GITHUB_API_URL is not an HTTP address like {PUBLIC_API}. Fix it.")
        if not (self._token.isascii() and self._token.isprintable()):
            raise GitHubError("GITHUB_TOKEN holds characters that no token has. Set it again.")
        self._warn = warn
        self._sleep = sleep
        self._wait_left = max_wait
        self._next_write = 0.0
        self._session = requests.Session()

    def __enter__(self) -> "GitHub":
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def call(self, method: str, path: str, body: object = None) -> Any:
        """The JSON that a call answers with."""
        return self._request(method, self._api + path, body).json()

    def download(self, path: str) -> bytes:
        """The bytes at ``path``, which may redirect to another host."""
        return self._request("GET", self._api + path).body

    def items(self, path: str, *, under: str = "", **query: str) -> list[Any]:
        """The items of every page. ``under`` is their key, where a page is an object."""
        return [item for page in self._pages(path, query) for item in _items(page, under, path)]

    def search_issues(self, query: str) -> list[Any]:
        """Every match, oldest first. An answer that may lack some is an error."""
        found: list[Any] = []
        total = 0
        for page in self._pages("/search/issues", {"q": query, "sort": "created", "order": "asc"}):
            found += _items(page, "items", "the search")
            if page.get("incomplete_results"):
                raise GitHubError("GitHub's search gave incomplete results. Try again later.")
            if isinstance(page.get("total_count"), int):
                total = max(total, page["total_count"])
            if total > SEARCH_CAP:
                raise GitHubError(
                    f"{total:,} issues match, and GitHub's search stops at {SEARCH_CAP:,}. "
                    "Close some, or fold them into aggregate issues."
                )
        if len(found) < total:
            raise GitHubError(
                f"GitHub's search counted {total:,} issues but gave {len(found):,}. Try again."
            )
        return found

    def _pages(self, path: str, query: Mapping[str, str]) -> Iterator[Any]:
        url = f"{self._api}{path}?{urlencode({**query, 'per_page': 100})}"
        seen: set[str] = set()
        while url not in seen and len(seen) < MAX_PAGES:
            seen.add(url)
            reply = self._request("GET", url)
            yield reply.json()
            if reply.next_url is None:
                return
            if not self._is_api(reply.next_url):
                raise GitHubError(f"the next page of {path} is on another host. {TRY_LATER}")
            url = reply.next_url
        raise GitHubError(f"the pages of {path} do not end. {TRY_LATER}")

    def _request(self, method: str, url: str, body: object = None) -> Reply:
        for waits in range(_MAX_TRIES):
            if method != "GET":
                self._pace_writes()
            reply = self._follow(method, url, body)
            if 200 <= reply.status < 300:
                return reply
            seconds = reply.rate_limit_wait(clock.now(), waits)
            if seconds is None:
                raise self._failure(reply, reply.cure)
            if seconds > self._wait_left or waits == _MAX_TRIES - 1:
                break
            self._warn(f"GitHub's rate limit is reached; waiting {seconds:.0f} s.")
            self._wait_left -= seconds
            self._sleep(seconds)
        cure = "Try again later" if self._token else "Set GITHUB_TOKEN"
        raise self._failure(reply, f"The rate limit outlasts the time allowed for waiting. {cure}.")

    def _pace_writes(self) -> None:
        # Only GitHub's own hosting limits how fast content is made.
        if _origin(self._api) == _origin(PUBLIC_API):
            self._sleep(max(self._next_write - clock.now(), 0.0))
            self._next_write = clock.now() + _SECONDS_BETWEEN_WRITES

    def _follow(self, method: str, url: str, body: object) -> Reply:
        """Follow redirects by hand: requests would turn a redirected POST into a GET."""
        for _ in range(_MAX_REDIRECTS + 1):
            reply = self._send(method, url, body)
            if reply.status not in (301, 302, 307, 308) or "location" not in reply.headers:
                return reply
            url = urljoin(url, reply.headers["location"])
            if method != "GET" and not self._is_api(url):
                raise self._failure(reply, "It redirects to another host. Check GITHUB_API_URL.")
        raise self._failure(reply, f"It redirects without end. {TRY_LATER}")

    def _send(self, method: str, url: str, body: Any) -> Reply:
        import requests

        call = self._shown(f"{method} {_without_secrets(url)}")
        content = bytearray()
        try:
            with self._session.request(
                method,
                url,
                json=body,
                headers=_HEADERS,
                auth=self._authorize,
                timeout=_TIMEOUT_SECONDS,
                allow_redirects=False,
                stream=True,
            ) as response:
                for chunk in response.iter_content(1 << 16):
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise GitHubError(
                            f"the answer to {call} is over {MAX_REPLY_BYTES >> 20} MiB. {TRY_LATER}"
                        )
        except (requests.RequestException, ValueError) as error:
            # The error's own text may quote the address, signature and all.
            raise GitHubError(f"{call} failed ({type(error).__name__}). {TRY_LATER}") from None
        next_url = response.links.get("next", {}).get("url")
        return Reply(call, response.status_code, response.headers, bytes(content), next_url)

    def _authorize(self, request: "PreparedRequest") -> "PreparedRequest":
        """Given as ``auth``, so that no .netrc takes the token's place."""
        if self._token and self._is_api(request.url or ""):
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _is_api(self, url: str) -> bool:
        return _origin(url) == _origin(self._api)

    def _failure(self, reply: Reply, cure: str) -> GitHubError:
        words = f" ({self._shown(reply.message)})" if reply.message else ""
        return GitHubError(f"{reply.call} gave HTTP {reply.status}{words}. {cure}", reply.status)

    def _shown(self, text: str) -> str:
        """A server's text as one short line, without the token should it be echoed."""
        hidden = text.replace(self._token, "***") if self._token else text
        return "".join(each if each.isprintable() else " " for each in hidden[:300])


def _items(page: object, under: str, source: str) -> list[Any]:
    items = page.get(under) if under and isinstance(page, dict) else page
    if not isinstance(items, list) or (under and items is page):
        raise GitHubError(f"the answer from {source} is not a page of results. {TRY_LATER}")
    return items


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (KeyError, ValueError):
        return None
    # Parsers disagree on which host an address with a backslash names.
    if not parts.hostname or "\\" in parts.netloc:
        return None
    return parts.scheme, parts.hostname, port


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
