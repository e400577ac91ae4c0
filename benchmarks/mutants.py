"""Make small seeded edits to a project, each of which may break some tests."""

import ast
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

KINDS = ("body", "constant", "default", "decorator", "import", "data")


class Mutant(NamedTuple):
    kind: str
    file: str
    line: int
    text: bytes
    """The whole file after the edit."""


def draw(root: Path, files: Sequence[str], count: int, seed: int = 0) -> list[Mutant]:
    """Return mutants of the files, with the kinds taking turns for as long as each has any."""
    chance, by_kind = random.Random(seed), {kind: [] for kind in KINDS}
    for file in files:
        source = (root / file).read_bytes()
        edits = _of_code(source) if file.endswith(".py") else [("data", None, b"x" + source[9:])]
        for kind, node, new in edits:
            by_kind[kind].append((file, source, node, new))
    for edits in by_kind.values():
        chance.shuffle(edits)
    found = []
    while len(found) < count and any(by_kind.values()):
        for kind in (kind for kind in ("body", *KINDS) if by_kind[kind]):
            file, source, node, new = by_kind[kind].pop()
            text = replaced(source, node, new) if node else new
            found.append(Mutant(kind, file, node.lineno if node else 0, text))
    return found[:count]


def replaced(source: bytes, node: ast.AST, new: str) -> bytes:
    lines = source.splitlines(keepends=True)
    start = len(b"".join(lines[: node.lineno - 1])) + node.col_offset
    end = len(b"".join(lines[: node.end_lineno - 1])) + node.end_col_offset
    return source[:start] + new.encode() + source[end:]


def _of_code(source: bytes) -> Iterator[tuple[str, ast.AST, str]]:
    def visit(node: ast.AST, kind: str) -> Iterator[tuple[str, ast.AST, str]]:
        if isinstance(node, ast.JoinedStr) or (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        ):
            return
        if isinstance(node, ast.Constant) and not isinstance(node.value, type(...)):
            yield kind, node, repr(_other(node.value))
        elif isinstance(node, ast.Compare) and kind == "body":
            yield kind, node, f"(not ({ast.unparse(node)}))"
        elif isinstance(node, ast.Return) and node.value:
            yield kind, node, "return None"
        elif isinstance(node, ast.Import | ast.ImportFrom) and node.names[-1].name != "*":
            name = node.names[-1].asname or node.names[-1].name.partition(".")[0]
            if getattr(node, "module", "") != "__future__":
                yield "import", node, f"{ast.unparse(node)}; from os import getpid as {name}"
        for each in getattr(node, "decorator_list", ()):
            yield "decorator", each, "(lambda function: function)"
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for each in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
                yield from visit(each, "default")
            for each in node.body:
                yield from visit(each, "body")
        else:
            for each in ast.iter_child_nodes(node):
                yield from visit(each, kind)

    return visit(ast.parse(source), "constant")


def _other(value: object) -> object:
    if isinstance(value, bool):
        return not value
    if isinstance(value, str | bytes):
        return value + ("x" if isinstance(value, str) else b"x")
    return 1 if value is None else value + 1
