"""Find the tests that passed in the last recorded run and now skip, as after a broken install."""

from dataclasses import replace

from pytest_gpushard.keys import function_of, is_under, join_key, split_key
from pytest_gpushard.merge.verify.problems import Problem, Status
from pytest_gpushard.merge.verify.verdict import GroupVerdict
from pytest_gpushard.model import Attempt, TimingTable
from pytest_gpushard.support.text import plural


def has_skips(verdict: GroupVerdict) -> bool:
    """Return whether a group skipped anything that is worth comparing with the timings."""
    if not verdict.is_whole_suite:
        return False
    return bool(_skips(verdict) or verdict.files_with("skipped"))


def with_new_skips(verdict: GroupVerdict, table: TimingTable, *, accept: bool) -> GroupVerdict:
    """Name the group's new skips. Unless accepted, they fail it if they outnumber the tests run.

    That problem also keeps the run out of the timings, so the skips cannot become the new normal.
    """
    reasons = _newly_skipped(verdict, table)
    verdict = replace(verdict, newly_skipped=reasons)
    if accept or not _are_most(len(reasons), verdict):
        return verdict
    message = (
        f"{plural(len(reasons), 'test')} passed in the last recorded run and now skipped, "
        f"while {_count_run(verdict):,} ran."
    )
    fix = (
        "Look for a broken install or device. If the skips are meant, give the merge "
        "--accept-skips, with --update-timings or --push to record them. A job that always skips "
        "more than others needs its own --gpushard-config."
    )
    problem = Problem("newly-skipped", message, fix, (), tuple(reasons), Status.FAILED)
    return verdict.with_problems(problem)


def with_unknown_skips(verdict: GroupVerdict, cause: str, *, accept: bool) -> GroupVerdict:
    """Say that the timings cannot be read. Fail the group if they might have failed it."""
    may_be_most = _are_most(len(_skips(verdict)), verdict) or (
        verdict.is_complete and bool(verdict.files_with("skipped"))
    )
    if accept or not may_be_most:
        limit = "that no test has begun to skip, since the timings cannot be read."
        return verdict.with_unproved(limit)
    message = f"cannot tell whether most tests have begun to skip: {cause}"
    problem = Problem("unknown-skips", message, "Merge again, or give the merge --accept-skips.")
    return verdict.with_problems(problem)


def _newly_skipped(verdict: GroupVerdict, table: TimingTable) -> dict[str, str]:
    """Return the reason for each new skip, by the test's key."""
    reasons = {}
    for attempt in _skips(verdict):
        path, name = split_key(attempt.key)
        if path in table.files and name in table.files[path].passed:
            reasons[attempt.key] = attempt.message
    selection, skipped = verdict.group.selection, verdict.files_with("skipped")
    # Nothing shows which of the tests that are gone another filter would select.
    if selection.filters == table.filters:
        collected = {attempt.key for attempt in verdict.finals}
        # With no device to make its cases from, a function has one case, which skips.
        ran = {function_of(each.key) for each in verdict.finals if each.outcome != "skipped"}
        emptied = {f: a.message for a in _skips(verdict) if (f := function_of(a.key)) not in ran}
        for path in {split_key(function)[0] for function in emptied} & table.files.keys():
            gone = {join_key(path, name) for name in table.files[path].passed} - collected
            reasons |= {key: emptied[f] for key in gone if (f := function_of(key)) in emptied}
        for file in skipped:
            # A conftest can skip its whole folder.
            paths = [file.path] if file.path in table.files else table.files
            for path in (p for p in paths if is_under(p, file.path) and selection.covers(p)):
                keys = {join_key(path, name) for name in table.files[path].passed} - collected
                reasons |= dict.fromkeys(keys, file.message)
    return dict(sorted(reasons.items()))


def _skips(verdict: GroupVerdict) -> list[Attempt]:
    """Return the skips that no disabled list asked for."""
    return [each for each in verdict.finals if each.outcome == "skipped" and not each.listed]


def _count_run(verdict: GroupVerdict) -> int:
    return sum(each.outcome != "skipped" for each in verdict.finals)


def _are_most(skips: int, verdict: GroupVerdict) -> bool:
    # An incomplete group fails anyway, and its missing tests may have run.
    return verdict.is_complete and skips > _count_run(verdict)
