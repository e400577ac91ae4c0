"""Pack runs for the store, and fill the local history from those in a store.

Attempts are stored in columns, which take a few bytes for each test once they are compressed.
Tracebacks, captured output and command lines are left out, since a store may be public.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any, NamedTuple

from pytest_gpushard.decode import DecodeError, decode_as
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.history.store import (
    MAX_MESSAGE,
    FindMoves,
    History,
    explanations_in,
    following_moves,
    open_history,
)
from pytest_gpushard.model import (
    EXPLANATIONS,
    GROWTH,
    Attempt,
    Closing,
    Header,
    ListedTest,
    Receipt,
    is_possible,
)
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Store, open_store
from pytest_gpushard.store.index import StoredRun
from pytest_gpushard.support.files import decode, parse_json
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.support.secrets import Secrets, masked_words

_TICKS = 10_000
"""Durations are stored in these parts of a second, with two significant digits."""
_FIELDS = ("outcome", "final", "number", "cause", "excused", "repeat")
_FIX = "Restore the store, or delete it to start an empty one."


class _Stretch(NamedTuple):
    """Tests of one file that one worker ran in a row."""

    worker: str
    file: str
    names: tuple[str, ...]
    """The rest of each key, from the ``::`` on."""


class _Packed(NamedTuple):
    header: Header
    closing: Closing | None
    listed: tuple[ListedTest, ...]
    stretches: tuple[_Stretch, ...]
    ticks: tuple[int, ...]
    others: Mapping[str, Mapping[str, Any]]
    """By position, the further fields of each attempt that is not a plain pass."""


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


def stored_receipts(store: Store, runs: Sequence[StoredRun]) -> Iterator[list[Receipt]]:
    """Yield the receipts of each run."""
    files = [run.file for run in runs]
    for file, data in zip(files, store.read(files), strict=True):
        yield unpack_receipts(data, f"{file} in the store {store.name}")


def receipt_token(receipt: Receipt) -> str:
    """Return what identifies a receipt in a store. A copy that was cut off has another token."""
    return f"{receipt.header.id}:{len(receipt.attempts)}"


def pack_receipts(receipts: Sequence[Receipt]) -> bytes:
    """Return the receipts as JSON."""
    packed = [_pack(receipt)._asdict() for receipt in receipts]
    return json.dumps(packed, separators=(",", ":"), default=asdict).encode()


def unpack_receipts(data: bytes, source: str) -> list[Receipt]:
    """Return the receipts that ``pack_receipts`` packed."""
    document = parse_json(decode(data, source), source, _FIX)
    try:
        return [_unpack(each) for each in decode_as(tuple[_Packed, ...], document)]
    except (DecodeError, ValueError, IndexError) as error:
        raise GpushardError(f"{source} is damaged ({error}). {_FIX}") from None


def _pack(receipt: Receipt) -> _Packed:
    by_worker: dict[str, list[Attempt]] = {}
    # A retry runs on the same worker or on a later one, so each test's attempts keep their order.
    for attempt in receipt.attempts:
        by_worker.setdefault(attempt.worker, []).append(attempt)
    attempts = [attempt for each in by_worker.values() for attempt in each]
    plain, others, secrets = Attempt("", "passed"), {}, Secrets(os.environ)
    explanations = explanations_in(receipt)

    def public(text: str) -> str:
        words = secrets.mask(text)[: 2 * MAX_MESSAGE].split(" ")
        return " ".join(masked_words(words, os.environ))[:MAX_MESSAGE]

    for position, attempt in enumerate(attempts):
        found = explanations.pop(attempt.key, None)
        if not attempt.is_plain_pass or attempt.excused or attempt.growth or found:
            fields = {name: getattr(attempt, name) for name in _FIELDS}
            fields = {name: v for name, v in fields.items() if v != getattr(plain, name)}
            fields |= GROWTH.holding(*attempt.growth)  # The history has a table of leaks.
            if attempt.failed:
                fields["message"] = public(attempt.message)
            if found:
                evidence = tuple(map(public, found.evidence))
                fields |= EXPLANATIONS.holding(found._replace(evidence=evidence))
            others[str(position)] = fields
    closing: Any = receipt.closing and receipt.closing._replace(message="")._asdict()
    return _Packed(
        replace(receipt.header, command=None, options=(), root="", cwd=""),
        closing,
        tuple(ListedTest(each.test, applies=True) for each in receipt.listed if each.applies),
        tuple(_stretches(attempts)),
        tuple(_ticks(attempt.own_seconds) for attempt in attempts),
        others,
    )


def _stretches(attempts: Sequence[Attempt]) -> Iterator[Any]:
    for (worker, file), own in groupby(attempts, lambda a: (a.worker, a.key.partition("::")[0])):
        yield _Stretch(worker, file, tuple(each.key[len(file) :] for each in own))._asdict()


def _ticks(seconds: float) -> int:
    return round(float(f"{seconds:.2g}") * _TICKS) if is_possible(seconds) else -1


def _unpack(packed: _Packed) -> Receipt:
    keys = ((worker, file + name) for worker, file, names in packed.stretches for name in names)
    attempts = [
        Attempt(key, "passed", 0.0, ticks / _TICKS, None, worker)
        for (worker, key), ticks in zip(keys, packed.ticks, strict=True)
    ]
    for position, fields in packed.others.items():
        plain = attempts[int(position)]
        known = {"key": plain.key, "elapsed": plain.elapsed, "worker": plain.worker}
        attempts[int(position)] = decode_as(Attempt, {"outcome": "passed", **fields, **known})
        attempts[int(position)].check_attachments()
    return Receipt(packed.header, attempts=attempts, closing=packed.closing, listed=packed.listed)
