"""What torch and Triton change as they start a real GPU keeps no library from being preloaded."""

import subprocess
import sys

import pytest

from tests.runner.test_real_gpu import gpu_model  # noqa: F401

pytestmark = pytest.mark.usefixtures("gpu_model")

PROGRAM = """
import sys, torch, triton
from pytest_gpushard.runner.preload.conditions import Conditions

conditions = Conditions({"torch", "triton"}, allows_first_use=True)
conditions.names.note(x for x in list(sys.modules) if x.startswith(("torch", "triton")))
triton.runtime.driver.active.get_current_target()
torch.cuda.get_device_name(0), torch.ones(1, device="cuda")
print([patch.name for patch in conditions.names.patches()])
sys.exit(conditions.change() or conditions.patch() or 0)
"""


def test_asking_about_the_gpu_counts_as_no_change():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "default_generators" in result.stdout
