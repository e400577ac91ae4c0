"""Find entries that name no known test, and suggest the nearest one.

Nothing is imported or collected, since that can take minutes or need a GPU. The known tests are
those in the timings and those that a file's source defines. A generated test may be in neither,
so a finding is only a warning.
"""

import ast
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from pytest_gpushard.disabled.entries import ALL_DEVICE_TYPES, Entry, Matcher, Target, parse_target
from pytest_gpushard.keys import function_of, join_key
from pytest_gpushard.model import FileTimings

_MAX_SUGGESTIONS = 20
"""A suggestion can take a second in a large suite, and a wrong list needs one for every entry."""


def unknown_tests(
    entries: Sequence[Entry], root: Path, timings: Mapping[str, FileTimings]
) -> list[str]:
    """Return a warning for each entry whose test is in neither its file nor the timings."""
    targets = {entry: parse_target(entry.test) for entry in entries}
    known = {file: set(each.tests) for file, each in timings.items() if each.tests}
    for file in {target.path for target in targets.values() if target.path and target.function}:
        if (defined := _defined_in(root / file)) is not None:
            known.setdefault(file, set()).update(defined)
    matcher = Matcher(entries, ALL_DEVICE_TYPES)
    matched = {
        entry
        for file, names in known.items()
        for name in sorted(names)
        for entry in matcher.match(file, name)
    }
    bare_names = {_without_classes(name) for each in timings.values() for name in each.tests}
    found: list[str] = []
    for entry, target in targets.items():
        if entry in matched or not target.function:
            continue
        if target.path:
            if target.path not in known or not os.path.exists(root / target.path):
                continue
            where, names = f"{target.path} or the timings", known[target.path]
        else:
            if not bare_names or os.path.exists(root / entry.test):
                continue
            where, names = "the timings", bare_names
        cases = {name for name in names if name.startswith(f"{target.function}[")}
        if target.function in names and not cases and (target.parameters or target.pattern):
            continue  # Only the timings know parameters, and they lack this function.
        hint = _hint(target, names, cases) if len(found) < _MAX_SUGGESTIONS else ""
        found.append(
            f"{entry.place}: no test in {where} matches {entry.test!r}. "
            f"{hint or 'Correct or remove the entry.'}"
        )
    return found


def nearest_path(root: Path, path: str) -> str:
    """Return the existing path that is most like a missing one, or "" if none is close."""
    found = Path()
    for part in Path(path).parts:
        try:
            nearest = _nearest(part, os.listdir(root / found))
        except (OSError, ValueError):
            return ""
        if not nearest:
            return ""
        found /= nearest
    return found.as_posix()


def _hint(target: Target, names: set[str], cases: set[str]) -> str:
    """Return a "Did you mean" sentence, or "" if no known test is close."""
    if target.parameters and cases:
        nearest = _nearest(target.function + target.parameters, cases)
    else:
        functions = set(map(function_of, names))
        # Prefer a method of the same name: the entry probably just left out the class.
        methods = (each for each in functions if each.endswith(f"::{target.function}"))
        nearest = min(methods, default="") or _nearest(target.function, functions)
        if not nearest or nearest == target.function:
            return ""
        nearest += target.parameters
    if nearest and target.path:
        nearest = join_key(target.path, nearest)
    return f"Did you mean {nearest!r}?" if nearest else ""


def _nearest(word: str, others: Iterable[str]) -> str:
    return "".join(get_close_matches(word, others, n=1))


def _without_classes(name: str) -> str:
    function, bracket, parameters = name.partition("[")
    return function.rpartition("::")[2] + bracket + parameters


def _defined_in(file: Path) -> set[str] | None:
    """Return the names that a Python file defines, or None if it is no readable Python file."""
    if file.suffix != ".py":
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return set(_names(ast.parse(file.read_bytes()), {}))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def _names(scope: ast.AST, classes: dict[str, list[str]]) -> Iterator[str]:
    """Yield each name that a scope binds.

    ``classes`` collects the members of each class, so that its subclasses inherit them.
    """
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.alias():
                yield node.asname or node.name
            case ast.ClassDef(name=name):
                inherited = [
                    each for base in node.bases for each in classes.get(ast.unparse(base), ())
                ]
                classes[name] = [*inherited, *_names(node, classes)]
                yield name
                yield from (f"{name}::{member}" for member in classes[name])
            case _:
                yield from _names(node, classes)
