"""Compute one config's new timings from its old ones and from receipts. This does no I/O."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from statistics import median, median_low
from typing import NamedTuple

from pytest_gpushard.errors import Warn
from pytest_gpushard.keys import class_of, join_key, split_key
from pytest_gpushard.model import (
    Attempt,
    FileRecord,
    FileStatus,
    FileTimings,
    Filters,
    Group,
    Shard,
    TimingTable,
    WorkerRecord,
)
from pytest_gpushard.timings.native import MAX_WORKERS, is_possible, rounded

_FIXTURES_OF = "fixtures of "
_FACTOR = 3
_LEAST_SECONDS = 0.5

_ROUNDING_SLACK = 0.001
"""How far below zero rounding can take a test's time once its fixtures are subtracted."""
_PASSES_THAT_OUTVOTE_A_FREAK = 3


class Jumps:
    """Tells a freak, such as a cold download, from a lasting change.

    A time that has jumped waits for a second run to confirm it. It waits in the table, because a CI
    job with a committed timings file has no history to take a median of.
    """

    def __init__(self, earlier: Mapping[str, float], *, is_rerun: bool) -> None:
        self._earlier = earlier
        self._is_rerun = is_rerun
        self.unconfirmed: dict[str, float] = {}

    def believed(self, name: str, old: float, new: float, *, had_passed: bool) -> float:
        """Return ``new``, or ``old`` if ``new`` is far above it for the first time.

        Unless a test ``had_passed``, ``old`` comes from an import or a skip, and proves nothing.
        """
        if not had_passed and name not in self._earlier:
            return new
        if new <= max(_FACTOR * old, old + _LEAST_SECONDS):
            return new
        exact = round(new, 6)
        # The very same time is the same measurement, merged again. A re-run may hold it too.
        if self._earlier.get(name, exact) != exact and not self._is_rerun:
            return new
        self.unconfirmed[name] = exact
        return old

    def of_files(self, files: Container[str]) -> dict[str, float]:
        """Return the earlier waiting times of these files' tests and fixtures."""
        return {
            name: seconds
            for name, seconds in self._earlier.items()
            if split_key(name.removeprefix(_FIXTURES_OF))[0] in files
        }


class Threshold(NamedTuple):
    """Says how far a measurement must move, as a share and in seconds, before it is stored."""

    share: float
    seconds: float

    def settle(self, old: float | None, new: float) -> float:
        """Return ``new``, rounded, if it differs from ``old`` by more than both limits.

        Otherwise return ``old``, so that noise does not change the timings file.
        """
        if old is not None and abs(new - old) <= max(self.share * old, self.seconds):
            return old
        return rounded(new)


_TESTS = Threshold(share=0.15, seconds=0.02)
# Fixtures are noisier: they have no history to take a median of.
_OVERHEADS = Threshold(share=0.25, seconds=0.05)
_STARTUP = Threshold(share=0.25, seconds=1.0)


