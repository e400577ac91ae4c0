"""Count failures, and tell a real difference between two counts from chance."""

import math
from dataclasses import dataclass


@dataclass
class Tally:
    """How often a test has failed in some trials."""

    failures: int = 0
    trials: int = 0

    @property
    def rate(self) -> float:
        """The share of the trials that failed."""
        return self.failures / max(self.trials, 1)

    @property
    def likely_rate(self) -> float:
        """An estimate of the rate that is never 0 or 1."""
        return (self.failures + 0.5) / (self.trials + 1)


def by_chance(more: Tally, fewer: Tally) -> float:
    """Return how often equal rates would give ``more`` this many failures: Fisher's exact test."""
    failures, trials = more.failures + fewer.failures, more.trials + fewer.trials
    ways = sum(
        math.comb(more.trials, count) * math.comb(fewer.trials, failures - count)
        for count in range(more.failures, min(more.trials, failures) + 1)
    )
    return ways / math.comb(trials, failures)
