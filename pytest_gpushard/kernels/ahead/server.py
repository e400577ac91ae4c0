"""Import the kernels' modules once, and compile their recipes in forked processes.

``pool.py`` starts this program and sends it lists of jobs, each replacing the one before. Every
step runs under an alarm, which ends a process even while it is stuck in the compiler's C++ code.
"""

import os
import signal
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.kernels.ahead import Recipe
from pytest_gpushard.kernels.ahead.pool import CACHED, COMPILED, Importing, Job, Result, lost
from pytest_gpushard.kernels.ahead.triton_cache import NotCoveredError, check_version

if TYPE_CHECKING:
    from pytest_gpushard.kernels.ahead.triton_compiler import Builder

_IMPORT_SECONDS = 120


class _Child:
    """A forked process that compiles one job at a time."""

    job: Job

    def __init__(self, builder: "Builder", client: Connection) -> None:
        self.connection, theirs = Pipe()
        self.process = get_context("fork").Process(target=_compile, args=(builder, theirs, client))
        self.process.start()
        theirs.close()

    def begin(self, job: Job) -> None:
        self.job = job
        with suppress(OSError):  # If it has died, ``result`` says so.
            self.connection.send(job)

    def result(self) -> Result:
        try:
            result: Result = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            return lost(self.job.recipe, self.process.exitcode)
        return result


class _Server:
    def __init__(self, client: Connection, builder: "Builder", processes: int) -> None:
        self._client, self._builder, self._processes = client, builder, processes
        self._modules: set[str] = set()
        self._begun: set[Recipe] = set()
        self._queue: deque[Job] = deque()
        self._idle: list[_Child] = []
        self._busy: dict[Any, _Child] = {}

    def serve(self) -> None:
        """Work until the client has gone, which raises ``EOFError``."""
        while True:
            while self._queue and len(self._busy) < self._processes:
                child = self._idle.pop() if self._idle else _Child(self._builder, self._client)
                child.begin(self._queue.popleft())
                self._begun.add(child.job.recipe)
                self._busy[child.connection] = child
            for ready in wait([self._client, *self._busy]):
                if ready is self._client:
                    self._take(self._client.recv())
                    continue
                child = self._busy.pop(ready)
                self._client.send(child.result())
                if child.process.is_alive():
                    self._idle.append(child)

    def _take(self, jobs: Sequence[Job]) -> None:
        self._queue = deque(job for job in jobs if job.recipe not in self._begun)
        for job in self._queue:
            if job.recipe.module not in self._modules:
                self._modules.add(job.recipe.module)
                self._client.send(Importing(job.recipe.module))
                # A child meets the same error, and reports it.
                with _alarm(_IMPORT_SECONDS), suppress(Exception):
                    self._builder.prepare(job.recipe)
        self._client.send(Importing(""))


def _compile(builder: "Builder", server: Connection, client: Connection) -> None:
    client.close()  # Or the client would not notice the server's death.
    while True:
        job: Job = server.recv()
        try:
            with _alarm(job.limit):
                result = Result(job.recipe, COMPILED if builder.build(job.recipe) else CACHED)
        except NotCoveredError as error:
            result = Result(job.recipe, str(error))
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]
            result = Result(job.recipe, "failed", f"{type(error).__name__}: {last_line:.200}")
        server.send(result)


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main(socket: str, root: str, scratch: str, processes: str) -> None:
    """Serve the client at the other end of a socket, at the lowest priority."""
    os.setpgid(0, 0)
    os.nice(19)
    client = Connection(int(socket))
    os.set_inheritable(client.fileno(), False)
    try:
        try:
            check_version()
        except GpushardError as error:
            client.send(str(error))
            client.recv()
            return
        from pytest_gpushard.kernels.ahead.triton_compiler import Builder

        sys.path.append(root)
        _Server(client, Builder(Path(root), Path(scratch)), int(processes)).serve()
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
