"""Stand-ins for drivers and vendor tools, so that no test touches a real one."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

FAKE_TRITON_GPU = Path(__file__).with_name("triton_gpu.py")
FAKE_TORCH = Path(__file__).with_name("torch_allocator.py")
TUNED_KERNEL = Path(__file__).with_name("tuned_kernel.py")

needs_triton = pytest.mark.skipif(
    not (find_spec("triton") or os.environ.get("REQUIRE_TEST_TOOLS")),
    reason="needs Triton, and so Linux",
)
