"""Read failures from the history, and tell flaky tests from broken ones."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pytest_gpushard.history.schema import (
    COUNTS_FLAKES,
    MAY_BE_FLAKE,
    PASSED,
    StoredText,
    pack_text,
    unpack_text,
)
from pytest_gpushard.model import Explanation

if TYPE_CHECKING:
    from sqlite_utils import Database


class Job(NamedTuple):
    """Holds the columns of ``receipts`` that say where an attempt ran."""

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
        """Return a value that is equal for jobs known to have run the same code the same way."""
        if self.commit_id:
            return self.config, self.tags, "commit", self.commit_id
        if self.run:
            return self.config, self.tags, "run", self.run
        return self.id


class Failures(NamedTuple):
    """Sums up one test's failures in one job."""

    job: Job
    test: int
    failures: int
    microseconds: int
    message: StoredText
    """The message of the first failure."""
    in_fresh: int
    """How many were in a fresh process. A history of version 1 did not record the process."""
    in_used: int
    """How many were in a process that had run another test."""
    passed_fresh: bool = False
    """Whether the test passed in a fresh process, in any job that ran the same code."""


def read_jobs(database: "Database", config: str | None = None) -> list[Job]:
    """Return the jobs, oldest first. Leak checks are left out: they fail tests that work."""
    rows = database.execute(
        f"SELECT {', '.join(Job._fields)} FROM receipts "
        f"WHERE {COUNTS_FLAKES} AND config = ifnull(?, config) ORDER BY started, header_id",
        [None if config is None else pack_text(config)],
    )
    return list(map(Job._make, rows))


def flaky_failures(database: "Database", jobs: list[Job]) -> list[Failures]:
    """Return the failures of tests that also passed on the same code, oldest first."""
    peers: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        peers[job.code].append(job)
    flaky: list[Failures] = []
    for same_code in peers.values():
        failures = [each for job in same_code for each in _failures_in(database, job)]
        passed = _passed_in(database, same_code, {each.test for each in failures})
        flaky += (
            each._replace(passed_fresh=passed[each.test])
            for each in failures
            if each.test in passed
        )
    return sorted(flaky, key=lambda each: each.job.started)


def is_likely_polluted(failures: Sequence[Failures], explanation: Explanation | None) -> bool:
    """Return whether other tests seem to cause one test's failures on one config.

    A test that fails at random can look so by chance. So what a search has found comes first.
    """
    if explanation:
        return explanation.cause == "polluted"
    needs_other_tests = any(each.in_used and each.passed_fresh for each in failures)
    return needs_other_tests and not any(each.in_fresh for each in failures)


def by_config_and_test(failures: Iterable[Failures]) -> dict[tuple[str, int], list[Failures]]:
    """Return the failures in groups, each in its given order."""
    found = defaultdict(list)
    for each in failures:
        found[unpack_text(each.job.config), each.test].append(each)
    return found


def count_passes(database: "Database", config: StoredText, test: int) -> int:
    """Return how often a test passed on a config, in the whole history."""
    sql = "SELECT ifnull(sum(count), 0) FROM passes WHERE config = ? AND test = ?"
    count: int = database.execute(sql, [config, test]).fetchone()[0]
    return count


def number_list(numbers: Iterable[int]) -> str:
    """Return numbers as a list for SQL's ``IN``. SQLite allows too few bound parameters."""
    return f"({','.join(map(str, numbers))})"


def _failures_in(database: "Database", job: Job) -> list[Failures]:
    # With min(), SQLite takes the bare column `message` from the row that holds the minimum.
    rows = database.execute(
        "SELECT test, count(*), ifnull(sum(elapsed_us), 0), message, "
        "sum(fresh IS 1), sum(fresh IS 0), min(position) "
        "FROM attempts INDEXED BY failures "
        f"WHERE receipt = ? AND {MAY_BE_FLAKE} GROUP BY test",
        [job.id],
    )
    return [Failures(job, *row[:-1]) for row in rows]


def _passed_in(database: "Database", jobs: list[Job], tests: set[int]) -> dict[int, bool]:
    """Return the tests that passed in these jobs, and whether each did so in a fresh process."""
    if not tests:
        return {}
    rows = database.execute(
        f"SELECT test, max(fresh) FROM attempts "
        f"WHERE receipt IN {number_list(job.id for job in jobs)} "
        f"AND test IN {number_list(tests)} AND {PASSED} GROUP BY test"
    )
    return {test: bool(fresh) for test, fresh in rows}
