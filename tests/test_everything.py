"""Every feature at once, on fake GPUs."""

import pytest

from tests.everything import ON_THE_HOST, go_through_it_all
from tests.fakes.clocks import ClockedGpus


@pytest.mark.parametrize("workers", [("-n0",), ("-n2", "--gpushard-timeout=120")])
def test_every_feature_together(suite, gpushard, machine, monkeypatch, workers):
    gpus = ClockedGpus(machine, monkeypatch, "nvml", 2)
    before = gpus.state()
    result = go_through_it_all(suite, gpushard, ON_THE_HOST, "--gpushard-clocks=1280", *workers)
    assert (result["clock"], result["tags"]) == ("1275 MHz", {"backend": "torch"})
    assert gpus.state() == before
