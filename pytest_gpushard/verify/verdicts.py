"""The verdict on each group, and on the whole."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_gpushard.model import Attempt, FileRecord, Group, Receipt
from pytest_gpushard.verify.checks import find_problems
from pytest_gpushard.verify.choosing import by_group, of_one_run, without_copies
from pytest_gpushard.verify.problems import Problem, Status

_AFTER_THE_TESTS = ("exit-status", "teardown-error")


@dataclass(frozen=True)
class GroupVerdict:
    group: Group
    receipts: Sequence[Receipt]
    """Each shard's latest attempt, in the order of the shards."""
    earlier: Sequence[Receipt]
    problems: Sequence[Problem]

    @cached_property
    def finals(self) -> list[Attempt]:
        """Each test's verdict."""
        return [each for receipt in self.receipts for each in receipt.attempts if each.final]

    @cached_property
    def failures(self) -> list[Attempt]:
        return [attempt for attempt in self.finals if attempt.failed]

    @cached_property
    def broken_files(self) -> list[FileRecord]:
        files = (file for receipt in self.receipts for file in receipt.files)
        return list({file.path: file for file in files if file.status == "error"}.values())

    @property
    def outcomes(self) -> Counter[str]:
        return Counter(attempt.outcome for attempt in self.finals)

    @property
    def planned(self) -> int:
        return sum(len(file.owned) for receipt in self.receipts for file in receipt.files)

    @property
    def is_complete(self) -> bool:
        """Whether each selected test ran exactly once, be it to pass or to fail."""
        return not self.broken_files and all(
            each.kind in _AFTER_THE_TESTS for each in self.problems
        )

    @property
    def status(self) -> Status:
        failed = Status.FAILED if self.failures or self.broken_files else Status.PASSED
        return max([failed, *(problem.status for problem in self.problems)])


@dataclass(frozen=True)
class Verdict:
    groups: Sequence[GroupVerdict]
    set_aside: Sequence[Receipt]
    """Receipts of other runs or commits."""
    problems: Sequence[Problem]
    """Those that belong to no group."""

    @property
    def status(self) -> Status:
        return max([each.status for each in self.groups] + [each.status for each in self.problems])


def verify(receipts: Iterable[Receipt], run: str = "", problems: Sequence[Problem] = ()) -> Verdict:
    """Judge one CI run: ``run``, or the newest. ``problems`` were found while reading."""
    every = without_copies(receipts)
    current = of_one_run(every, run)
    groups = [
        GroupVerdict(
            group,
            [chosen.latest[shard] for shard in sorted(chosen.latest)],
            chosen.earlier,
            find_problems(group, chosen),
        )
        for group, chosen in by_group(current).items()
    ]
    groups.sort(key=lambda each: (each.group.describe(), each.group.num_shards))
    if not groups:
        message = f"no receipt belongs to this CI run ({run})." if every else "found no receipt."
        cure = "Bring each shard's .gpushard/runs to the merge" + (
            ", or name another run with --run." if every else "."
        )
        problems = [*problems, Problem("no-receipts", message, cure)]
    judged = {receipt.header.id for receipt in current}
    return Verdict(groups, [each for each in every if each.header.id not in judged], problems)
