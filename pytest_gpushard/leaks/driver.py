"""The NVIDIA driver's figure for this process alone, which neighbours on the GPU cannot move."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pytest_gpushard.gpu import Device
from pytest_gpushard.gpu.health import CudaDriver
from pytest_gpushard.leaks.probe import ProbeOffError


class DriverProbe:
    name = "driver"
    threshold = 2 << 20
    """The step in which the figure moves."""

    def __init__(self, devices: Sequence[Device], driver: CudaDriver) -> None:
        self._devices = devices
        self._driver = driver

    def read(self) -> dict[str, int]:
        if not self._devices:
            return {}
        import pynvml

        pid = os.getpid()
        used = {
            name: process.usedGpuMemory
            for name, handle in self._handles.items()
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            if process.pid == pid and process.usedGpuMemory is not None
        }
        if not used and self._driver.has_context():
            raise ProbeOffError(
                "the driver does not list this process, as happens in containers. "
                "Share the host's pids (docker run --pid=host) to turn it on"
            )
        return used

    @cached_property
    def _handles(self) -> dict[str, Any]:
        import pynvml

        pynvml.nvmlInit()
        return {
            f"GPU {device.index}": pynvml.nvmlDeviceGetHandleByUUID(device.uuid)
            for device in self._devices
        }
