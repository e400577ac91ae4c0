"""What a worker tells the controller. A test is named by its place among the worker's items."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_gpushard.model import Attempt, Manifest

Location = tuple[str, int | None, str]


class Collected(NamedTuple):
    manifest: Manifest


class Warned(NamedTuple):
    message: str


class Refused(NamedTuple):
    """pytest met a usage error."""

    reasons: Sequence[str]


class Started(NamedTuple):
    item: int
    nodeid: str
    location: Location


class Progressed(NamedTuple):
    """We have begun another run of the test, or a wait, so its timeout starts anew."""


class Failing(NamedTuple):
    """Sent ahead of the reports, which a crash in teardown would take with it."""

    text: str


class Resting(NamedTuple):
    """The test's code has stopped running. What follows, a rerun's delay say, is no hang."""


class Ended(NamedTuple):
    """An attempt with all its reports, so that a crash cannot leave half of one."""

    item: int
    attempt: Attempt
    reports: Sequence[bytes]
    awaits_answer: bool = False
    """The worker starts nothing until it hears whether this failure stops the run."""


class Abandoned(NamedTuple):
    """pytest is done with the test, though it never got a verdict."""

    item: int


class TearingDown(NamedTuple):
    """Fixtures that outlived the worker's last test are being torn down."""


class TeardownFailed(NamedTuple):
    attempt: Attempt
    report: bytes


class Retiring(NamedTuple):
    """The process is unfit for more tests, and leaves after this one."""


class GaveUp(NamedTuple):
    """The items that the worker took off its queue when asked to."""

    items: Sequence[int]


Message = (
    Collected
    | Warned
    | Refused
    | Started
    | Progressed
    | Failing
    | Resting
    | Ended
    | Abandoned
    | TearingDown
    | TeardownFailed
    | Retiring
    | GaveUp
)
