"""Find the random generators of Python, NumPy and torch, and read and write their states.

A state is read before every test, so it is plain data that is quick to compare and to pickle. Only
that of a failure becomes text. Recording imports none of the libraries, and calls no mock or mode
that a wider fixture has put in their place.
"""

import base64
import ctypes
import gc
import importlib
import json
import sys
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from random import Random
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from pytest_gpushard.compat.seeding import (
    PYTHONS_GENERATOR,
    generator_of_numpy,
    without_torch_modes,
)
from pytest_gpushard.conditions import Conditions
from pytest_gpushard.support.paths import is_own

States = dict[str, Any]

_ACCELERATORS = ("cuda", "xpu")
_RANDOMLY = "pytest-randomly"
_OFFSET_BYTES = 8
"""The state of a GPU's generator ends with the count of what it has drawn."""
_MAX_STATE_BYTES = 1 << 20
_MAX_OWN = 20
"""This many of a project's own generators are followed."""
_MAX_PARTS = 50
"""A value is searched for generators in this many of the objects that it holds, the nearest."""
_OPAQUE = (str, int, float, type(None), type, ModuleType, MethodType, BuiltinMethodType)
"""These are not searched."""


class _Generator(Protocol):
    def read(self) -> Any: ...
    def write(self, state: Any) -> None: ...
    def seed(self, seed: int) -> None: ...


class _Python:
    def __init__(self, generator: Random) -> None:
        self._generator = generator

    def read(self) -> Any:
        return Random.getstate(self._generator)

    def write(self, state: Any) -> None:
        version, words, spare = state
        Random.setstate(self._generator, (version, tuple(words), spare))

    def seed(self, seed: int) -> None:
        Random.seed(self._generator, seed)


