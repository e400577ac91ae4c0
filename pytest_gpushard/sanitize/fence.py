"""Find the place in the sanitizer's log up to which it tells of all that has happened so far.

Kernels run after their launch, and the sanitizer is another process, which writes when it gets to
it. So we wait for the GPUs, and then make a call to CUDA that fails harmlessly. The sanitizer logs
that call after all earlier findings, which also shows that it is still watching this process.
"""

import ctypes
import time
from pathlib import Path

from pytest_gpushard import walltime
from pytest_gpushard.gpu.health import CudaDriver

DRIVER = "libcuda.so.1"
_CALL = "cuDeviceGetUuid"
_NO_SUCH_DEVICE = -1
_PATIENCE_SECONDS = 10.0


class Fence:
    """Follows the log from within the process that the sanitizer watches. It never starts CUDA."""

    def __init__(self, log: Path) -> None:
        self._log = log.open("rb")
        self._cuda = CudaDriver()
        self._driver: ctypes.CDLL | None = None
        self.offset = 0
        """The end of the last whole line that was read."""

    def advance(self) -> bool:
        """Move ``offset`` past all that has happened. Return False if the sanitizer is silent."""
        self._read_on()
        if not self._cuda.is_started():  # Only a child process can have used a GPU.
            return True
        driver = self._driver = self._driver or ctypes.CDLL(DRIVER)
        _wait_for_gpus(driver)
        getattr(driver, _CALL)(ctypes.create_string_buffer(16), _NO_SUCH_DEVICE)
        heard_at = walltime.now()
        while walltime.now() - heard_at < _PATIENCE_SECONDS:
            before = self.offset
            if self._read_on():
                return True
            if self.offset > before:  # It is still busy with earlier findings.
                heard_at = walltime.now()
            time.sleep(0.001)
        return False

    def free_memory(self) -> int | None:
        """Return the free bytes of this thread's GPU, or None if it has none."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        if not self._driver or not self._cuda.has_context():
            return None
        status = self._driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        return None if status else free.value

    def close(self) -> None:
        """Close the log."""
        self._log.close()

    def _read_on(self) -> bool:
        """Read to the end of the log. Return whether our call was among the new lines."""
        self._log.seek(self.offset)
        is_found = False
        for line in self._log:
            if line.endswith(b"\n"):
                self.offset += len(line)
                is_found |= _CALL.encode() in line
        return is_found


def _wait_for_gpus(driver: ctypes.CDLL) -> None:
    """Wait for this thread's context, and for the usual one of each GPU that is in use."""
    count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    context = ctypes.c_void_p()
    if not driver.cuCtxGetCurrent(ctypes.byref(context)) and context:
        driver.cuCtxSynchronize()
    driver.cuDeviceGetCount(ctypes.byref(count))
    for gpu in range(count.value):
        driver.cuDevicePrimaryCtxGetState(gpu, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active and not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu):
            if not driver.cuCtxPushCurrent_v2(context):
                driver.cuCtxSynchronize()
                driver.cuCtxPopCurrent_v2(ctypes.byref(context))
            driver.cuDevicePrimaryCtxRelease_v2(gpu)
