"""Describe the work of a run that is under way: its tests, their phases and units, and its stop.

Nothing here is stored. ``model.py`` has what is.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from pytest_gpushard.model import FileRecord, ListedTest, PlanRecord

FixtureStep = Literal["", "setup", "teardown"]
"""The step that a fixture wider than a function is in. "" means that none is running."""


class Phase(NamedTuple):
    """Names a part of a run that has its own workers. Phases sort in running order."""

    rank: int
    name: str
    gpus: int = 0
    """How many devices its tests see, where that is fewer than there are."""


PARALLEL = Phase(0, "parallel")
SERIAL = Phase(1, "serial")
REGRESSION = Phase(2, "regression")


class Manifest(NamedTuple):
    """Lists the tests that one process collected for this shard, and how they must run."""

    plan: PlanRecord
    files: Sequence[FileRecord]
    keys: Sequence[str]
    """The tests to run, in the order of pytest's items."""
    phases: Mapping[int, Phase] = {}
    """By index in ``keys``, the phase of each test that may not run in parallel."""
    groups: Mapping[int, tuple[str, ...]] = {}
    """By index in ``keys``, the groups whose tests must run in one process."""
    allowed_failures: Mapping[int, str] = {}
    """By index in ``keys``, why a test cannot fail the job."""
    listed: Sequence[ListedTest] = ()
    values: Mapping[int, tuple[str, ...]] = {}
    """By index in ``keys``, digests of the parameter values that a test's id does not show."""
    collection_note: str = ""
    """A line for the header that says why other shards' tests were collected."""
    resume_note: str = ""
    """A line for the header that says what a resumed run reuses."""
    keeps_order: bool = False
    """Whether each worker must run its tests in the order of ``keys``."""
    scopes: Mapping[int, str] = {}
    """By index in ``keys``, a name for the parameters of a test's shared fixtures."""
    priorities: Mapping[str, int] = {}
    """By file, its priority where that is not 0. ``keys`` are already in that order."""
    owners: Sequence[int] = ()
    """With a queue, ``keys`` are all shards' tests, and this is the planned shard of each."""

    @property
    def others_have_tests(self) -> bool:
        """Return whether collection left any file or test to another shard."""
        return any(file.status == "foreign" or file.others for file in self.files)


class CollectedTest(NamedTuple):
    """Describes a collected test to the planner."""

    file: str
    name: str
    alone: bool = False
    """Whether it must run while no other test does."""
    uncut: bool = False
    """Whether its function is parametrized over a set, and so must stay on one shard."""


class Stop(NamedTuple):
    """Says what ended a pytest process early."""

    kind: Literal["usage", "exit", "interrupt", "error"]
    reason: str
    status: int | None = None
    """The code that ``pytest.exit`` was given."""
    details: str = ""

    def describe(self) -> str:
        """Return the reason as a receipt stores it."""
        if self.kind == "exit":
            return f"pytest.exit: {self.reason}"
        return self.reason


SetupSeconds = Callable[[str], float]
"""Gives the expected seconds for setting up the shared fixtures of a unit's scope."""


@dataclass(frozen=True, slots=True)
class Unit:
    """Tests that must run on one worker, in this order."""

    tests: tuple[int, ...]
    """Places in the manifest."""
    scope: str
    """Its file, or else the parameters of its shared fixtures. Entering one costs a set-up."""
    seconds: float
    priority: int = 0
    """Units with a higher one are spread over the workers before the others."""


class WorkSource(Protocol):
    """The seam through which the scheduler gets its tests a few at a time, instead of all at once.

    Tests are places in the manifest. With one worker and a serial test, the calls go like this::

        join(...)                      once the worker has collected
        claim()             [0, 1]
        claim()             []         the worker is shut down
        claim_any_phase()   [2]        a worker starts for the serial phase
        claim()             []         it is shut down
        claim_any_phase()   []         asked again, for as long as ``may_have_more`` is true
    """

    def join(
        self, manifest: Manifest, units: Mapping[Phase, Sequence[Unit]], setup: SetupSeconds
    ) -> Manifest:
        """Take every collected test. Return the manifest, in which tests may have swapped ids."""

    def claim(self) -> Sequence[int]:
        """Return tests for one idle worker, from the phase that is under way."""

    def claim_any_phase(self) -> Sequence[int]:
        """Return the first tests of the phase that should come next. No worker is running."""

    def may_have_more(self) -> bool:
        """Return whether tests may still turn up, although the last claim found none."""

    def pop_revoked(self) -> Collection[int]:
        """Return the claimed tests that have gone to someone else since the last call."""

    def unfinished(self) -> list[str]:
        """Return the keys of the claimed tests that still need a verdict from this run."""
