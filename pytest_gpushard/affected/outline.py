"""Cut a module into units, and say of each which names it binds, reads and changes.

A *unit* is a statement of the module without the bodies of its functions, or one such function with
all that is nested in it. Its digest ignores comments, layout and docstrings.

A *chain* is a name with its attributes, such as ``config.WIDTH``. One that starts with ``=`` begins
at the top of the import system, and any other at a global of the unit's module. Among a unit's
loads, one that starts with ``@`` is only imported.
"""

import ast
import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from pytest_gpushard.receipts.inputs import digest_of

EVERY_GLOBAL = "*"
"""Among the names that a unit binds or loads, it stands for all of its module's."""
ANY_MODULE = "**"
ANY_DOCSTRING = "*doc"

Ran = Literal["", "in-tests", "early"]
"""``early`` is outside a test, or in a test that has imported a module."""

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_DOTTED = re.compile(r"[A-Za-z_]\w*(?:[.:][A-Za-z_]\w*)+")
_MODULE_NAME = re.compile(r"\w[\w.]*")
_HIDES_CALLS = re.compile(r"jit$|^(compile|script|trace|kernel|(gu)?vectorize|getsource\w*)$")
"""These read a function, or run it only once, and later calls run none of its code."""
_REMEMBERS = re.compile(r"cache|memo|lazy|once", re.IGNORECASE)
_LEAVES_ALONE = re.compile(
    r"(.*\.)?(mark\..*|fixture|hookimpl|\w*method|property|[sg]etter|overload|wraps|contextmanager)"
)
"""Decorators that neither hide a function's calls nor read its docstring or annotations."""
MUTATORS = frozenset(
    {"append", "extend", "insert", "add", "update", "setdefault", "appendleft"}
    | {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}
)
_IMPORTS_BY_NAME = ("import_module", "__import__", "importorskip")
_WORDS = {
    **dict.fromkeys(("globals", "__globals__", "f_globals"), EVERY_GLOBAL),
    **dict.fromkeys(("spec_from_file_location", "SourceFileLoader", "resolve_name"), ANY_MODULE),
    **dict.fromkeys(("run_path", "run_module", "__subclasses__", "testmod"), ANY_MODULE),
    **dict.fromkeys(("__doc__", "getdoc", "testmod", "render_doc"), ANY_DOCSTRING),
}
"""What code may read that has one of these words."""


class Unit(NamedTuple):
    """Describes one statement or function. Lists of words are joined by spaces, to load quickly."""

    digest: str
    label: str
    """A function's qualified name, or what a statement is about."""
    binds: str = ""
    loads: str = ""
    calls: str = ""
    """The chains that it calls. A ``!`` comes before one whose effect is all that matters, and a
    ``^`` before a base class."""
    changes: str = ""
    """The chains that it assigns to. A ``~`` comes before one whose method of ``MUTATORS`` it
    calls, and a ``?`` before the argument of a call that may change it."""
    methods: str = ""
    """The attributes that it takes of values whose class we do not know."""
    within: str = ""
    """For a function, the digest of its statement. For a test method's, that of its class."""
    is_function: bool = False
    is_fixture: bool = False
    hides: Literal["", "calls", "itself", "itself-if-idle"] = ""
    """A test may depend on the calls of this unit, or even on the unit, without running them.
    With a decorator that we do not know, that holds for a function that no test has run."""
    ran: Ran = ""
    occasions: str = "0"
    """In hex, a bit for each test file in which it has run. The lowest is for ``early``."""
    reads: tuple[str, ...] = ()


class Module(NamedTuple):
    """Describes one source file."""

    digest: str
    units: tuple[Unit, ...]
    imports: Mapping[str, tuple[str, ...]] = {}
    """By each global that an import binds, what it names. Star imports are under ``*``."""
    docstrings: str = ""
    """A digest of them all."""
    names: tuple[str, ...] = ()
    """What it was imported as."""
    is_lazy: bool = False
    """A test has imported it, so an error in it would fail only some tests."""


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


def is_package(path: str) -> bool:
    """Return whether a file stands for its folder."""
    return path.rpartition("/")[2] == "__init__.py"


