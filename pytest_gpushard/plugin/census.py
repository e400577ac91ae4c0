"""Note every file and test that collection meets, for the receipt."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from pytest_gpushard import clock
from pytest_gpushard.keys import function_of
from pytest_gpushard.model import FileRecord, FileStatus
from pytest_gpushard.planning import CollectedTest
from pytest_gpushard.workers.failures import failure_text, skip_reason
from pytest_gpushard.workers.run import Run


@dataclass
class _File:
    status: FileStatus = "collected"
    seconds: float = 0.0
    message: str = ""
    others: list[str] = field(default_factory=list)
    uncut: set[str] = field(default_factory=set)


class Census:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._files: defaultdict[str, _File] = defaultdict(_File)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        started = clock.now()
        report = yield
        if report.passed and isinstance(collector, pytest.Directory | pytest.Session):
            return report
        file = self._file(collector.path)
        file.seconds += clock.now() - started
        if report.failed:
            file.status, file.message = "error", failure_text(report)
        elif report.skipped and file.status != "error":
            file.status, file.message = "skipped", skip_reason(report)
        return report

    def note_uncut(self, definition: pytest.Item) -> None:
        file, function = self._run.locate(definition)
        self._files[file].uncut.add(function)

    def note_foreign(self, path: Path) -> None:
        self._file(path).status = "foreign"

    def note_others(self, items: Iterable[pytest.Item]) -> None:
        for file, name in map(self._run.locate, items):
            self._files[file].others.append(name)

    def describe(self, item: pytest.Item) -> CollectedTest:
        file, name = self._run.locate(item)
        uncut, phases = self._files[file].uncut, self._run.phases
        is_uncut = bool(uncut) and function_of(name) in uncut
        return CollectedTest(file, name, bool(phases) and item in phases, is_uncut)

    def records(self, owned: Iterable[CollectedTest]) -> list[FileRecord]:
        by_file = defaultdict(list)
        for test in owned:
            by_file[test.file].append(test)
        return [
            FileRecord(
                path,
                file.status,
                owned=tuple(test.name for test in by_file[path]),
                others=tuple(file.others),
                import_seconds=round(file.seconds, 4),
                alone=tuple(test.name for test in by_file[path] if test.alone),
                uncut=tuple(sorted(file.uncut)),
                message=file.message,
            )
            for path, file in self._files.items()
        ]

    def _file(self, path: Path) -> _File:
        return self._files[self._run.file_keys.key(path)]
