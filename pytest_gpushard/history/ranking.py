"""Rank the flaky tests, and look up how given tests fared lately."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from pytest_gpushard.flakes.rates import FlakyTest
from pytest_gpushard.history.failures import Failures, flaky_failures, number_list, read_jobs
from pytest_gpushard.history.schema import StoredText, unpack_seconds, unpack_text
from pytest_gpushard.history.store import History

RunResult = Literal["pass", "fail", "flake"]


def rank_flaky(history: History, config: str | None = None) -> dict[str, list[FlakyTest]]:
    """The flaky tests of each config that has runs, or of one, the highest rate first."""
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


def recent_runs(
    history: History, config: str, keys: Iterable[str], limit: int = 20
) -> dict[str, list[RunResult]]:
    """Each test's result in its latest jobs, newest last. Jobs with no verdict are left out."""
    database = history.database
    jobs = read_jobs(database, config)
    flaky = {(each.job.id, each.test) for each in flaky_failures(database, jobs)}
    runs: dict[str, list[RunResult]] = {key: [] for key in keys}
    wanted = {test: key for test, key in history.keys_by_id().items() if key in runs}
    sql = (
        "SELECT test, max(outcome) >= 4 FROM attempts "
        f"WHERE receipt = ? AND test IN {number_list(wanted)} "
        "AND (outcome = 0 OR (outcome >= 4 AND NOT victim)) GROUP BY test"
    )
    for job in jobs:
        for test, failed in database.execute(sql, [job.id]):
            result: RunResult = "flake" if (job.id, test) in flaky else "fail" if failed else "pass"
            runs[wanted[test]].append(result)
    return {key: results[max(len(results) - limit, 0) :] for key, results in runs.items()}


def _sum_up(history: History, failures: list[Failures]) -> FlakyTest:
    last = failures[-1]
    key, passes = history.database.execute(
        "SELECT key, count FROM tests JOIN passes ON test = id WHERE config = ? AND id = ?",
        [last.job.config, last.test],
    ).fetchone()
    # A nightly repeat takes its time whether it fails or not.
    lost = sum(each.microseconds for each in failures if each.job.mode == "normal")
    return FlakyTest(
        key=unpack_text(key),
        failures=sum(each.failures for each in failures),
        passes=passes,
        jobs=len(failures),
        seconds_lost=unpack_seconds(lost),
        last_seen=last.job.started,
        message=unpack_text(last.message),
    )
