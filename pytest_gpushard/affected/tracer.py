"""Note which of the project's functions run, through ``sys.monitoring``.

One tool sees the first call of any code, and turns itself off there. For the project's code it
turns a second tool on, which each test arms anew. So a library's code costs nothing after its first
call, and nothing needs ``restart_events``, which would also disturb coverage.py and debuggers.

The callbacks run within tests, also under ``torch.compile``, so their frames are unseen.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from inspect import currentframe
from os.path import abspath, basename
from types import CodeType, FrameType
from typing import Any

from pytest_gpushard.affected import UNSEEN_CALLS, WHOLE_MODULE
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.support.frames import unseen

Place = tuple[str, int]
"""An absolute path, and a line as in ``Code``."""

_TOOL_IDS = (4, 3, 5, 2)
"""0 is for debuggers, and 1 for coverage. 5 and 2 are meant for optimizers and profilers."""
_HOT = 8
"""A function goes unwatched after this many calls in one test. To arm it again costs more."""
_COMPILED_CALL = "_TorchDynamoContext.__call__.<locals>."
_UNSEEN_CALLS: Place = (UNSEEN_CALLS, 0)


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
        monitoring, events = self._monitoring, self._monitoring.events
        self._events = events.PY_START | events.PY_RESUME
        self._tools = [each for each in _TOOL_IDS if not monitoring.get_tool(each)][:2]
        if len(self._tools) < 2:
            raise GpushardError("other tools have taken the places in sys.monitoring.")
        for tool, callback in zip(self._tools, (self._discover, self._counter()), strict=True):
            monitoring.use_tool_id(tool, "gpushard")
            for event in (events.PY_START, events.PY_RESUME):
                monitoring.register_callback(tool, event, callback)
        monitoring.set_events(self._tools[0], events.PY_START)

    def take(self) -> set[Place]:
        """Return what has run since the last call."""
        calls, hot = list(self._calls), self._hot[:]
        self._calls.clear()
        del self._hot[: len(hot)]
        for code in hot:
            self._monitoring.set_local_events(self._tools[1], code, 0)
            self._monitoring.set_local_events(self._tools[1], code, self._events)
        return set(map(self._places.__getitem__, calls))

    def stack(self) -> Iterable[Place]:
        """Yield the project's code that is running in this thread."""
        frame = currentframe()
        while frame:
            if (place := self._places.get(id(frame.f_code))) and place is not _UNSEEN_CALLS:
                is_module = place[1] == WHOLE_MODULE
                yield (place[0], -(frame.f_lineno or 0)) if is_module else place
            frame = frame.f_back

    def stop(self) -> None:
        """Give the tools back."""
        monitoring = self._monitoring
        for code in self._alive:
            monitoring.set_local_events(self._tools[1], code, 0)
        for tool in self._tools:
            monitoring.set_events(tool, 0)
            for event in (monitoring.events.PY_START, monitoring.events.PY_RESUME):
                monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

    @unseen
    def _discover(self, code: CodeType, offset: int) -> object:
        if id(code) not in self._places:
            here = currentframe()
            place = None
            if file := self._file_of(code, here and here.f_back):
                place = file, WHOLE_MODULE if code.co_name == "<module>" else code.co_firstlineno
            elif getattr(code, "co_qualname", "").startswith(_COMPILED_CALL):
                place = _UNSEEN_CALLS
            if place:
                self._alive.append(code)
                self._places[id(code)] = place
                self._calls[id(code)] = 0
                self._monitoring.set_local_events(self._tools[1], code, self._events)
        return self._monitoring.DISABLE

    @unseen
    def _file_of(self, code: CodeType, frame: FrameType | None) -> str:
        name = code.co_filename
        if (file := self._files.get(name)) is None:
            # Cached bytecode may name the place from which the checkout was copied.
            own = frame.f_globals.get("__file__") if frame else None
            file = own if isinstance(own, str) and basename(own) == basename(name) else name
            try:
                is_ours = file.endswith(".py") and self._is_in_project(file := abspath(file))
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
