"""Add each group's code coverage to the verdict, and apply its threshold."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_gpushard.code_coverage.archive import Archive, has_archive, read_archive
from pytest_gpushard.code_coverage.combining import Folders, combine
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.merge.verdict import GroupVerdict, Problem, Status, Verdict
from pytest_gpushard.model import Receipt

_RUN_AGAIN = "Bring every file in .gpushard/runs to the merge, or run the shard again with --cov."


def with_coverage(verdict: Verdict, root: Path, state_dir: Path, warn: Warn) -> Verdict:
    """Combine the coverage of each group that measured it, and write its reports."""
    measured = sum(bool(_thresholds(group)) for group in verdict.groups)
    groups, names = [], set()
    for number, group in enumerate(verdict.groups, 1):
        name = re.sub(r"\W+", "-", group.group.describe()).strip("-")[:80]
        if name in names:
            name += f"-{number}"
        names.add(name)
        # Several groups would overwrite each other's reports.
        reports = Path(f"coverage-{name}") if measured > 1 else Path()
        groups.append(_judged(group, Folders(root, state_dir / "coverage" / name, reports), warn))
    return replace(verdict, groups=groups)


def _thresholds(group: GroupVerdict) -> list[float]:
    return [s.header.min_coverage for s in group.shards if s.header.min_coverage is not None]


def _judged(group: GroupVerdict, folders: Folders, warn: Warn) -> GroupVerdict:
    if not _thresholds(group):
        return group
    if group.status and not group.is_complete:
        return group.with_unproved("the coverage, since the run is incomplete.")
    required = max(_thresholds(group))
    if required and group.unaffected:
        group = group.with_unproved(
            f"the {required:g}% of coverage, since only affected tests ran."
        )
        required = 0
    try:
        archives = list(_archives(group))
        total = combine(archives, required, folders, warn)
    except GpushardError as error:
        if not required:
            return group.with_unproved(f"the coverage, since {error}")
        message = f"{required:g}% of coverage is required, and the total is unknown."
        return group.with_problems(Problem("unknown-coverage", message, f"The cause: {error}"))
    group = replace(group, coverage=total)
    if partial := [each.note for each in archives if not each.note.is_whole]:
        doubt = "a worker died with its coverage data"
        # Lost data can only lower a total over all files. It can lift one over the imported ones.
        if required and not all(note.lists_unused_files for note in partial):
            fix = "Run its shard again, or name what to measure, as in --cov=PACKAGE."
            message = f"{doubt}, so the total may leave out files."
            return group.with_problems(Problem("unknown-coverage", message, fix))
        group = group.with_unproved(f"the exact coverage, since {doubt}.")
    if total.is_enough:
        return group
    message = f"the coverage of {total.shown}% is less than the required {required:g}%."
    fix = "Add tests, or lower the threshold."
    return group.with_problems(Problem("low-coverage", message, fix, status=Status.FAILED))


def _archives(group: GroupVerdict) -> Iterator[Archive]:
    for receipt in _receipts_that_count(group):
        try:
            yield read_archive(receipt)
        except GpushardError as error:
            raise GpushardError(f"{error} {_RUN_AGAIN}") from None


def _receipts_that_count(group: GroupVerdict) -> Iterator[Receipt]:
    """Yield the earlier receipts from which a verdict is reused, and then the latest ones."""
    yield from (holder for shard in group.shards for holder, _ in shard.counted[:-1])
    for shard in group.shards:
        # The other shards of a queue make up for one that died before its first verdict.
        if not shard.header.queued or shard.attempts or has_archive(shard.receipt):
            yield shard.receipt
