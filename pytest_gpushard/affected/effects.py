"""Say what a statement may do as its module is imported, apart from binding its own names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from pytest_gpushard.affected.names import Global, Names, Target
from pytest_gpushard.affected.units import A_RESULT, EVERY_GLOBAL, MUTATORS, SIGNS, Module, Unit

_WITHOUT_EFFECT = re.compile(
    r"(abc|builtins|contextlib|dataclasses|enum|functools|typing\w*|attrs?|warnings\.warn"
    r"|pytest\w*|unittest|mock|hypothesis|parameterized|absl\.testing|flaky"
    r"|triton|numba|jax\.(jit|custom_[jv][vj]p)"
    r"|torch\.(no_grad|inference_mode|compile|compiler\.disable|jit|(cuda\.)?amp))(\..*)?"
    r"|.*\.(\w*jit|kernel|once_differentiable|requires?_\w+(?<!_grad_)|skip\w*)"
)
"""To call these, or to decorate with them, changes only what they are given."""
_MARKS = re.compile(r"pytest\.mark\b|unittest\.skip|hypothesis\.(given|settings)$|triton\.")
_SETS_A_LIBRARY_UP = re.compile(r"\.((set|enable|disable)_\w+|\w+_profile)$")
_ONLY_REPORTS = re.compile(r"debug|info|warn(ing)?(_once)?|error|exception|[sg]etter|deleter")
_RUN_BY_A_CALL = ("__new__", "__init__", "__post_init__", "__call__")
_Units = list[tuple[str, Unit]]


class Effects:
    """Follows the calls of a statement through the project's functions."""

    def __init__(self, modules: Mapping[str, Module], names: Names) -> None:
        self._modules, self._names = modules, names
        self._known: dict[tuple[str, str, str], list[Global | None]] = {}
        self._callees: dict[tuple[str, str, str], _Units] = {}
        self._functions: defaultdict[tuple[str, str], list[Unit]] = defaultdict(list)
        self._classes: defaultdict[tuple[str, str], list[Unit]] = defaultdict(list)
        self._changing: set[str] = set()
        """The last names of the functions that change what they are given."""
        for path, module in modules.items():
            for unit in module.units:
                if unit.is_function:
                    self._functions[path, unit.label].append(unit)
                    if unit.changes_given:
                        self._changing.add(unit.label.rpartition(".")[2])
                    owner = unit.label.partition(".")[0]
                    self._classes.setdefault((path, owner), [])
                elif "^" in unit.calls or "&" in unit.calls:
                    for name in unit.binds.split():
                        self._classes[path, name].append(unit)

    def of(self, path: str, statement: Unit) -> Iterator[Global | None]:
        """Yield each global that a statement may change, and None if it may change anything."""
        key = path, statement.calls, statement.changes  # Most tests have the same decorators.
        if key not in self._known:
            callees = self._callees[key] = []
            self._known[key] = list(self._with_its_callees(path, statement, callees))
        return iter(self._known[key])

    def changed_by(self, path: str, unit: Unit) -> Iterator[Global | None]:
        """Like ``of``, for any unit, but without following its calls."""
        for chain in unit.changes.split():
            if chain == A_RESULT:
                yield None
                continue
            targets = self._names.resolve(path, chain.lstrip("?~"))
            if chain[0] == "~" and any(map(_is_a_module, targets)):  # As in torch.add(a, b).
                continue
            for target in targets:
                if not isinstance(target, Global):
                    if chain[0] != "?":
                        yield None
                elif target.name == EVERY_GLOBAL or not self._is_on_the_way(target, targets):
                    yield target

    def callees_of(self, path: str, statement: Unit) -> _Units:
        """Return the functions that a statement may call, as far as the source shows."""
        self.of(path, statement)
        return self._callees[path, statement.calls, statement.changes]

    def _with_its_callees(
        self, path: str, statement: Unit, found: _Units
    ) -> Iterator[Global | None]:
        waiting, seen = [(path, statement)], set[object]()
        while waiting:
            path, unit = waiting.pop()
            if (path, unit.digest) not in seen:
                seen.add((path, unit.digest))
                if unit.is_function:
                    found.append((path, unit))
                yield from self._of(path, unit, waiting)

    def _of(self, path: str, unit: Unit, callees: _Units) -> Iterator[Global | None]:
        """Yield what one unit may change, and add the functions that it calls to ``callees``."""
        yield from self.changed_by(path, unit)
        for chain in unit.calls.split():
            yield from self._of_call(path, chain, callees)
        if not unit.is_function and any(self._changes_given(path, x) for x in unit.calls.split()):
            loads = (each for each in unit.loads.split() if each[0] != "@")
            targets = (each for chain in loads for each in self._names.resolve(path, chain))
            yield from (x for x in targets if isinstance(x, Global) and self._is_data(x))

    def _changes_given(self, path: str, call: str) -> bool:
        """Return whether a call is of a function of the project's that may change an argument."""
        if call[0] in SIGNS or call.rpartition(".")[2] not in self._changing:
            return False
        return all(isinstance(each, Global) for each in self._names.resolve(path, call))

    def _is_data(self, target: Global) -> bool:
        return self._is_a_value(target._replace(rest=()))

    def _of_call(self, path: str, chain: str, callees: _Units) -> Iterator[Global | None]:
        sign = chain[0] if chain[0] in SIGNS else ""
        last = chain.rpartition(".")[2]
        is_command = sign == "!" and not _ONLY_REPORTS.fullmatch(last) and last not in MUTATORS
        for target in self._names.resolve(path, chain.removeprefix(sign)):
            if not isinstance(target, Global):
                if is_command and not _is_without_effect(target):
                    yield None
            elif functions := list(self._called(target, sign, set())):
                callees += functions
                if target.rest:  # A class method may change its class.
                    yield target
            elif is_command and self._is_a_value(target) and not self._is_a_mark(target):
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
        # Not by the whole target, which grows without end in `class A(A.B)`.
        if (path, target.name, sign) in seen:
            return
        seen.add((path, target.name, sign))
        for statement in self._classes.get((path, target.name), ()):
            for call in statement.calls.split():
                if call[0] == "^":
                    chain, how = ".".join([call[1:], *target.rest]), sign
                elif call[0] == "&" and sign == "^":  # A metaclass makes each subclass too.
                    chain, how = call[1:], ""
                else:
                    continue
                for each in self._names.resolve(path, chain):
                    if isinstance(each, Global):
                        yield from self._called(each, how, seen)

    def _is_on_the_way(self, step: Global, targets: set[Target]) -> bool:
        """Return whether a chain only passes through a global, as through ``lib`` in ``lib.X``."""
        is_the_object = self._names.is_defined(*step[:2]) and step.name != "__all__"
        return bool(step.rest) and len(targets) > 1 and not is_the_object

    def _is_a_mark(self, target: Global) -> bool:
        """Return whether a global is only a name for a decorator that has no effect."""
        units = self._modules[target.path].units
        chains = [unit.made_by for unit in units if target.name in unit.binds.split()]
        for chain in chains:
            found = self._names.resolve(target.path, chain) if chain else ()
            names = [each for each in found if isinstance(each, str)]
            if not names or not all(map(_MARKS.match, names)):
                return False
        return True

    def _is_a_value(self, target: Global) -> bool:
        """Return whether a global is the project's own, and neither a function nor a class."""
        is_defined = (target.path, target.name) in self._classes and not target.rest
        return (
            target.name not in (EVERY_GLOBAL, "__all__")
            and not is_defined
            and self._names.is_defined(target.path, target.name)
        )


def _is_without_effect(name: str) -> bool:
    return bool(_WITHOUT_EFFECT.fullmatch(name)) and not _SETS_A_LIBRARY_UP.search(name)


def _is_a_module(target: Target) -> bool:
    return target.name == EVERY_GLOBAL if isinstance(target, Global) else "." not in target
