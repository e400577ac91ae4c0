"""Record the variables and files that the suite reads, from before its first conftest.

They decide whether a later attempt may reuse this run's results, and let the merge recognise
receipts of older code, also where git cannot.

The hooks run within tests. So they import functions by name, which a test's mocks do not reach.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from os import fsdecode, getcwd, sep, stat
from os.path import basename, join, normpath
from pathlib import Path
from stat import S_ISREG
from types import FrameType
from typing import Any

import pytest

from pytest_gpushard.compat.python import watch_environ
from pytest_gpushard.known_libraries import COMPILERS
from pytest_gpushard.model import EVERY_VARIABLE, Reads
from pytest_gpushard.receipts.inputs import (
    file_digests,
    module_files,
    package_folders,
    relative_path,
)
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.support import audit
from pytest_gpushard.support.ci_env import describes_the_job
from pytest_gpushard.support.files import content_digest
from pytest_gpushard.support.paths import is_own
from pytest_gpushard.work import Read

_TOOLS = frozenset(
    {"pytest_gpushard", "pytest", "_pytest", "pluggy", "xdist", "execnet"}
    | {"coverage", "pytest_cov", "pytest_html", "pytest_metadata"}
)
"""What these read is no input of the suite's."""
_STATE_FOLDER = re.compile(
    r"(^|/)(\.git|\.hypothesis|\.pytest_cache|__pycache__|gpushard-caches-\d+)/"
)
_STARTS_A_PROCESS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork")
_EVENTS = frozenset(
    {"open", "sqlite3.connect", "ctypes.dlopen", "os.listdir", "os.scandir", *_STARTS_A_PROCESS}
)
_SPAWNERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
_START_RANKS = "torch.distributed"
_ASK_THE_MACHINE = frozenset(
    {"nvidia-smi", "rocm-smi", "amd-smi", "rocminfo", "xpu-smi", "uname", "lscpu", "ldconfig"}
)
_READ_SOURCE = frozenset({"importlib", "linecache", "inspect", "runpy"})
"""What these read of a module is its code, which counts as such."""
_PATH_IN_A_COMMAND = re.compile(r"""[^\s"'=,;:()<>|&]{1,300}""")

_OUR_HOOKS = (__name__, audit.__name__, watch_environ.__module__)

_watchers: list["ReadWatcher"] = []


class ReadWatcher:
    """Gathers the names of variables, and the paths in the project, until it is stopped."""

    def __init__(self, rootdir: Path) -> None:
        # The data may lie above the rootdir. Some people keep their whole home folder in git.
        checkouts = (each for each in (rootdir, *rootdir.parents) if (each / ".git").exists())
        top = next(checkouts, rootdir)
        self.root = join(rootdir if str(top) == os.path.expanduser("~") else top, "")
        self.variables: set[str] = set()
        self.job_variables: set[str] = set()
        """Those that differ between any two jobs. They count only for the test that asks."""
        self.paths: dict[str, None] = {}
        """In the order of their first use. A folder that was listed ends in a slash."""
        self.listener: Callable[[Read], None] | None = None
        """It hears of each read as it happens, also of one that has come before."""
        self.settled: set[str] = set()
        """The variables whose further reads tell nothing new."""
        _install_hooks()
        _watchers.append(self)

    def stop(self) -> None:
        """Gather no more."""
        _watchers.remove(self)

    def add_read_by_libraries(self, names: Iterable[str]) -> None:
        """Count the variables that a warm parent's imports read, before this process existed."""
        for name in names:
            if not describes_the_job(name):
                self.add_variable(name, may_last=True)

    def add_variable(self, name: str, *, may_last: bool) -> None:
        """Count a variable. One that a library has read may bear on every later test."""
        self.variables.add(name)
        if may_last or not self.listener:
            self.settled.add(name)
        self.tell(Read("variable", name, may_last))

    def tell(self, read: Read) -> None:
        """Pass a read on to the listener, if there is one."""
        if self.listener:
            self.listener(read)

    def take_job_variables(self) -> tuple[str, ...]:
        """Return the job's variables that the project has asked for since the last call."""
        names, self.job_variables = self.job_variables, set()
        return tuple(sorted(names))

    def is_in_project(self, path: str) -> bool:
        """Return whether an absolute path is the project's own, and no cache or installed file."""
        if not is_own(path, self.root):
            return False
        prefix = join(sys.prefix, "")
        is_environment = len(prefix) > len(self.root) and path.startswith(prefix)
        inner = path[len(self.root) :].replace(sep, "/")
        return not is_environment and not _STATE_FOLDER.search(inner)


