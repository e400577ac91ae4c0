"""Compare the history with the disabled lists, and propose which entries to add and remove."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from datetime import date
from functools import cache
from typing import Literal, NamedTuple

from pytest_gpushard import walltime
from pytest_gpushard.disabled.entries import ALL_DEVICE_TYPES, Entry, Matcher, folded
from pytest_gpushard.disabled.lists import has_expired
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.history.failures import (
    by_config_and_test,
    count_passes,
    flaky_failures,
    is_likely_polluted,
    read_jobs,
)
from pytest_gpushard.history.schema import MAY_BE_FLAKE, PASSED, SKIPPED, StoredText, unpack_text
from pytest_gpushard.history.store import History
from pytest_gpushard.keys import split_key
from pytest_gpushard.model import Explanation
from pytest_gpushard.modes import NORMAL
from pytest_gpushard.support.commands import bisect_command

HOUR = 3600.0
DAY = 24 * HOUR


class Sighting(NamedTuple):
    """A test failed in this job, although it also passed on the same commit and config."""

    key: str
    config: str
    started: float
    branch: str = ""
    message: str = ""
    """The message of its first failure in the job."""


class Tally(NamedTuple):
    """A tally counts a test's attempts on one config, as ``gpushard flaky`` does for its rate."""

    failures: int = 0
    passes: int = 0
    likely_polluted: bool = False


class ListedRun(NamedTuple):
    """A listed test ran in this job, either in the nightly rerun or in quarantine."""

    key: str
    started: float
    passes: int = 0
    failures: int = 0


@dataclass(frozen=True)
class Evidence:
    """The evidence holds the recent flakes, and the recent results of listed tests."""

    sightings: Sequence[Sighting] = ()
    listed_runs: Sequence[ListedRun] = ()
    """Only these can show a fix: where a test is not disabled, it may have passed all along."""
    last_listed: Mapping[str, float] = field(default_factory=dict)
    """When a job last skipped or ran each test because it was on a list."""
    skipped: Set[str] = frozenset()
    """The tests that a normal run skipped, for whatever reason."""
    suite_sizes: Mapping[str, int] = field(default_factory=dict)
    """How many tests the normal runs of each config had."""
    tallies: Mapping[tuple[str, str], Tally] = field(default_factory=dict)
    """By key and config, the flaky tests' attempts in the whole history."""
    explanations: Mapping[str, Explanation] = field(default_factory=dict)
    """The latest known cause of each test that has one."""

    def is_polluted(self, flake: Sighting) -> bool:
        """Return whether another test is likely to blame for a flake."""
        return self.tallies.get((flake.key, flake.config), Tally()).likely_polluted

    def cause_of(self, key: str) -> str:
        """Return a test's cause with its evidence, or "" if nothing is known."""
        return self.explanations[key].describe() if key in self.explanations else ""


@dataclass(frozen=True)
class Thresholds:
    """The thresholds say how much evidence it takes to disable or enable a test.

    The defaults are those of PyTorch's bot, except ``max_share`` and ``floor``, which it lacks.
    """

    jobs: int = 3
    """Disable a test that was flaky in this many jobs within the look-back."""
    lookback_hours: float = 6.0
    default_branches: tuple[str, ...] = ("main", "master")
    """One flaky job must be on one of these, unless this is empty or no job recorded a branch."""
    passes: int = 150
    """Enable a test with this many passes, and no failure, within ``healthy_days``."""
    healthy_days: float = 7.0
    quiet_days: float = 14.0
    """Leave an entry alone for this long after it changed."""
    max_share: float = 0.01
    """Refuse to disable more than this share of a config's tests at once."""
    floor: int = 5
    """Allow this many tests to be disabled at once, whatever ``max_share`` says."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(value, int | float) and not value >= 0:
                raise GpushardError(f"the threshold {each.name} must be 0 or more, not {value}.")

    def since(self, now: float) -> float:
        """Return the time of the oldest evidence that matters."""
        return now - max(self.lookback_hours * HOUR, self.healthy_days * DAY)


@dataclass(frozen=True)
class Listed:
    """This entry disables a test, and possibly many others."""

    test: str
    updated: float | None = None
    """When the entry or its issue last changed. Unknown counts as long ago."""


@dataclass(frozen=True)
class Disable:
    """This proposal disables a test on the configs where it was flaky."""

    key: str
    configs: tuple[str, ...]
    evidence: str
    first_error: str = ""
    """The message of the first failure in the jobs that ``evidence`` counts."""
    failures: int = 0
    """With ``attempts``, the test's failure rate on these configs in the whole history."""
    attempts: int = 0
    cause: str = ""
    """The latest known cause, with its evidence."""


