"""Write a receipt during the run, and read receipts, including those that are cut off.

``data/schemas/receipt.schema.json`` defines the format.
"""

import dataclasses
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpushard.decode import decoder_for
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.model import (
    KERNEL_FAULTS,
    Activity,
    Attempt,
    Closing,
    FileRecord,
    Header,
    Inputs,
    KernelFault,
    ListedTest,
    PlanRecord,
    Reads,
    Receipt,
    SickGpu,
    Usage,
    WorkerRecord,
)
from pytest_gpushard.support.files import NotTextError, check_version, read_text
from pytest_gpushard.support.secrets import Secrets

VERSION = 4
"""A receipt has the lowest version that is read right: 4 if it leaves out unaffected tests, 3 if it
leaves a threshold for coverage to the merge, 2 for a queue, and else 1, which any release reads."""

_SUFFIXES = (".jsonl", ".jsonl.gz")
_RECEIPT_NAME = re.compile(r"-\d+-of-\d+-[0-9a-f]{16}\.jsonl")
_HEADER_START = '{"type":"header"'
_ATTEMPT = '{"type":"attempt","key":%s,"outcome":"%s","started":%.3f,"elapsed":%.5f%s}\n'
_DEFAULTS = tuple(Attempt("", "passed"))
_USUAL_END = _DEFAULTS[6:]
_TEXTS = ("message", "details", "stdout", "stderr")


class ForeignFiles(NamedTuple):
    """Lists the files that belong to other shards. There are many, so they share one line."""

    paths: tuple[str, ...]


class Listing(NamedTuple):
    """Holds the entries of the disabled lists, as this shard found them."""

    tests: tuple[ListedTest, ...]


class Fault(NamedTuple):
    """Says what fails the run, where no test is to blame."""

    message: str


Record = (
    Header
    | Inputs
    | PlanRecord
    | FileRecord
    | ForeignFiles
    | Listing
    | Reads
    | Activity
    | Attempt
    | WorkerRecord
    | Usage
    | Fault
    | SickGpu
    | KernelFault
    | Closing
)
RECORD_TYPES: dict[str, type[Record]] = {
    "header": Header,
    "inputs": Inputs,
    "plan": PlanRecord,
    "file": FileRecord,
    "foreign": ForeignFiles,
    "disabled": Listing,
    "sources": Reads,
    "activity": Activity,
    "attempt": Attempt,
    "worker": WorkerRecord,
    "usage": Usage,
    "fault": Fault,
    "sick": SickGpu,
    "kernel": KernelFault,
    "closing": Closing,
}
_TYPE_NAMES = {kind: name for name, kind in RECORD_TYPES.items()}


def encode(record: Record) -> dict[str, Any]:
    """Return a record as a JSON object. ``ReceiptWriter`` formats attempts itself, for speed."""
    data: dict[str, Any] = {"type": _TYPE_NAMES[type(record)]}
    if isinstance(record, Header):
        version = 2 if record.queued else 1
        if record.min_coverage:
            version = 3
        if record.selects:
            version = 4
        return data | {"version": version} | fields_of(record)
    return data | record._asdict()


