"""Say what a statement may do as its module is imported, apart from binding its own names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from pytest_gpushard.affected.names import Global, Names, Target
from pytest_gpushard.affected.units import EVERY_GLOBAL, MUTATORS, Module, Unit

_WITHOUT_EFFECT = re.compile(
    r"(abc|builtins|contextlib|dataclasses|enum|functools|typing\w*|attrs?|warnings\.warn"
    r"|pytest\w*|unittest|mock|hypothesis|parameterized|absl\.testing|flaky"
    r"|triton|numba|jax\.(jit|custom_[jv][vj]p)"
    r"|torch\.(no_grad|inference_mode|compile|compiler\.disable|jit|(cuda\.)?amp))(\..*)?"
)
"""To call these, or to decorate with them, changes only what they are given."""
_ONLY_REPORTS = re.compile(r"debug|info|warn(ing)?(_once)?|error|exception|[sg]etter|deleter")
_RUN_BY_A_CALL = ("__new__", "__init__", "__post_init__", "__call__")


class Effects:
    """Follows the calls of a statement through the project's functions."""

    def __init__(self, modules: Mapping[str, Module], names: Names) -> None:
        self._names = names
        self._known: dict[tuple[str, str, str], list[Global | None]] = {}
        self._functions: defaultdict[tuple[str, str], list[Unit]] = defaultdict(list)
        self._classes: defaultdict[tuple[str, str], list[Unit]] = defaultdict(list)
        for path, module in modules.items():
            for unit in module.units:
                if unit.is_function:
                    self._functions[path, unit.label].append(unit)
                    owner = unit.label.partition(".")[0]
                    self._classes.setdefault((path, owner), [])
                elif "^" in unit.calls:
                    for name in unit.binds.split():
                        self._classes[path, name].append(unit)

    def of(self, path: str, statement: Unit) -> Iterator[Global | None]:
        """Yield each global that a statement may change, and None if it may change anything."""
        key = path, statement.calls, statement.changes  # Most tests have the same decorators.
        if key not in self._known:
            self._known[key] = list(self._of(path, statement, set()))
        return iter(self._known[key])

    def changed_by(self, path: str, unit: Unit) -> Iterator[Global | None]:
        """Like ``of``, for any unit, but without following its calls."""
        for chain in unit.changes.split():
            targets = self._names.resolve(path, chain.lstrip("?~"))
            if chain[0] == "~" and any(map(_is_a_module, targets)):  # As in torch.add(a, b).
                continue
            for target in targets:
                if not isinstance(target, Global):
                    if chain[0] != "?":
                        yield None
                elif target.name == EVERY_GLOBAL or not self._is_on_the_way(target, targets):
                    yield target

    def _of(self, path: str, unit: Unit, seen: set[object]) -> Iterator[Global | None]:
        if (path, unit.digest) in seen:
            return
        seen.add((path, unit.digest))
        yield from self.changed_by(path, unit)
        for chain in unit.calls.split():
            yield from self._of_call(path, chain, seen)

    def _of_call(self, path: str, chain: str, seen: set[object]) -> Iterator[Global | None]:
        sign = chain[0] if chain[0] in "!^" else ""
        last = chain.rpartition(".")[2]
        is_command = sign == "!" and not _ONLY_REPORTS.fullmatch(last) and last not in MUTATORS
        for target in self._names.resolve(path, chain.removeprefix(sign)):
            if not isinstance(target, Global):
                if is_command and not _WITHOUT_EFFECT.fullmatch(target):
                    yield None
            elif functions := list(self._called(target, sign, seen)):
                for file, function in functions:
                    yield from self._of(file, function, seen)
                if target.rest:  # A class method may change its class.
                    yield target
            elif is_command and self._is_a_value(target):
                yield target
                # Of an object that we know nothing about, only a registry is taken to be closed.
                if not last.startswith("register"):
                    yield None

    def _called(self, target: Global, sign: str, seen: set[object]) -> Iterator[tuple[str, Unit]]:
        """Yield the functions that run when this is called, or with ``^`` when it is inherited."""
        path, label = target.path, ".".join([target.name, *target.rest])
        methods = ("__init_subclass__",) if sign == "^" else _RUN_BY_A_CALL
        for name in (*([] if sign == "^" else [label]), *(f"{label}.{x}" for x in methods)):
            yield from ((path, each) for each in self._functions.get((path, name), ()))
        if (target, sign) in seen:
            return
        seen.add((target, sign))
        for statement in self._classes.get((path, target.name), ()):
            for base in (each[1:] for each in statement.calls.split() if each[0] == "^"):
                for each in self._names.resolve(path, ".".join([base, *target.rest])):
                    if isinstance(each, Global):
                        yield from self._called(each, sign, seen)

    def _is_on_the_way(self, step: Global, targets: set[Target]) -> bool:
        """Return whether a chain only passes through a global, as through ``lib`` in ``lib.X``."""
        is_the_object = self._names.is_defined(*step[:2]) and step.name != "__all__"
        return bool(step.rest) and len(targets) > 1 and not is_the_object

    def _is_a_value(self, target: Global) -> bool:
        """Return whether a global is the project's own, and neither a function nor a class."""
        is_defined = (target.path, target.name) in self._classes and not target.rest
        return (
            target.name not in (EVERY_GLOBAL, "__all__")
            and not is_defined
            and self._names.is_defined(target.path, target.name)
        )


def _is_a_module(target: Target) -> bool:
    return target.name == EVERY_GLOBAL if isinstance(target, Global) else "." not in target
