"""Say what still counts of a shard's earlier attempts, for resume, a queue's re-run and the merge.

A result is reused only if all of these hold:

1. It comes from an earlier job of the same CI run, with equal inputs.
2. Nothing failed in that job for which no one test is to blame.
3. The test passed, or it ended as its marks say and has never failed.
4. If the test has ever failed after other tests, it has since passed after those same tests.

Every doubt leads to running more. ``NotReusableError`` says why every test must run.

A resumed receipt owns all tests of its shard, but has attempts only for those that it ran. So
whatever reads it without the receipts that it resumes sees a shard that ended early.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pytest_gpushard.keys import split_key
from pytest_gpushard.model import Attempt, Header, Inputs, Receipt, Shard
from pytest_gpushard.receipts.inputs import changes, differing
from pytest_gpushard.support.paths import PACKAGE_FOLDERS
from pytest_gpushard.support.text import plural

_SOURCE_SUFFIXES = (
    *(".py", ".pyx", ".ini", ".toml", ".cfg", ".so"),
    *(".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"),
)
_NAMES_A_BUILD = re.compile(r"(.*_)?(BUILD|JOB|PIPELINE|RUN)_(ID|NUMBER|NUM|TAG)")
"""How CI systems that we do not know, such as Jenkins or TeamCity, tell their builds apart."""


class NotReusableError(Exception):
    """Nothing may be reused. The text gives the reason, for the header."""


class Reusable(NamedTuple):
    """Holds what the earlier attempts offer, if this attempt turns out to have their plan."""

    plan: str
    receipts: tuple[str, ...]
    """The ids of the earlier attempts, oldest first."""
    keys: frozenset[str]
    """The tests that passed, or failed as expected."""
    skipped: frozenset[str]
    """The tests that a mark skipped. They are reusable only while a mark still skips them."""
    may_need_replay: bool

    def describe(self, reused: int, left: int) -> str:
        """Return the header's line for a run that reuses some of these results."""
        return (
            f"resuming: {plural(reused, 'result')} reused from "
            f"{plural(len(self.receipts), 'earlier attempt')}, {plural(left, 'test')} left to run"
        )


class Suspect(NamedTuple):
    """A failure in a process that had run other tests."""

    receipt: Receipt
    attempt: Attempt
    process: Sequence[str]
    """The tests that its process ran, in order."""
    place: int
    """How many of those came before it."""


class Offer(NamedTuple):
    """One run's verdicts on a key. There are several if several tests have that key."""

    receipt: Receipt
    finals: list[Attempt]


def find_reusable(now: Receipt, at_hand: Iterable[Receipt], *, fail_on_flaky: bool) -> Reusable:
    """Return what a run that has just begun may reuse of the receipts at hand."""
    header = now.header
    if header.group.mode_rules.repeats_tests:
        raise NotReusableError(f"the mode {header.group.mode} is meant to repeat tests")
    if header.group.partial:
        raise NotReusableError("--lf or --sw chooses the tests")
    if not (receipts := earlier_attempts(header, at_hand)):
        raise NotReusableError("this shard has no earlier receipt of this run and command")
    *before, last = receipts
    assert last.plan
    if missing := missing_links(last, before):
        raise NotReusableError(f"the earlier receipt {missing[0]} is missing")
    shard = resumed(last, before)
    if doubt := next(_other_jobs(header, receipts), "") or _other_inputs(shard, now):
        raise NotReusableError(doubt)
    if failure := failure_outside_tests(last):
        raise NotReusableError(f"the earlier attempt {failure.rstrip('.')}")
    suspects = order_suspects(shard.runs)
    if doubt := next(_doubts_about_order(last, suspects), ""):
        raise NotReusableError(doubt)

    owned = Counter(last.owned)
    unproved = {*_left_fixtures_open(last), *suspects}
    assert last.inputs
    assert now.inputs
    changed = set(differing(last.inputs.variables, now.inputs.variables))
    unproved.update(each.key for each in shard.attempts if changed.intersection(each.variables))
    failed = first_failures(each for receipt in receipts for each in receipt.attempts)
    keys, skipped = set(), set()
    for each in shard.finals:
        # Tests that share an id cannot be told apart.
        if each.failed or owned[each.key] != 1 or each.key in unproved:
            continue
        if each.passed:
            # Under fail-on-flaky, reusing a pass that took a retry would hide the flake.
            if each.number == 1 or each.repeat or not fail_on_flaky:
                keys.add(each.key)
        elif each.outcome == "xfailed" and each.key not in failed:
            keys.add(each.key)
        elif each.by_mark and each.key not in failed:
            skipped.add(each.key)
    ids = tuple(each.header.id for each in shard.runs)
    return Reusable(last.plan.digest, ids, frozenset(keys), frozenset(skipped), bool(suspects))


