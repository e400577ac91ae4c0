"""Intel: xpu-smi, narrowed by ``ZE_AFFINITY_MASK``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_gpushard.gpu.device import Device, selectors
from pytest_gpushard.gpu.tools import ask_json, number_at, text_at, value_at

MASK, HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"

_MAX_TILES = 64


class Intel:
    """With no hierarchy given, cards are counted, as the Level Zero specification has it."""

    def visible_devices(self, environ: Mapping[str, str]) -> list[Device]:
        cards = _ask_xpu_smi(environ)
        tiles = [tile for _, parts in cards for tile in parts]
        if environ.get(HIERARCHY) in ("FLAT", "COMBINED"):
            named = default = [replace(tile, selector=str(n)) for n, tile in enumerate(tiles)]
        else:
            default = [card for card, _ in cards]
            named = default + tiles
        if not environ.get(MASK):  # Unlike CUDA's variable, an empty mask hides nothing.
            return default
        known = {device.selector: device for device in named}
        items = dict.fromkeys(map(str.strip, environ[MASK].split(",")))
        return [known[item] for item in items if item in known]

    def visibility(self, devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
        return {MASK: selectors(devices)}


def _ask_xpu_smi(environ: Mapping[str, str]) -> list[tuple[Device, list[Device]]]:
    """Each card with its tiles."""
    rows = value_at(ask_json(environ, "xpu-smi", "discovery", "-j"), "device_list")
    cards = []
    for row in rows if isinstance(rows, list) else ():
        if (index := number_at(row, "device_id")) is None:
            continue
        details = ask_json(environ, "xpu-smi", "discovery", "-d", str(index), "-j")
        card = Device(
            "intel",
            index,
            uuid=text_at(row, "uuid"),
            model=text_at(row, "device_name"),
            memory_bytes=number_at(details, "memory_physical_size_byte") or 0,
            driver=text_at(details, "driver_version"),
            selector=str(index),
        )
        count = min(number_at(details, "number_of_tiles") or 1, _MAX_TILES)
        tile = replace(card, memory_bytes=card.memory_bytes // count)
        cards.append((card, [replace(tile, selector=f"{index}.{n}") for n in range(count)]))
    return cards
