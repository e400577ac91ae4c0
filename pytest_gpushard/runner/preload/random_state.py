"""Give a forked worker random numbers of its own, except where a library has chosen the seed."""

import random
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import pytest

_MAX_DRAWS = 2000
_unseeded: "WeakSet[random.Random]" = WeakSet()


@contextmanager
def watching_generators() -> Iterator[None]:
    """Note the ``random.Random`` objects that a library makes without a seed."""
    seed = random.Random.seed

    def noting(self: random.Random, a: Any = None, version: int = 2) -> None:
        if isinstance(self, Hashable):
            (_unseeded.add if a is None else _unseeded.discard)(self)
        seed(self, a, version)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random.Random, "seed", noting)
        yield


def draws_since(state: tuple[Any, ...]) -> int | None:
    """Return how many 32-bit numbers ``random`` has given since then. None if it was seeded."""
    generator, now = random.Random(0), random.getstate()
    generator.setstate(state)
    for draws in range(_MAX_DRAWS):
        if generator.getstate() == now:
            return draws
        generator.getrandbits(32)
    return None


def reseed() -> None:
    """Seed the libraries' generators in a new worker.

    Python seeds the ``random`` module's own generator after each fork.
    """
    while _unseeded:
        _unseeded.pop().seed()
    if numpy_random := sys.modules.get("numpy.random"):
        generator = getattr(numpy_random, "get_bit_generator", lambda: None)()
        if getattr(generator, "seed_seq", True) is not None:  # numpy.random.seed(n) clears it.
            numpy_random.seed()
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    # torch draws a seed of 53 bits or more, and people choose small ones.
    if generator and generator.initial_seed() >= 1 << 32:
        generator.seed()
