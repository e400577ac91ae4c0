"""Add a merge's receipts to the history, and refresh the timings from it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pytest_gpushard.command import warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.ranking import RunResult, recent_runs
from pytest_gpushard.history import History, open_history
from pytest_gpushard.history.packing import pull_runs
from pytest_gpushard.history.store import following_moves
from pytest_gpushard.kernels.ahead.kernel_list import has_compilations, list_path, update_list
from pytest_gpushard.leaks.plugin import known_leaks
from pytest_gpushard.merge.verify import GroupVerdict, Verdict
from pytest_gpushard.model import Group, Receipt, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Store
from pytest_gpushard.support.files import can_write, decode, parse_json
from pytest_gpushard.support.text import plural
from pytest_gpushard.timings import moved_files, native
from pytest_gpushard.timings.update import committed_tables, tables_in, target_path, update_timings

_RECENT_RUNS = 10


@dataclass
class HistoryFindings:
    """This holds what the history adds to a verdict, and notes for the user."""

    new_leaks: dict[Group, set[str]] = field(default_factory=dict)
    recent_runs: dict[Group, dict[str, list[RunResult]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def to_record(receipts: Sequence[Receipt], verdict: Verdict) -> list[Receipt]:
    """Return the receipts as the history and the store keep them."""
    # The verdict's copies have the tags that tell a job's commands apart.
    judged = {r.header.id: r for each in verdict.groups for r in each.as_written}
    return [judged.get(each.header.id, each) for each in receipts if not each.header.starting]


def record_history(
    settings: Settings,
    settings_for: Callable[[str], Settings],
    receipts: Sequence[Receipt],
    verdict: Verdict,
    *,
    refresh_timings: bool,
    find_recent_runs: bool,
) -> HistoryFindings:
    """Store the receipts in the history, and return which of their leaks are new.

    With ``refresh_timings``, also update the timings file. With ``find_recent_runs``, also look up
    the recent results of each flaky test.
    """
    findings = HistoryFindings()
    if not (receipts := to_record(receipts, verdict)):
        return findings
    if not refresh_timings and not can_write(settings.state_dir):
        warn(f"cannot write to {settings.state_dir}, so no history is kept. Set --dir=FOLDER.")
        return findings
    with open_history(settings.history_path) as history:
        history.add(receipts)
        looks_back = any(g.leaks or (find_recent_runs and g.flakes) for g in verdict.groups)
        if settings.store and looks_back:
            _pull_recent_runs(history, settings)
        history.prune(settings.history_runs)
        if not looks_back and not refresh_timings:
            return findings
        with following_moves(history, partial(moved_files, settings)):
            for each in verdict.groups:
                if leaks := {attempt.key for attempt in each.leaks}:
                    known = known_leaks(history, each.receipts)
                    findings.new_leaks[each.group] = leaks - known
                if find_recent_runs and each.flakes:
                    keys = [flake.key for flake in each.flakes]
                    findings.recent_runs[each.group] = recent_runs(history, each.group.config, keys)
            if refresh_timings:
                findings.notes += _refresh_timings(history, settings_for, verdict)
    return findings


def gives_timings(verdict: GroupVerdict) -> bool:
    """Return whether a group's run shows how long the whole suite takes."""
    return verdict.is_complete and verdict.group.mode == "normal" and not verdict.group.partial


def stored_tables(store: Store) -> dict[str, TimingTable]:
    """Return every config's table in the newest timings of a store that has some."""
    source = Path(store.index.timings[-1].file)
    (data,) = store.read([source.name])
    return tables_in(parse_json(decode(data, source), source, native.FIX), source, warn)


def _pull_recent_runs(history: History, settings: Settings) -> None:
    try:
        pull_runs(history, settings, newest=_RECENT_RUNS)
    except GpushardError as error:  # The verdict does not depend on the history.
        warn(f"{error} Known leaks may be reported as new.")


def _refresh_timings(
    history: History, settings_for: Callable[[str], Settings], verdict: Verdict
) -> list[str]:
    """Update the timings from each usable group, and return notes for the user."""
    usable, notes = [], []
    for each in verdict.groups:
        name, header = each.group.describe(), each.receipts[0].header
        if any(problem.kind == "newly-skipped" for problem in each.problems):
            notes.append(f"Timings not taken from {name}: its new skips are not accepted.")
        elif not gives_timings(each):
            notes.append(
                f"Timings not taken from {name}: only complete runs of the normal mode count."
            )
        elif each.failures and each.group.num_shards > 1 and not header.origin.run:
            # Outside CI the re-run shares this checkout, and must get the same plan.
            notes.append(
                f"Timings not taken from {name} yet, so that you can re-run its failed shards."
            )
        else:
            usable.append(each.receipts)
            notes += _misplaced(each.receipts[0], settings_for(each.group.config))
    notes += [
        f"{os.path.relpath(each.path)}: "
        f"{each.added:,} added, {each.changed:,} changed, {each.dropped:,} dropped."
        for each in update_timings(settings_for, usable, history.recent_seconds, warn)
    ]
    return notes + _refresh_kernel_lists(settings_for, usable)


def _refresh_kernel_lists(
    settings_for: Callable[[str], Settings], groups: Sequence[Sequence[Receipt]]
) -> list[str]:
    """Update the list beside each config's timings, and return notes for the user."""
    notes, recorded = [], [each for group in groups for each in group if has_compilations(each)]
    for config in sorted({each.header.group.config for each in recorded}):
        settings = settings_for(config)
        own = [each for each in recorded if each.header.group.config == config]
        try:
            listed = update_list(settings, own, committed_tables(settings, lambda _: None))
        except GpushardError as error:  # The verdict must still come out.
            warn(f"{error} The kernel list is not updated.")
            continue
        counts = f"{plural(len(listed.seconds), 'kernel')} of {plural(len(listed.tests), 'test')}"
        notes.append(f"{os.path.relpath(list_path(settings))}: {counts}.")
    return notes


def _misplaced(receipt: Receipt, settings: Settings) -> list[str]:
    """Return a note if the shards will not read the timings file that is about to be written."""
    named = receipt.plan.timings if receipt.plan else ""
    if named and os.path.normpath(settings.root / named) != str(target_path(settings)):
        return [f"The shards read {named}. To update that file, give the merge --timings={named}."]
    files = [file.path for file in receipt.files[:20]]
    is_elsewhere = receipt.header.root not in ("", str(settings.root))
    if is_elsewhere and files and not any(os.path.exists(settings.root / f) for f in files):
        return [f"The shards read the timings from their rootdir, {receipt.header.root}."]
    return []
