"""Turn what Triton compiles into a recipe, and a recipe back into what Triton compiles.

Triton has such a format too, but it reads the text "fp32" back as a dtype, names this machine's
files, and passes text on to ``eval``. Ours holds only plain values and the names of functions.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITCallable

from pytest_gpushard.caches.kernel_source import may_name_a_file, may_read_anything, outside_paths
from pytest_gpushard.caches.triton_keys import (
    AHEAD,
    UnknownValueError,
    compiler_digest,
    is_trusted,
    meaning_of,
)
from pytest_gpushard.compat.triton import Request
from pytest_gpushard.kernels.ahead import Recipe
from pytest_gpushard.kernels.ahead.triton_cache import NotCoveredError
from pytest_gpushard.kernels.ahead.triton_names import Encoder, Linker

_PLAIN_TYPE = re.compile(r"\*?\w+|tensordesc<\w+\[[0-9, ]+\]>")
_LEFT_OUT = "reading a value that Triton's cache key leaves out"

DOT_PRECISION = "TRITON_F32_DEFAULT"
"""Tests set this variable as they go. Triton's key has it, though only ``tl.dot`` reads it."""


class Specialized(NamedTuple):
    """A kernel with the arguments of ``triton.compile``."""

    function: Any
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    attributes: dict[tuple[int, ...], Any]
    options: dict[str, Any]
    """Only those that differ from the defaults, which may change with Triton's version."""
    target: Any
    precision: str | None
    """The value of ``DOT_PRECISION``."""


def changed_options(options: Any, target: Any) -> dict[str, Any]:
    """Return the options that are not the target's defaults. Like Triton, it compares text."""
    defaults = vars(make_backend(target).parse_options({}))
    return {name: each for name, each in vars(options).items() if str(each) != str(defaults[name])}


def write_recipe(kernel: Specialized, root: Path) -> Recipe:
    """Return the kernel's recipe, or raise ``NotCoveredError``."""
    _check_plain(kernel)
    encoder, target = Encoder(root), kernel.target
    function = encoder.describe(kernel.function)
    details: dict[str, Any] = {
        "function": function,
        "signature": {name: encoder.encode(kind) for name, kind in kernel.signature.items()},
        "constants": [[place, encoder.encode(value)] for place, value in kernel.constants.items()],
        "attributes": list(kernel.attributes.items()),
        "options": kernel.options,
        "target": [target.backend, target.arch, target.warp_size],
        "globals": encoder.globals,
    }
    # This also refuses what our key cannot cover.
    if _may_use_dot(_bindings(kernel.function, kernel.constants.values())):
        details["precision"] = kernel.precision
    arch = f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)
    text = json.dumps(details, separators=(",", ":"))
    return Recipe(function["module"], function["name"], arch, text)


def target_of(recipe: Recipe) -> Any:
    """Return the GPU that a recipe is for."""
    return GPUTarget(*json.loads(recipe.details)["target"])


def read_recipe(recipe: Recipe, root: Path) -> Specialized:
    """Return the kernel as today's source defines it, or raise ``NotCoveredError``."""
    details = json.loads(recipe.details)
    linker = _linker(json.dumps(details.get("globals", {})), root)
    kernel = Specialized(
        linker.define(details["function"]),
        {name: linker.decode(kind) for name, kind in details["signature"].items()},
        {tuple(place): linker.decode(value) for place, value in details["constants"]},
        {tuple(place): value for place, value in details["attributes"]},
        details["options"],
        target_of(recipe),
        details.get("precision"),
    )
    _check_plain(kernel)
    parameters = kernel.function.params
    if [each.name for each in parameters] != list(kernel.signature) or any(
        each.is_constexpr and kernel.signature[each.name] != "constexpr" for each in parameters
    ):
        raise NotCoveredError("with another signature now")
    return kernel


def ahead_key(request: Request) -> str:
    """Return our key for a kernel, or raise ``NotCoveredError``.

    Triton's key leaves out ``config.BLOCK``, a global dtype, and whether ``exp`` is ``tl.exp`` or
    libdevice's. Ours has what each name means, so a test that has patched one misses our kernel.
    Ours leaves out what differs between processes: which helper Triton happened to hash first,
    and where its libraries are installed.
    """
    source = request.source
    bindings = _bindings(source.fn, source.constants.values())
    options = dict(vars(request.options))
    options["extern_libs"] = [(name, _digest(file)) for name, file in options["extern_libs"]]
    variables = dict(request.variables)
    if not _may_use_dot(bindings):
        variables.pop(DOT_PRECISION, None)
    try:
        function = str([meaning_of(source.fn), bindings, compiler_digest()])
    except UnknownValueError:
        raise NotCoveredError(_LEFT_OUT) from None
    return request.key_with(function, str(sorted(options.items())), variables) + AHEAD


