"""Notice when a worker would import a library under other conditions than the warm parent did.

Each check returns what the suite has done, as in "sets OMP_NUM_THREADS", or "" if nothing.
Compiled code reads variables where nobody can watch, so every variable counts, with few exceptions.
"""

import builtins
import ctypes
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from importlib.metadata import distributions
from itertools import count, takewhile
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

from pytest_gpushard.compat.coverage import is_any_measured
from pytest_gpushard.compat.pytest import should_have_been_rewritten
from pytest_gpushard.compat.torch import (
    device_and_modes,
    is_hidden_from_dynamo,
    propagates_at_first,
)
from pytest_gpushard.known_libraries import SET_AS_CUDA_STARTS, SET_ON_FIRST_USE
from pytest_gpushard.runner.preload.libraries import file_of, is_standard, namespace_of, package_of

_TORCH_SWITCHES = (
    *("get_default_dtype", "is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"),
    "are_deterministic_algorithms_enabled",
)
_HARMLESS_HOOKS = ("_pytest", "pytest_gpushard", "_distutils_hack", "importlib_metadata", "six")
"""Their finders and log handlers change no library. ``treats_specially`` covers pytest's finder."""
_OWN_VARIABLES = (
    "PYTEST_XDIST_",
    "PYTEST_VERSION",
    "GPUSHARD_",
    "_GPUSHARD_",
    "LINES=",
    "COLUMNS=",
)
"""How the entries begin that pytest, its readline and we add to a worker's environment."""
_OFTEN_MOCKED = (
    *("importlib", "importlib.metadata", "importlib.util", "ctypes", "ctypes.util"),
    *("os", "os.path", "platform", "shutil", "subprocess"),
)
"""Libraries ask these about the machine as they load, and suites mock their answers."""

Namespace = dict[str, Any]
WORKER_VARIABLES = ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID")
"""xdist sets these in a worker that is already running, so no parent can have them."""
_READ_LATER = re.compile(
    r"_?GPUSHARD_\w+|PYTEST_\w+|MASTER_PORT"
    r"|\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK|CUPY_GPU_MEMORY_LIMIT"
    r"|XLA_(?:PYTHON_)?CLIENT_(?:MEM_FRACTION|PREALLOCATE)"
    r"|\w+_CACHE_DIR|CUDA_CACHE_PATH|TORCH_EXTENSIONS_DIR"
    r"|CUBLAS_WORKSPACE_CONFIG|CUDA_MODULE_LOADING|TOKENIZERS_PARALLELISM"
)
"""Compiled code reads these only once it is used. They count if Python code read them earlier."""


class Patch(NamedTuple):
    """A name of a module, or an entry of ``sys.modules``, that has been given another value."""

    module: str
    namespace: Namespace
    name: str
    before: object
    after: object

    @property
    def is_first_use(self) -> bool:
        """Whether a library has filled in its own placeholder, or wrapped its own function."""
        if self.name not in SET_ON_FIRST_USE.get(self.module, ()):
            return False
        is_placeholder = self.before is None or (type(self.before) is tuple and not self.before)
        return is_placeholder or is_hidden_from_dynamo(self.after, self.before)


class PublicNames:
    """The values that some modules' public names had, to find out later which have been rebound."""

    def __init__(self) -> None:
        self.modules: dict[str, tuple[Namespace, Namespace]] = {}
        """Each module's namespace, and a copy of the public part."""

    def note(self, modules: Iterable[str]) -> None:
        """Take the present values of these modules."""
        for module in modules:
            namespace = namespace_of(sys.modules.get(module))
            values = {
                name: value
                for name, value in namespace.copy().items()
                if str(name)[:1] != "_" and not issubclass(type(value), ModuleType)
            }
            self.modules[module] = namespace, values

    def patches(self) -> Iterator[Patch]:
        """Yield each name that has another value now."""
        for module, (now, then) in self.modules.items():
            if not all(map(is_, map(now.get, then), then.values())):
                changed = (name for name in then if not _stands_for(then[name], now.get(name)))
                yield from (Patch(module, now, name, then[name], now.get(name)) for name in changed)


