"""Find the modules that an edit may cut off. What they registered at import is then missing."""

from collections.abc import Callable, Collection, Iterable, Mapping

from pytest_gpushard.affected.names import Names
from pytest_gpushard.affected.spread import is_found_by_pytest, is_test_file
from pytest_gpushard.affected.units import Module, Unit


def no_longer_imported(old: Mapping[str, Module], new: Mapping[str, Module]) -> set[str]:
    """Return the files that statements imported, starting from pytest, and now do not."""
    before, after = (_imports_of(each, Names(each), _is_statement) for each in (old, new))
    starts = [x for x in _starts(new, before) if not (x in old and old[x].is_lazy)]
    return _reached(before, starts) - _reached(after, starts)


def optional_modules(modules: Mapping[str, Module], tests: Collection[str]) -> dict[str, set[str]]:
    """Return the files whose import may fail unnoticed, each with those of them that it imports.

    An error in any other module fails the collection. ``tests`` are the files that gave tests,
    since another may have been skipped before it came to its imports.
    """
    names = Names(modules)
    anyhow = _imports_of(modules, names, lambda unit: True)
    plainly = _imports_of(modules, names, lambda x: _is_statement(x) and not x.is_conditional)
    starts = [x for x in _starts(modules, anyhow) if _is_loaded_by_pytest(x, modules[x], tests)]
    optional = modules.keys() - _reached(plainly, [*starts, *tests])
    optional.update(path for path, each in modules.items() if each.is_lazy)
    return {path: anyhow[path] & optional for path in optional}


def _is_loaded_by_pytest(path: str, module: Module, tests: Collection[str]) -> bool:
    """Return whether a file is a plugin, or else lies on the way to some tests."""
    folder, slash, name = path.rpartition("/")
    if name in ("conftest.py", "__init__.py"):
        return folder.endswith("..") or any(each.startswith(folder + slash) for each in tests)
    is_plugin = any(x.is_fixture or x.binds.startswith("pytest_") for x in module.units)
    return is_plugin and not is_test_file(path)


def _starts(files: Iterable[str], imports: Mapping[str, set[str]]) -> list[str]:
    """Return the files that pytest imports, or something that we cannot see."""
    imported = {each for path, others in imports.items() for each in others - {path}}
    return [x for x in files if x not in imported or is_found_by_pytest(x)]


def _is_statement(unit: Unit) -> bool:
    return not unit.is_function


def _imports_of(
    modules: Mapping[str, Module], names: Names, counts: Callable[[Unit], bool]
) -> dict[str, set[str]]:
    found = {}
    for path, module in modules.items():
        chains = {x for unit in filter(counts, module.units) for x in unit.loads.split()}
        found[path] = {file for x in chains if x[0] == "@" for file in names.imported_by(x[1:])}
    return found


def _reached(imports: Mapping[str, set[str]], starts: Iterable[str]) -> set[str]:
    reached, waiting = set(), list(starts)
    for path in waiting:
        if path not in reached:
            reached.add(path)
            waiting += imports.get(path, ())
    return reached
