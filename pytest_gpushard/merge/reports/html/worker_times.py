"""Split each worker's life into start-up, imports, tests and idle time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pytest_gpushard.merge.reports.html.job_attempts import job_attempts
from pytest_gpushard.merge.verify import GroupVerdict
from pytest_gpushard.model import Receipt, WorkerRecord, is_possible
from pytest_gpushard.support.text import plural

_MOST_ROWS_A_SHARD = 64


class Seconds(NamedTuple):
    """Holds the parts of a life, in the order of the report's columns."""

    startup: float
    imports: float
    tests: float
    idle: float


class TimesRow(NamedTuple):
    """Describes one worker, or the sum of several."""

    name: str
    launched: float
    """Seconds from the start of the shard until the first of these workers was asked for."""
    seconds: Seconds
    forked: int
    workers: int = 1
    phase: str = ""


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


def worker_rows(receipt: Receipt) -> list[TimesRow]:
    """Return a row for each worker, without those whose times are impossible."""
    if not receipt.workers:
        return []
    busy: dict[str, float] = defaultdict(float)
    for attempt in receipt.attempts:
        if is_possible(attempt.elapsed):
            busy[attempt.worker] += attempt.elapsed
    rows = []
    for worker in sorted(receipt.workers, key=lambda each: (len(each.name), each.name)):
        launched = max(worker.launched - receipt.header.started, 0)
        if is_possible(launched) and is_possible(worker.ended - worker.launched):
            seconds = _split(worker, busy[worker.name])
            rows.append(TimesRow(worker.name, launched, seconds, worker.forked, phase=worker.phase))
    return rows


def _split(worker: WorkerRecord, tests: float) -> Seconds:
    """Return the parts of a worker's life. One that never got ready spent it all on starting."""
    life = worker.ended - worker.launched
    starting = life
    if worker.ready is not None:
        starting = min(max(worker.ready - worker.launched, 0), life)
    imports = min(max(worker.import_seconds, 0), starting)
    return Seconds(starting - imports, imports, tests, max(life - starting - tests, 0))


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
