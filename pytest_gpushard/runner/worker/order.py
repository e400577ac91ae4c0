"""Tell the controller what pytest and its plugins want of the order of a worker's tests."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import pytest

from pytest_gpushard import compat
from pytest_gpushard.keys import join_key
from pytest_gpushard.runner.api import Run


def must_keep_order(
    run: Run, items: Sequence[pytest.Item], collected: Mapping[pytest.Item, int]
) -> bool:
    """Return whether an option, a plugin or a parametrized fixture has chosen the order.

    Otherwise the controller is free to start with the longest tests.
    """
    option = run.config.getoption
    if run.settings.replay:
        return True
    if run.seams.priorities or option("failedfirst", False) or option("newfirst", False):
        return True
    if not option("loadscopereorder", True) or any("order" in item.keywords for item in items):
        return True
    return any(
        collected.get(first, 0) > collected.get(second, 0)
        and run.phase_of(first) == run.phase_of(second)
        for first, second in pairwise(items)
    )


def fixture_scopes(run: Run, items: Sequence[pytest.Item]) -> dict[int, str]:
    """Name, by place in ``items``, the parameters of the shared fixtures that a test uses.

    Tests with the same name are best run in one stretch. For a fixture wider than a module, the
    name has no file, so that such a stretch spans files.
    """
    scopes = {}
    for place, item in enumerate(items):
        if parameters := compat.shared_parameters(item):
            wide = [each for each in parameters if each[0] in ("session", "package")]
            scopes[place] = join_key("" if wide else run.locate(item)[0], str(wide or parameters))
    return scopes
