"""Tell libraries from the project's own code, and remember which to preload in the next run."""

import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from types import FunctionType, ModuleType
from typing import NamedTuple

import pytest

from pytest_gpushard.errors import GpushardError, NewerVersionError
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import (
    read_stored,
    read_text,
    write_text,
)
from pytest_gpushard.support.paths import is_own
from pytest_gpushard.timings import load_table

_VERSION = 1


def package_of(module: str) -> str:
    """Return the top-level package of a module's dotted name."""
    return module.partition(".")[0]


def is_standard(module: str) -> bool:
    """Return whether a module belongs to Python itself."""
    return package_of(module) in sys.stdlib_module_names


def namespace_of(module: object) -> dict[str, object]:
    """Return a module's variables. Any ordinary attribute access would load a lazy module."""
    try:
        namespace: dict[str, object] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def file_of(module: object) -> str:
    """Return the file that a module was loaded from, or ""."""
    file = namespace_of(module).get("__file__")
    return file if isinstance(file, str) else ""


def home_of(value: object) -> str:
    """Return the name of a module, or of the module that defines a value or its class."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(namespace_of(value).get("__name__"))
    return str(getattr(value if issubclass(kind, type | FunctionType) else kind, "__module__", ""))


class Project:
    """The code under the rootdir, packages installed from there, and those of ``--pyargs``."""

    def __init__(self, root: Path, tested: Iterable[str] = ()) -> None:
        self._root = root
        self._tested = {package_of(argument.partition("::")[0]) for argument in tested}

    @staticmethod
    def of(config: pytest.Config) -> "Project":
        """Return the project that a pytest run is about."""
        known = config.known_args_namespace
        tested = known.file_or_dir or config.getini("testpaths")
        return Project(config.rootpath, tested if known.pyargs else ())

    def owns(self, module: str) -> bool:
        """Return whether a loaded module is the project's own."""
        is_inside = is_own(file_of(sys.modules.get(module)), self._root)
        return is_inside or package_of(module) in self._tested | self._installed

    @cached_property
    def _installed(self) -> set[str]:
        """The packages from ``pip install .``, or from a wheel of the project, as tox builds."""
        root, packages = self._root.as_uri(), set[str]()
        wheels = (f"{root}/dist/", f"{root}/.tox/")
        for distribution in distributions():
            with suppress(ValueError, LookupError, TypeError):
                url = json.loads(distribution.read_text("direct_url.json") or "")["url"]
                if url == root or url.startswith(wheels):
                    packages.update(package_of(file.parts[0]) for file in distribution.files or ())
        return packages


class _Memory(NamedTuple):
    libraries: tuple[str, ...] = ()


class _Stored(NamedTuple):
    configs: Mapping[str, _Memory]


def recall(settings: Settings) -> tuple[str, ...] | None:
    """Return what this checkout's last run found, or else what the timings say, or else None."""
    with suppress(GpushardError, KeyError):
        return _read(_path(settings))[settings.config].libraries
    with suppress(GpushardError):  # The plan reads the timings too, and reports their faults.
        table = load_table(settings, lambda message: None).table
        if table.preload or table.files:
            return table.preload
    return None


def remember(settings: Settings, libraries: Iterable[str]) -> None:
    """Keep what this run found. A damaged file is replaced, and a newer one is left alone."""
    path, configs, memory = _path(settings), {}, _Memory(tuple(libraries))
    try:
        configs = dict(_read(path))
    except NewerVersionError:
        return
    except GpushardError:
        pass
    if memory.libraries != recall(settings):
        configs[settings.config] = memory
        stored = {name: each._asdict() for name, each in configs.items()}
        with suppress(GpushardError):  # The receipt is in the same folder, and has the warning.
            write_text(path, json.dumps({"version": _VERSION, "configs": stored}, indent=2) + "\n")


def _path(settings: Settings) -> Path:
    return settings.state_dir / "preload.json"


def _read(path: Path) -> Mapping[str, _Memory]:
    return read_stored(_Stored, read_text(path), path, _VERSION, "Delete it.").configs
