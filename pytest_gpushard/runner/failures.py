"""Turn a report's failure into text that is fit to be stored.

A text is masked before it is shortened, because a cut could leave half of a secret. ``secrets``
are those to mask, and are by default those of the present environment.
"""

import os
import re
from collections.abc import Sequence
from itertools import dropwhile, islice

import pytest

from pytest_gpushard.support.secrets import Secrets
from pytest_gpushard.support.text import without_escapes

Report = pytest.TestReport | pytest.CollectReport

_PLUMBING = ("_pytest", "pluggy", "execnet", "xdist", "pytest_gpushard")
MAX_MESSAGE = 500
MAX_DETAILS = 20_000
_STEPS = ("setup", "call", "teardown")

_CAPTURED = re.compile(rf"Captured \w+ (?P<step>{'|'.join(_STEPS)})")
_BARE_EXCEPTION = re.compile(r"[\w.]+:?")
_DOCTEST_SOURCE = re.compile(r"\d{3,} ")
_DIFFERENCE = re.compile(
    r"Mismatched elements|(Max|Greatest) absolute difference|ACTUAL:|DESIRED:|Expected .* got|Got:"
)
"""How NumPy, PyTorch and doctest start the lines that compare two values."""


def storable(text: str, limit: int, secrets: Sequence[Secrets] = ()) -> str:
    """Remove colour codes and secrets from text, and its middle if it is too long."""
    if text:
        text = without_escapes(text)
        for each in secrets or [Secrets(os.environ)]:
            text = each.mask(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-limit // 2 :]}"


def with_present_secrets(earlier: Sequence[Secrets]) -> list[Secrets]:
    """Add the environment's secrets to some earlier ones, unless they are the same."""
    now = Secrets(os.environ)
    return [*(each for each in earlier if vars(each) != vars(now)), now]


def skip_reason(report: Report, secrets: Sequence[Secrets] = ()) -> str:
    """Return why a test was skipped or expected to fail."""
    if isinstance(report.longrepr, tuple):
        return storable(report.longrepr[2].removeprefix("Skipped: "), MAX_MESSAGE, secrets)
    return storable(getattr(report, "wasxfail", ""), MAX_MESSAGE, secrets)


def failure_message(report: Report, secrets: Sequence[Secrets] = ()) -> str:
    """Return one line that says why a test failed."""
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = without_escapes(crash.message if crash else report.longreprtext).splitlines()
    if not crash:
        errors = [line[1:] for line in lines if line.startswith("E ")]
        lines = errors or list(dropwhile(_DOCTEST_SOURCE.match, lines))
    reason = _reason([line.strip() for line in lines if line.strip()])
    if crash and _BARE_EXCEPTION.fullmatch(reason):
        reason = f"{reason.rstrip(':')}: raised at {os.path.basename(crash.path)}:{crash.lineno}"
    return storable(reason, MAX_MESSAGE, secrets)


def _reason(lines: list[str]) -> str:
    """Shorten an error to its first statement, and up to two that say which values differ.

    NumPy starts its errors with a line break, so their first line is only ``AssertionError:``.
    """
    carets = [place for place, line in enumerate(lines[:-1]) if not line.strip("^~")]
    if carets and lines[0].endswith(":"):
        # A kernel compiler quotes the source first, and gives the cause below it.
        lines = [lines[0], *lines[carets[-1] + 1 :]]
    first, *rest = "\n".join(lines).replace(":\n", ": ").split("\n")
    return "; ".join([first, *islice(filter(_DIFFERENCE.match, rest), 2)])


def failure_text(*reports: Report, secrets: Sequence[Secrets] = ()) -> str:
    """Return the tracebacks of one attempt's failed reports, then its captured output.

    Each of the two is shortened by itself, because the error lies between them.
    """
    traceback = "\n\n".join(_indented(report.longreprtext) for report in reports)
    sections = dict.fromkeys(each for report in reports for each in _own_sections(report))
    output = "".join(f"\n--- {title} ---\n{content}" for title, content in sections)
    room = MAX_DETAILS - 100  # Leave space for the notes on what was left out.
    output = storable(output, max(room - len(traceback), room // 2), secrets)
    return storable(traceback, room - len(output), secrets) + output


def _own_sections(report: Report) -> list[tuple[str, str]]:
    """Return a report's sections, without the output of the test's earlier attempts.

    pytest collects output on the item, so a retry's report holds that of every attempt. An attempt
    starts where a title comes again, or where the steps start over.
    """
    captured: dict[str, str] = {}
    others, reached = [], 0
    for title, content in report.sections:
        if match := _CAPTURED.fullmatch(title):
            step = _STEPS.index(match["step"])
            if title in captured or step < reached:
                captured.clear()
            captured[title], reached = content, step
        else:
            others.append((title, content))
    return [*captured.items(), *others]


def failure_line(report: Report, item: pytest.Item) -> int:
    """Return the innermost traceback line in the test's file, or else the test's first line."""
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", ())
    places = [getattr(entry, "reprfileloc", None) for entry in reversed(entries)]
    # With --tb=line, no or native, a report knows only where the error was raised.
    for place in (*places, getattr(report.longrepr, "reprcrash", None)):
        if place and os.path.basename(place.path) == item.path.name:
            return int(place.lineno)
    line = item.location[1]
    return 0 if line is None else max(line + 1, 0)


def _indented(text: str) -> str:
    """Restore the margin of a traceback's first line of source, which pytest strips."""
    return f"    {text}" if text.startswith(("def ", "async def ", "@")) else text


def is_plumbing(path: str) -> bool:
    """Return whether a file belongs to pytest, xdist or this plugin."""
    return any(f"{os.sep}{name}{os.sep}" in path for name in _PLUMBING)


def text_of(value: object) -> str:
    """Return ``str(value)``, or the name of its type if that raises."""
    try:
        return "".join(str(value))  # The join also gets rid of a subclass of str.
    except Exception:
        return f"<{type(value).__name__}>"
