"""What the history knows about tests that may need disabling or enabling."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple


class Sighting(NamedTuple):
    """One job in which a test failed, although it also passed on that commit and config."""

    key: str
    config: str
    started: float
    branch: str = ""


class ListedRun(NamedTuple):
    """One job that ran a test although it was listed: at night, or in quarantine."""

    key: str
    started: float
    passes: int = 0
    failures: int = 0


@dataclass(frozen=True)
class Evidence:
    sightings: Sequence[Sighting] = ()
    listed_runs: Sequence[ListedRun] = ()
    """Only these show a cure: where a test is not disabled, it may have passed all along."""
    last_listed: Mapping[str, float] = field(default_factory=dict)
    """When a job last skipped or ran each test on account of a list."""
    skipped: Set[str] = frozenset()
    """The tests that a normal run skipped, for whatever reason."""
    suite_sizes: Mapping[str, int] = field(default_factory=dict)
    """How many tests the normal runs of each config had."""
