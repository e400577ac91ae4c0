"""Describe what is stored: the records of a receipt, and the timings.

Field names are the keys of the stored receipt, so renaming a field changes the format. What an
attempt counts for is said once, by the properties of ``Attempt``.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cached_property
from types import GenericAlias
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from pytest_gpushard.decode import OTHER_KEYS, DecodeError, Decoder, decoder_for, encode
from pytest_gpushard.keys import is_under, join_key
from pytest_gpushard.modes import NORMAL, Mode, mode_named

DEFAULT_CONFIG = "default"
EVERY_VARIABLE = "*"
"""Stands for all variables, once the suite has copied them or handed them to another process."""
UNLISTED_GPU = "unlisted GPU"
"""The device of a run in which a variable names a GPU, and no vendor's tool lists one."""
CONFIRMING = "GPUSHARD_CONFIRMING"
"""This variable is set for a replay that another run starts. It names its receipt's folder."""
MAX_SECONDS = 7 * 24 * 3600.0
"""No test takes a week. A longer duration comes from a broken clock."""

T = TypeVar("T")


@dataclass(frozen=True)
class Filters:
    """Holds the options that select tests within files, which only collection can apply."""

    keyword: str = ""
    markexpr: str = ""
    deselect: tuple[str, ...] = ()
    node_ids: tuple[str, ...] = ()

    def describe(self) -> str:
        """Return the filters as they would be typed, or ``""`` if there are none."""
        words = []
        if self.keyword:
            words.append(f"-k {self.keyword!r}")
        if self.markexpr:
            words.append(f"-m {self.markexpr!r}")
        words += [f"--deselect={key}" for key in self.deselect]
        return " ".join([*words, *self.node_ids])


@dataclass(frozen=True)
class Selection:
    """Holds a run's path arguments, ignores and filters. Paths are written as in test keys."""

    paths: tuple[str, ...] = (".",)
    ignore: tuple[str, ...] = ()
    ignore_globs: tuple[str, ...] = ()
    filters: Filters = Filters()

    def covers(self, file: str) -> bool:
        """Return whether pytest would visit this file, judging by its path alone."""
        if file in self.paths:
            return True
        return (
            any(is_under(file, path) for path in self.paths)
            and not any(is_under(file, path) for path in self.ignore)
            and not any(
                fnmatch(file, glob) or fnmatch(file, glob + "/*") for glob in self.ignore_globs
            )
        )


@dataclass(frozen=True)
class Group:
    """Identifies the receipts that together must cover one selection."""

    config: str = DEFAULT_CONFIG
    mode: str = NORMAL.name
    tags: tuple[tuple[str, str], ...] = ()
    selection: Selection = Selection()
    num_shards: int = 1
    partial: bool = False
    """pytest's cache chose among the tests (``--lf``, ``--sw``), so some are absent by design."""

    @property
    def mode_rules(self) -> Mode:
        """Return what the results of its mode count for."""
        return mode_named(self.mode)

    @property
    def whole(self) -> "Group":
        """Return the group of a full run with the same selection."""
        return replace(self, partial=False)

    def describe(self) -> str:
        """Return a short name that tells this group from the others in a merge."""
        words = [self.config]
        if self.mode != NORMAL.name:
            words.append(self.mode)
        words += [f"{name}={value}" for name, value in self.tags]
        words += [path for path in self.selection.paths if path != "."]
        words += [f"--ignore={path}" for path in self.selection.ignore]
        words += [f"--ignore-glob={glob}" for glob in self.selection.ignore_globs]
        words.append(self.selection.filters.describe())
        if self.partial:
            words.append("(last failed)")
        return " ".join(filter(None, words))


class Inputs(NamedTuple):
    """Holds what a run found as it started, whether or not its tests went on to use it."""

    command: str = ""
    """The options and settings that can change a verdict."""
    python: str = ""
    gpus: int = 0
    """How many there were. The header has their model."""
    packages: Mapping[str, str] = {}
    variables: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    """The files that the earlier receipts at hand have read, as they are now."""
    options: str = ""
    """Like ``command``, but alike in all shards, and with pytest's configuration file."""
    tree: Mapping[str, str] = {}
    """All of the project's files, if the run records its tests' inputs."""


