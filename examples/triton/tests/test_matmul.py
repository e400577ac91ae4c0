import pytest


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("depth", [16, 32, 64])
@pytest.mark.parametrize("tile", [16, 32, 64, 128])
def test_matmul(torch, kernels, randn, tile, depth, dtype):
    a, b = randn(256, 256, dtype=dtype), randn(256, 256, dtype=dtype)
    product = kernels.matmul(a, b, tile, depth)
    torch.testing.assert_close(product, a.float() @ b.float(), atol=1e-2, rtol=1e-2)
