"""Render a merge's verdict as one HTML page that needs no network."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from importlib.resources import files
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from pytest_gpushard.benchmarks.report import against_baseline, figures, label
from pytest_gpushard.flaky.detection import Flake
from pytest_gpushard.flaky.ranking import RunResult
from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.leaks.verdict import growth_summary, largest, leaked_objects
from pytest_gpushard.merge.reports.terminal import feature_lines, headline, outcome_counts
from pytest_gpushard.merge.reports.timeline import (
    JobAttempt,
    ShardTimes,
    Timeline,
    attempts_by_shard,
    idle_seconds,
    job_attempts,
    timeline_of,
    worker_times,
)
from pytest_gpushard.merge.verdict import FailureCause, GroupVerdict, Precedent, Problem, Verdict
from pytest_gpushard.model import Attempt, Group, ListedTest, Measurement, Receipt, TimingTable
from pytest_gpushard.sharding.inventory import inventory_from_timings
from pytest_gpushard.sharding.plan import make_plan
from pytest_gpushard.support.commands import Reproduction, reproduction
from pytest_gpushard.support.text import duration, plural, without_escapes
from pytest_gpushard.timings.refresh import refresh

NOT_RUN = "not run"
REUSED = "reused"
RAN_AGAIN = "ran again"
MOST_ROWS = 300
"""This limits the rows of each section. The list of all tests has the rest."""
_MOST_BARS = 4_000
"""This limits the bars of each colour over all timelines, so that a browser does not stall."""
_MOST_WORKER_ROWS = 1_000
"""This limits the rows of single workers over all shards. Every shard keeps its total."""
_UNRUN_BY_OWNER = ("missing-shard", "incomplete-shard", "not-run")
"""In problems of these kinds, the shards named should have run the tests listed."""
_UNRUN_WITHOUT_OWNER = ("other-plan", "lost-tests", "lost-files")

_STATEMENT = re.compile(r"^(?:E +(?P<marked>.+)(?:\nE(?: .*)?$)*|(?P<bare>\S.*))", re.MULTILINE)
"""This matches a block of lines that pytest marks with ``E``, or any unindented line."""
NamedGroups = Sequence[tuple[str, GroupVerdict]]
"""Each pair holds a group's name on the page and its verdict."""

RecentRuns = Mapping[Group, Mapping[str, Sequence[RunResult]]]


class Traceback(NamedTuple):
    """A traceback is split in three, so that the page can highlight and scroll to the error."""

    before: str
    error: str
    after: str


@dataclass(frozen=True)
class Failure:
    """This row shows one failed attempt, or a file that could not be collected."""

    group: str
    shard: int
    attempt: Attempt
    message: str
    traceback: Traceback
    commands: Reproduction
    receipt_name: str
    """This names the file that the commands may read."""
    excused: bool
    bisect: str
    """This is the bisect command if the test is likely polluted, or else empty."""
    first_message: str = ""
    """This says how the test failed before it was retried, if that was different."""
    precedent: Precedent | None = None
    cause: FailureCause | None = None
    """This is set if other failures have the same cause."""
    own_message: str = ""
    """This is the message, if it says more than that of the cause."""


@dataclass(frozen=True)
class Flaky:
    """This row shows a flaky test, with its first failure and its recent results."""

    flake: Flake
    failure: Failure
    recent: Sequence[RunResult]


@dataclass(frozen=True)
class NewSkip:
    """This row shows a test that passed in the last recorded run and now skips."""

    group: str
    key: str
    reason: str


@dataclass(frozen=True)
class Leak:
    """This row shows a test that leaked memory."""

    group: str
    shard: int
    attempt: Attempt
    is_new: bool
    objects: Sequence[str]
    """These lines say what leaked, and what holds it."""
    failure: int | None
    """This is the number of the test's row among the failures, if it has one."""


