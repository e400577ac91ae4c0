"""Spend no time on the objects of the libraries that the controller's conftests import."""

import atexit
import gc

from pytest_gpushard.runner.api import Feature


class UnusedLibraries(Feature):
    """Hides them from the garbage collector until Python exits, as this process runs no test.

    Make it before the first conftest is loaded.
    """

    def __init__(self) -> None:
        atexit.register(gc.unfreeze)  # Or a frozen object would never close its file.
        self._was_collecting = gc.isenabled()
        gc.disable()

    def pytest_configure(self) -> None:
        gc.freeze()
        if self._was_collecting:
            gc.enable()
