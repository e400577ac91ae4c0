"""Run a test that killed its GPU context once more, alone, to name the faulting kernel.

That happens once the receipt is closed. So it cannot change the verdict, and the suite has given up
its locks, ports and GPU memory. Its finding is appended to the receipt.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import core_dump
from pytest_gpushard.gpu.health import dead_context_in
from pytest_gpushard.keys import function_of, split_key
from pytest_gpushard.model import Attempt, KernelFault, Receipt
from pytest_gpushard.receipts import ReceiptWriter, read_receipt
from pytest_gpushard.receipts.command_line import own_outputs, with_options
from pytest_gpushard.receipts.format import append_to
from pytest_gpushard.runner.api import Run
from pytest_gpushard.runner.core.faults import EXIT_SECONDS
from pytest_gpushard.runner.process import WorkerProcess
from pytest_gpushard.support.signals import interrupted_by_sigterm
from pytest_gpushard.support.text import duration, one_line, plural

MOST_TESTS = 5
LEAST_SECONDS = 60.0
"""Each run has this long, beside a multiple of what the test and the start-up took before."""
TOTAL_SECONDS = 300.0
_MAX_NAME = 250
_LOG, _DUMP = "log", "dump"


def name_faulting_kernels(run: Run, path: Path) -> None:
    """Print the kernel of each culprit in a closed receipt, and add it there."""
    try:
        with interrupted_by_sigterm():  # So that a cancelled job leaves no dump.
            for fault in _faults(run, read_receipt(path, lambda _: None)):
                append_to(path, fault)
                _say(fault.describe())
    except (OSError, GpushardError, KeyboardInterrupt) as error:
        _say(f"the search for the faulting kernel has stopped. {error}")


def _culprits(receipt: Receipt) -> list[Attempt]:
    """Return the first attempt of each test function that failed with a dead context."""
    culprits: dict[str, Attempt] = {}
    for attempt in receipt.attempts:
        # A dead context often aborts its process, from the destructor of a tensor.
        has_aborted = attempt.cause == "crash" and dead_context_in(attempt.details)
        is_culprit = has_aborted or attempt.cause in ("poisoned", "suspected")
        if is_culprit and attempt.counts_against_its_test:
            culprits.setdefault(function_of(attempt.key), attempt)
    return list(culprits.values())


def _faults(run: Run, receipt: Receipt) -> Iterator[KernelFault]:
    culprits = _culprits(receipt)
    deadline = walltime.now() + TOTAL_SECONDS
    startup = receipt.plan.startup_seconds if receipt.plan else 0.0
    for done, attempt in enumerate(culprits):
        left = deadline - walltime.now()
        if done == MOST_TESTS or left <= 0:
            rest = plural(len(culprits) - done, "more test function")
            _say(f"{rest} left the GPU context dead. Run one alone to have its kernel named.")
            return
        _say(f"running {attempt.key} once more, alone, to name the faulting kernel")
        seconds = min(left, LEAST_SECONDS + 3 * (startup + attempt.elapsed))
        with tempfile.TemporaryDirectory(
            prefix="gpushard-fault-", ignore_cleanup_errors=True
        ) as folder:
            process = _start(run, receipt, attempt, Path(folder))
            fault = _follow(process, attempt.key, Path(folder), seconds)
        yield fault


def _start(run: Run, receipt: Receipt, attempt: Attempt, folder: Path) -> WorkerProcess:
    """Start the extra run, below a supervisor that can kill all its processes."""
    arguments = _arguments(run, _receipt_of_one(receipt, attempt, folder), folder)
    environ = {**run.environ, **core_dump.variables(folder / _DUMP)}
    seeds = (each.hash_seed for each in receipt.workers if each.name == attempt.worker)
    process = WorkerProcess(folder, next(seeds, None) or 0)
    statement = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; "
        f"import pytest; sys.exit(pytest.main({arguments!a}))"
    )
    with (folder / _LOG).open("ab") as log:
        process.spawn(
            [sys.executable, "-c", statement],
            environ,
            cwd=run.config.invocation_params.dir,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    return process


def _arguments(run: Run, receipt: Path, folder: Path) -> list[str]:
    """Return this run's arguments, changed to replay a receipt in one process."""
    config = run.config
    # CUDA prints to standard error, which pytest must not capture.
    own = [f"--gpushard-replay={receipt}", "--gpushard-store=off", "--capture=no"]
    own += own_outputs(config, folder)
    if config.pluginmanager.has_plugin("xdist"):
        own.append("-n0")
    return with_options(list(map(str, config.invocation_params.args)), own)


def _receipt_of_one(receipt: Receipt, attempt: Attempt, folder: Path) -> Path:
    """Write a receipt whose replay imports one file and runs one test."""
    file = split_key(attempt.key)[0]
    writer = ReceiptWriter(folder, receipt.header)
    writer.write_all([*(each for each in receipt.files if each.path == file), attempt])
    writer.close()
    return writer.path


def _follow(process: WorkerProcess, test: str, folder: Path, seconds: float) -> KernelFault:
    """Wait for the extra run to end, and return what it has shown."""
    deadline, name, has_ended = walltime.now() + seconds, "", False
    try:
        while not (name or has_ended) and (left := deadline - walltime.now()) > 0:
            has_ended = process.wait(min(left, 1.0))
            name = core_dump.faulting_kernel(folder / _LOG, folder / _DUMP)
        if name:  # The test goes on after a dump, and may fault again and again.
            process.wait(EXIT_SECONDS)
    finally:
        process.kill()
        process.wait_for_all(EXIT_SECONDS)
    if name:
        return KernelFault(test, name if len(name) <= _MAX_NAME else f"{name[:_MAX_NAME]}...")
    if (folder / _DUMP).exists():
        doubt = "it faulted again, but CUDA's core dump does not say where"
    elif not has_ended:
        doubt = f"it was stopped after {duration(seconds)}"
    elif process.status == 0:
        doubt = "it did not fault, so look for a race or at the tests before it"
    else:
        doubt = f"it {process.describe_exit()}, and CUDA's driver wrote no core dump"
    return KernelFault(test, doubt=doubt)


def _say(message: str) -> None:
    with suppress(OSError):
        print(one_line(f"gpushard: {message}"), flush=True)
