"""Watch what Triton compiles for a test, and compile recipes in a process that sees no GPU.

Call ``triton_cache.check_version`` before importing this module, which imports Triton.
"""

import os
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import triton
from triton.compiler import CompiledKernel
from triton.runtime.cache import triton_key

from pytest_gpushard.caches.triton_keys import is_compiler_watched
from pytest_gpushard.compat.triton import (
    CBuild,
    Request,
    building_without_loading,
    choose_cache_keys,
    has_kernel,
    take_over_c_builds,
)
from pytest_gpushard.compat.triton_cache import watch_front_end
from pytest_gpushard.kernels.ahead import Compilation, Recipe
from pytest_gpushard.kernels.ahead.triton_cache import NotCoveredError
from pytest_gpushard.kernels.ahead.triton_recipes import (
    DOT_PRECISION,
    Specialized,
    ahead_key,
    changed_options,
    read_recipe,
    target_of,
    write_recipe,
)
from pytest_gpushard.kernels.ahead.triton_sharing import PATIENCE, Claim, build_once

_ID_LENGTH = 12
_CACHE_VARIABLE = "TRITON_CACHE_DIR"


class Watcher:
    """Hooks into Triton until ``stop``. ``cache`` is the folder that is compiled into ahead.

    ``shared`` returns the folder in which the running test shares work with the run, if it does.
    """

    def __init__(
        self,
        root: Path,
        cache: Path,
        report: Callable[[Compilation], None],
        shared: Callable[[], Path | None],
    ) -> None:
        self.reported: set[str] = set()
        """The kernels that need not be reported again. Clear it between tests."""
        self._root, self._cache, self._report, self._shared = root, cache, report, shared
        self._other_listener = triton.knobs.compilation.listener
        self._current = threading.local()  # Triton can compile in several threads.
        run = triton.JITFunction.run

        # Triton calls no hook for a kernel that an earlier test has left in memory.
        @wraps(run)
        def run_and_report(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                kernel = run(*args, **kwargs)
            finally:  # No listener hears of a compilation that fails.
                self.release()
            if type(kernel) is CompiledKernel and kernel.hash not in self.reported:
                self.reported.add(kernel.hash)
                report(Compilation(kernel.hash[:_ID_LENGTH], cached=True))
            return kernel

        self._undo = undo = ExitStack()
        triton.JITFunction.run = run_and_report
        undo.callback(setattr, triton.JITFunction, "run", run)
        triton.knobs.compilation.listener = self._listen
        undo.callback(setattr, triton.knobs.compilation, "listener", self._other_listener)
        undo.callback(choose_cache_keys(self._choose_key))
        undo.callback(take_over_c_builds(self._build_c))
        undo.callback(self.release)
        self._pinned: str | None = None
        self._pin_cache()
        undo.callback(self._unpin_cache)

    def stop(self) -> None:
        """Leave Triton as it was."""
        self._undo.close()

    def release(self) -> None:
        """Stop others from waiting for the kernel that this thread began last."""
        if claim := vars(self._current).pop("claim", None):
            claim.close()

    def _pin_cache(self) -> None:
        """Name Triton's default cache in its variable, which Inductor would otherwise set."""
        if os.environ.get(_CACHE_VARIABLE) == self._pinned:
            self._pinned = os.environ[_CACHE_VARIABLE] = triton.knobs.cache.get_triton_dir("cache")

    def _unpin_cache(self) -> None:
        if self._pinned and os.environ.get(_CACHE_VARIABLE) == self._pinned:
            del os.environ[_CACHE_VARIABLE]

    def _uses_our_cache(self) -> bool:
        return Path(triton.knobs.cache.dir).resolve() == self._cache.resolve()

    def _choose_key(self, request: Request) -> str:
        """Return our key if only that has the kernel. A test compiles under Triton's own."""
        # The kernel's metadata will not do. The compiler overwrites num_warps there, and metadata
        # from the cache names the files of the installation that wrote it.
        self._current.request = request
        self.release()
        if self._pinned:  # The test may have moved TRITON_HOME.
            self._pin_cache()
        key, ours = request.key(), None
        with suppress(Exception):  # No surprise in a kernel may fail its test.
            if has_kernel(key) or is_compiler_watched():
                return key
            with suppress(NotCoveredError):
                ours = ahead_key(request)
            is_ready = ours and has_kernel(ours)
            if not is_ready and self._uses_our_cache() and (folder := self._shared()):
                self._current.claim = claim = Claim(folder, ours or key)
                claim.take()
            if ours and has_kernel(ours):
                return ours
        return key

    def _listen(self, **event: Any) -> None:
        self.release()
        metadata, recipe, obstacle = event["metadata"], None, ""
        try:
            recipe = write_recipe(self._specialized(event), self._root)
        except NotCoveredError as error:
            obstacle = str(error)
        except Exception:  # No surprise in a kernel may fail its test.
            obstacle = "not understood"
        self.reported.add(metadata["hash"])
        kernel, seconds = metadata["hash"][:_ID_LENGTH], round(event["times"].total / 1e6, 4)
        self._report(Compilation(kernel, seconds, event["cache_hit"], recipe, obstacle))
        if self._other_listener:
            self._other_listener(**event)

    def _specialized(self, event: Mapping[str, Any]) -> Specialized:
        source, target = event["src"], event["metadata"]["target"]
        if not hasattr(source, "fn"):
            raise NotCoveredError("generated at run time")
        if not self._uses_our_cache():
            raise NotCoveredError("kept in another cache folder")
        request = self._current.request
        options = changed_options(request.options, target)
        precision = request.variables.get(DOT_PRECISION)
        return Specialized(
            source.fn, source.signature, source.constants, source.attrs, options, target, precision
        )

    def _build_c(self, build: CBuild) -> str:
        started = time.perf_counter()
        file = _build_c(self._shared(), build)
        self._report(Compilation(seconds=round(time.perf_counter() - started, 4)))
        return file


class _NoGpu:
    """Stands in for Triton's driver, which kernels and test files ask for the target."""

    target: Any = None

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0


class Builder:
    """Takes over the Triton of this process.

    ``scratch`` is a folder for temporary files, and ``shared`` the one where it meets the tests.
    """

    def __init__(self, root: Path, scratch: Path, shared: Path) -> None:
        self._root, self._scratch, self._shared = root, scratch, shared
        self._claims = ExitStack()
        self._patience = PATIENCE
        self._driver = _NoGpu()
        self._was_cached = False
        triton.runtime.driver.set_active(self._driver)
        triton_key()  # It hashes the whole compiler, which no forked process should repeat.
        choose_cache_keys(self._choose_key)
        watch_front_end(_refuse_unless_silent)
        take_over_c_builds(partial(_build_c, shared))
        self._cuda: Any = None
        with suppress(Exception):  # Without a C compiler, the kernels are still worth having.
            self._prepare_launchers()

    def prepare(self, recipe: Recipe) -> None:
        """Load what a recipe needs, so that the processes forked from this one have it."""
        self._driver.target = target_of(recipe)
        read_recipe(recipe, self._root)

    def build(self, recipe: Recipe, seconds: float) -> bool:
        """Compile a kernel and its launcher. Return False if the cache had the kernel already.

        ``seconds`` is what it cost when it was recorded, or 0.
        """
        # At our priority we may be starved. A test is then better off compiling for itself.
        self._patience = 2 * seconds + 1 if seconds else PATIENCE
        self._driver.target = target_of(recipe)
        kernel = read_recipe(recipe, self._root)
        os.environ.pop(DOT_PRECISION, None)
        if kernel.precision is not None:
            os.environ[DOT_PRECISION] = kernel.precision
        function = kernel.function
        function.create_binder()  # It chooses ASTSource, which differs for Gluon.
        source = function.ASTSource(function, kernel.signature, kernel.constants, kernel.attributes)
        triton.knobs.compilation.listener = self._listen
        with self._claims:
            compiled = triton.compile(source, kernel.target, kernel.options)
        if self._cuda and kernel.target.backend == "cuda":
            with suppress(Exception), building_without_loading():
                self._cuda.CudaLauncher(source, compiled.metadata)
        return not self._was_cached

    def _choose_key(self, request: Request) -> str:
        """Return our own key, unless a test has compiled the kernel already."""
        key = request.key()
        if has_kernel(key):
            return key
        if is_compiler_watched():  # A module that had to be imported may have set a hook.
            raise NotCoveredError("with the compiler's stages watched")
        ours = ahead_key(request)
        if has_kernel(ours):
            return ours
        claim = self._claims.enter_context(closing(Claim(self._shared, ours)))
        if not claim.take(self._patience, wait=False):
            raise NotCoveredError("begun by a test")
        return ours

    def _listen(self, *, cache_hit: bool, **_: Any) -> None:
        self._was_cached = cache_hit

    def _prepare_launchers(self) -> None:
        """Build the C module that all launches share, and get ready to build each kernel's own."""
        from triton.backends.nvidia import driver

        if hasattr(driver, "make_launcher"):  # Later releases have one launcher for all kernels.
            try:
                driver.libcuda_dirs()
            except AssertionError:
                triton.knobs.nvidia.libcuda_path = self._empty_libcuda()
            self._cuda = driver
        with building_without_loading():
            driver.CudaUtils()

    def _empty_libcuda(self) -> str:
        """Build a library to link against where there is no driver, and return its folder.

        A launcher keeps only the library's name, and the linker drops that unless it uses a symbol.
        """
        name = "libcuda.so.1"
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run(
            [*compiler, "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, "-xc", "-"],
            input=b"void cuGetErrorString(void) {}",
            cwd=self._scratch,
            check=True,
        )
        return str(self._scratch)


def _build_c(shared: Path | None, build: CBuild) -> str:
    if shared and build.key:
        return build_once(shared, build.key, build.output, build.run)
    return build.run()


def _refuse_unless_silent(was_silent: bool) -> None:
    """Keep a kernel that warns out of the cache. A test may expect that warning, or fail on it."""
    if not was_silent:
        raise NotCoveredError("warning as it compiles")
