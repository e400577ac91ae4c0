"""Define what the workers, the controller and the scheduler say to each other.

A worker sends a ``Message``. The controller gives the scheduler an ``Input``, and carries out each
``Action`` that comes back. A message names a test by its ``item``: its index among the worker's own
collected items.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pytest_gpushard.model import Reads
from pytest_gpushard.work import FixtureStep, Launch, Manifest, Observation, Phase, Stop

Location = tuple[str, int | None, str]

CRASH_ERRORS: dict[str, type[Exception]] = {"crash": ChildProcessError, "timeout": TimeoutError}
"""The error that the filters of pytest-rerunfailures see, for each cause of a worker's death."""

RetryDecision = Literal["settled", "retrying", "retry-fresh", "retry-alone", "late"]
"""What follows an attempt: nothing, or a retry in the same process, in a new one, or in the serial
phase. ``late`` is for an error in a teardown that comes after the test's verdict."""


class RetryRule(NamedTuple):
    """How often a test may be retried, and regular expressions that say after which crashes."""

    reruns: int = 0
    only: tuple[str, ...] = ()
    never: tuple[str, ...] = ()
    must_always_pass: bool = False
    """The test is repeated, and no retry may make up for a failed try."""


# Messages: from a worker to the controller


class Collected(NamedTuple):
    """The worker has collected these tests."""

    manifest: Manifest


class Warned(NamedTuple):
    """A feature in the worker has a warning for the user."""

    message: str


class ChoosesGpus(NamedTuple):
    """The suite has put its own choice of GPUs in the place of ours."""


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

    seen: Observation
    reports: Sequence[bytes]
    has_failed_report: bool = False
    """Whether a report has a failure that neither an xfail mark nor quarantine covers."""
    awaits_answer: bool = False
    """The worker starts nothing until it hears whether this failure stops the run."""
    is_late: bool = False
    """It is an error in the teardown that ``TearingDown`` announced."""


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
    | ChoosesGpus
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
    | Retiring
    | TestsReturned
    | DebuggerSays
    | Stop
    | Finished
)


# Inputs: from the controller to the scheduler


class Launched(NamedTuple):
    """A process has been started for a slot."""

    worker: str
    slot: int


class Received(NamedTuple):
    """A worker has sent a message."""

    worker: str
    message: Message


class Ready(NamedTuple):
    """xdist has heard that a worker has finished collecting."""

    worker: str


class Begin(NamedTuple):
    """All the first workers have collected, so tests may be handed out."""


class Published(NamedTuple):
    """A ``Publish`` that awaits an answer is carried out, and this becomes of the test."""

    worker: str
    decision: RetryDecision


class SessionEnded(NamedTuple):
    """A worker's pytest session has finished, and its last clean-up begins."""

    worker: str


class ProcessEnd(NamedTuple):
    """How a worker's process ended."""

    description: str
    """The end of a sentence about the process, such as ``was killed by SIGSEGV``."""
    is_clean: bool = False
    """It exited with 0, or with the status of its own pytest session."""
    stacks: str = ""
    attachments: Mapping[str, Any] = {}
    """What the worker has left for the attempt in which it dies."""


class Crashed(NamedTuple):
    """The connection to a worker is lost before its pytest has finished."""

    worker: str
    end: ProcessEnd
    traceback: str = ""
    """The exception that ended the worker's pytest, if one did."""


class GaveUp(NamedTuple):
    """A worker is ending itself before its first test, as a preloaded module did not suit it."""

    worker: str


class Exited(NamedTuple):
    """The process of a released worker is gone, and its GPU memory is free."""

    worker: str
    end: ProcessEnd | None = None
    """None for a worker that crashed, since ``Crashed`` has told how it ended."""
    was_killed: bool = False
    """It did not exit by itself within ``EXIT_SECONDS``."""


class Tick(NamedTuple):
    """Time has passed, so deadlines must be checked."""

    living: Collection[str]
    """The workers whose process is running, and has not been killed."""
    queued_at: float
    """Every message from before this time has been handled."""


class Stopping(NamedTuple):
    """pytest wants the run to stop early, as after ``--maxfail``."""


Input = (
    Launched
    | Received
    | Ready
    | Begin
    | Published
    | SessionEnded
    | Crashed
    | GaveUp
    | Exited
    | Tick
    | Stopping
)


# Actions: from the scheduler to the controller


class Start(NamedTuple):
    """Start a worker for a slot, and answer with ``Launched``."""

    slot: int
    launch: Launch


class Send(NamedTuple):
    """Send a worker one of the commands that ``WorkerLoop`` obeys."""

    worker: str
    command: str
    arguments: Mapping[str, object]


class Kill(NamedTuple):
    """Kill a worker's processes. ``Crashed`` follows once its connection is lost."""

    worker: str
    dump_stacks: bool = False


class Release(NamedTuple):
    """Disconnect from a worker, wait until its process is gone, and answer with ``Exited``."""

    worker: str
    has_crashed: bool
    kill_children: bool
    """Kill the processes that its tests started, even after a clean exit."""


class AnnounceTests(NamedTuple):
    """Tell the features which tests this run has."""

    manifest: Manifest


class AnnounceStart(NamedTuple):
    """Tell pytest that an attempt has started."""

    worker: str
    key: str
    started: Started


class Publish(NamedTuple):
    """Give an attempt to pytest's hooks and to the features."""

    worker: str
    test: int
    started: Started
    seen: Observation
    reports: Sequence[bytes] | None
    """None if the worker died, so that the controller must make a report."""
    decision: RetryDecision | None
    """None leaves it to the plugins' ``pytest_handlecrashitem`` hooks to ask for a retry."""
    reruns_used: int = 0
    awaits_answer: bool = False
    """Answer with ``Published``: the decision is open, or this failure may stop the run."""


class Warn(NamedTuple):
    """Show the user a warning."""

    message: str


class Fail(NamedTuple):
    """Make the run fail, although no test is to blame."""

    message: str
    details: str = ""


class StopRun(NamedTuple):
    """Tell pytest that the run is stopping early."""


class EnterPhase(NamedTuple):
    """End the present phase and begin this one. No worker is running."""

    phase: Phase


class Finish(NamedTuple):
    """End the last phase, and let pytest's loop return. No worker is running."""


Action = (
    Start
    | Send
    | Kill
    | Release
    | AnnounceTests
    | AnnounceStart
    | Publish
    | Warn
    | Fail
    | StopRun
    | EnterPhase
    | Finish
)
