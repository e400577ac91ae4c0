"""Read the files of a folder, tar or zip, without trusting their paths or sizes.

Nothing is extracted to disk, and a path inside an archive is used only as a name.
"""

import bz2
import gzip
import importlib
import lzma
import os
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from pytest_gpushard.errors import GpushardError

MAX_FILE_BYTES = 32 << 20
MAX_TOTAL_BYTES = 32 << 30
MAX_ENTRIES = 1_000_000
_MAX_PATH_LENGTH = 1024

Entry = tuple[str, Callable[[], bytes]]
"""A file's path, and a function that reads it. The function works only until the next entry."""

_TAR_NAME = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2?|txz|tzst)$")
_TAR_START = re.compile(rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", re.DOTALL)


class UnreadableFileError(GpushardError):
    """One file cannot be read, but the files after it still can."""


def entries(source: Path) -> Iterator[Entry]:
    """Yield every file of a folder, tar or zip. Each folder's files come sorted by name."""
    limits = _Limits(source)
    try:
        if source.is_dir():
            yield from _folder(source, limits)
            return
        if not stat.S_ISREG(source.stat().st_mode):
            raise GpushardError(f"{source} is neither a folder nor a file. Save it to a file.")
        with source.open("rb") as file:
            start = _start_of(file)
            if _TAR_START.match(start):
                yield from _tar(file, "", limits)
            elif start.startswith(b"PK"):
                yield from _zip(file, limits)
            else:
                raise GpushardError(
                    f"{source} is not a folder, a tar or a zip. Make it with `kernels pack`."
                )
    except GpushardError:
        raise
    except Exception as error:  # Each format and each compression has errors of its own.
        raise _unreadable(source, error) from None


class _Limits:
    """This object counts the entries and bytes of one source, and fails if there are too many."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self._entries = 0
        self._bytes = 0

    def count(self, path: str) -> None:
        """Count one entry, and check the length of its path."""
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise self.exceeded(f"more than {MAX_ENTRIES:,} entries")
        if len(path) > _MAX_PATH_LENGTH:
            raise self.exceeded(f"a path of more than {_MAX_PATH_LENGTH:,} characters")

    def spend(self, data: bytes) -> bytes:
        """Count the bytes of ``data``, and return it."""
        self._bytes += len(data)
        if self._bytes > MAX_TOTAL_BYTES:
            raise self.exceeded(f"more than {MAX_TOTAL_BYTES >> 30} GiB")
        return data

    def exceeded(self, what: str) -> GpushardError:
        """Return the error for a source that holds ``what``."""
        return GpushardError(f"{self.source} holds {what}. Check that it is a kernel cache.")

    def entry(self, path: str, is_plain: bool, size: int, read: Callable[[], bytes]) -> Entry:
        """Return an entry whose reader refuses links, special files and oversized files."""

        def guarded() -> bytes:
            if not is_plain:
                raise UnreadableFileError("is a link or another special file")
            if size > MAX_FILE_BYTES:
                raise UnreadableFileError(f"is over the limit of {MAX_FILE_BYTES >> 20} MiB")
            try:
                return read()
            except GpushardError:
                raise
            except Exception as error:
                raise _unreadable(self.source, error) from None

        return path.replace("\\", "/"), guarded


def _folder(root: Path, limits: _Limits) -> Iterator[Entry]:
    def read(path: str, size: int) -> bytes:
        with open(path, "rb") as file:
            return limits.spend(file.read(size))

    waiting = [""]
    while waiting:
        folder = waiting.pop()
        with os.scandir(os.path.join(root, folder)) as listing:
            children = sorted(listing, key=lambda each: each.name)
        for child in children:
            path = folder + child.name
            limits.count(path)
            if child.is_dir(follow_symlinks=False):
                waiting.append(path + "/")
            elif child.is_dir():
                raise GpushardError(
                    f"{child.path} is a link to a folder, and links are not followed. "
                    "Name the folder that holds the cache itself."
                )
            else:
                status = child.stat(follow_symlinks=False)
                size, is_plain = status.st_size, stat.S_ISREG(status.st_mode)
                yield limits.entry(path, is_plain, size, partial(read, child.path, size))


def _zip(file: IO[bytes], limits: _Limits) -> Iterator[Entry]:
    def read(member: zipfile.ZipInfo) -> bytes:
        with archive.open(member) as content:
            return limits.spend(content.read(member.file_size + 1))

    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename
            limits.count(name)
            # zipfile unpacks the other methods with no bound on memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise GpushardError(
                    f"{limits.source} uses an unsupported zip compression. Zip it with deflate."
                )
            # GitHub wraps each artifact in a zip, so look for a tar inside it.
            if "/" not in name or _TAR_NAME.search(name):
                with archive.open(member) as content:
                    if _TAR_START.match(_start_of(content)):
                        yield from _tar(content, name + "/", limits)
                        continue
            is_plain = not stat.S_ISLNK(member.external_attr >> 16)
            yield limits.entry(name, is_plain, member.file_size, partial(read, member))


def _tar(file: IO[bytes], prefix: str, limits: _Limits) -> Iterator[Entry]:
    stream = _ForwardStream(_decompressed(file, limits.source), limits)
    with tarfile.TarFile(fileobj=cast(IO[bytes], stream)) as archive:
        while member := archive.next():
            cast(Any, archive).members.clear()  # Otherwise tarfile keeps every header in memory.
            limits.count(member.name)
            is_plain = member.isreg() and not member.issparse()
            read = partial(stream.read_at, member.offset_data, member.size)
            if not member.isdir():
                yield limits.entry(prefix + member.name, is_plain, member.size, read)
    stream.check_end()


class _ForwardStream:
    """This stream lets tarfile read in one forward pass, and limits the size of each read."""

    def __init__(self, file: IO[bytes], limits: _Limits) -> None:
        self._file = file
        self._limits = limits
        self._position = 0
        self._last = b""

    def tell(self) -> int:
        """Return the current position."""
        return self._position

    def read(self, size: int) -> bytes:
        """Return exactly ``size`` bytes, or raise ``EOFError``."""
        if not 0 <= size <= MAX_FILE_BYTES:
            raise self._limits.exceeded("a header of an impossible size")
        self._last = self._limits.spend(self._file.read(size))
        self._position += size
        if len(self._last) < size:
            raise EOFError
        return self._last

    def seek(self, position: int) -> None:
        """Move forward to ``position`` by reading. Moving back is an error."""
        if position < self._position:
            raise tarfile.ReadError
        while self._position < position:
            self.read(min(position - self._position, 1 << 20, MAX_FILE_BYTES))

    def read_at(self, position: int, size: int) -> bytes:
        """Move forward to ``position``, and return ``size`` bytes from there."""
        self.seek(position)
        return self.read(size)

    def check_end(self) -> None:
        """Read to the end of the file, and fail if anything but padding is left.

        tarfile mistakes a damaged header for the end of the archive, and a compressed file's
        checksum is only verified at its real end.
        """
        rest = self._last
        while rest:
            if rest.strip(b"\0"):
                raise tarfile.ReadError
            rest = self._limits.spend(self._file.read(1 << 20))


def _decompressed(file: IO[bytes], source: Path) -> Any:
    start = _start_of(file)
    if start[257:262] == b"ustar":
        return file
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"BZh"):
        return bz2.BZ2File(file)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(file)
    for name in ("compression.zstd", "backports.zstd"):
        with suppress(ImportError):
            return importlib.import_module(name).ZstdFile(file)
    raise GpushardError(
        f"{source} is compressed with Zstandard. Install backports.zstd, or use Python 3.14."
    )


def _start_of(file: IO[bytes]) -> bytes:
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    return start


def _unreadable(source: Path, error: Exception) -> GpushardError:
    if isinstance(error, OSError) and error.filename:
        return GpushardError(
            f"cannot read {error.filename}: {error.strerror}. Check the path and its permissions."
        )
    return GpushardError(f"{source} is a truncated or damaged archive. Copy or pack it again.")
