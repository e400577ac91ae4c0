"""Keep only those of CuPy's kernels that no file of the project can have gone into."""

import os
from importlib.util import find_spec

import pytest

from pytest_gpushard.caches.cupy_keys import mark_if_whole
from tests.caches.test_kept import KEPT, no_caches_of_the_users  # noqa: F401

ENTRY = f"{'a' * 40}.cubin"
CUPYS = '#include <cupy/carray.cuh>\n#include "cupy/complex.cuh"\n'
OPTIONS = ["-ftz=true", "-arch=sm_90", "--std=c++17", "-DN=4"]


def test_only_a_kernel_that_reaches_no_file_is_marked(tmp_path):
    for line in (
        *('#include "mine.cuh"', "#include </src/cupy/mine.cuh>", "#include <cupy/../../mine.cuh>"),
        *("#include MINE", '# /**/ include "a"', '%:include "a"', '#inc\\\nlude "a"'),
        *('#if __has_include("/a")', '#embed "/a"', '#import "/a"'),
    ):
        mark_if_whole(tmp_path, ENTRY, CUPYS + line, OPTIONS)
        assert not os.listdir(tmp_path), line
    for option in (
        *("--pre-include=mine.cuh", "-include", "-Isrc", "--include-path=src", "--use-pch=a"),
        *('-DMINE="/a"', "-DN=4 -Isrc", "-DCUPY_USE_JITIFY", "--unknown"),
    ):
        mark_if_whole(tmp_path, ENTRY, CUPYS, [*OPTIONS, option])
        assert not os.listdir(tmp_path), option
    mark_if_whole(tmp_path, ENTRY.replace("cubin", "hsaco"), CUPYS, OPTIONS)
    assert not os.listdir(tmp_path)
    mark_if_whole(tmp_path, ENTRY, CUPYS, OPTIONS)
    assert os.listdir(tmp_path)


# LTO IR is the one thing that CuPy compiles and caches without loading it on a GPU.
TESTS = """
    import os, pytest
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda import compiler

    compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch=sm_{arch}", "cubin")

    @pytest.mark.parametrize(("source", "options"), [
        ("", ()),
        ("", (f"--pre-include={os.getcwd()}/cuda/mine.cuh",)),
        ("#include <cuda/mine.cuh>", (f"-I{os.getcwd()}",)),
    ], ids=["own", "option", "path"])
    def test(source, options):
        source = f"#include <cupy/math_constants.h>\\n{source}\\n__global__ void kernel() {{}}"
        options = assemble_cupy_compiler_options(options)
        compiler._compile_module_with_cache(source, options, arch="90", to_ltoir=True)
"""


@pytest.mark.skipif(not find_spec("cupy"), reason="it needs CuPy and NVRTC, but no GPU")
def test_the_real_compiler_sees_a_header_that_has_been_broken(suite):
    def kept():
        return {each: each.stat().st_mtime_ns for each in suite.path.glob("kept/*/cupy/*/*.ltoir")}

    suite.write("test_a.py", TESTS)
    suite.write("cuda/mine.cuh", "")
    suite.run(KEPT, "-n1", isolated=True).assert_outcomes(passed=3)
    assert len(before := kept()) == 1
    suite.write("cuda/mine.cuh", "__global__ void kernel() {}\n")
    suite.run(KEPT, isolated=True).assert_outcomes(passed=1, failed=2)
    assert kept() == before
