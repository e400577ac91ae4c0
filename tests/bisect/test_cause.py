"""How the tries of a search for a cause are spread over processes."""

import pytest

from pytest_gpushard.bisect.cause import TriesAlone
from pytest_gpushard.bisect.plugin import Request
from pytest_gpushard.bisect.trials import Result
from pytest_gpushard.conditions import Conditions
from pytest_gpushard.model import Attempt


class SimulatedTrials:
    """``breaks(place, conditions)`` says whether a try in a process fails in another way."""

    def __init__(self, breaks):
        self.breaks, self.count = breaks, 0

    def run(self, requests):
        self.count += 1
        broken = (self.breaks(*each) for each in enumerate(requests[0].plan))
        return [Result([Attempt("a", "failed" if x else "passed") for x in broken], None, "")]


@pytest.mark.parametrize(
    ("breaks", "others", "processes"),
    [
        pytest.param(lambda place, _: place > 0, 0, 4, id="registers something"),
        pytest.param(lambda place, _: place > 1, 0, 3, id="has room for two runs"),
        pytest.param(lambda place, wanted: place and wanted.fill, 3, 1, id="reads freed memory"),
        pytest.param(lambda _, wanted: wanted.seed == 2, 1, 1, id="fails with one seed"),
    ],
)
def test_only_a_test_that_cannot_be_repeated_gets_a_process_for_each_try(breaks, others, processes):
    run = TriesAlone(SimulatedTrials(breaks), Request((), "a", None), lambda attempt: False)
    tries = run([Conditions(seed=seed, fill=0xFF) for seed in range(4)])
    assert sum(each.result == "other" for each in tries) == others
    assert len({each.process for each in tries}) == processes
