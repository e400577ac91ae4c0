"""Send HTTP requests, for downloads and for GitHub's API.

The client retries reads, follows redirects, and limits each request's time and size. requests
takes about 100 ms to import, so it is imported only when a client is made.
"""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

from pytest_gpushard import __version__
from pytest_gpushard.errors import GpushardError

if TYPE_CHECKING:
    from requests import PreparedRequest

_RETRIES = 3
BACKOFF_SECONDS = 0.5
"""urllib3 waits 0, 2 and 4 times this long before the three retries."""

_MAX_REDIRECTS = 10
_SILENCE_SECONDS = 30.0
_THREAD_NAME = "gpushard-request"


class WebError(GpushardError):
    """A request got no complete answer. The message gives only the cause, never the URL."""


@dataclass(frozen=True)
class Response:
    """Holds a server's complete answer."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    next_url: str | None
    """The next page, from the ``Link`` header."""


class Client:
    """Sends requests, each within ``seconds`` and with an answer of at most ``max_bytes``.

    ``token`` is sent to the origin of ``token_url`` and to no other. Proxies and certificates
    come from the environment, but ``~/.netrc`` is never used.
    """

    def __init__(
        self, *, seconds: float, max_bytes: int, token: str = "", token_url: str = ""
    ) -> None:
        import requests
        from urllib3 import Retry

        self._seconds = seconds
        self._max_bytes = max_bytes
        self._token = token
        self._token_url = token_url
        retry = Retry(
            total=_RETRIES,
            other=0,  # A bad certificate, for example, stays bad.
            allowed_methods=["GET"],  # A write that failed may still have taken effect.
            status_forcelist=range(500, 600),
            backoff_factor=BACKOFF_SECONDS,
            raise_on_status=False,
            respect_retry_after_header=False,  # The caller decides how long a rate limit may take.
        )
        self._session = requests.Session()
        self._session.headers["User-Agent"] = f"pytest-gpushard/{__version__}"
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        for name in ("urllib3.connectionpool", "urllib3.util.retry"):
            logging.getLogger(name).addFilter(_is_not_our_request)

    def close(self) -> None:
        """Close the open connections."""
        self._session.close()

    def request(
        self, method: str, url: str, headers: Mapping[str, str], json: object = None
    ) -> Response:
        """Return the final answer, whatever its status. Raise ``WebError`` if there is none."""
        # Timeouts in requests bound each read, so only a thread can cut off a server that trickles.
        outcome: Future[Response] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._follow(method, url, headers, json))
            except (OSError, ValueError) as error:
                # The error's own text would quote the query, which may be a signature.
                outcome.set_exception(WebError(type(error).__name__))
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=work, name=_THREAD_NAME, daemon=True)
        thread.start()
        thread.join(self._seconds)
        if not outcome.done():
            raise WebError(f"it took more than {self._seconds:g} s")
        return outcome.result()

    def _follow(self, method: str, first: str, headers: Mapping[str, str], json: Any) -> Response:
        """Follow redirects by hand, because requests would turn a redirected POST into a GET."""
        url = first
        for _ in range(_MAX_REDIRECTS + 1):
            with self._session.request(
                method,
                url,
                headers=headers,
                json=json,
                auth=partial(self._authorize, first),
                timeout=min(self._seconds, _SILENCE_SECONDS),
                allow_redirects=False,
                stream=True,
            ) as reply:
                location = self._session.get_redirect_target(reply)
                # 303 says that the write was carried out, so it must not be sent again.
                if location is None or (reply.status_code == 303 and method != "GET"):
                    body = bytearray()
                    for chunk in reply.iter_content(1 << 16):
                        body += chunk
                        if len(body) > self._max_bytes:
                            raise WebError(f"it holds more than {self._max_bytes >> 20} MiB")
                    next_url = reply.links.get("next", {}).get("url")
                    return Response(reply.status_code, reply.headers, bytes(body), next_url)
            url = urljoin(url, location)
            if method != "GET" and origin(url) != origin(first):
                raise WebError("it redirects to another host")
        raise WebError("it redirects without end")

    def _authorize(self, first: str, request: "PreparedRequest") -> "PreparedRequest":
        """Add the token, or the password in the ``first`` URL, if this host may have it."""
        from requests.auth import HTTPBasicAuth
        from requests.utils import get_auth_from_url

        url = request.url or ""
        login = get_auth_from_url(first)
        if self._token and origin(url) and origin(url) == origin(self._token_url):
            request.headers["Authorization"] = f"Bearer {self._token}"
        elif any(login) and not self._session.should_strip_auth(first, url):
            HTTPBasicAuth(*login)(request)
        return request


def origin(url: str) -> tuple[str, str, int] | None:
    """Return the scheme, host and port of an HTTP address, or None for anything else."""
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (KeyError, ValueError):
        return None
    # Parsers disagree on which host an address with a backslash names.
    if not parts.hostname or "\\" in parts.netloc:
        return None
    return parts.scheme, parts.hostname, port


def _is_not_our_request(record: logging.LogRecord) -> bool:
    """Keep our requests out of urllib3's log, which quotes each query, signature included."""
    return record.threadName != _THREAD_NAME
