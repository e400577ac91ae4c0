import pytest


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("width", [7, 32, 100, 256, 500, 1024, 3000, 8192])
def test_softmax(torch, kernels, randn, width, dtype):
    x = randn(64, width, dtype=dtype)
    torch.testing.assert_close(kernels.softmax(x), x.softmax(dim=1))
