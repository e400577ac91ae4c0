"""Everything that a feature may use of the runner: the run, its events and its seams.

A feature is a ``Feature`` subclass that takes the ``Run``. It listens to events, and it may
implement pytest hooks. This one counts retries::

    class RetryCounter(Feature):
        def __init__(self, run: Run) -> None:
            self._retries = 0
            run.events.notable_attempt.listen(self._count)

        def _count(self, attempt: Attempt) -> None:
            self._retries += not attempt.final

        def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
            terminalreporter.write_line(f"{self._retries} retries")

``plugin/features.py`` decides which features are loaded, and in which process.
"""

import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from os import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.pytest import configured_values
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import Device, devices_in
from pytest_gpushard.keys import join_key
from pytest_gpushard.model import (
    Activity,
    Attachment,
    Attempt,
    Cause,
    ClockState,
    Group,
    Inputs,
    ListedTest,
    PlanRecord,
    Reads,
    Receipt,
    SickGpu,
    Usage,
    WorkerRecord,
)
from pytest_gpushard.receipts.command_line import Options, command_words, sort_options
from pytest_gpushard.receipts.inputs import (
    command_digest,
    digest_of,
    installed_packages,
    variable_digests,
)
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.support.paths import FileKeys, select
from pytest_gpushard.support.secrets import Secrets
from pytest_gpushard.support.text import whole_number
from pytest_gpushard.timings import LoadedTable, load_table
from pytest_gpushard.work import (
    PARALLEL,
    REGRESSION,
    CollectedTest,
    FixtureStep,
    GpuMemory,
    Launch,
    Manifest,
    Needs,
    Observation,
    Phase,
    Stop,
    WorkSource,
)

if TYPE_CHECKING:
    from pytest_gpushard.receipts.reuse import Reusable

P = ParamSpec("P")
T = TypeVar("T")

