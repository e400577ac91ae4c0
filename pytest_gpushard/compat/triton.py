"""Our uses of Triton's private API: the key of a compilation, and the C modules of launchers."""

import copy
import hashlib
import os
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

_C_VARIABLES = (
    *("CC", "CXX", "PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
    *("LIBRARY_PATH", "LD_RUN_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"),
)


class _BuiltError(Exception):
    """A module is in the cache, and is not to be loaded."""


class Request(NamedTuple):
    """A kernel that Triton is about to look up in its cache."""

    source: Any
    backend: Any
    options: Any
    variables: Mapping[str, str]
    make_key: Callable[..., str]

    def key(self) -> str:
        """Return Triton's own key."""
        return self.make_key(self.source, self.backend, self.options, self.variables)

    def key_with(self, function: str, options: str, variables: Mapping[str, str]) -> str:
        """Return the key that Triton would make if the function and options had these hashes."""
        source = copy.copy(self.source)
        source.fn = SimpleNamespace(cache_key=function)
        return self.make_key(source, self.backend, SimpleNamespace(hash=lambda: options), variables)


class CBuild(NamedTuple):
    """A call of the C compiler that Triton is about to make."""

    key: str | None
    """Its source, compiler and flags, or None if more than those may decide the result."""
    output: str
    run: Callable[[], str]


def choose_cache_keys(choose: Callable[[Request], str]) -> Callable[[], None]:
    """Compile under the key that ``choose`` returns. Return a function that undoes this."""
    from triton.compiler import compiler

    real = compiler.get_cache_key

    def chosen(src: Any, backend: Any, backend_options: Any, env_vars: Mapping[str, str]) -> str:
        return choose(Request(src, backend, backend_options, env_vars, real))

    compiler.get_cache_key = chosen
    return lambda: setattr(compiler, "get_cache_key", real)


def has_kernel(key: str) -> bool:
    """Return whether Triton's cache has a finished kernel under this key. It makes no folder."""
    from triton import knobs
    from triton.runtime import cache

    name = cache._base32(hashlib.sha256(key.encode()).hexdigest())
    return any(Path(knobs.cache.dir, name).glob("__grp__*.json"))


def take_over_c_builds(make: Callable[[CBuild], str]) -> Callable[[], None]:
    """Have ``make`` return the file of each C module. Return a function that undoes this."""
    import triton
    from triton.runtime import build

    real, home = build._build, Path(triton.__file__).parent.resolve()

    def taken_over(name: str, src: str, srcdir: str, *args: Any, **kwargs: Any) -> str:
        key, knobs = None, triton.knobs.build
        # A test may edit a header of its own between two builds.
        headers = args[1] if args[1:] else ["/"]
        if not knobs.impl and all(Path(each).resolve().is_relative_to(home) for each in headers):
            variables = [os.environ.get(each) for each in _C_VARIABLES]
            flags = [name, args, kwargs, sorted(knobs.backend_dirs), variables]
            key = str([Path(src).read_bytes(), flags])
        output = os.path.join(srcdir, name + sysconfig.get_config_var("EXT_SUFFIX"))
        return make(CBuild(key, output, partial(real, name, src, srcdir, *args, **kwargs)))

    build._build = taken_over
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
