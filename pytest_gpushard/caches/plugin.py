"""Give each phase of a run empty caches, and leave the user's own alone."""

import os
import shutil
import tempfile
from itertools import count
from pathlib import Path

import pytest

from pytest_gpushard.caches import CACHING_OFF, empty_caches
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.settings import Settings
from pytest_gpushard.work import PARALLEL, Launch, Phase

_CACHES = pytest.StashKey["KernelCaches"]()


def kernel_caches(config: pytest.Config, settings: Settings) -> "KernelCaches | None":
    """Return the run's own caches, or None if it uses the user's.

    The first call creates them, and points this process's environment at them.
    """
    if _CACHES not in config.stash and (settings.cache != "keep" or settings.keep_cache):
        config.stash[_CACHES] = KernelCaches(config, settings)
    return config.stash.get(_CACHES, None)


class KernelCaches:
    """This object makes a run's cache folders, and deletes them unless ``keep_cache`` is set."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._root = settings.keep_cache or Path(tempfile.mkdtemp(prefix="gpushard-kernels-"))
        if settings.keep_cache is None:
            config.add_cleanup(lambda: shutil.rmtree(self._root, ignore_errors=True))
        self._switches = CACHING_OFF if settings.cache == "off" else {}
        self._by_phase: dict[str, dict[str, str]] = {}
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for name, value in self.environment(PARALLEL).items():
            patch.setenv(name, value)

    def environment(self, phase: Phase) -> dict[str, str]:
        """Return the cache variables for a phase, and make its folders on the first call."""
        if phase.name not in self._by_phase:
            try:
                variables = empty_caches(self._new_folder(phase.name), os.environ)
            except OSError as error:
                raise GpushardError(
                    f"cannot make a kernel cache in {self._root}: {error.strerror}. "
                    "Set --gpushard-keep-cache to a folder that can be written."
                ) from None
            self._by_phase[phase.name] = variables | self._switches
        return self._by_phase[phase.name]

    def _new_folder(self, name: str) -> Path:
        """Make a folder, and number its name if an earlier run kept one of the same name."""
        self._root.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            folder = self._root / (name if number == 1 else f"{name}-{number}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder
        raise AssertionError


def in_main_process(run: Run) -> list[Feature]:
    """Give the workers of each phase its caches."""
    if run.runs_tests and (caches := kernel_caches(run.config, run.settings)):
        run.seams.launches.append(lambda phase: Launch(variables=caches.environment(phase)))
    return []
