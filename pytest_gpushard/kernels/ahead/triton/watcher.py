"""Report each kernel that a test's process compiles, takes from the cache, or launches again.

It also leads Triton to the kernels that were compiled ahead.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import triton
from triton.compiler import CompiledKernel

from pytest_gpushard import compat
from pytest_gpushard.kernels.ahead.triton import NotCoveredError
from pytest_gpushard.kernels.ahead.triton.bindings import ahead_key
from pytest_gpushard.kernels.ahead.triton.recipes import Specialized, changed_options, write_recipe
from pytest_gpushard.model import Compilation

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
        undo.callback(compat.choose_cache_keys(self._choose_key))
        undo.callback(compat.surround_launcher_builds(self._timing))

    def stop(self) -> None:
        """Leave Triton as it was."""
        self._undo.close()

    def _choose_key(self, key: str, source: Any, options: Any) -> str:
        """Return our key if only that has the kernel. A test compiles under Triton's own."""
        # The kernel's metadata will not do. The compiler overwrites num_warps there, and metadata
        # from the cache names the files of the installation that wrote it.
        self._current.options = options
        with suppress(Exception):  # What has no key of ours was not compiled ahead.
            if not compat.has_kernel(key) and compat.has_kernel(ours := ahead_key(key, source)):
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
