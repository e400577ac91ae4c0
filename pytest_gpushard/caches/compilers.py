"""Say, for each compiler, where its kept cache lies and which entries a later run may trust.

An entry is trusted only if its key covers all that it was compiled from. The others serve the run
that made them, and are then deleted. Numba has no row, because none of its entries qualifies.
"""

import hashlib
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

WHOLE_KEY = "gpushard-whole-key"
"""The file that marks a kernel for which ``triton_keys`` or ``cupy_keys`` vouches."""

_TRITON_ENTRY = re.compile(r"[A-Z2-7]{52}")
_TRITONS_MODULES = ("__triton_launcher.", "cuda_utils.", "hip_utils.")
INDUCTOR_KERNEL = re.compile(r"triton_(poi|red|per|tem|for)_fused")
"""Inductor writes these kernels itself, with every value in their source."""
_JAX_ENTRY = re.compile(r".*-[0-9a-f]{64}-cache")


class Entry(NamedTuple):
    """A file or folder of a cache, which is kept or deleted as a whole."""

    path: str
    witness: str | None
    """The file that the compiler reads on each hit. None if no later run may use the entry."""


@dataclass(frozen=True)
class Compiler:
    """A compiler whose cache can be kept."""

    name: str
    variables: tuple[str, ...]
    """The first names its folder. If the user has set any of them, the cache is the user's."""
    entries: Callable[[str], Iterator[Entry]]
    """Lists the entries in a cache's folder."""
    switches: Mapping[str, str] = field(default_factory=dict)
    packages: tuple[str, ...] = ()
    """The module, and the packages, whose build the compiler's own key does not tell apart."""
    compiles_for_host: bool = False
    writes_in_place: bool = False
    """A process that is killed can leave half an entry."""

    def build(self) -> str | None:
        """Name the installed build. Return None if it runs from sources that may change."""
        digest = hashlib.sha256(_processor().encode() if self.compiles_for_host else b"")
        records = list(_records(self.packages)) if self.packages else []
        if self.packages and not records and _can_import(self.packages[0]):
            return None
        for record in records:
            if b"__editable__" in record or b"_editable." in record:
                return None
            for line in sorted(record.splitlines()):
                # Scripts and metadata differ with the installer, and with the place.
                if b",sha256=" in line and not line.startswith(b"..") and b"-info/" not in line:
                    digest.update(line)
        return digest.hexdigest()[:12]


def children(folder: str) -> list[os.DirEntry[str]]:
    """Return what a folder holds, apart from links, which may lead to anybody's files."""
    try:
        with os.scandir(folder) as found:
            return [each for each in found if not each.is_symlink()]
    except OSError:
        return []


def _triton_entries(folder: str) -> Iterator[Entry]:
    for entry in children(folder):
        if _TRITON_ENTRY.fullmatch(entry.name):
            files = {each.name: each.path for each in children(entry.path)}
            trusted = (path for name, path in files.items() if _is_trusted_by_triton(name, files))
            yield Entry(entry.path, next(trusted, None))


def _is_trusted_by_triton(name: str, beside: Mapping[str, str]) -> bool:
    if name.startswith("__grp__"):
        return WHOLE_KEY in beside or bool(INDUCTOR_KERNEL.match(name.removeprefix("__grp__")))
    # A C module's key is its source. Only Triton's own surely include no header of the project's.
    return name.endswith(".so") and name.startswith(_TRITONS_MODULES)


def _inductor_entries(folder: str) -> Iterator[Entry]:
    for entry in children(folder):
        if len(entry.name) == 2:  # Generated code, under the hash of its text.
            for file in children(entry.path):
                is_result = file.name.endswith((".so", ".best_config"))
                yield Entry(file.path, file.path if is_result else None)
        else:  # The keys of its graphs leave out what a custom operator declares.
            yield Entry(entry.path, None)


def _jax_entries(folder: str) -> Iterator[Entry]:
    for file in children(folder):
        if _JAX_ENTRY.fullmatch(file.name):
            yield Entry(file.path, file.path)


def _cupy_entries(folder: str) -> Iterator[Entry]:
    paths = {each.path for each in children(folder)}
    for path in paths:
        if path.endswith(WHOLE_KEY) and os.path.splitext(path)[0] in paths:
            continue  # A mark stays for as long as its kernel.
        yield Entry(path, path if f"{path}.{WHOLE_KEY}" in paths else None)


TRITON = Compiler("triton", ("TRITON_CACHE_DIR", "TRITON_HOME"), _triton_entries)
INDUCTOR = Compiler(
    "inductor",
    ("TORCHINDUCTOR_CACHE_DIR",),
    _inductor_entries,
    packages=("torch",),
    compiles_for_host=True,
    writes_in_place=True,
)
JAX = Compiler(
    "jax",
    ("JAX_COMPILATION_CACHE_DIR",),
    _jax_entries,
    switches={
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        # XLA's own caches would put the folder's path into each key.
        "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
    },
    packages=("jaxlib", r"jax_\w+_(pjrt|plugin)"),
    writes_in_place=True,
)
CUPY = Compiler(
    "cupy",
    ("CUPY_CACHE_DIR",),
    _cupy_entries,
    packages=("cupy", r"cupy_(cuda|rocm)\w+"),
)
COMPILERS = (TRITON, INDUCTOR, JAX, CUPY)


def _records(packages: tuple[str, ...]) -> Iterator[bytes]:
    """Yield the lists of installed files, with their hashes, of the packages that match."""
    pattern = re.compile(rf"({'|'.join(packages)})-[^-]+\.dist-info")
    for folder in sys.path:
        with suppress(OSError):
            for name in sorted(filter(pattern.fullmatch, os.listdir(folder or "."))):
                yield Path(folder, name, "RECORD").read_bytes()


def _can_import(module: str) -> bool:
    return module in sys.modules or find_spec(module) is not None


def _processor() -> str:
    """Name the processor's instructions, which code built with ``-march=native`` may use."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return platform.machine()
