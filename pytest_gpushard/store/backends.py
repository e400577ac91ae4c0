"""Define what a store needs of the place where it lives, and keep one in a folder or a bucket."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from pytest_gpushard.support.files import check_size, locked, read_bytes, replacing

MAX_FILE_BYTES = 256 << 20
"""The most that is read of one file, as it is stored."""

INDEX_FILE = re.compile(r"[0-9]{8}-index\.json")
OWN_FILE = re.compile(r"\.?([0-9]{8})-(index\.json|[a-z]+-[0-9a-f]{12}\.json\.xz)(\.\w+\.tmp)?")


class Change(NamedTuple):
    """New files, the index that makes them count, and the files that it makes needless."""

    files: Mapping[str, bytes]
    index_name: str
    make_index: Callable[[], bytes]
    """Call this as late as possible, since it dates the change."""
    needless: Collection[str]


class Backend(Protocol):
    """A flat folder of files. Every method may raise ``OSError``, with a message for the user."""

    def names(self) -> set[str]:
        """Return the names of the files that are there now."""

    def read(self, names: Collection[str]) -> Iterator[bytes]:
        """Yield the contents of some of the files that ``names`` last returned, in order.

        A file larger than ``MAX_FILE_BYTES`` is refused before it is read.
        """

    def apply(self, change: Change) -> bool:
        """Write the files and then the index. Return False if another writer has taken its name.

        The index must appear whole or not at all.
        """


class Folder:
    """A ``Backend``. The folder itself may be missing, but not the one that holds it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> set[str]:
        """Return the names of the files."""
        # A share that is not mounted on one machine must not pass for an empty store.
        if not os.path.lexists(self._path) and self._path.parent.is_dir():
            return set()
        return set(os.listdir(self._path))

    def read(self, names: Collection[str]) -> Iterator[bytes]:
        """Yield the contents of these files."""
        return (read_bytes(self._path / name, MAX_FILE_BYTES) for name in names)

    def apply(self, change: Change) -> bool:
        """Make the change, unless its index exists already."""
        self._path.mkdir(exist_ok=True)
        with locked(self._path / "lock"):
            if (self._path / change.index_name).exists():
                return False
            for name, data in change.files.items():
                self._write(name, data)
            self._write(change.index_name, change.make_index())
        for name in change.needless:
            (self._path / name).unlink(missing_ok=True)
        return True

    def _write(self, name: str, data: bytes) -> None:
        with replacing(self._path / name) as file:
            file.write(data)


class Bucket:
    """A ``Backend``. The file system's library finds the credentials in its usual places."""

    def __init__(self, url: str) -> None:
        try:
            import fsspec

            self._system, path = fsspec.url_to_fs(
                url, use_listings_cache=False, skip_instance_cache=True
            )
        except ImportError as error:
            raise OSError(
                f"{error}. Install pytest-gpushard[bucket], and s3fs, gcsfs or adlfs"
            ) from None
        except ValueError as error:
            raise OSError(error) from None
        self._path: str = path.rstrip("/")
        self._sizes: dict[str, int] = {}

    def names(self) -> set[str]:
        """Return the names of the files."""
        with _as_os_error():
            try:
                files = self._system.ls(self._path, detail=True)
            except FileNotFoundError:
                self._check_bucket()
                files = []
        self._sizes = {each["name"].rpartition("/")[2]: each["size"] or 0 for each in files}
        return set(self._sizes)

    def read(self, names: Collection[str]) -> Iterator[bytes]:
        """Yield the contents of these files."""
        for name in names:
            path = f"{self._path}/{name}"
            check_size(self._sizes.get(name, 0), MAX_FILE_BYTES, path)
            with _as_os_error():
                data = self._system.cat_file(path)
            yield data

    def apply(self, change: Change) -> bool:
        """Make the change. The server refuses to create an index that exists already."""
        with _as_os_error():
            for name, data in change.files.items():
                self._write(f"{self._path}/{name}", data)
            index = f"{self._path}/{change.index_name}"
            try:
                self._system.pipe_file(index, change.make_index(), mode="create")
            except OSError:
                # Each library has its own error for this.
                if self._system.exists(index):
                    return False
                raise
            for name in change.needless:
                with suppress(FileNotFoundError):
                    self._system.rm_file(f"{self._path}/{name}")
        return True

    def _write(self, path: str, data: bytes) -> None:
        try:
            self._system.pipe_file(path, data)
        except FileNotFoundError:
            # Only some file systems have folders. On S3, this call may try to create the bucket.
            self._system.makedirs(self._path, exist_ok=True)
            self._system.pipe_file(path, data)

    def _check_bucket(self) -> None:
        """Raise an error if the bucket is missing, so that a typo is not an empty store."""
        bucket = self._path.partition("/")[0]
        if bucket and not self._system.exists(bucket):
            # A role that is limited to a prefix gets the same answer. Only a listing tells why.
            try:
                self._system.ls(bucket)
            except FileNotFoundError:
                raise OSError(f"there is no bucket named {bucket}") from None
            except PermissionError:
                return


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # The clouds' libraries share no base class for their errors.
        raise OSError(f"{type(error).__name__}: {error}") from None
