"""Our uses of the compilers' private API, to time them without being seen.

Nothing here imports a library. Where a release has moved a name, that part goes unmeasured.
"""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import reduce, wraps
from threading import get_ident
from types import FunctionType
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

_UNSEEN = "<frozen importlib._bootstrap, for gpushard>"
"""Warnings, pytest's tracebacks and torch.compile all pass over the frames of such a file."""
_REAL = (time.monotonic,)  # Time-freezing libraries do not look inside containers.
_JAX_EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration": "other",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "other",
    "/jax/core/compile/backend_compile_duration": "xla",
    "/jax/compilation_cache/cache_retrieval_time_sec": "other",
}


def _unseen(function: _F) -> _F:
    """Hide a function's frame. It may call only built-ins, other such functions, and the callee."""
    function.__code__ = function.__code__.replace(co_filename=_UNSEEN)
    return function


class CompilerHooks:
    """Notes when the libraries compile and tune, until ``stop``.

    A span's kind is ``tuning``, or the compiler whose cache would have spared it. The kind
    ``other`` is compiling that no cache spares, such as tracing.
    """

    def __init__(self) -> None:
        (self.clock,) = _REAL
        self.spans: list[tuple[str, float, float]] = []
        """Each has its kind, start and end, by ``clock``. They may overlap."""
        self.triton_folders: list[str] = []
        """Where Triton has put the kernels that it compiled."""
        self._undo = ExitStack()
        self.installers: dict[str, Callable[[Any], None]] = {
            "triton": self._in_triton,
            "jax": self._in_jax,
            "torch._dynamo": self._in_dynamo,
            "numba": self._in_numba,
            "cupy": self._in_cupy,
        }

    def install(self, module: str) -> None:
        """Hook into a module of ``installers`` that has been imported."""
        with suppress(Exception):  # It may be any release, or a suite's stand-in.
            self.installers[module](sys.modules[module])

    def stop(self) -> None:
        """Leave the libraries as they were."""
        with suppress(Exception):
            self._undo.close()

    def _in_triton(self, triton: Any) -> None:
        # Triton has a place for one listener only, which belongs to the suite. And `compile` is
        # pickled by name, so it must stay itself. A real compilation lies between these two calls.
        began: dict[int, float] = {}

        @_unseen
        def made_ir(started: float, source: Any) -> None:
            began[get_ident()] = started

        @_unseen
        def stored(started: float, cache: Any) -> None:
            if get_ident() in began:
                self.spans.append(("triton", began.pop(get_ident()), self.clock()))
                self.triton_folders.append(str(getattr(cache, "cache_dir", "")))

        self._after("triton.compiler.compiler:ASTSource.make_ir", made_ir)
        self._after("triton.compiler.compiler:IRSource.make_ir", made_ir)
        self._after("triton.runtime.cache:FileCacheManager.put_group", stored)
        self._time("triton.runtime.jit:JITFunction._do_compile", "other")
        self._time("triton.runtime.build:_build", "triton")
        self._time("triton.runtime.autotuner:Autotuner._bench", "tuning")

    def _in_jax(self, jax: Any) -> None:
        @_unseen
        def listen(event: str, duration_secs: float, **details: object) -> None:
            if event in _JAX_EVENTS:
                now = self.clock()
                self.spans.append((_JAX_EVENTS[event], now - duration_secs, now))

        jax.monitoring.register_event_duration_secs_listener(listen)
        self._undo.callback(jax.monitoring.unregister_event_duration_listener, listen)

    def _in_dynamo(self, dynamo: Any) -> None:
        # The public callbacks will not do, since `torch.compiler.reset` removes them.
        totals = getattr(dynamo.utils, "cumulative_time_spent_ns", {})
        began: list[tuple[float, float]] = []

        @_unseen
        def start(started: float, handler: Any) -> None:
            began[:] = [(started, totals.get("inductor_compile", 0))]

        @_unseen
        def end(now: float, handler: Any) -> None:
            if began:
                started, before = began.pop()
                in_inductor = (totals.get("inductor_compile", 0) - before) / 1e9
                self.spans.append(("other", started, now))
                self.spans.append(("inductor", max(now - in_inductor, started), now))

        self._after("torch._dynamo.callback:CompilationCallbackHandler.run_start_callbacks", start)
        self._after("torch._dynamo.callback:CompilationCallbackHandler.run_end_callbacks", end)

    def _in_numba(self, numba: Any) -> None:
        events, spans, clock = sys.modules["numba.core.event"], self.spans, self.clock
        began: dict[int, list[float]] = {}

        class Listener(events.Listener):  # type: ignore[name-defined,misc]
            @_unseen
            def on_start(self, event: object) -> None:
                began.setdefault(get_ident(), []).append(clock())

            @_unseen
            def on_end(self, event: object) -> None:
                if starts := began.get(get_ident()):
                    spans.append(("other", starts.pop(), clock()))

        events.register("numba:compile", listener := Listener())
        self._undo.callback(events.unregister, "numba:compile", listener)

    def _in_cupy(self, cupy: Any) -> None:
        self._time("cupy.cuda.compiler:_NVRTCProgram.compile", "cupy")

    def _time(self, place: str, kind: str) -> None:
        @_unseen
        def note(started: float, first_argument: Any) -> None:
            self.spans.append((kind, started, self.clock()))

        self._after(place, note)

    def _after(self, place: str, note: Callable[[float, Any], None]) -> None:
        """Call ``note`` as each call of a function ends, with its start and its first argument."""
        module, _, path = place.partition(":")
        *parents, name = path.split(".")
        try:
            owner: Any = reduce(getattr, parents, sys.modules[module])
            real = vars(owner)[name]
        except (AttributeError, KeyError):
            return
        if not isinstance(real, FunctionType):
            return

        @wraps(real)
        @_unseen
        def noting(*arguments: Any, **options: Any) -> Any:
            started = self.clock()
            try:
                return real(*arguments, **options)
            except BaseException as error:
                error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
                raise
            finally:
                note(started, arguments[0] if arguments else None)

        def undo() -> None:
            if vars(owner).get(name) is noting:  # The suite may have put its own on top.
                setattr(owner, name, real)

        setattr(owner, name, noting)
        self._undo.callback(undo)
