"""Compile ahead with the real Triton, for a GPU that is not there.

Compiling is slow, so every test checks several things.
"""

import gzip
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_gpushard.kernels.ahead import pool
from tests.fakes import FAKE_TRITON_GPU, needs_triton
from tests.suite import is_running, wait_for

pytestmark = needs_triton

AHEAD = "--gpushard-compile-ahead"
KERNELS = """
    import os
    import triton
    import triton.language as tl
    import settings
    from triton.language import exp

    FACTOR = tl.constexpr(2)

    @triton.jit
    def twice(x): return exp(x) * 2

    @triton.autotune([triton.Config({"N": 16}), triton.Config({"N": 32}, num_warps=2)], [])
    @triton.jit
    def tuned(X, N: tl.constexpr):
        tl.store(X + tl.arange(0, N), twice(1.0) * FACTOR)

    @triton.jit
    def typed(X, KIND: tl.constexpr, NAME: tl.constexpr):
        tl.static_assert(NAME == "fp32")
        tl.store(X, tl.full((), 1, KIND))

    @triton.jit
    def hidden(X): tl.store(X, settings.VALUE)
"""
TESTS = """
    import pytest, triton, triton.language as tl
    import kernels

    X = triton.MockTensor(tl.float32)
    triton.runtime.driver.active.utils  # As with any use of the GPU, only a test's process gets by.

    def test_tuned(): kernels.tuned[(1,)](X)
    def test_typed(): kernels.typed[(1,)](X, tl.float16, "fp32")
    def test_typed_again(): kernels.typed[(1,)](X, tl.float16, "fp32")

    def test_inner():
        import triton.language as local
        STEP = tl.constexpr(3)

        @triton.jit
        def helper(x): return x + STEP

        @triton.jit
        def inner(X, F: tl.constexpr): local.store(X, helper(F(1.0)) + kernels.twice(1.0))
        inner[(1,)](X, helper)

    def test_hidden(monkeypatch):
        monkeypatch.setattr(kernels.settings, "VALUE", 2.0)
        kernels.hidden[(1,)](X)

    @pytest.mark.serial
    def test_alone(): kernels.typed[(1,)](X, tl.float64, "fp32")
"""


@pytest.fixture
def project(suite, monkeypatch, tmp_path):
    shutil.copy(FAKE_TRITON_GPU, suite.path)
    suite.conftest("import triton_gpu")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Files are edited within a second.
    return suite


def run(suite, *options):
    """Return the output of a run that passes, and what its tests really compiled."""
    result = suite.run(AHEAD, *options, isolated=True)
    assert result.ret == 0
    log = suite.path / "compiled.log"
    compiled = sorted(log.read_text().split()) if log.exists() else []
    log.unlink(missing_ok=True)
    return result.stdout.str(), compiled


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def listed(suite):
    content = gzip.decompress((suite.path / "gpushard-kernels.json.gz").read_bytes())
    return json.loads(content)["configs"]["default"]


@pytest.mark.usefixtures("no_shortcuts")
def test_todays_source_is_compiled_with_no_gpu_and_hits_at_another_path(
    project, gpushard, tmp_path, monkeypatch
):
    kernels = project.write("kernels.py", KERNELS)
    project.write("settings.py", "VALUE = 1.0")
    project.write("test_a.py", TESTS)
    output, compiled = run(project)
    assert [name for name in compiled if name != "C"] == [
        *("hidden", "inner", "tuned", "tuned", "typed", "typed")
    ]
    assert "with 0 of 6 Triton kernels ready" in output
    assert "no kernel list yet" in output
    assert (
        "2 kernels (33%) cannot be compiled ahead: 1 reading a value that Triton's cache key "
        "leaves out, 1 in a test that runs alone"
    ) in output

    merged = gpushard("merge", "--update-timings", "--html=report.html").output
    assert "gpushard-kernels.json.gz: 4 kernels of 4 tests" in merged
    for report in (merged, (project.path / "report.html").read_text()):
        assert "0 of 6 Triton kernels ready." in report
    tests = listed(project)["tests"]
    assert tests["test_a.py::test_typed"] == tests["test_a.py::test_typed_again"]

    edit(kernels, "exp(x) * 2", "exp(x) + 2")
    edit(kernels, "tl.constexpr(2)", "tl.constexpr(5)")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cpu-job"))
    with monkeypatch.context() as patch:  # That job has installed Triton in another place.
        (elsewhere := tmp_path / "site-packages").mkdir()
        (elsewhere / "triton").symlink_to(Path(importlib.util.find_spec("triton").origin).parent)
        patch.setenv("PYTHONPATH", str(elsewhere), prepend=os.pathsep)
        assert gpushard("kernels", "compile").output.startswith("Compiled 4 kernels ahead, in ")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(shutil.move(tmp_path / "cpu-job", tmp_path / "gpu")))
    (project.path / "gpushard-kernels.json.gz").unlink()  # So that only the moved cache can help.
    output, compiled = run(project)
    # Triton 3.6 builds a launcher for each signature, and only "hidden" has one of its own.
    assert compiled in (["hidden", "typed"], ["C", "hidden", "typed"])
    assert "with 4 of 6 Triton kernels ready" in output
    figures = json.loads(gpushard("merge", "--json").stdout)["groups"][0]["compiling"]
    assert (figures["kernels"], figures["ready"]) == (6, 4)
    assert "4 kernels of 4 tests" in gpushard("merge", "--update-timings").output
    for launcher in tmp_path.glob("gpu/*/__triton_launcher*"):
        assert b"libcuda.so.1" in launcher.read_bytes()


