"""Write a receipt during the run, so that a run that dies still leaves its results."""

import json
import os
import re
from collections.abc import Iterable
from itertools import groupby
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any

from pytest_gpushard.model import Attempt, FileRecord, Header
from pytest_gpushard.receipts.codec import ForeignFiles, Record, encode, fields_of
from pytest_gpushard.support.secrets import Secrets

_to_json = json.JSONEncoder(separators=(",", ":"), default=fields_of, check_circular=False).encode
_ATTEMPT = '{"type":"attempt","key":%s,"outcome":"%s","started":%.3f,"elapsed":%.5f%s}\n'
_DEFAULTS = tuple(Attempt("", "passed"))
_USUAL_END = _DEFAULTS[6:]
_TEXTS = ("message", "details", "stdout", "stderr")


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
    return {name: value for name, value, usual in optional if value != usual}
