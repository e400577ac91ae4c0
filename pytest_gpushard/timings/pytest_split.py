"""Read pytest-split's ``.test_durations``, which maps node ids to seconds, fixtures included."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import normalize_key
from pytest_gpushard.model import FileTimings, TimingTable
from pytest_gpushard.timings.native import DurationFilter

FILE_NAME = ".test_durations"


def read(document: object, source: object, duration_filter: DurationFilter) -> TimingTable:
    """Return the durations as a table. A test that is listed twice keeps its longer time."""
    files: dict[str, dict[str, float]] = defaultdict(dict)
    previous_file, tests = None, {}
    for key, seconds in _entries(document, source):
        if not duration_filter.accepts(seconds, key):
            continue
        file, _, name = key.partition("::")
        # A file's tests are usually adjacent, so normalize its path only when it changes.
        if file != previous_file:
            previous_file, tests = file, files[normalize_key(file)]
        if "@" in name:
            name = without_xdist_group(name)
        if seconds >= tests.get(name, 0):
            tests[name] = seconds
    return TimingTable({file: FileTimings(tests) for file, tests in files.items()})


def without_xdist_group(name: str) -> str:
    """Drop the ``@group`` that ``--dist loadgroup`` adds. An ``@`` in parameters stays."""
    at = name.find("@", name.rfind("]") + 1)
    return name[:at] if at > 0 else name


def _entries(document: object, source: object) -> Iterable[tuple[str, Any]]:
    # Early releases wrote a list of pairs.
    if isinstance(document, list) and all(map(_is_pair, document)):
        document = dict(document)
    if isinstance(document, dict) and (not document or any("::" in key for key in document)):
        return document.items()
    raise GpushardError(
        f"{source} holds no timings of gpushard or pytest-split. Check that it is the right "
        "file; `gpushard timings import` converts JUnit XML and PyTorch's test-times.json."
    )


def _is_pair(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)
