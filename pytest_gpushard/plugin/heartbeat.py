"""Name a long-running test in the log, so that a silent job says what it is waiting for."""

import os
import sys
import threading
from typing import TextIO

from pytest_gpushard import clock
from pytest_gpushard.reports.text import duration, one_line
from pytest_gpushard.workers.feature import Feature
from pytest_gpushard.workers.run import Run


class Heartbeat(Feature):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._interval = run.settings.heartbeat
        self._ended = threading.Event()

    def pytest_sessionstart(self) -> None:
        thread = threading.Thread(
            target=self._beat, args=(self._uncaptured(),), name="gpushard-heartbeat", daemon=True
        )
        thread.start()
        self._run.config.add_cleanup(thread.join)
        self._run.config.add_cleanup(self._ended.set)

    def pytest_enter_pdb(self) -> None:
        self._ended.set()

    def _beat(self, log: TextIO) -> None:
        named: dict[str, tuple[float, int]] = {}
        while not self._ended.wait(min(self._interval / 4, 1.0)):
            for worker, (key, started) in self._run.running.copy().items():
                seconds = clock.now() - started
                beat = (started, int(seconds / self._interval))
                if seconds >= self._interval and named.get(worker) != beat:
                    named[worker] = beat
                    place = f" on {worker}" if worker else ""
                    line = f"gpushard: still running{place} after {duration(seconds)}: {key}"
                    print(f"\n{one_line(line)}", file=log, flush=True)

    def _uncaptured(self) -> TextIO:
        """Standard output as it is now, before pytest redirects it around each test."""
        try:
            log = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8", errors="replace")
        except OSError:
            return sys.stdout
        self._run.config.add_cleanup(log.close)
        return log
