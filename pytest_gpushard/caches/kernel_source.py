"""Tell from a kernel's source what it reads from outside. This does not import Triton."""

import ast
import re
from collections.abc import Iterable, Iterator

_READ_ANYTHING = frozenset({"open", "eval", "exec", "globals", "__import__"})


def may_read_anything(tree: ast.AST) -> bool:
    """Return whether a constexpr function, which is plain Python, goes around its names."""
    return any(
        isinstance(node, ast.Import | ast.ImportFrom) or getattr(node, "id", "") in _READ_ANYTHING
        for node in ast.walk(tree)
    )


def may_name_a_file(option: object) -> bool:
    """Return whether a compiler's option is more than a word, as a path or a flag is."""
    return not re.fullmatch(r"\w*", str(option))


def outside_paths(function: ast.FunctionDef, *, with_defaults: bool) -> list[str]:
    """Return the dotted names that a function may look up outside itself.

    Unlike Python, Triton reads the outer value until a name is assigned: ``exp = exp(x)``.
    """
    arguments = function.args
    own = {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)}
    paths = list(_reads(function.body, own))
    if with_defaults:
        paths += paths_in(*filter(None, (*arguments.defaults, *arguments.kw_defaults)))
    return list(dict.fromkeys(paths))


def paths_in(*parts: ast.AST) -> list[str]:
    """Return the names that these nodes read, each with all its attributes: ``tl.math.exp``."""
    return list(dict.fromkeys(_reads(parts, set())))


def _reads(nodes: Iterable[ast.AST], own: set[str]) -> Iterator[str]:
    """Yield the paths that begin with no name in ``own``, and add what is surely assigned to it."""
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Name() | ast.Attribute() if path := _path(node):
                if path.partition(".")[0] not in own:
                    yield path
            case ast.Tuple(items):
                yield from _reads(items, own)
            case ast.Assign(targets, value):
                yield from _reads([value, *targets], own)
            case ast.AnnAssign(target, annotation, value):
                yield from _reads([annotation, value, target] if value else [], own)
            case ast.AugAssign(ast.Name(name), _, value) | ast.NamedExpr(ast.Name(name), value):
                yield from _reads([ast.Name(name, ast.Load()), value], own)
            case ast.If(test, body, orelse):
                yield from _reads([test], own)
                first, second = set(own), set(own)
                yield from _reads(body, first)
                yield from _reads(orelse, second)
                own |= first & second
            case ast.For(target, values, body, orelse):
                yield from _reads([values, target, *body, *orelse], set(own))
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops):
                parts = [part for loop in loops for part in (loop.iter, loop.target, *loop.ifs)]
                yield from _reads([*parts, element], set(own))
            case _:
                yield from _reads(ast.iter_child_nodes(node), set(own))


def _path(node: ast.AST) -> str:
    """Return the dotted name that a node is, or "" if it is something else."""
    if isinstance(node, ast.Attribute) and (start := _path(node.value)):
        return f"{start}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