@dataclass(frozen=True)
class Bisect:
    """This proposal leaves a likely polluted test enabled, since another test needs the fix."""

    key: str
    evidence: str
    command: str
    cause: str = ""
    """Names the polluter, if a search has found it."""


@dataclass(frozen=True)
class Enable:
    """This proposal removes an entry whose tests are healthy again."""

    test: str
    evidence: str


@dataclass(frozen=True)
class Waiting:
    """This test or entry has some of the evidence for a decision, but not all."""

    test: str
    decision: Literal["disable", "enable"]
    evidence: str
    waits_for: tuple[str, ...]


@dataclass(frozen=True)
class Proposals:
    """The proposals say what to disable, what to enable, and what needs more evidence."""

    disable: tuple[Disable, ...] = ()
    enable: tuple[Enable, ...] = ()
    refusal: str = ""
    """Why ``disable`` must not be applied, or empty if it may be."""
    waiting: tuple[Waiting, ...] = ()
    bisect: tuple[Bisect, ...] = ()


@dataclass(frozen=True)
class ListState:
    """A list or a repository has these entries now. The times are keyed by ``Entry.test``."""

    entries: Sequence[Entry]
    updated: Mapping[str, float]
    closed: Mapping[str, float]
    """When a test's issue was closed. Earlier flakes are ignored."""
    moves: Mapping[str, str] = field(default_factory=dict)
    """The new paths of the files that entries name by an old one."""


@dataclass(frozen=True)
class Review:
    """A review holds the proposals, and the entries that they would add."""

    proposals: Proposals
    new_entries: Sequence[Entry]
    """One for each proposal to disable, or none at all after a refusal."""

    @property
    def healthy(self) -> dict[str, str]:
        """Return the evidence for each entry to remove, by the entry's ``test``."""
        return {each.test: each.evidence for each in self.proposals.enable}


def gather(history: History, *, since: float) -> Evidence:
    """Return the evidence from the jobs that started at ``since`` or later."""
    database, keys = history.database, history.keys_by_id()
    jobs = read_jobs(database)
    flaky = flaky_failures(database, jobs)
    sightings = [
        Sighting(
            keys[each.test],
            unpack_text(each.job.config),
            each.job.started,
            unpack_text(each.job.branch),
            unpack_text(each.message),
        )
        for each in flaky
        if each.job.started >= since
    ]
    listed_runs: list[ListedRun] = []
    last_listed: dict[str, float] = {}
    skipped: set[str] = set()
    suites: dict[StoredText, set[int]] = {}
    for job in jobs:
        if job.started < since:
            continue
        is_normal = job.mode == NORMAL.name
        for test, passes, failures, victims in database.execute(
            f"SELECT test, sum({PASSED}), sum({MAY_BE_FLAKE}), sum(victim) "
            "FROM attempts INDEXED BY listed WHERE receipt = ? AND listed GROUP BY test",
            [job.id],
        ):
            last_listed[keys[test]] = job.started
            # A nightly run with no pass or failure shows that the test skips itself. In a normal
            # run, the list may have skipped it.
            if passes or failures or not (is_normal or victims):
                listed_runs.append(ListedRun(keys[test], job.started, passes, failures))
        if is_normal:
            rows = database.execute(
                f"SELECT test, {SKIPPED} FROM attempts WHERE receipt = ?", [job.id]
            ).fetchall()
            suites.setdefault(job.config, set()).update(test for test, _ in rows)
            skipped.update(keys[test] for test, is_skipped in rows if is_skipped)
    sizes = {unpack_text(config): len(tests) for config, tests in suites.items()}
    explanations = history.explanations()
    tallies = {
        (keys[test], config): Tally(
            sum(each.failures for each in failures),
            count_passes(database, failures[0].job.config, test),
            is_likely_polluted(failures, explanations.get(keys[test])),
        )
        for (config, test), failures in by_config_and_test(flaky).items()
    }
    return Evidence(sightings, listed_runs, last_listed, skipped, sizes, tallies, explanations)


