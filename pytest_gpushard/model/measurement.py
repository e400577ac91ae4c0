"""How long a kernel took, on what, and how that compares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Comparison = Literal["new", "same", "slower", "faster"]


class ClockState(NamedTuple):
    """What became of the ``clocks`` setting for the regression phase."""

    mhz: int = 0
    """The clock that holds, or 0 when unlocked."""
    refusal: str = ""
    """Why the clocks could not be locked, with the cure."""


@dataclass(frozen=True)
class Timing:
    median: float
    """Seconds for one call."""
    spread: float
    """The interquartile range over the median."""
    samples: int
    timer: str = "host"
    """``host``, or the library whose device events were used."""
    device: str = "cpu"
    """The device's model."""
    driver: str = ""
    observed_mhz: int = 0
    retaken: int = 0
    """Samples that throttling or a wrong clock spoiled, and that were taken again."""
    spoiled: str = ""
    """Why the figure cannot be trusted, when too few good samples could be had."""


@dataclass(frozen=True)
class Measurement(Timing):
    """What ``gpu_benchmark`` returns, and receipts keep."""

    name: str = ""
    """Tells the measurements of one test apart."""
    locked_mhz: int = 0
    bytes: float | None = None
    flops: float | None = None
    problem: Mapping[str, str] = field(default_factory=dict)
    baseline: float | None = None
    comparison: Comparison = "new"

    @property
    def clock(self) -> str:
        return f"{self.locked_mhz} MHz" if self.locked_mhz else "unlocked"

    @property
    def bytes_per_second(self) -> float | None:
        return self.bytes / self.median if self.bytes and self.median else None

    @property
    def flops_per_second(self) -> float | None:
        return self.flops / self.median if self.flops and self.median else None