@dataclass(frozen=True)
class Benchmark:
    """This row shows one measurement."""

    group: str
    shard: int
    name: str
    measurement: Measurement

    @property
    def change(self) -> float:
        """Return the change from the baseline as a fraction: 0.1 means 10% slower."""
        baseline = self.measurement.baseline
        return self.measurement.median / baseline - 1 if baseline else 0.0


@dataclass(frozen=True)
class Disabled:
    """This row shows one entry of a disabled list, with its age in days."""

    entry: ListedTest
    days: int | None
    is_unmatched: bool

    @property
    def link(self) -> str:
        """Return the issue if it is a web address, or else "". Other schemes could run code."""
        return self.entry.issue if self.entry.issue.startswith(("https://", "http://")) else ""


class Row(NamedTuple):
    """A row describes one test. page.js reads the fields by position."""

    key: str
    """This is the test's key, or a file's path if no shard collected the file."""
    outcome: str
    group: int
    """This is the index of the test's group among the run's groups."""
    shard: int
    """The shard is 0 if it is unknown."""
    seconds: float = 0.0
    """This is the time of all tries together, in every attempt of the job."""
    tries: int = 0
    message: str = ""
    origin: str = ""
    """If the job ran again, this says where the result is from: ``reused from attempt 1``."""


@dataclass(frozen=True)
class Forecast:
    """A forecast is the estimated time and cost of the run with one number of shards."""

    shards: int
    wall_seconds: float
    gpu_minutes: float


@dataclass(frozen=True)
class Background:
    """This holds what the page needs beyond the receipts: the date, history and settings."""

    today: date
    recent_runs: RecentRuns = field(default_factory=dict)
    together: Mapping[Group, Globs] = field(default_factory=dict)


@dataclass(frozen=True)
class GroupView:
    """This holds what the page shows about one group."""

    name: str
    """The name is empty if the run has only one group."""
    verdict: GroupVerdict
    timeline: Timeline
    worker_times: Sequence[ShardTimes]
    forecasts: Sequence[Forecast]


@dataclass(frozen=True)
class Page:
    """This holds everything that the template reads."""

    verdict: Verdict
    summary: str
    facts: Sequence[str]
    problems: Sequence[tuple[str, Problem]]
    wall_seconds: float
    """This is the time of the longest shard, over all its attempts."""
    wall_attempts: int
    gpu_minutes: float
    groups: Sequence[GroupView]
    failures: Sequence[Failure]
    flakes: Sequence[Flaky]
    new_skips: Sequence[NewSkip]
    leaks: Sequence[Leak]
    benchmarks: Sequence[Benchmark]
    disabled: Sequence[Disabled]
    rows: Sequence[Row]

    @property
    def tests_ran(self) -> int:
        """Return how many tests have an outcome. Those that ``--lf`` ran again count once."""
        return sum(len(each.finals) for each in self.verdict.counted_groups)

    @property
    def origins(self) -> dict[str, int]:
        """Return how many results were reused, and how many tests ran again."""
        origins = [row.origin for row in self.rows if row.origin]
        return {
            kind: sum(each.startswith(kind) for each in origins) for kind in (REUSED, RAN_AGAIN)
        }

    @property
    def shards(self) -> int:
        """Return how many shards left a receipt."""
        return sum(len(each.verdict.shards) for each in self.groups)

    @property
    def missing_shards(self) -> int:
        """Return how many shards left no receipt."""
        return sum(len(each.timeline.missing) for each in self.groups)

    @property
    def unread_files(self) -> int:
        """Return how many files no shard collected. Their tests have no rows."""
        return sum(row.outcome == NOT_RUN and not split_key(row.key)[1] for row in self.rows)


