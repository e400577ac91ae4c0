"""A detached process that gives the clocks back if the run that locked them is killed.

It gets its records through a pipe, whose closing tells it that the run is gone.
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

from pytest_gpushard.clocks import records
from pytest_gpushard.clocks.folder import LockFolder
from pytest_gpushard.clocks.records import Record
from pytest_gpushard.clocks.setter import ClockError
from pytest_gpushard.clocks.vendors import SETTERS
from pytest_gpushard.errors import GpushardError

_READY = b"ready\n"
_CLAIM_SECONDS = 60.0
_IN_FLIGHT_SECONDS = 1.0
_RUNNER_MARK = "RUNNER_TRACKING_ID"
"""GitHub's runner kills each process that has this variable when the job ends."""


class Watchdog:
    """The run's end of it."""

    def __init__(self, folder: LockFolder, environ: Mapping[str, str]) -> None:
        program = f"from {__name__} import main; main()"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(folder.path), str(os.getpid())],
                cwd=Path(__file__).parents[2],  # So that it imports this very package.
                env={name: value for name, value in environ.items() if name != _RUNNER_MARK},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            raise ClockError(f"cannot start the watchdog ({error}). Check Python.") from None

    def watch(self, watched: Sequence[Record]) -> None:
        """Returns once it stands guard."""
        assert self._process.stdout
        self._send("".join(map(records.encode, watched)) + "\n")
        if _READY not in iter(self._process.stdout.readline, b""):
            raise ClockError(
                f"the watchdog did not start. Check that {sys.executable} can import {__name__}."
            )

    def locking_is_done(self) -> None:
        self._send("\n")

    def dismiss(self) -> None:
        with self._process:
            self._process.kill()

    def _send(self, text: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(text.encode())


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    folder, parent = LockFolder(Path(sys.argv[1])), int(sys.argv[2])
    watched = []
    while line := sys.stdin.buffer.readline().strip():
        watched.append(records.decode(line.decode(), "the watchdog's input"))
    os.write(sys.stdout.fileno(), _READY)
    if not _outlive(parent):
        time.sleep(_IN_FLIGHT_SECONDS)  # A tool that is locking the clock outlives the run.
    with ThreadPoolExecutor(len(watched) or 1) as pool:
        list(pool.map(partial(_restore, folder), watched))


def _outlive(parent: int) -> bool:
    """Wait for the run to die. Returns whether it had finished locking."""
    is_done = False
    # A child that a test has forked may keep the pipe open, hence the look at the parent.
    while True:
        if select.select([sys.stdin], [], [], 0.1)[0]:
            if not os.read(sys.stdin.fileno(), 1):
                return is_done
            is_done = True
        elif os.getppid() != parent:
            return is_done


def _restore(folder: LockFolder, watched: Record) -> None:
    name = records.name_of(watched.card)
    deadline = time.monotonic() + _CLAIM_SECONDS
    # After a failure the record stays, and the next run or `clocks status` tells of it.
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
    """The record as it now stands, unless another run has dealt with it."""
    record = folder.read_record(records.name_of(watched.card))
    return record if record and record.token == watched.token else None
