"""Launch one kernel on the first visible NVIDIA GPU, and print how that went.

This file is run as a script, since a process that has started CUDA can no longer fork, and a sick
GPU may hang it for good. It needs only CUDA's driver, which compiles the kernel itself.

It prints ``HEALTHY``, ``NO_DRIVER``, or ``SICK`` and the reason. It prints an empty line where it
cannot tell, as on a GPU that is full. Before a second try, it prints ``AGAIN``.
"""

import ctypes
import os
import sys
import time

HEALTHY, NO_DRIVER, AGAIN, SICK = "healthy", "no driver", "again", "sick: "

_SICKNESS = {
    3: "not initialized",
    46: "device unavailable",
    100: "no device",
    214: "uncorrectable ECC error",
    220: "uncorrectable NVLink error",
    226: "contained error",
    700: "illegal address",
    702: "launch timed out",
    714: "hardware stack error",
    715: "illegal instruction",
    716: "misaligned address",
    718: "invalid program counter",
    719: "launch failed",
    802: "system not ready",
    803: "driver mismatch",
    999: "unknown error",
}
"""A healthy machine can give CUDA's other errors, as for a lack of memory or of a PTX compiler."""
_COMPUTE_MODE, _DEFAULT_MODE = 20, 0
_PAUSE_SECONDS = 0.5
_ANSWER = 28
_PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry gpushard_probe(.param .u64 buffer) {{
    .reg .u64 address;
    ld.param.u64 address, [buffer];
    st.global.u32 [address], {_ANSWER};
    ret;
}}
"""


class _FailedCallError(Exception):
    """Holds the name of the driver's function, and its status."""


def main() -> None:
    """Print the verdict. A GPU must fail twice, as it may be recovering from a test's fault."""
    verdict = _examine()
    if verdict.startswith(SICK) and AGAIN not in sys.argv:
        print(AGAIN, flush=True)
        time.sleep(_PAUSE_SECONDS)
        # CUDA remembers its errors, so the second try needs a new program.
        os.execv(sys.executable, [sys.executable, "-IS", __file__, AGAIN])
    print(verdict, flush=True)


def _examine() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return NO_DRIVER
    if not hasattr(driver, "cuLaunchKernel"):  # Some tools put a part of one in its place.
        return NO_DRIVER
    try:
        return _launch(driver)
    except _FailedCallError as error:
        name, status = error.args
        if status not in _SICKNESS:
            return ""
        return f"{SICK}{name} gave CUDA error {status} ({_SICKNESS[status]})"


def _launch(driver: ctypes.CDLL) -> str:
    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise _FailedCallError(name, status)

    device, mode, result = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    context, module, kernel, buffer = (ctypes.c_void_p() for _ in range(4))
    size = ctypes.c_size_t(ctypes.sizeof(result))
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetAttribute", ctypes.byref(mode), _COMPUTE_MODE, device)
    if mode.value != _DEFAULT_MODE:
        return ""  # In exclusive mode, a context of ours would lock the tests out.
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), _PTX.encode())
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"gpushard_probe")
    call("cuMemAlloc_v2", ctypes.byref(buffer), size)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
    call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
    call("cuMemcpyDtoH_v2", ctypes.byref(result), buffer, size)
    return HEALTHY if result.value == _ANSWER else f"{SICK}a kernel gave a wrong result"


if __name__ == "__main__":
    main()
