"""Record which config Triton's autotuner chooses for each kernel, and spare later runs the timing.

A ``Tuning`` travels from a test to its receipt. The kernel list keeps the ``Winners`` among them.
The field names here are keys of both stored formats.
"""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from pytest_gpushard.keys import split_key
from pytest_gpushard.model import Attachment, Attempt, TimingTable

How = Literal["tuned", "reused", "first"]


class Tuning(NamedTuple):
    """Records the config that a kernel got for one tuning key."""

    kernel: str
    """The function's module and name."""
    how: How
    config: str
    source: str = ""
    """A digest of the function, its callees, configs and hooks, and Triton. Empty if unknown."""
    key: str = ""
    """A digest of the tuning key, the functions among the arguments, and the GPU's model."""
    launched: str = ""
    """The compilation that the config led to, if ``compile-ahead`` was on."""
    losers: tuple[str, ...] = ()
    """The compilations that were needed only to be timed."""


class Winners(NamedTuple):
    """Holds the configs that have won for one version of a kernel."""

    kernel: str
    file: str
    """A test file that uses it. The entry goes when that file does."""
    configs: Mapping[str, str]
    """By the digest of each tuning key."""


TUNINGS = Attachment("tunings", Tuning)
"""The autotuned kernels that the test was the first in its process to launch with some key."""


def refreshed_winners(
    old: Mapping[str, Winners], attempts: Iterable[Attempt], table: TimingTable
) -> dict[str, Winners]:
    """Return the winners by source digest, with these attempts recorded.

    A choice that a failed test has made is forgotten, since tuning may be why it failed.
    """
    found = [(a, each) for a in attempts for each in TUNINGS.of(a) if each.source]
    kernels = {each.kernel for _, each in found}
    sources = {each.source for _, each in found}
    winners = {
        source: each
        for source, each in old.items()
        # A kernel that ran with another source has been edited.
        if each.file in table.files and (source in sources or each.kernel not in kernels)
    }
    for attempt, each in sorted(found, key=lambda pair: not pair[0].passed):
        if each.how != "first":
            own = winners.get(each.source) or Winners(each.kernel, split_key(attempt.key)[0], {})
            configs = {**own.configs, each.key: each.config}
            if not attempt.passed:
                del configs[each.key]
            winners[each.source] = own._replace(configs=configs)
    return {source: each for source, each in winners.items() if each.configs}
