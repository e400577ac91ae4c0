"""Change a timings file, so that two commands at once lose nothing."""

import gzip
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from pytest_gpushard import clock
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.model import DEFAULT_CONFIG, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.sources import locked, replacing
from pytest_gpushard.timings import native, pytest_split
from pytest_gpushard.timings.loading import read_document
from pytest_gpushard.timings.seconds import Sieve


def iso_date(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, timezone.utc).date().isoformat()


def target_path(settings: Settings) -> Path:
    return settings.timings or settings.root / native.FILE_NAME


@contextmanager
def editing(settings: Settings, warn: Warn) -> Iterator[dict[str, TimingTable]]:
    """Lend out every config's table under a lock, and write them back if one has changed."""
    path = target_path(settings)
    with locked(settings.state_dir / "timings.lock"):
        exists = os.path.lexists(path)
        before = _stored_tables(path, warn) if exists else _inherited_tables(settings, warn)
        tables = dict(before)
        yield tables
        changed = {
            config: replace(table, updated=iso_date(clock.now()))
            for config, table in tables.items()
            if table != before.get(config)
        }
        if changed or (tables and not exists):
            _write(path, tables | changed)


def _stored_tables(path: Path, warn: Warn) -> dict[str, TimingTable]:
    document = read_document(path)
    # A named file must exist before the first run, and `{}` is the obvious placeholder.
    if document == {} and path.name != pytest_split.FILE_NAME:
        return {}
    if not native.is_native(document):
        raise GpushardError(
            f"{path} is in another tool's format, so it stays as it is. Convert it with "
            f"`gpushard timings import {path.name} --timings=NEW.json` and name that file instead."
        )
    sieve = Sieve(path)
    tables = native.Reader(document, path, sieve).tables()
    sieve.report(warn)
    return tables


def _inherited_tables(settings: Settings, warn: Warn) -> dict[str, TimingTable]:
    """Our file is about to hide ``.test_durations`` from every config, so it takes that over."""
    path = settings.root / pytest_split.FILE_NAME
    if settings.timings or not path.exists():
        return {}
    sieve = Sieve(path)
    table = pytest_split.read(read_document(path), path, sieve)
    sieve.report(warn)
    return {DEFAULT_CONFIG: table} if table.files else {}


def _write(path: Path, tables: Mapping[str, TimingTable]) -> None:
    data = native.render(tables).encode()
    with replacing(path) as file:
        file.write(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
