"""The setting ``autotune``, with the real Triton and a GPU that is not there."""

import gzip
import json
import shutil

import pytest

from pytest_gpushard.kernels.autotune import TUNINGS, Tuning, Winners, refreshed_winners
from pytest_gpushard.model import Attempt, FileTimings, TimingTable
from tests.fakes import FAKE_TRITON_GPU, needs_triton

KERNELS = """
    import triton, triton.language as tl
    from triton.runtime import Autotuner

    def note(*words):
        print(*words, file=open("events.log", "a"))

    class Tensor(triton.MockTensor):
        def zero_(self): note("zeroed")

    class Subclass(Autotuner):
        def prune_configs(self, kwargs):
            return [each for each in super().prune_configs(kwargs) if each.kwargs["N"] != 2]

    def config(size):
        return triton.Config({"N": size}, pre_hook=lambda arguments: note("hook", size))

    def largest_wins(call, quantiles):
        call()
        note("timed")
        return [-int(open("events.log").read().rsplit("hook", 1)[1].split()[0])] * 3

    @triton.jit
    def helper(x): return x + 1

    @triton.jit
    def fill(X, size, N: tl.constexpr):
        tl.static_assert(N != 4)
        tl.store(X + tl.arange(0, N), helper(1.0))

    configs = list(map(config, (2, 4, 8, 16)))
    tuned = Subclass(fill, fill.arg_names, configs, ["size"], ["X"], None, do_bench=largest_wins)
"""
TESTS = """
    import pytest, triton.language as tl
    from kernels import Tensor, note, tuned

    def launch(size):
        tuned[(1,)](Tensor(tl.float32), size)
        note("chose", tuned.best_config.kwargs["N"])

    def test_passes(): launch(3)

    def test_fails():
        launch(3)
        assert 0

    @pytest.mark.gpu_regression
    def test_speed(): launch(3)
"""


@pytest.fixture
def run(suite, monkeypatch, tmp_path):
    """A function that gives a run's result, and what happened for each of the three tests."""
    shutil.copy(FAKE_TRITON_GPU, suite.path)
    suite.conftest("import triton_gpu")
    suite.write("kernels.py", KERNELS)
    suite.write("test_a.py", TESTS)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Files are edited within a second.

    def run(*options):
        shutil.rmtree(suite.path / ".gpushard", ignore_errors=True)
        result = suite.run("--gpushard", *options, isolated=True)
        result.assert_outcomes(passed=2, failed=1)
        log = suite.path / "events.log"
        events = log.read_text().replace("\n", ", ")
        log.unlink()
        return result, events

    return run


TUNES = "timed, zeroed, hook 16, chose 16, "


@needs_triton
def test_reuse_takes_a_winner_until_a_callee_changes(suite, gpushard, run):
    result, events = run("--gpushard-compile-ahead")
    assert events.endswith(f"{TUNES}hook 16, chose 16, hook 16, chose 16, ")
    result.stdout.fnmatch_lines(["*- autotune configs (full) -*", "kernels.fill: N: 16, *"])
    assert "kernels.fill: N: 16" in suite.receipt().attempts[1].details
    merged = gpushard("merge", "--update-timings").output
    assert "2 kernels of 3 tests, and 1 autotune winner" in merged
    assert "left out" not in merged

    # Lines above a kernel are no change. The regression test tunes for itself.
    kernels = suite.write("kernels.py", "\n\n" + KERNELS)
    result, events = run("--gpushard-autotune=reuse", "--gpushard-compile-ahead", "-n1")
    assert events.startswith("zeroed, hook 16, chose 16, hook 16, chose 16, ")
    assert events.endswith(TUNES)
    merged = gpushard("merge", "--update-timings").output
    assert "Autotuning was left out: 1 of 2 choices of a config took the recorded winner" in merged
    listed = json.loads(gzip.decompress((suite.path / "gpushard-kernels.json.gz").read_bytes()))
    flags = [each.get("only_timed", False) for each in listed["configs"]["default"]["kernels"]]
    assert (listed["version"], sorted(flags)) == (2, [False, True])

    kernels.write_text(kernels.read_text().replace("x + 1", "x + 2"))
    _, events = run("--gpushard-autotune=reuse")
    assert events.endswith(f"{TUNES}hook 16, chose 16, hook 16, chose 16, ")
    (group,) = json.loads(gpushard("merge", "--json").stdout)["groups"]
    assert group["autotuning"] == {"tuned": 1, "reused": 0, "first": 0}


