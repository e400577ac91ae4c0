"""Our uses of Triton's private API for the entries of a kept cache."""

import hashlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from pytest_gpushard.support.frames import unseen


def extend_cache_keys(extend: Callable[[str, Any, Any], str]) -> Callable[[], None]:
    """Compile under ``extend(key, source, options)``. Return a function that undoes this."""
    from triton.compiler import compiler

    inner = compiler.get_cache_key

    def extended(src: Any, backend: Any, backend_options: Any, *args: Any, **kwargs: Any) -> str:
        return extend(inner(src, backend, backend_options, *args, **kwargs), src, backend_options)

    compiler.get_cache_key = extended
    return lambda: setattr(compiler, "get_cache_key", inner)


def watch_front_end(done: Callable[[bool], None]) -> Callable[[], None]:
    """Call ``done(was_silent)`` once Triton has read a kernel's code, which is when it may warn.

    A warning counts even if a filter hides it, and it goes on to the filters as usual. Return a
    function that undoes this.
    """
    from triton.compiler import ASTSource

    real = ASTSource.make_ir

    @wraps(real)
    @unseen
    def make_ir(*args: Any, **kwargs: Any) -> Any:
        probe: Any = _Probe("Probe", (Warning,), {})
        # A new filter also makes Python forget which warnings it has shown already.
        warnings.simplefilter("always", probe)
        try:
            return real(*args, **kwargs)
        finally:
            was_silent = False
            with suppress(ValueError):  # Another thread may have replaced the filters.
                warnings.filters.remove(("always", None, probe, None, 0))  # type: ignore[attr-defined]
                was_silent = not probe.was_asked
            done(was_silent)

    ASTSource.make_ir = make_ir
    return lambda: setattr(ASTSource, "make_ir", real)


class _Probe(type):
    """The category of a filter that matches no warning, but notes that one came by."""

    was_asked = False

    def __subclasscheck__(cls, subclass: type) -> bool:
        cls.was_asked = True
        return False


def entry_name(key: str) -> str:
    """Return the name of the folder that holds the kernel with this key."""
    from triton.runtime import cache

    return str(cache._base32(hashlib.sha256(key.encode()).hexdigest()))
