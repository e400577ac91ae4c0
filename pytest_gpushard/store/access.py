"""Read a store, and add to it while other jobs do the same.

Every file's name starts with the number of the index that it was written for. A writer uploads its
files and then creates the next index, which only one writer can do. The others read that index
and try again. So nothing is lost, and a writer that is killed leaves only files that nothing names.
"""

import hashlib
import lzma
import os
import random
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.backends import MAX_FILE_BYTES, OWN_FILE, Backend, Bucket, Change, Folder
from pytest_gpushard.store.git import GitRef
from pytest_gpushard.store.index import CLOCK_SLACK, VERSION, Index, StoredRun, TimingsVersion
from pytest_gpushard.support.ci_env import ci_run, commit_time
from pytest_gpushard.support.files import (
    MAX_BYTES,
    decode,
    join_within,
    read_stored,
    replacing,
)
from pytest_gpushard.support.git import GitError, run_git
from pytest_gpushard.support.secrets import masked_words

_OLD_INDEXES = 3
"""A reader may have listed one of these just before a push."""
_MAX_TRIES = 50
_COPY_SECONDS = 24 * 3600
_REPAIR = "Restore the store, or delete it to start an empty one."
_KEPT: ContextVar[tuple[ExitStack, dict[str, "Store"]] | None] = ContextVar("kept", default=None)


class Addition(NamedTuple):
    """What one push adds."""

    runs: Sequence[tuple[StoredRun, bytes]]
    timings: bytes | None = None
    commit_time: float = 0.0
    artifacts: Mapping[str, bytes] = {}
    artifact_versions: Mapping[str, int] = {}
    """How many versions of each artifact to keep, if more than one."""


def store_name(settings: Settings) -> str:
    """Return the ``store`` setting as messages show it, without credentials."""
    return masked_words([str(settings.store)], os.environ)[0]


@contextmanager
def one_connection() -> Iterator[None]:
    """Let every ``open_store`` within the block share one connection, made by the first."""
    with ExitStack() as cleanup:
        cleanup.callback(_KEPT.reset, _KEPT.set((cleanup, {})))
        yield


@contextmanager
def open_store(settings: Settings) -> Iterator["Store"]:
    """Connect to the store that the settings name, and explain whatever goes wrong with it."""
    place, name = str(settings.store), store_name(settings)
    with ExitStack() as own:
        cleanup, stores = _KEPT.get() or (own, {})
        try:
            if place in stores:
                stores[place].may_be_behind = True
            else:
                stores[place] = Store(_connect(settings, cleanup), name)
            yield stores[place]
        except OSError as error:
            cause = " ".join(masked_words(str(error).split(), os.environ)).rstrip(".")
            raise GpushardError(
                f"cannot use the store {name}: {cause}. Check the setting `store`, and this job's "
                "access to it."
            ) from None


