"""Read compute-sanitizer's log. Each record is a headline, and some indented lines below it::

    ========= Invalid __global__ write of size 4 bytes
    =========     at scale+0x120 in kernels.py:14
    =========     by thread (96,0,0) in block (7,0,0)
    =========     Access to 0x7f4b2c000fa0 is out of bounds
    =========     and is 1 bytes after the nearest allocation at 0x7f4b2c000000 of size 4,000 bytes

A record of an unknown kind is a doubt, so that a new message never lets a test count as checked.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.support.text import plural

_PREFIX = "========="
_MOST_LINES = 20
_MOST_PLACES = 10
_FLOOD = 5000
"""The sanitizer takes about a second to write this many findings."""
_HARMLESS = re.compile(
    # A failed call to CUDA is the caller's to handle, and libraries make many on purpose.
    r"COMPUTE-SANITIZER|ERROR SUMMARY|Program hit |CUDA API (Error|Warning)|Target application "
    # So is a kernel that stops itself.
    r"|Trace/breakpoint trap|Warp assert|Error: process didn't terminate successfully"
    # The errors that filled the buffer were printed.
    r"|.* errors were skipped"
)
_BREAKS_PROCESS = re.compile(
    r"Program hit \w*(StreamCapture|STREAM_CAPTURE|MemoryAllocation|OUT_OF_MEMORY)"
)
_BAD_ACCESS = re.compile(r"Invalid |Host API memory access error|Malloc/Free ")
_PLACES = (
    re.compile(r"at 0x\w+ in (?P<line>\S+:\d+):(?P<kernel>.+)"),  # Before CUDA 12.3 or so.
    re.compile(r"at 0x\w+ in (?P<kernel>.+)(?P<line>)"),
    re.compile(r"at (?P<kernel>.+)\+0x\w+(?: in (?P<line>.+))?"),
)


class Finding(NamedTuple):
    """Says what went wrong, and where. Many threads often have the same one."""

    what: str
    kernel: str = ""
    line: str = ""
    """As ``file:number``. It is empty for a kernel that was built without line numbers."""

    def describe(self) -> str:
        """Return the finding in one line."""
        if not self.kernel:
            return self.what
        where = f"at {self.line}" if self.line else "(build it with -lineinfo to see the line)"
        return f"{self.what} in kernel {self.kernel} {where}"


@dataclass
class Excerpt:
    """Sums up a part of a log."""

    counts: Counter[Finding] = field(default_factory=Counter)
    records: dict[Finding, list[str]] = field(default_factory=dict)
    """The first record of each finding."""
    doubt: str = ""
    """The first sign that the sanitizer has not seen everything."""
    is_process_unfit: bool = False
    """Memory has run out, or a graph's capture has failed, after which torch's generator raises."""

    @classmethod
    def of(cls, log: Path, start: int = 0, end: int | None = None) -> "Excerpt":
        """Read the log between two offsets. A large kernel can make it too long to hold at once."""
        excerpt = cls()
        for record in _records(_lines(log, start, end)):
            if _HARMLESS.match(record[0]):
                excerpt.is_process_unfit |= bool(_BREAKS_PROCESS.match(record[0]))
                continue
            if finding := _finding_in(record):
                excerpt.counts[finding] += 1
                excerpt.records.setdefault(finding, record)
            else:
                excerpt.doubt = excerpt.doubt or f"compute-sanitizer says: {record[0]}"
        return excerpt

    @property
    def is_flood(self) -> bool:
        """Whether the findings are so many that writing them holds up the run."""
        return self.counts.total() > _FLOOD

    @property
    def message(self) -> str:
        """The findings in one line, or "" if there are none."""
        if not self.counts:
            return ""
        first, *others = self.counts
        more = f", and {plural(len(others), 'more finding')}" if others else ""
        return first.describe() + more

    @property
    def details(self) -> str:
        """The sanitizer's own words on each finding."""
        return "\n\n".join(
            "\n    ".join([f"{record[0]} ({plural(self.counts[finding], 'time')})", *record[1:]])
            for finding, record in list(self.records.items())[:_MOST_PLACES]
        )


def _lines(log: Path, start: int, end: int | None) -> Iterator[str]:
    if not log.exists():  # The sanitizer has not got as far as opening it.
        return
    with log.open("rb") as file:
        file.seek(start)
        for line in file:
            start += len(line)
            if not line.endswith(b"\n") or (end is not None and start > end):
                return
            yield line.decode(errors="replace")


def _records(lines: Iterable[str]) -> Iterator[list[str]]:
    record: list[str] = []
    for line in lines:
        text = line.removeprefix(_PREFIX).rstrip()
        if text[1:2].strip() and line.startswith(_PREFIX):
            if record:
                yield record
            record = [text.strip()]
        elif text and 0 < len(record) < _MOST_LINES:
            record.append(text.strip())
    if record:
        yield record


def _finding_in(record: list[str]) -> Finding | None:
    """Return the finding of a record that names a bad access, or a place in a kernel."""
    for line in record[1:3]:
        for pattern in _PLACES:
            if place := pattern.fullmatch(line):
                return Finding(record[0], place["kernel"], place["line"] or "")
    return Finding(record[0]) if _BAD_ACCESS.match(record[0]) else None
