"""Immutable values that the layers hand to each other."""

from pytest_gpushard.model.manifest import Manifest
from pytest_gpushard.model.receipt import (
    Attempt,
    Closing,
    FileRecord,
    FileStatus,
    Header,
    Origin,
    Outcome,
    PlanRecord,
    Receipt,
    StopReason,
)
from pytest_gpushard.model.selection import DEFAULT_CONFIG, Filters, Group, Selection
from pytest_gpushard.model.timings import MAX_SECONDS, FileTimings, TimingTable

__all__ = [
    "DEFAULT_CONFIG",
    "MAX_SECONDS",
    "Attempt",
    "Closing",
    "FileRecord",
    "FileStatus",
    "FileTimings",
    "Filters",
    "Group",
    "Header",
    "Manifest",
    "Origin",
    "Outcome",
    "PlanRecord",
    "Receipt",
    "Selection",
    "StopReason",
    "TimingTable",
]
