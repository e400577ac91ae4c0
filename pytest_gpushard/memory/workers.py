"""Choose the number of workers for ``-n auto``."""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from pytest_gpushard.memory import MIB
from pytest_gpushard.memory.peaks import Recorded
from pytest_gpushard.support.text import plural, size_text


class Limit(NamedTuple):
    """How many workers one resource allows, and the reason in words."""

    workers: int
    reason: str


def choose_workers(
    cores: int, host_bytes: int | None, gpus: Sequence[int], recorded: Recorded, most: int | None
) -> Limit:
    """Return the tightest limit. ``gpus`` are their sizes, and ``most`` is ``--maxprocesses``.

    The GPUs need room only for usual tests, since the large ones get a round with fewer workers.
    """
    limits = [Limit(cores, f"this process may use {plural(cores, 'core')}")]
    if most:
        limits.append(Limit(most, f"--maxprocesses is {most}"))
    if host_bytes is not None and recorded.host:
        usual, largest = recorded.host * MIB, recorded.most_host * MIB
        reason = f"a worker takes {size_text(usual)} of the host's {size_text(host_bytes)}"
        limits.append(Limit(1 + (host_bytes - largest) // usual, reason))
    peaks, context = recorded.on_the_gpu()
    if peaks and gpus and all(gpus):
        usual = context + median_low(peaks.values())
        reason = f"a usual test's worker takes {size_text(usual)} of a GPU's {size_text(min(gpus))}"
        limits.append(Limit(max(min(gpus) // usual, 1) * len(gpus), reason))
    workers, reason = min(limits, key=lambda limit: limit.workers)
    return Limit(max(workers, 1), reason)
