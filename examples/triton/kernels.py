"""A few Triton kernels, each with the function that launches it."""

import torch
import triton
import triton.language as tl


@triton.jit
def _add(x, y, out, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    tl.store(out + places, tl.load(x + places, inside) + tl.load(y + places, inside), inside)


def add(x, y, block):
    out = torch.empty_like(x)
    _add[(triton.cdiv(len(x), block),)](x, y, out, len(x), BLOCK=block)
    return out


@triton.jit
def _softmax(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, columns < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + places, weights / tl.sum(weights, axis=0), columns < width)


def softmax(x):
    out = torch.empty_like(x)
    height, width = x.shape
    _softmax[(height,)](x, out, width, BLOCK=triton.next_power_of_2(width))
    return out


@triton.jit
def _matmul(a, b, out, size, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, size, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * size + inner[None, :])
        right = tl.load(b + inner[:, None] * size + columns)
        total = tl.dot(left, right, total)
    tl.store(out + rows * size + columns, total)


def matmul(a, b, tile, depth):
    """Multiply square matrices whose side is a multiple of ``tile`` and of ``depth``."""
    out = torch.empty_like(a, dtype=torch.float32)
    tiles = len(a) // tile
    _matmul[(tiles, tiles)](a, b, out, len(a), TILE=tile, DEPTH=depth)
    return out


# Without debug, Triton compiles device_assert away.
@triton.jit(debug=True)
def _gather(x, indices, out, size, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    wanted = tl.load(indices + places)
    tl.device_assert(wanted < size, "index out of bounds")
    tl.store(out + places, tl.load(x + wanted))


def gather(x, indices):
    out = x.new_empty(len(indices))
    _gather[(1,)](x, indices, out, len(x), COUNT=len(indices))
    return out
