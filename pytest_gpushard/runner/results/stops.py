"""Describe what cuts a pytest process short, and end as cleanly on SIGTERM as on Ctrl-C."""

import os
import re
import signal
import threading
import traceback
from itertools import dropwhile, takewhile
from pathlib import Path
from types import FrameType
from typing import NoReturn

import pytest

from pytest_gpushard.model import Activity, Stop
from pytest_gpushard.runner.api import Feature
from pytest_gpushard.runner.launch.stacks import is_plumbing

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_MOST_FRAMES = 12


def stop_for(error: BaseException) -> Stop:
    """Describe an exception that has ended pytest."""
    if isinstance(error, pytest.UsageError):
        return Stop("usage", "\n".join(map(str, error.args)))
    if isinstance(error, pytest.exit.Exception):
        return Stop("exit", str(error.msg), error.returncode)
    if isinstance(error, KeyboardInterrupt):
        stack = stack_text(traceback.extract_tb(error.__traceback__))
        return Stop("interrupt", str(error) or "KeyboardInterrupt", details=stack)
    summary = traceback.TracebackException.from_exception(error)
    if summary.stack and not is_plumbing(summary.stack[-1].filename):
        summary.stack[:] = [frame for frame in summary.stack if not is_plumbing(frame.filename)]
    reason = "".join(summary.format_exception_only()).strip()
    return Stop("error", reason, details="".join(summary.format()))


def stack_text(frames: traceback.StackSummary) -> str:
    """Return a stack in faulthandler's format, in which a worker that is killed leaves its own."""
    return "\n".join(
        f'  File "{each.filename}", line {each.lineno} in {each.name}' for each in reversed(frames)
    )


def running_in(key: str, stacks: str, root: Path) -> Activity:
    """Return the record of a running test, with the calls of the main thread in ``stacks``."""
    main_thread = stacks.strip("\n").rpartition("\n\n")[2]  # faulthandler lists it last.
    # Our signal handler comes before the test's own calls, and pytest comes after them.
    frames = dropwhile(lambda frame: is_plumbing(frame[0]), _FRAME.findall(main_thread))
    calls = [
        f"{file.removeprefix(f'{root}{os.sep}')}:{line} in {function}"
        for file, line, function in takewhile(lambda frame: not is_plumbing(frame[0]), frames)
    ]
    if len(calls) > _MOST_FRAMES:
        calls[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2] = ["..."]
    return Activity("running", key, tuple(calls))


def stop_like_worker(config: pytest.Config, worker: str, stop: Stop) -> NoReturn:
    """End the controller's pytest for the reason that ended a worker's."""
    if stop.kind == "usage":
        raise pytest.UsageError(stop.reason)
    if stop.kind == "exit":
        pytest.exit(stop.reason, stop.status)
    if stop.kind == "interrupt":
        raise pytest.Session.Interrupted(f"{stop.reason} in worker {worker}")
    try:
        pytest.exit(f"worker {worker} stopped at {stop.reason}", pytest.ExitCode.INTERNAL_ERROR)
    except pytest.exit.Exception:
        excinfo = pytest.ExceptionInfo.from_current()
        config.hook.pytest_internalerror(excrepr=stop.details.strip(), excinfo=excinfo)
        raise


def interrupt_on_sigterm(config: pytest.Config) -> None:
    """Handle SIGTERM like Ctrl-C, unless the suite has a handler of its own."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return
    handler = SigtermHandler()
    handler.register(config)
    signal.signal(signal.SIGTERM, handler)
    config.add_cleanup(handler.uninstall)


class SigtermHandler(Feature):
    """Raises ``KeyboardInterrupt`` on the first SIGTERM, and ignores later ones."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._is_ending = False

    def uninstall(self) -> None:
        """Give SIGTERM its default action again."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def pytest_keyboard_interrupt(self) -> None:
        # CI systems follow SIGINT with SIGTERM, which must not cut the reports short.
        self._is_ending = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A child that a test forked expects to die of it.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        elif not self._is_ending:
            self._is_ending = True
            raise KeyboardInterrupt("received SIGTERM")
