"""Move a trial's process into its copy of the checkout, and keep it from writing to the original.

The hook runs within tests. So it imports functions by name, which a test's mocks do not reach.
"""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from os import fsdecode, listdir, mkdir, readlink, sep, symlink, unlink
from os.path import abspath, dirname, isdir, isfile, islink, join, normpath, realpath, split
from shutil import copy2
from typing import Any
from urllib.parse import unquote, urlsplit

from pytest_gpushard.bisect.checkout import Copy
from pytest_gpushard.bisect.undo import save
from pytest_gpushard.support import audit

_WRITTEN_ARGUMENTS = {
    **dict.fromkeys(("open", "sqlite3.connect", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.utime", "os.chdir"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
"""By audit event, the positions of the paths that it changes, or that later writes start from."""
_FOLDER_ARGUMENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), (1,)),
    **dict.fromkeys(("os.mkdir", "os.chmod", "os.symlink"), (2,)),
    **dict.fromkeys(("os.link", "os.utime"), (3,)),
    "os.rename": (2, 3),
}
"""The position of each such path's ``dir_fd``. The event ``open`` does not give it."""
_SQLITE_FILES = ("", "-wal", "-shm", "-journal")
_LEAVES_THE_CONTENT = ("os.remove", "os.mkdir", "os.link", "os.symlink", "os.rename")
_TAKES_FOLDERS_AWAY = ("shutil.rmtree", "os.rename")
_NOT_UNDONE = frozenset({".git", ".gpushard", "__pycache__"})


def move_into(copy: Copy) -> None:
    """Make the working folder, the variables and the imports point to the copy."""
    os.chdir(moved(copy, os.getcwd()))
    sys.path[:] = [moved(copy, each) for each in sys.path]
    for name, value in os.environ.items():
        if (new := moved(copy, value)) != value:
            os.environ[name] = new
    sys.meta_path.insert(sys.meta_path.index(PathFinder) + 1, _EditableInstalls(copy))
    audit.listen(frozenset(_WRITTEN_ARGUMENTS), partial(_before_a_write, copy))


def moved(copy: Copy, text: str) -> str:
    """Return a text with its paths moved to the copy, except those in Python's own environment."""

    def move(match: re.Match[str]) -> str:
        is_environment = len(sys.prefix) > len(copy.original) and f"{text}{sep}".startswith(
            sys.prefix + sep, match.start()
        )
        return match[0] if is_environment else copy.path

    return re.sub(rf"(?<![\w./-]){re.escape(copy.original)}(?![^/:,\s'\"])", move, text)


class _EditableInstalls:
    """Moves what the later finders find. An editable install may add one that knows real paths."""

    def __init__(self, copy: Copy) -> None:
        self._copy = copy

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.origin and type(spec.loader) is SourceFileLoader:
                origin = moved(self._copy, spec.origin)
                return spec if origin == spec.origin else spec_from_file_location(name, origin)
            if spec:
                return spec
        return None


def _before_a_write(copy: Copy, event: str, arguments: tuple[Any, ...]) -> None:
    """Replace the links to the original on the way to a file, or else save the original file."""
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return
    # The call itself raises the error, if its arguments are bad or the working folder is gone.
    with suppress(Exception):
        for given in _paths_in(event, arguments):
            to_the_end = event not in _LEAVES_THE_CONTENT
            _unfold_along(copy, abspath(given), to_the_end=to_the_end)
            folder, name = split(given.rstrip(sep))
            path = realpath(given) if to_the_end else normpath(join(realpath(folder), name))
            if _is_original(copy, path):
                # As in os.removedirs, a call of rmdir may be meant to fail.
                is_gone = event in _TAKES_FOLDERS_AWAY or (
                    event == "os.rmdir" and not listdir(path)
                )
                save(path, copy.saved, with_folders=is_gone)


def _paths_in(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """Return the paths that a call may change."""
    paths = [fsdecode(arguments[position]) for position in _WRITTEN_ARGUMENTS[event]]
    if event == "sqlite3.connect":
        database = unquote(urlsplit(paths[0]).path) if paths[0].startswith("file:") else paths[0]
        return [database + suffix for suffix in _SQLITE_FILES] if database else []
    for place, position in enumerate(_FOLDER_ARGUMENTS.get(event, ())):
        if (descriptor := (*arguments, None)[position]) not in (None, -1):
            with suppress(OSError):  # Only Linux has this folder.
                paths[place] = join(readlink(f"/proc/self/fd/{descriptor}"), paths[place])
    return paths


def _is_original(copy: Copy, path: str) -> bool:
    is_ours = path.startswith(join(dirname(copy.saved), ""))  # TMPDIR may lie in the checkout.
    if is_ours or not path.startswith(join(copy.original, "")):
        return False
    return _NOT_UNDONE.isdisjoint(path.removeprefix(copy.original).split(sep))


def _unfold_along(copy: Copy, path: str, *, to_the_end: bool) -> None:
    if not path.startswith(copy.path + sep):
        return
    parts = path[len(copy.path) + 1 :].split(sep)
    for length in range(1, len(parts) + to_the_end):
        step = join(copy.path, *parts[:length])
        _unfold(step, join(copy.original, *parts[:length]))
        if islink(step):  # The project's own link may lead to one of ours.
            onward = abspath(join(dirname(step), readlink(step), *parts[length:]))
            _unfold_along(copy, onward, to_the_end=to_the_end)
            return


def _unfold(link: str, original: str) -> None:
    """Turn a link to a file into a copy, and a link to a folder into a folder of links."""
    if not islink(link) or readlink(link) != original:
        return
    if isdir(original):
        names = listdir(original)
        unlink(link)
        mkdir(link)
        for name in names:
            symlink(join(original, name), join(link, name))
    elif isfile(original):
        unlink(link)
        copy2(original, link)
