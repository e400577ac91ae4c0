"""Render a merge's verdict as one HTML page that needs no network."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from importlib.resources import files
from statistics import median
from typing import NamedTuple

from pytest_gpushard.benchmarks.report import against_baseline, figures
from pytest_gpushard.flaky.ranking import RunResult
from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.leaks.verdict import growth_summary
from pytest_gpushard.merge.reports import findings
from pytest_gpushard.merge.reports.findings import NamedGroups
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
from pytest_gpushard.merge.verify import GroupVerdict, Problem, Verdict
from pytest_gpushard.merge.verify.groups import order_of
from pytest_gpushard.model import Attempt, Group, Receipt, TimingTable
from pytest_gpushard.sharding.inventory import inventory_from_timings
from pytest_gpushard.sharding.plan import make_plan
from pytest_gpushard.support.text import duration, plural, without_escapes
from pytest_gpushard.timings.refresh import refresh

NOT_RUN = "not run"
REUSED = "reused"
RAN_AGAIN = "ran again"

_UNRUN_BY_OWNER = ("missing-shard", "incomplete-shard", "not-run")
"""In problems of these kinds, the shards named should have run the tests listed."""
_UNRUN_WITHOUT_OWNER = ("other-plan", "lost-tests", "lost-files")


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


class _Total(NamedTuple):
    """This sums up the tries of one test."""

    seconds: float = 0.0
    tries: int = 0
    jobs: tuple[str, ...] = ()
    """These name the attempts that ran the test, oldest first."""


_TestId = tuple[int, str, int]
"""This holds a shard, a key, and how many tests before it had that key."""


def search_rows(groups: NamedGroups) -> list[Row]:
    """Return a row for each test, the slowest first and those that did not run last."""
    rows: list[Row] = []
    for group_index, (_, group) in enumerate(groups):
        rows += [*_finished(group_index, group), *_unrun(group_index, group)]
    return sorted(rows, key=lambda row: (row.outcome == NOT_RUN, -row.seconds))


def _finished(group_index: int, group: GroupVerdict) -> Iterator[Row]:
    flaky = {flake.key: flake.first_failure.message for flake in group.flakes}
    is_queued = any(each.header.queued for each in group.receipts)
    totals = _totals(group, is_queued)
    for receipt in group.receipts:
        shard, reused = receipt.header.shard, set(receipt.reused)
        for test, final in _identified(receipt, is_queued):
            if not final.final:
                continue
            outcome: str = final.outcome
            message = final.message
            if outcome == "passed" and final.key in flaky:
                outcome, message = "flaky", flaky[final.key]
            message = message and without_escapes(message)
            # Of two tests with one key, a resumed run may have reused the first and run the second.
            total = totals.get(test) or _Total(final.elapsed, 1, ("",))
            seconds, origin = round(total.seconds, 3), _origin(total.jobs, final.key in reused)
            yield Row(final.key, outcome, group_index, shard, seconds, total.tries, message, origin)


def _origin(jobs: tuple[str, ...], is_reused: bool) -> str:
    if is_reused:
        return f"{REUSED} from {jobs[-1]}" if jobs[-1] else REUSED
    if jobs[-1] and len(jobs) > 1:
        return f"{RAN_AGAIN} in {jobs[-1]}"
    return ""


def _totals(group: GroupVerdict, is_queued: bool) -> dict[_TestId, _Total]:
    """Add up each test's tries over all attempts of its job."""
    totals: dict[_TestId, _Total] = {}
    nothing = _Total()
    for job in sorted(job_attempts(group), key=lambda each: order_of(each.receipt)):
        for test, each in _identified(job.receipt, is_queued):
            seconds, tries, jobs = totals.get(test, nothing)
            if job.name not in jobs:
                jobs += (job.name,)
            totals[test] = _Total(seconds + each.elapsed, tries + 1, jobs)
    return totals


def _identified(receipt: Receipt, is_queued: bool) -> Iterator[tuple[_TestId, Attempt]]:
    """Yield each try with the id of its test."""
    # A queue may give a test to another shard the next time.
    shard = 0 if is_queued else receipt.header.shard
    finished: Counter[str] = Counter()
    for each in receipt.attempts:
        yield (shard, each.key, finished[each.key]), each
        finished[each.key] += each.final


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


@dataclass(frozen=True)
class Forecast:
    """A forecast is the estimated time and cost of the run with one number of shards."""

    shards: int
    wall_seconds: float
    gpu_minutes: float


def forecasts(group: GroupVerdict, together: Globs) -> list[Forecast]:
    """Plan the measured times again for several numbers of shards.

    Return nothing unless the group gives timings.
    """
    if not group.gives_timings:
        return []
    table = refresh(TimingTable(), [group.receipts], {}, "", lambda _: None)
    inventory = inventory_from_timings(table, keep=lambda _: True)
    if not inventory.timed:
        return []
    idle = median(idle_seconds(each.as_written) for each in group.receipts)
    overhead = max(idle - table.startup_seconds, 0)  # The plan already counts the start-up.
    now = group.group.num_shards
    counts = {1, now // 2, now, now + 1, now * 2, now * 4} - {0}
    found = []
    for count in sorted(each for each in counts if each <= max(now, len(group.finals))):
        seconds = [load.seconds + overhead for load in make_plan(inventory, count, together).loads]
        found.append(Forecast(count, max(seconds), sum(seconds) / 60))
    return found


RecentRuns = Mapping[Group, Mapping[str, Sequence[RunResult]]]

_MOST_BARS = 4_000
"""This limits the bars of each colour over all timelines, so that a browser does not stall."""
_MOST_WORKER_ROWS = 1_000
"""This limits the rows of single workers over all shards. Every shard keeps its total."""
MOST_ROWS = 300
"""This limits the rows of each section. The list of all tests has the rest."""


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
    failures: Sequence[findings.Failure]
    flakes: Sequence[findings.Flaky]
    new_skips: Sequence[findings.NewSkip]
    leaks: Sequence[findings.Leak]
    benchmarks: Sequence[findings.Benchmark]
    disabled: Sequence[findings.Disabled]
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
        return sum(len(each.verdict.receipts) for each in self.groups)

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
    failures = findings.failures(named)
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
        flakes=findings.flakes(named, background.recent_runs),
        new_skips=findings.new_skips(named),
        leaks=findings.leaks(named, failures[:MOST_ROWS]),
        benchmarks=findings.benchmarks(named),
        disabled=findings.disabled(verdict, background.today),
        rows=search_rows(named),
    )


def _seconds(attempts: Sequence[JobAttempt]) -> float:
    return sum(each.receipt.seconds for each in attempts)


def _tests_and_files(keys: Sequence[str]) -> str:
    """Count a problem's entries, as in ``2 tests and 1 file``. A file may hold many tests."""
    tests = sum(bool(split_key(key)[1]) for key in keys)
    counts = {"test": tests, "file": len(keys) - tests}
    return " and ".join(plural(count, noun) for noun, count in counts.items() if count)


def _facts(verdict: Verdict) -> list[str]:
    """Return the run's distinct branches, commits, ids, devices and platforms."""
    headers = [receipt.header for each in verdict.groups for receipt in each.receipts]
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
