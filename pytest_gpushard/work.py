"""Describe a run that is under way: its tests, what they need, and what is seen of them.

Nothing here is stored. ``model.py`` has what is, and ``make_attempt`` leads from here to there.
"""

from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from pytest_gpushard.keys import Globs, class_of, function_of, split_key
from pytest_gpushard.model import Attempt, Cause, FileRecord, ListedTest, Outcome, PlanRecord

FixtureStep = Literal["", "setup", "teardown"]
"""The step that a fixture wider than a function is in. "" means that none is running."""
SetupSeconds = Callable[[str], float]
"""Gives the expected seconds for setting up the shared fixtures of a unit's scope."""


class Phase(NamedTuple):
    """Names a part of a run that has its own workers. Phases sort in running order."""

    rank: int
    name: str


PARALLEL = Phase(0, "parallel")
SERIAL = Phase(1, "serial")
REGRESSION = Phase(2, "regression")


class Needs(NamedTuple):
    """Says what a test needs of the machine. ``allocate`` finds the workers that can give it."""

    gpus: int = 0
    """How many GPUs it must have to itself. With 0 it takes what its worker has."""
    alone: bool = False
    """Whether no other test may run meanwhile."""
    sharers: int = 0
    """How many workers its GPU has memory for, where that is not all of them."""


ALONE = Needs(alone=True)

CONTEXT_BYTES = int(0.85 * (1 << 30))
"""The GPU memory that a process takes outside any allocator, unless that has been measured."""


class GpuMemory(NamedTuple):
    """Says how many bytes of GPU memory the tests are known to take."""

    peaks: Mapping[str, int] = {}
    """By key, the most that was allocated at once during a test."""
    context: int = CONTEXT_BYTES
    """What each worker takes beside that."""


class Round(NamedTuple):
    """Names the tests of one phase that have the same needs, and so can use the same workers."""

    phase: Phase = PARALLEL
    needs: Needs = Needs()


class Launch(NamedTuple):
    """Says how a worker's process is started."""

    devices: tuple[int, ...] = ()
    """Its GPUs, as places in the machine's list. The allocator chooses them, and no feature."""
    sharers: int = 1
    """How many workers use the busiest of those."""
    variables: Mapping[str, str] = {}
    wrapper: tuple[str, ...] = ()
    """The start of a command that runs its Python, such as ``("nice", "-n5")``."""
    may_fork: bool = True
    """Whether a warm parent may make it. A worker with a wrapper is never forked."""

    def adding(self, more: "Launch") -> "Launch":
        """Return this launch with a feature's wishes. A later wrapper runs inside an earlier."""
        return self._replace(
            variables={**self.variables, **more.variables},
            wrapper=self.wrapper + more.wrapper,
            may_fork=self.may_fork and more.may_fork and not more.wrapper,
        )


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
    """By file or by key, the priority where that is not 0. ``keys`` are already in that order."""
    owners: Sequence[int] = ()
    """With a queue, ``keys`` are all shards' tests, and this is the planned shard of each."""
    needs: Mapping[int, Needs] = {}
    """By index in ``keys``, what a test needs, where its phase does not say it all."""
    has_order_marks: bool = False
    """Whether a test may count on an earlier one, through a mark of pytest-order."""

    def round_of(self, test: int) -> Round:
        """Return the round in which a test runs."""
        phase = self.phases.get(test, PARALLEL)
        return Round(phase, self.needs.get(test, Needs() if phase == PARALLEL else ALONE))

    @property
    def others_have_tests(self) -> bool:
        """Return whether collection left any file or test to another shard."""
        return any(file.status == "foreign" or file.others for file in self.files)

    @property
    def unaffected(self) -> int:
        """Return how many tests ``select`` has left out, of all shards."""
        return sum(len(file.unaffected) for file in self.files)


