"""Read and write the zip file in which a shard leaves its coverage, beside its receipt.

It holds coverage.py's data file, the measured source files, and a note on both. The sources are
there because the merge's checkout lacks those that a shard generated or installed.
"""

import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import Receipt
from pytest_gpushard.support.files import MAX_BYTES, read_stored, replacing

if TYPE_CHECKING:
    from coverage import CoverageData

VERSION = 1
INSTALLED = "site-packages/"
"""The start of the name of a measured file that is not the checkout's."""

_NOTE, _DATA, _SOURCES = "note.json", "data.sqlite", "sources/"


@dataclass(frozen=True)
class Note:
    """Says what a shard measured, and what it was asked to report."""

    receipt: str
    """The id of the receipt that it belongs to."""
    scope: str
    """A digest of the options that decide what is measured."""
    names: Mapping[str, str]
    """By its path in the data, the name that a file has on every machine."""
    reported: Mapping[str, str]
    """By name, the digests of the files that count towards the total."""
    options: str
    """coverage.py's options for reports, as JSON."""
    reports: Mapping[str, str]
    """By kind, where each report goes. A terminal report has its modifier instead."""
    is_whole: bool
    """False if a worker died, and took its data with it."""
    lists_unused_files: bool
    """Whether the data also names the files that no test imported."""


@dataclass(frozen=True)
class Archive:
    """Holds one run's coverage."""

    note: Note
    data: bytes
    sources: Mapping[str, bytes]


def write_archive(receipt_path: Path, archive: Archive) -> None:
    """Write the archive beside a receipt."""
    with (
        replacing(_beside(receipt_path)) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped,
    ):
        zipped.writestr(_NOTE, json.dumps({"version": VERSION, **asdict(archive.note)}))
        zipped.writestr(_DATA, archive.data)
        for name, source in archive.sources.items():
            zipped.writestr(_SOURCES + name, source)


def has_archive(receipt: Receipt) -> bool:
    """Return whether a file lies where the receipt's archive belongs."""
    return _beside(Path(receipt.source)).is_file()


def read_archive(receipt: Receipt) -> Archive:
    """Return a receipt's archive, or raise ``GpushardError``. Checksums show any damage."""
    path = _beside(Path(receipt.source))
    if receipt.header.min_coverage is None:
        raise GpushardError(f"{receipt.source} is of a run without --cov.")
    if not path.is_file():
        raise GpushardError(f"{path} is missing.")
    try:
        archive = _unpack(path)
    except (OSError, EOFError, KeyError, ValueError, RuntimeError) as error:
        raise GpushardError(f"{path} is damaged ({error}).") from None
    except (zipfile.BadZipFile, zlib.error):
        raise GpushardError(f"{path} is truncated or damaged.") from None
    if archive.note.receipt != receipt.header.id:
        raise GpushardError(f"{path} belongs to another receipt.")
    return archive


def add_archive(data: "CoverageData", archive: Archive, place: Callable[[str], object]) -> None:
    """Add an archive's lines to ``data``. ``place`` gives a named file's path on this machine."""
    from coverage import CoverageData

    if not archive.note.names:
        return
    with TemporaryDirectory() as folder:
        path = Path(folder, _DATA)
        path.write_bytes(archive.data)
        own = CoverageData(str(path))
        own.read()
        if own.measured_files() != archive.note.names.keys():
            raise ValueError("a shard's data does not match its note")
        data.update(own, map_path=lambda old: str(place(archive.note.names[old])))


def _beside(receipt_path: Path) -> Path:
    stem = receipt_path.name.removesuffix(".gz").removesuffix(".jsonl")
    return receipt_path.with_name(f"{stem}.coverage.zip")


def _unpack(path: Path) -> Archive:
    with zipfile.ZipFile(path) as zipped:
        if sum(each.file_size for each in zipped.infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES >> 20} MiB")

        def read(name: str) -> bytes:
            with zipped.open(name) as member:
                return member.read(zipped.getinfo(name).file_size + 1)

        note = read_stored(Note, read(_NOTE).decode(), path, VERSION, "The file is damaged.")
        if not isinstance(json.loads(note.options), dict):
            raise ValueError("its options are no table")
        for name in (*note.names.values(), *note.reported):
            windows = PureWindowsPath(name)  # It knows both separators, and drives.
            if windows.anchor or ".." in windows.parts or not windows.parts:
                raise ValueError(f"{name!r} is not a path inside the project")
        present = set(zipped.namelist())
        sources = {n: read(_SOURCES + n) for n in note.reported if _SOURCES + n in present}
        return Archive(note, read(_DATA), sources)
