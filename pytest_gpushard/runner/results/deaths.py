"""Get a last line into the receipt when pytest's own process ends abruptly.

A controller sees how its workers die, but nobody watches the main process. Without these lines a
crash at exit would look like a success, and a crash in a test like a runner that was preempted.
"""

import faulthandler
import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_gpushard import compat
from pytest_gpushard.model import Activity
from pytest_gpushard.receipts.writer import append_to, line_of

_PASS_ON_A_CRASH = """exec 3<&0
{ IFS= read -r first && printf %s "$1" >> "$2" && printf '%s\\n' "$first" && cat; } <&3 >&2 &"""
"""Waits for faulthandler's report, adds the line $1 to the receipt $2, and shows the report. It
goes into the background, so that no test finds a child that it did not start."""

_closed: list[tuple["HardExit", Path]] = []
"""The last receipt that this process has closed."""


class HardExit:
    """Takes the place of ``os._exit``, with which some GPU suites leave, and reports each call."""

    def __init__(self, config: pytest.Config) -> None:
        self.on_exit: Callable[[int], None] = lambda status: None
        self.pid, real_exit = os.getpid(), os._exit

        def _exit(status: int) -> NoReturn:
            if os.getpid() == self.pid:
                self.on_exit(int(status))
            real_exit(status)

        _exit.__module__, _exit.__qualname__ = "os", "_exit"  # So that it can still be pickled.
        self.function = _exit
        patch = pytest.MonkeyPatch()
        patch.setattr(os, "_exit", _exit)
        config.add_cleanup(patch.undo)


def note_crashes(config: pytest.Config, receipt: Path) -> None:
    """Have C's ``exit``, or a signal such as SIGSEGV, add ``crashed``. SIGKILL adds nothing."""
    if os.name != "posix":
        return
    with suppress(OSError, ImportError):
        config.add_cleanup(_leave_to_exit(receipt, Activity("crashed")))
    reader, writer = os.pipe()
    config.add_cleanup(lambda: os.close(writer))
    with open(reader, "rb") as report, suppress(OSError):
        command = ["/bin/sh", "-c", _PASS_ON_A_CRASH, "sh", line_of(Activity("crashed")), receipt]
        subprocess.run(command, stdin=report, stdout=subprocess.DEVNULL)  # type: ignore[arg-type]
        faulthandler.enable(writer)
        if not config.pluginmanager.has_plugin("faulthandler"):  # That one disables it by itself.
            config.add_cleanup(faulthandler.disable)


def note_the_exit(hard_exit: HardExit, receipt: Path) -> None:
    """Add ``exiting`` to a receipt as Python shuts down, and ``exited`` if all goes well."""
    if os.name == "posix":
        _closed[:] = [(hard_exit, receipt)]
        _register()


@cache
def _register() -> None:
    compat.call_as_shutdown_begins(_begin_exit)


def _begin_exit() -> None:
    ((hard_exit, receipt),) = _closed
    if os.getpid() != hard_exit.pid:
        return
    with suppress(OSError, ImportError):
        _leave_to_exit(receipt, Activity("exited"))
        append_to(receipt, Activity("exiting"))
        os._exit = hard_exit.function


def _leave_to_exit(receipt: Path, activity: Activity) -> Callable[[], None]:
    """Put a line into a buffer of C's, and return a function that takes it back.

    ``exit`` writes such buffers out as its very last step, after Python and the destructors of
    every library have run. A crash or a kill loses them.
    """
    import ctypes

    libc, descriptor = ctypes.CDLL(None), os.open(receipt, os.O_WRONLY | os.O_APPEND)
    libc.fdopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(libc.fdopen(descriptor, b"a"))
    libc.fputs(line_of(activity).encode(), file)

    def take_back() -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        libc.fclose(file)

    return take_back
