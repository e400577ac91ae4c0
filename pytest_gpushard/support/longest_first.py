"""Share work out evenly: the longest thing first, each into the emptiest bin."""

import heapq
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def longest_first(things: Iterable[T], bins: int, seconds: Callable[[T], float]) -> list[list[T]]:
    """Return ``bins`` lists whose sums of ``seconds`` are close to each other.

    Things of equal length keep their order. Of two equally full bins, the one with fewer things
    is filled first, so that things that take no time are spread too.
    """
    filled: list[list[T]] = [[] for _ in range(bins)]
    loads = [(0.0, 0, number) for number in range(bins)]
    for thing in sorted(things, key=lambda each: -seconds(each)):
        load, count, number = loads[0]
        filled[number].append(thing)
        heapq.heapreplace(loads, (load + seconds(thing), count + 1, number))
    return filled
