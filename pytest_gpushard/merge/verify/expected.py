"""Check that each job of the CI matrix left receipts, and mark the unstable groups."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.matrix.rows import is_set, mode_of
from pytest_gpushard.merge.verify.problems import Problem, Status
from pytest_gpushard.merge.verify.verdict import GroupVerdict, Verdict
from pytest_gpushard.model import DEFAULT_CONFIG


class Job(NamedTuple):
    """A job is one row of the matrix."""

    config: str
    mode: str
    num_shards: int
    shard: int
    unstable: bool = False


def against_matrix(verdict: Verdict, jobs: Sequence[Job]) -> Verdict:
    """Add a problem for each group of jobs that is absent, and mark the unstable groups."""
    expected = defaultdict(list)
    for job in jobs:
        expected[job.config, job.mode, job.num_shards].append(job)
    present = Counter(map(_kind_of, verdict.groups))
    problems = [each for each in verdict.problems if each.kind != "no-receipts"]
    for kind, rows in expected.items():
        # Rows that repeat a shard, such as on another runner, each need a group of their own.
        if (wanted := max(Counter(row.shard for row in rows).values())) > present[kind]:
            problems.append(_absent(rows, wanted, present[kind]))
    unstable = {kind for kind, rows in expected.items() if all(row.unstable for row in rows)}
    groups = [replace(each, unstable=_kind_of(each) in unstable) for each in verdict.groups]
    return replace(verdict, groups=groups, problems=problems)


def jobs_of(rows: Sequence[Mapping[str, Any]], source: str) -> list[Job]:
    """Return the jobs that a matrix's rows describe. ``source`` names the matrix in errors."""
    return [_job(row, f"{source}, row {number}") for number, row in enumerate(rows, 1)]


def _job(row: Mapping[str, Any], place: str) -> Job:
    numbers = [str(row.get(name, 1)) for name in ("num_shards", "shard")]
    if not all(each.isdecimal() and len(each) < 9 for each in numbers):
        raise GpushardError(f"{place}: shard and num_shards must be whole numbers. Correct them.")
    num_shards, shard = map(int, numbers)
    config = str(row.get("config") or DEFAULT_CONFIG)
    return Job(config, mode_of(row), num_shards, shard, is_set(row, "unstable"))


def _kind_of(each: GroupVerdict) -> tuple[str, str, int]:
    return each.group.config, each.group.mode, each.group.num_shards


def _absent(rows: Sequence[Job], wanted: int, found: int) -> Problem:
    job = rows[0]
    name = f"config {job.config} (mode {job.mode}, num_shards {job.num_shards})"
    message = f"the matrix has {name}, but none of its jobs left a receipt."
    fix = "Run its jobs with that config, and bring their .gpushard/runs to the merge."
    if found:
        message = f"the matrix has {name} {wanted} times, but the receipts show {found}."
        fix = "Give each of these its own config or --gpushard-tag, and bring all receipts."
    # Receipts do not say which of the like rows they came from, so a stable one may be absent.
    may_fail = all(row.unstable for row in rows)
    return Problem(
        "missing-group", message, fix, status=Status.PASSED if may_fail else Status.INCOMPLETE
    )
