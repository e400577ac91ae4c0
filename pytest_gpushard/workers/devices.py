"""Share out the GPUs that the caller made visible."""

import os

from pytest_gpushard.gpu import visibility
from pytest_gpushard.model import PARALLEL, Phase
from pytest_gpushard.workers.run import Run

MEMORY_FRACTION = "GPUSHARD_MEMORY_FRACTION"
_CONTEXT_GIB = 0.85
"""What each process takes outside any allocator."""


def device_environment(run: Run, phase: Phase, slot: int, slots: int) -> dict[str, str]:
    """The variables that give one worker its devices, and its share of their memory."""
    if phase.gpus:
        return visibility(run.devices[: phase.gpus], os.environ)
    if phase != PARALLEL or slots == 1 or not (devices := run.devices):
        return {}
    environment: dict[str, str] = {}
    sharers = slots
    if run.settings.devices == "spread" and len(devices) > 1:
        place = slot % len(devices)
        sharers = len(range(place, slots, len(devices)))
        devices = [devices[place]]
        environment |= visibility(devices, os.environ)
    if run.settings.memory_share and sharers > 1:
        fraction = memory_fraction(min(device.memory_bytes for device in devices), sharers)
        environment |= {
            MEMORY_FRACTION: str(fraction),
            "XLA_PYTHON_CLIENT_MEM_FRACTION": str(fraction),
            "CUPY_GPU_MEMORY_LIMIT": f"{fraction:.0%}",
        }
    return environment


def memory_fraction(memory_bytes: int, sharers: int) -> float:
    """An even share of what the processes' contexts leave."""
    gib = memory_bytes / (1 << 30)
    usable = (gib - _CONTEXT_GIB * sharers) / gib if gib else 0.9
    return max(round(usable / sharers, 2), 0.01)
