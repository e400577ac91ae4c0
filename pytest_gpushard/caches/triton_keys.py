"""Add to Triton's cache key what it leaves out, so that a kept kernel cannot hide an edit.

Triton's key covers the source of a kernel and its helpers, and their ``tl.constexpr`` globals. It
misses ``config.BLOCK``, a global dtype, a helper's default, and which function ``exp`` names.
Compiling ahead builds its key from the same rules.
"""

import hashlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl
from triton import knobs
from triton.backends.amd.compiler import HIPBackend
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler.code_generator import CodeGenerator
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.hip import libdevice as hip_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import JITCallable

from pytest_gpushard.caches.compilers import INDUCTOR_KERNEL, WHOLE_KEY
from pytest_gpushard.caches.kernel_source import may_name_a_file, may_read_anything, outside_paths
from pytest_gpushard.compat.triton_cache import entry_name

_LANGUAGE = (
    *(tl.core, tl.math, tl.standard, tl.random, tl.tensor, TritonSemantic),
    *(cuda_libdevice, hip_libdevice, CodeGenerator, CUDABackend, HIPBackend),
)
"""What a kernel can reach without naming it: by a method, an operator or Triton's own helpers."""

AHEAD = "-ahead"
"""Ends the key of a kernel that was compiled ahead, in silence. That key is whole already."""


class UnknownValueError(Exception):
    """A kernel depends on something that no key can describe."""


class KeptKeys:
    """Makes the keys for the cache in ``folder``, and marks the entries that may be kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._never_again = os.urandom(8).hex()
        self._current = threading.local()  # Triton can compile in several threads.

    def extend(self, key: str, source: Any, options: Any) -> str:
        """Return a whole key for a compilation, or else Triton's, whose entry is not kept."""
        self._current.key = None
        if Path(knobs.cache.dir) != self._folder:  # The suite has chosen another cache.
            return key
        if INDUCTOR_KERNEL.match(source.name):  # Inductor's own processes use Triton's key.
            return key if _is_compiler_as_installed() else key + self._never_again
        try:
            meaning = _describe_compilation(source, options)
        except Exception:  # Looking at the suite's values can run its code. Triton reports errors.
            return key
        if key.endswith(AHEAD):
            self._mark(key)
        else:
            key += f"-whole-{hashlib.sha256(meaning.encode()).hexdigest()}"
            self._current.key = key
        return key

    def compiled(self, was_silent: bool) -> None:
        """Keep this thread's kernel unless it warned, which it would not do again on a hit."""
        if (key := vars(self._current).pop("key", None)) and was_silent:
            self._mark(key)

    def _mark(self, key: str) -> None:
        with suppress(OSError):
            (entry := self._folder / entry_name(key)).mkdir(exist_ok=True)
            (entry / WHOLE_KEY).touch()


def is_compiler_watched() -> bool:
    """Return whether the test has asked to see or change the compiler's stages."""
    asked = knobs.compilation
    hook = getattr(knobs.runtime, "add_stages_inspection_hook", None)
    prints = getattr(knobs.nvidia, "dump_ptxas_log", False)
    return bool(hook or prints or asked.override or asked.dump_ir or asked.always_compile)


def _is_compiler_as_installed() -> bool:
    try:
        compiler_digest()
    except Exception:
        return False
    return not is_compiler_watched()


def compiler_digest() -> str:
    """Return a digest of Triton's switches and functions as they are now.

    Raise ``UnknownValueError`` if a project has put in code of its own, which may read anything.
    """
    meanings = [(name, repr(value)) for name, value in knobs.compilation.knobs.items()]
    for part in _LANGUAGE:
        for name, member in vars(part).items():
            value = member.fget if isinstance(member, property) else member
            if callable(value) and name != "__annotate_func__":
                if not _is_standard(name, value) and not _runs_only_tritons_code(value):
                    raise UnknownValueError
                meanings.append((name, meaning_of(value)))
    return hashlib.sha256(str(sorted(meanings)).encode()).hexdigest()


def is_trusted(value: Any) -> bool:
    """Return whether a value or a module comes with Triton, whose own sources the key covers."""
    if isinstance(value, ModuleType):
        return is_trusted_module(value.__name__)
    # A test's wrapper of Triton's function has the test's globals. Triton's wrapper of a project's
    # function, as from ``core.extern``, has the project's module.
    homes = (getattr(value, "__globals__", {}).get("__name__"), getattr(value, "__module__", ""))
    return any(homes) and all(is_trusted_module(str(home)) for home in homes if home)