def earlier_attempts(header: Header, at_hand: Iterable[Receipt]) -> list[Receipt]:
    """Return the receipts of this shard, CI run and command that have a plan, oldest first."""

    def command_of(each: Header) -> object:
        return each.origin.run, each.group, each.shard, each.options_without_seed, each.queued

    found = [r for r in at_hand if r.plan and command_of(r.header) == command_of(header)]
    return sorted(found, key=lambda each: each.header.origin.attempt)


def missing_links(receipt: Receipt, earlier: Iterable[Receipt]) -> list[str]:
    """Return the ids of the receipts that ``receipt`` builds on, and that ``earlier`` lacks."""
    present = {each.header.id for each in earlier}
    return [each for each in receipt.resumes if each not in present]


def resumed(receipt: Receipt, earlier: Sequence[Receipt]) -> Shard:
    """Return a shard of a fixed plan. ``earlier`` are its other receipts, oldest first."""
    runs = [*(each for each in earlier if each.header.id in receipt.resumes), receipt]
    reused = set(receipt.reused)
    offers = last_verdicts(earlier, receipt) if reused else {}
    counted = by_receipt(offer for key, offer in offers.items() if key in reused)
    return Shard(runs, [*counted, (receipt, receipt.attempts)])


def last_verdicts(
    runs: Iterable[Receipt], last: Receipt, whole: Collection[str] = ()
) -> dict[str, Offer]:
    """Return one shard's last verdict on each test, among those that still count.

    These count: what ``last`` reuses, all of the runs whose ids are in ``whole``, and any failure.
    So an old pass cannot hide the failure of a run that ``last`` never saw.
    """
    offers: dict[str, Offer] = {}
    reused = set(last.reused)
    for receipt in runs:
        is_whole, is_link = receipt.header.id in whole, receipt.header.id in last.resumes
        own: dict[str, Offer] = {}
        for attempt in receipt.attempts:
            counts = is_whole or (is_link and attempt.key in reused) or attempt.fails_the_job
            if attempt.final and counts:
                own.setdefault(attempt.key, Offer(receipt, [])).finals.append(attempt)
        offers |= own
    return offers


def by_receipt(offers: Iterable[Offer]) -> list[Offer]:
    """Gather the verdicts of each receipt."""
    gathered: dict[str, Offer] = {}
    for receipt, finals in offers:
        gathered.setdefault(receipt.header.id, Offer(receipt, [])).finals.extend(finals)
    return list(gathered.values())


def first_failures(attempts: Iterable[Attempt]) -> dict[str, Attempt]:
    """Return each test's first failure that counts. Only a pass makes up for one, and no skip."""
    failures: dict[str, Attempt] = {}
    for attempt in attempts:
        if attempt.counts_against_its_test:
            failures.setdefault(attempt.key, attempt)
    return failures


def failure_outside_tests(receipt: Receipt) -> str:
    """Say how a run failed, if no one test is to blame. Any test may be needed to repeat that.

    The text completes "The shard ...". It is empty for a run that was killed or cancelled while it
    had tests left, since that was not its own doing.
    """
    closing = receipt.closing
    if receipt.faults:
        return f"failed outside its tests: {' '.join(receipt.faults)}"
    if closing and closing.is_success:
        return ""
    if any(each.cause == "teardown" or each.broke_fixture for each in receipt.attempts):
        return "had a shared fixture that failed to tear down."
    if receipt.was_cut_off:
        return "" if receipt.has_tests_left else "died or was stopped after its last test."
    assert closing
    cause = f" The cause: {closing.message}" if closing.message else ""
    if closing.reason == "error":
        return f"stopped with an error.{cause}"
    if closing.reason == "finished" and (
        closing.exit_status != 1 or not receipt.has_failure or closing.message
    ):
        return f"exited with status {closing.exit_status}, which no test caused.{cause}"
    return ""


def order_suspects(receipts: Iterable[Receipt]) -> dict[str, Suspect]:
    """Return the tests that failed after other tests, and have not passed after those since.

    ``receipts`` are one shard's, oldest first. A test is cleared if it has failed in a fresh
    process too, or if a retry that the user allowed has passed. Our own retry of a test that ran
    out of memory clears nothing, since the earlier tests of its process may have held that memory.
    """
    suspects: dict[str, Suspect] = {}
    fail_alone: set[str] = set()
    for receipt in receipts:
        for attempt, process in _with_process(receipt):
            key, place = attempt.key, len(process) - 1
            if attempt.counts_against_its_test:
                suspects.setdefault(key, Suspect(receipt, attempt, process, place))
                if place == 0:
                    fail_alone.add(key)
            elif attempt.passed and attempt.final and (suspect := suspects.get(key)):
                is_retry = suspect.receipt is receipt and suspect.attempt.cause != "oom"
                if is_retry or process[:place] == suspect.process[: suspect.place]:
                    del suspects[key]
        for key in receipt.replayed:
            suspects.pop(key, None)
    return {key: suspect for key, suspect in suspects.items() if key not in fail_alone}


