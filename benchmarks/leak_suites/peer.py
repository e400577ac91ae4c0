"""A plugin that wraps each test in PyTorch's own leak check, as its TestCase does."""

from types import SimpleNamespace

import pytest
from torch.testing._internal.common_utils import CudaMemoryLeakCheck


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with CudaMemoryLeakCheck(SimpleNamespace(), name=item.nodeid):
        return (yield)
