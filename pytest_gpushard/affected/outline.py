"""Cut a source file into the units of ``units.py``."""

import ast
import copy
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_gpushard.affected.syntax import (
    Function,
    callee_of,
    decorators_of,
    has_odd_decorator,
    hides_calls,
    is_compiled,
    text_in,
)
from pytest_gpushard.affected.units import (
    ANY_MODULE,
    EVERY_GLOBAL,
    Module,
    Unit,
    dotted,
    is_package,
)
from pytest_gpushard.affected.uses import Uses
from pytest_gpushard.receipts.inputs import digest_of

_SET_AN_OBJECT_UP = ("__new__", "__init__")
_IMPLICIT = ("__init_subclass__", "__set_name__", "__class_getitem__", "__missing__")
_AN_ENUM = re.compile(r"\^\S*(Enum|Flag)\b")
_PLAIN_STATEMENT = (
    ast.Import | ast.ImportFrom | Function | ast.ClassDef | ast.Assign | ast.AnnAssign
)

Spans = list[tuple[int, int]]
"""The first and the last line of each unit."""


def opaque(digest: str) -> Module:
    """Return the outline of a file that cannot be read: one statement that may read anything."""
    return Module(digest, (Unit(digest, "its code", EVERY_GLOBAL, ANY_MODULE, hides="calls"),))


def outline(source: bytes, path: str, digest: str) -> tuple[Module, Spans]:
    """Return a file's outline. Raise ``ValueError`` if it is no Python that we can read."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
        outliner = _Outliner(dotted(path).split(".")[: None if is_package(path) else -1])
        outliner.add_module(tree)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None
    imports = {name: tuple(targets) for name, targets in outliner.imports.items()}
    module = Module(digest, tuple(outliner.units), imports, digest_of(outliner.docstrings))
    return module, outliner.spans


class _Outliner:
    def __init__(self, package: Sequence[str]) -> None:
        self.units: list[Unit] = []
        self.spans: Spans = []
        self.imports: defaultdict[str, list[str]] = defaultdict(list)
        self.docstrings: list[str] = []
        self._package = package

    def add_module(self, tree: ast.Module) -> None:
        for place, node in enumerate(tree.body):
            if _is_text(node):
                self.docstrings.append(ast.unparse(node))
                if place == 0:
                    self._add(Unit(digest_of(self.docstrings), "its docstring", "__doc__"), node)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:  # So that a further name changes none of the others.
                    single = copy.copy(node)
                    single.names = [alias]
                    self._add_statement(single)
            elif not _is_guard(node, r"(\w+\.)?TYPE_CHECKING"):
                self._add_statement(node)

    def _add(self, unit: Unit, node: ast.stmt) -> None:
        self.units.append(unit)
        self.spans.append((_first_line(node), node.end_lineno or node.lineno))

    def _add_statement(self, node: ast.stmt, prefix: str = "", within: str = "") -> None:
        """Add a statement, and then the functions in it. Its tree loses their bodies."""
        cutter = _Cutter(prefix, self.docstrings)
        cutter.visit(node)
        uses = Uses(self._package, is_statement=True)
        uses.visit(node)
        if _is_guard(node, "__name__ == '__main__'"):
            uses.binds.clear()
            uses.calls.clear()
            uses.changes.clear()
        elif within:  # A test method is no global.
            uses.binds.clear()
        for name, targets in uses.aliases.items():
            self.imports[name] += targets
        digest = digest_of([prefix, ast.unparse(node)])
        label = prefix + getattr(node, "name", ", ".join(sorted(uses.binds)[:3]))
        is_fixture = not isinstance(node, ast.ClassDef) and any(
            each.endswith("fixture") for each in uses.calls
        )
        unit = uses.unit(digest, label or f"the statement at line {node.lineno}")
        made_by = callee_of(node.value) if isinstance(node, ast.Assign) else ""
        unit = unit._replace(is_conditional=not isinstance(node, _PLAIN_STATEMENT))
        self._add(unit._replace(within=within, is_fixture=is_fixture, made_by=made_by), node)
        self._add_functions(cutter.functions, unit)
        for owner, method in cutter.tests:
            self._add_statement(method, owner, digest)

    def _add_functions(self, functions: Sequence[tuple[str, Function]], statement: Unit) -> None:
        gathered = []
        for name, node in functions:
            uses = Uses(self._package, is_statement=False, owner=name.rpartition(".")[0])
            uses.visit_function(node)
            gathered.append((name, node, uses))
        kept_by = {f"self.{node.name}": uses.kept for _, node, uses in gathered}
        namesakes: Counter[str] = Counter()  # As in the branches of an "if".
        for name, node, uses in gathered:
            namesakes[name] += 1
            unit = uses.unit(digest_of([name, namesakes[name], ast.unparse(node)]), name)
            if _is_run_unseen(name, statement) or any(map(hides_calls, decorators_of(node))):
                unit = unit._replace(hides="itself")
            elif any(uses.asked & kept_by[each] for each in uses.calls & kept_by.keys()):
                # Another method fills its cache.
                unit = unit._replace(hides=unit.hides or "earlier-calls")
            elif not unit.hides and has_odd_decorator(node):
                unit = unit._replace(hides="itself-if-idle")
            self._add(unit._replace(within=statement.digest, is_function=True), node)


class _Cutter(ast.NodeTransformer):
    """Takes the docstrings, the functions' bodies and the test methods out of a statement."""

    def __init__(self, prefix: str, docstrings: list[str]) -> None:
        self.functions: list[tuple[str, Function]] = []
        self.tests: list[tuple[str, Function]] = []
        self._prefix, self._docstrings = prefix, docstrings

    def visit_FunctionDef(self, node: Function) -> ast.AST:
        for each in ast.walk(node):
            if isinstance(each, Function | ast.ClassDef):
                self._drop_docstring(each)
        self.functions.append((self._prefix + node.name, copy.copy(node)))
        node.body = [each for each in node.body[:1] if _is_text(each)] or [ast.Pass()]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self._drop_docstring(node)
        outer, self._prefix = self._prefix, f"{self._prefix}{node.name}."
        kept: list[ast.stmt] = []
        for each in node.body:
            if not (isinstance(each, Function) and each.name.startswith("test")):
                kept.append(each)
                continue
            self.tests.append((self._prefix, each))
            if node.bases:  # It may take the place of an inherited one.
                kept.append(ast.Expr(ast.Constant(each.name.encode())))
        node.body = kept or [ast.Pass()]
        self.generic_visit(node)
        self._prefix = outer
        return node

    def _drop_docstring(self, node: Function | ast.ClassDef) -> None:
        if _is_text(node.body[0]):
            self._docstrings.append(ast.unparse(node.body[0]))
            if not has_odd_decorator(node) or is_compiled(node):  # As for a command's help.
                node.body = node.body[1:] or [ast.Pass()]


def _is_run_unseen(label: str, statement: Unit) -> bool:
    """Return whether Python runs a function where no call shows, and keeps what it has made."""
    name = label.rpartition(".")[2]
    makes_members = name in _SET_AN_OBJECT_UP and bool(_AN_ENUM.search(statement.calls))
    return name in _IMPLICIT or label == "__getattr__" or makes_members


def _first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and bool(text_in(node.value))


def _is_guard(node: ast.stmt, test: str) -> bool:
    if not isinstance(node, ast.If) or node.orelse:
        return False
    return bool(re.fullmatch(test, ast.unparse(node.test)))
