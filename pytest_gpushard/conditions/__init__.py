"""Record the conditions in which a test failed, restore them, and vary them to find the cause.

The field names of ``Conditions`` are keys of the receipt.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pytest_gpushard.kernels.autotune.steering import Choice
from pytest_gpushard.model import Attachment

Cure = Literal["", "deterministic", "blocking"]

ZEROS = 0x00
DIRT = {0xFF: "NaN", 0x7F: "huge numbers", 0xFE: "huge negative numbers"}
"""The bytes that stand for leftovers in memory. A maximum or a minimum may pass over NaN."""


class Conditions(NamedTuple):
    """Holds what decides one try of a test, apart from the code and the tests before it."""

    generators: Mapping[str, str] = {}
    """By name, the first state of each random generator that the test used."""
    fixtures: Mapping[str, Mapping[str, str]] = {}
    """The same for each of its fixtures that is wider than a function."""
    configs: tuple[Choice, ...] = ()
    turn: int = 0
    """A kernel that is not in ``configs`` gets the config this many places after its winner."""
    seed: int = 0
    """If not 0, it seeds all generators anew, and is added to every seed that the suite sets."""
    fill: int | None = None
    """The byte that fills free and newly allocated memory."""
    cure: Cure = ""
    """A remedy for races that is switched on."""


CONDITIONS = Attachment("conditions", Conditions)
"""What a failed attempt ran with, unless it used neither random numbers nor autotuning."""


class Excess(NamedTuple):
    """Says by how much a comparison of numbers has failed."""

    rtol: float
    atol: float
    share: float
    """The largest error as a share of its tolerance, or 0 if that tolerance is 0."""
    needed_atol: float


class Symptom(NamedTuple):
    """Holds what tells two tries with the same outcome apart."""

    seeds: int = 0
    """A digest of the seeds that the test has set. It is 0 if there were none."""
    error: str = ""
    """A digest of the failure's text."""
    excess: Excess | None = None
    is_out_of_memory: bool = False
    """Whether the failure, or an error that led to it, says that the GPU is full."""


SYMPTOMS = Attachment("symptoms", Symptom)
"""Only the trials of ``gpushard bisect`` record it."""