ASKS_THE_GPU = {
    "lib/__init__.py": "open('imported.log', 'a').write('.')",
    "lib/device.py": """
        import os
        IS_NEW = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    """,
    "lib/ops.py": """
        import triton, triton.language as tl
        from .device import IS_NEW

        WIDTH = tl.constexpr(32 if IS_NEW else 16)
        SCALE = tl.constexpr(2)
        if not IS_NEW:
            @triton.jit
            def exp(x): return x
            log = None
        else:
            @triton.jit
            def exp(x): return tl.exp(x) * WIDTH
            log = tl.log
    """,
    "lib/kernels.py": """
        import triton, triton.language as tl
        from lib import ops
        from lib.ops import SCALE, WIDTH, exp, log

        @triton.jit
        def named(X): tl.store(X + tl.arange(0, WIDTH), log(exp(tl.load(X))) * SCALE)
        @triton.jit
        def dotted(X): tl.store(X, ops.exp(tl.load(X)))
        @triton.jit
        def product(X):
            at = X + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
            tl.store(at, tl.dot(tl.load(at), tl.load(at)))
    """,
    "test_a.py": """
        import os, triton, triton.language as tl
        from lib import kernels

        def code(kernel): return kernel.warmup(triton.MockTensor(tl.float32), grid=(1,)).asm["ttir"]

        def test_as_inductor_does(): os.environ.setdefault("TRITON_CACHE_DIR", "inductor")
        def test_named(): assert "math.exp" in code(kernels.named)
        def test_dotted(): assert "math.exp" in code(kernels.dotted)

        def test_product(monkeypatch):
            monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")
            assert "tf32x3" in code(kernels.product)

        def test_own_home(monkeypatch, tmp_path):
            monkeypatch.setenv("TRITON_HOME", str(tmp_path))
            kernels.dotted.warmup(triton.MockTensor(tl.float64), grid=(1,))
            assert list(tmp_path.rglob("dotted.cubin"))
    """,
}


def test_names_keep_the_meaning_that_the_gpu_gave_them(project, gpushard, tmp_path, monkeypatch):
    for name, text in ASKS_THE_GPU.items():
        project.write(name, text)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "first"))
    run(project)
    gpushard("merge", "--update-timings")

    edit(project.path / "lib/ops.py", "constexpr(2)", "constexpr(3)")
    (project.path / "imported.log").unlink()
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "second"))
    assert gpushard("kernels", "compile").output.startswith("Compiled 3 kernels ahead, in ")
    assert not (project.path / "imported.log").exists()
    (project.path / "gpushard-kernels.json.gz").unlink()
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")  # It does not concern a kernel with no dot.
    output, compiled = run(project)
    assert (compiled, "3 of 4 Triton kernels ready" in output) == (["dotted"], True)


BEGUN = """
    import os, pathlib, time, triton, triton.language as tl

    @triton.constexpr_function
    def meet(name):
        load = print.__self__.__import__  # A plain import would keep it from the pool.
        os, time = load("os"), load("time")
        if "MEET" in os.environ:
            os.mkdir(f"{name}-begun")
            while not os.path.exists("tests-begun"):
                time.sleep(0.01)
        return 1.0

    @triton.jit
    def kernel(X, NAME: tl.constexpr): tl.store(X, meet(NAME))

    def test():
        while "MEET" in os.environ and not os.path.exists("pools-begun"):
            time.sleep(0.01)
        pathlib.Path("tests-begun").touch()
        kernel.warmup(triton.MockTensor(tl.float32), "pools", grid=(1,))
"""


