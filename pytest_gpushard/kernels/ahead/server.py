"""Load Triton and each kernel once, and compile the kernels' recipes in forked processes.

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
        self.modules = len(sys.modules)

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
        self._prepared: set[tuple[str, str]] = set()
        self._begun: set[Recipe] = set()
        self._queue: deque[Job] = deque()
        self._idle: list[_Child] = []
        self._busy: dict[Any, _Child] = {}

    def serve(self) -> None:
        """Work until the client has gone, which raises ``EOFError``."""
        while True:
            while self._queue and len(self._busy) < self._processes:
                job = self._queue.popleft()
                self._prepare(job.recipe)
                child = self._free_child()
                child.begin(job)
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

    def _prepare(self, recipe: Recipe) -> None:
        if (recipe.module, recipe.name) not in self._prepared:
            self._prepared.add((recipe.module, recipe.name))
            self._client.send(Importing(recipe.module))
            # A child meets the same error, and reports it.
            with _alarm(_IMPORT_SECONDS), suppress(Exception):
                self._builder.prepare(recipe)
            self._client.send(Importing(""))

    def _free_child(self) -> _Child:
        while self._idle:
            child = self._idle.pop()
            if child.modules == len(sys.modules):
                return child
            # A fork costs less than repeating what we have imported since.
            child.process.kill()
            child.process.join()
        return _Child(self._builder, self._client)


def _compile(builder: "Builder", server: Connection, client: Connection) -> None:
    client.close()  # Or the client would not notice the server's death.
    while True:
        job: Job = server.recv()
        try:
            with _alarm(job.limit):
                is_new = builder.build(job.recipe, job.seconds)
            result = Result(job.recipe, COMPILED if is_new else CACHED)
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


def main(socket: str, root: str, scratch: str, shared: str, processes: str, niceness: str) -> None:
    """Serve the client at the other end of a socket."""
    os.setpgid(0, 0)
    os.nice(int(niceness))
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
        builder = Builder(Path(root), Path(scratch), Path(shared))
        _Server(client, builder, int(processes)).serve()
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
