"""Run the checks that need only the receipts, and hold those that judge each shard's run.

These are all the checks of a merge, each with the ``Problem.kind`` that ``--json`` shows. Those
marked * give exit code 1 (failed). The others give 3 (incomplete), which wins if both occur.

Here: did every shard finish, and really run its tests?
    no-receipts            There is nothing to verify.
    missing-group          A job of --matrix has no group of receipts.
    missing-shard          A shard left no receipt.
    missing-attempt        A resumed shard builds on a receipt that is missing.
    ambiguous-shard        Two different jobs ran the same shard.
    incomplete-shard       A shard died, was interrupted or ended early.
    sick-runner            A shard stopped because its GPU could not run a kernel.
    hung-test              A test hung until its shard was stopped.
    stopped-test           A test was running when its shard was stopped.
    not-run *              A shard stopped at --maxfail or at a collection error.
    teardown-error *       A shared fixture failed to tear down.
    exit-status *          pytest exited with an error, though no test failed.
    no-tests *             No test was selected.
    none-checked *         A nightly mode had tests to check, and checked none.
    lost-gpu               A shard had no GPU, though it should have.
    cut-group *            A test was skipped because its dependency ran in another process.
    flaky *                With fail-on-flaky: a test both failed and passed.
agreement.py: did each test have one owner?
    other-plan             The shards used different plans.
    other-selection        The shards left out different tests as unaffected.
    other-files            Some shards did not find a file that others found.
    other-tests            The shards collected different tests.
    lost-files             No shard collected a file.
    lost-tests             No shard ran a collected test. With a queue, this replaces the
                           problems of a shard that is missing or ended early.
    lost-values            No shard ran one of a function's parameter values.
    split-group            The shards disagreed about a group of tests, and each ran a part.
    ran-twice              A test ran more than once.
re_runs.py: has a re-run hidden anything?
    failed-then-skipped *  A test failed, and then did not run instead of passing.
    failed-try *           A test failed repeat-new or a nightly check, and passed in a re-run.
    order-dependent *      A test failed after other tests, and has passed only without them.
    other-inputs           A package, variable or file has changed since a shard ran.
choosing.py and cli.py: are the receipts up to date, and can they be read?
    outdated               The checkout has changed since the run.
    unreadable-receipt     A receipt has no readable header.
earlier_runs.py: does the run hold up against what earlier merges recorded?
    vanished-tests         With --strict: known tests are gone from unchanged files.
    newly-skipped *        More tests have begun to skip than there are tests that ran.
    unknown-skips          That may be so, and the timings cannot be read.
    unknown-tries          A failed try may be on record, and the record cannot be read.
code_coverage.py: do the shards together reach the threshold for coverage?
    low-coverage *         The total is below it.
    unknown-coverage       Data is missing or damaged, so there is no total.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.detection import find_polluted
from pytest_gpushard.keys import join_key
from pytest_gpushard.matrix.rows import is_set, mode_of
from pytest_gpushard.merge.agreement import (
    Differences,
    compare_shards,
    other_plans,
    other_selections,
    other_tests,
)
from pytest_gpushard.merge.choosing import (
    Chosen,
    by_group,
    differing_flags,
    failed_starts,
    of_one_run,
    outdated,
    since_last_edit,
    unaccompanied_start_notes,
    without_strays,
)
from pytest_gpushard.merge.re_runs import (
    failed_then_skipped,
    other_inputs,
    tries_in_receipts,
    unconfirmed_passes,
    with_failed_tries,
)
from pytest_gpushard.merge.table import Queue, Table, table_of
from pytest_gpushard.merge.verdict import GroupVerdict, Problem, Status, Verdict, name_shards
from pytest_gpushard.model import DEFAULT_CONFIG, UNLISTED_GPU, Attempt, Group, Receipt, Shard
from pytest_gpushard.receipts.format import without_copies
from pytest_gpushard.receipts.reuse import failure_outside_tests, missing_links
from pytest_gpushard.rotation import Tally
from pytest_gpushard.support.text import plural
from pytest_gpushard.support.ties import DEPENDS_ON

_STOPS = {
    "maxfail": ("stopped at its limit of failures", Status.FAILED),
    "collection-error": ("stopped at an error in collection", Status.FAILED),
    "interrupted": ("was interrupted", Status.INCOMPLETE),
    "error": ("stopped with an error", Status.INCOMPLETE),
    "finished": ("ended early", Status.INCOMPLETE),
    None: ("died, or its receipt is cut off: it has no closing record", Status.INCOMPLETE),
}
"""This maps the reason why a shard stopped to the words and the status of its problem."""


def verify(
    receipts: Iterable[Receipt],
    run: str = "",
    problems: Sequence[Problem] = (),
    commit: str | None = None,
    edits: Mapping[str, str] | None = None,
) -> Verdict:
    """Check the receipts of one run, and return the verdict.

    ``of_one_run`` chooses the run from ``run`` and ``commit``. ``problems`` are those found while
    reading the receipts. ``edits`` maps a receipt's id to what has changed in the checkout since.
    """
    every = without_copies(receipts)
    current = since_last_edit(of_one_run(without_strays(every), run, commit), edits or {})
    notes = [receipt for receipt in current if receipt.header.starting]
    finished = [receipt for receipt in current if not receipt.header.starting]
    chosen = by_group(finished + unaccompanied_start_notes(notes, finished))
    groups = [_verify_group(group, each, notes, finished) for group, each in chosen.items()]
    problems = [*problems, *outdated(finished, edits or {})]
    groups.sort(key=lambda each: (each.group.describe(), each.group.num_shards))
    if not groups:
        problems.append(_no_receipts(run, found_any=bool(every), any_of_run=bool(current)))
    judged = {receipt.header.id for receipt in current}
    set_aside = [each for each in every if each.header.id not in judged]
    return Verdict([_marked(each, groups, set_aside) for each in groups], set_aside, problems)


def failing_on_flakes(verdict: Verdict, is_strict: Callable[[str], bool]) -> Verdict:
    """Add a problem to each group that has flaky tests, if ``is_strict`` accepts its config."""

    def judge(group: GroupVerdict) -> GroupVerdict:
        explained = group.order_dependent
        keys = tuple(
            f.key for f in group.table.flakes if f.may_fail_the_run and f.key not in explained
        )
        if not keys or not is_strict(group.group.config):
            return group
        message = f"fail-on-flaky is set, and {plural(len(keys), 'test')} both failed and passed."
        problem = Problem("flaky", message, "Fix or quarantine them.", (), keys, Status.FAILED)
        # Flaky tests explain why a shard exited with an error, so that is not reported too.
        others = [each for each in group.problems if each.kind != "exit-status"]
        return replace(group, problems=[*others, problem])

    return verdict.checked(judge)


def _marked(
    group: GroupVerdict, groups: Sequence[GroupVerdict], set_aside: Sequence[Receipt]
) -> GroupVerdict:
    """Return the group with its likely polluted tests."""
    if not group.table.tries:
        return group
    same_run = (receipt for each in groups if each is not group for receipt in each.table.receipts)
    return replace(group, polluted=find_polluted(group.table.receipts, same_run, set_aside))


def _no_receipts(run: str, *, found_any: bool, any_of_run: bool) -> Problem:
    if any_of_run:
        # The run left only start notes.
        message = (
            "no shard got as far as collection: each stopped at a usage error or in a conftest."
        )
        fix = "Read their logs."
    elif found_any:
        message = f"no receipt belongs to the CI run {run}."
        fix = "Bring each shard's .gpushard/runs to the merge, or name another run with --run."
    else:
        message = "found no receipt."
        fix = "Bring each shard's .gpushard/runs to the merge."
    return Problem("no-receipts", message, fix)


def _verify_group(
    group: Group, chosen: Chosen, notes: Sequence[Receipt], finished: Sequence[Receipt]
) -> GroupVerdict:
    table = table_of([chosen.latest[shard] for shard in sorted(chosen.latest)], chosen.earlier)
    # A run that reuses results had listed all its files by then, even if it died right after.
    listed = [s for s in table.shards if s.receipt.lists_all_files or (s.plan and s.reused)]
    diff = Differences() if table.queue else compare_shards(group, listed)
    problems = [*_ambiguous_shards(table), *_lost_gpus(table)]
    if table.queue:
        problems += _queue_problems(group, table, table.queue)
    else:
        if not chosen.follows_up:
            problems[:0] = _missing_shards(group, chosen, diff)
        problems += (each for shard in table.shards for each in _shard_problems(shard, table))
        planned, has_all = [r for r in table.latest if r.plan], len(listed) == group.num_shards
        # Different plans explain any lost or repeated tests, so those are not reported again.
        problems += other_plans(group, planned, diff, has_all) or other_tests(diff, has_all)
    problems += other_inputs(table)
    problems += other_selections(listed)
    if unconfirmed := list(unconfirmed_passes(table)):
        # It explains why these shards failed, so that is not reported too.
        explained = [("exit-status", each.shards) for each in unconfirmed]
        problems = [each for each in problems if (each.kind, each.shards) not in explained]
        problems += unconfirmed

    verdict = GroupVerdict(group, table, problems)
    if not problems:  # These need a verdict on every test.
        verdict = verdict.with_problems(*failed_then_skipped(table))
        when = ", and passed when the job ran again"
        verdict = with_failed_tries(verdict, tries_in_receipts(table), when)
        verdict = verdict.with_problems(*_cut_groups(listed))
    needs_tests = not group.mode_rules.selects_tests and not chosen.follows_up
    found_any = any(file.owned or file.status == "error" for s in listed for file in s.files)
    if needs_tests and not (found_any or verdict.unaffected or verdict.problems):
        message, fix = "no test was selected.", "Check the paths, the filters and skipped files."
        verdict = verdict.with_problems(Problem("no-tests", message, fix, status=Status.FAILED))
    if group.mode_rules.rotates and not verdict.problems and Tally.of(table.finals).is_in_vain:
        message, fix = "no test was checked.", "Read the reasons above, or raise the time budget."
        verdict = verdict.with_problems(Problem("none-checked", message, fix, status=Status.FAILED))
    verdict = verdict.with_problems(*failed_starts(notes, group, finished))
    return replace(verdict, unproved=list(_unproved(verdict, diff.unmatched)))


def _missing_shards(group: Group, chosen: Chosen, diff: Differences) -> Iterator[Problem]:
    """Yield a problem if any shard left no receipt."""
    missing = tuple(sorted(set(range(1, group.num_shards + 1)) - chosen.latest.keys()))
    if not missing:
        return
    message = f"{name_shards(missing)} of {group.num_shards} left no receipt"
    if chosen.other_commits:
        commits = {each.header.origin.commit[:10] or "unknown" for each in chosen.other_commits}
        latest = next(iter(chosen.latest.values()))
        if commits == {latest.header.origin.commit[:10] or "unknown"}:
            message += " since the code was edited"
        else:
            message += f" for this commit (only for {', '.join(sorted(commits))})"
    fix = f"Run {name_shards(missing)}, and bring each shard's .gpushard/runs to the merge."
    if {"options", "command"} & dict(group.tags).keys():
        fix += " This is a group of its own, since one shard ran with other options or variables."
    tests = (*diff.lost, *diff.uncollected_files)
    yield Problem("missing-shard", message + ".", fix, missing, tests)


def _ambiguous_shards(table: Table) -> Iterator[Problem]:
    """Yield a problem for each shard that two different jobs ran.

    Otherwise the later job would count as a re-run, and hide the failures of the earlier one.
    """
    kinds = defaultdict(set)
    for header in (receipt.header for receipt in table.receipts):
        kinds[header.shard, header.origin].add((header.origin.run and header.job, header.platform))
    for shard in sorted({shard for (shard, _), found in kinds.items() if len(found) > 1}):
        message = f"two different jobs of this run each ran shard {shard}."
        fix = "Give each kind of job its own --gpushard-config or --gpushard-tag."
        yield Problem("ambiguous-shard", message, fix, (shard,))


def _shard_problems(results: Shard, table: Table) -> Iterator[Problem]:
    """Yield a problem if a shard stopped early, ended with an error or repeated tests."""
    receipt = results.receipt
    if missing := missing_links(receipt, table.earlier_of(results)):
        yield _missing_attempt(results, missing)
        return
    shard, closing = receipt.header.shard, receipt.closing
    name = f"shard {shard} of {receipt.header.group.num_shards}"
    # A count above 0 means that a test did not run, and below 0 that it ran too often.
    remaining = Counter(results.owned)
    remaining.subtract(Counter(attempt.key for attempt in results.finals))
    unfinished = tuple(remaining.elements())
    if receipt.sick_gpu:
        yield _sick_runner(receipt, unfinished)
        return
    yield from _running_tests(receipt, unfinished)
    unrun = tuple(key for key in unfinished if key not in receipt.running)
    reason = closing.reason if closing else None
    why = f" The cause: {closing.message}" if closing and closing.message else ""
    if unfinished or receipt.plan is None or reason in (None, "error", "interrupted"):
        what, status = _STOPS[reason]
        left = f", so {plural(len(unrun), 'test')} did not run" if unrun else ""
        kind = "not-run" if status is Status.FAILED else "incomplete-shard"
        fix = f"Read its log, then run shard {shard} again."
        yield Problem(kind, f"{name} {what}{left}.{why}", fix, (shard,), unrun, status)
    else:
        yield from _failures_outside_tests(receipt, results.finals)
    if extra := tuple(key for key, count in remaining.items() if count < 0):
        message = f"{name} ran {plural(len(extra), 'test')} more often than planned."
        fix = "Turn off the plugin that repeats tests, and use --reruns for retries."
        yield Problem("ran-twice", message, fix, (shard,), extra)


def _missing_attempt(results: Shard, missing: list[str]) -> Problem:
    """Return the problem of a resumed shard that builds on receipts which the merge lacks."""
    receipt, shard = results.receipt, results.header.shard
    message = (
        f"shard {shard} of {receipt.header.group.num_shards} resumed an earlier attempt, whose "
        f"receipt is missing or of other code (id {', '.join(missing)})."
    )
    fix = (
        "Bring the .gpushard/runs of every attempt to the merge, "
        f"or run shard {shard} again without --gpushard-resume."
    )
    found = {attempt.key for attempt in results.attempts}
    tests = tuple(key for key in receipt.reused if key not in found)
    return Problem("missing-attempt", message, fix, (shard,), tests)


def _sick_runner(receipt: Receipt, unrun: tuple[str, ...]) -> Problem:
    assert receipt.sick_gpu
    shard = receipt.header.shard
    left = f", so {plural(len(unrun), 'test')} did not run" if unrun else ""
    message = (
        f"shard {shard} of {receipt.header.group.num_shards} had a sick runner{left}. "
        f"{receipt.sick_gpu.describe()}"
    )
    fix = f"The tests are not to blame. Run shard {shard} again, on another runner."
    return Problem("sick-runner", message, fix, (shard,), unrun)


def _running_tests(receipt: Receipt, unfinished: Collection[str]) -> Iterator[Problem]:
    """Yield a problem for each unfinished test that was running when its shard was stopped."""
    shard = receipt.header.shard
    name = f"shard {shard} of {receipt.header.group.num_shards}"
    for key, stack in receipt.running.items():
        if key not in unfinished:
            continue
        where = f" It was at {', called from '.join(stack)}." if stack else ""
        # With no closing record and no crash, the test may have kept pytest from seeing a signal.
        if key in receipt.stuck or not (receipt.closing or receipt.faults):
            verb = "hung" if key in receipt.stuck else "hung, or ran for long,"
            message = f"{key} {verb} until {name} was stopped.{where}"
            fix = "With --gpushard-timeout=SECONDS, a hang fails only its own test."
            yield Problem("hung-test", message, fix, (shard,), (key,))
        else:
            message = f"{key} was running when {name} was stopped.{where}"
            yield Problem("stopped-test", message, f"Run shard {shard} again.", (shard,), (key,))


def _failures_outside_tests(receipt: Receipt, finals: Sequence[Attempt]) -> Iterator[Problem]:
    """Yield a problem if a shard failed in a way that the verdicts of its tests do not show."""
    shard = receipt.header.shard
    name = f"shard {shard} of {receipt.header.group.num_shards}"
    if late := [attempt for attempt in receipt.attempts if attempt.cause == "teardown"]:
        message = f"on {name}, a shared fixture failed to tear down: {late[0].message}"
        fix, tests = "Look at the fixtures of these tests.", tuple(each.key for each in late)
        yield Problem("teardown-error", message, fix, (shard,), tests, Status.FAILED)
    elif failure := failure_outside_tests(receipt):
        if receipt.has_failure or any(each.fails_the_job for each in finals):
            return  # The shard fails anyway, and its re-run reuses nothing.
        fix = f"Read its log, then run shard {shard} again."
        yield Problem("exit-status", f"{name} {failure}", fix, (shard,), status=Status.FAILED)


def _queue_problems(group: Group, table: Table, queue: Queue) -> Iterator[Problem]:
    """Yield problems for tests that a queue left without a verdict. Any shard may stop early."""
    receipts = {each.header.shard: each for each in table.latest}
    for receipt in table.latest:
        if receipt.sick_gpu:
            yield _sick_runner(receipt, ())
            continue
        yield from _running_tests(receipt, queue.unrun)
        yield from _failures_outside_tests(receipt, ())
    if queue.unshared and not any(f.status == "error" for r in receipts.values() for f in r.files):
        shards = tuple(sorted(set().union(*queue.unshared.values())))
        tests = plural(len(queue.unshared), "test")
        message = f"{name_shards(shards)} did not collect {tests} that others did."
        fix = "Give every shard the same checkout and packages, and start a new CI run."
        yield Problem("other-tests", message, fix, shards, tuple(queue.unshared))
    if queue.unrun or not queue.is_known:
        yield _lost_from_queue(group, receipts, queue)
    # A shard that the queue refused has its own problem, which explains its other plan.
    joined = [s.receipt for s in table.shards if s.plan and (s.plan.queue or s.attempts)]
    yield from other_plans(group, joined, Differences())


def _lost_from_queue(group: Group, receipts: Mapping[int, Receipt], queue: Queue) -> Problem:
    reasons = {shard: r.closing.reason if r.closing else None for shard, r in receipts.items()}
    stopped = {shard: _STOPS[reason] for shard, reason in reasons.items() if reason != "finished"}
    missing = sorted(set(range(1, group.num_shards + 1)) - receipts.keys())
    causes = [f" Shard {shard} {what}." for shard, (what, _) in stopped.items()]
    if missing:
        causes.append(f" {name_shards(missing).capitalize()} left no receipt.")
    count = plural(len(queue.unrun), "test") if queue.unrun else "any test"
    message = f"the receipts have no verdict for {count} of the queue.{''.join(causes)}"
    shards = tuple(sorted([*stopped, *missing]))
    fix = (
        "Bring the .gpushard/runs of every attempt to the merge, or run "
        f"{name_shards(shards) if shards else 'the shards'} again with --gpushard-resume."
    )
    if stopped and not missing and all(status is Status.FAILED for _, status in stopped.values()):
        return Problem("not-run", message, fix, shards, tuple(queue.unrun), Status.FAILED)
    return Problem("lost-tests", message, fix, shards, tuple(queue.unrun))


def _lost_gpus(table: Table) -> Iterator[Problem]:
    """Yield a problem if a shard had no GPU, though its group or its timings had one.

    Without a GPU, most suites skip their GPU tests or never define them.
    """
    every = [*table.latest, *table.earlier]
    known = [(each.header.device, "other runs of its group had") for each in every]
    known += [(each.plan.device, "the timings were recorded on") for each in every if each.plan]
    best, source = max(known, key=lambda pair: _gpu_certainty(pair[0]))
    shards = tuple(
        receipt.header.shard
        for receipt in table.latest
        if _gpu_certainty(receipt.header.device) < _gpu_certainty(best)
    )
    if shards:
        message = f"{name_shards(shards)} found no working GPU, though {source} one ({best})."
        fix = (
            f"Repair the runner, then run {name_shards(shards)} again. "
            "Give a job that is meant to have no GPU its own --gpushard-config."
        )
        yield Problem("lost-gpu", message, fix, shards)


def _gpu_certainty(device: str) -> int:
    """Return 0 for no GPU, 1 for one that only a variable names, and 2 for a listed one.

    A variable counts for less, because it stays set when the driver is broken.
    """
    if not device:
        return 0
    return 1 if device == UNLISTED_GPU else 2


def _cut_groups(listed: Sequence[Shard]) -> Iterator[Problem]:
    """Yield a problem for tests that were skipped while their group ran in another process."""
    members: defaultdict[str, list[tuple[Receipt, Attempt]]] = defaultdict(list)
    for shard in listed:
        if not (files := [file for file in shard.files if file.groups]):
            continue
        finals = {a.key: (holder, a) for holder, own in shard.counted for a in own if a.final}
        for file in files:
            for group, names in file.groups.items():
                members[group] += filter(None, (finals.get(join_key(file.path, n)) for n in names))
    skipped = {}
    for group, tests in members.items():
        passed_in = {(holder.header.id, each.worker) for holder, each in tests if each.passed}
        for holder, each in tests:
            is_apart = passed_in and (holder.header.id, each.worker) not in passed_in
            if is_apart and _is_skipped_for(group, each):
                skipped[each.key] = holder.header.shard
    if skipped:
        message = (
            f"{plural(len(skipped), 'test')} skipped, in another process than the tests that "
            "pytest-dependency binds them to."
        )
        fix = "Look for a crash or a serial mark that separated them."
        shards = tuple(sorted(set(skipped.values())))
        yield Problem("cut-group", message, fix, shards, tuple(skipped), Status.FAILED)


def _is_skipped_for(group: str, attempt: Attempt) -> bool:
    """Return whether pytest-dependency skipped a test for this group. Only its reason tells."""
    needed = group.partition(DEPENDS_ON)[2]
    is_skip = attempt.outcome == "skipped" and attempt.is_unlisted_skip
    return bool(needed) and is_skip and attempt.message.endswith(DEPENDS_ON + needed)


def _unproved(verdict: GroupVerdict, unmatched: Sequence[str]) -> Iterator[str]:
    """Yield the notes that reports print after "Not proved:". They never fail a merge.

    ``unmatched`` are the functions whose parameter values the shards could not compare.
    """
    group, receipts = verdict.group, verdict.table.latest
    if verdict.selected_by and not group.mode_rules.selects_tests:
        yield f"the tests that {' and '.join(verdict.selected_by)} left out."
    files = [file for receipt in receipts for file in receipt.files]
    left_out = {join_key(file.path, name) for file in files for name in file.left_out}
    if left_out:
        left_out -= {join_key(file.path, name) for file in files for name in file.owned}
    if group.partial:
        # With one shard, --lf does not even collect the files that had no failure.
        count = f" (at least {plural(len(left_out), 'test')})" if left_out else ""
        yield (
            f"the tests that --lf or --sw left out{count}. "
            "A partial run never replaces a full one of its shard."
        )
    elif left_out:
        yield f"{plural(len(left_out), 'test')} that a plugin removed after sharding."
    headers = [receipt.header for receipt in receipts]
    absent = set(range(1, group.num_shards + 1)) - {header.shard for header in headers}
    if absent and any(header.queued for header in headers):
        yield f"that nothing failed on {name_shards(absent)}, which left no receipt."
    if unmatched:
        yield (
            f"that each parameter value of {unmatched[0]} ran, since its values are random or "
            "look alike. Each id ran once."
        )
    differences = sorted(differing_flags(headers))
    for name in ("device", "platform"):
        if len({getattr(header, name) for header in headers}) > 1:
            differences.append(f"the {name}")
    packages = [set(each.inputs.packages.items()) for each in receipts if each.inputs]
    if packages and (odd := set.union(*packages) - set.intersection(*packages)):
        differences.append(f"the package {min(odd)[0]}")
    if differences:
        names = ", ".join(differences)
        yield f"that each test passes on each set-up, since the shards differ in {names}."


class _Job(NamedTuple):
    """A job is one row of the matrix."""

    config: str
    mode: str
    num_shards: int
    shard: int
    unstable: bool = False


def against_matrix(verdict: Verdict, matrix: Sequence[Mapping[str, Any]]) -> Verdict:
    """Add a problem for each group of jobs that is absent, and mark the unstable groups."""
    expected = defaultdict(list)
    for number, row in enumerate(matrix, 1):
        job = _job(row, f"--matrix, row {number}")
        expected[job.config, job.mode, job.num_shards].append(job)
    present = Counter(map(_kind_of, verdict.groups))
    problems = [each for each in verdict.problems if each.kind != "no-receipts"]
    for kind, rows in expected.items():
        # Rows that repeat a shard, such as on another runner, each need a group of their own.
        if (wanted := max(Counter(row.shard for row in rows).values())) > present[kind]:
            problems.append(_absent(rows, wanted, present[kind]))
    unstable = {kind for kind, rows in expected.items() if all(row.unstable for row in rows)}
    groups = [replace(each, unstable=_kind_of(each) in unstable) for each in verdict.groups]
    return replace(verdict, groups=groups, problems=problems)


def _job(row: Mapping[str, Any], place: str) -> _Job:
    numbers = [str(row.get(name, 1)) for name in ("num_shards", "shard")]
    if not all(each.isdecimal() and len(each) < 9 for each in numbers):
        raise GpushardError(f"{place}: shard and num_shards must be whole numbers. Correct them.")
    num_shards, shard = map(int, numbers)
    config = str(row.get("config") or DEFAULT_CONFIG)
    return _Job(config, mode_of(row), num_shards, shard, is_set(row, "unstable"))


def _kind_of(each: GroupVerdict) -> tuple[str, str, int]:
    return each.group.config, each.group.mode, each.group.num_shards


def _absent(rows: Sequence[_Job], wanted: int, found: int) -> Problem:
    job = rows[0]
    name = f"config {job.config} (mode {job.mode}, num_shards {job.num_shards})"
    message = f"the matrix has {name}, but none of its jobs left a receipt."
    fix = "Run its jobs with that config, and bring their .gpushard/runs to the merge."
    if found:
        message = f"the matrix has {name} {wanted} times, but the receipts show {found}."
        fix = "Give each of these its own config or --gpushard-tag, and bring all receipts."
    # Receipts do not say which of the like rows they came from, so a stable one may be absent.
    may_fail = all(row.unstable for row in rows)
    return Problem(
        "missing-group", message, fix, status=Status.PASSED if may_fail else Status.INCOMPLETE
    )
