"""Score test files by how likely they are to fail, so that a run can start with those."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.history import open_history
from pytest_gpushard.history.schema import FAILED, pack_text, unpack_text
from pytest_gpushard.keys import split_key
from pytest_gpushard.model import TimingTable
from pytest_gpushard.ordering.changes import Changes
from pytest_gpushard.receipts import read_receipt
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.ci_env import ci_run, detect_origin
from pytest_gpushard.support.files import MAX_BYTES, read_bytes
from pytest_gpushard.support.text import plural
from pytest_gpushard.timings import moved_files

_FAILED, _NEW, _EDITED = "failed recently", "new", "edited"
_NAMESAKE, _BOUND = "named after an edited source file", "bound to one of those"
_POINTS = {_FAILED: 3, _EDITED: 2, _NEW: 2, _NAMESAKE: 1}

_SOURCE_SUFFIXES = {
    *(".py", ".pyi", ".pyx", ".pxd", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inl"),
    *(".cu", ".cuh", ".hip", ".cl", ".metal", ".mm", ".ptx", ".mlir", ".td", ".rs", ".f90"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]+")
_TEST_WORDS = ("test", "tests")

_RECENT_SECONDS = 7 * 24 * 3600
_MAX_RECEIPTS = 20
"""Receipts pile up in a checkout, and a large one is slow to read."""


@dataclass(frozen=True)
class Suspects:
    """Holds what is known before collection, from which any test file gets its score."""

    failed: Collection[str]
    edited: Collection[str]
    added: Collection[str]
    timed: Collection[str]
    """The files that the timings know. It is empty when there are no timings."""
    source_names: frozenset[str]
    """The names of the edited source files: ``layernormcuda`` for ``layer_norm_cuda.cu``."""
    source_parts: frozenset[str]
    """Each run of words in those names, such as ``layernorm``."""

    @classmethod
    def of(cls, failed: Collection[str], changes: Changes, table: TimingTable) -> "Suspects":
        """Return the suspects for these failed files, changes and timings."""
        paths = (PurePosixPath(file) for file in changes.tracked if file not in table.files)
        names = [_words(path) for path in paths if path.suffix.lower() in _SOURCE_SUFFIXES]
        sources = [words for words in names if words and not set(words) & set(_TEST_WORDS)]
        return cls(
            failed,
            edited=changes.tracked - changes.added,
            added=changes.added,
            timed=frozenset(table.files),
            source_names=frozenset(map("".join, sources)),
            source_parts=frozenset(part for words in sources for part in _runs(words)),
        )

    def score(self, file: str) -> int:
        """Return a test file's priority, which is 0 if nothing speaks against the file."""
        return sum(_POINTS[reason] for reason in self._reasons(file))

    def describe(self, first: Iterable[str]) -> str:
        """Return the header's line on the files that go first. Each counts for one reason."""
        counts = Counter(next(iter(self._reasons(file)), _BOUND) for file in first)
        if not counts:
            return "no file goes first, as none failed recently or matches a change"
        reasons = (f"{counts[each]:,} {each}" for each in (*_POINTS, _BOUND) if counts[each])
        return f"{plural(counts.total(), 'file goes', 'files go')} first: {', '.join(reasons)}"

    def _reasons(self, file: str) -> list[str]:
        """Return the reasons to suspect a file, the strongest first."""
        reasons = []
        if file in self.failed:
            reasons.append(_FAILED)
        if file in self.edited:
            reasons.append(_EDITED)
        elif file in self.added or (self.timed and file not in self.timed):
            reasons.append(_NEW)
        words = [word for word in _words(PurePosixPath(file)) if word not in _TEST_WORDS]
        if "".join(words) in self.source_parts or not self.source_names.isdisjoint(_runs(words)):
            reasons.append(_NAMESAKE)
        return reasons


def _words(path: PurePosixPath) -> list[str]:
    """Return the words of a file's name. A package's ``__init__.py`` has its folder's name."""
    name = path.parent.name if path.stem == "__init__" else path.stem
    return [word.lower() for word in _WORD.findall(name)]


def _runs(words: list[str]) -> list[str]:
    """Return each run of adjacent words, joined, so that ``SoftMax`` equals ``softmax``."""
    return ["".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)]


def recently_failed_files(settings: Settings, warn: Warn) -> set[str]:
    """Return the files with a test that failed a job of this config and mode in the last week.

    Failures of this CI run do not count. If a re-run started with them, a test that an earlier one
    breaks would pass.

    A source that cannot be read is left out, since the order is never worth failing a run.
    """
    since = walltime.now() - _RECENT_SECONDS
    keys = set(_in_receipts(settings, since))
    for name, source in (("history", _in_history), ("store", _in_store)):
        try:
            keys.update(source(settings, since))
        except (GpushardError, OSError) as error:
            warn(f"failures-first does without the {name}: {error}")
    files = {split_key(key)[0] for key in keys}
    return files | set(moved_files(settings, files).values())


def _in_store(settings: Settings, since: float) -> list[str]:
    """Return the files that failed on this branch or on the default one. Others are unrelated."""
    if not settings.store:
        return []
    from pytest_gpushard.store.access import open_store

    branch = detect_origin(settings.root, os.environ).branch
    with open_store(settings) as store:
        return [
            file
            for run in store.index.runs
            if (run.config, run.mode) == (settings.config, settings.mode) and run.started >= since
            if (run.is_default_branch or run.branch == branch) and not _is_this_run(run.run)
            for file in run.failed_files
        ]


def _in_history(settings: Settings, since: float) -> list[str]:
    if not settings.history_path.is_file():
        return []
    with open_history(settings.history_path) as history:
        rows = history.database.execute(
            "SELECT key FROM tests WHERE id IN ("
            "SELECT test FROM attempts INDEXED BY failures "
            f"WHERE {FAILED} AND final AND NOT victim AND NOT listed AND receipt IN ("
            "SELECT id FROM receipts WHERE config = ? AND mode = ? AND started >= ? "
            "AND (run = '' OR run != ?)))",
            [pack_text(settings.config), settings.mode, since, pack_text(ci_run(os.environ))],
        )
        return [unpack_text(key) for (key,) in rows]


def _in_receipts(settings: Settings, since: float) -> Iterator[str]:
    for path in _newest_receipts(settings.runs_dir):
        # A merge reports damaged receipts. Here they only cost a hint.
        with suppress(GpushardError, OSError):
            data = read_bytes(path, MAX_BYTES)
            if b'"failed"' not in data and b'"error"' not in data:
                continue  # This is much quicker than parsing the receipt.
            receipt = read_receipt(path, lambda _: None)
            header, group = receipt.header, receipt.header.group
            is_alike = (group.config, group.mode) == (settings.config, settings.mode)
            if is_alike and header.started >= since and not _is_this_run(header.origin.run):
                yield from (a.key for a in receipt.attempts if a.fails_the_job and not a.is_victim)


def _is_this_run(run: str) -> bool:
    return bool(run) and run == ci_run(os.environ)


def _newest_receipts(folder: Path) -> list[Path]:
    written = {}
    for path in folder.glob("*.jsonl"):
        with suppress(OSError):  # Another run may delete its placeholder at any moment.
            written[path] = path.stat().st_mtime
    return sorted(written, key=written.__getitem__)[-_MAX_RECEIPTS:]
