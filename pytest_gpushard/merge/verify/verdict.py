"""Run the checks on each group of receipts, and combine the results into one verdict."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pytest_gpushard.code_coverage.combining import Total
from pytest_gpushard.flaky.detection import Flake, find_flakes, find_polluted
from pytest_gpushard.merge.causes import Failed, FailureCause, Precedent, as_attempt, by_cause
from pytest_gpushard.merge.verify.checks import coverage_of, find_problems
from pytest_gpushard.merge.verify.groups import Chosen, by_group, of_one_run
from pytest_gpushard.merge.verify.limits import unproved
from pytest_gpushard.merge.verify.problems import Problem, Status
from pytest_gpushard.merge.verify.stale_receipts import (
    failed_starts,
    outdated,
    since_last_edit,
    unaccompanied_start_notes,
    without_strays,
)
from pytest_gpushard.model import Attempt, FileRecord, FileStatus, Group, Receipt
from pytest_gpushard.receipts.chains import without_copies
from pytest_gpushard.support.text import plural

_KINDS_WHERE_ALL_TESTS_RAN = (
    *("exit-status", "teardown-error", "flaky", "cut-group"),
    *("low-coverage", "unknown-coverage"),
)


@dataclass(frozen=True)
class Verdict:
    """A verdict holds the results of all groups of one run."""

    groups: Sequence["GroupVerdict"]
    set_aside: Sequence[Receipt]
    """These receipts were ignored, because they belong to other runs or commits."""
    problems: Sequence[Problem]
    """These are the problems that belong to no single group."""

    @property
    def counted_groups(self) -> list["GroupVerdict"]:
        """Return the groups, except ``--lf`` runs whose tests a full run already counts."""
        full = {each.group for each in self.groups if not each.group.partial}
        return [each for each in self.groups if each.group in full or each.group.whole not in full]

    @property
    def unmatched_entries(self) -> list[str]:
        """Return the entries of the disabled lists that match no test on any shard.

        Return none if a group is incomplete, because its missing tests might match.
        """
        if any(each.status is Status.INCOMPLETE for each in self.groups):
            return []
        listed = [test for each in self.groups for r in each.receipts for test in r.listed]
        return sorted({each.test for each in listed} - {e.test for e in listed if e.matched})

    @property
    def status(self) -> Status:
        """Return the status of the merge. Unstable groups do not affect it."""
        counted = [each.status for each in self.groups if not each.unstable]
        return max([Status.PASSED, *counted, *(each.status for each in self.problems)])


@dataclass(frozen=True)
class GroupVerdict:
    """A group verdict holds the results of one group: the shards that split one suite."""

    group: Group
    receipts: Sequence[Receipt]
    """These are the latest receipts of the shards, in the order of the shards.

    A resumed one also holds the results that it reuses, so each has a verdict for all its tests.
    """
    earlier: Sequence[Receipt]
    """These are the receipts that a re-run of the same shard replaced."""
    problems: Sequence[Problem]
    unstable: bool = False
    """If True, the CI matrix allows this group to fail without failing the merge."""
    unproved: Sequence[str] = ()
    """These notes say what the receipts do not prove. They do not fail the merge."""
    polluted: Mapping[str, str] = field(default_factory=dict)
    """This maps the key of each likely polluted test to its bisect command."""
    coverage: Total | None = None
    """This is the code coverage of all shards together, if they measured it."""
    ran_twice: Sequence[str] = ()
    """A queue gave these tests to a second shard, as after a lease expired."""
    newly_skipped: Mapping[str, str] = field(default_factory=dict)
    """This maps each test that passed in the last recorded run, and now skips, to the reason."""
    precedents: Mapping[str, Precedent] = field(default_factory=dict)
    """This maps the key of a failure to what earlier runs show about it."""
    new_leaks: Collection[str] = ()
    """These tests leaked, and the history had not seen that."""

    def with_problems(self, *problems: Problem) -> "GroupVerdict":
        """Return this verdict with further problems."""
        return replace(self, problems=[*self.problems, *problems])

    def with_unproved(self, limit: str) -> "GroupVerdict":
        """Return this verdict with one more thing that it does not prove."""
        return replace(self, unproved=[*self.unproved, limit])

    @property
    def as_written(self) -> list[Receipt]:
        """Return the earlier and then the latest receipts, each with only its own attempts."""
        return [*self.earlier, *(each.as_written for each in self.receipts)]

    @cached_property
    def finals(self) -> list[Attempt]:
        """Return the final attempt of each test."""
        return [each for receipt in self.receipts for each in receipt.attempts if each.final]

    @property
    def attempts_by_shard(self) -> dict[int, Sequence[Attempt]]:
        """Return each shard's attempts, with the retries that came before the verdicts."""
        return {receipt.header.shard: receipt.attempts for receipt in self.receipts}

    @cached_property
    def failures(self) -> list[Attempt]:
        """Return the final attempts that failed and were not allowed to."""
        return [attempt for attempt in self.finals if attempt.fails_the_job]

    @property
    def failures_by_shard(self) -> list[tuple[Receipt, Attempt]]:
        """Return each failure as a pair of its receipt and its attempt."""
        if not self.failures:
            return []
        return [(r, each) for r in self.receipts for each in r.attempts if each.fails_the_job]

    @cached_property
    def causes(self) -> list[FailureCause]:
        """Return the broken files and the failures, grouped by cause."""
        files = {f.path: (r, f) for r in self.receipts for f in r.files if f.status == "error"}
        failures = [(receipt, as_attempt(file)) for receipt, file in files.values()]
        failures += self.failures_by_shard
        return by_cause(Failed(r, each, self.precedents.get(each.key)) for r, each in failures)

    @cached_property
    def leaks(self) -> list[Attempt]:
        """Return the final attempts that leaked memory."""
        return [attempt for attempt in self.finals if attempt.leaked]

    @cached_property
    def flakes(self) -> list[Flake]:
        """Return the tests that both failed and passed, in one job or across its re-runs."""
        return find_flakes([attempt for receipt in self.as_written for attempt in receipt.attempts])

    @cached_property
    def broken_files(self) -> list[FileRecord]:
        """Return the files that could not be collected."""
        return self.files_with("error")

    def files_with(self, status: FileStatus) -> list[FileRecord]:
        """Return the files that have this status on any shard, each once."""
        files = (file for receipt in self.receipts for file in receipt.files)
        return list({file.path: file for file in files if file.status == status}.values())

    @property
    def outcomes(self) -> Counter[str]:
        """Count the tests by outcome. An allowed failure counts as ``excused``."""
        return Counter("excused" if a.failed and a.excused else a.outcome for a in self.finals)

    @property
    def planned(self) -> int:
        """Return the number of tests that the shards had to run."""
        return sum(len(file.owned) for receipt in self.receipts for file in receipt.files)

    @property
    def is_complete(self) -> bool:
        """Return True if each selected test ran exactly once, whatever its outcome."""
        return not self.broken_files and all(
            each.kind in _KINDS_WHERE_ALL_TESTS_RAN for each in self.problems
        )

    @property
    def is_whole_suite(self) -> bool:
        """Return whether no selection narrowed the run, so that an absent test is a missing one."""
        is_narrowed = any(each.plan and each.plan.selected_by for each in self.receipts)
        return not (is_narrowed or self.group.partial or self.group.mode_rules.selects_tests)

    @property
    def gives_timings(self) -> bool:
        """Return whether the run shows how long the whole suite takes."""
        return self.is_complete and self.is_whole_suite and self.group.mode_rules.gives_timings

    @property
    def status(self) -> Status:
        """Return the worst status among the group's tests, files and problems."""
        failed = Status.FAILED if self.failures or self.broken_files else Status.PASSED
        return max([failed, *(problem.status for problem in self.problems)])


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


