"""Combine the shards' archives through coverage.py, into one total and its reports."""

import io
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpushard.code_coverage.archive import INSTALLED, Archive, add_archive
from pytest_gpushard.compat.coverage import judge_coverage
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.support.files import content_digest, read_text, replacing, write_text

if TYPE_CHECKING:
    from coverage import Coverage


REPORT_OPTIONS = (
    *("report:exclude_lines", "report:partial_branches", "report:partial_branches_always"),
    *("report:precision", "report:show_missing", "report:skip_covered", "report:skip_empty"),
    *("report:sort", "report:contexts", "run:source", "xml:package_depth"),
    *("html:title", "html:show_contexts", "html:skip_covered", "html:skip_empty"),
    *("json:pretty_print", "json:show_contexts", "lcov:line_checksums"),
)
"""The options that a merge takes from a shard. None of them loads code or names an output."""

DESTINATION_OPTIONS = {
    "html": "html:directory",
    "xml": "xml:output",
    "json": "json:output",
    "lcov": "lcov:output",
}
_TERMINAL_KINDS = ("term", "term-missing")


@dataclass(frozen=True)
class Total:
    """Holds the coverage of all shards of a group."""

    percent: float
    shown: str
    """The percentage as coverage.py shows it, at the configured precision."""
    required: float
    is_enough: bool
    table: Sequence[str] = ()
    reports: Sequence[str] = ()
    """The paths of the reports that were written."""

    def describe(self) -> str:
        """Return the total in one sentence."""
        required = f", and {self.required:g}% is required" if self.required else ""
        return f"Coverage is {self.shown}%{required}."

    def lines(self) -> list[str]:
        """Return the lines for a terminal."""
        written = [f"Coverage reports: {', '.join(self.reports)}"] if self.reports else []
        return [f"  {line}" for line in (*self.table, self.describe(), *written)]

    def as_data(self) -> dict[str, Any]:
        """Return the data for ``--json``."""
        return {"percent": self.percent, "required": self.required, "reports": list(self.reports)}


@dataclass(frozen=True)
class Folders:
    """Says where a merge finds sources, and where it writes."""

    root: Path
    """The shards' rootdir in this checkout."""
    copies: Path
    """For the sources that the checkout lacks."""
    reports: Path


def combine(archives: Sequence[Archive], required: float, folders: Folders, warn: Warn) -> Total:
    """Return the total and write the reports, or raise ``GpushardError`` if there is no total."""
    try:
        from coverage import CoverageException
    except ImportError:
        raise GpushardError(
            "coverage.py is not installed for the merge. Run `pip install coverage`."
        ) from None
    places = _place_sources(archives, folders)
    if not (files := sorted(map(str, places.values()))):
        raise GpushardError("no shard measured any file. Check the value of --cov.")
    asked = {kind: where for each in archives for kind, where in each.note.reports.items()}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            cov = _joined(archives, places, folders.root, Path(scratch))
            percent = cov.report(files, file=io.StringIO(), output_format="total")
            shown, is_enough = judge_coverage(cov, percent, required)
            table = _terminal_table(cov, files, asked)
        except (CoverageException, sqlite3.Error, ImportError, TypeError, ValueError) as error:
            raise GpushardError(
                f"coverage.py says: {str(error).rstrip('.')}. Give all shards the same --cov "
                "options, and the merge their version of Python and their coverage plugins."
            ) from None
        written = []
        for kind, where in {"data": "", **asked}.items():
            if kind in _TERMINAL_KINDS:
                continue
            try:
                if kind == "data":
                    with replacing(_checked_destination(folders.reports / ".coverage")) as file:
                        file.write(Path(cov.get_data().data_filename()).read_bytes())
                else:
                    path = _checked_destination(folders.reports / (where or f"coverage-{kind}"))
                    _write_report(cov, files, kind, path)
                    written.append(str(path))
            except (GpushardError, CoverageException, OSError, TypeError, ValueError) as error:
                warn(f"the coverage report {kind!r} is not written: {error}")
    return Total(percent, shown, required, is_enough, table, written)


