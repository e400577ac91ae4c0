"""Write the reports that ``--cov-report`` asked the shards for."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.support.files import read_text, write_text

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
TERMINAL_KINDS = ("term", "term-missing")


def terminal_table(cov: "Coverage", files: Sequence[str], asked: Mapping[str, str]) -> list[str]:
    """Return the lines of the terminal report, if one was asked for."""
    if not any(kind in asked for kind in TERMINAL_KINDS):
        return []
    table = io.StringIO()
    cov.report(
        files,
        show_missing="term-missing" in asked or None,
        skip_covered="skip-covered" in asked.values() or None,
        file=table,
    )
    return table.getvalue().splitlines()


def checked_destination(path: Path) -> Path:
    """Return a path that an archive names, if it is in the working folder and not git's own."""
    real, here = Path(os.path.realpath(path)), Path.cwd().resolve()
    if not real.is_relative_to(here) or ".git" in map(str.lower, real.relative_to(here).parts):
        raise GpushardError(
            f"{path} is outside the merge's working folder, or in .git. "
            "Give --cov-report another path."
        )
    return path


def write_report(cov: "Coverage", files: Sequence[str], kind: str, path: Path) -> None:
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
