"""Watch what Triton compiles for a test, and compile recipes in a process that sees no GPU.

Call ``triton_cache.check_version`` before importing this module, which imports Triton.
"""

import os
import shlex
import subprocess
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import triton
from triton.compiler import CompiledKernel, make_backend
from triton.runtime.cache import triton_key

from pytest_gpushard.compat.triton import (
    building_without_loading,
    choose_cache_keys,
    has_kernel,
    surround_launcher_builds,
)
from pytest_gpushard.kernels.ahead import Compilation, Recipe
from pytest_gpushard.kernels.ahead.triton_cache import NotCoveredError
from pytest_gpushard.kernels.ahead.triton_recipes import (
    Specialized,
    ahead_key,
    changed_options,
    read_recipe,
    target_of,
    write_recipe,
)

_ID_LENGTH = 12


class Watcher:
    """Hooks into Triton until ``stop``. ``cache`` is the folder that is compiled into ahead."""

    def __init__(self, root: Path, cache: Path, report: Callable[[Compilation], None]) -> None:
        self.reported: set[str] = set()
        """The kernels that need not be reported again. Clear it between tests."""
        self._root, self._cache, self._report = root, cache, report
        self._other_listener = triton.knobs.compilation.listener
        self._current = threading.local()  # Triton can compile in several threads.
        run = triton.JITFunction.run

        # Triton calls no hook for a kernel that an earlier test has left in memory.
        @wraps(run)
        def run_and_report(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            kernel = run(*args, **kwargs)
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
        undo.callback(surround_launcher_builds(self._timing))

    def stop(self) -> None:
        """Leave Triton as it was."""
        self._undo.close()

    def _choose_key(self, key: str, source: Any, options: Any) -> str:
        """Return our key if only that has the kernel. A test compiles under Triton's own."""
        # The kernel's metadata will not do. The compiler overwrites num_warps there, and metadata
        # from the cache names the files of the installation that wrote it.
        self._current.options = options
        with suppress(Exception):  # What has no key of ours was not compiled ahead.
            if not has_kernel(key) and has_kernel(ours := ahead_key(key, source)):
                return ours
        return key

    def _listen(self, **event: Any) -> None:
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
        if Path(triton.knobs.cache.dir).resolve() != self._cache.resolve():
            raise NotCoveredError("kept in another cache folder")
        options = changed_options(self._current.options, target)
        return Specialized(
            source.fn, source.signature, source.constants, source.attrs, options, target
        )

    @contextmanager
    def _timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._report(Compilation(seconds=round(time.perf_counter() - started, 4)))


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
    """Takes over the Triton of this process. ``scratch`` is a folder for temporary files."""

    def __init__(self, root: Path, scratch: Path) -> None:
        self._root, self._scratch = root, scratch
        self._driver = _NoGpu()
        self._was_cached = False
        triton.runtime.driver.set_active(self._driver)
        triton_key()  # It hashes the whole compiler, which no forked process should repeat.
        choose_cache_keys(_choose_key)
        self._cuda: Any = None
        with suppress(Exception):  # Without a C compiler, the kernels are still worth having.
            self._prepare_launchers()

    def prepare(self, recipe: Recipe) -> None:
        """Import what a recipe needs, so that the processes forked from this one have it."""
        self._driver.target = target_of(recipe)
        read_recipe(recipe, self._root)

    def build(self, recipe: Recipe) -> bool:
        """Compile a kernel and its launcher. Return False if the cache had the kernel already."""
        self._driver.target = target_of(recipe)
        kernel = read_recipe(recipe, self._root)
        function = kernel.function
        function.create_binder()  # It chooses ASTSource, which differs for Gluon.
        source = function.ASTSource(function, kernel.signature, kernel.constants, kernel.attributes)
        triton.knobs.compilation.listener = self._listen
        make_backend(kernel.target).parse_options({})  # This may warn once, about no kernel.
        with _refusing_warnings():
            compiled = triton.compile(source, kernel.target, kernel.options)
        if self._cuda and kernel.target.backend == "cuda":
            with suppress(Exception), building_without_loading():
                self._cuda.CudaLauncher(source, compiled.metadata)
        return not self._was_cached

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


def _choose_key(key: str, source: Any, options: Any) -> str:
    """Return our own key, unless a test has compiled the kernel already."""
    return key if has_kernel(key) else ahead_key(key, source)


@contextmanager
def _refusing_warnings() -> Iterator[None]:
    """Keep a kernel that warns out of the cache. A test may expect that warning, or fail on it."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        try:
            yield
        except Exception as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, Warning):
                cause = cause.__cause__
            if cause:
                raise NotCoveredError("warning as it compiles") from None
            raise
