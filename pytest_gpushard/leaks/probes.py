"""Define the probes, each of which reads one counter of memory in use, and read them together.

The torch, CuPy and JAX probes read a framework's allocator, once the tests have started it. The
driver probe reads NVIDIA's figure for this process. The others read host memory.
"""

import ctypes
import gc
import os
import sys
import tracemalloc
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, Protocol

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.gpu import Device, nvml, visible_devices
from pytest_gpushard.gpu.health import CudaDriver

_THRESHOLD = 4 << 20
_LARGEST_SMALL_OBJECT = 512

Reading = dict[tuple[str, str], int]
"""Bytes by probe and device."""


class Probe(Protocol):
    """A counter of memory in use. It must not import a framework or start a device.

    For example::

        class PoolProbe:
            name = "pool"
            threshold = 1

            def read(self):
                return {"device 0": my_runtime.bytes_in_use()}

    A probe may also have ``release()``, which gives back what its library caches. That is called
    only while a leak is being confirmed, so it may be slow.
    """

    name: str
    threshold: int
    """The least growth in bytes that counts. The ``leak-threshold`` setting overrides it."""

    def read(self) -> Mapping[str, int]:
        """Return the bytes in use on each device. Keep it cheap: it runs twice for each test."""
        ...


class ProbeOffError(Exception):
    """A probe's ``read`` raises this to say why it cannot work. The probe is not read again."""


class Meter:
    """Read a set of probes together. A probe that raises is turned off, with a warning."""

    def __init__(self, probes: Iterable[Probe], thresholds: Mapping[str, int], warn: Warn) -> None:
        self._probes = list(probes)
        self._warn = warn
        self._thresholds = {probe.name: max(probe.threshold, 1) for probe in self._probes}
        if unknown := thresholds.keys() - self._thresholds.keys():
            raise GpushardError(
                f"leak-threshold names {min(unknown)!r}, which is not a probe. "
                f"The probes are: {', '.join(self._thresholds)}."
            )
        self._thresholds |= {name: max(size, 1) for name, size in thresholds.items()}
        self._promotions = -1

    def start_run(self) -> None:
        """Note that a test is about to run. ``read_collected`` frees the garbage made from now."""
        self._promotions = _promotions()

    def read(self) -> Reading:
        """Return the current value of every counter."""
        reading = {}
        for probe in self._probes:
            try:
                for device, size in probe.read().items():
                    reading[probe.name, device] = size
            except Exception as error:
                self._turn_off(probe, error)
        return reading

    def read_collected(self, *, fully: bool = False) -> Reading:
        """Collect the garbage made since ``start_run``, or ``fully`` all of it, then read.

        A full collection visits every object of every imported library, which takes longer than
        most tests. The young generations are enough, unless the test's objects have left them.
        """
        if fully or _promotions() != self._promotions:
            gc.collect()
        else:
            gc.collect(1)
        return self.read()

    def read_released(self) -> Reading:
        """Collect all garbage and empty the libraries' caches, then read."""
        gc.collect()
        for probe in self._probes:
            try:
                if hasattr(probe, "release"):
                    probe.release()
            except Exception as error:
                self._turn_off(probe, error)
        return self.read()

    def keep_caches_empty(self) -> None:
        """Empty torch's caches for every later reading, because they have looked like a leak.

        torch caches memory for each stream, and PyTorch's own tests take a new stream on each run.
        Emptying the caches costs far less than confirming, for each test, that it does not leak.
        """
        for probe in self._probes:
            if isinstance(probe, TorchProbe):
                probe.keeps_caches_empty = True

    def growth(self, before: Reading, after: Reading) -> Reading:
        """Return the counters that grew by their threshold or more, and by how much."""
        return {
            counter: grown
            for counter, size in after.items()
            if (grown := size - before.get(counter, 0)) >= self._thresholds[counter[0]]
        }

    def _turn_off(self, probe: Probe, error: Exception) -> None:
        self._probes = [each for each in self._probes if each is not probe]
        reason = str(error) if isinstance(error, ProbeOffError) else f"it raised {error!r}"
        self._warn(f"the {probe.name} probe is off: {reason}.")


