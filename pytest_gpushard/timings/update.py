"""Update timings files from the receipts of a merge.

Every change is made under a lock, so that two commands running at once lose nothing.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.model import DEFAULT_CONFIG, FileTimings, Shard, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import locked, write_stored
from pytest_gpushard.timings import SPLIT_FILE_NAME, native, read_document, read_pytest_split
from pytest_gpushard.timings.moves import follow_all_moves
from pytest_gpushard.timings.native import DurationFilter
from pytest_gpushard.timings.refresh import refresh


@dataclass(frozen=True)
class UpdateSummary:
    """Says how many tests of one timings file were added, given a new time, or dropped."""

    path: Path
    added: int = 0
    changed: int = 0
    dropped: int = 0


def update_timings(
    settings_for: Callable[[str], Settings],
    groups: Sequence[Sequence[Shard]],
    recent: Callable[[str], Mapping[str, Sequence[float]]],
    warn: Warn,
) -> list[UpdateSummary]:
    """Record complete groups of the normal mode, each in the file that its config names.

    ``recent(config)`` gives each key's own seconds in its last few first-attempt passes.
    """
    by_path: dict[Path, list[Sequence[Shard]]] = defaultdict(list)
    for receipts in sorted(filter(None, groups), key=_config_of):
        by_path[target_path(settings_for(_config_of(receipts)))].append(receipts)
    summaries = []
    for path, own in by_path.items():
        is_first = not path.exists()
        settings = settings_for(_config_of(own[0]))
        with editing(settings, warn) as tables:
            tables |= follow_all_moves(settings.root, tables)
            changes = _refresh_each(tables, own, recent, warn, is_first=is_first)
        summaries.append(_summarize(path, changes))
    return summaries


def refreshed_tables(
    old: Mapping[str, TimingTable],
    groups: Sequence[Sequence[Shard]],
    recent: Callable[[str], Mapping[str, Sequence[float]]],
    warn: Warn,
) -> dict[str, TimingTable]:
    """Return every config's table with these groups recorded, for a caller that stores them."""
    tables = dict(old)
    is_first = not any(table.updated for table in old.values())
    _refresh_each(tables, groups, recent, warn, is_first=is_first)
    return tables | _dated_changes(old, tables)


def committed_tables(settings: Settings, warn: Warn) -> dict[str, TimingTable]:
    """Return every config's table in the project's timings file."""
    path = target_path(settings)
    if os.path.lexists(path):
        return tables_in(read_document(path), path, warn)
    return _inherited_tables(settings, warn)


@contextmanager
def editing(settings: Settings, warn: Warn) -> Iterator[dict[str, TimingTable]]:
    """Yield every config's table under a lock, and write the file if the caller changed one."""
    path = target_path(settings)
    with locked(settings.state_dir / "timings.lock"):
        exists = os.path.lexists(path)
        before = committed_tables(settings, warn)
        tables = dict(before)
        yield tables
        changed = _dated_changes(before, tables)
        if changed or (tables and not exists):
            write_stored(path, native.render(tables | changed))


def target_path(settings: Settings) -> Path:
    """Return the timings file that an update or import writes."""
    return settings.timings or settings.root / native.FILE_NAME


def tables_in(document: Any, path: Path, warn: Warn) -> dict[str, TimingTable]:
    """Return every config's table in a parsed timings file of our own format."""
    # A named file must exist before the first run, and `{}` is the obvious placeholder.
    if document == {} and path.name != SPLIT_FILE_NAME:
        return {}
    if not native.is_native(document):
        raise GpushardError(
            f"{path} is in another tool's format, so it stays as it is. Convert it with "
            f"`gpushard timings import {path.name} --timings=NEW.json` and name that file instead."
        )
    duration_filter = DurationFilter(path)
    tables = native.Reader(document, path, duration_filter).tables()
    duration_filter.report(warn)
    return tables


def _refresh_each(
    tables: dict[str, TimingTable],
    groups: Sequence[Sequence[Shard]],
    recent: Callable[[str], Mapping[str, Sequence[float]]],
    warn: Warn,
    *,
    is_first: bool,
) -> list[tuple[TimingTable, TimingTable]]:
    """Record the groups in ``tables``, and return each config's table before and after."""
    changes = []
    for config in sorted(set(map(_config_of, groups))):
        own = [each for each in groups if _config_of(each) == config]
        old = tables.get(config, TimingTable())
        if is_first:
            old = _with_project_filters(old, own)
        new = refresh(old, own, recent(config), _start_date(own), warn)
        if new.files or config in tables:
            tables[config] = new
        changes.append((old, new))
    return changes


def _config_of(receipts: Sequence[Shard]) -> str:
    return receipts[0].header.group.config


def _dated_changes(
    before: Mapping[str, TimingTable], after: Mapping[str, TimingTable]
) -> dict[str, TimingTable]:
    today = walltime.today().isoformat()
    changed = (config for config in after if after[config] != before.get(config))
    return {config: replace(after[config], updated=today) for config in changed}


def _inherited_tables(settings: Settings, warn: Warn) -> dict[str, TimingTable]:
    """Return the times in ``.test_durations`` as the default table of a new timings file.

    Once our file exists, no config reads ``.test_durations`` any more.
    """
    path = settings.root / SPLIT_FILE_NAME
    if settings.timings or not path.exists():
        return {}
    table = read_pytest_split(read_document(path), path, warn)
    return {DEFAULT_CONFIG: table} if table.files else {}


def _with_project_filters(table: TimingTable, groups: Sequence[Sequence[Shard]]) -> TimingTable:
    """Label a table taken from ``.test_durations`` with the filters that the project always uses.

    That file records no filters. If all groups used the same ones, and only -m and --deselect,
    assume that it was recorded with them too.
    """
    filters, *others = {receipts[0].header.group.selection.filters for receipts in groups}
    if others or filters.keyword or filters.node_ids:
        return table
    return replace(table, filters=filters)


def _start_date(groups: Sequence[Sequence[Shard]]) -> str:
    """Return the date of the latest run, ignoring shards whose clocks are in the future."""
    now = walltime.now()
    starts = (receipt.header.started for receipts in groups for receipt in receipts)
    return walltime.date_of(max((t for t in starts if 0 <= t <= now), default=0.0)).isoformat()


def _summarize(path: Path, changes: Sequence[tuple[TimingTable, TimingTable]]) -> UpdateSummary:
    added = changed = dropped = 0
    absent = FileTimings()
    for old, new in changes:
        for file in old.files.keys() | new.files.keys():
            before, after = old.files.get(file, absent).tests, new.files.get(file, absent).tests
            added += len(after.keys() - before.keys())
            dropped += len(before.keys() - after.keys())
            changed += sum(before.get(name, seconds) != seconds for name, seconds in after.items())
    return UpdateSummary(path, added, changed, dropped)
