"""Tell features when the suite has imported the libraries that they wait for."""

import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import pytest

from pytest_gpushard.compat.importlib_bootstrap import surround_imports
from pytest_gpushard.runner.api import Feature, Run


class ImportAnnouncer(Feature):
    """Calls the listeners of ``Run.when_imported``.

    It waits for the end of collection. Before that, a listener's patch would look like the
    suite's own, and keep the library from being preloaded.
    """

    def __init__(self, run: Run) -> None:
        self._awaited = run.awaited_imports
        self._open_imports = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        self._announce()
        if self._awaited:
            session.config.add_cleanup(surround_imports(self._importing))
        return (yield)

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        self._open_imports += 1
        try:
            yield
        finally:
            self._open_imports -= 1
        if not self._open_imports:  # Only now is every package whole.
            self._announce()

    def _announce(self) -> None:
        # A mock in a library's place would record our calls.
        ready = [x for x in self._awaited if issubclass(type(sys.modules.get(x[0])), ModuleType)]
        # A listener may import more, and so come back here.
        self._awaited[:] = [each for each in self._awaited if each not in ready]
        for _, listener in ready:
            listener()
