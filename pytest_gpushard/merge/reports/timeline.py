"""Lay out what each worker of each shard did, in seconds since its shard began.

On the page, an *attempt* is always one run of a job, and a *try* is one run of a test.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_gpushard.keys import split_key
from pytest_gpushard.merge.verdict import GroupVerdict
from pytest_gpushard.model import Attempt, Receipt
from pytest_gpushard.support.text import duration, plural
from pytest_gpushard.time_spent.workers import Seconds, TimesRow, possible_attempts, worker_rows

_MOST_ROWS_A_SHARD = 64
_KINDS = ("parallel", "serial", "regression", "retry", "failed")
"""Bars are drawn in this order, so that nothing hides a failure."""
_MOST_COLUMNS = 250
_TICK_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600)
_MOST_TICKS = 8


class JobAttempt(NamedTuple):
    """Holds one run of a shard, with only the tests that it ran itself."""

    receipt: Receipt
    name: str
    """Such as ``attempt 2``. It is empty if the shard ran only once."""
    is_latest: bool


def attempts_by_shard(group: GroupVerdict) -> list[list[JobAttempt]]:
    """Return the attempts of each shard, oldest first."""
    by_shard = defaultdict(list)
    for receipt in group.table.receipts:
        by_shard[receipt.header.shard].append(receipt)
    return [_numbered(by_shard[shard]) for shard in sorted(by_shard)]


def job_attempts(group: GroupVerdict) -> list[JobAttempt]:
    """Return the attempts of all shards, in the order of the shards."""
    return [each for attempts in attempts_by_shard(group) for each in attempts]


def _numbered(receipts: list[Receipt]) -> list[JobAttempt]:
    if len(receipts) == 1:
        return [JobAttempt(receipts[0], "", is_latest=True)]
    attempts, number = [], 0
    for receipt in receipts:
        # Keep the CI system's number. Local runs and some systems call every attempt the first.
        number = max(number + 1, receipt.header.origin.attempt)
        attempts.append(JobAttempt(receipt, f"attempt {number}", receipt is receipts[-1]))
    return attempts


class ShardTimes(NamedTuple):
    """Holds the rows of one receipt. Its ``total`` is their sum."""

    total: TimesRow
    rows: Sequence[TimesRow]
    attempt: str
    """Names the job's attempt, if the shard had several."""


