"""Make a process say which kernel has killed its CUDA context, and read that from its output."""

import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import Path

from pytest_gpushard.gpu.health import STICKY_CODES

VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1",
    "CUDA_COREDUMP_SHOW_PROGRESS": "1",
    "CUDA_COREDUMP_FILE": os.devnull,
    "CUDA_COREDUMP_GENERATION_FLAGS": (
        "skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,skip_local_memory,"
        "skip_abort"
    ),
}
_FRAME = re.compile(r"coredump:\s+#\d+\s+0x[0-9a-f]+\s+(\S+)")
_FAILED_LAUNCH = "gpushard: failed launch: "
_DRIVER_API, _CALL_ENDS = 1, 1
_callbacks: list[object] = []


class _Call(ctypes.Structure):
    """The first fields of ``CUpti_CallbackData``."""

    _fields_ = (
        ("site", ctypes.c_int),
        ("function", ctypes.c_char_p),
        ("parameters", ctypes.c_void_p),
        ("status", ctypes.POINTER(ctypes.c_int)),
        ("kernel", ctypes.c_char_p),
    )


def watch_launches() -> None:
    """Print the kernel whose launch is the first call to meet a dead context."""
    loaded = re.search(r"/.*/libcupti\S*\.so\S*", Path("/proc/self/maps").read_text())
    if _callbacks or not loaded:
        return
    cupti, log, subscriber = ctypes.CDLL(loaded[0]), os.dup(2), ctypes.c_void_p()
    seen: list[bytes] = []

    def note(data: object, domain: int, number: int, pointer: "ctypes._Pointer[_Call]") -> None:
        call = pointer.contents
        if call.site == _CALL_ENDS and call.status and call.status[0] in STICKY_CODES and not seen:
            seen.append(call.function)
            if call.function.startswith(b"cuLaunch") and call.kernel:
                os.write(log, b"\n" + _FAILED_LAUNCH.encode() + call.kernel + b"\n")

    kind = ctypes.CFUNCTYPE(
        None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.POINTER(_Call)
    )
    _callbacks.append(kind(note))
    if cupti.cuptiSubscribe(ctypes.byref(subscriber), _callbacks[0], None) == 0:
        cupti.cuptiEnableDomain(1, subscriber, _DRIVER_API)


def kernel_in(lines: Iterable[str]) -> str:
    """Return the name of the kernel that a process's output blames, or ""."""
    name = ""
    for line in lines:
        if line.startswith(_FAILED_LAUNCH):
            return demangled(line.removeprefix(_FAILED_LAUNCH).strip())
        if frame := _FRAME.search(line):
            name = frame[1]
    return demangled(name)


def demangled(name: str) -> str:
    """Return a C++ function's name as it is written in the source, and any other unchanged."""
    if not name.startswith("_Z"):
        return name
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return name
    demangle.restype = ctypes.c_char_p
    text: bytes | None = demangle(name.encode(), None, None, None)
    return text.decode(errors="replace").removeprefix("void ") if text else name
