"""Two Triton kernels: one bound by arithmetic, one by memory bandwidth."""

import triton
import triton.language as tl

TILE, STEP, BLOCK = 128, 64, 1024


@triton.jit
def _matmul(a, b, out, width, depth, TILE: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inner = tl.arange(0, STEP)
    left = a + rows * depth + inner[None, :]
    right = b + inner[:, None] * width + columns
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(0, depth, STEP):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += STEP
        right += STEP * width
    tl.store(out + rows * width + columns, total.to(tl.float16))


def matmul(a, b):
    """Multiply float16 matrices: outer sides are multiples of TILE, the inner one of STEP."""
    (height, depth), width = a.shape, b.shape[1]
    out = a.new_empty(height, width)
    _matmul[(height // TILE, width // TILE)](a, b, out, width, depth, TILE, STEP, num_warps=8)
    return out


@triton.jit
def _add(x, y, out, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    tl.store(out + places, tl.load(x + places, inside) + tl.load(y + places, inside), inside)


def add(x, y):
    out = x.new_empty(len(x))
    _add[(triton.cdiv(len(x), BLOCK),)](x, y, out, len(x), BLOCK)
    return out
