"""Build a group's table, which leads from each test to its attempts in the receipts.

The receipts stay as they were written. The table says which attempts are verdicts, and keeps the
others beside them. Checks, reports, JUnit and timings all read it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pytest_gpushard.flaky.detection import Flake, find_flakes
from pytest_gpushard.keys import join_key
from pytest_gpushard.model import KERNEL_FAULTS, Attempt, Receipt, Shard
from pytest_gpushard.receipts.reuse import (
    Offer,
    by_receipt,
    failure_outside_tests,
    last_verdicts,
    resumed,
)

_FAILED = 2


class Try(NamedTuple):
    """One attempt, and where it is recorded."""

    receipt: Receipt
    attempt: Attempt
    copy: int = 0
    """Tells tests with one key apart: how many of them had ended in that receipt before."""


@dataclass(frozen=True)
class Queue:
    """Holds what is known of a queue's tests, apart from their verdicts."""

    unrun: Sequence[str]
    ran_twice: Sequence[str]
    """These tests have more than one verdict, as after a lease expired. The worst counts."""
    unshared: Mapping[str, set[int]]
    """These shards did not collect the test, though another did."""
    is_known: bool
    """False if no receipt says which tests were selected."""


@dataclass(frozen=True)
class Table:
    """Holds the results of one group of shards."""

    shards: Sequence[Shard]
    """In the order of their numbers."""
    earlier: Sequence[Receipt] = ()
    """The receipts that a re-run of the same shard replaced, oldest first."""
    queue: Queue | None = None

    @property
    def latest(self) -> list[Receipt]:
        """Return the latest receipt of each shard."""
        return [shard.receipt for shard in self.shards]

    @property
    def receipts(self) -> list[Receipt]:
        """Return the earlier and then the latest receipts."""
        return [*self.earlier, *self.latest]

    def earlier_of(self, shard: Shard) -> list[Receipt]:
        """Return the earlier receipts of one shard."""
        return [each for each in self.earlier if each.header.shard == shard.header.shard]

    @cached_property
    def finals(self) -> list[Attempt]:
        """Return the verdict on each test."""
        return [final for shard in self.shards for final in shard.finals]

    @cached_property
    def tries(self) -> dict[str, list[Try]]:
        """Return all attempts, oldest first, at each test that failed or was run more than once.

        Any other test has only its verdict. There may be millions, so ``rows`` fills those in.
        """
        keys = {each.key for receipt in self.earlier for each in receipt.attempts}
        keys.update(a.key for r in self.latest for a in r.attempts if not a.final or a.failed)
        keys.update(self.queue.ran_twice if self.queue else ())
        tries: dict[str, list[Try]] = {}
        for receipt in self.receipts if keys else ():
            for each in _numbered(receipt, (a for a in receipt.attempts if a.key in keys)):
                tries.setdefault(each.attempt.key, []).append(each)
        return tries

    def rows(self, shard: Shard) -> Iterator[tuple[Try, Sequence[Try]]]:
        """Yield each verdict of a shard, with all attempts at that test, itself included."""
        for receipt, attempts in shard.counted:
            for each in _numbered(receipt, attempts):
                if not each.attempt.final:
                    continue
                if tries := self.tries.get(each.attempt.key):
                    yield (
                        each,
                        [t for t in tries if t.copy == each.copy or t.attempt is each.attempt],
                    )
                else:
                    yield each, (each,)

    def verdicts(self, is_wanted: Callable[[Attempt], object]) -> list[tuple[Receipt, Attempt]]:
        """Return the wanted verdicts, each with the receipt that records it."""
        return [
            (receipt, attempt)
            for shard in self.shards
            for receipt, attempts in shard.counted
            for attempt in filter(is_wanted, attempts)
            if attempt.final
        ]

    @cached_property
    def flakes(self) -> list[Flake]:
        """Return the tests that both failed and passed, in one job or across its re-runs."""
        return find_flakes([each.attempt for tries in self.tries.values() for each in tries])

    @cached_property
    def extra_runs(self) -> Counter[str]:
        """Count, for each test that ran more than once, the attempts that are not its verdict."""
        attempts = Counter({key: len(tries) for key, tries in self.tries.items()})
        verdicts = (each.key for each in self.finals if each.key in attempts) if attempts else ()
        return attempts - Counter(verdicts)

    @property
    def has_unrecorded_runs(self) -> bool:
        """Return whether a test may have run without leaving an attempt in these receipts."""
        for receipt in self.receipts:
            # Only --maxfail and a collection error surely stop a run between two tests.
            reason = receipt.closing.reason if receipt.closing else ""
            may_be_in_a_test = reason not in ("maxfail", "collection-error")
            if receipt.replayed or (may_be_in_a_test and receipt.has_tests_left):
                return True
        if any(KERNEL_FAULTS.of(each.attempt) for own in self.tries.values() for each in own):
            return True
        # "Re-run all jobs" brings no receipts of the earlier attempts.
        return any(s.header.origin.attempt > len(self.earlier_of(s)) + 1 for s in self.shards)


