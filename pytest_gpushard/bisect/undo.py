"""Undo what trials write to the real checkout, as through an absolute or a resolved path.

A trial saves each path before its first change, and bisect puts all of them back between trials.
``save`` runs within tests. So this imports functions by name, which a test's mocks do not reach.
"""

from filecmp import clear_cache, cmp
from hashlib import sha256
from os import fsencode, listdir, lstat, makedirs, mkdir, readlink, symlink, unlink
from os.path import dirname, isdir, isfile, islink, join, lexists, realpath
from shutil import copy2, copytree, move, rmtree
from tempfile import mkdtemp
from time import monotonic_ns

from pytest_gpushard.bisect.checkout import signature_of
from pytest_gpushard.errors import Warn

_CONTENT = "content"
_LINK = "link-"
"""Starts the name of a link to the saved path. Then come the time, for the order, and the inode."""


def save(path: str, folder: str, *, with_folders: bool) -> None:
    """Keep a path's content in ``folder``, or the fact that it is missing."""
    if lexists(path) and not (with_folders if _is_folder(path) else islink(path) or isfile(path)):
        return
    from filelock import FileLock

    entry = join(folder, sha256(fsencode(path)).hexdigest())
    with FileLock(f"{folder}.lock"):  # No other trial may change the path while it is copied.
        if lexists(entry):
            return
        mkdir(entry)
        _copy(path, join(entry, _CONTENT))
        # Last, so that a trial which is killed meanwhile leaves no half of a copy to put back.
        inode = lstat(path).st_ino if lexists(path) else 0
        symlink(path, join(entry, f"{_LINK}{monotonic_ns():020}-{inode}"))


def put_back(folder: str, warn: Warn) -> None:
    """Make each saved path as it was, the last one first. No trial may be running."""
    try:
        _put_back(folder, warn)
    except KeyboardInterrupt:  # A file may be half written, and its only copy is about to go.
        put_back(folder, warn)
        raise


def _put_back(folder: str, warn: Warn) -> None:
    """An entry stays whole until its link is gone, so this can begin again at any point."""
    entries = [join(folder, name) for name in listdir(folder)]
    links = [(name, x) for x in entries for name in listdir(x) if name.startswith(_LINK)]
    for name, entry in sorted(links, reverse=True):
        path, content = readlink(join(entry, name)), join(entry, _CONTENT)
        try:
            _restore(path, content, int(name.rpartition("-")[2]))
        except OSError as error:
            unlink(join(entry, name))
            text = f"a trial has changed {path}, which cannot be put back: {error}."
            if lexists(content):
                text += f" Its content is in {move(content, mkdtemp(prefix='gpushard-saved-'))}."
            warn(text)
        else:
            unlink(join(entry, name))
    for entry in entries:
        rmtree(entry, ignore_errors=True)


def _restore(path: str, content: str, inode: int) -> None:
    if realpath(dirname(path)) != dirname(path):
        return  # A link has taken the place of its folder, which has an entry of its own.
    if _is_same(path, content):
        return  # It was only opened, as a database is to be read.
    if isfile(path) and lstat(path).st_ino == inode and lstat(path).st_nlink > 1:
        copy2(content, path)  # The file's other names have the same change.
        return
    if lexists(path):
        (rmtree if _is_folder(path) else unlink)(path)
    if lexists(content):
        makedirs(dirname(path), exist_ok=True)
        _copy(content, path)


def _is_same(path: str, content: str) -> bool:
    if not (isfile(path) and isfile(content)):
        return False
    # Two files that git has just written may have the same size and time.
    clear_cache()
    is_alike = signature_of(lstat(path)) == signature_of(lstat(content))
    return is_alike and cmp(path, content, shallow=False)


def _copy(source: str, target: str) -> None:
    if _is_folder(source):
        copytree(source, target, symlinks=True)
    elif lexists(source):
        copy2(source, target, follow_symlinks=False)


def _is_folder(path: str) -> bool:
    return isdir(path) and not islink(path)
