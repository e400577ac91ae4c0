import os

import pytest


@pytest.mark.parametrize("count", [16, 32, 64, 128])
def test_gather(torch, kernels, randn, count):
    x = randn(1000)
    indices = torch.randint(len(x), (count,), device="cuda")
    expected = x[indices]
    if count == 32 and os.environ.get("PLANT_DEVICE_ASSERT"):
        indices[0] = len(x)
    assert torch.equal(kernels.gather(x, indices), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("block", [64, 128, 256, 512, 1024])
@pytest.mark.parametrize("size", [1000, 4096])
def test_add(torch, kernels, randn, size, block, dtype):
    x, y = randn(size, dtype=dtype), randn(size, dtype=dtype)
    torch.testing.assert_close(kernels.add(x, y, block), x + y)
