"""Our uses of Triton's private API: the key of a compilation, and the C modules of launchers."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn


class _BuiltError(Exception):
    """A module is in the cache, and is not to be loaded."""


def choose_cache_keys(choose: Callable[[str, Any, Any], str]) -> Callable[[], None]:
    """Compile under the key ``choose(key, source, options)``. Return a function that undoes it."""
    from triton.compiler import compiler

    real = compiler.get_cache_key

    def chosen(source: Any, backend: Any, options: Any, *args: Any, **kwargs: Any) -> str:
        return choose(real(source, backend, options, *args, **kwargs), source, options)

    compiler.get_cache_key = chosen
    return lambda: setattr(compiler, "get_cache_key", real)


def has_kernel(key: str) -> bool:
    """Return whether Triton's cache has a finished kernel under this key. It makes no folder."""
    from triton import knobs
    from triton.runtime import cache

    name = cache._base32(hashlib.sha256(key.encode()).hexdigest())
    return any(Path(knobs.cache.dir, name).glob("__grp__*.json"))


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
