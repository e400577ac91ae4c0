"""Find and load the timings that a plan is made from: ours, or pytest-split's.

A pytest run needs no more than this, so the modules that import and update timings load later.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.keys import normalize_key
from pytest_gpushard.model import DEFAULT_CONFIG, FileTimings, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import parse_json, read_text
from pytest_gpushard.timings import native
from pytest_gpushard.timings.moves import find_moves, follow_moves, missing
from pytest_gpushard.timings.native import DurationFilter

SPLIT_FILE_NAME = ".test_durations"


class LoadedTable(NamedTuple):
    """Holds a table of timings, and says which file and config it came from."""

    table: TimingTable
    path: Path | None = None
    """Where it was read from. None when there is no file."""
    config: str = DEFAULT_CONFIG
    """The config that the table belongs to, which is ``default`` after a fallback."""


def load_table(settings: Settings, warn: Warn) -> LoadedTable:
    """Return the current config's table, else that of ``default``, else an empty one."""
    path = _from_store(settings, warn) or _find(settings)
    if path is None:
        return LoadedTable(TimingTable())
    document = read_document(path)
    if native.is_native(document):
        durations = DurationFilter(path)
        loaded = _choose(native.Reader(document, path, durations), settings.config, path, warn)
        durations.report(warn)
    else:
        loaded = LoadedTable(read_pytest_split(document, path, warn), path)
    return loaded._replace(table=follow_moves(settings.root, loaded.table))


def moved_files(settings: Settings, paths: Iterable[str]) -> dict[str, str]:
    """Return the new path of each of these files that has moved, by its old one."""
    if not (paths := missing(settings.root, paths)):
        return {}
    table = TimingTable()
    with suppress(GpushardError):  # git may know of a move all the same.
        table = load_table(settings, lambda message: None).table
    return find_moves(settings.root, paths, table)


def read_document(path: Path) -> Any:
    """Return the parsed JSON of a timings file."""
    return parse_json(read_text(path), path, native.FIX)


def read_pytest_split(document: object, source: object, warn: Warn) -> TimingTable:
    """Return pytest-split's durations as a table. A test listed twice keeps its longer time."""
    duration_filter = DurationFilter(source)
    files: dict[str, dict[str, float]] = defaultdict(dict)
    previous_file, tests = None, {}
    for key, seconds in _entries(document, source):
        if not duration_filter.accepts(seconds, key):
            continue
        file, _, name = key.partition("::")
        # A file's tests are usually adjacent, so normalize its path only when it changes.
        if file != previous_file:
            previous_file, tests = file, files[normalize_key(file)]
        if "@" in name:
            name = without_xdist_group(name)
        if seconds >= tests.get(name, 0):
            tests[name] = seconds
    duration_filter.report(warn)
    return TimingTable({file: FileTimings(tests) for file, tests in files.items()})


def without_xdist_group(name: str) -> str:
    """Drop the ``@group`` that ``--dist loadgroup`` adds. An ``@`` in parameters stays."""
    at = name.find("@", name.rfind("]") + 1)
    return name[:at] if at > 0 else name


def _from_store(settings: Settings, warn: Warn) -> Path | None:
    """Return a copy of the store's timings. Only the first call asks, so workers never do."""
    if not settings.store or settings.timings:
        return None
    if settings.from_store is None:
        from pytest_gpushard.store.access import pinned_timings

        warnings: list[str] = []
        try:
            settings.from_store = pinned_timings(settings, warnings.append), warnings
        except GpushardError as error:
            # A run of one shard has no other to agree with.
            if settings.needs_agreement:
                raise
            settings.from_store = None, [f"{error} This run goes on without its timings."]
    path, warnings = settings.from_store
    for warning in warnings:
        warn(warning)
    return path


def _find(settings: Settings) -> Path | None:
    if settings.timings is None:
        usual = (settings.root / native.FILE_NAME, settings.root / SPLIT_FILE_NAME)
        # A broken link counts as present. If only one shard fell back, tests would be lost.
        return next(filter(os.path.lexists, usual), None)
    if not os.path.lexists(settings.timings):
        origin = settings.origins.get("timings", "the settings")
        raise GpushardError(
            f"the timings file {settings.timings} (from {origin}) does not exist. Correct the "
            "path, or leave the setting out until `gpushard merge --update-timings` has written it."
        )
    return settings.timings


def _choose(reader: native.Reader, wanted: str, path: Path, warn: Warn) -> LoadedTable:
    fix = "`gpushard merge --update-timings` records them after this run."
    if wanted in reader.configs:
        return LoadedTable(reader.table(wanted), path, wanted)
    if DEFAULT_CONFIG in reader.configs:
        warn(f"{path} has no timings for config {wanted!r}, so those of 'default' stand in. {fix}")
        return LoadedTable(reader.table(DEFAULT_CONFIG), path)
    known = ", ".join(map(repr, reader.configs)) or "none"
    warn(f"{path} has no timings for config {wanted!r} (it has: {known}). {fix}")
    return LoadedTable(TimingTable(), path, wanted)


def _entries(document: object, source: object) -> Iterable[tuple[str, Any]]:
    # Early releases wrote a list of pairs.
    if isinstance(document, list) and all(map(_is_pair, document)):
        document = dict(document)
    if isinstance(document, dict) and (not document or any("::" in key for key in document)):
        return document.items()
    raise GpushardError(
        f"{source} holds no timings of gpushard or pytest-split. Check that it is the right "
        "file; `gpushard timings import` converts JUnit XML and PyTorch's test-times.json."
    )


def _is_pair(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)
