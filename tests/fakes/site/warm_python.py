"""Fork the pytest processes that the tests start from a server that has done their imports.

Importing pytest and the plugin takes longer than most of the runs themselves. A forked process has
the arguments, variables, folder and files that a new one would have, and it is a child of whoever
asked for it, so ``Popen`` treats it as usual. Where a fork could differ in more than its imports, a
new Python is started after all.

Three differences remain: ``sys.modules`` is fuller, ``/proc`` shows the server's command line and
variables, and a forked ``pytest`` has a server as its child. A test that could notice one must ask
for the fixture ``no_shortcuts``.
"""

import argparse
import ctypes
import gc
import importlib.metadata
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import namedtuple
from itertools import takewhile
from multiprocessing.connection import Connection, Pipe

_MODULES = (
    *("pkgutil", "pytest_rerunfailures", "readline", "runpy", "unittest"),
    *("xdist.dsession", "xdist.looponfail", "xdist.newhooks", "xdist.plugin"),
)
_OUR_MODULES = (
    *("plugin.ending", "plugin.features", "plugin.options", "plugin.preparation"),
    *("runner.controller", "runner.preload.parent", "runner.worker", "settings.loader"),
    *("benchmarks.plugin", "clocks.plugin", "conditions.plugin", "flaky.plugin"),
    *("kernels.autotune.plugin", "memory.plugin", "rerun.plugin", "time_spent.plugin"),
)
"""Those that most runs load. No other library is among their imports, since tests preload some."""
_STATEMENTS = ("runner.preload.parent", "exec(eval(sys.stdin.readline()))", "pytest.main(")
"""Parts of the commands of a warm parent, of a worker and of a replay."""
_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "COVERAGE_", "SHORTCUTS_")
_PARAMETERS = """
    command programs closes_files kept cwd variables stdin stdin_writer stdout_reader stdout
    stderr_reader stderr error_reader error_writer restores_signals has_own_session others
"""
_MAX_SERVERS = 5
_PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)
_LIBC.getenv.restype = ctypes.c_char_p


class Servers:
    """The servers of one process, each for other values of the variables that are read at start.

    The plugin notes who starts a process and who reads a variable. So that it sees only the real
    caller, this class works below ``Popen``'s audit event, and asks C for the variables.
    """

    def __init__(self, python_path=None):
        """With a ``python_path`` for them, it starts servers as they are needed."""
        self._python_path = python_path
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._servers = {}

    def install(self, replace=setattr):
        """Take the place of the function by which ``Popen`` makes a process."""
        if sys.version_info >= (3, 11):
            home, name = subprocess, "_fork_exec"
        else:
            home, name = subprocess._posixsubprocess, "fork_exec"
        self._fork_exec = getattr(home, name)
        replace(home, name, lambda *call: self._fork(_Call.of(call)) or self._fork_exec(*call))
        replace(subprocess, "_USE_POSIX_SPAWN", False)

    def add(self, environ, pid, connection):
        self._servers[_read_at_start(environ)] = pid, connection

    def close(self, keep=0):
        """End the servers, except those that were used last."""
        while len(self._servers) > keep:
            pid, connection = self._servers.pop(next(iter(self._servers)))
            connection.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _fork(self, call):
        """Return the id of a process that does what the call asks for, or None."""
        if os.getpid() != self._owner or not call.may_be_forked():
            return None
        streams = enumerate([call.stdin, call.stdout, call.stderr])
        files = {number: number if given == -1 else given for number, given in streams}
        files |= {number: number for number in call.kept if number != call.error_writer}
        folder = os.path.abspath(call.cwd or os.curdir)
        request = call.words(), call.environ(), folder, list(files), call.has_own_session
        with self._lock:
            if not (connection := self._connection_for(call)):
                return None
            # The server orphans the process, and the kernel hands an orphan to a subreaper.
            _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                connection.send(request)
                with _socket_of(connection) as line:
                    socket.send_fds(line, [b"."], list(files.values()))
                return connection.recv()
            except BaseException:
                self.close()  # A late answer must not be taken for that to the next request.
                raise
            finally:
                _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 0)

    def _connection_for(self, call):
        key = _read_at_start(call.environ())
        if key in self._servers:
            self._servers[key] = self._servers.pop(key)  # They are in the order of their last use.
        elif self._python_path:
            self.close(keep=_MAX_SERVERS - 1)
            self._servers[key] = self._start_server(call)
        else:
            return None
        return self._servers[key][1]

    def _start_server(self, call):
        environ = call.environ() | {"PYTHONPATH": self._python_path}
        # The server must import nothing from the folder of the test that happens to start it.
        statement = "import sys; del sys.path[0]; exec(__import__('warm_python').main())"
        ours, theirs = Pipe()
        with theirs:
            start = call._replace(
                command=[sys.executable, "-c", statement],
                variables=[os.fsencode(f"{name}={value}") for name, value in environ.items()],
                kept=(call.error_writer,),
                stdin=theirs.fileno(),
                stdout=-1,
                stderr=-1,
                has_own_session=False,
            )
            return self._fork_exec(*start[:-1], *start.others), ours