def priority_of(key: str, priorities: Mapping[str, int]) -> int:
    """Return a test's own priority, or else that of its file."""
    return priorities.get(key) or priorities.get(split_key(key)[0], 0)


class CollectedTest(NamedTuple):
    """Describes a collected test to the planner."""

    file: str
    name: str
    alone: bool = False
    """Whether it must run while no other test does."""
    uncut: bool = False
    """Whether its function is parametrized over a set, and so must stay on one shard."""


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
    needs: Needs = Needs()


def ties_of(
    key: str, groups: Iterable[str], dist: str, together: Globs, whole_functions: Container[str]
) -> list[Hashable]:
    """Return what binds a test to others. Tests that share any tie run in one process."""
    ties: list[Hashable] = [("group", name) for name in groups]
    if dist == "loadfile":
        ties.append(("scope", split_key(key)[0]))
    elif dist == "loadscope":
        ties.append(("scope", class_of(key)))
    if unit := together.unit_of(key):
        ties.append(("together", unit))
    if whole_functions and function_of(key) in whole_functions:
        ties.append(("function", function_of(key)))
    return ties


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
        """Return tests for one idle worker, from the round that is under way."""

    def claim_any_phase(self) -> Sequence[int]:
        """Return the first tests of the round that should come next. No worker is running."""

    def may_have_more(self) -> bool:
        """Return whether tests may still turn up, although the last claim found none."""

    def pop_revoked(self) -> Collection[int]:
        """Return the claimed tests that have gone to someone else since the last call."""

    def unfinished(self) -> list[str]:
        """Return the keys of the claimed tests that still need a verdict from this run."""


class Findings(TypedDict, total=False):
    """Holds the fields of an ``Attempt`` that a plain pass leaves at their defaults."""

    message: str
    details: str
    line: int
    cause: Cause
    excused: bool
    properties: tuple[tuple[str, str], ...]
    stdout: str
    stderr: str
    by_mark: bool
    broke_fixture: bool
    repeat: bool
    listed: bool
    variables: tuple[str, ...]
    attachments: Mapping[str, Any]


class Observation(NamedTuple):
    """Holds what was seen of one run of a test, by its own process or, if that died, from outside.

    It says nothing that only the whole run knows, such as whether a retry follows elsewhere.
    """

    outcome: Outcome
    findings: Findings
    started: float
    elapsed: float = 0.0
    shared: Mapping[str, float] | None = None
    is_last: bool = True
    """False if the same process runs the test again."""

    @property
    def failed(self) -> bool:
        """Return whether it ended in a failure or an error."""
        return self.outcome in ("failed", "error")

    @property
    def cause(self) -> Cause:
        """Return what made a failure special, or ""."""
        return self.findings.get("cause", "")

    @property
    def attachments(self) -> Mapping[str, Any]:
        """Return what the features have attached."""
        return self.findings.get("attachments", {})


def make_attempt(
    seen: Observation,
    key: str,
    worker: str,
    phase: Phase,
    number: int,
    final: bool,
    values: tuple[str, ...],
) -> Attempt:
    """Return the record of one run of a test. Every attempt of a run is made here.

    ``values`` are the digests of the test's parameters, which a pass has no use for.
    """
    outcome, findings, started, elapsed, shared, _ = seen
    return Attempt(
        key,
        outcome,
        started,
        elapsed,
        shared,
        worker,
        final,
        number,
        phase=phase.name,
        values=() if outcome == "passed" else values,
        **findings,
    )


class Read(NamedTuple):
    """Names something that the suite reads. A child process may read anything, and has no name."""

    kind: Literal["file", "variable", "child"]
    name: str = ""
    may_last: bool = False
    """A library has read it, and may keep what it has found for later tests."""


class ReadSource(Protocol):
    """What tells a feature of each read, from before the first conftest."""

    listener: Callable[[Read], None] | None

    def is_in_project(self, path: str) -> bool:
        """Return whether an absolute path is the project's own, and no cache or installed file."""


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
