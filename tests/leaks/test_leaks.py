"""The leak check: the host's probes for real, and the GPUs' against stand-ins."""

import gc
import json
import platform
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard import walltime
from pytest_gpushard.leaks.probes import Meter, PinnedProbe, TorchProbe
from pytest_gpushard.leaks.verdict import Judge
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.support.text import parse_size, size_text

MODE = "--gpushard-mode=mem-leak-check"

TORCH = """
import weakref
live, workspaces = weakref.WeakSet(), []
class Tensor:
    dtype, device = "float32", "cuda:1"
    def __init__(self, *shape):
        self.shape = shape
        cuda.started = True
        live.add(self)
class cuda:
    started = False
    is_initialized = lambda: cuda.started
    device_count = lambda: 2
    empty_cache = lambda: None
    class CUDAGraph:
        def capture_begin(self): workspaces.append(Tensor(1))
    def memory_stats_as_nested_dict(index):
        assert cuda.started
        return {"allocated_bytes": {"all": {"current": 512 * len(live) * index}}}
class _C:
    _cuda_clearCublasWorkspaces = workspaces.clear
"""


def verdicts(suite):
    """The leak check's word on each test, by name."""
    attempts = suite.receipt().attempts
    return {a.key.rpartition("::")[2]: a.growth[0].verdict if a.growth else "" for a in attempts}


def check(suite, *arguments):
    # pytester's recorder would keep every traceback alive in a run within this process.
    return suite.run(MODE, *arguments, isolated=True)


@pytest.mark.parametrize("options", [("-n0",), ("-n1", "--reruns=2")])
def test_only_growth_that_repeats_fails(suite, options):
    suite.write("torch.py", TORCH)
    suite.write(
        "test_ops.py",
        """
        import functools, unittest, pytest, torch
        RESULTS, RUNS = [], []
        def test_before_any_device(): pass
        def test_leaks():
            RESULTS.append(torch.Tensor(2, 3))
        @pytest.fixture
        def leaky(): RESULTS.append(torch.Tensor(1))
        def test_fixture_leaks(leaky): pass
        @pytest.fixture
        def tidy(): return torch.Tensor(1)
        def test_fixture_value(tidy): pass
        @pytest.fixture(scope="module")
        def wide(): return torch.Tensor(1)
        def test_wide_fixture(wide): pass
        compiled = functools.cache(torch.Tensor)
        def test_cache(): compiled(1)
        def test_workspace_for_each_stream(): torch.workspaces.append(torch.Tensor(1))
        def test_cycle():
            cycle = [torch.Tensor(1)]
            cycle.append(cycle)
        def test_fails():
            tensor = torch.Tensor(1)
            assert 0
        def test_after_a_failure(): pass
        def test_runs_once():
            RUNS.append(torch.Tensor(1))
            assert len(RUNS) == 1
        @pytest.mark.no_leak_check
        def test_exempt(): test_leaks()
        class TestPlain:
            def test_self(self): self.tensor = torch.Tensor(1)
        class TestUnit(unittest.TestCase):
            def setUp(self): self.tensor = torch.Tensor(1)
            def test_unit_clean(self): pass
            def test_unit_leaks(self): RESULTS.append(self.tensor)
        """,
    )
    result = check(suite, *options)
    outcomes = result.parseoutcomes()
    assert (outcomes["passed"], outcomes["failed"]) == (11, 4)
    assert {name: verdict for name, verdict in verdicts(suite).items() if verdict} == {
        "test_leaks": "leak",
        "test_fixture_leaks": "leak",
        "test_unit_leaks": "leak",
        "test_cache": "once",
        "test_workspace_for_each_stream": "once",
        "test_runs_once": "unconfirmed",
    }
    assert suite.ran().count("test_ops.py::test_fixture_value") == 1
    result.stdout.fnmatch_lines(
        [
            "Memory leak: 512 B a run (torch, cuda:1).",
            "  torch on cuda:1 grew on each repeat: 512, 512, 512 bytes",
            "What leaked:",
            "  Tensor of shape (2, 3) and float32 on cuda:1, allocated at test_ops.py:6, "
            "held by test_ops.RESULTS[[]4[]]",
        ]
    )


GRAPH = "GRAPH = torch.cuda.CUDAGraph(); GRAPH.capture_begin()"


