"""Compile this shard's kernels beside the run, and record those that its tests need."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_gpushard.caches.triton_paths import repair_if_moved
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.kernels.ahead import COMPILATIONS, Compilation
from pytest_gpushard.kernels.ahead.kernel_list import KernelList, likely_tests, load_list
from pytest_gpushard.kernels.ahead.pool import CompilerPool
from pytest_gpushard.kernels.ahead.report import CompileTally, pool_line
from pytest_gpushard.kernels.ahead.triton_cache import cache_folder, check_version
from pytest_gpushard.runner.api import Feature, Run, SharedKey
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.machine import usable_cores
from pytest_gpushard.support.paths import FileKeys, select
from pytest_gpushard.support.text import one_line
from pytest_gpushard.work import PARALLEL, Manifest

if TYPE_CHECKING:
    from pytest_gpushard.kernels.ahead.triton_compiler import Watcher


_AHEAD = pytest.StashKey["CompileAhead"]()
_CACHE = SharedKey[Path]("triton-cache")
_SHARED = SharedKey[Path]("compilers-folder")
_AS_USUAL = "The tests compile their kernels as usual."


def compile_ahead(config: pytest.Config, settings: Settings) -> "CompileAhead":
    """Return the main process's feature. The first call starts it, before the first conftest."""
    if _AHEAD not in config.stash:
        config.stash[_AHEAD] = CompileAhead(config, settings)
    return config.stash[_AHEAD]


class CompileAhead(Feature):
    """Starts on a guess at the shard's tests, and corrects that as the run learns their order."""

    _run: Run

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._tally = CompileTally()
        self._list = KernelList()
        self._problem = ""
        known = config.known_args_namespace
        workers = getattr(known, "numprocesses", None) or 1
        # "-n auto" leaves no core idle.
        self._processes = max(usable_cores() - workers, 1) if isinstance(workers, int) else 1
        self._shared = Path(tempfile.mkdtemp(prefix="gpushard-compiling-"))
        config.add_cleanup(lambda: shutil.rmtree(self._shared, ignore_errors=True))
        self._pool = CompilerPool(config.rootpath, self._processes, os.environ, self._shared)
        config.add_cleanup(lambda: self._pool.stop())
        if settings.cache == "off":
            return
        folder = config.invocation_params.dir
        paths = known.file_or_dir or list(map(str, settings.paths)) or [str(folder)]
        selection = select(FileKeys(config.rootpath), folder, paths)
        try:
            repair_if_moved(cache_folder(os.environ))
            self._list = load_list(settings)
            guess = likely_tests(self._list.tests, settings, selection)
        except GpushardError as error:
            self._problem = str(error)
            return
        self._pool.compile(self._list.needed_by(guess))

    def join(self, run: Run) -> "CompileAhead":
        """Start listening to the run, once the conftests are loaded."""
        self._run = run
        run.shared[_CACHE] = cache_folder(os.environ)
        run.shared[_SHARED] = self._shared
        if _triton_variables(os.environ) != _triton_variables(self._pool.environ):
            # A conftest has moved the cache, or changed what its keys are made of.
            self._pool.stop()
            self._pool = CompilerPool(
                run.config.rootpath, self._processes, os.environ, self._shared
            )
            try:
                repair_if_moved(cache_folder(os.environ))
            except GpushardError as error:
                self._problem = str(error)
        run.events.collected.listen(self._follow_collection)
        run.events.queued.listen(self._compile_for)
        run.events.attempted.listen(self._tally.add)
        # The later phases are for tests that must not share the cache or the machine.
        run.events.phase_ended.listen(lambda phase: self._pool.stop())
        return self

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._pool.stop()
        if problem := self._problem or self._pool.problem:
            self._run.warn(f"{problem} {_AS_USUAL}")
        lines = list(self._tally.lines())
        if self._pool.results:
            lines.append(pool_line(self._pool.results.values()))
        elif self._tally.has_recipes and not (
            self._list.tests or self._problem or self._run.settings.cache == "off"
        ):
            how = "--push" if self._run.settings.store else "--update-timings"
            lines.append(f"no kernel list yet. After this run: gpushard merge {how}")
        if not lines and self._run.shows_details:
            lines.append("no test was seen to need a Triton kernel, and no other is covered")
        for line in lines:
            terminalreporter.write_line(one_line(f"gpushard: {line}"))

    def _follow_collection(self, manifest: Manifest) -> None:
        tests = [test for test in range(len(manifest.keys)) if test not in manifest.phases]
        if manifest.owners:  # A shard takes its own tests from a queue first.
            tests.sort(key=lambda test: manifest.owners[test] != self._run.shard)
        self._compile_for(manifest.keys[test] for test in tests)

    def _compile_for(self, keys: Iterable[str]) -> None:
        kernels = self._list.needed_by(keys)
        if targets := {device.arch for device in self._run.devices} - {""}:
            kernels = {each: kernels[each] for each in kernels if each.target in targets}
        self._pool.compile(kernels)


class CompilationRecorder(Feature):
    """Adds each kernel that a test needs to its attempt, in the process that runs it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._watcher: Watcher | None = None
        # Triton reads some variables as it is imported, so that is left to the suite.
        run.when_imported("triton", self._watch)

    def pytest_runtest_logstart(self) -> None:
        if self._watcher:
            self._watcher.reported.clear()
            self._watcher.release()

    def _watch(self) -> None:
        run = self._run
        try:
            check_version()
            from pytest_gpushard.kernels.ahead.triton_compiler import Watcher

            self._watcher = Watcher(
                run.config.rootpath, run.shared[_CACHE], self._note, self._shared
            )
        except GpushardError as error:
            run.warn(f"{error} {_AS_USUAL}")
        except Exception as error:  # It may be any release, or a suite's stand-in.
            run.warn(f"this build of Triton is not as we know it ({error}). {_AS_USUAL}")
        else:
            run.config.add_cleanup(self._watcher.stop)

    def _shared(self) -> Path | None:
        """Return the run's folder, unless the test is meant to compile everything for itself."""
        run = self._run
        if run.settings.cache == "off" or (run.item and run.phase_of(run.item) != PARALLEL):
            return None
        return run.shared[_SHARED]

    def _note(self, compilation: Compilation) -> None:
        run = self._run
        if compilation.recipe and run.item and run.phase_of(run.item) != PARALLEL:
            compilation = replace(compilation, recipe=None, obstacle="in a test that runs alone")
        run.attach(COMPILATIONS, compilation)


def _triton_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name.startswith("TRITON_")}


def in_main_process(run: Run) -> Iterator[Feature]:
    """Let the compiling that has begun follow the run."""
    if run.runs_tests:
        yield compile_ahead(run.config, run.settings).join(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Record the kernels that each test needs."""
    if run.runs_tests:
        yield CompilationRecorder(run)
