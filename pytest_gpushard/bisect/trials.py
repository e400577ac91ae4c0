"""Run trials side by side, each in a process that is forked from a warm parent."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard import walltime
from pytest_gpushard.bisect.checkout import Checkout, Copy
from pytest_gpushard.bisect.failure import Failure
from pytest_gpushard.bisect.plugin import COPY, LOG, NOTES, REQUEST, Notes, Request, run_trial
from pytest_gpushard.bisect.undo import put_back
from pytest_gpushard.decode import encode
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.model import Attempt, Cause
from pytest_gpushard.receipts import find_receipts, read_receipt
from pytest_gpushard.runner.launcher import Launcher
from pytest_gpushard.runner.preload.libraries import Project, package_of
from pytest_gpushard.runner.process import WorkerProcess
from pytest_gpushard.settings import Settings

_LEAST_PATIENCE = 30.0
_START_SECONDS = 600.0
_EXIT_SECONDS = 10.0
_ONE_PLAIN_PROCESS = (
    *("-n0", "--maxfail=0", "--reruns=0", "--continue-on-collection-errors"),
    *("--no-header", "--junitxml="),
    *("--gpushard-shard=1/1", "--gpushard-expect-plan=", "--gpushard-store=off"),
    *("--gpushard-disabled=", "--gpushard-order=default", "--gpushard-repeat-new=1"),
    *("--gpushard-queue=off", "-pno:gpushard-SicknessWatch"),
)
"""These undo what the project's own settings might add to a trial."""


class OutOfTimeError(Exception):
    """The time budget is used up."""


class Result(NamedTuple):
    """How one trial went."""

    attempts: Sequence[Attempt]
    """Those of the victim."""
    notes: Notes | None
    log: str
    """The end of pytest's output."""

    @property
    def attempt(self) -> Attempt | None:
        """The victim's first attempt. None if the victim did not run."""
        return self.attempts[0] if self.attempts else None


@contextmanager
def trials_for(failure: Failure, settings: Settings, warn: Warn) -> Iterator["Trials"]:
    """Yield a runner of trials, and afterwards kill all that it has started."""
    plugins = [*(each.module for each in entry_points(group="pytest11")), run_trial.__module__]
    rewritten = sorted(set(map(package_of, plugins)) - {package_of(__name__)})
    launcher = Launcher(settings, Project(settings.root), plugins, rewritten)
    launcher.warn = warn
    with tempfile.TemporaryDirectory(prefix="gpushard-bisect-", ignore_cleanup_errors=True) as name:
        trials = None
        try:
            yield (trials := Trials(failure, settings, launcher, Path(name)))
        finally:
            launcher.close()
            if trials:
                put_back(trials.checkout.saved, warn)


