"""Find receipts and read them, including those that are cut off."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.model import (
    Activity,
    Attempt,
    Closing,
    FileRecord,
    Header,
    Inputs,
    PlanRecord,
    Reads,
    Receipt,
    WorkerRecord,
)
from pytest_gpushard.receipts.codec import (
    VERSION,
    Fault,
    ForeignFiles,
    Listing,
    Record,
    decode,
)
from pytest_gpushard.support.files import NotTextError, check_version, read_text

_SUFFIXES = (".jsonl", ".jsonl.gz")
_RECEIPT_NAME = re.compile(r"-\d+-of-\d+-[0-9a-f]{16}\.jsonl")
_HEADER_START = '{"type":"header"'


def find_receipts(paths: Iterable[Path]) -> list[Path]:
    """Return the files in ``paths``, and every possible receipt under the folders in ``paths``."""
    found: list[Path] = []
    for path in paths:
        if path.is_dir():
            for folder, _, names in os.walk(path):
                found += (Path(folder, name) for name in names if name.endswith(_SUFFIXES))
        elif path.exists():
            found.append(path)
        else:
            raise GpushardError(f"{path} does not exist. Name receipts, or folders that hold them.")
    return sorted(set(found))


class NotAReceiptError(GpushardError):
    """The file is not a receipt."""


class HeadlessReceiptError(GpushardError):
    """The file is a receipt, but is too damaged to tell which shard wrote it."""


def read_receipt(
    path: Path, warn: Warn, only_if: Callable[[Header], bool] | None = None
) -> Receipt:
    """Read a receipt. At a cut-off or damaged line, warn and return it as incomplete.

    If ``only_if`` refuses the header, return the receipt without its records.
    """
    try:
        text = read_text(path, lenient=True)
    except NotTextError as error:
        # A damaged receipt must fail the merge, but another program's file is only skipped.
        has_header = _HEADER_START.encode() in error.data[:100].replace(b"\0", b"")
        if has_header or _RECEIPT_NAME.search(path.name):
            raise HeadlessReceiptError(f"{path} holds bytes that are not text") from None
        raise NotAReceiptError(
            f"{path} is not a receipt. Name files from .gpushard/runs."
        ) from None
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    header = _header(path, *next(lines, (1, "")))
    if only_if and not only_if(header):
        return Receipt(header, source=str(path))
    records: defaultdict[type, list[Any]] = defaultdict(list)
    for number, line in lines:
        try:
            record = _record(line)
        except ValueError as error:
            warn(f"{path}, line {number}: {error}. The receipt is read up to there.")
            records[Closing].clear()
            break
        if isinstance(record, Header):
            raise GpushardError(
                f"{path}, line {number}: a second receipt starts here. Keep each in its own file."
            )
        if isinstance(record, ForeignFiles):
            records[FileRecord] += map(_foreign_file, record.paths)
        elif record is not None:
            records[type(record)].append(record)
    receipt = Receipt(
        header,
        plan=next(iter(records[PlanRecord]), None),
        files=records[FileRecord],
        attempts=records[Attempt],
        closing=next(iter(records[Closing]), None),
        source=str(path),
        listed=[test for listing in records[Listing] for test in listing.tests],
        sources={path: each for read in records[Reads] for path, each in read.digests.items()},
        workers=records[WorkerRecord],
        faults=[message for (message,) in records[Fault]],
        inputs=next(iter(records[Inputs]), None),
        opened={path: each for read in records[Reads] for path, each in read.files.items()},
        variables={name for read in records[Reads] for name in read.variables},
    )
    if receipt.inputs is None and receipt.listed:
        receipt = replace(receipt, attempts=list(map(_with_listed, receipt.attempts)))
    return _with_activities(receipt, records[Activity])


def _with_listed(attempt: Attempt) -> Attempt:
    """Mark a listed skip in a receipt of release 0.1.0, which recorded only its text."""
    is_listed = attempt.outcome == "skipped" and attempt.message.startswith("disabled: ")
    return attempt._replace(listed=True) if is_listed else attempt


def _with_activities(receipt: Receipt, activities: Sequence[Activity]) -> Receipt:
    """Return the receipt with what its run could not record itself, since it had died."""
    if not activities:
        return receipt
    work = [each for each in activities if each.doing in ("testing", "trying", "idle")]
    doing, test, _ = work[-1] if work else Activity("testing")
    attempts, faults = receipt.attempts, receipt.faults
    tries = [each for each in attempts if each.key == test] if test else []
    if receipt.closing is None and doing == "trying" and not any(each.final for each in tries):
        death = Attempt(test, "failed", number=len(tries) + 1, cause="crash", repeat=True)
        attempts = [*attempts, death._replace(message="pytest died in this try")]
    elif receipt.closing is None and Activity("crashed") in activities:
        faults = [*faults, "pytest itself crashed."]
    elif Activity("exiting") in activities and Activity("exited") not in activities:
        faults = [*faults, "Python crashed, or was killed, as it exited."]
    return replace(
        receipt,
        attempts=attempts,
        faults=faults,
        replayed={each.test for each in activities if each.doing == "replayed"},
        running={each.test: each.stack for each in activities if each.doing == "running"},
        stuck=[each.test for each in activities if each.doing == "stuck"],
        is_idle=doing == "idle",
    )


@lru_cache(maxsize=1 << 16)
def _foreign_file(path: str) -> FileRecord:
    return FileRecord(path, "foreign")


def _record(line: str) -> Record | None:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("the line is cut off or damaged") from None
    return decode(data)


def _header(path: Path, number: int, line: str) -> Header:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        if _HEADER_START.startswith(line[: len(_HEADER_START)]):
            raise HeadlessReceiptError(f"{path} is cut off within its first line") from None
        data = None
    if not isinstance(data, dict) or data.get("type") != "header":
        # Skipping a damaged receipt would let the merge use an older one of the same shard.
        if _RECEIPT_NAME.search(path.name):
            raise HeadlessReceiptError(f"{path} has lost its first line")
        raise NotAReceiptError(
            f"{path}, line {number}: this is not a receipt. Name files from .gpushard/runs."
        )
    check_version(data.get("version"), VERSION, path)
    try:
        header = decode(data)
        assert isinstance(header, Header)
        if not 1 <= header.shard <= header.group.num_shards <= 1 << 16:
            raise ValueError("its shard is out of range")
    except ValueError as error:
        raise GpushardError(f"{path}, line {number}: {error}. Copy the receipt again.") from None
    return header
