"""Split each worker's life into start-up, imports, tests and idle time."""

from collections import defaultdict
from typing import NamedTuple

from pytest_gpushard.model import MAX_SECONDS, Attempt, Receipt, WorkerRecord, is_possible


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


def possible_attempts(receipt: Receipt) -> list[Attempt]:
    """Return the attempts, without those whose times are impossible."""
    began = receipt.header.started
    return [
        each
        for each in receipt.attempts
        if abs(each.started - began) <= MAX_SECONDS and is_possible(each.elapsed)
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