def _stands_for(before: Any, after: object) -> bool:
    """Return whether a name still means the same. A ``lazy import`` rebinds it on its first use."""
    if before is not after and type(before).__name__ == "lazy_import":
        with suppress(Exception):  # What has replaced it may stand in for a missing module.
            before = before.resolve()
    return before is after


class Conditions:
    """Compares this process with the state in which its libraries, and no suite, have left it."""

    def __init__(self, packages: Collection[str], *, allows_first_use: bool) -> None:
        """``packages`` are those that may be preloaded.

        ``allows_first_use`` says that no import depends on what a library sets on its first use.
        """
        self._allows_first_use = allows_first_use
        self.names = PublicNames()
        """Those of the libraries' modules that the suite has imported so far."""
        self.names.note(_OFTEN_MOCKED)
        self._packages = packages
        self._path = list(sys.path)
        self._state = _state()
        self._traces = self._find_traces()

    def change(self) -> str:
        """Look at the variables, the import hooks and the switches. This is quick."""
        state = _state()
        if self._allows_first_use:
            for name, value in SET_AS_CUDA_STARTS.items():
                if f"sets {name}" not in self._state and state.get(f"sets {name}") == value:
                    del state[f"sets {name}"]
        return _difference(self._state, state)

    def patch(self) -> str:
        """Look for a change to a module or to its logger. This takes milliseconds."""
        for patch in self.names.patches():
            if not (self._allows_first_use and patch.is_first_use):
                return f"changes {patch.module}.{patch.name}"
        return _difference(self._traces, self._find_traces())

    def change_of_path(self, sought: Collection[str], path: Sequence[str]) -> str:
        """Look whether an import that has ``sought`` these packages finds others on ``path``."""
        if path == self._path:
            return ""
        for name in sorted(sought):
            if _origin(name, path) != _origin(name, self._path):
                return f"changes where {name} is found"
        for distribution in distributions(path=[each for each in path if each not in self._path]):
            for entry_point in distribution.entry_points:
                if package_of(entry_point.group) in self._packages:
                    return f"adds an entry point to {entry_point.group}"
        return ""

    def accept(self, path: Sequence[str]) -> None:
        """Take the changes since the last check for a library's own. ``path`` is as it was then."""
        self._path += [entry for entry in sys.path if entry not in path]
        self._state, self._traces = _state(), self._find_traces()

    def _find_traces(self) -> dict[str, object]:
        traces: dict[str, object] = {}
        for name, logger in logging.root.manager.loggerDict.copy().items():
            if isinstance(logger, logging.Logger) and package_of(name) in self._packages:
                handlers = [handler for handler in logger.handlers if not _is_harmless(handler)]
                settings = logger.level, handlers, logger.disabled, logger.propagate
                if settings != (logging.NOTSET, [], False, propagates_at_first(logger)):
                    traces[f"changes the logger {name}"] = settings
        for name, module in sys.modules.copy().items():
            if (
                name.isidentifier()
                and not name.startswith(("_", "cython_"))
                and _is_stub(name, module)
            ):
                traces[f"puts a stand-in for {name} in sys.modules"] = True
        return traces


def treats_specially(modules: Mapping[str, ModuleType]) -> str:
    """Look whether the suite wants one of these modules loaded in another way than a parent's."""
    if is_any_measured(filter(None, map(file_of, modules.values()))):
        return "measures its coverage"
    if should_have_been_rewritten(modules):
        return "names it in a call of pytest.register_assert_rewrite"
    return ""


@contextmanager
def noting_searches() -> Iterator[set[str]]:
    """Yield a set of the packages that anybody looks for meanwhile, found or not."""
    sought: set[str] = set()

    class Finder:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            if "." not in name:
                sought.add(name)

    sys.meta_path.insert(0, finder := Finder())
    try:
        yield sought
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


