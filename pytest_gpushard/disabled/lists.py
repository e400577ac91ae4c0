"""Load the lists that the settings name, and pick the entries that apply to this run.

An entry does not apply if it is for another platform, if it has expired, or if the pull request
under test says that it fixes the entry's issue.
"""

import posixpath
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.disabled.entries import Entry, file_of, folded
from pytest_gpushard.disabled.formats import parse_list
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.github.actions import read_event
from pytest_gpushard.gpu.device import Device
from pytest_gpushard.keys import is_under
from pytest_gpushard.settings import Settings
from pytest_gpushard.support import downloads
from pytest_gpushard.support.files import lookup_text

_SYSTEMS = {"linux": ("linux",), "darwin": ("mac", "macos"), "win32": ("win", "windows")}
_VENDORS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu"}
_DEVICE_TYPES = {"cuda": "cuda", "rocm": "cuda", "xpu": "xpu", "mac": "mps"}
_DYNAMO = ("dynamo", "dynamo_wrapped")
_SWITCHES = {
    "PYTORCH_TEST_WITH_ROCM": ("rocm",),
    "PYTORCH_TEST_WITH_ASAN": ("asan",),
    "PYTORCH_TEST_WITH_SLOW": ("slow",),
    "PYTORCH_TEST_WITH_DYNAMO": _DYNAMO,
    "PYTORCH_TEST_WITH_AOT_EAGER": _DYNAMO,
    "PYTORCH_TEST_WITH_INDUCTOR": ("inductor", *_DYNAMO),
}
_STANDARD = frozenset({"default"}).union(_VENDORS.values(), *_SYSTEMS.values(), *_SWITCHES.values())
_BRANDS = (*_VENDORS, "geforce", "instinct", "radeon", "tesla")
_MODEL = re.compile(r"(?:[abhklmptvw]|gb|gh|mi|rtx|rtxa|rtxpro|gtx|rx|max|flex)\d{1,4}[a-z]{0,3}")
_ARCHITECTURE = re.compile(r"sm\d{2,3}|gfx[0-9a-f]{3,4}|pvc|bmg|dg2")

_REPOSITORY = r"[\w.-]{1,100}/[\w.-]{1,100}"
_ISSUE_URL = re.compile(rf"https?://[^/\s]{{1,255}}/({_REPOSITORY})/issues/")
_CLOSING = re.compile(
    r"\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):?[ \t]+"
    rf"(?:{_ISSUE_URL.pattern}|({_REPOSITORY})?#)([0-9]{{1,12}})\b",
    re.IGNORECASE,
)
_MAX_WARNINGS = 5
"""How many warnings of each kind a test run shows."""


class Parsed(NamedTuple):
    """A parsed list holds its valid entries, and a message for each bad one."""

    entries: list[Entry]
    problems: list[str]
    """These are shown later, once it is known whether a URL's new or cached copy is used."""
    is_blank: bool = False
    """The text holds nothing at all, as after a fault of its publisher."""


@dataclass(frozen=True)
class Reenabled:
    """The tests that these issues disable run again, because the issues are being fixed."""

    numbers: frozenset[int] = frozenset()
    """Issues given by number alone, which count in any repository."""
    closed: frozenset[tuple[str, int]] = frozenset()
    """The repository and number of each issue that the pull request closes."""
    repository: str = ""
    """The repository under test, in lower case, or empty if it is unknown."""

    def covers(self, entry: Entry) -> bool:
        """Return whether the entry's issue is one of these."""
        if not self.numbers and not self.closed:
            return False
        number = entry.issue_number
        if number is None:
            return False
        if number in self.numbers:
            return True
        if url := _ISSUE_URL.match(entry.issue):
            # If our repository is unknown, a plain "#N" matches issue N of any repository.
            return (url[1].lower(), number) in self.closed or ("", number) in self.closed
        return "://" not in entry.issue and (self.repository, number) in self.closed


