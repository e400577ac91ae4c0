"""Spend no time on the objects of the libraries that the controller's conftests import."""

import gc

from pytest_gpushard.runner.api import Feature
from pytest_gpushard.runner.preload.quick_exit import finalise_at_exit


class UnusedLibraries(Feature):
    """Hides them from the garbage collector until Python exits, as this process runs no test.

    Make it before the first conftest is loaded.
    """

    def __init__(self) -> None:
        finalise_at_exit()
        self._was_collecting = gc.isenabled()
        gc.disable()

    def pytest_configure(self) -> None:
        gc.freeze()
        if self._was_collecting:
            gc.enable()
