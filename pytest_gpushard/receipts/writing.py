"""Write a receipt as the run goes, so that a run that dies leaves what it knew."""

import json
import re
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from pathlib import Path

from pytest_gpushard.model import Attempt, FileRecord, Header
from pytest_gpushard.receipts.codec import ForeignFiles, Record, encode, fields_of

_to_json = json.JSONEncoder(separators=(",", ":"), default=fields_of, check_circular=False).encode
_DEFAULTS = tuple(Attempt("", "passed"))[4:]


class ReceiptWriter:
    """Each record reaches the operating system before ``write`` returns. Raises ``OSError``."""

    def __init__(self, folder: Path, header: Header) -> None:
        config = re.sub(r"[^\w.-]+", "_", header.group.config, flags=re.ASCII)[:40].lstrip(".")
        shard = f"{header.shard}-of-{header.group.num_shards}"
        self.path = folder / f"{config}-{shard}-{header.id}.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("xb")
        self.write(header)

    def write(self, record: Record) -> None:
        self._file.write(_line(record))
        self._file.flush()

    def write_all(self, records: Iterable[Record]) -> None:
        foreign = []
        for record in records:
            if isinstance(record, FileRecord) and record.status == "foreign":
                foreign.append(record.path)
            else:
                self._file.write(_line(record))
        if foreign:
            self._file.write(_line(ForeignFiles(tuple(foreign))))
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _line(record: Record) -> bytes:
    if type(record) is Attempt:
        return _attempt_line(record)
    return (_to_json(encode(record)) + "\n").encode()


def _attempt_line(attempt: Attempt) -> bytes:
    """Written for every test, so the common part skips the encoder and defaults are left out."""
    key, outcome, started, elapsed = attempt[:4]
    rest = ""
    if attempt[4:] != _DEFAULTS:
        given = zip(Attempt._fields[4:], attempt[4:], _DEFAULTS, strict=True)
        rest = "," + _to_json({name: value for name, value, usual in given if value != usual})[1:-1]
    return (
        f'{{"type":"attempt","key":{encode_basestring_ascii(key)},"outcome":"{outcome}",'
        f'"started":{started:.3f},"elapsed":{elapsed:.5f}{rest}}}\n'
    ).encode()