def refresh(
    table: TimingTable,
    groups: Sequence[Sequence[Shard]],
    recent: Mapping[str, Sequence[float]],
    run_date: str,
    warn: Warn,
) -> TimingTable:
    """Return the table updated from complete groups of one config, which started on ``run_date``.

    Every group updates times. Only a *full* group, which is not partial and ran under the table's
    filters, shows which tests exist, so only full groups add and drop entries. Applying the same
    groups twice changes nothing.
    """
    filters = _filters_to_keep(table, groups)
    full = [each for each in groups if _is_full(_group(each), filters)]
    for group in map(_group, groups):
        if group.selection.filters != filters:
            warn(_other_filters(group, filters))
    everything = Samples(chain.from_iterable(groups))
    from_full = everything if len(full) == len(groups) else Samples(chain.from_iterable(full))
    selections = {_group(each).selection for each in full}
    # Lower skipped tests' times at most once a day, so that merging twice changes nothing.
    fade_skips = bool(table.updated) and run_date > table.updated
    is_rerun = any(each.header.origin.attempt > 1 for each in chain.from_iterable(groups))
    jumps = Jumps(table.unconfirmed, is_rerun=is_rerun)
    test_times = _TestTimes(recent, jumps, fade_skips)

    files = {}
    for file in table.files.keys() | from_full.files.keys():
        old, samples = table.files.get(file), everything.files.get(file)
        counted = from_full.files.get(file)
        if samples is None:
            # No shard saw the file. Keep it, unless a full run should have seen it.
            if old is not None and not any(each.covers(file) for each in selections):
                files[file] = old
        elif counted is not None and counted.statuses & {"collected", "skipped"}:
            files[file] = _record(file, old, samples, counted, test_times)
        elif old is not None:
            files[file] = _retime(file, old, samples, test_times)
    if not full:
        return replace(table, files=files, unconfirmed={**table.unconfirmed, **jumps.unconfirmed})
    believed = partial(jumps.believed, had_passed=any(f.passed for f in table.files.values()))
    startup = median(from_full.startups or [0.0])
    if _STARTUP.settle(table.startup_seconds, startup) != table.startup_seconds:  # Else no jump.
        startup = believed("start-up", table.startup_seconds, startup)
    sessions = from_full.sessions or from_full.doubtful_sessions or [0.0]
    if from_full.doubtful_sessions and not from_full.sessions and table.session_seconds:
        sessions = [table.session_seconds]
    session = believed("session", table.session_seconds, median(sessions))
    workers = [worker for receipt in chain.from_iterable(full) for worker in receipt.workers]
    return replace(
        table,
        files=files,
        filters=filters,
        startup_seconds=_STARTUP.settle(table.startup_seconds, startup),
        device=table.device if table.device in from_full.devices - {""} else max(from_full.devices),
        workers=min(max(median_low(from_full.workers), 1), MAX_WORKERS),
        session_seconds=_OVERHEADS.settle(table.session_seconds, session),
        unconfirmed=jumps.of_files(files.keys() - everything.files.keys()) | jumps.unconfirmed,
        preload=_modules_to_preload(table.preload, workers),
    )


def _group(receipts: Sequence[Shard]) -> Group:
    return receipts[0].header.group


def _is_full(group: Group, filters: Filters) -> bool:
    return not group.partial and group.selection.filters == filters


def _filters_to_keep(table: TimingTable, groups: Sequence[Sequence[Shard]]) -> Filters:
    """Return the filters that the new table is recorded under.

    A full run with no filters wins. Otherwise a table keeps its filters, and an empty table takes
    those of the largest run.
    """
    if any(_is_full(_group(each), Filters()) for each in groups):
        return Filters()
    if table.files:
        return table.filters

    def rank(receipts: Sequence[Shard]) -> tuple[bool, int, str]:
        group = _group(receipts)
        return not group.partial, sum(len(each.attempts) for each in receipts), group.describe()

    return _group(max(groups, key=rank)).selection.filters


def _other_filters(group: Group, filters: Filters) -> str:
    return (
        f"the timings of config {group.config!r} were recorded under "
        f"{filters.describe() or 'no filters'}, so the run under "
        f"{group.selection.filters.describe() or 'no filters'} only updated tests that "
        "already have a time. Give that run a config of its own with --gpushard-config=NAME."
    )


