"""What each vendor's back end must be able to do to a card's clock."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from pytest_gpushard.clocks.records import Record
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.gpu import Device


class ClockError(GpushardError):
    """A clock could not be read or changed. The message has the cause and the cure."""


class Declined(ClockError):
    """The driver said no, so the clock is as it was."""


class Survey(NamedTuple):
    found: Record
    """What must be put back afterwards."""
    steps: Collection[int]
    """Empty where the driver does not say."""


class Setter(Protocol):
    """One vendor. Each method raises ``ClockError`` when it cannot do its job."""

    @property
    def tool(self) -> str:
        """The program that may need sudo."""

    def survey(self, card: Device) -> Survey:
        """Only reads. Raises for a card that could not be left as it is found."""

    def lock(self, record: Record, warn: Warn) -> None:
        """Set the clock, and check that it took."""

    def restore(self, record: Record) -> None:
        """Undo as much of ``lock`` as was done. It is safe to call twice."""


def label(card: Device | Record) -> str:
    return f"GPU {card.index}" + (f" ({card.uuid})" if card.uuid else "")
