"""Wrap pytest's main function, and report how it ended.

This happens before it is known whether the plugin is on, so the runner is not imported yet.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpushard.plugin.fixtures import RUN

if TYPE_CHECKING:
    from pytest_gpushard.work import Stop


def watch_ending(config: pytest.Config) -> Generator[None, int, int]:
    """Report the end to the controller if this is a worker, and otherwise to the features."""
    if "gpushard_channel" in getattr(config, "workerinput", {}):
        return (yield from _in_worker(config))
    return (yield from _in_main_process(config))


def _in_worker(config: pytest.Config) -> Generator[None, int, int]:
    from pytest_gpushard.compat.python import run_exit_handlers
    from pytest_gpushard.runner.channel import send
    from pytest_gpushard.runner.core.protocol import Finished

    watcher = _StopWatcher(config, lambda stop: send(config, stop))
    try:
        return (yield)
    except BaseException as error:
        own_status = vars(config)["workeroutput"].get("exitstatus")
        if not (isinstance(error, SystemExit) and error.code in (None, 0, own_status)):
            watcher.note(error)
        return 1
    finally:
        send(config, Finished())
        if (run := config.stash.get(RUN, None)) and run.is_poisoned:
            # Its replacement waits for this process, and a dead context has nothing to tidy.
            run_exit_handlers()
            os._exit(0)


def _in_main_process(config: pytest.Config) -> Generator[None, int, int]:
    def announce(stop: Stop) -> None:
        if run := config.stash.get(RUN, None):
            run.events.stopped(stop)

    watcher = _StopWatcher(config, announce)
    status = 1  # What Python exits with after an exception.
    try:
        status = yield
    except SystemExit as error:
        status = (error.code or 0) if isinstance(error.code, int | None) else 1
        raise
    except BaseException as error:
        watcher.note(error)
        if isinstance(error, pytest.UsageError):
            status = pytest.ExitCode.USAGE_ERROR
        raise
    finally:
        if run := config.stash.get(RUN, None):
            run.events.ended(int(status or 0))
    return status or int(run is not None and run.has_failed)


class _StopWatcher:
    """Calls ``on_stop`` with the first thing that cuts this process's pytest short."""

    def __init__(self, config: pytest.Config, on_stop: Callable[[Stop], None]) -> None:
        self._on_stop = on_stop
        self._has_stopped = False
        config.pluginmanager.register(self, "gpushard-StopWatcher")

    def note(self, error: BaseException) -> None:
        """Report an exception, unless an earlier one has been reported."""
        if not self._has_stopped:
            from pytest_gpushard.runner.ending import stop_for

            self._has_stopped = True
            self._on_stop(stop_for(error))

    # These hooks come before the pool's, which kill the workers and can take a while.
    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.note(excinfo.value)

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.note(excinfo.value)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        if isinstance(error := sys.exc_info()[1], pytest.UsageError):
            self.note(error)
        try:
            return (yield)
        except pytest.exit.Exception as error:  # pytest swallows it here.
            self.note(error)
            raise