_WATCHER = pytest.StashKey[ReadWatcher]()


def watch_reads(config: pytest.Config) -> ReadWatcher:
    """Return this process's watcher. The first call starts it, and should precede any conftest."""
    if _WATCHER not in config.stash:
        watcher = config.stash[_WATCHER] = ReadWatcher(config.rootpath)
        config.add_cleanup(watcher.stop)
        # A plugin or a script of the project's has run already, and may have read any variable.
        if any(watcher.is_in_project(file) for _, file in module_files()):
            watcher.variables.add(EVERY_VARIABLE)
    return config.stash[_WATCHER]


@cache
def _install_hooks() -> None:
    """Install the hooks once for the process."""
    watch_environ(_on_variable, _on_all_variables)
    audit.listen(_EVENTS, _on_event)


def _on_variable(name: str) -> None:
    if not _watchers or name in _watchers[-1].settled:
        return
    frame, via = _reader()
    if frame is None or _package_of(frame) in _TOOLS:
        return
    if not describes_the_job(name):
        _watchers[-1].add_variable(name, may_last=not _is_project_code(frame))
    # An unseen hook of ours, as around setdefault, passes for importlib.
    elif via <= {"os", "collections", "importlib"} and _is_project_code(frame):
        _watchers[-1].job_variables.add(name)
        _watchers[-1].tell(Read("variable", name))


def _on_all_variables() -> None:
    if _watchers and EVERY_VARIABLE not in _watchers[-1].settled and _acts_for_the_suite():
        _watchers[-1].add_variable(EVERY_VARIABLE, may_last=False)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _watchers:
        # The call itself raises the error, if its arguments are bad or the working folder is gone.
        with suppress(Exception):
            _note_event(event, arguments)


def _note_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _STARTS_A_PROCESS:
        # We cannot follow a child. It may read any variable, and the files that it is told of.
        if _acts_for_the_suite():
            words = _PATH_IN_A_COMMAND.findall(" ".join(_words(arguments[:2])))
            _note_child(runs_our_code=not words or basename(words[0]) not in _ASK_THE_MACHINE)
            for word in words:
                for folder in ("", *_words(arguments[2:3] if event == "subprocess.Popen" else ())):
                    with suppress(OSError, ValueError):
                        if S_ISREG(stat(path := join(folder, word)).st_mode):
                            _note_path(path)
    elif event == "open" and isinstance(arguments[0], int):
        # multiprocessing spawns a Python with no event, but then opens a pipe to it.
        frame = _caller()
        if frame and frame.f_globals.get("__name__") in _SPAWNERS and _acts_for_the_suite():
            _note_child(runs_our_code=True)
    elif event in ("os.listdir", "os.scandir"):
        _note_path("." if arguments[0] is None else arguments[0], is_folder=True)
    elif event == "ctypes.dlopen":
        if sep in fsdecode(arguments[0]):  # The loader looks for a bare name in its own folders.
            _note_path(arguments[0], may_last=True)
    elif event != "open" or not arguments[2] & (os.O_WRONLY | os.O_TRUNC):
        _note_path(arguments[0])


def _note_child(*, runs_our_code: bool) -> None:
    _watchers[-1].variables.add(EVERY_VARIABLE)
    if runs_our_code:
        _watchers[-1].tell(Read("child"))


def _note_path(given: Any, *, is_folder: bool = False, may_last: bool = False) -> None:
    watcher = _watchers[-1]
    path = normpath(join(getcwd(), fsdecode(given))) + sep * is_folder
    if (path in watcher.paths and not watcher.listener) or not watcher.is_in_project(path):
        return
    frame, via = _reader()
    if frame is None or _package_of(frame) in _TOOLS:
        return
    # The import system lists each folder on sys.path, and with it the job's reports and logs.
    if not is_folder or ("importlib" not in via and _is_project_code(frame)):
        watcher.paths[path] = None
        reads_code = via & _READ_SOURCE or _package_of(frame) in COMPILERS
        if not (reads_code and path.endswith(".py")):
            watcher.tell(Read("file", path, may_last))


