"""Find the caches that declare a size limit, so that filling one is not taken for a leak."""

import functools
import gc
from collections import deque
from typing import Any

_LRU_CACHE = type(functools.lru_cache(len))


class BoundedCaches:
    """Every ``functools.lru_cache`` with a ``maxsize``, and every ``deque`` with a ``maxlen``."""

    def __init__(self) -> None:
        gc.unfreeze()  # Frozen objects are not listed, and most caches are made by an import.
        found: list[Any] = [each for each in gc.get_objects() if type(each) in (_LRU_CACHE, deque)]
        self._queues = [(each, list(each)) for each in found if type(each) is deque and each.maxlen]
        self._functions = {
            each: each.cache_info().currsize
            for each in found
            if type(each) is _LRU_CACHE and each.cache_info().maxsize
        }

    def drop_growth(self) -> bool:
        """Free what the caches have gained, and return whether any had gained something."""
        has_grown = False
        for queue, old in self._queues:
            if len(queue) > len(old):
                queue.clear()
                queue.extend(old)
                has_grown = True
        for function, size in self._functions.items():
            if function.cache_info().currsize > size:
                function.cache_clear()  # There is no way to drop single entries.
                self._functions[function] = 0
                has_grown = True
        return has_grown
