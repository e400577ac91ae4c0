"""Decide whether this run uses the plugin, and with which settings.

The answer may be no, so this module imports the rest of the plugin only once it is yes.
"""

import os
from typing import Any, NamedTuple

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.table import find_table

OUTER_RUN = "GPUSHARD_OUTER_RUN"
"""Set during a run. It lists the variables that a pytest started by a test must not obey."""


class _Loaded(NamedTuple):
    """Settings, with the inputs that they were loaded from."""

    flags: dict[str, Any]
    environ: dict[str, str]
    settings: Settings


_LOADED = pytest.StashKey[_Loaded]()


def early_settings(config: pytest.Config) -> Settings | None:
    """Return the settings before any conftest is loaded, or None if they have a fault.

    The fault is reported later, once it is certain that no conftest declares ``--shard``.
    """
    try:
        return _settings_from(config, config.known_args_namespace)
    except GpushardError:
        return None


def settings_if_used(config: pytest.Config) -> Settings | None:
    """Return the run's settings, or None if nothing turns the plugin on."""
    if "gpushard_config" in getattr(config, "workerinput", {}):
        from pytest_gpushard.runner.api import WorkerConfig

        worker = WorkerConfig.of(config)
        assert worker
        return worker.settings
    if hasattr(config, "workerinput"):  # The controller runs without the plugin.
        return None
    try:
        return _settings_from(config, config.option)
    except GpushardError as error:
        raise pytest.UsageError(f"gpushard: {error}") from None


def _settings_from(config: pytest.Config, options: object) -> Settings | None:
    """Load the settings. A second call does so only if a conftest has changed their inputs."""
    declared = Settings.declared()
    flags = {name: getattr(options, setting.dest) for name, setting in declared.items()}
    flags = {name: value for name, value in flags.items() if value is not None}
    environ, root, cwd = dict(os.environ), config.rootpath, config.invocation_params.dir
    if OUTER_RUN in environ:
        switched_on = _drop_inherited(config, flags, environ)
    else:
        switched_on = vars(options)["gpushard"] or find_table(config.rootpath) is not None
    if not (switched_on or flags or any(environ.get(s.variable) for s in declared.values())):
        return None
    loaded = config.stash.get(_LOADED, None)
    if loaded and (loaded.flags, loaded.environ) == (flags, environ):
        return loaded.settings
    from pytest_gpushard.settings.loader import load_settings
    from pytest_gpushard.support.ci_env import is_ci

    settings = load_settings(
        root, cwd, flags, environ, is_shard=flags.get("replay", "off") == "off"
    )
    if settings.replay:
        from pytest_gpushard.rerun.plugin import recorded_flags

        settings = load_settings(root, cwd, flags | recorded_flags(config, settings), environ)
    is_local = not (settings.shard or is_ci(environ))
    if is_local and isinstance(settings.store, str):
        # It has no other shard to agree with, and a developer should not wait for the network.
        settings.values = {**settings.values, "store": None}
    config.stash[_LOADED] = _Loaded(flags, environ, settings)
    return settings


def mark_as_outer_run(config: pytest.Config) -> None:
    """Keep a pytest that one of the tests starts from obeying the settings of this run."""
    patch = pytest.MonkeyPatch()
    # A failing test may print its environment, and this variable may hold a password.
    patch.delenv(Settings.declared()["queue"].variable, raising=False)
    variables = (setting.variable for setting in Settings.declared().values())
    inherited = [_entry(name, os.environ[name]) for name in variables if name in os.environ]
    patch.setenv(OUTER_RUN, "\n".join([str(os.getpid()), *inherited]))
    config.add_cleanup(patch.undo)


def _drop_inherited(config: pytest.Config, flags: dict[str, Any], environ: dict[str, str]) -> bool:
    """Remove the settings that a nested run has inherited. Return whether it has ``--gpushard``."""
    inherited = environ[OUTER_RUN].split("\n")
    for name in [name for name, value in environ.items() if _entry(name, value) in inherited]:
        del environ[name]
    typed = {str(each).partition("=")[0] for each in config.invocation_params.args}
    for name in [name for name in flags if not typed & {f"--gpushard-{name}", f"--{name}"}]:
        del flags[name]
    return "--gpushard" in typed


def _entry(name: str, value: str) -> str:
    return f"{name}={value!a}"