class Reads(NamedTuple):
    """Lists what the suite has read. A file that does not exist has an empty digest."""

    digests: Mapping[str, str]
    """The project's source files that it imported."""
    files: Mapping[str, str] = {}
    """The other files that it opened. A folder that it listed ends in a slash."""
    variables: tuple[str, ...] = ()


Comparison = Literal["new", "same", "slower", "faster"]


class ClockState(NamedTuple):
    """Says whether the clocks were locked for the regression phase."""

    mhz: int = 0
    """The locked clock, or 0 when unlocked."""
    refusal: str = ""
    """Why the clocks could not be locked, and the fix."""


@dataclass(frozen=True)
class Timing:
    """Summarizes the timed calls of one function."""

    median: float
    """Seconds for one call."""
    spread: float
    """The interquartile range over the median."""
    samples: int
    timer: str = "host"
    """``host``, or the library whose device events were used."""
    device: str = "cpu"
    """The device's model."""
    driver: str = ""
    observed_mhz: int = 0
    retaken: int = 0
    """Samples that throttling or a wrong clock spoiled, and that were taken again."""
    spoiled: str = ""
    """Why the figure cannot be trusted, when too few good samples could be had."""


@dataclass(frozen=True)
class Measurement(Timing):
    """Adds a name, rates and a baseline to a timing. ``gpu_benchmark`` returns one."""

    name: str = ""
    """Tells the measurements of one test apart."""
    locked_mhz: int = 0
    bytes: float | None = None
    flops: float | None = None
    problem: Mapping[str, str] = field(default_factory=dict)
    baseline: float | None = None
    comparison: Comparison = "new"

    @property
    def clock(self) -> str:
        """Return the clock as a baseline names it: ``1280 MHz`` or ``unlocked``."""
        return f"{self.locked_mhz} MHz" if self.locked_mhz else "unlocked"

    @property
    def bytes_per_second(self) -> float | None:
        """Return the bandwidth, or None if the bytes or the time are unknown."""
        return self.bytes / self.median if self.bytes and self.median else None

    @property
    def flops_per_second(self) -> float | None:
        """Return the rate of operations, or None if the flops or the time are unknown."""
        return self.flops / self.median if self.flops and self.median else None


Outcome = Literal["passed", "failed", "error", "skipped", "xfailed", "xpassed"]
Cause = Literal["", "crash", "timeout", "poisoned", "suspected", "oom", "teardown"]
"""What made a failure special. ``suspected``: it met a dead context that an earlier test may have
left. ``oom``: out of GPU memory beside other tests. ``teardown``: a shared fixture failed to end,
after the verdict on its worker's last test."""
GrowthVerdict = Literal["leak", "once", "unconfirmed"]
FileStatus = Literal["collected", "foreign", "skipped", "error"]
StopReason = Literal["finished", "maxfail", "collection-error", "interrupted", "error"]


@dataclass(frozen=True)
class Origin:
    """Names the commit and CI run that a receipt belongs to. Unknown parts are empty."""

    commit: str = ""
    branch: str = ""
    run: str = ""
    attempt: int = 1


