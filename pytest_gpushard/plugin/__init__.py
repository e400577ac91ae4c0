"""The pytest plugin's entry point.

Every pytest run imports this module, so it loads nothing more unless the plugin is mentioned.
"""

import os
from argparse import Namespace
from collections.abc import Generator

import pytest

from pytest_gpushard.plugin import hooks
from pytest_gpushard.plugin.fixtures import (
    START_NOTE,
    fresh_kernel_cache,
    gpu_benchmark,
    gpu_problem,
)
from pytest_gpushard.pyproject import table_candidates

__all__ = ["fresh_kernel_cache", "gpu_benchmark", "gpu_problem"]

_MARKERS = (
    "serial: run the test alone, after the parallel ones (gpushard).",
    "gpus(n): give the test n GPUs of its own, or skip it where there are fewer (gpushard).",
    "gpu_regression: run the test last and alone, under any clock lock (gpushard).",
    "gpu_problems(*kernel_types): give gpu_problem only these kinds of problem (gpushard).",
    "no_leak_check: exempt the test from mem-leak-check (gpushard).",
)


class _WithUndeclaredOptions(Namespace):
    """Lets ``config.getoption("--gpushard-mode")`` answer in a run that declared no such option."""

    def __getattr__(self, name: str) -> bool | None:
        if name.startswith(("gpushard", "--gpushard")):
            from pytest_gpushard.settings import Settings

            flag = "--" + name.lstrip("-").replace("_", "-")
            if flag == "--gpushard":
                return False
            if any(flag == setting.flag for setting in Settings.declared().values()):
                return None
        raise AttributeError(name)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    """Declare our options, but only where one may be wanted, since that takes milliseconds."""
    config = pluginmanager.get_plugin("pytestconfig")
    if config is None or _is_mentioned(config):
        from pytest_gpushard.plugin.options import add_options

        add_options(parser)
    else:
        config.option.__class__ = _WithUndeclaredOptions


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    if "gpushard" not in vars(early_config.option):  # pytest_addoption saw no mention of us.
        return (yield)
    if role := os.environ.pop("GPUSHARD_NEW_WORKER", None):
        from pytest_gpushard.plugin.preparation import prepare_worker

        prepare_worker(early_config, learns=role == "learning")
    from pytest_gpushard.plugin.options import reading_arguments
    from pytest_gpushard.plugin.startup import early_settings

    with reading_arguments(early_config, parser, args):
        if settings := early_settings(early_config):
            from pytest_gpushard.plugin.preparation import prepare

            prepare(early_config, args, settings)
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # Outermost, to see how pytest finally ends.
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    if "gpushard" not in vars(config.option):
        return (yield)
    from pytest_gpushard.plugin.ending import watch_ending

    return (yield from watch_ending(config))


@pytest.hookimpl(tryfirst=True)  # Before xdist's hook, which reads the paths that we may set.
def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if "gpushard" not in vars(config.option):
        return
    from pytest_gpushard.plugin.startup import settings_if_used

    if settings := settings_if_used(config):
        from pytest_gpushard.plugin.features import load_features

        load_features(config, settings)
    elif START_NOTE in config.stash:  # A conftest has claimed --shard.
        config.stash[START_NOTE].undo()


def _is_mentioned(config: pytest.Config) -> bool:
    """Return whether the arguments, the environment or pyproject.toml may turn the plugin on."""
    try:
        words = [*map(str, config.invocation_params.args), *config.getini("addopts")]
    except ValueError:  # We were loaded before the ini file was read.
        return True
    words += os.environ.get("PYTEST_ADDOPTS", "").split()
    return (
        any("shard" in word or word.startswith(("-h", "--help", "@")) for word in words)
        or any(name.startswith(("GPUSHARD_", "_ARGCOMPLETE")) for name in os.environ)
        or any(table_candidates(config.rootpath))
    )
