"""Give every job of a commit the same version of the timings, whenever it runs.

That version is the newest one that is older than the commit. Later pushes cannot change the answer,
so the jobs need not talk to each other, or write anything.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import open_store, store_name
from pytest_gpushard.store.index import CLOCK_SLACK
from pytest_gpushard.support.ci_env import ci_run, commit_time
from pytest_gpushard.support.files import replacing
from pytest_gpushard.support.git import GitError, run_git

_COPY_SECONDS = 24 * 3600


def pinned_timings(settings: Settings, warn: Warn) -> Path | None:
    """Return a local copy of this commit's timings, or None if the store had none by then."""
    made, now = commit_time(settings.root, os.environ), walltime.now()
    if made is None and ci_run(os.environ):
        raise GpushardError(
            f"the store {store_name(settings)} needs the date of the commit, and git does not "
            f"give one in {settings.root}: {_why_no_commit(settings.root)}. Install git, and check "
            "the project out with it."
        )
    if made is not None and made > now + CLOCK_SLACK:
        warn(
            "the commit is dated in the future, so a push to the store may change its timings "
            "between two shards. Correct the commit's date, or this machine's clock."
        )
    moment = now if made is None else made
    key = hashlib.sha256(ascii([str(settings.store), moment]).encode()).hexdigest()[:16]
    copy = settings.state_dir / "store" / key / "stored-timings.json"
    # Only an answer that was given after the commit's date is final.
    with suppress(OSError):
        if copy.stat().st_mtime > moment + CLOCK_SLACK:
            return copy
    with open_store(settings) as store:
        index = store.index
        if index.first_timings is None or moment <= index.first_timings:
            return None
        if not (files := [each.file for each in index.timings if each.serves(moment)]):
            raise GpushardError(
                f"the store {store.name} no longer has the timings of this commit, which is too "
                "old. Test a newer commit, or give every shard --gpushard-store=off."
            )
        (data,) = store.read(files[:1])
    with replacing(copy) as file:
        file.write(data)
    for old in copy.parent.parent.glob(f"*/{copy.name}"):
        with suppress(OSError):
            if old.stat().st_mtime < now - _COPY_SECONDS:
                old.unlink()
                old.parent.rmdir()
    return copy


def _why_no_commit(root: Path) -> str:
    try:
        run_git(root, ["log", "-1"])
    except GitError as error:
        return str(error)
    return "the commit has no date"