@dataclass(frozen=True)
class Header:
    """Holds what is known about a run before collection."""

    id: str
    started: float
    shard: int = 1
    group: Group = Group()
    origin: Origin = Origin()
    workers: int = 1
    device: str = ""
    platform: str = ""
    """The operating system and Python version, such as ``linux py3.12``."""
    job: str = ""
    """Tells the CI jobs of one attempt apart."""
    command: tuple[str, ...] | None = None
    """pytest's arguments, with secrets masked. Receipts of release 0.1.0 have none."""
    options: tuple[tuple[str, ...], ...] = ()
    """The options among them that may change what a test does, each as its words."""
    execution: str = ""
    """Is the same for all commands of one CI job, and changes when that job is re-run."""
    step: str = ""
    """A digest of the variables, packages and options, to tell a CI job's commands apart."""
    root: str = ""
    """pytest's rootdir."""
    cwd: str = ""
    starting: bool = False
    """True in a placeholder that says only that the run began, until the real receipt exists."""
    queued: bool = False
    """The run took its tests from a queue. Its files then list all shards' tests as ``owned``."""
    min_coverage: float | None = None
    """The percentage that the merge must require, or 0. None if the run leaves no coverage data."""
    selects: bool = False
    """The run leaves out the tests that no change affects."""

    @property
    def options_without_seed(self) -> list[tuple[str, ...]]:
        """Return the options that a re-run shares. It often has another random seed."""
        return [each for each in self.options if not "".join(each).startswith("--randomly-seed")]


class PlanRecord(NamedTuple):
    """Describes this shard's part of the plan."""

    digest: str
    expected_seconds: float | None = None
    """None when no test had a recorded time."""
    timed: int = 0
    """How many of the shard's tests had a recorded time."""
    device: str = ""
    """The GPU that the timings were recorded on, if any."""
    timings: str = ""
    """The ``timings`` setting, from the rootdir, if it was given."""
    startup_seconds: float = 0.0
    """The time until the first test that any shard would pay: conftests, imports, workers."""
    resumes: tuple[str, ...] = ()
    """The ids of the earlier receipts that this run builds on, oldest first."""
    queue: str = ""
    """The id of the queue that the run joined. A server that loses a queue gives it a new one."""
    imports_all: bool = False
    """Whether ``foreign`` files were imported too. Release 0.1.0 left them unimported."""
    selected_by: tuple[str, ...] = ()
    """What narrowed the run to some of its tests. The others are in none of its files' lists."""
    unaffected_since: str = ""
    """The commit at which the files' ``unaffected`` tests have passed."""


class FileRecord(NamedTuple):
    """Describes one test file. A ``foreign`` file has only tests of other shards."""

    path: str
    status: FileStatus = "collected"
    owned: tuple[str, ...] = ()
    """Names of the tests that this shard must run. A name can repeat."""
    others: tuple[str, ...] = ()
    """Names of the tests that it saw and left to other shards."""
    import_seconds: float = 0.0
    """Only release 0.1.0 kept this apart from the start-up time."""
    alone: tuple[str, ...] = ()
    uncut: tuple[str, ...] = ()
    message: str = ""
    """Why the file was skipped or could not be collected."""
    left_out: tuple[str, ...] = ()
    """Names of the tests that ``--lf``, ``--sw`` or a plugin took away from the selection."""
    values: Mapping[str, tuple[str, ...]] = {}
    """By name, digests of the parameter values in functions that are split between shards."""
    groups: Mapping[str, tuple[str, ...]] = {}
    """By group, the names of the owned tests that a mark binds to other tests."""
    reused: tuple[str, ...] = ()
    """Names of the owned tests that do not run, since a resumed receipt has their results."""
    unaffected: tuple[str, ...] = ()
    """Names of the tests that ``select`` has left out, before any shard came to own them."""


@dataclass(frozen=True)
class Growth:
    """Describes a memory counter that a test left higher."""

    probe: str
    device: str
    sizes: tuple[int, ...]
    """Bytes gained in each confirming run of a leak, else in the first run."""
    verdict: GrowthVerdict

    @property
    def size(self) -> int:
        """Return the fewest bytes that a run of the test gained."""
        return min(self.sizes, default=0)


