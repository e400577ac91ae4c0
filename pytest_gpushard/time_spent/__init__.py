"""Say where a run's time went, and which one change would save most."""

from collections.abc import Mapping
from typing import NamedTuple

from pytest_gpushard.model import Attachment


class Spent(NamedTuple):
    """Holds the seconds that a process spent in tests on other things than the tests' own code.

    They count from its last attempt that had such a record, so quick tests share one.
    """

    fixtures: float = 0.0
    """Set-ups and teardowns, of any scope."""
    tuning: float = 0.0
    compiling: Mapping[str, float] = {}
    """By the compiler whose cache could spare them. ``other`` is what no cache of ours could."""
    compiling_to_tune: float = 0.0
    """The part of ``compiling`` that was for the configs that were being timed."""
    shared: Mapping[str, float] = {}
    """By name, the part of ``fixtures`` that was for those wider than a function."""


SPENT = Attachment("spent", Spent)
