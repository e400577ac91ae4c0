"""The text of a report, fit to be stored."""

import os

import pytest

Report = pytest.TestReport | pytest.CollectReport

MAX_MESSAGE = 500
MAX_DETAILS = 20_000
_TOKEN_VARIABLES = ("GITHUB_TOKEN", "GH_TOKEN")


def skip_reason(report: Report) -> str:
    if isinstance(report.longrepr, tuple):
        return storable(report.longrepr[2].removeprefix("Skipped: "), MAX_MESSAGE)
    return storable(getattr(report, "wasxfail", ""), MAX_MESSAGE)


def failure_message(report: Report) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).strip().splitlines()
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return storable(next(iter(errors if errors and not crash else lines), ""), MAX_MESSAGE)


def failure_text(report: Report) -> str:
    sections = [f"--- {title} ---\n{content}" for title, content in report.sections]
    return storable("\n".join([_indented(report.longreprtext), *sections]), MAX_DETAILS)


def failure_line(report: Report, item: pytest.Item) -> int:
    """The innermost line of the traceback that is in the test's file, else the test's own."""
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", ())
    for entry in reversed(entries):
        place = getattr(entry, "reprfileloc", None)
        if place and os.path.basename(place.path) == item.path.name:
            return int(place.lineno)
    line = item.location[1]
    return 0 if line is None else max(line + 1, 0)


def _indented(text: str) -> str:
    """pytest strips the text, and with it the margin of a traceback's first line of source."""
    return f"    {text}" if text.startswith(("def ", "async def ", "@")) else text


def storable(text: str, limit: int) -> str:
    """Text without our tokens, and with its middle left out where it is too long."""
    for token in filter(None, map(os.environ.get, _TOKEN_VARIABLES)):
        text = text.replace(token, "***")
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-limit // 2 :]}"
