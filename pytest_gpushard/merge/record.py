"""Keep a merge's run for later ones: in the history, the timings, the baselines and the store."""

import html
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_gpushard import walltime
from pytest_gpushard.benchmarks.baselines import new_baselines, update_baselines
from pytest_gpushard.command import warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.ranking import RunResult, recent_runs
from pytest_gpushard.github.actions import annotation, read_event, write_summary
from pytest_gpushard.github.branches import is_default_branch
from pytest_gpushard.history.packing import pack_receipts, pull_runs, receipt_token, stored_receipts
from pytest_gpushard.history.store import History, following_moves, open_history
from pytest_gpushard.keys import split_key
from pytest_gpushard.merge.earlier_runs import Project
from pytest_gpushard.merge.features import ARTIFACTS
from pytest_gpushard.merge.verdict import GroupVerdict, Verdict
from pytest_gpushard.model import Attempt, Group, Receipt, Shard, is_possible
from pytest_gpushard.modes import mode_named
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Addition, Store, open_store, store_name
from pytest_gpushard.store.index import StoredRun
from pytest_gpushard.support.ci_env import commit_time
from pytest_gpushard.support.files import can_write, lookup
from pytest_gpushard.support.secrets import Secrets
from pytest_gpushard.support.text import one_line, plural
from pytest_gpushard.timings import native
from pytest_gpushard.timings.moves import follow_all_moves
from pytest_gpushard.timings.update import (
    committed_tables,
    refreshed_tables,
    target_path,
    update_timings,
)

_RECENT_RUNS = 10

_MAX_FAILED_FILES = 50
_SAMPLES = 5
"""A test's time is the median of this many runs."""