@pytest.mark.parametrize("made", ["on import", "before a release", "after a release"])
def test_no_workspace_is_freed_while_a_graph_is_alive(suite, made):
    suite.write("site/torch.py", TORCH)
    suite.write("pytest.ini", "[pytest]\npythonpath = site")
    suite.write(
        "test_ops.py",
        f"""
        import torch
        KEPT = []
        {GRAPH * (made == "on import")}
        def test_first(): {"KEPT.append(torch.Tensor(1))" if made == "after a release" else "pass"}
        def test_captures():
            global GRAPH
            {"if not torch.workspaces: " + GRAPH if made != "on import" else ""}
        def test_leaks(): KEPT.append(torch.Tensor(1))
        def test_replays():
            global GRAPH
            assert torch.workspaces
            GRAPH = None
        def test_leaks_too(): KEPT.append(torch.Tensor(1))
        def test_without_a_graph(): assert not torch.workspaces
        """,
    )
    check(suite).assert_outcomes(
        passed=4 - (made == "after a release"), failed=2 + (made == "after a release")
    )


def test_a_bounded_cache_is_no_leak_and_hides_none(suite):
    suite.write("torch.py", TORCH)
    suite.write(
        "test_ops.py",
        """
        import collections, functools, torch
        KEPT, RECENT, PLANS, CLEARED = [], collections.deque(maxlen=500), {}, []
        bounded = functools.lru_cache(500)(torch.Tensor)
        unbounded = functools.cache(torch.Tensor)
        def test_unbounded(): unbounded(object())
        def test_lru(): bounded(object())
        def test_lru_and_leak(): KEPT.append([bounded(object()).shape, torch.Tensor(1)])
        def test_deque(): RECENT.append(torch.Tensor(1))
        def test_by_hand():
            PLANS[object()] = torch.Tensor(1)
            if len(PLANS) > 32: del PLANS[next(iter(PLANS))]
        def test_cleared_when_full():
            if len(CLEARED) == 16: CLEARED.clear()
            CLEARED.append(torch.Tensor(1))
        """,
    )
    check(suite).assert_outcomes(passed=4, failed=2)
    leaks = [name for name, verdict in verdicts(suite).items() if verdict == "leak"]
    assert leaks == ["test_unbounded", "test_lru_and_leak"]


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_extra_runs_leave_nothing_for_later_tests(suite, workers):
    suite.write("torch.py", TORCH)
    suite.write(
        "test_ops.py",
        """
        import pytest, torch
        STEPS, CASE = 0, []
        @pytest.fixture(scope="session")
        def trainer(): return {"steps": 0, "kept": []}
        @pytest.fixture(scope="module")
        def folder(tmp_path_factory): return tmp_path_factory.mktemp("steps")
        class TestTraining:
            steps = 0
            def step(self, trainer, folder, case):
                global STEPS
                STEPS += 1
                trainer["steps"] += 1
                type(self).steps += 1
                case.append(1)
                (folder / str(STEPS)).touch()
            @pytest.mark.parametrize("case", [CASE])
            def test_grows_once(self, trainer, folder, case):
                trainer.setdefault("workspace", torch.Tensor(1))
                self.step(trainer, folder, case)
            def test_leaks_into_the_fixture(self, trainer, folder):
                trainer["kept"].append(torch.Tensor(1))
                self.step(trainer, folder, CASE)
            def test_counts(self, trainer, folder):
                assert STEPS == trainer["steps"] == self.steps == len(CASE) == 2
                assert sorted(file.name for file in folder.iterdir()) == ["1", "2"]
        """,
    )
    check(suite, workers).assert_outcomes(passed=2, failed=1)
    assert list(verdicts(suite).values()) == ["once", "leak", ""]


@pytest.mark.usefixtures("cycles")
def test_leaks_stop_being_given_time_to_fill_a_cache(monkeypatch):
    runs = []
    monkeypatch.setattr(walltime, "now", lambda: len(runs))  # Each run takes a second.
    probe = SimpleNamespace(name="driver", threshold=1, read=lambda: {"0": len(runs)})
    meter = meter_of(probe)
    judge, counts = Judge(meter), []
    for _ in range(2):
        before = meter.read()
        runs.append(1)
        finding = judge.judge(before, list, lambda: not runs.append(1), list, list)
        assert finding.growth[0].verdict == "leak"
        counts.append(len(runs) - before["driver", "0"])
    assert counts == [16, 6]


