"""These count the kernels on disk, so nothing else may compile before or beside them."""

import os
from pathlib import Path

import pytest


def cached_kernels():
    folder = Path(os.environ.get("TRITON_CACHE_DIR", "~/.triton/cache")).expanduser()
    return set(folder.glob("*/*.cubin"))


@pytest.mark.parametrize("block", [64, 128, 256])
def test_the_first_launch_compiles_one_kernel(kernels, randn, block):
    x, before = randn(4096), cached_kernels()
    kernels.add(x, x, block)
    assert [path.stem for path in cached_kernels() - before] == ["_add"]


def test_a_second_launch_compiles_nothing(kernels, randn):
    x = randn(4096)
    kernels.add(x, x, 512)
    before = cached_kernels()
    kernels.add(x, x, 512)
    assert cached_kernels() == before


def test_each_dtype_gets_a_kernel_of_its_own(kernels, randn):
    before = cached_kernels()
    for dtype in ("float32", "float16", "bfloat16"):
        kernels.softmax(randn(64, 256, dtype=dtype))
    assert len(cached_kernels() - before) == 3


def test_sizes_with_the_same_alignment_share_a_kernel(kernels, randn):
    before = cached_kernels()
    for size in (1024, 2048, 4096):
        kernels.add(randn(size), randn(size), 1024)
    assert len(cached_kernels() - before) == 1
