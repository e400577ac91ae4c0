"""List the modes, and say of each what its results count for.

The runner, the merge and the store read these fields, and never ask for a mode by name. The
defaults suit a nightly check: its attempts change neither the timings nor the flake rates.
"""

from typing import NamedTuple


class Mode(NamedTuple):
    """Describes one value of the setting ``mode``."""

    name: str
    purpose: str = ""
    """Completes the setting's help, "Choose what the run does: ..."."""
    gives_timings: bool = False
    """Its tests take their usual time, so it gives timings and baselines, and can be forecast."""
    counts_flakes: bool = False
    """It has no check of its own that fails a test, so its outcomes compare with a normal run's."""
    selects_tests: bool = False
    """It runs only some tests, and may have none. A test that it lacks has not vanished."""
    repeats_tests: bool = False
    """It runs each test many times. So it reuses no result, and has a worker to survive a crash."""
    confirms_tests: bool = False
    """Its check may run a test again without recording an attempt."""
    rotates: bool = False
    """It checks tests until the time budget is used up, first those that have waited longest."""
    wraps_workers: bool = False
    """Its checker is a program around each worker, so no test may run in the main process."""


NORMAL = Mode("normal", "run the tests", gives_timings=True, counts_flakes=True)
LEAK_CHECK = Mode("mem-leak-check", "also fail those that leak memory", confirms_tests=True)
RERUN_DISABLED = Mode(
    "rerun-disabled-tests",
    "repeat the disabled tests to see whether they pass",
    counts_flakes=True,
    selects_tests=True,
    repeats_tests=True,
)
STRESS = Mode(
    "stress",
    "repeat each with other seeds, dirty memory and every autotune config",
    repeats_tests=True,
    confirms_tests=True,
    rotates=True,
)
SANITIZE = Mode(
    "sanitize",
    "look for bad memory accesses with compute-sanitizer",
    rotates=True,
    wraps_workers=True,
)

MODES = {mode.name: mode for mode in (NORMAL, LEAK_CHECK, RERUN_DISABLED, STRESS, SANITIZE)}


def mode_named(name: str) -> Mode:
    """Return a mode. One that only a later release knows has the defaults."""
    return MODES.get(name) or Mode(name)
