"""Tell from the store whether each failure is new, also fails on the default branch, or flakes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pytest_gpushard.command import warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.detection import Flake, find_flakes
from pytest_gpushard.flaky.ranking import short_commit
from pytest_gpushard.history.packing import stored_receipts
from pytest_gpushard.history.store import FindMoves
from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.merge.earlier_runs import Project
from pytest_gpushard.merge.verdict import GroupVerdict, Precedent, Verdict, essence, without_numbers
from pytest_gpushard.model import Attempt, Receipt
from pytest_gpushard.store.access import Store, open_store
from pytest_gpushard.store.index import StoredRun
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.support.text import plural

_RECENT_RUNS = 20
"""This many runs of the default branch are read at a time, and this many of others in all."""
_COMPARED = 100
"""Only this many characters of two messages are compared, since the store shortens them."""

_Pushes = Sequence[StoredRun]
"""These are the pushes of one CI run: one for each time that it was merged."""


@dataclass
class _Run:
    """This holds what one earlier CI run shows about the tests that have failed."""

    branch: str
    commit: str = ""
    attempts: defaultdict[str, list[Attempt]] = field(default_factory=lambda: defaultdict(list))
    """This maps a key to its attempts in order. A file has those of all its tests."""


def with_precedents(verdict: Verdict, project: Project) -> Verdict:
    """Add to each failure what the store's runs show about it. This changes no status."""
    if not project.settings.store or not any(each.causes for each in verdict.groups):
        return verdict
    try:
        with open_store(project.settings) as store, collector_paused():
            return verdict.checked(lambda group: _explained(group, store, project.moves))
    except GpushardError as error:
        warn(f"{error} The failures are not compared with earlier runs.")
        return verdict


def _explained(group: GroupVerdict, store: Store, find_moves: FindMoves) -> GroupVerdict:
    if not group.causes:
        return group
    failures = [each for cause in group.causes for each in cause.failures]
    keys = {each.attempt.key for each in failures}
    of_default, of_others = _earlier_runs(group, store.index.runs)
    read = partial(_read, store, group, keys, find_moves)
    default: list[_Run] = []
    for start in range(0, len(of_default), _RECENT_RUNS):
        default += read(of_default[start : start + _RECENT_RUNS])
        # Older runs matter only to a test that has failed in all that were read.
        if not any(_has_only_failed(_results(default, key)) for key in keys):
            break
    recent = [*default[:_RECENT_RUNS], *read(of_others[:_RECENT_RUNS])]
    if not default:
        warn(
            f"the store has no earlier run of {group.group.describe()} on the default branch, so "
            "no failure is marked as new. Run `gpushard merge --push` on that branch."
        )
    precedents = {}
    for each in failures:
        if each.is_file:
            found = _of_file(each.attempt.key, default)
        else:
            found = _of_test(each.attempt, default, recent)
        if found:
            precedents[each.attempt.key] = found
    return replace(group, precedents=precedents)


def _earlier_runs(
    group: GroupVerdict, stored: Sequence[StoredRun]
) -> tuple[list[_Pushes], list[_Pushes]]:
    """Return the runs of the default branch and those of other branches, the newest first."""
    headers = [each.header for each in group.table.receipts]
    origin, ids = headers[-1].origin, {each.id for each in headers}
    runs: defaultdict[str, list[StoredRun]] = defaultdict(list)
    for push in stored:  # A late re-run of an old commit keeps the place of its first attempt.
        if (push.config, push.mode) == (group.group.config, group.group.mode):
            runs[push.run or push.file].append(push)
    default: list[_Pushes] = []
    others: list[_Pushes] = []
    for name, pushes in reversed(runs.items()):
        pushed = (token.rpartition(":")[0] for push in pushes for token in push.receipts)
        is_default = all(push.is_default_branch for push in pushes)
        if name == origin.run or not ids.isdisjoint(pushed):
            if is_default:  # This run is the default branch's own, so later ones explain nothing.
                default.clear()
        elif is_default:
            default.append(pushes)
        elif pushes[0].branch != origin.branch:  # A flake that this branch added is not known.
            others.append(pushes)
    return default, others


