"""Write a merge's verdict in Markdown, and show it on GitHub."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from pytest_gpushard.benchmarks.report import against_baseline, figures, label
from pytest_gpushard.errors import Warn
from pytest_gpushard.github.actions import (
    MAX_ANNOTATIONS,
    MAX_COMMENT_BYTES,
    annotation,
    keep_comment,
    summary_room,
    write_summary,
)
from pytest_gpushard.keys import split_key
from pytest_gpushard.leaks.verdict import by_size, growth_summary
from pytest_gpushard.merge.reports.terminal import feature_lines, headline, outcome_counts
from pytest_gpushard.merge.verdict import FailureCause, GroupVerdict, Precedent, Problem, Verdict
from pytest_gpushard.model import Shard
from pytest_gpushard.support.commands import Reproduction, reproduction
from pytest_gpushard.support.text import code, duration, fenced, fit, plural

_MOST_LISTED = 100
_MOST_TESTS_OF_A_PROBLEM = 10
_MOST_TESTS_OF_A_CAUSE = 50


def summary_blocks(verdict: Verdict) -> Iterator[str]:
    """Yield the blocks of the summary, the most important first, since its end may be cut off."""
    yield f"## gpushard {headline(verdict)}"
    yield from map(_problem, verdict.problems)
    for group in verdict.groups:
        note = " It is unstable, and cannot fail the merge." if group.unstable else ""
        yield (
            f"**{code(group.group.describe())}**: {group.planned:,} planned, "
            f"{len(group.finals):,} ran: {outcome_counts(group)}.{note}"
        )
        yield from map(_problem, group.problems)
        yield from (fenced(f"Not proved: {limit}") for limit in group.unproved)
        yield _shard_table(group.shards)
        yield from map(code, group.time_spent.lines())
        yield from map(code, feature_lines(group)[:_MOST_LISTED])
        if group.coverage:
            yield group.coverage.describe()
    for group in verdict.groups:
        name = f" in {code(group.group.describe())}" if len(verdict.groups) > 1 else ""
        yield from _section(f"Failures{name}", [_cause(group, each) for each in group.causes])
        yield from _section(f"Flaky tests{name}", list(_flakes(group)))
        skips = [f"- {code(key)}: {code(why)}" for key, why in group.newly_skipped.items()]
        yield from _section(f"Tests that passed in the last recorded run and now skip{name}", skips)
        yield from _section(f"Ran twice{name}", [f"- {code(key)}" for key in group.ran_twice])
        yield from _section(f"Leaks{name}", list(_leaks(group)))
        yield from _section(f"Regressions and stale baselines{name}", list(_changes(group)))
    unmatched = [f"- {code(entry)}" for entry in verdict.unmatched_entries]
    yield from _section("Disabled entries that matched no test", unmatched)


def _section(title: str, blocks: list[str]) -> Iterator[str]:
    if blocks:
        yield f"### {title}"
        yield from blocks[:_MOST_LISTED]
    if len(blocks) > _MOST_LISTED:
        yield f"And {len(blocks) - _MOST_LISTED:,} more."


def _problem(problem: Problem) -> str:
    tests = islice(problem.tests, _MOST_TESTS_OF_A_PROBLEM)
    return fenced("\n".join([problem.message, *(f"  {test}" for test in tests), problem.cure]))


def _shard_table(shards: Iterable[Shard]) -> str:
    rows = ["| Shard | Tests | Expected | Actual |", "|---|--:|--:|--:|"]
    for shard in shards:
        receipt = shard.receipt
        expected = receipt.plan.expected_seconds if receipt.plan else None
        cells = (
            f"{receipt.header.shard}/{receipt.header.group.num_shards}",
            f"{len(shard.finals):,}",
            "unknown" if expected is None else duration(expected),
            duration(receipt.seconds),
        )
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def _cause(group: GroupVerdict, cause: FailureCause) -> str:
    """Return a block with the message, the tests that have it, and a command for the first."""
    first = cause.failures[0]
    key = first.attempt.key
    command = _commands(reproduction(first.receipt, first.attempt))
    message = code(cause.message) + _precedent(cause.precedent)
    if len(cause.failures) == 1:
        shard = "" if first.is_file else f"\nOn shard {first.receipt.header.shard}:"
        return f"{code(key)}: {message}{shard}\n{command}{_pollution(group, key)}"
    lines = [f"**{cause.count}**: {message}"]
    for each in cause.failures[:_MOST_TESTS_OF_A_CAUSE]:
        line = f"- {code(each.attempt.key)}"
        if not each.is_file:
            line += f" on shard {each.receipt.header.shard}"
        if own := cause.own_message(each):
            line += f": {code(own)}"
        if not cause.precedent:
            line += _precedent(each.precedent)
        lines.append(line + _pollution(group, each.attempt.key))
    if (rest := len(cause.failures) - _MOST_TESTS_OF_A_CAUSE) > 0:
        lines.append(f"- and {rest:,} more")
    return "\n".join([*lines, "", "To run the first:", command])


def _commands(commands: Reproduction) -> str:
    lines = [fenced(commands.command, "sh")]
    if commands.in_order:
        lines += ["Or without the tests before it:", fenced(commands.alone, "sh")]
    if commands.receipt:
        lines.append(f"A replay needs {code(commands.receipt)}, from the job's artifacts.")
    return "\n".join(lines)


def _precedent(precedent: Precedent | None) -> str:
    """Return a further line that says what earlier runs show, or else ""."""
    return f"\n**{code(precedent.text)}**" if precedent else ""


def _flakes(group: GroupVerdict) -> Iterator[str]:
    for flake in group.flakes:
        tally = f"failed {plural(flake.failures, 'time')}"
        if flake.key in group.order_dependent:
            tally = f"depends on its order, and {tally}"
        line = f"- {code(flake.key)} {tally}, first with {code(flake.first_failure.message)}"
        yield line + _pollution(group, flake.key)


def _pollution(group: GroupVerdict, key: str) -> str:
    """Return a further line with the bisect command if the test is likely polluted, or else ""."""
    if key not in group.polluted:
        return ""
    return f"\n**Likely polluted:** {code(group.polluted[key])}"


def _leaks(group: GroupVerdict) -> Iterator[str]:
    for each in by_size(group.leaks, "leak"):
        news = "**New:** " if each.key in group.new_leaks else ""
        yield f"- {news}{code(each.key)}: {code(growth_summary(each.growth))}"


def _changes(group: GroupVerdict) -> Iterator[str]:
    for attempt in group.finals:
        for each in attempt.measurements:
            if each.comparison in ("slower", "faster"):
                name = code(label(attempt, each))
                yield f"- {name}: {against_baseline(each)}; {code(figures(each))}"


def publish(verdict: Verdict, environ: Mapping[str, str], warn: Warn, *, comment: bool) -> None:
    """Write the step summary, if there is one. With ``comment``, also comment on the PR."""
    if environ.get("GITHUB_STEP_SUMMARY"):
        blocks = summary_blocks(verdict)
        write_summary(environ, fit(blocks, summary_room(environ)), warn)
    if comment:
        blocks = summary_blocks(verdict)
        markdown = fit(blocks, MAX_COMMENT_BYTES)
        keep_comment(environ, "merge", markdown, warn, subject=_subject(verdict))


def _subject(verdict: Verdict) -> str:
    """Return what was tested and on which GPUs, in words that stay the same from push to push."""
    groups = {each.group.describe() for each in verdict.groups}
    devices = {shard.header.device for each in verdict.groups for shard in each.shards}
    return repr([sorted(groups), sorted(devices)])


def annotations(verdict: Verdict, root: Path, environ: Mapping[str, str]) -> list[str]:
    """Return as many error and warning annotations as a step may make, or none outside Actions."""
    if environ.get("GITHUB_ACTIONS") != "true":
        return []
    folder = Path(os.path.relpath(root, environ.get("GITHUB_WORKSPACE") or root))
    return [
        line
        for level, unstable in (("error", False), ("warning", True))
        for line in islice(_annotate(verdict, folder, level, unstable), MAX_ANNOTATIONS)
    ]


def _annotate(verdict: Verdict, folder: Path, level: str, unstable: bool) -> Iterator[str]:
    groups = [each for each in verdict.groups if each.unstable == unstable]
    general = () if unstable else verdict.problems
    for problem in (*general, *(problem for each in groups for problem in each.problems)):
        yield annotation(level, f"{problem.message} {problem.cure}", title="gpushard")
    for group in groups:
        yield from (_annotate_cause(cause, folder, level) for cause in group.causes)


def _annotate_cause(cause: FailureCause, folder: Path, level: str) -> str:
    """Annotate only the first failure, so that one cause cannot use up the step's annotations."""
    first = cause.failures[0]
    attempt = first.attempt
    lines = [attempt.details[-2000:] if first.is_file else attempt.message]
    if first.precedent:
        lines.append(first.precedent.text)
    if len(cause.failures) > 1:
        lines.append(f"This is the first of {cause.count} with this error.")
    lines.append(f"Reproduce it with: {reproduction(first.receipt, attempt).command}")
    place = (folder / split_key(attempt.key)[0]).as_posix()
    title = "Not collected" if first.is_file else attempt.key
    return annotation(level, "\n".join(lines), file=place, line=attempt.line, title=title)
