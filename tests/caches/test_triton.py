"""Keep the real Triton's kernels, compiled for a GPU that is not there, and see every edit."""

import shutil

import pytest

from tests.caches.test_kept import no_caches_of_the_users  # noqa: F401
from tests.fakes import FAKE_TRITON_GPU, needs_triton

pytestmark = needs_triton

# Triton's own key changes with none of these edits.
BEFORE = "SIZE, KIND, NAME, DEFAULT = 16, 'int16', 'exp', 11"
AFTER = "SIZE, KIND, NAME, DEFAULT = 32, 'int8', 'log', 13"
TESTS = """
    import pathlib, pytest, triton, triton.language as tl, values, warnings

    KIND, function = getattr(tl, values.KIND), getattr(tl, values.NAME)

    @triton.jit
    def helper(value=values.DEFAULT): return value
    @triton.constexpr_function
    def hidden():
        import values
        return values.SIZE

    @triton.jit
    def same(X): tl.store(X, tl.sum(tl.load(X + tl.arange(0, 4))))
    @triton.jit
    def attribute(X): tl.store(X, values.SIZE)
    @triton.jit
    def dtype(X): tl.store(X, tl.load(X).to(KIND))
    @triton.jit
    def alias(X): tl.store(X, function(tl.load(X)))
    @triton.jit
    def default(X): tl.store(X, helper())
    @triton.jit
    def opaque(X): tl.store(X, hidden())

    from triton.language import core
    @core.extern
    def size(_semantic=None): return core.constexpr(values.SIZE)
    @triton.jit
    def extern(X): tl.store(X, size())
    @triton.jit
    def warns(X): tl.store(X + tl.arange(0, 4), tl.where(tl.arange(0, 4), 1.0, 2.0))
    @triton.jit
    def hushed(X): tl.store(X + tl.arange(0, 4), tl.where(tl.arange(0, 4), 1.0, 2.0))
    @triton.jit
    def overridden(X): pass
    @triton.jit
    def hooked(X): pass
    @triton.jit
    def patched(X): tl.store(X, -tl.load(X))
    @triton.jit
    def method(X): tl.store(X, tl.load(X).abs())
    PLAIN = 4
    @triton.jit
    def lenient(X): tl.store(X, PLAIN)

    def code(kernel, **options):
        return kernel[(1,)](triton.MockTensor(tl.float32), **options).asm["ttir"]

    def test_same(): assert code(same)
    def test_attribute(): assert f"{values.SIZE / 10}00000e+01" in code(attribute)
    def test_dtype(): assert f"to i{values.KIND[3:]}" in code(dtype)
    def test_alias(): assert f"math.{values.NAME}" in code(alias)
    def test_default(): assert f"{values.DEFAULT / 10}00000e+01" in code(default)
    def test_opaque(): assert f"{values.SIZE / 10}00000e+01" in code(opaque)
    def test_extern(): assert f"{values.SIZE / 10}00000e+01" in code(extern)
    def test_warns():
        with warnings.catch_warnings(record=True) as seen:
            code(warns)
        assert seen
    @pytest.mark.filterwarnings("ignore")
    def test_hushed(): code(hushed)
    def test_overridden():
        text = "tt.func public @overridden(%X: !tt.ptr<f32>) { tt.return }"
        pathlib.Path("own.ttir").write_text(text)
        code(overridden, ir_override="own.ttir")
    def test_hooked(monkeypatch):
        monkeypatch.setattr(triton.knobs.runtime, "add_stages_inspection_hook", lambda *_: ("", ""))
        code(hooked)
    def test_patched(monkeypatch):
        monkeypatch.setattr(tl.semantic.TritonSemantic, "minus", lambda self, x: x)
        code(patched)
    def test_method(monkeypatch):
        monkeypatch.setattr(tl.tensor, "abs", helper)
        code(method)
    def test_lenient(monkeypatch):
        if values.SIZE == 16:
            monkeypatch.setenv("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", "1")
            code(lenient)
        else:
            pytest.raises(triton.CompilationError, code, lenient)
"""
NEVER_KEPT = {"opaque", "extern", "warns", "hushed", "overridden", "hooked", "patched", "method"}
KERNELS = {"same", "attribute", "dtype", "alias", "default", "lenient", *NEVER_KEPT}


@pytest.fixture
def project(suite, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Files are edited within a second.
    shutil.copy(FAKE_TRITON_GPU, suite.path)
    suite.conftest("import triton_gpu")
    suite.write("values.py", BEFORE)
    suite.write("test_a.py", TESTS)
    return suite


def compiled_by(suite, *options):
    assert suite.run(*options, isolated=True).ret == 0
    (log := suite.path / "compiled.log").touch()
    names = set(log.read_text().split()) - {"C"}
    log.unlink()
    return names


def test_a_moved_folder_hits_and_no_edit_is_missed(project):
    assert compiled_by(project, "--gpushard-cache-dir=first") == KERNELS
    shutil.move(project.path / "first", project.path / "second")
    assert compiled_by(project, "--gpushard-cache-dir=second") == NEVER_KEPT
    project.write("values.py", AFTER)
    assert compiled_by(project, "--gpushard-cache-dir=second") == KERNELS - {"same"}


def test_a_damaged_kernel_is_compiled_again(project):
    options = ("--gpushard-cache-dir=kept", "-ksame or attribute or dtype or alias or default")
    kernels = compiled_by(project, *options)
    damage = {"__grp__attribute.json": '{"child', "dtype.json": "{}", "alias.cubin": "ELF"}
    for name, text in damage.items():
        next(project.path.glob(f"kept/**/{name}")).write_text(text)
    next(project.path.glob("kept/**/default.cubin")).unlink()
    assert compiled_by(project, *options) == kernels - {"same"}


def test_a_kernel_that_was_compiled_ahead_is_kept(project, gpushard, monkeypatch):
    options = ("--gpushard-cache-dir=kept", "--gpushard-compile-ahead", "-ktest_same")
    assert compiled_by(project, *options) == {"same"}
    assert gpushard("merge", "--update-timings").exit_code == 0
    (place,) = project.path.glob("kept/*/triton/*")
    shutil.rmtree(place)
    # A run deletes what it finds unmarked, so compile once it has begun.
    command = "subprocess.run([sys.executable, '-m', 'pytest_gpushard', 'kernels', 'compile'])"
    project.conftest(f"import subprocess, sys, triton_gpu\n{command}")
    assert compiled_by(project, *options) == set()
    assert len(list(place.glob("*/__grp__same.json"))) == 1
