"""Notice when an import leaves the warm parent in a state that workers must not inherit."""

import logging
import multiprocessing
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from pytest_gpushard.gpu.health import CudaDriver

_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
_SHAREABLE_FILES = ("/dev/null", "/dev/urandom", "/dev/nvidiactl", "/dev/nvidia-caps/")


class Hazards:
    """Compares this process with its state when the object was made."""

    def __init__(self) -> None:
        self._open_files = _open_files()
        self._folder = os.getcwd()
        self._root_logger = _root_logger()

    def left_behind(self) -> str:
        """Return the rest of a sentence about a finished import, such as "starts CUDA", or ""."""
        # A child cannot use CUDA once its parent has.
        if CudaDriver().is_started():
            return "starts CUDA"
        # The suite could no longer choose one.
        if multiprocessing.get_start_method(allow_none=True):
            return "fixes the start method of multiprocessing"
        if os.getcwd() != self._folder:
            return "changes the working folder"
        # logging.basicConfig does nothing once pytest has added its handlers.
        if _root_logger() != self._root_logger:
            return "configures the root logger"
        # A worker that dies with a multiprocessing lock would block the others for ever.
        if re.search(rb" rw-s .* /dev/shm/(sem\.|psm_|pym-)", Path("/proc/self/maps").read_bytes()):
            return "makes a lock or memory that workers would share"
        if _has_unsafe_threads():
            return "starts a thread"
        # Workers would share the file's position, or the connection.
        for _, target in sorted(_open_files() - self._open_files):
            if (
                not target.startswith(_SHAREABLE_FILES)
                and not target[len("/dev/nvidia") :].isdigit()
            ):
                return f"opens {target}"
        return ""


def _root_logger() -> tuple[int, list[logging.Handler]]:
    return logging.root.level, list(logging.root.handlers)


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            files.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return files


def _has_unsafe_threads() -> bool:
    """Return whether threads outlive a fork. A child would wait for them, or for their locks."""
    if not _other_threads():
        return False
    # OpenBLAS stops its threads before each fork, and starts them again when it needs them.
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    for _ in range(10):
        if not _other_threads():
            return False
        time.sleep(0.005)
    return True


def _other_threads() -> list[str]:
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if int(task.name) != os.getpid():
                names.append((task / "comm").read_text(errors="replace").strip())
    return [name for name in names if name not in _FORK_SAFE_THREADS]
