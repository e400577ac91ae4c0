"""Import the durations that other tools recorded: JUnit XML, pytest-split's and PyTorch's files.

PyTorch's hold the summed time of each file or class, in one table for each job and config.
"""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from xml.parsers import expat

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.keys import join_key, normalize_key
from pytest_gpushard.model import FileTimings, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import parse_json, read_text
from pytest_gpushard.timings import native, read_pytest_split, without_xdist_group
from pytest_gpushard.timings.native import DurationFilter, rounded
from pytest_gpushard.timings.update import editing, target_path

MAX_DEPTH = 100
"""The most levels of elements, and the most parts of a dotted class name."""

_JUNIT_FIX = "Give the report that `pytest --junitxml` wrote."
_WHOLE_FILE = ("collection skipped", "collection failure")
_CUT_OFF = {
    expat.errors.codes[message]
    for message in (
        expat.errors.XML_ERROR_NO_ELEMENTS,
        expat.errors.XML_ERROR_UNCLOSED_TOKEN,
        expat.errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
    )
}

DEFAULT = "default"

_FIX = "Give a pytest-split .test_durations, a JUnit report or PyTorch's test-times.json."


class Case(NamedTuple):
    """Holds one run of one test."""

    file: str
    name: str
    seconds: float
    completed: bool
    """False for a skip or a failure, whose time says little about the test."""


@dataclass(frozen=True)
class Lookup:
    """Says which job's and config's table to read, and which folder its paths start from."""

    job: str = DEFAULT
    config: str = DEFAULT
    prefix: str = "test/"


