"""Convert a receipt's records to and from JSON objects.

``data/schemas/receipt.schema.json`` defines the format.
"""

import dataclasses
from typing import Any, NamedTuple

from pytest_gpushard.model import (
    Activity,
    Attempt,
    Closing,
    FileRecord,
    Header,
    Inputs,
    ListedTest,
    PlanRecord,
    Reads,
    WorkerRecord,
)
from pytest_gpushard.support.decode import decoder_for

VERSION = 3
"""A receipt has the lowest version that is read right: 3 if it leaves a threshold for coverage to
the merge, 2 for a queue, and else 1, which every release reads."""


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
    | Fault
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
    "fault": Fault,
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
        return data | {"version": version} | fields_of(record)
    return data | record._asdict()


def fields_of(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields without recursing, for the ``default`` of ``json.dumps``."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def decode(data: Any) -> Record | None:
    """Return the record in a JSON object, or None if its type is unknown.

    Unknown fields are ignored. Raise ``ValueError`` if a known field does not fit its type.
    """
    if not isinstance(data, dict) or not isinstance(data.get("type"), str):
        raise ValueError('the line is not an object with a "type"')
    kind = RECORD_TYPES.get(data["type"])
    return None if kind is None else decoder_for(kind)(data)  # type: ignore[arg-type]
