"""Choose one clock that every card can run at."""

from collections.abc import Collection, Sequence

from pytest_gpushard.clocks.setter import ClockError

AUTO_SHARE = 2 / 3
"""Of the highest clock: a margin against power and heat limits, which a lock does not lift."""


def choose_clock(wanted: int | str, steps_of_cards: Sequence[Collection[int]]) -> int:
    """The common step nearest to ``wanted``, and the lower of two that are as near.

    A card that lists no steps is taken to accept any.
    """
    known = [set(steps) for steps in steps_of_cards if steps]
    if not known:
        if isinstance(wanted, int):
            return wanted
        raise ClockError("the driver lists no clocks for auto to choose from. Give one in MHz.")
    common = set.intersection(*known)
    if not common:
        raise ClockError("the GPUs have no clock in common. Make only one model visible.")
    target = wanted if isinstance(wanted, int) else AUTO_SHARE * max(common)
    return min(common, key=lambda step: (abs(step - target), step))
