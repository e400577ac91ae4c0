"""Compile kernels in the background, in processes that see no GPU and harm nothing if they die."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from pytest_gpushard.kernels.ahead import Recipe

COMPILED, CACHED = "compiled", "cached"

NICENESS = 19
"""The lowest priority, so that the tests never wait for a core."""
MIN_SECONDS = 60.0
"""A kernel counts as hung after this time, or after ``_SLACK`` times its recorded cost."""
_SLACK = 20
_MAX_SECONDS = 3600.0
_POLL_SECONDS = 0.05
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}


class Job(NamedTuple):
    """A kernel to compile within ``limit`` seconds. It once took ``seconds``."""

    recipe: Recipe
    seconds: float
    limit: float


class Importing(NamedTuple):
    """The server imports this module, which is to blame if it dies. "" means that it is done."""

    module: str


class Result(NamedTuple):
    """What became of a job."""

    recipe: Recipe
    outcome: str
    """``COMPILED``, ``CACHED``, or why it was skipped."""
    error: str = ""


def lost(recipe: Recipe, exit_status: int | None) -> Result:
    """Return the result of a job whose process has died."""
    # The server runs each step under an alarm.
    return Result(recipe, "hung" if exit_status == -signal.SIGALRM else "crashed")


class CompilerPool:
    """Runs ``server.py`` from a thread, and starts it again if an import kills it.

    ``shared`` is the folder in which it agrees with running tests on who compiles what.
    """

    def __init__(
        self, root: Path, processes: int, environ: Mapping[str, str], shared: Path | None = None
    ) -> None:
        self.environ = dict(environ)
        self.results: dict[Recipe, Result] = {}
        self.problem = ""
        """Why nothing can be compiled."""
        self._root, self._processes, self._shared = root, processes, shared
        self.wanted: Mapping[Recipe, float] = {}
        self._news: SimpleQueue[Result | None] = SimpleQueue()
        self._stopping = threading.Event()
        self._server: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._work, name="gpushard-compile", daemon=True)

    def compile(self, kernels: Mapping[Recipe, float]) -> None:
        """Compile these kernels in this order, in place of those that still wait.

        Each comes with the seconds that it took when it was recorded.
        """
        self.wanted = kernels
        if not hasattr(os, "fork"):
            self.problem = "compiling ahead needs fork, which this system lacks."
            self._news.put(None)
        elif kernels and self._thread.ident is None and not self._stopping.is_set():
            self._thread.start()

    def wait(self) -> Iterable[Result]:
        """Yield each result as it comes, until every kernel has one or there is a ``problem``."""
        for _ in self.wanted:
            if (result := self._news.get()) is None:
                return
            yield result

    def stop(self) -> None:
        """Kill whatever is still compiling."""
        self._stopping.set()
        self._kill()
        if self._thread.is_alive():
            self._thread.join()

    def _work(self) -> None:
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                while not self._stopping.is_set() and not self.problem:
                    self._run_server(scratch)
        except OSError as error:
            self.problem = f"cannot start the compiler: {error.strerror}."
        finally:
            self._news.put(None)

    def _run_server(self, scratch: str) -> None:
        ours, theirs = Pipe()
        arguments = [theirs.fileno(), self._root, scratch, self._shared or scratch]
        arguments += [self._processes, NICENESS]
        with ours, tempfile.TemporaryFile() as log:
            with theirs:
                self._server = server = subprocess.Popen(
                    [sys.executable, "-m", f"{__package__}.server", *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    env=self.environ | _NO_GPU | {"TMPDIR": scratch},
                    pass_fds=[theirs.fileno()],
                )
            culprit = self._talk(ours)
            self._kill()
            status, self._server = server.wait(), None
            if self._stopping.is_set() or self.problem:
                return
            for recipe in self.wanted:
                if recipe.module == culprit:
                    self._note(lost(recipe, status)._replace(error="as its module was imported"))
            if not culprit:
                log.seek(0)
                last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                self.problem = f"the compiler ended with status {status}. {last_line:.200}"

    def _talk(self, server: Connection) -> str:
        """Send jobs and take results. Return the module that was being imported at the end."""
        sent, importing = None, ""
        with suppress(EOFError, OSError):
            while not self._stopping.is_set():
                if sent is not self.wanted:
                    sent = self.wanted
                    server.send(
                        [_job(each, sent[each]) for each in sent if each not in self.results]
                    )
                match server.recv() if server.poll(_POLL_SECONDS) else None:
                    case Importing(module):
                        importing = module
                    case Result() as result:
                        self._note(result)
                    case str(problem):
                        self.problem = problem
                        break
        return importing

    def _note(self, result: Result) -> None:
        if result.recipe not in self.results:
            self.results[result.recipe] = result
            self._news.put(result)

    def _kill(self) -> None:
        if server := self._server:
            for kill in (os.kill, os.killpg):  # It may not have made its group yet.
                with suppress(OSError):
                    kill(server.pid, signal.SIGKILL)


def _job(recipe: Recipe, seconds: float) -> Job:
    return Job(recipe, seconds, min(max(MIN_SECONDS, _SLACK * seconds), _MAX_SECONDS))