def fields_of(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields without recursing, for the ``default`` of ``json.dumps``."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def decode(data: Any) -> Record | None:
    """Return the record in a JSON object, or None if its type is unknown.

    An attempt's unknown fields are its attachments, and those of other records are ignored.
    Raise ``ValueError`` if a known field does not fit its type.
    """
    if not isinstance(data, dict) or not isinstance(data.get("type"), str):
        raise ValueError('the line is not an object with a "type"')
    kind = RECORD_TYPES.get(data.pop("type"))
    if kind is None:
        return None
    record: Record = decoder_for(kind)(data)  # type: ignore[arg-type]
    if isinstance(record, Attempt) and record.attachments:
        record.check_attachments()
    return record


_to_json = json.JSONEncoder(separators=(",", ":"), default=fields_of, check_circular=False).encode


class ReceiptWriter:
    """Appends records to a new receipt, unbuffered. Every method may raise ``OSError``.

    It masks the secrets that the run began with, since a test may remove them from the environment.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        config = re.sub(r"[^\w.-]+", "_", header.group.config, flags=re.ASCII)[:40].lstrip(".")
        shard = f"{header.shard}-of-{header.group.num_shards}"
        self.path = folder / f"{config}-{shard}-{header.id}.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = open(self.path, "xb", buffering=0, opener=_appending)  # noqa: SIM115
        self._secrets = Secrets(os.environ)
        self.write(header)

    def write(self, record: Record) -> None:
        """Append one record."""
        self.write_all([record])

    def write_all(self, records: Iterable[Record]) -> None:
        """Append the records in order. Consecutive files of other shards share a line."""
        for is_foreign, run in groupby(records, _is_foreign):
            if is_foreign:
                self.write(ForeignFiles(tuple(f.path for f in run if isinstance(f, FileRecord))))
                continue
            for record in run:
                if isinstance(record, Attempt):
                    self.write_attempt(record)
                else:
                    self._append(line_of(masked(record, self._secrets)))

    def write_attempt(self, attempt: Attempt) -> None:
        """Append an attempt, without the fields that have their default value.

        This runs for every test, so the usual fields are formatted without the JSON encoder.
        """
        key, outcome, started, elapsed, shared, worker = attempt[:6]
        if shared is None and attempt[6:] == _USUAL_END:
            rest = worker and f',"worker":{encode_basestring_ascii(worker)}'
        else:
            rest = "," + _to_json(_unusual_fields(masked(attempt, self._secrets)))[1:-1]
        self._append(_ATTEMPT % (encode_basestring_ascii(key), outcome, started, elapsed, rest))

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _append(self, line: str) -> None:
        data = line.encode()
        # A nearly full disk accepts part of a line. Writing the rest raises the real error.
        while data:
            data = data[self._file.write(data) :]


def line_of(record: Record) -> str:
    """Return a record as a line of a receipt."""
    return _to_json(encode(record)) + "\n"


def append_to(receipt: Path, record: Record) -> None:
    """Add a record to a receipt that has been closed."""
    with open(os.open(receipt, os.O_WRONLY | os.O_APPEND), "w", encoding="ascii") as file:
        file.write(line_of(record))


def _appending(path: str, flags: int) -> int:
    """Open a file so that no line overwrites one that another process has added."""
    return os.open(path, flags | os.O_APPEND, 0o666)


def _is_foreign(record: Record) -> bool:
    return isinstance(record, FileRecord) and record.status == "foreign"


def masked(record: Any, secrets: Secrets) -> Any:
    """Return a record with these secrets masked in all its texts."""
    mask = secrets.mask
    texts: dict[str, object] = {
        name: mask(text) for name in _TEXTS if (text := getattr(record, name, ""))
    }
    if isinstance(record, Attempt) and record.properties:
        texts["properties"] = tuple((mask(name), mask(v)) for name, v in record.properties)
    return record._replace(**texts) if texts else record


def _unusual_fields(attempt: Attempt) -> dict[str, object]:
    optional = zip(Attempt._fields[4:], attempt[4:], _DEFAULTS[4:], strict=True)
    unusual: dict[str, Any] = {name: value for name, value, usual in optional if value != usual}
    return {**unusual.pop("attachments", {}), **unusual}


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
        usage=next(reversed(records[Usage]), None),
    )
    if receipt.inputs is None and receipt.listed:
        receipt = replace(receipt, attempts=list(map(_with_listed, receipt.attempts)))
    receipt = _with_kernel_faults(
        _with_activities(receipt, records[Activity]), records[KernelFault]
    )
    return _with_sickness(receipt, records[SickGpu][0]) if records[SickGpu] else receipt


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
    # A new test that kills pytest has failed its try, which no re-run may make up for.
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


def _with_kernel_faults(receipt: Receipt, faults: Sequence[KernelFault]) -> Receipt:
    """Return the receipt with each finding added to its test's attempts that lost a context."""
    if not faults:
        return receipt
    by_test = {fault.test: fault for fault in faults}

    def explained(attempt: Attempt) -> Attempt:
        if attempt.key not in by_test or not attempt.has_lost_its_process:
            return attempt
        fault = by_test[attempt.key]
        return attempt._replace(
            details=f"{attempt.details}\n--- gpushard ---\n{fault.describe()}",
            attachments={**attempt.attachments, **KERNEL_FAULTS.holding(fault)},
        )

    return replace(receipt, attempts=list(map(explained, receipt.attempts)))


def _with_sickness(receipt: Receipt, sick: SickGpu) -> Receipt:
    """Return the receipt without what ran on a sick GPU, so that nothing takes it for a result.

    Passes go too, since a suite may have fallen back to the CPU.
    """
    # The attempt that stands for a death of pytest has no time.
    sound = [each for each in receipt.attempts if 0 < each.started + each.elapsed < sick.since]
    return replace(receipt, attempts=sound, sick_gpu=sick)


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