def _state() -> dict[str, object]:
    hooks = [hook for hook in sys.meta_path if not _is_harmless(hook)]
    hooks += [*sys.path_hooks, builtins.__import__, importlib.util.find_spec]  # type: ignore[list-item]
    state: dict[str, object] = {
        "installs an import hook": hooks,
        "changes the working folder": os.readlink("/proc/self/cwd"),
        "changes sys.platform": sys.platform,
        "chooses its CPUs": os.sched_getaffinity(0),
    }
    # C's list also has what os.putenv and compiled code have set.
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.pythonapi, "environ")
    for entry in takewhile(bool, map(entries.__getitem__, count())):
        if not (text := os.fsdecode(entry)).startswith(_OWN_VARIABLES):
            name, _, value = text.partition("=")
            state[f"sets {name}"] = value
    # A library may be half imported, or a stand-in.
    with suppress(KeyError, AttributeError):
        torch = sys.modules["torch"]
        state |= {f"changes torch.{name}()": getattr(torch, name)() for name in _TORCH_SWITCHES}
        state["sets torch's default device or a mode"] = device_and_modes(torch)
    with suppress(KeyError, AttributeError):
        state["changes numpy.geterr()"] = sys.modules["numpy"].geterr()
    return state


def _difference(one: Mapping[str, object], other: Mapping[str, object]) -> str:
    return next((key for key in {**one, **other} if one.get(key) != other.get(key)), "")


def _is_harmless(hook: object) -> bool:
    return any(name in _HARMLESS_HOOKS for name in str(type(hook).__module__).split("."))


def is_made_up(module: object) -> bool:
    """Return whether an entry of ``sys.modules`` was loaded from nowhere."""
    return not file_of(module) and not namespace_of(module).get("__spec__")


def _is_stub(name: str, module: object) -> bool:
    """Like ``is_made_up``, but also for one with a spec, which it needs to pass ``find_spec``."""
    is_real = file_of(module) or is_standard(name) or namespace_of(module).get("__path__")
    return is_made_up(module) or not is_real


def _origin(name: str, path: Sequence[str]) -> str | None:
    spec = PathFinder.find_spec(name, path)
    if spec is None:
        return None
    return os.path.realpath(spec.origin) if spec.origin else "a namespace package"


def unfit_variables(
    environment: Mapping[str, str],
    before: Mapping[str, str],
    after: Mapping[str, str],
    read: Set[str],
) -> list[str]:
    """Return the variables for which some imports might have been different in this environment.

    ``before`` and ``after`` are the environment around them, and ``read`` names the variables that
    their Python code asked for. A value that they set themselves is no change: the controller
    passes it on when it has imported the same libraries.
    """
    changed = {name for name, _ in environment.items() ^ before.items()}
    return sorted(
        name
        for name in changed
        if environment.get(name) != after.get(name)
        and (name in read or not _READ_LATER.fullmatch(name))
    )


def present_variables() -> dict[str, str]:
    """Return a copy of the environment. Whoever watches ``os.environ`` sees no variable read."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}


def change_variables(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    """Apply the difference between two environments to this process."""
    for name in before.keys() - after.keys():
        os.environb.pop(os.fsencode(name), None)
    for name, value in after.items() - before.items():
        os.environb[os.fsencode(name)] = os.fsencode(value)


class _Listed(str):
    """A variable's name as a listing gives it. Libraries use few of the values in one."""


@contextmanager
def noting_reads(note: Callable[[str], None]) -> Iterator[None]:
    """Call ``note`` with each variable that Python code asks for by name."""
    environ = os.environ
    usual: Any = type(environ)

    # super() would fail in a call that is still running when the class is changed back.
    class Watched(usual):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if not isinstance(name, _Listed):
                note(name)
            return usual.__getitem__(self, name)

        def __iter__(self) -> Iterator[str]:
            return map(_Listed, usual.__iter__(self))

    # The object stays the same, because modules keep references to it.
    environ.__class__ = Watched
    try:
        yield
    finally:
        environ.__class__ = usual
