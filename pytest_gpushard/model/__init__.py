"""Immutable values that the layers hand to each other."""

from pytest_gpushard.model.manifest import PARALLEL, REGRESSION, SERIAL, Manifest, Phase
from pytest_gpushard.model.measurement import ClockState, Comparison, Measurement, Timing
from pytest_gpushard.model.receipt import (
    Attempt,
    Cause,
    Closing,
    FileRecord,
    FileStatus,
    Growth,
    GrowthVerdict,
    Header,
    ListedTest,
    Origin,
    Outcome,
    PlanRecord,
    Receipt,
    StopReason,
)
from pytest_gpushard.model.selection import (
    DEFAULT_CONFIG,
    LEAK_CHECK,
    RERUN_DISABLED,
    Filters,
    Group,
    Selection,
)
from pytest_gpushard.model.timings import MAX_SECONDS, FileTimings, TimingTable

__all__ = [
    "DEFAULT_CONFIG",
    "LEAK_CHECK",
    "MAX_SECONDS",
    "PARALLEL",
    "REGRESSION",
    "RERUN_DISABLED",
    "SERIAL",
    "Attempt",
    "Cause",
    "ClockState",
    "Closing",
    "Comparison",
    "FileRecord",
    "FileStatus",
    "FileTimings",
    "Filters",
    "Group",
    "Growth",
    "GrowthVerdict",
    "Header",
    "ListedTest",
    "Manifest",
    "Measurement",
    "Origin",
    "Outcome",
    "Phase",
    "PlanRecord",
    "Receipt",
    "Selection",
    "StopReason",
    "Timing",
    "TimingTable",
]
