"""Compare the history with the current entries, and propose which entries to add and remove."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timezone
from functools import cache

from pytest_gpushard.disabled.entries import Entry, folded
from pytest_gpushard.disabled.matcher import ALL_DEVICE_TYPES, Matcher
from pytest_gpushard.disabled.triage.evidence import Evidence, Sighting
from pytest_gpushard.disabled.triage.rules import (
    Disable,
    Enable,
    Listed,
    Proposals,
    Thresholds,
    propose,
)
from pytest_gpushard.keys import split_key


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


def review(evidence: Evidence, state: ListState, thresholds: Thresholds, now: float) -> Review:
    """Propose entries for flaky tests that have none, and the removal of healthy entries."""
    today = datetime.fromtimestamp(now, timezone.utc).date()
    entries = [each for each in state.entries if each.expires is None or each.expires >= today]
    configs = {config.lower() for config in evidence.suite_sizes}
    unsettled = _unsettled(evidence, _coverage(entries, state.moves), state.closed, configs)
    flaky = propose(unsettled, lambda key: None, thresholds, now)
    healthy = _healthy(evidence, entries, state, thresholds, now)
    new_entries = [] if flaky.refusal else [_entry(each, configs, today) for each in flaky.disable]
    waiting = flaky.waiting + healthy.waiting
    return Review(replace(flaky, enable=healthy.enable, waiting=waiting), new_entries)


def widened(entry: Entry, new: Entry) -> Entry:
    """Return ``entry`` with the platforms of ``new`` added.

    If either applies everywhere, so does the result.
    """
    both = {*entry.platforms, *new.platforms} if entry.platforms and new.platforms else set()
    return replace(entry, platforms=tuple(sorted(both)))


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