def test_a_test_waits_for_a_kernel_that_the_pool_has_begun(
    project, gpushard, tmp_path, monkeypatch
):
    project.write("test_a.py", BEGUN)
    run(project)
    gpushard("merge", "--update-timings")
    config = listed(project)
    config["kernels"][0]["seconds"] = 60  # The test's patience must outlast a busy machine.
    write_list(project, config)
    monkeypatch.setenv("MEET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    output, compiled = run(project)
    assert (compiled, "1 of 1 Triton kernel ready" in output) == ([], True)


C_MODULES = """
    import pathlib, pytest
    from triton.runtime.build import compile_module_from_src

    def build(monkeypatch, cache, source="int one;", **options):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
        compile_module_from_src(source, "module", **options)
        (file,) = (each for each in cache.rglob("*") if each.is_file())
        return file.read_bytes()

    @pytest.mark.parametrize("again", range(3))
    def test_same(monkeypatch, tmp_path, again): assert b"one" in build(monkeypatch, tmp_path)

    def test_source(monkeypatch, tmp_path):
        assert b"two" in build(monkeypatch, tmp_path, "int two;")

    def test_flags(monkeypatch, tmp_path):
        assert b"three" in build(monkeypatch, tmp_path, ccflags=["-Done=three"])

    def test_header(monkeypatch, tmp_path):
        for name in ("four", "five"):
            (tmp_path / "own.h").write_text(f"int {name};")
            options = {"include_dirs": [str(tmp_path)]}
            built = build(monkeypatch, tmp_path / name, "#include <own.h>", **options)
            assert name.encode() in built

    @pytest.mark.serial
    def test_alone(monkeypatch, tmp_path): build(monkeypatch, tmp_path)
"""


def test_a_run_builds_each_c_module_once_whatever_caches_its_tests_choose(project):
    project.write("test_a.py", C_MODULES)
    assert run(project)[1] == ["C"] * 6


SPECIALIZED_WARPS = """
    import triton
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def part(X): gl.store(X, 1.0)

    @gluon.jit
    def split(X): gl.warp_specialize([(part, (X,)), (part, (X,))], [4], [48])

    def test():
        kernel = split.warmup(triton.MockTensor(gl.float32), grid=(1,), num_warps=4)
        assert kernel.metadata.num_warps == 8
"""


def test_a_kernel_keeps_an_option_that_the_compiler_overwrites(
    project, gpushard, tmp_path, monkeypatch
):
    project.write("test_a.py", SPECIALIZED_WARPS)
    assert run(project)[1] == ["split"]
    gpushard("merge", "--update-timings")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    assert gpushard("kernels", "compile").output.startswith("Compiled 1 kernel ahead")
    assert run(project)[1] == []


PATCHED = """
    import functools, os, sys, pytest, triton, triton.language as tl
    from triton.language import exp

    IS_LOG = tl.constexpr("PATCH" in os.environ)

    @triton.jit
    def imported(X): tl.store(X, exp(tl.load(X)))
    @triton.jit
    def attribute(X): tl.store(X, tl.sin(tl.load(X)))
    @triton.jit
    def wrapped(X): tl.store(X, tl.cos(tl.load(X)))
    @triton.jit
    def helper(X): tl.store(X, tl.sigmoid(tl.load(X)))
    @triton.jit
    def untouched(X): tl.store(X, tl.sum(tl.floor(tl.load(X + tl.arange(0, 2)))).to(tl.float32))
    @triton.jit
    def deep(X): tl.store(X, tl.sigmoid(tl.load(X)))
    @triton.jit
    def method(X): tl.store(X, tl.load(X).sqrt())
    @triton.jit
    def by_default(x, IS_LOG: tl.constexpr = IS_LOG): return tl.log(x) if IS_LOG else x
    @triton.jit
    def default(X): tl.store(X, by_default(tl.load(X)))
    @triton.jit
    def own(x): return tl.log(x)

    class Settings: IS_LOG = False
    SETTINGS, step = tl.constexpr(Settings), tl.exp
    @triton.constexpr_function
    def is_log():
        import test_a
        return test_a.Settings.IS_LOG
    @triton.jit
    def importing(X): tl.store(X, tl.log(tl.load(X)) if is_log() else 1.0)
    @triton.jit
    def in_class(X): tl.store(X, tl.log(tl.load(X)) if SETTINGS.value.IS_LOG else 1.0)
    @triton.jit
    def assigned(X, UNUSED: tl.constexpr = step is None):
        step = step(tl.load(X))
        tl.store(X, step)

    @functools.wraps(tl.cos)
    def spy(x, _semantic=None): return tl.log(x, _semantic=_semantic)

    PATCHES = {
        "imported": (sys.modules[__name__], "exp", tl.log),
        "default": (sys.modules[__name__], "IS_LOG", tl.constexpr(False)),
        "attribute": (tl, "sin", tl.log),
        "wrapped": (tl, "cos", spy),
        "helper": (tl, "sigmoid", own),
        "deep": (tl.math, "exp", tl.log),
        "method": (tl.tensor, "sqrt", tl.tensor.log),
        "importing": (Settings, "IS_LOG", True),
        "in_class": (Settings, "IS_LOG", True),
        "assigned": (sys.modules[__name__], "step", tl.log),
    }

    @pytest.mark.parametrize("name", [*PATCHES, "untouched"])
    def test(name, monkeypatch):
        if is_patched := "PATCH" in os.environ and name != "untouched":
            monkeypatch.setattr(*PATCHES[name])
        kernel = globals()[name].warmup(triton.MockTensor(tl.float32), grid=(1,))
        assert ("math.log" in kernel.asm["ttir"]) == is_patched
"""


def test_a_test_that_begins_to_patch_a_name_gets_the_patched_kernel(
    project, gpushard, tmp_path, monkeypatch
):
    project.write("test_a.py", PATCHED)
    run(project)
    gpushard("merge", "--update-timings")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "ahead"))
    assert gpushard("kernels", "compile").output.startswith("Compiled 9 kernels ahead")
    shutil.copytree(tmp_path / "ahead", tmp_path / "shared")
    monkeypatch.setenv("PATCH", "1")
    assert run(project)[1] == [
        *("assigned", "attribute", "deep", "default", "helper", "imported", "importing"),
        *("in_class", "method", "wrapped"),
    ]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "shared"))
    project.run(isolated=True).assert_outcomes(passed=11)  # Nor is a plain run misled.


