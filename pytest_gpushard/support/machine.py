"""Find how many cores and how much memory this process may use, within its container's limits."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Return how many cores this process may use, by its affinity and its cgroups' quotas."""
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _cgroups(root, "cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if period:  # Without a quota there is "max" or -1 in its place.
                counts.append(max(quota // period, 1))
    return min(counts)


def usable_memory(root: Path = _ROOT) -> int | None:
    """Return the bytes that the machine has left, or its cgroups' limit if that is lower."""
    limits = [
        limit
        for group in _cgroups(root, "memory")
        for limit in _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    ]
    if (available := bytes_in(root / "proc/meminfo", "MemAvailable")) is not None:
        limits.append(available)
    return min(limits, default=None)


def bytes_in(file: Path, name: str) -> int | None:
    """Return the figure of a line such as ``MemAvailable: 12 kB``, or None if there is none."""
    for line in _text(file).splitlines():
        match line.split():
            case [label, figure, "kB"] if label == f"{name}:" and figure.isdecimal():
                return int(figure) << 10
    return None


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of our cgroup and of those above it, in version 2 and in version 1.

    A container may have its own group mounted at the top, while its path is still the host's.
    """
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        top = mount / controller if controllers else mount
        own = PurePosixPath(path.lstrip("/"))
        yield from (top / each for each in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
