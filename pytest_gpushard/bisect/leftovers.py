"""Undo, in a copy, what the recorded run or a later one may have done to the checkout's files."""

import os
import shutil
from pathlib import Path, PurePosixPath

from pytest_gpushard.bisect.checkout import Checkout, Copy
from pytest_gpushard.model import Receipt
from pytest_gpushard.support.git import git_output

_CLOCK_SLACK = 0.02
"""A file's time comes from a coarser clock than a receipt's."""


def without_leftovers(checkout: Checkout, receipt: Receipt, root: Path) -> Copy:
    """Return a copy as the checkout may have been before the run. ``root`` is the rootdir.

    The copy lacks the files that are newer than the run's start. Files that git tracks are put
    back instead, and source files stay as they are.
    """
    copy = checkout.take()
    began = receipt.header.started - _CLOCK_SLACK
    times = checkout.written()
    sources = {os.path.relpath(root.resolve() / name, checkout.top) for name in receipt.sources}
    own = sources | _tracked(checkout)
    kept = {name for name, time in times.items() if time < began or name in own}
    kept.update([str(each) for name in kept for each in PurePosixPath(name).parents])
    for name in sorted(times.keys() - kept, reverse=True):
        path = Path(copy.path, name)
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
    for name in _tracked(checkout, "--modified") - sources:
        folder = Path(copy.path, name).parent
        # A folder that is only a link leads to the user's own files.
        if times.get(name, began) >= began and folder == folder.resolve():
            git_output(checkout.top, "checkout-index", "-f", f"--prefix={copy.path}/", "--", name)
    return copy


def _tracked(checkout: Checkout, *options: str) -> set[str]:
    names = os.fsdecode(git_output(checkout.top, "ls-files", "-z", *options))
    return set(filter(None, names.split("\0")))