def dotted(path: str) -> str:
    """Return the name that a file would have if the rootdir were on ``sys.path``."""
    parts = path.removesuffix(".py").split("/")[: -1 if is_package(path) else None]
    return ".".join(["<root>", *(each.replace(".", "_").replace(" ", "_") for each in parts)])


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
            elif not _is_guard(node, "TYPE_CHECKING"):
                self._add_statement(node)

    def _add(self, unit: Unit, node: ast.stmt) -> None:
        self.units.append(unit)
        self.spans.append((_first_line(node), node.end_lineno or node.lineno))

    def _add_statement(self, node: ast.stmt, prefix: str = "", within: str = "") -> None:
        """Add a statement, and then the functions in it. Its tree loses their bodies."""
        cutter = _Cutter(prefix, self.docstrings)
        cutter.visit(node)
        uses = _Uses(self._package, is_statement=True)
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
        is_fixture = isinstance(node, _Function) and any(
            each.endswith("fixture") for each in _decorators(node)
        )
        unit = uses.unit(digest, label or f"the statement at line {node.lineno}")
        self._add(unit._replace(within=within, is_fixture=is_fixture), node)
        for name, function in cutter.functions:
            self._add_function(name, function, digest)
        for owner, method in cutter.tests:
            self._add_statement(method, owner, digest)

    def _add_function(self, name: str, node: _Function, statement: str) -> None:
        uses = _Uses(self._package, is_statement=False, owner=name.rpartition(".")[0])
        uses.visit_function(node)
        unit = uses.unit(digest_of([name, ast.unparse(node)]), name)
        is_implicit = node.name in ("__init_subclass__", "__set_name__") or name == "__getattr__"
        if is_implicit or any(map(_hides, _decorators(node))):
            unit = unit._replace(hides="itself")
        elif not unit.hides and _has_odd_decorator(node):
            unit = unit._replace(hides="itself-if-idle")
        self._add(unit._replace(within=statement, is_function=True), node)


class _Cutter(ast.NodeTransformer):
    """Takes the docstrings, the functions' bodies and the test methods out of a statement."""

    def __init__(self, prefix: str, docstrings: list[str]) -> None:
        self.functions: list[tuple[str, _Function]] = []
        self.tests: list[tuple[str, _Function]] = []
        self._prefix, self._docstrings = prefix, docstrings

    def visit_FunctionDef(self, node: _Function) -> ast.AST:
        for each in ast.walk(node):
            if isinstance(each, _Function | ast.ClassDef):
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
            if not (isinstance(each, _Function) and each.name.startswith("test")):
                kept.append(each)
                continue
            self.tests.append((self._prefix, each))
            if node.bases:  # It may take the place of an inherited one.
                kept.append(ast.Expr(ast.Constant(each.name.encode())))
        node.body = kept or [ast.Pass()]
        self.generic_visit(node)
        self._prefix = outer
        return node

    def _drop_docstring(self, node: _Function | ast.ClassDef) -> None:
        if _is_text(node.body[0]):
            self._docstrings.append(ast.unparse(node.body[0]))
            if not _has_odd_decorator(node) or _is_compiled(node):  # As for a command's help.
                node.body = node.body[1:] or [ast.Pass()]