class _Call(namedtuple("_Call", _PARAMETERS)):
    """The arguments of ``fork_exec``. The ``others`` differ between versions of Python."""

    @classmethod
    def of(cls, arguments):
        known = len(cls._fields) - 1
        return cls(*arguments[:known], arguments[known:])

    def words(self):
        return list(map(os.fsdecode, self.command))

    def environ(self):
        variables = self.variables
        if variables is None:
            variables = takewhile(bool, ctypes.POINTER(ctypes.c_char_p).in_dll(_LIBC, "environ"))
        return dict(os.fsdecode(each).split("=", 1) for each in variables)

    def may_be_forked(self):
        match self.words():
            case [sys.executable, "-m", "pytest", *_] | [sys.executable, "-mpytest", *_]:
                pass
            case [sys.executable, "-c", statement, *_] | [sys.executable, "-u", "-c", statement]:
                if not any(part in statement for part in _STATEMENTS):
                    return False
            case _:
                return False
        # Forks share a hash seed, so they cannot stand for processes that would each draw one.
        environ = self.environ()
        has_seed = environ.get("PYTHONHASHSEED", "").isdecimal() and _LIBC.getenv(b"PYTHONHASHSEED")
        # These are a user, groups, a umask, a function to call first, and leave to use vfork.
        is_plain = all(each in (None, -1) or each is True for each in self.others)
        return has_seed and is_plain and "SHORTCUTS_IN_TESTS" in environ


def _read_at_start(environ):
    """The variables that a fork is too late to obey. ``_become`` obeys PYTHONPATH."""
    names = (name for name in environ if name.startswith(_READ_AT_START) and name != "PYTHONPATH")
    return frozenset((name, environ[name]) for name in names)


def _socket_of(connection):
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def main():
    """Be a server. Only its forks return, with the statement that they must run."""
    from pytest_gpushard.compat.pytest import rewriting_asserts
    from pytest_gpushard.runner.preload import quick_exit

    # pytest warns of a plugin that was imported without its asserts being rewritten.
    with rewriting_asserts(["pytest_rerunfailures", "xdist"]):
        for name in (*_MODULES, *(f"pytest_gpushard.{name}" for name in _OUR_MODULES)):
            importlib.import_module(name)
    for package in importlib.metadata.distributions():  # The shortcuts remember these.
        if package.entry_points.select(group="pytest11"):
            package.metadata.get("Version")
    importlib.metadata.version("pluggy")
    argparse.ArgumentParser().format_help()  # argparse leaves some imports for its first use.
    # The shortcuts overrule the plugin's choice, which looks at every object as a process exits.
    quick_exit._choose_how_to_exit = gc.unfreeze
    gc.collect()
    gc.freeze()
    python_path = _python_path(os.environ, os.getcwd())
    sys.path[:] = [each for each in sys.path if each not in python_path]
    return _serve(Connection(os.dup(0)), python_path)


def _serve(connection, python_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group.
    # Whoever reads these would otherwise wait for the server to end.
    for number in (0, 1, 2):
        os.dup2(nothing := os.open(os.devnull, os.O_RDWR), number)
        os.close(nothing)
    while True:
        try:
            command, environ, folder, numbers, has_own_session = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        with _socket_of(connection) as line:
            files = socket.recv_fds(line, 1, len(numbers))[1]
        folders = [folder, *_python_path(environ, folder)]
        if not _imports_alike(folders, python_path):
            connection.send(None)
        elif _fork_an_orphan():
            if has_own_session:
                os.setsid()
            connection.send(os.getpid())
            connection.close()
            _renumber(files, numbers)
            return _become(command, environ, folder, python_path)
        for file in files:
            os.close(file)


def _python_path(environ, folder):
    entries = environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.normpath(os.path.join(folder, each)) for each in entries]


def _imports_alike(folders, python_path):
    """Return whether a Python that searches these folders would import what the server has."""
    others = [each for each in folders if each not in python_path and os.path.isdir(each)]
    names = {name.removesuffix(".py") for each in others for name in os.listdir(each)}
    return set(python_path) <= set(folders) and names.isdisjoint(sys.modules)


def _fork_an_orphan():
    """Return True in the orphan, once it has its new parent."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.0005)
    return True


def _renumber(files, numbers):
    """Give each file its number. One may be in another's way, so move them all aside first."""
    aside = max(*files, *numbers) + 1
    for place, file in enumerate(files, aside):
        os.dup2(file, place)
        os.close(file)
    for place, number in enumerate(numbers, aside):
        os.dup2(place, number)
        os.close(place)


def _become(command, environ, folder, python_path):
    """Do what Python does as it starts, and return the command as a statement."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    sys.orig_argv = command
    match command[1:]:
        case ["-m", "pytest", *arguments] | ["-mpytest", *arguments]:
            # It may start workers, and it can only adopt the orphans of its own descendants.
            ours, theirs = Pipe()
            if not (pid := os.fork()):
                ours.close()
                return _serve(theirs, python_path)
            theirs.close()
            servers = Servers()
            servers.add(environ, pid, ours)
            servers.install()
            sys.argv, first = ["-m", *arguments], os.getcwd()
            statement = "__import__('runpy')._run_module_as_main('pytest')"
        case ["-c", statement, *arguments] | ["-u", "-c", statement, *arguments]:
            sys.argv, first = ["-c", *arguments], ""
    sys.path[:] = [first, *dict.fromkeys([*_python_path(environ, folder), *sys.path])]
    # xdist gives its workers the path that it found when it was imported.
    sys.modules["xdist.plugin"]._sys_path[:] = sys.path
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _open_streams(is_buffered=command[1] != "-u" and not environ.get("PYTHONUNBUFFERED"))
    return statement


def _open_streams(is_buffered):
    """Python's streams remember what kind of file they were opened on."""
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old = getattr(sys, name)
        buffering = -1 if is_buffered or name == "stdin" else 0
        file = open(number, f"{old.mode}b", buffering, closefd=False)  # noqa: SIM115
        by_line = is_buffered and (name == "stderr" or file.isatty())
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, not is_buffered)
        new.mode = old.mode
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
