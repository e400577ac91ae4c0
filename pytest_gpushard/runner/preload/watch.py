"""Follow a forked worker's imports until its first test, and replace it if a preload is wrong.

A module suits a parent if the suite imports it while it is collected, and has not changed the
``Conditions`` by then. A conftest may have set a variable, for example::

    os.environ["OMP_NUM_THREADS"] = "1"
    import torch  # The parent's copy was imported without the variable.

A library cannot be imported twice in one process, so such a worker gives up. The same rule, applied
to the vouched modules that a worker imports by itself, tells what later workers can have preloaded.
"""

import os
import pickle
import random
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.importlib_bootstrap import surround_imports
from pytest_gpushard.known_libraries import SET_AS_CUDA_STARTS, SET_ON_FIRST_USE, VOUCHED
from pytest_gpushard.runner.preload.conditions import (
    Conditions,
    change_variables,
    noting_searches,
    treats_specially,
)
from pytest_gpushard.runner.preload.libraries import (
    Project,
    file_of,
    home_of,
    is_standard,
    package_of,
)
from pytest_gpushard.runner.preload.recorder import Library, Warned

LEFT_OUT = "gpushard_left_out"
"""The key in xdist's ``workeroutput`` of the module at which a worker stopped learning, and why."""


class HiddenModules:
    """Hides the modules of these libraries, and brings them back as a fresh import would.

    So a suite sees no library that it has not asked for, and we learn the moment at which a new
    worker would have imported each.
    """

    def __init__(self, libraries: Sequence[Library]) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._needs: dict[str, set[str]] = {}
        self._warnings: dict[str, list[Warned]] = {}
        self._detached: dict[str, list[tuple[dict[str, object], str, object]]] = defaultdict(list)
        # An earlier library may have loaded a later one, whose own record is then empty.
        for library in reversed(libraries):
            self._modules = library.modules | self._modules
            self._needs |= library.needs
            self._warnings |= library.warnings
            for patch in library.patches:
                patch.namespace[patch.name] = patch.before
        self.libraries = [library for library in libraries if library.name in self._modules]
        """Those that the worker has not imported yet."""
        self._order = {name: place for place, name in enumerate(self._modules)}
        for library in libraries:
            for namespace, size in library.sizes.values():
                self._detach(namespace, size)
        for name in self._modules:
            sys.modules.pop(name, None)

    def __contains__(self, name: str) -> bool:
        return name in self._modules

    def loaded_by(self, name: str) -> dict[str, ModuleType]:
        """Return the hidden modules that an import of this one loads."""
        found, waiting = {name}, [name]
        while waiting:
            for need in self._needs.get(waiting.pop(), set()) - found:
                found.add(need)
                if need in self._modules or need not in sys.modules:
                    waiting.append(need)
        if all(library.name in found for library in self.libraries):
            return dict(self._modules)  # Whatever the record lacks, nothing stays hidden for tests.
        names = sorted(filter(self.__contains__, found), key=self._order.__getitem__)
        return {each: self._modules[each] for each in names}

    def reveal(self, modules: Mapping[str, ModuleType]) -> None:
        """Bring modules back, and repeat what their import did. A warning may be an error."""
        for name in modules:
            for namespace, attribute, value in self._detached.pop(name, ()):
                namespace.setdefault(attribute, value)
        sys.modules.update(modules)  # From here on, other threads import them without waiting.
        for name in modules:
            del self._modules[name]
        for name in modules:
            for warned in self._warnings.get(name, ()):
                _warn_again(*warned)
        for library in [each for each in self.libraries if each.name in modules]:
            self.libraries.remove(library)
            for patch in library.patches:
                patch.namespace[patch.name] = patch.after
            _repeat_effects(library)

    def _detach(self, namespace: dict[str, object], size: int) -> None:
        """Take out the names that later imports gave a module, such as those of its submodules."""
        for attribute, value in list(islice(namespace.items(), size, None)):
            if (home := home_of(value)) in self._modules:
                self._detached[home].append((namespace, attribute, namespace.pop(attribute)))


def _repeat_effects(library: Library) -> None:
    change_variables(*library.variables)
    random.getrandbits(32 * library.draws)  # The suite may have seeded it.
    sys.path += [entry for entry in library.path if entry not in sys.path]
    for action, text, category, module, line in reversed(library.filters):
        text, module = getattr(text, "pattern", ""), getattr(module, "pattern", "")
        warnings.filterwarnings(action, text, category, module, line)
    for stream, target in zip(library.streams, (sys.stdout, sys.stderr), strict=True):
        stream.target = target
        if stream.printed:
            target.write(stream.printed)


