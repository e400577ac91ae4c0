"""Explain a leak: find the objects that were left behind, and what holds them.

An object was left behind if it was allocated while tracemalloc traced the confirming runs, and is
still alive. The search for its holder runs none of the objects' own code.
"""

import ctypes
import gc
import os
import sys
import tracemalloc
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, filterfalse
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pytest_gpushard.support.paths import is_own
from pytest_gpushard.support.text import size_text

_LARGE_BYTES = 1 << 16
_MAX_KINDS = 5
_IS_3_11 = sys.version_info[:2] == (3, 11)
_MANAGED_DICT = 1 << 4
_PLAIN = {bytes, bytearray, str, list, tuple, dict, set}
_MAX_VISITED = 500_000
_FUNCTION_FIELDS = ("__closure__", "__defaults__", "__kwdefaults__")
_PLUMBING = ("_pytest", "pluggy", "pytest_gpushard", "xdist", "execnet")

_Path = tuple["_Path | None", str]
"""A path to an object, as a linked list: the path to its holder, and the last step."""


class Leftover(NamedTuple):
    """One kind of leaked object, described for the failure message."""

    description: str
    example: object
    """The newest such object, or None if the description covers many small ones."""


def find_leftovers(root: Path) -> list[Leftover]:
    """Return the main kinds of leaked objects, arrays first. Call this while tracing is on."""
    # Tracing walks the whole stack for each allocation, and a new thread's stack is short.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(_traced_objects, root).result()
    return found[:_MAX_KINDS] or _largest_allocations(root)


def find_holders(objects: Collection[object], near: Mapping[str, object]) -> dict[int, str]:
    """Return the shortest path to each object, such as ``test_ops.RESULTS[3]``, by its ``id``.

    The search starts from the objects in ``near``, and then from every imported module.
    """
    wanted = set(map(id, objects))
    far = {name: each for name, each in sys.modules.copy().items() if not _is_plumbing(name)}
    holders: dict[int, str] = {}
    for roots in (near, far):
        if not wanted:
            break
        for value, path in _reachable(roots):
            if id(value) in wanted:
                holders[id(value)] = _path_text(path)
                wanted.remove(id(value))
                if not wanted:
                    break
    return holders


def _traced_objects(root: Path) -> list[Leftover]:
    """Return the live arrays and large built-in objects that were allocated while tracing."""
    gc.unfreeze()  # Frozen objects are not listed, and one of them may hold what leaked.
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
        # On 3.11, tracemalloc looks for such an object four words past the start of its block.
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
    names = {name for name, _ in _attributes_of(value)}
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
    """Return the innermost line in the project's own files, or else the innermost of all."""
    for frame in reversed(frames):
        path = Path(frame.filename)
        if is_own(path, root) and "pytest_gpushard" not in path.parts:
            return f"{os.path.relpath(path, root)}:{frame.lineno}"
    return f"{frames[-1].filename}:{frames[-1].lineno}"


def _largest_allocations(root: Path) -> list[Leftover]:
    """Return the lines that allocated most, which explains a leak of many small objects."""
    statistics = tracemalloc.take_snapshot().statistics("traceback")[:_MAX_KINDS]
    return [
        Leftover(
            f"{s.count:,} objects of {size_text(s.size)}, from {_line(s.traceback, root)}", None
        )
        for s in statistics
        if s.size >= 4 * _LARGE_BYTES
    ]


def _reachable(roots: Mapping[str, object]) -> Iterator[tuple[object, _Path]]:
    """Yield each object that ``roots`` lead to, with its shortest path, breadth first."""
    queue: deque[tuple[object, _Path]] = deque((each, (None, name)) for name, each in roots.items())
    seen = {id(each) for each in roots.values()}
    while queue:
        value, path = queue.popleft()
        yield value, path
        for step, child in _children(value):
            if len(seen) >= _MAX_VISITED:
                break
            if id(child) not in seen and not _is_boundary(child):
                seen.add(id(child))
                queue.append((child, (path, step)))


def _children(value: Any) -> Iterator[tuple[str, object]]:
    """Yield each object that ``value`` refers to, with the text of that step in a path."""
    kind = type(value)
    if issubclass(kind, dict):
        for key, child in list(dict.items(value)):
            yield f"[{key!r:.60}]" if type(key) in (str, int) else "[...]", child
            yield " (a key)", key
    elif kind in (list, tuple, deque):
        for place, child in enumerate(list(value)):
            yield f"[{place}]", child
    elif kind not in (str, bytes, bytearray, int, float):
        for name, child in _attributes_of(value):
            yield f".{name}", child
        if kind is FunctionType:
            yield from ((f".{name}", getattr(value, name)) for name in _FUNCTION_FIELDS)
        elif not issubclass(kind, ModuleType | type):
            yield from ((f" > {type(child).__name__}", child) for child in gc.get_referents(value))


def _attributes_of(value: Any) -> list[tuple[str, object]]:
    owner = type if issubclass(type(value), type) else object
    try:
        names = owner.__getattribute__(value, "__dict__")
        return [(name, each) for name, each in names.items() if name != "__builtins__"]
    except Exception:
        return []


def _is_boundary(value: object) -> bool:
    """Return whether the search stops here: at a module, a frame or the test runner's objects."""
    kind = type(value)
    return issubclass(kind, ModuleType | FrameType) or _is_plumbing(str(kind.__module__))


def _is_plumbing(module: str) -> bool:
    return module.partition(".")[0] in _PLUMBING


def _path_text(path: _Path | None) -> str:
    steps = []
    while path is not None:
        path, step = path
        steps.append(step)
    return "".join(reversed(steps))