class Trials:
    """Runs trials until the time budget is used up."""

    def __init__(
        self, failure: Failure, settings: Settings, launcher: Launcher, folder: Path
    ) -> None:
        self.count = 0
        self._launcher = launcher
        self._environment = dict(os.environ)
        # With parameters from a set, the seed even decides which test an id stands for.
        if failure.hash_seed is not None:
            self._environment["PYTHONHASHSEED"] = str(failure.hash_seed)
        self.hash_seed = launcher.hash_seed_in(self._environment)
        self._folder = folder
        self._root = settings.root.resolve()
        self.checkout = Checkout(self._root, folder, [*failure.files, *failure.receipt.sources])
        self._deadline = walltime.now() + settings.time_budget
        slowest = max((each.elapsed for each in failure.before), default=0.0)
        attempt = failure.attempt
        self._patience = max(_LEAST_PATIENCE, 10 * slowest, settings.timeout)
        self._victims_patience = max(self._patience, 10 * attempt.elapsed)
        if attempt.cause == "timeout":
            self._victims_patience = attempt.elapsed  # It has hung once it takes as long again.
        launcher.learn({name for each in failure.receipt.workers for name in each.libraries})

    def run(self, requests: Sequence[Request]) -> list[Result]:
        """Run the trials at once, and return their results in the same order."""
        running = {place: self._start(request) for place, request in enumerate(requests)}
        results = {}
        while running:
            if walltime.now() > self._deadline:
                raise OutOfTimeError
            for place, trial in list(running.items()):
                if not trial.has_ended(self._patience, self._victims_patience):
                    continue
                self.checkout.give_back(trial.copy)
                if refusal := trial.process.refusal():
                    self._launcher.refuse(refusal)
                    running[place] = self._start(requests[place])
                    continue
                result = results[place] = running.pop(place).result()
                self.count += 1
                if result.notes:
                    self._launcher.learn(result.notes.libraries)
            time.sleep(0.005)
        put_back(self.checkout.saved, self._launcher.warn)
        return [results[place] for place in range(len(requests))]

    def _start(self, request: Request) -> "_Trial":
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        own_folders = (
            *(f"--rootdir={self._root}", f"--gpushard-dir={folder}"),
            *(f"--basetemp={folder / 'tmp'}", f"-ocache_dir={folder / 'cache'}"),
        )
        request = request._replace(
            arguments=(*request.arguments, *_ONE_PLAIN_PROCESS, *own_folders)
        )
        (folder / REQUEST).write_text(json.dumps(encode(request)))
        copy = self.checkout.take()
        (folder / COPY).write_text(json.dumps(copy._asdict()))
        statement = f"from {run_trial.__module__} import run_trial; run_trial({str(folder)!a})"
        command = [sys.executable, "-u", "-c", statement]
        process = self._launcher.start(command, self._environment, may_fork=True, may_wait=True)
        process.popen.stdin.close()
        process.popen.stdout.close()
        return _Trial(request.victim, folder, copy, process)


class _Trial:
    """A trial under way. Its receipt grows with each test, so it has hung when that stops."""

    def __init__(self, victim: str, folder: Path, copy: Copy, process: WorkerProcess) -> None:
        self.copy = copy
        self.process = process
        self._victim = victim
        self._folder = folder
        self._progress = (False, 0)
        self._since = self._looked = walltime.now()
        self._has_hung = False

    def has_ended(self, patience: float, victims_patience: float) -> bool:
        now = walltime.now()
        if self.process.status is None and now - self._looked > 0.1:
            self._looked = now
            if (progress := self._look()) != self._progress:
                self._progress, self._since = progress, now
            is_in_victim, tests_done = progress
            if is_in_victim:
                limit = victims_patience
            elif tests_done:
                limit = patience
            else:  # Imports and collection may take far longer than any test.
                limit = _START_SECONDS
            self._has_hung = now - self._since > limit
        if self.process.status is None and not self._has_hung:
            return False
        self.process.kill()
        self.process.wait_for_all(_EXIT_SECONDS)
        return True

    def result(self) -> Result:
        notes, attempts = None, []
        with suppress(OSError, ValueError):
            notes = Notes(**json.loads((self._folder / NOTES).read_text()))
        with suppress(GpushardError):
            for path in find_receipts([self._folder / "runs"]):
                recorded = read_receipt(path, lambda message: None).attempts
                attempts += [each for each in recorded if each.key == self._victim]
        if notes and not any(each.final for each in attempts):  # It began, and never ended.
            cause: Cause = "timeout" if self._has_hung else "crash"
            how = "hung" if self._has_hung else self.process.describe_exit()
            message = f"its process {how}"
            attempts.append(Attempt(self._victim, "failed", cause=cause, message=message))
        log = ""
        with suppress(OSError):
            log = (self._folder / LOG).read_bytes()[-2000:].decode(errors="replace")
        log = log.replace(self.copy.path, self.copy.original)
        shutil.rmtree(self._folder, ignore_errors=True)
        return Result(attempts, notes, log)

    def _look(self) -> tuple[bool, int]:
        """Return whether the victim has begun, and how many tests have ended."""
        done = 0
        for path in (self._folder / "runs").glob("*.jsonl"):
            with suppress(OSError):
                done += path.read_bytes().count(b'{"type":"attempt"')
        return (self._folder / NOTES).exists(), done
