"""Compare a record with the present checkout and machine, and decide which tests must run."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from pytest_gpushard.affected import ANY_NAME, CHILD, FILE, UNSEEN_CALLS, VARIABLE
from pytest_gpushard.affected.imports import no_longer_imported, optional_modules
from pytest_gpushard.affected.machine import Machine
from pytest_gpushard.affected.names import Global, names_for
from pytest_gpushard.affected.outline import outline
from pytest_gpushard.affected.record import Record
from pytest_gpushard.affected.spread import (
    ANYTHING,
    DOCSTRINGS,
    Reasons,
    Spread,
    binding,
    is_found_by_pytest,
    is_test_file,
    unbound,
    whole,
)
from pytest_gpushard.affected.tree import (
    is_build_script,
    is_native_source,
    is_prose,
    sets_the_job_up,
)
from pytest_gpushard.affected.units import Module, Unit
from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.model import EVERY_VARIABLE, Selection
from pytest_gpushard.receipts.inputs import differing, file_digests, package_folders
from pytest_gpushard.support.files import content_digest
from pytest_gpushard.support.gc_pause import collector_paused

_READ_BY_PYTEST = (
    *("pytestmark", "pytest_generate_tests", "setup_function", "teardown_function"),
    *("setup_module", "teardown_module", "setUpModule", "tearDownModule", "__test__"),
)
"""The globals of a test file that bear on all its tests."""
_NOT_PASSED = {
    "failed": "it failed in the recorded run",
    "error": "it had an error in the recorded run",
    "untraced": "the recorded run has no trace of it",
}
_NO_DATA = (is_prose, is_build_script, sets_the_job_up)
_NO_PASS = ("skipped", "xfailed", "xpassed")


class Choice:
    """Says of each test why it must run, or that it need not.

    Without ``machine``, only the checkout's files are compared, as on a machine with no GPU.
    ``selection`` says which files pytest collects now, if that may differ from the record.
    """

    def __init__(
        self,
        record: Record,
        root: Path,
        tree: Mapping[str, str],
        machine: Machine | None,
        selection: Selection | None = None,
    ) -> None:
        self.record = record
        self._selection = selection
        self._root, self._tree, self._machine = root, tree, machine
        self._changed_files = differing(record.tree, tree)
        self._modules = dict(record.modules)
        self._present: dict[str, Module] = {}
        """The present outline of each module that has changed."""
        self._changes: Reasons = {}
        self._edited: list[tuple[str, Unit, str]] = []
        """The units that have come or gone, each with its file and a text that says so."""
        self._unknown: dict[str, list[str]] = {}
        """By the name of its module, each file that the recorded run has not imported."""
        self._broken: list[str] = []
        self._named: dict[tuple[str, str], str] = {}
        with collector_paused():
            self._reads = self._changed_reads()
            self.everything = next(self._widest_changes(), "")
            """Why every test must run, if that is so."""
            if not self.everything:
                self._compare_modules()
                self._spread = self._spread_changes()
                self.everything = next(iter(self._broken), self._spread.everything)

    def reason(self, file: str, name: str) -> str:
        """Return why a test must run, or "" if it is unaffected."""
        record, key = self.record, join_key(file, name)
        if self.everything:
            return self.everything
        if (trace := record.tests.get(file, {}).get(name)) is None:
            outcome = record.others.get(key)
            return _NOT_PASSED.get(outcome, f"it was {outcome} then") if outcome else "it is new"
        if key in record.flaky:
            return "it has lately been flaky"
        return self._trace_reasons[trace] or self._by_name(file, name.split("[")[0].split("::")[0])

    def first_reason(self, file: str, scope: str) -> str:
        """Like ``reason``, for a whole file, class or function too."""
        prefixes = (f"{scope}[", f"{scope}::") if scope else ("",)
        others = (split_key(key) for key in self.record.others)
        known = [*self.record.tests.get(file, ()), *(x for path, x in others if path == file)]
        names = [each for each in known if each == scope or each.startswith(prefixes)] or [scope]
        return next(filter(None, (self.reason(file, each) for each in names)), "")

    def unaffected(self) -> dict[str, set[str]]:
        """Return the names of the tests that need not run, by file."""
        tests = {} if self.everything else self.record.tests
        found = {file: {x for x in tests[file] if not self.reason(file, x)} for file in tests}
        return {file: names for file, names in found.items() if names}

    @property
    def needs_a_job(self) -> bool:
        """Whether to start pytest at all. Only pytest can find new tests and errors in imports."""
        record = self.record
        has_doctests = any(ANY_NAME in reads for reads in record.reads.values())
        passed = sum(map(len, record.tests.values()))
        return bool(
            self.everything
            or self._edited
            or (self._changed_files and has_doctests)
            or any(
                not is_prose(each) and each not in record.modules for each in self._changed_files
            )
            or any(outcome not in _NO_PASS for outcome in record.others.values())
            or (self._reads.keys() - {CHILD} and record.others)
            or sum(map(len, self.unaffected().values())) < passed
        )

    # Files and variables

    def _can_see(self, path: str) -> bool:
        # A job that only plans may lack what the test job builds or downloads.
        return bool(self._machine) or path in self.record.tree or (self._root / path).exists()

    def _changed_reads(self) -> dict[str, str]:
        record = self.record
        now = file_digests(self._root, filter(self._can_see, record.files))
        changed = {FILE + x: f"{x} has changed" for x in now if now[x] != record.files[x]}
        come_or_gone = record.tree.keys() ^ self._tree.keys()
        for folder in (each for each in record.files if each.endswith("/") and each not in now):
            if any(each.startswith(folder.removeprefix("./")) for each in come_or_gone):
                changed[FILE + folder] = f"{folder} has changed"
        if self._machine:
            for name in differing(record.machine.variables, self._machine.variables):
                changed[VARIABLE + name] = f"the variable {name} has changed"
            if VARIABLE + EVERY_VARIABLE in changed:
                changed[VARIABLE + EVERY_VARIABLE] = "the environment, which it copies, has changed"
        return changed | {CHILD: "a child process may depend on anything"}

    def _widest_changes(self) -> Iterator[str]:
        """Yield each change that may bear on any test."""
        record = self.record
        if self._machine:
            yield from record.machine.differences(self._machine)
        yield from (self._reads[each] for each in record.everywhere if each in self._reads)
        for path in self._changed_files:
            if is_native_source(path) or (is_build_script(path) and self._has_native_code):
                yield f"{path} has changed, and we cannot follow what is built from it"
            elif path.endswith(".py"):
                if path not in record.modules and (package := self._installed_copy(path)):
                    yield f"{path} has changed, and the tests use an installed copy of {package}"
            elif path not in record.files and not any(kind(path) for kind in _NO_DATA):
                yield f"{path} has changed, and native code may read it unseen"

    @cached_property
    def _has_native_code(self) -> bool:
        return any(map(is_native_source, self._tree))

    def _installed_copy(self, path: str) -> str:
        """Return the name under which a file's package is also installed, or ""."""
        folder, top = Path(path).parent, Path(path).name
        while (self._root / folder / "__init__.py").exists() and folder.name:
            folder, top = folder.parent, folder.name
        if is_test_file(top) or top == "conftest.py":  # Many packages ship such files by mistake.
            return ""
        sites = (Path(each) for each in package_folders())
        is_installed = any((x / top).exists() for x in sites if x.name.endswith("-packages"))
        return top if is_installed else ""

    # Code

    def _compare_modules(self) -> None:
        for path, old in self.record.modules.items():
            if self._can_see(path) and (digest := content_digest(self._root / path)) != old.digest:
                self._compare(path, old, digest)
        # pytest imports a new test file or conftest, and new code may import any other file.
        unknown = {x for x in self._tree if x.endswith(".py") and x not in self._modules}
        for path in sorted(unknown.intersection(self._changed_files)):
            if is_found_by_pytest(path):
                self._compare(path, None, "")
        has_changes = self._changed_files or self._edited or self._reads.keys() - {CHILD}
        for path in unknown if has_changes else ():
            for name in names_for(path, self._tree):
                self._unknown.setdefault(name, []).append(path)
        self._add_looked_for()
        self._add_imported_by([unit for _, unit, _ in self._edited])
        self._add_dropped()

    def _spread_changes(self) -> Spread:
        """Spread the changes, and again if they may lead old code to import further files."""
        while True:
            spread = Spread(self._modules, *self._start_of_spread(), self._optional)
            known = len(self._modules)
            self._add_imported_by(spread.importers)
            if spread.everything or len(self._modules) == known:
                return spread

    def _add_dropped(self) -> None:
        """Count as gone the statements of the modules that are no longer imported at the start."""
        if not any("@" in unit.loads for _, unit, _ in self._edited):
            return
        old = self.record.modules
        for path in sorted(no_longer_imported(old, {**old, **self._present})):
            statements = (unit for unit in old[path].units if not unit.is_function)
            self._edited += ((path, x, f"{path} is no longer imported") for x in statements)

    def _add_looked_for(self) -> None:
        """Add the new files that old code has tried to import."""
        added, unknown = self._tree.keys() - self.record.tree.keys(), self._unknown
        old = (unit for each in self.record.modules.values() for unit in each.units)
        for path in {x for unit in (old if added else ()) for x in _imports(unit, unknown)} & added:
            if path not in self._modules:
                self._compare(path, None, "")
            # So whatever imports it is affected.
            self._modules[path] = self._modules[path]._replace(is_lazy=True)
            self._changes[whole(path)] = f"{path} is new"

    def _add_imported_by(self, units: Sequence[Unit]) -> None:
        """Count as new the unknown files that some units import, and those that these do."""
        waiting = list(units)
        for unit in waiting:
            for path in _imports(unit, self._unknown):
                if path not in self._modules:
                    self._compare(path, None, "")
                    waiting += self._modules[path].units

    def _compare(self, path: str, old: Module | None, digest: str) -> None:
        """Note the units that have come or gone, and keep both kinds in the module."""
        new = Module(digest, ())
        try:
            if old is None or digest:
                new, _ = outline((self._root / path).read_bytes(), path, digest)
        except (OSError, ValueError):
            self._broken.append(f"{path} cannot be read as Python")
        self._present[path] = new._replace(names=old.names if old else ())
        old = old or Module("", (), docstrings=new.docstrings)
        earlier = {unit.label: unit for unit in old.units if unit.is_function}
        known = {unit.digest for unit in old.units}
        fresh = [
            _like(unit, earlier.get(unit.label, unit))
            for unit in new.units
            if unit.digest not in known
        ]
        imports = {x: (*old.imports.get(x, ()), *new.imports.get(x, ())) for x in new.imports}
        self._modules[path] = old._replace(
            units=(*old.units, *fresh), imports={**old.imports, **imports}, uses=None
        )
        kept = known.intersection(unit.digest for unit in new.units)
        for unit in _differing_units(old.units, new.units):
            self._edited.append((path, unit, f"{unit.label} in {path} has changed"))
            # In a cycle of imports, a name that has moved may come too late.
            for name in unit.binds.split() if unit.digest in kept else ():
                self._changes[unbound(path, name)] = f"{name} in {path} has moved"
        before, after = ({x for unit in m.units for x in unit.binds.split()} for m in (old, new))
        for name in before - after:
            self._changes[unbound(path, name)] = f"{name} in {path} is gone"
            if "__all__" in after:  # It may still list the name, which fails a star import.
                self._changes[binding(path, "__all__")] = f"{name} in {path} is gone"
        for name in after - before:  # An import that has failed for it may now go on.
            self._changes[unbound(path, name)] = f"{name} in {path} is new"
        if old.docstrings != new.docstrings:
            self._changes[DOCSTRINGS] = f"a docstring in {path} has changed"

    def _optional(self) -> dict[str, set[str]]:
        now = {
            x: new._replace(is_lazy=self._modules[x].is_lazy) for x, new in self._present.items()
        }
        # A present outline lacks what was imported by name.
        before = self._optional_in_record
        after = optional_modules({**self._modules, **now}, self._test_files)
        return {x: before.get(x, set()) | after.get(x, set()) for x in before.keys() | after.keys()}

    @cached_property
    def _optional_in_record(self) -> dict[str, set[str]]:
        return optional_modules(self.record.modules, self._test_files)

    @cached_property
    def _test_files(self) -> set[str]:
        """The recorded files with tests that pytest still collects."""
        files = self.record.modules.keys() - self._plugins
        return set(filter(self._selection.covers, files)) if self._selection else files

    def _start_of_spread(self) -> tuple[Reasons, Reasons]:
        changes = {(path, unit.digest): text for path, unit, text in self._edited} | self._changes
        reads: Reasons = {}
        for path, module in self.record.modules.items():
            for unit in module.units:
                for read in filter(self._reads.__contains__, unit.reads):
                    (reads if unit.is_function else changes)[path, unit.digest] = self._reads[read]
        return changes, reads

    # Tests

    @cached_property
    def _trace_reasons(self) -> list[str]:
        plain = dict(self._affected_parts(self._spread.plainly))
        compiled = set(self._parts_that_hide_calls())
        deep = dict(self._affected_parts(self._spread.deeply)) if compiled else {}
        found = []
        for trace in self.record.traces:
            numbers = trace.split()
            reasons = plain if compiled.isdisjoint(numbers) else deep
            found.append(next(filter(None, map(reasons.get, numbers)), ""))
        return found

    def _parts_that_hide_calls(self) -> Iterator[str]:
        record = self.record
        yield from (number for number, reads in record.reads.items() if UNSEEN_CALLS in reads)
        for path, parts in record.code.items():
            units = enumerate(record.modules[path].units)
            if hiding := {str(at) for at, unit in units if unit.hides_given}:
                yield from (x for x, places in parts.items() if hiding.intersection(places.split()))

    def _affected_parts(self, reasons: Reasons) -> Iterator[tuple[str, str]]:
        """Yield the number of each of the record's lists that a change has reached, and why."""
        changed = {**self._reads, ANY_NAME: reasons.get(ANYTHING, "")}
        for number, reads in self.record.reads.items():
            if reason := next(filter(None, map(changed.get, reads)), ""):
                yield number, reason
        for path in {path for path, _ in reasons} & self.record.code.keys():
            by_place = {"-1": reasons.get(whole(path), "")}
            for at, unit in enumerate(self.record.modules[path].units):
                if reason := reasons.get((path, unit.digest), ""):
                    is_own = reason.startswith(f"{unit.label} in {path} ")
                    by_place[str(at)] = reason + f", which {unit.label} depends on" * (not is_own)
            for number, places in self.record.code[path].items():
                if reason := next(filter(None, map(by_place.get, places.split())), ""):
                    yield number, reason

    def _by_name(self, file: str, top: str) -> str:
        """Return what has changed of the things that pytest finds for a test by their names."""
        spread = self._spread
        if file not in self._modules or not spread.may_reach(file):
            return self._by_fixture(file)
        if (file, top) not in self._named:
            # A test that no statement binds has been generated.
            own = top if spread.names.is_bound(file, top) else "*"
            nodes = (x for name in (own, *_READ_BY_PYTEST) for x in spread.nodes_of(file, name))
            reason = next(filter(None, map(spread.plainly.get, nodes)), "")
            self._named[file, top] = reason or self._by_fixture(file)
        return self._named[file, top]

    def _by_fixture(self, file: str) -> str:
        return next((text for scope, text in self._fixture_scopes if file.startswith(scope)), "")

    @cached_property
    def _fixture_scopes(self) -> list[tuple[str, str]]:
        """Where a fixture has come or gone, which may override another or be used by itself."""
        scopes = []
        for path, unit, text in self._edited:
            if not unit.is_function and (unit.is_fixture or self._imports_fixture(path, unit)):
                folder, _, name = path.rpartition("/")
                is_conftest = name == "conftest.py" and not folder.startswith("..")
                if path in self.record.tests or (is_test_file(path) and path not in self._plugins):
                    scopes.append((path, text))
                else:
                    scopes.append((f"{folder}/" if folder and is_conftest else "", text))
        return scopes

    @cached_property
    def _plugins(self) -> set[str]:
        """The recorded modules without tests. Any of them may have been loaded as a plugin."""
        with_tests = {key.partition("::")[0] for key in self.record.others}
        return self.record.modules.keys() - self.record.tests.keys() - with_tests

    def _imports_fixture(self, path: str, unit: Unit) -> bool:
        targets = (f"={chain[1:]}" for chain in unit.loads.split() if chain[0] == "@")
        for target in (each for x in targets for each in self._spread.names.resolve(path, x)):
            if isinstance(target, Global) and (target.name != "*" or "*" in unit.binds):
                for each in self._modules[target.path].units:
                    if each.is_fixture and target.name in ("*", *each.binds.split()):
                        return True
        return False


def _like(unit: Unit, earlier: Unit) -> Unit:
    """Return an edited function with what the recorded run has shown of it."""
    was_plain = unit.hides == "itself-if-idle" and not earlier.hides
    return unit._replace(ran=earlier.ran, hides="" if was_plain else unit.hides)


def _differing_units(old: Sequence[Unit], new: Sequence[Unit]) -> Iterator[Unit]:
    """Yield the units that only one version has, and the statements that have moved."""
    functions = [{x.digest: x for x in units if x.is_function} for units in (old, new)]
    for own, other in (functions, functions[::-1]):
        yield from (unit for digest, unit in own.items() if digest not in other)
    before, after = ([x for x in units if not x.is_function] for units in (old, new))
    first, second = ([each.digest for each in statements] for statements in (before, after))
    for step, *ends in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        if step != "equal":
            yield from (*before[ends[0] : ends[1]], *after[ends[2] : ends[3]])


def _imports(unit: Unit, files: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield those of some files, given by their modules' names, that a unit imports."""
    for chain in unit.loads.split() if "@" in unit.loads else ():
        parts = chain[1:].split(".") if chain[0] == "@" else []
        for end in range(1, len(parts) + 1):
            yield from files.get(".".join(parts[:end]), ())
