"""Which receipts make up one CI run, and which runs are too old to keep."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from pytest_gpushard.history.schema import StoredText


class StoredReceipt(NamedTuple):
    """The columns of ``receipts`` that retention reads."""

    id: int
    started: float
    run: StoredText
    commit_id: StoredText
    group_name: StoredText
    shard: int
    num_shards: int


def runs_of(newest_first: Iterable[StoredReceipt]) -> list[list[StoredReceipt]]:
    """Receipts by run, the newest run first.

    Without a run id, a run is one round of shards on one commit: each shard's latest receipt,
    then each one's last but one, and so on. Counted from that end, pruning renumbers nothing.
    """
    runs: dict[Hashable, list[StoredReceipt]] = {}
    rounds: Counter[Hashable] = Counter()
    for receipt in newest_first:
        run: Hashable = receipt.run
        if not run:
            job = (receipt.commit_id, receipt.group_name, receipt.shard, receipt.num_shards)
            rounds[job] += 1
            run = (receipt.commit_id, rounds[job])
        runs.setdefault(run, []).append(receipt)
    return list(runs.values())
