"""Read the failures back, and tell the flaky ones from those of broken tests."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from pytest_gpushard.history.schema import LEAK_CHECK, StoredText

if TYPE_CHECKING:
    from sqlite_utils import Database


class Job(NamedTuple):
    """The columns of ``receipts`` that say where an attempt ran."""

    id: int
    started: float
    config: StoredText
    tags: StoredText
    mode: StoredText
    commit_id: StoredText
    run: StoredText
    branch: StoredText

    @property
    def code(self) -> Hashable:
        """Equal for jobs that are known to have run the same code in the same way."""
        if self.commit_id:
            return self.config, self.tags, "commit", self.commit_id
        return (self.config, self.tags, "run", self.run) if self.run else self.id


class FlakyFailures(NamedTuple):
    """One test's failures in one job, when it also passed on the same code."""

    job: Job
    test: int
    failures: int
    microseconds: int
    message: StoredText
    """Of the first of them."""


def read_jobs(database: "Database") -> list[Job]:
    """Oldest first. A leak check fails tests that are sound otherwise, so it is left out."""
    rows = database.execute(
        f"SELECT {', '.join(Job._fields)} FROM receipts WHERE mode != ? "
        "ORDER BY started, header_id",
        [LEAK_CHECK],
    )
    return list(map(Job._make, rows))


def flaky_failures(
    database: "Database", jobs: list[Job], since: float = float("-inf")
) -> Iterator[FlakyFailures]:
    """In the order of ``jobs``. A pass counts even when it is older than ``since``."""
    peers: dict[Hashable, list[str]] = defaultdict(list)
    for job in jobs:
        peers[job.code].append(str(job.id))
    for job in jobs:
        if job.started < since:
            continue
        # Most flakes pass in their own job, which spares the search of its peers. With min(),
        # SQLite takes the bare column `message` from the row that holds the minimum.
        rows = database.execute(
            f"""SELECT test, count(*), ifnull(sum(elapsed_us), 0), message, min(position)
            FROM attempts AS failure INDEXED BY failures
            WHERE receipt = :job AND outcome >= 4 AND NOT victim
            GROUP BY test HAVING EXISTS (
                SELECT 1 FROM attempts WHERE receipt = :job AND test = failure.test AND outcome = 0
            ) OR EXISTS (
                SELECT 1 FROM attempts WHERE receipt IN ({",".join(peers[job.code])})
                AND test = failure.test AND outcome = 0
            )""",
            {"job": job.id},
        )
        for test, failures, microseconds, message, _ in rows:
            yield FlakyFailures(job, test, failures, microseconds, message)
