"""Record how much memory the tests take, so that later runs start only as many as fit."""

from typing import Annotated, NamedTuple

from pytest_gpushard.decode import Range
from pytest_gpushard.model import Attachment

MIB = 1 << 20
Mib = Annotated[int, Range(0, 1e12)]


class Peak(NamedTuple):
    """The most GPU memory that was allocated at once during a test."""

    mib: Mib
    at_most: bool = False
    """It is only an upper bound, since an earlier test of the process had allocated more."""


class Footprint(NamedTuple):
    """What a process that runs tests has taken so far, beside the GPU memory of its tests."""

    host_mib: Mib
    context_mib: Mib = 0
    """GPU memory outside the allocators, or 0 if the driver does not say."""


PEAKS = Attachment("gpu_peaks", Peak)
FOOTPRINTS = Attachment("footprints", Footprint)
