"""Describe recorded durations, which are the only measured input of a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_gpushard.model.selection import Filters

MAX_SECONDS = 7 * 24 * 3600.0
"""No test takes a week. A longer duration comes from a broken clock."""


def is_possible(seconds: float) -> bool:
    """Return whether a duration is from zero to a week. NaN is not."""
    return 0 <= seconds <= MAX_SECONDS


@dataclass(frozen=True, slots=True)
class FileTimings:
    """Holds one test file's timings. A *scope* is a class's name, or ``""`` for the file."""

    tests: Mapping[str, float] = field(default_factory=dict)
    """Each test's own seconds by name, without imports and shared fixtures."""
    import_seconds: float = 0.0
    """Every shard pays it. Only release 0.1.0 kept it apart from the start-up time."""
    setups: Mapping[str, float] = field(default_factory=dict)
    """Seconds of shared fixtures by scope. Every process that enters the scope pays them."""
    totals: Mapping[str, float] = field(default_factory=dict)
    """Seconds by scope, for tests known only as a sum. They add to ``tests`` and each other."""
    alone: frozenset[str] = frozenset()
    """Names of the tests that overlap no other test."""
    uncut: frozenset[str] = frozenset()
    """Functions and scopes that stay on one shard, such as a function parametrized over a set."""
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By group, the tests that are bound to tests of other files."""
    digest: str = ""
    """A digest of the file when its tests were listed. It does not affect a plan."""
    passed: frozenset[str] = frozenset()
    """Names of the tests that have passed, and not skipped since. It does not affect a plan."""
    moved_from: tuple[str, ...] = ()
    """The file's earlier paths, which list entries and the history may still use."""


@dataclass(frozen=True)
class TimingTable:
    """Holds the timings of one config."""

    files: Mapping[str, FileTimings] = field(default_factory=dict)
    workers: int = 1
    """How many tests ran side by side on a shard."""
    session_seconds: float = 0.0
    """Seconds of session and package fixtures, which every shard pays."""
    filters: Filters = Filters()
    """The filters that the table was recorded under."""
    startup_seconds: float = 0.0
    """Seconds to load conftests, import test files and start workers. Every shard pays them."""
    device: str = ""
    """The GPU that it was recorded on, if any. It does not affect a plan."""
    unconfirmed: Mapping[str, float] = field(default_factory=dict)
    """Times that jumped in the last run, and wait for a second one. They do not affect a plan."""
    updated: str = ""
    """The ISO date of the last change, where known. It does not affect a plan."""
    preload: tuple[str, ...] = ()
    """The slow modules that workers import, in order. They do not affect a plan."""
