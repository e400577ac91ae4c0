"""Our uses of Triton's private API: a compilation's options, and the C modules of launchers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NoReturn


class _BuiltError(Exception):
    """A module is in the cache, and is not to be loaded."""


def watch_compile_options(note: Callable[[Any], None]) -> Callable[[], None]:
    """Pass the options of each compilation to ``note`` first. Return a function that undoes this.

    A kernel's metadata cannot replace them. The compiler overwrites ``num_warps`` there, and
    metadata from the cache names the files of the installation that wrote it.
    """
    from triton.compiler import compiler

    real = compiler.get_cache_key

    def watched(source: Any, backend: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        note(options)
        return real(source, backend, options, *args, **kwargs)

    compiler.get_cache_key = watched
    return lambda: setattr(compiler, "get_cache_key", real)


def surround_launcher_builds(
    around: Callable[[], AbstractContextManager[object]],
) -> Callable[[], None]:
    """Run each call of the C compiler inside ``around()``. Return a function that undoes this."""
    from triton.runtime import build

    real = build._build

    def surrounded(*args: Any, **kwargs: Any) -> Any:
        with around():
            return real(*args, **kwargs)

    build._build = surrounded
    return lambda: setattr(build, "_build", real)


@contextmanager
def building_without_loading() -> Iterator[None]:
    """End the block once Triton has a C module in its cache. Loading it would need the driver."""
    from triton.runtime import build

    def stop(*args: Any) -> NoReturn:
        raise _BuiltError

    real, build._load_module_from_path = build._load_module_from_path, stop
    try:
        with suppress(_BuiltError):
            yield
    finally:
        build._load_module_from_path = real
