"""Keep a store in a folder, which machines may share over a network."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_gpushard.store.backend import MAX_FILE_BYTES, Change
from pytest_gpushard.support.files import locked, read_bytes, replacing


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