@dataclass(frozen=True)
class Attachment(Generic[T]):
    """Names a kind of value that a feature adds to attempts, with ``Run.attach``.

    The name is the values' key in the receipt. ``kind`` is any type that ``decode.py`` allows.
    """

    name: str
    kind: type[T]
    declared: ClassVar[dict[str, "Attachment[Any]"]] = {}
    """All that this process has declared. Their values are checked as a receipt is read."""

    def __post_init__(self) -> None:
        if self.name in ("type", *Attempt._fields):
            raise ValueError(f"{self.name!r} is the name of a field of the receipt")
        self.declared[self.name] = self

    def of(self, attempt: "Attempt") -> tuple[T, ...]:
        """Return the values that were attached to an attempt, in their order."""
        if self.name not in attempt.attachments:
            return ()
        values: tuple[T, ...] = self._decode(attempt.attachments[self.name])
        return values

    @cached_property
    def _decode(self) -> Decoder:
        return decoder_for(GenericAlias(tuple, (self.kind, ...)))

    def holding(self, *values: T) -> dict[str, Any]:
        """Return the ``attachments`` of an attempt that has these values."""
        return {self.name: encode(values)} if values else {}


class Attempt(NamedTuple):
    """Records one run of one test. It is a tuple because a merge holds millions."""

    key: str
    outcome: Outcome
    started: float = 0.0
    elapsed: float = 0.0
    """Seconds from the start of set-up to the end of teardown."""
    shared: Mapping[str, float] | None = None
    """The part of ``elapsed`` spent on ``session``, ``module`` and ``class`` fixtures."""
    worker: str = ""
    final: bool = True
    """False when another attempt follows, so that this one is not the test's verdict."""
    number: int = 1
    """Counts this test's attempts within the run."""
    message: str = ""
    """One line on a failure, or the reason for a skip."""
    details: str = ""
    """A failure's traceback and captured output."""
    line: int = 0
    """Where in the test's file it failed, when known."""
    phase: str = "parallel"
    cause: Cause = ""
    excused: bool = False
    """A failure that cannot fail the job: the test is quarantined, or this is a nightly rerun."""
    properties: tuple[tuple[str, str], ...] = ()
    """What the test gave to ``record_property``."""
    stdout: str = ""
    """Captured output and logs, where ``junit_logging`` asks for them."""
    stderr: str = ""
    by_mark: bool = False
    """A ``skip`` or ``skipif`` mark skipped it, so what ran before it made no difference."""
    values: tuple[str, ...] = ()
    """Digests of the parameter values, if the test did not pass and its id does not show them."""
    broke_fixture: bool = False
    """Its teardown failed, perhaps in a shared fixture that only other tests use."""
    repeat: bool = False
    """It is one of the tries that ``repeat-new`` asks for, of which none may fail."""
    listed: bool = False
    """A disabled list skipped it."""
    variables: tuple[str, ...] = ()
    """The variables of the job, such as ``GITHUB_RUN_ATTEMPT``, that the test asked for."""
    attachments: Annotated[Mapping[str, Any], OTHER_KEYS] = {}
    """The features' values, as JSON data. Read them through their ``Attachment``."""

    def check_attachments(self) -> None:
        """Raise ``DecodeError`` unless the value of each declared attachment fits its type."""
        for name in self.attachments.keys() & Attachment.declared:
            try:
                Attachment.declared[name].of(self)
            except DecodeError as error:
                error.path.append(f'"{name}"')
                raise

    @property
    def growth(self) -> tuple[Growth, ...]:
        """Return the memory counters that the test left higher."""
        return GROWTH.of(self)

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        """Return what ``gpu_benchmark`` measured."""
        return MEASUREMENTS.of(self)

    @property
    def unchecked(self) -> str:
        """Return why a nightly mode has not checked the test, or "". It then counts as skipped."""
        return "".join(UNCHECKED.of(self)[:1]) if self.outcome == "skipped" else ""

    @property
    def failed(self) -> bool:
        """Return whether the attempt ended in a failure or an error."""
        return self.outcome in ("failed", "error")

    @property
    def passed(self) -> bool:
        """Return whether the attempt passed, even if it was expected to fail."""
        return self.outcome in ("passed", "xpassed")

    @property
    def is_plain_pass(self) -> bool:
        """Return whether the test passed in its only attempt, whose time is thus a usual one."""
        return self.outcome == "passed" and self.final and self.number == 1

    @property
    def is_unlisted_skip(self) -> bool:
        """Return whether it was skipped or xfailed, and no disabled list asked for that."""
        return self.outcome in ("skipped", "xfailed") and not (self.excused or self.listed)

    @property
    def leaked(self) -> bool:
        """Return whether the leak check confirmed a leak."""
        return bool(self.growth) and self.growth[0].verdict == "leak"

    @property
    def fails_the_job(self) -> bool:
        """Return whether this is the test's last attempt and a failure that is not allowed."""
        return self.final and self.failed and not self.excused

    @property
    def is_excused_failure(self) -> bool:
        """Return whether this is a failure that is allowed."""
        return self.failed and self.excused

    @property
    def may_be_flake(self) -> bool:
        """Return whether this is a failure that makes the test flaky if it has also passed."""
        return self.failed and not self.is_victim and not self.leaked

    @property
    def counts_against_its_test(self) -> bool:
        """Return whether this is a failure of the test itself that only a pass makes up for."""
        return self.failed and not self.excused and self.cause != "teardown"

    @property
    def is_victim(self) -> bool:
        """Return whether other tests caused the failure, so that it says nothing of this one."""
        return self.cause in ("oom", "teardown") or (self.cause == "suspected" and not self.final)

    @property
    def has_lost_its_process(self) -> bool:
        """Return whether it crashed, hung or met a dead GPU context, which ends a worker."""
        return self.cause in ("crash", "timeout", "poisoned", "suspected")

    @property
    def own_seconds(self) -> float:
        """Return the elapsed seconds without those of shared fixtures."""
        return self.elapsed - sum(self.shared.values()) if self.shared else self.elapsed


