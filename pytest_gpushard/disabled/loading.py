"""Read the lists that the settings name, and pick the entries that apply to this run."""

from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard import downloads
from pytest_gpushard.disabled.entries import Entry
from pytest_gpushard.disabled.formats import parse_list
from pytest_gpushard.disabled.platforms import Platform
from pytest_gpushard.disabled.reenabling import Reenabled
from pytest_gpushard.errors import Warn
from pytest_gpushard.settings import Settings

MAX_WARNINGS = 5
"""Of each kind, in a test run."""


class Parsed(NamedTuple):
    entries: list[Entry]
    problems: list[str]
    """Held back until it is known which copy of a URL counts."""


def load_entries(settings: Settings, warn: Warn) -> list[Entry]:
    """The entries of every list. A bad file is an error; a URL out of reach only warns."""
    entries: list[Entry] = []
    for source in dict.fromkeys(settings.disabled):
        try:
            parsed = read_list(source, settings, warn)
        except downloads.Unavailable as error:
            warn(f"{error} There is no earlier copy, so this list disables nothing.")
            continue
        _warn_briefly(parsed.problems, "bad entries", warn)
        entries += parsed.entries
    return entries


def read_list(source: Path | str, settings: Settings, warn: Warn) -> Parsed:
    return downloads.read_source(source, settings.downloads_dir, parse, warn, _emptied)


def parse(text: str, source: str) -> Parsed:
    problems: list[str] = []
    return Parsed(parse_list(text, source, problems.append), problems)


def in_force(
    entries: Iterable[Entry], platform: Platform, reenabled: Reenabled, today: date, warn: Warn
) -> list[Entry]:
    """The entries that hold here and today, and whose issue is not being fixed."""
    entries = list(entries)
    here = [each for each in entries if platform.holds(each)]
    _warn_briefly(label_problems(entries, platform), "unknown labels", warn)
    _warn_briefly(expiry_problems(here, today), "expired entries", warn)
    return [each for each in here if not has_expired(each, today) and not reenabled.covers(each)]


def has_expired(entry: Entry, today: date) -> bool:
    return entry.expires is not None and entry.expires < today


def expiry_problems(entries: Iterable[Entry], today: date) -> list[str]:
    return [
        f"{each.place}: {each.test!r} expired on {each.expires}, so it runs again. "
        "Remove the entry, or move its date."
        for each in entries
        if has_expired(each, today)
    ]


def label_problems(entries: Iterable[Entry], platform: Platform) -> list[str]:
    """One line for each unknown label, with the first place that has it."""
    places: dict[str, list[str]] = {}
    for entry in entries:
        for label in platform.unknown_labels(entry):
            places.setdefault(label, []).append(entry.place)
    return [
        f"{first}{f' (and {len(rest):,} more)' if rest else ''}: the platform {label!r} is unknown "
        "and disables nothing here. Correct it, or set it as `platform` where it holds."
        for label, (first, *rest) in places.items()
    ]


def _emptied(new: Parsed, old: Parsed) -> str:
    return "is suddenly empty" if old.entries and not new.entries else ""


def _warn_briefly(problems: list[str], kind: str, warn: Warn) -> None:
    for problem in problems[:MAX_WARNINGS]:
        warn(problem)
    if len(problems) > MAX_WARNINGS:
        warn(f"{kind}: {len(problems) - MAX_WARNINGS:,} more. `gpushard disabled check` lists all.")
