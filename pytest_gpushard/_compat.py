"""Every use of pytest's and xdist's private API. ``tests/test_compat.py`` names what has moved."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest


def has_option(parser: pytest.Parser, flag: str) -> bool:
    groups = [*parser._groups, parser._anonymous]
    return any(flag in option.names() for group in groups for option in group.options)


def rootdir_for(config: pytest.Config, paths: Sequence[str]) -> Path:
    """The rootdir that pytest would have chosen for these path arguments."""
    from _pytest.config.findpaths import determine_setup

    known = config.known_args_namespace
    arguments: dict[str, Any] = {
        "inifile": known.inifilename,
        "override_ini": known.override_ini,
        "args": paths,
        "rootdir_cmd_arg": known.rootdir or None,
        "invocation_dir": config.invocation_params.dir,
    }
    accepted = inspect.signature(determine_setup).parameters
    return determine_setup(**{name: arguments[name] for name in accepted})[0]


def collect_in_full_under_last_failed(config: pytest.Config) -> None:
    """Make ``--lf`` choose after collection only, as it does with explicit paths."""
    if config.pluginmanager.has_plugin("lfplugin-collwrapper"):
        config.pluginmanager.unregister(name="lfplugin-collwrapper")


def controller_inbox(config: pytest.Config) -> Callable[[Callable[[], None]], None]:
    """A way for any thread to have xdist's main loop call a function, in turn with its events."""
    session: Any = config.pluginmanager.get_plugin("dsession")
    session.worker_gpushard = lambda call: call()
    return lambda call: session.queue.put(("gpushard", {"call": call}))