FlakeCause = Literal[
    "seed", "uninitialized-memory", "autotune-config", "nondeterministic", "polluted", "unknown"
]


class Explanation(NamedTuple):
    """Says why a test fails. Only with the cause ``polluted`` is another test to blame."""

    cause: FlakeCause
    evidence: tuple[str, ...] = ()
    """Sentences on what was tried, and how that went."""

    def describe(self) -> str:
        """Return the cause and its evidence as one text."""
        return " ".join([f"{self.cause}.", *self.evidence])


EXPLANATIONS = Attachment("explanations", Explanation)
"""What the mode ``stress`` found out about the failure."""
GROWTH = Attachment("growth", Growth)
"""The memory counters that the test left higher."""
MEASUREMENTS = Attachment("measurements", Measurement)
"""What ``gpu_benchmark`` measured."""
UNCHECKED = Attachment("not_checked", str)
"""Why a nightly mode has not checked the test."""


@dataclass(frozen=True, slots=True)
class ListedTest:
    """Describes one entry of the disabled lists, as a shard found it."""

    test: str
    matched: bool = False
    """Whether it names a test that this shard collected."""
    applies: bool = False
    """Whether it is in force on this machine."""
    action: Literal["skip", "quarantine"] = "skip"
    reason: str = ""
    issue: str = ""
    added: str = ""


class WorkerRecord(NamedTuple):
    """Describes one worker process, from the moment that it was asked for until it was gone."""

    name: str
    launched: float
    ended: float
    ready: float | None = None
    """When it had collected its tests. None if it never got that far."""
    import_seconds: float = 0.0
    """The part of the time until ``ready`` that it spent importing, or waiting for imports."""
    phase: str = "parallel"
    forked: bool = False
    """Whether it was forked from a warm parent."""
    libraries: Mapping[str, float] = {}
    """The modules that a warm parent can import for it, with the seconds that they took here."""
    hash_seed: int | None = None
    """Its ``PYTHONHASHSEED``, which decides the order of a set. None if that is unknown."""


class Activity(NamedTuple):
    """Says what a run is doing, so that its receipt can tell what it died of.

    - ``testing``: it has tests to run.
    - ``trying``: it runs the tries of a new test, in the main process.
    - ``idle``: it holds no test of its queue.
    - ``running``: it is in this test as it is cancelled, or at a heartbeat.
    - ``stuck``: it is cancelled in a test that has run far longer than usual.
    - ``replayed``: the test has passed after the tests that it had failed after.
    - ``crashed``: it met a fatal signal, ``os._exit`` or C's ``exit``.
    - ``exiting``: Python shuts down.
    - ``exited``: that went well.
    """

    doing: Literal[
        "testing",
        "trying",
        "idle",
        "running",
        "stuck",
        "crashed",
        "exiting",
        "exited",
        "replayed",
    ]
    test: str = ""
    stack: tuple[str, ...] = ()
    """Where a running test is, with the innermost call first."""


