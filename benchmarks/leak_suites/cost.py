"""One small clean test many times over, to learn the mean time from one start to the next."""

import json
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch

STARTS = defaultdict(dict)
WARM_UP, TIMED = 5, 100


@pytest.fixture(scope="module", params=[0, 64])
def lasting_tensor(request):
    """PyTorch's check collects garbage only while the allocator holds something."""
    return torch.ones(request.param, device="cuda")


@pytest.mark.parametrize("number", range(WARM_UP + TIMED + 1))
def test_clean(lasting_tensor, number):
    case = "a tensor alive" if lasting_tensor.numel() else "no tensor alive"
    STARTS[case].setdefault(number, time.perf_counter())
    assert torch.ones(64, device="cuda").sum().item() == 64


def teardown_module():
    means = {case: (at[WARM_UP + TIMED] - at[WARM_UP]) / TIMED for case, at in STARTS.items()}
    Path("seconds.json").write_text(json.dumps(means))
