"""Faults name their kernel on a real NVIDIA GPU, which the probe finds healthy."""

import importlib.util
import subprocess
import sys
import textwrap

import pytest

from pytest_gpushard.gpu import probe
from pytest_gpushard.model import KERNEL_FAULTS
from pytest_gpushard.receipts import find_receipts, read_receipt

TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def innocent(out):
    tl.store(out, 1.0)

@triton.jit
def wild_store(out, offset):
    tl.store(out + offset, 1.0)

@triton.jit(debug=True)
def failing_assert(out):
    tl.device_assert(tl.load(out) < 0, "planted")
"""
CUDA_C = '''
import cupy

SOURCE = """
__global__ void innocent(float *out) { *out = 1; }
template <typename T> __global__ void wild_load(T *out) { *out = out[1L << 40]; }
"""
NAMES = ["innocent", "wild_load<float>"]
'''
FAULTS = {
    "triton_address": (
        "wild_store",
        TRITON,
        """
        out = torch.zeros(1, device="cuda")
        innocent[(1,)](out)
        wild_store[(1,)](out, 1 << 40)
        innocent[(1,)](out)
        """,
    ),
    "triton_assert": (
        "failing_assert",
        TRITON,
        """
        failing_assert[(1,)](torch.zeros(1, device="cuda"))
        """,
    ),
    "torch_assert": (
        "index_elementwise_kernel",
        "import torch",
        """
        picked = torch.zeros(4, device="cuda")[torch.tensor([9], device="cuda")]
        (picked + 1).sum().item()
        """,
    ),
    "cuda_c": (
        "wild_load<float>",
        CUDA_C,
        """
        module, out = cupy.RawModule(code=SOURCE, name_expressions=NAMES), cupy.zeros(1, "f")
        for kernel in [module.get_function(name) for name in (*NAMES, "innocent")]:
            kernel((1,), (1,), (out,))
        """,
    ),
    "graph": (
        "wild_store",
        TRITON,
        """
        out, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        innocent[(1,)](out)
        wild_store.warmup(out, 1 << 40, grid=(1,))
        with torch.cuda.graph(graph):
            innocent[(1,)](out)
            wild_store[(1,)](out, 1 << 40)
            innocent[(1,)](out)
        graph.replay()
        innocent[(1,)](out)
        """,
    ),
}


def source_of(fault):
    _, head, body = FAULTS[fault]
    return f"{head}\n\ndef test_fault():{textwrap.indent(textwrap.dedent(body), '    ')}"


@pytest.fixture(scope="module", autouse=True)
def _needs_a_gpu():
    command = [sys.executable, "-IS", probe.__file__]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.strip()
    if answer == probe.NO_DRIVER or "(no device)" in answer:
        pytest.skip("needs an NVIDIA GPU")
    assert answer == probe.HEALTHY
    if missing := [n for n in ("torch", "triton", "cupy") if not importlib.util.find_spec(n)]:
        pytest.skip(f"needs {missing[0]}")


def test_each_kind_of_fault_names_its_kernel(suite, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CUPY_CACHE_DIR", str(suite.path / "cupy-cache"))
    runs = {}
    for fault in FAULTS:  # Side by side, since each run and its extra run import torch.
        file = suite.write(f"test_{fault}.py", source_of(fault))
        runs[fault] = suite.start(file.name, f"--gpushard-dir={fault}", "--tb=no")
    outputs = {fault: run.communicate(timeout=120)[0] for fault, run in runs.items()}
    print(*outputs.values())
    for fault, (kernel, _, _) in FAULTS.items():
        (path,) = find_receipts([suite.path / fault / "runs"])
        receipt = read_receipt(path, print)
        (attempt,) = receipt.attempts
        assert (runs[fault].returncode, attempt.cause, receipt.sick_gpu) == (1, "poisoned", None)
        (found,) = KERNEL_FAULTS.of(attempt)
        assert kernel in found.kernel
        assert found.describe() in outputs[fault]
    assert not [*tmp_path.glob("gpushard-*"), *suite.path.glob("core*")]