class SickGpu(NamedTuple):
    """Says that a probe could not use a GPU. The run stopped, and its tests are not to blame."""

    gpu: str
    """Its number, model, UUID and driver."""
    reason: str
    since: float = 0.0
    """When the first sign of it came. Attempts that had not ended by then do not count."""

    def describe(self) -> str:
        """Return a sentence that names the GPU and its trouble."""
        return f"{self.gpu} cannot run a kernel: {self.reason}."


class KernelFault(NamedTuple):
    """Says what a test that killed its GPU context showed in an extra run, which is no attempt."""

    test: str
    kernel: str = ""
    doubt: str = ""
    """What became of the extra run, if it named no kernel."""

    def describe(self) -> str:
        """Return the finding as one line."""
        if self.kernel:
            return f"{self.test} faults in the kernel {self.kernel}"
        return f"the kernel in which {self.test} faulted is unknown. Run alone, {self.doubt}."


KERNEL_FAULTS = Attachment("kernel_faults", KernelFault)
"""The finding on its dead context. It is stored as a record of its own, and attached on reading."""


class Usage(NamedTuple):
    """Says how a run used its machine. A later record replaces an earlier one.

    Only a receipt with such a record tells what its tests spent on compiling, tuning and fixtures.
    """

    unused: tuple[str, ...] = ()
    """The settings that might have saved time, and that were off."""
    own_caches: tuple[str, ...] = ()
    """The compilers whose cache folder the job chose itself."""
    cores: int = 0
    gpu_busy: float | None = None
    """The share of the run, from 0 to 1, in which its GPUs ran kernels. None if that is unknown."""


class Closing(NamedTuple):
    """Says why and when a run stopped. A run that was killed has no such record."""

    reason: StopReason
    exit_status: int
    finished: float
    message: str = ""
    """What stopped or failed the run, where no test is to blame."""

    @property
    def is_success(self) -> bool:
        """Return whether pytest exited with 0, or with 5 because it had no tests."""
        return self.exit_status in (0, 5)


