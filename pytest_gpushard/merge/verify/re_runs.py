"""Check that the results which a merge takes from before a re-run still hold after it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_gpushard.history.failures import bisect_command
from pytest_gpushard.merge.verify.groups import Chosen, order_of
from pytest_gpushard.merge.verify.problems import Problem, Status, name_shards
from pytest_gpushard.model import EVERY_VARIABLE, Receipt
from pytest_gpushard.receipts.chains import chain_of, missing_links
from pytest_gpushard.receipts.inputs import Change, changes, digest_in
from pytest_gpushard.receipts.order import order_suspects
from pytest_gpushard.support.ci_env import describes_the_job
from pytest_gpushard.support.text import plural

_OF_THE_MACHINE = ("PATH", "LD_LIBRARY_PATH")


def other_inputs(chosen: Chosen) -> Iterator[Problem]:
    """Yield a problem for shards whose results predate a change that another shard has met.

    Otherwise each half of a suite could pass with its own version of a package.
    """
    stale: dict[int, tuple[Change, int]] = {}
    for number, later in chosen.latest.items():
        runs = [*chosen.earlier_of(number), later]
        for shard, kept in chosen.latest.items():
            if shard not in stale and (change := next(_changed_since(kept, runs), None)):
                stale[shard] = change, number
    if stale:
        change, witness = stale[min(stale)]
        message = (
            f"{change} has changed since {name_shards(stale)} ran, as a later run of shard "
            f"{witness} has found. Those results may not hold any more."
        )
        fix = f"Run {name_shards(stale)} again, or re-run all jobs."
        yield Problem("other-inputs", message, fix, tuple(sorted(stale)))


def _changed_since(kept: Receipt, runs: Sequence[Receipt]) -> Iterator[Change]:
    """Yield the inputs of ``kept`` that the last of another shard's runs found changed.

    Runners may differ from each other, so only a difference that came with a re-run is a change.
    """
    *earlier, later = runs
    old, new = kept.header, later.header
    if later.inputs is None or not kept.attempts or order_of(later) <= order_of(kept):
        return
    # Some CI systems do not count attempts. There, only an earlier receipt shows a re-run.
    is_re_run = new.origin.attempt > old.origin.attempt or (earlier and new.origin.attempt == 1)
    is_same_machine = not new.origin.run and new.root == old.root
    if not is_re_run and not is_same_machine:
        return
    before = [each for each in earlier if order_of(each) <= order_of(kept)][-1:] or earlier[:1]
    found = later.inputs._replace(files={**later.inputs.files, **later.files_read})
    if not before:  # Nothing shows which of all the variables differ between any two runners.
        kept = replace(kept, variables=set(kept.variables) - {EVERY_VARIABLE})
    for change in changes(kept, found):
        if not (is_re_run or change.kind == "package") or _is_of_the_runner(change, later):
            continue
        if all(digest_in(each, change) in (None, digest_in(kept, change)) for each in before):
            yield change


def _is_of_the_runner(change: Change, later: Receipt) -> bool:
    if change.kind == "file":  # Each job may download or build only what its own tests need.
        return not digest_in(later, change)
    is_variable = change.kind == "variable"
    return is_variable and (describes_the_job(change.name) or change.name in _OF_THE_MACHINE)


def unconfirmed_passes(chosen: Chosen) -> Iterator[Problem]:
    """Yield a problem for each shard with a pass that may only be due to a new order."""
    for shard, receipt in sorted(chosen.latest.items()):
        earlier = chosen.earlier_of(shard)
        # With a queue, a later run that never got as far as a plan replaces nothing.
        last = next((each for each in (receipt, *reversed(earlier)) if each.plan), receipt)
        chain = chain_of(last, earlier)
        if last.inputs is None or missing_links(last, earlier):
            continue
        if not any(each.failed for link in chain for each in link.attempts):
            continue
        passed = {each.key for each in receipt.attempts if each.final and each.passed}
        suspects = order_suspects(chain)
        if keys := [key for key in suspects if key in passed]:
            first = suspects[keys[0]]
            message = (
                f"{plural(len(keys), 'test')} failed after other tests, and then passed "
                f"only without them. The first failed with: {first.attempt.message}"
            )
            command = bisect_command(keys[0], os.path.relpath(first.receipt.source))
            fix = f"Find the test to blame: {command}"
            yield Problem("order-dependent", message, fix, (shard,), tuple(keys), Status.FAILED)
