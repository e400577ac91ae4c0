"""Find the failures that earlier tests may have caused, and that a pass alone must not hide."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_gpushard.model import Attempt, Receipt


class Suspect(NamedTuple):
    """A failure in a process that had run other tests."""

    receipt: Receipt
    attempt: Attempt
    process: Sequence[str]
    """The tests that its process ran, in order."""
    place: int
    """How many of those came before it."""


def order_suspects(receipts: Iterable[Receipt]) -> dict[str, Suspect]:
    """Return the tests that failed after other tests, and have not passed after those since.

    ``receipts`` are one shard's, oldest first. A test is cleared if it has failed in a fresh
    process too, or if a retry that the user allowed has passed. Our own retry of a test that ran
    out of memory clears nothing, since the earlier tests of its process may have held that memory.
    """
    suspects: dict[str, Suspect] = {}
    fail_alone: set[str] = set()
    for receipt in receipts:
        for attempt, process in _with_process(receipt):
            key, place = attempt.key, len(process) - 1
            if attempt.counts_against_its_test:
                suspects.setdefault(key, Suspect(receipt, attempt, process, place))
                if place == 0:
                    fail_alone.add(key)
            elif attempt.passed and attempt.final and (suspect := suspects.get(key)):
                is_retry = suspect.receipt is receipt and suspect.attempt.cause != "oom"
                if is_retry or process[:place] == suspect.process[: suspect.place]:
                    del suspects[key]
        for key in receipt.replayed:
            suspects.pop(key, None)
    return {key: suspect for key, suspect in suspects.items() if key not in fail_alone}


def _with_process(receipt: Receipt) -> Iterator[tuple[Attempt, list[str]]]:
    """Yield each attempt with the tests that its process has run so far, which end with its own."""
    processes: defaultdict[str, list[str]] = defaultdict(list)
    for attempt in receipt.attempts:
        process = processes[attempt.worker]
        if process[-1:] != [attempt.key]:
            process.append(attempt.key)
        yield attempt, process
