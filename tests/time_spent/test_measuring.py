"""Real runs measure their compilers, fixtures and GPUs, and no test can tell."""

import json
import os
import shutil
import sys
import warnings
from types import ModuleType

import pytest

from pytest_gpushard.compat.compilers import CompilerHooks
from pytest_gpushard.time_spent import SPENT, report
from tests.fakes import FAKE_TRITON_GPU, needs_triton
from tests.fakes.gpus import FakeGpu


def time_spent(gpushard):
    return json.loads(gpushard("merge", "--json").stdout)["groups"][0]["time_spent"]


def compilers_by_test(suite):
    return {
        each.key.partition("::")[2]: {name for spent in SPENT.of(each) for name in spent.compiling}
        for each in suite.receipt().attempts
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_fixtures_of_any_scope_reach_every_report(suite, gpushard, monkeypatch, workers):
    tests = """
        import time, pytest

        @pytest.fixture(scope="module")
        def model(): time.sleep(0.2)

        @pytest.fixture
        def data():
            yield
            time.sleep(0.15)

        def test_a(model, data): time.sleep(0.1)
    """
    suite.write("test_a.py", tests)
    suite.run("--gpushard", f"-n{workers}").assert_outcomes(passed=1)
    receipt, spent = suite.receipt(), time_spent(gpushard)
    assert sum(spent["parts"].values()) == pytest.approx((workers or 1) * receipt.seconds, abs=0.01)
    assert spent["parts"]["fixtures"] >= 0.34
    assert spent["parts"]["tests"] >= 0.09
    assert list(SPENT.of(receipt.attempts[0])[0].shared) == ["model"]

    monkeypatch.setattr(report, "_LEAST_WALL_SECONDS", 0)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := suite.path / "summary.md"))
    assert "  Workers' time, " in gpushard("merge", "--html", "report.html").output
    assert "Workers' time, " in summary.read_text()
    assert "Where the time went" in (suite.path / "report.html").read_text()


def test_quick_fixtures_add_up_without_a_record_for_each_test(suite, gpushard):
    suite.conftest("@pytest.fixture(autouse=True)\ndef quick(): time.sleep(0.005)")
    suite.files(1, 60)
    suite.run("--gpushard")
    fixtures = time_spent(gpushard)["parts"]["fixtures"]
    assert fixtures >= 0.2
    assert sum(bool(each.attachments) for each in suite.receipt().attempts) <= fixtures / 0.099


def test_only_the_gpus_of_the_run_are_read(suite, gpushard, machine, monkeypatch, tmp_path):
    uuids = machine.nvidia([FakeGpu(f"GPU-{name}") for name in "abc"])
    for uuid, percent in zip(uuids, (100, 20, 40), strict=True):
        (tmp_path / f"{uuid}.busy").write_text(str(percent))
    monkeypatch.setenv("FAKE_GPU_SETTINGS", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,GPU-c")
    suite.write("test_a.py", "import os\ndef test_fork(): os.waitpid(os.fork() or os._exit(0), 0)")
    suite.run("--gpushard", isolated=True).assert_outcomes(passed=1)
    assert time_spent(gpushard)["gpu_busy"] == 0.3


@pytest.fixture
def build(monkeypatch):
    """A stand-in for a release of Triton that has only one of the names that we know."""

    def _build(name):
        warnings.warn("slow", stacklevel=2)
        raise ValueError(name)

    module = ModuleType("triton.runtime.build")
    module._build = _build
    for name in [each for each in sys.modules if each.startswith("triton.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", ModuleType("triton"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_a_hook_changes_no_traceback_and_no_place_of_a_warning(build):
    def call():
        with pytest.warns(match="slow") as caught, pytest.raises(ValueError, match="x") as error:
            build._build("x")
        shown = [each.name for each in error.traceback if not str(each.path).startswith("<")]
        return caught[0].filename, caught[0].lineno, shown

    hooks, real, before = CompilerHooks(), build._build, call()
    hooks.install("triton")
    assert call() == before
    assert [kind for kind, *_ in hooks.spans] == ["triton"]
    hooks.stop()
    assert build._build is real


def test_a_module_that_only_has_a_compiler_s_name_is_left_alone(suite, monkeypatch):
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    suite.write("jax.py", "")
    suite.write("test_a.py", "import jax\ndef test_a(): assert not hasattr(jax, 'monitoring')")
    suite.run("--gpushard", "-Werror").assert_outcomes(passed=1)


TRITON_TESTS = """
    import time, triton, triton.language as tl

    heard = []
    triton.knobs.compilation.listener = lambda **event: heard.append(event)

    def bench(call, **options):
        call()
        time.sleep(0.1)
        return [1.0, 1.0, 1.0]

    @triton.jit
    def kernel(size, N: tl.constexpr): pass

    def test_tuned():
        configs = [triton.Config({"N": 1}), triton.Config({"N": 2})]
        triton.autotune(configs, [], do_bench=bench)(kernel)[(1,)](8)
        assert len(heard) == 2

    def test_own_cache(monkeypatch, tmp_path):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        kernel[(1,)](8, 3)

    def test_from_the_cache():
        kernel.device_caches.clear()
        kernel[(1,)](8, 2)
"""


@needs_triton
def test_triton_is_timed_beside_the_suite_s_listener_and_ours(suite, monkeypatch, tmp_path):
    shutil.copy(FAKE_TRITON_GPU, suite.path)
    suite.conftest("import triton_gpu")
    suite.write("test_a.py", TRITON_TESTS)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    suite.run("--gpushard-compile-ahead", isolated=True).assert_outcomes(passed=3)
    assert compilers_by_test(suite) == {
        "test_tuned": {"triton", "other"},
        "test_own_cache": {"other"},
        "test_from_the_cache": {"other"},
    }
    tuned = suite.receipt().attempts[0]
    (spent,) = SPENT.of(tuned)
    assert spent.compiling_to_tune >= 0.9 * spent.compiling["triton"]
    assert 0.19 <= spent.tuning <= tuned.elapsed - sum(spent.compiling.values())


TORCH_TESTS = """
    import torch

    def test_compile():
        torch.compiler.reset()
        assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
"""


@pytest.mark.skipif("REQUIRE_VOUCHED" not in os.environ, reason="tox's `vouched` runs it")
def test_torch_compile_is_timed_after_a_reset(suite):
    suite.write("test_a.py", TORCH_TESTS)
    suite.run("--gpushard", isolated=True).assert_outcomes(passed=1)
    assert compilers_by_test(suite) == {"test_compile": {"other"}}