def review(evidence: Evidence, state: ListState, thresholds: Thresholds, now: float) -> Review:
    """Propose entries for flaky tests that have none, and the removal of healthy entries."""
    today = walltime.date_of(now)
    entries = [each for each in state.entries if not has_expired(each, today)]
    configs = {config.lower() for config in evidence.suite_sizes}
    unsettled = _unsettled(evidence, _coverage(entries, state.moves), state.closed, configs)
    flaky = propose(unsettled, lambda key: None, thresholds, now)
    healthy = _healthy(evidence, entries, state, thresholds, now)
    new_entries = [] if flaky.refusal else [_entry(each, configs, today) for each in flaky.disable]
    waiting = flaky.waiting + healthy.waiting
    return Review(replace(flaky, enable=healthy.enable, waiting=waiting), new_entries)


def propose(
    evidence: Evidence, listed: Callable[[str], Listed | None], thresholds: Thresholds, now: float
) -> Proposals:
    """Apply the thresholds to the evidence.

    ``listed`` returns the entry that disables a test key, or None if there is none.
    """
    recent: dict[str, list[Sighting]] = defaultdict(list)
    for each in evidence.sightings:
        if each.started >= now - thresholds.lookback_hours * HOUR:
            recent[each.key].append(each)
    findings = [
        *_to_disable(evidence, listed, thresholds, now),
        *_to_enable(evidence, recent, listed, thresholds, now),
    ]
    disable = tuple(each for each in findings if isinstance(each, Disable))
    return Proposals(
        disable,
        enable=tuple(each for each in findings if isinstance(each, Enable)),
        refusal=_refusal(disable, evidence.suite_sizes, thresholds),
        waiting=tuple(each for each in findings if isinstance(each, Waiting)),
        bisect=tuple(each for each in findings if isinstance(each, Bisect)),
    )


def widened(entry: Entry, new: Entry) -> Entry:
    """Return ``entry`` with the platforms of ``new`` added.

    If either applies everywhere, so does the result.
    """
    if not (entry.platforms and new.platforms):
        return replace(entry, platforms=())
    return replace(entry, platforms=tuple(sorted({*entry.platforms, *new.platforms})))


def _to_disable(
    evidence: Evidence, listed: Callable[[str], Listed | None], thresholds: Thresholds, now: float
) -> Iterator[Disable | Waiting | Bisect]:
    flakes: dict[tuple[str, bool], list[Sighting]] = defaultdict(list)
    for each in evidence.sightings:
        # Ignore flakes from before the test was last on a list: they were already acted on.
        if each.started > evidence.last_listed.get(each.key, -math.inf) and not listed(each.key):
            flakes[each.key, evidence.is_polluted(each)].append(each)
    needed = max(thresholds.jobs, 1)
    window = _count(thresholds.lookback_hours, "hour")
    for (key, is_polluted), every in sorted(flakes.items()):
        jobs = [each for each in every if each.started >= now - thresholds.lookback_hours * HOUR]
        if not jobs:
            if len(every) >= needed and not is_polluted:
                sentence = f"Flaky in {_count(len(every), 'job')}, but not in the last {window}."
                lack = f"{_count(needed, 'flaky job')} within {window}"
                yield Waiting(key, "disable", sentence, (lack,))
            continue
        branches = {each.branch for each in jobs if each.branch}
        default = sorted(branches.intersection(thresholds.default_branches))
        configs = tuple(sorted({each.config for each in jobs}))
        sentence = (
            f"Flaky in {_count(len(jobs), 'job')} of {', '.join(configs)} in the last {window}"
        )
        if default:
            sentence += f", seen on {default[0]}"
        sentence += "."
        lacks = []
        if len(jobs) < needed:
            lacks.append(f"{_count(needed - len(jobs), 'more flaky job')} within {window}")
        if branches and thresholds.default_branches and not default:
            lacks.append(f"a flaky job on {' or '.join(thresholds.default_branches)}")
        cause = evidence.cause_of(key)
        if is_polluted:
            yield Bisect(key, sentence, bisect_command(key), cause)
        elif lacks:
            yield Waiting(key, "disable", sentence, tuple(lacks))
        else:
            tallies = [evidence.tallies.get((key, config), Tally()) for config in configs]
            failures = sum(each.failures for each in tallies)
            attempts = failures + sum(each.passes for each in tallies)
            yield Disable(key, configs, sentence, jobs[0].message, failures, attempts, cause)


