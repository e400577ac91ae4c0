"""Check that every shard of a group finished, and that together they ran each test once."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from pytest_gpushard.keys import join_key
from pytest_gpushard.merge.verify.coverage import Coverage, check_coverage
from pytest_gpushard.merge.verify.groups import Chosen
from pytest_gpushard.merge.verify.lost_tests import (
    cut_groups,
    failed_then_skipped,
    failed_tries,
    lost_gpus,
)
from pytest_gpushard.merge.verify.problems import Problem, Status, name_shards
from pytest_gpushard.merge.verify.queued import Credited
from pytest_gpushard.merge.verify.re_runs import other_inputs, unconfirmed_passes
from pytest_gpushard.model import Group, Receipt
from pytest_gpushard.receipts.chains import missing_links
from pytest_gpushard.receipts.reuse import failure_outside_tests
from pytest_gpushard.support.text import plural

_STOPS = {
    "maxfail": ("stopped at its limit of failures", Status.FAILED),
    "collection-error": ("stopped at an error in collection", Status.FAILED),
    "interrupted": ("was interrupted", Status.INCOMPLETE),
    "error": ("stopped with an error", Status.INCOMPLETE),
    "finished": ("ended early", Status.INCOMPLETE),
    None: ("died, or its receipt is cut off: it has no closing record", Status.INCOMPLETE),
}
"""This maps the reason why a shard stopped to the words and the status of its problem."""


def find_problems(group: Group, chosen: Chosen, coverage: Coverage) -> list[Problem]:
    """Run the checks on one group, and return the problems that they find."""
    planned = [receipt for receipt in chosen.latest.values() if receipt.plan]
    listed = _with_all_files(chosen)
    has_all_shards = len(listed) == group.num_shards
    problems: list[Problem] = []
    if not chosen.follows_up and not chosen.queue:
        problems += _missing_shards(group, chosen, coverage)
    problems += [*_ambiguous_shards(chosen), *lost_gpus(chosen)]
    for shard in sorted(chosen.latest):
        receipt = chosen.latest[shard]
        if chosen.queue:
            problems += _running_tests(receipt, chosen.queue.unrun)
            problems += _failures_outside_tests(receipt.as_written)
        elif missing := missing_links(receipt, chosen.earlier_of(shard)):
            problems.append(_missing_attempt(receipt, missing))
        else:
            problems += _shard_problems(receipt)
    if chosen.queue:
        # A shard that the queue refused has its own problem, which explains its other plan.
        joined = [each for each in planned if each.plan and (each.plan.queue or each.attempts)]
        problems += [*_queue_problems(group, chosen.queue), *_other_plans(group, joined, coverage)]
    elif plan_problems := _other_plans(group, planned, coverage, has_all_shards):
        # Different plans explain any lost or repeated tests, so those are not reported again.
        problems += plan_problems
    else:
        problems += _other_tests(coverage, has_all_shards)
    problems += other_inputs(chosen)
    if unconfirmed := list(unconfirmed_passes(chosen)):
        # It explains why these shards failed, so that is not reported too.
        explained = [("exit-status", each.shards) for each in unconfirmed]
        problems = [each for each in problems if (each.kind, each.shards) not in explained]
        problems += unconfirmed
    if not problems:
        problems += [*failed_then_skipped(chosen), *failed_tries(chosen), *cut_groups(listed)]
    needs_tests = not group.mode_rules.selects_tests and not chosen.follows_up
    found_any = any(file.owned or file.status == "error" for r in listed for file in r.files)
    if needs_tests and not found_any and not problems:
        message, fix = "no test was selected.", "Check the paths, the filters and skipped files."
        problems.append(Problem("no-tests", message, fix, status=Status.FAILED))
    return problems


def coverage_of(group: Group, chosen: Chosen) -> Coverage:
    """Compare the tests of a group's shards. Tests that ``--lf`` left out do not count as lost."""
    if chosen.queue:  # ``credit`` has compared them.
        return Coverage()
    receipts = _with_all_files(chosen)
    if not group.partial:
        return check_coverage(receipts)
    if any(receipt.header.command is None for receipt in receipts):
        return Coverage()  # Release 0.1.0 did not record what --lf left out.
    coverage = check_coverage(receipts)
    for file in (file for receipt in receipts for file in receipt.files):
        for name in file.left_out:
            coverage.lost.pop(join_key(file.path, name), None)
            coverage.unshared.pop(join_key(file.path, name), None)
    return coverage


