"""Planted bugs on a GPU, with right code beside them. A test's name starts with its cause."""

import random

import numpy
import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close


def gpu(make, *shape, **options):
    return make(*shape, device="cuda", **options)


def configs(name, *values):
    return [triton.Config({name: value}) for value in values]


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def softmax(x, out, IS_STABLE: tl.constexpr):
    values = tl.load(x + tl.arange(0, 256))
    if IS_STABLE:
        values -= tl.max(values)
    tl.store(out + tl.arange(0, 256), tl.exp(values) / tl.sum(tl.exp(values)))


@triton.jit
def add_up(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < n, other=0)))


@triton.jit
def keep_largest(x, largest):
    at = tl.arange(0, 256)
    tl.store(largest + at, tl.maximum(tl.load(largest + at), tl.load(x + at)))


@triton.jit
def row_sums(x, out, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + at, at < width, other=0)
    tl.store(out + tl.program_id(0), tl.sum(row))


@triton.jit
def split_sum(x, out, SPLIT: tl.constexpr):
    at = tl.program_id(0) * (1024 // SPLIT) + tl.arange(0, 1024 // SPLIT)
    tl.store(out, tl.sum(tl.load(x + at)))  # With several programs, this must be an atomic add.


@triton.jit
def last_writer(out):
    tl.store(out, tl.program_id(0))


@triton.jit
def matmul(a, b, out, DEPTH: tl.constexpr):
    side, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, 4096, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + side[:, None] * 4096 + inner[None, :])
        total += tl.dot(left, tl.load(b + inner[:, None] * 64 + side[None, :]))
    tl.store(out + side[:, None] * 64 + side[None, :], total)


tuned_double = triton.autotune(configs("BLOCK", 128, 256, 512), ["n"])(double)
tuned_rows = triton.autotune(configs("BLOCK", 256, 128, 512), ["width"])(row_sums)
tuned_split = triton.autotune(configs("SPLIT", 1, 2), [])(split_sum)
tuned_matmul = triton.autotune(configs("DEPTH", 32, 64, 512), [])(matmul)  # 512 does not fit.


def doubled(x, make=torch.empty, dtype=None, blocks=None):
    out = gpu(make, len(x), dtype=dtype or x.dtype)
    double[(blocks or triton.cdiv(len(x), 128),)](x, out, len(x), BLOCK=128)
    return out


def summed(x, total, n=None):
    add_up[(triton.cdiv(len(x), 128),)](x, total, n or len(x), BLOCK=128)
    return total


# Seeds


def check_rounding(atol):
    x = gpu(torch.randn, 64) / 2
    assert_close(doubled(x, dtype=torch.bfloat16).float(), 2 * x, rtol=0, atol=atol)


def check_softmax(is_stable):
    x = torch.tensor(numpy.random.default_rng().normal(0, 30, 256), dtype=torch.float32).cuda()
    out = torch.empty_like(x)
    softmax[(1,)](x, out, is_stable)
    assert torch.allclose(out, x.softmax(0), atol=1e-4)


def test_seed_tight_tolerance():
    check_rounding(0.006)


def test_seed_overflow():
    check_softmax(is_stable=False)


