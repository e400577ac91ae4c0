"""Present a merge's verdict as lines for a terminal, and as JSON data for programs."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import Any

from pytest_gpushard.benchmarks.report import measurement_lines
from pytest_gpushard.flaky.detection import flake_line
from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.merge.causes import Failed, FailureCause
from pytest_gpushard.merge.features import FEATURES
from pytest_gpushard.merge.verify import GroupVerdict, Problem, Status, Verdict
from pytest_gpushard.model import DEFAULT_CONFIG, Group, Receipt
from pytest_gpushard.support.secrets import MASK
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
        if any(each.group.partial for each in counted):
            return f"passed: {plural(ran, 'test')} of a partial run; the others are not proved"
        if twice := sum(len(group.ran_twice) for group in counted):
            return f"passed: {plural(ran, 'test')} ran, {twice:,} of them twice"
        new = sum(a.repeat and a.number > 1 for group in counted for a in group.finals)
        repeats = f", apart from the repeats of {plural(new, 'new test')}" if new else ""
        return f"passed: {plural(ran, 'test')} ran exactly once{repeats}"
    if verdict.status is Status.INCOMPLETE:
        return "incomplete: the receipts do not show that every test ran once"
    # A test that failed both in a full run and under --lf counts once.
    failures: defaultdict[Group, Counter[str]] = defaultdict(Counter)
    for each in groups:
        failures[each.group.whole] |= Counter(attempt.key for attempt in each.failures)
    failed = sum(keys.total() for keys in failures.values())
    broken = sum(len(group.broken_files) for group in groups)
    causes = []
    if failed:
        causes.append(f"{failed:,} of {plural(ran, 'test')} failed")
    if broken:
        causes.append(f"{plural(broken, 'file')} could not be collected")
    return f"failed: {', '.join(causes) or 'see the problems listed'}"


def outcome_counts(group: GroupVerdict) -> str:
    """Return a group's outcomes as text, such as ``10 passed, 2 skipped``."""
    counts = [f"{count:,} {outcome}" for outcome, count in group.outcomes.most_common()]
    return ", ".join(counts) or "no tests ran"


def feature_lines(group: GroupVerdict) -> list[str]:
    """Return what the features have to say about a group."""
    return [line for feature in FEATURES for line in feature.lines(group)]


def rerun_command(receipt: Receipt, key: str) -> str:
    """Return the shell command that runs one test as its job did, from that job's folder."""
    header, group = receipt.header, receipt.header.group
    if MASK in key.partition("[")[2]:  # pytest does not know the masked id.
        key = key.partition("[")[0]
    if header.root != header.cwd:
        file, name = split_key(key)
        key = join_key(os.path.relpath(os.path.join(header.root, file), header.cwd), name)
    # pytest would read a leading "-" as an option, and "@" as a file of arguments.
    words = ["pytest", f"./{key}" if key.startswith(("-", "@")) else key]
    if group.config != DEFAULT_CONFIG:
        words.append(f"--gpushard-config={group.config}")
    if group.mode != Group().mode:
        words.append(f"--gpushard-mode={group.mode}")
    # This turns the plugin on, and keeps the receipt out of the next merge and the history.
    words.append("--gpushard-dir=.gpushard/alone")
    return shlex.join(chain(words, *header.options))


def replay_command(receipt: Receipt, key: str) -> str:
    """Return the shell command that runs a test after those that its worker had run."""
    name = os.path.relpath(receipt.source)
    words = ["pytest", f"--gpushard-replay={name}", f"--gpushard-replay-until={key}"]
    return shlex.join(chain(words, *receipt.header.options))


def _group_lines(group: GroupVerdict) -> Iterator[str]:
    shards = plural(group.group.num_shards, "shard")
    if group.unstable:
        shards += ", unstable"
    yield one_line(f"{group.group.describe()}, {shards}: {outcome_counts(group)}")
    yield from listing(map(_shard_line, group.receipts), limit=32)
    resumed = {each for receipt in group.receipts for each in receipt.resumes}
    if replaced := sum(each.header.id not in resumed for each in group.earlier):
        yield f"  {plural(replaced, 'earlier attempt')} replaced by a re-run"
    yield from listing(f"SKIPPED {f.path} - {f.message}" for f in group.files_with("skipped"))
    for cause in group.causes[:_MOST_FAILURES]:
        yield from _cause_lines(group, cause)
    yield from _rest(sum(len(cause.failures) for cause in group.causes[_MOST_FAILURES:]), "  ")
    yield from (f"  {line}" for line in measurement_lines(group.finals))
    for flake in group.flakes[:_MOST_FAILURES]:
        yield f"  {one_line(flake_line(flake))}"
        yield from _pollution_lines(group, flake.key, "    ")
    yield from _rest(len(group.flakes) - _MOST_FAILURES, "  ")
    if skipped := group.newly_skipped:
        yield f"  {plural(len(skipped), 'test')} passed in the last recorded run, and now skipped:"
        lines = (f"{key} - {reason}" for key, reason in skipped.items())
        yield from listing(lines, _MOST_FAILURES, indent="    ")
    yield from listing(f"RAN TWICE {key}" for key in group.ran_twice)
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