def _warn_again(message: Warning, category: type[Warning], file: str, line: int) -> None:
    names = [name for name, module in sys.modules.copy().items() if file_of(module) == file]
    if names and package_of(names[0]) != package_of(__name__):
        warnings.warn_explicit(message, category, file, line, names[0])
    else:
        # It points at the importer, which is above reveal, two of the watch's and contextlib now.
        warnings.warn(message, stacklevel=6)


def _ignores_first_use(library: Library) -> bool:
    """Return whether an import is the same before and after the first use of another library."""
    return (
        library.name in VOUCHED
        and library.read.isdisjoint(SET_AS_CUDA_STARTS)
        and not any(x.name in SET_ON_FIRST_USE.get(x.module, ()) for x in library.patches)
    )


class _GivingUp(KeyboardInterrupt):
    """Ends a worker's pytest. Suites let it pass, and pytest runs its closing hooks."""


class Refusal(NamedTuple):
    """Why some modules must not be preloaded."""

    modules: Sequence[str]
    reason: str
    """What follows "because", such as "it starts CUDA"."""


class ImportWatch:
    """Is started as a worker is forked, and registered as a plugin once that runs pytest."""

    _current: ClassVar["ImportWatch | None"] = None

    def __init__(self, hidden: HiddenModules, project: Project, refusal_file: Path) -> None:
        self.suited: dict[str, float] = {}
        """The modules that suit a parent, each with the seconds that its import took here."""
        self.obstacle = ""
        """Why no further import of this worker suits a parent."""
        self.on_likely: Callable[[str], None] = lambda module: None
        """Is called as the import of a vouched module begins, if nothing speaks against it yet."""
        self._left_out = ""
        self.variables = {name for library in hidden.libraries for name in library.read}
        """Those that the parent's imports have read."""
        self._hidden = hidden
        self._project = project
        self._refusal_file = refusal_file
        packages = {*map(package_of, VOUCHED), *(package_of(x.name) for x in hidden.libraries)}
        allows_first_use = all(map(_ignores_first_use, hidden.libraries))
        self._conditions = Conditions(packages, allows_first_use=allows_first_use)
        self._checked_path = list(sys.path)
        self._earlier_packages: set[str] = set()
        self._is_leaving = self._is_starting = False
        self._learning: dict[str, float] | None = None
        self._owner = os.getpid(), threading.get_ident()
        self._connection = os.fstat(1)
        self._lock = threading.RLock()

    @classmethod
    def start(cls, watch: "ImportWatch") -> None:
        """Have a watch follow the imports of this process."""
        cls._current = watch
        surround_imports(watch.around_import)

    @classmethod
    def join(cls, config: pytest.Config) -> "ImportWatch | None":
        """Register this process's watch with its pytest, and return it. A new process has none."""
        watch, cls._current = cls._current, None
        if watch:
            config.pluginmanager.register(watch, "gpushard-ImportWatch")
        return watch

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Around the suite's own hooks.
    def pytest_sessionstart(self) -> Generator[None, Any, Any]:
        """Put off giving up, since pytest finishes no session that has not fully started."""
        self._is_starting = True
        try:
            return (yield)
        except Exception:  # An unfit module may have caused it.
            self._is_starting = False
            self._leave_if_unfit()
            raise
        finally:
            self._is_starting = False

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        # A submodule may add operators to its package, which no earlier file must get to see.
        if isinstance(collector, pytest.File):
            self._earlier_packages = set(map(package_of, self.suited))
            if any(package_of(x.name) in self._earlier_packages for x in self._hidden.libraries):
                self._give_up("the first test file to use its package does not import it")
        self._leave_if_unfit()
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Before xdist says that this worker is ready.
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        if self._left_out:
            getattr(session.config, "workeroutput", {})[LEFT_OUT] = self._left_out, self.obstacle
        self.obstacle = self.obstacle or "the suite has been collected"
        # pytest also finishes a collection that an error cut short, and the run then stops.
        if sys.exc_info()[1] is None:
            if self._hidden.libraries:
                self._give_up("the suite does not import it while it is collected")
            self._leave_if_unfit()
        self._conditions.names.modules.clear()
        return (yield)

    @contextmanager
    def around_import(self, name: str) -> Iterator[None]:
        """Bring a preloaded module back, or judge a vouched one that is imported afresh."""
        if name in self._hidden and name not in sys.modules:
            with self._lock:
                self._reveal(name)
            yield
        elif name in VOUCHED and name not in sys.modules and not self.obstacle:
            with self._judging(name):
                yield
        else:
            yield

    # Modules that the parent has imported

    def _reveal(self, name: str) -> None:
        modules = self._hidden.loaded_by(name)
        libraries = [library for library in self._hidden.libraries if library.name in modules]
        if change := self._objection(modules, is_thorough=bool(libraries)):
            self._give_up(f"the suite {change} before it imports it")
        path = list(sys.path)
        try:
            self._hidden.reveal(modules)
        except Warning as error:
            # A fresh import would stop half way, and fail again in the next test file.
            self._give_up(f"it gives a {type(error).__name__}, which the suite makes an error")
        self._conditions.names.note(modules)
        for library in libraries:
            self._conditions.names.note({patch.module for patch in library.patches})
            self.suited[library.name] = 0.0
        # NumPy has switches of its own, and may have been preloaded only as a part of torch.
        if libraries or not modules.keys().isdisjoint(VOUCHED):
            self._conditions.accept(path)

    def _objection(self, modules: Mapping[str, Any], *, is_thorough: bool) -> str:
        if replaced := modules.keys() & sys.modules.keys():
            return f"replaces {min(replaced)}"
        if sys.path != self._checked_path:
            self._checked_path = list(sys.path)
            sought = {name for library in self._hidden.libraries for name in library.sought}
            if change := self._conditions.change_of_path(sought, sys.path):
                return change
        change = self._conditions.change() or treats_specially(modules)
        return change or (self._conditions.patch() if is_thorough else "")

    def _give_up(self, reason: str) -> None:
        """Ask for a replacement, whose parent lacks the libraries that are still hidden."""
        if not self._refusal_file.exists():
            refusal = Refusal([library.name for library in self._hidden.libraries], reason)
            self._refusal_file.write_bytes(pickle.dumps(refusal))
        self._leave_if_unfit()

    def _leave_if_unfit(self) -> None:
        # A thread or a child process of the suite leaves this to the worker's next check.
        if self._is_leaving or self._is_starting or not self._is_owner():
            return
        if not self._refusal_file.exists():
            return
        self._is_leaving = True
        # The controller must hear nothing of how this pytest ends, so hang up first.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), self._connection):
                    os.dup2(nowhere, descriptor)
        raise _GivingUp

    def _is_owner(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._owner

    # Modules that this worker imports by itself

    @contextmanager
    def _judging(self, name: str) -> Iterator[None]:
        """Note whether a parent could have made this import.

        After one that it could not, nothing more is learned, since the others may need that one.
        """
        began = walltime.now()
        if not self._is_owner():
            self.obstacle = "another thread imports it"
        elif package_of(name) in self._earlier_packages:
            self.obstacle = "the first test file to use its package does not import it"
        elif self._learning is None:
            self._object_to(self._conditions.change() or self._conditions.patch())
        if self.obstacle:
            self._left_out = name
            yield
            return
        self.on_likely(name)
        if self._learning is not None:
            yield
            self._learning[name] = round(walltime.now() - began, 3)
        else:
            yield from self._judge_outermost(name)

    def _object_to(self, change: str) -> None:
        if change and not self.obstacle:
            self.obstacle = f"the suite {change} before it imports it"

    def _judge_outermost(self, name: str) -> Iterator[None]:
        began, known, path = walltime.now(), set(sys.modules), list(sys.path)
        learned = self._learning = {}
        try:
            with noting_searches() as sought:
                yield
        finally:
            self._learning = None
        learned[name] = round(walltime.now() - began, 3)
        modules = {
            each: module
            for each, module in sys.modules.copy().items()
            if each not in known and not is_standard(each)
        }
        if any(map(self._project.owns, sought & modules.keys())):
            self.obstacle = "it loads the project's own code"
        self._object_to(self._conditions.change_of_path(sought, path) or treats_specially(modules))
        if self.obstacle:
            self._left_out = name
        else:
            self._conditions.accept(path)
            self._conditions.names.note([*self._conditions.names.modules, *modules])
            self.suited |= learned