@needs_triton
def test_first_takes_the_first_config_that_is_allowed_and_launches(gpushard, run):
    result, events = run("--gpushard-autotune=first")
    assert events.startswith("zeroed, hook 4, zeroed, hook 8, chose 8, hook 8, chose 8, ")
    assert events.endswith(TUNES)
    result.stdout.fnmatch_lines(["*- autotune configs (first) -*", "kernels.fill: N: 8, *"])
    assert "took the first config that launches" in gpushard("merge").output


@needs_triton
def test_the_hook_keeps_no_tuner_alive_and_takes_any_keyword(suite, run):
    suite.write(
        "test_a.py",
        """
        import gc, weakref, triton, triton.language as tl

        def test():
            @triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], [])
            @triton.jit
            def kernel(tuner): tl.store(tuner, 1.0)
            kernel[(1,)](tuner=triton.MockTensor(tl.float32))
            gone = weakref.ref(kernel)
            del kernel
            gc.collect()
            assert gone() is None
        """,
    )
    suite.run("--gpushard-autotune=first", isolated=True).assert_outcomes(passed=1)


@needs_triton
def test_a_winner_belongs_to_all_that_decides_its_tuning(pytester):
    pytester.makepyfile(
        sizes="WIDTH = 1",
        script="""
        import sizes, triton, triton.language as tl
        from pytest_gpushard.kernels.autotune.triton_digests import digests_of

        @triton.jit
        def fill(X, N: tl.constexpr): tl.store(X + tl.arange(0, N), sizes.WIDTH)

        def digests(*arguments, heuristic=lambda given: 2, **options):
            kernel = triton.heuristics({"N": heuristic})(fill)
            return digests_of(triton.autotune([], [], **options)(kernel), arguments)

        assert digests() == digests(3, heuristic=lambda given: 2)
        found = [("", ""), digests(), digests(fill), digests(heuristic=lambda given: 4)]
        found += digests(restore_value=["X"]), digests(reset_to_zero=["X"])
        for prune in (lambda configs: configs[1:], lambda configs: configs[2:]):
            found.append(digests(prune_configs_by={"early_config_prune": prune}))
        sizes.WIDTH = 2
        found.append(digests())
        assert len(set(found)) == len(found)
        """,
    )
    assert pytester.runpython("script.py").ret == 0


def test_winners_go_with_an_edit_a_failure_or_their_file():
    old = {
        "kept": Winners("a", "t.py", {"small": "N: 1", "large": "N: 2", "odd": "N: 1"}),
        "edited": Winners("b", "t.py", {"small": "N: 1"}),
        "not run": Winners("c", "t.py", {"small": "N: 1"}),
        "deleted": Winners("d", "gone.py", {"small": "N: 1"}),
    }
    tunings = TUNINGS.holding(
        Tuning("a", "tuned", "N: 4", "kept", "large"),
        Tuning("a", "first", "N: 8", "kept", "small"),
        Tuning("b", "tuned", "N: 4", "new", "small"),
        Tuning("interpreted", "tuned", "N: 4"),
    )
    odd = TUNINGS.holding(Tuning("a", "tuned", "N: 4", "kept", "odd"))
    attempts = [
        Attempt("u.py::test_odd", "failed", attachments=odd),
        Attempt("u.py::test_odd", "passed", attachments=odd),
        Attempt("u.py::test", "passed", attachments=tunings),
    ]
    assert refreshed_winners(old, attempts, TimingTable({"t.py": FileTimings()})) == {
        "kept": Winners("a", "t.py", {"small": "N: 1", "large": "N: 4"}),
        "not run": old["not run"],
        "new": Winners("b", "u.py", {"small": "N: 4"}),
    }
