"""Present a merge's verdict as lines for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from pytest_gpushard.affected.report import unaffected_text
from pytest_gpushard.benchmarks.report import measurement_lines
from pytest_gpushard.flaky.detection import flake_line
from pytest_gpushard.merge.features import FEATURES
from pytest_gpushard.merge.verdict import (
    Failed,
    FailureCause,
    GroupVerdict,
    Problem,
    Status,
    Verdict,
)
from pytest_gpushard.model import Group, Shard
from pytest_gpushard.support.commands import reproduction
from pytest_gpushard.support.text import duration, listing, one_line, plural

_MOST_FAILURES = 50


def verdict_lines(verdict: Verdict) -> Iterator[str]:
    """Yield the terminal report: each group, and then what concerns the whole run."""
    for group in verdict.groups:
        yield from _group_lines(group)
    for problem in verdict.problems:
        yield from _problem_lines(problem)
    if unmatched := verdict.unmatched_entries:
        yield f"{plural(len(unmatched), 'disabled entry', 'disabled entries')} matched no test:"
        yield from listing(unmatched, limit=20)
    if verdict.set_aside:
        yield f"Set aside: {plural(len(verdict.set_aside), 'receipt')} of other runs or commits."


def headline(verdict: Verdict) -> str:
    """Return the verdict in one line, such as ``passed: 12 tests ran exactly once``."""
    line = _result(verdict)
    if skipped := sum(len(group.newly_skipped) for group in verdict.groups):
        line += f"; {plural(skipped, 'test')} newly skipped"
    return line


def _result(verdict: Verdict) -> str:
    # An unstable group counts only if it passed.
    groups = [group for group in verdict.groups if not group.unstable or not group.status]
    counted = [group for group in verdict.counted_groups if not group.unstable or not group.status]
    ran = sum(len(group.finals) for group in counted)
    if verdict.status is Status.PASSED:
        if not verdict.groups:
            return "passed: no job was required to run, and none did"
        if ignored := len(verdict.groups) - len(groups):
            return f"passed: {plural(ran, 'test')}, but {plural(ignored, 'unstable group')} failed"
        # A mode that selects its tests has a group of its own, and never claims the whole suite.
        if not all(g.accounts_for_every_test or g.group.mode_rules.selects_tests for g in counted):
            return f"passed: {plural(ran, 'test')} of a partial run; the others are not proved"
        if unchecked := sum(bool(each.unchecked) for group in counted for each in group.finals):
            return f"passed: {plural(ran - unchecked, 'test')}; {unchecked:,} more not checked"
        if selected := [each for each in counted if each.unaffected]:
            count = sum(len(each.unaffected) for each in selected)
            return f"passed: {ran:,} ran; {unaffected_text(count, selected[0].unaffected_since)}"
        return f"passed: {plural(ran, 'test')} ran{_how_often(groups)}"
    if verdict.status is Status.INCOMPLETE:
        return "incomplete: the receipts do not show that every test ran once"
    # A test that failed both in a full run and under --lf counts once.
    failures: defaultdict[Group, Counter[str]] = defaultdict(Counter)
    for each in groups:
        failures[each.group.whole] |= Counter(attempt.key for _, attempt in each.failures)
    failed = sum(keys.total() for keys in failures.values())
    broken = sum(len(group.broken_files) for group in groups)
    causes = []
    if failed:
        causes.append(f"{failed:,} of {plural(ran, 'test')} failed")
    if broken:
        causes.append(f"{plural(broken, 'file')} could not be collected")
    return f"failed: {', '.join(causes) or 'see the problems listed'}"


def _how_often(groups: Sequence[GroupVerdict]) -> str:
    """Complete "12 tests ran". Say "exactly once" only if no test can have run again."""
    extra: defaultdict[Group, Counter[str]] = defaultdict(Counter)
    for each in groups:
        extra[each.group.whole] += each.table.extra_runs
        if each.group.partial:  # It follows a full run, which has these tests too.
            extra[each.group.whole].update(final.key for final in each.finals)
    counts = [count for own in extra.values() for count in own.values()]
    # A test whose id has changed since it first ran counts under both ids.
    repeated = min(len(counts), sum(len(each.finals) for each in groups))
    may_be_more = any(
        g.table.has_unrecorded_runs or g.group.mode_rules.confirms_tests for g in groups if g.finals
    )
    if counts and may_be_more:
        return f", at least {repeated:,} of them more than once"
    if counts:
        return f", {repeated:,} of them {'twice' if max(counts) == 1 else 'more than once'}"
    return ", some perhaps more than once" if may_be_more else " exactly once"


def outcome_counts(group: GroupVerdict) -> str:
    """Return a group's outcomes as text, such as ``10 passed, 2 skipped``."""
    counts = [f"{count:,} {outcome}" for outcome, count in group.outcomes.most_common()]
    return ", ".join(counts) or "no tests ran"