def _shard_line(receipt: Receipt) -> str:
    header = receipt.header
    expected = receipt.plan.expected_seconds if receipt.plan else None
    tests = plural(sum(attempt.final for attempt in receipt.attempts), "test")
    line = f"shard {header.shard}/{header.group.num_shards}: {tests} in {duration(receipt.seconds)}"
    if header.queued and not receipt.closing:
        line += ", and then died"
    if reused := len(receipt.reused):
        line += f", {reused:,} of them reused from earlier attempts"
    return line if expected is None else f"{line}, {duration(expected)} expected"


def _problem_lines(problem: Problem) -> Iterator[str]:
    yield one_line(f"gpushard: {problem.message}")
    if problem.kind != "newly-skipped":  # The group's lines have named them, with their reasons.
        yield from listing(problem.tests)
    yield one_line(f"  {problem.cure}")


def verdict_data(verdict: Verdict) -> dict[str, Any]:
    """Return the verdict as the data that ``--json`` prints."""
    return {
        "version": 1,
        "status": verdict.status.name.lower(),
        "exit_code": int(verdict.status),
        "groups": list(map(_group_data, verdict.groups)),
        "problems": [_problem_data(problem) for problem in verdict.problems],
        "unmatched": verdict.unmatched_entries,
        "set_aside": [receipt.source for receipt in verdict.set_aside],
    }


def _group_data(group: GroupVerdict) -> dict[str, Any]:
    return {
        "name": group.group.describe(),
        "config": group.group.config,
        "mode": group.group.mode,
        "tags": dict(group.group.tags),
        "num_shards": group.group.num_shards,
        "status": group.status.name.lower(),
        "unstable": group.unstable,
        "planned": group.planned,
        "ran": len(group.finals),
        "outcomes": dict(group.outcomes),
        "shards": [_shard_data(receipt) for receipt in group.receipts],
        "failures": [
            {"test": each.key, "message": each.message, "shard": receipt.header.shard}
            | _pollution_data(group, each.key)
            for receipt, each in group.failures_by_shard
        ],
        "causes": [
            {"message": cause.message, "tests": [each.attempt.key for each in cause.failures]}
            for cause in group.causes
        ],
        "precedents": [{"test": key, **each._asdict()} for key, each in group.precedents.items()],
        "flaky": [
            {
                "test": f.key,
                "failures": f.failures,
                "passes": f.passes,
                "message": f.first_failure.message,
            }
            | _pollution_data(group, f.key)
            for f in group.flakes
        ],
        "newly_skipped": [
            {"test": key, "reason": reason} for key, reason in group.newly_skipped.items()
        ],
        "ran_twice": list(group.ran_twice),
        **{key: value for each in FEATURES for key, value in each.data(group).items()},
        "coverage": group.coverage and group.coverage.as_data(),
        "skipped_files": [file.path for file in group.files_with("skipped")],
        "collection_errors": [file.path for file in group.broken_files],
        "problems": [_problem_data(problem) for problem in group.problems],
        "unproved": list(group.unproved),
    }


def _pollution_data(group: GroupVerdict, key: str) -> dict[str, Any]:
    return {"likely_polluted": key in group.polluted, "bisect": group.polluted.get(key)}


def _shard_data(receipt: Receipt) -> dict[str, Any]:
    return {
        "shard": receipt.header.shard,
        "receipt": receipt.source,
        "plan": receipt.plan and receipt.plan.digest,
        "tests": sum(attempt.final for attempt in receipt.attempts),
        "reused": len(receipt.reused),
        "seconds": round(receipt.seconds, 3),
        "expected_seconds": receipt.plan and receipt.plan.expected_seconds,
        "stopped": receipt.closing and receipt.closing.reason,
    }


def _problem_data(problem: Problem) -> dict[str, Any]:
    return asdict(problem) | {"status": problem.status.name.lower()}