class Store:
    """An open store. ``index`` is what it held when it was last read."""

    def __init__(self, backend: Backend, name: str) -> None:
        self.name = name
        self.may_be_behind = False
        self._backend = backend
        self._read_index()

    def read(self, names: Collection[str]) -> Iterator[bytes]:
        """Yield the contents of files that the index names, in the given order."""
        for name, packed in zip(names, self._backend.read(names), strict=True):
            source = f"{name} in the store {self.name}"
            yield join_within(MAX_BYTES, partial(_unpack, packed, source), source)

    def add(self, prepare: Callable[[], Addition], keep_runs: int) -> Addition | None:
        """Add what ``prepare`` makes of the present index. Return it, or None if it was not new.

        ``prepare`` is called again if another writer comes first.
        """
        if self.may_be_behind:  # After many pushes, the next index may have come and gone.
            self._read_index()
        token = uuid.uuid4().hex[:12]
        for tries in range(_MAX_TRIES):
            addition = prepare()
            if (change := self._change(addition, token, keep_runs)) is None:
                return None
            if not self._backend.apply(change):
                time.sleep(random.uniform(0, min(0.05 * 2**tries, 5)))
            # Even after a success, since not every server keeps two writers from one name.
            self._read_index()
            if token in self.index.pushes:
                return addition
        raise OSError(f"other jobs came first {_MAX_TRIES} times")

    def _read_index(self) -> None:
        self._numbers = {
            name: int(match[1])
            for name in self._backend.names()
            if (match := OWN_FILE.fullmatch(name))
        }
        indexes = [name for name in self._numbers if name == _index_name(self._numbers[name])]
        self._number, self.index = 0, Index()
        if not indexes:
            return
        name = max(indexes)
        source = f"{name} in the store {self.name}"
        (data,) = self._backend.read([name])
        self.index = read_stored(Index, decode(data, source), source, VERSION, _REPAIR)
        self._number = self._numbers[name]
        if odd := [file for file in self.index.files if not OWN_FILE.fullmatch(file)]:
            raise GpushardError(
                f"{source} names {odd[0]!r}, which is no file of a store. {_REPAIR}"
            )

    def _change(self, addition: Addition, token: str, keep_runs: int) -> Change | None:
        number, files = self._number + 1, {}

        def pack(kind: str, data: bytes) -> tuple[str, int]:
            name = f"{number:08}-{kind}-{uuid.uuid4().hex[:12]}.json.xz"
            files[name] = lzma.compress(data, preset=2)
            return name, len(files[name])

        runs = []
        for run, data in addition.runs:
            name, size = pack("run", data)
            runs.append(replace(run, file=name, size=size))
        with_runs = self.index.with_runs(runs, keep_runs).with_push(token)
        if with_runs.files.isdisjoint(files):  # They are older than all that the store keeps.
            return None
        for name, data in addition.artifacts.items():
            keep = addition.artifact_versions.get(name, 1)
            with_runs = with_runs.with_artifact(name, pack(name, data)[0], walltime.now(), keep)
        timings = pack("timings", addition.timings) if addition.timings else None

        def new_index() -> Index:
            if timings is None:
                return with_runs
            version = TimingsVersion(*timings, walltime.now(), commit_time=addition.commit_time)
            return with_runs.with_timings(version)

        kept = new_index().files | {_index_name(number - age) for age in range(_OLD_INDEXES + 1)}
        return Change(
            {name: data for name, data in files.items() if name in kept},
            _index_name(number),
            lambda: new_index().render(),
            {name for name, its in self._numbers.items() if its < number and name not in kept},
        )


def pinned_timings(settings: Settings, warn: Warn) -> Path | None:
    """Return a local copy of this commit's timings, or None if the store had none by then.

    Every job of a commit gets the newest version that is older than the commit. Later pushes
    cannot change that answer, so the jobs need not talk to each other, or write anything.
    """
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


def _connect(settings: Settings, cleanup: ExitStack) -> Backend:
    place = settings.store
    assert place
    if isinstance(place, Path):
        return Folder(place)
    if "://" in place:
        return Bucket(place)
    scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpushard-store-"))
    return GitRef(settings.root, place.partition(":")[2], Path(scratch))


def _unpack(packed: bytes, source: str) -> Iterator[bytes]:
    unpacker = lzma.LZMADecompressor(memlimit=MAX_FILE_BYTES)
    with suppress(lzma.LZMAError):
        yield unpacker.decompress(packed, 1 << 20)
        while not (unpacker.eof or unpacker.needs_input):
            yield unpacker.decompress(b"", 1 << 20)
    if not unpacker.eof:
        raise GpushardError(f"{source} is damaged. {_REPAIR}")


def _index_name(number: int) -> str:
    return f"{number:08}-index.json"


def _why_no_commit(root: Path) -> str:
    try:
        run_git(root, ["log", "-1"])
    except GitError as error:
        return str(error)
    return "the commit has no date"
