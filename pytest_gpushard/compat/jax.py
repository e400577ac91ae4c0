"""Our use of JAX's private API: the reading of its cache on disk."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

UNREADABLE_ENTRY = "Error reading persistent compilation cache entry"
"""How the warning starts that JAX gives for a half-written entry."""


def miss_unreadable_entries(folder: Path) -> Callable[[], None]:
    """Make JAX compile again where it cannot read an entry. Return a function that undoes this.

    JAX writes an entry in place, so another worker can read half of it. JAX would warn, which fails
    a test under ``-W error``, and would never replace an entry that stays damaged.
    """
    from jax._src import compilation_cache

    real = compilation_cache.get_executable_and_time

    def read(key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(key, *args, **kwargs)
        except Exception:
            if Path(str(getattr(compilation_cache._cache, "path", ""))) != folder:
                raise  # The suite has chosen another cache.
            with suppress(OSError):
                (folder / f"{key}-cache").unlink()
            return None, None

    compilation_cache.get_executable_and_time = read
    return lambda: setattr(compilation_cache, "get_executable_and_time", real)
