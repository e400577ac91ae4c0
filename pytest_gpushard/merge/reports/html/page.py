"""Gather everything that the page shows, fill the template, and inline its style and script."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from importlib.resources import files

from pytest_gpushard.benchmarks.report import against_baseline, figures
from pytest_gpushard.flaky.ranking import RunResult
from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.leaks.report import growth_summary
from pytest_gpushard.merge.reports.html import findings
from pytest_gpushard.merge.reports.html.forecast import Forecast, forecasts
from pytest_gpushard.merge.reports.html.job_attempts import JobAttempt, attempts_by_shard
from pytest_gpushard.merge.reports.html.search import NOT_RUN, RAN_AGAIN, REUSED, Row, search_rows
from pytest_gpushard.merge.reports.html.timeline import Timeline, timeline_of
from pytest_gpushard.merge.reports.html.worker_times import ShardTimes, worker_times
from pytest_gpushard.merge.reports.terminal import NewLeaks, compile_lines, headline, outcome_counts
from pytest_gpushard.merge.verify import GroupVerdict, Problem, Verdict
from pytest_gpushard.model import Group
from pytest_gpushard.support.text import duration, plural, without_escapes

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
    new_leaks: NewLeaks = field(default_factory=dict)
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
    wording = (against_baseline, compile_lines, duration, figures, growth_summary, outcome_counts)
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
        leaks=findings.leaks(named, background.new_leaks, failures[:MOST_ROWS]),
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