def _with_all_files(chosen: Chosen) -> list[Receipt]:
    """Return the latest receipts whose list of files is known to be whole."""
    return [each for each in chosen.latest.values() if each.lists_all_files]


def _missing_shards(group: Group, chosen: Chosen, coverage: Coverage) -> Iterator[Problem]:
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
    tests = (*coverage.lost, *coverage.uncollected_files)
    yield Problem("missing-shard", message + ".", fix, missing, tests)


def _ambiguous_shards(chosen: Chosen) -> Iterator[Problem]:
    """Yield a problem for each shard that two different jobs ran.

    Otherwise the later job would count as a re-run, and hide the failures of the earlier one.
    """
    kinds = defaultdict(set)
    for header in (receipt.header for receipt in (*chosen.earlier, *chosen.latest.values())):
        kinds[header.shard, header.origin].add((header.origin.run and header.job, header.platform))
    for shard in sorted({shard for (shard, _), found in kinds.items() if len(found) > 1}):
        message = f"two different jobs of this run each ran shard {shard}."
        fix = "Give each kind of job its own --gpushard-config or --gpushard-tag."
        yield Problem("ambiguous-shard", message, fix, (shard,))


def _missing_attempt(receipt: Receipt, missing: list[str]) -> Problem:
    """Return the problem of a resumed shard that builds on receipts which the merge lacks."""
    shard = receipt.header.shard
    message = (
        f"shard {shard} of {receipt.header.group.num_shards} resumed an earlier attempt, whose "
        f"receipt is missing or of other code (id {', '.join(missing)})."
    )
    fix = (
        "Bring the .gpushard/runs of every attempt to the merge, "
        f"or run shard {shard} again without --gpushard-resume."
    )
    found = {attempt.key for attempt in receipt.attempts}
    tests = tuple(key for key in receipt.reused if key not in found)
    return Problem("missing-attempt", message, fix, (shard,), tests)


def _shard_problems(receipt: Receipt) -> Iterator[Problem]:
    """Yield a problem if a shard stopped early, ended with an error or repeated tests."""
    shard, closing = receipt.header.shard, receipt.closing
    name = f"shard {shard} of {receipt.header.group.num_shards}"
    # A count above 0 means that a test did not run, and below 0 that it ran too often.
    remaining = Counter(join_key(file.path, test) for file in receipt.files for test in file.owned)
    remaining.subtract(Counter(attempt.key for attempt in receipt.attempts if attempt.final))
    unfinished = tuple(remaining.elements())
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
        yield from _failures_outside_tests(receipt)
    if extra := tuple(key for key, count in remaining.items() if count < 0):
        message = f"{name} ran {plural(len(extra), 'test')} more often than planned."
        fix = "Turn off the plugin that repeats tests, and use --reruns for retries."
        yield Problem("ran-twice", message, fix, (shard,), extra)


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


def _failures_outside_tests(receipt: Receipt) -> Iterator[Problem]:
    """Yield a problem if a shard failed in a way that the verdicts of its tests do not show."""
    shard = receipt.header.shard
    name = f"shard {shard} of {receipt.header.group.num_shards}"
    if late := [attempt for attempt in receipt.attempts if attempt.cause == "teardown"]:
        message = f"on {name}, a shared fixture failed to tear down: {late[0].message}"
        fix, tests = "Look at the fixtures of these tests.", tuple(each.key for each in late)
        yield Problem("teardown-error", message, fix, (shard,), tests, Status.FAILED)
    elif not receipt.has_failure and (failure := failure_outside_tests(receipt)):
        fix = f"Read its log, then run shard {shard} again."
        yield Problem("exit-status", f"{name} {failure}", fix, (shard,), status=Status.FAILED)


