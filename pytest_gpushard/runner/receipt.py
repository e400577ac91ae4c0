"""Write the run's receipt, from before the first conftest to after the last clean-up.

A controller sees how its workers die, but nobody watches the main process. So that process arranges
for a last line of its own. Without it, a crash at exit would look like a success, and a crash in a
test like a runner that was preempted.
"""

import faulthandler
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.python import call_as_shutdown_begins
from pytest_gpushard.gpu import model_names
from pytest_gpushard.keys import split_key
from pytest_gpushard.model import (
    Activity,
    Attempt,
    Closing,
    FileTimings,
    Group,
    Header,
    Reads,
    Receipt,
    StopReason,
)
from pytest_gpushard.receipts import ReceiptWriter, receipts_at_hand
from pytest_gpushard.receipts.command_line import command_words
from pytest_gpushard.receipts.format import Fault, Listing, Record, append_to, line_of
from pytest_gpushard.receipts.inputs import (
    file_digests,
    installed_packages,
)
from pytest_gpushard.runner import failures
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.runner.ending import running_in
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.ci_env import (
    ci_execution,
    ci_job,
    ci_step,
    detect_origin,
    platform_name,
)
from pytest_gpushard.support.secrets import masked_words
from pytest_gpushard.work import Manifest, Stop

_LEAST_HANG_SECONDS = 4.0
_PASS_ON_A_CRASH = """exec 3<&0
{ IFS= read -r first && printf %s "$1" >> "$2" && printf '%s\\n' "$first" && cat; } <&3 >&2 &"""
"""Waits for faulthandler's report, adds the line $1 to the receipt $2, and shows the report. It
goes into the background, so that no test finds a child that it did not start."""
_closed: list[tuple["HardExit", Path]] = []
"""The last receipt that this process has closed."""


def _first_header(config: pytest.Config, settings: Settings) -> Header:
    """Return what is known before any conftest is loaded."""
    shard, num_shards = settings.position
    return Header(
        id=uuid.uuid4().hex[:16],
        started=round(walltime.now(), 3),
        shard=shard,
        group=Group(settings.config, settings.mode, settings.tag, num_shards=num_shards),
        origin=detect_origin(config.rootpath, os.environ),
        job=ci_job(os.environ),
        platform=platform_name(),
        command=masked_words(command_words(config), os.environ),
        execution=ci_execution(os.environ),
        root=str(config.rootpath),
        cwd=str(config.invocation_params.dir),
    )


class StartNote:
    """A receipt that says only that a shard began. The real receipt takes its place.

    Without it, a run that dies in a conftest would leave nothing, and a merge would take the
    shard's previous receipt for this run's.
    """

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.header = _first_header(config, settings)
        self.environ = dict(os.environ)
        self.packages = installed_packages()
        self.hard_exit = HardExit(config)  # A conftest may keep a reference to os._exit.
        self._made = [path for path in (settings.runs_dir, settings.state_dir) if not path.exists()]
        self._path: Path | None = None
        with suppress(OSError):  # The real receipt meets the same error, and reports it.
            writer = ReceiptWriter(
                settings.runs_dir, replace(self.header, id=uuid.uuid4().hex[:16], starting=True)
            )
            writer.close()
            self._path = writer.path
            settings.hide_state_dir()

    def remove(self) -> None:
        """Delete the note, once the real receipt exists."""
        if self._path:
            self._path.unlink(missing_ok=True)

    def undo(self) -> None:
        """Leave no trace, since the run turns out to need no receipt."""
        self.remove()
        with suppress(OSError):
            for folder in self._made:
                (folder / ".gitignore").unlink(missing_ok=True)
                folder.rmdir()


