"""Credit each test of a queue to one shard, so that the receipts read like those of a fixed plan.

Every receipt of a queue owns all tests, and has attempts for those that it claimed. Afterwards each
test is owned by the one shard whose verdict counts. A test without a verdict is owned by the first.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.model import Attempt, FileRecord, Receipt
from pytest_gpushard.receipts.chains import borrow, splice
from pytest_gpushard.receipts.reuse import failure_outside_tests

_FAILED = 2


@dataclass(frozen=True)
class Credited:
    """This holds the result of crediting a group's tests."""

    latest: dict[int, Receipt]
    unrun: Sequence[str]
    ran_twice: Sequence[str]
    """These tests have more than one verdict, as after a lease expired. The worst counts."""
    unshared: Mapping[str, set[int]]
    """These shards did not collect the test, though another did."""
    is_known: bool
    """False if no receipt says which tests were selected."""


class _Verdict(NamedTuple):
    """One run's final attempts at a test. There are several if several tests have its id."""

    receipt: Receipt
    finals: list[Attempt]


def credit(latest: Mapping[int, Receipt], earlier: Sequence[Receipt]) -> Credited:
    """Return each shard's latest receipt with the verdicts that count. ``earlier`` is in order."""
    runs = {shard: _runs_of(last, earlier) for shard, last in sorted(latest.items())}
    listed = [each for own in runs.values() for each in own if each.lists_all_files]
    selected, unshared = _selected(listed)
    offered: defaultdict[str, list[_Verdict]] = defaultdict(list)
    for own in runs.values():
        for key, verdict in _verdicts_of(own).items():
            offered[key].append(verdict)

    proving = _fullest_queue(offered)
    counted: defaultdict[int, list[_Verdict]] = defaultdict(list)
    ran_twice = []
    for key, verdicts in offered.items():
        wanted = selected[key] or 1
        if sum(len(each.finals) for each in verdicts) > wanted:
            ran_twice.append(key)
        if worst := _worst(verdicts, wanted, proving):
            counted[worst.receipt.header.shard].append(worst)
    unrun = selected - Counter(a.key for own in counted.values() for v in own for a in v.finals)
    first = listed[0].header.shard if listed else 0
    credited = {
        shard: _with_verdicts(own, counted[shard], unrun if shard == first else Counter())
        for shard, own in runs.items()
    }
    return Credited(credited, list(unrun.elements()), ran_twice, unshared, bool(listed))


def _queue_of(receipt: Receipt) -> str:
    return receipt.plan.queue if receipt.plan else ""


def _runs_of(last: Receipt, earlier: Sequence[Receipt]) -> list[Receipt]:
    """Return the runs of one shard that drew from the queue which it joined last, oldest first."""
    own = [each for each in earlier if each.header.shard == last.header.shard]
    queue = next(filter(None, map(_queue_of, reversed([*own, last]))), None)
    return [*(each for each in own if _queue_of(each) == queue), last]


def _selected(receipts: Iterable[Receipt]) -> tuple[Counter[str], dict[str, set[int]]]:
    """Return the tests that any run collected, and the shards that lack one of them."""
    shards_by_tests = defaultdict(set)
    for receipt in receipts:
        tests = tuple((file.path, (*file.owned, *file.others)) for file in receipt.files)
        shards_by_tests[tests].add(receipt.header.shard)
    selected: Counter[str] = Counter()
    collections = []
    for tests, shards in shards_by_tests.items():
        keys = Counter(join_key(path, name) for path, names in tests for name in names)
        selected |= keys
        collections.append((keys, shards))
    unshared: defaultdict[str, set[int]] = defaultdict(set)
    for keys, shards in collections:
        for key in selected - keys:
            unshared[key] |= shards
    return selected, unshared


def _verdicts_of(runs: Sequence[Receipt]) -> dict[str, _Verdict]:
    """Return one shard's last verdict on each test. Only its own re-run makes up for a failure."""
    verdicts: dict[str, _Verdict] = {}
    last = next((each for each in reversed(runs) if _queue_of(each)), runs[-1])
    reused = set(last.reused)
    for receipt in runs:
        # A re-run of release 0.1.0 does not name the results that it reuses.
        is_whole = receipt is runs[-1] or (
            (receipt is last or (last.inputs is None and bool(last.header.origin.run)))
            and not failure_outside_tests(receipt)
        )
        is_link = receipt.header.id in last.resumes
        own: dict[str, _Verdict] = {}
        for attempt in receipt.attempts:
            counts = is_whole or (is_link and attempt.key in reused) or attempt.fails_the_job
            if attempt.final and counts:
                own.setdefault(attempt.key, _Verdict(receipt, [])).finals.append(attempt)
        verdicts |= own
    return verdicts


def _fullest_queue(offered: Mapping[str, Sequence[_Verdict]]) -> str:
    """Return the queue with verdicts on the most tests. There are two if a server lost the first.

    One queue must prove the run, since an id such as ``case0`` may mean another value in each.
    """
    tests = Counter(q for own in offered.values() for q in {_queue_of(v.receipt) for v in own})
    return max(sorted(tests), key=tests.__getitem__, default="")


def _worst(verdicts: Sequence[_Verdict], wanted: int, queue: str) -> _Verdict | None:
    """Return the verdict that counts, with at most ``wanted`` attempts. Any failure does."""
    failed = [each for each in verdicts if _severity(each.finals) == _FAILED]
    usable = failed or [each for each in verdicts if _queue_of(each.receipt) == queue]
    if not usable:
        return None
    worst = max(usable, key=lambda each: (len(each.finals) >= wanted, _severity(each.finals)))
    if len(worst.finals) > wanted:
        return worst._replace(finals=sorted(worst.finals, key=lambda a: -_severity([a]))[:wanted])
    return worst


def _severity(finals: Sequence[Attempt]) -> int:
    """Rank verdicts by which should count: a failure, then a pass, then anything else."""
    if any(each.fails_the_job for each in finals):
        return _FAILED
    return int(all(each.passed for each in finals))


def _with_verdicts(
    runs: Sequence[Receipt], verdicts: Iterable[_Verdict], unrun: Counter[str]
) -> Receipt:
    """Return the last of a shard's runs, owning the tests of these verdicts and ``unrun``."""
    last = runs[-1]
    borrowed: list[Attempt] = []
    kept: set[int] = set()
    for receipt, finals in verdicts:
        if receipt is last:
            kept.update(map(id, finals))
        else:
            borrowed += (borrow(receipt, each) for each in finals)
    attempts = [*borrowed, *(a for a in last.attempts if not a.final or id(a) in kept)]
    owned = _by_file([*(each.key for each in attempts if each.final), *unrun.elements()])
    reused = _by_file(each.key for each in borrowed)
    files = {path: FileRecord(path) for path in owned} | {each.path: each for each in last.files}
    records = [
        file._replace(owned=tuple(owned[path]), others=(), reused=tuple(reused[path]))
        for path, file in files.items()
    ]
    return splice(runs, records, attempts)


def _by_file(keys: Iterable[str]) -> defaultdict[str, list[str]]:
    names = defaultdict(list)
    for file, name in map(split_key, keys):
        names[file].append(name)
    return names
