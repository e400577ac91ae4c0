"""Turn what Triton compiles into a recipe, and a recipe back into what Triton compiles.

Triton has such a format too, but it reads the text "fp32" back as a dtype, names this machine's
files, and passes text on to ``eval``. Ours holds only plain values and the names of functions.
A kernel is found in today's source, and defined without running the code around it.
"""

import ast
import copy
import importlib
import json
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITCallable

from pytest_gpushard.kernels.ahead import Recipe
from pytest_gpushard.kernels.ahead.triton_cache import NotCoveredError
from pytest_gpushard.support.paths import module_path

_PLAIN_TYPE = re.compile(r"\*?\w+|tensordesc<\w+\[[0-9, ]+\]>")
_PLAIN_OPTION = re.compile(r"\w*")

_JIT_WORDS = ("jit", "constexpr_function")

_TRUSTED = ("triton", "math")


class Specialized(NamedTuple):
    """A kernel with the arguments of ``triton.compile``."""

    function: Any
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    attributes: dict[tuple[int, ...], Any]
    options: dict[str, Any]
    """Only those that differ from the defaults, which may change with Triton's version."""
    target: Any


def changed_options(options: Any, target: Any) -> dict[str, Any]:
    """Return the options that are not the target's defaults. Like Triton, it compares text."""
    defaults = vars(make_backend(target).parse_options({}))
    return {name: each for name, each in vars(options).items() if str(each) != str(defaults[name])}


def write_recipe(kernel: Specialized, root: Path) -> Recipe:
    """Return the kernel's recipe, or raise ``NotCoveredError``."""
    _check_plain(kernel)
    function, target = _describe(kernel.function, root), kernel.target
    details = {
        "function": function,
        "signature": {name: _encode(kind, root) for name, kind in kernel.signature.items()},
        "constants": [[place, _encode(value, root)] for place, value in kernel.constants.items()],
        "attributes": list(kernel.attributes.items()),
        "options": kernel.options,
        "target": [target.backend, target.arch, target.warp_size],
    }
    _bindings(kernel.function, kernel.constants.values())  # It refuses what our key cannot cover.
    arch = f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)
    text = json.dumps(details, separators=(",", ":"))
    return Recipe(function["module"], function["name"], arch, text)


def target_of(recipe: Recipe) -> Any:
    """Return the GPU that a recipe is for."""
    return GPUTarget(*json.loads(recipe.details)["target"])


def read_recipe(recipe: Recipe, root: Path) -> Specialized:
    """Return the kernel as today's source defines it, or raise ``NotCoveredError``."""
    details = json.loads(recipe.details)
    kernel = Specialized(
        _define(json.dumps(details["function"]), root),
        {name: _decode(kind, root) for name, kind in details["signature"].items()},
        {tuple(place): _decode(value, root) for place, value in details["constants"]},
        {tuple(place): value for place, value in details["attributes"]},
        details["options"],
        target_of(recipe),
    )
    _check_plain(kernel)
    parameters = kernel.function.params
    if [each.name for each in parameters] != list(kernel.signature) or any(
        each.is_constexpr and kernel.signature[each.name] != "constexpr" for each in parameters
    ):
        raise NotCoveredError("with another signature now")
    return kernel


def ahead_key(key: str, source: Any) -> str:
    """Return our key for the kernel that has Triton's ``key``, or raise ``NotCoveredError``.

    Triton's key covers the source of the kernel and its helpers, and their ``tl.constexpr``
    globals. It leaves out ``config.BLOCK``, a global dtype, and whether ``exp`` means ``tl.exp`` or
    libdevice's. Ours adds what each name means, so a test that has patched one misses our kernel.
    """
    return f"{key}-ahead-{_bindings(source.fn, source.constants.values())}"


def _bindings(kernel: Any, constants: Iterable[Any]) -> list[str]:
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


def _check_plain(kernel: Specialized) -> None:
    """Refuse text that Triton would evaluate, open as a file, or hand to a program."""
    kinds = list(kernel.signature.values())
    for kind in kinds:
        if type(kind) is tuple:
            kinds += kind
        elif type(kind) is not str or not _PLAIN_TYPE.fullmatch(kind):
            raise NotCoveredError("with an argument that is no plain value")
    if not all(_PLAIN_OPTION.fullmatch(str(value)) for value in kernel.options.values()):
        raise NotCoveredError("with an option that names files or flags")


def _describe(function: Any, root: Path) -> dict[str, Any]:
    """Return where a function's source is, and what it captures from a function around it."""
    python = function.fn
    module, name, file = python.__module__, python.__qualname__, python.__code__.co_filename
    folder = _import_folder(module, file)
    definitions = _source_file(file).definitions.get(name, []) if folder else []
    lines = [each.first_line for each in definitions]
    is_edited = not textwrap.dedent("".join(function.raw_src)).endswith(function.src)
    if folder is None or function.starting_line_number not in lines or is_edited:
        raise NotCoveredError("generated at run time")
    is_own = folder.is_relative_to(root) and folder.name not in ("site-packages", "dist-packages")
    captured = zip(python.__code__.co_freevars, python.__closure__ or (), strict=True)
    return {
        "module": module,
        "folder": folder.relative_to(root).as_posix() if is_own else None,
        "name": name,
        "nth": lines.index(function.starting_line_number),
        # Anything else that it captures must be an import, which the builder runs again.
        "closure": {
            variable: _encode(cell.cell_contents, root)
            for variable, cell in captured
            if isinstance(cell.cell_contents, JITCallable | tl.constexpr)
        },
    }


