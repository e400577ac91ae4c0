"""Keep the processes of one run from compiling the same thing twice.

They meet in a private folder. The system drops a lock when the process that holds it dies.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from time import sleep

PATIENCE = 10.0
"""How many seconds others wait for work whose cost is not known."""
_POLL_SECONDS = 0.01


class Claim:
    """The right to do the work that ``key`` names. Failing to get it only repeats that work."""

    def __init__(self, folder: Path, key: str) -> None:
        self.path = folder / hashlib.sha256(key.encode()).hexdigest()
        self._file: int | None = None

    def take(self, patience: float = PATIENCE, *, wait: bool = True) -> bool:
        """Return False if another process has it. Others will wait ``patience`` seconds for us."""
        with suppress(OSError):  # A worker on another machine has no such folder.
            self._file = file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            waited = 0.0  # A test may have frozen the clock.
            while not _lock(file):
                if not wait or waited >= float(os.pread(file, 16, 0) or PATIENCE):
                    return False
                sleep(_POLL_SECONDS)
                waited += _POLL_SECONDS
            os.pwrite(file, b"%16.3f" % patience, 0)
        return True

    def close(self) -> None:
        """Let the next process go on."""
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have the file open too.
                os.close(file)


def build_once(folder: Path, key: str, output: str, build: Callable[[], str]) -> str:
    """Return the file that ``build`` makes. If the run has it already, copy it to ``output``."""
    with closing(Claim(folder, key)) as claim:
        claim.take()
        kept = claim.path.with_suffix(".built")
        with suppress(OSError):
            return shutil.copy(kept, output)
        built = build()
        with suppress(OSError):
            os.replace(shutil.copy(built, f"{kept}.{os.urandom(8).hex()}"), kept)
        return built


def _lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