def _with_process(receipt: Receipt) -> Iterator[tuple[Attempt, list[str]]]:
    """Yield each attempt with the tests that its process has run so far, which end with its own."""
    processes: defaultdict[str, list[str]] = defaultdict(list)
    for attempt in receipt.attempts:
        process = processes[attempt.worker]
        if process[-1:] != [attempt.key]:
            process.append(attempt.key)
        yield attempt, process


def other_code(earlier: Shard, now: Receipt) -> str:
    """Say how the project's code differs from that of an earlier run, if it does."""
    if earlier.header.origin.commit != now.header.origin.commit:
        return "the commit, or the uncommitted edits, have changed"
    files = now.inputs.files if now.inputs else {}
    edited = [path for path, old in earlier.sources.items() if files.get(path) != old]
    if not now.header.origin.run:  # A receipt lists no new file, nor one that a compiler read.
        edited += islice(_edited_since(now.header.root, earlier.header.started), 1)
    return f"{edited[0]} has changed" if edited else ""


def _other_inputs(earlier: Shard, now: Receipt) -> str:
    """Say how the inputs of a run that has just begun differ from an earlier one's, if they do."""
    old, new = earlier.receipt.inputs, now.inputs
    if old is None or new is None:
        return "an older gpushard wrote the earlier receipt"
    if (earlier.header.device, old.gpus) != (now.header.device, new.gpus):
        return f"the earlier attempt had other GPUs ({old.gpus} {earlier.header.device})".strip()
    if old.python != new.python:
        return "the earlier attempt had another Python"
    if old.command != new.command:
        return "the earlier attempt had other options or settings"
    if not now.header.origin.run and _builds(old) != _builds(new):
        return "another build wrote the earlier receipt"
    if change := next(changes(earlier, new), None):
        return f"{change} has changed"
    return other_code(earlier, now)


def _builds(inputs: Inputs) -> dict[str, str]:
    return {name: each for name, each in inputs.variables.items() if _NAMES_A_BUILD.fullmatch(name)}


def _other_jobs(header: Header, receipts: Sequence[Receipt]) -> Iterator[str]:
    """Yield the signs that this run is no re-run of the job that wrote the last receipt."""
    last = receipts[-1].header
    jobs = [each.execution for each in (header, *(r.header for r in receipts)) if each.execution]
    if header.execution and jobs.count(header.execution) > 1:
        yield "this job has run the command before, and a second command is no re-run"
    if len(set(jobs)) < len(jobs):
        yield "an earlier job ran the command twice. Give each a --gpushard-tag"
    if header.origin.run and last.origin == header.origin and last.job != header.job:
        yield "another job of this run wrote the earlier receipt. Give each a --gpushard-tag"


def _doubts_about_order(last: Receipt, suspects: Collection[str]) -> Iterator[str]:
    """Yield the signs of a failure that earlier tests may cause, and that no replay would show."""
    for key in last.stuck:
        yield f"{key} seemed to hang, which the tests before it may have caused"
    if not last.closing:
        return
    # The tests that never ran must meet the earlier ones too. A replay would cost no less.
    if last.closing.reason == "maxfail" and last.header.workers == 1 and suspects:
        yield "-x or --maxfail stopped the earlier attempt"
    passed = (each.key for each in last.attempts if each.final and each.passed)
    if last.closing.reason == "finished" and (
        key := next((k for k in passed if k in suspects), "")
    ):
        yield f"{key} has not passed after the tests that it had failed after"


def _left_fixtures_open(receipt: Receipt) -> Iterator[str]:
    """Yield the tests that set up a shared fixture in a process that then died.

    The teardown may be what killed it. Running these tests again makes it happen again.
    """
    by_worker: defaultdict[str, list[Attempt]] = defaultdict(list)
    for attempt in receipt.attempts:
        by_worker[attempt.worker].append(attempt)
    closing = receipt.closing
    was_cut_short = receipt.was_cut_off or bool(closing and closing.message)
    for attempts in by_worker.values():
        if was_cut_short or (attempts[-1].failed and attempts[-1].cause):
            open_file = split_key(attempts[-1].key)[0]
            for each in attempts:
                if each.shared and (
                    "session" in each.shared or split_key(each.key)[0] == open_file
                ):
                    yield each.key


def _edited_since(root: str, since: float) -> Iterator[str]:
    """Yield the source files written after ``since``, outside hidden folders and environments."""
    for folder, folders, names in os.walk(root):
        if "pyvenv.cfg" in names and folder != root:
            folders.clear()
            continue
        folders[:] = [x for x in folders if x[0] != "." and x not in PACKAGE_FOLDERS]
        for name in names:
            with suppress(OSError):
                path = os.path.join(folder, name)
                # The start of a run is rounded to a millisecond.
                if name.endswith(_SOURCE_SUFFIXES) and os.stat(path).st_mtime > since + 0.001:
                    yield os.path.relpath(path, root)
