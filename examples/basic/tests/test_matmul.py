"""Tests of middling length."""

import time

import pytest


def matmul(left, right):
    time.sleep(0.2)
    columns = list(zip(*right, strict=True))
    return [[sum(a * b for a, b in zip(row, c, strict=True)) for c in columns] for row in left]


@pytest.mark.parametrize("size", range(1, 15))
def test_identity_changes_nothing(size):
    identity = [[int(row == column) for column in range(size)] for row in range(size)]
    matrix = [[row * size + column for column in range(size)] for row in range(size)]
    assert matmul(matrix, identity) == matrix
