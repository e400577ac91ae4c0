"""The devices and kernel caches that each worker is given."""

import os
from pathlib import Path

import pytest

from pytest_gpushard.workers.devices import memory_fraction

CUDA = "CUDA_VISIBLE_DEVICES"
MARKED = """
import os, time, pytest
AT_IMPORT = os.getenv("CUDA_VISIBLE_DEVICES")
@pytest.mark.parametrize("n", range(8))
def test_parallel(n):
    assert os.getenv("CUDA_VISIBLE_DEVICES") == AT_IMPORT
    time.sleep(0.05)
@pytest.mark.serial
def test_serial(): pass
@pytest.mark.gpus(2)
def test_two(): pass
@pytest.mark.gpus(n=4)
def test_four(): pass
"""


def test_only_the_callers_devices_are_shared_out(suite, machine, monkeypatch):
    machine.nvidia(5)
    monkeypatch.setenv(CUDA, "4,2,3")
    suite.write("test_a.py", MARKED)
    result = suite.run("--gpushard", "-n3", "-rs", isolated=True)
    result.assert_outcomes(passed=10, skipped=1)
    result.stdout.fnmatch_lines(["*needs 4 GPUs, and 3 can be seen*"])
    seen = {name: span.environ[CUDA] for name, span in suite.spans().items()}
    assert (seen.pop("test_serial"), seen.pop("test_two")) == ("4,2,3", "4,2")
    assert set(seen.values()) == {"2", "3", "4"}
    assert suite.receipt().header.device == "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize("variable", [CUDA, "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"])
def test_without_a_vendors_tool_the_callers_list_is_trusted(suite, machine, monkeypatch, variable):
    monkeypatch.setenv(variable, "2,3")
    suite.write("test_a.py", MARKED)
    suite.run("--gpushard", "-n2", "-k", "parallel").assert_outcomes(passed=8, deselected=0)
    assert {span.environ[variable] for span in suite.spans().values()} == {"2", "3"}


def test_gpu_tests_skip_where_there_is_none(suite, machine):
    suite.write("test_a.py", MARKED)
    suite.run("--gpushard", "-k", "two or four").assert_outcomes(skipped=2, deselected=9)


def test_a_memory_share_reaches_torch(suite, machine):
    assert memory_fraction(80 << 30, 3) == 0.32
    machine.nvidia(1)
    suite.write(
        "torch.py",
        """
        class cuda:
            limits = []
            is_available = device_count = lambda: 1
            set_per_process_memory_fraction = lambda *given: cuda.limits.append(given)
        """,
    )
    suite.write("test_a.py", "import torch\ndef test(): assert torch.cuda.limits == [(0.49, 0)]")
    suite.run("--gpushard-memory-share", "-n2", isolated=True).assert_outcomes(passed=1)


@pytest.mark.parametrize(("fits_alone", "status"), [(True, 0), (False, 1)])
def test_out_of_memory_beside_others_is_tried_again_alone(suite, fits_alone, status):
    suite.files(1, 4)
    suite.write(
        "test_big.py",
        f"""
        import os
        def test():
            if not ({fits_alone} and os.environ["PYTEST_XDIST_WORKER"] == "gw2"):
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        """,
    )
    assert suite.run("--gpushard", "-n2").ret == status
    tries = [(a.phase, a.cause, a.final) for a in suite.receipt().attempts if "big" in a.key]
    assert tries == [("parallel", "oom", False), ("serial", "", True)]


CACHES = """
import os, pathlib, pytest
def use():
    cache = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
    assert not any(cache.iterdir())
    (cache / "kernel").touch()
def test_parallel(): use()
@pytest.mark.serial
def test_serial(): use()
def test_own(fresh_kernel_cache): use()
"""


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_each_phase_has_an_empty_cache_and_the_users_is_left(suite, monkeypatch, workers):
    users = suite.write("mine/kernel", "precious")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(users.parent))
    suite.conftest("assert 'wave' in os.environ['WAVE_CACHE_DIR'], 'set before any import'")
    suite.write("test_a.py", CACHES)
    suite.run("--gpushard-cache=fresh", workers).assert_outcomes(passed=3)
    environ = suite.spans()["test_serial"].environ
    assert not Path(environ["TRITON_CACHE_DIR"]).exists()
    assert not {"JAX_COMPILATION_CACHE_DIR", "WAVE_CACHE_ON"} & environ.keys()
    assert users.read_text() == "precious"
    assert os.environ["TRITON_CACHE_DIR"] == str(users.parent)


def test_a_kept_cache_stays_and_is_not_reused(suite):
    suite.write("test_a.py", CACHES)
    for _ in range(2):
        suite.run("--gpushard-cache=off", "--gpushard-keep-cache=kept").assert_outcomes(passed=3)
    assert len(list(suite.path.glob("kept/*/triton/kernel"))) == 4
    assert suite.spans()["test_parallel"].environ["WAVE_CACHE_ON"] == "0"


def test_by_default_no_cache_is_touched(suite, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    suite.files(1, 1)
    suite.run("--gpushard", "-n1")
    assert "TRITON_CACHE_DIR" not in suite.spans()["test_0"].environ
