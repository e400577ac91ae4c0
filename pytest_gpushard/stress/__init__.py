"""Implement the mode ``stress``, which looks for bugs that a normal run hides."""

from typing import Literal, NamedTuple

from pytest_gpushard.model import Attachment

Note = Literal["", "fixed-values", "not-repeatable", "timed", "cut-short"]


class Stressed(NamedTuple):
    """Says how thoroughly a test was stressed."""

    tries: int
    """Those that looked for a failure. A diagnosis makes more."""
    note: Note = ""


STRESSED = Attachment("stressed", Stressed)
