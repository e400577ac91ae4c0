"""Find and load the timings that a plan is made from."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.model import DEFAULT_CONFIG, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import parse_json, read_text
from pytest_gpushard.timings import native, pytest_split
from pytest_gpushard.timings.moves import find_moves, follow_moves, missing
from pytest_gpushard.timings.native import DurationFilter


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
    duration_filter = DurationFilter(path)
    if native.is_native(document):
        loaded = _choose(
            native.Reader(document, path, duration_filter), settings.config, path, warn
        )
    else:
        loaded = LoadedTable(pytest_split.read(document, path, duration_filter), path)
    duration_filter.report(warn)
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
        usual = (settings.root / native.FILE_NAME, settings.root / pytest_split.FILE_NAME)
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
