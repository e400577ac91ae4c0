"""Leases and clock locks in real runs, on fake GPUs."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.fakes.clocks import ClockedGpus
from tests.suite import is_running, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="clocks are locked on Linux")

# Each test keeps a copy of the GPUs' settings as it saw them.
TESTS = """
import os, pathlib, shutil, signal, time
import pytest

def look(name):
    shutil.copytree(os.environ["FAKE_GPU_SETTINGS"], name, dirs_exist_ok=True)

@pytest.mark.gpu_regression
def test_speed():
    look("during")
    pathlib.Path("started").touch()
    {action}

def test_plain():
    look("before")
"""
WAIT = 'while not os.path.exists("go"): time.sleep(0.02)'
CLOCKS = "--gpushard-clocks=1280"
LOCKED = {
    "nvml": {"locked": 1275, "persistent": 1},
    "nvidia-smi": {"locked": 1275, "persistent": 1},
    "amd-smi": {"locked": 1280},
    "rocm-smi": {"locked": 1280},
    "xpu-smi": {"min0": 1250, "max0": 1300, "min1": 1250, "max1": 1300},
}
VENDORS = ("nvml", "amd-smi", "xpu-smi")


@pytest.fixture
def fake(machine, monkeypatch):
    return lambda kind, count=1: ClockedGpus(machine, monkeypatch, kind, count)


@pytest.fixture
def start(suite):
    """Start a run whose regression test does ``action``. None outlives the test."""
    processes = []

    def start(*arguments, action="pass"):
        suite.write("test_a.py", TESTS.format(action=action))
        processes.append(suite.start(*arguments))
        return processes[-1]

    yield start
    (suite.path / "go").touch()
    for process in processes:
        with process:
            process.kill()


def finish(process):
    output = process.communicate(timeout=60)[0]
    return process.returncode, output


def seen(gpus, name):
    """The state that a test of the run saw."""
    folder, gpus.folder = gpus.folder, Path(name)
    try:
        return gpus.state()
    finally:
        gpus.folder = folder


def watchdog_of(process):
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            words = file.read_text(errors="replace").split("\0")
            if words[-2:] == [str(process.pid), ""] and "clocks.watchdog" in words[2]:
                return int(file.parent.name)
    raise AssertionError("the run has no watchdog")


def kill_with_watchdog(process):
    wait_for(Path("started").exists)
    watchdog = watchdog_of(process)
    os.kill(watchdog, signal.SIGKILL)
    wait_for(lambda: not is_running(watchdog))
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "pytest_gpushard", "clocks", *arguments],
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


ENDINGS = {
    "pass": ("pass", (), None, 0),
    "failure": ("assert False", (), None, 1),
    "worker-crash": ("os.kill(os.getpid(), signal.SIGKILL)", ("-n1",), None, 1),
    "SIGINT": (WAIT, (), signal.SIGINT, 2),
    "SIGTERM": (WAIT, (), signal.SIGTERM, 2),
    "SIGKILL": (WAIT, (), signal.SIGKILL, -signal.SIGKILL),
}


@pytest.mark.parametrize(
    ("kind", "action", "options", "number", "status"),
    [
        *(
            pytest.param(kind, *row, id=f"{kind}-{name}")
            for kind in VENDORS
            for name, row in ENDINGS.items()
            # The other endings restore by the same code as "pass", whatever the vendor.
            if kind == "nvml" or name in ("pass", "SIGKILL")
        ),
        pytest.param("nvml", "os._exit(9)", (), None, 9, id="nvml-crash-without-workers"),
        pytest.param("nvml", WAIT, ("-n1",), signal.SIGTERM, 2, id="nvml-SIGTERM-with-workers"),
        pytest.param("nvidia-smi", *ENDINGS["pass"], id="nvidia-smi-pass"),
        pytest.param("rocm-smi", *ENDINGS["pass"], id="rocm-smi-pass"),
    ],
)
def test_the_gpu_is_left_as_found(fake, start, lock_dir, kind, action, options, number, status):
    gpus = fake(kind)
    found = gpus.state()
    process = start(CLOCKS, *options, action=action)
    if number:
        wait_for(Path("started").exists)
        os.killpg(process.pid, number)
    ended, output = finish(process)
    assert ended == status, output
    if status not in (0, 1, 2):
        wait_for(lambda: not list(lock_dir.glob("*.json")))
    assert (seen(gpus, "before"), seen(gpus, "during")) == (found, [LOCKED[kind]])
    assert gpus.state() == found
    assert not list(lock_dir.glob("*.json"))


REFUSALS = {
    "exits-0": (1, {"refuses": 1, "needs_root": 1}, True, "GPU 0 "),
    "no-permission": (1, {"needs_root": 1}, False, "ALL=(root) NOPASSWD: {program}"),
    "second-gpu": (2, {"refuses": 1}, True, "GPU 1 "),
}


@pytest.mark.parametrize(
    ("kind", "count", "switches", "sudo", "words"),
    [
        *(
            pytest.param(kind, *row, id=f"{kind}-{name}")
            for kind in VENDORS
            for name, row in REFUSALS.items()
        ),
        pytest.param("nvml", 1, {"ignores": 1}, True, "the clock reads 1980", id="nvml-ignored"),
        pytest.param("nvml", 1, {"refuses": 1, "locked": 900}, True, "code 3", id="nvml-foreign"),
        pytest.param("amd-smi", 1, {"locked": 900}, True, "something else", id="amd-smi-foreign"),
    ],
)
def test_a_refusal_fails_the_regression_tests_and_changes_nothing(
    fake, start, lock_dir, kind, count, switches, sudo, words
):
    gpus = fake(kind, count)
    gpus.set(count - 1, **switches)
    gpus.sudo(allowed=sudo)
    found = gpus.state()
    status, output = finish(start(CLOCKS))
    assert status == 1, output
    assert "cannot lock the clocks: " in output
    assert words.format(program=gpus.program) in output
    assert (Path("before").exists(), Path("during").exists()) == (True, False)
    assert gpus.state() == found
    assert not list(lock_dir.glob("*.json"))


def test_sudo_serves_where_nvml_is_not_permitted_and_persistence_stays_on(fake, start):
    gpus = fake("nvml", 2)
    gpus.set(0, needs_root=1)
    gpus.set(1, needs_root=1, persistent=1)
    status, output = finish(start(CLOCKS, "-q"))
    assert status == 0, output
    assert "locked 2 GPUs at 1275 MHz, the supported step nearest to 1280" in output
    assert seen(gpus, "during") == [LOCKED["nvml"]] * 2
    assert gpus.state() == [{}, {"persistent": 1}]


def test_auto_locks_only_the_visible_gpu_even_if_it_idles(fake, start, monkeypatch):
    gpus = fake("nvml", 2)
    gpus.set(1, idle=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    status, output = finish(start("--gpushard-clocks=auto"))
    assert (status, seen(gpus, "during")) == (0, [{}, {"locked": 1320, "persistent": 1}])
    assert "idles at 345 MHz" in output


@pytest.mark.parametrize(
    ("hierarchy", "mask", "changes"),
    [
        ("COMPOSITE", "1", LOCKED["xpu-smi"]),
        ("FLAT", "2,3", LOCKED["xpu-smi"]),
        ("FLAT", "3", {"min1": 1250, "max1": 1300}),
    ],
)
def test_no_hidden_intel_card_or_tile_is_locked(fake, start, monkeypatch, hierarchy, mask, changes):
    gpus = fake("xpu-smi", 2)
    found = gpus.state()
    monkeypatch.setenv("ZE_FLAT_DEVICE_HIERARCHY", hierarchy)
    monkeypatch.setenv("ZE_AFFINITY_MASK", mask)
    status, output = finish(start(CLOCKS))
    assert status == 0, output
    assert seen(gpus, "during") == [found[0], found[1] | changes]
    assert gpus.state() == found


def test_a_card_that_only_a_variable_names_is_not_locked(suite, machine, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2")
    suite.write("test_a.py", "def test_speed(): pass")
    result = suite.run(CLOCKS, "--gpushard-regression=test_a.py")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*cannot lock the clocks: no tool lists GPU 2.*"])


def test_no_gpu_is_a_refusal_that_can_be_allowed(suite, machine):
    suite.write("test_a.py", "def test_speed(): pass")
    options = (CLOCKS, "--gpushard-regression=test_a.py")
    refused = suite.run(*options)
    assert refused.ret == 1
    refused.stdout.fnmatch_lines(["*cannot lock the clocks: no GPU can be seen*"])
    allowed = suite.run(*options, "--gpushard-allow-unlocked")
    assert allowed.ret == 0
    allowed.stdout.fnmatch_lines(["*warning: the regression tests run unlocked: no GPU*"])


def test_a_failure_to_restore_fails_the_run_and_keeps_the_record(fake, start):
    gpus = fake("nvml")
    process = start(CLOCKS, action=WAIT)
    wait_for(Path("started").exists)
    gpus.set(0, needs_root=1)
    gpus.sudo(allowed=False)
    Path("go").touch()
    status, output = finish(process)
    assert (status, "cannot restore GPU 0" in output) == (1, True)
    assert command("reset")[0] == 1
    gpus.sudo(allowed=True)
    assert (command("reset")[0], gpus.state()) == (0, [{}])


def test_jobs_take_turns_and_a_living_lock_is_left_alone(fake, start):
    gpus = fake("nvml", 2)
    first = start(CLOCKS, action=WAIT)
    wait_for(Path("started").exists)
    status, output = command("reset")
    assert (status, output.count("by a run that is still going")) == (0, 2)
    second = start("--gpushard", "-q", action=WAIT)
    line = next(line for line in second.stdout if "waiting" in line)
    assert f"waiting for nvidia-{gpus.uuids[0]}, which is held by pid {first.pid} of" in line
    assert gpus.state() == [LOCKED["nvml"]] * 2
    Path("go").touch()
    assert (finish(first)[0], finish(second)[0]) == (0, 0)
    assert seen(gpus, "during") == [{}, {}]


def test_a_dead_runs_watchdog_spares_the_lock_of_the_next(fake, start):
    gpus = fake("nvml")
    first = start(CLOCKS, action=WAIT)
    wait_for(Path("started").exists)
    watchdog = watchdog_of(first)
    second = start("--gpushard-clocks=900", action=WAIT)
    assert any("waiting" in line for line in second.stdout)
    os.kill(watchdog, signal.SIGSTOP)
    try:
        os.killpg(first.pid, signal.SIGKILL)
        assert any("locked 1 GPU" in line for line in second.stdout)
    finally:
        os.kill(watchdog, signal.SIGCONT)
    wait_for(lambda: not is_running(watchdog))
    assert gpus.state() == [{"locked": 900, "persistent": 1}]
    Path("go").touch()
    assert (finish(second)[0], gpus.state()) == (0, [{}])


@pytest.mark.parametrize("kind", VENDORS)
def test_reset_restores_when_the_watchdog_died_too(fake, start, kind):
    gpus = fake(kind)
    found = gpus.state()
    kill_with_watchdog(start(CLOCKS, action=WAIT))
    status, output = command("status", "--json")
    assert (status, [lock["state"] for lock in json.loads(output)["locks"]]) == (1, ["left"])
    assert gpus.state() == [LOCKED[kind]]
    assert (command("reset")[0], gpus.state()) == (0, found)


def test_the_next_run_restores_even_without_regression_tests(fake, start):
    gpus = fake("nvml")
    kill_with_watchdog(start(CLOCKS, action=WAIT))
    status, output = finish(start(CLOCKS, "-k", "plain"))
    assert (status, seen(gpus, "before")) == (0, [{}])
    assert "restored GPU 0" in output
    assert "no regression test ran, so no clock was locked" in output
