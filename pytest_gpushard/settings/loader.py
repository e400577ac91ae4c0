"""Load the settings from flags, environment variables and the ``[tool.gpushard]`` table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.kinds import suggestion
from pytest_gpushard.settings.table import find_table
from pytest_gpushard.support.ci_env import detect_shard, implied_settings


class _Given(NamedTuple):
    """A value before parsing, with where it came from and the folder that its paths start from."""

    value: Any
    origin: str
    base: Path


_Layer = dict[str, _Given]


def load_settings(
    root: Path,
    cwd: Path,
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    *,
    is_shard: bool = True,
) -> Settings:
    """Return the settings in force.

    Flags override variables, which override the config's table, which overrides the main table.
    ``flags`` holds the given values by setting name. Relative paths start from ``cwd``, except that
    those in a table start from its file. ``shard = "auto"`` is resolved only if ``is_shard`` is
    true.
    """
    declared = Settings.declared()
    outer = {
        name: _Given(environ[setting.variable], setting.variable, cwd)
        for name, setting in declared.items()
        if environ.get(setting.variable)
    }
    outer |= {name: _Given(value, declared[name].flag, cwd) for name, value in flags.items()}
    table, configs = _table_layers(root)

    auto = "shard" in (table | outer) and _parse("shard", (table | outer)["shard"]) == "auto"
    # Other tools' variables, such as PyTorch's, imply settings. Ours override them.
    implied = implied_settings(environ, auto_shard=auto and is_shard)
    outer = {name: _Given(*implied[name], cwd) for name in implied} | outer
    chosen = (table | outer).get("config")
    config = _parse("config", chosen) if chosen else "default"
    given = table | configs.get(config, {}) | outer
    # A CI template can name a store in this way, and not override the project's own.
    if fallback := environ.get("GPUSHARD_DEFAULT_STORE"):
        given.setdefault("store", _Given(fallback, "GPUSHARD_DEFAULT_STORE", cwd))

    values = {name: _parse(name, each) for name, each in given.items()}
    origins = {name: each.origin for name, each in given.items()}
    if is_shard and values.get("shard") == "auto":
        value, origins["shard"] = detect_shard(environ)
        values["shard"] = _parse("shard", _Given(value, origins["shard"], cwd))
    settings = Settings(root, values, origins, tuple(configs))
    settings.needs_agreement = not is_shard or values.get("shard", (1, 1))[1] > 1
    return settings


def _table_layers(root: Path) -> tuple[_Layer, dict[str, _Layer]]:
    """Return the values in the main table, and those in each config's table."""
    found = find_table(root)
    if found is None:
        return {}, {}
    file, table = found
    configs = table.pop("configs", {})
    if not isinstance(configs, dict) or not all(isinstance(t, dict) for t in configs.values()):
        raise GpushardError(f"{file}: write each config as [tool.gpushard.configs.NAME].")
    return _layer(file, "tool.gpushard", table), {
        name: _layer(file, f"tool.gpushard.configs.{name}", each) for name, each in configs.items()
    }


def _layer(file: Path, title: str, table: Mapping[str, Any]) -> _Layer:
    layer = {}
    for key, value in table.items():
        name = key.replace("_", "-")
        if name not in Settings.declared():
            hint = suggestion(name, [*Settings.declared(), "configs"])
            hint = hint or "`pytest --help` lists the settings."
            raise GpushardError(f"{file}: [{title}] has an unknown key {key!r}. {hint}")
        layer[name] = _Given(value, f"[{title}] in {file}", file.parent)
        # A mistake in one config should show up in every job, not only in its own.
        _parse(name, layer[name])
    return layer


def _parse(name: str, given: _Given) -> Any:
    try:
        return Settings.declared()[name].parse(given.value, given.base)
    except ValueError as error:
        # In a URL that cannot be parsed, any part may be the password.
        shown = "URL" if name == "queue" else repr(given.value)
        message = f"{name} {shown} (from {given.origin}) {error}"
        raise GpushardError(message if message.endswith("?") else f"{message}.") from None
