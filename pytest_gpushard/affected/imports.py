"""Find the modules that an edit has cut off. What they registered at import is then missing."""

from collections.abc import Iterable, Mapping

from pytest_gpushard.affected.names import Names
from pytest_gpushard.affected.spread import is_test_file
from pytest_gpushard.affected.units import Module


def no_longer_imported(old: Mapping[str, Module], new: Mapping[str, Module]) -> set[str]:
    """Return the files that statements imported, starting from pytest, and now do not."""
    before, after = _imports_of(old), _imports_of(new)
    imported = {each for path, files in before.items() for each in files - {path}}
    starts = [x for x in new if x not in imported or is_test_file(x) or x.endswith("conftest.py")]
    starts = [x for x in starts if not (x in old and old[x].is_lazy)]
    return _reached(before, starts) - _reached(after, starts)


def _imports_of(modules: Mapping[str, Module]) -> dict[str, set[str]]:
    names = Names(modules)
    found = {}
    for path, module in modules.items():
        chains = {x for unit in module.units if not unit.is_function for x in unit.loads.split()}
        found[path] = {file for x in chains if x[0] == "@" for file in names.imported_by(x[1:])}
    return found


def _reached(imports: Mapping[str, set[str]], starts: Iterable[str]) -> set[str]:
    reached, waiting = set(), list(starts)
    for path in waiting:
        if path not in reached:
            reached.add(path)
            waiting += imports.get(path, ())
    return reached
