"""Rank the flaky tests in the history by failure rate, and look up tests' recent results."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.history.failures import (
    Failures,
    Job,
    by_config_and_test,
    count_passes,
    flaky_failures,
    is_likely_polluted,
    number_list,
    read_jobs,
)
from pytest_gpushard.history.schema import (
    FAILED,
    MAY_BE_FLAKE,
    PASSED,
    unpack_seconds,
    unpack_text,
)
from pytest_gpushard.history.store import History
from pytest_gpushard.keys import split_key
from pytest_gpushard.model import Explanation
from pytest_gpushard.modes import mode_named
from pytest_gpushard.support.paths import key_from_argument
from pytest_gpushard.support.text import one_line, plural

_Z = 1.959964
"""Standard deviations that hold 95% of a normal distribution."""
_MOST_NAMED = 5
RunResult = Literal["pass", "fail", "flake"]
_WORDS: dict[RunResult, str] = {"pass": "passed", "flake": "flaky", "fail": "failed"}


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
    explanation: Explanation | None = None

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
    found = by_config_and_test(flaky_failures(history.database, jobs))
    explanations = history.explanations()
    configs = sorted({unpack_text(job.config) for job in jobs})
    ranking: dict[str, list[FlakyTest]] = {name: [] for name in configs}
    for (name, _), failures in found.items():
        ranking[name].append(_sum_up(history, failures, explanations))
    for tests in ranking.values():
        tests.sort(key=lambda each: (-each.rate, -each.seconds_lost, each.key))
    return ranking


def _sum_up(
    history: History, failures: list[Failures], explanations: Mapping[str, Explanation]
) -> FlakyTest:
    last = failures[-1]
    (key,) = history.database.execute("SELECT key FROM tests WHERE id = ?", [last.test]).fetchone()
    explanation = explanations.get(unpack_text(key))
    # Only normal runs lose time to a flake: a nightly repeat runs whether it fails or not.
    lost = sum(
        each.microseconds
        for each in failures
        if not mode_named(unpack_text(each.job.mode)).repeats_tests
    )
    return FlakyTest(
        key=unpack_text(key),
        failures=sum(each.failures for each in failures),
        passes=count_passes(history.database, last.job.config, last.test),
        jobs=len(failures),
        seconds_lost=unpack_seconds(lost),
        last_seen=last.job.started,
        message=unpack_text(last.message),
        likely_polluted=is_likely_polluted(failures, explanation),
        explanation=explanation,
    )


def wilson_interval(failures: int, attempts: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval, which suits few attempts and rare failures."""
    spread = _Z * math.sqrt(failures * (attempts - failures) / attempts + _Z**2 / 4)
    centre, scale = failures + _Z**2 / 2, attempts + _Z**2
    return max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)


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
    # With min(), SQLite takes the bare column `message` from the row that holds the minimum.
    sql = (
        f"SELECT test, sum({FAILED}), sum({PASSED}), ifnull(message, ''), "
        f"min(CASE WHEN {FAILED} THEN position END) FROM attempts "
        f"WHERE receipt = ? AND test IN {number_list(wanted)} "
        f"AND ({PASSED} OR {MAY_BE_FLAKE}) GROUP BY test"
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


def find_test(test: str, keys: Collection[str], root: Path) -> str:
    """Return the one key that ``test`` names, in full or by its end, with or without parameters."""
    wanted = key_from_argument(test, root)
    if wanted in keys:
        return wanted
    endings = (f"/{wanted}", f"::{wanted}")
    found = sorted(
        key
        for key in keys
        if f"/{key}".endswith(endings)
        or f"/{key.partition('[')[0]}".endswith(endings)
        or key.startswith(f"{wanted}::")
    )
    if len(found) == 1:
        return found[0]
    if found:
        raise GpushardError(
            f"{test} names {plural(len(found), 'test')}. "
            f"Give one, such as: {', '.join(found[:_MOST_NAMED])}"
        )
    file = split_key(wanted)[0]
    close = get_close_matches(wanted, [key for key in keys if key.startswith(f"{file}::")], n=1)
    fix = f"Did you mean {close[0]}?" if close else "Give its node id, as the merge prints it."
    raise GpushardError(f"the history has no test {test}. {fix}")


def results_lines(key: str, results: Sequence[JobResult], limit: int) -> Iterator[str]:
    """Yield a table for each config, with a row for each of its latest jobs."""
    yield one_line(key)
    if not results:
        yield "It has neither passed nor failed in the history. It may always have been skipped."
    for config, own in _by_config(results).items():
        counts = Counter(each.result for each in own)
        tally = ", ".join(f"{counts[each]:,} {_WORDS[each]}" for each in _WORDS if counts[each])
        yield ""
        yield one_line(f"{config}: {plural(len(own), 'job')}, {tally}")
        rows = [("started (UTC)", "commit", "branch", "result", ""), *map(_row, own[:limit])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
        if len(own) > limit:
            yield f"  and {len(own) - limit:,} more; raise --top to see them"


def results_data(key: str, results: Sequence[JobResult], limit: int) -> dict[str, Any]:
    """Return the latest results as the data that ``--json`` prints."""
    configs = {name: list(map(_data, own[:limit])) for name, own in _by_config(results).items()}
    return {"test": key, "results": configs}


def short_commit(commit: str) -> str:
    """Return a commit's id as git abbreviates it. A ``+`` marks uncommitted changes."""
    name, plus, _ = commit.partition("+")
    return name[:7] + plus


def _by_config(results: Sequence[JobResult]) -> dict[str, list[JobResult]]:
    """Return each config's results, the newest first."""
    found = defaultdict(list)
    for each in reversed(results):
        found[unpack_text(each.job.config)].append(each)
    return dict(sorted(found.items()))


def _row(each: JobResult) -> tuple[str, ...]:
    job, note = each.job, each.message
    if each.failures and (attempts := each.failures + each.passes) > 1:
        note = f"failed {each.failures:,} of {attempts:,} attempts, first with: {note}"
    commit, branch = short_commit(unpack_text(job.commit_id)), unpack_text(job.branch)
    cells = (_date(job.started), commit or "-", branch or "-", _WORDS[each.result], note)
    return tuple(map(one_line, cells))


def _date(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):  # A receipt may hold any number.
        return "-"


def _data(each: JobResult) -> dict[str, Any]:
    return {
        "started": each.job.started,
        "commit": unpack_text(each.job.commit_id),
        "branch": unpack_text(each.job.branch),
        "run": unpack_text(each.job.run),
        "result": _WORDS[each.result],
        "failures": each.failures,
        "passes": each.passes,
        "message": each.message,
    }
