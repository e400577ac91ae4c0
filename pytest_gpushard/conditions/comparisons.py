"""Measure by how much a test's last comparison of numbers has failed.

``assert_close``, ``assert_allclose`` and ``allclose`` all end in one of the functions that are
watched here.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any

from pytest_gpushard.conditions import Excess
from pytest_gpushard.support.frames import unseen

_DEFAULTS = {"rtol": 1e-5, "atol": 1e-8, "equal_nan": False}
"""The optional parameters of all those functions, in their order."""


class Comparisons:
    """Remembers the arguments of the last comparison, until ``stack`` is closed."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._last: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None

    def follow(self, library: str) -> None:
        """Watch the comparisons of ``torch``, or else of NumPy."""
        if library == "torch":
            module = sys.modules["torch"]
            places = [module, module.Tensor]
        else:
            module = sys.modules["numpy"]
            places = [module, sys.modules[module.isclose.__wrapped__.__globals__["__name__"]]]
        for place in places:
            for name in ("isclose", "allclose"):
                self._watch(module, place, name)

    def excess(self) -> Excess | None:
        """Return by how much the last comparison has failed, if it has. The numbers may be NaN."""
        if self._last is None:
            return None
        library, args, kwargs = self._last
        # The values may be of any kind, and too large to copy.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            given = {**_DEFAULTS, **dict(zip(_DEFAULTS, args[2:], strict=False)), **kwargs}
            actual, expected = (_widened(library, each) for each in args[:2])
            rtol, atol = float(given["rtol"]), float(given["atol"])
            is_off = ~library.isclose(actual, expected, rtol, atol, bool(given["equal_nan"]))
            if is_off.any():
                error, relative = abs(actual - expected), rtol * abs(expected)
                share = float((error / (atol + relative))[is_off].max())
                needed = float((error - relative)[is_off].max())
                return Excess(rtol, atol, 0.0 if share == float("inf") else share, needed)
        return None

    def _watch(self, library: Any, place: Any, name: str) -> None:
        real: Callable[..., Any] = getattr(place, name)

        @wraps(real)
        @unseen
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._last = library, args, kwargs
            return real(*args, **kwargs)

        if name in vars(place):
            self._stack.callback(setattr, place, name, real)
        else:  # A tensor inherits its methods.
            self._stack.callback(delattr, place, name)
        setattr(place, name, watched)


def _widened(library: Any, value: Any) -> Any:
    """Return an array in double precision, in which a difference neither rounds nor wraps."""
    if library.__name__ == "torch":
        return value.detach().to(library.promote_types(value.dtype, library.float64))
    return library.asarray(value) + library.zeros(1)