@dataclass
class Sums:
    """Holds the summed seconds of each file, and of each class by file."""

    files: dict[str, float] = field(default_factory=dict)
    classes: dict[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Export:
    """Holds the content of another tool's file, as XML text or as parsed JSON."""

    path: Path
    xml: str = ""
    document: Any = None

    @classmethod
    def read(cls, path: Path) -> "Export":
        """Read a file, and tell XML from JSON by its content. Refuse gpushard's own format."""
        text = read_text(path).lstrip()
        if text.startswith("<"):
            return cls(path, xml=text)
        document = parse_json(text, path, _FIX)
        if native.is_native(document):
            raise GpushardError(f"{path} needs no import. Name it in the `timings` setting.")
        return cls(path, document=document)

    @property
    def is_pytorch(self) -> bool:
        """Return whether this is one of PyTorch's files of test times."""
        return is_pytorch(self.document)


@dataclass(frozen=True)
class ImportSummary:
    """Says how many tests and files were imported, and into which file and config."""

    path: Path
    config: str
    tests: int
    files: int


def import_timings(
    settings: Settings,
    exports: Sequence[Export],
    lookup: Lookup,
    workers: int | None,
    warn: Warn,
) -> ImportSummary:
    """Add the exports to the current config's table. Write nothing unless all can be read."""
    cases, sums = _gather(exports, settings.root, lookup, warn)
    files = {*(case.file for case in cases), *sums.files, *sums.classes}
    if not files:
        names = ", ".join(str(each.path) for each in exports)
        raise GpushardError(f"found no durations in {names}. {_FIX}")
    with editing(settings, warn) as tables:
        table = tables.get(settings.config, TimingTable())
        table = _with_sums(_with_cases(table, cases), sums, warn)
        tables[settings.config] = replace(table, workers=workers or table.workers)
    if absent := sorted(file for file in files if not os.path.exists(settings.root / file)):
        warn(
            f"{len(absent):,} of {len(files):,} imported files are not under {settings.root} "
            f"(first: {absent[0]!r:.200}). Check the folder and --prefix; "
            "`gpushard merge --update-timings` drops files that are gone."
        )
    tests = len({(case.file, case.name) for case in cases})
    return ImportSummary(target_path(settings), settings.config, tests, len(files))


def job_from(environ: Mapping[str, str]) -> str:
    """Return the job's name from the environment, derived as PyTorch's test runner does it."""
    job = re.split(r" / test(?:-osdc)? \(", environ.get("JOB_NAME", ""))[0]
    return job or environ.get("BUILD_ENVIRONMENT") or DEFAULT


def _gather(
    exports: Sequence[Export], root: Path, lookup: Lookup, warn: Warn
) -> tuple[list[Case], Sums]:
    """Return the times of single tests, and the sums of files and classes, from all exports."""
    cases, sums = [], Sums()
    for export in exports:
        if export.xml:
            cases += _read_junit(export.xml, export.path, root, warn)
        elif export.is_pytorch:
            found = _read_pytorch(export.document, export.path, lookup, warn)
            sums.files |= found.files
            sums.classes |= found.classes
        else:
            table = read_pytest_split(export.document, export.path, warn)
            cases += (
                Case(file, name, seconds, completed=True)
                for file, timings in table.files.items()
                for name, seconds in timings.tests.items()
            )
    return cases, sums


def _with_cases(table: TimingTable, cases: Iterable[Case]) -> TimingTable:
    """Return the table with each test set to the median of its completed runs.

    The time of a skip or a failure is used only for a test that has no other time.
    """
    runs: dict[str, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        runs[case.file][case.name].append(case)
    files = dict(table.files)
    for file, by_name in runs.items():
        old = files.get(file, FileTimings())
        tests = dict(old.tests)
        for name, found in by_name.items():
            completed = [case.seconds for case in found if case.completed]
            if completed or name not in tests:
                tests[name] = rounded(median(completed or [case.seconds for case in found]))
        files[file] = replace(old, tests=tests, totals={})
    return replace(table, files=files)


def _with_sums(table: TimingTable, sums: Sums, warn: Warn) -> TimingTable:
    """Return the table with the sums of files and classes added.

    A file that has a time for each test gets no sum, because its tests would count twice.
    """
    files, timed_by_test = dict(table.files), 0
    for file in sums.files.keys() | sums.classes.keys():
        old = files.get(file, FileTimings())
        if old.tests:
            timed_by_test += 1
            continue
        whole = sums.files.get(file, sum(old.totals.values()))
        files[file] = replace(old, totals=_totals(whole, sums.classes.get(file, old.totals)))
    if timed_by_test:
        warn(
            f"{timed_by_test:,} of the files have a time for each test, which they keep in "
            "place of the imported sums. Import into a config of its own to use the sums."
        )
    return replace(table, files=files)


def _totals(whole: float, classes: Mapping[str, float]) -> dict[str, float]:
    """Return each class's total, with the rest of the file's time under the key ``""``."""
    totals = {name: rounded(seconds) for name, seconds in classes.items() if name}
    rest = rounded(max(whole - sum(totals.values()), 0.0))
    return {**totals, "": rest} if rest or not totals else totals


@dataclass(slots=True)
class _Element:
    """Holds the attributes of one ``<testcase>`` element."""

    classname: str
    name: str
    file: str
    time: str
    completed: bool = True
    is_test: bool = True


def _read_junit(text: str, source: object, root: Path, warn: Warn) -> list[Case]:
    """Return the report's tests. The files under ``root`` tell module names from class names."""
    duration_filter = DurationFilter(source)
    places: dict[tuple[str, str], tuple[str, Sequence[str]] | None] = {}
    cases, unplaced = [], []
    for element in _Parser(source).parse(text):
        hints = (element.classname, element.file)
        if hints not in places:
            places[hints] = _place(*hints, root)
        if (place := places[hints]) is None:
            unplaced.append(element.classname or element.name)
            continue
        file, classes = place
        name = "::".join([*classes, without_xdist_group(element.name)])
        seconds = _number(element.time)
        if duration_filter.accepts(seconds, join_key(file, name)):
            cases.append(Case(file, name, seconds, element.completed))
    duration_filter.report(warn)
    if unplaced:
        problem = (
            f"{source}: no file under {root} matches {len(unplaced):,} of its tests (first: "
            f"{unplaced[0]!r:.200}). Import in the checkout that the report was made in."
        )
        if not cases:
            raise GpushardError(problem)
        warn(problem)
    return cases


class _Parser:
    """Collects a report's test cases, without keeping their output in memory."""

    def __init__(self, source: object) -> None:
        self._source = source
        self._open: list[str] = []
        self._cases: list[_Element] = []

    def parse(self, text: str) -> list[_Element]:
        """Return the elements that are tests, leaving out files that were not collected."""
        parser = expat.ParserCreate()
        parser.StartDoctypeDeclHandler = self._doctype
        parser.StartElementHandler = self._start
        parser.EndElementHandler = lambda tag: self._open.pop()
        try:
            parser.Parse(text, True)
        except expat.ExpatError as error:
            problem = "it is truncated" if error.code in _CUT_OFF else "bad XML"
            raise GpushardError(
                f"{self._source}, line {error.lineno}: {problem} "
                f"({expat.ErrorString(error.code)}). {_JUNIT_FIX}"
            ) from None
        return [case for case in self._cases if case.is_test and case.name]

    def _doctype(self, name: str, system: object, public: object, declares: int) -> None:
        self._check_root(name)
        if declares:
            raise GpushardError(
                f"{self._source} declares XML entities or defaults, which can grow without "
                f"bound and are refused. {_JUNIT_FIX}"
            )

    def _check_root(self, tag: str) -> None:
        if tag not in ("testsuites", "testsuite"):
            kind = "HTML" if tag.lower() == "html" else f"XML of the kind {tag!r:.40}"
            raise GpushardError(f"{self._source} is {kind}, not a JUnit report. {_JUNIT_FIX}")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if not self._open:
            self._check_root(tag)
        elif len(self._open) >= MAX_DEPTH:
            raise GpushardError(f"{self._source} is nested over {MAX_DEPTH} deep. {_JUNIT_FIX}")
        elif tag == "testcase":
            classname, name, file, time = (
                attributes.get(each, "") for each in ("classname", "name", "file", "time")
            )
            self._cases.append(_Element(classname, name, file, time))
        elif tag in ("skipped", "failure", "error") and self._open[-1] == "testcase":
            case = self._cases[-1]
            # pytest reports an expected failure as skipped, although the test ran.
            case.completed = attributes.get("type") == "pytest.xfail"
            case.is_test = attributes.get("message") not in _WHOLE_FILE
        self._open.append(tag)


def _number(text: str) -> object:
    """Return ``text`` as a float, or unchanged so that a warning can quote it."""
    try:
        return float(text)
    except ValueError:
        return text


def _place(classname: str, file: str, root: Path) -> tuple[str, Sequence[str]] | None:
    """Return the file and classes that a name like ``tests.test_dot.TestDot`` means, or None."""
    file = normalize_key(file)
    parts = classname.replace("\\", ".").replace("/", ".").split(".")
    if len(parts) > MAX_DEPTH:
        return None
    dotted, module = ".".join(["", *parts, ""]), file.removesuffix(".py").replace("/", ".")
    if file and f".{module}." in dotted:
        return file, dotted.partition(f".{module}.")[2].split(".")[:-1]
    # For an inherited test, `file` names the base class's file, so search the checkout first.
    # The second search skips the word that --junit-prefix puts in front.
    if found := _search(root, "", parts) or _search(root, "", parts[1:]):
        return found
    return (file, parts) if file and classname.isidentifier() else None


def _search(root: Path, folder: str, parts: Sequence[str]) -> tuple[str, Sequence[str]] | None:
    """Find the file that a dotted name starts with, and return it with the remaining parts.

    Names of folders and files may hold dots too, so every split that exists on disk is tried.
    """
    for length in range(1, len(parts) + 1):
        name, rest = ".".join(parts[:length]), parts[length:]
        if not name.strip("."):
            continue
        path = folder + name
        if os.path.isdir(root / path) and (found := _search(root, f"{path}/", rest)):
            return found
        if os.path.isfile(root / f"{path}.py"):
            return f"{path}.py", rest
    return None


def is_pytorch(document: object) -> bool:
    """Return whether the document is nested as PyTorch's are: job, then config, then table."""
    if not isinstance(document, dict) or not any(document.values()):
        return False
    return all(
        isinstance(job, dict) and all(isinstance(table, dict) for table in job.values())
        for job in document.values()
    )


def _read_pytorch(document: Mapping[str, Any], source: object, lookup: Lookup, warn: Warn) -> Sums:
    """Return the sums in the table that ``lookup`` selects."""
    sums, duration_filter = Sums(), DurationFilter(source)
    folder = normalize_key(lookup.prefix).rstrip("/")
    for name, value in _choose(document, source, lookup, warn).items():
        file = normalize_key(f"{folder or '.'}/{name}.py")
        if isinstance(value, dict):
            sums.classes[file] = duration_filter.sift(value, file)
        elif duration_filter.accepts(value, file):
            sums.files[file] = value
    duration_filter.report(warn)
    return sums


def _choose(
    document: Mapping[str, Any], source: object, lookup: Lookup, warn: Warn
) -> dict[str, Any]:
    """Return the wanted table, else the default job's for that config, else the default one.

    As in PyTorch, tables are never mixed.
    """
    wanted = (lookup.job, lookup.config)
    for job, config in (wanted, (DEFAULT, lookup.config), (DEFAULT, DEFAULT)):
        table: dict[str, Any] | None = document.get(job, {}).get(config)
        if table is None:
            continue
        if (job, config) != wanted:
            warn(
                f"{_absent(source, lookup)}, so job {job!r}, config {config!r} stands in. "
                f"{_hint(document, lookup)}"
            )
        return table
    raise GpushardError(f"{_absent(source, lookup)}, and no default. {_hint(document, lookup)}")


def _absent(source: object, lookup: Lookup) -> str:
    return f"{source} has no times for job {lookup.job!r}, config {lookup.config!r}"


def _hint(document: Mapping[str, Any], lookup: Lookup) -> str:
    if lookup.job in document:
        return f"Choose a --config from: {', '.join(map(repr, sorted(document[lookup.job])))}."
    nearest = difflib.get_close_matches(lookup.job, document, n=1, cutoff=0)
    return f"The nearest --job is {nearest[0]!r}."
