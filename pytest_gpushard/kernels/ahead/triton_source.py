"""Find kernels in a file's source, and define them without running the code around them."""

import ast
import copy
import importlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pytest_gpushard.caches.kernel_source import outside_paths, paths_in
from pytest_gpushard.support.paths import module_path

_JIT_WORDS = ("jit", "constexpr_function")
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

Import = ast.Import | ast.ImportFrom


class Definition(NamedTuple):
    """A function that Triton's decorator is applied to."""

    node: ast.FunctionDef
    imports: Sequence[Import]
    """The import statements that come before it in the functions around it."""

    @property
    def first_line(self) -> int:
        """Return the line of the first decorator, which is part of Triton's cache key."""
        return self.node.decorator_list[0].lineno

    def header_paths(self) -> list[str]:
        """Return the dotted names in its innermost decorator, annotations and defaults."""
        node = self.node
        return paths_in(node.decorator_list[-1], node.args, *filter(None, [node.returns]))

    def body_paths(self) -> list[str]:
        """Return the dotted names that its body reads from outside."""
        return outside_paths(self.node, with_defaults=False)


class SourceFile:
    """A parsed file. ``definitions`` lists by qualified name, since a name can be defined twice."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._tree = ast.parse(Path(path).read_bytes(), path)
        self.definitions: dict[str, list[Definition]] = {}
        for name, definition in _definitions_in(self._tree, "", None):
            self.definitions.setdefault(name, []).append(definition)

    @cached_property
    def bindings(self) -> Mapping[str, ast.stmt | None]:
        """By global name, the statement that sets it, or None if that depends on what has run."""
        nodes = ast.walk(self._tree)
        counts = Counter(name for n in nodes if isinstance(n, ast.Global) for name in n.names)
        last: dict[str, ast.stmt] = {}
        for statement in self._tree.body:
            for name in set(names_bound_by(statement)):
                # "import a.b" and "import a.c" give "a" the same meaning.
                if not (isinstance(statement, ast.Import) and type(last.get(name)) is ast.Import):
                    counts[name] += 1
                last[name] = statement
        return {name: last.get(name) if count == 1 else None for name, count in counts.items()}

    def empty_module(self, name: str) -> ModuleType:
        """Return the file's module as it is before its first statement."""
        module = ModuleType(name)
        module.__file__ = self.path
        is_package = Path(self.path).stem == "__init__"
        module.__package__ = name if is_package else name.rpartition(".")[0]
        return module

    def load(self, name: str) -> ModuleType:
        """Import the file. If that fails, as it may with no GPU, run the statements that work."""
        with suppress(BaseException):  # pytest.skip and sys.exit raise no Exception.
            return importlib.import_module(name)
        module = self.empty_module(name)
        for statement in self._tree.body:
            with suppress(BaseException):
                self._run(statement, module, vars(module))
        return module

    def define(
        self, module: ModuleType, name: str, definition: Definition, closure: Mapping[str, Any]
    ) -> Any:
        """Return the function under its innermost decorator. ``closure`` is what it captures."""
        # Triton tells captured names from global ones, so a real function must enclose it.
        maker: Any = ast.parse("def make(): return").body[0]
        maker.args.args = [ast.arg(each) for each in closure]
        bare = copy.copy(definition.node)
        bare.decorator_list = []
        results = [definition.node.decorator_list[-1], ast.Name(bare.name, ast.Load())]
        maker.body = [bare, ast.Return(ast.Tuple(results, ast.Load()))]
        made: dict[str, Any] = {}
        self._run(ast.fix_missing_locations(maker), module, made)
        decorator, function = made["make"](**closure)
        function.__qualname__ = name
        function.__code__ = function.__code__.replace(co_firstlineno=definition.first_line)
        return decorator(function)

    def _run(self, statement: ast.stmt, module: ModuleType, names: dict[str, Any]) -> None:
        futures = [each for each in self._tree.body if getattr(each, "module", "") == "__future__"]
        code = compile(ast.Module([*futures, statement], []), self.path, "exec")
        exec(code, vars(module), names)


source_file = lru_cache(maxsize=256)(SourceFile)


def source_of(module: str) -> SourceFile | None:
    """Return a module's source, if it has any. Nothing is imported."""
    file = module_path(module) or ""
    if os.path.isdir(file):
        file = os.path.join(file, "__init__.py")
    return source_file(file) if file.endswith(".py") and os.path.exists(file) else None


@cache
def loaded(module: str) -> ModuleType:
    """Import as much of a module as works here."""
    source = source_of(module)
    return source.load(module) if source else importlib.import_module(module)


def names_bound_by(node: ast.AST) -> Iterator[str]:
    """Yield the names that a statement may set in its own scope."""
    if isinstance(node, _SCOPES):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from names_bound_by(child)


def _definitions_in(
    parent: ast.AST, prefix: str, imports: list[Import] | None
) -> Iterator[tuple[str, Definition]]:
    """Yield the kernels below a node. ``imports`` is None outside functions."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, Import) and imports is not None:
            imports.append(node)
        elif isinstance(node, ast.ClassDef):
            yield from _definitions_in(node, f"{prefix}{node.name}.", imports)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            decorator = ast.unparse(node.decorator_list[-1]) if node.decorator_list else ""
            if isinstance(node, ast.FunctionDef) and any(word in decorator for word in _JIT_WORDS):
                yield prefix + node.name, Definition(node, tuple(imports or ()))
            yield from _definitions_in(node, f"{prefix}{node.name}.<locals>.", list(imports or ()))
        elif not isinstance(node, ast.expr):
            yield from _definitions_in(node, prefix, imports)
