"""Errors meant for users: shown as a message, never as a traceback."""

from collections.abc import Callable

Warn = Callable[[str], None]
"""Takes one line about a fallback or a dropped entry: its cause and its cure."""


class GpushardError(Exception):
    """Bad usage or bad input. The message names the thing, the cause and the cure."""


class NewerVersionError(GpushardError):
    """Stored data that a later release wrote. It is left untouched."""

    def __init__(self, source: object, found: int, supported: int) -> None:
        super().__init__(
            f"{source} has format version {found}, and this release reads up to {supported}. "
            "Upgrade pytest-gpushard."
        )
