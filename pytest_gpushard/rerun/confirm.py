"""Replay a failed process in a new pytest, to see whether its failures were due to their order."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.keys import function_of
from pytest_gpushard.model import CONFIRMING, Receipt
from pytest_gpushard.receipts.command_line import with_options
from pytest_gpushard.receipts.format import receipts_at_hand
from pytest_gpushard.receipts.reuse import Suspect, order_suspects
from pytest_gpushard.support.signals import interrupted_by_sigterm
from pytest_gpushard.support.text import plural

_LOG_BYTES = 3000


class Command(NamedTuple):
    """How the run that asks for the replay was started."""

    arguments: Sequence[str]
    environ: Mapping[str, str]
    cwd: Path
    has_xdist: bool
    outputs_in: Callable[[Path], list[str]]
    """Returns the options that send the replay's own files to a folder."""


class Finding(NamedTuple):
    """What a replay showed of one test."""

    key: str
    doubt: str = ""
    """Why its pass does not count. It is empty if the test passed after the same tests."""
    details: str = ""


def confirm(suspects: Sequence[Suspect], command: Command) -> Iterator[Finding]:
    """Replay the one process in which these tests failed, as far as the last of them."""
    cases = [case for suspect in suspects for case in _cases_of(suspect)]
    until = max(cases, key=suspects[0].process.index)
    receipts, log = _replay(suspects[0], until, command)
    finals = {each.key: each for receipt in receipts for each in receipt.attempts if each.final}
    still_suspect = order_suspects([suspects[0].receipt, *receipts])
    for suspect in suspects:
        key, before = suspect.attempt.key, plural(suspect.place, "other test")
        ended = (finals[case] for case in _cases_of(suspect) if case in finals)
        if failed := next((each for each in ended if each.fails_the_job), None):
            yield Finding(key, f"fails again after {before}: {failed.message}", failed.details)
        elif key not in finals or not finals[key].passed or key in still_suspect:
            yield Finding(key, f"did not pass in a replay, after {before}", log)
        else:
            yield Finding(key)


def _cases_of(suspect: Suspect) -> list[str]:
    """Return the ids that may stand for the test in a new process, as ``case0`` for any value."""
    key = suspect.attempt.key
    if not suspect.attempt.values:
        return [key]
    return [each for each in suspect.process if function_of(each) == function_of(key)]


def _replay(suspect: Suspect, until: str, command: Command) -> tuple[list[Receipt], str]:
    """Return the replay's receipt, if it wrote one, and the end of its output."""
    receipt, worker = suspect.receipt, suspect.attempt.worker
    environ = dict(command.environ)
    for each in receipt.workers:
        if each.name == worker and each.hash_seed is not None:
            environ["PYTHONHASHSEED"] = str(each.hash_seed)
    # Neither `pytest` nor `python -m pytest` need be how this run found its modules.
    program = f"import sys; sys.path[:] = {sys.path!a}; import pytest; sys.exit(pytest.main())"
    with tempfile.TemporaryDirectory(prefix="gpushard-replay-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        environ[CONFIRMING] = str(folder / "runs")
        own = [
            f"--gpushard-replay={os.path.abspath(receipt.source)}",
            f"--gpushard-replay-until={until}",
            *("--maxfail=0", "--gpushard-store=off"),
            *command.outputs_in(folder),
        ]
        if worker:
            own.append(f"--gpushard-replay-worker={worker}")
        if command.has_xdist:  # A worker's hang is ended by the timeout, as it was then.
            own.append("-n1" if worker else "-n0")
        with (folder / "log").open("wb") as log, interrupted_by_sigterm():
            subprocess.run(
                [sys.executable, "-c", program, *with_options(command.arguments, own)],
                cwd=command.cwd,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        output = (folder / "log").read_bytes()[-_LOG_BYTES:].decode(errors="replace")
        return receipts_at_hand(folder / "runs", lambda header: True), output
