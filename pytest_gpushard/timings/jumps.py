"""Hold back a time that has jumped until a second run confirms it.

The waiting times are kept in the table, because a CI job with a committed timings file has no
history to take a median of.
"""

from collections.abc import Container, Mapping

from pytest_gpushard.keys import split_key

FIXTURES_OF = "fixtures of "
_FACTOR = 3
_LEAST_SECONDS = 0.5


class Jumps:
    """Tells a freak, such as a cold download, from a lasting change."""

    def __init__(self, earlier: Mapping[str, float], *, is_rerun: bool) -> None:
        self._earlier = earlier
        self._is_rerun = is_rerun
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
        # The very same time is the same measurement, merged again. A re-run may hold it too.
        if self._earlier.get(name, exact) != exact and not self._is_rerun:
            return new
        self.unconfirmed[name] = exact
        return old

    def of_files(self, files: Container[str]) -> dict[str, float]:
        """Return the earlier waiting times of these files' tests and fixtures."""
        return {
            name: seconds
            for name, seconds in self._earlier.items()
            if split_key(name.removeprefix(FIXTURES_OF))[0] in files
        }
