"""Choose the receipts that count: those of one run, and the latest of each shard.

Receipts of different commands must not replace each other. If one shard ran ``--device=cuda`` and
then ``--device=cpu``, each command gets a tag. That makes it a group of its own, which must be
complete and pass by itself.
"""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from pytest_gpushard.merge.verify.queued import Credited, credit
from pytest_gpushard.model import Group, Header, Origin, Receipt
from pytest_gpushard.receipts.chains import join


@dataclass
class Chosen:
    """This holds the receipts of one group in one run."""

    latest: dict[int, Receipt] = field(default_factory=dict)
    """This maps each shard's number to its latest receipt, joined with those that it resumes."""
    earlier: list[Receipt] = field(default_factory=list)
    """These are the receipts that a re-run of the same shard replaced."""
    other_commits: list[Receipt] = field(default_factory=list)
    """These receipts ran another commit, or files that were edited since."""
    follows_up: bool = False
    """If True, this is a partial run, and a full run covers the other shards and tests."""
    queue: Credited | None = None
    """This is set if the shards took their tests from a queue."""

    def earlier_of(self, shard: int) -> list[Receipt]:
        """Return the earlier receipts of one shard, oldest first."""
        return [each for each in self.earlier if each.header.shard == shard]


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
        receipts = [receipt for receipt in receipts if _may_be_of(receipt.header.origin, commit)]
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
        if any(receipt.header.queued for receipt in chosen.latest.values()):
            chosen.queue = credit(chosen.latest, chosen.earlier)
            chosen.latest = chosen.queue.latest
            continue
        for shard, receipt in chosen.latest.items():
            chosen.latest[shard] = join(receipt, chosen.earlier_of(shard))
        if group.partial and (full := groups.get(group.whole)):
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


def _may_be_of(origin: Origin, commit: str) -> bool:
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
            if number:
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
