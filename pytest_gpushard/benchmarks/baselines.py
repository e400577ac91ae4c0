"""Read and update the baseline file, and compare measurements with it.

``data/schemas/baseline.schema.json`` defines the format.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

from pytest_gpushard.decode import Range
from pytest_gpushard.keys import fold, normalize_key
from pytest_gpushard.model import MAX_SECONDS, Attempt, Comparison, Measurement
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import locked, read_stored, read_text, write_text

_LEAST_MEDIAN = 1e-12
VERSION = 1
_MAX_BYTES = 256 << 20
_FIX = "Restore it, or delete it and run `gpushard merge --update-baseline`."


class Subject(NamedTuple):
    """Identifies what a baseline measures. It never applies to another device or clock."""

    test: str
    name: str
    device: str
    clock: str

    def normalized(self) -> "Subject":
        """Return the subject without the case and spaces of its device and clock."""
        return self._replace(device=fold(self.device), clock=fold(self.clock))


class Baseline(NamedTuple):
    """Holds the expected seconds of one call, and their relative spread."""

    median: float
    spread: float = 0.0


class _Row(NamedTuple):
    test: str
    device: str
    clock: str
    median: Annotated[float, Range(_LEAST_MEDIAN, MAX_SECONDS)]
    name: str = ""
    spread: Annotated[float, Range(0, MAX_SECONDS)] = 0.0


class _Document(NamedTuple):
    baselines: tuple[_Row, ...]


def read_baselines(path: Path) -> dict[Subject, Baseline]:
    """Return the baselines in a file, or none if the file does not exist.

    A bad entry is an error, because skipping it would let its test pass unchecked.
    """
    if not path.exists():
        return {}
    stored = read_stored(_Document, read_text(path, limit=_MAX_BYTES), path, VERSION, _FIX)
    return {
        Subject(normalize_key(test), name, device, clock): Baseline(median, spread)
        for test, device, clock, median, name, spread in stored.baselines
    }


def update_baselines(settings: Settings, fresh: Mapping[Subject, Baseline]) -> Path:
    """Write the ``fresh`` baselines, keep all others, and return the file's path."""
    path = settings.baseline_path
    with locked(settings.state_dir / "baseline.lock"):
        replaced = {subject.normalized() for subject in fresh}
        kept = {s: b for s, b in read_baselines(path).items() if s.normalized() not in replaced}
        entries = sorted((kept | dict(fresh)).items())
        rows = ",\n".join(f"  {json.dumps(s._asdict() | b._asdict())}" for s, b in entries)
        write_text(path, f'{{"version": {VERSION}, "baselines": [\n{rows}\n]}}\n')
    return path


def baseline_of(subject: Subject, baselines: Mapping[Subject, Baseline]) -> Baseline | None:
    """Return the subject's baseline, however the file spells its device and clock."""
    if subject in baselines:
        return baselines[subject]
    for other, baseline in baselines.items():
        if other.test == subject.test and other.normalized() == subject.normalized():
            return baseline
    return None


def subject_of(test: str, measurement: Measurement) -> Subject:
    """Return the subject of one of a test's measurements."""
    return Subject(test, measurement.name, measurement.device, measurement.clock)


def compare(measurement: Measurement, baseline: Baseline | None, tolerance: float) -> Measurement:
    """Return the measurement with its comparison to the baseline, if there is one.

    A change counts only if it exceeds both the tolerance and the noise.
    """
    if baseline is None:
        return measurement
    margin = 1 + max(tolerance, (measurement.spread + baseline.spread) / 2)
    comparison: Comparison = "same"
    if measurement.median > baseline.median * margin:
        comparison = "slower"
    elif measurement.median * margin < baseline.median:
        comparison = "faster"
    return replace(measurement, baseline=baseline.median, comparison=comparison)


def new_baselines(attempts: Iterable[Attempt]) -> dict[Subject, Baseline]:
    """Return each subject's median over all attempts, since retries stop at a lucky one."""
    from statistics import median  # Slow to import, and no pytest run needs it.

    found = defaultdict(list)
    for attempt in attempts:
        for each in attempt.measurements:
            # A spoiled measurement under a lock has failed its test, and is no baseline.
            if _is_possible(each) and not (each.spoiled and each.locked_mhz):
                found[subject_of(attempt.key, each)].append(each)
    return {
        subject: Baseline(
            float(f"{median(each.median for each in measurements):.4g}"),
            round(median(each.spread for each in measurements), 4),
        )
        for subject, measurements in found.items()
    }


def _is_possible(measurement: Measurement) -> bool:
    """Return whether the figures are in the range that ``read_baselines`` accepts."""
    return (
        _LEAST_MEDIAN <= measurement.median <= MAX_SECONDS
        and 0 <= measurement.spread <= MAX_SECONDS
    )