def render_page(verdict: Verdict, background: Background) -> str:
    """Return the whole HTML page for a verdict."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    wording = (against_baseline, feature_lines, duration, figures, growth_summary, outcome_counts)
    environment.filters.update({each.__name__: each for each in wording})
    environment.filters.update(plural=plural, share=_share, without_escapes=without_escapes)
    environment.filters.update(tests_and_files=_tests_and_files)
    environment.globals["most_rows"] = MOST_ROWS
    style, script = _asset("page.css"), _asset("page.js")
    policy = (
        "default-src 'none'; base-uri 'none'; form-action 'none'; "
        f"style-src {_policy_hash(style)}; script-src {_policy_hash(script)}"
    )
    return environment.get_template("page.html").render(
        page=_page_of(verdict, background), policy=policy, style=style, script=script
    )


def _page_of(verdict: Verdict, background: Background) -> Page:
    groups = verdict.groups
    named = [(each.group.describe() if len(groups) > 1 else "", each) for each in groups]
    shards = [attempts for each in groups for attempts in attempts_by_shard(each)]
    longest: list[JobAttempt] = max(shards, key=_seconds, default=[])
    failures = _failures(named)
    return Page(
        verdict=verdict,
        summary=headline(verdict).partition(": ")[2],
        facts=_facts(verdict),
        problems=[("", problem) for problem in verdict.problems]
        + [(name, problem) for name, each in named for problem in each.problems],
        wall_seconds=_seconds(longest),
        wall_attempts=len(longest),
        gpu_minutes=sum(map(_seconds, shards)) / 60,
        groups=[
            GroupView(
                name,
                each,
                timeline_of(each, _MOST_BARS // len(groups)),
                worker_times(each, _MOST_WORKER_ROWS // len(groups)),
                forecasts(each, background.together.get(each.group, Globs())),
            )
            for name, each in named
        ],
        failures=failures,
        flakes=_flakes(named, background.recent_runs),
        new_skips=_new_skips(named),
        leaks=_leaks(named, failures[:MOST_ROWS]),
        benchmarks=_benchmarks(named),
        disabled=_disabled(verdict, background.today),
        rows=search_rows(named),
    )


def search_rows(groups: NamedGroups) -> list[Row]:
    """Return a row for each test, the slowest first and those that did not run last."""
    rows: list[Row] = []
    for group_index, (_, group) in enumerate(groups):
        rows += [*_finished(group_index, group), *_unrun(group_index, group)]
    return sorted(rows, key=lambda row: (row.outcome == NOT_RUN, -row.seconds))


def _finished(group_index: int, group: GroupVerdict) -> Iterator[Row]:
    flaky = {flake.key: flake.first_failure.message for flake in group.flakes}
    names = {job.receipt.header.id: job.name for job in job_attempts(group)}
    for shard in group.shards:
        number, latest = shard.header.shard, shard.receipt
        for (holder, final, _), tries in group.table.rows(shard):
            outcome: str = final.outcome
            message, origin, seconds = final.message, "", final.elapsed
            if final.key in flaky and final.passed:
                outcome, message = "flaky", flaky[final.key]
            if len(tries) > 1:
                seconds = sum(each.attempt.elapsed for each in tries)
                if names[holder.header.id] and any(each.receipt is not holder for each in tries):
                    origin = f"{RAN_AGAIN} in {names[holder.header.id]}"
            if holder is not latest:
                origin = f"{REUSED} from {names[holder.header.id]}"
            message, seconds = message and without_escapes(message), round(seconds, 3)
            yield Row(final.key, outcome, group_index, number, seconds, len(tries), message, origin)


def _unrun(group_index: int, group: GroupVerdict) -> Iterator[Row]:
    """Return a row for each test that a problem lists and that has no outcome."""
    shards: dict[str, int] = {}
    for problem in group.problems:
        if problem.kind in _UNRUN_BY_OWNER and len(problem.shards) == 1:
            shards |= dict.fromkeys(problem.tests, problem.shards[0])
        elif problem.kind in _UNRUN_BY_OWNER + _UNRUN_WITHOUT_OWNER:
            shards = dict.fromkeys(problem.tests, 0) | shards
    if shards:
        # A problem may also list tests that did run, such as those that ran twice.
        for attempt in group.finals:
            shards.pop(attempt.key, None)
    return (Row(key, NOT_RUN, group_index, shard) for key, shard in shards.items())


def forecasts(group: GroupVerdict, together: Globs) -> list[Forecast]:
    """Plan the measured times again for several numbers of shards.

    Return nothing unless the group gives timings.
    """
    if not group.gives_timings:
        return []
    table = refresh(TimingTable(), [group.shards], {}, "", lambda _: None)
    inventory = inventory_from_timings(table, keep=lambda _: True)
    if not inventory.timed:
        return []
    idle = median(map(idle_seconds, group.table.latest))
    overhead = max(idle - table.startup_seconds, 0)  # The plan already counts the start-up.
    now = group.group.num_shards
    counts = {1, now // 2, now, now + 1, now * 2, now * 4} - {0}
    found = []
    for count in sorted(each for each in counts if each <= max(now, len(group.finals))):
        seconds = [load.seconds + overhead for load in make_plan(inventory, count, together).loads]
        found.append(Forecast(count, max(seconds), sum(seconds) / 60))
    return found


def _failures(groups: NamedGroups) -> list[Failure]:
    """Return a row for each failure. Allowed failures come last."""
    found = [failure for name, group in groups for failure in _failures_of(name, group)]
    return sorted(found, key=lambda each: each.excused)


def _failures_of(name: str, group: GroupVerdict) -> Iterator[Failure]:
    rows = {id(each.attempt): each for each in _failed_tests(name, group)}
    for cause in group.causes:
        for each in cause.failures:
            if each.is_file:
                row = _failure(name, group, each.receipt, each.attempt)
            else:
                row = rows.pop(id(each.attempt))
            if len(cause.failures) > 1:
                row = replace(row, cause=cause, own_message=cause.own_message(each))
            yield replace(row, precedent=each.precedent)
    yield from rows.values()  # These were allowed to fail.


def _failed_tests(name: str, group: GroupVerdict) -> Iterator[Failure]:
    for receipt, each in group.table.verdicts(attrgetter("failed")):
        failure = _failure(name, group, receipt, each)
        first = next(a for r, a, _ in group.table.tries[each.key] if r is receipt and a.failed)
        # The message of a crash names the worker, which is a new one each time.
        if first.message.replace(first.worker, each.worker) != each.message:
            failure = replace(failure, first_message=without_escapes(first.message))
        yield failure


def _failure(name: str, group: GroupVerdict, receipt: Receipt, attempt: Attempt) -> Failure:
    message = without_escapes(attempt.message)
    return Failure(
        group=name,
        shard=receipt.header.shard,
        attempt=attempt,
        message=message,
        traceback=split_at_error(without_escapes(attempt.details), message),
        commands=reproduction(receipt, attempt),
        receipt_name=os.path.basename(receipt.source),
        excused=attempt.excused or group.unstable,
        bisect=group.polluted.get(attempt.key, ""),
    )


def split_at_error(text: str, message: str) -> Traceback:
    """Split ``text`` at the error that ``message`` sums up, or else at the last one marked."""
    found = None
    for match in _STATEMENT.finditer(text):
        if message.startswith((match["marked"] or match["bare"]).rstrip()):
            found = match
            break
        if match["marked"]:
            found = match
    if found is None:
        return Traceback(text, "", "")
    return Traceback(text[: found.start()], found[0], text[found.end() :])


def _flakes(groups: NamedGroups, recent: RecentRuns) -> list[Flaky]:
    """Return a row for each flaky test. Those that flaked most in recent runs come first."""
    found = []
    for name, group in groups:
        history = recent.get(group.group, {})
        for flake in group.flakes:
            first = flake.first_failure
            receipt = next(r for r, each, _ in group.table.tries[flake.key] if each is first)
            failure = _failure(name, group, receipt, first)
            found.append(Flaky(flake, failure, history.get(flake.key, ())))
    return sorted(found, key=lambda each: (-each.recent.count("flake"), each.flake.key))


def _new_skips(groups: NamedGroups) -> list[NewSkip]:
    """Return a row for each test that has begun to skip."""
    return [
        NewSkip(name, key, without_escapes(reason))
        for name, group in groups
        for key, reason in group.newly_skipped.items()
    ]


def _leaks(groups: NamedGroups, shown: Sequence[Failure]) -> list[Leak]:
    """Return a row for each leaking test, the largest leak first. Rows link to ``shown``."""
    numbers = {(each.group, each.attempt.key): number for number, each in enumerate(shown, 1)}
    found = [
        Leak(
            name,
            receipt.header.shard,
            attempt,
            is_new=attempt.key in group.new_leaks,
            objects=leaked_objects(without_escapes(attempt.details)),
            failure=numbers.get((name, attempt.key)),
        )
        for name, group in groups
        for receipt, attempt in group.table.verdicts(attrgetter("leaked"))
    ]
    return sorted(found, key=lambda each: (-largest(each.attempt.growth).size, each.attempt.key))


def _benchmarks(groups: NamedGroups) -> list[Benchmark]:
    """Return a row for each measurement, the worst regression first."""
    found = [
        Benchmark(name, receipt.header.shard, label(attempt, each), each)
        for name, group in groups
        for receipt, attempt in group.table.verdicts(attrgetter("attachments"))
        for each in attempt.measurements
    ]
    order = ("slower", "faster", "new", "same")
    return sorted(found, key=lambda b: (order.index(b.measurement.comparison), -abs(b.change)))


def _disabled(verdict: Verdict, today: date) -> list[Disabled]:
    """Return a row for each distinct entry, the oldest first and the undated last."""
    entries: dict[tuple[str, ...], ListedTest] = {}
    for group in verdict.groups:
        for each in (entry for receipt in group.table.latest for entry in receipt.listed):
            identity = (each.test, each.action, each.reason, each.issue, each.added)
            if each.applies or identity not in entries:
                entries[identity] = each
    unmatched = set(verdict.unmatched_entries)
    found = [Disabled(each, _age(each, today), each.test in unmatched) for each in entries.values()]
    return sorted(found, key=lambda each: (each.days is None, -(each.days or 0), each.entry.test))


def _age(entry: ListedTest, today: date) -> int | None:
    try:
        return max((today - date.fromisoformat(entry.added)).days, 0)
    except ValueError:
        return None


def _seconds(attempts: Sequence[JobAttempt]) -> float:
    return sum(each.receipt.seconds for each in attempts)


def _tests_and_files(keys: Sequence[str]) -> str:
    """Count a problem's entries, as in ``2 tests and 1 file``. A file may hold many tests."""
    tests = sum(bool(split_key(key)[1]) for key in keys)
    counts = {"test": tests, "file": len(keys) - tests}
    return " and ".join(plural(count, noun) for noun, count in counts.items() if count)


def _facts(verdict: Verdict) -> list[str]:
    """Return the run's distinct branches, commits, ids, devices and platforms."""
    headers = [shard.header for each in verdict.groups for shard in each.shards]
    facts = [
        *(each.origin.branch for each in headers),
        *(each.origin.commit[:12] for each in headers),
        *(f"run {each.origin.run}" for each in headers if each.origin.run),
        *(each.device for each in headers),
        *(each.platform for each in headers),
    ]
    return list(dict.fromkeys(filter(None, facts)))


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _policy_hash(text: str) -> str:
    """Return the hash by which a content security policy allows exactly this inline text."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _share(part: float, whole: float) -> str:
    """Return a fraction as an SVG length, such as ``25.00%``.

    All geometry is SVG, because the content security policy forbids style attributes.
    """
    fraction = part / whole if whole else 0
    return f"{min(max(fraction, 0), 1):.2%}"
