"""Tell the time, even while a test's fixture has frozen it."""

import time
from datetime import date, datetime, timezone

# Time-freezing libraries patch module attributes, but do not look inside containers.
_REAL = (time.monotonic,)
_EPOCH_OFFSET = time.time() - time.monotonic()


def now() -> float:
    """Return the seconds since the Unix epoch. The value never decreases within a process."""
    return _REAL[0]() + _EPOCH_OFFSET


def date_of(timestamp: float) -> date:
    """Return the date of a timestamp in UTC, so that all machines agree on it."""
    return datetime.fromtimestamp(timestamp, timezone.utc).date()


def today() -> date:
    """Return today's date in UTC."""
    return date_of(now())
