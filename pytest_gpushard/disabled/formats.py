"""Read a disabled list in any format, which is recognised by its content, and write our own.

The formats are our JSON, text lists, PyTorch's JSON, GitHub's search results and ``DISABLED``
issues. Ours is sorted, so that its diffs stay small.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

from pytest_gpushard.disabled.entries import MAX_LENGTH, PYTORCH_NAME, BadEntry, Entry, parse_target
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.support.downloads import MAX_BYTES
from pytest_gpushard.support.files import check_version, locked, parse_json, read_text, write_stored

_Rows = Iterable[tuple[str, object]]
"""Pairs of a place in the list and the fields that ``entry_from`` takes."""

_MARKUP = ("{", "[", "<")
_JSON_SCALAR = re.compile(r'null|true|false|-?[0-9.]+|".*"')
AGGREGATE_PHRASE = "disable the following tests:"
_AGGREGATE_LINE = re.compile(r"(.*[^:]):([\w\s,.+-]*)")
_GAP = re.compile(r"[,;]\s*|\s+")
_MARKER = re.compile(r"SKIP\b:?|#")
_BARE_TEST = re.compile(r"test\w*(?:\[.*)?", re.IGNORECASE)
_PYTHON_ID = re.compile(r"[^:]*\.py(?:::.*[^:])?")
_MORE_SELECTION = re.compile(r"--?[a-z]|[^\s(#]*(?:\.py\b|::)")
_MACHINE = re.compile(r"full:([\w.-]+)/")
_YAML_LINE = re.compile(
    r"""
    (?: --- | \.\.\. | %YAML | -                                # A document's bounds, or an item.
      | (?: "[^"]*" | '[^']*' | [^\s\[]+ (?:\[[^\[\]]*\])? | (?!test_)[\w ]+ ) (?<!:):  # A key.
    ) (?:\s|$)
    """,
    re.VERBOSE,
)

VERSION = 1
FIX = "Correct the list, or restore it."
_FIELDS = ("test", "reason", "issue", "platforms", "expires", "action", "added")


def parse_list(text: str, source: str, warn: Warn) -> list[Entry]:
    """Return the entries of a list in any format.

    A bad entry is left out with a warning. Text that is no list at all raises ``GpushardError``.
    """
    content = text.strip()
    if "\n<<<<<<< " in "\n" + text:
        raise GpushardError(f"{source} holds an unresolved merge conflict. Resolve it.")
    if "\0" in text:
        raise _not_a_list(source, "It holds a NUL byte. Save it as plain text.")
    if _JSON_SCALAR.fullmatch(content):
        raise _not_a_list(source)
    if not content.startswith(_MARKUP):
        return _read_lines(text, source, warn)
    document = parse_json(text, source, FIX)
    if isinstance(document, list):
        return _read_entries({"version": VERSION, "tests": document}, source, warn)
    if is_native(document):
        return _read_entries(document, source, warn)
    if "items" in document:
        return _read_search(document, source, warn)
    return _read_condensed(document, source, warn)


def parse_issue(title: str, body: str | None, url: str, warn: Warn) -> list[Entry]:
    """Return the entries of a ``DISABLED ...`` issue, or none for any other issue.

    A single issue names one test in its title. An aggregate issue has the title ``DISABLED MULTIPLE
    ...``, and lists its tests in a code block.
    """
    if not title.startswith("DISABLED "):
        return []
    subject = title.removeprefix("DISABLED ").strip()
    if subject.startswith("MULTIPLE "):
        tests = list(_aggregate_lines(body or ""))
        if not tests:
            warn(f"{url}: no code block follows {AGGREGATE_PHRASE!r}. Add one.")
    elif " / " in subject and "::" not in subject:
        return []  # PyTorch disables whole jobs this way.
    else:
        tests = [(subject, _platform_lines(body or ""))]
    rows = []
    for test, labels in tests:
        if _is_specific(test):
            rows.append((url, {"test": test, "issue": url, "platforms": labels}))
        else:
            warn(f"{url}: {test[:200]!r} is no test. Give a node id or `test_x (module.Class)`.")
    return _entries(rows, warn)


def entry_from(row: object, place: str) -> Entry:
    """Return the entry in a row of JSON, which may be just its ``test``, or raise ``BadEntry``."""
    if isinstance(row, str):
        row = {"test": row}
    if not isinstance(row, dict) or not isinstance(row.get("test"), str):
        raise BadEntry('it has no "test". Give a node id, or an object with one under that key')
    # Ignoring a misspelt "platforms" or "expires" would disable the test everywhere, for good.
    if unknown := row.keys() - _FIELDS:
        raise BadEntry(f"the key {min(unknown)!r} is unknown. Use {', '.join(_FIELDS)}")
    test = row["test"].strip()
    parse_target(test)
    action = row.get("action", "skip")
    if isinstance(action, str):
        action = action.strip().lower()
    if action not in ("skip", "quarantine"):
        raise BadEntry('"action" is unknown. Use "skip" or "quarantine"')
    issue = row.get("issue")
    return Entry(
        test,
        reason=_text(row, "reason"),
        issue=str(issue) if type(issue) is int else _text(row, "issue"),
        platforms=_labels(row.get("platforms", [])),
        expires=_day(row, "expires"),
        action=action,
        added=_day(row, "added"),
        place=place,
    )


def as_row(entry: Entry) -> dict[str, Any]:
    """Return an entry as a JSON object with every field."""
    return {
        "test": entry.test,
        "reason": entry.reason,
        "issue": entry.issue,
        "platforms": sorted(set(entry.platforms)),
        "expires": entry.expires and entry.expires.isoformat(),
        "action": entry.action,
        "added": entry.added and entry.added.isoformat(),
    }


def render(entries: Iterable[Entry]) -> str:
    """Return the list's text, sorted, without duplicates or empty fields."""
    rows = [{key: value for key, value in as_row(each).items() if value} for each in set(entries)]
    rows.sort(key=lambda row: (row["test"], json.dumps(row)))
    return json.dumps({"version": VERSION, "tests": rows}, indent=2, ensure_ascii=False) + "\n"


