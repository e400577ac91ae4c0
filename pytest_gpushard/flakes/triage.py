"""Decide which tests to disable, and which to enable again."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flakes.evidence import Evidence, ListedRun, Sighting

HOUR = 3600.0
DAY = 24 * HOUR


@dataclass(frozen=True)
class Thresholds:
    """The defaults are those of PyTorch's bot, but for the limit on disabling, which it lacks."""

    jobs: int = 3
    """Disable a test that was flaky in this many jobs within the look-back."""
    lookback_hours: float = 6.0
    default_branches: tuple[str, ...] = ("main", "master")
    """One of the jobs must be on such a branch, if any knows its branch. Empty: any will do."""
    passes: int = 150
    """Enable a test with this many passes, and no failure, within ``healthy_days``."""
    healthy_days: float = 7.0
    quiet_days: float = 14.0
    """Leave an entry alone for this long after it changed."""
    max_share: float = 0.01
    """Refuse to disable more than this share of a config's tests at once."""
    floor: int = 5
    """This many may always be disabled, however small the suite."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(value, int | float) and not value >= 0:
                raise GpushardError(f"the threshold {each.name} must be 0 or more, not {value}.")

    def since(self, now: float) -> float:
        """The time of the oldest evidence that matters."""
        return now - max(self.lookback_hours * HOUR, self.healthy_days * DAY)


@dataclass(frozen=True)
class Listed:
    """The entry that disables a test. It may cover many."""

    test: str
    updated: float | None = None
    """When the entry or its issue last changed. Unknown counts as long ago."""


@dataclass(frozen=True)
class Disable:
    key: str
    configs: tuple[str, ...]
    evidence: str


@dataclass(frozen=True)
class Enable:
    test: str
    evidence: str


@dataclass(frozen=True)
class Proposals:
    disable: tuple[Disable, ...] = ()
    enable: tuple[Enable, ...] = ()
    refusal: str = ""
    """Why ``disable`` must only be shown, and not applied. Empty when it may be."""


def propose(
    evidence: Evidence, listed: Callable[[str], Listed | None], thresholds: Thresholds, now: float
) -> Proposals:
    recent: dict[str, list[Sighting]] = defaultdict(list)
    for each in evidence.sightings:
        if each.started >= now - thresholds.lookback_hours * HOUR:
            recent[each.key].append(each)
    unlisted = {key: each for key, each in recent.items() if listed(key) is None}
    disable = tuple(_to_disable(unlisted, evidence.last_listed, thresholds))
    enable = tuple(_to_enable(evidence, recent, listed, thresholds, now))
    return Proposals(disable, enable, _refusal(disable, evidence.suite_sizes, thresholds))


def _to_disable(
    recent: Mapping[str, list[Sighting]], last_listed: Mapping[str, float], thresholds: Thresholds
) -> Iterator[Disable]:
    for key in sorted(recent):
        # What came before a test's time on a list has been acted on already.
        jobs = [
            each
            for each in recent[key]
            if key not in last_listed or each.started > last_listed[key]
        ]
        branches = {each.branch for each in jobs if each.branch}
        default = sorted(branches.intersection(thresholds.default_branches))
        only_elsewhere = branches and thresholds.default_branches and not default
        if len(jobs) < max(thresholds.jobs, 1) or only_elsewhere:
            continue
        configs = tuple(sorted({each.config for each in jobs}))
        sentence = (
            f"Flaky in {_count(len(jobs), 'job')} of {', '.join(configs)} "
            f"in the last {_count(thresholds.lookback_hours, 'hour')}"
        )
        yield Disable(key, configs, sentence + (f", seen on {default[0]}." if default else "."))


def _to_enable(
    evidence: Evidence,
    recent: Mapping[str, list[Sighting]],
    listed: Callable[[str], Listed | None],
    thresholds: Thresholds,
    now: float,
) -> Iterator[Enable]:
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
        if (
            any(passes)
            and _is_quiet(entry, thresholds, now)
            and all(_is_healthy(runs[key], recent.get(key, ()), thresholds) for key in keys)
        ):
            subject = "Passed" if len(keys) == 1 else f"Each of {len(keys):,} tests passed at least"
            yield Enable(
                entry.test,
                f"{subject} {_count(min(passes), 'time')}, with no failure, "
                f"in the last {_count(thresholds.healthy_days, 'day')}.",
            )


def _skips_itself(runs: Sequence[ListedRun]) -> bool:
    """Whether it was let run and gave no verdict, as it would do without the entry."""
    return bool(runs) and not any(run.passes or run.failures for run in runs)


def _is_quiet(entry: Listed, thresholds: Thresholds, now: float) -> bool:
    return entry.updated is None or max(now - entry.updated, 0) >= thresholds.quiet_days * DAY


def _is_healthy(
    runs: Sequence[ListedRun], sightings: Sequence[Sighting], thresholds: Thresholds
) -> bool:
    """A test is flaky now until it has earned all its passes after its last recent flake."""
    last_flake = max((each.started for each in sightings), default=float("-inf"))
    passes = sum(run.passes for run in runs if run.started > last_flake)
    return passes >= max(thresholds.passes, 1) and not any(run.failures for run in runs)


def _refusal(disable: Sequence[Disable], sizes: Mapping[str, int], thresholds: Thresholds) -> str:
    counts = Counter(config for each in disable for config in each.configs)
    for config, count in counts.most_common():
        size = max(sizes.get(config, 0), count)
        if count > max(thresholds.floor, thresholds.max_share * size):
            return (
                f"Refusing to disable {count:,} of the {size:,} tests of {config} at once: more "
                f"than {thresholds.max_share * 100:g}% looks like a broken machine, so check the "
                "machines, or raise the share."
            )
    return ""


def _count(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"
