"""Read and write ``gpushard-timings.json``, which holds a table of timings for each config."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Annotated, Any, NamedTuple, TypeGuard

from pytest_gpushard import model
from pytest_gpushard.decode import DecodeError, Range, decoder_for
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.keys import normalize_key
from pytest_gpushard.model import MAX_SECONDS, FileTimings, Filters, TimingTable
from pytest_gpushard.support.files import check_version
from pytest_gpushard.support.text import plural

FILE_NAME = "gpushard-timings.json"
VERSION = 1
MAX_WORKERS = 4096
FIX = "Restore the file, or delete it and run `gpushard merge --update-timings`."


def is_possible(value: object) -> TypeGuard[float]:
    """Return whether a value from parsed JSON is a possible duration. Booleans are not."""
    return (type(value) is float or type(value) is int) and model.is_possible(value)


def rounded(seconds: float) -> float:
    """Round to three significant digits, but no coarser than 1 s and no finer than 0.1 ms."""
    if seconds >= 100:
        return float(round(seconds))
    return abs(round(float(f"{seconds:.3g}"), 4))


class DurationFilter:
    """Drops the impossible durations of one file, and reports them all in one line."""

    def __init__(self, source: object) -> None:
        self._source = source
        self._dropped = 0
        self._first = ""

    def accepts(self, value: object, place: str) -> TypeGuard[float]:
        """Return whether ``value`` is a possible duration, and count it as dropped if it is not."""
        if is_possible(value):
            return True
        self._dropped += 1
        self._first = self._first or f"{place!r:.200} is {value!r:.40}"
        return False

    def sift(self, entries: Mapping[str, Any], file: str) -> Mapping[str, float]:
        """Return those of a test file's durations that are possible."""
        if _are_surely_possible(entries.values()):
            return entries
        return {
            name: value for name, value in entries.items() if self.accepts(value, f"{file}::{name}")
        }

    def report(self, warn: Warn) -> None:
        """Warn once if any durations were dropped."""
        if self._dropped:
            warn(
                f"{self._source}: dropped {plural(self._dropped, 'impossible duration')} "
                f"(first: {self._first}). A duration is from 0 to {MAX_SECONDS:,.0f} seconds; "
                "`gpushard merge --update-timings` records them anew."
            )


# Durations are typed Any, because a bad one is dropped with a warning and the file is still read.
class _StoredFile(NamedTuple):
    tests: Mapping[str, Any] = {}
    import_seconds: Any = 0.0
    setups: Mapping[str, Any] = {}
    totals: Mapping[str, Any] = {}
    alone: tuple[str, ...] = ()
    uncut: tuple[str, ...] = ()
    groups: Mapping[str, tuple[str, ...]] = {}
    digest: str = ""
    not_passed: tuple[str, ...] | None = None
    """Tests that never passed, or have skipped since. Absent if none is known to have passed."""
    moved_from: tuple[str, ...] = ()


class _StoredTable(NamedTuple):
    files: Mapping[str, _StoredFile]
    workers: Annotated[int, Range(1, MAX_WORKERS)] = 1
    session_seconds: Any = 0.0
    filters: Filters = Filters()
    startup_seconds: Any = 0.0
    device: str = ""
    unconfirmed: Mapping[str, Any] = {}
    updated: str = ""
    preload: tuple[str, ...] = ()


def is_native(document: object) -> bool:
    """Return whether parsed JSON looks like our own timings file."""
    return isinstance(document, dict) and ("version" in document or "configs" in document)


