"""Decide the seeds of a try: those that the suite sets, and those that it leaves to chance."""

from collections.abc import Callable, Mapping
from os import getpid  # By name, so that a test's mocks do not reach it.
from typing import Any

from pytest_gpushard.receipts.inputs import digest_of

_UNSEEDED = "unseeded "
_MAX_DRAWN = 100


def seed_from(*parts: object) -> int:
    """Return a seed that depends only on these values. It is never 0, nor near a usual seed."""
    return 2**30 + int(digest_of(parts), 16) % 2**30


class Seeds:
    """The seeds of a test, or of one fixture's set-up. A ``shift`` of 0 changes none."""

    def __init__(self, shift: int = 0, name: str = "", recorded: Mapping[str, Any] = {}) -> None:
        self.drawn: dict[str, list[int]] = {}
        """The seeds of unseeded generators. They are recorded among the generators' states."""
        self.digest = 0
        """Sums up all seeds so far."""
        self._shift, self._name, self._recorded = shift, name, recorded
        self._changed: set[int] = set()
        self._pid = getpid()

    def change(self, seed: int, bits: int) -> int:
        """Return what a generator gets in place of a seed that the suite has set."""
        self.digest = hash((self.digest, seed))
        # A suite may read a seed back, and set it again.
        if self._shift and seed not in self._changed:
            seed = (seed + self._shift) % 2**bits
            self._changed.add(seed)
        return seed

    def draw(self, library: str, from_system: Callable[[], int]) -> int:
        """Return the seed for a generator that was given none."""
        if getpid() != self._pid:  # Forked children must not all draw the same.
            return from_system()
        drawn = self.drawn.setdefault(_UNSEEDED + library, [])
        recorded = self._recorded.get(_UNSEEDED + library, ())
        if self._shift:
            seed = seed_from(self._shift, self._name, self.digest)
        elif len(drawn) < len(recorded):
            seed = recorded[len(drawn)]
        else:
            seed = from_system()
        self.digest = hash((self.digest, seed))
        if len(drawn) < _MAX_DRAWN:
            drawn.append(seed)
        return seed


class PresentSeeds:
    """Passes the libraries' questions on to the seeds of what is running now."""

    def __init__(self) -> None:
        self.now = Seeds()

    def change(self, seed: int, bits: int) -> int:
        """See ``Seeds.change``."""
        return self.now.change(seed, bits)

    def draw(self, library: str, from_system: Callable[[], int]) -> int:
        """See ``Seeds.draw``."""
        return self.now.draw(library, from_system)
