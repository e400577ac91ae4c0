"""Rank the flaky tests in the history by failure rate, and look up tests' recent results."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_gpushard.history.failures import (
    Failures,
    Job,
    count_passes,
    flaky_failures,
    number_list,
    read_jobs,
)
from pytest_gpushard.history.schema import StoredText, unpack_seconds, unpack_text
from pytest_gpushard.history.store import History

_Z = 1.959964
"""Standard deviations that hold 95% of a normal distribution."""
RunResult = Literal["pass", "fail", "flake"]


@dataclass(frozen=True)
class FlakyTest:
    """This record sums up one flaky test's history on one config.

    It leaves out failures on commits where the test never passed.
    """

    key: str
    failures: int
    passes: int
    jobs: int
    """How many jobs had such a failure."""
    seconds_lost: float
    last_seen: float
    message: str
    likely_polluted: bool
    """Whether it failed only after other tests, and passed in a fresh process on the same code."""

    @property
    def attempts(self) -> int:
        """Return how many attempts passed or failed."""
        return self.failures + self.passes

    @property
    def rate(self) -> float:
        """Return the fraction of attempts that failed."""
        return self.failures / self.attempts

    @property
    def interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval of the rate."""
        return wilson_interval(self.failures, self.attempts)


class JobResult(NamedTuple):
    """This is how one test did in one job."""

    job: Job
    result: RunResult
    failures: int
    passes: int
    message: str
    """The message of the first failure, if there was one."""


def rank_flaky(history: History, config: str | None = None) -> dict[str, list[FlakyTest]]:
    """Return each config's flaky tests, highest rate first. ``config`` selects just one."""
    jobs = read_jobs(history.database, config)
    found: dict[tuple[StoredText, int], list[Failures]] = defaultdict(list)
    for each in flaky_failures(history.database, jobs):
        found[each.job.config, each.test].append(each)
    configs = sorted({unpack_text(job.config) for job in jobs})
    ranking: dict[str, list[FlakyTest]] = {name: [] for name in configs}
    for (name, _), failures in found.items():
        ranking[unpack_text(name)].append(_sum_up(history, failures))
    for tests in ranking.values():
        tests.sort(key=lambda each: (-each.rate, -each.seconds_lost, each.key))
    return ranking


def recent_results(
    history: History, config: str | None, keys: Iterable[str]
) -> dict[str, list[JobResult]]:
    """Return how each test did in each job, newest last. ``config`` selects one config's jobs.

    Jobs in which the test neither passed nor failed are left out.
    """
    database = history.database
    jobs = read_jobs(database, config)
    flaky = {(each.job.id, each.test) for each in flaky_failures(database, jobs)}
    results: dict[str, list[JobResult]] = {key: [] for key in keys}
    wanted = {test: key for test, key in history.keys_by_id().items() if key in results}
    # An outcome is an index into `schema.OUTCOMES`: 0 is a pass, and 4 and up a failure.
    # With min(), SQLite takes the bare column `message` from the row that holds the minimum.
    sql = (
        "SELECT test, sum(outcome >= 4), sum(outcome = 0), ifnull(message, ''), "
        "min(CASE WHEN outcome >= 4 THEN position END) FROM attempts "
        f"WHERE receipt = ? AND test IN {number_list(wanted)} "
        "AND (outcome = 0 OR (outcome >= 4 AND NOT victim)) GROUP BY test"
    )
    for job in jobs:
        for test, failures, passes, message, _ in database.execute(sql, [job.id]):
            result: RunResult = "pass"
            if (job.id, test) in flaky:
                result = "flake"
            elif failures:
                result = "fail"
            found = JobResult(job, result, failures, passes, unpack_text(message))
            results[wanted[test]].append(found)
    return results


def recent_runs(
    history: History, config: str, keys: Iterable[str], limit: int = 20
) -> dict[str, list[RunResult]]:
    """Return only the results of each test's latest jobs, newest last."""
    found = recent_results(history, config, keys)
    return {key: [each.result for each in results[-limit:]] for key, results in found.items()}


def short_commit(commit: str) -> str:
    """Return a commit's id as git abbreviates it. A ``+`` marks uncommitted changes."""
    name, plus, _ = commit.partition("+")
    return name[:7] + plus


def _sum_up(history: History, failures: list[Failures]) -> FlakyTest:
    last = failures[-1]
    (key,) = history.database.execute("SELECT key FROM tests WHERE id = ?", [last.test]).fetchone()
    needs_other_tests = any(each.in_used and each.passed_fresh for each in failures)
    # Only normal runs lose time to a flake: a nightly repeat runs whether it fails or not.
    lost = sum(each.microseconds for each in failures if each.job.mode == "normal")
    return FlakyTest(
        key=unpack_text(key),
        failures=sum(each.failures for each in failures),
        passes=count_passes(history.database, last.job.config, last.test),
        jobs=len(failures),
        seconds_lost=unpack_seconds(lost),
        last_seen=last.job.started,
        message=unpack_text(last.message),
        likely_polluted=needs_other_tests and not any(each.in_fresh for each in failures),
    )


def wilson_interval(failures: int, attempts: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval, which suits few attempts and rare failures."""
    spread = _Z * math.sqrt(failures * (attempts - failures) / attempts + _Z**2 / 4)
    centre, scale = failures + _Z**2 / 2, attempts + _Z**2
    return max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)
