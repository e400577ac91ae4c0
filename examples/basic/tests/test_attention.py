"""A few slow tests behind a costly fixture."""

import math
import time

import pytest


@pytest.fixture(scope="module")
def softmax():
    time.sleep(0.5)  # Stands for compiling a kernel.

    def kernel(scores):
        time.sleep(0.25)
        weights = [math.exp(score - max(scores)) for score in scores]
        return [weight / sum(weights) for weight in weights]

    return kernel


@pytest.mark.parametrize("length", [1, 2, 4, 8, 16, 32, 64, 128, 256, 512])
def test_weights_add_up_to_one(softmax, length):
    assert sum(softmax(range(length))) == pytest.approx(1)
