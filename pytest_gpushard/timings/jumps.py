"""Hold back a time that has jumped until a second run confirms it.

The waiting times are kept in the table, because a CI job with a committed timings file has no
history to take a median of.
"""

from collections.abc import Mapping

_FACTOR = 3
_LEAST_SECONDS = 0.5


class Jumps:
    """Tells a freak, such as a cold download, from a lasting change."""

    def __init__(self, earlier: Mapping[str, float]) -> None:
        self._earlier = earlier
        self.unconfirmed: dict[str, float] = {}

    def believed(self, name: str, old: float, new: float, *, had_passed: bool) -> float:
        """Return ``new``, or ``old`` if ``new`` is far above it for the first time.

        Unless a test ``had_passed``, ``old`` comes from an import or a skip, and proves nothing.
        """
        if not had_passed and name not in self._earlier:
            return new
        if new <= max(_FACTOR * old, old + _LEAST_SECONDS):
            return new
        exact = round(new, 6)
        # The very same time is the same measurement, merged again.
        if self._earlier.get(name, exact) != exact:
            return new
        self.unconfirmed[name] = exact
        return old
