"""Follow changes through the project's code, to all that may behave differently now.

A test's trace has the functions that it ran, so the body of a function does not concern the code
that merely names it. There are three exceptions, where calls are missing from a test's trace:

- A statement has called the function as its module was imported.
- A compiler has read the function, as Triton does.
- A cache has kept the result of an earlier call.

There we follow every call that the source shows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache

from pytest_gpushard.affected.effects import Effects
from pytest_gpushard.affected.names import Global, Names
from pytest_gpushard.affected.syntax import compiles_at_once
from pytest_gpushard.affected.units import (
    A_MODULE,
    A_VALUE,
    ANY_DOCSTRING,
    ANY_MODULE,
    EVERY_GLOBAL,
    Module,
    Unit,
)

Node = tuple[str, str]
"""A file with a unit's digest, or with one of the words below."""
Reasons = dict[Node, str]
"""For each node that is affected, the change that has reached it."""

_ANY_STATEMENT = "*"
_ANY_BINDING = ".*"
"""Each global of a module depends on this, which a star import or ``globals()`` changes."""
_FAILS = "!"
"""The import of a module may now end in an error, which does not stop the collection."""
ANYTHING: Node = ("", ANY_MODULE)
DOCSTRINGS: Node = ("", ANY_DOCSTRING)
_SETS_PYTEST_UP = ("pytest_", "collect_ignore")


def whole(path: str) -> Node:
    """Return the node that each statement of a module affects."""
    return path, _ANY_STATEMENT


def binding(path: str, name: str) -> Node:
    """Return the node of a global's value."""
    return path, f".{name}"


def failing(path: str) -> Node:
    """Return the node that each import of a module depends on."""
    return path, _FAILS


def unbound(path: str, name: str) -> Node:
    """Return the node which says that a module may now lack a global."""
    return path, f"-{name}"


def _is_any_node(node: Node) -> bool:
    return True


def _is_in_a_file(node: Node) -> bool:
    return node != ANYTHING


