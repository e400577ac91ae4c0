"""Many quick tests."""

import time

import pytest


def blocks(length, block_size):
    time.sleep(0.01)
    return -(-length // block_size)


@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 1000, 1024])
def test_blocks_just_cover_the_length(length, block_size):
    assert 0 <= blocks(length, block_size) * block_size - length < block_size