def _to_enable(
    evidence: Evidence,
    recent: Mapping[str, list[Sighting]],
    listed: Callable[[str], Listed | None],
    thresholds: Thresholds,
    now: float,
) -> Iterator[Enable | Waiting]:
    runs: dict[str, list[ListedRun]] = defaultdict(list)
    for run in evidence.listed_runs:
        if run.started >= now - thresholds.healthy_days * DAY:
            runs[run.key].append(run)
    covered: dict[Listed, list[str]] = defaultdict(list)
    for key in {*runs, *recent, *evidence.skipped, *evidence.last_listed}:
        if entry := listed(key):
            covered[entry].append(key)

    for entry in sorted(covered, key=lambda each: each.test):
        keys = [key for key in covered[entry] if key in recent or not _skips_itself(runs[key])]
        passes = [sum(run.passes for run in runs[key]) for key in keys]
        if not any(passes):
            continue
        failures = sum(run.failures for key in keys for run in runs[key])
        subject = "Passed" if len(keys) == 1 else f"Each of {len(keys):,} tests passed at least"
        sentence = (
            f"{subject} {_count(min(passes), 'time')}, "
            f"with {_count(failures, 'failure') if failures else 'no failure'}, "
            f"in the last {_count(thresholds.healthy_days, 'day')}."
        )
        lacks = (
            *_lacking_passes(keys, runs, recent, thresholds),
            *_lacking_days(entry, [run for key in keys for run in runs[key]], thresholds, now),
        )
        if lacks:
            yield Waiting(entry.test, "enable", sentence, lacks)
        else:
            yield Enable(entry.test, sentence)


def _skips_itself(runs: Sequence[ListedRun]) -> bool:
    """Return whether a test was allowed to run, but neither passed nor failed."""
    return bool(runs) and not any(run.passes or run.failures for run in runs)


def _lacking_passes(
    keys: Sequence[str],
    runs: Mapping[str, list[ListedRun]],
    recent: Mapping[str, list[Sighting]],
    thresholds: Thresholds,
) -> Iterator[str]:
    """Describe how many more passes the entry's test with the fewest passes needs, if any.

    Only the passes after a test's last recent flake count.
    """
    passes = {}
    for key in sorted(keys):
        last_flake = max((each.started for each in recent.get(key, ())), default=-math.inf)
        passes[key] = sum(run.passes for run in runs[key] if run.started > last_flake)
    furthest = min(passes, key=passes.__getitem__)
    missing = max(thresholds.passes, 1) - passes[furthest]
    if missing > 0:
        words = f"{missing:,} more {'pass' if missing == 1 else 'passes'}"
        if len(keys) > 1:
            words += f" of {furthest}"
        if furthest in recent:
            words += " since its last flake"
        yield words


def _lacking_days(
    entry: Listed, runs: Sequence[ListedRun], thresholds: Thresholds, now: float
) -> Iterator[str]:
    """Describe the time that must still pass without a failure, and without an edit."""
    if failed := [run.started for run in runs if run.failures]:
        days = thresholds.healthy_days - (now - max(failed)) / DAY
        yield f"{_more_days(days)} without a failure"
    if entry.updated is not None:
        days = thresholds.quiet_days - max(now - entry.updated, 0) / DAY
        if days > 0:
            yield f"{_more_days(days)} without a change to its entry"


