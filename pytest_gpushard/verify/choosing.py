"""Choose the receipts that count: the newest run's, and each shard's latest attempt."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pytest_gpushard.model import Group, Receipt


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


def of_one_run(receipts: Sequence[Receipt], run: str) -> list[Receipt]:
    """The receipts of ``run``, else of the newest one. Outside CI, a commit is a run."""
    if run and any(receipt.header.origin.run for receipt in receipts):
        if named := [receipt for receipt in receipts if receipt.header.origin.run == run]:
            return named
        if receipts[-1].header.origin.run:
            return []
    if not receipts:
        return []
    newest = _run_of(receipts[-1])
    return [receipt for receipt in receipts if _run_of(receipt) == newest]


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