@dataclass(frozen=True)
class Platform:
    """A platform holds the labels of this machine and job, such as ``linux`` and ``sm90``."""

    labels: frozenset[str]
    """The labels that describe this machine and job."""
    device_types: frozenset[str]
    """As PyTorch puts them in test names: ``cpu``, ``cuda`` (on ROCm too), ``xpu``, ``mps``."""
    configs: frozenset[str] = frozenset()
    """The labels of the project's other jobs."""
    models: frozenset[str] = frozenset()
    """The longer names of the GPUs here, such as ``nvidiah100`` and ``h100pcie``."""

    @classmethod
    def detect(
        cls,
        devices: Sequence[Device],
        environ: Mapping[str, str],
        config: str,
        extra: Sequence[str],
        configs: Sequence[str] = (),
    ) -> "Platform":
        """Build the platform from the OS, the GPUs, PyTorch's test variables and the settings.

        ``config`` and ``extra`` become labels too. ``configs`` names the project's other jobs.
        """
        labels = set(folded((config, *extra)))
        labels.update(_SYSTEMS.get(sys.platform, ()))
        for variable, implied in _SWITCHES.items():
            if environ.get(variable) == "1":
                labels.update(implied)
        for device in devices:
            labels.update(_labels_of(device))
        types = {"cpu", *(kind for label, kind in _DEVICE_TYPES.items() if label in labels)}
        models = frozenset(name for device in devices for name in _names_of(device.model))
        return cls(frozenset(labels - {""}), frozenset(types), folded(configs), models)

    def holds(self, entry: Entry) -> bool:
        """Return whether the entry has no labels, or has one that describes this platform."""
        return not entry.platforms or any(map(self._has, entry.platforms))

    def unknown_labels(self, entry: Entry) -> list[str]:
        """Return the entry's labels that seem to describe no machine at all, such as typos."""
        return [label for label in entry.platforms if not self._knows(label)]

    def _has(self, label: str) -> bool:
        return folded([label]) <= self.labels or "".join(_words(label)) in self.models

    def _knows(self, label: str) -> bool:
        """Return whether a label is standard, is a config, or looks like the name of a GPU."""
        (name,) = folded([label])
        if self._has(label) or name in _STANDARD or name in self.configs:
            return True
        if name.startswith(_BRANDS):
            return any(map(_MODEL.fullmatch, _words(label)))
        return bool(_MODEL.fullmatch(name) or _ARCHITECTURE.fullmatch(name))


def load_entries(settings: Settings, warn: Warn) -> list[Entry]:
    """Return the entries of every list.

    An unreadable file is an error. A URL that cannot be reached only causes a warning.
    """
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


def with_moves(entries: Iterable[Entry], moves: Mapping[str, str], warn: Warn) -> list[Entry]:
    """Return the entries with the new paths of moved files. A folder's gives one for each file."""
    followed, notes = [], []
    for entry in entries:
        path = moves and file_of(entry)
        if not path or not (files := [moves[old] for old in moves if is_under(old, path)]):
            followed.append(entry)
            continue
        _, separator, name = entry.test.partition("::")
        followed += (replace(entry, test=file + separator + name) for file in files)
        where = files[0] if path in moves else posixpath.commonpath(files)
        notes.append(f"{entry.place}: the entry follows {path} to {where}. Update its path.")
    _warn_briefly(notes, "entries of moved files", warn)
    return followed


def read_list(source: Path | str, settings: Settings, warn: Warn) -> Parsed:
    """Read one file or URL. If a URL fails or is suddenly blank, use its last good copy."""
    return downloads.read_source(source, settings.downloads_dir, parse, warn, _emptied)


def parse(text: str, source: str) -> Parsed:
    """Parse a list's text, and collect its problems instead of warning about them."""
    problems: list[str] = []
    entries = parse_list(text, source, problems.append)
    return Parsed(entries, problems, is_blank=not text.strip("{}[] \t\r\n"))


def in_force(
    entries: Iterable[Entry], platform: Platform, reenabled: Reenabled, today: date, warn: Warn
) -> list[Entry]:
    """Return the entries that apply to this run, and warn about unknown labels and expiry."""
    entries = list(entries)
    here = [each for each in entries if platform.holds(each)]
    _warn_briefly(label_problems(entries, platform), "unknown labels", warn)
    _warn_briefly(expiry_problems(here, today), "expired entries", warn)
    return [each for each in here if not has_expired(each, today) and not reenabled.covers(each)]


