"""Lend a folder of kept caches to one run, and prune it when the run ends.

A run has its folder to itself, so nothing is deleted under a reader, and no entry that is good for
one run only reaches another. A second run at the same time takes the next folder.

Access times tell what a run has used, in any of its processes. They are zeroed as it starts, and
copied to a ledger as it ends, so it does not matter what an archive does to them in between.
The ledger also has each entry's size, which shows whether an archive has cut or lost a file.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import filelock

from pytest_gpushard import walltime
from pytest_gpushard.caches.compilers import COMPILERS, TRITON, Compiler, children
from pytest_gpushard.caches.triton_paths import repair_if_moved
from pytest_gpushard.decode import DecodeError, decode_as
from pytest_gpushard.support.files import check_version, lookup, write_text

VERSION = 1
RECENT_RUNS = 5
DAY = 24 * 3600
MONTH = 30 * DAY


@dataclass(frozen=True)
class FullRun:
    """A run that used much of the caches."""

    ended: int
    entries: int


@dataclass
class Ledger:
    """When each entry was last used, and when the recent full runs ended."""

    version: int = VERSION
    used: dict[str, int] = field(default_factory=dict)
    runs: tuple[FullRun, ...] = ()
    """The newest comes last."""
    sizes: dict[str, int] | None = None
    """Each entry's bytes. None if there was no ledger, so that no entry can be checked."""

    def add_run(self, now: int, entries: int, *, is_narrowed: bool) -> int:
        """Note a finished run. Return the time before which an entry's last use is too old."""
        if 2 * entries < max([1, *(run.entries for run in self.runs)]):
            # It used little. If all runs have for a month, the suite has become smaller.
            if is_narrowed or not entries or now - self.runs[-1].ended < MONTH:
                return 0
            self.runs = ()
        self.runs = (*self.runs, FullRun(now, entries))[-RECENT_RUNS:]
        if len(self.runs) < RECENT_RUNS:
            return 0
        # Many shards or commands may take turns with one folder, so each gets a day.
        return min(self.runs[0].ended, now - DAY)


class KeptCaches:
    """The caches under ``root`` that this run holds. Any method may raise ``OSError``."""

    def __init__(self, root: Path, environ: Mapping[str, str]) -> None:
        self.folder, self._lock = _take_folder(root)
        self._ledger_file = self.folder / "ledger.json"
        self.places: dict[str, Path] = {}
        """By compiler, its cache."""
        self.variables: dict[str, str] = {}
        self.left_out: list[str] = []
        """The compilers that run from sources, whose edits their keys would miss."""
        try:
            self._ledger = _read_ledger(self._ledger_file)
            write_text(self.folder / ".gitignore", "*\n")
            for compiler in COMPILERS:
                if not any(map(environ.get, compiler.variables)):
                    self._make_place(compiler, environ)
            entries = list(self._trusted_entries(after_a_run=False))
            if TRITON.name in self.places:
                repair_if_moved(self.places[TRITON.name])
            for _, _, witness, status in entries:
                with suppress(OSError):  # Another user's file will count as used.
                    os.utime(witness, ns=(0, status.st_mtime_ns))
            # The repair changes sizes, and this run may be killed.
            self._write_ledger({name: path for name, path, _, _ in entries})
        except BaseException:
            self._lock.release()
            raise

    def close(self, *, has_finished: bool, is_narrowed: bool) -> None:
        """Note what the run has used, prune the folder, and let other runs have it."""
        try:
            now, ledger = int(walltime.now()), self._ledger
            sees_reads = _records_reads(self.folder / ".gitignore")
            paths, used, entries = {}, {}, 0
            for name, path, _, status in self._trusted_entries(after_a_run=True):
                is_used = sees_reads and status.st_atime_ns > 0
                entries += is_used
                paths[name], used[name] = path, now if is_used else ledger.used.get(name, now)
            if not has_finished:
                limit = 0
            elif sees_reads:
                limit = ledger.add_run(now, entries, is_narrowed=is_narrowed)
            else:  # Only an entry's age is known. One that is still needed is compiled again.
                limit = 0 if is_narrowed else now - MONTH
            ledger.used = {name: time for name, time in used.items() if time >= limit}
            for name in used.keys() - ledger.used.keys():
                with suppress(OSError):
                    _delete(paths[name])
            self._write_ledger({name: paths[name] for name in ledger.used})
        finally:
            self._lock.release()

    def _write_ledger(self, paths: Mapping[str, str]) -> None:
        self._ledger.sizes = {name: _size(path) for name, path in paths.items()}
        write_text(self._ledger_file, json.dumps(self._ledger, default=vars))

    def _make_place(self, compiler: Compiler, environ: Mapping[str, str]) -> None:
        if (build := compiler.build()) is None:
            self.left_out.append(compiler.name)
            return
        place = self.places[compiler.name] = self.folder / compiler.name / build
        place.mkdir(parents=True, exist_ok=True)
        self.variables[compiler.variables[0]] = str(place)
        self.variables |= {
            name: on for name, on in compiler.switches.items() if name not in environ
        }

    def _trusted_entries(
        self, *, after_a_run: bool
    ) -> Iterator[tuple[str, str, str, os.stat_result]]:
        """Yield each trusted entry's name, path, witness and its status. Delete the others."""
        start = len(str(self.folder)) + 1
        for compiler in COMPILERS:
            for build in children(str(self.folder / compiler.name)):
                for path, witness in compiler.entries(build.path):
                    is_trusted = after_a_run or self._is_intact(compiler, path[start:], path)
                    if witness and is_trusted and (status := os.stat(witness)).st_size:
                        yield path[start:], path, witness, status
                    else:
                        _delete(path)

    def _is_intact(self, compiler: Compiler, name: str, path: str) -> bool:
        if (sizes := self._ledger.sizes) is None:
            return False
        if name not in sizes:  # A run that was killed has left it.
            return not compiler.writes_in_place
        return sizes[name] == _size(path)


def _take_folder(root: Path) -> tuple[Path, filelock.BaseFileLock]:
    """Lock the first folder that no other run holds. The lock ends with the process."""
    for number in count(1):
        # runner/reads.py knows this name, and takes nothing in it for an input of the tests.
        folder = root / f"gpushard-caches-{number}"
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "lock", timeout=0)
        with suppress(filelock.Timeout):
            lock.acquire()
            return folder, lock
    raise AssertionError


def _read_ledger(file: Path) -> Ledger:
    """Return the ledger, or an empty one for a damaged one. Refuse one that is too new."""
    try:
        document = json.loads(file.read_bytes())
        if type(version := lookup(document, "version")) is int and version > VERSION:
            check_version(version, VERSION, file)
        return decode_as(Ledger, document)
    except (FileNotFoundError, ValueError, RecursionError, DecodeError):
        return Ledger()


def _records_reads(file: Path) -> bool:
    """Return whether reading a file sets its access time, which a ``noatime`` mount does not."""
    os.utime(file, ns=(0, file.stat().st_mtime_ns))
    file.read_bytes()
    return file.stat().st_atime_ns > 0


def _size(path: str) -> int:
    """Return the bytes of a file, or of the files in a folder."""
    if os.path.isdir(path):
        return sum(each.stat().st_size for each in children(path) if each.is_file())
    return os.path.getsize(path)


def _delete(path: str) -> None:
    with suppress(FileNotFoundError):
        if os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.remove(path)
