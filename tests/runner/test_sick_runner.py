"""A GPU that cannot run a kernel stops the run, and no test is blamed. Every GPU here is a fake."""

import json
import subprocess
import sys
import time

import pytest

from pytest_gpushard.gpu import probe
from pytest_gpushard.history.store import open_history
from pytest_gpushard.runner import sickness

UUIDS = [f"GPU-0000000{n}-aaaa-bbbb-cccc-dddddddddddd" for n in range(2)]


@pytest.fixture
def driver(machine):
    """Two GPUs, which runs in this process see too."""
    rows = (f"{n}, {uuid}, NVIDIA H100, 81559, 580.1, 9.0" for n, uuid in enumerate(UUIDS))
    machine.tool("nvidia-smi", {"--query-gpu=*": "\n".join(rows)})
    return machine.driver()


def test_the_probe_blames_only_a_sick_gpu(driver, monkeypatch):
    state, log = driver
    answers = {
        "": "healthy",
        "cuDevicePrimaryCtxRetain 2": "",  # It is full.
        "cuModuleLoadData 221": "",  # There is no compiler for PTX.
        "cuInit 34": "",  # The library is the toolkit's stub.
        "exclusive 3": "",
        "cuLaunchKernel 719": "sick: cuLaunchKernel gave CUDA error 719 (launch failed)",
        "wrong 1": "sick: a kernel gave a wrong result",
    }
    probes = {}
    for number, trouble in enumerate(answers):
        (own := state.with_name(f"state-{number}")).write_text(trouble)
        monkeypatch.setenv("FAKE_CUDA_STATE", str(own))
        monkeypatch.setenv("FAKE_CUDA_LOG", str(log) if "exclusive" in trouble else "")
        command = [sys.executable, "-IS", probe.__file__]
        probes[trouble] = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert {
        trouble: each.communicate()[0].splitlines()[-1] for trouble, each in probes.items()
    } == answers
    assert not log.read_text()  # A context would have locked the tests out.


def test_a_runner_that_is_sick_from_the_start_is_red_until_a_re_run(suite, gpushard, driver):
    state, _ = driver
    state.write_text(f"cuInit 999 {UUIDS[1]}")
    suite.write(
        "test_a.py",
        f"""
        import os, pytest
        is_sick = os.path.exists({str(state)!r})
        def test_falls_back_to_the_cpu(): pass
        def test_fails(): assert not is_sick
        @pytest.mark.skipif(is_sick, reason="no GPU")
        def test_skips(): pass
        """,
    )
    options = ("--shard=1/1", "--gpushard-resume")
    result = suite.run(*options)
    identity = f"GPU 1 (NVIDIA H100, {UUIDS[1]}, driver 580.1) cannot run a kernel: cuInit*999*"
    result.stdout.fnmatch_lines([f"gpushard: this runner is sick. {identity}"])
    assert (result.ret, suite.receipt().attempts) == (1, [])
    merged = gpushard("merge")
    assert merged.exit_code == 3
    pytest.LineMatcher(merged.output.splitlines()).fnmatch_lines(
        [f"gpushard: shard 1 of 1 had a sick runner, so 3 tests did not run. {identity}"]
    )

    state.unlink()
    suite.run(*options).assert_outcomes(passed=3)
    merged = gpushard("merge", "--json")
    assert (merged.exit_code, json.loads(merged.stdout)["groups"][0]["flaky"]) == (0, [])


def test_a_gpu_that_falls_sick_takes_back_its_failures(suite, gpushard, driver, tmp_path):
    state, _ = driver
    suite.write(
        "test_a.py",
        f"""
        import pathlib, time
        def test_passes(): pass
        def test_has_a_bug(): assert False
        def test_meets_the_trouble():
            time.sleep(0.3)
            pathlib.Path({str(state)!r}).write_text("cuDevicePrimaryCtxRetain 46")
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        def test_is_wrong(): assert False
        def test_hangs_on_it(): time.sleep(600)
        """,
    )
    result = suite.run("--gpushard", "-n1")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["gpushard: this runner is sick. GPU 0 *error 46*"])
    with open_history(tmp_path / "history") as history:
        history.add([suite.receipt()])
        assert set(history.ids_by_key()) == {"test_a.py::test_passes", "test_a.py::test_has_a_bug"}
    (group,) = json.loads(gpushard("merge", "--json").stdout)["groups"]
    assert [(each["kind"], len(each["tests"])) for each in group["problems"]] == [
        ("sick-runner", 3)
    ]


def test_only_a_run_that_has_not_passed_waits_for_a_slow_probe(suite, driver, monkeypatch):
    driver[0].write_text("cuInit -1")
    suite.write("test_a.py", "def test(): pass")
    started = time.monotonic()
    assert suite.run("--gpushard").ret == 0
    assert time.monotonic() - started < sickness.PROBE_SECONDS / 2

    monkeypatch.setattr(sickness, "PROBE_SECONDS", 0.5)
    suite.write("test_a.py", "import pytest\npytest.skip('no GPU', allow_module_level=True)")
    result = suite.run("--gpushard")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["gpushard: this runner is sick*had not ended after*"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert suite.run("--gpushard").ret == pytest.ExitCode.NO_TESTS_COLLECTED
