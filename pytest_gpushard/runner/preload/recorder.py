"""Import a library in the warm parent, and record what a worker must repeat or check."""

import gc
import logging
import multiprocessing
import os
import random
import re
import shutil
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from weakref import WeakSet

import pytest

from pytest_gpushard.compat.importlib_bootstrap import noting_import_statements, surround_imports
from pytest_gpushard.gpu.health import CudaDriver
from pytest_gpushard.runner.preload.conditions import (
    WORKER_VARIABLES,
    Namespace,
    Patch,
    PublicNames,
    change_variables,
    is_made_up,
    noting_reads,
    noting_searches,
    present_variables,
)
from pytest_gpushard.runner.preload.libraries import (
    Project,
    home_of,
    is_standard,
    namespace_of,
    package_of,
)

_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
_SHAREABLE_FILES = ("/dev/null", "/dev/urandom", "/dev/nvidiactl", "/dev/nvidia-caps/")
_ASK_NVML = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
"""Lets ``torch.cuda.is_available()`` answer without starting CUDA."""
Warned = tuple[Warning, type[Warning], str, int]
_MAX_DRAWS = 2000
_unseeded: "WeakSet[random.Random]" = WeakSet()


class Hazards:
    """Compares this process with its state when the object was made."""

    def __init__(self) -> None:
        self._open_files = _open_files()
        self._folder = os.getcwd()
        self._root_logger = _root_logger()

    def left_behind(self) -> str:
        """Return the rest of a sentence about a finished import, such as "starts CUDA", or ""."""
        # A child cannot use CUDA once its parent has.
        if CudaDriver().is_started():
            return "starts CUDA"
        # The suite could no longer choose one.
        if multiprocessing.get_start_method(allow_none=True):
            return "fixes the start method of multiprocessing"
        if os.getcwd() != self._folder:
            return "changes the working folder"
        # logging.basicConfig does nothing once pytest has added its handlers.
        if _root_logger() != self._root_logger:
            return "configures the root logger"
        # A worker that dies with a multiprocessing lock would block the others for ever.
        if re.search(rb" rw-s .* /dev/shm/(sem\.|psm_|pym-)", Path("/proc/self/maps").read_bytes()):
            return "makes a lock or memory that workers would share"
        if _has_unsafe_threads():
            return "starts a thread"
        # Workers would share the file's position, or the connection.
        for _, target in sorted(_open_files() - self._open_files):
            is_gpu = re.fullmatch(r"/dev/nvidia\d+", target)
            if not target.startswith(_SHAREABLE_FILES) and not is_gpu:
                return f"opens {target}"
        return ""


def _root_logger() -> tuple[int, list[logging.Handler]]:
    return logging.root.level, list(logging.root.handlers)


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            files.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return files


def _has_unsafe_threads() -> bool:
    """Return whether threads outlive a fork. A child would wait for them, or for their locks."""
    if not _other_threads():
        return False
    # OpenBLAS stops its threads before each fork, and starts them again when it needs them.
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    for _ in range(10):
        if not _other_threads():
            return False
        time.sleep(0.005)
    return True


def _other_threads() -> list[str]:
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if int(task.name) != os.getpid():
                names.append((task / "comm").read_text(errors="replace").strip())
    return [name for name in names if name not in _FORK_SAFE_THREADS]


class Stream:
    """Stands for standard output or error in a library's log handlers, so that capture works."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.printed = ""
        """What the import wrote."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "target"), name)