def built_in_probes() -> list[Probe]:
    """Return a new instance of each built-in probe."""
    driver = CudaDriver()
    nvidia = [device for device in visible_devices(os.environ) if device.vendor == "nvidia"]
    # The driver is read after torch, whose reading may give memory back to it.
    frameworks: list[Probe] = [TorchProbe(), CupyProbe(driver if nvidia else None), JaxProbe()]
    return [*frameworks, DriverProbe(nvidia, driver), PinnedProbe(), PythonProbe(), MallocProbe()]


class TorchProbe:
    """Count live tensors on CUDA, ROCm (which torch also calls ``cuda``) and XPU."""

    name = "torch"
    threshold = 1
    keeps_caches_empty = False
    """Whether each reading starts with ``release``."""

    def __init__(self) -> None:
        # The objects that exist by now are about to be frozen, and no search finds them then.
        self._graphs = _watch_graphs() if "cuda" in self._started() else None

    def read(self) -> dict[str, int]:
        """Return the bytes allocated on each device of the back ends that have started."""
        if self.keeps_caches_empty:
            self.release()
        return {
            f"{kind}:{index}": self._allocated(backend, index)
            for kind, backend in self._started().items()
            for index in range(backend.device_count())
        }

    def release(self) -> None:
        """Free torch's cached blocks, and its cuBLAS workspaces unless a CUDA graph is alive."""
        for kind, backend in self._started().items():
            # cuBLAS keeps a workspace for each stream that it has met.
            internals = getattr(sys.modules["torch"], "_C", None)
            if kind == "cuda" and hasattr(internals, "_cuda_clearCublasWorkspaces"):
                if self._graphs is None:
                    self._graphs = _watch_graphs()
                # A graph holds its workspace's bare address, and writes there on each replay.
                if not self._graphs:
                    internals._cuda_clearCublasWorkspaces()  # type: ignore[union-attr]
            backend.empty_cache()

    def _allocated(self, backend: Any, index: int) -> int:
        """Return ``memory_allocated``, without the cost of flattening every statistic."""
        return int(backend.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]["current"])

    def _started(self) -> dict[str, Any]:
        torch = sys.modules.get("torch")
        if torch is None:
            return {}
        backends = {kind: getattr(torch, kind, None) for kind in ("cuda", "xpu")}
        return {kind: each for kind, each in backends.items() if each and each.is_initialized()}


def _watch_graphs() -> "weakref.WeakSet[object]":
    """Return a set that holds torch's live CUDA graphs, now and from now on."""
    kind = sys.modules["torch"].cuda.CUDAGraph
    graphs = weakref.WeakSet(each for each in gc.get_objects() if issubclass(type(each), kind))
    capture_begin = kind.capture_begin

    @wraps(capture_begin)
    def note_graph(graph: object, *args: Any, **kwargs: Any) -> Any:
        graphs.add(graph)
        return capture_begin(graph, *args, **kwargs)

    kind.capture_begin = note_graph
    return graphs


class CupyProbe:
    """Count what CuPy's default pool uses on the current device.

    Reading the pool starts CUDA, so the probe waits until the tests have created a context.
    """

    name = "cupy"
    threshold = 1

    def __init__(self, driver: CudaDriver | None) -> None:
        """``driver`` tells whether CUDA has started. It is None without an NVIDIA GPU."""
        self._driver = driver

    def read(self) -> dict[str, int]:
        """Return the bytes in use in the pool."""
        pool = self._pool()
        return {"current device": pool.used_bytes()} if pool else {}

    def release(self) -> None:
        """Free the pool's unused blocks."""
        if pool := self._pool():
            pool.free_all_blocks()

    def _pool(self) -> Any:
        cupy = sys.modules.get("cupy")
        if cupy is None or (self._driver and not self._driver.has_context()):
            return None
        return cupy.get_default_memory_pool()


class JaxProbe:
    """Count JAX's live buffers."""

    name = "jax"
    threshold = 1

    def read(self) -> dict[str, int]:
        """Return the bytes in use on each device, or one total if a device keeps no count."""
        if (jax := self._started()) is None:
            return {}
        devices = jax.local_devices()
        statistics = {f"{each.platform}:{each.id}": each.memory_stats() for each in devices}
        if not all(statistics.values()):
            return {"all devices": sum(array.nbytes for array in jax.live_arrays())}
        return {device: figures["bytes_in_use"] for device, figures in statistics.items()}

    def release(self) -> None:
        """Wait for queued work to finish, because its buffers count as live until then."""
        if jax := self._started():
            jax.block_until_ready(jax.live_arrays())

    def _started(self) -> Any:
        bridge = sys.modules.get("jax._src.xla_bridge")
        return sys.modules["jax"] if bridge and bridge.backends_are_initialized() else None


