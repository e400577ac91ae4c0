"""One small clean test many times over. The last test writes the mean time from one to the next."""

import time
from pathlib import Path

import pytest
import torch

STARTS = {}
WARM_UP = 5


@pytest.mark.parametrize("number", range(WARM_UP + 100))
def test_clean(number):
    STARTS.setdefault(number, time.perf_counter())
    assert torch.ones(64, device="cuda").sum().item() == 64


def test_write_the_mean():
    last = max(STARTS)
    Path("seconds").write_text(str((STARTS[last] - STARTS[WARM_UP]) / (last - WARM_UP)))
