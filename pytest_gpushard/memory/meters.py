"""Read a test's peak from the allocators of torch, JAX and CuPy, and a process's footprint.

Nothing here starts CUDA, or resets a counter that a test may read. The allocators count only what
is in use, so the blocks that they keep from earlier tests are not charged to a later one.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pytest_gpushard.gpu import Device, nvml
from pytest_gpushard.support.machine import bytes_in


class Use(NamedTuple):
    """What one library has taken of its busiest GPU, in bytes."""

    peak: int = 0
    at_most: bool = False
    held: int = 0
    """What its allocator has from the driver now, in use or not."""


class Meter(Protocol):
    """Follows one library's allocator."""

    def take(self) -> Use:
        """Return the use since the last call."""

    def close(self) -> None:
        """Undo whatever following the allocator took."""


class Counters(NamedTuple):
    """An allocator's counters for one GPU."""

    current: int = 0
    peak: int = 0
    """The most bytes since the process began, or since a test reset this."""
    held: int = 0
    turnover: int = 0
    """All that was ever allocated, in steps."""
    step: int = 1
    """The most bytes in one such step."""

    def since(self, before: "Counters") -> Use:
        """Return the use between two readings.

        A peak that has moved is the test's own. Otherwise the test stayed below it, and also below
        what it would have reached had it freed nothing.
        """
        if self.peak != before.peak:
            return Use(self.peak, held=self.held)
        allocated = (self.turnover - before.turnover) * self.step
        if allocated < 0 or not self.turnover:  # It was reset, or this allocator keeps none.
            return Use(self.peak, at_most=True, held=self.held)
        return Use(min(self.peak, before.current + allocated), at_most=True, held=self.held)


class CounterMeter:
    """Follows an allocator through its counters."""

    def __init__(self, read: Callable[[], dict[object, Counters]]) -> None:
        self._read = read
        self._last = read()

    def take(self) -> Use:
        """Return the use since the last call."""
        before, self._last = self._last, self._read()
        uses = (now.since(before.get(gpu, Counters())) for gpu, now in self._last.items())
        return max(uses, default=Use())

    def close(self) -> None:
        """Do nothing, since reading has changed nothing."""


def _torch_counters() -> dict[object, Counters]:
    counters: dict[object, Counters] = {}
    for kind in ("cuda", "xpu"):  # torch also calls ROCm "cuda".
        backend: Any = getattr(sys.modules.get("torch"), kind, None)
        if not (hasattr(backend, "memory_stats_as_nested_dict") and backend.is_initialized()):
            continue
        for index in range(backend.device_count()):
            figures = backend.memory_stats_as_nested_dict(index)
            used, held = figures["allocated_bytes"]["all"], figures["reserved_bytes"]["all"]
            counters[kind, index] = Counters(
                *map(int, (used["current"], used["peak"], held["current"], used["allocated"]))
            )
    return counters


def _jax_counters() -> dict[object, Counters]:
    bridge = sys.modules.get("jax._src.xla_bridge")
    if not (bridge and bridge.backends_are_initialized()):
        return {}
    names = ("bytes_in_use", "peak_bytes_in_use", "pool_bytes", "num_allocs", "largest_alloc_size")
    return {
        device.id: Counters(*(int(figures.get(name, 0)) for name in names))
        for device in sys.modules["jax"].local_devices()
        if device.platform != "cpu" and (figures := device.memory_stats())
    }


class CupyMeter:
    """Follows CuPy's pool through a memory hook, since the pool keeps no peak."""

    def __init__(self) -> None:
        cupy = sys.modules["cupy"]
        self._pool = cupy.get_default_memory_pool()
        self._used = self._peak = self._held = 0
        hooks = {"malloc_postprocess": self._allocated, "free_postprocess": self._freed}
        self._hook = type("Hook", (cupy.cuda.MemoryHook,), {"name": "gpushard", **hooks})()
        self._hook.__enter__()

    def take(self) -> Use:
        """Return the use since the last call."""
        peak = self._peak
        if peak:  # CUDA has started, so the pool may be asked. It also knows of other threads.
            self._used, self._held = self._pool.used_bytes(), self._pool.total_bytes()
        self._peak = self._used
        return Use(max(peak, self._used), held=self._held)

    def close(self) -> None:
        """Remove the hook."""
        with suppress(KeyError):  # Another thread imported CuPy, and hooks are per thread.
            self._hook.__exit__(None, None, None)

    def _allocated(self, *, mem_size: int, mem_ptr: int, **_: object) -> None:
        if mem_ptr:
            self._used += mem_size
            self._peak = max(self._peak, self._used)

    def _freed(self, *, mem_size: int, **_: object) -> None:
        self._used = max(self._used - mem_size, 0)


METERS: dict[str, Callable[[], Meter]] = {
    "torch": lambda: CounterMeter(_torch_counters),
    "jax": lambda: CounterMeter(_jax_counters),
    "cupy": CupyMeter,
}
"""By package, what makes its meter once the suite has imported it."""


def most_resident() -> int:
    """Return the most bytes of host memory that this process has had, or 0 if that is unknown."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def host_bytes() -> int:
    """Return ``most_resident`` without mapped files, such as libraries, which workers share."""
    return max(most_resident() - (bytes_in(Path("/proc/self/status"), "RssFile") or 0), 0)


def context_bytes(devices: Sequence[Device], held: int) -> int:
    """Return this process's GPU memory beyond what its allocators hold, or 0 if that is unknown."""
    uuids = [device.uuid for device in devices if device.vendor == "nvidia" and device.uuid]
    return max(nvml.memory_of_process(os.getpid(), uuids) - held, 0)
