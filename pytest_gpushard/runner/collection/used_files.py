"""Record the files and variables that the suite has read, with a digest of each file.

They decide whether a later attempt may reuse this run's results, and let the merge recognise
receipts of older code, also where git cannot.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from os import stat  # A fixture that spans tests may have mocked os.stat.
from pathlib import Path

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.model import Reads
from pytest_gpushard.receipts.inputs import file_digests, package_folders
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.runner.reads import module_files, watch_reads
from pytest_gpushard.support.files import content_digest


class UsedFiles(Feature):
    """Announces new reads after collection, after each test, and at the end of the session."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._watcher = watch_reads(run.config)
        self._noted: set[str] = set()
        self._variables: set[str] = set()
        self._installed = package_folders()
        self._paths = self._modules = 0
        # First, so that no receipt holds a result without what it depends on.
        run.events.attempted.listeners.insert(0, self._note_if_changed)

    def note(self, test_files: Iterable[Path]) -> None:
        """Announce the test files, and all that was read as they were imported."""
        self._watcher.variables.update(self._watcher.take_job_variables())
        self._announce(test_files)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        # What a test read before it was interrupted bears on no result.
        if exitstatus != pytest.ExitCode.INTERRUPTED:
            self._announce()

    def _announce(self, test_files: Iterable[Path] = ()) -> None:
        watcher, root = self._watcher, self._run.config.rootpath
        code, others = self._new_modules()
        others += islice(list(watcher.paths), self._paths, None)
        self._paths = len(watcher.paths)
        sources = {
            self._run.file_keys.key(Path(path)): digest
            for path in self._unnoted([*map(str, test_files), *code])
            if (digest := content_digest(Path(path)))
        }
        files = file_digests(root, (_relative(path, root) for path in self._unnoted(others)))
        variables = watcher.variables - self._variables
        self._variables |= variables
        if sources or files or variables:
            self._run.events.read(Reads(sources, files, tuple(sorted(variables))))

    def _note_if_changed(self, attempt: object) -> None:
        now = len(sys.modules), len(self._watcher.paths), len(self._watcher.variables)
        if now != (self._modules, self._paths, len(self._variables)):
            self._announce()

    def _new_modules(self) -> tuple[list[str], list[str]]:
        """Return the project's source files, and other modules that no package has installed."""
        if len(sys.modules) == self._modules:
            return [], []
        self._modules = len(sys.modules)
        code = [str(self._run.config.inipath)]
        others: list[str] = []
        root = os.path.join(self._run.config.rootpath, "")
        for name, file in module_files():
            if file in self._noted:
                continue
            if self._watcher.is_in_project(file):
                (code if file.startswith(root) and file.endswith(".py") else others).append(file)
            elif file.startswith(self._installed) or not _is_found_as(name, file):
                self._noted.add(file)
            else:
                others.append(file)
        return code, others

    def _unnoted(self, paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            if path not in self._noted:
                self._noted.add(path)
                if not self._is_generated(path):
                    yield path

    def _is_generated(self, path: str) -> bool:
        """Return whether this run wrote the file, which may then differ in each shard."""
        try:
            written = stat(path).st_ctime  # Unlike the mtime, a copy does not keep it.
        except (OSError, ValueError):
            return False
        return self._run.started <= written <= walltime.now() + 1 and not path.endswith(os.sep)


def _relative(path: str, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix() + "/" * path.endswith(os.sep)


def _is_found_as(name: str, file: str) -> bool:
    """Return whether a module lies where its name says, unlike the code in a compiler's cache."""
    return (
        file.removesuffix(".py")
        .removesuffix(f"{os.sep}__init__")
        .endswith(name.replace(".", os.sep))
    )