def test_seed_ragged_length():
    x = gpu(torch.ones, 512 + random.choice([0, 0, 64]))
    assert_close(doubled(x, torch.zeros, blocks=len(x) // 128), 2 * x)


def test_seed_that_the_suite_fixes():
    random.seed(1)
    x = gpu(torch.ones, 512 + random.choice([0, 0, 64]))
    assert_close(doubled(x, torch.zeros, blocks=len(x) // 128), 2 * x)


def test_right_tolerance():
    check_rounding(0.05)


def test_right_softmax():
    check_softmax(is_stable=True)


def test_right_fixed_values():
    torch.manual_seed(0)
    assert_close(doubled(torch.rand(1).cuda()).item(), 0.99251318, rtol=0, atol=1e-6)


# Uninitialized memory


def test_uninitialized_memory_sum():
    assert_close(summed(gpu(torch.ones, 1000), gpu(torch.empty, ())).item(), 1000.0)


def test_uninitialized_memory_counter():
    ones = gpu(torch.ones, 1000, dtype=torch.int32)
    assert summed(ones, ones.new_empty(())).item() == 1000


def test_uninitialized_memory_tail():
    x = torch.cat([gpu(torch.rand, 256), gpu(torch.zeros, 4000)])
    assert_close(doubled(x, blocks=2), 2 * x)


def test_uninitialized_memory_maximum():
    x = gpu(torch.rand, 256)
    largest = torch.empty_like(x)
    keep_largest[(1,)](x, largest)
    assert_close(largest, x)


def test_uninitialized_memory_past_the_end():
    assert_close(summed(gpu(torch.ones, 1000), gpu(torch.zeros, ()), 1024).item(), 1000.0)


def test_right_sum():
    assert_close(summed(gpu(torch.ones, 1000), gpu(torch.zeros, ())).item(), 1000.0)


# Autotune configs


def check_tuned_double(divide):
    x, out = gpu(torch.rand, 768), gpu(torch.zeros, 768)
    tuned_double[lambda meta: (divide(768, meta["BLOCK"]),)](x, out, 768)
    assert_close(out, 2 * x)


def check_rows(width):
    x, out = gpu(torch.rand, 64, width), gpu(torch.empty, 64)
    tuned_rows[(64,)](x, out, width)
    assert_close(out, x.sum(1), rtol=1e-4, atol=1e-4)


def test_autotune_config_rounds_grid_down():
    check_tuned_double(lambda n, block: n // block)


def test_autotune_config_too_narrow():
    check_rows(200)


def test_autotune_config_split_without_atomics():
    x, out = gpu(torch.ones, 1024), gpu(torch.zeros, ())
    tuned_split[lambda meta: (meta["SPLIT"],)](x, out)
    assert out.item() == 1024


def test_right_grid():
    check_tuned_double(triton.cdiv)


def test_right_rows():
    check_rows(100)


def test_right_with_a_config_that_does_not_fit():
    a, b = gpu(torch.randn, 64, 4096).half(), gpu(torch.randn, 4096, 64).half()
    out = gpu(torch.empty, 64, 64)
    tuned_matmul[(1,)](a, b, out)
    assert_close(out, a.float() @ b.float(), rtol=1e-2, atol=1e-1)


# Races


def check_streams(waits):
    x, side = gpu(torch.zeros, 1 << 20), torch.cuda.Stream()
    assert x.fill_(0).sum() == 0
    with torch.cuda.stream(side):
        torch.cuda._sleep(3_000_000)
        x.fill_(1)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    total = x.sum().item()
    side.synchronize()
    assert total == 1 << 20


def test_nondeterministic_atomics():
    x = gpu(torch.randn, 1 << 20)
    first, second = (summed(x, gpu(torch.zeros, ())) for _ in range(2))
    assert_close(first, second, rtol=0, atol=5e-4)


def test_nondeterministic_index_add():
    x, index = gpu(torch.randn, 1 << 16), gpu(torch.randint, 8, (1 << 16,))
    first, second = (gpu(torch.zeros, 8).index_add_(0, index, x) for _ in range(2))
    assert torch.equal(first, second)


def test_nondeterministic_last_writer():
    first, second = gpu(torch.zeros, 2, dtype=torch.int32)
    last_writer[(2000,)](first)
    last_writer[(2000,)](second)
    assert first.item() >= second.item()


def test_nondeterministic_stream():
    check_streams(waits=False)


def test_right_streams():
    check_streams(waits=True)


# Right tests that dirty memory could disturb


def test_right_graph():
    x, graph = gpu(torch.ones, 128), torch.cuda.CUDAGraph()
    doubled(x)
    with torch.cuda.graph(graph):
        out = doubled(x)
    graph.replay()
    assert_close(out, 2 * x)


def test_right_buffer_for_another_stream():
    torch.cuda.synchronize()
    buffer = gpu(torch.empty, 1 << 28)
    with torch.cuda.stream(torch.cuda.Stream()):
        buffer[-1:].fill_(1)
    torch.cuda.synchronize()
    assert buffer[-1] == 1


@pytest.mark.filterwarnings("ignore")
def test_right_profile():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gpu(torch.empty, 8)
    assert not [each for each in profile.events() if "fill" in each.name]
