"""Start one warm parent, talk to it, and hold on to the workers that it forks."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from itertools import groupby
from multiprocessing.connection import Pipe
from typing import Any

from pytest_gpushard import walltime
from pytest_gpushard.runner.launch.process import WorkerProcess
from pytest_gpushard.runner.preload.environment import is_as_good
from pytest_gpushard.runner.preload.messages import Fork, Import, Imported, Refusal, Setup
from pytest_gpushard.runner.preload.project import package_of

_FORK_SECONDS = 30.0


class WarmParent:
    """The controller's end of ``preload/parent.py``. Once it is dead, we get ``OSError``."""

    def __init__(
        self, process: WorkerProcess, environment: Mapping[str, str], setup: Setup
    ) -> None:
        self.process = process
        self.environment = dict(environment)
        self.has_forked = False
        self._after_imports: Mapping[str, str] = self.environment
        self._read: Set[str] = set()
        self._unanswered: deque[int] = deque()
        """The number of modules in each request that it has not answered."""
        self._import_timeout = setup.import_timeout
        self._busy_since = walltime.now()
        self.connection, other_end = Pipe()
        with other_end:
            serve = "__import__('pytest_gpushard.runner.preload.parent', fromlist='_').serve"
            statement = (
                f"__import__('sys').path[:] = {list(map(str, sys.path))!a};"
                f"exec({serve}({other_end.fileno()}))"
            )
            quiet = subprocess.DEVNULL
            process.spawn(
                [sys.executable, "-u", "-c", statement],
                environment,
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                pass_fds=[other_end.fileno()],
            )
        self.connection.send(setup)

    @property
    def is_ready(self) -> bool:
        """Whether it has dealt with every module that it was asked to import."""
        return not self._unanswered

    def suits(self, environment: Mapping[str, str]) -> bool:
        """Return whether its imports so far would have been the same in this environment."""
        return is_as_good(environment, self.environment, self._after_imports, self._read)

    def preload(self, modules: Iterable[str]) -> None:
        """Ask it to import some modules, package by package, and do not wait for that."""
        if self.is_ready:
            self._busy_since = walltime.now()
        for _, group in groupby(modules, package_of):
            self.connection.send(Import(names := list(group)))
            self._unanswered.append(len(names))

    def take_refusals(self) -> list[Refusal]:
        """Read its answers since the last call, and return those that refuse a module."""
        refusals: list[Refusal] = []
        while self._unanswered and self.connection.poll():
            answer: Imported = self._receive()
            self._unanswered.popleft()
            self._busy_since = walltime.now()
            self._read, self._after_imports = answer.read, answer.environment
            refusals += answer.refusals
        # A parent times its imports itself, but it can also hang in a library's fork handler.
        if self._unanswered:
            trials = self._unanswered[0] + 1
            if walltime.now() - self._busy_since > trials * self._import_timeout + _FORK_SECONDS:
                raise ConnectionError("it does not answer")
        return refusals

    def fork(self, worker: WorkerProcess, statement: str, environment: Mapping[str, str]) -> None:
        """Make a worker's process, which runs the statement."""
        self.has_forked = True
        (its_input, our_output), (our_input, its_output) = os.pipe(), os.pipe()
        life, its_life = os.pipe()
        try:
            self.connection.send(
                Fork(statement, environment, os.getcwd(), worker.status_file, worker.refusal_file)
            )
            with socket.fromfd(
                self.connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM
            ) as line:
                socket.send_fds(line, [b"."], [its_input, its_output, 2, its_life])
            worker.popen = ForkedProcess(self._receive(), our_output, our_input, life, worker)
        except BaseException:
            for descriptor in (our_output, our_input, life):
                os.close(descriptor)
            raise
        finally:
            for descriptor in (its_input, its_output, its_life):
                os.close(descriptor)

    def retire(self) -> None:
        """End it. Its workers go on."""
        self.connection.close()
        if not self.has_forked:
            self.process.kill()

    def _receive(self) -> Any:
        with suppress(EOFError):
            if self.connection.poll(_FORK_SECONDS):
                return self.connection.recv()
        raise ConnectionError("it does not answer")


class ForkedProcess:
    """Stands for ``Popen`` where the process, a worker's supervisor, is not our own child.

    We cannot wait for such a process. It holds the other end of the ``life`` pipe until it exits.
    """

    def __init__(self, pid: int, stdin: int, stdout: int, life: int, worker: WorkerProcess) -> None:
        self.pid = pid
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self.returncode: int | None = None
        self._life = life
        self._status_file = worker.status_file
        self._lock = threading.Lock()
        os.set_blocking(life, False)

    def poll(self) -> int | None:
        """Return None while it runs, and 0 if it lived to see its worker end."""
        with self._lock, suppress(BlockingIOError):
            if self.returncode is None and not os.read(self._life, 1):
                self.returncode = 0 if self._status_file.exists() else -signal.SIGKILL
                os.close(self._life)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Wait for it to exit, or raise ``TimeoutExpired``."""
        started = walltime.now()
        while (status := self.poll()) is None:
            if timeout is not None and walltime.now() - started > timeout:
                raise subprocess.TimeoutExpired("a forked worker", timeout)
            time.sleep(0.002)
        return status

    def send_signal(self, number: int) -> None:
        """Send it a signal, unless it has exited."""
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Send it SIGKILL."""
        self.send_signal(signal.SIGKILL)
