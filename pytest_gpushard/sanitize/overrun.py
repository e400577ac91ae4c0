"""Write past a buffer on the GPU, for the sanitizer to find.

This module runs in a process of its own, and needs only CUDA's driver, which compiles the kernel.
It is given the sanitizer's log, and prints the offset before which the finding must lie.
"""

import ctypes
import sys
from pathlib import Path

from pytest_gpushard.sanitize.fence import DRIVER, Fence

KERNEL = "gpushard_planted_overrun"
_BYTES = 512
"""The driver aligns buffers to this. So without padding, the write would land in the next one."""
_PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry {KERNEL}(.param .u64 buffer) {{
    .reg .u64 address;
    ld.param.u64 address, [buffer];
    st.global.u32 [address + {_BYTES}], 1;
    ret;
}}
"""


def main() -> None:
    """Launch the kernel, or exit with the call that has failed."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError as error:
        sys.exit(f"CUDA's driver cannot be loaded: {error}")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            sys.exit(f"{name} gave CUDA error {status}")

    context, module, kernel, buffer, neighbour = (ctypes.c_void_p() for _ in range(5))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), _PTX.encode())
    call("cuModuleGetFunction", ctypes.byref(kernel), module, KERNEL.encode())
    for each in (buffer, neighbour):
        call("cuMemAlloc_v2", ctypes.byref(each), ctypes.c_size_t(_BYTES))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
    call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
    fence = Fence(Path(sys.argv[1]))
    if not fence.advance():
        sys.exit("It does not write to its log")
    sys.stdout.write(f"{fence.offset}\n")


if __name__ == "__main__":
    main()
