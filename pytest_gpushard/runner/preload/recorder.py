"""Import a library in the warm parent, and record what a worker must repeat or check."""

import gc
import os
import random
import shutil
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_gpushard import compat
from pytest_gpushard.runner.preload import environment
from pytest_gpushard.runner.preload.conditions import PublicNames, noting_searches
from pytest_gpushard.runner.preload.hazards import Hazards
from pytest_gpushard.runner.preload.project import (
    Project,
    home_of,
    is_standard,
    namespace_of,
    package_of,
)
from pytest_gpushard.runner.preload.random_state import draws_since, watching_generators

_ASK_NVML = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
"""Lets ``torch.cuda.is_available()`` answer without starting CUDA."""

Warned = tuple[Warning, type[Warning], str, int]


class Patch(NamedTuple):
    """A name of a module, with its value before and after an import."""

    module: str
    name: str
    before: object
    after: object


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
    sizes: dict[str, int] = field(default_factory=dict)
    """How many names each had when its own code had run."""
    warnings: dict[str, list[Warned]] = field(default_factory=lambda: defaultdict(list))
    """The warnings that each gave."""
    patches: list[Patch] = field(default_factory=list)
    """The functions and classes of earlier libraries that they replaced."""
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

    def record(self, name: str, earlier: Iterable[str]) -> Library:
        """Import a module, with all that it needs. ``earlier`` are the modules preloaded so far."""
        library = self._library = Library(name)
        known, path, hazards = set(sys.modules), list(sys.path), Hazards()
        variables, names = environment.present_variables(), PublicNames(earlier)
        random_state = random.getstate()
        self._importing.append(name)
        try:
            with self._watching():
                __import__(name)  # Unlike import_module, it adds no frame for warnings to name.
        except BaseException as error:
            self._refuse(f"fails with {type(error).__name__}: {error}")
        gc.collect()
        if any(map(os.path.exists, self._temporary)):
            self._refuse("makes a temporary folder")  # The first worker to exit would delete it.
        if reason := hazards.left_behind():
            self._refuse(reason)
        if (draws := draws_since(random_state)) is None:
            self._refuse("seeds the random module")
        library.draws = draws
        library.variables = variables, environment.present_variables()
        library.path = [entry for entry in sys.path if entry not in path]
        for module, attribute in names.rebound():
            after = namespace_of(sys.modules.get(module)).get(attribute)
            if callable(before := names.values[module][attribute]) and after is not None:
                library.patches.append(Patch(module, attribute, before, after))
        self._adopt(each for each in list(sys.modules) if each not in known)
        return library

    def _adopt(self, loaded: Iterable[str]) -> None:
        library = self._library
        for name in loaded:
            # One that was put into sys.modules comes with its package. If it has none, as those
            # of Cython's runtime, then libraries share it, and it stays in sight.
            owner = name
            while owner and owner not in library.sizes:
                owner = owner.rpartition(".")[0]
            if owner:
                library.modules[name] = sys.modules[name]
                library.needs[owner].add(name)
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
            if _ASK_NVML.keys().isdisjoint(environment.present_variables()):
                environment.change_variables({}, _ASK_NVML)
                stack.callback(environment.change_variables, _ASK_NVML, {})
            enter(warnings.catch_warnings())
            warnings.resetwarnings()
            warnings.simplefilter("always")
            warnings.showwarning = note_warning  # type: ignore[assignment]
            enter(pytest.MonkeyPatch.context()).setattr(tempfile, "mkdtemp", note_folder)
            enter(_keeping_output(library.streams[0], "stdout", 1))
            enter(_keeping_output(library.streams[1], "stderr", 2))
            enter(watching_generators())
            enter(environment.noting_reads(self._note_read))
            library.sought = enter(noting_searches())
            enter(compat.noting_import_statements(self._note_statement))
            stack.callback(compat.surround_imports(self._around))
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
        self._library.sizes.setdefault(name, len(namespace_of(sys.modules.get(name))))

    def _note_statement(self, module: str, names: Iterable[str]) -> None:
        needs, namespace = self._library.needs, namespace_of(sys.modules.get(module))
        # A lazy package, as transformers is, imports a name's module only for the first to ask.
        needs[self._importing[-1]].update([module], (home_of(namespace.get(n)) for n in names))

    def _note_read(self, variable: str) -> None:
        if variable in environment.WORKER_VARIABLES:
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
