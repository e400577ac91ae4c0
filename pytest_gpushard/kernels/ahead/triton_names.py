"""Write down what a kernel's outside names mean, and give them those meanings in another process.

Importing a project takes seconds, and without a GPU it may fail or define other helpers. So a name
gets its value from the first of these that has one:

1. today's source, if one unconditional statement sets the name and needs only Triton to run;
2. the recipe, which says what the name meant when the test ran;
3. the module, imported as far as that works.

A wrong guess costs only a compilation, since ``triton_recipes.ahead_key`` covers every meaning.
"""

import ast
import builtins
import importlib
import json
import os
import sys
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from pytest_gpushard.caches.kernel_source import paths_in
from pytest_gpushard.caches.triton_keys import is_trusted, is_trusted_module
from pytest_gpushard.kernels.ahead.triton_cache import NotCoveredError
from pytest_gpushard.kernels.ahead.triton_source import (
    Definition,
    Import,
    SourceFile,
    loaded,
    names_bound_by,
    source_file,
    source_of,
)
from pytest_gpushard.support.paths import is_own, module_path


class _NotPlainError(Exception):
    """The source alone does not say what a name means."""


class Encoder:
    """Turns values into JSON data. ``globals`` gathers, by module, what their functions read."""

    def __init__(self, root: Path) -> None:
        self.globals: dict[str, dict[str, Any]] = {}
        self._root = root

    def encode(self, value: Any) -> Any:
        """Return a plain value or a kernel as data, or raise ``NotCoveredError``."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is tuple:
            return [self.encode(each) for each in value]
        if type(value) is tl.dtype:
            return {"dtype": value.name}
        if type(value) is tl.constexpr:
            return {"constexpr": self.encode(value.value)}
        if isinstance(value, JITCallable):
            return {"function": self.describe(value)}
        raise NotCoveredError("with an argument that is no plain value")

    def describe(self, function: Any) -> dict[str, Any]:
        """Return where a function's source is, and what it captures from a function around it."""
        python = function.fn
        module, name, file = python.__module__, python.__qualname__, python.__code__.co_filename
        folder = _import_folder(module, file)
        definitions = source_file(file).definitions.get(name, []) if folder else []
        lines = [each.first_line for each in definitions]
        is_edited = not textwrap.dedent("".join(function.raw_src)).endswith(function.src)
        if folder is None or function.starting_line_number not in lines or is_edited:
            raise NotCoveredError("generated at run time")
        nth = lines.index(function.starting_line_number)
        cells = (cell.cell_contents for cell in python.__closure__ or ())
        captured = dict(zip(python.__code__.co_freevars, cells, strict=True))
        if not is_trusted(python):
            for path in _outside_paths(definitions[nth].node):
                first, *rest = path.split(".")
                if first in captured:
                    self._note_attribute(captured[first], rest)
                else:
                    self._note(module, python.__globals__, first, rest)
        root = self._root
        return {
            "module": module,
            "folder": folder.relative_to(root).as_posix() if is_own(folder, root) else None,
            "name": name,
            "nth": nth,
            # Anything else that it captures must be an import, which the linker reads again.
            "closure": {
                variable: self.encode(value)
                for variable, value in captured.items()
                if isinstance(value, JITCallable | tl.constexpr)
            },
        }

    def _note(self, module: str, scope: Mapping[str, Any], name: str, rest: list[str]) -> None:
        if name not in scope:
            return
        noted = self.globals.setdefault(module, {})
        if name not in noted:
            noted[name] = None  # A helper may call itself.
            try:
                noted[name] = self._encode_global(scope[name])
            except NotCoveredError:
                del noted[name]  # The linker imports the module instead.
        self._note_attribute(scope[name], rest)

    def _note_attribute(self, value: Any, attributes: list[str]) -> None:
        if attributes and isinstance(value, ModuleType) and not is_trusted(value):
            self._note(value.__name__, vars(value), attributes[0], attributes[1:])

    def _encode_global(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return {"module": value.__name__}
        name = getattr(value, "__name__", "")
        if is_trusted(value) and getattr(sys.modules.get(value.__module__), name, None) is value:
            return {"module": value.__module__, "name": name}
        return self.encode(value)


class Linker:
    """Turns an ``Encoder``'s data back into values. ``recorded`` is that encoder's ``globals``.

    Its functions live in stand-ins for their modules, which hold only the names that are read.
    """

    def __init__(self, root: Path, recorded: Mapping[str, Mapping[str, Any]]) -> None:
        self._root, self._recorded = root, recorded
        self._modules: dict[str, ModuleType] = {}
        self._functions: dict[str, Any] = {}

    def decode(self, data: Any) -> Any:
        """Return the value that ``Encoder.encode`` was given."""
        match data:
            case list():
                return tuple(map(self.decode, data))
            case {"dtype": name}:
                return tl.dtype(name)
            case {"constexpr": value}:
                return tl.constexpr(self.decode(value))
            case {"function": place}:
                return self.define(place)
        return data

    def define(self, place: Mapping[str, Any]) -> Any:
        """Return the function that ``Encoder.describe`` described, as it reads today."""
        if place["folder"] is not None:
            folder = os.path.abspath(self._root / place["folder"])
            if Path(folder).is_relative_to(self._root) and folder not in sys.path:
                sys.path.insert(0, folder)
        return self._define(place["module"], place["name"], place["nth"], place["closure"])

    def _define(self, home: str, name: str, nth: int, captured: Mapping[str, Any]) -> Any:
        identity = json.dumps([home, name, nth, captured])
        if identity in self._functions:
            return self._functions[identity]
        source = source_of(home)
        if source is None or nth >= len(source.definitions.get(name, [])):
            raise NotCoveredError("gone")
        module, definition = self._module(home), source.definitions[name][nth]
        closure = {variable: self.decode(value) for variable, value in captured.items()}
        read = {path.partition(".")[0] for path in _outside_paths(definition.node)}
        for statement in reversed(definition.imports):
            for variable in read.intersection(names_bound_by(statement)) - closure.keys():
                with suppress(Exception):  # It may be one of several that are tried in turn.
                    origin, attribute = _imported(statement, variable, module)
                    closure[variable] = self._module(origin)
                    if attribute:
                        closure[variable] = getattr(closure.pop(variable), attribute)
        self._link(module, source, definition.header_paths(), closure)
        function = self._functions[identity] = source.define(module, name, definition, closure)
        # Looking for a local that only some branches assign would import the module in vain.
        assigned = {name for each in definition.node.body for name in names_bound_by(each)}
        own = assigned.difference(source.bindings, self._recorded.get(home, ())).union(closure)
        self._link(module, source, definition.body_paths(), own)
        return function

    def _link(
        self, module: ModuleType, source: SourceFile, paths: Iterable[str], own: Iterable[str]
    ) -> None:
        """Put the globals that these paths begin with into a stand-in."""
        recorded = self._recorded.get(module.__name__, {})
        for name in sorted({path.partition(".")[0] for path in paths}.difference(own)):
            # Looking for a builtin such as "range" would import the module in vain.
            if name in source.bindings or name in recorded or not hasattr(builtins, name):
                getattr(module, name, None)

    def _module(self, name: str) -> ModuleType:
        if is_trusted_module(name):
            return importlib.import_module(name)
        if name not in self._modules:
            source = source_of(name)
            module = self._modules[name] = source.empty_module(name) if source else ModuleType(name)
            vars(module)["__getattr__"] = partial(self._look_up, name)
        return self._modules[name]

    def _look_up(self, home: str, name: str) -> Any:
        """Give a stand-in the value of a name that it does not hold yet."""
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        try:
            value = self._from_source(home, name)
        except Exception:
            try:
                value = self._from_recipe(self._recorded[home][name])
            except (KeyError, ImportError, AttributeError, NotCoveredError):
                value = getattr(loaded(home), name)
        setattr(self._modules[home], name, value)
        return value

    def _from_source(self, home: str, name: str) -> Any:
        module = self._module(home)
        if is_trusted(module):
            return getattr(module, name) if hasattr(module, name) else self._submodule(home, name)
        source = source_of(home)
        if source is None or name not in source.bindings:
            return self._submodule(home, name)
        match statement := source.bindings[name]:
            case ast.Import() | ast.ImportFrom():
                origin, attribute = _imported(statement, name, module)
                if not attribute:
                    return self._module(origin)
                if (origin, attribute) == (home, name):  # A package says "from . import ops".
                    return self._submodule(home, name)
                return self._from_source(origin, attribute)
            case ast.FunctionDef(decorator_list=[_]) if name in source.definitions:
                return self._define(home, name, 0, {})
            case ast.Assign([ast.Name()], value) | ast.AnnAssign(value=ast.expr() as value):
                names = {path.partition(".")[0] for path in paths_in(value)}
                scope = {each: self._from_source(home, each) for each in names}
                # Reading from a stand-in could import its module.
                if all(is_trusted(v) for v in scope.values() if isinstance(v, ModuleType)):
                    return eval(compile(ast.Expression(value), source.path, "eval"), scope)
        raise _NotPlainError

    def _submodule(self, package: str, name: str) -> ModuleType:
        if not module_path(f"{package}.{name}"):
            raise _NotPlainError
        return self._module(f"{package}.{name}")

    def _from_recipe(self, data: Any) -> Any:
        match data:
            case {"module": module, "name": name}:
                # A list must not hand a kernel just any function to call.
                if is_trusted_module(module) and is_trusted(getattr(self._module(module), name)):
                    return getattr(self._module(module), name)
                raise NotCoveredError("gone")
            case {"module": module} if is_trusted_module(module) or module in self._recorded:
                return self._module(module)
            case {"module": _}:
                raise NotCoveredError("gone")
        return self.decode(data)


@cache
def _outside_paths(node: ast.FunctionDef) -> list[str]:
    definition = Definition(node, ())
    return definition.header_paths() + definition.body_paths()


def _imported(statement: Import, name: str, importer: ModuleType) -> tuple[str, str]:
    """Return the module that an import takes a name from, and the attribute, which may be ""."""
    alias = next(each for each in reversed(statement.names) if name in names_bound_by(each))
    if isinstance(statement, ast.ImportFrom):
        relative = "." * statement.level + (statement.module or "")
        return resolve_name(relative, importer.__package__), alias.name
    if is_trusted_module(alias.name):
        importlib.import_module(alias.name)  # "import a.b" also sets the attribute "b".
    return alias.name if alias.asname else name, ""


def _import_folder(module: str, file: str) -> Path | None:
    """Return the entry of ``sys.path`` that leads to a file by a module's name, if one can."""
    path = Path(file).with_suffix("")
    if path.name == "__init__":
        path = path.parent
    parts = tuple(module.split("."))
    if path.parts[-len(parts) :] != parts or not os.path.exists(file):
        return None
    return path.parents[len(parts) - 1]
