"""Give each phase its kernel caches, and compile this shard's kernels beside the run."""

import os
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpushard.compat.importlib_bootstrap import surround_imports
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.kernels import CACHING_OFF, empty_caches
from pytest_gpushard.kernels.ahead import COMPILATIONS, Compilation
from pytest_gpushard.kernels.ahead.kernel_list import (
    KernelList,
    leap_ahead,
    likely_tests,
    load_list,
)
from pytest_gpushard.kernels.ahead.pool import CompilerPool, usable_cores
from pytest_gpushard.kernels.ahead.report import CompileTally, pool_line
from pytest_gpushard.kernels.ahead.triton_cache import cache_folder, check_version, repair_if_moved
from pytest_gpushard.model import Attempt
from pytest_gpushard.runner.api import Feature, Run, SharedKey
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.paths import FileKeys, select
from pytest_gpushard.support.text import one_line
from pytest_gpushard.work import PARALLEL, Launch, Manifest, Phase

if TYPE_CHECKING:
    from pytest_gpushard.kernels.ahead.triton_compiler import Watcher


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


_AHEAD = pytest.StashKey["CompileAhead"]()
_CACHE = SharedKey[Path]("triton-cache")
_LEAD_PER_WORKER = 12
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
        self._pool = CompilerPool(config.rootpath, self._processes, os.environ)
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
        if _triton_variables(os.environ) != _triton_variables(self._pool.environ):
            # A conftest has moved the cache, or changed what its keys are made of.
            self._pool.stop()
            self._pool = CompilerPool(run.config.rootpath, self._processes, os.environ)
            try:
                repair_if_moved(cache_folder(os.environ))
            except GpushardError as error:
                self._problem = str(error)
        run.events.collected.listen(self._follow_collection)
        run.events.queued.listen(self._compile_for)
        run.events.attempted.listen(self._tally.add)
        if self._processes <= run.worker_count:  # More processes outrun the tests by themselves.
            run.events.attempted.listen(self._keep_ahead)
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
        elif lines and not (self._list.tests or self._problem or self._run.settings.cache == "off"):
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

    def _keep_ahead(self, attempt: Attempt) -> None:
        pool = self._pool
        compiled = (each.recipe for each in COMPILATIONS.of(attempt) if not each.cached)
        if pool.results and (missed := {each for each in compiled if each and each in pool.wanted}):
            lead = _LEAD_PER_WORKER * self._run.worker_count
            pool.compile(leap_ahead(pool.wanted, pool.results, missed, lead))

    def _compile_for(self, keys: Iterable[str]) -> None:
        kernels = self._list.needed_by(keys)
        if targets := {device.arch for device in self._run.devices} - {""}:
            kernels = {each: kernels[each] for each in kernels if each.target in targets}
        self._pool.compile(kernels)


class CompilationRecorder(Feature):
    """Adds each kernel that a test needs to its attempt, in the process that runs it.

    It waits for the suite to import Triton, which reads some variables only then.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._watcher: Watcher | None = None
        self._has_met_triton = False
        self._open_imports = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        self._look_for_triton()
        if self._watcher:
            self._watcher.reported.clear()
        with ExitStack() as stack:
            if not self._has_met_triton:
                stack.callback(surround_imports(self._importing))
            return (yield)

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        self._open_imports += 1
        try:
            yield
        finally:
            self._open_imports -= 1
        if not self._open_imports:
            self._look_for_triton()

    def _look_for_triton(self) -> None:
        if self._has_met_triton or "triton" not in sys.modules:
            return
        self._has_met_triton, run = True, self._run
        try:
            check_version()
            from pytest_gpushard.kernels.ahead.triton_compiler import Watcher

            self._watcher = Watcher(run.config.rootpath, run.shared[_CACHE], self._note)
        except GpushardError as error:
            run.warn(f"{error} {_AS_USUAL}")
        except (ImportError, AttributeError) as error:
            run.warn(f"this build of Triton is not as we know it ({error}). {_AS_USUAL}")
        else:
            run.config.add_cleanup(self._watcher.stop)

    def _note(self, compilation: Compilation) -> None:
        run = self._run
        if compilation.recipe and run.item and run.phase_of(run.item) != PARALLEL:
            compilation = replace(compilation, recipe=None, obstacle="in a test that runs alone")
        run.attach(COMPILATIONS, compilation)


def _triton_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name.startswith("TRITON_")}


def in_main_process(run: Run) -> Iterator[Feature]:
    """Give each phase its caches, and let the compiling that has begun follow the run."""
    if not run.runs_tests:
        return
    if caches := kernel_caches(run.config, run.settings):
        run.seams.launches.append(lambda phase: Launch(variables=caches.environment(phase)))
    if run.settings.compile_ahead:
        yield compile_ahead(run.config, run.settings).join(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Record the kernels that each test needs."""
    if run.settings.compile_ahead and run.runs_tests:
        yield CompilationRecorder(run)
