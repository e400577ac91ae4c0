"""Say what holds an object, as the shortest way to it. No object's own code is run."""

import gc
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

_MAX_VISITED = 500_000
_FUNCTION_FIELDS = ("__closure__", "__defaults__", "__kwdefaults__")
_PLUMBING = ("_pytest", "pluggy", "pytest_gpushard", "xdist", "execnet")

_Path = tuple["_Path | None", str]


def find_holders(objects: Collection[object], near: Mapping[str, object]) -> dict[int, str]:
    """Ways such as ``test_ops.RESULTS[3]`` by ``id``, from ``near`` or else from any module."""
    wanted = set(map(id, objects))
    far = {name: each for name, each in sys.modules.copy().items() if not _is_plumbing(name)}
    holders: dict[int, str] = {}
    for roots in (near, far):
        for value, path in _reachable(roots) if wanted else ():
            if id(value) in wanted:
                holders[id(value)] = _spell(path)
                wanted.remove(id(value))
                if not wanted:
                    break
    return holders


def _reachable(roots: Mapping[str, object]) -> Iterator[tuple[object, _Path]]:
    """Breadth first, so that each object comes with its shortest way."""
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
    kind = type(value)
    if issubclass(kind, dict):
        for key, child in list(dict.items(value)):
            yield f"[{key!r:.60}]" if type(key) in (str, int) else "[...]", child
            yield " (a key)", key
    elif kind in (list, tuple, deque):
        for place, child in enumerate(list(value)):
            yield f"[{place}]", child
    elif kind not in (str, bytes, bytearray, int, float):
        for name, child in attributes_of(value):
            yield f".{name}", child
        if kind is FunctionType:
            yield from ((f".{name}", getattr(value, name)) for name in _FUNCTION_FIELDS)
        elif not issubclass(kind, ModuleType | type):
            yield from ((f" > {type(child).__name__}", child) for child in gc.get_referents(value))


def attributes_of(value: Any) -> list[tuple[str, object]]:
    owner = type if issubclass(type(value), type) else object
    try:
        names = owner.__getattribute__(value, "__dict__")
        return [(name, each) for name, each in names.items() if name != "__builtins__"]
    except Exception:
        return []


def _is_boundary(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, ModuleType | FrameType) or _is_plumbing(str(kind.__module__))


def _is_plumbing(module: str) -> bool:
    return module.partition(".")[0] in _PLUMBING


def _spell(path: _Path | None) -> str:
    steps = []
    while path is not None:
        path, step = path
        steps.append(step)
    return "".join(reversed(steps))
