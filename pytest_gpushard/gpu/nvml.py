"""Start NVML, and list the NVIDIA cards through it. NVML creates no CUDA context.

Every use of NVML in the package goes through ``Session``. Only ``clocks`` calls its setters.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from pytest_gpushard.gpu.device import Device

LIBRARY = "libnvidia-ml.so.1"

_T = TypeVar("_T")


class Session:
    """A context manager that starts NVML, gives the pynvml module, and shuts NVML down::

        with Session() as pynvml:
            count = pynvml.nvmlDeviceGetCount()

    Entering raises ``ImportError`` without pynvml, and ``pynvml.NVMLError`` if NVML does not
    start. Sessions may overlap, because NVML counts its users.
    """

    def start(self) -> Any:
        """Start NVML and return pynvml. Outside ``with``, NVML runs until the process ends."""
        import pynvml

        pynvml.nvmlInit()
        return pynvml

    def __enter__(self) -> Any:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        import pynvml

        # A failed shutdown says nothing about the calls that were made in the session.
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def is_installed() -> bool:
    """Return whether both NVIDIA's library and pynvml can be loaded."""
    try:
        ctypes.CDLL(LIBRARY)  # Far cheaper than the import, which most machines do not need.
        import pynvml  # noqa: F401
    except (OSError, ImportError):
        return False
    return True


class Card(NamedTuple):
    """A physical NVIDIA card, with the MIG instances that it is divided into."""

    device: Device
    instances: Mapping[str, Device] = {}
    """Its MIG instances, by ``GPU instance/compute instance`` where known, else by UUID."""


def read_cards() -> list[Card] | None:
    """Return the cards that NVML can read, or None if NVML is not installed."""
    if not is_installed():
        return None
    import pynvml

    cards = []
    with suppress(pynvml.NVMLError), Session():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # The card is lost, or outside our cgroup.
                cards.append(_read_card(index))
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
    """Return ``card`` with the UUID, model and memory of the card or instance at ``handle``."""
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
    """Return ``read()``, or ``unknown`` if this card, driver or user cannot get the value."""
    import pynvml

    try:
        return read()
    except (pynvml.NVMLError, UnicodeDecodeError):
        return unknown


def memory_of_process(pid: int, uuids: Sequence[str]) -> int:
    """Return the most bytes that a process has on any of these GPUs, or 0 if NVML does not say.

    In a container it may list the host's pids, or ours with no figure.
    """
    if not uuids or not is_installed():
        return 0
    import pynvml

    sizes = [0]
    with suppress(pynvml.NVMLError), Session():
        for handle in map(pynvml.nvmlDeviceGetHandleByUUID, uuids):
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            sizes += [each.usedGpuMemory or 0 for each in processes if each.pid == pid]
    return max(sizes)
