"""Check that running a test or a shard again has hidden nothing.

Only a pass makes up for a failure, and only after the same tests and with the same inputs. Nothing
makes up for a failed try of a new test, or of a nightly check.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_gpushard.keys import function_of, join_key
from pytest_gpushard.merge.choosing import order_of
from pytest_gpushard.merge.table import Table
from pytest_gpushard.merge.verdict import GroupVerdict, Problem, Status, name_shards
from pytest_gpushard.model import Attempt, Receipt, Shard
from pytest_gpushard.receipts.inputs import Change, changes, digest_in
from pytest_gpushard.receipts.reuse import first_failures, missing_links, order_suspects, resumed
from pytest_gpushard.support.ci_env import describes_the_job
from pytest_gpushard.support.commands import bisect_command
from pytest_gpushard.support.text import plural

_OF_THE_MACHINE = ("PATH", "LD_LIBRARY_PATH")


def other_inputs(table: Table) -> Iterator[Problem]:
    """Yield a problem for shards whose results predate a change that another shard has met.

    Otherwise each half of a suite could pass with its own version of a package.
    """
    stale: dict[int, tuple[Change, int]] = {}
    for later in table.shards:
        earlier = table.earlier_of(later)
        for kept in (each for each in table.shards if each.header.shard not in stale):
            if change := next(_changed_since(kept, earlier, later), None):
                stale[kept.header.shard] = change, later.header.shard
    if stale:
        change, witness = stale[min(stale)]
        message = (
            f"{change} has changed since {name_shards(stale)} ran, as a later run of shard "
            f"{witness} has found. Those results may not hold any more."
        )
        fix = f"Run {name_shards(stale)} again, or re-run all jobs."
        yield Problem("other-inputs", message, fix, tuple(sorted(stale)))


def _changed_since(kept: Shard, earlier: Sequence[Receipt], later: Shard) -> Iterator[Change]:
    """Yield the inputs of ``kept`` that another shard found changed after its ``earlier`` runs.

    Runners may differ from each other, so only a difference that came with a re-run is a change.
    """
    inputs, kept_at = later.receipt.inputs, order_of(kept.receipt)
    old, new = kept.header, later.header
    if inputs is None or not kept.attempts or order_of(later.receipt) <= kept_at:
        return
    # Some CI systems do not count attempts. There, only an earlier receipt shows a re-run.
    is_re_run = new.origin.attempt > old.origin.attempt or (earlier and new.origin.attempt == 1)
    is_same_machine = not new.origin.run and new.root == old.root
    if not is_re_run and not is_same_machine:
        return
    closest = [each for each in earlier if order_of(each) <= kept_at][-1:] or earlier[:1]
    before = list(map(Shard.of, closest))
    found = inputs._replace(files={**inputs.files, **later.files_read})
    # With no run before, nothing shows which of all the variables differ between any two runners.
    for change in changes(kept, found, follows_copies=bool(before)):
        if not (is_re_run or change.kind == "package") or _is_of_the_runner(change, later):
            continue
        if all(digest_in(each, change) in (None, digest_in(kept, change)) for each in before):
            yield change


def _is_of_the_runner(change: Change, later: Shard) -> bool:
    if change.kind == "file":  # Each job may download or build only what its own tests need.
        return not digest_in(later, change)
    is_variable = change.kind == "variable"
    return is_variable and (describes_the_job(change.name) or change.name in _OF_THE_MACHINE)


def unconfirmed_passes(table: Table) -> Iterator[Problem]:
    """Yield a problem for each shard with a pass that may only be due to a new order."""
    for shard in table.shards if table.tries else ():
        earlier = table.earlier_of(shard)
        # With a queue, a later run that never got as far as a plan replaces nothing.
        last = next(
            (each for each in (shard.receipt, *reversed(earlier)) if each.plan), shard.receipt
        )
        chain = resumed(last, earlier).runs
        # Release 0.1.0 replayed nothing, and a missing receipt is a problem of its own.
        if last.inputs is None or missing_links(last, earlier):
            continue
        if not any(each.failed for link in chain for each in link.attempts):
            continue
        passed = {each.key for each in shard.finals if each.passed}
        suspects = order_suspects(chain)
        if keys := [key for key in suspects if key in passed]:
            first = suspects[keys[0]]
            message = (
                f"{plural(len(keys), 'test')} failed after other tests, and then passed "
                f"only without them. The first failed with: {first.attempt.message}"
            )
            command = bisect_command(keys[0], os.path.relpath(first.receipt.source))
            fix = f"Find the test to blame: {command}"
            yield Problem(
                "order-dependent", message, fix, (shard.header.shard,), tuple(keys), Status.FAILED
            )


def failed_then_skipped(table: Table) -> Iterator[Problem]:
    """Yield a problem for tests that failed, and later were skipped, xfailed or absent.

    Only a pass makes up for a failure, within a job or across its re-runs.
    """
    attempts = (each.attempt for tries in table.tries.values() for each in tries)
    failed = {key: attempt.message for key, attempt in first_failures(attempts).items()}
    broken = {f.path for receipt in table.earlier for f in receipt.files if f.status == "error"}
    if not failed and not broken:
        return
    finals = {each.key: each for each in table.finals}
    lost = {key: failed[key] for key in failed if key in finals and finals[key].is_unlisted_skip}
    for receipt in table.earlier:
        lost |= _skipped_under_another_id(receipt, finals.values())
    if absent := failed.keys() - finals.keys():
        # Ids may change from run to run, so a test is gone only if its function has shrunk.
        now = Counter(function_of(key) for shard in table.shards for key in shard.owned)
        now.update(key for each in table.latest for key in _functions(each, "left_out"))
        for receipt in table.earlier:
            shrunk = Counter(_functions(receipt, "owned", "others")) - now
            lost |= {key: failed[key] for key in sorted(absent) if function_of(key) in shrunk}
    for file in (file for receipt in table.latest for file in receipt.files):
        if file.path in broken and file.status == "skipped":
            lost[file.path] = "it could not be collected"
    if lost:
        message = (
            f"{plural(len(lost), 'test')} failed, and then skipped, xfailed or vanished without "
            f"passing. The first failed with: {next(iter(lost.values()))}"
        )
        fix = "Only a pass makes up for a failure. Fix or disable them, and run their shards."
        yield Problem("failed-then-skipped", message, fix, (), tuple(lost), Status.FAILED)


def _skipped_under_another_id(earlier: Receipt, finals: Iterable[Attempt]) -> dict[str, str]:
    """Return the skipped tests whose values failed in an earlier run, each with that failure.

    An id such as ``case0`` names a position, which a set fills differently in each run.
    """
    failed = {}
    skips: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for attempt in earlier.attempts:
        if attempt.values and attempt.final:
            test = function_of(attempt.key), attempt.values
            if attempt.fails_the_job:
                failed[test] = attempt.message
            elif attempt.is_unlisted_skip:
                skips[test] += 1
    lost = {}
    for final in finals:
        if final.values and final.is_unlisted_skip:
            test = function_of(final.key), final.values
            skips[test] -= 1  # Equal values may have been skipped then, too.
            if test in failed and skips[test] < 0:
                lost[final.key] = failed[test]
    return lost


def _functions(receipt: Receipt, *fields: str) -> Iterator[str]:
    """Yield the function's key for each test in these fields of the receipt's files."""
    for file in receipt.files:
        for field in fields:
            yield from (join_key(file.path, function_of(name)) for name in getattr(file, field))


def tries_in_receipts(table: Table) -> dict[str, str]:
    """Return the message of each failed try in a job that was re-run or resumed.

    Outside CI only a resumed run counts, since a user may have repaired the machine in between.
    """
    return {
        attempt.key: attempt.message
        for shard in table.shards
        for old in table.earlier_of(shard)
        if old.header.origin.run or old.header.id in shard.receipt.resumes
        for attempt in old.attempts
        if old.is_failed_try(attempt)
    }


def with_failed_tries(group: GroupVerdict, failed: Mapping[str, str], when: str) -> GroupVerdict:
    """Fail a group for the tests in ``failed``, unless they fail now or a list covers them."""
    if not (unreported := failed.keys() - group.tests_of("failed-try", "failed-then-skipped")):
        return group
    finals = (each for each in group.finals if each.key in unreported)
    hidden = (each.key for each in finals if not (each.failed or each.excused or each.listed))
    if not (keys := list(dict.fromkeys(hidden))):
        return group
    is_nightly = group.group.mode_rules.rotates
    kind, rule = ("test", group.group.mode) if is_nightly else ("new test", "repeat-new")
    message = (
        f"{plural(len(keys), kind)} failed a try{when}. The first failed with: {failed[keys[0]]}"
    )
    fix = f"Under {rule}, no pass makes up for that. Fix or quarantine them in a new commit."
    return group.with_problems(Problem("failed-try", message, fix, (), tuple(keys), Status.FAILED))
