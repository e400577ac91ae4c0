"""Find how busy the run's GPUs are, by reading NVML now and then."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from pytest_gpushard.gpu import Device, nvml

_PERIOD_SECONDS = 0.5
_PATIENCE_SECONDS = 1.0
"""A stuck driver must hold up neither a fork nor the end of the run."""


class GpuLoad:
    """Reads the GPUs from a thread, until ``stop``. It reads nothing but NVIDIA's whole cards."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._percent = self._readings = 0
        self._stopped = threading.Event()
        self._in_nvml = threading.Lock()
        self._session = ExitStack()
        if not all(each.vendor == "nvidia" and each.uuid.startswith("GPU-") for each in devices):
            return
        if not devices or not nvml.is_installed():
            return
        with suppress(Exception):  # The share is then unknown.
            pynvml = self._session.enter_context(nvml.Session())
            handles = [pynvml.nvmlDeviceGetHandleByUUID(each.uuid) for each in devices]
            self._guard_forks()
            arguments = (pynvml.nvmlDeviceGetUtilizationRates, handles)
            threading.Thread(None, self._read, "gpushard-load", arguments, daemon=True).start()

    @property
    def busy_share(self) -> float | None:
        """Return the mean share of the time in which a GPU ran kernels, if any reading worked."""
        return round(self._percent / self._readings / 100, 4) if self._readings else None

    def stop(self) -> None:
        """End the readings, and shut NVML down."""
        self._stopped.set()
        if self._in_nvml.acquire(timeout=_PATIENCE_SECONDS):
            self._session.close()
            self._in_nvml.release()

    def _read(self, rates_of: Callable[[Any], Any], handles: Sequence[Any]) -> None:
        while True:
            with self._in_nvml, suppress(Exception):
                if self._stopped.is_set():
                    return
                self._percent += sum(rates_of(each).gpu for each in handles)
                self._readings += len(handles)
            self._stopped.wait(_PERIOD_SECONDS)

    def _guard_forks(self) -> None:
        """Let a fork wait for a reading to end, so that no child inherits NVML's locks."""
        held = threading.local()

        def before() -> None:
            held.lock = self._in_nvml.acquire(timeout=_PATIENCE_SECONDS)

        def after() -> None:
            if held.lock:
                self._in_nvml.release()

        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)