@dataclass
class FileSamples:
    """Holds what some receipts measured about one file."""

    statuses: set[FileStatus] = field(default_factory=set)
    seen: set[str] = field(default_factory=set)
    alone: set[str] = field(default_factory=set)
    uncut: set[str] = field(default_factory=set)
    groups: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Only the groups that span files."""
    digest: str = ""
    setups: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By scope, one sample for each process that entered it."""
    doubtful_setups: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Those of a process in which a fixture may have broken off. They only fill gaps."""
    completed: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """The seconds, without shared fixtures, of the tests that neither failed nor were skipped."""
    failed: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    skipped: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    passes: set[str] = field(default_factory=set)
    skips: set[str] = field(default_factory=set)
    """The names of the tests by their final outcome, even after a retry."""

    @property
    def is_whole(self) -> bool:
        """Return whether every shard with a part of the file could collect its tests."""
        return self.statuses - {"foreign"} == {"collected"}


class Samples:
    """Gathers the measurements in some receipts, leaving out retries and impossible values."""

    def __init__(self, receipts: Iterable[Shard]) -> None:
        self.files: dict[str, FileSamples] = defaultdict(FileSamples)
        self.sessions: list[float] = []
        self.doubtful_sessions: list[float] = []
        self.workers: list[int] = []
        self.startups: list[float] = []
        self.devices: set[str] = set()
        for receipt in receipts:
            self.workers.append(receipt.header.workers)
            self.devices.add(receipt.header.device)
            if receipt.plan:
                imports = sum(record.import_seconds for record in receipt.files)
                self.startups += filter(is_possible, [receipt.plan.startup_seconds + imports])
            for record in receipt.files:
                self._add_file(record, receipt.sources.get(record.path, ""))
            self._add_attempts(filter(_is_usable, receipt.attempts))
            for _, attempts in receipt.counted:  # Each run numbers its workers anew.
                self._add_fixtures(attempts)
            for attempt in receipt.attempts:
                if attempt.final and (attempt.passed or attempt.outcome == "skipped"):
                    file, name = split_key(attempt.key)
                    samples = self.files[file]
                    (samples.passes if attempt.passed else samples.skips).add(name)
        files_of = Counter(group for samples in self.files.values() for group in samples.groups)
        for samples in self.files.values():
            samples.groups = {g: names for g, names in samples.groups.items() if files_of[g] > 1}

    def _add_file(self, record: FileRecord, digest: str) -> None:
        samples = self.files[record.path]
        samples.statuses.add(record.status)
        samples.seen.update(record.owned, record.others)
        samples.alone.update(record.alone)
        samples.uncut.update(record.uncut)
        samples.digest = samples.digest or digest
        for group, names in record.groups.items():
            samples.groups[group].update(names)

    def _add_attempts(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            file, name = split_key(attempt.key)
            samples = self.files[file]
            if attempt.outcome == "skipped":
                kind = samples.skipped
            elif attempt.failed:
                kind = samples.failed
            else:
                kind = samples.completed
            kind[name].append(max(attempt.own_seconds, 0.0))

    def _add_fixtures(self, attempts: Sequence[Attempt]) -> None:
        # One test pays a fixture's set-up and another its teardown, so sum them by process.
        sums: dict[tuple[str, str, str], float] = defaultdict(float)
        broken = set()
        for attempt in attempts:
            if not attempt.shared:
                continue
            file, name = split_key(attempt.key)
            owners = {"session": ("", ""), "class": (file, class_of(name))}
            for scope, seconds in attempt.shared.items():
                place = (attempt.worker, *owners.get(scope, (file, "")))
                if is_usable := _is_usable(attempt):
                    sums[place] += seconds
                if not is_usable or attempt.outcome == "error":
                    broken.add(place)
        # A fixture that skips its tests breaks off too, and then none of them completes.
        ran = (each for each in attempts if not each.failed and each.outcome != "skipped")
        completed = {(each.worker, split_key(each.key)[0]) for each in ran}
        for (worker, file, scope), seconds in sums.items():
            if not is_possible(seconds):
                continue
            is_whole = (worker, file, scope) not in broken
            if not file:
                (self.sessions if is_whole else self.doubtful_sessions).append(seconds)
            elif is_whole and (worker, file) in completed:
                self.files[file].setups[scope].append(seconds)
            else:
                self.files[file].doubtful_setups[scope].append(seconds)


def _is_usable(attempt: Attempt) -> bool:
    """Return whether an attempt was the test's first, was not retried, and has possible times."""
    is_retried = not attempt.final and (attempt.failed or not attempt.repeat)
    if attempt.number > 1 or is_retried or not is_possible(attempt.elapsed):
        return False
    if not attempt.shared:
        return True
    return (
        all(map(is_possible, attempt.shared.values())) and attempt.own_seconds >= -_ROUNDING_SLACK
    )


@dataclass(frozen=True)
class _TestTimes:
    """Chooses the time to store for each test, from its recent passes or this run's samples."""

    recent: Mapping[str, Sequence[float]]
    jumps: Jumps
    fade_skips: bool

    def seconds(
        self, file: str, name: str, known: FileTimings, samples: FileSamples
    ) -> float | None:
        """Return the seconds to store for a test, or None if nothing is known about it."""
        key, old = join_key(file, name), known.tests.get(name)
        passes = [each for each in self.recent.get(key, ()) if is_possible(each)]
        if old is not None and len(passes) < _PASSES_THAT_OUTVOTE_A_FREAK:
            if measured := samples.completed.get(name):
                had_passed = name in known.passed
                new = self.jumps.believed(key, old, median(measured), had_passed=had_passed)
                return _TESTS.settle(old, new)
            if passes:
                return old
        if usual := passes or samples.completed.get(name):
            return _TESTS.settle(old, median(usual))
        unusual = samples.failed.get(name) or samples.skipped.get(name)
        if not unusual:
            return old
        if old is None:
            return rounded(median(unusual))
        if self.fade_skips and name not in samples.failed:
            # A skip may be temporary, so lower the stored time by at most half.
            return _TESTS.settle(old, max(median(unusual), old / 2))
        return old


