"""Leave a shard's coverage beside its receipt, and its threshold to the merge."""

import json
import os
import sqlite3
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpushard.code_coverage.archive import (
    INSTALLED,
    Archive,
    Note,
    add_archive,
    read_archive,
    write_archive,
)
from pytest_gpushard.code_coverage.combining import DESTINATION_OPTIONS, REPORT_OPTIONS
from pytest_gpushard.compat.coverage import PytestCov
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import Receipt
from pytest_gpushard.receipts.inputs import digest_of
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.support.files import content_digest
from pytest_gpushard.support.paths import PACKAGE_FOLDERS
from pytest_gpushard.support.secrets import Secrets
from pytest_gpushard.work import Manifest

if TYPE_CHECKING:
    from coverage import Coverage, CoverageData


_SOURCE_OPTIONS = ("run:source", "run:source_pkgs", "run:source_dirs")
_SCOPE_OPTIONS = (*_SOURCE_OPTIONS, "run:branch", "run:include", "run:omit")


def in_main_process(run: Run) -> Iterator[Feature]:
    """Take the threshold over from pytest-cov, if this run is a shard or a selection."""
    is_partial = (run.settings.shard or run.omits_tests) and not run.settings.replay
    if run.runs_tests and is_partial and (pytest_cov := PytestCov.of(run.config)):
        yield ShardCoverage(run, pytest_cov)


