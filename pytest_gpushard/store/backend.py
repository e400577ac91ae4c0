"""Define what a store needs of the place where it lives."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

MAX_FILE_BYTES = 256 << 20
"""The most that is read of one file, as it is stored."""

INDEX_FILE = re.compile(r"[0-9]{8}-index\.json")
OWN_FILE = re.compile(r"\.?([0-9]{8})-(index\.json|[a-z]+-[0-9a-f]{12}\.json\.xz)(\.\w+\.tmp)?")


class Change(NamedTuple):
    """New files, the index that makes them count, and the files that it makes needless."""

    files: Mapping[str, bytes]
    index_name: str
    make_index: Callable[[], bytes]
    """Call this as late as possible, since it dates the change."""
    needless: Collection[str]


class Backend(Protocol):
    """A flat folder of files. Every method may raise ``OSError``, with a message for the user."""

    def names(self) -> set[str]:
        """Return the names of the files that are there now."""

    def read(self, names: Collection[str]) -> Iterator[bytes]:
        """Yield the contents of some of the files that ``names`` last returned, in order.

        A file larger than ``MAX_FILE_BYTES`` is refused before it is read.
        """

    def apply(self, change: Change) -> bool:
        """Write the files and then the index. Return False if another writer has taken its name.

        The index must appear whole or not at all.
        """