def is_trusted_module(name: str) -> bool:
    """Return whether a module's functions mean the same wherever Triton's key is the same."""
    return name.partition(".")[0] in ("triton", "math")


def meaning_of(value: Any) -> str:
    """Describe a value in a way that is the same in every process and installation."""
    if isinstance(value, JITCallable):
        switches = [getattr(value, name, None) for name in ("noinline", "debug")]
        place = f"{type(value).__name__} {meaning_of(value.fn)}:{value.starting_line_number}"
        return f"{place} {switches} {value.src}"
    if isinstance(value, tl.constexpr):
        return f"constexpr {meaning_of(value.value)}"
    if type(value) is tuple:
        return str([meaning_of(each) for each in value])
    if callable(value) and hasattr(value, "__qualname__"):
        # A wrapper that a test has put there takes the function's names, but not its globals.
        home = getattr(value, "__globals__", {}).get("__name__")
        inner = [getattr(each, "__qualname__", "") for each in _captured(value)]
        return f"{home} {getattr(value, '__module__', '')}.{value.__qualname__} {inner}"
    return repr(value)


def _captured(function: Any) -> list[Any]:
    """Return what a function captures. All of a tensor's methods are the same wrapper."""
    return [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]


def _is_standard(name: str, value: Any) -> bool:
    """Return whether a name is an import from the standard library."""
    module = str(getattr(value, "__module__", ""))
    is_imported = getattr(sys.modules.get(module), name, None) is value
    return is_imported and module in sys.stdlib_module_names


def _runs_only_tritons_code(value: Any) -> bool:
    if isinstance(value, JITCallable):
        value = value.fn
    value = getattr(value, "__func__", value)
    # The wrapper that ``contextmanager`` makes only runs what it captures.
    is_wrapper = getattr(value, "__globals__", {}).get("__name__") == "contextlib"
    inner = (each for each in _captured(value) if callable(each) and each is not value)
    return (is_wrapper or is_trusted(value)) and all(map(_runs_only_tritons_code, inner))


def _describe_compilation(source: Any, options: Any) -> str:
    """Describe what Triton's key leaves out, or raise ``UnknownValueError``."""
    # Triton hashes the files of ``extern_libs``, which is no text, but not that of ``ir_override``.
    texts = (each for each in vars(options).values() if isinstance(each, str))
    if is_compiler_watched() or any(map(may_name_a_file, texts)):
        raise UnknownValueError
    constants = tuple(sorted(source.constants.items(), key=lambda each: each[0]))
    kernel = (source.fn, tuple(source.signature.items()), constants)
    return _describe(kernel, []) + compiler_digest()


def _describe(value: Any, seen: list[int]) -> str:
    """Describe a value alike in every process and installation. ``seen`` lists the functions."""
    if value is None or type(value) in (bool, int, float, str):
        return ascii(value)
    if isinstance(value, tl.constexpr):
        return f"constexpr({_describe(value.value, seen)})"
    if type(value) in (tuple, list, tl.tuple):
        return f"({', '.join(_describe(each, seen) for each in value)})"
    if isinstance(value, JITCallable):
        if is_trusted(value.fn):
            return _describe(value.fn, seen)
        if id(value) in seen:
            return f"function {seen.index(id(value))}"
        seen.append(id(value))
        return f"{meaning_of(value)!a}{_describe(tuple(_outside_values(value)), seen)}"
    # A test may expect what static_print prints, which it does only as the kernel compiles.
    if value is not tl.static_print and is_trusted(value) and not isinstance(value, ModuleType):
        if hasattr(value, "__qualname__"):
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, tl.dtype) or hasattr(value, "__dataclass_fields__"):
            return ascii(value)
    raise UnknownValueError


def _outside_values(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the function's defaults, and each name that it may look up outside, with its value."""
    tree, scope = function.parse(), function.get_capture_scope()
    if may_read_anything(tree):
        raise UnknownValueError
    for name, parameter in function.signature.parameters.items():
        if parameter.default is not parameter.empty:
            yield name, parameter.default
    for path in outside_paths(tree.body[0], with_defaults=True):
        name, *attributes = path.split(".")
        if name in scope:
            yield path, _look_up(scope[name], attributes)


def _look_up(value: Any, attributes: list[str]) -> Any:
    for attribute in attributes:
        if isinstance(value, tl.constexpr | tl.dtype):  # It is described whole.
            break
        # A branch for another release of Triton may name what this one lacks.
        value = getattr(value, attribute, None)
    return value
