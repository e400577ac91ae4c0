"""Restore the clocks from a detached process, if the run that locked them is killed.

The run writes to the watchdog's standard input: one record on each line, an empty line after the
last, and another empty line once locking is done. When the pipe closes, the run is gone.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from pytest_gpushard.clocks.folder import (
    LockFolder,
    Record,
    parse_record,
    record_name,
    render_record,
)
from pytest_gpushard.clocks.vendors import SETTERS, ClockError
from pytest_gpushard.errors import GpushardError

_READY = b"ready\n"
_CLAIM_SECONDS = 60.0
_IN_FLIGHT_SECONDS = 1.0
_RUNNER_MARK = "RUNNER_TRACKING_ID"
"""GitHub's runner kills each process that has this variable when the job ends."""


class Watchdog:
    """The run's handle on the watchdog process, which starts when this is created."""

    def __init__(self, folder: LockFolder, environ: Mapping[str, str]) -> None:
        program = f"from {__name__} import main; main()"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(folder.path), str(os.getpid())],
                cwd=Path(__file__).parents[2],  # So that it imports this copy of the package.
                env={name: value for name, value in environ.items() if name != _RUNNER_MARK},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            raise ClockError(
                f"cannot start the watchdog ({error}). Check that {sys.executable} can be run."
            ) from None

    def watch(self, watched: Sequence[Record]) -> None:
        """Send the records of the planned locks, and wait until the watchdog is ready."""
        assert self._process.stdout
        self._send("".join(map(render_record, watched)) + "\n")
        if _READY not in iter(self._process.stdout.readline, b""):
            raise ClockError(
                f"the watchdog did not start. Check that {sys.executable} can import {__name__}."
            )

    def locking_is_done(self) -> None:
        """Tell the watchdog that no command that locks a clock is still running."""
        self._send("\n")

    def dismiss(self) -> None:
        """Kill the watchdog, and wait for it to exit."""
        with self._process:
            self._process.kill()

    def _send(self, text: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(text.encode())


def main() -> None:
    """Run the watchdog process: read the records, wait for the run to die, restore the GPUs."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    folder, parent = LockFolder(Path(sys.argv[1])), int(sys.argv[2])
    watched = []
    while line := sys.stdin.buffer.readline().strip():
        watched.append(parse_record(line.decode(), "the watchdog's input"))
    os.write(sys.stdout.fileno(), _READY)
    if not _outlive(parent):
        # A vendor's tool may still be locking a clock for the dead run. Let it finish first.
        time.sleep(_IN_FLIGHT_SECONDS)
    with ThreadPoolExecutor(len(watched) or 1) as pool:
        list(pool.map(partial(_restore, folder), watched))


def _outlive(parent: int) -> bool:
    """Wait for the run to die, and return whether it had finished locking."""
    is_done = False
    # A child that a test has forked may keep the pipe open, so check the parent's pid too.
    while True:
        if select.select([sys.stdin], [], [], 0.1)[0]:
            if not os.read(sys.stdin.fileno(), 1):
                return is_done
            is_done = True
        elif os.getppid() != parent:
            return is_done


def _restore(folder: LockFolder, watched: Record) -> None:
    name = record_name(watched.card)
    deadline = time.monotonic() + _CLAIM_SECONDS
    # After a failure the record stays, and the next run or `clocks status` reports it.
    with suppress(GpushardError):
        while _current_record(folder, watched) and time.monotonic() < deadline:
            if claim := folder.acquire(f"{name}.claim", 0.2):
                try:
                    if record := _current_record(folder, watched):
                        SETTERS[record.vendor](os.environ).restore(record)
                        folder.remove_record(record)
                finally:
                    claim.release()


def _current_record(folder: LockFolder, watched: Record) -> Record | None:
    """Return the watched lock's record as it is now, or None if it was removed or replaced."""
    record = folder.read_record(record_name(watched.card))
    return record if record and record.token == watched.token else None