class _Uses(ast.NodeVisitor):
    """Gathers what one unit does with names."""

    def __init__(self, package: Sequence[str], *, is_statement: bool, owner: str = "") -> None:
        self.binds: set[str] = set()
        self.calls: set[str] = set()
        self.changes: set[str] = set()
        self.aliases: defaultdict[str, list[str]] = defaultdict(list)
        self._package, self._is_statement, self._owner = package, is_statement, owner
        self._loads: set[str] = set()
        self._methods: set[str] = set()
        self._globals: set[str] = set()
        self._own_locals: set[str] = set()
        self._locals: set[str] = set()
        """Those of any scope within the unit."""
        self._asked: set[str] = set()
        """The chains that a condition looks at, as before a cache is filled."""
        self._depth = self._asking = 0
        self._hides_calls = False

    def unit(self, digest: str, label: str) -> Unit:
        """Return what has been gathered, without the names that are surely local."""
        shadowed = self._own_locals - self._globals
        changes = set(self._outside(self.changes, self._locals - self._globals))
        changed = {each.lstrip("~?") for each in self.changes}
        if "cls" in {each.partition(".")[0] for each in changed} and self._owner:
            changes.add(self._owner.partition(".")[0])
        kept = changed - shadowed  # An attribute of a local, such as self, may outlast it.
        fills_a_cache = not self._is_statement and not self._asked.isdisjoint(kept)
        for chain in self._loads:
            root, *attributes = chain.split(".")
            if root in self._locals and root not in self.aliases:
                self._methods.update(attributes)
        return Unit(
            digest,
            label,
            _words(self.binds),
            _words(self._outside(self._loads, shadowed)),
            _words(self._outside(self.calls, self._locals - self._globals)),
            _words(changes),
            _words(self._methods),
            hides="calls" if self._hides_calls or fills_a_cache else "",
        )

    def _outside(self, chains: Iterable[str], local: set[str]) -> Iterator[str]:
        for each in chains:
            sign = each[0] if each[0] in "!^?~" else ""
            root, dot, rest = each.removeprefix(sign).partition(".")
            if not self._is_statement:
                yield from (f"{sign}={target}{dot}{rest}" for target in self.aliases.get(root, ()))
            if root not in local:
                yield each

    def visit_function(self, node: _Function) -> None:
        """Gather from a function that is the unit itself. Its header belongs to its statement."""
        for each in ast.walk(node.args):
            if isinstance(each, ast.arg):
                self._bind(each.arg)
        for statement in node.body:
            self.visit(statement)

    def _bind(self, name: str) -> None:
        if self._is_statement and not self._depth:
            self.binds.add(name)
            return
        self._locals.add(name)
        if not self._depth:
            self._own_locals.add(name)
        if name in self._globals:
            self.changes.add(name)

    def _nested(self, nodes: Iterable[ast.AST]) -> None:
        self._depth += 1
        for each in nodes:
            self.visit(each)
        self._depth -= 1

    def _load(self, chain: str) -> None:
        self._loads.add(chain)
        if self._asking:
            self._asked.add(chain)
        if chain != "__doc__":  # That is a global of the module's own.
            self._loads.update(_WORDS[word] for word in chain.split(".") if word in _WORDS)
        if chain in ("exec", "sys.modules.get", "sys.modules.values", "sys.modules.items"):
            self._loads.add(ANY_MODULE)
        elif chain == "eval":
            self._loads.add(EVERY_GLOBAL)

    def _ask(self, nodes: Iterable[ast.AST]) -> None:
        self._asking += 1
        for each in nodes:
            self.visit(each)
        self._asking -= 1

    # Names

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._load(node.id)
        else:
            self._bind(node.id)

    def visit_arg(self, node: ast.arg) -> None:
        self._locals.add(node.arg)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self._globals.update(node.names)

    visit_Nonlocal = visit_Global

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._change(node)
            self.visit(node.value)
        elif chain := _chain(node):
            self._load(chain)
        else:
            self._methods.add(node.attr)
            self._loads.update(filter(None, [_WORDS.get(node.attr)]))
            self.visit(node.value)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._change(node.value)
        if _chain(node.value) == "sys.modules" and _chain(node.slice) == "__name__":
            self._loads.add(EVERY_GLOBAL)
        elif _chain(node.value) == "sys.modules" and isinstance(node.ctx, ast.Load):
            name = _text_in(node.slice)
            self._loads.add(f"={name}" if _MODULE_NAME.fullmatch(name) else ANY_MODULE)
            self.visit(node.slice)
        else:
            self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and _DOTTED.fullmatch(node.value):  # As for mock.patch.
            self._loads.add("=" + node.value.replace(":", "."))

    def _change(self, node: ast.expr, sign: str = "") -> None:
        while not (chain := _chain(node)):
            if isinstance(node, ast.Call) and _chain(node.func) in ("globals", "vars", "locals"):
                self.changes.add(EVERY_GLOBAL)
            if not isinstance(node, ast.Attribute | ast.Subscript):
                return
            node = node.value
        self.changes.add(sign + chain)

    # Statements

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            target = alias.name if alias.asname else name
            if isinstance(node, ast.ImportFrom):
                package = self._package[: len(self._package) + 1 - node.level] if node.level else []
                parts = [*package, node.module, name != EVERY_GLOBAL and alias.name]
                target = ".".join(str(each) for each in parts if each)
                if node.module == "__future__":
                    name = EVERY_GLOBAL
            self._bind(name)
            self.aliases[name].append(target)
            self._loads.add(f"@{target if isinstance(node, ast.ImportFrom) else alias.name}")

    visit_ImportFrom = visit_Import

    def visit_FunctionDef(self, node: _Function) -> None:
        self._bind(node.name)
        self._decorate(node)
        arguments = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        for each in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
            self.visit(each)
        if _has_odd_decorator(node):  # Only a decorator makes use of annotations.
            for each in filter(None, (node.returns, *(x.annotation for x in arguments))):
                self.visit(each)
        self._nested([*([] if self._is_statement else arguments), *node.body])

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._bind(node.name)
        self._decorate(node)
        self.calls.update(f"^{chain}" for chain in map(_chain, node.bases) if chain)
        self.calls.update(filter(None, (_chain(each.value) for each in node.keywords)))
        for each in (*node.bases, *node.keywords):
            self.visit(each)
        self._nested(node.body)

    def _decorate(self, node: _Function | ast.ClassDef) -> None:
        self.calls.update(f"!{chain}" for chain in _decorators(node))
        hides_calls = self._hides_calls
        for each in node.decorator_list:
            self.visit(each)
        if self._is_statement:  # The function's own unit says what its decorators hide.
            self._hides_calls = hides_calls
        else:
            self._hides_calls |= any(map(_hides, _decorators(node)))

    def visit_Lambda(self, node: ast.expr) -> None:
        self._nested(ast.iter_child_nodes(node))

    visit_GeneratorExp = visit_ListComp = visit_SetComp = visit_DictComp = visit_Lambda

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if chain := _chain(node.target):  # It may change a list that another module has bound.
            self._load(chain)
            self.changes.update([chain] if self._is_statement else ())
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        had_docstrings = ANY_DOCSTRING in self._loads
        self.generic_visit(node)
        is_copy = all(_chain(each).endswith(".__doc__") for each in node.targets)
        if is_copy and not had_docstrings:
            self._loads.discard(ANY_DOCSTRING)

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        self._ask([node.test])
        for each in ast.iter_child_nodes(node):
            if each is not node.test:
                self.visit(each)

    visit_IfExp = visit_If

    def visit_Try(self, node: ast.Try) -> None:
        self._ask(node.body[:1])
        for each in (*node.body[1:], *node.handlers, *node.orelse, *node.finalbody):
            self.visit(each)

    # Calls

    def visit_Expr(self, node: ast.Expr) -> None:
        if isinstance(call := node.value, ast.Call) and (chain := _callee(call)):
            self.calls.add(f"!{chain}")
            is_mutator = chain.rpartition(".")[2] in MUTATORS
            for each in call.args if self._is_statement and not is_mutator else ():
                self._change(each, "?")
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        chain = _chain(node.func)
        owner, _, name = chain.rpartition(".")
        self.calls.update(filter(None, [chain]))
        if isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
            self._change(node.func.value, "~")
        elif chain in ("setattr", "delattr") and node.args:
            self._change(node.args[0])
        elif chain == "exec" and not node.args[1:]:
            self.changes.add(EVERY_GLOBAL)
        if name in ("get", "setdefault"):
            self._asked.add(owner)
        elif chain in ("hasattr", "getattr") and node.args[1:]:
            self._asked.add(f"{_chain(node.args[0])}.{_text_in(node.args[1])}")
        elif name in _IMPORTS_BY_NAME:
            module = _text_in(node.args[0]) if node.args else ""
            is_plain = _MODULE_NAME.fullmatch(module)
            self._loads.update([f"={module}", f"@{module}"] if is_plain else [ANY_MODULE])
        self._hides_calls |= bool(node.args) and _hides(_callee(node))
        self.generic_visit(node)


