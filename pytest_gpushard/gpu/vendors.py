"""List the GPUs of NVIDIA, AMD and Intel, through each vendor's library or tools."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_gpushard.gpu import cuda_order
from pytest_gpushard.gpu.device import (
    Device,
    ask,
    ask_json,
    by_position,
    by_uuid,
    number_at,
    select,
    selectors,
    text_at,
    value_at,
    without,
)
from pytest_gpushard.gpu.nvml import Card, read_cards
from pytest_gpushard.support.text import whole_number

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"

MASK, _HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"

_PCI_ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
_INTEGRATED_ADDRESS = "0000:00:02.0"
_MAX_TILES = 64

_FIELDS = ("index", "uuid", "name", "memory.total", "driver_version", "compute_cap")
_FIRST_DRIVER_FOR_SEVERAL_INSTANCES = 570
_UNKNOWN_ORDER = (
    f"the NVIDIA cards differ, and CUDA did not say which of them {CUDA} names. "
    "Name them by UUID, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
)

_Ranked = list[tuple[int | None, Device]]
"""Pairs of rank and device. Sorting by rank gives the runtime's order; None means unknown."""


class Nvidia:
    """The ``Backend`` for NVIDIA. ``CUDA_VISIBLE_DEVICES`` narrows the list.

    NVML numbers the cards by PCI address. CUDA does too, except that it puts faster cards first, so
    on a machine with several models CUDA is asked for its order.
    """

    variables = (CUDA,)

    def visible_devices(self, environ: Mapping[str, str]) -> list[Device]:
        """Return the cards and MIG instances that CUDA would see, in its order."""
        cards = read_cards()
        if cards is None:
            cards = _ask_nvidia_smi(environ)
        are_alike = len({card.device.model for card in cards}) <= 1
        is_in_order = are_alike or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        if CUDA not in environ:
            if not is_in_order:
                places = {uuid: place for place, uuid in enumerate(_ask_cuda(environ))}
                cards.sort(key=lambda card: places.get(card.device.uuid, len(places)))
            return [device for card in cards for device in _usable_parts(card)]
        devices = select(environ[CUDA], lambda item: _find(cards, item))
        if not is_in_order and any(each.selector.isdigit() for each in devices):
            devices = _as_cuda_finds(devices, cards, environ)
        if len({(each.index, each.uuid) for each in devices}) < len(devices):
            return []  # CUDA sees no GPU if the variable names one twice.
        return devices

    def visibility(self, devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variable that shows a child process only ``devices``."""
        return {CUDA: selectors(devices)}


def usable_at_once(devices: Sequence[Device]) -> list[Device]:
    """Return those of ``devices`` that one process can use together.

    CUDA hides whole cards from a process that sees a MIG instance, and older drivers show it only
    the first instance.
    """
    instances = [device for device in devices if device.uuid.startswith("MIG-")]
    if not instances:
        return list(devices)
    release = whole_number(instances[0].driver.partition(".")[0]) or 0
    return instances if release >= _FIRST_DRIVER_FOR_SEVERAL_INSTANCES else instances[:1]


def _as_cuda_finds(
    guesses: Sequence[Device], cards: Sequence[Card], environ: Mapping[str, str]
) -> list[Device]:
    """Replace devices that were looked up by NVML's numbers with those that CUDA means."""
    answers = (_find(cards, uuid) for uuid in _ask_cuda(environ))
    devices = []
    for guess in guesses:
        answer = next(answers, None)
        if not guess.selector.isdigit():
            devices.append(guess)
        elif answer:
            devices.append(replace(answer, selector=guess.selector))
        else:
            unknown = Device("nvidia", guess.index, driver=guess.driver, doubt=_UNKNOWN_ORDER)
            devices.append(replace(unknown, selector=guess.selector))
    return devices


def _ask_cuda(environ: Mapping[str, str]) -> list[str]:
    """Return the UUIDs of the visible cards in CUDA's order, or [] if CUDA does not start."""
    return ask(environ, sys.executable, "-IS", cuda_order.__file__).split()


def _usable_parts(card: Card) -> list[Device]:
    return list(card.instances.values()) or [card.device]


def _find(cards: Sequence[Card], item: str) -> Device | None:
    """Return the device that one item of ``CUDA_VISIBLE_DEVICES`` names, if any."""
    is_old_mig_name = item.startswith("MIG-GPU-")
    if item.startswith("MIG-") and not is_old_mig_name:
        return by_uuid((part for card in cards for part in card.instances.values()), item)
    whole = [card.device for card in cards]
    name, place = item, ""
    if is_old_mig_name:  # MIG-<card's UUID>/<GPU instance>/<compute instance>
        name, _, place = item.removeprefix("MIG-").partition("/")
    device = by_uuid(whole, name) if name.startswith("GPU-") else by_position(whole, name)
    if device is None:
        return None
    card = cards[whole.index(device)]
    return card.instances.get(place) if is_old_mig_name else _usable_parts(card)[0]


def _ask_nvidia_smi(environ: Mapping[str, str]) -> list[Card]:
    # A driver that does not know compute_cap refuses the whole query.
    for fields in (_FIELDS, _FIELDS[:-1]):
        query = f"--query-gpu={','.join(fields)}"
        if table := ask(environ, "nvidia-smi", query, "--format=csv,noheader,nounits"):
            rows = [dict(zip(fields, line.split(","), strict=False)) for line in table.splitlines()]
            listing = ask(environ, "nvidia-smi", "-L")
            devices = filter(None, map(_device_of, rows))
            return [Card(device, _instances_of(device, listing)) for device in devices]
    return []


def _device_of(row: dict[str, str]) -> Device | None:
    index, uuid = number_at(row, "index"), text_at(row, "uuid")
    if index is None or not uuid:
        return None
    capability = text_at(row, "compute_cap").replace(".", "")
    return Device(
        "nvidia",
        index,
        uuid,
        model=text_at(row, "name"),
        arch=f"sm{capability}" if capability else "",
        memory_bytes=(number_at(row, "memory.total") or 0) << 20,
        driver=text_at(row, "driver_version"),
        selector=uuid,
    )


def _instances_of(card: Device, listing: str) -> dict[str, Device]:
    """Return the MIG instances that ``nvidia-smi -L`` lists for a card. It omits their memory."""
    section = re.search(rf"^GPU {card.index}:.*\n((?: .*\n?)*)", listing, re.MULTILINE)
    lines = re.findall(r"(MIG \S+) .*\(UUID: (MIG-\S+)\)", section[1] if section else "")
    return {
        uuid.partition("/")[2] or uuid: replace(
            card, uuid=uuid, selector=uuid, model=f"{card.model} {profile}", memory_bytes=0
        )
        for profile, uuid in lines
    }


class Amd:
    """The ``Backend`` for AMD. ``ROCR_VISIBLE_DEVICES`` narrows the list, then HIP's variable."""

    variables = (ROCR, HIP, CUDA)

    def visible_devices(self, environ: Mapping[str, str]) -> list[Device]:
        """Return the AMD GPUs that are left after each visibility variable has applied."""
        devices = _in_runtime_order(_ask_tools(environ))
        for variable in _filters(environ):
            devices = _narrow(devices, environ[variable])
        return devices

    def visibility(self, devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that show a child process only ``devices``."""
        # Set only the last variable: in an earlier one, the same numbers name other devices.
        changes = {last_filter(environ): selectors(devices)}
        if CUDA in environ:  # Some libraries read it even beside HIP's, so the two must agree.
            changes[CUDA] = selectors(devices)
        return changes


def last_filter(environ: Mapping[str, str]) -> str:
    """Return the name of the visibility variable that the runtime applies last."""
    return (_filters(environ) or [HIP])[-1]


def _filters(environ: Mapping[str, str]) -> list[str]:
    """Return the visibility variables that are set, in the order in which they apply.

    HIP chooses among the devices that ROCR leaves. It reads CUDA's variable if its own is unset.
    """
    return [name for name in (ROCR, HIP if HIP in environ else CUDA) if name in environ]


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


def _ask_tools(environ: Mapping[str, str]) -> _Ranked:
    """List the GPUs with amd-smi, and ask rocm-smi for whatever is missing.

    Before ROCm 6.3, amd-smi gives neither the architecture nor the runtime's order.
    """
    ranked = _ask_amd_smi(environ)
    if ranked and all(rank is not None and device.arch for rank, device in ranked):
        return ranked
    others = _ask_rocm_smi(environ)
    return [_completed(rank, device, others) for rank, device in ranked] or others


def _completed(rank: int | None, device: Device, others: _Ranked) -> tuple[int | None, Device]:
    """Fill in a device's missing rank and architecture from rocm-smi's list, ``others``."""
    matches = [each for each in others if device.uuid and each[1].uuid == device.uuid]
    if len(matches) != 1:  # Some cards have no serial number, and partitions share one.
        matches = [each for each in others if each[1].index == device.index]
    if not matches:
        return rank, device
    other_rank, other = matches[0]
    if rank is None:
        rank = other_rank
    return rank, replace(device, arch=device.arch or other.arch)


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
            arch=_architecture(text_at(card, "asic", "target_graphics_version")),
            memory_bytes=size << 20,
            driver=text_at(card, "driver", "version"),
        )
        rank_key = "hip_id" if text_at(name, "hip_id") else "node_id"
        ranked.append((number_at(name, rank_key), device))
    return ranked


def _by_index(answer: object) -> dict[int, object]:
    rows = value_at(answer, "gpu_data") or answer
    if not isinstance(rows, list):
        return {}
    return {index: row for row in rows if (index := number_at(row, "gpu")) is not None}


def _ask_rocm_smi(environ: Mapping[str, str]) -> _Ranked:
    facts = ("--showproductname", "--showuniqueid", "--showdriverversion", "--showmeminfo", "vram")
    answer = ask_json(environ, "rocm-smi", *facts, "--json")
    if not isinstance(answer, dict):
        return []
    ranked = []
    for name, card in answer.items():
        if (index := whole_number(name.removeprefix("card"))) is not None:
            device = Device(
                "amd",
                index,
                uuid=_uuid_of(text_at(card, "Unique ID")),
                model=text_at(card, "Card Series") or text_at(card, "Device Name"),
                arch=_architecture(text_at(card, "GFX Version")),
                memory_bytes=number_at(card, "VRAM Total Memory (B)") or 0,
                driver=text_at(answer, "system", "Driver version"),
            )
            ranked.append((number_at(card, "Node ID"), device))
    return ranked


def _architecture(name: str) -> str:
    """Return the name that compilers use. Some tools print gfx9010, in decimal, for gfx90a."""
    if match := re.fullmatch(r"(gfx9\d)(1[0-5])", name):
        return f"{match[1]}{int(match[2]):x}"
    return name


def _uuid_of(serial: str) -> str:
    """Return the runtime's UUID for the card with this serial number, or "" if it has none."""
    if not serial:
        return ""
    return "GPU-" + serial.lower().removeprefix("0x").zfill(16)


class Intel:
    """The ``Backend`` for Intel. ``ZE_AFFINITY_MASK`` narrows the list."""

    variables = (MASK, "ONEAPI_DEVICE_SELECTOR")

    def visible_devices(self, environ: Mapping[str, str]) -> list[Device]:
        """Return the cards or tiles that the mask leaves visible."""
        cards = _ask_xpu_smi(tool_environment(environ))
        tiles = [tile for card in cards for tile in _tiles_of(card)]
        if _counts_tiles(environ, cards):
            named = default = [replace(tile, selector=str(n)) for n, tile in enumerate(tiles)]
        else:
            default = cards
            named = [each for card in cards for each in (card, *_tiles_of(card))]
        if not environ.get(MASK):  # Unlike CUDA's variable, an empty mask hides nothing.
            return default
        # The order of the mask's items does not change the order of the devices.
        items = set(map(str.strip, environ[MASK].split(",")))
        return [device for device in named if device.selector in items]

    def visibility(self, devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
        """Return the mask that shows a child process only ``devices``."""
        return {MASK: selectors(devices)}


def tool_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for xpu-smi, in which each card has the same id for every job.

    Under a mask, xpu-smi numbers the visible cards from 0, and version 2 appends the hidden ones.
    """
    return without(environ, [MASK])


def _counts_tiles(environ: Mapping[str, str], cards: Sequence[Device]) -> bool:
    """Return whether each tile counts as a device, which is the default if a card has several."""
    hierarchy = environ.get(_HIERARCHY)
    if hierarchy in ("FLAT", "COMBINED", "COMPOSITE"):
        return hierarchy != "COMPOSITE"
    return any(len(card.tiles) > 1 for card in cards)


def _tiles_of(card: Device) -> list[Device]:
    share = card.memory_bytes // len(card.tiles)
    return [
        replace(card, memory_bytes=share, selector=f"{card.selector}.{tile}", tiles=(tile,))
        for tile in card.tiles
    ]


def _ask_xpu_smi(environ: Mapping[str, str]) -> list[Device]:
    """Return the whole cards, in the runtime's order."""
    answer = value_at(ask_json(environ, "xpu-smi", "discovery", "-j"), "device_list")
    rows = list(answer) if isinstance(answer, list) else []
    if environ.get(_PCI_ORDER, "0") == "0":
        # xpu-smi always goes by PCI address, but the runtime puts integrated graphics last.
        rows.sort(key=lambda row: text_at(row, "pci_bdf_address") == _INTEGRATED_ADDRESS)
    cards: list[Device] = []
    for row in rows:
        index = number_at(row, "device_id")
        # Version 2 also lists cards in survivability mode, which the runtime cannot use.
        if index is None or "survivability" in text_at(row, "device_state").lower():
            continue
        details = ask_json(environ, "xpu-smi", "discovery", "-d", str(index), "-j")
        card = Device(
            "intel",
            index,
            uuid=text_at(row, "uuid"),
            model=text_at(row, "device_name"),
            memory_bytes=number_at(details, "memory_physical_size_byte") or 0,
            driver=text_at(details, "driver_version"),
            selector=str(len(cards)),
            tiles=tuple(range(min(number_at(details, "number_of_tiles") or 1, _MAX_TILES))),
        )
        cards.append(card)
    return cards
