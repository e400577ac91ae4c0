"""A worker's process, and the group of processes that its tests started."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from pytest_gpushard.workers.stacks import DUMP_SIGNAL, tidy

_MAX_STACK_BYTES = 1 << 16


class WorkerProcess:
    def __init__(self, popen: "subprocess.Popen[bytes]", stacks_file: Path) -> None:
        self._popen = popen
        self.stacks_file = stacks_file

    @property
    def has_exited(self) -> bool:
        return self._popen.poll() is not None

    @property
    def has_survivors(self) -> bool:
        """Whether any process of the group is left."""
        return self._signal_group(0)

    def wait(self, seconds: float) -> bool:
        """Returns whether the process has exited."""
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)
        return self.has_exited

    def interrupt(self) -> None:
        self._signal_group(signal.SIGINT)

    def kill(self) -> None:
        self._signal_group(getattr(signal, "SIGKILL", signal.SIGTERM))
        self._popen.kill()

    def dump_stacks(self) -> None:
        if DUMP_SIGNAL is not None and self.stacks_file.exists():
            self._popen.send_signal(DUMP_SIGNAL)
            time.sleep(0.2)

    def stacks(self) -> str:
        try:
            return tidy(self.stacks_file.read_bytes()[-_MAX_STACK_BYTES:].decode(errors="replace"))
        except OSError:
            return ""

    def describe_exit(self) -> str:
        """Such as ``was killed by SIGSEGV``."""
        if not self.wait(1):
            return "broke its connection"
        status = self._popen.returncode
        if status >= 0:
            return f"exited with status {status}"
        names = {each.value: each.name for each in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"

    def _signal_group(self, number: int) -> bool:
        if not hasattr(os, "killpg"):
            return False
        try:
            os.killpg(self._popen.pid, number)
        except OSError:
            return False
        return True
