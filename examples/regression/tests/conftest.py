import importlib

import pytest


@pytest.fixture(scope="session")
def torch():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU that PyTorch can use")
    return torch


@pytest.fixture(scope="session")
def kernels(torch):
    pytest.importorskip("triton", reason="needs Triton")
    return importlib.import_module("kernels")


@pytest.fixture
def randn(torch):
    torch.manual_seed(0)

    def make(*shape, dtype="float32"):
        return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")

    return make
