"""Hold the GPUs' leases, and lock their clocks if asked to, for the regression phase."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import ClockState
from pytest_gpushard.runner.api import CLOCK_STATE, Feature, Run
from pytest_gpushard.support.text import one_line, plural
from pytest_gpushard.work import REGRESSION, Phase

if TYPE_CHECKING:
    from pytest_gpushard.clocks.lock import ClockLock


def in_main_process(run: Run) -> Iterator[Feature]:
    """Guard the regression phase."""
    if run.runs_tests:
        yield ClockGuard(run)


class ClockGuard(Feature):
    """Hold the leases and the clock lock from the start of the regression phase to its end.

    It runs in the main process. Most runs have no regression phase, so the rest of ``clocks`` is
    imported only on first use.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._held: ExitStack | None = None
        self._has_begun = False
        run.events.phase_starting.listen(self._begin)
        run.events.phase_ended.listen(lambda phase: self._release())
        run.config.add_cleanup(self._release)

    @pytest.hookimpl(trylast=True)  # After ReceiptKeeper's hook, which opens the receipt.
    def pytest_sessionstart(self) -> None:
        if self._run.settings.clocks is not None:
            self._restore_leftovers()

    # Before CompletionCheck's hook, which fails the run if a GPU could not be restored.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._release()

    def pytest_terminal_summary(self) -> None:
        if self._run.settings.clocks is not None and not self._has_begun:
            self._say("no regression test ran, so no clock was locked")

    def _restore_leftovers(self) -> None:
        from pytest_gpushard.clocks.folder import lock_folder
        from pytest_gpushard.clocks.lock import restore_leftovers, signals_deferred

        try:
            with signals_deferred():
                folder = lock_folder(self._run.settings, os.environ)
                for finding in restore_leftovers(folder, os.environ):
                    if finding.state != "held":
                        self._run.warn(str(finding))
        except GpushardError as error:
            self._run.warn(str(error))

    def _begin(self, phase: Phase) -> None:
        if phase != REGRESSION:
            return
        run = self._run
        self._has_begun, self._held = True, ExitStack()
        try:
            state = ClockState(self._hold(self._held))
        except GpushardError as error:
            if run.settings.clocks is None:
                run.warn(f"other jobs may use the GPUs during the regression tests: {error}")
                state = ClockState()
            else:
                state = ClockState(refusal=f"cannot lock the clocks: {error}")
                if run.settings.allow_unlocked:
                    run.warn(f"the regression tests run unlocked: {error}")
        run.shared[CLOCK_STATE] = state

    def _hold(self, held: ExitStack) -> int:
        """Take the leases, and lock the clocks if asked to. Return the locked MHz, or 0."""
        from pytest_gpushard.clocks.folder import Leases, lock_folder
        from pytest_gpushard.clocks.lock import ClockLock, signals_deferred

        run, wanted = self._run, self._run.settings.clocks
        folder = lock_folder(run.settings, os.environ)
        if run.devices:
            leases = Leases(folder, self._say)
            held.callback(leases.release)
            leases.take(run.devices)
        if wanted is None:
            return 0
        lock = ClockLock(folder, os.environ, run.warn)
        held.callback(self._unlock, lock)
        with signals_deferred():
            try:
                mhz = lock.acquire(run.devices, wanted)
            except GpushardError:
                self._unlock(lock)  # The leases stay, for tests that may run unlocked.
                raise
        note = ""
        if wanted == "auto":
            note = ", chosen by auto"
        elif mhz != wanted:
            note = f", the supported step nearest to {wanted}"
        self._say(f"locked {plural(len(run.devices), 'GPU')} at {mhz} MHz{note}")
        return mhz

    def _unlock(self, lock: "ClockLock") -> None:
        for problem in lock.release():
            self._run.events.failed(problem, "")

    def _release(self) -> None:
        if self._held is not None:
            from pytest_gpushard.clocks.lock import signals_deferred

            with signals_deferred():
                held, self._held = self._held, None
                held.close()

    def _say(self, message: str) -> None:
        """Print a message at once, even in a quiet run, so a waiting job does not look hung."""
        if reporter := self._run.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line(one_line(f"gpushard: {message}"))
            reporter.flush()