@dataclass(frozen=True)
class Receipt:
    """Holds all the records of one pytest run."""

    header: Header
    plan: PlanRecord | None = None
    files: Sequence[FileRecord] = ()
    attempts: Sequence[Attempt] = ()
    closing: Closing | None = None
    source: str = ""
    """Where it was read from, for messages."""
    listed: Sequence[ListedTest] = ()
    sources: Mapping[str, str] = field(default_factory=dict)
    """Digests of the project's source files that the run imported."""
    workers: Sequence[WorkerRecord] = ()
    faults: Sequence[str] = ()
    """What failed the run, where no test is to blame. A killed run has them too."""
    inputs: Inputs | None = None
    """None in a receipt of release 0.1.0, whose results are never reused."""
    opened: Mapping[str, str] = field(default_factory=dict)
    """Digests of the other files that the suite opened."""
    variables: Collection[str] = ()
    """The names of the variables that the suite read."""
    replayed: Collection[str] = ()
    """The tests that passed in a replay of the process in which they had failed."""
    running: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The last known stack of each test that was cancelled, or that outlasted a heartbeat."""
    stuck: Sequence[str] = ()
    """The tests that seemed to hang when the run was cancelled."""
    is_idle: bool = False
    """The run of a queue had a verdict for every test that it had claimed."""
    usage: Usage | None = None
    """None in the receipts of earlier releases."""
    sick_gpu: SickGpu | None = None
    """With one, ``attempts`` lacks those that it may have spoiled."""

    @property
    def owned(self) -> list[str]:
        """Return the keys of the tests that its shard must run. A key can repeat."""
        return [join_key(file.path, name) for file in self.files for name in file.owned]

    @property
    def fresh_positions(self) -> set[int]:
        """Return the positions of the attempts that no other test ran before in their process.

        A skipped test does not count as having run. Only the order within each worker matters,
        since that is all that the store keeps.
        """
        fresh: set[int] = set()
        first_keys: dict[str, str] = {}
        used: set[str] = set()
        for position, attempt in enumerate(self.attempts):
            if attempt.worker in used or attempt.outcome == "skipped":
                continue
            if first_keys.setdefault(attempt.worker, attempt.key) == attempt.key:
                fresh.add(position)
            else:
                used.add(attempt.worker)
        return fresh

    @property
    def resumes(self) -> tuple[str, ...]:
        """Return the ids of the earlier receipts that this one builds on."""
        return self.plan.resumes if self.plan else ()

    @property
    def reused(self) -> list[str]:
        """Return the keys of the tests whose results lie in those receipts."""
        return [join_key(file.path, name) for file in self.files for name in file.reused]

    @property
    def imported_files(self) -> list[str]:
        """Return the test files that the run imported, or tried to, in order."""
        imports_all = self.plan is not None and self.plan.imports_all
        return [file.path for file in self.files if imports_all or file.status != "foreign"]

    @property
    def lists_all_files(self) -> bool:
        """Return whether ``files`` is whole. With no record after it, it may be cut off."""
        return bool(self.plan and (self.closing or self.attempts))

    @property
    def has_failure(self) -> bool:
        """Return whether a test failed the job, or a file could not be collected."""
        return any(attempt.fails_the_job for attempt in self.attempts) or any(
            file.status == "error" for file in self.files
        )

    def is_failed_try(self, attempt: Attempt) -> bool:
        """Return whether no later pass makes up for an attempt's failure.

        That holds for a new test, and for a nightly check: a rare bug passes most re-runs.
        """
        must_always_pass = attempt.repeat or self.header.group.mode_rules.rotates
        return must_always_pass and attempt.fails_the_job and not attempt.is_victim

    @property
    def has_tests_left(self) -> bool:
        """Return whether the run still had tests to run where its receipt ends."""
        if self.header.queued:
            return not self.is_idle
        to_run = sum(len(file.owned) - len(file.reused) for file in self.files)
        return sum(attempt.final for attempt in self.attempts) < to_run

    @property
    def files_read(self) -> dict[str, str]:
        """Return the digests of all files that the run imported or opened."""
        return {**self.opened, **self.sources}

    @property
    def was_cut_off(self) -> bool:
        """Return whether the run was killed or cancelled."""
        return self.closing is None or self.closing.reason == "interrupted"

    @property
    def seconds(self) -> float:
        """Return the wall time from the start of the run to its last record."""
        if self.closing:
            return self.closing.finished - self.header.started
        ends = (attempt.started + attempt.elapsed for attempt in self.attempts)
        return max([self.header.started, *ends]) - self.header.started


@dataclass(frozen=True)
class Shard:
    """Says which attempts in the receipts of one shard count. The receipts stay as written."""

    runs: Sequence[Receipt]
    """The receipts that its results build on, oldest first, and then its latest one."""
    counted: Sequence[tuple[Receipt, Sequence[Attempt]]]
    """Each receipt with those of its attempts that count. Earlier ones give only verdicts."""
    credited: Sequence[str] | None = None
    """The tests of a queue that this shard answers for. Each of its receipts owns all tests."""

    @classmethod
    def of(cls, receipt: Receipt) -> "Shard":
        """Return a shard that builds on no earlier receipt."""
        return cls([receipt], [(receipt, receipt.attempts)])

    @property
    def receipt(self) -> Receipt:
        """Return its latest receipt."""
        return self.runs[-1]

    @property
    def header(self) -> Header:
        """Return the header of its latest receipt."""
        return self.receipt.header

    @property
    def plan(self) -> PlanRecord | None:
        """Return the plan of its latest receipt."""
        return self.receipt.plan

    @property
    def files(self) -> Sequence[FileRecord]:
        """Return its test files. A queue's results outlast a re-run that dies in collection."""
        if self.credited is None:
            return self.receipt.files
        known = (f for run in self.runs[:-1] for f in run.files if f.status == "collected")
        return list({file.path: file for file in (*known, *self.receipt.files)}.values())

    @property
    def owned(self) -> Sequence[str]:
        """Return the keys of the tests that need a verdict from this shard. A key can repeat."""
        return self.receipt.owned if self.credited is None else self.credited

    @cached_property
    def attempts(self) -> list[Attempt]:
        """Return the verdicts, and the retries of its latest run."""
        return [attempt for _, attempts in self.counted for attempt in attempts]

    @cached_property
    def finals(self) -> list[Attempt]:
        """Return the verdicts."""
        return [attempt for _, attempts in self.counted for attempt in attempts if attempt.final]

    @property
    def reused(self) -> int:
        """Return how many of the verdicts come from earlier receipts."""
        return sum(len(attempts) for holder, attempts in self.counted if holder is not self.receipt)

    @cached_property
    def sources(self) -> dict[str, str]:
        """Return the digests of the source files that its runs imported."""
        return {path: digest for run in self.runs for path, digest in run.sources.items()}

    @cached_property
    def files_read(self) -> dict[str, str]:
        """Return the digests of all files that its runs imported or opened."""
        return {path: each for run in self.runs for path, each in run.opened.items()} | self.sources

    @property
    def workers(self) -> list[WorkerRecord]:
        """Return the workers of all its runs."""
        return [worker for run in self.runs for worker in run.workers]


