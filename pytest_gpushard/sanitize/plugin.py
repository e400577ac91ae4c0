"""Run the workers under compute-sanitizer, and let only its findings decide about a test.

A worker notes which part of its log belongs to each attempt. The controller reads that part, and
gives the verdict. It has the last word, so no xfail mark, quarantine, retry or crash hides a
finding. One that lies outside every attempt fails the run.
"""

import itertools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import UNCHECKED, Attempt
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.sanitize.fence import Fence
from pytest_gpushard.sanitize.log import Excerpt
from pytest_gpushard.sanitize.tool import LOG_VARIABLE, NO_CACHES, launch_with_log, prove_checker
from pytest_gpushard.work import Findings, Launch, Observation, Phase

_SPAN = "sanitizer_span"
"""The key of a ``_Span`` among an attempt's attachments. It never reaches the receipt."""
_WATCH_SECONDS = 0.5


class _Span(NamedTuple):
    """The part of a worker's log that belongs to one attempt."""

    start: int
    end: int
    doubt: str
    """Why the sanitizer may have missed something."""


def in_main_process(run: Run) -> Iterator[Feature]:
    """Prove the checker, put it around the workers, and judge their attempts."""
    if not run.runs_tests:
        return
    if not run.is_distributed:
        raise GpushardError("the mode sanitize runs the tests in xdist's workers. Add -n 1.")
    folder = Path(tempfile.mkdtemp(prefix="gpushard-sanitizer-"))
    run.config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    prove_checker(folder / "proof")
    yield Verdicts(run, folder)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Divide the worker's log among its attempts."""
    if run.worker:
        log = Path(run.environ[LOG_VARIABLE])
        log.with_name(run.worker.name).symlink_to(log)  # It was launched before it had a name.
        run.when_imported("cupy", lambda: sys.modules["cupy"].cuda.set_allocator(None))
        yield Spans(run, log)


class Spans(Feature):
    """Gives each attempt its span, and has the worker replaced once it is no longer fit."""

    def __init__(self, run: Run, log: Path) -> None:
        self._run = run
        self._log = log
        self._fence = Fence(log)
        self._start = 0
        self._doubt = ""
        self._is_unfit = False
        self._most_free = 0
        run.config.add_cleanup(self._fence.close)
        run.events.attempt_ending.listen(lambda *_: self._end_span())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        self._advance()
        self._start, ended = self._fence.offset, threading.Event()
        threading.Thread(target=self._exit_in_a_flood, args=[ended], daemon=True).start()
        try:
            return (yield)
        finally:
            ended.set()

    def _exit_in_a_flood(self, ended: threading.Event) -> None:
        """End a test that has failed anyway. A record for each bad thread can take hours."""
        while not ended.wait(_WATCH_SECONDS):
            start = self._start
            is_flood = Excerpt.of(self._log, start, self._log.stat().st_size).is_flood
            if is_flood and start == self._start:  # Otherwise that test has ended meanwhile.
                os._exit(1)

    @pytest.hookimpl(trylast=True)  # After the runner has ended the attempt before a retry.
    def pytest_runtest_logstart(self) -> None:
        self._advance()
        self._start = self._fence.offset

    def _end_span(self) -> None:
        self._advance()
        changed = (name for name, value in NO_CACHES.items() if os.getenv(name) != value)
        doubt = self._doubt or next((f"the suite has changed {name}" for name in changed), "")
        self._run.draft.attachments[_SPAN] = [_Span(self._start, self._fence.offset, doubt)]
        self._start = self._fence.offset
        if self._doubt or self._is_unfit:
            self._run.events.worn_out()

    def _advance(self) -> None:
        before = self._fence.offset
        if not self._doubt and not self._fence.advance():
            self._doubt = "compute-sanitizer has stopped answering"
        excerpt = Excerpt.of(self._log, before, self._fence.offset)
        self._doubt = self._doubt or excerpt.doubt
        self._is_unfit |= excerpt.is_process_unfit or self._is_memory_low()

    def _is_memory_low(self) -> bool:
        """Return whether half of the room has gone. Under the sanitizer, a worker can grow."""
        if (free := self._fence.free_memory()) is None:
            return False
        self._most_free = max(self._most_free, free)
        return free < self._most_free / 2