def _read(
    store: Store,
    group: GroupVerdict,
    keys: set[str],
    find_moves: FindMoves,
    runs: Sequence[_Pushes],
) -> Iterator[_Run]:
    """Yield each run that had the group's tags, with the attempts of these tests and files."""
    contents = stored_receipts(store, [push for pushes in runs for push in pushes])
    for pushes in runs:
        receipts: list[Receipt] = [each for _ in pushes for each in next(contents)]
        receipts = [each for each in receipts if each.header.group.tags == group.group.tags]
        if not receipts:
            continue
        run = _Run(pushes[0].branch, receipts[0].header.origin.commit)
        receipts.sort(key=lambda each: each.header.started)
        attempts = [(*split_key(each.key), each) for r in receipts for each in r.attempts]
        moves = find_moves({file for file, _, _ in attempts})
        for then, name, attempt in attempts:
            file = moves.get(then, then)
            for key in keys.intersection((join_key(file, name), file)):
                run.attempts[key].append(attempt)
        yield run


def _results(runs: Sequence[_Run], key: str) -> list[tuple[_Run, Attempt]]:
    """Return a test's last verdict in each run that has one."""
    finals = ((run, [each for each in run.attempts.get(key, ()) if each.final]) for run in runs)
    return [(run, attempts[-1]) for run, attempts in finals if attempts]


def _has_only_failed(results: Sequence[tuple[_Run, Attempt]]) -> bool:
    return bool(results) and all(attempt.failed for _, attempt in results)


def _of_test(failure: Attempt, default: Sequence[_Run], recent: Sequence[_Run]) -> Precedent | None:
    results = _results(default, failure.key)
    branch = default[0].branch if default else ""
    name = branch or "the default branch"
    if results and results[0][1].failed:
        streak = next((n for n, (_, each) in enumerate(results) if not each.failed), len(results))
        commit = results[streak - 1][0].commit
        text = f"also fails on {name}"
        if commit:
            since = "since at least" if streak == len(results) else "since"
            text += f" {since} {short_commit(commit)}"
        return Precedent("also-fails", text + _unlike(failure, [results[0][1]]), branch, commit)
    commit = results[0][0].commit if results else ""
    if flakes := _flakes(recent, failure.key):
        text = f"known flake: it both failed and passed on {plural(len(flakes), 'recent commit')}"
        text += _unlike(failure, [each.first_failure for each in flakes])
        return Precedent("known-flake", text, branch, commit)
    if results:
        return Precedent(
            "new", f"new: {results[0][1].outcome} on {name}{_at(commit)}", branch, commit
        )
    if default:
        return Precedent("new", f"new: no recent run of {name} has this test", branch)
    return None


def _of_file(path: str, default: Sequence[_Run]) -> Precedent | None:
    # The store does not keep collection errors, so only a test that ran shows anything.
    if not default or path not in default[0].attempts:
        return None
    branch, commit = default[0].branch, default[0].commit
    text = f"new: collected on {branch or 'the default branch'}{_at(commit)}"
    return Precedent("new", text, branch, commit)


def _flakes(runs: Sequence[_Run], key: str) -> list[Flake]:
    """Return a flake for each commit on which the test both failed and passed."""
    by_code: defaultdict[str | int, list[Attempt]] = defaultdict(list)
    for number, run in enumerate(runs):
        by_code[run.commit or number] += run.attempts.get(key, ())
    return [flake for attempts in by_code.values() for flake in find_flakes(attempts)]


def _unlike(failure: Attempt, earlier: Sequence[Attempt]) -> str:
    """Return a warning if none of the earlier failures had this one's error, or else ""."""
    for reduce, warning in ((without_numbers, "another error"), (essence, "other numbers")):
        starts = tuple(reduce(each.message)[:_COMPARED] for each in earlier)
        if not reduce(failure.message).startswith(starts):
            return f", with {warning}"
    return ""


def _at(commit: str) -> str:
    return f" at {short_commit(commit)}" if commit else ""
