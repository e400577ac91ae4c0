"""Probes for the host's memory: Python's objects, and what native code takes from malloc."""

import ctypes
import sys
import tracemalloc
from collections.abc import Callable

from pytest_gpushard.leaks.probe import ProbeOffError

_THRESHOLD = 4 << 20
_LARGEST_SMALL_OBJECT = 512


class PythonProbe:
    """Exact while allocations are traced, as they are to confirm a leak.

    Otherwise it gives an upper bound for small objects. Larger ones come from malloc.
    """

    name = "python"
    threshold = _THRESHOLD

    def read(self) -> dict[str, int]:
        if tracemalloc.is_tracing():
            return {"host": tracemalloc.get_traced_memory()[0]}
        return {"host": sys.getallocatedblocks() * _LARGEST_SMALL_OBJECT}


class MallocProbe:
    name = "malloc"
    threshold = _THRESHOLD

    def __init__(self) -> None:
        self._in_use = _malloc_counter()

    def read(self) -> dict[str, int]:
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
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo is None:
        return None
    mallinfo.restype = _MallInfo

    def in_use() -> int:
        figures = mallinfo()
        return int(figures.uordblks + figures.hblkhd)

    return in_use
