"""Keep old or unrelated receipts from deciding a merge.

An old receipt must not hide a newer run that stopped early, or code that was edited since. A small
local run, such as one of ``-k name``, must not fail the merge of the full runs around it.

A start note is the receipt that a run writes as it begins, and that its real receipt replaces.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from pytest_gpushard.keys import join_key
from pytest_gpushard.merge.verify.problems import Problem
from pytest_gpushard.model import Group, Header, Receipt


def failed_starts(
    notes: Sequence[Receipt], group: Group, receipts: Sequence[Receipt]
) -> Iterator[Problem]:
    """Yield a problem for each shard of a group whose latest run left only a start note."""
    unanswered = {}
    for note in (each for each in notes if _may_be_of(each, group)):
        shard = note.header.shard
        finished = [
            each.header
            for each in receipts
            if each.header.shard == shard and _may_be_of(note, each.header.group)
        ]
        if finished and not any(_replaces(note.header, each) for each in finished):
            unanswered[shard] = note
    for shard, note in sorted(unanswered.items()):
        message = (
            f"another run of shard {shard} stopped before collection: at a usage error, or in a "
            "conftest. The shard's other receipts do not replace that run."
        )
        fix = f"Read its log, then run shard {shard} again. Or delete {note.source}."
        yield Problem("incomplete-shard", message, fix, (shard,))


def unaccompanied_start_notes(
    notes: Sequence[Receipt], receipts: Sequence[Receipt]
) -> list[Receipt]:
    """Return the start notes of CI jobs whose whole group left nothing else."""
    groups = {each.header.group for each in receipts}
    return [
        note
        for note in notes
        if note.header.origin.run and not any(_may_be_of(note, group) for group in groups)
    ]


def _may_be_of(note: Receipt, group: Group) -> bool:
    """Return True if a start note may belong to ``group``. A note records only the settings."""
    known = note.header.group
    return (known.config, known.mode, known.num_shards, known.tags) == (
        group.config,
        group.mode,
        group.num_shards,
        group.tags[: len(known.tags)],
    )


def _replaces(note: Header, later: Header) -> bool:
    """Return True if ``later`` is a re-run of the run that left the start note."""
    if (later.origin.attempt, later.started) < (note.origin.attempt, note.started):
        return False
    if not note.origin.run or note.command == later.command:
        return True
    is_same_job_again = note.job == later.job and note.execution != later.execution
    return is_same_job_again or later.origin.attempt > note.origin.attempt


def since_last_edit(receipts: Sequence[Receipt], edits: Mapping[str, str]) -> list[Receipt]:
    """Leave out each receipt of older code if a newer run covers all of its files.

    ``edits`` maps a receipt's id to what has changed in the checkout since its run.
    """
    current = [e.header for e in receipts if e.header.id not in edits and not e.header.starting]

    def is_taken_over(old: Receipt) -> bool:
        return any(
            new.started > old.header.started
            and all(new.group.selection.covers(file.path) for file in old.files)
            for new in current
        )

    return [each for each in receipts if each.header.id not in edits or not is_taken_over(each)]


def outdated(receipts: Sequence[Receipt], edits: Mapping[str, str]) -> Iterator[Problem]:
    """Yield a problem if the checkout has changed since any of these receipts was written."""
    changed = (edits[each.header.id] for each in receipts if each.header.id in edits)
    if what := next(changed, ""):
        message = f"the receipts are older than this checkout: {what} has changed since."
        fix = (
            "Run the shards again, or delete their receipts. --run newest judges them as they are."
        )
        yield Problem("outdated", message, fix)


def without_strays(receipts: Sequence[Receipt]) -> list[Receipt]:
    """Leave out local runs that add nothing to the others. ``receipts`` come oldest first.

    There are two kinds: an earlier, mistyped selection that found no test, and a run of a few
    chosen tests that a wider run also has. Such a run stays if it shows a new failure.
    """
    small = [each for each in receipts if _is_small(each)]
    small_ids = {each.header.id for each in small}
    wide = [each for each in receipts if each.header.id not in small_ids and each.plan]
    if not small or not wide:
        return list(receipts)
    wide_groups = {each.header.group for each in wide}
    wanted = {key for each in small for key in _owned(each)}
    # This holds when the latest wide run of each test began, or None if the test did not pass.
    passed_at: dict[Hashable, float | None] = {}
    for receipt in wide if wanted else ():
        passed = {each.key for each in receipt.attempts if each.final and not each.failed}
        for key in wanted.intersection(_owned(receipt)).difference(receipt.reused):
            passed_at[_setup_of(receipt), key] = receipt.header.started if key in passed else None

    def is_stray(receipt: Receipt) -> bool:
        setup, started = _setup_of(receipt), receipt.header.started
        failed = (each.key for each in receipt.attempts if each.fails_the_job)
        return (
            receipt.header.group not in wide_groups
            and (bool(_owned(receipt)) or started < wide[-1].header.started)
            and all((setup, key) in passed_at for key in _owned(receipt))
            and all((passed_at.get((setup, key)) or started) >= started for key in failed)
        )

    strays = {each.header.id for each in small if is_stray(each)}
    return [each for each in receipts if each.header.id not in strays]


def _is_small(receipt: Receipt) -> bool:
    """Return True for a local run that chose tests by ``-k`` or by id, or that found none."""
    header, filters = receipt.header, receipt.header.group.selection.filters
    if header.origin.run or header.starting or header.group.mode_rules.selects_tests:
        return False
    if any(file.status == "error" for file in receipt.files):
        return False
    if header.group.num_shards == 1 and (filters.keyword or filters.node_ids):
        return True
    found_nothing = all(f.status == "collected" and not f.owned + f.others for f in receipt.files)
    # pytest exits with 4 at a usage error, and with 5 if it collects no test.
    return found_nothing and receipt.closing is not None and receipt.closing.exit_status in (4, 5)


def _setup_of(receipt: Receipt) -> Hashable:
    """Return what two runs must share for their outcomes to be comparable."""
    header = receipt.header
    return header.group.config, header.group.mode, frozenset(header.options)


def _owned(receipt: Receipt) -> list[str]:
    return [join_key(file.path, name) for file in receipt.files for name in file.owned]
