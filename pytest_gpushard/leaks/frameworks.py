"""Probes for the allocators of frameworks that the tests have imported and started."""

import sys
from typing import Any

from pytest_gpushard.gpu.health import CudaDriver


class TorchProbe:
    """CUDA, ROCm (which torch also calls ``cuda``) and XPU."""

    name = "torch"
    threshold = 1

    def read(self) -> dict[str, int]:
        return {
            f"{kind}:{index}": self._allocated(backend, index)
            for kind, backend in self._started().items()
            for index in range(backend.device_count())
        }

    def release(self) -> None:
        for kind, backend in self._started().items():
            # cuBLAS keeps a workspace for each stream that it has met.
            internals = getattr(sys.modules["torch"], "_C", None)
            if kind == "cuda" and hasattr(internals, "_cuda_clearCublasWorkspaces"):
                internals._cuda_clearCublasWorkspaces()  # type: ignore[union-attr]
            backend.empty_cache()

    def _allocated(self, backend: Any, index: int) -> int:
        """What ``memory_allocated`` gives, without flattening and sorting every statistic."""
        return int(backend.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]["current"])

    def _started(self) -> dict[str, Any]:
        torch = sys.modules.get("torch")
        backends = {kind: getattr(torch, kind, None) for kind in ("cuda", "xpu")} if torch else {}
        return {kind: each for kind, each in backends.items() if each and each.is_initialized()}


class CupyProbe:
    """CuPy's pool answers for the current device, and starts the runtime to learn which it is."""

    name = "cupy"
    threshold = 1

    def __init__(self, driver: CudaDriver | None) -> None:
        """``driver`` tells whether CUDA has started, on a machine that has it."""
        self._driver = driver

    def read(self) -> dict[str, int]:
        pool = self._pool()
        return {"current device": pool.used_bytes()} if pool else {}

    def release(self) -> None:
        if pool := self._pool():
            pool.free_all_blocks()

    def _pool(self) -> Any:
        cupy = sys.modules.get("cupy")
        if cupy is None or (self._driver and not self._driver.has_context()):
            return None
        return cupy.get_default_memory_pool()


class JaxProbe:
    name = "jax"
    threshold = 1

    def read(self) -> dict[str, int]:
        if (jax := self._started()) is None:
            return {}
        devices = jax.local_devices()
        statistics = {f"{each.platform}:{each.id}": each.memory_stats() for each in devices}
        if not all(statistics.values()):
            return {"all devices": sum(array.nbytes for array in jax.live_arrays())}
        return {device: figures["bytes_in_use"] for device, figures in statistics.items()}

    def release(self) -> None:
        """Buffers of work that is still queued count as live."""
        if jax := self._started():
            jax.block_until_ready(jax.live_arrays())

    def _started(self) -> Any:
        bridge = sys.modules.get("jax._src.xla_bridge")
        return sys.modules["jax"] if bridge and bridge.backends_are_initialized() else None
