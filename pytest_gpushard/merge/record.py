"""Add a merge's receipts to the history, and refresh the timings from it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pytest_gpushard.command import warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.ranking import RunResult, recent_runs
from pytest_gpushard.history import History, open_history
from pytest_gpushard.history.packing import pull_runs
from pytest_gpushard.history.store import following_moves
from pytest_gpushard.merge.features import ARTIFACTS
from pytest_gpushard.merge.verify import GroupVerdict, Verdict
from pytest_gpushard.model import Group, Receipt, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Store
from pytest_gpushard.support.files import can_write, decode, parse_json
from pytest_gpushard.timings import moved_files, native
from pytest_gpushard.timings.update import committed_tables, tables_in, target_path, update_timings

_RECENT_RUNS = 10


@dataclass
class HistoryFindings:
    """This holds what the history adds to a verdict, and notes for the user."""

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
) -> tuple[Verdict, HistoryFindings]:
    """Store the receipts in the history, and return the verdict with its new leaks marked.

    With ``refresh_timings``, also update the timings file. With ``find_recent_runs``, also look up
    the recent results of each flaky test.
    """
    findings = HistoryFindings()
    if not (receipts := to_record(receipts, verdict)):
        return verdict, findings
    if not refresh_timings and not can_write(settings.state_dir):
        warn(f"cannot write to {settings.state_dir}, so no history is kept. Set --dir=FOLDER.")
        return verdict, findings
    with open_history(settings.history_path) as history:
        history.add(receipts)
        looks_back = any(g.leaks or (find_recent_runs and g.flakes) for g in verdict.groups)
        if settings.store and looks_back:
            _pull_recent_runs(history, settings)
        history.prune(settings.history_runs)
        if not looks_back and not refresh_timings:
            return verdict, findings
        with following_moves(history, partial(moved_files, settings)):
            verdict = replace(verdict, groups=[_with_new_leaks(g, history) for g in verdict.groups])
            for each in verdict.groups:
                if find_recent_runs and each.flakes:
                    keys = [flake.key for flake in each.flakes]
                    findings.recent_runs[each.group] = recent_runs(history, each.group.config, keys)
            if refresh_timings:
                findings.notes += _refresh_timings(history, settings_for, verdict)
    return verdict, findings


def _with_new_leaks(group: GroupVerdict, history: History) -> GroupVerdict:
    if not group.leaks:
        return group
    first = min((each.header for each in group.receipts), key=lambda header: header.started)
    return replace(
        group, new_leaks={each.key for each in group.leaks} - history.leaks_before(first)
    )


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
        elif not each.gives_timings:
            notes.append(
                f"Timings not taken from {name}: only complete runs of the normal mode count."
            )
        elif each.failures and each.group.num_shards > 1 and not header.origin.run:
            # Outside CI the re-run shares this checkout, and must get the same plan.
            notes.append(
                f"Timings not taken from {name} yet, so that you can re-run its failed shards."
            )
        else:
            usable.append(each)
            notes += _misplaced(each.receipts[0], settings_for(each.group.config))
    timed = [each.receipts for each in usable]
    notes += [
        f"{os.path.relpath(each.path)}: "
        f"{each.added:,} added, {each.changed:,} changed, {each.dropped:,} dropped."
        for each in update_timings(settings_for, timed, history.recent_seconds, warn)
    ]
    others = [each for each in verdict.groups if each.is_complete and not each.gives_timings]
    return notes + _refresh_artifacts(settings_for, usable + others)


def _refresh_artifacts(
    settings_for: Callable[[str], Settings], complete: Sequence[GroupVerdict]
) -> list[str]:
    """Update the features' files beside each config's timings, and return notes for the user."""
    notes = []
    for config in sorted({each.group.config for each in complete}):
        settings = settings_for(config)
        own = [each for each in complete if each.group.config == config]
        for artifact in ARTIFACTS:
            if not (groups := [each for each in own if artifact.takes(each)]):
                continue
            try:
                summary = artifact.update_file(
                    settings, groups, committed_tables(settings, lambda _: None)
                )
            except GpushardError as error:  # The verdict must still come out.
                warn(f"{error} The {artifact.title} is not updated.")
            else:
                notes.append(f"{os.path.relpath(artifact.path(settings))}: {summary}.")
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
