"""Peaks are measured, kept and used, against a look-alike of torch's allocator and of NVML."""

import gzip
import json
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import Device
from pytest_gpushard.gpu.health import is_out_of_memory
from pytest_gpushard.memory import FOOTPRINTS, PEAKS, Peak
from pytest_gpushard.memory.meters import METERS, Counters
from pytest_gpushard.memory.peaks import MemoryList, Recorded, settled
from pytest_gpushard.memory.workers import choose_workers
from pytest_gpushard.merge_api import Kept
from pytest_gpushard.model import Attempt, FileTimings, TimingTable
from pytest_gpushard.runner.devices import memory_variables
from pytest_gpushard.support.machine import usable_cores, usable_memory
from tests.fakes import FAKE_TORCH

GIB = 1 << 30
FILE = "gpushard-memory.json.gz"
OLD, NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
TESTS = """
import pytest
def test_on_the_host(): pass
@pytest.mark.parametrize("gib", [50, 44, 1, 2])
def test_use(gib):
    import torch
    torch.use(gib)
"""


def test_peaks_are_recorded_and_keep_large_tests_apart_in_the_next_run(suite, machine, gpushard):
    machine.nvidia(1)
    suite.write("torch.py", FAKE_TORCH.read_text())
    suite.write("test_a.py", TESTS)
    suite.run("--shard=1/1", isolated=True).assert_outcomes(passed=5)
    attempts = suite.receipt().attempts
    bounds = [(Peak(gib << 10, at_most=True),) for gib in (44, 1, 2)]
    assert list(map(PEAKS.of, attempts)) == [(), (Peak(50 << 10),), *bounds]
    assert FOOTPRINTS.of(attempts[1])[0].context_mib == 640
    assert "the peaks of 4 tests" in gpushard("merge", "--update-timings").output
    kept = json.loads(gzip.decompress((suite.path / FILE).read_bytes()))["configs"]["default"]
    assert (kept["files"]["test_a.py"]["test_use[1]"], kept["context"]) == (1024, 640)
    assert 0 < kept["host"] < 1024

    result = suite.run("--shard=1/1", "-n2", isolated=True)
    result.assert_outcomes(passed=5)
    result.stdout.fnmatch_lines(["gpushard: large tests run later, *: 1 test with 1"])
    spans = suite.spans()
    largest = spans.pop("test_use[50]")
    assert all(span.end < largest.start and span.pid != largest.pid for span in spans.values())
    assert spans["test_use[1]"].environ[PREALLOCATE] == "false"
    assert PREALLOCATE not in largest.environ
    assert {attempt.phase for attempt in suite.receipt().attempts} == {"parallel"}


def test_a_library_that_cannot_be_read_fails_no_test(suite, machine, monkeypatch, gpushard):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setitem(sys.modules, "cupy", ModuleType("cupy"))
    suite.files(1, 2)
    result = suite.run("--shard=1/1")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*warning: the GPU memory of cupy is not recorded: *"])
    assert gpushard("merge", "--update-timings").exit_code == 0
    assert not (suite.path / FILE).exists()


@given(st.lists(st.lists(st.integers(-50, 50), max_size=6), max_size=6))
def test_a_peak_is_exact_or_is_marked_as_a_bound(tests):
    now = Counters()
    for changes in tests:
        before, true_peak = now, now.current
        for change in changes:
            current = max(now.current + change, 0)
            true_peak = max(true_peak, current)
            now = Counters(current, max(now.peak, current), 0, now.turnover + max(change, 0))
        use = now.since(before)
        assert true_peak <= use.peak <= before.current + sum(max(each, 0) for each in changes)
        assert use.at_most or use.peak == true_peak


def test_jax_is_read_only_once_it_has_started(monkeypatch):
    figures = {"peak_bytes_in_use": 900, "pool_bytes": 1024, "largest_alloc_size": 300}
    gpu = SimpleNamespace(id=0, platform="gpu", memory_stats=lambda: figures | {"num_allocs": 9})
    bridge = SimpleNamespace(backends_are_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(local_devices=lambda: [gpu]))
    meter = METERS["jax"]()
    assert meter.take().peak == 0
    bridge.backends_are_initialized = lambda: True
    assert meter.take() == (900, False, 1024)
    gpu.memory_stats = lambda: figures | {"num_allocs": 10}
    assert meter.take() == (300, True, 1024)