def _record(
    file: str,
    old: FileTimings | None,
    samples: FileSamples,
    from_full: FileSamples,
    test_times: _TestTimes,
) -> FileTimings:
    """Return the timings of a file that a full group collected, with tests added and dropped."""
    known = old or FileTimings()
    kept = known.tests.keys() & samples.seen if samples.is_whole else known.tests.keys()
    tests = {
        name: seconds
        for name in kept | from_full.seen
        if (seconds := test_times.seconds(file, name, known, samples)) is not None
    }
    return FileTimings(
        tests=tests,
        setups=_setups(file, old, tests, from_full, test_times.jumps),
        totals={} if "collected" in from_full.statuses else known.totals,
        alone=frozenset(from_full.alone | ((known.alone - from_full.seen) & tests.keys())),
        uncut=frozenset(from_full.uncut) | (frozenset() if samples.is_whole else known.uncut),
        groups={group: tuple(sorted(names)) for group, names in from_full.groups.items()},
        digest=from_full.digest if samples.is_whole else known.digest,
        passed=_passed(known, samples).intersection(tests),
        moved_from=known.moved_from,
    )


def _passed(old: FileTimings, samples: FileSamples) -> frozenset[str]:
    """Return the tests that have passed and not skipped since. A failure changes nothing."""
    if "skipped" in samples.statuses:
        return frozenset()
    return (old.passed | samples.passes) - samples.skips


def _retime(
    file: str, old: FileTimings, samples: FileSamples, test_times: _TestTimes
) -> FileTimings:
    """Return a file's timings with new times but the same tests, as no full group collected it."""
    tests = dict(old.tests)
    for name in tests.keys() & samples.seen:
        if (seconds := test_times.seconds(file, name, old, samples)) is not None:
            tests[name] = seconds
    # A partial run may not use all fixtures, so its set-up times only fill gaps.
    measured = _setups(file, old, tests, samples, test_times.jumps)
    setups = {**measured, **old.setups} if tests else old.setups
    return replace(
        old, tests=tests, setups=setups, passed=_passed(old, samples).intersection(tests)
    )


def _setups(
    file: str,
    old: FileTimings | None,
    tests: Mapping[str, float],
    samples: FileSamples,
    jumps: Jumps,
) -> dict[str, float]:
    """Return the set-up time of each scope, keeping the old one where no set-up ran in full."""
    known = old.setups if old else {}
    entered = {"", *map(class_of, samples.completed)} if samples.completed else set()
    timed = {"", *map(class_of, old.passed)} if old and old.passed else set()
    setups = {}
    for scope in {"", *map(class_of, tests)}:
        whole, doubtful = samples.setups.get(scope), samples.doubtful_setups.get(scope)
        measured = whole or doubtful
        # If a test completed and no fixture took any time, the scope's fixtures are gone.
        is_reliable = scope in entered and (whole or not doubtful)
        if is_reliable or (measured and scope not in known):
            before = known.get(scope, 0.0) if old else None
            name = _FIXTURES_OF + join_key(file, scope)
            seconds = median(measured or [0.0])
            seconds = jumps.believed(name, before or 0.0, seconds, had_passed=scope in timed)
            setups[scope] = _OVERHEADS.settle(before, seconds)
        elif scope in known:
            setups[scope] = known[scope]
    return {scope: seconds for scope, seconds in setups.items() if seconds}


def _modules_to_preload(old: tuple[str, ...], workers: Sequence[WorkerRecord]) -> tuple[str, ...]:
    """Return the libraries that suited the workers, or ``old`` if that says the same."""
    used = {name for worker in workers for name in worker.libraries}
    if not workers or used == set(old):
        return old
    return tuple(sorted(used))
