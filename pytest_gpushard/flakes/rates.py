"""How often a flaky test fails, and how sure that figure is."""

import math
from dataclasses import dataclass

_Z = 1.959964
"""Standard deviations that hold 95% of a normal distribution."""


@dataclass(frozen=True)
class FlakyTest:
    """One test's record on one config. Failures on commits where it never passed are left out."""

    key: str
    failures: int
    passes: int
    jobs: int
    """How many jobs the failures fell in."""
    seconds_lost: float
    last_seen: float
    message: str

    @property
    def attempts(self) -> int:
        return self.failures + self.passes

    @property
    def rate(self) -> float:
        return self.failures / self.attempts

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.failures, self.attempts)


def wilson_interval(failures: int, attempts: int) -> tuple[float, float]:
    """The 95% score interval, which stays useful for few attempts and rare failures."""
    spread = _Z * math.sqrt(failures * (attempts - failures) / attempts + _Z**2 / 4)
    centre, scale = failures + _Z**2 / 2, attempts + _Z**2
    return max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)
