"""Spare Python its last garbage collections, unless they might finalise something.

With torch and transformers loaded, those take over a second.
"""

import atexit
import dis
import gc
import io
import os
import stat
from contextlib import suppress
from inspect import GEN_CREATED, getgeneratorstate
from types import GeneratorType

from pytest_gpushard.known_libraries import ONLY_RELEASE
from pytest_gpushard.runner.preload.libraries import is_standard, package_of

_HANDLER_OPCODES = {"PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"}
"""Code with a ``try`` or a ``with`` has one of these. The last two are those of Python 3.10."""


def finalise_at_exit() -> None:
    """Let a process that uses ``gc.freeze`` end as any other. Call it before libraries load."""
    atexit.register(_choose_how_to_exit)  # The first handler is the last to run.


def expect_abrupt_exit() -> None:
    """Save the time of that choice in a process that will end through ``os._exit``."""
    atexit.unregister(_choose_how_to_exit)


def _choose_how_to_exit() -> None:
    gc.unfreeze()
    objects = gc.get_objects()
    with suppress(TypeError):  # A metaclass may make its classes unhashable.
        kinds = set(map(type, objects))
        # A library that is built with nanobind would list its objects as leaks.
        if any(kind.__module__ == "nanobind" for kind in kinds):
            return
        kinds = set(filter(_may_have_work_left, kinds))
        if not any(_is_unfinished(each) for each in objects if type(each) in kinds):
            gc.freeze()


def _may_have_work_left(kind: type) -> bool:
    if not any("__del__" in vars(base) for base in kind.__mro__):
        return False
    if issubclass(kind, io.IOBase):  # Any other stream on disk has such a file below it.
        return issubclass(kind, io.FileIO)
    return package_of(str(kind.__module__)) not in ONLY_RELEASE


def _is_unfinished(value: object) -> bool:
    if isinstance(value, GeneratorType) and _closes_silently(value):
        return False
    for prefix in ("gi", "cr", "ag"):  # Suspended code may be within a `with` or a `try`.
        if hasattr(type(value), f"{prefix}_frame"):
            frame = getattr(value, f"{prefix}_frame")
            home = frame and package_of(str(frame.f_globals.get("__name__")))
            return bool(home) and home not in ONLY_RELEASE and not is_standard(home)
    if not isinstance(value, io.FileIO):
        return True
    if value.closed or not value.writable() or value.fileno() <= 2:
        return False
    try:
        return stat.S_ISREG(os.fstat(value.fileno()).st_mode)
    except OSError:
        return False


def _closes_silently(generator: "GeneratorType[object, object, object]") -> bool:
    """Return whether closing a generator runs no code.

    Libraries keep such generators as counters, and in each context manager used as a decorator.
    """
    if getgeneratorstate(generator) == GEN_CREATED:
        return True
    opcodes = {each.opname for each in dis.get_instructions(generator.gi_code)}
    return generator.gi_yieldfrom is None and opcodes.isdisjoint(_HANDLER_OPCODES)
