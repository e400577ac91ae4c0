"""Join a resumed receipt with the earlier receipts whose results it reuses.

A resumed receipt owns all tests of its shard, but has attempts only for those that it ran. So
whatever reads it without its chain sees a shard that ended early, and never a green one.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import function_of, join_key
from pytest_gpushard.model import Attempt, FileRecord, Header, Receipt
from pytest_gpushard.receipts.format import find_receipts, read_receipt


def receipts_at_hand(folder: Path, is_wanted: Callable[[Header], bool]) -> list[Receipt]:
    """Return the wanted receipts under a folder, oldest first, for a run that builds on them."""
    found = []
    for path in find_receipts([folder] if folder.is_dir() else []):
        # The merge reports a damaged receipt. Here it only has less to offer.
        with suppress(GpushardError, OSError):
            found.append(read_receipt(path, lambda _: None, only_if=is_wanted))
    return without_copies(each for each in found if is_wanted(each.header))


def without_copies(receipts: Iterable[Receipt]) -> list[Receipt]:
    """Return the most complete receipt of each id, oldest first."""
    by_fullness = sorted(receipts, key=lambda each: (each.closing is not None, len(each.attempts)))
    unique = {receipt.header.id: receipt for receipt in by_fullness}
    return sorted(unique.values(), key=lambda each: (each.header.started, each.header.id))


def missing_links(receipt: Receipt, earlier: Iterable[Receipt]) -> list[str]:
    """Return the ids of the receipts that ``receipt`` builds on, and that ``earlier`` lacks."""
    present = {each.header.id for each in earlier}
    return [each for each in receipt.resumes if each not in present]


def chain_of(receipt: Receipt, earlier: Iterable[Receipt]) -> list[Receipt]:
    """Return the receipts that ``receipt`` builds on, and then itself, as they were written."""
    return [*(each for each in earlier if each.header.id in receipt.resumes), receipt.as_written]


def join(receipt: Receipt, earlier: Sequence[Receipt]) -> Receipt:
    """Return ``receipt`` with the last verdict on each test that it reuses.

    ``earlier`` are the other receipts of its shard, oldest first. One that the resumed run never
    saw can give only a failure, which a pass from before it must not hide.
    """
    wanted = set(receipt.reused)
    if not wanted:
        return receipt
    verdicts: dict[str, tuple[Receipt, Attempt]] = {}
    for each in earlier:
        is_link = each.header.id in receipt.resumes
        for attempt in each.attempts:
            if attempt.key in wanted and attempt.final and (is_link or attempt.fails_the_job):
                verdicts[attempt.key] = each, attempt
    borrowed = [borrow(holder, attempt) for holder, attempt in verdicts.values()]
    holders = {function_of(key): holder for key, (holder, _) in verdicts.items()}
    files = [_with_values_that_ran(file, holders) for file in receipt.files]
    return splice(chain_of(receipt, earlier), files, [*borrowed, *receipt.attempts])


def splice(
    runs: Sequence[Receipt], files: Sequence[FileRecord], attempts: Sequence[Attempt]
) -> Receipt:
    """Return the last of a shard's runs with these records, and with all that the runs read."""
    return replace(
        runs[-1],
        files=files,
        attempts=attempts,
        sources={path: digest for each in runs for path, digest in each.sources.items()},
        opened={path: digest for each in runs for path, digest in each.opened.items()},
        variables={name for each in runs for name in each.variables},
        workers=[worker for each in runs for worker in each.workers],
        unjoined=runs[-1],
    )


def borrow(holder: Receipt, attempt: Attempt) -> Attempt:
    """Return an attempt for use in a later receipt. Each run numbers its workers anew."""
    return attempt._replace(worker=f"{holder.header.id}/{attempt.worker}")


def _with_values_that_ran(file: FileRecord, holders: dict[str, Receipt]) -> FileRecord:
    """Return ``file`` with the parameter values that its reused functions had when they ran.

    An id such as ``case0`` may stand for another value in each process, and the merge must compare
    the values that ran. ``holders`` maps each reused function to the receipt that ran it.
    """
    if not file.reused or not file.values:
        return file
    values = dict(file.values)
    records: dict[str, FileRecord] = {}
    for name in file.values:
        if holder := holders.get(function_of(join_key(file.path, name))):
            if holder.header.id not in records:
                found = (each for each in holder.files if each.path == file.path)
                records[holder.header.id] = next(found, file)
            values[name] = records[holder.header.id].values.get(name, values[name])
    return file._replace(values=values)
