"""Note which of the project's functions run, through ``sys.monitoring``.

One tool sees the first call of any code, and turns itself off there. For the project's code it
turns a second tool on, which each test arms anew. So a library's code costs nothing after its first
call, and nothing needs ``restart_events``, which would also disturb coverage.py and debuggers.

The callbacks run within tests, also under ``torch.compile``, so their frames are unseen.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import resolve_name
from inspect import findsource, isclass
from os.path import abspath, basename
from sys import _getframe
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from pytest_gpushard.affected import INSPECTED, MODULE, UNSEEN_CALLS, WHOLE_MODULE
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.support import audit
from pytest_gpushard.support.frames import unseen

Place = tuple[str, int]
"""An absolute path, and a line as in ``Code``."""

_TOOL_IDS = (4, 3, 5, 2)
"""0 is for debuggers, and 1 for coverage. 5 and 2 are meant for optimizers and profilers."""
_HOT = 8
"""A function goes unwatched after this many calls in one test. To arm it again costs more."""
_COMPILED_CALL = "_TorchDynamoContext.__call__.<locals>."
_UNSEEN_CALLS: Place = (UNSEEN_CALLS, 0)
_IMPORT_MODULE, _FIND_SOURCE = import_module.__code__, findsource.__code__
_FINDS_SOURCE = ("getfile", "findsource")
"""The other functions of ``inspect`` take a function's code only for its signature."""


def can_trace() -> bool:
    """Return whether this Python has ``sys.monitoring``."""
    return hasattr(sys, "monitoring")