class ReceiptKeeper(Feature):
    """Appends the run's events to its receipt as they happen, so that a killed run leaves one."""

    def __init__(self, run: Run, folder: Path, note: StartNote | None) -> None:
        self._run = run
        self._folder = folder
        self._note = note
        self._writer: ReceiptWriter | None = None
        self._session: pytest.Session | None = None
        self._collection_failed = False
        self._read: set[tuple[int, str]] = set()
        self._stop: Stop | None = None
        self._faults: list[str] = []
        self._hard_exit = note.hard_exit if note else HardExit(run.config)
        self._hard_exit.on_exit = lambda status: self._record(Activity("crashed"))
        run.events.collected.listen(self._record_manifest)
        run.events.read.listen(self._record_reads)
        run.events.doing.listen(self._record)
        run.events.used.listen(self._record)
        run.events.attempted.listen(self._record_attempt)
        run.events.worker_ended.listen(self._record)
        run.events.sickened.listen(self._record)
        run.events.failed.listen(self._record_fault)
        run.events.stopped.listen(self._note_stop)
        run.events.ended.listen(self._close)

    @pytest.hookimpl(tryfirst=True)  # Before xdist starts the workers.
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session, note = session, self._note
        now, at_hand = self._beginning(note)
        try:
            self._writer = ReceiptWriter(self._folder, now.header)
            if note:
                note.remove()
        except OSError as error:
            self._give_up(error)
        assert now.inputs
        self._record(now.inputs)
        self._run.events.began(now, at_hand)

    @pytest.hookimpl(wrapper=True)  # After collection, in which a suite may enable faulthandler.
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        # Without a queue, a controller's death leaves tests without a verdict, which is enough.
        if self._writer and (self._run.has_source or not self._run.is_distributed):
            note_crashes(session.config, self._writer.path)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Before the suite's own hooks.
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        """Close the receipt even if the suite now calls ``os._exit``, as some GPU suites do."""
        self._hard_exit.on_exit = self._close
        return (yield)

    def _beginning(self, note: StartNote | None) -> tuple[Receipt, list[Receipt]]:
        """Return this run's header and inputs, and the earlier receipts that may matter to it."""
        run, root = self._run, self._run.config.rootpath
        options, packages = run.options, run.inputs.packages
        header = replace(
            note.header if note else _first_header(run.config, run.settings),
            started=round(run.started, 3),
            shard=run.shard,
            group=run.group,
            workers=run.worker_count,
            device=model_names(run.devices),
            options=options.of_tests,
            step=ci_step(run.environ, (sys.prefix, packages, options.of_both)),
            queued=run.has_source,
            min_coverage=run.min_coverage,
            selects=run.omits_tests,
        )
        at_hand = []
        if header.origin.run or run.settings.resume or run.has_source:  # It may be a re-run.
            at_hand = receipts_at_hand(
                self._folder,
                lambda each: (each.origin.run, each.group) == (header.origin.run, header.group),
            )
        files = file_digests(root, {path for each in at_hand for path in each.files_read})
        return Receipt(header, inputs=run.inputs._replace(files=files)), at_hand

    def _record_manifest(self, manifest: Manifest) -> None:
        self._collection_failed = any(file.status == "error" for file in manifest.files)
        self._record(manifest.plan, *manifest.files)
        if manifest.listed:
            self._record(Listing(tuple(manifest.listed)))

    def _record_reads(self, reads: Reads) -> None:
        """Record what no other worker has read yet."""
        digests, files, variables = (
            [name for name in names if (kind, name) not in self._read]
            for kind, names in enumerate(reads)
        )
        if digests or files or variables:
            self._read.update((kind, name) for kind, names in enumerate(reads) for name in names)
            self._record(
                Reads(
                    {path: reads.digests[path] for path in digests},
                    {path: reads.files[path] for path in files},
                    tuple(variables),
                )
            )

    def _record_fault(self, message: str, details: str) -> None:
        self._faults.append(message)
        self._record(Fault(failures.storable(message, failures.MAX_MESSAGE)))

    def _note_stop(self, stop: Stop) -> None:
        self._stop = self._stop or stop
        if stop.kind != "interrupt":
            return
        # A CI system cancels a job that runs too long, so say where each test was.
        for key, started in list(self._run.running.values()):
            # A worker's stack follows from the pool, once the worker has stopped.
            stacks = "" if self._run.is_distributed else stop.details
            self._record(running_in(key, stacks, self._run.config.rootpath))
            path, name = split_key(key)
            recorded = self._run.timings.table.files.get(path, FileTimings()).tests.get(name, 0.0)
            if walltime.now() - started > max(_LEAST_HANG_SECONDS, 10 * recorded):
                self._record(Activity("stuck", key))

    def _close(self, status: int) -> None:
        if self._writer:
            self._run.events.closing(status)
        if self._faults:  # Even if the suite leaves with a status that it noted earlier.
            status = status or 1
        causes = [self._stop.describe()] if self._stop else []
        message = failures.storable(" ".join(causes + self._faults), failures.MAX_MESSAGE)
        self._record(Closing(self._reason(status), status, round(walltime.now(), 3), message))
        if self._writer:
            self._writer.close()
            self._hard_exit.on_exit = partial(_note_hard_exit, self._writer.path, status)
            note_the_exit(self._hard_exit, self._writer.path)
            path, self._writer = self._writer.path, None
            self._run.events.closed(path, status)

    def _reason(self, status: int) -> StopReason:
        session, maxfail = self._session, self._run.config.getoption("maxfail")
        kind = self._stop.kind if self._stop else ""
        if kind in ("usage", "error") or session is None or self._run.sick_gpu:
            return "error"
        if session.shouldfail or (maxfail and session.testsfailed >= maxfail):
            return "maxfail"
        if kind == "interrupt":
            return "collection-error" if self._collection_failed else "interrupted"
        return "finished"

    def _record_attempt(self, attempt: Attempt) -> None:
        if self._writer:
            try:
                self._writer.write_attempt(attempt)
            except OSError as error:
                self._give_up(error)

    def _record(self, *records: Record) -> None:
        if self._writer:
            try:
                self._writer.write_all(records)
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if self._writer:
            with suppress(OSError):
                self._writer.close()
        self._writer = None
        self._run.warn(
            f"cannot write a receipt in {self._folder}: {error.strerror}. The tests "
            "run, but `gpushard merge` will miss this shard. Set --gpushard-dir=FOLDER."
        )


