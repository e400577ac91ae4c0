"""Read a file or a URL, and use the last good copy when a server fails."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError, NewerVersionError, Warn
from pytest_gpushard.support.files import decode, locked, read_stored, read_text, write_text
from pytest_gpushard.support.http import Client, WebError

T = TypeVar("T")

MAX_BYTES = 64 << 20
TIMEOUT_SECONDS = 20.0
"""For the whole download, from the name lookup to the last byte, retries included."""
_DOUBT_SECONDS = 24 * 3600
"""A suspicious answer is accepted once the server has given such answers for this long."""
_CACHE_VERSION = 1


class Unavailable(GpushardError):
    """A URL gave nothing usable."""


@dataclass(frozen=True)
class _Copy:
    """Holds one downloaded text, as the cache stores it."""

    text: str
    etag: str
    confirmed: float
    """When the server last confirmed this text."""
    doubted: float = 0.0
    """When its answers became suspicious, if they are."""


def printable(source: Path | str) -> str:
    """Return a source's name, without the credentials or the query of a URL."""
    if isinstance(source, Path):
        return str(source)
    return re.split(r"[?#]", re.sub(r"(?<=://)[^/]*@", "", source, count=1))[0]


def fetch(url: str) -> str:
    """Download the text at a URL without the cache, or raise ``Unavailable``."""
    return _download(url, None).text


def read_source(
    source: Path | str,
    cache_dir: Path,
    parse: Callable[[str, str], T],
    warn: Warn,
    suspicious: Callable[[T, T], str] | None = None,
) -> T:
    """Parse a file or a URL. For a URL that fails, parse its last good copy.

    ``parse`` takes the text and the source's name, and raises ``GpushardError`` for bad text.
    ``suspicious`` takes the new and the old value, and says what is odd about the new, if anything.
    """
    name = printable(source)
    if isinstance(source, Path):
        return parse(read_text(source, limit=MAX_BYTES), name)
    cache = _Cache(cache_dir, source, warn)
    with cache.locked():
        kept = cache.load(parse)
        try:
            copy = _download(source, kept[0] if kept else None)
            value = parse(copy.text, name)
        except GpushardError as error:
            if kept is None:
                raise Unavailable(str(error)) from None
            warn(f"{error} Using the last good copy, which is {_age(kept[0])} old.")
            return kept[1]
        if kept and suspicious and (oddity := suspicious(value, kept[1])):
            since = kept[0].doubted or walltime.now()
            if walltime.now() - since < _DOUBT_SECONDS:
                cache.store(replace(kept[0], doubted=since))
                warn(
                    f"{name} {oddity}. Using the last good copy, which is {_age(kept[0])} old. "
                    f"If the change is meant, wait a day or delete {cache.path}."
                )
                return kept[1]
        cache.store(copy)
        return value


class _Cache:
    """Keeps the last good copy of one URL. A problem with the cache never stops a run."""

    def __init__(self, folder: Path, url: str, warn: Warn) -> None:
        digest = hashlib.sha256(url.encode(errors="replace")).hexdigest()
        self.path = folder / f"{digest[:32]}.json"
        self._name = printable(url)
        self._warn = warn
        self._writable = True

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path.with_suffix(".lock"), 2 * TIMEOUT_SECONDS))
            except GpushardError:
                self._give_up("it cannot be locked")
            yield

    def load(self, parse: Callable[[str, str], T]) -> tuple[_Copy, T] | None:
        try:
            copy = read_stored(_Copy, read_text(self.path), self.path, _CACHE_VERSION, "")
        except NewerVersionError:
            self._give_up("a newer release of pytest-gpushard wrote it")
        except GpushardError:
            pass  # Absent or damaged: the download takes its place.
        else:
            with suppress(GpushardError):
                return copy, parse(copy.text, self._name)
        return None

    def store(self, copy: _Copy) -> None:
        if self._writable:
            try:
                write_text(self.path, json.dumps({"version": _CACHE_VERSION, **asdict(copy)}))
            except (GpushardError, OSError):
                self._give_up("it cannot be written")

    def _give_up(self, cause: str) -> None:
        self._writable = False
        self._warn(
            f"cannot keep a copy of {self._name} in {self.path}: {cause}. "
            "Set `dir` to another folder."
        )


def _download(url: str, known: _Copy | None) -> _Copy:
    headers = {}
    # An ETag that is not a valid header would fail every request, and so never be replaced.
    if known and re.fullmatch(r"[!-~][ -~]*", known.etag):
        headers["If-None-Match"] = known.etag
    try:
        with closing(Client(seconds=TIMEOUT_SECONDS, max_bytes=MAX_BYTES)) as client:
            reply = client.request("GET", url, headers)
    except WebError as error:
        raise _unavailable(url, str(error)) from None
    if known and headers and reply.status == 304:
        return _Copy(known.text, known.etag, walltime.now())
    if reply.status != 200:
        raise _unavailable(url, f"the server answered {reply.status}")
    try:
        text = decode(reply.body, printable(url), limit=MAX_BYTES)
    except GpushardError as error:
        raise Unavailable(str(error)) from None
    return _Copy(text, reply.headers.get("ETag", ""), walltime.now())


def _unavailable(url: str, cause: str) -> Unavailable:
    return Unavailable(f"cannot fetch {printable(url)}: {cause}. Check the URL and its server.")


def _age(copy: _Copy) -> str:
    seconds = max(0.0, walltime.now() - copy.confirmed)
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
