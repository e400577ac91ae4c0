"""Choose the receipts that count: the newest run's, and each shard's latest attempt."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pytest_gpushard.model import Group, Origin, Receipt


@dataclass
class Chosen:
    """The receipts of one group in one run."""

    latest: dict[int, Receipt] = field(default_factory=dict)
    earlier: list[Receipt] = field(default_factory=list)
    """Attempts that a later one of the same shard replaced."""
    other_commits: list[Receipt] = field(default_factory=list)


def without_copies(receipts: Iterable[Receipt]) -> list[Receipt]:
    """One receipt for each id, the fullest, oldest first."""
    by_fullness = sorted(receipts, key=lambda each: (each.closing is not None, len(each.attempts)))
    unique = {receipt.header.id: receipt for receipt in by_fullness}
    return sorted(unique.values(), key=lambda each: (each.header.started, each.header.id))


def of_one_run(receipts: Sequence[Receipt], run: str, commit: str | None) -> list[Receipt]:
    """The receipts of ``run``, else of the newest one. Outside CI, a commit is a run.

    A container may hide the CI system from a shard. Unless ``commit`` is None, receipts with no
    run id can then stand for ``run``, if they are not known to be of another commit.
    """
    if run:
        named = [receipt for receipt in receipts if receipt.header.origin.run == run]
        if named or commit is None:
            return named
        receipts = [receipt for receipt in receipts if _may_be_of(receipt.header.origin, commit)]
    return [receipt for receipt in receipts if _run_of(receipt) == _run_of(receipts[-1])]


def by_group(receipts: Sequence[Receipt]) -> dict[Group, Chosen]:
    commits = {receipt.header.group: receipt.header.origin.commit for receipt in receipts}
    groups: defaultdict[Group, Chosen] = defaultdict(Chosen)
    for receipt in sorted(receipts, key=lambda each: each.header.origin.attempt):
        header = receipt.header
        chosen = groups[header.group]
        if header.origin.commit != commits[header.group]:
            chosen.other_commits.append(receipt)
            continue
        if header.shard in chosen.latest:
            chosen.earlier.append(chosen.latest[header.shard])
        chosen.latest[header.shard] = receipt
    return dict(groups)


def _run_of(receipt: Receipt) -> tuple[str, str]:
    origin = receipt.header.origin
    return origin.run, "" if origin.run else origin.commit


def _may_be_of(origin: Origin, commit: str) -> bool:
    return not origin.run and (not commit or origin.commit.partition("+")[0] in ("", commit))