class Spread:
    """Finds all that some changes affect. ``modules`` hold both the old and the new units."""

    def __init__(
        self,
        modules: Mapping[str, Module],
        changes: Reasons,
        reads: Reasons,
        optional: Callable[[], Mapping[str, set[str]]] = dict,
    ) -> None:
        """``reads`` are the units that have read a changed file or variable, for any caller.

        ``optional`` gives the result of ``optional_modules``, which few changes need.
        """
        self.names = Names(modules)
        self.everything = ""
        """Why every test is affected, if that is so."""
        self.plainly: Reasons = {}
        """What has changed for whoever runs or reads it."""
        self.deeply: Reasons = {}
        """What may lead to a change, if it makes all the calls that its source shows."""
        self.early: Reasons = {}
        """The same, through only the functions that have run outside tests."""
        self.importers: list[Unit] = []
        """The units that may now come to imports which they have passed over."""
        self._modules, self._optional = modules, cache(optional)
        self._effects = Effects(modules, self.names)
        self._units: dict[Node, Unit] = {}
        self._users: defaultdict[Node, list[Node]] = defaultdict(list)
        self._callers: defaultdict[Node, list[Node]] = defaultdict(list)
        self._takers: defaultdict[str, list[tuple[Node, int]]] = defaultdict(list)
        self._callers_through = cache(self._find_callers_through)
        self._unlinked = set(modules)
        self._dependents: defaultdict[str, list[str]] = defaultdict(list)
        """For each file, those that use it. They are linked only once a change has reached it."""
        if changes or reads:
            self._index()
            self._spread(changes, reads)

    def may_reach(self, path: str) -> bool:
        """Return False if no change has come near a file."""
        return path not in self._unlinked

    def with_uses(self, path: str) -> Module:
        """Return a module with what its chains lead to, so that a later run need not look."""
        module = self._modules[path]
        chains = {chain for unit in module.units for chain in unit.loads.split()}
        attributes = {chain: self._attributes_in(path, chain) for chain in chains}
        chains.update(f"={target}" for each in module.imports.values() for target in each)
        uses = {file for chain in chains for file, _ in self.nodes_of(path, chain)}

        def with_methods(unit: Unit) -> Unit:
            names = set(unit.methods.split()).union(
                *map(attributes.__getitem__, unit.loads.split())
            )
            return unit._replace(methods=" ".join(sorted(names)))

        units = tuple(map(with_methods, module.units))
        return module._replace(units=units, uses=tuple(sorted(uses)))

    def _index(self) -> None:
        for path, module in self._modules.items():
            for file in module.uses or ():
                self._dependents[file].append(path)
            for unit in module.units:
                self._units.setdefault(node := (path, unit.digest), unit)
                for name in unit.methods.split():
                    self._takers[name].append((node, int(unit.occasions, 16)))
        unknown = [path for path, module in self._modules.items() if module.uses is None]
        # Any module may have tried to import one that is new.
        has_new = any(x.is_lazy and not x.digest for x in self._modules.values())
        for path in self._modules if has_new else unknown:
            self._link(path)

    def _users_of(self, node: Node) -> list[Node]:
        for path in (node[0], *self._dependents.pop(node[0], ())):
            if path in self._unlinked:
                self._link(path)
        return self._users.get(node, [])

    def nodes_of(self, path: str, chain: str) -> Iterator[Node]:
        """Yield what the value of a chain in a module depends on."""
        if chain == ANY_DOCSTRING:
            yield DOCSTRINGS
        elif chain.startswith(ANY_MODULE):
            yield from (ANYTHING, whole(path))
        elif chain.startswith("-"):
            yield from self._nodes_of_emptied(path, chain[1:])
        elif chain.startswith("@"):
            yield from map(failing, self.names.imported_by(chain[1:]))
            yield from self._nodes_of_needed(path, f"={chain[1:]}")
        elif chain.startswith("?"):
            yield from self._nodes_of_needed(path, chain[1:])
        else:
            for target in self.names.resolve(path, chain):
                if isinstance(target, Global):
                    yield from self._nodes_of_global(target)

    def _nodes_of_needed(self, path: str, chain: str) -> Iterator[Node]:
        """Yield what decides whether a chain exists."""
        for target in self.names.resolve(path, chain):
            if isinstance(target, Global) and target.name in ("__all__", "__getattr__"):
                yield _binding_of(target)
            elif isinstance(target, Global) and target.name != EVERY_GLOBAL:
                yield from (unbound(target.path, x) for x in (target.name, EVERY_GLOBAL))

    def _nodes_of_emptied(self, path: str, name: str) -> Iterable[Node]:
        """Return what ``name.clear()`` depends on. For a plain container, that is not its items."""
        targets = [x for x in self.names.resolve(path, name) if isinstance(x, Global)]
        statements = [
            (target.path, unit)
            for target in targets
            for unit in self._modules[target.path].units
            if {target.name, EVERY_GLOBAL} & set(unit.binds.split())
        ]
        is_a_module = any(target.name == EVERY_GLOBAL for target in targets)
        if is_a_module or any(self._may_have_own_methods(*each) for each in statements):
            return self.nodes_of(path, f"{name}.clear")
        return [(file, unit.digest) for file, unit in statements]

    def _may_have_own_methods(self, path: str, statement: Unit) -> bool:
        """Return whether a statement defines a class, or takes its value from the project's."""
        chains = [x for x in statement.loads.split() if x[0] not in "@?"]
        targets = (each for chain in chains for each in self.names.resolve(path, chain))
        return any(isinstance(x, Global) and self.names.is_defined(*x[:2]) for x in targets) or any(
            unit.within == statement.digest for unit in self._modules[path].units
        )

    def _nodes_of_global(self, target: Global) -> Iterator[Node]:
        if target.name == EVERY_GLOBAL:
            yield whole(target.path)
            return
        yield _binding_of(target)
        yield target.path, _ANY_BINDING

    def _link(self, path: str) -> None:
        self._unlinked.remove(path)
        module, users, callers = self._modules[path], self._users, self._callers
        statements = {unit.digest: unit for unit in module.units if not unit.is_function}
        if not is_test_file(path):
            users[whole(path)].append(ANYTHING)
        for target in {target for each in module.imports.values() for target in each}:
            for node in self.nodes_of(path, f"={target}"):
                users[node].append(whole(path))
        sources: dict[str, list[Node]] = {}
        for unit in module.units:
            node = path, unit.digest
            for chain in unit.loads.split():
                if chain not in sources:
                    sources[chain] = list(self.nodes_of(path, chain))
                for source in sources[chain]:
                    users[source].append(node)
            if unit.within:
                users[path, unit.within].append(node)
            if unit.is_conditional:
                users[node] += (unbound(path, name) for name in unit.binds.split())
            if not unit.is_function:
                users[node] += [whole(path), *(binding(path, name) for name in unit.binds.split())]
                continue
            names = statements[unit.within].binds.split()
            callers[node] += [whole(path), *(binding(path, name) for name in names)]

    def _attributes_in(self, path: str, chain: str) -> set[str]:
        """Return the attributes that a chain takes of the project's own values."""
        targets = self.names.resolve(path, chain) if "." in chain and chain[0] != "@" else ()
        own = (x for x in targets if isinstance(x, Global) and self.names.is_defined(*x[:2]))
        return {name for each in own for name in each.rest}

    def _callers_of(self, node: Node) -> Iterator[Node]:
        """Yield the names of a function, and what has run beside it and takes such an attribute."""
        if (unit := self._units.get(node)) is None:
            return
        statement = self._units[node[0], unit.within] if unit.is_function else unit
        for table in filter(None, self._effects.of(node[0], statement)):
            yield from self._callers_through(_binding_of(table))
        if unit.is_function:
            yield from self._callers[node]
            occasions, name = int(unit.occasions, 16), unit.label.rpartition(".")[2]
            yield from (taker for taker, its in self._takers.get(name, ()) if its & occasions)

    def _find_callers_through(self, table: Node) -> list[Node]:
        """Return the nearest code that may call what a registry holds, past any mere look-ups."""
        found, waiting, seen = [], [table], set()
        for node in waiting:
            if node in seen or node[1] == _ANY_STATEMENT:
                continue
            seen.add(node)
            unit = self._units.get(node)
            if unit and A_VALUE in unit.calls.split():
                found.append(node)
            elif not unit or table not in map(_binding_of, self._filled_by(node[0], unit)):
                waiting += (*self._users_of(node), *self._callers.get(node, ()))
        return found

    def _filled_by(self, path: str, unit: Unit) -> Iterator[Global]:
        return filter(None, self._effects.changed_by(path, unit))

    def _spread(self, changes: Reasons, reads: Reasons) -> None:
        """Spread in all three ways by turns, since each can give the others more to spread.

        What only holds a changed body, or may read any module, comes last. It decides no import.
        """
        found = {node: reason for node, reason in changes.items() if node != DOCSTRINGS}
        hidden: Reasons = {}
        is_last = False
        while (found or reads) and not self.everything:
            passes = _is_any_node if is_last else _is_in_a_file
            plainly = self._flood(self.plainly, found, follows_calls=False, passes=passes)
            start = plainly | reads
            deeply = self._flood(self.deeply, start, follows_calls=True, passes=self._is_named)
            early = self._flood(self.early, start, follows_calls=True, passes=self._is_early)
            more = [
                *self._by_effects(plainly),
                *self._by_failures(plainly, hidden if is_last else {}),
                *self._by_decisions({} if is_last else plainly, changes),
                *self._by_imports(early),
            ]
            hidden.update(self._by_hidden(deeply))
            for node in (x for x in plainly if x == whole(x[0]) and not is_test_file(x[0])):
                hidden.setdefault(ANYTHING, plainly[node])
            is_last = is_last or all(node in self.plainly for node, _ in more)
            more += hidden.items() if is_last else ()
            found, reads = {node: why for node, why in more if node not in self.plainly}, {}
        # Every wrapper copies docstrings, so they count only for what reads them itself.
        self._flood(self.plainly, changes, follows_calls=False)

    def _flood(
        self,
        reached: Reasons,
        start: Reasons,
        *,
        follows_calls: bool,
        passes: Callable[[Node], bool] = _is_any_node,
    ) -> Reasons:
        """Add to ``reached`` all that depends on ``start``, and return what is new."""
        new: Reasons = {}
        waiting = list(start.items())
        for node, reason in waiting:
            if node not in reached and passes(node):
                new[node] = reached[node] = reason
                waiting += ((each, reason) for each in self._users_of(node))
                if follows_calls:
                    waiting += ((each, reason) for each in self._callers_of(node))
        return new

    def _is_named(self, node: Node) -> bool:
        """Code that looks modules up by name is taken to call only the functions that it names."""
        return node != ANYTHING or node in self.plainly

    def _is_early(self, node: Node) -> bool:
        if unit := self._units.get(node):
            return not unit.is_function or unit.ran_early
        return self._is_named(node)

    def _among(self, reasons: Reasons) -> Iterator[tuple[str, Unit, str]]:
        for node, reason in reasons.items():
            if unit := self._units.get(node):
                yield node[0], unit, reason

    def _by_effects(self, plainly: Reasons) -> Iterator[tuple[Node, str]]:
        """Yield what the affected statements change, besides their own names."""
        for path, unit, reason in self._among(plainly):
            if unit.is_function:
                continue
            if _sets_pytest_up(path, unit.binds.split()):
                self._affect_everything(reason, f"pytest itself uses {unit.label} in {path}")
            for target in self._effects.of(path, unit):
                if target is None:
                    self._affect_everything(reason, f"{unit.label} in {path} may have any effect")
                    return
                yield _binding_of(target), reason

    def _by_failures(self, plainly: Reasons, hidden: Reasons) -> Iterator[tuple[Node, str]]:
        """Yield what is missing if a statement now raises an error that does not stop pytest.

        To define a function cannot fail through its ``hidden`` body, unless its compiler is
        unknown or begins at once.
        """
        unknown = {
            (path, unit.within)
            for path, unit, _ in self._among(self.deeply)
            if unit.hides == "itself-if-idle"
        }
        only_defined = hidden.keys() - unknown
        files = {
            path: reason
            for path, unit, reason in self._among(plainly)
            if not unit.is_function
            and ((path, unit.digest) not in only_defined or compiles_at_once(unit.calls))
        }
        for path, reason in files.items():
            if self._modules[path].is_lazy or (not is_test_file(path) and path in self._optional()):
                yield from ((node, reason) for node in self._missing_without(path))

    def _missing_without(self, path: str) -> Iterator[Node]:
        """Yield what is missing if an optional module is not imported to its end."""
        yield failing(path)
        files = [path]
        for file in files:
            statements = [x for x in self._modules[file].units if not x.is_function]
            if self._modules[file].is_lazy:  # A test that uses its names has to import it.
                filled = (x for each in statements for x in self._effects.of(file, each))
                yield from map(_binding_of, filter(None, filled))
            else:
                yield failing(file)
                yield from ((file, each.digest) for each in statements)
            files += sorted(self._optional().get(file, set()).difference(files))

    def _by_decisions(self, plainly: Reasons, changes: Reasons) -> Iterator[tuple[Node, str]]:
        """Yield what is missing if early code now comes to other imports than before."""
        for path, unit, reason in self._deciding(plainly, changes):
            names = [each[1:] for each in unit.loads.split() if each[0] == "@"]
            files = {each for name in names for each in self.names.imported_by(name)}
            # Code that was seen to import only libraries is taken to do so again.
            if A_MODULE in unit.calls.split() and (files or not names):
                self._affect_everything(reason, f"{unit.label} in {path} may import any module")
            if names:
                self.importers.append(unit)
            if files and (unit.is_conditional or (unit.is_function and unit.ran_early)):
                for file in sorted(files & self._optional().keys()):
                    yield from ((node, reason) for node in self._missing_without(file))

    def _deciding(self, plainly: Reasons, changes: Reasons) -> Iterator[tuple[str, Unit, str]]:
        """Yield the affected statements with their callees, and the edited early functions."""
        for path, unit, reason in self._among(plainly):
            if unit.is_function:
                if unit.ran_early and (path, unit.digest) in changes:
                    yield path, unit, reason
                continue
            yield path, unit, reason
            if not is_test_file(path):  # A test's marks only ask what is there.
                yield from ((*each, reason) for each in self._effects.callees_of(path, unit))

    def _by_hidden(self, deeply: Reasons) -> Iterator[tuple[Node, str]]:
        """Yield what may hold or run the affected calls, out of a test's sight."""
        for path, unit, reason in self._among(deeply):
            if unit.hides == "itself" or (unit.hides == "itself-if-idle" and not unit.ran):
                yield (path, unit.within), reason
            elif unit.hides == "calls" or (unit.hides == "earlier-calls" and unit.ran_in_tests):
                yield (path, unit.digest), reason
            if unit.is_function and unit.ran_in_tests:  # A global keeps what a test has put there.
                for target in self._filled_by(path, unit):
                    yield _binding_of(target), reason

    def _by_imports(self, early: Reasons) -> Iterator[tuple[Node, str]]:
        """Yield the statements that may have called an affected function, and what that fills."""
        for path, unit, reason in self._among(early):
            if not unit.is_function:
                if any(each[0] != "^" for each in unit.calls.split()):
                    yield (path, unit.digest), reason
                continue
            # Its caller may be one that the source does not show.
            yield from ((_binding_of(each), reason) for each in self._filled_by(path, unit))
            if _sets_pytest_up(path, unit.label.split(".")[-1:]):
                self._affect_everything(reason, f"pytest itself runs {unit.label} in {path}")
            elif unit.label.rpartition(".")[2] == "pytest_generate_tests":
                yield (path, unit.within), reason

    def _affect_everything(self, change: str, consequence: str) -> None:
        self.everything = self.everything or f"{change}, and {consequence}"


def _binding_of(target: Global) -> Node:
    return binding(target.path, target.name)


def _sets_pytest_up(path: str, names: Iterable[str]) -> bool:
    """Return whether a name is a hook or the like. A test file's own concern only its tests."""
    names = [each for each in names if each.startswith(_SETS_PYTEST_UP)]
    return bool(names) and not (is_test_file(path) and names == ["pytest_generate_tests"])


def is_found_by_pytest(path: str) -> bool:
    """Return whether pytest may import a file for its name alone."""
    return is_test_file(path) or path.endswith("conftest.py")


def is_test_file(path: str) -> bool:
    """Return whether pytest collects a file by default."""
    name = path.rpartition("/")[2]
    return name.startswith(("test_", "test.", "tests.")) or name.endswith("_test.py")
