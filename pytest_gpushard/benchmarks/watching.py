"""Read an NVIDIA card's clock, and what holds it down. Nothing here changes a device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pytest_gpushard.gpu.device import Device

POWER_CAP = "software power cap"
_THROTTLES = {
    0x04: POWER_CAP,
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_STEP_MHZ = 15


@dataclass(frozen=True)
class Reading:
    """The card at one moment. What it does not tell is 0."""

    mhz: int = 0
    reasons: int = 0
    """NVML's bits for why the clock is where it is."""

    def faults(self, locked_mhz: int) -> list[str]:
        """What spoils a sample taken now."""
        faults = [words for bit, words in _THROTTLES.items() if self.reasons & bit]
        if locked_mhz and self.mhz and abs(self.mhz - locked_mhz) > _STEP_MHZ:
            faults.append(f"a clock of {self.mhz} MHz, not the locked {locked_mhz} MHz")
        return faults


@contextmanager
def watch(device: Device | None) -> Iterator[Callable[[], Reading]]:
    """A function that reads ``device``. Its readings are empty where NVML cannot."""
    with ExitStack() as cleanup:
        handle = _open(device, cleanup) if device and device.vendor == "nvidia" else None
        yield Reading if handle is None else lambda: _read(handle)


def _open(device: Device, cleanup: ExitStack) -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        cleanup.callback(_close)
        # By index, since a MIG instance has a UUID of its own but runs on its card's clock.
        return pynvml.nvmlDeviceGetHandleByIndex(device.index)
    return None


def _close() -> None:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def _read(handle: Any) -> Reading:
    import pynvml

    mhz = 0
    with suppress(pynvml.NVMLError):
        mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
    # Older drivers and bindings know only the second name.
    for name in ("Event", "Throttle"):
        with suppress(pynvml.NVMLError, AttributeError):
            return Reading(mhz, getattr(pynvml, f"nvmlDeviceGetCurrentClocks{name}Reasons")(handle))
    return Reading(mhz)
