"""Where a project's tests are, found without starting pytest."""

import configparser
import glob
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.settings.table import read_toml
from pytest_gpushard.sources import read_text
from pytest_gpushard.spelling import FileKeys


@dataclass(frozen=True)
class Project:
    """What a command needs from pytest's configuration, read without starting pytest."""

    root: Path
    testpaths: list[str] = field(default_factory=list)
    addopts: list[str] = field(default_factory=list)
    python_files: list[str] = field(default_factory=list)


_WANTED_OPTIONS = ("testpaths", "addopts", "python_files")
_NOT_TESTS = (".*", "*.egg", "build", "dist", "node_modules", "venv", "site-packages")
_INI_SECTIONS = {"tox.ini": "pytest", "setup.cfg": "tool:pytest"}
_CONFIG_FILES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)


def find_project(cwd: Path) -> Project:
    """The rootdir that pytest would choose when started in ``cwd`` with no paths."""
    folders = (cwd, *cwd.parents)
    for folder in folders:
        for file in (folder / name for name in _CONFIG_FILES):
            if file.is_file() and (options := _options(file)) is not None:
                return Project(folder, *(_words(file, options, name) for name in _WANTED_OPTIONS))
    for name in ("pyproject.toml", "setup.py"):
        for folder in folders:
            if (folder / name).is_file():
                return Project(folder)
    return Project(cwd)


def find_test_files(root: Path, paths: Sequence[Path]) -> set[str]:
    """The files that pytest would probably collect, found without importing any."""
    project = find_project(root)
    patterns = project.python_files or ["test_*.py", "*_test.py"]
    named = [root / path for each in project.testpaths for path in glob.glob(each, root_dir=root)]
    tops = paths or named or [root]
    files = [top for top in tops if top.is_file()]
    for top in tops:
        for folder, folders, names in os.walk(top):
            folders[:] = [name for name in folders if not _matches(name, _NOT_TESTS)]
            files += (Path(folder, name) for name in names if _matches(name, patterns))
    return set(map(FileKeys(root).key, files))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _options(file: Path) -> dict[str, Any] | None:
    """pytest's options in a file, or None when the file is not meant for pytest."""
    if file.name == "pyproject.toml":
        options = _table(file, _table(file, read_toml(file), "tool"), "pytest")
        return _table(file, options, "ini_options") if "ini_options" in options else options or None
    if file.suffix == ".toml":
        return _table(file, read_toml(file), "pytest")
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(read_text(file))
    except configparser.Error:
        return None
    section = _INI_SECTIONS.get(file.name, "pytest")
    if parser.has_section(section):
        return dict(parser[section])
    return None if file.name in _INI_SECTIONS else {}


def _table(file: Path, parent: dict[str, Any], name: str) -> dict[str, Any]:
    table = parent.get(name, {})
    if not isinstance(table, dict):
        raise GpushardError(f"{file}: {name} is no table. Correct it there.")
    return table


def _words(file: Path, options: dict[str, Any], name: str) -> list[str]:
    value = options.get(name, [])
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise GpushardError(f"{file}: {name}: {str(error).lower()}. Correct it there.") from None
    if not isinstance(words, list) or not all(isinstance(w, str) and "\0" not in w for w in words):
        raise GpushardError(f"{file}: {name} must be text or a list of texts. Correct it there.")
    return words
