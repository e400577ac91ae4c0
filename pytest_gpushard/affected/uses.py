"""Gather the names that a statement or a function binds, reads, calls and changes."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pytest_gpushard.affected.syntax import (
    Function,
    callee_of,
    chain_of,
    decorators_of,
    has_odd_decorator,
    hides_calls,
    origin_of,
    reads_source,
    text_in,
)
from pytest_gpushard.affected.units import (
    A_MODULE,
    A_RESULT,
    A_VALUE,
    ANY_DOCSTRING,
    ANY_MODULE,
    EVERY_GLOBAL,
    IMPORTS_BY_NAME,
    MUTATORS,
    SIGNS,
    USES_BY_NAME,
    Hides,
    Unit,
)

_DOTTED = re.compile(r"[A-Za-z_]\w*(?:[.:][A-Za-z_]\w*)+")
_MODULE_NAME = re.compile(r"\w[\w.]*")
_MUTABLE = ast.Dict | ast.List | ast.Set | ast.Call
_IMPORT_FUNCTIONS = ("import_module", "__import__", "importorskip")
_WORDS = {
    **dict.fromkeys(("globals", "__globals__", "f_globals"), EVERY_GLOBAL),
    **dict.fromkeys(("spec_from_file_location", "SourceFileLoader", "resolve_name"), ANY_MODULE),
    **dict.fromkeys(("run_path", "run_module", "__subclasses__", "get_type_hints"), ANY_MODULE),
    **dict.fromkeys(("__doc__", "getdoc", "testmod", "render_doc"), ANY_DOCSTRING),
}
"""What code may read that has one of these words."""


class Uses(ast.NodeVisitor):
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
        self._parameters: set[str] = set()
        self._lasting: set[str] = set()
        """The locals that outlast a call: those with a mutable default, and those of a closure."""
        self._origins: defaultdict[str, set[str]] = defaultdict(set)
        """For a local, the chains that it was taken from."""
        self._compiled: set[str] = set()
        self._asked: set[str] = set()
        self._unused: ast.AST | None = None
        """The expression of the present statement, if nothing takes its value."""
        self._depth = self._asking = 0
        self._hides_calls = self._calls_given = False

    def unit(self, digest: str, label: str) -> Unit:
        """Return what has been gathered, without the names that are surely local."""
        shadowed = self._own_locals - self._globals
        changes = set(self._outside(self._with_origins(self.changes), self._locals - self._globals))
        is_init = label.endswith(".__init__")
        # A constructor that adds to a list which it has not made adds to that of its class.
        is_shared = is_init and any(
            each.startswith("~self.") and each[1:] not in self.changes for each in self.changes
        )
        if self._owner and (is_shared or "cls" in map(_root, self.kept)):
            changes.add(_root(self._owner))
        fills_a_cache = not self._is_statement and not self.asked.isdisjoint(self.kept)
        hides: Hides = "earlier-calls" if fills_a_cache else ""
        calls_given = label.endswith(".__call__") or self._calls_given
        compiles_given = not self._parameters.isdisjoint(map(_root, self._compiled))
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
            hides="calls" if self._hides_calls else hides,
            changes_given=not (is_init or self._parameters.isdisjoint(map(_root, self.changes))),
            hides_given=(fills_a_cache and calls_given) or compiles_given,
        )

    @property
    def asked(self) -> set[str]:
        """The chains that a condition looks at, as before a cache is filled."""
        return self._with_origins(self._asked)

    @property
    def kept(self) -> set[str]:
        """The chains that it changes for longer than a call, as it may an attribute of a local."""
        changed = {each.lstrip("~?") for each in self._with_origins(self.changes)}
        return changed - (self._own_locals - self._globals - self._lasting)

    def _with_origins(self, chains: set[str]) -> set[str]:
        """Return some chains, also in terms of what their locals stand for."""
        found = set(chains)
        for each in chains:
            sign, root, rest = _parts(each)
            found.update(sign + origin + rest for origin in self._origins.get(root, ()))
        return found

    def _outside(self, chains: Iterable[str], local: set[str]) -> Iterator[str]:
        for each in chains:
            sign, root, rest = _parts(each)
            if not self._is_statement:
                yield from (f"{sign}={target}{rest}" for target in self.aliases.get(root, ()))
            if root not in local:
                yield each

    def visit_function(self, node: Function) -> None:
        """Gather from a function that is the unit itself. Its header belongs to its statement."""
        for each in ast.walk(node.args):
            if isinstance(each, ast.arg):
                self._bind(each.arg)
                self._parameters.add(each.arg)
        positional = [*node.args.posonlyargs, *node.args.args]
        for arguments, defaults in (
            (positional[::-1], node.args.defaults[::-1]),
            (node.args.kwonlyargs, node.args.kw_defaults),
        ):
            pairs = zip(arguments, defaults, strict=False)
            self._lasting.update(x.arg for x, default in pairs if isinstance(default, _MUTABLE))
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

    def _need(self, annotation: ast.AST) -> None:
        """Note the attributes that must exist for an annotation to be evaluated."""
        attributes = (x for x in ast.walk(annotation) if isinstance(x, ast.Attribute))
        self._loads.update(f"?{chain}" for chain in map(chain_of, attributes) if chain)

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
        self._parameters.add(node.arg)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self._globals.update(node.names)

    visit_Nonlocal = visit_Global

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._change(node)
            self.visit(node.value)
        elif chain := chain_of(node):
            self._load(chain)
        else:
            self._methods.add(node.attr)
            self._loads.update(filter(None, [_WORDS.get(node.attr)]))
            self.visit(node.value)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._change(node.value)
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "globals()":
            self.visit(node.slice)  # It reads none of them.
        elif chain_of(node.value) == "sys.modules" and chain_of(node.slice) == "__name__":
            self._loads.add(EVERY_GLOBAL)
        elif chain_of(node.value) == "sys.modules" and isinstance(node.ctx, ast.Load):
            self._look_module_up(node.slice)
        else:
            self.generic_visit(node)

    def _look_module_up(self, key: ast.expr, *others: ast.expr) -> None:
        self._loads.add(f"={name}" if _MODULE_NAME.fullmatch(name := text_in(key)) else ANY_MODULE)
        for each in (key, *others):
            self.visit(each)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and _DOTTED.fullmatch(node.value):  # As for mock.patch.
            self._loads.add("=" + node.value.replace(":", "."))

    def _change(self, node: ast.expr, sign: str = "") -> None:
        while not (chain := chain_of(node)):
            if isinstance(node, ast.Call) and chain_of(node.func) in ("globals", "vars", "locals"):
                self.changes.add(EVERY_GLOBAL)
            elif sign != "?" and self._is_a_getter(node):
                self.changes.add(A_RESULT)
            if not isinstance(node, ast.Attribute | ast.Subscript):
                return
            node = node.value
        self.changes.add(sign + chain)
        if self._depth:
            self._lasting.add(chain)

    def _is_a_getter(self, node: ast.expr) -> bool:
        """Return whether this is a call such as ``get_config()``, whose result may be shared."""
        root = _root(chain_of(node.func)) if isinstance(node, ast.Call) and not node.args else ""
        return root not in {"", "super", *self._locals}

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

    def visit_FunctionDef(self, node: Function) -> None:
        self._bind(node.name)
        self._decorate(node)
        arguments = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        for each in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
            self.visit(each)
        # Only a decorator makes use of annotations.
        visit = self.visit if has_odd_decorator(node) else self._need
        for each in filter(None, (node.returns, *(x.annotation for x in arguments))):
            visit(each)
        self._nested([*([] if self._is_statement else arguments), *node.body])

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._bind(node.name)
        self._decorate(node)
        self.calls.update(f"^{chain}" for chain in map(chain_of, node.bases) if chain)
        self.calls.update(f"&{chain}" for x in node.keywords if (chain := chain_of(x.value)))
        for each in (*node.bases, *node.keywords):
            self.visit(each)
        self._nested(node.body)

    def _decorate(self, node: Function | ast.ClassDef) -> None:
        self.calls.update(f"!{chain}" for chain in decorators_of(node))
        before = self._hides_calls
        for each in node.decorator_list:
            self.visit(each)
        if self._is_statement:  # The function's own unit says what its decorators hide.
            self._hides_calls = before
        else:
            self._hides_calls |= any(map(hides_calls, decorators_of(node)))

    def visit_Lambda(self, node: ast.expr) -> None:
        self._nested(ast.iter_child_nodes(node))

    visit_GeneratorExp = visit_ListComp = visit_SetComp = visit_DictComp = visit_Lambda

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if chain := chain_of(node.target):  # It may change a list that another module has bound.
            self._load(chain)
            self.changes.update([chain] if self._is_statement else ())
        self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        for each in ast.iter_child_nodes(node):
            # A class may act on its annotations, and a compiler on those in a function.
            if each is not node.annotation or self._depth or not self._is_statement:
                self.visit(each)
            else:
                self._need(each)

    def visit_Assign(self, node: ast.Assign) -> None:
        had_docstrings = ANY_DOCSTRING in self._loads
        self.generic_visit(node)
        if not self._is_statement and (origin := origin_of(node.value)):
            for name in {x.id for x in node.targets if isinstance(x, ast.Name)} - self._globals:
                self._origins[name].add(origin)
        is_copy = all(chain_of(each).endswith(".__doc__") for each in node.targets)
        if is_copy and not had_docstrings:
            self._loads.discard(ANY_DOCSTRING)

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        self._ask([node.test])
        for each in ast.iter_child_nodes(node):
            if each is not node.test:
                self.visit(each)

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self._ask(node.values[:-1])
        self.visit(node.values[-1])

    def visit_Try(self, node: ast.Try) -> None:
        self._ask(node.body[:1])
        for each in (*node.body[1:], *node.handlers, *node.orelse, *node.finalbody):
            self.visit(each)

    # Calls

    def visit_Expr(self, node: ast.Expr) -> None:
        self._unused = node.value
        if emptied := self._emptied_by(node.value):
            self._loads.add(f"-{emptied}")
            self.changes.add(f"~{emptied}")
            return
        if isinstance(call := node.value, ast.Call) and (chain := callee_of(call)):
            self.calls.add(f"!{chain}")
            is_mutator = chain.rpartition(".")[2] in MUTATORS
            for each in call.args if self._is_statement and not is_mutator else ():
                self._change(each, "?")
        elif self._is_statement and isinstance(call, ast.Call):  # As mock.patch(...).start().
            is_followed = isinstance(call.func, ast.Attribute) and call.func.attr in MUTATORS
            self.changes.update(() if is_followed else [A_RESULT])
        self.generic_visit(node)

    def _emptied_by(self, node: ast.expr) -> str:
        """Return ``X`` for ``X.clear()`` in a function, as a fixture may have for a cache."""
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="clear"), args=[]):
                return "" if self._is_statement or name in self._locals else name
        return ""

    def visit_Call(self, node: ast.Call) -> None:
        chain = chain_of(node.func)
        # A top-level module may be one that no code has imported so far.
        if chain == "sys.modules.get" and node.args and "." in text_in(node.args[0]):
            self._look_module_up(*node.args)
            return
        owner, _, name = chain.rpartition(".")
        is_local = chain in self._locals and chain not in self.aliases
        if is_local or isinstance(node.func, ast.Call | ast.Subscript | ast.Lambda):
            self.calls.add(A_VALUE)
        self.calls.update(filter(None, [chain]))
        if chain == "cls":
            self._methods.update(("__new__", "__init__", "__post_init__"))
        else:
            self._calls_given |= chain in self._parameters
        if isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
            self._change(node.func.value, "~")
        elif chain in ("setattr", "delattr") and node.args:
            self._change(node.args[0])
        elif chain == "exec" and not node.args[1:]:
            self.changes.add(EVERY_GLOBAL)
        if name in ("get", "setdefault"):
            self._asked.add(owner)
        elif chain in ("hasattr", "getattr") and node.args[1:]:
            self._asked.add(f"{chain_of(node.args[0])}.{text_in(node.args[1])}")
        elif name in _IMPORT_FUNCTIONS:
            self._loads.update(self._imported_by(node, name))
            if len(node.args) == 1 and text_in(node.args[0]) and not node.keywords:
                self.visit(node.func)  # The text is no use of the module.
                return
        if node.args:
            fills_itself = self._is_statement and name == "defaultdict"
            self._hides_calls |= fills_itself or hides_calls(callee_of(node))
            if reads_source(callee_of(node)):
                self._compiled.add(chain_of(node.args[0]))
        self.generic_visit(node)

    def _imported_by(self, call: ast.Call, function: str) -> list[str]:
        module, is_used = text_in(call.args[0]) if call.args else "", call is not self._unused
        if _MODULE_NAME.fullmatch(module):
            return [f"@{module}", f"={module}"] if is_used else [f"@{module}"]
        self.calls.add(A_MODULE)
        if function != "import_module":
            return [ANY_MODULE]
        return [USES_BY_NAME if is_used else IMPORTS_BY_NAME]


def _parts(chain: str) -> tuple[str, str, str]:
    """Return a chain's sign, its first name, and the rest with its dot."""
    sign = chain[0] if chain.startswith(tuple(SIGNS)) else ""
    root, dot, rest = chain.removeprefix(sign).partition(".")
    return sign, root, dot + rest


def _root(chain: str) -> str:
    return _parts(chain)[1]


def _words(chains: Iterable[str]) -> str:
    return " ".join(sorted(set(chains)))
