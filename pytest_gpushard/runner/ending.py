"""Decide how a run ends: describe what cut it short, and fail it if a test has no outcome."""

import os
import re
import signal
import threading
import traceback
from collections import Counter
from itertools import dropwhile, takewhile
from pathlib import Path
from types import FrameType
from typing import NoReturn

import pytest

from pytest_gpushard.model import Activity, Attempt
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.runner.failures import is_plumbing
from pytest_gpushard.support.text import listing, one_line, plural
from pytest_gpushard.work import Manifest, Stop

_HARMLESS = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_MOST_FRAMES = 12


class CompletionCheck(Feature):
    """Compares the final outcomes with the manifest, and corrects the exit status.

    It also fails the run for each ``failed`` event, and lets a shard with no tests succeed.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._manifest: Manifest | None = None
        self._may_be_empty = run.group.mode_rules.selects_tests
        self._settled: list[str] = []
        self._lost: list[str] = []
        self._faults: list[tuple[str, str]] = []
        run.events.failed.listen(lambda message, details: self._faults.append((message, details)))
        run.events.collected.listen(self._note_manifest)
        run.events.attempted.listen(self._note_attempt)

    def _note_manifest(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def _note_attempt(self, attempt: Attempt) -> None:
        if attempt.final:
            self._settled.append(attempt.key)

    @pytest.hookimpl(tryfirst=True)  # Before other plugins read the exit status.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        manifest, status = self._manifest, session.exitstatus
        # The merge tells whether the shards together had any test.
        may_be_empty = manifest and (
            manifest.others_have_tests
            or manifest.unaffected
            or manifest.plan.resumes
            or self._may_be_empty
        )
        if status == pytest.ExitCode.NO_TESTS_COLLECTED and may_be_empty:
            status = session.exitstatus = pytest.ExitCode.OK
        awaited = self._awaited()
        looks_green = status == pytest.ExitCode.OK
        is_incomplete = manifest is None or bool(awaited)
        if (looks_green and is_incomplete) or (status in _HARMLESS and self._faults):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        # After --maxfail or Ctrl-C, the user knows why tests are left.
        if not session.shouldfail and status != pytest.ExitCode.INTERRUPTED:
            self._lost = awaited

    def _awaited(self) -> list[str]:
        if self._run.source:
            return self._run.source.unfinished()
        owned = self._manifest.keys if self._manifest else []
        if owned == self._settled:
            return []
        # Counted, since two items can have the same id.
        return list((Counter(owned) - Counter(self._settled)).elements())

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for message, details in self._faults:
            terminalreporter.write_line(f"gpushard: {one_line(message)}", red=True)
            for line in listing(details.splitlines(), limit=60):
                terminalreporter.write_line(line)
        if self._lost:
            terminalreporter.write_line(
                f"gpushard: {plural(len(self._lost), 'test')} ended with no outcome, so this run "
                "fails. Look above for what stopped it.",
                red=True,
            )
            for line in listing(self._lost):
                terminalreporter.write_line(line)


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