class Reader:
    """Turns a parsed file into tables, one config at a time, so a run decodes only its own."""

    def __init__(
        self, document: Mapping[str, Any], source: object, durations: DurationFilter
    ) -> None:
        check_version(document.get("version"), VERSION, source)
        self._source = source
        self._filter = durations
        self._configs = self._decode(Mapping[str, Any], document.get("configs"), '"configs"')

    @property
    def configs(self) -> list[str]:
        """Return the names of the file's configs."""
        return list(self._configs)

    def tables(self) -> dict[str, TimingTable]:
        """Return the table of every config."""
        return {config: self.table(config) for config in self._configs}

    def table(self, config: str) -> TimingTable:
        """Return one config's table, without its impossible durations."""
        place = f"config {config!r}"
        stored: _StoredTable = self._decode(_StoredTable, self._configs[config], place)
        files = stored.files.items()
        return TimingTable(
            files={normalize_key(file): self._file(file, each) for file, each in files},
            workers=stored.workers,
            session_seconds=self._seconds(stored.session_seconds, f"session_seconds of {place}"),
            filters=stored.filters,
            startup_seconds=self._seconds(stored.startup_seconds, f"startup_seconds of {place}"),
            device=stored.device,
            unconfirmed=self._filter.sift(stored.unconfirmed, place),
            updated=stored.updated,
            preload=stored.preload,
        )

    def _file(self, file: str, stored: _StoredFile) -> FileTimings:
        tests = self._filter.sift(stored.tests, file)
        passed = () if stored.not_passed is None else tests.keys() - stored.not_passed
        return FileTimings(
            tests=tests,
            import_seconds=self._seconds(stored.import_seconds, f"import_seconds of {file}"),
            setups=self._filter.sift(stored.setups, file),
            totals=self._filter.sift(stored.totals, file),
            alone=frozenset(stored.alone),
            uncut=frozenset(stored.uncut),
            groups=stored.groups,
            digest=stored.digest,
            passed=frozenset(passed),
            moved_from=stored.moved_from,
        )

    def _seconds(self, value: object, place: str) -> float:
        return value if self._filter.accepts(value, place) else 0.0

    def _decode(self, hint: Any, value: object, place: str) -> Any:
        try:
            return decoder_for(hint)(value)
        except DecodeError as error:
            error.path.append(place)
            raise GpushardError(f"{self._source}: {error}. {FIX}") from None


def render(tables: Mapping[str, TimingTable]) -> str:
    """Return the file's text. Equal tables give equal text, and empty fields are left out."""
    configs = {config: _table_entry(tables[config]) for config in sorted(tables)}
    return json.dumps({"version": VERSION, "configs": configs}, indent=2, ensure_ascii=True) + "\n"


def _are_surely_possible(values: Collection[Any]) -> bool:
    """Return True if all durations are valid floats. False means that each must be checked.

    This saves a call for each value. If none is negative, their sum bounds them all, and is NaN if
    any of them is.
    """
    if not set(map(type, values)) <= {float}:
        return False
    return bool(min(values, default=0) >= 0 and sum(values) <= MAX_SECONDS)


def _table_entry(table: TimingTable) -> dict[str, Any]:
    facts = {
        "updated": table.updated,
        "device": table.device,
        "workers": table.workers,
        "startup_seconds": rounded(table.startup_seconds),
        "session_seconds": rounded(table.session_seconds),
        "unconfirmed": dict(sorted(table.unconfirmed.items())),
        "filters": _without_empty(asdict(table.filters)),
        "preload": table.preload,
    }
    files = {file: _file_entry(table.files[file]) for file in sorted(table.files)}
    return {**_without_empty(facts), "files": files}


def _file_entry(file: FileTimings) -> dict[str, Any]:
    entry = _without_empty(
        {
            "digest": file.digest,
            "moved_from": file.moved_from,
            "import_seconds": rounded(file.import_seconds),
            "setups": _sorted_and_rounded(file.setups),
            "totals": _sorted_and_rounded(file.totals),
            "alone": sorted(file.alone),
            "uncut": sorted(file.uncut),
            "groups": {name: sorted(file.groups[name]) for name in sorted(file.groups)},
            "tests": _sorted_and_rounded(file.tests),
        }
    )
    if file.passed:  # Most tests pass, so the others make the shorter list.
        entry["not_passed"] = sorted(file.tests.keys() - file.passed)
    return entry


def _sorted_and_rounded(durations: Mapping[str, float]) -> dict[str, float]:
    return {name: rounded(durations[name]) for name in sorted(durations)}


def _without_empty(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
