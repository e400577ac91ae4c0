"""Keep the progress letters of unittest's subtests out of a test's captured output."""

from collections.abc import Generator

import pytest

from pytest_gpushard import compat
from pytest_gpushard.runner.api import Feature, Run


class SubtestLetters(Feature):
    """Drops the letters that pytest prints while it is capturing, which no terminal shows.

    To suspend capturing instead would undo a redirection that the test itself has made.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @staticmethod
    def register_if_needed(run: Run, items: list[pytest.Item]) -> None:
        """Spare a suite without unittest the cost of a wrapper around every report."""
        is_captured = run.config.getoption("capture", "") == "fd"
        is_new = not run.config.pluginmanager.has_plugin("gpushard-SubtestLetters")
        if is_captured and is_new and any(hasattr(item, "addSubTest") for item in items):
            SubtestLetters(run).register(run.config)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        if not (hasattr(report, "context") and hasattr(self._run.item, "addSubTest")):
            return (yield)
        with compat.muted_terminal(self._run.config):
            return (yield)
