"""A test that kills its context runs once more, to name the kernel. CUDA's output is staged."""

import json

import pytest

from pytest_gpushard.runner import culprits

TESTS = """
import os, sys, time, pytest

IS_EXTRA = "CUDA_ENABLE_COREDUMP_ON_EXCEPTION" in os.environ
def fault(): raise RuntimeError("CUDA error: an illegal memory access was encountered")

def test_fine(): pass

@pytest.mark.xfail
def test_expected(): fault()

@pytest.mark.parametrize("n", range(2))
def test_named(n):
    if IS_EXTRA:
        print("[06:43:15.209486] coredump:   #0\\t0x7462c3bac620\\t_Z4wildPii", file=sys.stderr)
    fault()

def test_only_after_others(): IS_EXTRA or fault()
def test_beyond_the_limit(): fault()
"""


@pytest.fixture(autouse=True)
def _a_healthy_gpu(machine):
    machine.tool("nvidia-smi", {"--query-gpu=*": "0, GPU-0a, NVIDIA H100, 81559, 580.1, 9.0"})
    machine.driver()


def test_the_kernel_is_named_and_the_verdict_stands(suite, gpushard, monkeypatch):
    monkeypatch.setattr(culprits, "MOST_TESTS", 2)
    suite.write("test_a.py", TESTS)
    result = suite.run("--gpushard", "-n1", "--junitxml=own.xml")
    result.assert_outcomes(passed=1, failed=4, xfailed=1)
    assert result.ret == 1
    assert suite.replayed() == ["test_a.py::test_named[0]", "test_a.py::test_only_after_others"]
    named = "test_a.py::test_named[0] faults in the kernel wild(int*, int)"
    assert f"gpushard: {named}" in result.outlines
    result.stdout.fnmatch_lines(["*only_after_others*did not fault*", "*1 more test function*"])
    assert "test_fine" in (suite.path / "own.xml").read_text()

    merged = gpushard("merge", "--junit=all.xml", "--html=all.html")
    assert (merged.exit_code, "4 of 6 tests failed" in merged.output) == (1, True)
    reports = [(suite.path / name).read_text() for name in ("all.xml", "all.html")]
    assert all(named in report for report in (merged.output, *reports))
    (group,) = json.loads(gpushard("merge", "--json").stdout)["groups"]
    assert [each["kernel"] for each in group["kernel_faults"]] == ["wild(int*, int)", ""]


def test_an_extra_run_that_hangs_is_stopped(suite, monkeypatch):
    monkeypatch.setattr(culprits, "TOTAL_SECONDS", 0.5)
    suite.write("test_a.py", TESTS + "time.sleep(600 * IS_EXTRA)")
    result = suite.run("--gpushard", "test_a.py::test_beyond_the_limit")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*is unknown. Run alone, it was stopped after*"])
