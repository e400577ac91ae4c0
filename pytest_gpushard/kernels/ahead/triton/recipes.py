"""Turn what Triton compiles into a recipe, and a recipe back into what Triton compiles.

Triton has such a format too, but it reads the text "fp32" back as a dtype, names this machine's
files, and passes text on to ``eval``. Ours holds only plain values and the names of functions.
"""

import json
import os
import re
import sys
import textwrap
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITCallable

from pytest_gpushard.kernels.ahead.triton import NotCoveredError
from pytest_gpushard.kernels.ahead.triton.bindings import bindings
from pytest_gpushard.kernels.ahead.triton.source import source_file
from pytest_gpushard.model import Recipe
from pytest_gpushard.support.paths import module_path

_PLAIN_TYPE = re.compile(r"\*?\w+|tensordesc<\w+\[[0-9, ]+\]>")
_PLAIN_OPTION = re.compile(r"\w*")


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
    bindings(kernel.function, kernel.constants.values())  # It refuses what our key cannot cover.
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
    definitions = source_file(file).definitions.get(name, []) if folder else []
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
        definitions = source_file(file).definitions.get(place["name"], [])
    if place["nth"] >= len(definitions):
        raise NotCoveredError("gone")
    module = _load(file, place["module"])
    closure = {name: _decode(value, root) for name, value in place["closure"].items()}
    return source_file(file).define(module, place["name"], definitions[place["nth"]], closure)


@cache
def _load(file: str, module: str) -> Any:
    return source_file(file).load(module)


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
