"""Check a verdict against what earlier merges recorded in the timings, history and store."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from pytest_gpushard.command import warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.history import open_history
from pytest_gpushard.history.packing import stored_receipts
from pytest_gpushard.history.store import FailedTry
from pytest_gpushard.merge.record import stored_tables
from pytest_gpushard.merge.verify import GroupVerdict, Problem, Status, Verdict
from pytest_gpushard.merge.verify.new_skips import has_skips, with_new_skips, with_unknown_skips
from pytest_gpushard.model import TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import open_store
from pytest_gpushard.support.files import can_write
from pytest_gpushard.support.text import plural
from pytest_gpushard.timings import load_table


def own_table(settings: Settings) -> TimingTable:
    """Return the timings of this very config, or an empty table if it has none."""
    if settings.timings is not None and not settings.timings.exists():
        return TimingTable()
    loaded = load_table(settings, lambda _: None)
    return loaded.table if loaded.config == settings.config else TimingTable()


def against_last_passes(
    verdict: Verdict, settings_for: Callable[[str], Settings], *, accept: bool
) -> Verdict:
    """Name each group's tests that passed in the last recorded run and now skip."""
    table_of = cache(lambda config: _newest_table(settings_for(config)))

    def judge(group: GroupVerdict) -> GroupVerdict:
        if not has_skips(group):
            return group
        try:
            table = table_of(group.group.config)
        except GpushardError as error:
            return with_unknown_skips(group, str(error), accept=accept)
        return with_new_skips(group, table, accept=accept)

    return replace(verdict, groups=[judge(group) for group in verdict.groups])


def _newest_table(settings: Settings) -> TimingTable:
    """Return a config's last recorded timings.

    Shards read those that are older than the commit. That would miss an install that breaks
    between two runs of one commit, and would not show that its skips have been accepted.
    """
    if settings.store and not settings.timings:
        with open_store(settings) as store:
            if store.index.timings:
                return stored_tables(store).get(settings.config, TimingTable())
    return own_table(settings)


def against_failed_tries(verdict: Verdict, settings: Settings) -> Verdict:
    """Fail each group with a new test that failed a try in an earlier attempt of its CI run.

    "Re-run all jobs" brings no receipts of earlier attempts, so only their merges' records tell.
    """
    groups = [each for each in verdict.groups if _may_follow_a_failed_try(each)]
    if not groups:
        return verdict
    run = groups[0].receipts[0].header.origin.run
    tries: list[FailedTry] = []
    try:
        tries += _in_history(settings, run)
        tries += _in_store(settings, run)
    except GpushardError as error:
        if not any(_is_re_run(each) and _has_new_tests(each) for each in groups):
            warn(f"{error} Earlier attempts of this CI run are not checked.")
        else:
            message = f"cannot tell whether a new test failed a try in an earlier attempt: {error}"
            problem = Problem("unknown-tries", message, "Merge again, or start a new CI run.")
            verdict = replace(verdict, problems=[*verdict.problems, problem])
    return replace(verdict, groups=[_with_failed_tries(each, tries) for each in verdict.groups])


def _may_follow_a_failed_try(group: GroupVerdict) -> bool:
    # Some CI systems count no attempts. In a re-run, newer timings may know the new tests.
    is_in_ci = bool(group.receipts and group.receipts[0].header.origin.run)
    return is_in_ci and (_is_re_run(group) or _has_new_tests(group))


def _is_re_run(group: GroupVerdict) -> bool:
    return any(receipt.header.origin.attempt > 1 for receipt in group.receipts)


def _has_new_tests(group: GroupVerdict) -> bool:
    return any(attempt.repeat for attempt in group.finals)


def _in_history(settings: Settings, run: str) -> list[FailedTry]:
    if not settings.history_path.is_file() or not can_write(settings.state_dir):
        return []
    with open_history(settings.history_path) as history:
        return history.failed_tries(run)


def _in_store(settings: Settings, run: str) -> list[FailedTry]:
    if not settings.store:
        return []
    with open_store(settings) as store:
        pushes = [each for each in store.index.runs if each.run == run]
        return [
            FailedTry(each.header.group.describe(), each.header.origin.commit, a.key, a.message)
            for receipts in stored_receipts(store, pushes)
            for each in receipts
            for a in each.attempts
            if a.is_failed_try
        ]


def _with_failed_tries(group: GroupVerdict, tries: Sequence[FailedTry]) -> GroupVerdict:
    name, commits = group.group.describe(), {each.header.origin.commit for each in group.receipts}
    failed = {t.key: t.message for t in tries if t.group == name and t.commit in commits}
    # Leave out the tests that are reported already, and those that a list now covers.
    for problem in group.problems:
        if problem.kind in ("failed-try", "failed-then-skipped"):
            failed = {key: text for key, text in failed.items() if key not in problem.tests}
    keys = [
        a.key for a in group.finals if a.key in failed and not (a.failed or a.excused or a.listed)
    ]
    if not keys:
        return group
    message = (
        f"{plural(len(keys), 'new test')} failed a try in an earlier attempt of this CI run. "
        f"The first failed with: {failed[keys[0]]}"
    )
    fix = "Under repeat-new, no pass makes up for that. Fix or quarantine them in a new commit."
    problem = Problem("failed-try", message, fix, (), tuple(keys), Status.FAILED)
    return group.with_problems(problem)
