"""Describe measurements, for failures and summaries."""

from collections.abc import Iterable, Iterator

from pytest_gpushard.model import Attempt, Measurement
from pytest_gpushard.support.text import listing

_UPDATE = "gpushard merge --update-baseline"


def _short_time(seconds: float) -> str:
    """Format a duration in the unit that suits it, such as ``412.5 us``."""
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds / 1e-9:.4g} ns"


def figures(measurement: Measurement) -> str:
    """Describe a measurement's time, spread, rates, device and clock."""
    parts = [f"{_short_time(measurement.median)}, spread {measurement.spread:.1%}"]
    if rate := measurement.bytes_per_second:
        parts.append(f"{rate / 1e9:,.4g} GB/s")
    if rate := measurement.flops_per_second:
        parts.append(f"{rate / 1e12:,.4g} TFLOP/s")
    return f"{', '.join(parts)} on {measurement.device}, {measurement.clock}"


def against_baseline(measurement: Measurement) -> str:
    """Describe how a measurement compares with its baseline."""
    if not measurement.baseline:
        return "no baseline"
    change = f"{measurement.median / measurement.baseline - 1:+.1%}"
    verdict = {"slower": "SLOWER: ", "faster": "stale baseline: "}.get(measurement.comparison, "")
    return f"{verdict}{change} against {_short_time(measurement.baseline)}"


def label(attempt: Attempt, measurement: Measurement) -> str:
    """Return the test's key, followed by the measurement's name if it has one."""
    return f"{attempt.key} ({measurement.name})" if measurement.name else attempt.key


def measurement_lines(attempts: Iterable[Attempt]) -> Iterator[str]:
    """Yield a summary line for each measurement, with regressions first."""
    rows = [(attempt, each) for attempt in attempts for each in attempt.measurements]
    rows.sort(key=lambda row: ("slower", "faster", "new", "same").index(row[1].comparison))
    yield from listing((_line(*row) for row in rows), limit=100, indent="")
    if any(each.comparison in ("new", "faster") for _, each in rows):
        yield f"To record these as the baselines: {_UPDATE}"


def _line(attempt: Attempt, each: Measurement) -> str:
    doubt = f"; {each.spoiled}" if each.spoiled else ""
    return f"{label(attempt, each)}: {figures(each)}; {against_baseline(each)}{doubt}"


def objection(measurement: Measurement) -> str:
    """Return why this measurement fails its test, or "" if it does not."""
    name = f" ({measurement.name})" if measurement.name else ""
    if measurement.spoiled and measurement.locked_mhz:
        return (
            f"The clock did not hold at {measurement.clock}{name}: {measurement.spoiled}. "
            "Lock a lower clock, or look at the GPU's cooling."
        )
    if measurement.comparison == "slower" and measurement.baseline:
        return (
            f"Slower than its baseline{name}: {_short_time(measurement.median)} against "
            f"{_short_time(measurement.baseline)} "
            f"({measurement.median / measurement.baseline - 1:+.1%}) on {measurement.device}, "
            f"{measurement.clock}.\nIf that is meant: {_UPDATE}"
        )
    return ""
