import os

# EXTRA_WORK=0.1 plants a regression: each kernel gets 10% more to do.
WORK = 1 + float(os.environ.get("EXTRA_WORK", "0"))


def test_matmul(gpu_benchmark, torch, kernels, randn):
    side, depth = 4096, round(80 * WORK) * kernels.STEP
    a, b = randn(side, depth, dtype="float16"), randn(depth, side, dtype="float16")
    gpu_benchmark(lambda: kernels.matmul(a, b), flops=2 * side * side * depth)
    torch.testing.assert_close(kernels.matmul(a, b), a @ b, rtol=1e-2, atol=0.5)


def test_add(gpu_benchmark, torch, kernels, randn):
    size = round(2**16 * WORK) * kernels.BLOCK
    x, y = randn(size), randn(size)
    gpu_benchmark(lambda: kernels.add(x, y), bytes=3 * x.nbytes)
    assert torch.equal(kernels.add(x, y), x + y)
