"""Have CUDA's driver describe a kernel's fault, and find the kernel's name in that.

The driver prints the address of the faulting instruction, and writes a core dump whose symbols say
whose address that is. Unlike blocking launches, this also works within a CUDA graph.
"""

import ctypes
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FLAGS = (
    *("skip_nonrelocated_elf_images", "skip_global_memory", "skip_shared_memory"),
    *("skip_local_memory", "skip_abort"),  # The process lives on, to tear its fixtures down.
)
_FAULT = re.compile(r"coredump: +- PC (0x[0-9a-f]+)")
_FRAME = re.compile(r"coredump: +#0\s+(0x[0-9a-f]+)\s+(\S+)")
_SYMBOL_TABLE, _RELOCATED_IMAGE = 2, 0x80000007
_FUNCTION = 2


def variables(dump: Path) -> dict[str, str]:
    """Return the variables with which a fault writes a dump that holds none of the GPU's memory."""
    return {
        "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1",
        "CUDA_COREDUMP_SHOW_PROGRESS": "1",
        "CUDA_COREDUMP_FILE": str(dump),
        "CUDA_COREDUMP_GENERATION_FLAGS": ",".join(_FLAGS),
    }


def faulting_kernel(log: Path, dump: Path) -> str:
    """Return the kernel of the first fault in a process's standard error, or ""."""
    address = None
    with log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if address is None and (fault := _FAULT.search(line)):
                address = int(fault[1], 16)
            # A store faults late, so the printed stack can be that of the next kernel. An assert
            # stops where it is, and may break the dump off.
            elif (frame := _FRAME.search(line)) and int(frame[1], 16) == address:
                return _demangled(frame[2])
    return _demangled(_function_at(address, dump)) if address else ""


class _Section(NamedTuple):
    kind: int
    start: int
    size: int
    link: int


def _function_at(address: int, dump: Path) -> str:
    """Return the function at an address, or "" if the dump is missing or unfinished."""
    with suppress(OSError, ValueError, IndexError, OverflowError, struct.error):
        data = dump.read_bytes()
        images = (each.start for each in _sections(data, 0) if each.kind == _RELOCATED_IMAGE)
        found = [each for image in images for each in _functions_at(address, data, image)]
        # A kernel's symbol spans those of the device functions that it calls.
        return max(found, default=(0, ""))[1]
    return ""


def _functions_at(address: int, data: bytes, image: int) -> Iterator[tuple[int, str]]:
    """Yield the size and name of each function in a module's image that spans an address."""
    sections = list(_sections(data, image))
    for table in (each for each in sections if each.kind == _SYMBOL_TABLE):
        symbols = data[table.start : table.start + table.size]
        for name, info, start, size in struct.iter_unpack("<IB3xQQ", symbols):
            if info & 0xF == _FUNCTION and start <= address < start + size:
                at = sections[table.link].start + name
                yield size, data[at : data.index(b"\0", at)].decode(errors="replace")


def _sections(data: bytes, image: int) -> Iterator[_Section]:
    """Yield the sections of the 64-bit ELF file that starts at ``image``."""
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", data, image)

    def section(number: int) -> _Section:
        place = image + table + number * entry_size
        kind, start, size, link = struct.unpack_from("<4xI16xQQI", data, place)
        return _Section(kind, image + start, size, link)

    # A count that does not fit the header is in the first section.
    return map(section, range(count or section(0).size))


def _demangled(name: str) -> str:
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