@dataclass
class HistoryFindings:
    """This holds what the history adds to a verdict, and notes for the user."""

    recent_runs: dict[Group, dict[str, list[RunResult]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def record_history(
    project: Project,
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
    settings, findings = project.settings, HistoryFindings()
    if not (receipts := _to_record(receipts, verdict)):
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
        if not looks_back and not refresh_timings:  # Spare git the question of moved files.
            return verdict, findings
        with following_moves(history, project.moves):
            verdict = verdict.checked(lambda group: _with_new_leaks(group, history))
            for each in verdict.groups:
                if find_recent_runs and each.flakes:
                    keys = [flake.key for flake in each.flakes]
                    findings.recent_runs[each.group] = recent_runs(history, each.group.config, keys)
            if refresh_timings:
                findings.notes += _refresh_timings(history, project.settings_for, verdict)
    return verdict, findings


def _to_record(receipts: Sequence[Receipt], verdict: Verdict) -> list[Receipt]:
    """Return the receipts as the history and the store keep them."""
    # The verdict's copies have the tags that tell a job's commands apart.
    judged = {r.header.id: r for each in verdict.groups for r in each.table.receipts}
    return [judged.get(each.header.id, each) for each in receipts if not each.header.starting]


def _with_new_leaks(group: GroupVerdict, history: History) -> GroupVerdict:
    if not group.leaks:
        return group
    first = min((each.header for each in group.shards), key=lambda header: header.started)
    return replace(
        group, new_leaks={each.key for each in group.leaks} - history.leaks_before(first)
    )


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
        name, header = each.group.describe(), each.shards[0].header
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
            notes += _misplaced(each.shards[0].receipt, settings_for(each.group.config))
    timed = [each.shards for each in usable]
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


def record_baselines(settings_for: Callable[[str], Settings], verdict: Verdict) -> list[str]:
    """Save the benchmark results as each config's baselines, and return notes for the user."""
    by_config: defaultdict[str, list[Attempt]] = defaultdict(list)
    for each in verdict.groups:
        if each.group.mode_rules.gives_timings:
            by_config[each.group.config] += (a for shard in each.shards for a in shard.attempts)
    notes = []
    for config, attempts in by_config.items():
        if fresh := new_baselines(attempts):
            path = update_baselines(settings_for(config), fresh)
            notes.append(f"{os.path.relpath(path)}: {plural(len(fresh), 'baseline')} written.")
    return notes or [
        "No baseline written: no run of the normal mode measured anything with gpu_benchmark."
    ]


def push_run(project: Project, receipts: Sequence[Receipt], verdict: Verdict) -> str:
    """Push the receipts of the run that was verified, and return one line for the user.

    A push that fails is a warning, since it says nothing about the tests.
    """
    try:
        return _push(project, receipts, verdict)
    except GpushardError as error:
        line = one_line(f"Not pushed: {error}")
    warn("this run was not added to the store, so its timings and history are not kept.")
    write_summary(os.environ, f"> [!WARNING]\n> <code>{html.escape(line)}</code>\n\n", warn)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        sys.stderr.write(annotation("warning", line, title="gpushard") + "\n")
    return line


def _push(project: Project, receipts: Sequence[Receipt], verdict: Verdict) -> str:
    settings = project.settings
    name = store_name(settings)
    if is_read_only(os.environ):
        return f"Not pushed to the store {name}: a pull request from a fork may only read it."
    set_aside = {each.header.id for each in verdict.set_aside}
    unique = {each.header.id: each for each in _to_record(receipts, verdict)}
    if not (receipts := [each for id, each in unique.items() if id not in set_aside]):
        return f"Not pushed to the store {name}: there is no receipt."
    branches = {each.header.origin.branch for each in receipts}
    on_default = all(is_default_branch(each, settings.root, os.environ) for each in branches)
    keep = settings.history_runs
    if not on_default:  # A pull request may have lowered the setting.
        keep = max(keep, Settings(settings.root).history_runs)
    complete = [each for each in verdict.groups if each.is_complete and on_default]
    made = commit_time(settings.root, os.environ) or 0.0
    with open_store(settings) as store:

        def prepare() -> Addition:
            stored = {token for run in store.index.runs for token in run.receipts}
            new = [each for each in receipts if receipt_token(each) not in stored]
            addition = Addition(_runs(new, on_default), commit_time=made)
            if new and complete:
                addition = _with_next_versions(addition, store, project, complete)
            return _masked(addition)

        added = store.add(prepare, keep)
    if added is None:
        return f"The store {name} has this run already, or only newer ones."
    line = f"Pushed {plural(sum(len(run.receipts) for run, _ in added.runs), 'receipt')} to {name}"
    line += "".join(f", with a new {a.title}" for a in ARTIFACTS if a.name in added.artifacts)
    if added.timings:
        return f"{line}, with new timings for the commits made from now on."
    if not on_default:
        return f"{line}. Timings come only from the default branch."
    if any(each.gives_timings for each in complete):
        return f"{line}."
    return f"{line}. Timings come only from complete, normal runs."


def _masked(addition: Addition) -> Addition:
    """Mask this job's secrets in the test ids, which a shard may not have known as secrets."""
    mask = Secrets(os.environ).mask_ids_in_json
    return addition._replace(
        runs=[(run, mask(data)) for run, data in addition.runs],
        timings=addition.timings and mask(addition.timings),
        artifacts={name: mask(data) for name, data in addition.artifacts.items()},
    )


def _runs(receipts: Sequence[Receipt], on_default: bool) -> list[tuple[StoredRun, bytes]]:
    by_series = defaultdict(list)
    for receipt in receipts:
        by_series[receipt.header.group.config, receipt.header.group.mode].append(receipt)
    runs = []
    for (config, mode), own in by_series.items():
        failed = Counter(
            split_key(each.key)[0] for r in own for each in r.attempts if each.fails_the_job
        )
        run = StoredRun(
            config,
            mode,
            # A run that is dated in the future would stay the newest.
            min(walltime.now(), *(receipt.header.started for receipt in own)),
            tuple(map(receipt_token, own)),
            own[-1].header.origin.run,
            own[-1].header.origin.branch,
            on_default,
            tuple(file for file, _ in failed.most_common(_MAX_FAILED_FILES)),
        )
        runs.append((run, pack_receipts(own)))
    return runs


def _with_next_versions(
    addition: Addition, store: Store, project: Project, complete: Sequence[GroupVerdict]
) -> Addition:
    """Add the store's timings and artifacts with these groups recorded, if that changes them."""
    settings, index, now = project.settings, store.index, walltime.now()
    if index.timings and index.has_later_timings(addition.commit_time, now):
        # A late run of an old commit would drop the tests added since. A nightly check drops none.
        complete = [each for each in complete if not each.gives_timings]
    timed = [each.shards for each in complete if each.gives_timings]
    wanted = {each: groups for each in ARTIFACTS if (groups := list(filter(each.takes, complete)))}
    takes_timings = bool(timed) and index.takes_timings(now)
    if not takes_timings and not wanted:
        return addition
    old = project.stored_timings(store) if index.timings else committed_tables(settings, warn)
    tables = follow_all_moves(settings.root, old)
    tables = refreshed_tables(tables, timed, lambda config: _samples(store, config, timed), warn)
    if takes_timings and (tables != old or not index.timings):
        addition = addition._replace(timings=native.render(tables).encode())
    artifacts = {}
    for artifact, groups in wanted.items():
        kept = artifact.in_store(store)
        data = artifact.refresh(kept, groups, tables).data
        if not (kept and kept.is_same_as(data)):
            artifacts[artifact.name] = data
    versions = {each.name: each.stored_versions for each in wanted}
    return addition._replace(artifacts=artifacts, artifact_versions=versions)


def _samples(
    store: Store, config: str, groups: Sequence[Sequence[Shard]]
) -> Mapping[str, Sequence[float]]:
    """Return each test's own seconds in this run, and in the last runs of the default branch."""
    own = [each for group in groups for each in group if each.header.group.config == config]
    tokens = {receipt_token(run) for shard in own for run in shard.runs}
    runs = [
        run
        for run in reversed(store.index.runs)
        if run.config == config
        and run.is_default_branch
        and mode_named(run.mode).gives_timings
        and tokens.isdisjoint(run.receipts)
    ]
    samples = defaultdict(list)
    earlier = [
        each for receipts in stored_receipts(store, runs[: _SAMPLES - 1]) for each in receipts
    ]
    for attempts in (*(shard.finals for shard in own), *(each.attempts for each in earlier)):
        for attempt in attempts:
            if attempt.is_plain_pass and is_possible(attempt.own_seconds):
                samples[attempt.key].append(attempt.own_seconds)
    return samples


def is_read_only(environ: Mapping[str, str]) -> bool:
    """Return whether this job tests a fork's pull request, or Dependabot's. Neither may write."""
    request = lookup(read_event(environ), "pull_request")
    source, target = (lookup(request, side, "repo", "full_name") for side in ("head", "base"))
    projects = [environ.get(f"CI_MERGE_REQUEST_{side}PROJECT_ID") for side in ("SOURCE_", "")]
    is_dependabot = environ.get("GITHUB_ACTOR") == "dependabot[bot]"
    return bool(source != target or projects[0] != projects[1] or is_dependabot)
