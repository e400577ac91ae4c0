"""Add to Triton's cache key what it leaves out, so that a kept kernel cannot hide an edit.

Triton's key covers the source of a kernel and its helpers, and their ``tl.constexpr`` globals. It
misses ``config.BLOCK``, a global dtype, a helper's default, and which function ``exp`` names.
"""

import ast
import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl
from triton import knobs
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.hip import libdevice as hip_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import JITCallable

from pytest_gpushard.caches.compilers import INDUCTOR_KERNEL, WHOLE_KEY
from pytest_gpushard.compat.triton_cache import entry_name

_LANGUAGE = (
    *(tl.core, tl.math, tl.standard, tl.random, tl.tensor, TritonSemantic),
    *(cuda_libdevice, hip_libdevice),
)
"""What a kernel can reach without naming it: by a method, an operator or Triton's own helpers."""
_READ_ANYTHING = frozenset({"open", "eval", "exec", "globals", "__import__"})


class _UnknownValueError(Exception):
    """A kernel depends on something that no key can describe."""


def kept_key(folder: Path, compiles_ahead: bool, key: str, source: Any, is_tritons: bool) -> str:
    """Return the key for a compilation. If it is whole, mark its entry in ``folder`` as such."""
    if Path(knobs.cache.dir) != folder:  # The suite has chosen another cache.
        return key
    if INDUCTOR_KERNEL.match(source.name):  # Inductor's own processes compile it under this key.
        return key
    try:
        constants = tuple(sorted(source.constants.items(), key=lambda each: each[0]))
        meaning = _describe((source.fn, tuple(source.signature.items()), constants), [])
    except Exception:  # Looking at the suite's values can run its code. Triton reports errors.
        return key
    # The key of a kernel that was compiled ahead already says what each name means.
    if is_tritons or not compiles_ahead:
        if _is_watched_for_warnings():
            return key
        meaning += language_digest() + _raising_filters()
        key += f"-kept-{hashlib.sha256(meaning.encode()).hexdigest()}"
    with suppress(OSError):
        (entry := folder / entry_name(key)).mkdir(exist_ok=True)
        (entry / WHOLE_KEY).touch()
        for group in entry.glob("__grp__*.json"):
            try:
                json.loads((entry / group.name.removeprefix("__grp__")).read_bytes())
            except ValueError:  # Triton would raise this in every later run.
                group.unlink()
    return key


def _is_watched_for_warnings() -> bool:
    """Return whether a test records all warnings, as ``pytest.warns`` does. A hit gives none."""
    catch_alls = [(action, None, Warning, None, 0) for action in ("always", "default")]
    return any(each in catch_alls for each in warnings.filters[:1])


def _raising_filters() -> str:
    """Describe the filters if one raises errors. A kernel that got past them will do so again."""
    return ascii(warnings.filters) if any(each[0] == "error" for each in warnings.filters) else ""


def language_digest() -> str:
    """Return a digest of Triton's own functions as they are now, since a test may patch one."""
    meanings = [
        (name, meaning_of(value))
        for part in _LANGUAGE
        for name, value in vars(part).items()
        if callable(value) and name != "__annotate_func__"
    ]
    return hashlib.sha256(str(sorted(meanings)).encode()).hexdigest()


def meaning_of(value: Any) -> str:
    """Describe a value in a way that is the same in every process and installation."""
    if isinstance(value, JITCallable):
        switches = [getattr(value, name, None) for name in ("noinline", "debug")]
        place = f"{type(value).__name__} {meaning_of(value.fn)}:{value.starting_line_number}"
        return f"{place} {switches} {value.src}"
    if isinstance(value, tl.constexpr):
        return f"constexpr {meaning_of(value.value)}"
    if type(value) is tuple:
        return str([meaning_of(each) for each in value])
    if callable(value) and hasattr(value, "__qualname__"):
        # A wrapper that a test has put there takes the function's names, but not its globals.
        home = getattr(value, "__globals__", {}).get("__name__")
        return f"{home} {getattr(value, '__module__', '')}.{value.__qualname__} {_wrapped(value)}"
    return repr(value)


def _wrapped(function: Any) -> list[str]:
    """Name the functions that one captures. All of a tensor's methods are the same wrapper."""
    captured = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    return [getattr(each, "__qualname__", "") for each in captured]


def _describe(value: Any, seen: list[int]) -> str:
    """Describe a value alike in every process and installation. ``seen`` lists the functions."""
    if value is None or type(value) in (bool, int, float, str):
        return ascii(value)
    if isinstance(value, tl.constexpr):
        return f"constexpr({_describe(value.value, seen)})"
    if type(value) in (tuple, list, tl.tuple):
        return f"({', '.join(_describe(each, seen) for each in value)})"
    if isinstance(value, JITCallable):
        if _is_the_compilers(value.fn):
            return _describe(value.fn, seen)
        if id(value) in seen:
            return f"function {seen.index(id(value))}"
        seen.append(id(value))
        return f"{value.src!a}{_describe(tuple(_outside_values(value)), seen)}"
    # A test may expect what static_print prints, which it does only as the kernel compiles.
    if value is not tl.static_print and _is_the_compilers(value):
        if hasattr(value, "__qualname__"):
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, tl.dtype) or hasattr(value, "__dataclass_fields__"):
            return ascii(value)
    raise _UnknownValueError


def _outside_values(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the function's defaults, and each name that it may look up outside, with its value."""
    parameters = function.signature.parameters
    for name, parameter in parameters.items():
        if parameter.default is not parameter.empty:
            yield name, parameter.default
    scope = function.get_capture_scope()
    nodes = list(ast.walk(function.parse()))
    inner = {each.value for each in nodes if isinstance(each, ast.Attribute)}
    for node in nodes:
        # A constexpr function is plain Python.
        if (
            isinstance(node, ast.Import | ast.ImportFrom)
            or getattr(node, "id", "") in _READ_ANYTHING
        ):
            raise _UnknownValueError
        if isinstance(node, ast.Name | ast.Attribute) and node not in inner:
            attributes: list[str] = []
            while isinstance(node, ast.Attribute):
                attributes.insert(0, node.attr)
                node = node.value
            if isinstance(node, ast.Name) and node.id in scope and node.id not in parameters:
                yield ".".join([node.id, *attributes]), _look_up(scope[node.id], attributes)


def _look_up(value: Any, attributes: list[str]) -> Any:
    for attribute in attributes:
        if isinstance(value, tl.constexpr | tl.dtype):  # It is described whole.
            break
        # A branch for another release of Triton may name what this one lacks.
        value = getattr(value, attribute, None)
    return value


def _is_the_compilers(value: Any) -> bool:
    """Return whether a value comes with Triton, whose own sources the key covers."""
    if isinstance(value, ModuleType):
        return False
    # A test's wrapper of Triton's function has the test's globals. Triton's wrapper of a project's
    # function, as from ``core.extern``, has the project's module.
    homes = (getattr(value, "__globals__", {}).get("__name__"), getattr(value, "__module__", ""))
    packages = {str(home).partition(".")[0] for home in homes if home}
    return bool(packages) and packages <= {"triton", "math"}
