"""Give a run empty caches for each phase, or the kept ones. Leave the user's own alone."""

import json
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from pytest_gpushard.caches import CACHING_OFF, OUR_DEFAULTS, empty_caches
from pytest_gpushard.caches.defaults import give_way_to_assignments, give_way_to_setdefault
from pytest_gpushard.compat.cupy import watch_nvrtc
from pytest_gpushard.compat.jax import UNREADABLE_ENTRY, miss_unreadable_entries
from pytest_gpushard.compat.triton_cache import extend_cache_keys, watch_front_end
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.runner.api import Feature, Run, SharedKey
from pytest_gpushard.settings import Settings
from pytest_gpushard.work import PARALLEL, Launch, Phase

_CACHES = pytest.StashKey["KernelCaches"]()
_KEEPER = pytest.StashKey["CacheKeeper"]()
_PLACES = SharedKey[dict[str, Path]]("kept-caches")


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


def cache_keeper(config: pytest.Config, settings: Settings) -> "CacheKeeper | None":
    """Return what holds the folder of ``cache-dir``, or None if the run is not to use one.

    The first call takes the folder, and points this process's environment at it.
    """
    wants_empty_caches = settings.cache != "keep" or settings.keep_cache
    if _KEEPER not in config.stash and settings.cache_dir and not wants_empty_caches:
        config.stash[_KEEPER] = CacheKeeper(config, settings.cache_dir)
    return config.stash.get(_KEEPER, None)


class CacheKeeper(Feature):
    """Holds the kept caches from before the first conftest until the workers have gone."""

    def __init__(self, config: pytest.Config, root: Path) -> None:
        from pytest_gpushard.caches.kept import KeptCaches  # The workers do without it.

        self._root = root
        self._has_finished = self._is_narrowed = False
        self._places: dict[str, Path] = {}
        self._warnings: list[str] = []
        try:
            self._caches = KeptCaches(root, os.environ)
        except (OSError, GpushardError) as error:
            self._warnings.append(self._trouble("no kernels are kept", error))
            return
        config.add_cleanup(self._close)
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for name, value in self._caches.variables.items():
            patch.setenv(name, value)
        patch.setenv(OUR_DEFAULTS, json.dumps(self._caches.variables))
        config.add_cleanup(give_way_to_setdefault())
        self._places = self._caches.places
        self._warnings += [
            f"the cache of {name} is not kept, because it would miss an edit in {name}'s own "
            "sources. Install it from a wheel."
            for name in self._caches.left_out
        ]

    def join(self, run: Run) -> "CacheKeeper":
        """Tell the workers where the caches are, and the user what went wrong."""
        self._run = run
        give_way_to_assignments()
        run.shared[_PLACES] = self._places
        return self

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        ran_to_its_end = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._has_finished = ran_to_its_end and not (session.shouldfail or session.shouldstop)
        config = session.config
        names_tests = any("::" in each for each in config.args)
        self._is_narrowed = bool(config.option.keyword or names_tests or self._run.group.partial)
        for warning in self._warnings:
            self._run.warn(warning)

    def _close(self) -> None:
        try:
            self._caches.close(has_finished=self._has_finished, is_narrowed=self._is_narrowed)
        except (OSError, GpushardError) as error:
            print("gpushard:", self._trouble("nothing was pruned", error), file=sys.stderr)

    def _trouble(self, result: str, error: Exception) -> str:
        cause = str(error).rstrip(".")
        return f"{result} in {self._root}: {cause}. Give --gpushard-cache-dir another folder."


class CacheGuard(Feature):
    """Keeps stale kernels of Triton and CuPy, and half-written ones of JAX, from the tests."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._places = run.shared[_PLACES]

    def pytest_sessionstart(self) -> None:
        # This is later than compiling ahead asks for Triton, which must see Triton's own keys.
        guards: dict[str, Callable[[Path], Callable[[], None]]] = {
            "triton": self._guard_triton,
            "jax": miss_unreadable_entries,
            "cupy": self._guard_cupy,
        }
        for name, guard in guards.items():
            if name in self._places:
                self._run.when_imported(name, partial(self._install, name, guard))

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        # All workers import the test files at once, before JAX is guarded. pytest undoes this.
        if "jax" in self._places and isinstance(collector, pytest.Session):
            warnings.filterwarnings("ignore", UNREADABLE_ENTRY)

    def _install(self, name: str, guard: Callable[[Path], Callable[[], None]]) -> None:
        try:
            self._run.config.add_cleanup(guard(self._places[name]))
        except Exception as error:  # It may be any release, or a suite's stand-in.
            self._run.warn(
                f"this build of {name} is not as we know it ({error}), "
                "so its kept cache may not help. Try a newer pytest-gpushard."
            )

    def _guard_triton(self, folder: Path) -> Callable[[], None]:
        from pytest_gpushard.caches.triton_keys import KeptKeys

        keys = KeptKeys(folder)
        with ExitStack() as undo:
            undo.callback(extend_cache_keys(keys.extend))
            undo.callback(watch_front_end(keys.compiled))
            return undo.pop_all().close

    def _guard_cupy(self, folder: Path) -> Callable[[], None]:
        from pytest_gpushard.caches.cupy_keys import mark_if_whole

        return watch_nvrtc(partial(mark_if_whole, folder))


def in_main_process(run: Run) -> Iterator[Feature]:
    """Give the workers of each phase its caches."""
    if not run.runs_tests:
        return
    if caches := kernel_caches(run.config, run.settings):
        run.seams.launches.append(lambda phase: Launch(variables=caches.environment(phase)))
    elif keeper := cache_keeper(run.config, run.settings):
        yield keeper.join(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Guard the kept caches, if the run has them."""
    if _PLACES in run.shared:
        yield CacheGuard(run)