HOST = """
import ctypes, warnings
KEPT = []
def test_small_objects(): KEPT.append([bytes(400) for _ in range(20_000)])
def test_one_object(): KEPT.append(bytearray(8 << 20))
def test_malloc(): ctypes.CDLL(None).malloc(8 << 20)
def test_tidy(): bytearray(64 << 20)
def test_loud(): print("x" * (5 << 20))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the malloc probe needs glibc")
def test_host_leaks_are_caught_merged_and_new_only_once(suite, gpushard, monkeypatch):
    suite.write("test_host.py", HOST)
    monkeypatch.setenv("PYTORCH_TEST_CUDA_MEM_LEAK_CHECK", "1")
    result = suite.run("--gpushard", "--show-capture=no", isolated=True)
    result.assert_outcomes(passed=2, failed=3)
    result.stdout.fnmatch_lines(
        ["  bytearray of 8 MiB, allocated at test_host.py:5, held by *KEPT*"]
    )
    for _ in range(2):
        assert gpushard("merge").output.count("NEW test_host.py") == 3
    check(suite, "--gpushard-leak-threshold=malloc=1GiB", "--show-capture=no")
    leaks = json.loads(gpushard("merge", "--json").stdout)["groups"][0]["leaks"]
    assert [(leak["test"], leak["new"]) for leak in leaks] == [
        ("test_host.py::test_small_objects", False)
    ]


def test_cupy_jax_and_a_probe_of_ones_own(suite, machine):
    suite.conftest(
        """
        handles = []
        class Handles:
            name, threshold = "handles", 1
            def read(self): return {"tpu": len(handles)}
        class Broken(Handles):
            name = "broken"
            def read(self): raise OSError("no counter")
        def pytest_gpushard_leak_probes(): return [Handles(), Broken()]
        """
    )
    suite.write(
        "test_a.py",
        """
        import sys, conftest
        from types import SimpleNamespace as Fake
        used = {"cupy": 0, "bytes_in_use": 0}
        pool = Fake(used_bytes=lambda: used["cupy"], free_all_blocks=lambda: None)
        device = Fake(platform="gpu", id=0, memory_stats=lambda: used)
        sys.modules["cupy"] = Fake(get_default_memory_pool=lambda: pool)
        sys.modules["jax"] = Fake(local_devices=lambda: [device], live_arrays=list)
        sys.modules["jax"].block_until_ready = len
        sys.modules["jax._src.xla_bridge"] = Fake(backends_are_initialized=lambda: True)
        def test_cupy(): used["cupy"] += 256
        def test_jax(): used["bytes_in_use"] += 256
        def test_handles(): conftest.handles.append(1)
        """,
    )
    result = check(suite)
    assert [a.growth[0].probe for a in suite.receipt().attempts if a.leaked] == [
        "cupy",
        "jax",
        "handles",
    ]
    result.stdout.fnmatch_lines(["*the broken probe is off*no counter*"])


def test_the_drivers_figure_is_ours_alone(suite, machine):
    machine.nvidia(1)
    suite.write(
        "test_a.py",
        """
        import os
        os.environ["FAKE_NVML_OWN_BYTES"] = "0"
        def test_beside_a_hungry_neighbour(): pass
        def test_leaks():
            used = int(os.environ["FAKE_NVML_OWN_BYTES"])
            os.environ["FAKE_NVML_OWN_BYTES"] = str(used + (32 << 20))
        """,
    )
    result = check(suite)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["Memory leak: 32 MiB a run (driver, GPU 0)."])


def test_an_invisible_pid_turns_the_driver_probe_off_aloud(suite, machine):
    machine.nvidia(1)
    source = Path(__file__).parents[1] / "fakes/cuda.c"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([shutil.which("cc"), *flags, "-o", "fake.so", source], check=True)
    suite.write("test_a.py", "import ctypes\ndef test(): ctypes.CDLL('./fake.so')")
    check(suite).stdout.fnmatch_lines(["*the driver probe is off*--pid=host*"])


def test_other_failures_are_still_retried_and_teardown_errors_seen(suite):
    suite.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture(scope="module")
        def wide():
            yield
            raise OSError("stuck")
        def test_flaky(): assert open("ran.log").read().count("flaky") > 1
        def test_last(wide): pass
        """,
    )
    result = suite.run(MODE, "--reruns=1")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*OSError: stuck*", "FLAKY test_a.py::test_flaky*"])


def test_an_unknown_probe_is_a_usage_error(suite):
    suite.files(1, 1)
    assert suite.run(MODE, "--gpushard-leak-threshold=trch=1").ret == pytest.ExitCode.USAGE_ERROR


@given(st.lists(st.integers(-3, 3), min_size=5, max_size=5))
def test_a_leak_is_growth_on_every_run(steps):
    """The last step repeats for ever."""

    class Counter:
        name, threshold, runs = "counter", 2, 1

        def read(self):
            return {"device": sum(steps[: self.runs]) + steps[-1] * max(self.runs - len(steps), 0)}

    def run_again():
        counter.runs += 1
        return True

    counter = Counter()
    meter = Meter([counter], {}, pytest.fail)
    meter.read_collected = meter.read_released = lambda fully=False: meter.read()
    finding = Judge(meter).judge({}, list, run_again, list, list)
    assert any(each.verdict == "leak" for each in finding.growth) == (min(steps) >= 2)


class Cycles:
    """A probe that counts the live objects that ``make`` has made. Each refers to itself."""

    name, threshold = "cycles", 1

    class Cycle:
        def __init__(self):
            self.itself = self

    def __init__(self):
        self.live = weakref.WeakSet()

    def make(self):
        self.live.add(cycle := self.Cycle())
        return cycle

    def read(self):
        return {"host": len(self.live)}


