"""Choose the receipts that count: those of one run, and the latest of each shard.

Receipts of different commands must not replace each other. If one shard ran ``--device=cuda`` and
then ``--device=cpu``, each command gets a tag. That makes it a group of its own, which must be
complete and pass by itself.

An old receipt must not hide a newer run that stopped early, or code that was edited since. A small
local run, such as one of ``-k name``, must not fail the merge of the full runs around it.

A start note is the receipt that a run writes as it begins, and that its real receipt replaces.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from pytest_gpushard.merge.verdict import Problem
from pytest_gpushard.model import Group, Header, Origin, Receipt
from pytest_gpushard.receipts.inputs import file_digests
from pytest_gpushard.support.files import content_digest


@dataclass
class Chosen:
    """This holds the receipts of one group in one run."""

    latest: dict[int, Receipt] = field(default_factory=dict)
    """This maps each shard's number to its latest receipt."""
    earlier: list[Receipt] = field(default_factory=list)
    """These are the receipts that a re-run of the same shard replaced."""
    other_commits: list[Receipt] = field(default_factory=list)
    """These receipts ran another commit, or files that were edited since."""
    follows_up: bool = False
    """If True, this is a partial run, and a full run covers the other shards and tests."""


def of_one_run(receipts: Sequence[Receipt], run: str, commit: str | None) -> list[Receipt]:
    """Return the receipts of ``run``, or of the newest run if ``run`` is empty.

    Outside CI, all receipts of one commit count as one run.

    A container may hide the CI system from a shard, whose receipt then has no run id. If no receipt
    names ``run`` and ``commit`` is not None, use those that may be of that commit.
    """
    if run:
        named = [receipt for receipt in receipts if receipt.header.origin.run == run]
        if named or commit is None:
            return named
        receipts = [
            receipt for receipt in receipts if _may_be_of_commit(receipt.header.origin, commit)
        ]
    return [receipt for receipt in receipts if _run_of(receipt) == _run_of(receipts[-1])]


def by_group(receipts: Sequence[Receipt]) -> dict[Group, Chosen]:
    """Sort one run's receipts, which come oldest first, into their groups."""
    current, outdated = _split_by_code(receipts)
    groups: defaultdict[Group, Chosen] = defaultdict(Chosen)
    for receipt in _tag_commands(sorted(current, key=order_of)):
        chosen, shard = groups[receipt.header.group], receipt.header.shard
        if shard in chosen.latest:
            chosen.earlier.append(chosen.latest[shard])
        chosen.latest[shard] = receipt
    for receipt in outdated:
        if receipt.header.group in groups:
            groups[receipt.header.group].other_commits.append(receipt)
    for group, chosen in groups.items():
        is_queued = any(receipt.header.queued for receipt in chosen.latest.values())
        # A queue may hand a test to any shard, so its shards do not pair up with a full run's.
        if group.partial and not is_queued and (full := groups.get(group.whole)):
            _follow_up(chosen, full)
    return {group: chosen for group, chosen in groups.items() if chosen.latest}


def differing_flags(headers: Iterable[Header]) -> set[str]:
    """Return the options that differ between these runs. Old receipts record no options."""
    commands = [_by_flag(header) for header in headers if header.command is not None]
    flags = {flag for command in commands for flag in command}
    return {flag for flag in flags if any(c.get(flag) != commands[0].get(flag) for c in commands)}


def order_of(receipt: Receipt) -> tuple[int, float]:
    """Return a key that sorts the receipts of one run, oldest first."""
    return receipt.header.origin.attempt, receipt.header.started


def _split_by_code(receipts: Sequence[Receipt]) -> tuple[list[Receipt], list[Receipt]]:
    """Return the receipts that ran the same code as their group's newest, and the others."""
    commits = {receipt.header.group: receipt.header.origin.commit for receipt in receipts}
    sources: defaultdict[Group, dict[str, str]] = defaultdict(dict)
    current, outdated = [], []
    for receipt in reversed(receipts):
        origin, newer = receipt.header.origin, sources[receipt.header.group]
        # The jobs of a CI run check out one commit, but each may generate files of its own.
        own = {} if origin.run else receipt.sources
        is_edited = any(newer.get(path, digest) != digest for path, digest in own.items())
        if is_edited or origin.commit != commits[receipt.header.group]:
            outdated.append(receipt)
        else:
            current.append(receipt)
            newer.update(own)
    return current[::-1], outdated


def _follow_up(partial: Chosen, full: Chosen) -> None:
    """Mark a partial run as following a full one, and drop what a later full run replaced.

    A partial run never replaces a full one.
    """
    partial.follows_up = True
    for shard, receipt in list(partial.latest.items()):
        if shard in full.latest and order_of(full.latest[shard]) > order_of(receipt):
            full.earlier.append(partial.latest.pop(shard))


def _run_of(receipt: Receipt) -> tuple[str, str]:
    origin = receipt.header.origin
    return origin.run, "" if origin.run else origin.commit


def _may_be_of_commit(origin: Origin, commit: str) -> bool:
    return not origin.run and (not commit or origin.commit.partition("+")[0] in ("", commit))


