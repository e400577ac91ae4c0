"""Run the suspect files first: ``--gpushard-order=failures-first``."""

import os

from pytest_gpushard.ordering.changes import find_changes
from pytest_gpushard.ordering.suspects import Suspects, recently_failed_files
from pytest_gpushard.runner.api import Run, SharedKey

_SUSPECTS = SharedKey[Suspects]("suspects")


def find_suspects(run: Run) -> None:
    """Read the failures and the changes once, in the main process, so that all workers agree."""
    table = run.timings.table
    suspects = run.shared[_SUSPECTS] = Suspects.of(
        recently_failed_files(run.settings, run.warn),
        find_changes(run.config.rootpath, os.environ, table, run.warn),
        table,
    )
    run.events.collected.listen(
        lambda manifest: run.add_to_header(suspects.describe(manifest.priorities))
    )


def put_suspects_first(run: Run) -> None:
    """Give the runner the files' scores, in a process that collects tests."""
    run.seams.priorities.append(run.shared[_SUSPECTS].score)