def test_cupy_is_followed_through_a_hook(monkeypatch):
    hooks = []

    class MemoryHook:
        def __enter__(self):
            hooks.append(self)

        def __exit__(self, *error):
            hooks.remove(self)

    pool = SimpleNamespace()  # To ask it anything would start CUDA.
    cuda = SimpleNamespace(MemoryHook=MemoryHook)
    cupy = SimpleNamespace(get_default_memory_pool=lambda: pool, cuda=cuda)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    meter = METERS["cupy"]()
    assert meter.take().peak == 0
    pool.used_bytes, pool.total_bytes = lambda: 0, lambda: 512
    for size in (512, 100):
        for _ in range(3):
            hooks[0].malloc_postprocess(device_id=0, size=size, mem_size=size, mem_ptr=1, pmem_id=1)
            hooks[0].free_postprocess(device_id=0, mem_size=size, mem_ptr=1, pmem_id=1)
        assert meter.take() == (size, False, 512)
    meter.close()
    assert not hooks


@given(st.integers(1, 200_000), st.floats(0.9, 1))
def test_a_kept_figure_is_never_too_low_and_outlasts_noise(mib, factor):
    kept = settled(0, mib)
    assert mib <= kept <= max(mib * 1.0625, mib + 64)
    assert settled(kept, round(mib * factor)) == kept or mib < 1024
    assert settled(kept, kept + 1) > kept


def test_a_refresh_keeps_what_a_run_did_not_show_and_follows_the_timings():
    def attempt(name, peak, outcome="passed"):
        return Attempt(f"a.py::{name}", outcome, attachments=PEAKS.holding(*filter(None, [peak])))

    old = dict.fromkeys(["grew", "bounded", "shrank", "failed", "left", "unchosen", "gone"], 1024)
    text = json.dumps({"version": 1, "configs": {"c": {"files": {"a.py": old, "b.py": old}}}})
    finals = [
        attempt("grew", Peak(2000)),
        attempt("bounded", Peak(9000, at_most=True)),
        attempt("shrank", Peak(100, at_most=True)),
        attempt("failed", Peak(1), "failed"),
        attempt("left", None),
    ]
    run = SimpleNamespace(group=SimpleNamespace(config="c"), finals=finals, attempts_by_shard={})
    table = TimingTable({"a.py": FileTimings(dict.fromkeys(old.keys() - {"gone"}, 1.0))})
    new = MemoryList().refresh(Kept(text, "the file"), [run], {"c": table})
    assert json.loads(new.data)["configs"]["c"]["files"] == {
        "a.py": {"grew": 2048, "bounded": 1024, "shrank": 128, "failed": 1024, "unchosen": 1024}
    }


def test_the_released_list_opens_and_a_newer_list_is_refused():
    text = (Path(__file__).parents[1] / "released/memory.json").read_text()
    assert json.loads(MemoryList().refresh(Kept(text, "it"), [], {}).data) == json.loads(text)
    with pytest.raises(GpushardError, match="Upgrade"):
        MemoryList().refresh(Kept(text.replace('"version": 1', '"version": 2'), "it"), [], {})


@pytest.mark.parametrize(
    ("own", "sharers", "is_capped", "expected"),
    [
        ({}, 1, False, {}),
        ({}, 2, False, {PREALLOCATE: "false"}),
        ({NEW: "0.3"}, 2, False, {}),
        ({PREALLOCATE: "true"}, 2, False, {}),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, 2, False, {}),
        ({}, 2, True, {OLD: "0.45"}),
        ({NEW: "0.9"}, 2, True, {NEW: "0.45"}),
        ({OLD: "0.1"}, 2, True, {OLD: "0.1"}),
    ],
)
def test_jax_shares_a_gpu_unless_the_user_has_chosen(own, sharers, is_capped, expected):
    variables = memory_variables([Device("nvidia", 0)], sharers, own, is_capped=is_capped)
    assert {name: value for name, value in variables.items() if name[:3] == "XLA"} == expected


