"""The allocators of real torch, JAX and CuPy give each test its own peak."""

import importlib.util

import pytest

from pytest_gpushard.gpu import nvml
from pytest_gpushard.memory import FOOTPRINTS, PEAKS

TESTS = """
import {library}, pytest
from pytest_gpushard.gpu.health import CudaDriver

def test_before(): pass
def test_cuda_has_not_started(): assert not CudaDriver().has_context()

@pytest.mark.parametrize("mib", [512, 8])
def test_use(mib): {allocate}

def test_after(): {check}
"""
LIBRARIES = {
    "torch": (
        "torch.empty(mib << 20, dtype=torch.uint8, device='cuda')",
        "assert torch.cuda.max_memory_allocated() == 512 << 20",
    ),
    "cupy": (
        "cupy.empty(mib << 20, dtype='uint8')",
        "assert cupy.get_default_memory_pool().used_bytes() == 0",
    ),
    "jax": (
        "import numpy; jax.device_put(numpy.zeros(mib << 20, 'uint8')).block_until_ready()",
        "assert jax.devices()[0].memory_stats()['pool_bytes'] < 4 << 30",
    ),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_test_has_its_peak(suite, library):
    if not importlib.util.find_spec(library) or not nvml.read_cards():
        pytest.skip(f"needs an NVIDIA GPU and {library}")
    allocate, check = LIBRARIES[library]
    suite.write("test_a.py", TESTS.format(library=library, allocate=allocate, check=check))
    # Only workers that share a GPU turn JAX's preallocation off.
    workers = ["-n2", "--dist=loadfile", "--gpushard-devices=all"] if library == "jax" else []
    suite.run("--gpushard", *workers, isolated=True).assert_outcomes(passed=5)
    before, _, large, small, _ = suite.receipt().attempts
    assert PEAKS.of(before) == ()
    assert 512 <= PEAKS.of(large)[0].mib <= 520
    # JAX counts its allocations but not their bytes, so its bound is loose.
    assert 8 <= PEAKS.of(small)[0].mib <= (520 if library == "jax" else 10)
    (footprint,) = FOOTPRINTS.of(large)
    assert 0 < footprint.host_mib < 16 << 10
    assert footprint.context_mib < 2048