@contextmanager
def editing(path: Path) -> Iterator[list[Entry]]:
    """Yield a list's entries under a lock, and write them back if the block changed them."""
    with locked(_lock_file(path)):
        before = _stored_entries(path) if os.path.exists(path) else []
        entries = list(before)
        yield entries
        if render(entries) != render(before):
            write_stored(path, render(entries))


def is_native(document: object) -> bool:
    """Return whether parsed JSON looks like our own list."""
    return isinstance(document, dict) and ("version" in document or "tests" in document)


def _read_entries(document: dict[str, Any], source: str, warn: Warn) -> list[Entry]:
    """Return the entries of a parsed list, and warn of unknown keys and bad entries."""
    check_version(document.get("version"), VERSION, source)
    if not isinstance(document.get("tests"), list):
        raise GpushardError(f'{source}: "tests" must be an array. {FIX}')
    for key in sorted(document.keys() - {"version", "tests"}):
        warn(f"{source}: the key {key!r} means nothing. Remove it.")
    rows = enumerate(document["tests"], 1)
    return _entries(((f"{source}, entry {number}", row) for number, row in rows), warn)


def _stored_entries(path: Path) -> list[Entry]:
    def refuse(problem: str) -> NoReturn:
        raise GpushardError(f"{problem} A rewrite would lose it, so the file stays as it is.")

    text = read_text(path, limit=MAX_BYTES)
    # A named list must exist before the first run, and these are the obvious placeholders.
    if text.strip() in ("", "{}", "[]"):
        return []
    is_object = text.lstrip().startswith("{")
    document = parse_json(text, path, FIX) if is_object else None
    if document is None or not is_native(document):
        raise GpushardError(
            f"{path} is not in gpushard's own format, so it stays as it is. "
            "Edit it by hand, or name a new JSON file."
        )
    return _read_entries(document, str(path), refuse)


def _lock_file(path: Path) -> Path:
    """Return a lock file in the temporary folder. One beside the list could get committed."""
    digest = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"gpushard-list-{digest}.lock")


