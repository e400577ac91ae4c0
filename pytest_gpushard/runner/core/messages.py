"""The messages that a worker sends to the controller.

A message names a test by its ``item``: its index among the worker's own collected items.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_gpushard.model import Attempt, FixtureStep, Manifest, Reads, Stop

Location = tuple[str, int | None, str]

CRASH_ERRORS: dict[str, type[Exception]] = {"crash": ChildProcessError, "timeout": TimeoutError}
"""The error that the filters of pytest-rerunfailures see, for each cause of a worker's death."""


class RetryRule(NamedTuple):
    """How often a test may be retried, and regular expressions that say after which crashes."""

    reruns: int = 0
    only: tuple[str, ...] = ()
    never: tuple[str, ...] = ()
    must_always_pass: bool = False
    """The test is repeated, and no retry may make up for a failed try."""


class Collected(NamedTuple):
    """The worker has collected these tests."""

    manifest: Manifest


class Warned(NamedTuple):
    """A feature in the worker has a warning for the user."""

    message: str


class ImportTimes(NamedTuple):
    """When the worker began to load conftests, and the seconds of the libraries to preload."""

    began: float
    libraries: Mapping[str, float]


class Started(NamedTuple):
    """An attempt begins. For a test's first attempt, this is sent before any plugin's hook runs."""

    item: int
    nodeid: str
    location: Location
    retry: RetryRule
    timeout: float


class Progressed(NamedTuple):
    """The worker has begun another run of the test, or a wait, so the timeout starts again."""

    timeout: float


class InSharedFixture(NamedTuple):
    """The set-up or teardown of a fixture wider than a function begins or ends."""

    step: FixtureStep


class Failing(NamedTuple):
    """The running test has failed. This is sent at once, in case its teardown then crashes."""

    text: str
    may_retry: bool


class Ended(NamedTuple):
    """An attempt has ended. Its reports travel together, so that a crash cannot split them."""

    item: int
    attempt: Attempt
    reports: Sequence[bytes]
    has_failed_report: bool = False
    """Whether a report has a failure that neither an xfail mark nor quarantine covers."""
    awaits_answer: bool = False
    """The worker starts nothing until it hears whether this failure stops the run."""


class AsksForNext(NamedTuple):
    """The worker has no test beyond this one. It waits for more, or to hear that none will come."""

    item: int


class Abandoned(NamedTuple):
    """pytest is done with the test, although the test never got an outcome."""

    item: int


class TearingDown(NamedTuple):
    """The worker is tearing down fixtures that outlived its last test."""

    timeout: float


class TornDown(NamedTuple):
    """The teardown that ``TearingDown`` announced is over."""


class TeardownFailed(NamedTuple):
    """The teardown that ``TearingDown`` announced has raised an error."""

    attempt: Attempt
    report: bytes


class Retiring(NamedTuple):
    """The worker's GPU context is dead, so the worker exits after this test."""


class TestsReturned(NamedTuple):
    """The worker has taken these items off its queue, as the controller asked."""

    items: Sequence[int]
    next_item: int | None = None
    """The item that it must keep, since it has named that to pytest's hooks as the next one."""


class DebuggerSays(NamedTuple):
    """The debugger in the worker has text for the terminal, or waits for a line of input."""

    text: str
    awaits_answer: bool = False


class Finished(NamedTuple):
    """The worker's pytest has returned, after all its clean-up. Only the process's exit is left."""


Message = (
    Collected
    | Warned
    | Reads
    | ImportTimes
    | Started
    | Progressed
    | InSharedFixture
    | Failing
    | Ended
    | AsksForNext
    | Abandoned
    | TearingDown
    | TornDown
    | TeardownFailed
    | Retiring
    | TestsReturned
    | DebuggerSays
    | Stop
    | Finished
)
