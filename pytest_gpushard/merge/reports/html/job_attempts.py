"""Number the attempts of each shard's job.

On the page, an *attempt* is always one run of a job, and a *try* is one run of a test.
"""

from collections import defaultdict
from typing import NamedTuple

from pytest_gpushard.merge.verify import GroupVerdict
from pytest_gpushard.model import Receipt


class JobAttempt(NamedTuple):
    """Holds one run of a shard, with only the tests that it ran itself."""

    receipt: Receipt
    name: str
    """Such as ``attempt 2``. It is empty if the shard ran only once."""
    is_latest: bool


def attempts_by_shard(group: GroupVerdict) -> list[list[JobAttempt]]:
    """Return the attempts of each shard, oldest first."""
    by_shard = defaultdict(list)
    for receipt in group.as_written:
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