def worker_times(group: GroupVerdict, most_rows: int) -> list[ShardTimes]:
    """Return the times of each receipt that describes workers, in about ``most_rows`` rows."""
    attempts = job_attempts(group)
    limit = min(most_rows // max(len(attempts), 1), _MOST_ROWS_A_SHARD)
    return [
        ShardTimes(_sum(f"Shard {receipt.header.shard}", rows), _shorten(rows, limit), name)
        for receipt, name, _ in attempts
        if (rows := worker_rows(receipt))
    ]


def _shorten(rows: Sequence[TimesRow], limit: int) -> Sequence[TimesRow]:
    """Return at most ``limit`` rows, the last of which sums up the shortest lives."""
    if len(rows) <= limit:
        return rows
    if limit < 2:
        return []
    longest_first = sorted(range(len(rows)), key=lambda index: -sum(rows[index].seconds))
    kept = [rows[index] for index in sorted(longest_first[: limit - 1])]
    rest = [rows[index] for index in longest_first[limit - 1 :]]
    return [*kept, _sum(plural(len(rest), "other"), rest)]


def _sum(name: str, rows: Sequence[TimesRow]) -> TimesRow:
    return TimesRow(
        name,
        launched=min(row.launched for row in rows),
        seconds=Seconds(*map(sum, zip(*(row.seconds for row in rows), strict=True))),
        forked=sum(row.forked for row in rows),
        workers=len(rows),
    )


@dataclass(frozen=True)
class Bar:
    """A bar shows one try of a test, or several short ones that started close together."""

    kind: str
    start: float
    seconds: float
    title: str = ""
    label: str = ""
    """This is the test's name, which is written on the bar if the bar is wide enough."""


@dataclass(frozen=True)
class Lane:
    """A lane holds the bars of one worker."""

    worker: str
    life: Sequence[Bar]
    """These lie behind the bars, from the worker's launch to its exit."""
    bars: Sequence[Bar]
    busy: float
    loss: Bar | None
    """This marks when and why the worker was lost, if it was."""


@dataclass(frozen=True)
class Job:
    """A job holds the lanes of one receipt."""

    shard: int
    attempt: str
    note: str
    tests: int
    reused: int
    seconds: float
    expected: float | None
    idle: float
    retries: int
    lanes: Sequence[Lane]
    is_latest: bool

    @property
    def restarts(self) -> int:
        """Return how many workers were lost."""
        return sum(lane.loss is not None for lane in self.lanes)


@dataclass(frozen=True)
class Timeline:
    """A timeline holds the jobs of one group, on one time axis."""

    seconds: float
    ticks: Sequence[tuple[float, str]]
    jobs: Sequence[Job]
    missing: Sequence[int]
    """These shards left no receipt."""


def timeline_of(group: GroupVerdict, most_bars: int) -> Timeline:
    """Return a group's timeline, with at most about ``most_bars`` bars of each colour."""
    attempts = job_attempts(group)
    receipts = [each.receipt for each in attempts]
    seconds = max([0.1, *(max(each.seconds, _expected(each) or 0) for each in receipts)])
    lanes = sum(len({attempt.worker for attempt in each.attempts}) for each in receipts)
    column = seconds / max(min(most_bars // max(lanes, 1), _MOST_COLUMNS), 1)
    jobs = [_job(each, column) for each in attempts]
    missing = {n for each in group.problems if each.kind == "missing-shard" for n in each.shards}
    return Timeline(seconds, _ticks(seconds), jobs, sorted(missing))


def idle_seconds(receipt: Receipt) -> float:
    """Return the time in which no test ran: start-up, collection, phase changes and restarts."""
    covered, reached = 0.0, receipt.header.started
    for each in _in_order(receipt):
        end = each.started + each.elapsed
        covered += max(end - max(each.started, reached), 0)
        reached = max(reached, end)
    return max(receipt.seconds - covered, 0)


def _in_order(receipt: Receipt) -> list[Attempt]:
    return sorted(possible_attempts(receipt), key=lambda each: each.started)


def _expected(receipt: Receipt) -> float | None:
    return receipt.plan.expected_seconds if receipt.plan else None


def _job(job: JobAttempt, column: float) -> Job:
    receipt = job.receipt
    by_worker = defaultdict(list)
    for attempt in _in_order(receipt):
        by_worker[attempt.worker].append(attempt)
    workers = sorted(by_worker, key=lambda name: (len(name), name))  # gw2 before gw10
    stopped = receipt.closing.reason if receipt.closing else "never finished"
    times = {row.name: row for row in worker_rows(receipt)}
    return Job(
        shard=receipt.header.shard,
        attempt=job.name,
        note="" if stopped == "finished" else stopped,
        tests=sum(each.final for each in receipt.attempts),
        reused=len(receipt.reused),
        seconds=receipt.seconds,
        expected=_expected(receipt),
        idle=idle_seconds(receipt),
        retries=sum(each.number > 1 for each in receipt.attempts),
        lanes=[_lane(by_worker[name], times.get(name), receipt, column) for name in workers],
        is_latest=job.is_latest,
    )


def _lane(
    attempts: Sequence[Attempt], times: TimesRow | None, receipt: Receipt, column: float
) -> Lane:
    """Return one worker's lane. Attempts of one kind that start within one column share a bar."""
    shard_start = receipt.header.started
    cells = defaultdict(list)
    for each in attempts:
        cells[_KINDS.index(_kind(each)), (each.started - shard_start) // column].append(each)
    last, loss = attempts[-1], None
    if last.worker and last.has_lost_its_process:
        end = last.started + last.elapsed - shard_start
        loss = Bar("restart", end, 0, f"{last.worker} was lost ({last.cause}) at {last.key}")
    bars = [_bar(cells[cell], shard_start) for cell in sorted(cells)]
    if times:
        life = _life(times)
    else:
        # The main process has no record, nor has a worker that was alive when its shard was killed.
        start = attempts[0].started - shard_start if last.worker else 0
        life = [Bar("idle", start, (loss.start if loss else receipt.seconds) - start)]
    return Lane(last.worker or "main", life, bars, sum(each.elapsed for each in attempts), loss)


def _life(times: TimesRow) -> list[Bar]:
    """Return a worker's life in the parts of the workers' table. Its tests cover the last part."""
    startup, imports, tests, idle = times.seconds
    return [
        Bar("startup", times.launched, startup),
        Bar("imports", times.launched + startup, imports),
        Bar("idle", times.launched + startup + imports, tests + idle),
    ]


def _kind(attempt: Attempt) -> str:
    if attempt.failed:
        return "failed" if attempt.final else "retry"
    return attempt.phase if attempt.phase in _KINDS else "serial"


def _bar(attempts: Sequence[Attempt], shard_start: float) -> Bar:
    first, last = attempts[0], attempts[-1]
    longest = max(attempts, key=lambda each: each.elapsed)
    title = f"{longest.key}: {longest.outcome} in {duration(longest.elapsed)}"
    if longest.cause:
        title += f" ({longest.cause})"
    if longest.number > 1:
        title += f", try {longest.number}"
    if len(attempts) > 1:
        title += f", and {plural(len(attempts) - 1, 'shorter run')}"
    seconds = last.started + last.elapsed - first.started
    label = split_key(longest.key)[1].removeprefix("test_")
    return Bar(_kind(first), first.started - shard_start, seconds, title, label)


def _ticks(seconds: float) -> list[tuple[float, str]]:
    """Return the time and the label of each tick on the axis."""
    least = seconds / _MOST_TICKS
    step = next((each for each in _TICK_STEPS if each >= least), least)
    if step >= 3600:
        unit, size = "h", 3600
    elif step >= 60:
        unit, size = "m", 60
    else:
        unit, size = "s", 1
    times = (number * step for number in range(_MOST_TICKS))
    # A label at the very end would be cut off.
    return [(time, f"{time / size:.3g}{unit}") for time in times if time < seconds * 0.96]
