"""Describe what a run's results depend on. Every value is a digest, so none gives a secret away.

Field names are keys of the stored receipt.
"""

from collections.abc import Mapping
from typing import NamedTuple

EVERY_VARIABLE = "*"
"""Stands for all variables, once the suite has copied them or handed them to another process."""


class Inputs(NamedTuple):
    """Holds what a run found as it started, whether or not its tests went on to use it."""

    command: str = ""
    """The options and settings that can change a verdict."""
    python: str = ""
    gpus: int = 0
    """How many there were. The header has their model."""
    packages: Mapping[str, str] = {}
    variables: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    """The files that the earlier receipts at hand have read, as they are now."""


class Reads(NamedTuple):
    """Lists what the suite has read. A file that does not exist has an empty digest."""

    digests: Mapping[str, str]
    """The project's source files that it imported."""
    files: Mapping[str, str] = {}
    """The other files that it opened. A folder that it listed ends in a slash."""
    variables: tuple[str, ...] = ()
