"""The hooks that a ``conftest.py`` or another plugin can implement."""

from __future__ import annotations

import pytest


@pytest.hookspec(firstresult=True)
def pytest_gpushard_dead_context(item: pytest.Item, report: pytest.TestReport) -> str | None:
    """Say that a test has left the process unable to use its accelerator.

    Called in the process that ran the test, after each call and each failed set-up or teardown.
    Return the reason to fail that test and replace the process, or ``None`` when all is well.
    """
