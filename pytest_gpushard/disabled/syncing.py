"""Replace a list with what the issues, or a published list, say today."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_gpushard.disabled.entries import Entry
from pytest_gpushard.disabled.formats import parse_list
from pytest_gpushard.disabled.issues import Tracker
from pytest_gpushard.disabled.native import write_list
from pytest_gpushard.errors import GpushardError, NewerVersionError, Warn
from pytest_gpushard.sources import read_text


@dataclass(frozen=True)
class Changes:
    """An entry whose issue or platforms changed is both removed and added."""

    added: list[Entry]
    removed: list[Entry]


def entries_from_issues(tracker: Tracker, warn: Warn) -> list[Entry]:
    entries = []
    for issue in tracker.open_issues():
        if issue.counts:
            entries += issue.entries(warn)
        else:
            warn(
                f"{issue.url} is ignored: its author is no owner, member or collaborator. "
                f"Label it {tracker.label} to make it count."
            )
    return entries


def replace_list(path: Path, entries: Sequence[Entry], *, force: bool) -> Changes:
    """Write ``entries`` to ``path``. Only ``force`` empties a list or replaces a broken one."""
    old = _entries_in(path, force)
    if old and not entries and not force:
        raise GpushardError(
            f"the list came back empty while {path} holds {len(old):,}, so that is left as it is. "
            "If no test is disabled any more, give --force."
        )
    write_list(path, list(entries))
    return Changes(added=_absent_from(old, entries), removed=_absent_from(entries, old))


def _entries_in(path: Path, force: bool) -> list[Entry]:
    if not path.is_file() or not path.stat().st_size:
        return []
    try:
        return parse_list(read_text(path), str(path), lambda message: None)
    except NewerVersionError:
        raise
    except GpushardError as error:
        if force:
            return []
        raise GpushardError(f"{error} Or give --force to replace it.") from None


def _absent_from(others: Iterable[Entry], entries: Iterable[Entry]) -> list[Entry]:
    def identity(entry: Entry) -> object:
        return entry.test, entry.issue, frozenset(entry.platforms), entry.action

    known = set(map(identity, others))
    absent = (entry for entry in entries if identity(entry) not in known)
    return sorted(absent, key=lambda entry: entry.test)