@pytest.fixture
def cycles():
    """Freeze this process's other objects, so that full collections are quick."""
    gc.freeze()
    with collector_paused():
        yield Cycles()
    gc.unfreeze()


def meter_of(*probes):
    return Meter(probes, {}, pytest.fail)


def judged(meter, test):
    """Check a function as the plugin checks a test. Return the verdicts and the number of runs."""
    runs = []

    def run():
        meter.start_run()
        test()
        runs.append(1)
        return True

    before = meter.read()
    run()
    return [each.verdict for each in Judge(meter).judge(before, list, run, list, list).growth], len(
        runs
    )


def test_a_tests_own_garbage_needs_no_full_collection(cycles):
    full_collections = gc.get_stats()[2]["collections"]
    assert judged(meter_of(cycles), cycles.make) == ([], 1)
    assert gc.get_stats()[2]["collections"] == full_collections


def test_garbage_that_left_the_young_generations_is_still_collected(cycles):
    assert judged(meter_of(cycles), lambda: [cycles.make(), gc.collect(1)]) == ([], 1)


def test_replacing_an_old_object_is_no_growth(cycles):
    kept = {"model": cycles.make()}
    gc.collect()
    verdicts, runs = judged(meter_of(cycles), lambda: kept.update(model=cycles.make()))
    assert verdicts == []
    assert runs <= 2


def test_the_garbage_of_earlier_tests_does_not_hide_a_leak(cycles):
    kept = [cycles.make() for _ in range(5)]
    gc.collect()
    kept.clear()
    result = judged(meter_of(cycles), lambda: [kept.append(cycles.make()), gc.collect(1)])
    assert result[0] == ["leak"]


@pytest.mark.usefixtures("cycles")
def test_caches_that_grow_on_every_run_cost_extra_runs_for_one_test_only(monkeypatch):
    cached, lost = [], []
    cuda = SimpleNamespace(is_initialized=lambda: True, device_count=int, empty_cache=cached.clear)
    cuda.CUDAGraph = type("CUDAGraph", (), {"capture_begin": print})
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    driver = SimpleNamespace(name="driver", threshold=1, read=lambda: {"0": len(cached + lost)})
    meter = meter_of(TorchProbe(), driver)
    assert judged(meter, lambda: cached.append(1)) == (["once"], 3)
    assert judged(meter, lambda: cached.append(1)) == ([], 1)
    cached.append(1)  # As when a module's fixture is torn down.
    assert judged(meter, lambda: lost.append(1))[0] == ["leak"]


class PinnedBlocks:
    """Like torch's allocator of pinned memory, this caches freed blocks and still counts them."""

    def __init__(self):
        self.live, self.cached = [], []

    def pin(self, size, *, keep):
        if size in self.cached:
            self.cached.remove(size)
        (self.live if keep else self.cached).append(size)

    def _cuda_hostMemoryStats(self):
        return {"allocated_bytes": {"current": sum(self.live + self.cached)}}

    def _host_emptyCache(self):
        self.cached.clear()


@pytest.fixture
def pinned(monkeypatch, cycles):
    blocks = PinnedBlocks()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(_C=blocks))
    return blocks


@pytest.mark.parametrize("size", [32, 1 << 20])
def test_kept_pinned_memory_is_a_leak_even_if_it_comes_from_the_cache(pinned, size):
    assert judged(meter_of(PinnedProbe()), lambda: pinned.pin(size, keep=False)) == ([], 1)
    pinned.cached += [4, size, size]
    assert judged(meter_of(PinnedProbe()), lambda: pinned.pin(size, keep=True))[0] == ["leak"]


def test_the_pinned_blocks_of_scalars_stay_cached(pinned):
    sizes = [1, 2, 4, 8, 16]
    result = judged(meter_of(PinnedProbe()), lambda: [pinned.pin(n, keep=False) for n in sizes])
    assert result == ([], 1)
    assert pinned.cached == sizes


def test_sizes():
    assert [parse_size(text) for text in ("4", "64KiB", "1.5 MB")] == [4, 65536, 3 << 19]
    assert [size_text(size) for size in (0, 1023, 3 << 19)] == ["0 B", "1023 B", "1.5 MiB"]


def test_neither_a_baseline_nor_a_doctest_hides_a_leak(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        '''
        >>> KEPT.append(bytearray(8 << 20))
        '''
        KEPT = []
        def test(gpu_benchmark):
            gpu_benchmark(lambda: [object() for _ in range(3000)], tolerance=5)
            KEPT.append(bytearray(128 << 20))
        """,
    )
    suite.run("--gpushard")
    gpushard("merge", "--update-baseline")
    check(suite, "--doctest-modules")
    assert list(verdicts(suite).values()) == ["leak", "leak"]