@dataclass(eq=False)
class Library:
    """The modules that one import loaded, and what else they did meanwhile."""

    name: str
    modules: dict[str, ModuleType] = field(default_factory=dict)
    needs: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The modules that each of them imported."""
    sizes: dict[str, tuple[Namespace, int]] = field(default_factory=dict)
    """The namespace of each, and how many names it had when the module's own code had run."""
    warnings: dict[str, list[Warned]] = field(default_factory=lambda: defaultdict(list))
    """The warnings that each gave."""
    patches: list[Patch] = field(default_factory=list)
    """The functions, classes and whole modules of earlier libraries that they replaced."""
    sought: set[str] = field(default_factory=set)
    """The packages that they looked for."""
    read: set[str] = field(default_factory=set)
    """The environment variables that their Python code asked for."""
    variables: tuple[Mapping[str, str], Mapping[str, str]] = ({}, {})
    """The environment before and after the import."""
    path: list[str] = field(default_factory=list)
    """What they added to ``sys.path``."""
    draws: int = 0
    """How many 32-bit numbers they took from the ``random`` module."""
    filters: list[Any] = field(default_factory=list)
    """What they put at the front of ``warnings.filters``."""
    streams: tuple[Stream, Stream] = field(
        default_factory=lambda: (Stream(sys.__stdout__), Stream(sys.__stderr__))
    )


class ImportRecorder:
    """Records one import.

    As soon as the import proves unfit for a parent, the recorder calls ``refuse``, which must end
    the process. No exception would do, since libraries catch those. ``refused`` has the reasons
    that it was given for earlier imports.
    """

    def __init__(
        self, project: Project, refused: Mapping[str, str], refuse: Callable[[str], NoReturn]
    ) -> None:
        self._project = project
        self._refused = refused
        self._end = refuse
        self._importing: list[str] = []
        self._temporary: list[str] = []

    def record(self, name: str, names: PublicNames) -> Library:
        """Import a module, with all that it needs. ``names`` has those of earlier imports."""
        library = self._library = Library(name)
        known, path, hazards = dict(sys.modules), list(sys.path), Hazards()
        variables = present_variables()
        random_state = random.getstate()
        self._importing.append(name)
        try:
            with self._watching():
                __import__(name)  # Unlike import_module, it adds no frame for warnings to name.
        except BaseException as error:
            self._refuse(f"fails with {type(error).__name__}: {error}")
        if self._left_behind(hazards):
            gc.collect()  # It may be garbage that holds a file or a folder.
            if reason := self._left_behind(hazards):
                self._refuse(reason)
        if (draws := draws_since(random_state)) is None:
            self._refuse("seeds the random module")
        library.draws = draws
        library.variables = variables, present_variables()
        library.path = [entry for entry in sys.path if entry not in path]
        patches = list(names.patches())
        library.patches = [x for x in patches if callable(x.before) and x.after is not None]
        self._adopt(each for each in list(sys.modules) if each not in known)
        # transformers loads its own package a second time.
        for each in names.modules.keys() & known.keys() & sys.modules.keys():
            if (module := sys.modules[each]) is not known[each]:
                library.patches.append(Patch(each, sys.modules, each, known[each], module))
                self._note_size(each)
        names.note({*library.modules, *(patch.module for patch in patches + library.patches)})
        return library

    def _left_behind(self, hazards: Hazards) -> str:
        if any(map(os.path.exists, self._temporary)):
            return "makes a temporary folder"  # The first worker to exit would delete it.
        return hazards.left_behind()

    def _adopt(self, loaded: Iterable[str]) -> None:
        library = self._library
        for name in loaded:
            # One that was not imported but put into sys.modules comes with its package.
            owner = name
            while owner and owner not in library.sizes:
                owner = owner.rpartition(".")[0]
            # Python's own stay in sight, as do those that libraries share, such as Cython's.
            if is_standard(name) or (not owner and is_made_up(sys.modules[name])):
                continue
            library.modules[name] = sys.modules[name]
            library.needs[owner or library.name].add(name)
            library.needs[name].add(name.rpartition(".")[0])

    @contextmanager
    def _watching(self) -> Iterator[None]:
        library, make_folder = self._library, tempfile.mkdtemp

        def note_folder(*arguments: Any, **options: Any) -> Any:
            self._temporary.append(make_folder(*arguments, **options))
            return self._temporary[-1]

        def note_warning(message: Any, category: Any, file: str, line: int, *_: Any) -> None:
            library.warnings[self._importing[-1]].append((message, category, file, line))

        with ExitStack() as stack:
            enter = stack.enter_context
            if _ASK_NVML.keys().isdisjoint(present_variables()):
                change_variables({}, _ASK_NVML)
                stack.callback(change_variables, _ASK_NVML, {})
            enter(warnings.catch_warnings())
            warnings.resetwarnings()
            warnings.simplefilter("always")
            warnings.showwarning = note_warning  # type: ignore[assignment]
            enter(pytest.MonkeyPatch.context()).setattr(tempfile, "mkdtemp", note_folder)
            enter(_keeping_output(library.streams[0], "stdout", 1))
            enter(_keeping_output(library.streams[1], "stderr", 2))
            enter(watching_generators())
            enter(noting_reads(self._note_read))
            library.sought = enter(noting_searches())
            enter(noting_import_statements(self._note_statement))
            stack.callback(surround_imports(self._around))
            ours = warnings.filters[0]
            yield
            library.filters = list(takewhile(lambda each: each is not ours, warnings.filters))

    @contextmanager
    def _around(self, name: str) -> Iterator[None]:
        self._library.needs[self._importing[-1]].add(name)
        if is_standard(name) or name in sys.modules:
            yield
            return
        if name in self._refused:
            self._refuse(f"needs {name}, which {self._refused[name]}")
        self._importing.append(name)
        try:
            yield
        finally:
            self._importing.pop()
        if name in (package_of(name), self._library.name) and self._project.owns(name):
            self._refuse(f"loads {name}, which is the project's own code")
        self._note_size(name)

    def _note_size(self, name: str) -> None:
        namespace = namespace_of(sys.modules.get(name))
        self._library.sizes.setdefault(name, (namespace, len(namespace)))

    def _note_statement(self, module: str, names: Iterable[str]) -> None:
        needs, namespace = self._library.needs, namespace_of(sys.modules.get(module))
        # A lazy package, as transformers is, imports a name's module only for the first to ask.
        needs[self._importing[-1]].update([module], (home_of(namespace.get(n)) for n in names))

    def _note_read(self, variable: str) -> None:
        if variable in WORKER_VARIABLES:
            self._refuse(f"reads {variable}")
        self._library.read.add(variable)

    def _refuse(self, reason: str) -> NoReturn:
        for folder in self._temporary:
            shutil.rmtree(folder, ignore_errors=True)
        self._end(reason)


