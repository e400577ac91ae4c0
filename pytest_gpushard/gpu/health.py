"""Find out, from an error or from the driver, what state a test has left the GPU in."""

import ctypes
import os
import re
import sys

DRIVER = "libcuda.so.1"

# A sticky error kills the context: every later CUDA call in the process fails too.
_STICKY_CODES = {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_STICKY_TEXT = (
    r"device-side assert triggered|illegal memory access|illegal instruction was encountered"
    r"|(?:CUDA|HIP)\W+(?:error\W+)?misaligned address|unspecified launch failure"
    r"|hardware stack error|launch timed out and was terminated|invalid program counter"
    r"|CUDA_ERROR_(?:ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|ASSERT|LAUNCH_FAILED|LAUNCH_TIMEOUT"
    r"|MISALIGNED_ADDRESS|HARDWARE_STACK_ERROR|INVALID_PC|INVALID_ADDRESS_SPACE|CONTAINED)\b"
    r"|(?:cuda|hip)Error(?:IllegalAddress|IllegalInstruction|Assert|LaunchFailure|LaunchTimeout"
    r"|MisalignedAddress)\b|_ERROR_DEVICE_LOST"
)
_OUT_OF_MEMORY_TEXT = (
    r"OutOfMemoryError|(?:CUDA|HIP|XPU|GPU)\W+(?:error\W+)?out of memory|cudaErrorMemoryAllocation"
    r"|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|_STATUS_ALLOC_FAILED|OUT_OF_DEVICE_MEMORY"
    # XLA gives this status for other limits too, such as a kernel's shared memory.
    r"|RESOURCE_EXHAUSTED\b.{0,500}(?:out of memory|failed to allocate|OOM when allocating)"
    r"|Failed to allocate (?:request for .{1,80} on device ordinal|\d+ bytes for new constant)"
)
_MISSING_DEVICE_TEXT = (
    r"invalid device (?:ordinal|id\b|index)|(?:cuda|hip)ErrorInvalidDevice\b"
    r"|CUDA_ERROR_INVALID_DEVICE\b|device index is out of range|device >= 0 && device < num_gpus"
)
_GPU_TEXT = r"CUDA|CUBLAS|CUDNN|cuDNN|NCCL|NVIDIA|\bECC\b|\bGPUs?\b|cudaError|\bcu[A-Z]"
_MAX_CAUSES = 10
_NOT_INITIALISED = 3


def tells_of_dead_context(error: BaseException) -> str:
    """Return the text in ``error`` which shows that the GPU context is dead, or "" if none does."""
    return dead_context_in(_words_of(error))


def dead_context_in(text: str) -> str:
    """Return the words in ``text`` which show that the GPU context is dead, or ""."""
    match = re.search(_STICKY_TEXT, text, re.IGNORECASE)
    return match[0] if match else ""


def mentions_the_gpu(message: str) -> bool:
    """Return whether a failure's message may come from CUDA or one of its libraries."""
    return re.search(_GPU_TEXT, message) is not None


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that the GPU ran out of memory."""
    return re.search(_OUT_OF_MEMORY_TEXT, _words_of(error), re.IGNORECASE) is not None


def is_missing_device(error: BaseException) -> bool:
    """Return whether the error says that the process has no GPU with the requested index."""
    return re.search(_MISSING_DEVICE_TEXT, _words_of(error), re.IGNORECASE) is not None


def _words_of(error: BaseException | None) -> str:
    """Return the type and message of the error and of its causes, one on each line."""
    words: list[str] = []
    while error is not None and len(words) < _MAX_CAUSES:
        try:
            words.append(f"{type(error).__name__}: {error}")
        except Exception:  # The error's own __str__ raised.
            words.append(type(error).__name__)
        error = error.__cause__ or error.__context__
    return "\n".join(words)


def is_driver_installed() -> bool:
    """Return whether CUDA's driver could be loaded, without loading it. Only Linux can tell."""
    if sys.platform != "linux":
        return False
    try:
        ctypes.CDLL(DRIVER, mode=os.RTLD_NOLOAD)
    except OSError as error:
        # The loader names a library that is missing or damaged, and none that is only not loaded.
        return DRIVER not in str(error)
    return True


class CudaDriver:
    """Inspect the CUDA context that the tests created. Never load the driver or create one."""

    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        self._modules = 0

    def sticky_error(self, *, thorough: bool) -> int | None:
        """Return the error code that killed this thread's CUDA context, or 0 if it is healthy.

        Return None if there is no context, or its state is unknown. Looking for the driver is slow
        on a machine without one, so unless ``thorough`` is set, that is done only if modules were
        imported since the last call.
        """
        modules, self._modules = self._modules, len(sys.modules)
        library = self._loaded() if thorough or modules != self._modules else self._library
        if library is None:
            return None
        context = ctypes.c_void_p()
        status: int = library.cuCtxGetCurrent(ctypes.byref(context))
        if status == 0:
            if not context.value:
                return None
            status = library.cuCtxSynchronize()
        return status if status == 0 or status in _STICKY_CODES else None

    def has_context(self) -> bool:
        """Return whether this thread has a CUDA context."""
        library, context = self._loaded(), ctypes.c_void_p()
        if library is None:
            return False
        return library.cuCtxGetCurrent(ctypes.byref(context)) == 0 and bool(context)

    def is_started(self) -> bool:
        """Return whether this process has initialised CUDA, even without making a context."""
        library, context = self._loaded(), ctypes.c_void_p()
        if library is None:
            return False
        return bool(library.cuCtxGetCurrent(ctypes.byref(context)) != _NOT_INITIALISED)

    def _loaded(self) -> ctypes.CDLL | None:
        """Return CUDA's driver library if this process has already loaded it."""
        if self._library is None and sys.platform == "linux":
            try:
                self._library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
            except OSError:
                return None
        return self._library
