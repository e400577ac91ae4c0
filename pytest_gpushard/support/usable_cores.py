"""Count the cores that a run may use."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Return how many cores this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # With no quota, the file holds "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(min(cores, quota // period), 1)
    return cores