class DriverProbe:
    """Count all that NVIDIA's driver holds for this process. Other processes do not affect it."""

    name = "driver"
    threshold = 2 << 20
    """The driver's figure moves in steps of this size."""

    def __init__(self, devices: Sequence[Device], driver: CudaDriver) -> None:
        self._devices = devices
        self._driver = driver

    def read(self) -> dict[str, int]:
        """Return the bytes that this process uses on each card."""
        if not self._devices:
            return {}
        import pynvml

        pid = os.getpid()
        used: Counter[str] = Counter()
        for name, handle in self._handles:
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                if process.pid == pid and process.usedGpuMemory is not None:
                    used[name] += process.usedGpuMemory
        # In a pid namespace, older drivers list the host's pid, and some newer ones list ours
        # with 0 bytes. A context always takes memory, so 0 with a context means one of those.
        if not used.total() and self._driver.has_context():
            raise ProbeOffError(
                "the driver does not list this process or its memory, as happens in containers. "
                "Share the host's pids (docker run --pid=host) to turn it on"
            )
        return dict(used)

    @cached_property
    def _handles(self) -> list[tuple[str, Any]]:
        """Return each device's card name and NVML handle. MIG instances share a card name."""
        pynvml = nvml.Session().start()  # Never shut down: every later reading uses the handles.
        return [
            (f"GPU {device.index}", pynvml.nvmlDeviceGetHandleByUUID(device.uuid))
            for device in self._devices
        ]


class PinnedProbe:
    """Count the pinned host memory of live PyTorch tensors.

    torch's count of live blocks is wrong (in 2.11, freeing a block does not lower it). So each
    reading empties the cache of pinned blocks, and counts the blocks that remain.
    """

    name = "pinned"
    threshold = 32
    """``Tensor.item()`` caches a block of each smaller size. Freeing one costs a millisecond."""

    def read(self) -> dict[str, int]:
        """Return the bytes in live blocks, whose sizes torch rounds up to a power of two."""
        # The public counters are empty until torch.cuda starts, and pinning does not start it.
        internals: Any = getattr(sys.modules.get("torch"), "_C", None)
        if not hasattr(internals, "_cuda_hostMemoryStats"):
            return {}
        if self._held(internals) < self.threshold:
            return {"host": 0}
        internals._host_emptyCache()
        return {"host": self._held(internals)}

    def _held(self, internals: Any) -> int:
        """Return the bytes in live and cached blocks."""
        return int(internals._cuda_hostMemoryStats()["allocated_bytes"]["current"])


class PythonProbe:
    """Count the memory of Python objects.

    The count is exact while allocations are traced, which they are when a leak is being confirmed.
    Otherwise it is an upper bound for small objects; larger ones come from malloc.
    """

    name = "python"
    threshold = _THRESHOLD

    def read(self) -> dict[str, int]:
        """Return the traced bytes, or the upper bound if tracing is off."""
        if tracemalloc.is_tracing():
            return {"host": tracemalloc.get_traced_memory()[0]}
        return {"host": sys.getallocatedblocks() * _LARGEST_SMALL_OBJECT}


class MallocProbe:
    """Count what native code and large Python objects take from malloc."""

    name = "malloc"
    threshold = _THRESHOLD

    def __init__(self) -> None:
        self._in_use = _malloc_counter()

    def read(self) -> dict[str, int]:
        """Return the bytes that malloc has handed out, less tracemalloc's own."""
        if self._in_use is None:
            raise ProbeOffError("this C library does not say what malloc holds (glibc 2.33+ does)")
        return {"host": self._in_use() - tracemalloc.get_tracemalloc_memory()}


class _MallInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


def _malloc_counter() -> Callable[[], int] | None:
    mallinfo = None
    if sys.platform == "linux":
        mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _MallInfo

    def in_use() -> int:
        figures = mallinfo()
        return int(figures.uordblks + figures.hblkhd)

    return in_use


def _promotions() -> int:
    """Return the number of collections that have moved their survivors to the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])
