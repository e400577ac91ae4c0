"""The mode sanitize, with the real compute-sanitizer and planted bugs."""

import re
import shutil
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(
    not (shutil.which("compute-sanitizer") and shutil.which("nvidia-smi"))
    or not all(map(find_spec, ("torch", "triton", "cupy"))),
    reason="needs an NVIDIA GPU, compute-sanitizer, torch, Triton and CuPy",
)

# A comment names the test that must fail at that line.
PLANTED = '''
import cupy, pytest, torch, triton
import triton.language as tl

@triton.jit
def copy(x, out, n, reads, writes, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < reads)  # test_read_one_more test_read_unmasked
    tl.store(out + at, value, at < writes)  # test_write_one_more test_write_unmasked test_write_all

@triton.jit
def column(x, out, x_stride, out_stride, ROWS: tl.constexpr):
    rows = tl.arange(0, ROWS)
    value = tl.load(x + rows * x_stride)  # test_read_strided
    tl.store(out + rows * out_stride, value)  # test_write_strided

SHIFT = cupy.RawKernel(r"""#line 17 "test_planted.py"
extern "C" __global__ void shift(const float *x, float *out, int from, int to) {
    volatile float value = x[threadIdx.x + from];  // test_read_in_c
    out[threadIdx.x + to] = value;  // test_write_in_c
}""", "shift", options=("-lineinfo",))

def run_copy(n, reads, writes):
    x, out = torch.rand(n, device="cuda"), torch.zeros(n, device="cuda")
    copy[(triton.cdiv(max(reads, writes), 256),)](x, out, n, reads, writes, BLOCK=256)
    return x, out

def run_column(x_rows, out_rows):
    x, out = torch.rand(x_rows, 64, device="cuda"), torch.zeros(out_rows, 64, device="cuda")
    column[(1,)](x, out, 64, 64, ROWS=16)

def run_shift(start, to):
    SHIFT((1,), (100,), (cupy.zeros(100, "f"), cupy.zeros(100, "f"), start, to))

def test_right_copy(): assert torch.equal(*run_copy(1001, 1001, 1001))
def test_read_one_more(): run_copy(1024, 1025, 1024)
def test_read_unmasked(): run_copy(1001, 1024, 1001)
def test_write_one_more(): run_copy(1024, 1024, 1025)
def test_write_unmasked(): run_copy(1001, 1001, 1024)
def test_right_column(): run_column(16, 16)
def test_read_strided(): run_column(15, 16)
def test_write_strided(): run_column(16, 15)
def test_read_in_c(): run_shift(1, 0)
def test_write_in_c(): run_shift(0, 1)
def test_right_in_c(): run_shift(0, 0)

def test_memory_counter():
    x = torch.zeros(1000, device="cuda")
    assert torch.cuda.memory_allocated() >= x.nbytes

def test_graph():
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2
    graph.replay()
    assert y.sum() == 16

def test_right_after_graph(): assert torch.equal(*run_copy(1024, 1024, 1024))

def test_write_all():
    for _ in range(100_000):
        run_copy(1024, 1024, 2048)
'''.lstrip()


def test_planted_overruns_are_found_with_kernel_file_and_line(suite):
    suite.write("test_planted.py", PLANTED)
    result = suite.run("--gpushard-mode=sanitize", isolated=True)
    if "Device not supported" in result.stderr.str():
        pytest.skip("compute-sanitizer does not support this machine")
    finals = {a.key.partition("::")[2]: a for a in suite.receipt().attempts if a.final}
    kernel = ""
    for number, line in enumerate(PLANTED.splitlines(), 1):
        kernel = "".join(re.findall(r"(?:def|void) (\w+)\(", line)) or kernel
        for name in re.findall(r"test_(?:read|write)\w+\b(?!\()", line):
            how = name.split("_")[1]
            expected = (
                rf"Invalid __global__ {how} .* kernel {kernel} at \S*test_planted.py:{number}"
            )
            assert re.fullmatch(expected, finals.pop(name).message)
    assert all(finals.pop(name).unchecked for name in ("test_graph", "test_memory_counter"))
    assert all(name.startswith("test_right") and each.passed for name, each in finals.items())
    result.assert_outcomes(failed=9, passed=4, skipped=2)
    assert not suite.receipt().faults
