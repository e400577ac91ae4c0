"""Write a receipt as the run goes, so that a run that dies leaves what it knew."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from pytest_gpushard.model import FileRecord, Header
from pytest_gpushard.receipts.codec import ForeignFiles, Record, encode, fields_of

_to_json = json.JSONEncoder(separators=(",", ":"), default=fields_of, check_circular=False).encode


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
        self.write_all([record])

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
    return (_to_json(encode(record)) + "\n").encode()
