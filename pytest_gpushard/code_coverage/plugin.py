"""Leave a shard's coverage beside its receipt, and its threshold to the merge."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_gpushard import compat
from pytest_gpushard.code_coverage.archive import Note, read_archive, write_archive
from pytest_gpushard.code_coverage.measuring import add_to_data_file, gather, scope_of
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import Manifest, Receipt
from pytest_gpushard.runner.api import Feature, Run


class ShardCoverage(Feature):
    """Saves what pytest-cov has measured. The only shard of a run also keeps its threshold."""

    def __init__(self, run: Run, pytest_cov: compat.PytestCov) -> None:
        self._run = run
        self._pytest_cov = pytest_cov
        self._scope = scope_of(pytest_cov.coverage, run.config.rootpath)
        self._receipt = ""
        self._at_hand: Sequence[Receipt] = ()
        self._resumed: list[Receipt] = []
        run.min_coverage = pytest_cov.threshold
        run.events.began.listen(self._note_beginning)
        run.events.collected.listen(self._note_resumed)
        if run.group.num_shards > 1:
            pytest_cov.drop_threshold()
            run.seams.lacks_coverage = self._lacks_coverage

    def _note_beginning(self, now: Receipt, at_hand: Sequence[Receipt]) -> None:
        self._receipt, self._at_hand = now.header.id, at_hand

    def _note_resumed(self, manifest: Manifest) -> None:
        self._resumed = [each for each in self._at_hand if each.header.id in manifest.plan.resumes]

    def _lacks_coverage(self, earlier: Receipt) -> str:
        try:
            note = read_archive(earlier).note
        except GpushardError as error:
            return f"--cov needs the earlier attempt's data, and {str(error).rstrip('.')}"
        if not note.is_whole:
            return "a worker of the earlier attempt died with its coverage data"
        if note.scope != self._scope:
            return "the earlier attempt measured coverage with other options"
        return ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Around pytest-cov's, which ends the measuring.
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        result = yield
        run = self._run
        for path in run.settings.runs_dir.glob(f"*-{self._receipt}.jsonl"):
            try:
                archive = gather(self._pytest_cov, self._receipt, self._scope, run.config.rootpath)
                write_archive(path, archive)
            except (GpushardError, OSError) as error:
                run.warn(f"`gpushard merge` will miss this shard's coverage: {error}")
            else:
                self._add_reused(archive.note)
        return result

    def _add_reused(self, note: Note) -> None:
        """Leave the data file as a run of all the shard's tests would."""
        from coverage import CoverageException

        if not self._resumed:
            return
        try:
            earlier = list(map(read_archive, self._resumed))
            add_to_data_file(self._pytest_cov, note, earlier, self._run.config.rootpath)
        except (GpushardError, CoverageException, OSError, ValueError) as error:
            self._run.warn(f"coverage.py's data file lacks the reused tests: {error}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._run.min_coverage and self._run.group.num_shards > 1:
            terminalreporter.write_line(
                "gpushard: this shard measures only a part of the coverage. `gpushard merge` "
                f"requires {self._run.min_coverage:g}% of all shards together."
            )
