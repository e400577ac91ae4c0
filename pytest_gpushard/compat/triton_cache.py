"""Our uses of Triton's private API for the entries of a kept cache."""

import hashlib
from collections.abc import Callable
from typing import Any


def extend_cache_keys(extend: Callable[[str, Any, bool], str]) -> Callable[[], None]:
    """Compile under ``extend(key, source, is_tritons_own)``. Return a function that undoes this."""
    from triton.compiler import compiler
    from triton.runtime import cache

    inner = compiler.get_cache_key

    def extended(src: Any, *args: Any, **kwargs: Any) -> str:
        key = inner(src, *args, **kwargs)
        is_own = inner is cache.get_cache_key or key == cache.get_cache_key(src, *args, **kwargs)
        return extend(key, src, is_own)

    compiler.get_cache_key = extended
    return lambda: setattr(compiler, "get_cache_key", inner)


def entry_name(key: str) -> str:
    """Return the name of the folder that holds the kernel with this key."""
    from triton.runtime import cache

    return str(cache._base32(hashlib.sha256(key.encode()).hexdigest()))
