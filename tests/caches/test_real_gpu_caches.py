"""On a real GPU, CuPy's own kernels are kept, and those that reach an edited header are not."""

import shutil

import pytest

from tests.caches.test_kept import no_caches_of_the_users  # noqa: F401
from tests.runner.test_real_gpu import gpu_model  # noqa: F401

pytestmark = pytest.mark.usefixtures("gpu_model")

TESTS = """
    import os, cupy, pytest

    def test_generated(): assert (cupy.arange(4) * 2).get().sum() == 12

    @pytest.mark.parametrize("how", [
        {"preamble": f'#include "{os.getcwd()}/mine.cuh"'},
        {"options": (f"--pre-include={os.getcwd()}/mine.cuh",)},
        {"preamble": "#include <cuda/mine.cuh>", "options": (f"-I{os.getcwd()}",)},
    ])
    def test_header(how):
        fill = cupy.ElementwiseKernel("", "int32 y", "y = VALUE", "fill", **how)
        assert fill(size=1).get()[0] == int(open("mine.cuh").read().split()[-1])
"""


def test_cupy_hits_at_another_path_and_sees_an_edited_header(suite):
    def kept_after_a_run(folder):
        suite.run(f"--gpushard-cache-dir={folder}", isolated=True).assert_outcomes(passed=4)
        return {
            each.name: each.stat().st_mtime_ns for each in suite.path.glob(f"{folder}/*/cupy/*/*")
        }

    pytest.importorskip("cupy")
    suite.write("test_a.py", TESTS)
    suite.write("cuda/mine.cuh", '#include "../mine.cuh"\n')
    suite.write("mine.cuh", "#define VALUE 1\n")
    assert (kept := kept_after_a_run("first"))
    shutil.move(suite.path / "first", suite.path / "second")
    suite.write("mine.cuh", "#define VALUE 2\n")
    assert kept_after_a_run("second") == kept
