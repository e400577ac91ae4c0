"""Give each trial a copy of the checkout, so that its files reach neither the user nor another.

The checkout is only read, once, into a snapshot. After a trial, its copy is made like the snapshot
again. What is too large to copy becomes a link to the original, which ``inside.py`` looks after.
"""

import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.errors import GpushardError

_MAX_FILE_BYTES = 8 << 20
_MAX_FOLDER_BYTES = 64 << 20
_MAX_FOLDER_ENTRIES = 1000
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_BYTECODE = "__pycache__"
"""Each copy keeps its own, since bytecode holds the path of its source."""


class Copy(NamedTuple):
    """Says where one trial's files are."""

    original: str
    snapshot: str
    path: str
    saved: str
    """The folder for ``undo.py``, which all trials share."""

    def changes(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each file that was ``created``, ``edited`` or ``deleted``."""
        wanted, found = self._listings()
        for name in wanted.keys() | found.keys():
            if wanted.get(name) == found.get(name):
                continue
            original, before, path = (
                Path(each, name) for each in (self.original, self.snapshot, self.path)
            )
            if name not in found:
                yield name, "deleted"
            elif not os.path.lexists(before):
                yield name, "created"
            elif not (_stands_for(path, original) or _is_same_file(before, path)):
                yield name, "edited"

    def reset(self) -> None:
        """Make the copy like the snapshot. This may raise ``OSError``."""
        wanted, found = self._listings()
        for name in reversed(found):
            if found[name] != wanted.get(name):
                is_folder = stat.S_ISDIR(found[name][0])
                (shutil.rmtree if is_folder else os.unlink)(Path(self.path, name))
        for name, signature in wanted.items():
            if signature == found.get(name):
                continue
            path = Path(self.path, name)
            if stat.S_ISDIR(signature[0]):
                path.mkdir()
            else:
                shutil.copy2(Path(self.snapshot, name), path, follow_symlinks=False)

    def _listings(self) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        return dict(_listing(self.snapshot)), dict(_listing(self.path))


class Checkout:
    """Hands out copies, which lie in ``folder``. ``sources`` are files that the run imported."""

    def __init__(self, root: Path, folder: Path, sources: Iterable[str]) -> None:
        self.top = _top_of(root.resolve())
        self._folder = folder.resolve()
        self.snapshot = self._folder / "snapshot"
        """The folder that each copy is made like."""
        self.saved = tempfile.mkdtemp(dir=self._folder)
        self._with_code = {each for name in sources for each in (root / name).resolve().parents}
        self._spare: list[Copy] = []
        try:
            self._copy_folder(self.top, self.snapshot)
        except OSError as error:
            raise _cannot_copy(error) from None

    def take(self) -> Copy:
        """Return a copy that is like the snapshot."""
        while self._spare:
            copy = self._spare.pop()._replace(snapshot=str(self.snapshot))
            with suppress(OSError):  # A test may have taken away a permission.
                copy.reset()
                return copy
        try:
            path = Path(tempfile.mkdtemp(dir=self._folder), self.top.name or "root")
            path.mkdir()
            self._link_neighbours(path.parent)
            copy = Copy(str(self.top), str(self.snapshot), str(path), self.saved)
            copy.reset()
        except OSError as error:
            raise _cannot_copy(error) from None
        return copy

    def give_back(self, copy: Copy) -> None:
        """Take back a copy whose trial has ended."""
        self._spare.append(copy)

    def written(self) -> dict[str, float]:
        """Return when each copied file and folder was last written, by its name."""
        paths = {name: self.snapshot / name for name, _ in _listing(str(self.snapshot))}
        # A large file is only a link, and may well be what a test has left.
        return {
            name: path.stat().st_mtime
            for name, path in paths.items()
            if os.path.isfile(path) or not path.is_symlink()
        }

    def _link_neighbours(self, parent: Path) -> None:
        """Keep paths such as ``../data`` working."""
        with suppress(OSError):
            for each in islice(self.top.parent.iterdir(), _MAX_FOLDER_ENTRIES):
                if each != self.top:
                    (parent / each.name).symlink_to(each)

    def _copy_folder(self, folder: Path, target: Path) -> None:
        written, entries = folder.stat().st_mtime, list(folder.iterdir())
        target.mkdir()
        for path in entries:
            if path.name != _BYTECODE and path != self._folder:
                with suppress(FileNotFoundError):  # The user has just deleted it.
                    self._copy_entry(path, target / path.name)
        os.utime(target, (written, written))

    def _copy_entry(self, path: Path, target: Path) -> None:
        if path.is_symlink():
            # A link within the checkout must stay within the copy.
            end = Path(os.path.realpath(path))
            is_inside = end.is_relative_to(self.top)
            target.symlink_to(os.path.relpath(end, path.parent) if is_inside else end)
        elif path.name in (".git", ".gpushard") or not os.access(path, os.R_OK):
            target.symlink_to(path)
        elif path.is_dir() and (path in self._with_code or _is_small(path)):
            self._copy_folder(path, target)
        elif path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            shutil.copy2(path, target)
        else:
            target.symlink_to(path)


def _top_of(root: Path) -> Path:
    """Return the top of the repository. Some people keep their whole home folder in git."""
    top = next((each for each in (root, *root.parents) if (each / ".git").exists()), root)
    return root if str(top) == os.path.expanduser("~") else top


def _is_small(folder: Path) -> bool:
    """Return whether a folder is worth copying. This reads no more of a large one than it must."""
    if any(os.path.exists(folder / name) for name in _MARKS_OF_AN_ENVIRONMENT):
        return False
    entries = list(islice(_listing(str(folder)), _MAX_FOLDER_ENTRIES + 1))
    sizes = (signature[1] for _, signature in entries if stat.S_ISREG(signature[0]))
    copied = sum(size for size in sizes if size <= _MAX_FILE_BYTES)
    return len(entries) <= _MAX_FOLDER_ENTRIES and copied <= _MAX_FOLDER_BYTES


def _listing(folder: str, prefix: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each entry's name, a folder before its content, with its signature."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if entry.name == _BYTECODE:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield name, (stat.S_IFDIR,)
                yield from _listing(entry.path, f"{name}/")
            else:
                yield name, signature_of(entry.stat(follow_symlinks=False))


def signature_of(facts: os.stat_result) -> tuple[int, ...]:
    """Return what an edit of a file would change."""
    return facts.st_mode, facts.st_size, facts.st_mtime_ns


def _stands_for(path: Path, original: Path) -> bool:
    """Return whether an entry is only what ``inside.py`` has unfolded from a link."""
    if path.is_symlink():
        return path.readlink() == original
    return path.is_dir() and original.is_dir()


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.stat().st_mode == other.stat().st_mode and filecmp.cmp(one, other)
    except OSError:
        return False


def _cannot_copy(error: OSError) -> GpushardError:
    return GpushardError(
        f"cannot copy the checkout for the trials: {error}. Set TMPDIR to a folder with more room."
    )
