"""Read the NVIDIA cards through NVML, which creates no CUDA context."""

import ctypes
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from pytest_gpushard.gpu.device import Device

LIBRARY = "libnvidia-ml.so.1"

_T = TypeVar("_T")


class Card(NamedTuple):
    device: Device
    instances: Mapping[str, Device] = {}
    """Its MIG instances, by ``GPU instance/compute instance`` where known, else by UUID."""


def read_cards() -> list[Card] | None:
    """The cards that answer, or None when NVML is not installed."""
    try:
        ctypes.CDLL(LIBRARY)  # Far cheaper than the import, which most machines do not need.
        import pynvml
    except (OSError, ImportError):
        return None
    cards = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):  # Lost, or outside our cgroup.
                    cards.append(_read_card(index))
        finally:
            pynvml.nvmlShutdown()
    return cards


def _read_card(index: int) -> Card:
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    capability = _optional(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(handle), ())
    card = Device(
        "nvidia",
        index,
        arch="sm{}{}".format(*capability) if capability else "",
        driver=_optional(pynvml.nvmlSystemGetDriverVersion, ""),
    )
    card = _identify(card, handle)
    instances = {}
    for slot in range(_optional(lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(handle), 0)):
        with suppress(pynvml.NVMLError):  # An empty slot, or MIG is off.
            part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(part)
            compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(part)
            instances[f"{gpu_instance}/{compute_instance}"] = _identify(card, part)
    return Card(card, instances)


def _identify(card: Device, handle: Any) -> Device:
    """``card`` with the facts of the card or instance behind ``handle``."""
    import pynvml

    uuid = pynvml.nvmlDeviceGetUUID(handle)
    return replace(
        card,
        uuid=uuid,
        selector=uuid,
        model=_optional(lambda: pynvml.nvmlDeviceGetName(handle), card.model),
        memory_bytes=_optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total, 0),
    )


def _optional(read: Callable[[], _T], unknown: _T) -> _T:
    """A fact that some cards, drivers or users are not given."""
    import pynvml

    try:
        return read()
    except (pynvml.NVMLError, UnicodeDecodeError):
        return unknown