class Tracer:
    """Follows the code of the files that ``is_in_project`` accepts, until ``stop``."""

    def __init__(self, is_in_project: Callable[[str], bool]) -> None:
        self._monitoring: Any = vars(sys)["monitoring"]
        self._is_in_project = is_in_project
        self._files: dict[str, str] = {}
        """For the file name of any code, its path in the project, or else ""."""
        self._places: dict[int, Place] = {}
        self._alive: list[CodeType] = []
        """Keeps each id in ``_places`` from being used again."""
        self._calls: dict[int, int] = {}
        self._hot: list[CodeType] = []
        self._run: tuple[set[Place], set[Place]] = set(), set()
        self._open_modules: set[int] = set()
        """The code of the modules that are being imported."""
        self._imports: set[tuple[Any, Any, Place]] = set()
        self._inspected: set[Place] = set()
        self._inspecting: set[int] = set()
        monitoring, events = self._monitoring, self._monitoring.events
        self._events = events.PY_START | events.PY_RESUME
        self._tools = [each for each in _TOOL_IDS if not monitoring.get_tool(each)][:2]
        if len(self._tools) < 2:
            raise GpushardError("other tools have taken the places in sys.monitoring.")
        for tool, callback in zip(self._tools, (self._discover, self._counter()), strict=True):
            monitoring.use_tool_id(tool, "gpushard")
            for event in (events.PY_START, events.PY_RESUME):
                monitoring.register_callback(tool, event, callback)
        for event in (events.PY_RETURN, events.PY_UNWIND):
            monitoring.register_callback(self._tools[1], event, self._end_import)
        monitoring.set_events(self._tools[1], events.PY_UNWIND)  # It cannot be set for one code.
        monitoring.set_events(self._tools[0], events.PY_START)
        self._stop_listening = audit.listen(["object.__getattr__"], self._note_inspection)

    def take(self) -> tuple[set[Place], set[Place]]:
        """Return what has run since the last call: outside the project's imports, and in them."""
        self._gather()
        run, self._run = self._run, (set(), set())
        return run

    def take_reads(self) -> Iterator[tuple[str, Place]]:
        """Yield the reads ``MODULE`` and ``INSPECTED`` since the last call, with their code."""
        while self._inspected:
            yield INSPECTED, self._inspected.pop()
        while self._imports:
            name, package, place = self._imports.pop()
            with suppress(ImportError):  # So has the call itself failed.
                yield MODULE + resolve_name(name, package), place

    def stack(self) -> Iterable[Place]:
        """Yield the project's code that is running in this thread."""
        frame: FrameType | None = _getframe()
        while frame:
            if place := self._place_of(frame):
                yield place
            frame = frame.f_back

    def stop(self) -> None:
        """Give the tools back."""
        self._stop_listening()
        monitoring, events = self._monitoring, self._monitoring.events
        for code in self._alive:
            monitoring.set_local_events(self._tools[1], code, 0)
        for tool in self._tools:
            monitoring.set_events(tool, 0)
            for event in (events.PY_START, events.PY_RESUME, events.PY_RETURN, events.PY_UNWIND):
                monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

    @unseen
    def _gather(self) -> None:
        """Note the calls so far, and watch every function again."""
        calls, hot = list(self._calls), self._hot[:]
        self._calls.clear()
        del self._hot[: len(hot)]
        for code in hot:
            self._monitoring.set_local_events(self._tools[1], code, 0)
            self._monitoring.set_local_events(self._tools[1], code, self._events)
        self._run[bool(self._open_modules)].update(map(self._places.__getitem__, calls))

    @unseen
    def _end_import(self, code: CodeType, offset: int, result: object) -> None:
        if id(code) in self._open_modules:
            self._gather()
            self._open_modules.discard(id(code))

    @unseen
    def _place_of(self, frame: FrameType) -> Place | None:
        place = self._places.get(id(frame.f_code))
        if place is None or place is _UNSEEN_CALLS:
            return None
        return (place[0], -(frame.f_lineno or 0)) if place[1] == WHOLE_MODULE else place

    @unseen
    def _discover(self, code: CodeType, offset: int) -> object:
        if code is _IMPORT_MODULE:
            self._note_import(_getframe(1))
            return None
        if code is _FIND_SOURCE:
            self._note_source(_getframe(1).f_locals["object"])
            return None
        # To take a frame is slow, and the file of most code is known.
        if (file := self._files.get(code.co_filename)) is None:
            file = self._file_of(code, _getframe(1).f_globals)
        if file and code.co_name == "<module>" and id(code) not in self._places:
            self._gather()
            self._open_modules.add(id(code))
            self._watch(code, (file, WHOLE_MODULE), self._monitoring.events.PY_RETURN)
        elif file:
            self._watch(code, (file, code.co_firstlineno))
        elif getattr(code, "co_qualname", "").startswith(_COMPILED_CALL):
            self._watch(code, _UNSEEN_CALLS)
        return self._monitoring.DISABLE

    @unseen
    def _watch(self, code: CodeType, place: Place, more_events: int = 0) -> None:
        if id(code) not in self._places:
            self._alive.append(code)
            self._places[id(code)] = place
            self._calls[id(code)] = 0
            self._monitoring.set_local_events(self._tools[1], code, self._events | more_events)

    @unseen
    def _note_import(self, frame: FrameType) -> None:
        if frame.f_back and (place := self._place_of(frame.f_back)):
            name, package = frame.f_locals["name"], frame.f_locals["package"]
            if isinstance(name, str):
                self._imports.add((name, package if isinstance(package, str) else None, place))

    @unseen
    def _note_source(self, of: object) -> None:
        """Count a whole file as inspected if the source of a module or a class is taken."""
        module = sys.modules.get(str(vars(of).get("__module__"))) if isclass(of) else of
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and self._is_in_project(file):
            self._inspected.add((file, WHOLE_MODULE))

    @unseen
    def _note_inspection(self, event: str, arguments: tuple[Any, ...]) -> None:
        function = arguments[0]
        if arguments[1] != "__code__" or type(function) is not FunctionType:
            return
        if id(function) in self._inspecting:  # This hook has asked.
            return
        reader = _getframe(1).f_back  # Past the hook that has passed the event on.
        is_inspect = reader and reader.f_globals.get("__name__") == "inspect"
        if reader and is_inspect and reader.f_code.co_name not in _FINDS_SOURCE:
            return
        self._inspecting.add(id(function))
        try:
            code = function.__code__
        finally:
            self._inspecting.discard(id(function))
        if file := self._file_of(code, function.__globals__):
            self._inspected.add((file, code.co_firstlineno))

    @unseen
    def _file_of(self, code: CodeType, its_globals: dict[str, Any]) -> str:
        name = code.co_filename
        if (file := self._files.get(name)) is None:
            # Cached bytecode may name the place from which the checkout was copied.
            own = its_globals.get("__file__")
            file = own if isinstance(own, str) and basename(own) == basename(name) else name
            try:
                is_file = file.endswith(".py") and not file.startswith("<")
                is_ours = is_file and self._is_in_project(file := abspath(file))
            except OSError:  # The working folder is gone.
                is_ours = False
            file = self._files[name] = file if is_ours else ""
        return file

    def _counter(self) -> Callable[[CodeType, int], object]:
        calls, hot, disable = self._calls, self._hot, self._monitoring.DISABLE

        @unseen
        def count(code: CodeType, offset: int) -> object:
            key = id(code)
            number = calls[key] = calls.get(key, 0) + 1
            if number < _HOT:
                return None
            hot.append(code)
            return disable

        return count


def by_file(places: Iterable[Place], name_of: Callable[[str], str]) -> dict[str, tuple[int, ...]]:
    """Return places as ``Code``."""
    lines = defaultdict(list)
    for file, line in sorted(places):
        lines[file].append(line)
    return {name_of(file): tuple(each) for file, each in lines.items() if file != UNSEEN_CALLS}
