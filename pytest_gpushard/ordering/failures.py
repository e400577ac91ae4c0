"""Find the test files that failed recently."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.history import open_history
from pytest_gpushard.history.schema import pack_text, unpack_text
from pytest_gpushard.keys import split_key
from pytest_gpushard.receipts import read_receipt
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.ci_env import ci_run, detect_origin
from pytest_gpushard.support.files import MAX_BYTES, read_bytes
from pytest_gpushard.timings import moved_files

_RECENT_SECONDS = 7 * 24 * 3600
_MAX_RECEIPTS = 20
"""Receipts pile up in a checkout, and a large one is slow to read."""


def recently_failed_files(settings: Settings, warn: Warn) -> set[str]:
    """Return the files with a test that failed a job of this config and mode in the last week.

    Failures of this CI run do not count. If a re-run started with them, a test that an earlier one
    breaks would pass.

    A source that cannot be read is left out, since the order is never worth failing a run.
    """
    since = walltime.now() - _RECENT_SECONDS
    keys = set(_in_receipts(settings, since))
    for name, source in (("history", _in_history), ("store", _in_store)):
        try:
            keys.update(source(settings, since))
        except (GpushardError, OSError) as error:
            warn(f"failures-first does without the {name}: {error}")
    files = {split_key(key)[0] for key in keys}
    return files | set(moved_files(settings, files).values())


def _in_store(settings: Settings, since: float) -> list[str]:
    """Return the files that failed on this branch or on the default one. Others are unrelated."""
    if not settings.store:
        return []
    from pytest_gpushard.store.access import open_store

    branch = detect_origin(settings.root, os.environ).branch
    with open_store(settings) as store:
        return [
            file
            for run in store.index.runs
            if (run.config, run.mode) == (settings.config, settings.mode) and run.started >= since
            if (run.is_default_branch or run.branch == branch) and not _is_this_run(run.run)
            for file in run.failed_files
        ]


def _in_history(settings: Settings, since: float) -> list[str]:
    if not settings.history_path.is_file():
        return []
    with open_history(settings.history_path) as history:
        rows = history.database.execute(
            "SELECT key FROM tests WHERE id IN ("
            "SELECT test FROM attempts INDEXED BY failures "
            "WHERE outcome >= 4 AND final AND NOT victim AND NOT listed AND receipt IN ("
            "SELECT id FROM receipts WHERE config = ? AND mode = ? AND started >= ? "
            "AND (run = '' OR run != ?)))",
            [pack_text(settings.config), settings.mode, since, pack_text(ci_run(os.environ))],
        )
        return [unpack_text(key) for (key,) in rows]


def _in_receipts(settings: Settings, since: float) -> Iterator[str]:
    for path in _newest_receipts(settings.runs_dir):
        # A merge reports damaged receipts. Here they only cost a hint.
        with suppress(GpushardError, OSError):
            data = read_bytes(path, MAX_BYTES)
            if b'"failed"' not in data and b'"error"' not in data:
                continue  # This is much quicker than parsing the receipt.
            receipt = read_receipt(path, lambda _: None)
            header, group = receipt.header, receipt.header.group
            is_alike = (group.config, group.mode) == (settings.config, settings.mode)
            if is_alike and header.started >= since and not _is_this_run(header.origin.run):
                yield from (a.key for a in receipt.attempts if a.fails_the_job and not a.is_victim)


def _is_this_run(run: str) -> bool:
    return bool(run) and run == ci_run(os.environ)


def _newest_receipts(folder: Path) -> list[Path]:
    written = {}
    for path in folder.glob("*.jsonl"):
        with suppress(OSError):  # Another run may delete its placeholder at any moment.
            written[path] = path.stat().st_mtime
    return sorted(written, key=written.__getitem__)[-_MAX_RECEIPTS:]
