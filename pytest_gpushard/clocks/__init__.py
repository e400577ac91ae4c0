"""Take turns on a machine's GPUs, lock their clocks, and always give them back."""

from pytest_gpushard.clocks.folder import lock_folder
from pytest_gpushard.clocks.leases import Leases
from pytest_gpushard.clocks.locking import ClockLock, can_lock
from pytest_gpushard.clocks.records import Record
from pytest_gpushard.clocks.restoring import (
    Finding,
    find_records,
    leftover_records,
    restore_leftovers,
)
from pytest_gpushard.clocks.setter import ClockError

__all__ = [
    "ClockError",
    "ClockLock",
    "Finding",
    "Leases",
    "Record",
    "can_lock",
    "find_records",
    "leftover_records",
    "lock_folder",
    "restore_leftovers",
]
