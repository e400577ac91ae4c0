"""Read chains, decorators and text off a syntax tree."""

import ast
import re

from pytest_gpushard.affected.units import A_VALUE

Function = ast.FunctionDef | ast.AsyncFunctionDef
_HIDES_CALLS = re.compile(
    r"jit$|^(compile|script|trace|kernel|(gu)?vectorize|getsource\w*)$"
    r"|^(register_(fake|meta|autograd|decomposition|lowering)|impl_abstract)$"
)
"""These read a function, or run it only once, and later calls run none of its code."""
_READS_SOURCE = ("jit", "script", "vectorize", "getsource", "getsourcelines")
_COMPILES_AT_ONCE = re.compile(r"\b(script|trace|njit|numba|(gu)?vectorize)\b")
_REMEMBERS = re.compile(r"cache|memo|lazy|once", re.IGNORECASE)
_LEAVES_ALONE = re.compile(
    r"(.*\.)?(mark\..*|fixture|hookimpl|\w*method|property|[sg]etter|overload|wraps|contextmanager)"
)
"""Decorators that neither hide a function's calls nor read its docstring or annotations."""


def chain_of(node: ast.AST) -> str:
    """Return ``a.b.c`` for such an expression, and "" for any other."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := chain_of(node.value)):
        return f"{owner}.{node.attr}"
    return ""


def callee_of(node: ast.expr) -> str:
    """Return ``a.b`` for each of ``a.b``, ``a.b(1)`` and ``a.b(1)(2)``."""
    while isinstance(node, ast.Call):
        node = node.func
    return chain_of(node)


def decorators_of(node: Function | ast.ClassDef) -> list[str]:
    """Return the chain of each decorator."""
    return [callee_of(each) or A_VALUE for each in node.decorator_list]


def hides_calls(chain: str) -> bool:
    """Return whether calls of what this function returns may run none of the wrapped code."""
    name = chain.rpartition(".")[2]
    is_wrapper = _HIDES_CALLS.search(name) or _REMEMBERS.search(name)
    return bool(is_wrapper) and chain not in ("re.compile", "compile")


def compiles_at_once(calls: str) -> bool:
    """Return whether one of some calls may compile a function before it is first called."""
    return bool(_COMPILES_AT_ONCE.search(calls))


def reads_source(chain: str) -> bool:
    """Return whether a function surely takes the source of its argument, and does not run it."""
    return chain.rpartition(".")[2].endswith(_READS_SOURCE)


def origin_of(node: ast.expr) -> str:
    """Return ``a.b`` for each of ``a.b``, ``a.b[1]`` and ``a.b.get(1)``."""
    match node:
        case ast.Subscript(value=owner):
            return origin_of(owner)
        case ast.Call(func=ast.Attribute(value=owner, attr="get" | "setdefault")):
            return origin_of(owner)
    return chain_of(node)


def has_odd_decorator(node: Function | ast.ClassDef) -> bool:
    """Return whether a decorator may do anything with a definition."""
    return not all(map(_LEAVES_ALONE.fullmatch, decorators_of(node)))


def is_compiled(node: Function | ast.ClassDef) -> bool:
    """Return whether a definition is a kernel or the like."""
    return any(each.endswith("jit") for each in decorators_of(node))


def text_in(node: ast.AST) -> str:
    """Return the value of a string literal, and "" for any other expression."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
