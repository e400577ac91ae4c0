"""Name pytest's items. Each is asked for several times, in suites of a million."""

from pathlib import Path

import pytest

from pytest_gpushard.keys import join_key
from pytest_gpushard.spelling import FileKeys


class Names:
    """A test keeps the name that it had when first asked for, since plugins rewrite ids."""

    def __init__(self, file_keys: FileKeys) -> None:
        self._file_keys = file_keys
        self._path: Path | None = None
        self._file = ""
        self._by_id: dict[int, tuple[str, str]] = {}
        self._named: list[pytest.Item] = []
        """Kept alive, so that no other item gets the same ``id``."""

    def locate(self, item: pytest.Item) -> tuple[str, str]:
        """The test's file, and its name within that."""
        if place := self._by_id.get(id(item)):
            return place
        if item.path is not self._path:
            self._path, self._file = item.path, self._file_keys.key(item.path)
        self._named.append(item)
        place = self._by_id[id(item)] = (self._file, item.nodeid.partition("::")[2])
        return place

    def key(self, item: pytest.Item) -> str:
        file, name = self._by_id.get(id(item)) or self.locate(item)
        return join_key(file, name)