def has_expired(entry: Entry, today: date) -> bool:
    """Return whether the entry's last day is before ``today``."""
    return entry.expires is not None and entry.expires < today


def expiry_problems(entries: Iterable[Entry], today: date) -> list[str]:
    """Return a message for each expired entry."""
    return [
        f"{each.place}: {each.test!r} expired on {each.expires}, so it runs again. "
        "Remove the entry, or move its date."
        for each in entries
        if has_expired(each, today)
    ]


def label_problems(entries: Iterable[Entry], platform: Platform) -> list[str]:
    """Return a message for each unknown platform label, naming the first place that uses it."""
    places: dict[str, list[str]] = {}
    for entry in entries:
        for label in platform.unknown_labels(entry):
            places.setdefault(label, []).append(entry.place)
    problems = []
    for label, (where, *others) in places.items():
        if others:
            where += f" (and {len(others):,} more)"
        problems.append(
            f"{where}: the platform {label!r} is unknown and disables nothing here. "
            "Correct it, or add it to the `platform` setting of the jobs that it describes."
        )
    return problems


def reenabled_issues(environ: Mapping[str, str], warn: Warn | None = None) -> Reenabled:
    """Return the issues in ``REENABLED_ISSUES``, and those that the pull request closes."""
    words = re.split(r"[\s,]+", environ.get("REENABLED_ISSUES", ""))
    numbers = {int(word.lstrip("#")) for word in words if re.fullmatch(r"#?[0-9]{1,12}", word)}
    ours = environ.get("GITHUB_REPOSITORY", "").lower()
    try:
        event = read_event(environ)
    except GpushardError as error:
        event = {}
        if warn:
            warn(f"{error} Tests that the pull request fixes stay disabled.")
    text = "\n".join(lookup_text(event, "pull_request", part) for part in ("title", "body"))
    return Reenabled(frozenset(numbers), frozenset(references(text, ours)), ours)


def closed_by(text: str, repository: str = "") -> list[int]:
    """Return the issue numbers that ``text`` closes in ``repository``, as in "Fixes #12"."""
    ours = repository.lower()
    return list(dict.fromkeys(number for owner, number in references(text, ours) if owner == ours))


def references(text: str, ours: str) -> Iterator[tuple[str, int]]:
    """Yield the repository and number of each issue that follows a closing keyword."""
    for in_url, in_short_form, number in _CLOSING.findall(text):
        yield (in_url or in_short_form or ours).lower(), int(number)


def _emptied(new: Parsed, old: Parsed) -> str:
    """Doubt only what looks like a fault. A list that says it has no entries enables its tests."""
    is_faulty = new.is_blank or (new.problems and not new.entries)
    return "is suddenly empty" if old.entries and is_faulty else ""


def _warn_briefly(problems: list[str], kind: str, warn: Warn) -> None:
    for problem in problems[:_MAX_WARNINGS]:
        warn(problem)
    if len(problems) > _MAX_WARNINGS:
        warn(
            f"{kind}: {len(problems) - _MAX_WARNINGS:,} more. `gpushard disabled check` lists all."
        )


def _labels_of(device: Device) -> Iterator[str]:
    """Yield a GPU's labels, such as ``cuda``, ``sm90`` and ``h100``."""
    yield _VENDORS[device.vendor]
    yield device.arch.lower().partition(":")[0]
    for word in filter(_MODEL.fullmatch, _words(device.model)):
        yield word
        if word.startswith("mi"):
            yield word.rstrip("ax")  # An MI300X is an MI300, but an L40S is no L40.


def _names_of(model: str) -> Iterator[str]:
    """Yield, without spaces, each run of a GPU's words that includes its model number."""
    words = _words(model)
    for start, end in combinations(range(len(words) + 1), 2):
        if any(map(_MODEL.fullmatch, words[start:end])):
            yield "".join(words[start:end])


def _words(model: str) -> list[str]:
    """Split a GPU's name into words. "RTX 4090" and "Max 1550" are one word each."""
    joined = re.sub(r"\b(rtx|gtx|rx|max|flex)\s+(?:(pro)\s+)?(?=\d)", r"\1\2", model.lower())
    return re.findall(r"[a-z0-9]+", joined)
