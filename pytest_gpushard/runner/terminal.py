"""Write our lines in pytest's output: the header, warnings, a heartbeat and the last line."""

import os
import sys
import threading
import traceback
from typing import TextIO

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.model import DEFAULT_CONFIG, Activity
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.runner.ending import running_in, stack_text
from pytest_gpushard.support.text import duration, one_line, plural
from pytest_gpushard.work import Manifest


class Terminal(Feature):
    """Shows the header and the warnings. A quiet run gets them in its summary instead."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._manifest: Manifest | None = None
        self._warnings: dict[str, None] = {}
        self._unshown: list[tuple[str, bool]] = []
        self._live = False
        run.events.collected.listen(self._note_manifest)
        run.warn.listen(self._note_warning)
        run.add_to_header.listen(lambda line: self._unshown.append((f"gpushard: {line}", False)))
        run.events.stopped.listen(lambda stop: self._show())  # There may be no summary.

    @pytest.hookimpl(trylast=True)  # After pytest's "collected" line.
    def pytest_collection_finish(self) -> None:
        self._go_live()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        self._go_live()

    @pytest.hookimpl(trylast=True)  # After the other summaries.
    def pytest_terminal_summary(self, config: pytest.Config) -> None:
        self._show()
        if self._manifest and self._run.shows_details and not config.option.collectonly:
            expected = self._manifest.plan.expected_seconds
            took = f"{self._name()} took {duration(walltime.now() - self._run.started)}"
            against = "" if expected is None else f", {duration(expected)} expected"
            self._unshown.append((f"gpushard: {took}{against}", False))
            self._show()

    def _note_manifest(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._unshown[:0] = [(line, False) for line in self._header(manifest)]

    def _note_warning(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings[message] = None
            self._unshown.append((f"gpushard: warning: {message}", True))
            if self._live:
                self._show()

    def _go_live(self) -> None:
        option = self._run.config.option
        self._live = getattr(option, "verbose", 0) >= 0 and not getattr(option, "no_header", False)
        if self._live:
            self._show()

    def _show(self) -> None:
        reporter = self._run.config.pluginmanager.get_plugin("terminalreporter")
        while reporter and self._unshown:
            line, is_warning = self._unshown.pop(0)
            reporter.write_line(one_line(line), yellow=is_warning)
            reporter.flush()

    def _name(self) -> str:
        run = self._run
        if run.settings.replay:
            return "the replay"
        return f"shard {run.shard}/{run.group.num_shards}" if run.settings.shard else "the run"

    def _header(self, manifest: Manifest) -> list[str]:
        run, plan, tests = self._run, manifest.plan, len(manifest.keys)
        if not run.shows_details:
            # A reused test does not run, which the user must always be told.
            return [f"gpushard: {manifest.resume_note}"] if plan.resumes else []
        files = sum(len(file.owned) > len(file.reused) for file in manifest.files)
        config = "" if run.group.config == DEFAULT_CONFIG else f" of config {run.group.config}"
        first = f"{self._name()}{config} has {plural(tests, 'test')} in {plural(files, 'file')}"
        if run.has_source:
            own = manifest.owners.count(run.shard)
            first += f" in a shared queue, and starts with {own:,} of them"
        if plan.expected_seconds is not None:
            first += f", {duration(plan.expected_seconds)} expected"
        source = f" ({run.timings.path.name})" if run.timings.path else ""
        second = f"plan {plan.digest}, {100 * plan.timed // max(tests, 1)}% with timings{source}"
        if foreign := sum(file.status == "foreign" for file in manifest.files):
            second += f", {plural(foreign, 'file')} left to other shards"
        lines = (first, second, manifest.collection_note, manifest.resume_note)
        return [f"gpushard: {line}" for line in lines if line]


class Heartbeat(Feature):
    """Names a long-running test in the log, so that a silent job says what it is waiting for."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._interval = run.settings.heartbeat
        self._ended = threading.Event()
        self._main_thread = threading.get_ident()
        run.events.stopped.listen(lambda stop: self._ended.set())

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
                seconds = walltime.now() - started
                beat = (started, int(seconds / self._interval))
                if seconds >= self._interval and named.get(worker) != beat:
                    named[worker] = beat
                    place = f" on {worker}" if worker else ""
                    line = f"gpushard: still running{place} after {duration(seconds)}: {key}"
                    print(f"\n{one_line(line)}", file=log, flush=True)
                    if worker:
                        self._run.events.doing(Activity("running", key))
                    else:
                        self._record_stack(key)

    def _record_stack(self, key: str) -> None:
        """Say in the receipt where a test is, since no signal can interrupt a hang in C code."""
        stack = stack_text(traceback.extract_stack(sys._current_frames()[self._main_thread]))
        self._run.events.doing(running_in(key, stack, self._run.config.rootpath))

    def _uncaptured(self) -> TextIO:
        """Return a copy of standard output, which pytest will not redirect around each test."""
        try:
            log = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8", errors="replace")
        except OSError:
            return sys.stdout
        self._run.config.add_cleanup(log.close)
        return log
