"""Kernels that were compiled with no GPU load on a real one, and give the right results."""

import shutil

import pytest

from tests.runner.test_real_gpu import gpu_model  # noqa: F401

pytestmark = pytest.mark.usefixtures("gpu_model")

TESTS = """
    import pytest, torch, triton, triton.language as tl

    @triton.autotune([triton.Config({"N": 64}), triton.Config({"N": 128}, num_warps=2)], [])
    @triton.jit
    def scale(X, Y, size, N: tl.constexpr):
        at = tl.program_id(0) * N + tl.arange(0, N)
        tl.store(Y + at, tl.load(X + at, at < size) * 2, at < size)

    def test_scale():
        x = torch.arange(1000, device="cuda")
        y = torch.empty_like(x)
        scale[(16,)](x, y, 1000)
        assert torch.equal(y, x * 2)

    def test_inner():
        @triton.jit
        def fill(X): tl.store(X, 2)
        x = torch.zeros(1, device="cuda")
        fill[(1,)](x)
        assert x.item() == 2

    @pytest.mark.parametrize("again", range(2))
    def test_own_cache(monkeypatch, tmp_path, again):  # The second launcher is a copy.
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        @triton.jit
        def add(X, step): tl.store(X, tl.load(X) + step)
        x = torch.zeros(1, device="cuda")
        add[(1,)](x, 5)
        assert x.item() == 5
"""


def test_edited_kernels_from_a_moved_cache_run(suite, gpushard, tmp_path, monkeypatch):
    file = suite.write("test_a.py", TESTS)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "first"))
    suite.run("--gpushard-compile-ahead", isolated=True).assert_outcomes(passed=4)
    assert "3 kernels of 2 tests" in gpushard("merge", "--update-timings").output

    file.write_text(file.read_text().replace("* 2", "* 3"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cpu-job"))
    assert gpushard("kernels", "compile").output.startswith("Compiled 3 kernels ahead")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(shutil.move(tmp_path / "cpu-job", tmp_path / "gpu")))
    (suite.path / "gpushard-kernels.json.gz").unlink()
    result = suite.run("--gpushard-compile-ahead", isolated=True)
    result.assert_outcomes(passed=4)
    assert "with 3 of 4 Triton kernels ready" in result.stdout.str()