FATES = """
    import os, time, triton, triton.language as tl
    from triton.language import exp

    @triton.constexpr_function
    def fate(how):
        load = print.__self__.__import__  # A plain import would keep it from the pool.
        if load("os").environ.get("FATES"):
            load("warnings").warn("old") if how == "warn" else None
            {"crash": load("os").abort, "hang": load("signal").pause}[how]()
        return 1.0

    @triton.jit
    def unlucky(X, HOW: tl.constexpr): tl.store(X, fate(HOW))
    @triton.jit
    def fine(X): tl.store(X, 1.0)
    @triton.jit
    def removed(X): tl.store(X, 2.0)
    @triton.jit
    def renamed(X): tl.store(X, 3.0)
    @triton.jit
    def broken(X): tl.store(X, 4.0)
    @triton.jit
    def aliased(X): tl.store(X, exp(5.0))
"""
FATAL_IMPORT = """
    import os, triton, triton.language as tl
    if "FATES" in os.environ: os.abort()
    def name(specialization): return "fatal"
    @triton.jit(repr=name)  # Only an import can give this function.
    def fatal(X): tl.store(X, 1.0)
"""
FATE_TESTS = """
    def test_all():
        import triton, triton.language as tl, kernels, fatal
        X = triton.MockTensor(tl.float32)
        for name in ("fine", "removed", "renamed", "broken", "aliased"):
            getattr(kernels, name).warmup(X, grid=(1,))
        fatal.fatal.warmup(X, grid=(1,))
        for how in ("crash", "hang", "warn"):
            kernels.unlucky.warmup(X, how, grid=(1,))
"""


def test_a_kernel_that_cannot_be_compiled_is_counted_and_skipped(
    project, gpushard, tmp_path, monkeypatch
):
    kernels = project.write("kernels.py", FATES)
    project.write("fatal.py", FATAL_IMPORT)
    # The suite first imports Triton within a test.
    project.conftest("")
    project.write("test_a.py", FATE_TESTS.replace("import triton,", "import triton_gpu, triton,"))
    run(project)
    assert "9 kernels of 1 test" in gpushard("merge", "--update-timings").output

    edit(kernels, "def removed", "def other")
    edit(kernels, "def renamed(X): tl.store(X", "def renamed(Y): tl.store(Y")
    edit(kernels, "4.0", "tl.nonsense")
    edit(kernels, "import exp", "import exp2 as exp")  # It is compiled as it now reads.
    add_hostile_recipes(project)
    monkeypatch.setenv("FATES", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(pool, "MIN_SECONDS", 3.0)
    monkeypatch.setattr(pool, "NICENESS", 0)  # Or other tests would use up those seconds.
    monkeypatch.setattr(pool, "_SLACK", 0)
    result = gpushard("kernels", "compile", "--json")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["compiled"]) == (0, 2)
    assert sorted((each["name"], each["reason"]) for each in data["skipped"]) == [
        ("broken", "failed"),
        ("fatal", "crashed"),
        ("fine", "gone"),
        ("fine", "with an argument that is no plain value"),
        ("fine", "with an option that names files or flags"),
        ("removed", "gone"),
        ("renamed", "with another signature now"),
        ("unlucky", "crashed"),
        ("unlucky", "hung"),
        ("unlucky", "warning as it compiles"),
    ]
    assert not (project.path / "evaluated").exists()