def _place_sources(archives: Sequence[Archive], folders: Folders) -> dict[str, Path]:
    """Return where each reported file is here: in the checkout if that has it, else in a copy."""
    digests = {name: digest for each in archives for name, digest in each.note.reported.items()}
    sources = {name: source for each in archives for name, source in each.sources.items()}
    for each in archives:
        for name, source in each.sources.items():
            # A generated file may hold each job's own date, which moves no line.
            if source.count(b"\n") != sources[name].count(b"\n"):
                raise GpushardError(
                    f"the shards measured different versions of {name}. "
                    "Give them the same code, or omit the file in coverage's configuration."
                )
    shutil.rmtree(folders.copies, ignore_errors=True)
    places = {}
    for name, digest in digests.items():
        own = [name]
        if name.startswith(INSTALLED):
            inner = name.removeprefix(INSTALLED)
            own += [each for each in (inner, f"src/{inner}") if each not in digests]
        paths = (folders.root / each for each in own)
        place = next((p for p in paths if p.is_file() and content_digest(p) == digest), None)
        if place is None:
            if name not in sources:
                raise GpushardError(
                    f"the checkout lacks the {name} that was measured, and no shard passed it on, "
                    "since it holds a secret. Omit the file in coverage's configuration."
                )
            place = folders.copies / name
            with replacing(place) as file:
                file.write(sources[name])
        places[name] = place.resolve()
    return places


def _joined(
    archives: Sequence[Archive], places: Mapping[str, Path], root: Path, scratch: Path
) -> "Coverage":
    """Return a ``Coverage`` with all the data, under this machine's paths."""
    from coverage import Coverage, CoverageData, CoverageException

    joined = CoverageData(str(scratch / "joined"))
    for archive in archives:
        add_archive(joined, archive, lambda name: places.get(name, root / name))
    # Only the checkout's own configuration may load plugins, as for Cython or templates.
    needs_plugins = any(map(joined.file_tracer, joined.measured_files()))
    cov = Coverage(data_file=joined.data_filename(), config_file=needs_plugins)
    options = json.loads(archives[-1].note.options)
    for name in options.keys() & REPORT_OPTIONS:
        with suppress(CoverageException):  # An older coverage.py lacks it.
            cov.set_option(name, options[name])
    # The shards have chosen the files. To leave one out here could lift the total.
    cov.set_option("report:include", None)
    cov.set_option("report:omit", None)
    cov.set_option("report:ignore_errors", False)
    cov.set_option("run:relative_files", False)
    cov.load()
    return cov


def _terminal_table(cov: "Coverage", files: Sequence[str], asked: Mapping[str, str]) -> list[str]:
    """Return the lines of the terminal report, if one was asked for."""
    if not any(kind in asked for kind in _TERMINAL_KINDS):
        return []
    table = io.StringIO()
    cov.report(
        files,
        show_missing="term-missing" in asked or None,
        skip_covered="skip-covered" in asked.values() or None,
        file=table,
    )
    return table.getvalue().splitlines()


def _checked_destination(path: Path) -> Path:
    """Return a path that an archive names, if it is in the working folder and not git's own."""
    real, here = Path(os.path.realpath(path)), Path.cwd().resolve()
    if not real.is_relative_to(here) or ".git" in map(str.lower, real.relative_to(here).parts):
        raise GpushardError(
            f"{path} is outside the merge's working folder, or in .git. "
            "Give --cov-report another path."
        )
    return path


def _write_report(cov: "Coverage", files: Sequence[str], kind: str, path: Path) -> None:
    """Write one report."""
    if kind == "html":
        cov.html_report(files, directory=str(path))
    elif kind == "annotate":
        cov.annotate(files, directory=str(path))
    elif kind in ("markdown", "markdown-append"):
        table = io.StringIO()
        cov.report(files, file=table, output_format="markdown")
        before = read_text(path) if kind == "markdown-append" and path.exists() else ""
        write_text(path, before + table.getvalue())
    elif kind in DESTINATION_OPTIONS:
        # An absolute path, since coverage.py would take "-" for the standard output.
        getattr(cov, f"{kind}_report")(files, outfile=str(path.absolute()))
    else:
        raise GpushardError("this kind is unknown. Upgrade pytest-gpushard.")
