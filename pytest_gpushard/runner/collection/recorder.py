"""Record every file and test that collection meets, for the receipt."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_gpushard.keys import function_of
from pytest_gpushard.model import FileRecord, FileStatus
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.runner.failures import failure_text, skip_reason
from pytest_gpushard.work import CollectedTest


class _File:
    """What is known so far of one test file."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.status: FileStatus = "collected"
        self.is_foreign = False
        self.message = ""
        self.others: list[str] = []
        self.left_out: list[str] = []
        self.reused: list[str] = []
        self.unaffected: list[str] = []
        self.uncut: set[str] = set()
        self.values: dict[str, tuple[str, ...]] = {}
        self.groups: defaultdict[str, list[str]] = defaultdict(list)

    def record(self, path: str, owned: Sequence[str], alone: Sequence[str]) -> FileRecord:
        """Return the file's record, given the names of the tests that this shard owns."""
        # A group can bring tests of a foreign file to this shard.
        if self.is_foreign and not (owned or self.left_out) and self.status != "error":
            return FileRecord(path, "foreign")
        return FileRecord(
            path,
            self.status,
            owned=tuple(owned),
            others=tuple(self.others),
            alone=tuple(alone),
            uncut=tuple(sorted(self.uncut)),
            message=self.message,
            left_out=tuple(dict.fromkeys(self.left_out)),
            values=self.values,
            groups={group: tuple(names) for group, names in self.groups.items()},
            reused=tuple(self.reused),
            unaffected=tuple(self.unaffected),
        )


class CollectionRecorder(Feature):
    """Gathers a ``FileRecord`` for each file: its status and its tests."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._files: defaultdict[str, _File] = defaultdict(_File)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.passed and isinstance(collector, pytest.Directory | pytest.Session):
            return report
        file = self._file(collector.path)
        file.path = collector.path
        if report.failed:
            file.status, file.message = "error", failure_text(report)
        elif report.skipped and file.status != "error":
            file.status, file.message = "skipped", skip_reason(report)
        return report

    @property
    def imported_paths(self) -> list[Path]:
        """The test files that this process has imported."""
        return [file.path for file in self._files.values() if file.path]

    @property
    def uncut(self) -> dict[str, set[str]]:
        """By file, the functions and scopes that stay on one shard."""
        return {path: file.uncut for path, file in self._files.items() if file.uncut}

    def note_uncut(self, file: str, scope: str) -> None:
        """Note a function, class or file that must stay on one shard."""
        self._files[file].uncut.add(scope)

    def note_left_out(self, items: Iterable[pytest.Item]) -> None:
        """Note tests that a partial selection, such as ``--lf``, has dropped."""
        for file, name in map(self._run.locate, items):
            self._files[file].left_out.append(name)

    def note_reused(self, items: Iterable[pytest.Item]) -> None:
        """Note tests of this shard whose results lie in earlier receipts."""
        for file, name in map(self._run.locate, items):
            self._files[file].reused.append(name)

    def note_unaffected(self, items: Iterable[pytest.Item]) -> None:
        """Note tests that no shard runs, since no change affects them."""
        for file, name in map(self._run.locate, items):
            self._files[file].unaffected.append(name)

    def note_values(self, item: pytest.Item, digests: tuple[str, ...]) -> None:
        """Note the digests of a test's parameter values."""
        file, name = self._run.locate(item)
        self._files[file].values[name] = digests

    def note_groups(self, groups: Mapping[pytest.Item, Sequence[str]]) -> None:
        """Note the groups of tests that must run in one process."""
        for item, names in groups.items():
            file, name = self._run.locate(item)
            for group in names:
                self._files[file].groups[group].append(name)

    def note_foreign(self, path: Path) -> None:
        """Note a file whose tests the plan gives to other shards."""
        self._file(path).is_foreign = True

    def note_others(self, items: Iterable[pytest.Item]) -> None:
        """Note collected tests that other shards own."""
        for file, name in map(self._run.locate, items):
            self._files[file].others.append(name)

    def describe(self, items: Iterable[pytest.Item]) -> list[CollectedTest]:
        """Return the items as the plain values that the planner takes."""
        locate, phases, uncut = self._run.locate, self._run.rules.phases, self.uncut
        tests = []
        for item in items:
            file, name = locate(item)
            is_alone = item in phases if phases else False
            is_uncut = file in uncut and function_of(name) in uncut[file]
            tests.append(CollectedTest(file, name, is_alone, is_uncut))
        return tests

    def records(self, tests: Iterable[CollectedTest]) -> list[FileRecord]:
        """Return the receipt's record of each file. ``tests`` are those that this shard owns."""
        owned: defaultdict[str, list[str]] = defaultdict(list)
        alone: defaultdict[str, list[str]] = defaultdict(list)
        for test in tests:
            owned[test.file].append(test.name)
            if test.alone:
                alone[test.file].append(test.name)
        # A plugin can make up tests in a file that no collector has met.
        files = self._files | {path: _File() for path in owned if path not in self._files}
        return [file.record(path, owned[path], alone[path]) for path, file in files.items()]

    def _file(self, path: Path) -> _File:
        return self._files[self._run.file_keys.key(path)]


class SetWatcher(Feature):
    """Notices functions that are parametrized over a set, whose order differs in each process."""

    def __init__(self, run: Run, recorder: CollectionRecorder) -> None:
        self._run = run
        self._recorder = recorder

    @pytest.hookimpl(tryfirst=True)  # Before every hook that may call parametrize.
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Watch the call itself, since a marker or another hook may make it."""
        parametrize, definition = metafunc.parametrize, metafunc.definition

        def watching(argnames: Any, argvalues: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(argvalues, set | frozenset):
                self._recorder.note_uncut(*self._run.locate(definition))
            parametrize(argnames, argvalues, *args, **kwargs)

        metafunc.parametrize = watching  # type: ignore[method-assign]
