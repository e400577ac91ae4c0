"""Run first in each new worker process, and put a supervisor above the worker on Linux.

The process forks. The child goes on to become the worker, and the parent stays behind as a
subreaper: the kernel makes it the parent of every orphan that the worker's tests leave, even of
one in its own session. So it can kill them all, also after the worker has crashed.

This file is run by path, before execnet starts, so it imports nothing of ours.
"""

import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

IS_SUPPORTED = sys.platform == "linux"
DUMP_SIGNAL: int | None = getattr(signal, "SIGRTMAX", getattr(signal, "SIGUSR2", None))
"""Makes a worker write its stacks and die, even while C code holds the GIL."""
KILL_ALL_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 1
"""Makes a supervisor kill all that is below it, and exit."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def start(status_file: str, hidden_variables: list[str], controller: int = 0) -> None:
    """Fork into a supervisor and a worker. Only the worker returns.

    The supervisor writes the worker's exit status to ``status_file``. A process that a warm parent
    has forked names its ``controller``. It outlives that parent, whose own supervisor then ends it.
    """
    for name in hidden_variables:
        del os.environ[name]
    if hasattr(os, "setpgid"):
        # Ctrl-C then reaches only the controller, which decides how the workers end.
        os.setpgid(0, 0)
    if not IS_SUPPORTED:
        return
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if not controller:
        prctl(_PR_SET_PDEATHSIG, KILL_ALL_SIGNAL)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    usual_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    controller = controller or os.getppid()
    if worker := os.fork():
        _supervise(worker, status_file)
    signal.signal(signal.SIGCHLD, usual_handler)
    prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
    _pass_as_child_of(controller)


def wrap(status_file: str, command: list[str]) -> NoReturn:
    """Run a wrapper's command in the worker's place. The Python that it starts calls ``enter``."""
    start(status_file, [])
    os.execvp(command[0], command)


def enter(pid_file: str, hidden_variables: list[str], controller: int) -> None:
    """Do for a worker within a wrapper what ``start`` does for the others."""
    for name in hidden_variables:
        os.environ.pop(name, None)
    with open(pid_file, "w") as file:
        file.write(str(os.getpid()))
    _pass_as_child_of(controller)


def _pass_as_child_of(controller: int) -> None:
    """Change ``os.getppid``, since suites take that id as a key that all workers share."""
    worker, real_getppid = os.getpid(), os.getppid
    os.getppid = lambda: controller if os.getpid() == worker else real_getppid()


def _supervise(worker: int, status_file: str) -> NoReturn:
    """Reap children until none is left."""
    assert DUMP_SIGNAL
    os.closerange(0, 3)  # The controller learns of the worker's death from these pipes.
    is_killing = False
    while True:
        number = signal.sigwait({signal.SIGCHLD, DUMP_SIGNAL, KILL_ALL_SIGNAL})
        is_killing |= number == KILL_ALL_SIGNAL
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == worker:
                    with suppress(OSError), open(status_file, "w") as file:
                        file.write(str(os.waitstatus_to_exitcode(ended[1])))
                    worker = 0
        except ChildProcessError:
            os._exit(0)
        if is_killing:
            # Their own children then become ours, and are killed in the next round.
            _kill_children()
        elif number == DUMP_SIGNAL and worker:
            os.kill(worker, number)


def _kill_children() -> None:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            parent = stat.read().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                os.kill(int(pid), signal.SIGKILL)