def test_a_fraction_that_a_test_file_sets_replaces_ours(suite, machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    suite.write("test_a.py", f"import os\nos.environ[{NEW!r}] = '0.2'\ndef test_a(): pass")
    suite.run("--gpushard-memory-share", "-n2").assert_outcomes(passed=1)
    environ = suite.spans()["test_a"].environ
    assert [environ.get(name) for name in ("GPUSHARD_MEMORY_FRACTION", OLD)] == ["0.45", None]


@pytest.mark.parametrize(
    ("text", "is_full"),
    [
        ("Failed to allocate request for 1.00GiB (1073741824B) on device ordinal 0", True),
        ("Error loading program: Out of memory while trying to allocate 8 bytes.", True),
        ("Underlying backend ran out of memory trying to instantiate command buffer", True),
        ("Shared memory size limit exceeded: requested 300000, available: 232448", False),
    ],
)
def test_xla_has_several_texts_for_a_full_gpu(text, is_full):
    assert is_out_of_memory(RuntimeError(f"RESOURCE_EXHAUSTED: {text}")) == is_full


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (16, 64 * GIB)),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": GIB}, (1, GIB)),
        ("0::/a/b", {"a/cpu.max": "450000 100000", "a/b/memory.max": GIB}, (4, GIB)),
        ("0::/", {"cpu.max": "6400000 100000", "memory.max": 99 * GIB}, (16, 64 * GIB)),
        (
            "4:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 9},
            (16, 64 * GIB),
        ),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {"cpu/cpu.cfs_quota_us": 30, "cpu/cpu.cfs_period_us": 10}
            | {"memory/memory.limit_in_bytes": GIB},
            (3, GIB),
        ),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
def test_a_containers_limits_count(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": cgroup, "proc/meminfo": f"MemAvailable: {64 << 20} kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == expected


@pytest.mark.parametrize(
    ("peaks", "host", "gpus", "most", "expected"),
    [
        ([], 0, 1, None, (16, "16 cores")),
        ([64, 64, 60_000], 2048, 1, None, (16, "16 cores")),
        ([64], 2048, 1, 3, (3, "--maxprocesses")),
        ([64], 10_240, 1, None, (6, "of the host's 64")),
        ([64], 99_999, 1, None, (1, "of the host's 64")),
        ([20_480], 2048, 2, None, (6, "of a GPU's 80")),
        ([99_999], 2048, 2, None, (2, "of a GPU's 80")),
    ],
)
def test_the_tightest_limit_gives_the_number_of_workers(peaks, host, gpus, most, expected):
    recorded = Recorded({"a.py": {str(n): mib for n, mib in enumerate(peaks)}}, 0, host, host)
    workers, reason = choose_workers(16, 64 * GIB, [80 * GIB] * gpus, recorded, most)
    assert workers == expected[0]
    assert expected[1] in reason


def test_auto_says_what_it_chose_and_does_without_a_damaged_list(suite, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS", raising=False)
    monkeypatch.setattr("pytest_gpushard.memory.plugin.usable_cores", lambda: 1)
    suite.files(1, 1)
    suite.write(FILE, "{")
    result = suite.run("--gpushard", "-nlogical")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines_random(
        [
            "gpushard: -n logical is 1 worker, since this process may use 1 core",
            f"gpushard: warning: *{FILE}*Delete it*",
        ]
    )


@pytest.mark.parametrize("chooser", ["variable", "conftest", "plugin"])
def test_auto_leaves_the_choice_to_whoever_makes_one(suite, monkeypatch, chooser):
    hook = "def pytest_xdist_auto_num_workers(): return 0"
    suite.conftest(hook if chooser == "conftest" else "")
    suite.write("chooser.py", hook if chooser == "plugin" else "")
    suite.pytester.syspathinsert()
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "0")
    if chooser != "variable":
        monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS")
    suite.files(1, 1)
    suite.run("--gpushard", "-nauto", "-pchooser").assert_outcomes(passed=1)
    assert not suite.receipt().workers