def _more_days(days: float) -> str:
    return _count(max(math.ceil(days), 1) if math.isfinite(days) else days, "more day")


def _refusal(disable: Sequence[Disable], sizes: Mapping[str, int], thresholds: Thresholds) -> str:
    """Return why too many tests would be disabled at once, or "" if the number is acceptable."""
    counts = Counter(config for each in disable for config in each.configs)
    for config, count in counts.most_common():
        size = max(sizes.get(config, 0), count)
        if count > max(thresholds.floor, thresholds.max_share * size):
            return (
                f"Refusing to disable {count:,} of the {size:,} tests of {config} at once: more "
                f"than {thresholds.max_share * 100:g}% looks like a broken machine, so check the "
                "machines, or raise the limit."
            )
    return ""


def _count(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def _coverage(
    entries: Sequence[Entry], moves: Mapping[str, str]
) -> Callable[[str], Sequence[Entry]]:
    """Return a function that finds the entries that name a test key."""
    matcher = Matcher(entries, ALL_DEVICE_TYPES)
    old_paths = defaultdict(list)
    for old, new in moves.items():
        old_paths[new].append(old)

    @cache
    def covering(key: str) -> Sequence[Entry]:
        file, name = split_key(key)
        return [entry for path in (file, *old_paths[file]) for entry in matcher.match(path, name)]

    return covering


def _unsettled(
    evidence: Evidence,
    covering: Callable[[str], Sequence[Entry]],
    closed: Mapping[str, float],
    configs: set[str],
) -> Evidence:
    """Return the evidence without the flakes that an entry or a closed issue has dealt with."""

    def leaves_out(entry: Entry, config: str) -> bool:
        # The history records configs, not labels such as `rocm`. So an entry is known to leave
        # out a config only if all its labels are other configs.
        other_configs = folded(configs) - folded([config])
        return bool(entry.platforms) and folded(entry.platforms) <= other_configs

    def is_unsettled(flake: Sighting) -> bool:
        return flake.started > closed.get(flake.key, 0) and all(
            leaves_out(entry, flake.config) for entry in covering(flake.key)
        )

    # An entry for one config must not hide the flakes of another.
    last_listed = {key: time for key, time in evidence.last_listed.items() if not covering(key)}
    sightings = list(filter(is_unsettled, evidence.sightings))
    return replace(evidence, sightings=sightings, last_listed=last_listed)


def _healthy(
    evidence: Evidence,
    entries: Sequence[Entry],
    state: ListState,
    thresholds: Thresholds,
    now: float,
) -> Proposals:
    """Return the entries to enable, and those that nearly qualify.

    Only the narrowest entry for a test is judged, so this looks again after each removal.
    """
    healthy: tuple[Enable, ...] = ()
    while (found := propose(evidence, _listing(entries, state), thresholds, now)).enable:
        healthy += found.enable
        gone = {each.test for each in found.enable}
        entries = [entry for entry in entries if entry.test not in gone]
    waiting = tuple(each for each in found.waiting if each.decision == "enable")
    return Proposals(enable=healthy, waiting=waiting)


def _listing(entries: Sequence[Entry], state: ListState) -> Callable[[str], Listed | None]:
    """Return a function that finds the narrowest entry for a test key: the longest one."""
    covering = _coverage(entries, state.moves)

    def listed(key: str) -> Listed | None:
        narrowest = max((entry.test for entry in covering(key)), key=len, default=None)
        return None if narrowest is None else Listed(narrowest, state.updated.get(narrowest))

    return listed


def _entry(proposal: Disable, configs: set[str], today: date) -> Entry:
    platforms = sorted({config.lower() for config in proposal.configs})
    if configs == {"default"}:  # The project names no configs, so disable the test everywhere.
        platforms = []
    return Entry(proposal.key, proposal.evidence, platforms=tuple(platforms), added=today)
