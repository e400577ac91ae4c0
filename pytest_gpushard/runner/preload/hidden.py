"""Keep each preloaded module out of ``sys.modules`` until the forked worker imports it.

So a suite sees no library that it has not asked for, and we learn the moment at which a new worker
would have imported each.
"""

import random
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from types import ModuleType

from pytest_gpushard.runner.preload.environment import change_variables
from pytest_gpushard.runner.preload.project import file_of, home_of, package_of
from pytest_gpushard.runner.preload.recorder import Library, Warned


class HiddenModules:
    """Hides the modules of these libraries, and brings them back as a fresh import would."""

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