class _NumPy:
    """Takes a ``Generator`` or a ``RandomState``."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._bits = getattr(generator, "bit_generator", None)

    def read(self) -> Any:
        return _with_bytes(self._state())

    def write(self, state: Any) -> None:
        state = _with_arrays(state, self._state())
        if self._bits:
            self._bits.state = state
        else:
            self._generator.set_state(state)

    def seed(self, seed: int) -> None:
        if self._bits:
            self._bits.state = type(self._bits)(seed).state
        else:
            with suppress(TypeError):  # It takes a seed only over NumPy's old algorithm.
                self._generator.seed(seed)

    def _state(self) -> Any:
        return self._bits.state if self._bits else self._generator.get_state(legacy=False)


def _with_bytes(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _with_bytes(value) for name, value in state.items()}
    return state.tobytes() if getattr(state, "ndim", 0) else state


def _with_arrays(state: Any, model: Any) -> Any:
    """Undo ``_with_bytes``, with the types of another state of the same generator."""
    if isinstance(model, dict):
        return {name: _with_arrays(state[name], value) for name, value in model.items()}
    if getattr(model, "ndim", 0):
        return sys.modules["numpy"].frombuffer(_as_bytes(state), model.dtype).copy()
    return state


class _Torch:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def read(self) -> Any:
        with without_torch_modes():
            state = self._generator.get_state()
            return ctypes.string_at(state.data_ptr(), state.numel())

    def write(self, state: Any) -> None:
        torch = sys.modules["torch"]
        self._generator.set_state(torch.frombuffer(_as_bytes(state), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)


class _Randomly:
    """Stands for the seed from which pytest-randomly seeds the generators before each call."""

    def __init__(self, options: Namespace) -> None:
        self._options = options

    def read(self) -> Any:
        return self._options.randomly_seed

    def write(self, state: Any) -> None:
        self._options.randomly_seed = int(state)

    def seed(self, seed: int) -> None:
        """Do nothing, as the seeds that it sets are changed like those of a test."""


def _as_bytes(value: bytes | str) -> bytearray:
    return bytearray.fromhex(value) if isinstance(value, str) else bytearray(value)


class Generators:
    """The global generators, and those in the globals of the modules under ``root``."""

    def __init__(self, root: Path, options: Namespace) -> None:
        self._root = str(root)
        self._kinds: dict[type, Callable[[Any], _Generator]] = {Random: _Python}
        self._global: dict[str, _Generator] = {"random": _Python(PYTHONS_GENERATOR)}
        if hasattr(options, "randomly_seed"):
            self._global[_RANDOMLY] = _Randomly(options)
        self._own: dict[str, _Generator] = {}
        self._accelerators: dict[str, ModuleType] = {}
        self._seen_modules: set[str] = set()
        self._module_count = 0

    def follow(self, library: str) -> None:
        """Add the generators of ``numpy.random`` or ``torch``, which has been imported."""
        module = sys.modules[library]
        with suppress(AttributeError):  # It may be a suite's stand-in.
            if library == "torch":
                self._add_kind(_Torch, module.Generator)
                self._global[library] = _Torch(module.default_generator)
                self._accelerators = {
                    name: getattr(module, name) for name in _ACCELERATORS if hasattr(module, name)
                }
            else:
                self._add_kind(_NumPy, module.Generator, module.RandomState)
                self._global[library] = _NumPy(generator_of_numpy())

    def _add_kind(self, kind: Callable[[Any], _Generator], *classes: object) -> None:
        self._kinds |= {each: kind for each in classes if isinstance(each, type)}

    def adopt(self, name: str, value: object) -> None:
        """Follow the generators that a value of the suite is, or holds."""
        if issubclass(type(value), _OPAQUE):
            return
        for number, generator in enumerate(self._generators_in(value)):
            own = f"{name} {number}" if number else name
            if own in self._own or len(self._own) < _MAX_OWN:
                self._own[own] = generator

    def look_through(self, module: object) -> None:
        """Follow the generators that a module's globals hold now, if it is of the project."""
        file = str(vars(module).get("__file__")) if type(module) is ModuleType else ""
        # Nearly all modules lie elsewhere, which the prefix alone shows much sooner.
        if not (file.startswith(self._root) and is_own(file, self._root)):
            return
        name = vars(module).get("__name__")
        for attribute, value in list(vars(module).items()):
            if not str(attribute).startswith("__"):
                self.adopt(f"{name}:{attribute}", value)
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                for inner, held in list(vars(value).items()):
                    self.adopt(f"{name}:{attribute}.{inner}", held)

    def read(self) -> States:
        """Return the state of each generator."""
        if len(sys.modules) != self._module_count:
            self._look_through_modules()
        states = {}
        for name, generator in self._all():
            try:  # Quicker than suppress.
                states[name] = generator.read()
            except Exception:  # Recording must never fail a test.
                continue
        return states

    def used_since(self, start: States) -> States:
        """Return the first state of each generator that has drawn since ``start`` was read."""
        used = {}
        for name, now in self.read().items():
            first = start.get(name, now)
            if name not in start and name.startswith(_ACCELERATORS):  # The GPU has started since.
                first = now[:-_OFFSET_BYTES] + bytes(_OFFSET_BYTES)
            if first != now:
                used[name] = first
        if used and _RANDOMLY in start:  # It never changes.
            used[_RANDOMLY] = start[_RANDOMLY]
        return used

    def write(self, states: States) -> None:
        """Put generators into these states. A library or a GPU that is needed is started first."""
        for name in states:
            accelerator = name.partition(":")[0]
            if name in ("numpy.random", "torch"):
                importlib.import_module(name)
            elif accelerator in _ACCELERATORS:
                module = getattr(importlib.import_module("torch"), accelerator)
                if module.is_available():
                    module.init()
        self._look_through_modules()
        for name, generator in self._all():
            if name in states:
                generator.write(states[name])

    def seed(self, seed_for: Callable[[str], int]) -> None:
        """Give each generator the seed for its name."""
        self._look_through_modules()
        for name, generator in self._all():
            generator.seed(seed_for(name))

    def _all(self) -> Iterator[tuple[str, _Generator]]:
        yield from self._global.items()
        yield from self._own.items()
        for name, module in self._accelerators.items():
            for index, generator in enumerate(getattr(module, "default_generators", ())):
                yield f"{name}:{index}", _Torch(generator)

    def _look_through_modules(self) -> None:
        names = list(sys.modules)
        self._module_count = len(names)
        for name in sorted(filterfalse(self._seen_modules.__contains__, names)):
            self._seen_modules.add(name)
            self.look_through(sys.modules.get(name))

    def _generators_in(self, value: object) -> Iterator[_Generator]:
        """Search a value without running any of its code."""
        line, seen, classes = [value], {id(value)}, tuple(self._kinds)
        for part in line:
            if issubclass(its_class := type(part), classes):
                yield next(self._kinds[x](part) for x in classes if issubclass(its_class, x))
            elif len(line) < _MAX_PARTS and not issubclass(its_class, _OPAQUE):
                for held in _held_by(part)[: _MAX_PARTS - len(line)]:
                    if id(held) not in seen:
                        seen.add(id(held))
                        line.append(held)


def _held_by(value: object) -> list[object]:
    if type(value) is FunctionType:
        held = value.__defaults__, value.__kwdefaults__, value.__closure__
        return [each for each in held if each]
    return gc.get_referents(value)


def with_states(
    conditions: Conditions, of_test: States, of_fixtures: Mapping[str, States]
) -> Conditions:
    """Return the conditions with these states, as text."""
    fixtures = {name: _as_texts(states) for name, states in of_fixtures.items()}
    return conditions._replace(generators=_as_texts(of_test), fixtures=fixtures)


def _as_texts(states: States) -> dict[str, str]:
    data = {name: json.dumps(state, default=bytes.hex).encode() for name, state in states.items()}
    return {name: base64.b64encode(zlib.compress(each)).decode() for name, each in data.items()}


def states_from(texts: Mapping[str, str]) -> States:
    """Return the states that ``with_states`` has turned into text."""
    return {
        name: json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_STATE_BYTES))
        for name, text in texts.items()
    }