def _note_hard_exit(receipt: Path, closed_with: int, status: int) -> None:
    """Record an ``os._exit`` that comes after the receipt is closed, as from an exit handler."""
    with suppress(OSError):
        if status not in (0, closed_with):
            append_to(receipt, Fault(f"Python exited with status {status} after pytest had ended."))
        append_to(receipt, Activity("exited"))


class HardExit:
    """Takes the place of ``os._exit``, with which some GPU suites leave, and reports each call."""

    def __init__(self, config: pytest.Config) -> None:
        self.on_exit: Callable[[int], None] = lambda status: None
        self.pid, real_exit = os.getpid(), os._exit

        def _exit(status: int) -> NoReturn:
            if os.getpid() == self.pid:
                self.on_exit(int(status))
            real_exit(status)

        _exit.__module__, _exit.__qualname__ = "os", "_exit"  # So that it can still be pickled.
        self.function = _exit
        patch = pytest.MonkeyPatch()
        patch.setattr(os, "_exit", _exit)
        config.add_cleanup(patch.undo)


def note_crashes(config: pytest.Config, receipt: Path) -> None:
    """Have C's ``exit``, or a signal such as SIGSEGV, add ``crashed``. SIGKILL adds nothing."""
    if os.name != "posix":
        return
    with suppress(OSError, ImportError):
        config.add_cleanup(_leave_to_exit(receipt, Activity("crashed")))
    reader, writer = os.pipe()
    config.add_cleanup(lambda: os.close(writer))
    with open(reader, "rb") as report, suppress(OSError):
        command = ["/bin/sh", "-c", _PASS_ON_A_CRASH, "sh", line_of(Activity("crashed")), receipt]
        subprocess.run(command, stdin=report, stdout=subprocess.DEVNULL)  # type: ignore[arg-type]
        faulthandler.enable(writer)
        if not config.pluginmanager.has_plugin("faulthandler"):  # That one disables it by itself.
            config.add_cleanup(faulthandler.disable)


def note_the_exit(hard_exit: HardExit, receipt: Path) -> None:
    """Add ``exiting`` to a receipt as Python shuts down, and ``exited`` if all goes well."""
    if os.name == "posix":
        _closed[:] = [(hard_exit, receipt)]
        _register()


@cache
def _register() -> None:
    call_as_shutdown_begins(_begin_exit)


def _begin_exit() -> None:
    ((hard_exit, receipt),) = _closed
    if os.getpid() != hard_exit.pid:
        return
    with suppress(OSError, ImportError):
        _leave_to_exit(receipt, Activity("exited"))
        append_to(receipt, Activity("exiting"))
        os._exit = hard_exit.function


def _leave_to_exit(receipt: Path, activity: Activity) -> Callable[[], None]:
    """Put a line into a buffer of C's, and return a function that takes it back.

    ``exit`` writes such buffers out as its very last step, after Python and the destructors of
    every library have run. A crash or a kill loses them.
    """
    import ctypes

    libc, descriptor = ctypes.CDLL(None), os.open(receipt, os.O_WRONLY | os.O_APPEND)
    libc.fdopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(libc.fdopen(descriptor, b"a"))
    libc.fputs(line_of(activity).encode(), file)

    def take_back() -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        libc.fclose(file)

    return take_back
