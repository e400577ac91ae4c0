"""List every test's outcome as compact data, which the page's script searches."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpushard.merge.reports.html.findings import NamedGroups
from pytest_gpushard.merge.reports.html.job_attempts import job_attempts
from pytest_gpushard.merge.verify import GroupVerdict
from pytest_gpushard.merge.verify.groups import order_of
from pytest_gpushard.model import Attempt, Receipt
from pytest_gpushard.support.text import without_escapes

NOT_RUN = "not run"
REUSED = "reused"
RAN_AGAIN = "ran again"

_UNRUN_BY_OWNER = ("missing-shard", "incomplete-shard", "not-run")
"""In problems of these kinds, the shards named should have run the tests listed."""
_UNRUN_WITHOUT_OWNER = ("other-plan", "lost-tests", "lost-files")


class Row(NamedTuple):
    """A row describes one test. page.js reads the fields by position."""

    key: str
    """This is the test's key, or a file's path if no shard collected the file."""
    outcome: str
    group: int
    """This is the index of the test's group among the run's groups."""
    shard: int
    """The shard is 0 if it is unknown."""
    seconds: float = 0.0
    """This is the time of all tries together, in every attempt of the job."""
    tries: int = 0
    message: str = ""
    origin: str = ""
    """If the job ran again, this says where the result is from: ``reused from attempt 1``."""


class _Total(NamedTuple):
    """This sums up the tries of one test."""

    seconds: float = 0.0
    tries: int = 0
    jobs: tuple[str, ...] = ()
    """These name the attempts that ran the test, oldest first."""


_TestId = tuple[int, str, int]
"""This holds a shard, a key, and how many tests before it had that key."""


def search_rows(groups: NamedGroups) -> list[Row]:
    """Return a row for each test, the slowest first and those that did not run last."""
    rows: list[Row] = []
    for group_index, (_, group) in enumerate(groups):
        rows += [*_finished(group_index, group), *_unrun(group_index, group)]
    return sorted(rows, key=lambda row: (row.outcome == NOT_RUN, -row.seconds))


def _finished(group_index: int, group: GroupVerdict) -> Iterator[Row]:
    flaky = {flake.key: flake.first_failure.message for flake in group.flakes}
    is_queued = any(each.header.queued for each in group.receipts)
    totals = _totals(group, is_queued)
    for receipt in group.receipts:
        shard, reused = receipt.header.shard, set(receipt.reused)
        for test, final in _identified(receipt, is_queued):
            if not final.final:
                continue
            outcome: str = final.outcome
            message = final.message
            if outcome == "passed" and final.key in flaky:
                outcome, message = "flaky", flaky[final.key]
            message = message and without_escapes(message)
            # Of two tests with one key, a resumed run may have reused the first and run the second.
            total = totals.get(test) or _Total(final.elapsed, 1, ("",))
            seconds, origin = round(total.seconds, 3), _origin(total.jobs, final.key in reused)
            yield Row(final.key, outcome, group_index, shard, seconds, total.tries, message, origin)


def _origin(jobs: tuple[str, ...], is_reused: bool) -> str:
    if is_reused:
        return f"{REUSED} from {jobs[-1]}" if jobs[-1] else REUSED
    if jobs[-1] and len(jobs) > 1:
        return f"{RAN_AGAIN} in {jobs[-1]}"
    return ""


def _totals(group: GroupVerdict, is_queued: bool) -> dict[_TestId, _Total]:
    """Add up each test's tries over all attempts of its job."""
    totals: dict[_TestId, _Total] = {}
    nothing = _Total()
    for job in sorted(job_attempts(group), key=lambda each: order_of(each.receipt)):
        for test, each in _identified(job.receipt, is_queued):
            seconds, tries, jobs = totals.get(test, nothing)
            if job.name not in jobs:
                jobs += (job.name,)
            totals[test] = _Total(seconds + each.elapsed, tries + 1, jobs)
    return totals


def _identified(receipt: Receipt, is_queued: bool) -> Iterator[tuple[_TestId, Attempt]]:
    """Yield each try with the id of its test."""
    # A queue may give a test to another shard the next time.
    shard = 0 if is_queued else receipt.header.shard
    finished: Counter[str] = Counter()
    for each in receipt.attempts:
        yield (shard, each.key, finished[each.key]), each
        finished[each.key] += each.final


def _unrun(group_index: int, group: GroupVerdict) -> Iterator[Row]:
    """Return a row for each test that a problem lists and that has no outcome."""
    shards: dict[str, int] = {}
    for problem in group.problems:
        if problem.kind in _UNRUN_BY_OWNER and len(problem.shards) == 1:
            shards |= dict.fromkeys(problem.tests, problem.shards[0])
        elif problem.kind in _UNRUN_BY_OWNER + _UNRUN_WITHOUT_OWNER:
            shards = dict.fromkeys(problem.tests, 0) | shards
    if shards:
        # A problem may also list tests that did run, such as those that ran twice.
        for attempt in group.finals:
            shards.pop(attempt.key, None)
    return (Row(key, NOT_RUN, group_index, shard) for key, shard in shards.items())