_LISTING_OPTIONS = (
    *("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
    *("help", "version", "markers", "cacheshow"),
)
LAST_WORDS = "last-words"
"""The file beside a worker's stacks in which ``Run.attach_if_killed`` leaves its value."""
_WORKER_CONFIG = pytest.StashKey["WorkerConfig"]()


class Feature:
    """The base class of our pytest plugins: some hooks, and the state that they share."""

    def register(self, config: pytest.Config) -> None:
        """Register this object with pytest, under a name made from its class."""
        config.pluginmanager.register(self, f"gpushard-{type(self).__name__}")

    def __dir__(self) -> list[str]:
        """List only the hooks, because pytest slowly inspects every name that it is given."""
        return [name for name in dir(type(self)) if name.startswith("pytest_")]


class Event(Generic[P]):
    """A list of listeners. Calling the event calls each of them, in the order they were added."""

    def __init__(self) -> None:
        self.listeners: list[Callable[P, object]] = []

    def listen(self, listener: Callable[P, object]) -> None:
        """Add a listener."""
        self.listeners.append(listener)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self.listeners:
            listener(*args, **kwargs)


class Events:
    """The events of a run, in roughly the order in which they happen.

    With workers, ``collected``, ``read``, ``attempted`` and ``notable_attempt`` happen in the
    worker and then again in the controller. So a listener in the main process sees every test.
    """

    def __init__(self) -> None:
        self.began: Event[[Receipt, Sequence[Receipt]]] = Event()
        """The run's receipt has begun, and these of its group are at hand. No worker runs yet."""
        self.selected: Event[[list[pytest.Item]]] = Event()
        """pytest's own filters have left these tests. They are not yet split into shards."""
        self.collected: Event[[Manifest]] = Event()
        """Collection has ended, and these are this shard's tests."""
        self.read: Event[[Reads]] = Event()
        """The suite has read these files and variables."""
        self.queued: Event[[Sequence[str]]] = Event()
        """The workers have all parallel tests, and are expected to start them in this order."""
        self.phase_starting: Event[[Phase]] = Event()
        """A phase after the parallel one is about to start."""
        self.in_shared_fixture: Event[[FixtureStep]] = Event()
        """A fixture wider than a function begins its set-up or teardown, or ends it ("")."""
        self.shared_fixture_ran: Event[[str, float, float]] = Event()
        """A fixture wider than a function, of this name, ran from one time until another."""
        self.progressed: Event[[]] = Event()
        """The running test has made progress, so its timeout starts again."""
        self.poisoned: Event[[]] = Event()
        """The running test has left this process unable to use its GPU."""
        self.worn_out: Event[[]] = Event()
        """A fresh worker should take this one's place, once the running test has ended."""
        self.attempt_ending: Event[[Sequence[pytest.TestReport], float, float]] = Event()
        """One run of a test has these reports, start and end. A listener can still ``attach``."""
        self.observed: Event[[Observation, Attempt]] = Event()
        """In a worker, one run of a test has ended. The attempt is as far as it knows."""
        self.attempted: Event[[Attempt]] = Event()
        """One run of a test has ended."""
        self.notable_attempt: Event[[Attempt]] = Event()
        """Like ``attempted``, but without the passes that have nothing attached. It costs less."""
        self.worker_ended: Event[[WorkerRecord]] = Event()
        """A worker's process is gone. Only the controller hears of this."""
        self.phase_ended: Event[[Phase]] = Event()
        """A phase has ended, and its workers have exited."""
        self.doing: Event[[Activity]] = Event()
        """The main process notes in the receipt what it is doing, in case it dies of that."""
        self.used: Event[[Usage]] = Event()
        """The main process notes in the receipt how the run uses its machine."""
        self.failed: Event[[str, str]] = Event()
        """The run fails although no test is to blame. It carries a message and details."""
        self.sickened: Event[[SickGpu]] = Event()
        """A GPU has turned out to be sick, so the run stops. This comes from another thread."""
        self.stopped: Event[[Stop]] = Event()
        """An error, an interrupt or ``pytest.exit`` has cut pytest short."""
        self.closing: Event[[int]] = Event()
        """pytest is done, with this status. The receipt is still open, and the run can yet fail."""
        self.closed: Event[[Path, int]] = Event()
        """The receipt at this path has its verdict, which is this status."""
        self.ended: Event[[int]] = Event()
        """pytest has done its last clean-up, and exits with this status."""


class ShardOwnership(Protocol):
    """The seam through which collection learns which shard owns each test.

    Collection asks ``plans_tests_in`` for each file. Then it calls ``make_plan`` once,
    ``owner`` for each test, and ``describe`` for the receipt. This gives shard 1 everything::

        class FirstShardOwnsAll:
            def plans_tests_in(self, file): return True
            def make_plan(self, tests, leaders): pass
            def owner(self, test, *, uncut): return 1
            def describe(self, tests): return PlanRecord("first-owns-all")
    """

    def plans_tests_in(self, file: str) -> bool:
        """Return whether this shard may own tests of a file, even if no group brings them."""

    def make_plan(
        self, tests: Sequence[CollectedTest], leaders: Mapping[int, CollectedTest]
    ) -> None:
        """Take the collected tests. A test with an entry in ``leaders`` follows that leader."""

    def owner(self, test: CollectedTest, *, uncut: bool) -> int:
        """Return the number of the shard that runs a test. ``uncut`` marks a leader."""

    def describe(self, tests: Sequence[CollectedTest]) -> PlanRecord:
        """Return the plan's record for the receipt. ``tests`` are this shard's."""


class Reuse(NamedTuple):
    """Names the tests of this shard that do not run, since earlier receipts have their results."""

    items: Sequence[pytest.Item] = ()
    receipts: tuple[str, ...] = ()
    note: str = ""
    """A line for the header."""


class Omission(NamedTuple):
    """Finds the tests that no shard need run. Every process must find the same."""

    find: Callable[[Iterable[Sequence[pytest.Item]]], Container[pytest.Item]]
    """It takes units of tests that may only be left out whole."""
    since: str
    """The commit at which such tests have passed."""


class Repeats(NamedTuple):
    """Says how one test is repeated. It gets no retries, and a skip ends its repeats."""

    tries: int
    has_time: Callable[[Sequence[float]], bool]
    """It is called after every try with the seconds of each so far. False ends the repeats."""
    is_strict: bool = False
    """Every try must pass. The first that fails is the last, and pytest hears only of the last."""


TryOnce = Callable[[], tuple[list[pytest.TestReport], Attempt]]
"""It tries a test unreported, and returns the reports and an attempt that sums them up."""
Conduct = Callable[[pytest.Item, TryOnce], list[pytest.TestReport]]
"""It tries a test, and returns the reports that count."""


@dataclass
class Seams:
    """The lists to which a feature adds a function, to change what the runner does."""

    selections: dict[str, Callable[[pytest.Item], bool]] = field(default_factory=dict)
    """A test runs only if each of these accepts it. They apply after sharding, so they never change
    the plan. The receipt records their names, so that the merge takes no other test for gone::

        run.seams.selections["the last failures"] = lambda item: run.key(item) in failed
    """
    reuse: Callable[[str, Iterable[Sequence[pytest.Item]]], Reuse] | None = None
    """It takes the plan's digest, and this shard's tests in units that must run whole. Unlike a
    test that is not selected, a reused one stays this shard's, and the merge asks for its result::

        run.seams.reuse = lambda plan, units: Reuse(passed_units(units), ("4af06440f0de4005",))
    """
    omission: Omission | None = None
    """It is asked before the plan is made. Its tests go only if ``Run.omit_tests`` was called::

        run.seams.omission = Omission(lambda units: {x for each in units for x in each}, commit)
    """
    launches: list[Callable[[Phase], Launch]] = field(default_factory=list)
    """Each function adds to how the workers of a phase are started. A run without workers gets
    only the variables, as it enters each phase after the parallel one::

        run.seams.launches.append(lambda phase: Launch(variables={"LOG": f"{phase.name}.log"}))
        run.seams.launches.append(lambda phase: Launch(wrapper=("nice", "-n5")))
    """
    gpu_memory: GpuMemory = field(default_factory=GpuMemory)
    """The controller never starts tests together that by this do not fit on their GPU::

        run.seams.gpu_memory = GpuMemory({"test_llm.py::test_70b": 60 << 30})
    """
    priorities: list[Callable[[str], int]] = field(default_factory=list)
    """Each function scores a test file, alike in every process. Within each phase, files with a
    higher sum run first. Priorities apply after sharding, so they never change the plan::

        run.seams.priorities.append(lambda file: 1 if "smoke" in file else 0)
    """
    test_priorities: Callable[[pytest.Item], int] | None = None
    """It scores single tests, and takes the place of ``priorities``. Tests that must run together
    share their highest score::

        run.seams.test_priorities = lambda item: 1 if "smoke" in item.keywords else 0
    """
    repeats: Callable[[pytest.Item], Repeats | None] | None = None
    """It says how a test is repeated, or gives None. It is asked several times for each test::

        run.seams.repeats = lambda item: Repeats(5, has_time=lambda seconds: sum(seconds) < 60)
    """
    conduct: Conduct | None = None
    """It tries each test as often as it likes, which makes one attempt. That gets no retries::

        run.seams.conduct = lambda item, try_once: [try_once(), try_once()][-1][0]
    """
    verdict: Callable[[str, str, Observation], Observation] | None = None
    """In the controller, it has the last word on each attempt, given its worker and its key. It may
    make the attempt a failure or a skip, and pytest then hears only of that::

        run.seams.verdict = lambda worker, key, seen: seen._replace(outcome="skipped")
    """
    lacks_coverage: Callable[[Receipt], str] | None = None
    """It says why the merge will lack the coverage of an earlier receipt, or gives "". Without it,
    a run under ``--cov`` reuses nothing::

        run.seams.lacks_coverage = lambda receipt: "" if has_data(receipt) else "its data is gone"
    """


@dataclass
class TestRules:
    """What the runner and the features have decided about single tests."""

    phases: dict[pytest.Item, Phase] = field(default_factory=dict)
    """The phase of each test that is not in the parallel one."""
    needs: dict[pytest.Item, Needs] = field(default_factory=dict)
    """What each of those tests needs of the machine."""
    allowed_failures: dict[pytest.Item, str] = field(default_factory=dict)
    """The tests whose failure does not fail the job, each with the reason."""
    first_failures: dict[pytest.Item, str] = field(default_factory=dict)
    """The tests that are being retried, each with the message of its first failure."""
    listed_skips: set[pytest.Item] = field(default_factory=set)
    """The tests that a disabled list skips."""
    listed: list[ListedTest] = field(default_factory=list)
    """The entries of the disabled lists, for the receipt."""


@dataclass(slots=True)
class AttemptDraft:
    """What features add to the attempt that is under way. It is cleared when the attempt ends."""

    cause: Cause = ""
    attachments: dict[str, list[Any]] = field(default_factory=dict)
    secrets: list[Secrets] = field(default_factory=list)
    """The secrets at the time of its errors, since a teardown may remove their variables."""
    may_be_allowed: bool = True
    """False if the failure is not the test's own, so that quarantine must not cover it."""


@dataclass(frozen=True)
class SharedKey(Generic[T]):
    """The name and the type of a value in ``SharedValues``."""

    name: str


class SharedValues:
    """Values that the main process finds out once. Each worker gets a copy when it starts.

    It works like ``config.stash``, but can be pickled::

        LISTS = SharedKey[list[Entry]]("lists")
        run.shared[LISTS] = read_lists()  # in the main process
        entries = run.shared[LISTS]       # in any process
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def __setitem__(self, key: SharedKey[T], value: T) -> None:
        self._values[key.name] = value

    def __getitem__(self, key: SharedKey[T]) -> T:
        value: T = self._values[key.name]
        return value

    def __contains__(self, key: SharedKey[T]) -> bool:
        return key.name in self._values


_OMITS_TESTS = SharedKey[bool]("omits-tests")
_HAS_SOURCE = SharedKey[bool]("has-source")
CLOCK_STATE = SharedKey[ClockState]("clock")
"""Whether the GPU clocks are locked. It is set when the regression phase starts."""


@dataclass(frozen=True)
class WorkerConfig:
    """What the controller tells a new worker."""

    name: str
    settings: Settings
    started: float
    """When the run began."""
    devices: Sequence[Device]
    """The GPUs of the whole run. The worker itself may see only some of them."""
    shared: SharedValues
    phase: Phase
    slots: int
    """How many workers run at once, this one included."""
    stacks_file: Path
    """Where the worker writes its stacks if it crashes or hangs."""

    @property
    def runs_in_parallel(self) -> bool:
        """Whether other workers run tests at the same time."""
        return self.slots > 1

    @staticmethod
    def of(config: pytest.Config) -> "WorkerConfig | None":
        """Return what this process was told, or None if it is not one of our workers."""
        if _WORKER_CONFIG not in config.stash:
            pickled = getattr(config, "workerinput", {}).get("gpushard_config")
            if pickled is None:
                return None
            import pickle  # Only a run with workers pays for this import.

            config.stash[_WORKER_CONFIG] = pickle.loads(pickled)
        return config.stash[_WORKER_CONFIG]


class Run:
    """One pytest run, as one of its processes sees it. All features of a process share it."""

    def __init__(self, config: pytest.Config, settings: Settings, started: float) -> None:
        self.config = config
        self.settings = settings
        self.worker = WorkerConfig.of(config)
        """None in the main process."""
        self.started = self.worker.started if self.worker else started
        self.shared = self.worker.shared if self.worker else SharedValues()
        self.environ = dict(os.environ)
        """The variables that the run began with."""
        self.packages: Mapping[str, str] = {}
        """The packages that were installed before the first conftest, if known."""
        self.events = Events()
        self.warn: Event[[str]] = Event()
        """Show the user a warning, once. It works in any process."""
        self.add_to_header: Event[[str]] = Event()
        """Add a line to our header. Call it in the main process, on ``collected``."""
        self.seams = Seams()
        self.source: WorkSource | None = None
        """What hands out the tests, if ``use_source`` was called. Only the controller has it."""
        self.rules = TestRules()
        self.awaited_imports: list[tuple[str, Callable[[], object]]] = []
        self.min_coverage: float | None = None
        """The percentage that the merge must require, if this run leaves coverage data for it."""

        self.file_keys = FileKeys(config.rootpath)
        names = _TestNames(self.file_keys)
        self.locate, self.key = names.locate, names.key
        self.shard, num_shards = settings.position
        self.group = self._group(num_shards)

        self.phase = self.worker.phase if self.worker else PARALLEL
        self.running: dict[str, tuple[str, float]] = {}
        """By worker name, the key of the test that it is running, and since when."""
        self.item: pytest.Item | None = None
        """The test that is running in this process."""
        self.draft = AttemptDraft()
        self.is_confirming = False
        """The test is being run again, unreported, as to confirm a leak."""
        self.has_failed = False
        """A ``failed`` event has come, in this process."""
        self.events.failed.listen(lambda message, details: setattr(self, "has_failed", True))
        self.is_poisoned = False
        """This process can no longer use its GPU."""
        self.sick_gpu: SickGpu | None = None
        """No process can use this GPU. Only the main process knows of it."""

    def record(self, attempt: Attempt) -> None:
        """Announce an attempt that has ended."""
        self.running.pop(attempt.worker, None)
        # Call the listeners directly: this runs for every test, and Event.__call__ adds overhead.
        for listener in self.events.attempted.listeners:
            listener(attempt)
        is_plain = attempt.outcome == "passed" and attempt.final and attempt.number == 1
        if not is_plain or attempt.attachments:
            self.events.notable_attempt(attempt)

    def attach(self, attachment: Attachment[T], *values: T) -> None:
        """Add values to the attempt under way. Call it before the teardown's report is logged."""
        for name, data in attachment.holding(*values).items():
            self.draft.attachments.setdefault(name, []).extend(data)

    def attach_if_killed(self, attachment: Attachment[T], make: Callable[[], T]) -> None:
        """Have the controller attach ``make()`` if this worker dies before the next such call.

        ``make`` is pickled, so that the slow part of the work is done only after a death.
        """
        if self.worker:
            import pickle

            data = pickle.dumps((attachment.name, make))
            self._last_words.seek(0)  # Whatever follows a pickle is ignored.
            self._last_words.write(data)

    @cached_property
    def _last_words(self) -> BinaryIO:
        assert self.worker
        file = self.worker.stacks_file.with_name(LAST_WORDS).open("wb", buffering=0)
        self.config.add_cleanup(file.close)
        return file

    def attached(self, attachment: Attachment[T]) -> tuple[T, ...]:
        """Return the values that the attempt under way has so far."""
        return attachment.of(Attempt("", "passed", attachments=self.draft.attachments))

    def when_imported(self, package: str, listener: Callable[[], object]) -> None:
        """Call a function once the suite has imported a package, but not before its first test.

        So a feature can follow a library without importing it. Call this where tests run.
        """
        self.awaited_imports.append((package, listener))

    def use_source(self, source: WorkSource) -> None:
        """Have the workers collect all shards' tests, and run those that a source hands out."""
        self.source, self.shared[_HAS_SOURCE] = source, True

    @property
    def has_source(self) -> bool:
        """Whether a source hands out the tests. It can be asked in any process."""
        return _HAS_SOURCE in self.shared

    def omit_tests(self) -> None:
        """Say in the main process that ``Seams.omission`` counts. The plan then waits for it."""
        self.shared[_OMITS_TESTS] = True

    @property
    def omits_tests(self) -> bool:
        """Whether unaffected tests are left out. It can be asked in any process."""
        return _OMITS_TESTS in self.shared

    @cached_property
    def options(self) -> Options:
        """The options of pytest's command line, sorted by what they affect."""
        return sort_options(self.config, command_words(self.config))

    @cached_property
    def inputs(self) -> Inputs:
        """What the main process found as it started. A feature may add to it, for the receipt."""
        of_verdicts, lasting = self.options.of_verdicts, ""
        if self.settings.select != "all":
            of_file = configured_values(self.config)
            lasting = command_digest([of_verdicts, of_file], self.settings, between_runs=True)
        return Inputs(
            command=command_digest(of_verdicts, self.settings),
            python=digest_of([sys.platform, sys.implementation.name, *sys.version_info]),
            gpus=len(self.devices),
            packages=self.packages or installed_packages(),
            variables=variable_digests(self.environ, self.config.rootpath),
            options=lasting,
        )

    def has_written(self, path: str) -> bool:
        """Return whether this run wrote a file, which may then differ in each shard."""
        try:
            written = stat(path).st_ctime  # Unlike the mtime, a copy does not keep it.
        except (OSError, ValueError):
            return False
        return self.started <= written <= walltime.now() + 1 and not path.endswith(os.sep)

    @property
    def sharing_shards(self) -> int:
        """Over how many shards the tests that this process collects are spread."""
        return self.group.num_shards if self.has_source else 1

    def reusable(self, now: Receipt, at_hand: Iterable[Receipt]) -> "Reusable | str":
        """Return what this run may reuse of earlier receipts, or why it may reuse nothing."""
        from pytest_gpushard.receipts.reuse import NotReusableError, find_reusable

        lacks_coverage, at_hand = self.seams.lacks_coverage, list(at_hand)
        if self.measures_coverage and not lacks_coverage:
            return "--cov would measure only a part of them"
        fail_on_flaky = self.settings.fail_on_flaky or self.config.getoption("fail_on_flaky", False)
        try:
            with collector_paused():
                found = find_reusable(now, at_hand, fail_on_flaky=fail_on_flaky)
        except NotReusableError as error:
            return str(error)
        if found.may_need_replay and not self.can_be_replayed:
            return "a replay could not load the plugins that pytest.main was given"
        if lacks_coverage:
            chain = (each for each in at_hand if each.header.id in found.receipts)
            return next(filter(None, map(lacks_coverage, chain)), found)
        return found

    @property
    def can_be_replayed(self) -> bool:
        """Whether the command line alone starts this run again. pytester's plugins only watch."""
        given = self.config.invocation_params.plugins or ()
        return all(type(each).__module__ == "_pytest.pytester" for each in given)

    def phase_of(self, item: pytest.Item) -> Phase:
        """Return a test's phase.

        A test marked ``skip`` stays in the parallel phase, to avoid starting a worker for it.
        """
        phase = self.rules.phases.get(item, PARALLEL)
        if phase != PARALLEL and item.get_closest_marker("skip"):
            return PARALLEL
        return phase

    def is_timed(self, item: pytest.Item) -> bool:
        """Return whether a test measures speed, so that nothing may slow its kernels down."""
        is_benchmark = "gpu_benchmark" in getattr(item, "fixturenames", ())
        return is_benchmark or self.phase_of(item) == REGRESSION

    def excuse(self) -> str | None:
        """Return why the attempt under way cannot fail the job, or None if it can."""
        if self.item is None or not self.draft.may_be_allowed:
            return None
        return self.rules.allowed_failures.get(self.item)

    def repeats_of(self, item: pytest.Item) -> Repeats | None:
        """Return how a test is repeated, or None if it is not."""
        return self.seams.repeats(item) if self.seams.repeats else None

    def must_always_pass(self, item: pytest.Item) -> bool:
        """Return whether a test is repeated, and fails if any try fails."""
        repeats = self.repeats_of(item)
        return repeats is not None and repeats.is_strict

    def enter_phase(self, phase: Phase) -> None:
        """End the present phase and announce the next. Runs with and without workers call it."""
        self.events.phase_ended(self.phase)
        self.phase = phase
        self.events.phase_starting(phase)

    def launch_in(self, phase: Phase, launch: Launch) -> Launch:
        """Return a launch with all that the features want for a phase."""
        for wishes_for in self.seams.launches:
            launch = launch.adding(wishes_for(phase))
        return launch

    @cached_property
    def devices(self) -> Sequence[Device]:
        """The GPUs that the caller made visible. A worker has been given only some of them."""
        if self.worker:
            return self.worker.devices
        devices = devices_in(os.environ)
        for device in devices:
            if device.doubt:
                self.warn(device.doubt)
        return devices

    @cached_property
    def timings(self) -> LoadedTable:
        """The recorded durations of this run's config."""
        return load_table(self.settings, self.warn)

    @property
    def shows_details(self) -> bool:
        """Whether to print the lines that only confirm what the user expects."""
        return bool(self.settings.shard) or self.config.getoption("verbose", 0) > 0

    @property
    def runs_tests(self) -> bool:
        """False if an option makes pytest only list something, as ``--collect-only`` does."""
        return runs_tests(self.config.option)

    @property
    def is_distributed(self) -> bool:
        """Whether this is xdist's controller, which neither collects nor runs tests."""
        option = self.config.getoption
        has_workers = option("dist", "no") != "no" and bool(option("tx", None))
        return has_workers and not option("collectonly")

    @property
    def measures_coverage(self) -> bool:
        """Whether pytest-cov is measuring this run."""
        option = self.config.getoption
        return bool(option("cov_source", None)) and not option("no_cov", False)

    @property
    def worker_count(self) -> int:
        """How many tests run at once in the parallel phase."""
        if not self.is_distributed:
            return 1
        # A spec such as "3*popen" stands for three workers.
        repeats = (whole_number(spec.partition("*")[0]) for spec in self.config.getoption("tx"))
        return sum(1 if count is None else count for count in repeats)

    def _group(self, num_shards: int) -> Group:
        config, option = self.config, self.config.option
        from_testpaths = config.args_source is pytest.Config.ArgsSource.TESTPATHS
        selection = select(
            self.file_keys,
            config.rootpath if from_testpaths else config.invocation_params.dir,
            config.args,
            pyargs=option.pyargs,
            ignore=option.ignore or (),
            ignore_globs=option.ignore_glob or (),
            keyword=option.keyword,
            markexpr=option.markexpr,
            deselect=option.deselect or (),
        )
        return Group(
            config=self.settings.config,
            mode=self.settings.mode,
            tags=(*self.settings.tag, *_other_splitters(config, num_shards)),
            selection=selection,
            num_shards=num_shards,
            partial=any(config.getoption(name, False) for name in ("lf", "stepwise")),
        )


def runs_tests(options: object) -> bool:
    """Return False where an option makes pytest only list something."""
    return not any(getattr(options, name, None) for name in _LISTING_OPTIONS)


def _other_splitters(config: pytest.Config, num_shards: int) -> list[tuple[str, str]]:
    """Return tags that tell apart the parts into which another plugin splits the suite."""
    tags = []
    for plugin, part, parts in (
        ("pytest-split", "group", "splits"),
        ("pytest-shard", "shard_id", "num_shards"),
    ):
        total = config.getoption(parts, None)
        if isinstance(total, int) and total > 1 and config.getoption(part, None) is not None:
            if num_shards > 1:
                raise pytest.UsageError(
                    f"gpushard: {plugin} is splitting this run too, which would lose tests. "
                    f"Leave out --{parts.replace('_', '-')}."
                )
            tags.append((plugin, f"{config.getoption(part)}/{total}"))
    return tags


class _TestNames:
    """Names pytest's items, and remembers each name.

    A test keeps the name that it had when it was first asked for, because plugins rewrite ids.
    The lookup must be quick: it happens several times for each of up to a million tests.
    """

    def __init__(self, file_keys: FileKeys) -> None:
        self._file_keys = file_keys
        self._secrets = Secrets(os.environ)
        self._path: Path | None = None
        self._file = ""
        self._by_id: dict[int, tuple[str, str]] = {}
        self._named: list[pytest.Item] = []
        """Keeps the items alive, so that no other item gets the same ``id``."""

    def locate(self, item: pytest.Item) -> tuple[str, str]:
        """Return the test's file, and its name within that file."""
        if place := self._by_id.get(id(item)):
            return place
        if item.path is not self._path:
            self._path, self._file = item.path, self._file_keys.key(item.path)
        self._named.append(item)
        name = self._secrets.mask_id(item.nodeid.partition("::")[2])
        place = self._by_id[id(item)] = (self._file, name)
        return place

    def key(self, item: pytest.Item) -> str:
        """Return the name under which the test is stored: ``file::name``."""
        file, name = self._by_id.get(id(item)) or self.locate(item)
        return join_key(file, name)


@contextmanager
def as_usage_error() -> Iterator[None]:
    """Turn our errors into pytest's usage errors, which it shows without a traceback."""
    try:
        yield
    except GpushardError as error:
        raise pytest.UsageError(f"gpushard: {error}") from None


def forget_last_error() -> None:
    """Drop the exception that pytest keeps in ``sys``, and the tensors that its frames hold."""
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
