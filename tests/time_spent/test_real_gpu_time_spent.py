"""On a real GPU, each installed compiler is timed, and NVML sees the load."""

from importlib.util import find_spec

import pytest

from tests.runner.test_real_gpu import gpu_model  # noqa: F401
from tests.time_spent.test_measuring import compilers_by_test, time_spent

pytestmark = pytest.mark.usefixtures("gpu_model")

TESTS = """
    import time

    def test_cupy():
        import cupy
        x, until = cupy.ones((4096, 4096), "f"), time.monotonic() + 2
        cupy.ElementwiseKernel("T x", "T y", "y = x + 1", "more")(x)
        while time.monotonic() < until:
            (x @ x).sum().item()

    def test_jax():
        import jax
        assert jax.jit(lambda x: x + 1)(1) == 2

    def test_numba():
        import numba
        assert numba.njit(lambda x: x + 1)(1) == 2
"""
COMPILERS = {"cupy": {"cupy"}, "jax": {"xla", "other"}, "numba": {"other"}}


def test_the_compilers_are_timed_and_the_gpu_is_busy(suite, gpushard, monkeypatch, tmp_path):
    if not find_spec("cupy"):
        pytest.skip("needs CuPy")
    installed = {f"test_{name}": kinds for name, kinds in COMPILERS.items() if find_spec(name)}
    suite.write("test_a.py", TESTS)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cupy"))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    result = suite.run("--gpushard", "-k", " or ".join(installed), isolated=True)
    result.assert_outcomes(passed=len(installed))
    assert compilers_by_test(suite) == installed
    assert 0.03 < time_spent(gpushard)["gpu_busy"] <= 1
