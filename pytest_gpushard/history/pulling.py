"""Fill the local history from the runs in a store."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.history.moves import FindMoves, following_moves
from pytest_gpushard.history.packing import unpack_receipts
from pytest_gpushard.history.store import History, open_history
from pytest_gpushard.model import Receipt
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Store, open_store
from pytest_gpushard.store.index import StoredRun
from pytest_gpushard.support.gc_pause import collector_paused


def receipt_token(receipt: Receipt) -> str:
    """Return what identifies a receipt in a store. A copy that was cut off has another token."""
    return f"{receipt.header.id}:{len(receipt.attempts)}"


def stored_receipts(store: Store, runs: Sequence[StoredRun]) -> Iterator[list[Receipt]]:
    """Yield the receipts of each run."""
    files = [run.file for run in runs]
    for file, data in zip(files, store.read(files), strict=True):
        yield unpack_receipts(data, f"{file} in the store {store.name}")


def pull_runs(history: History, settings: Settings, newest: int | None = None) -> None:
    """Add the stored runs that the history lacks, or the ``newest`` of each config and mode."""
    known, counts, wanted = history.attempt_counts(), Counter[tuple[str, str]](), []
    with open_store(settings) as store:
        # The store holds more runs than the history, which would drop the rest again.
        for run in reversed(store.index.newest_runs(settings.history_runs)):
            counts[run.config, run.mode] += 1
            tokens = (token.rpartition(":") for token in run.receipts)
            is_known = all(str(known.get(id)) == count for id, _, count in tokens)
            if not is_known and (newest is None or counts[run.config, run.mode] <= newest):
                wanted.append(run)
        for receipts in stored_receipts(store, wanted[::-1]):
            history.add(receipts)
    history.prune(settings.history_runs)


@contextmanager
def open_full_history(settings: Settings, find_moves: FindMoves) -> Iterator[History]:
    """Open the history for a command that reads it, with every run of the store."""
    if not settings.store and not settings.history_path.is_file():
        raise GpushardError(
            f"there is no history at {settings.history_path}. Run `pytest --gpushard` and "
            "`gpushard merge`, or name its folder with --dir, or a store with --store."
        )
    with open_history(settings.history_path) as history:
        if settings.store:
            with collector_paused():
                pull_runs(history, settings)
        with following_moves(history, find_moves):
            yield history