def feature_lines(group: GroupVerdict) -> list[str]:
    """Return what the features have to say about a group."""
    return [line for feature in FEATURES for line in feature.lines(group)]


def _group_lines(group: GroupVerdict) -> Iterator[str]:
    shards = plural(group.group.num_shards, "shard")
    if group.unstable:
        shards += ", unstable"
    yield one_line(f"{group.group.describe()}, {shards}: {outcome_counts(group)}")
    yield from listing(map(_shard_line, group.shards), limit=32)
    resumed = {each for receipt in group.table.latest for each in receipt.resumes}
    if replaced := sum(each.header.id not in resumed for each in group.table.earlier):
        yield f"  {plural(replaced, 'earlier attempt')} replaced by a re-run"
    yield from listing(f"SKIPPED {f.path} - {f.message}" for f in group.files_with("skipped"))
    for cause in group.causes[:_MOST_FAILURES]:
        yield from _cause_lines(group, cause)
        first = cause.failures[0]
        which = "it" if len(cause.failures) == 1 else "the first"
        yield one_line(
            f"    reproduce {which}: {reproduction(first.receipt, first.attempt).command}"
        )
    yield from _rest(sum(len(cause.failures) for cause in group.causes[_MOST_FAILURES:]), "  ")
    yield from (f"  {line}" for line in measurement_lines(group.finals))
    for flake in group.flakes[:_MOST_FAILURES]:
        label = "ORDER-DEPENDENT" if flake.key in group.order_dependent else "FLAKY"
        yield f"  {one_line(flake_line(flake, label))}"
        yield from _pollution_lines(group, flake.key, "    ")
    yield from _rest(len(group.flakes) - _MOST_FAILURES, "  ")
    if skipped := group.newly_skipped:
        yield f"  {plural(len(skipped), 'test')} passed in the last recorded run, and now skipped:"
        lines = (f"{key} - {reason}" for key, reason in skipped.items())
        yield from listing(lines, _MOST_FAILURES, indent="    ")
    yield from listing(f"RAN TWICE {key}" for key in group.ran_twice)
    yield from listing(group.time_spent.lines())
    yield from listing(feature_lines(group), limit=_MOST_FAILURES)
    if group.coverage:
        yield from group.coverage.lines()
    yield from listing(f"Not proved: {limit}" for limit in group.unproved)
    for problem in group.problems:
        yield from _problem_lines(problem)


def _cause_lines(group: GroupVerdict, cause: FailureCause) -> Iterator[str]:
    """Yield a failure's line, or one line for several failures with their tests below it."""
    first = cause.failures[0]
    outcome, is_single = first.attempt.outcome.upper(), len(cause.failures) == 1
    if is_single:
        yield one_line(f"  {outcome} {first.attempt.key} - {cause.message}{_shard_of(first)}")
    else:
        yield one_line(f"  {outcome} {cause.count} - {cause.message}")
    if shared := cause.precedent:
        yield one_line(f"    {shared.text}")
    if is_single:
        yield from _pollution_lines(group, first.attempt.key, "    ")
        return
    for each in cause.failures[:_MOST_FAILURES]:
        text = " - ".join(filter(None, [each.attempt.key, cause.own_message(each)]))
        yield one_line(f"    {text}{_shard_of(each)}")
        if each.precedent and not shared:
            yield one_line(f"      {each.precedent.text}")
        yield from _pollution_lines(group, each.attempt.key, "      ")
    yield from _rest(len(cause.failures) - _MOST_FAILURES, "    ")


def _shard_of(failed: Failed) -> str:
    # Several shards may have tried to collect a file.
    return "" if failed.is_file else f" (shard {failed.receipt.header.shard})"


def _pollution_lines(group: GroupVerdict, key: str, indent: str) -> Iterator[str]:
    if key in group.polluted:
        yield one_line(f"{indent}likely polluted: {group.polluted[key]}")


def _rest(count: int, indent: str) -> Iterator[str]:
    if count > 0:
        yield f"{indent}and {count:,} more"


def _shard_line(shard: Shard) -> str:
    receipt, header = shard.receipt, shard.header
    expected = receipt.plan.expected_seconds if receipt.plan else None
    tests = plural(len(shard.finals), "test")
    line = f"shard {header.shard}/{header.group.num_shards}: {tests} in {duration(receipt.seconds)}"
    if header.queued and not receipt.closing:
        line += ", and then died"
    if reused := shard.reused:
        line += f", {reused:,} of them reused from earlier attempts"
    return line if expected is None else f"{line}, {duration(expected)} expected"


def _problem_lines(problem: Problem) -> Iterator[str]:
    yield one_line(f"gpushard: {problem.message}")
    if problem.kind != "newly-skipped":  # The group's lines have named them, with their reasons.
        yield from listing(problem.tests)
    yield one_line(f"  {problem.cure}")