def _marked(
    group: GroupVerdict, groups: Sequence[GroupVerdict], set_aside: Sequence[Receipt]
) -> GroupVerdict:
    """Return the group with its likely polluted tests."""
    same_run = (receipt for each in groups if each is not group for receipt in each.as_written)
    return replace(group, polluted=find_polluted(group.as_written, same_run, set_aside))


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
    receipts = [chosen.latest[shard] for shard in sorted(chosen.latest)]
    coverage = coverage_of(group, chosen)
    problems = [*find_problems(group, chosen, coverage), *failed_starts(notes, group, finished)]
    limits = list(unproved(group, receipts, coverage.unmatched))
    twice = chosen.queue.ran_twice if chosen.queue else ()
    return GroupVerdict(group, receipts, chosen.earlier, problems, unproved=limits, ran_twice=twice)


def failing_on_flakes(verdict: Verdict, is_strict: Callable[[str], bool]) -> Verdict:
    """Add a problem to each group that has flaky tests, if ``is_strict`` accepts its config."""

    def judge(group: GroupVerdict) -> GroupVerdict:
        keys = tuple(flake.key for flake in group.flakes if not flake.first_failure.excused)
        if not keys or not is_strict(group.group.config):
            return group
        message = f"fail-on-flaky is set, and {plural(len(keys), 'test')} both failed and passed."
        problem = Problem("flaky", message, "Fix or quarantine them.", (), keys, Status.FAILED)
        # Flaky tests explain why a shard exited with an error, so that is not reported too.
        others = [each for each in group.problems if each.kind != "exit-status"]
        return replace(group, problems=[*others, problem])

    return replace(verdict, groups=[judge(group) for group in verdict.groups])
