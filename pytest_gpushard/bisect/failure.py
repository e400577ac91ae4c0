"""Find a test's failure in receipts, with all that happened before it in its process."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_gpushard.bisect.search import Steps
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import split_key
from pytest_gpushard.model import Attempt, Receipt


@dataclass(frozen=True)
class Failure:
    """One failed attempt, and its process."""

    receipt: Receipt
    attempt: Attempt
    before: Sequence[Attempt]
    """What its process had run."""

    @property
    def files(self) -> list[str]:
        """Return the test files that its process imported, in order."""
        broken = {file.path for file in self.receipt.files if file.status == "error"}
        return [path for path in self.receipt.imported_files if path not in broken]

    @property
    def hash_seed(self) -> int | None:
        """Return its process's hash seed. Only that of a worker is known."""
        seeds = {each.name: each.hash_seed for each in self.receipt.workers}
        return seeds.get(self.attempt.worker)

    @property
    def steps(self) -> Steps:
        """Return the imports that ran no test, and then the tests."""
        victim = self.attempt.key
        tests = dict.fromkeys(a.key for a in self.before if a.key != victim and not a.by_mark)
        used = {split_key(key)[0] for key in (*tests, victim)}
        return (*(file for file in self.files if file not in used), *tests)


def find_failure(receipts: Sequence[Receipt], test: str) -> Failure:
    """Return the test's first failure in the newest receipt that has one."""
    for receipt in sorted(receipts, key=lambda each: each.header.started, reverse=True):
        attempts = [*receipt.attempts, *death_without_workers(receipt)]
        for place, attempt in enumerate(attempts):
            if attempt.key == test and attempt.failed and attempt.cause != "teardown":
                before = [each for each in attempts[:place] if each.worker == attempt.worker]
                return Failure(receipt, attempt, before)
    failed = {each.key: None for r in receipts for each in r.attempts if each.failed}
    name = split_key(test)[1] or test
    example = next((key for key in failed if name in key), next(iter(failed), ""))
    fix = f"These receipts have a failure of {example}." if example else "No test failed in them."
    if not receipts:
        fix = "Download the receipt of the CI job in which it failed, and name that."
    raise GpushardError(f"found no failure of {test} in the receipts. {fix}")


def death_without_workers(receipt: Receipt) -> list[Attempt]:
    """Return an attempt for the test in which a run died, if no controller could record it."""
    if receipt.closing or receipt.header.queued or any(each.worker for each in receipt.attempts):
        return []
    settled = {each.key for each in receipt.attempts if each.final}
    unrun = next((key for key in receipt.owned if key not in settled), None)
    return [Attempt(unrun, "failed", cause="crash", message="the process died")] if unrun else []
