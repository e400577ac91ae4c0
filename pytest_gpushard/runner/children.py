"""Find out where the processes of a hung test are, such as its ranks. This needs Linux.

A worker calls ``prepare_children``, so that each Python below it answers a signal with its stacks.
Before a timeout's kill, the controller calls ``stacks_below``.
"""

import os
import re
import shlex
import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pytest_gpushard import walltime
from pytest_gpushard.runner import child_hook, failures
from pytest_gpushard.runner.supervisor import DUMP_SIGNAL
from pytest_gpushard.support.secrets import masked_words
from pytest_gpushard.support.text import listing, one_line

_FOLDER, _WORKER = "children", "worker"
_DUMP_SECONDS = 1.0
_QUIET_SECONDS = 0.05
_MAX_COMMAND = 160
_MAX_STACK_BYTES = 1 << 16
_THREAD_ID = re.compile(r"(?<=hread) 0x[0-9a-f]+")
_NO_STACK = "No stack: it is not Python, or did not get the worker's PYTHONPATH."


def prepare_children(own_folder: Path) -> None:
    """Prepare every Python that this worker will fork or start. ``own_folder`` is the worker's."""
    folder = own_folder / _FOLDER
    folder.mkdir()
    (folder / _WORKER).symlink_to(str(os.getpid()))  # Unlike a file, it appears with its text.
    shutil.copyfile(child_hook.__file__, folder / "sitecustomize.py")
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    child_hook.follow_forks(str(folder))


def stacks_below(supervisor: int, own_folder: Path, tidy: Callable[[str], str]) -> str:
    """Return the labelled stacks of the processes below a supervisor, other than its worker's.

    Processes that are at the same place share one stack. The worker may die of this, having written
    its stacks to its own file.
    """
    folder = own_folder / _FOLDER
    worker = int(os.readlink(folder / _WORKER))
    labels = {pid: label for pid in _below(supervisor, worker) if (label := _label(pid))}
    files = {pid: folder / str(pid) for pid in labels if _has_open(pid, folder / str(pid))}
    if files and DUMP_SIGNAL:
        _signal_at_once(dict.fromkeys(files, child_hook.STACKS_SIGNAL) | {worker: DUMP_SIGNAL})
    stacks = _read_when_written(files)
    by_stack = defaultdict(list)
    for pid, label in labels.items():
        stack = tidy(_THREAD_ID.sub("", stacks.get(pid, "")))
        by_stack[stack or _NO_STACK].append(label)
    blocks = ([*listing(own, indent=""), stack] for stack, own in by_stack.items())
    return "\n\n".join(map("\n".join, blocks))


def _below(supervisor: int, worker: int) -> Iterator[int]:
    """Yield each process before its children. The supervisor has adopted the worker's orphans."""
    children = defaultdict(list)
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc")))):
        with suppress(IndexError):
            children[int(_read(pid, "stat").rpartition(")")[2].split()[1])].append(pid)

    def walk(parent: int) -> Iterator[int]:
        for child in children.pop(parent, ()):
            yield child
            yield from walk(child)

    return (pid for pid in walk(supervisor) if pid != worker)


def _label(pid: int) -> str:
    """Return a line that names a process, or "" for one that has ended or is of no interest."""
    words = _read(pid, "cmdline").rstrip("\0").split("\0")
    if not any(words) or "multiprocessing.resource_tracker" in words[-1]:
        return ""
    environ = dict(entry.partition("=")[::2] for entry in _read(pid, "environ").split("\0"))
    rank = f", rank {environ['RANK']}" if environ.get("RANK", "").isdigit() else ""
    if "pytest_gpushard" in words[-1]:  # It still has the command line of the worker.
        return f"Child process {pid}{rank}: forked by the worker"
    command = shlex.join(masked_words([os.path.basename(words[0]), *words[1:]], environ))
    return f"Child process {pid}{rank}: {failures.storable(one_line(command), _MAX_COMMAND)}"


def _has_open(pid: int, file: Path) -> bool:
    """Return whether a process is prepared. The signal would kill any other."""
    with suppress(OSError):
        return os.path.realpath(file) in map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
    return False


def _signal_at_once(signals: Mapping[int, int]) -> None:
    """Send each process its signal while all are stopped, as one that wakes would wake others."""
    for step in (signal.SIGSTOP, None, signal.SIGCONT):
        for pid, own in signals.items():
            with suppress(OSError):
                os.kill(pid, step or own)


def _read_when_written(files: Mapping[int, Path]) -> dict[int, str]:
    """Wait until each file has text and none grows. A process stuck in a driver writes none."""
    deadline = walltime.now() + _DUMP_SECONDS
    texts: dict[int, bytes] = {}
    while files and walltime.now() < deadline:
        time.sleep(_QUIET_SECONDS)
        before, texts = texts, {pid: file.read_bytes() for pid, file in files.items()}
        if texts == before and all(texts.values()):
            break
    silent = "No stack: it did not answer, and may be stuck in a driver."
    return {
        pid: text[-_MAX_STACK_BYTES:].decode(errors="replace") or silent
        for pid, text in texts.items()
    }


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    except OSError:
        return ""