def table_of(latest: Sequence[Receipt], earlier: Sequence[Receipt]) -> Table:
    """Return the table of one group, from each shard's latest receipt and those before them."""
    runs = [(last, [r for r in earlier if r.header.shard == last.header.shard]) for last in latest]
    if any(each.header.queued for each in latest):
        shards, queue = _credit([_runs_of(*each) for each in runs])
        return Table(shards, earlier, queue)
    return Table([resumed(*each) for each in runs], earlier)


def _numbered(receipt: Receipt, attempts: Iterable[Attempt]) -> Iterator[Try]:
    ended: dict[str, int] = {}
    for attempt in attempts:
        copy = ended.get(attempt.key, 0)
        ended[attempt.key] = copy + attempt.final
        yield Try(receipt, attempt, copy)


def _credit(runs_by_shard: Sequence[Sequence[Receipt]]) -> tuple[list[Shard], Queue]:
    """Credit each test of a queue to the one shard whose verdict counts, or else to the first."""
    listed = [each for runs in runs_by_shard for each in runs if each.lists_all_files]
    selected, unshared = _selected(listed)
    offered: defaultdict[str, list[Offer]] = defaultdict(list)
    for runs in runs_by_shard:
        for key, offer in _offers_of(runs).items():
            offered[key].append(offer)

    proving = _fullest_queue(offered)
    taken: defaultdict[int, list[Offer]] = defaultdict(list)
    ran_twice = []
    for key, offers in offered.items():
        wanted = selected[key] or 1
        if sum(len(each.finals) for each in offers) > wanted:
            ran_twice.append(key)
        if worst := _worst(offers, wanted, proving):
            taken[worst.receipt.header.shard].append(worst)
    settled = Counter(a.key for own in taken.values() for offer in own for a in offer.finals)
    unrun = list((selected - settled).elements())

    shards = []
    for runs in runs_by_shard:
        last, offers = runs[-1], taken[runs[-1].header.shard]
        finals = [final for offer in offers for final in offer.finals]
        kept = set(map(id, finals))
        own = [each for each in last.attempts if not each.final or id(each) in kept]
        credited = [each.key for each in finals]
        if listed and listed[0].header.shard == last.header.shard:
            credited += unrun
        reused = by_receipt(each for each in offers if each.receipt is not last)
        shards.append(Shard(runs, [*reused, (last, own)], credited))
    return shards, Queue(unrun, ran_twice, unshared, bool(listed))


def _queue_of(receipt: Receipt) -> str:
    return receipt.plan.queue if receipt.plan else ""


def _runs_of(last: Receipt, own: Sequence[Receipt]) -> list[Receipt]:
    """Return the runs of one shard that drew from the queue which it joined last, oldest first."""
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


def _offers_of(runs: Sequence[Receipt]) -> dict[str, Offer]:
    """Return one shard's last verdict on each test. Only its own re-run makes up for a failure."""
    # A later run that never joined the queue replaces nothing.
    joined = next((each for each in reversed(runs) if _queue_of(each)), runs[-1])
    standing = [joined]
    if joined.inputs is None and joined.header.origin.run:
        standing = list(runs)  # A re-run of release 0.1.0 does not name the results that it reuses.
    whole = {each.header.id for each in standing if not failure_outside_tests(each)}
    return last_verdicts(runs, joined, {*whole, runs[-1].header.id})


def _fullest_queue(offered: Mapping[str, Sequence[Offer]]) -> str:
    """Return the queue with verdicts on the most tests. There are two if a server lost the first.

    One queue must prove the run, since an id such as ``case0`` may mean another value in each.
    """
    tests = Counter(q for own in offered.values() for q in {_queue_of(v.receipt) for v in own})
    return max(sorted(tests), key=tests.__getitem__, default="")


def _worst(verdicts: Sequence[Offer], wanted: int, queue: str) -> Offer | None:
    """Return the verdict that counts, with at most ``wanted`` attempts. Any failure does."""
    failed = [each for each in verdicts if _severity(each.finals) == _FAILED]
    usable = failed or [each for each in verdicts if _queue_of(each.receipt) == queue]
    if not usable:  # Only a queue that was lost has a verdict, and that is no failure.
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
