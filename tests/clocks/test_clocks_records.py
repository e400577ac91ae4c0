"""Choosing a clock, and what is made of the files in the lock folder."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.clocks.folder import Leases, LockFolder, parse_record, render_record
from pytest_gpushard.clocks.lock import (
    ClockLock,
    can_lock,
    choose_clock,
    leftover_records,
    signals_deferred,
)
from pytest_gpushard.clocks.vendors import ClockError
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import Device, visible_devices
from pytest_gpushard.settings.loader import load_settings
from tests.fakes.clocks import ClockedGpus
from tests.schemas import validate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="clocks are locked on Linux")

DATA = Path(__file__).parents[2] / "data"
SAMPLE = json.loads((DATA / "samples/clock-lock.json").read_text())
CLOCK = st.integers(1, 3000)


@pytest.fixture
def gpus(machine, monkeypatch):
    return ClockedGpus(machine, monkeypatch, "nvidia-smi")


@pytest.fixture
def leave(gpus, lock_dir):
    """Lock the GPU as a dead run would have left it. Returns the record's path."""

    def leave(**changes):
        gpus.set(0, locked=1275)
        lock_dir.mkdir()
        path = lock_dir / f"nvidia-{gpus.uuids[0]}.json"
        path.write_text(json.dumps(SAMPLE | {"uuid": gpus.uuids[0]} | changes))
        return path

    return leave


@given(CLOCK, st.sets(CLOCK, min_size=1), st.sets(CLOCK))
def test_the_clock_is_the_nearest_common_step(wanted, common, others):
    chosen = choose_clock(wanted, [common, common | others, ()])
    assert chosen in common
    assert abs(chosen - wanted) == min(abs(step - wanted) for step in common)


@pytest.mark.parametrize(("wanted", "steps"), [("auto", [()]), (900, [[900], [915]])])
def test_no_step_to_choose_is_a_refusal(wanted, steps):
    with pytest.raises(ClockError):
        choose_clock(wanted, steps)


def test_the_sample_is_what_we_write_and_fits_the_schema():
    written = json.loads(render_record(parse_record(json.dumps(SAMPLE), "sample")))
    assert written == SAMPLE
    validate(written, json.loads((DATA / "schemas/clock-lock.schema.json").read_text()))


@given(
    st.sampled_from(list(SAMPLE)),
    st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=6),
)
def test_any_value_gives_a_harmless_record_or_a_message(key, value):
    try:
        record = parse_record(json.dumps(SAMPLE | {key: value}), "the file")
    except GpushardError as error:
        message = str(error)
    else:
        message = "the file" if record.uuid.replace("-", "").isalnum() else ""
    assert message.startswith("the file")


@pytest.mark.parametrize(
    "changes", [{"version": 2}, {"uuid": "--help"}, {"uuid": "GPU-other"}, {"owner": "x" * 99999}]
)
def test_a_bad_record_is_reported_and_not_acted_on(gpus, leave, gpushard, changes):
    path = leave(**changes)
    result = gpushard("clocks", "reset")
    assert (result.exit_code, str(path) in result.output) == (1, True)
    assert (gpus.state(), path.exists()) == ([{"locked": 1275}], True)


@pytest.mark.parametrize("suffix", [".json", ".claim"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_are_not_followed(gpus, leave, gpushard, tmp_path, suffix, link):
    path, target = leave(), tmp_path / "target"
    target.write_text(text := path.read_text())
    path.with_suffix(suffix).unlink(missing_ok=True)
    link(target, path.with_suffix(suffix))
    assert "it is a link" in gpushard("clocks", "reset").output
    assert (gpus.state(), target.read_text()) == ([{"locked": 1275}], text)


def test_a_record_from_before_a_restart_is_dropped(gpus, leave, gpushard):
    path = leave(boot="another")
    assert gpushard("clocks", "reset").exit_code == 0
    assert (gpus.state(), path.exists()) == ([{"locked": 1275}], False)


def test_a_lock_without_a_record_is_not_ours(gpus, gpushard, lock_dir):
    gpus.set(0, locked=900)
    assert "no clock lock is recorded" in gpushard("clocks", "reset").output
    assert (gpus.state(), lock_dir.exists()) == ([{"locked": 900}], False)


def test_other_users_can_use_the_folder(lock_dir):
    leases = Leases(LockFolder(lock_dir), print)
    previous = os.umask(0o077)
    try:
        leases.take([Device("nvidia", 0, "GPU-1")])
        modes = {path.suffix: path.stat().st_mode & 0o7777 for path in lock_dir.iterdir()}
    finally:
        os.umask(previous)
        leases.release()
    assert (lock_dir.stat().st_mode & 0o7777, modes) == (0o777, {".lease": 0o666, ".holder": 0o644})


def test_what_a_diagnosis_asks_changes_nothing(gpus, leave, monkeypatch, tmp_path):
    leave()
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    devices = visible_devices(os.environ)
    assert can_lock(devices, os.environ) == ""
    gpus.sudo(allowed=False)
    assert f"NOPASSWD: {gpus.program}" in can_lock(devices, os.environ)
    assert "MIG" in can_lock([Device("nvidia", 0, "MIG-1")], os.environ)
    settings = load_settings(tmp_path, tmp_path, {}, {})
    assert [each.state for each in leftover_records(settings)] == ["left"]
    assert gpus.state() == [{"locked": 1275}]


def test_intel_is_pinned_to_one_step_where_the_tool_allows(machine, monkeypatch, lock_dir):
    gpus = ClockedGpus(machine, monkeypatch, "xpu-smi")
    gpus.set(0, version_1=1)
    lock_dir.mkdir()
    lock = ClockLock(LockFolder(lock_dir), os.environ, print)
    try:
        assert lock.acquire(visible_devices(os.environ), 1280) == 1300
        assert set(gpus.state()[0].values()) == {1300}
    finally:
        assert lock.release() == []


def test_a_signal_waits_until_the_clocks_are_dealt_with():
    steps = []
    previous = signal.signal(signal.SIGTERM, lambda *_: steps.append("signal"))
    try:
        with signals_deferred():
            signal.raise_signal(signal.SIGTERM)
            steps.append("restored")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert steps == ["restored", "signal"]
