"""The pytest plugin's entry point.

Every pytest run imports this module, so it only declares options and sees whether any is used.
"""

from collections.abc import Generator

import pytest

from pytest_gpushard.plugin import hooks
from pytest_gpushard.plugin.fixtures import fresh_kernel_cache, gpu_benchmark, gpu_problem
from pytest_gpushard.plugin.switch import may_be_used, settings_if_used
from pytest_gpushard.settings import Settings

__all__ = ["fresh_kernel_cache", "gpu_benchmark", "gpu_problem"]

_MARKERS = (
    "serial: run the test alone, after the parallel ones (gpushard).",
    "gpus(n): run the test alone with n GPUs, or skip it where there are fewer (gpushard).",
    "gpu_regression: run the test last and alone, under any clock lock (gpushard).",
    "gpu_problems(*kernel_types): give gpu_problem only these kinds of problem (gpushard).",
    "no_leak_check: exempt the test from mem-leak-check (gpushard).",
)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpushard", "sharding and GPU testing (gpushard)")
    group.addoption(
        "--gpushard",
        action="store_true",
        help="Turn the plugin on without sharding. Each setting below also does, and can be "
        "given as GPUSHARD_NAME or under [tool.gpushard] in pyproject.toml.",
    )
    for setting in Settings.declared().values():
        shape = (
            {"action": "store_true"}
            if setting.is_switch
            else {"action": "append" if setting.repeatable else "store", "metavar": setting.metavar}
        )
        group.addoption(setting.flag, default=None, help=setting.help.replace("%", "%%"), **shape)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    if not may_be_used(early_config, args):
        return (yield)
    from pytest_gpushard.plugin.arguments import reading_arguments
    from pytest_gpushard.plugin.early import prepare

    with reading_arguments(early_config, parser, args):
        prepare(early_config, args)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    settings = settings_if_used(config, config.option)
    if settings is not None:
        from pytest_gpushard.plugin.assembly import assemble

        assemble(config, settings)
