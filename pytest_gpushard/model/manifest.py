"""Describe what collection found, for the rest of the run."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from pytest_gpushard.model.receipt import FileRecord, ListedTest, PlanRecord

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