def _queue_problems(group: Group, queue: Credited) -> Iterator[Problem]:
    """Yield problems for tests that a queue left without a verdict. Any shard may stop early."""
    receipts = queue.latest
    if queue.unshared and not any(f.status == "error" for r in receipts.values() for f in r.files):
        shards = tuple(sorted(set().union(*queue.unshared.values())))
        tests = plural(len(queue.unshared), "test")
        message = f"{name_shards(shards)} did not collect {tests} that others did."
        fix = "Give every shard the same checkout and packages, and start a new CI run."
        yield Problem("other-tests", message, fix, shards, tuple(queue.unshared))
    if queue.is_known and not queue.unrun:
        return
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
        yield Problem("not-run", message, fix, shards, tuple(queue.unrun), Status.FAILED)
    else:
        yield Problem("lost-tests", message, fix, shards, tuple(queue.unrun))


def _other_plans(
    group: Group, receipts: list[Receipt], coverage: Coverage, has_all_shards: bool = False
) -> list[Problem]:
    """Return a problem if some shards used a different plan from the rest."""
    shards_by_digest = defaultdict(list)
    for receipt in sorted(receipts, key=lambda each: each.header.shard):
        assert receipt.plan
        shards_by_digest[receipt.plan.digest].append(receipt.header.shard)
    if len(shards_by_digest) < 2:
        return []
    usual = max(shards_by_digest, key=lambda digest: len(shards_by_digest[digest]))
    odd = {digest: shards for digest, shards in shards_by_digest.items() if digest != usual}
    shards = tuple(sorted(shard for each in odd.values() for shard in each))
    effects = []
    if has_all_shards and coverage.lost:
        effects.append(f"{plural(len(coverage.lost), 'test')} never ran")
    if has_all_shards and coverage.uncollected_files:
        effects.append(f"no shard collected {len(coverage.uncollected_files):,} of the files")
    if coverage.repeated:
        effects.append(f"{plural(len(coverage.repeated), 'test')} ran twice")
    consequence = f", so {' and '.join(effects)}" if effects else ""
    message = (
        f"{name_shards(shards)} of {group.num_shards} used other timings, files or settings "
        f"(plan {', '.join(odd)}, the rest {usual}){consequence}."
    )
    fix = (
        "Give every shard the same checkout and gpushard-timings.json, "
        f"then re-run {name_shards(shards)}."
    )
    tests = []
    if has_all_shards:
        tests = [*coverage.lost, *coverage.uncollected_files]
    return [Problem("other-plan", message, fix, shards, (*tests, *coverage.repeated))]


def _other_tests(coverage: Coverage, has_all_shards: bool) -> list[Problem]:
    """Return problems for tests that were lost or repeated though the shards shared a plan."""
    usual_fix = (
        "Give every shard the same checkout and packages. Where a function's ids change from "
        "run to run, name it in --gpushard-together."
    )
    findings: list[tuple[str, Mapping[str, set[int]], str]] = [
        (
            "other-files",
            coverage.unmet_files,
            "{shards} did not find files that other shards found.",
        ),
        ("ran-twice", coverage.repeated, "{tests} ran more than once, on {shards}."),
    ]
    if has_all_shards:
        findings += [
            ("lost-tests", coverage.lost, "{tests} seen by {shards} never ran."),
            ("other-tests", coverage.unshared, "{shards} did not collect {tests} that others did."),
        ]
    problems = []
    for kind, found, template in findings:
        if found:
            shards = tuple(sorted(set().union(*found.values())))
            message = template.format(shards=name_shards(shards), tests=plural(len(found), "test"))
            problems.append(Problem(kind, message, usual_fix, shards, tuple(found)))
    if coverage.split_groups:
        shards = tuple(sorted(set().union(*coverage.split_groups.values())))
        message = f"{name_shards(shards)} each ran a part of tests that must run in one process."
        fix = "Give these tests the same xdist_group or dependency marks on every shard."
        problems.append(Problem("split-group", message, fix, shards, tuple(coverage.split_groups)))
    if has_all_shards and coverage.lost_values:
        shards = tuple(sorted(set().union(*coverage.lost_values.values())))
        message = (
            f"{name_shards(shards)} gave the same ids to different parameter values, "
            "so some values of these functions never ran."
        )
        fix = "Their values come in a random order, as from a set. Use sorted() on them."
        problems.append(Problem("lost-values", message, fix, shards, tuple(coverage.lost_values)))
    if has_all_shards and coverage.uncollected_files:
        message = "no shard collected these files: each left them to another shard."
        problems.append(
            Problem("lost-files", message, usual_fix, (), tuple(coverage.uncollected_files))
        )
    return problems
