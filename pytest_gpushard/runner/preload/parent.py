"""The warm parent: a process that imports libraries, and forks a worker on request.

It tries each import in a child. If the import is safe, the child carries on as the parent. If it
crashes, hangs or starts CUDA, the child is dropped, and the old parent carries on without it.
"""

import gc
import importlib
import inspect
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple, NoReturn

from pytest_gpushard.compat.pytest import rewriting_asserts
from pytest_gpushard.runner import supervisor
from pytest_gpushard.runner.preload.conditions import (
    PublicNames,
    change_variables,
    present_variables,
)
from pytest_gpushard.runner.preload.libraries import Project, package_of
from pytest_gpushard.runner.preload.quick_exit import finalise_at_exit
from pytest_gpushard.runner.preload.recorder import ImportRecorder, Library, reseed
from pytest_gpushard.runner.preload.watch import HiddenModules, ImportWatch, Refusal
from pytest_gpushard.support import audit
from pytest_gpushard.support.text import duration


class Setup(NamedTuple):
    """The first thing that a parent is told."""

    project: Project
    rewritten: Sequence[str]
    """The packages whose asserts pytest rewrites."""
    plugins: Sequence[str]
    """The modules that every worker needs. They are imported first, and never hidden."""
    import_timeout: float
    controller: int
    """The controller's process id."""


class Import(NamedTuple):
    """Asks for some modules to be preloaded. The answer is ``Imported``."""

    modules: Sequence[str]


class Imported(NamedTuple):
    """The modules are preloaded, except those that are refused."""

    refusals: Sequence[Refusal]
    read: Set[str]
    """The environment variables that the imports so far have asked for."""
    environment: Mapping[str, str]
    """The parent's environment, with what the imports so far have set."""


class Fork(NamedTuple):
    """Asks for a worker. The answer is its supervisor's process id.

    Four file descriptors follow it: the worker's three standard streams, and a pipe that its
    supervisor keeps open.
    """

    statement: str
    """What the worker must run."""
    environment: Mapping[str, str]
    folder: str
    """The working folder."""
    status_file: Path
    refusal_file: Path
    """Where the worker writes a ``Refusal``, if a preloaded module turns out not to suit it."""


def serve(descriptor: int) -> str:
    """Obey the controller. Only a forked worker returns, with the statement that it must run."""
    connection = Connection(descriptor)
    gc.freeze()
    gc.disable()  # One collection after each import is quicker.
    try:
        return _Parent(connection, connection.recv()).serve()
    except (EOFError, ConnectionError):
        os._exit(0)  # The libraries' exit handlers belong to the workers.


class _Parent:
    def __init__(self, connection: Connection, setup: Setup) -> None:
        self._connection = connection
        self._setup = setup
        self._refused: dict[str, str] = {}
        self._libraries: list[Library] = []
        self._path = list(sys.path)
        self._names = PublicNames()
        finalise_at_exit()

    def serve(self) -> str:
        with rewriting_asserts(self._setup.rewritten):
            for plugin in self._setup.plugins:
                importlib.import_module(plugin)
            while True:
                request = self._connection.recv()
                with suppress(ChildProcessError):  # Reap the supervisors that have ended.
                    while os.waitpid(-1, os.WNOHANG)[0]:
                        pass
                if isinstance(request, Import):
                    self._connection.send(self._preload(request.modules))
                elif self._fork_worker(request):
                    return str(request.statement)

    def _preload(self, modules: Sequence[str]) -> Imported:
        refusals = []
        # Each trial makes the process copy much of its memory, so try them all in one at first.
        if len(modules) == 1 or self._try_import(modules):
            for module in modules:
                if reason := self._try_import([module]):
                    self._refused[module] = reason
                    refusals.append(Refusal([module], f"it {reason}"))
        read = {variable for library in self._libraries for variable in library.read}
        return Imported(refusals, read, present_variables())

    def _try_import(self, modules: Sequence[str]) -> str:
        """Return "" in a new parent that has the modules, or in this one why it has none."""
        answers, answering = Pipe(duplex=False)
        if not (child := os.fork()):
            answers.close()
            with answering:
                for module in modules:
                    self._import(module, answering)
                answering.send("")
            return ""
        answering.close()
        limit = self._setup.import_timeout
        reason = f"takes over {duration(limit)}"
        with answers:
            try:
                if answers.poll(limit):
                    reason = answers.recv()
            except EOFError:
                reason = "ends the process"
        if not reason:
            os._exit(0)  # The child is the parent from now on.
        os.kill(child, signal.SIGKILL)
        return reason

    def _import(self, module: str, answering: Connection) -> None:
        def refuse(reason: str) -> NoReturn:
            answering.send(reason)
            os._exit(0)

        recorder = ImportRecorder(self._setup.project, self._refused, refuse)
        library = recorder.record(module, self._names)
        self._libraries.append(library)
        gc.freeze()  # Later collections then skip these objects, and copy none of their pages.

    def _fork_worker(self, request: Fork) -> bool:
        """Fork a supervisor and its worker. Return True in the worker."""
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as line:
            descriptors = socket.recv_fds(line, 1, 4)[1]
        if child := os.fork():
            self._connection.send(child)
        else:
            self._connection.close()
            for number, descriptor in enumerate(descriptors[:3]):
                os.dup2(descriptor, number)
                os.close(descriptor)
            del descriptors[:3]
            supervisor.start(str(request.status_file), [], self._setup.controller)
            self._become_worker(request)
        for descriptor in descriptors:
            os.close(descriptor)
        return not child

    def _become_worker(self, request: Fork) -> None:
        gc.enable()
        if self._libraries:
            audit.listen(["gc.get_objects", "gc.get_referrers"], _unfreeze_for_a_search)
        os.chdir(request.folder)
        change_variables(present_variables(), request.environment)
        sys.path[:] = self._path
        tempfile.tempdir = None
        importlib.invalidate_caches()
        reseed()
        hidden = HiddenModules(self._libraries)
        ImportWatch.start(ImportWatch(hidden, self._setup.project, request.refusal_file))


def _unfreeze_for_a_search(event: str, arguments: object) -> None:
    """Let a suite that searches the collector's objects, as for a leak, find the libraries' too."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, audit.__name__):
        frame = frame.f_back
    if frame and package_of(frame.f_globals.get("__name__", "")) != package_of(__name__):
        gc.unfreeze()