class Verdicts(Feature):
    """Reads every byte of every log once, and fails a test or else the run for each finding."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run = run
        self._folder = folder
        self._numbers = itertools.count()
        self._read: dict[Path, int] = {}
        """By log, how far it has been read."""
        self._last_tests: dict[Path, str] = {}
        self._before_retry: dict[str, Excerpt] = {}
        """By test, its first findings. They also fail its retries."""
        run.seams.launches.append(self._launch)
        run.seams.verdict = self._judge
        run.events.attempted.listen(self._note_attempt)

    def _launch(self, phase: Phase) -> Launch:
        log = self._folder.resolve() / f"{next(self._numbers)}.log"
        self._read[log] = 0
        return launch_with_log(log)

    def _judge(self, worker: str, key: str, seen: Observation) -> Observation:
        log, attachments = (self._folder / worker).resolve(), dict(seen.attachments)
        if spans := attachments.pop(_SPAN, None):
            start, end, doubt = spans[0]
        else:  # The worker has died.
            start, end, doubt = self._read[log], log.stat().st_size, ""
        self._fail_for_strays(log, start)
        excerpt = Excerpt.of(log, start, end)
        self._read[log], self._last_tests[log] = end, key
        if excerpt.counts:
            self._before_retry.setdefault(key, excerpt)
        seen = seen._replace(findings={**seen.findings, "attachments": attachments})
        if found := self._before_retry.get(key):
            return _as_failure(seen, found)
        if seen.outcome == "xfailed":  # It may have ended sooner than it usually does.
            doubt = doubt or "it is marked as an expected failure"
        elif seen.failed:
            doubt = doubt or f"it fails under the sanitizer: {seen.findings['message']}"
        if doubt and seen.outcome != "skipped":
            return _as_unchecked(seen, doubt)
        return seen

    def _note_attempt(self, attempt: Attempt) -> None:
        if attempt.final:
            self._before_retry.pop(attempt.key, None)

    def _fail_for_strays(self, log: Path, end: int | None) -> None:
        """Fail the run for the findings in a stretch of the log that belongs to no attempt."""
        if (excerpt := Excerpt.of(log, self._read[log], end)).counts:
            last = self._last_tests.get(log)
            when = f"after {last} had ended" if last else "before a worker's first test"
            self._run.events.failed(
                f"compute-sanitizer found a bad access {when}: {excerpt.message}.", excerpt.details
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:  # Every worker is gone, so the logs are whole.
            for log in self._read:
                self._fail_for_strays(log, None)


def _as_failure(seen: Observation, found: Excerpt) -> Observation:
    details = f"compute-sanitizer: {found.message}\n\n{found.details}"
    if seen.cause == "crash" and found.is_flood:
        details += "\n\nThe test was stopped there, since it had so many findings."
    elif seen.failed:
        details += f"\n\nThe test itself failed too:\n{seen.findings.get('details', '')}"
    findings = _neutral(seen) | {"message": found.message, "details": details}
    return seen._replace(outcome="failed", findings=findings)


def _as_unchecked(seen: Observation, why: str) -> Observation:
    attachments = {**seen.attachments, **UNCHECKED.holding(why)}
    findings = _neutral(seen) | {"message": f"not checked: {why}", "attachments": attachments}
    return seen._replace(outcome="skipped", findings=findings)


def _neutral(seen: Observation) -> Findings:
    """Return an attempt's findings without those that explain or excuse its own outcome."""
    blank: Findings = {"details": "", "cause": "", "excused": False, "broke_fixture": False}
    return seen.findings | blank | {"by_mark": False, "listed": False}
