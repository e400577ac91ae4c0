"""AMD: amd-smi or rocm-smi, narrowed by ``ROCR_VISIBLE_DEVICES`` and then by HIP's variable."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_gpushard.gpu.device import Device, by_position, by_uuid, select, selectors
from pytest_gpushard.gpu.tools import ask_json, number_at, text_at, value_at
from pytest_gpushard.sizes import whole_number

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"

_Ranked = list[tuple[int | None, Device]]
"""Devices in the tool's order, each after a number that sorts it into the runtime's."""


class Amd:
    def visible_devices(self, environ: Mapping[str, str]) -> list[Device]:
        devices = _in_runtime_order(_ask_amd_smi(environ) or _ask_rocm_smi(environ))
        for variable in _filters(environ):
            devices = _narrow(devices, environ[variable])
        return devices

    def visibility(self, devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
        # A selector is a word of the last filter, and means something else in an earlier one.
        variable = (_filters(environ) or [HIP])[-1]
        changes = {variable: selectors(devices)}
        if CUDA in environ:  # Some libraries read it regardless, so it must not disagree.
            positions = ",".join(map(str, range(len(devices))))
            changes[CUDA] = positions if variable == ROCR else changes[variable]
        return changes


def _filters(environ: Mapping[str, str]) -> list[str]:
    """The variables in force, in the order in which they apply."""
    own = [name for name in (ROCR, HIP) if name in environ]
    return own or ([CUDA] if CUDA in environ else [])


def _narrow(devices: Sequence[Device], variable: str) -> list[Device]:
    def find(item: str) -> Device | None:
        return by_uuid(devices, item) if item.startswith("GPU-") else by_position(devices, item)

    distinct: dict[int, Device] = {}
    for device in select(variable, find):
        distinct.setdefault(device.index, device)
    return list(distinct.values())


def _in_runtime_order(ranked: _Ranked) -> list[Device]:
    if all(rank is not None for rank, _ in ranked):
        ranked = sorted(ranked, key=lambda each: each[0] or 0)
    return [replace(device, selector=str(place)) for place, (_, device) in enumerate(ranked)]


def _ask_amd_smi(environ: Mapping[str, str]) -> _Ranked:
    cards = _by_index(ask_json(environ, "amd-smi", "static", "--json"))
    if not cards:
        return []
    names = _by_index(ask_json(environ, "amd-smi", "list", "-e", "--json"))
    names = names or _by_index(ask_json(environ, "amd-smi", "list", "--json"))
    ranked = []
    for index, card in cards.items():
        name = names.get(index)
        size = number_at(card, "vram", "size", "value") or number_at(card, "vram", "size") or 0
        device = Device(
            "amd",
            index,
            uuid=text_at(name, "hip_uuid") or _uuid_of(text_at(card, "asic", "asic_serial")),
            model=text_at(card, "asic", "market_name"),
            arch=text_at(card, "asic", "target_graphics_version"),
            memory_bytes=size << 20,
            driver=text_at(card, "driver", "version"),
        )
        ranked.append((number_at(name, "hip_id" if text_at(name, "hip_id") else "node_id"), device))
    return ranked


def _by_index(answer: object) -> dict[int, object]:
    rows = value_at(answer, "gpu_data") or answer
    if not isinstance(rows, list):
        return {}
    return {index: row for row in rows if (index := number_at(row, "gpu")) is not None}


def _ask_rocm_smi(environ: Mapping[str, str]) -> _Ranked:
    facts = ("--showproductname", "--showuniqueid", "--showdriverversion", "--showmeminfo", "vram")
    answer = ask_json(environ, "rocm-smi", *facts, "--json")
    ranked = []
    for name, card in answer.items() if isinstance(answer, dict) else ():
        if (index := whole_number(name.removeprefix("card"))) is not None:
            device = Device(
                "amd",
                index,
                uuid=_uuid_of(text_at(card, "Unique ID")),
                model=text_at(card, "Card Series") or text_at(card, "Device Name"),
                arch=text_at(card, "GFX Version"),
                memory_bytes=number_at(card, "VRAM Total Memory (B)") or 0,
                driver=text_at(answer, "system", "Driver version"),
            )
            ranked.append((number_at(card, "Node ID"), device))
    return ranked


def _uuid_of(serial: str) -> str:
    """The runtime's name for the card with this serial number."""
    return serial and "GPU-" + serial.lower().removeprefix("0x").zfill(16)