def _tag_commands(receipts: Sequence[Receipt]) -> list[Receipt]:
    """Return the receipts, which come oldest first, with tags where their commands differ."""
    by_shard = defaultdict(list)
    for receipt in receipts:
        by_shard[receipt.header.group.whole, receipt.header.shard].append(receipt)
    # An option that differs only between shards, such as a port, does not make another command.
    distinguishing: defaultdict[Group, set[str]] = defaultdict(set)
    for (group, _), runs in by_shard.items():
        for headers in _comparable(runs):
            distinguishing[group] |= differing_flags(headers)

    steps: defaultdict[Hashable, list[str]] = defaultdict(list)
    numbers: dict[str, int] = {}
    tagged = []
    for receipt in receipts:
        header = receipt.header
        flags, by_flag = distinguishing[header.group.whole], _by_flag(header)
        tags = []
        if words := [word for flag in sorted(flags) for word in by_flag.get(flag, ())]:
            tags.append(("options", shlex.join(words)))
        if header.execution:
            # Within one CI job, other variables or another -n make another command too.
            seen = steps[header.group, header.shard, header.execution, tuple(tags)]
            if header.step not in seen:
                seen.append(header.step)
            number = seen.index(header.step)
            if receipt.resumes:  # It goes on with that command, even with another -n.
                number = numbers.get(receipt.resumes[-1], number)
            numbers[header.id] = number
            if number:  # The first command keeps its plain name.
                tags.append(("command", str(number + 1)))
        group = replace(header.group, tags=(*header.group.tags, *tags))
        tagged.append(replace(receipt, header=replace(header, group=group)) if tags else receipt)
    return tagged


def _comparable(runs: Sequence[Receipt]) -> Iterable[list[Header]]:
    """Split one shard's runs into lists, within which other options mean another command.

    A CI job that runs the same tests again is a re-run, even if it has another seed or port.
    """
    if len(runs) == 1:
        return []
    tests = {
        frozenset((f.path, name) for f in run.files for name in f.owned) for run in runs if run.plan
    }
    by_job = defaultdict(list)
    for run in runs:
        by_job[run.header.execution if len(tests) < 2 else ""].append(run.header)
    return by_job.values()


def _by_flag(header: Header) -> dict[str, list[str]]:
    """Return the words of a run's options, keyed by flag."""
    words: defaultdict[str, list[str]] = defaultdict(list)
    for option in filter(None, header.options):
        words[option[0].partition("=")[0]] += option
    words.pop("--randomly-seed", None)  # A re-run often has another seed.
    return dict(words)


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
    wanted = {key for each in small for key in each.owned}
    # This holds when the latest wide run of each test began, or None if the test did not pass.
    passed_at: dict[Hashable, float | None] = {}
    for receipt in wide if wanted else ():
        passed = {each.key for each in receipt.attempts if each.final and not each.failed}
        for key in wanted.intersection(receipt.owned).difference(receipt.reused):
            passed_at[_setup_of(receipt), key] = receipt.header.started if key in passed else None

    def is_stray(receipt: Receipt) -> bool:
        setup, started = _setup_of(receipt), receipt.header.started
        failed = (each.key for each in receipt.attempts if each.fails_the_job)
        return (
            receipt.header.group not in wide_groups
            and (bool(receipt.owned) or started < wide[-1].header.started)
            and all((setup, key) in passed_at for key in receipt.owned)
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


def root_of(receipts: Sequence[Receipt], default: Path) -> Path:
    """Return the shards' rootdir in this checkout, which ``-c`` or a path may have moved.

    A receipt can move it only to a folder below ``default``.
    """
    headers = [each.header for each in receipts if each.header.root and each.header.cwd]
    if not headers:
        return default
    newest = max(headers, key=lambda header: header.started)
    on_another_machine = Path.cwd() / os.path.relpath(newest.root, newest.cwd)
    for root in (Path(os.path.normpath(each)) for each in (newest.root, on_another_machine)):
        is_below = root.is_relative_to(default) and root != Path.cwd() and os.path.isdir(root)
        if is_below or root == default:
            return root
    return default


def edits_since(receipts: Sequence[Receipt], root: Path, here: Origin) -> dict[str, str]:
    """Return, by receipt id, what has changed since each run that was made in this checkout."""
    digest_now = cache(lambda path: content_digest(root / path))
    edits = {}
    for receipt in receipts:
        header, then = receipt.header, receipt.header.origin.commit
        if header.origin.run or header.root != str(root):
            continue
        opened_now = file_digests(root, receipt.opened)
        changed = [
            path for path, old in receipt.sources.items() if digest_now(path) not in ("", old)
        ]
        changed += (
            path
            for path, old in receipt.opened.items()
            if opened_now[path] != old and not _is_written_by_a_run(root / path, receipts)
        )
        # A "+" marks uncommitted changes. Committing those changes the commit but not the code.
        if then and "+" not in then and here.commit and not here.commit.startswith(then):
            changed.append("the commit")
        if changed:
            edits[header.id] = changed[0]
    return edits


def _is_written_by_a_run(path: Path, receipts: Sequence[Receipt]) -> bool:
    """Return whether a file last changed while tests ran, which makes it one of their outputs."""
    if not path.is_file():  # Tests also remove files, and jobs leave their reports in folders.
        return True
    written = path.stat().st_ctime
    return any(0 <= written - each.header.started <= each.seconds for each in receipts)
