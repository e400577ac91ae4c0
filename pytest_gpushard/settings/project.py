"""Read pytest's configuration without starting pytest: its rootdir, addopts and test files."""

import argparse
import configparser
import glob
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pytest_gpushard.compat.pytest import read_setup
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.table import read_toml
from pytest_gpushard.support.files import read_text
from pytest_gpushard.support.paths import FileKeys

_NOT_TESTS = (".*", "*.egg", "build", "dist", "node_modules", "venv", "site-packages")
_INI_SECTIONS = {"tox.ini": "pytest", "setup.cfg": "tool:pytest"}


@dataclass(frozen=True)
class Project:
    """The parts of pytest's configuration that the ``gpushard`` commands need."""

    root: Path
    testpaths: list[str]
    addopts: list[str]
    """The options from the configuration file, then those from ``PYTEST_ADDOPTS``."""
    python_files: list[str]

    @property
    def flags(self) -> dict[str, Any]:
        """Return the settings that ``addopts`` gives, by name."""
        parser = _parser()
        for name, setting in Settings.declared().items():
            for flag, shape in setting.arguments():
                parser.add_argument(flag, dest=name, **shape)
        given = vars(_parse(parser, self.addopts))
        return {name: value for name, value in given.items() if value is not None}


def find_project(cwd: Path, paths: Sequence[str] = ()) -> Project:
    """Return the project that pytest would find when started in ``cwd`` with these paths."""
    added = _words("the environment", "PYTEST_ADDOPTS", os.environ.get("PYTEST_ADDOPTS", ""))
    parser = _parser()
    parser.add_argument("-c", "--config-file")
    parser.add_argument("--rootdir")
    parser.add_argument("-o", "--override-ini", action="append")
    known = _parse(parser, added)
    root, file, options = read_setup(
        cwd, paths, known.config_file, known.rootdir, known.override_ini, _options
    )
    testpaths, addopts, python_files = (
        _words(file, name, options.get(name, []))
        for name in ("testpaths", "addopts", "python_files")
    )
    return Project(root, testpaths, addopts + added, python_files)


def find_test_files(root: Path, paths: Sequence[Path]) -> set[str]:
    """Return the files that pytest would probably collect, without importing any."""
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
    """Return pytest's options in a file of any encoding, or None if it is not for pytest."""
    if file.suffix == ".toml" and file.name.lstrip(".") != "pytest.toml":
        options = _table(file, _table(file, read_toml(file), "tool"), "pytest")
        if "ini_options" in options:
            return _table(file, options, "ini_options")
        return options or None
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
    # pytest.ini counts even when it is empty. tox.ini and setup.cfg need pytest's section.
    return None if file.name in _INI_SECTIONS else {}


def _table(file: Path, parent: dict[str, Any], name: str) -> dict[str, Any]:
    table = parent.get(name, {})
    if not isinstance(table, dict):
        raise GpushardError(f"{file}: {name} is no table. Correct it there.")
    return table


def _parser() -> argparse.ArgumentParser:
    return argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)


def _parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    try:
        return parser.parse_known_args(words)[0]
    except argparse.ArgumentError as error:
        raise GpushardError(f"{error}. Correct addopts or PYTEST_ADDOPTS.") from None


def _words(source: object, name: str, value: object) -> list[str]:
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise GpushardError(f"{source}: {name}: {str(error).lower()}. Correct it there.") from None
    if not isinstance(words, list) or not all(isinstance(w, str) and "\0" not in w for w in words):
        raise GpushardError(f"{source}: {name} must be text or a list of texts. Correct it there.")
    return words