@lru_cache(maxsize=256)
def _linker(recorded: str, root: Path) -> Linker:
    return Linker(root, json.loads(recorded))


@cache
def _digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _may_use_dot(bindings: Iterable[str]) -> bool:
    return any(re.search(r"\b(dot|mfma|wmma)\b", each) for each in bindings)


def _bindings(kernel: Any, constants: Iterable[Any]) -> list[str]:
    """Return what the kernel's outside names mean. Refuse a value that we cannot describe."""
    waiting, seen = [kernel, *_functions_in(constants)], set()
    meanings = set(map(meaning_of, waiting))
    while waiting:
        function = waiting.pop()
        if id(function) in seen or (function is not kernel and is_trusted(function.fn)):
            continue
        seen.add(id(function))
        if may_read_anything(function.parse()):
            raise NotCoveredError(_LEFT_OUT)
        user = f"{function.__module__}.{function.__name__}:{function.starting_line_number}"
        if function is not kernel:  # A default keeps the value that its name once had.
            defaults = tuple(each.default for each in function.signature.parameters.values())
            meanings.add(f"{user}:{meaning_of(defaults)}")
        for path, root, value in references(function, with_defaults=function is not kernel):
            if value is tl.static_print:
                raise NotCoveredError("printing as it compiles")
            meant = root if isinstance(root, tl.constexpr) else value
            if isinstance(value, JITCallable) or isinstance(root, tl.constexpr):
                waiting += _functions_in([meant])
                if not _is_told_by_its_text(meant):
                    raise NotCoveredError(_LEFT_OUT)
            elif not _is_the_compilers(root, value):
                raise NotCoveredError(_LEFT_OUT)
            meanings.add(f"{user}:{path}={meaning_of(meant)}")
    return sorted(meanings)


def _is_told_by_its_text(value: Any) -> bool:
    """Return whether ``meaning_of`` says all of a constant. Of a class it gives only the name."""
    if isinstance(value, tl.constexpr | Enum):
        return _is_told_by_its_text(value.value)
    if isinstance(value, tuple | list):
        return all(map(_is_told_by_its_text, value))
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, JITCallable):
        return True
    return is_trusted(value) and not isinstance(value, ModuleType)


def _check_plain(kernel: Specialized) -> None:
    """Refuse text that Triton would evaluate, open as a file, or hand to a program."""
    kinds = list(kernel.signature.values())
    for kind in kinds:
        if type(kind) is tuple:
            kinds += kind
        elif type(kind) is not str or not _PLAIN_TYPE.fullmatch(kind):
            raise NotCoveredError("with an argument that is no plain value")
    options = [*kernel.options.values(), kernel.precision]
    if any(map(may_name_a_file, options)):
        raise NotCoveredError("with an option that names files or flags")


def _is_the_compilers(root: Any, value: Any) -> bool:
    """Return whether a value is in one of the compiler's modules, or is one of its functions."""
    if isinstance(root, ModuleType) and is_trusted(root):
        return not isinstance(value, ModuleType)  # With getattr, it may read any name there.
    return callable(value) and hasattr(value, "__name__") and is_trusted(value)


def references(function: Any, *, with_defaults: bool) -> Iterator[tuple[str, Any, Any]]:
    """Yield each outside name with its attributes, the name's value, and the whole's value.

    A kernel's own defaults do not count, since their values are in its specialization.
    """
    scope: Mapping[str, Any] = function.get_capture_scope()
    for path in outside_paths(function.parse().body[0], with_defaults=with_defaults):
        name, *attributes = path.split(".")
        if name in scope:
            value = scope[name]
            for attribute in attributes:
                value = getattr(value, attribute, None)
            yield path, scope[name], value


def _functions_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, JITCallable):
            yield value
        elif isinstance(value, tl.constexpr):
            yield from _functions_in([value.value])
        elif isinstance(value, tuple | list):
            yield from _functions_in(value)