def add_hostile_recipes(suite):
    config = listed(suite)
    (fine,) = (each["recipe"] for each in config["kernels"] if each["recipe"]["name"] == "fine")
    details = json.loads(fine["details"])
    suite.write("payload.py", "open('evaluated', 'w')\ndef fine(X): pass")
    for change in (
        {"signature": {"X": "tensordesc<fp32[8],open('evaluated','w')>"}},
        {"options": {"ptx_options": "--output-file=evaluated"}},
        {"function": details["function"] | {"module": "payload"}},
    ):
        config["tests"]["test_a.py::test_all"].append(len(config["kernels"]))
        config["kernels"].append({"recipe": fine | {"details": json.dumps(details | change)}})
    write_list(suite, config)


def write_list(suite, config):
    text = json.dumps({"version": 1, "configs": {"default": config}})
    (suite.path / "gpushard-kernels.json.gz").write_bytes(gzip.compress(text.encode()))


WAITING = """
    import json, os, pathlib, time, triton, triton.language as tl

    def name(specialization): return "{name}"

    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        pathlib.Path("compiler.json").write_text(json.dumps([os.getpid(), os.nice(0)]))

    @triton.jit(repr=name)  # So that the compiler must import this file.
    def {name}(X): tl.store(X, 1.0)

    def test():
        cache = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
        while "WAIT" in os.environ and not list(cache.glob("*/__grp__{name}.json")):
            time.sleep(0.05)
        time.sleep(float(os.environ.get("WAIT", 0)))
        {name}.warmup(triton.MockTensor(tl.float32), grid=(1,))
"""


def test_a_shard_compiles_its_own_kernels_beside_the_run(project, gpushard, tmp_path, monkeypatch):
    for name in ("a", "b"):
        project.write(f"test_{name}.py", WAITING.format(name=name))
    monkeypatch.setenv("GPUSHARD_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("GPUSHARD_CACHE", "fresh")
    run(project)
    assert "with a new kernel list" in gpushard("merge", "--push").output
    project.ran()

    monkeypatch.setenv("WAIT", "0")
    output, compiled = run(project, "--shard=2/2", "-n1", "--gpushard-keep-cache=kept")
    assert (compiled, "1 of 1 Triton kernel ready" in output) == ([], True)
    (test,) = project.ran()
    assert [each.stem for each in project.path.glob("kept/*/triton/*/*.cubin")] == [test[5]]
    assert not (tmp_path / "cache").exists()
    note = project.path / "compiler.json"
    pid, niceness = json.loads(note.read_text())
    assert (niceness, is_running(pid)) == (19, False)

    note.unlink()
    monkeypatch.setenv("WAIT", "60")
    with project.start(AHEAD) as process:
        wait_for(lambda: note.exists() and note.read_text())
        os.kill(process.pid, signal.SIGKILL)
        wait_for(lambda: not is_running(json.loads(note.read_text())[0]))


def test_nothing_is_compiled_ahead_with_caching_off(suite, monkeypatch):
    suite.files(1, 1)
    suite.write("gpushard-kernels.json.gz", "Reading this would give a warning.")
    assert "warning" not in suite.run(AHEAD, "--gpushard-cache=off").stdout.str()
    result = suite.run(AHEAD)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*warning: *gpushard-kernels.json.gz is not JSON*as usual."])


def test_an_unknown_triton_is_named_and_the_tests_run(suite):
    suite.write("triton.py", "__version__ = '4.0.0'")
    suite.write("test_a.py", "import triton\ndef test(): pass")
    recipe = dict.fromkeys(("module", "name", "target", "details"), "x")
    config = {"kernels": [{"recipe": recipe}], "tests": {"test_a.py::test": [0]}}
    suite.write(
        "gpushard-kernels.json.gz", json.dumps({"version": 1, "configs": {"default": config}})
    )
    result = suite.run(AHEAD, isolated=True)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*warning: *knows Triton 3.6 to *this is Triton 4.0.0*as usual."])
    command = [sys.executable, "-m", "pytest_gpushard", "kernels", "compile"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "this is Triton 4.0.0" in done.stderr) == (0, True)
