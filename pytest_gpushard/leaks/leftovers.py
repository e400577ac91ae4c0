"""Find what the confirming runs left behind: whatever was traced and is still alive."""

import ctypes
import gc
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpushard.leaks.holders import attributes_of
from pytest_gpushard.sizes import size_text

_LARGE_BYTES = 1 << 16
_MAX_KINDS = 5
_IS_3_11 = sys.version_info[:2] == (3, 11)
_MANAGED_DICT = 1 << 4
_PLAIN = {bytes, bytearray, str, list, tuple, dict, set}


class Leftover(NamedTuple):
    description: str
    example: object
    """The newest of its kind, if it is one object."""


def find_leftovers(root: Path) -> list[Leftover]:
    """Arrays first. To be called while allocations are traced, which makes each one slow."""
    # Tracing walks the whole stack for each allocation, and a new thread has next to none.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(_traced_objects, root).result()
    return found[:_MAX_KINDS] or _largest_allocations(root)


def _traced_objects(root: Path) -> list[Leftover]:
    tracked = gc.get_objects()
    untracked = list(filterfalse(gc.is_tracked, gc.get_referents(*tracked)))
    is_array: dict[type, bool] = {}
    arrays: dict[str, object] = {}
    others: dict[str, object] = {}
    for value in chain(tracked, untracked, gc.get_referents(*untracked)):
        if (kind := type(value)) not in is_array:
            is_array[kind] = _is_array(value)
        if is_array[kind]:
            if (frames := _traceback_of(value)) and (what := _array_text(value)):
                arrays[f"{what}, allocated at {_line(frames, root)}"] = value
        elif kind in _PLAIN and (frames := tracemalloc.get_object_traceback(value)):
            size = sys.getsizeof(value)
            if size >= _LARGE_BYTES and frames[-1].filename != __file__:
                what = f"{kind.__name__} of {size_text(size)}"
                others[f"{what}, allocated at {_line(frames, root)}"] = value
    return [Leftover(*each) for each in (arrays | others).items()]


def _traceback_of(value: object) -> tracemalloc.Traceback | None:
    if _IS_3_11 and type(value).__flags__ & _MANAGED_DICT:
        # This version looks such an object up four words past where its block starts.
        block = id(value) - 4 * ctypes.sizeof(ctypes.c_void_p)
        frames = _traceback_of_block()(0, block)
        return tracemalloc.Traceback(frames) if frames else None
    return tracemalloc.get_object_traceback(value)


@cache
def _traceback_of_block() -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_uint, ctypes.c_size_t)
    return signature(("_PyTraceMalloc_GetTraceback", ctypes.pythonapi))


def _is_array(value: object) -> bool:
    kind = type(value)
    names = {name for name, _ in attributes_of(value)}
    return kind.__module__ != "builtins" and all(
        hasattr(kind, name) or name in names for name in ("shape", "dtype")
    )


def _array_text(value: Any) -> str:
    try:
        device = f" on {value.device}" if hasattr(value, "device") else ""
        return f"{type(value).__name__} of shape {tuple(value.shape)} and {value.dtype}{device}"
    except Exception:
        return ""


def _line(frames: tracemalloc.Traceback, root: Path) -> str:
    """The innermost line in the project's own files, else the innermost."""
    for frame in reversed(frames):
        path = Path(frame.filename)
        if path.is_relative_to(root) and not {"site-packages", "pytest_gpushard"} & {*path.parts}:
            return f"{os.path.relpath(path, root)}:{frame.lineno}"
    return f"{frames[-1].filename}:{frames[-1].lineno}"


def _largest_allocations(root: Path) -> list[Leftover]:
    """For a leak of many small objects."""
    statistics = tracemalloc.take_snapshot().statistics("traceback")[:_MAX_KINDS]
    return [
        Leftover(
            f"{s.count:,} objects of {size_text(s.size)}, from {_line(s.traceback, root)}", None
        )
        for s in statistics
        if s.size >= 4 * _LARGE_BYTES
    ]
