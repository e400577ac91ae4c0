"""Write file paths and pytest's arguments as test keys do, the same on every machine."""

import importlib.util
import os
from collections.abc import Iterable, Sequence
from os.path import join, sep
from pathlib import Path

from pytest_gpushard.keys import join_key, normalize_key, split_key
from pytest_gpushard.model import Filters, Selection

PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
"""The names of the folders into which packages are installed."""


def is_own(path: str | Path, root: str | Path) -> bool:
    """Return whether an absolute path lies under ``root``, and not in an environment there.

    It also runs within tests, whose mocks do not reach what was imported by name.
    """
    inner, top = join(path, ""), join(root, "")
    return inner.startswith(top) and PACKAGE_FOLDERS.isdisjoint(inner[len(top) :].split(sep))


class FileKeys:
    """Translates between files on this machine and the file part of keys."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._keys: dict[Path, str] = {}
        self._bases = {root}

    def key(self, path: Path) -> str:
        """Return the path relative to rootdir or, for a file outside it, to its package."""
        if (key := self._keys.get(path)) is None:
            base = self._root if path.is_relative_to(self._root) else self._base_outside(path)
            self._bases.add(base)
            key = self._keys[path] = Path(os.path.relpath(path, base)).as_posix()
        return key

    def exists(self, file: str) -> bool:
        """Return whether a key's file is under rootdir or in a package that ``key`` has seen."""
        return any(os.path.exists(os.path.join(base, file)) for base in self._bases)

    def _base_outside(self, path: Path) -> Path:
        # Test folders within a package often lack __init__.py, so gaps are allowed.
        packages = [each for each in (path, *path.parents) if (each / "__init__.py").is_file()]
        return packages[-1].parent if packages else self._root


def select(
    keys: FileKeys,
    cwd: Path,
    arguments: Sequence[str],
    *,
    pyargs: bool = False,
    ignore: Iterable[str] = (),
    ignore_globs: Iterable[str] = (),
    keyword: str = "",
    markexpr: str = "",
    deselect: Iterable[str] = (),
) -> Selection:
    """Return pytest's arguments in a form that is the same on every machine."""

    def spell(path: str) -> str:
        return keys.key(Path(os.path.abspath(cwd / path)))

    def ordered(values: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(values)))

    targets = []
    for argument in arguments:
        path, name = split_key(argument)
        module = module_path(path) if pyargs else None
        targets.append((spell(module or path), name))
    node_ids = ordered(join_key(file, name) for file, name in targets if name)
    return Selection(
        paths=ordered(file for file, _ in targets),
        ignore=ordered(map(spell, ignore)),
        ignore_globs=ordered(map(spell, ignore_globs)),
        filters=Filters(keyword.strip(), markexpr.strip(), ordered(deselect), node_ids),
    )


def module_path(dotted: str) -> str | None:
    """Return the path of a module, without importing it or its parents."""
    top, *rest = dotted.split(".")
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if not spec.submodule_search_locations:
        return None if rest else spec.origin
    places = (os.path.join(folder, *rest) for folder in spec.submodule_search_locations)
    for place in places:
        for candidate in (place, place + ".py"):
            if os.path.exists(candidate):
                return candidate
    return None


def key_from_argument(test: str, root: Path) -> str:
    """Return the key of a test, which may be named from the working folder, as for pytest."""
    file, name = split_key(normalize_key(test))
    if os.path.isfile(file):
        file = FileKeys(root).key(Path(os.path.abspath(file)))
    return join_key(file, name)