def is_possible(seconds: float) -> bool:
    """Return whether a duration is from zero to a week. NaN is not."""
    return 0 <= seconds <= MAX_SECONDS


@dataclass(frozen=True, slots=True)
class FileTimings:
    """Holds one test file's timings. A *scope* is a class's name, or ``""`` for the file."""

    tests: Mapping[str, float] = field(default_factory=dict)
    """Each test's own seconds by name, without imports and shared fixtures."""
    import_seconds: float = 0.0
    """Every shard pays it. Only release 0.1.0 kept it apart from the start-up time."""
    setups: Mapping[str, float] = field(default_factory=dict)
    """Seconds of shared fixtures by scope. Every process that enters the scope pays them."""
    totals: Mapping[str, float] = field(default_factory=dict)
    """Seconds by scope, for tests known only as a sum. They add to ``tests`` and each other."""
    alone: frozenset[str] = frozenset()
    """Names of the tests that overlap no other test."""
    uncut: frozenset[str] = frozenset()
    """Functions and scopes that stay on one shard, such as a function parametrized over a set."""
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By group, the tests that are bound to tests of other files."""
    digest: str = ""
    """A digest of the file when its tests were listed. It does not affect a plan."""
    passed: frozenset[str] = frozenset()
    """Names of the tests that have passed, and not skipped since. It does not affect a plan."""
    moved_from: tuple[str, ...] = ()
    """The file's earlier paths, which list entries and the history may still use."""


@dataclass(frozen=True)
class TimingTable:
    """Holds the timings of one config."""

    files: Mapping[str, FileTimings] = field(default_factory=dict)
    workers: int = 1
    """How many tests ran side by side on a shard."""
    session_seconds: float = 0.0
    """Seconds of session and package fixtures, which every shard pays."""
    filters: Filters = Filters()
    """The filters that the table was recorded under."""
    startup_seconds: float = 0.0
    """Seconds to load conftests, import test files and start workers. Every shard pays them."""
    device: str = ""
    """The GPU that it was recorded on, if any. It does not affect a plan."""
    unconfirmed: Mapping[str, float] = field(default_factory=dict)
    """Times that jumped in the last run, and wait for a second one. They do not affect a plan."""
    updated: str = ""
    """The ISO date of the last change, where known. It does not affect a plan."""
    preload: tuple[str, ...] = ()
    """The slow modules that workers import, in order. They do not affect a plan."""