@contextmanager
def _keeping_output(stream: Stream, name: str, descriptor: int) -> Iterator[None]:
    """Put ``stream`` in the place of ``sys.stdout`` or ``sys.stderr``, and keep what is printed."""
    usual = os.dup(descriptor)
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        os.dup2(file.fileno(), descriptor)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, name, stream)
            yield
        os.dup2(usual, descriptor)
        os.close(usual)
        file.seek(0)
        stream.printed = file.read()


@contextmanager
def watching_generators() -> Iterator[None]:
    """Note the ``random.Random`` objects that a library makes without a seed."""
    seed = random.Random.seed

    def noting(self: random.Random, a: Any = None, version: int = 2) -> None:
        if isinstance(self, Hashable):
            (_unseeded.add if a is None else _unseeded.discard)(self)
        seed(self, a, version)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random.Random, "seed", noting)
        yield


def draws_since(state: tuple[Any, ...]) -> int | None:
    """Return how many 32-bit numbers ``random`` has given since then. None if it was seeded."""
    generator, now = random.Random(0), random.getstate()
    generator.setstate(state)
    for draws in range(_MAX_DRAWS):
        if generator.getstate() == now:
            return draws
        generator.getrandbits(32)
    return None


def reseed() -> None:
    """Seed the libraries' generators in a new worker.

    Python seeds the ``random`` module's own generator after each fork.
    """
    while _unseeded:
        _unseeded.pop().seed()
    if numpy_random := sys.modules.get("numpy.random"):
        generator = getattr(numpy_random, "get_bit_generator", lambda: None)()
        if getattr(generator, "seed_seq", True) is not None:  # numpy.random.seed(n) clears it.
            numpy_random.seed()
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    # torch draws a seed of 53 bits or more, and people choose small ones.
    if generator and generator.initial_seed() >= 1 << 32:
        generator.seed()