def _import_folder(module: str, file: str) -> Path | None:
    """Return the entry of ``sys.path`` that leads to a file by a module's name, if one can."""
    path = Path(file).with_suffix("")
    if path.name == "__init__":
        path = path.parent
    parts = tuple(module.split("."))
    if path.parts[-len(parts) :] != parts or not os.path.exists(file):
        return None
    return path.parents[len(parts) - 1]


@cache
def _define(description: str, root: Path) -> Any:
    """Return the function that ``_describe`` described. It imports only a file that has it."""
    place = json.loads(description)
    if place["folder"] is not None:
        folder = os.path.abspath(root / place["folder"])
        if Path(folder).is_relative_to(root) and folder not in sys.path:
            sys.path.insert(0, folder)
    file = module_path(place["module"]) or ""
    if os.path.isdir(file):
        file = os.path.join(file, "__init__.py")
    definitions = []
    if file.endswith(".py") and os.path.exists(file):
        definitions = _source_file(file).definitions.get(place["name"], [])
    if place["nth"] >= len(definitions):
        raise NotCoveredError("gone")
    module = _load(file, place["module"])
    closure = {name: _decode(value, root) for name, value in place["closure"].items()}
    return _source_file(file).define(module, place["name"], definitions[place["nth"]], closure)


@cache
def _load(file: str, module: str) -> Any:
    return _source_file(file).load(module)


def _encode(value: Any, root: Path) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is tuple:
        return [_encode(each, root) for each in value]
    if type(value) is tl.dtype:
        return {"dtype": value.name}
    if type(value) is tl.constexpr:
        return {"constexpr": _encode(value.value, root)}
    if isinstance(value, JITCallable):
        return {"function": _describe(value, root)}
    raise NotCoveredError("with an argument that is no plain value")


def _decode(data: Any, root: Path) -> Any:
    match data:
        case list():
            return tuple(_decode(each, root) for each in data)
        case {"dtype": name}:
            return tl.dtype(name)
        case {"constexpr": value}:
            return tl.constexpr(_decode(value, root))
        case {"function": place}:
            return _define(json.dumps(place), root)
    return data


class Definition(NamedTuple):
    """A function that Triton's decorator is applied to."""

    node: ast.FunctionDef
    imports: Sequence[ast.stmt]
    """The import statements that come before it in the functions around it."""

    @property
    def first_line(self) -> int:
        """Return the line of the first decorator, which is part of Triton's cache key."""
        return self.node.decorator_list[0].lineno


class SourceFile:
    """A parsed file. ``definitions`` lists by qualified name, since a name can be defined twice."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._tree = ast.parse(Path(path).read_bytes(), path)
        self.definitions: dict[str, list[Definition]] = {}
        for name, definition in _definitions_in(self._tree, "", None):
            self.definitions.setdefault(name, []).append(definition)

    def load(self, name: str) -> ModuleType:
        """Import the file. If that fails, as it may with no GPU, run the statements that work."""
        with suppress(BaseException):  # pytest.skip and sys.exit raise no Exception.
            return importlib.import_module(name)
        module = ModuleType(name)
        is_package = Path(self._path).stem == "__init__"
        module.__file__ = self._path
        module.__package__ = name if is_package else name.rpartition(".")[0]
        for statement in self._tree.body:
            with suppress(BaseException):
                self._run(statement, module, vars(module))
        return module

    def define(
        self, module: ModuleType, name: str, definition: Definition, closure: Mapping[str, Any]
    ) -> Any:
        """Return the function under its innermost decorator. ``closure`` is what it captures."""
        names: dict[str, Any] = {}
        for statement in definition.imports:
            with suppress(Exception):  # The kernel may not need it.
                self._run(statement, module, names)
        names |= closure
        # Triton's key tells captured names from global ones, so a real function must enclose it.
        maker: Any = ast.parse("def make(): return").body[0]
        maker.args.args = [ast.arg(each) for each in names]
        bare = copy.copy(definition.node)
        bare.decorator_list = []
        results = [definition.node.decorator_list[-1], ast.Name(bare.name, ast.Load())]
        maker.body = [bare, ast.Return(ast.Tuple(results, ast.Load()))]
        made: dict[str, Any] = {}
        self._run(ast.fix_missing_locations(maker), module, made)
        decorator, function = made["make"](**names)
        function.__qualname__ = name
        function.__code__ = function.__code__.replace(co_firstlineno=definition.first_line)
        return decorator(function)

    def _run(self, statement: ast.stmt, module: ModuleType, names: dict[str, Any]) -> None:
        futures = [each for each in self._tree.body if getattr(each, "module", "") == "__future__"]
        code = compile(ast.Module([*futures, statement], []), self._path, "exec")
        exec(code, vars(module), names)


_source_file = lru_cache(maxsize=256)(SourceFile)


def _definitions_in(
    parent: ast.AST, prefix: str, imports: list[ast.stmt] | None
) -> Iterator[tuple[str, Definition]]:
    """Yield the kernels below a node. ``imports`` is None outside functions."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Import | ast.ImportFrom) and imports is not None:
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
