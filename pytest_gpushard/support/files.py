"""Read files and stored JSON in their usual encodings, and write files atomically."""

import hashlib
import io
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pytest_gpushard.decode import DecodeError, decode_as
from pytest_gpushard.errors import GpushardError, NewerVersionError

T = TypeVar("T")

MAX_BYTES = 1 << 30
"""The most that one input may hold, after unpacking."""

LOCK_SECONDS = 600.0
"""How long to wait for another command to finish with a file."""

_GZIP_MAGIC = b"\x1f\x8b"
_UNMEASURED_BYTES = 64 << 20
"""This much may be unpacked before the whole size is known."""


class NotTextError(GpushardError):
    """A file is not valid text. ``data`` holds its bytes, so the caller can tell what it was."""

    def __init__(self, source: object, error: UnicodeDecodeError) -> None:
        line = error.object.count(b"\n", 0, error.start) + 1
        super().__init__(
            f"{source}, line {line}: this is not {error.encoding.upper()} text. "
            "Save the file as UTF-8."
        )
        self.data = error.object


def read_text(path: Path, *, limit: int = MAX_BYTES, lenient: bool = False) -> str:
    """Return the text of a file, unpacked and decoded by ``decode``."""
    try:
        data = read_bytes(path, limit)
    except OSError as error:
        raise GpushardError(
            f"cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    return decode(data, path, limit=limit, lenient=lenient)


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the bytes of a file, unless there are too many. This may raise ``OSError``."""
    with path.open("rb") as file:
        check_size(os.fstat(file.fileno()).st_size, limit, path)
        # A pipe or a device has no size.
        content = io.BytesIO()
        while chunk := file.read(1 << 20):
            check_size(content.tell() + len(chunk), limit, path)
            content.write(chunk)
        return content.getvalue()


def check_size(size: int, limit: int, source: object) -> None:
    """Raise an error if ``source`` is too large to read."""
    if size > limit:
        raise GpushardError(
            f"{source} holds more than the limit of {limit >> 20} MiB. "
            "Check that it is the right file."
        )


def join_within(limit: int, unpack: Callable[[], Iterator[bytes]], source: object) -> bytes:
    """Join the chunks that ``unpack`` yields, unless they exceed the limit.

    Much data is measured first and then unpacked again, so that refusing it takes little memory.
    """
    size, kept = 0, []
    for chunk in unpack():
        size += len(chunk)
        check_size(size, limit, source)
        if size <= _UNMEASURED_BYTES:
            kept.append(chunk)
    return b"".join(kept if size <= _UNMEASURED_BYTES else unpack())


def decode(data: bytes, source: object, *, limit: int = MAX_BYTES, lenient: bool = False) -> str:
    """Unpack gzip, drop a byte order mark and turn every line end into a newline.

    With ``lenient``, a gzip file that is cut off is read up to the cut, and not refused.
    """
    if data.startswith(_GZIP_MAGIC):
        data = join_within(limit, partial(_gunzip, data, source, lenient), source)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise NotTextError(source, error) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, source: object, fix: str) -> Any:
    """Parse JSON, or say what the text is instead. ``fix`` ends the message."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        content = text.strip()
        if not content:
            problem = f"{source} is empty"
        elif "\n<<<<<<< " in "\n" + text:
            problem = f"{source}, line {error.lineno}: it holds an unresolved merge conflict"
        elif content.startswith("<"):
            problem = f"{source} is HTML or XML, not JSON (an error page, perhaps)"
        elif slip := _slip_at(text, error.pos):
            problem = f"{source}, line {error.lineno}: JSON allows no {slip}"
        elif error.pos >= len(text.rstrip()) or not content.endswith(("}", "]")):
            shape = "is truncated" if content.startswith(("{", "[")) else "is not JSON"
            problem = f"{source} {shape}: it breaks off at line {error.lineno}"
        else:
            problem = f"{source}, line {error.lineno}, column {error.colno}: bad JSON ({error.msg})"
    except RecursionError:
        problem = f"{source} is nested too deeply"
    except ValueError:
        problem = f"{source} holds a number that is too long"
    raise GpushardError(f"{problem}. {fix}")


def check_version(found: object, supported: int, source: object) -> None:
    """Raise an error if stored data has no valid version, or one newer than ``supported``."""
    if isinstance(found, bool) or not isinstance(found, int) or found < 1:
        raise GpushardError(
            f'{source}: "version" is {found!r}, not a whole number from 1. Restore the file.'
        )
    if found > supported:
        raise NewerVersionError(source, found, supported)


def read_stored(kind: type[T], text: str, source: object, version: int, fix: str) -> T:
    """Return a stored JSON document as a ``kind``. Refuse one that is damaged or too new."""
    document = parse_json(text, source, fix)
    check_version(lookup(document, "version"), version, source)
    try:
        return decode_as(kind, document)
    except DecodeError as error:
        raise GpushardError(f"{source}: {error}. {fix}") from None


def lookup(document: object, *names: str) -> Any:
    """Return the value under nested keys of parsed JSON, or None if there is none."""
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document


def lookup_text(document: object, *names: str) -> str:
    """Return the text under nested keys of parsed JSON, or "" if there is none."""
    value = lookup(document, *names)
    return value if isinstance(value, str) else ""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file that replaces ``path`` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        os.replace(draft, target)
    except OSError as error:
        raise GpushardError(
            f"cannot write {path}: {error.strerror}. Choose a place that can be written."
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 atomically. A device or pipe, such as ``/dev/stdout``, is written in place."""
    data = text.encode("utf-8", "backslashreplace")
    if path.is_char_device() or path.is_fifo():
        path.write_bytes(data)
        return
    with replacing(path) as file:
        file.write(data)


def write_stored(path: Path, text: str) -> None:
    """Write text atomically, and gzip it if the file's name ends in ``.gz``."""
    if path.suffix != ".gz":
        write_text(path, text)
        return
    import gzip

    with replacing(path) as file:
        file.write(gzip.compress(text.encode("utf-8", "backslashreplace"), mtime=0))


@contextmanager
def locked(lock_file: Path, seconds: float = 0) -> Iterator[None]:
    """Hold a lock file for the block, so that no other process changes the same data.

    Wait for it for ``seconds``, or else for ``LOCK_SECONDS``.
    """
    import filelock

    lock = filelock.FileLock(lock_file, timeout=seconds or LOCK_SECONDS)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise GpushardError(
            f"another process has held {lock_file} for {lock.timeout:g} s. "
            "Let it finish, or stop it, and try again."
        ) from None
    except OSError as error:
        raise GpushardError(
            f"cannot lock {lock_file}: {error.strerror}. Choose a folder that can be written."
        ) from None
    try:
        yield
    finally:
        lock.release()


def content_digest(path: Path) -> str:
    """Return a short digest of a file, whatever its line ends. Empty if it cannot be read."""
    try:
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:12]
    except OSError:
        return ""


def can_write(folder: Path) -> bool:
    """Return whether ``folder`` can be written in, or created if it does not exist."""
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _slip_at(text: str, position: int) -> str:
    """Name the common editing mistake at ``position``, or return ``""``."""
    before, after = text[:position].rstrip(), text[position:]
    if after.startswith(("//", "/*", "#")):
        return "comments"
    if after.startswith("```"):
        return "Markdown fence"
    # Python 3.13 points at the comma, and older ones at the bracket.
    if after.startswith(","):
        before, after = ",", after[1:].lstrip()
    is_trailing = before.endswith(",") and after.startswith(("]", "}"))
    return "comma before a closing bracket" if is_trailing else ""


def _gunzip(data: bytes, source: object, lenient: bool) -> Iterator[bytes]:
    import gzip

    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while chunk := file.read1(1 << 20):
                yield chunk
    except (OSError, EOFError, zlib.error):
        if not lenient:
            raise GpushardError(
                f"{source} is a truncated or damaged gzip file. Copy it again."
            ) from None
