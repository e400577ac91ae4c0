"""The guard that keeps this suite from changing a GPU. Fakes play the real tools and library."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest

from tests.fakes import guard
from tests.fakes.gpus import TOOLS, build_nvml

SET_AND_READ = """
import sys, pynvml
pynvml.nvmlLib = pynvml.CDLL(sys.argv[1])
pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
try:
    pynvml.nvmlDeviceSetGpuLockedClocks(card, 600, 600)
except pynvml.NVMLError_NoPermission:
    print("refused")
print(pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM))
"""


def call(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture
def as_if_real(machine, tmp_path, monkeypatch):
    """The path of a stand-in for NVML that the guard cannot tell from NVIDIA's."""
    machine.nvidia(1)
    monkeypatch.setenv("FAKE_GPU_SETTINGS", str(tmp_path))
    return str(build_nvml(tmp_path, "-DAS_IF_REAL") / guard.LIBRARY)


@pytest.mark.parametrize("tool", ["sudo", *TOOLS])
def test_each_tool_is_shadowed(tool, tmp_path_factory):
    assert shutil.which(tool).startswith(str(tmp_path_factory.getbasetemp() / "dead-ends"))


def test_the_loader_looks_no_further_than_the_dead_end(nvml_stand_in, monkeypatch):
    dead_ends = os.environ["LD_LIBRARY_PATH"].split(os.pathsep)[0]
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{dead_ends}{os.pathsep}{nvml_stand_in()}")
    child = call(sys.executable, "-c", f"import ctypes; ctypes.CDLL({guard.LIBRARY!r})")
    assert f"OSError: {dead_ends}" in child.stderr


def test_a_detached_child_reads_but_cannot_set(as_if_real):
    child = call(sys.executable, "-c", SET_AND_READ, as_if_real, start_new_session=True)
    assert child.stdout.split() == ["refused", "1980"]


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_pytest_from_a_warm_server_has_the_guards(suite, as_if_real, monkeypatch, workers):
    monkeypatch.setenv("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED", "1"))
    libraries = os.environ["LD_LIBRARY_PATH"]
    suite.write("set_and_read.py", SET_AND_READ)
    suite.write(
        "test_a.py",
        f"""
        import sys
        def test(capsys):
            assert "warm_python" in sys.modules
            assert "LD_LIBRARY_PATH={libraries}" in open("/proc/self/environ").read().split("\\0")
            sys.argv[1:] = ["{as_if_real}"]
            import set_and_read
            assert capsys.readouterr().out.split() == ["refused", "1980"]
        """,
    )
    suite.run("--gpushard", workers, isolated=True).assert_outcomes(passed=1)


def test_the_stand_in_can_be_set(as_if_real, nvml_stand_in):
    child = call(sys.executable, "-c", SET_AND_READ, nvml_stand_in() / guard.LIBRARY)
    assert child.stdout.split() == ["600"]


def test_this_process_cannot_set(as_if_real, monkeypatch):
    import pynvml

    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(as_if_real))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    pynvml.nvmlInit()
    with pytest.raises(pynvml.NVMLError_NoPermission):
        pynvml.nvmlDeviceSetPersistenceMode(pynvml.nvmlDeviceGetHandleByIndex(0), 1)


@pytest.mark.parametrize(
    ("command", "goes_through"),
    [
        ("nvidia-smi -i 0 --query-gpu=name --format=csv", True),
        ("nvidia-smi -i 0 -pm 1", False),
        ("nvidia-smi --lock-gpu-clocks=600,600", False),
        ("nvidia-smi -q -rgc", False),
        ("amd-smi static --json", True),
        ("amd-smi set -g 0 --perf-level 1", False),
        ("rocm-smi --showuniqueid --json", True),
        ("rocm-smi -d 0 --setperfdeterminism 600", False),
        ("xpu-smi config -d 0 -j", True),
        ("xpu-smi config -d 0 --frequencyrange 300,600", False),
        ("sudo -n nvidia-smi -L", False),
    ],
)
def test_the_tools_left_to_real_gpu_tests_only_read(
    machine, tmp_path, monkeypatch, command, goes_through
):
    machine.tool(command.split()[0], {"*": "reached"})
    guard.forbid_setting(tmp_path, monkeypatch)
    answer = call(*command.split())
    expected = ("reached\n", "") if goes_through else ("", guard.REFUSAL + "\n")
    assert (answer.stdout, answer.stderr) == expected
