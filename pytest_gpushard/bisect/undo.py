"""Undo what trials write to the real checkout, as through an absolute or a resolved path.

A trial saves each path before its first change, and bisect puts all of them back between trials.
``save`` runs within tests. So this imports functions by name, which a test's mocks do not reach.
"""

from contextlib import suppress
from hashlib import sha256
from os import fsencode, listdir, lstat, mkdir, readlink, symlink, unlink
from os.path import isdir, isfile, islink, join, lexists
from shutil import copy2, copytree, move, rmtree
from time import monotonic_ns

from pytest_gpushard.bisect.checkout import signature_of
from pytest_gpushard.errors import Warn

_CONTENT = "content"
_LINK = "link-"
"""Starts the name of a link to the saved path. The rest is the time, which orders the changes."""


def save(path: str, folder: str, *, with_folders: bool) -> None:
    """Keep a path's content in ``folder``, or the fact that it is missing."""
    is_folder = isdir(path) and not islink(path)
    if lexists(path) and not (with_folders if is_folder else islink(path) or isfile(path)):
        return
    from filelock import FileLock

    entry = join(folder, sha256(fsencode(path)).hexdigest())
    with FileLock(f"{folder}.lock"):  # No other trial may change the path while it is copied.
        if lexists(entry):
            return
        mkdir(entry)
        if is_folder:
            copytree(path, join(entry, _CONTENT), symlinks=True)
        elif lexists(path):
            copy2(path, join(entry, _CONTENT), follow_symlinks=False)
        # Last, so that a trial which is killed meanwhile leaves no half of a copy to put back.
        symlink(path, join(entry, f"{_LINK}{monotonic_ns():020}"))


def put_back(folder: str, warn: Warn) -> None:
    """Make each saved path as it was, the last one first. No trial may be running."""
    entries = [join(folder, name) for name in listdir(folder)]
    links = [(name, x) for x in entries for name in listdir(x) if name.startswith(_LINK)]
    for name, entry in sorted(links, reverse=True):
        path = readlink(join(entry, name))
        try:
            _restore(path, join(entry, _CONTENT))
        except OSError as error:
            warn(f"a trial has changed {path}, which cannot be put back: {error}.")
    for entry in entries:
        rmtree(entry, ignore_errors=True)


def _restore(path: str, content: str) -> None:
    with suppress(FileNotFoundError):
        if isfile(content) and signature_of(lstat(path)) == signature_of(lstat(content)):
            return  # It was only opened, as a database is to be read.
        (rmtree if isdir(path) and not islink(path) else unlink)(path)
    if lexists(content):
        move(content, path)
