"""A test that kills its context runs once more, to name the kernel. CUDA's output is staged."""

import json
import struct
import tempfile

import pytest

from pytest_gpushard.gpu.core_dump import faulting_kernel
from pytest_gpushard.runner import culprits

TESTS = """
import os, sys, time, pytest

IS_EXTRA = "CUDA_ENABLE_COREDUMP_ON_EXCEPTION" in os.environ
def fault(): raise RuntimeError("CUDA error: an illegal memory access was encountered")

def test_fine(): pass

@pytest.mark.parametrize("n", range(2))
def test_named(n):
    if IS_EXTRA:
        print("coredump:   - PC 0x1a0\\ncoredump:   #0\\t0x1a0\\t_Z4wildPii", file=sys.stderr)
        open(os.environ["CUDA_COREDUMP_FILE"], "w").close()
    fault()

def test_only_after_others(): IS_EXTRA or fault()
def test_beyond_the_limit(): fault()
"""


@pytest.fixture
def _a_healthy_gpu(machine):
    machine.tool("nvidia-smi", {"--query-gpu=*": "0, GPU-0a, NVIDIA H100, 81559, 580.1, 9.0"})
    machine.driver()


@pytest.mark.usefixtures("_a_healthy_gpu")
def test_the_kernel_is_named_and_the_verdict_stands(suite, gpushard, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(culprits, "MOST_TESTS", 2)
    suite.write("test_a.py", TESTS)
    result = suite.run("--gpushard", "-n1", "--junitxml=own.xml")
    result.assert_outcomes(passed=1, failed=4)
    assert result.ret == 1
    assert suite.ran()[5:] == ["test_a.py::test_named[0]", "test_a.py::test_only_after_others"]
    named = "test_a.py::test_named[0] faults in the kernel wild(int*, int)"
    assert f"gpushard: {named}" in result.outlines
    result.stdout.fnmatch_lines(["*only_after_others*did not fault*", "*1 more test function*"])
    assert "test_fine" in (suite.path / "own.xml").read_text()
    assert not list(tmp_path.glob("gpushard-*"))

    merged = gpushard("merge", "--junit=all.xml", "--html=all.html")
    assert (merged.exit_code, "4 of 5 tests failed" in merged.output) == (1, True)
    reports = [(suite.path / name).read_text() for name in ("all.xml", "all.html")]
    assert all(named in report for report in (merged.output, *reports))
    (group,) = json.loads(gpushard("merge", "--json").stdout)["groups"]
    assert [each["kernel"] for each in group["kernel_faults"]] == ["wild(int*, int)", ""]


@pytest.mark.usefixtures("_a_healthy_gpu")
def test_an_extra_run_that_hangs_is_stopped(suite, monkeypatch):
    monkeypatch.setattr(culprits, "TOTAL_SECONDS", 0.5)
    suite.write("test_a.py", TESTS + "time.sleep(600 * IS_EXTRA)")
    result = suite.run("--gpushard", "test_a.py::test_beyond_the_limit")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*is unknown. Run alone, it was stopped after*"])


def elf(*sections):
    """A 64-bit ELF file with these sections, each given as its type, link and content."""
    body = table = b""
    for kind, link, content in sections:
        table += struct.pack("<4xI16xQQI20x", kind, 64 + len(body), len(content), link)
        body += content
    return struct.pack("<40xQ10xHH2x", 64 + len(body), 64, len(sections)) + body + table


def test_a_late_fault_is_not_blamed_on_the_next_kernel(tmp_path):
    symbols = [(0, 0x0F00, 0x100), (9, 0x2900, 0x180), (20, 0x29B0, 0x20)]
    table = b"".join(struct.pack("<IB3xQQ", name, 0x12, at, size) for name, at, size in symbols)
    image = elf((3, 0, b"innocent\0wild_store\0helper\0"), (2, 0, table))
    log, dump = tmp_path / "log", tmp_path / "dump"
    log.write_text(  # In the words of driver 580, for a fault in a CUDA graph.
        "[04:17:55.434684] coredump:   - PC 0x29c0\n"
        "[04:17:55.435524] coredump:   #0\t0x0f00\tinnocent\n"
    )
    whole = elf((0x80000002, 0, b"memory"), (0x80000007, 0, image))
    dump.write_bytes(whole)
    assert faulting_kernel(log, dump) == "wild_store"
    dump.write_bytes(whole[:-70])
    assert faulting_kernel(log, dump) == ""
