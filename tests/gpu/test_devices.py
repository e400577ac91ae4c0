"""Device discovery, against fake tools and a stand-in for NVML."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.gpu import (
    Device,
    declared_devices,
    usable_at_once,
    visibility,
    visible_devices,
)
from pytest_gpushard.gpu import device as tools
from tests.fakes.clocks import ClockedGpus
from tests.fakes.gpus import TOOLS, FakeGpu

CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
MASK, HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"
DISCOVER = """
import json, os
from pytest_gpushard.gpu import visible_devices
print(json.dumps([vars(each) for each in visible_devices(os.environ)]))
"""

pytestmark = pytest.mark.usefixtures("machine")


def seen(variables=()):
    return visible_devices({**os.environ, **dict(variables)})


def seen_by_child(variables=()):
    environ = {**os.environ, **dict(variables)}
    output = subprocess.check_output([sys.executable, "-c", DISCOVER], env=environ)
    return [Device(**each | {"tiles": tuple(each["tiles"])}) for each in json.loads(output)]


def assert_each_can_be_handed_on(variables):
    for device in seen(variables):
        (only,) = seen({**variables, **visibility([device], variables)})
        assert (only.index, only.uuid) == (device.index, device.uuid)


def test_a_machine_without_gpus_has_none():
    assert seen() == visible_devices({}) == []
    assert visibility([], {}) == {}


def test_nvml_describes_the_cards_and_a_child_gets_the_one_chosen(machine):
    uuids = machine.nvidia(3)
    devices = seen_by_child()
    assert [each.uuid for each in devices] == uuids
    model = "NVIDIA H100 80GB HBM3"
    expected = Device("nvidia", 1, uuids[1], model, "sm90", 80 << 30, "590.48.01", uuids[1])
    assert seen_by_child(visibility(devices[1:2], os.environ)) == [expected]


@pytest.mark.parametrize("status", [9, 18], ids=["no driver", "mismatch"])
def test_a_broken_driver_means_no_gpus(machine, status):
    machine.nvidia(2, init_status=status)
    assert seen_by_child() == []


def test_a_lost_card_or_a_missing_fact_does_not_hide_the_rest(machine):
    machine.nvidia([FakeGpu("GPU-a", status=15), FakeGpu("GPU-b", memory_bytes=0)])
    assert [(each.index, each.memory_bytes) for each in seen_by_child()] == [(1, 0)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["MIG-x", "MIG-y", "GPU-b"]),
        ({CUDA: "MIG-y"}, ["MIG-y"]),
        ({CUDA: "MIG-GPU-a/2/0"}, ["MIG-y"]),
        ({CUDA: "MIG-GPU-a/9/0"}, []),
        ({CUDA: "0"}, ["MIG-x"]),
    ],
)
def test_mig_instances_stand_for_their_card(machine, variables, expected):
    parts = [FakeGpu(uuid, parent=0) for uuid in ("MIG-x", "MIG-y")]
    machine.nvidia([FakeGpu("GPU-a"), *parts, FakeGpu("GPU-b")])
    assert [each.uuid for each in seen_by_child(variables)] == expected


@pytest.mark.parametrize(
    ("uuids", "driver", "expected"),
    [
        (["GPU-a", "GPU-b"], "535.1", ["GPU-a", "GPU-b"]),
        (["GPU-a", "MIG-x", "MIG-y"], "565.57.01", ["MIG-x"]),
        (["GPU-a", "MIG-x", "MIG-y"], "570.86.15", ["MIG-x", "MIG-y"]),
    ],
)
def test_mig_limits_what_one_process_can_use(uuids, driver, expected):
    devices = [Device("nvidia", 0, uuid, driver=driver) for uuid in uuids]
    assert [each.uuid for each in usable_at_once(devices)] == expected


SLOW, FAST = (f"GPU-{n:08x}-aaaa-bbbb-cccc-dddddddddddd" for n in range(2))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [(FAST, FAST), (SLOW, SLOW)]),
        ({CUDA: "0"}, [(FAST, "0")]),
        ({CUDA: "1,0"}, [(SLOW, "1"), (FAST, "0")]),
        ({CUDA: SLOW}, [(SLOW, SLOW)]),
        ({CUDA: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [(SLOW, "0")]),
    ],
)
def test_cuda_says_how_cards_that_differ_are_numbered(machine, variables, expected):
    machine.nvidia([FakeGpu(SLOW, "Tesla T4"), FakeGpu(FAST)])
    machine.cuda([FAST, SLOW])
    assert [(each.uuid, each.selector) for each in seen_by_child(variables)] == expected


def test_without_cudas_answer_no_card_is_guessed(machine):
    machine.nvidia([FakeGpu(SLOW, "Tesla T4"), FakeGpu(FAST)])
    machine.cuda([])
    (device,) = seen_by_child({CUDA: "1"})
    assert (device.selector, device.uuid, device.model, device.arch) == ("1", "", "", "")
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in device.doubt


@pytest.fixture
def three_nvidia_cards(machine):
    rows = [f"{n}, GPU-a{n}ff, NVIDIA H200, 143771, 590.48.01, 9.0" for n in range(3)]
    machine.tool("nvidia-smi", {"--query-gpu=*": "\n".join(rows)})


@pytest.mark.usefixtures("three_nvidia_cards")
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", []),
        ("2, 0", [(2, "2"), (0, "0")]),
        ("0,2,-1,1", [(0, "0"), (2, "2")]),
        ("1,7,0", [(1, "1")]),
        ("GPU-a2,GPU-a0ff", [(2, "GPU-a2"), (0, "GPU-a0ff")]),
        ("GPU-a", []),
        ("1,1", []),
        ("NoDevFiles", []),
        ("9" * 50, []),
    ],
)
def test_cuda_visible_devices(value, expected):
    assert [(each.index, each.selector) for each in seen({CUDA: value})] == expected
    assert_each_can_be_handed_on({CUDA: value})


@pytest.mark.usefixtures("three_nvidia_cards")
@given(st.lists(st.sampled_from(["0", "1", "2", "3", "²", "", "GPU-a1", "MIG-", "MIG-GPU-/"])))
def test_the_callers_own_words_are_handed_on(items):
    devices = seen({CUDA: ",".join(items)})
    assert [each.selector for each in devices] == items[: len(devices)]
    assert len({each.uuid for each in devices}) == len(devices)


def test_an_old_nvidia_smi_gives_what_it_knows(machine):
    machine.tool("nvidia-smi", {"*driver_version --format*": "0, GPU-a, Tesla T4, [N/A], 470.1"})
    assert seen() == [Device("nvidia", 0, "GPU-a", "Tesla T4", "", 0, "470.1", "GPU-a")]


def test_a_real_mig_listing(machine, corpus):
    listing = (corpus / "gpu-tools/nvidia-smi-list-h200-mig-590.txt").read_text()
    machine.tool("nvidia-smi", {"--query*": "0, GPU-0, NVIDIA H200, 1, 590, 9.0", "-L": listing})
    assert len(seen()) == 5
    assert [each.model for each in seen({CUDA: "MIG-00000002"})] == ["NVIDIA H200 MIG 2g.35gb"]


def install_amd_smi(machine, *, wrapped=False):
    """Three cards, which the runtime counts in the opposite order."""
    cards = [
        {
            "gpu": n,
            "asic": {
                "market_name": "MI300X",
                "asic_serial": f"0xA{n}",
                "target_graphics_version": "gfx942",
            },
            "driver": {"version": "6.10.5"},
            "vram": {"size": {"value": 1024, "unit": "MB"}} if n else "N/A",
        }
        for n in range(3)
    ]
    answers = {
        "static --json": {"gpu_data": cards} if wrapped else cards,
        "list -e --json": [{"gpu": n, "hip_id": 2 - n} for n in range(3)],
    }
    machine.tool("amd-smi", answers)


@pytest.mark.parametrize("wrapped", [False, True])
def test_amd_smi_describes_the_cards(machine, wrapped):
    install_amd_smi(machine, wrapped=wrapped)
    uuid = "GPU-00000000000000a2"
    assert seen()[0] == Device("amd", 2, uuid, "MI300X", "gfx942", 1 << 30, "6.10.5", "0")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [2, 1, 0]),
        ({HIP: ""}, []),
        ({ROCR: "2,0"}, [0, 2]),
        ({ROCR: "2,0", HIP: "1"}, [2]),
        ({ROCR: "GPU-00000000000000a1"}, [1]),
        ({CUDA: "1,2"}, [1, 0]),
        ({CUDA: "1", HIP: "2,9,0"}, [0]),
        ({CUDA: "0,1", ROCR: "1,2"}, [1, 0]),
        ({CUDA: "1,2", ROCR: "0,1,2"}, [1, 0]),
        ({CUDA: "1", ROCR: "2,0"}, [2]),
        ({CUDA: "2", ROCR: "2"}, []),
    ],
)
def test_rocr_filters_before_hip(machine, variables, expected):
    install_amd_smi(machine)
    assert [each.index for each in seen(variables)] == expected
    assert_each_can_be_handed_on(variables)


def test_a_list_is_trusted_only_where_no_tool_can_check_it(machine):
    environ = {**os.environ, ROCR: "4,5,6,7", CUDA: "2,3"}
    assert [(each.vendor, each.selector) for each in declared_devices(environ)] == [
        ("amd", "2"),
        ("amd", "3"),
    ]
    install_amd_smi(machine)
    assert declared_devices(environ) == []


@pytest.mark.parametrize("has_amd_smi", [True, False])
def test_rocm_smi_supplies_what_amd_smi_omits_in_rocm_6_2(machine, has_amd_smi):
    names = ["gfx9010", "gfx1010", "gfx942"]
    cards = {
        f"card{n}": {"Unique ID": f"0xa{n}", "Node ID": str(9 - n), "GFX Version": name}
        for n, name in enumerate(names)
    }
    machine.tool("rocm-smi", {"*--json": cards})
    if has_amd_smi:  # It need not number the cards as rocm-smi does.
        rows = [{"gpu": n, "asic": {"asic_serial": f"0xA{(n + 1) % 3}"}} for n in range(3)]
        machine.tool("amd-smi", {"static --json": rows, "list --json": [{"gpu": 0}]})
    found = [(each.uuid[-2:], each.arch) for each in seen()]
    assert found == [("a2", "gfx942"), ("a1", "gfx1010"), ("a0", "gfx90a")]


@pytest.mark.parametrize(
    ("name", "arch"),
    [("mi100-rocm602", ""), ("rx6700xt-rocm430", ""), ("rx6700xt-rocm612", "gfx1031")],
)
def test_real_rocm_smi_answers(machine, corpus, name, arch):
    text = (corpus / f"gpu-tools/rocm-smi-{name}.json").read_text()
    machine.tool("rocm-smi", {"*--json": f"[WARNING] low power state\n{text}\nDone"})
    devices = seen()
    assert len(devices) == text.count('"card')
    assert devices[0].arch == arch
    assert devices[0].memory_bytes > 1 << 33


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [(0, "0", 32), (0, "1", 32), (1, "2", 32), (1, "3", 32)]),
        ({MASK: "3,1,0.1"}, [(0, "1", 32), (1, "3", 32)]),
        ({MASK: "1,2", HIERARCHY: "COMBINED"}, [(0, "1", 32), (1, "2", 32)]),
        ({MASK: "", HIERARCHY: "COMPOSITE"}, [(0, "0", 64), (1, "1", 64)]),
        ({MASK: "1.1,5,0", HIERARCHY: "COMPOSITE"}, [(0, "0", 64), (1, "1.1", 32)]),
    ],
)
def test_the_affinity_mask_counts_cards_or_tiles(machine, variables, expected):
    answers = {
        "discovery -j": {"device_list": [{"device_id": n, "uuid": f"u{n}"} for n in range(2)]},
        "discovery -d ? -j": {"number_of_tiles": 2, "memory_physical_size_byte": "64"},
    }
    machine.tool("xpu-smi", answers)
    assert [(each.index, each.selector, each.memory_bytes) for each in seen(variables)] == expected
    assert_each_can_be_handed_on(variables)


@pytest.mark.parametrize("version_1", [True, False])
def test_the_mask_is_applied_once_though_xpu_smi_obeys_it(machine, monkeypatch, version_1):
    gpus = ClockedGpus(machine, monkeypatch, "xpu-smi", 4)
    for card in range(4):
        gpus.set(card, version_1=version_1)
    assert [each.uuid for each in seen({MASK: "2,3", HIERARCHY: "COMPOSITE"})] == gpus.uuids[2:]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, [1, 0]), ({MASK: "0"}, [1]), ({MASK: "0", "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}, [0])],
)
def test_integrated_graphics_come_last_and_a_failed_card_not_at_all(machine, variables, expected):
    rows = [
        {"device_id": 0, "pci_bdf_address": "0000:00:02.0", "device_state": "normal"},
        {"device_id": 1, "pci_bdf_address": "0000:03:00.0", "device_state": "normal"},
        {"device_id": 2, "pci_bdf_address": "0000:08:00.0", "device_state": "Survivability Mode"},
    ]
    machine.tool("xpu-smi", {"discovery -j": {"device_list": rows}})
    assert [each.index for each in seen(variables)] == expected


@pytest.mark.parametrize(
    "answer",
    ["", "Segfault", "[1, null]", '{"device_list": null}', '{"gpu_data": "N/A"', "[" * 100_000],
    ids=lambda answer: answer[:20],
)
def test_nonsense_from_a_tool_means_no_gpus(machine, answer):
    for name in TOOLS:
        machine.tool(name, {"*": answer})
    assert seen() == []


def test_a_tool_that_hangs_is_given_up(machine, monkeypatch):
    (machine.folder / "xpu-smi").write_text("#!/bin/sh\nexec sleep 600\n")
    monkeypatch.setattr(tools, "TIMEOUT_SECONDS", 0.1)
    assert seen() == []
