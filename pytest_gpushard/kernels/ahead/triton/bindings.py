"""Give a kernel that is compiled ahead a cache key that covers all that its code depends on.

Triton's key covers the source of the kernel and its helpers, and their ``tl.constexpr`` globals. It
leaves out ``config.BLOCK``, a global dtype, and whether ``exp`` means ``tl.exp`` or libdevice's.
So we never compile under Triton's own key. Ours adds what each name means, and a test that has
patched a name does not find our kernel.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from pytest_gpushard.kernels.ahead.triton import NotCoveredError

_TRUSTED = ("triton", "math")


def ahead_key(key: str, source: Any) -> str:
    """Return our key for the kernel that has Triton's ``key``, or raise ``NotCoveredError``."""
    return f"{key}-ahead-{bindings(source.fn, source.constants.values())}"


def bindings(kernel: Any, constants: Iterable[Any]) -> list[str]:
    """Return what the kernel's imported names mean. Refuse any other outside value."""
    meanings: set[str] = set()
    waiting, seen = [kernel, *_functions_in(constants)], set()
    while waiting:
        function = waiting.pop()
        if id(function) in seen or (function is not kernel and _is_trusted(function.fn)):
            continue
        seen.add(id(function))
        for path, root, value in _references(function, with_defaults=function is not kernel):
            if value is tl.static_print:
                raise NotCoveredError("printing as it compiles")
            if isinstance(value, JITCallable):
                waiting.append(value)
            elif isinstance(root, tl.constexpr):
                continue
            elif not _is_the_compilers(root, value):
                raise NotCoveredError("reading a value that Triton's cache key leaves out")
            meanings.add(f"{function.__module__}.{function.__name__}:{path}={_meaning(value)}")
    return sorted(meanings)


def _is_the_compilers(root: Any, value: Any) -> bool:
    """Return whether a value is in one of the compiler's modules, or is one of its functions."""
    if isinstance(root, ModuleType) and _is_trusted(root):
        return not isinstance(value, ModuleType)  # With getattr, it may read any name there.
    return callable(value) and hasattr(value, "__name__") and _is_trusted(value)


def _meaning(value: Any) -> str:
    """Describe a value in a way that is the same in every process and installation."""
    if isinstance(value, JITCallable):
        return f"{_meaning(value.fn)} {value.src}"
    if callable(value) and hasattr(value, "__qualname__"):
        # A wrapper that a test has put there takes the function's names, but not its globals.
        home = getattr(value, "__globals__", {}).get("__name__")
        return f"{home} {getattr(value, '__module__', '')}.{value.__qualname__}"
    return repr(value)


def _references(function: Any, *, with_defaults: bool) -> Iterator[tuple[str, Any, Any]]:
    """Yield each outside name with its attributes, the name's value, and the whole's value.

    A kernel's own defaults do not count, since their values are in its specialization.
    """
    definition = function.parse().body[0]
    parts = list(definition.body)
    if with_defaults:
        parts += filter(None, (*definition.args.defaults, *definition.args.kw_defaults))
    nodes = [node for part in parts for node in ast.walk(part)]
    own = set(function.signature.parameters)
    names = (each for each in nodes if isinstance(each, ast.Name))
    own |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
    scope: Mapping[str, Any] = function.get_capture_scope()
    inner = {each.value for each in nodes if isinstance(each, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and node not in inner:
            name, *attributes = ast.unparse(node).split(".")
            # In a default, even a parameter's own name means the outer one.
            is_outside = name not in own or node.lineno < definition.body[0].lineno
            if name in scope and is_outside:
                value = scope[name]
                for attribute in attributes:
                    value = getattr(value, attribute, None)
                yield ".".join([name, *attributes]), scope[name], value


def _functions_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, JITCallable):
            yield value
        elif isinstance(value, tl.constexpr):
            yield from _functions_in([value.value])
        elif isinstance(value, tuple | list):
            yield from _functions_in(value)


def _is_trusted(value: Any) -> bool:
    """Return whether a module or function is part of the compiler, whose version the key covers."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0] in _TRUSTED
