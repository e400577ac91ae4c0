"""Compile recipes into Triton's cache, in a process that sees no GPU."""

import os
import shlex
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import triton
from triton.compiler import make_backend
from triton.runtime.cache import triton_key

from pytest_gpushard import compat
from pytest_gpushard.kernels.ahead.triton import NotCoveredError
from pytest_gpushard.kernels.ahead.triton.bindings import ahead_key
from pytest_gpushard.kernels.ahead.triton.recipes import read_recipe, target_of
from pytest_gpushard.model import Recipe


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
        compat.choose_cache_keys(_choose_key)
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
            with suppress(Exception), compat.building_without_loading():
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
        with compat.building_without_loading():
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
    return key if compat.has_kernel(key) else ahead_key(key, source)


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
