"""A flag for each setting."""

from typing import Any

import pytest

from pytest_gpushard.settings import Settings


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpushard", "sharding and GPU testing (gpushard)")
    group.addoption(
        "--gpushard",
        action="store_true",
        # Stated, so that pytest 8 too has it among the options before they are parsed.
        default=False,
        help="Turn the plugin on without sharding. Each setting below also does, and can be "
        "given as GPUSHARD_NAME or under [tool.gpushard] in pyproject.toml.",
    )
    for setting in Settings.declared().values():
        shape: dict[str, Any] = {"action": "store_true"}
        if not setting.is_switch:
            shape = {
                "action": "append" if setting.repeatable else "store",
                "metavar": setting.metavar,
            }
        group.addoption(setting.flag, default=None, help=setting.help.replace("%", "%%"), **shape)
