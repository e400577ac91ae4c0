"""Find what a test shares with its own next run and with later tests."""

import os
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from pytest_gpushard.compat.pytest import fixture_value


def shared_inputs(item: pytest.Item, wider: Iterable["pytest.FixtureDef[Any]"]) -> list[object]:
    """Return a test's parameters, its class, and the values of those fixtures that it may use."""
    values: list[object] = []
    if callspec := getattr(item, "callspec", None):
        values += callspec.params.values()
    if cls := getattr(item, "cls", None):
        values += cls.__mro__
    names = getattr(item, "fixturenames", ())
    # Through `request`, the test can ask for any fixture. Those that it names come first.
    for fixture in sorted(wider, key=lambda each: (each.argname not in names, each.argname)):
        if fixture.argname in names or "request" in names:
            values.append(fixture_value(fixture))
    return values


def own_modules(item: pytest.Item) -> list[ModuleType]:
    """Return a test's module, its conftests, and the modules beside it that they import."""
    modules = list(item.config.pluginmanager._getconftestmodules(item.path.parent))
    if module := getattr(item, "module", None):
        modules.insert(0, module)
    imported = [v for each in modules for v in vars(each).values() if type(v) is ModuleType]
    folder = str(item.path.parent)
    return modules + [
        m for m in imported if os.path.dirname(str(vars(m).get("__file__"))) == folder
    ]


def base_temp(config: pytest.Config) -> Path | None:
    """Return the folder of this process's ``tmp_path_factory``, without creating it."""
    factory: Any = getattr(config, "_tmp_path_factory", None)
    return factory._basetemp if factory else None
