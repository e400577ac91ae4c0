"""End as cleanly on SIGTERM as on Ctrl-C."""

import os
import signal
import threading
from types import FrameType

import pytest

from pytest_gpushard.workers.feature import Feature


def interrupt_on_sigterm(config: pytest.Config) -> None:
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return
    handler = SigtermHandler()
    handler.register(config)
    signal.signal(signal.SIGTERM, handler)
    config.add_cleanup(handler.uninstall)


class SigtermHandler(Feature):
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._is_ending = False

    def uninstall(self) -> None:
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