def _chain(node: ast.AST) -> str:
    """Return ``a.b.c`` for such an expression, and "" for any other."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := _chain(node.value)):
        return f"{owner}.{node.attr}"
    return ""


def _callee(node: ast.expr) -> str:
    """Return ``a.b`` for each of ``a.b``, ``a.b(1)`` and ``a.b(1)(2)``."""
    while isinstance(node, ast.Call):
        node = node.func
    return _chain(node)


def _decorators(node: _Function | ast.ClassDef) -> list[str]:
    return [_callee(each) or "<expression>" for each in node.decorator_list]


def _hides(chain: str) -> bool:
    """Return whether calls of what this function returns may run none of the wrapped code."""
    name = chain.rpartition(".")[2]
    is_wrapper = _HIDES_CALLS.search(name) or _REMEMBERS.search(name)
    return bool(is_wrapper) and chain not in ("re.compile", "compile")


def _has_odd_decorator(node: _Function | ast.ClassDef) -> bool:
    return not all(map(_LEAVES_ALONE.fullmatch, _decorators(node)))


def _is_compiled(node: _Function | ast.ClassDef) -> bool:
    return any(each.endswith("jit") for each in _decorators(node))


def _first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])


def _text_in(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and bool(_text_in(node.value))


def _is_guard(node: ast.stmt, test: str) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test).endswith(test)


def _words(chains: Iterable[str]) -> str:
    return " ".join(sorted(set(chains)))
