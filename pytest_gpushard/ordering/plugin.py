"""Run the suspect files first: ``--gpushard-order=failures-first``."""

import os

from pytest_gpushard.ordering import Suspects, recently_failed_files
from pytest_gpushard.ordering.changes import find_changes
from pytest_gpushard.runner.api import Feature, Run, SharedKey
from pytest_gpushard.work import Manifest

_SUSPECTS = SharedKey[Suspects]("suspects")


def in_main_process(run: Run) -> list[Feature]:
    """Read the failures and the changes once, so that all workers agree."""
    table = run.timings.table
    suspects = run.shared[_SUSPECTS] = Suspects.of(
        recently_failed_files(run.settings, run.warn),
        find_changes(run.config.rootpath, os.environ, table, run.warn),
        table,
    )

    def announce(manifest: Manifest) -> None:
        # A run of one file has no order to speak of.
        if run.shows_details or (manifest.priorities and len(manifest.files) > 1):
            run.add_to_header(suspects.describe(manifest.priorities))

    run.events.collected.listen(announce)
    return []


def where_tests_run(run: Run) -> list[Feature]:
    """Give the runner the files' scores."""
    run.seams.priorities.append(run.shared[_SUSPECTS].score)
    return []
