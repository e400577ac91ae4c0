"""Start, watch and kill a worker's process, with all the processes that its tests started.

The worker writes its stacks to a file as it dies (``record_stacks``), and the controller reads it.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from pytest_gpushard import walltime
from pytest_gpushard.runner import children, supervisor
from pytest_gpushard.runner.failures import is_plumbing
from pytest_gpushard.runner.preload.watch import Refusal
from pytest_gpushard.runner.supervisor import DUMP_SIGNAL

_MAX_STACK_BYTES = 1 << 16
_DUMP_SECONDS = 0.5
_WRAPPER_SECONDS = 2.0
"""How long a wrapper may outlive its worker, to finish its own output."""


class WorkerProcess:
    """A worker's process. On Linux ``popen`` is its supervisor, and elsewhere the worker itself."""

    popen: Any
    """A ``Popen``, or a ``ForkedProcess``."""

    def __init__(self, folder: Path, hash_seed: int) -> None:
        self.stacks_file = folder / "stacks"
        self.status_file = folder / "status"
        self.refusal_file = folder / "refusal"
        self.killed_at: float | None = None
        self.waited = 0.0
        """The seconds that it waited for its warm parent."""
        self._pid_file = folder / "pid"
        """Only a worker within a wrapper writes it."""
        self._missed_at: float | None = None
        self._hash_seed = hash_seed
        self._child_stacks = ""

    def spawn(
        self,
        command: list[str],
        environment: Mapping[str, str],
        wrapper: Sequence[str] = (),
        **options: Any,
    ) -> None:
        """Start a new Python. The command's last word is the statement that it runs.

        A wrapper runs below the supervisor, which can then kill it with all the rest.
        """
        hidden = {} if "PYTHONHASHSEED" in environment else {"PYTHONHASHSEED": str(self._hash_seed)}
        *python, statement = command
        module = f"__import__('runpy').run_path({supervisor.__file__!a})"
        if wrapper:
            prelude = f"{module}['enter']({str(self._pid_file)!a}, {list(hidden)!a}, {os.getpid()})"
            wrapped = [*wrapper, *python, f"{prelude};{statement}"]
            statement = f"{module}['wrap']({str(self.status_file)!a}, {wrapped!a})"
        else:
            statement = (
                f"{module}['start']({str(self.status_file)!a}, {list(hidden)!a});{statement}"
            )
        command = [*python, statement]
        self.popen = subprocess.Popen(command, env={**environment, **hidden}, **options)

    @property
    def is_forked(self) -> bool:
        """Whether a warm parent made it."""
        return not isinstance(self.popen, subprocess.Popen)

    def refusal(self) -> Refusal | None:
        """Return why the worker gave up on preloaded modules, if it did."""
        try:
            refusal: Refusal = pickle.loads(self.refusal_file.read_bytes())
        except (OSError, EOFError):
            return None
        return refusal

    @property
    def status(self) -> int | None:
        """The worker's exit status, negative for a signal. None while it runs."""
        outer_status: int | None = self.popen.poll()
        try:
            return int(self.status_file.read_text())
        except (OSError, ValueError):
            return outer_status

    def has_died_in_wrapper(self) -> bool:
        """Return whether only the wrapper is left. It may wait for ever for a test's children."""
        try:
            self._signal_in_wrapper(0)
        except ProcessLookupError:
            self._missed_at = self._missed_at or walltime.now()
            return walltime.now() - self._missed_at > _WRAPPER_SECONDS
        except (OSError, ValueError):  # It has no wrapper, or has not started yet.
            pass
        return False

    def _signal_in_wrapper(self, number: int) -> None:
        os.kill(int(self._pid_file.read_text()), number)

    def wait(self, seconds: float) -> bool:
        """Wait for the worker to exit, and return whether it has."""
        deadline = walltime.now() + seconds
        while self.status is None and walltime.now() < deadline:
            time.sleep(0.005)
        return self.status is not None

    def wait_for_all(self, seconds: float) -> None:
        """Wait for the processes that its tests started, too."""
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)

    def interrupt(self) -> None:
        """Send SIGINT to the worker's process group, as Ctrl-C would."""
        self._signal_group(signal.SIGINT)

    def kill(self) -> None:
        """Kill the worker and all that its tests started."""
        self.killed_at = self.killed_at or walltime.now()
        if supervisor.IS_SUPPORTED and self.popen.poll() is None:
            self.popen.send_signal(supervisor.KILL_ALL_SIGNAL)
            self.popen.send_signal(signal.SIGCONT)
        elif not supervisor.IS_SUPPORTED or self.popen.returncode:  # No supervisor can do it.
            self._signal_group(getattr(signal, "SIGKILL", signal.SIGTERM))
            self.popen.kill()

    def dump_stacks(self) -> None:
        """Make the worker write the stacks of its threads, and wait briefly for that."""
        if DUMP_SIGNAL is None or not self.stacks_file.exists():
            return
        if self._pid_file.exists():  # The supervisor would signal the wrapper.
            with suppress(OSError):
                self._signal_in_wrapper(DUMP_SIGNAL)
        else:
            self.popen.send_signal(DUMP_SIGNAL)
        self.wait(_DUMP_SECONDS)

    def dump_child_stacks(self) -> None:
        """Note where the processes of its tests are. Call it while the worker still lives."""
        with suppress(OSError):  # The worker has not come as far as its tests.
            self._child_stacks = children.stacks_below(
                self.popen.pid, self.stacks_file.parent, tidy
            )

    def stacks(self) -> str:
        """Return the stacks that the worker wrote as it died, then its children's, or ""."""
        try:
            own = self.stacks_file.read_bytes()[-_MAX_STACK_BYTES:].decode(errors="replace")
        except OSError:
            return ""
        return "\n\n".join(filter(None, [tidy(own), self._child_stacks]))

    def describe_exit(self) -> str:
        """Return how the worker ended, such as ``was killed by SIGSEGV``."""
        self.wait(1)
        if (status := self.status) is None:
            return "broke its connection"
        if status >= 0:
            return f"exited with status {status}"
        names = {each.value: each.name for each in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"

    def _signal_group(self, number: int) -> None:
        if hasattr(os, "killpg"):
            with suppress(OSError):
                os.killpg(self.popen.pid, number)


def record_stacks(path: Path) -> None:
    """Write stacks to ``path`` on a fatal signal, on ``os._exit`` and on ``DUMP_SIGNAL``."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(file)
    if DUMP_SIGNAL is not None:
        # With chain, the signal then kills the worker. A test that it woke must not go on.
        faulthandler.register(DUMP_SIGNAL, file, chain=True)

    worker, real_exit = os.getpid(), os._exit

    def exit_with_stacks(status: int) -> NoReturn:
        if os.getpid() == worker:
            faulthandler.dump_traceback(file)
        real_exit(status)

    os._exit = exit_with_stacks


def tidy(stacks: str) -> str:
    """Remove the frames of pytest and its plugins from stacks, unless nothing else is left."""
    threads = []
    for thread in stacks.strip().split("\n\n"):
        lines = [
            line
            for line in thread.splitlines()
            if not is_plumbing(line)
            and not line.startswith(('  File "<string>"', "Extension modules:"))
        ]
        if len(lines) > 1 or (lines and "most recent call" not in lines[0]):
            threads.append("\n".join(lines))
    return "\n\n".join(threads) or stacks
