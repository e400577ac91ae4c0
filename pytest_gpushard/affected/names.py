"""Follow a chain of names through the project's imports, to the globals that it may mean."""

import builtins
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from pytest_gpushard.affected.units import EVERY_GLOBAL, Module, Unit, dotted

_BUILTINS = frozenset(vars(builtins))


class Global(NamedTuple):
    """A name in one of the project's modules, with the attributes that are taken of it."""

    path: str
    name: str
    """``EVERY_GLOBAL`` if the chain ends at the module itself, which may then be used anyhow."""
    rest: tuple[str, ...] = ()


Target = Global | str
"""Text is the full name of something outside the project."""


def names_for(path: str, packages: Mapping[str, object]) -> Iterator[str]:
    """Yield what a file may be imported as. ``packages`` has the paths of ``__init__.py`` files."""
    yield (full := dotted(path))
    parts, folders = full.split(".")[1:], path.split("/")[:-1]
    for start in range(len(parts)):
        if "/".join([*folders[:start], "__init__.py"]) not in packages or not start:
            yield ".".join(parts[start:])


class Names:
    """Resolves chains. If in doubt, it gives every target that may be meant."""

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = modules
        self._files: defaultdict[str, set[str]] = defaultdict(set)
        self._below: defaultdict[str, set[str]] = defaultdict(set)
        """For the name of a module or a package, its file and those within it."""
        for path, module in modules.items():
            for name in {*module.names, *names_for(path, modules)}:
                self._files[name].add(path)
                parts = name.split(".")
                for end in range(1, len(parts) + 1):
                    self._below[".".join(parts[:end])].add(path)
        self._bound = cache(self._bound_in)
        self._from_top = cache(self._resolve_from_top)

    def resolve(self, path: str, chain: str) -> set[Target]:
        """Return the globals on the way of a chain in a module, and where it leaves the project."""
        if chain.startswith("="):
            return self._from_top(chain[1:])
        return set(self._within(path, chain.split("."), set()))

    def imported_by(self, name: str) -> Iterator[str]:
        """Yield the files that an import of this name runs."""
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            yield from self._files.get(".".join(parts[:end]), ())

    def is_importlib(self, path: str, unit: Unit) -> bool:
        """Return whether each ``import_module`` that a unit calls is Python's own."""
        calls = (x.removeprefix("!") for x in unit.calls.split() if x.endswith("import_module"))
        return all("importlib.import_module" in self.resolve(path, each) for each in calls)

    def is_bound(self, path: str, name: str) -> bool:
        """Return whether a statement of a module binds this name."""
        return name in self._bound(path)

    def is_defined(self, path: str, name: str) -> bool:
        """Return whether a module binds this name, and not by an import."""
        return self.is_bound(path, name) and name not in self._modules[path].imports

    def _resolve_from_top(self, chain: str) -> set[Target]:
        top, *parts = chain.split(".")
        return set(self._in_module(top, parts, set()))

    def _bound_in(self, path: str) -> set[str]:
        return {name for unit in self._modules[path].units for name in unit.binds.split()}

    def _within(self, path: str, parts: Sequence[str], seen: set[object]) -> Iterator[Target]:
        name, *rest = parts
        if (path, *parts) in seen:
            return
        seen.add((path, *parts))
        yield Global(path, name, tuple(rest))
        if name == EVERY_GLOBAL:
            return
        imports = self._modules[path].imports
        for target in imports.get(name, ()):
            module, _, last = target.rpartition(".")
            yield from self._in_module(module or last, [last, *rest] if module else rest, seen)
        for target in imports.get(EVERY_GLOBAL, ()):
            yield from (Global(each, "__all__", (name,)) for each in self._files.get(target, ()))
            may_define = target in self._below or not (
                self.is_bound(path, name) or name in _BUILTINS
            )
            if may_define and not target.startswith("__future__"):
                yield from self._in_module(target, parts, seen)

    def _in_module(self, module: str, parts: Sequence[str], seen: set[object]) -> Iterator[Target]:
        if module.partition(".")[0] not in self._below:
            yield ".".join([module, *parts])
        elif not parts:
            yield from (Global(path, EVERY_GLOBAL) for path in self._below.get(module, ()))
        else:
            for path in self._files.get(module, ()):
                yield from self._within(path, parts, seen)
                if not self.is_bound(path, parts[0]) and self.is_bound(path, "__getattr__"):
                    yield Global(path, "__getattr__")
            if (inner := f"{module}.{parts[0]}") in self._below:
                yield from self._in_module(inner, parts[1:], seen)