def _text(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    if not isinstance(value, str | None):
        raise BadEntry(f'"{key}" is not text. Put it in quotes')
    return value or ""


def _labels(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(x, str) and x.strip() for x in value):
        raise BadEntry('its platforms are not an array of labels. Write them as ["linux", "rocm"]')
    return tuple(sorted({each.strip().lower() for each in value}))


def _day(row: dict[str, Any], key: str) -> date | None:
    value = row.get(key)
    if value is None:
        return None
    if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value):
        with suppress(ValueError):
            return date.fromisoformat(value)
    raise BadEntry(f'"{key}" is not a date. Write it as YYYY-MM-DD')


def _read_lines(text: str, source: str, warn: Warn) -> list[Entry]:
    """Parse a text list, in which each line has a test and optionally a reason."""
    written = {
        f"{source}, line {number}": line
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not line.lstrip().startswith("#")
    }
    # Some lines of a YAML list would pass for tests, without the conditions written beside them.
    if _is_yaml(list(written.values())):
        raise GpushardError(
            f"{next(iter(written))}: this looks like YAML, which is not a format for lists of "
            "disabled tests. Write one test a line, as in `test_a.py::test_x SKIP (reason)`, "
            "or use JSON."
        )
    rows = [(place, line.strip()) for place, line in written.items()]
    for place, line in rows:
        if line.startswith(_MARKUP):
            raise GpushardError(
                f"{place}: JSON or HTML starts here, after other text. Remove one or the other."
            )
    problems: list[str] = []
    entries = _entries(rows, problems.append, _row_of)
    # Any text has a few lines that look like test names, so reject it if most lines are bad.
    if len(problems) > len(entries):
        raise _not_a_list(source, problems[0])
    for problem in problems:
        warn(problem)
    return entries


def _is_yaml(lines: Sequence[str]) -> bool:
    """Return whether these lines, none of them blank or a comment, form a YAML block."""
    if not lines or not _YAML_LINE.match(lines[0].lstrip()):
        return False
    return all(line[0] in " \t]}" or _YAML_LINE.match(line) for line in lines[1:])


def _row_of(line: str) -> dict[str, object]:
    """Return a stripped line as the fields of an entry. Raise ``BadEntry`` if it is malformed.

    For example, ``full:GH200/a.py::test_x[1, 2] SKIP (too slow)``, as TensorRT-LLM writes it,
    gives the test ``a.py::test_x[1, 2]``, the reason ``too slow`` and the platform ``GH200``.
    """
    if line.startswith(("- ", "* ", '"', "'", "`")):
        raise BadEntry(f"{line[:200]!r} starts with a bullet or a quote. Write the bare test")
    platforms = []
    if machine := _MACHINE.match(line):
        platforms, line = [machine[1]], line[machine.end() :]
    test, rest = _split(line)
    # If `-k fp8` were read as a reason, the whole file would be disabled. A second test on the
    # line would be lost in the same way.
    if _MORE_SELECTION.match(rest):
        raise BadEntry(
            f"{test[:200]!r} is followed by an option or another test. "
            "Give each test a line of its own, with no options"
        )
    return {"test": test, "reason": _reason(rest), "platforms": platforms}


def _split(line: str) -> tuple[str, str]:
    """Return the test and the text after it. Paths and parameters may hold spaces too."""
    if match := PYTORCH_NAME.match(line):
        return match[0], line[match.end() :].lstrip(",; \t")
    for gap in _GAP.finditer(line, 0, MAX_LENGTH):
        test, rest = line[: gap.start()], line[gap.end() :]
        if _ends_here(test, rest):
            return test, rest
    return line, ""


def _ends_here(test: str, rest: str) -> bool:
    """Return whether ``test`` is a whole id, so that ``rest`` is not part of it."""
    if "[" in test:
        is_closed = test.endswith(("]", "]@regexp")) and rest.count("]") <= rest.count("[")
        is_balanced = test.count("[") <= test.count("]")
        return is_closed and (is_balanced or rest.startswith("SKIP"))
    if _MARKER.match(rest) or _PYTHON_ID.fullmatch(test):
        return True
    if "::" in test:
        return False  # Other collectors put spaces in names, as in `demo.ipynb::Cell 1`.
    # The first word of a path with spaces looks like a folder or a bare name.
    if re.match(r"[^(#:]*(?:\.py\b|::|/$)", rest):
        return False
    return "/" in test or ("_" in test and bool(_BARE_TEST.fullmatch(test)))