class ShardCoverage(Feature):
    """Saves what pytest-cov has measured. The only shard of a run also keeps its threshold."""

    def __init__(self, run: Run, pytest_cov: PytestCov) -> None:
        self._run = run
        self._pytest_cov = pytest_cov
        self._scope = _scope_of(pytest_cov.coverage, run.config.rootpath)
        self._receipt = ""
        self._at_hand: Sequence[Receipt] = ()
        self._resumed: list[Receipt] = []
        run.min_coverage = pytest_cov.threshold
        run.events.began.listen(self._note_beginning)
        run.events.collected.listen(self._note_resumed)
        if run.group.num_shards > 1:
            pytest_cov.drop_threshold()
            run.seams.lacks_coverage = self._lacks_coverage
        run.events.collected.listen(self._excuse_a_selection)

    def _note_beginning(self, now: Receipt, at_hand: Sequence[Receipt]) -> None:
        self._receipt, self._at_hand = now.header.id, at_hand

    def _excuse_a_selection(self, manifest: Manifest) -> None:
        if manifest.unaffected and self._run.min_coverage:
            self._pytest_cov.drop_threshold()
            self._run.add_to_header("the threshold for coverage does not apply to a selection.")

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
            _add_to_data_file(self._pytest_cov, note, earlier, self._run.config.rootpath)
        except (GpushardError, CoverageException, OSError, ValueError) as error:
            self._run.warn(f"coverage.py's data file lacks the reused tests: {error}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._run.min_coverage and self._run.group.num_shards > 1:
            terminalreporter.write_line(
                "gpushard: this shard measures only a part of the coverage. `gpushard merge` "
                f"requires {self._run.min_coverage:g}% of all shards together."
            )


def _scope_of(cov: "Coverage", root: Path) -> str:
    """Return a digest of the options that decide what is measured, alike on every machine."""
    return digest_of([json.dumps(_options(cov, _SCOPE_OPTIONS)).replace(str(root), "")])


def gather(pytest_cov: PytestCov, receipt: str, scope: str, root: Path) -> Archive:
    """Return the archive of a run whose measuring has ended."""
    cov, cwd = pytest_cov.coverage, pytest_cov.folder
    data = cov.get_data()
    names, reported, sources = {}, {}, {}
    secrets = Secrets(os.environ)
    root, folders = root.resolve(), [Path(each).resolve() for each in sys.path]
    for measured in sorted(data.measured_files()):
        path = cwd / measured  # With relative_files, it is relative.
        name = names[measured] = _name_of(path, root, folders)
        source = _source_of(path, is_python=not data.file_tracer(measured))
        if source is None or not pytest_cov.reports_on(path):
            continue
        reported[name] = content_digest(path)
        if secrets.mask(text := source.decode(errors="replace")) == text:
            sources[name] = source
    options = _options(cov, REPORT_OPTIONS)
    options["report:precision"] = pytest_cov.precision
    options["run:source"] = [_from(cwd, each) for each in options["run:source"] or ()]
    note = Note(
        receipt=receipt,
        scope=scope,
        names=names,
        reported=reported,
        options=json.dumps(options),
        reports=_destinations(cov, pytest_cov.reports, cwd),
        is_whole=not pytest_cov.lost_a_worker,
        lists_unused_files=any(_options(cov, _SOURCE_OPTIONS).values()),
    )
    return Archive(note, _content_of(data, secrets) if names else b"", sources)


def _add_to_data_file(
    pytest_cov: PytestCov, own: Note, earlier: Iterable[Archive], root: Path
) -> None:
    """Add what earlier attempts measured to ``.coverage``, which a later command may append to."""
    from coverage import CoverageData

    local = CoverageData(
        str(pytest_cov.folder / str(pytest_cov.coverage.get_option("run:data_file")))
    )
    local.read()
    places = {name: path for path, name in own.names.items()}
    for archive in earlier:
        add_archive(local, archive, lambda name: places.get(name, root / name))


def _options(cov: "Coverage", names: tuple[str, ...]) -> dict[str, Any]:
    from coverage import CoverageException

    options = {}
    for name in names:
        with suppress(CoverageException):  # An older coverage.py lacks it.
            options[name] = cov.get_option(name)
    return options


def _name_of(path: Path, root: Path, folders: Iterable[Path]) -> str:
    """Name a file from the rootdir, or else as it is imported from one of the folders."""
    home = max(
        (f for f in folders if path.is_relative_to(f)), key=lambda f: len(f.parts), default=None
    )
    # A virtual environment may lie inside the checkout.
    is_installed = home is not None and home.name in PACKAGE_FOLDERS
    if path.is_relative_to(root) and not is_installed:
        return path.relative_to(root).as_posix()
    if home is not None and is_installed:
        return INSTALLED + path.relative_to(home).as_posix()
    steps = Path(os.path.relpath(path, root)).parts
    return "/".join("__parent__" if step == ".." else step for step in steps)


def _source_of(path: Path, *, is_python: bool) -> bytes | None:
    """Return a file's content, or None if it is gone or invalid. pytest-cov leaves those out."""
    try:
        source = path.read_bytes()
        if is_python:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(source, path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return None
    return source


def _content_of(data: "CoverageData", secrets: Secrets) -> bytes:
    """Return the data as a file, with masked test ids. With ``[paths]``, it is only in memory."""
    from coverage import CoverageData

    with TemporaryDirectory() as folder:
        path = Path(folder, "data")
        CoverageData(str(path)).update(data)
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            for id, context in database.execute("SELECT id, context FROM context").fetchall():
                if (name := secrets.mask_id(context)) != context:
                    # The number keeps two contexts apart that get the same mask.
                    rename = "UPDATE context SET context = ? WHERE id = ?"
                    database.execute(rename, [f"{name} #{id}", id])
            database.execute("VACUUM")  # This removes the old names from the file.
        return path.read_bytes()


def _destinations(cov: "Coverage", asked: Mapping[str, str | None], cwd: Path) -> dict[str, str]:
    destinations = {}
    for kind, given in asked.items():
        if not given and kind in DESTINATION_OPTIONS:
            given = str(cov.get_option(DESTINATION_OPTIONS[kind]))
        if kind:
            destinations[kind] = _from(cwd, given or "")
    return destinations


def _from(folder: Path, path: str) -> str:
    """Return a path relative to a folder, if it lies inside."""
    return str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else path