def _acts_for_the_suite() -> bool:
    """Return whether the caller is neither a tool, nor a compiler, nor a library as it loads."""
    frame, via = _reader()
    # These standard modules only ask a program such as uname about the machine.
    if frame is None or _package_of(frame) in _TOOLS or via & {"platform", "ctypes", "uuid"}:
        return False
    if _package_of(frame) in COMPILERS:
        # A data loader's child, or a rank, runs the suite's code.
        return "multiprocessing" in via or frame.f_globals["__name__"].startswith(_START_RANKS)
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    is_imported = frame.f_back is not None and _package_of(frame.f_back) == "importlib"
    return not is_imported or _is_project_code(frame)


def _reader() -> tuple[FrameType | None, set[str]]:
    """Return the caller outside the standard library, and the standard packages on its way."""
    frame, via = _caller(), set()
    while frame and (package := _package_of(frame)) in sys.stdlib_module_names:
        if _is_project_code(frame):  # A folder of tests may be named "test".
            break
        via.add(package)
        frame = frame.f_back
    return frame, via


def _caller() -> FrameType | None:
    """Return the frame that has set off one of our hooks."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in _OUR_HOOKS:
        frame = frame.f_back
    return frame


def _package_of(frame: FrameType) -> str:
    if frame.f_code.co_filename.startswith("<frozen importlib"):
        return "importlib"
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_project_code(frame: FrameType) -> bool:
    return _watchers[-1].is_in_project(frame.f_code.co_filename)


def _words(values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _words(value)
        elif isinstance(value, str | bytes | os.PathLike):
            yield fsdecode(value)


class UsedFiles(Feature):
    """Announces new reads after collection, after each test, and at the end of the session."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._watcher = watch_reads(run.config)
        self._noted: set[str] = set()
        self._variables: set[str] = set()
        self._installed = package_folders()
        self._paths = self._modules = 0
        # First, so that no receipt holds a result without what it depends on.
        run.events.attempted.listeners.insert(0, self._note_if_changed)

    def note(self, test_files: Iterable[Path]) -> None:
        """Announce the test files, and all that was read as they were imported."""
        self._watcher.variables.update(self._watcher.take_job_variables())
        self._announce(test_files)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        # What a test read before it was interrupted bears on no result.
        if exitstatus != pytest.ExitCode.INTERRUPTED:
            self._announce()

    def _announce(self, test_files: Iterable[Path] = ()) -> None:
        watcher, root = self._watcher, self._run.config.rootpath
        code, others = self._new_modules()
        others += islice(list(watcher.paths), self._paths, None)
        self._paths = len(watcher.paths)
        sources = {
            self._run.file_keys.key(Path(path)): digest
            for path in self._unnoted([*map(str, test_files), *code])
            if (digest := content_digest(Path(path)))
        }
        files = file_digests(root, (relative_path(path, root) for path in self._unnoted(others)))
        variables = watcher.variables - self._variables
        self._variables |= variables
        if sources or files or variables:
            self._run.events.read(Reads(sources, files, tuple(sorted(variables))))

    def _note_if_changed(self, attempt: object) -> None:
        now = len(sys.modules), len(self._watcher.paths), len(self._watcher.variables)
        if now != (self._modules, self._paths, len(self._variables)):
            self._announce()

    def _new_modules(self) -> tuple[list[str], list[str]]:
        """Return the project's source files, and other modules that no package has installed."""
        if len(sys.modules) == self._modules:
            return [], []
        self._modules = len(sys.modules)
        code = [str(self._run.config.inipath)]
        others: list[str] = []
        root = os.path.join(self._run.config.rootpath, "")
        for name, file in module_files():
            if file in self._noted:
                continue
            if self._watcher.is_in_project(file):
                (code if file.startswith(root) and file.endswith(".py") else others).append(file)
            elif file.startswith(self._installed) or not _is_found_as(name, file):
                self._noted.add(file)
            else:
                others.append(file)
        return code, others

    def _unnoted(self, paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            if path not in self._noted:
                self._noted.add(path)
                if not self._run.has_written(path):
                    yield path


def _is_found_as(name: str, file: str) -> bool:
    """Return whether a module lies where its name says, unlike the code in a compiler's cache."""
    return (
        file.removesuffix(".py")
        .removesuffix(f"{os.sep}__init__")
        .endswith(name.replace(".", os.sep))
    )