def _reason(text: str) -> str:
    """Return the text without the ``SKIP``, ``#`` or parentheses that set it off."""
    text = re.sub(r"^(?:SKIP\b:?)?[\s#-]*", "", text)
    if text.startswith("(") and text.endswith(")"):
        return text[1:-1].strip()
    return text


def _read_condensed(document: dict[str, Any], source: str, warn: Warn) -> list[Entry]:
    """Parse PyTorch's ``{test: [number, url, platforms]}``. Its cached form lacks the number."""
    rows = []
    misshapen = []
    for number, (test, value) in enumerate(document.items(), 1):
        place = f"{source}, entry {number}"
        match value:
            case [issue, labels] | [_, issue, labels]:
                rows.append(
                    (place, {"test": test, "issue": issue or value[0], "platforms": labels})
                )
            case _:
                misshapen.append(place)
    if misshapen and not rows:
        raise _not_a_list(source)
    for place in misshapen:
        warn(f"{place}: its value has the wrong shape. Write [number, url, platforms].")
    return _entries(rows, warn)


def _read_search(document: dict[str, Any], source: str, warn: Warn) -> list[Entry]:
    """Parse a saved reply of GitHub's issue search."""
    items, total = document["items"], document.get("total_count")
    if not isinstance(items, list):
        raise _not_a_list(source)
    if document.get("incomplete_results") or (isinstance(total, int) and total > len(items)):
        raise GpushardError(
            f"{source} holds only a part of a search's results. "
            "Build the list with `gpushard disabled sync`."
        )
    entries = []
    for number, item in enumerate(items, 1):
        match item:
            case {"state": "closed"} | {"pull_request": dict()}:
                pass
            case {"title": str(title)} if isinstance(item.get("body"), str | None):
                issue = item.get("html_url") or item.get("number") or ""
                entries += parse_issue(title, item.get("body"), str(issue), warn)
            case _:
                warn(f"{source}, entry {number}: it is not an issue. Remove it.")
    return entries


def _is_specific(test: str) -> bool:
    """Return False for a folder or a bare name, which in an issue may be just a stray word."""
    try:
        target = parse_target(test)
    except BadEntry:
        return True  # Building the entry will report the exact problem.
    return bool(target.suite or (target.path and target.function) or target.path.endswith(".py"))


def _platform_lines(body: str) -> list[str]:
    pairs = (line.strip().lower().partition(":") for line in body.splitlines())
    return [label for key, _, rest in pairs if key == "platforms" for label in _split_labels(rest)]


def _aggregate_lines(body: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each test in an aggregate issue's code block, with its platform labels."""
    phrase = re.search(AGGREGATE_PHRASE, body, re.IGNORECASE)
    if not phrase:
        return
    parts = body[phrase.end() :].split("```", 2)
    if len(parts) < 3:  # No complete code block follows the phrase.
        return
    # Skip the rest of the opening fence's line, which can only name a language.
    for line in filter(None, map(str.strip, parts[1].splitlines()[1:])):
        if match := _AGGREGATE_LINE.fullmatch(line):
            yield match[1].strip(), _split_labels(match[2])
        else:
            yield line, []


def _split_labels(text: str) -> list[str]:
    return [label for label in text.split(",") if label.strip()]


def _entries(
    rows: _Rows, warn: Warn, fields_of: Callable[[Any], object] = lambda row: row
) -> list[Entry]:
    entries = []
    for place, row in rows:
        try:
            entries.append(entry_from(fields_of(row), place))
        except BadEntry as error:
            warn(f"{place}: {error}.")
    return entries


def _not_a_list(source: str, detail: str = "") -> GpushardError:
    return GpushardError(
        f"{source} is not a list of disabled tests. {detail or 'Check that it is the right file.'}"
    )
