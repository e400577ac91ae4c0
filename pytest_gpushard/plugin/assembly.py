"""Register the features that this process needs.

Without xdist one process does it all. With it, workers collect and run the tests, and the
controller keeps the books.
"""

import pytest

from pytest_gpushard.plugin.attempts import AttemptObserver
from pytest_gpushard.plugin.ledger import Ledger
from pytest_gpushard.plugin.link import ControllerLink, WorkerLink
from pytest_gpushard.plugin.receipt import ReceiptKeeper
from pytest_gpushard.plugin.run import Run
from pytest_gpushard.plugin.sharding import PlanGuard, Sharding
from pytest_gpushard.plugin.switch import as_usage_error, mark_as_outer_run
from pytest_gpushard.plugin.terminal import Terminal
from pytest_gpushard.settings import Settings

_LISTING_OPTIONS = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
)


def assemble(config: pytest.Config, settings: Settings) -> None:
    if config.option.help or config.option.markers or config.getoption("cacheshow", None):
        return
    run = Run(config, settings)
    with as_usage_error():
        features = _in_worker(run) if run.is_worker else _in_main_process(run)
    for feature in features:
        config.pluginmanager.register(feature, f"gpushard-{type(feature).__name__}")


def _in_worker(run: Run) -> list[object]:
    return [WorkerLink(run), *_where_tests_run(run)]


def _in_main_process(run: Run) -> list[object]:
    config = run.config
    mark_as_outer_run(config)
    features: list[object] = [Terminal(run), PlanGuard(run)]
    if not any(config.getoption(name, False) for name in _LISTING_OPTIONS):
        features += [Ledger(run), ReceiptKeeper(run)]
    return features + ([ControllerLink(run)] if run.is_distributed else _where_tests_run(run))


def _where_tests_run(run: Run) -> list[object]:
    return [Sharding(run), AttemptObserver(run)]
