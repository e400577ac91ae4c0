"""Bring timings files up to date with the receipts of a merge."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_gpushard import clock
from pytest_gpushard.errors import Warn
from pytest_gpushard.model import FileTimings, Receipt, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.timings.editing import editing, iso_date, target_path
from pytest_gpushard.timings.refreshing import refresh


@dataclass(frozen=True)
class UpdateSummary:
    """How many tests of one timings file were added, given a new time, or dropped."""

    path: Path
    added: int = 0
    changed: int = 0
    dropped: int = 0


def update_timings(
    settings_for: Callable[[str], Settings],
    groups: Sequence[Sequence[Receipt]],
    recent: Callable[[str], Mapping[str, Sequence[float]]],
    warn: Warn,
) -> list[UpdateSummary]:
    """Record complete groups of the normal mode, each in the file that its config names.

    ``recent(config)`` gives each key's own seconds in its last few first-attempt passes.
    """
    by_config: dict[str, list[Sequence[Receipt]]] = defaultdict(list)
    for receipts in filter(None, groups):
        by_config[receipts[0].header.group.config].append(receipts)
    by_path: dict[Path, list[str]] = defaultdict(list)
    for config in sorted(by_config):
        by_path[target_path(settings_for(config))].append(config)

    summaries = []
    for path, configs in by_path.items():
        changes, is_first = [], not path.exists()
        with editing(settings_for(configs[0]), warn) as tables:
            for config in configs:
                old = tables.get(config, TimingTable())
                if is_first:
                    old = _under_standing_filters(old, by_config[config])
                run_date = _start_date(by_config[config])
                new = refresh(old, by_config[config], recent(config), run_date, warn)
                if new.files or config in tables:
                    tables[config] = new
                changes.append((old, new))
        summaries.append(_summarize(path, changes))
    return summaries


def _under_standing_filters(table: TimingTable, groups: Sequence[Sequence[Receipt]]) -> TimingTable:
    """``.test_durations`` names no filters. A project's standing ones are -m and --deselect."""
    filters, *others = {receipts[0].header.group.selection.filters for receipts in groups}
    return (
        table if others or filters.keyword or filters.node_ids else replace(table, filters=filters)
    )


def _start_date(groups: Sequence[Sequence[Receipt]]) -> str:
    """The day of the latest run. A shard's broken clock cannot put it in the future."""
    now = clock.now()
    starts = (receipt.header.started for receipts in groups for receipt in receipts)
    return iso_date(max((each for each in starts if 0 <= each <= now), default=0.0))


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
