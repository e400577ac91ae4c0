"""List the tests to share out, each with its recorded or estimated time."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_gpushard.keys import Globs, class_of, function_of, join_key
from pytest_gpushard.model import FileTimings, TimingTable, is_possible
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.timings.estimates import (
    NO_TIMINGS,
    UNKNOWN_MICROS,
    Estimator,
    micros_by_name,
    to_micros,
)
from pytest_gpushard.work import CollectedTest

NO_GLOBS = Globs()


class Entry(NamedTuple):
    """Holds the time of the tests with one name, or the recorded total of one scope."""

    name: str
    micros: int
    alone: bool
    repeats: int = 1
    timed: bool = True


class FileInventory(NamedTuple):
    """Holds one file's tests, the cost of its fixtures, and what must not be cut."""

    path: str
    tests: Sequence[Entry]
    totals: Sequence[Entry]
    setups: Mapping[str, int]
    uncut: frozenset[str]


class Inventory(NamedTuple):
    """Holds all that a plan is made from. Code outside the planner should read only ``timed``."""

    files: Sequence[FileInventory]
    timed: bool
    """Whether any test has a recorded time."""
    workers: int = 1
    session_micros: int = 0
    startup_micros: int = 0
    """Start-up only adds to the expected times, so the fingerprint leaves it out."""

    def without(self, names: Mapping[str, Container[str]]) -> "Inventory":
        """Return the inventory without some tests, which are given by file."""
        files = (
            file._replace(tests=[x for x in file.tests if x.name not in names.get(file.path, ())])
            for file in self.files
        )
        return self._replace(files=[file for file in files if file.tests or file.totals])

    def fingerprint(self) -> str:
        """Return a hash of everything that decides a plan.

        The parameters of a test with no recorded time are left out, as they may differ between
        processes.
        """
        digest = hashlib.sha256(
            json.dumps([self.timed, self.workers, self.session_micros]).encode()
        )
        for file in self.files:
            tests = [t if t.timed else t._replace(name=function_of(t.name)) for t in file.tests]
            shared = [sorted(file.setups.items()), sorted(file.uncut)]
            facts = [file.path, tests, file.totals, shared]
            digest.update(json.dumps(facts, check_circular=False).encode())
        return digest.hexdigest()


@collector_paused()
def inventory_from_timings(
    table: TimingTable, keep: Callable[[str], bool], alone: Globs = NO_GLOBS
) -> Inventory:
    """Return the recorded files that ``keep`` accepts, for a plan made before collection."""
    kept = _with_groups_at_leaders({path: table.files[path] for path in table.files if keep(path)})
    files = [_recorded_file(path, kept[path], alone) for path in sorted(kept)]
    timed = any(file.tests or file.totals for file in files)
    return _with_overheads(files, timed, table)


@collector_paused()
def inventory_from_tests(tests: Iterable[CollectedTest], table: TimingTable) -> Inventory:
    """Return an inventory of exactly these tests, with recorded or estimated times.

    The order of ``tests`` does not affect the result.
    """
    by_file = defaultdict(list)
    for test in tests:
        by_file[test.file].append(test)
    estimator = Estimator(table)
    files = [
        _collected_file(path, by_file[path], table.files.get(path, NO_TIMINGS), estimator)
        for path in sorted(by_file)
    ]
    if any(_has_recorded_time(file, table, estimator) for file in files):
        return _with_overheads(files, True, table)
    return Inventory([_counted_only(file) for file in files], timed=False)


def _with_overheads(files: Sequence[FileInventory], timed: bool, table: TimingTable) -> Inventory:
    imports = (table.files.get(file.path, NO_TIMINGS).import_seconds for file in files)
    startup = sum(map(to_micros, (table.startup_seconds, *imports)))
    return Inventory(files, timed, max(table.workers, 1), to_micros(table.session_seconds), startup)


def _with_groups_at_leaders(files: dict[str, FileTimings]) -> dict[str, FileTimings]:
    """Move each group's time to its first test, whose shard runs the whole group."""
    members: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for path, file in files.items():
        for group, names in file.groups.items():
            members[group] += ((path, name) for name in names if name in file.tests)
    times = {path: dict(file.tests) for path, file in files.items() if file.groups}
    for tests in sorted(filter(None, map(sorted, members.values())), reverse=True):
        (leader_file, leader), *followers = dict.fromkeys(tests)
        for path, name in followers:
            times[leader_file][leader] += times[path][name]
            times[path][name] = 0.0
    return files | {path: replace(files[path], tests=times[path]) for path in times}


def _recorded_file(path: str, timings: FileTimings, alone: Globs) -> FileInventory:
    def entries(times: Mapping[str, float]) -> list[Entry]:
        lone = timings.alone
        if alone:
            lone |= {name for name in times if alone.covers(join_key(path, name))}
        return [Entry(name, micros, name in lone) for name, micros in micros_by_name(times)]

    return _file(path, entries(timings.tests), entries(timings.totals), timings, timings.uncut)


def _collected_file(
    path: str, tests: Sequence[CollectedTest], timings: FileTimings, estimator: Estimator
) -> FileInventory:
    repeats = Counter(test.name for test in tests)
    alone = {test.name for test in tests if test.alone}
    entries = []
    untimed = []
    for name in sorted(repeats):
        seconds = estimator.recorded(path, name)
        if seconds is None:
            untimed.append(name)
        else:
            entries.append(Entry(name, to_micros(seconds), name in alone, repeats[name]))
    # Parameters only break ties here, so ids that differ between processes move no other function.
    untimed.sort(key=lambda name: (function_of(name), repeats[name], name in alone))
    micros = _estimates(path, {name: repeats[name] for name in untimed}, timings, estimator)
    entries += [Entry(name, micros[name], name in alone, repeats[name], False) for name in untimed]
    uncut = timings.uncut | {function_of(test.name) for test in tests if test.uncut}
    return _file(path, entries, (), timings, uncut)


def _estimates(
    path: str, repeats: Mapping[str, int], timings: FileTimings, estimator: Estimator
) -> dict[str, int]:
    """Estimate each test as its function's mean, else a share of a total, else its file's mean."""
    estimates = {}
    sharing = defaultdict(list)
    for name in repeats:
        if (micros := estimator.function_micros(path, name)) is not None:
            estimates[name] = micros
        elif (scope := _totalled_scope(name, timings)) is not None:
            sharing[scope].append(name)
        else:
            estimates[name] = estimator.file_micros(path)
    for scope, names in sharing.items():
        share = to_micros(timings.totals[scope]) // sum(repeats[name] for name in names)
        estimates.update(dict.fromkeys(names, share))
    return estimates


def _totalled_scope(name: str, timings: FileTimings) -> str | None:
    """Return the innermost scope around a test that has a recorded total, or None."""
    while timings.totals and name:
        name = class_of(name)
        if name in timings.totals and is_possible(timings.totals[name]):
            return name
    return None


def _has_recorded_time(file: FileInventory, table: TimingTable, estimator: Estimator) -> bool:
    timings = table.files.get(file.path)
    return timings is not None and any(
        test.timed
        or estimator.function_micros(file.path, test.name) is not None
        or _totalled_scope(test.name, timings) is not None
        for test in file.tests
    )


def _counted_only(file: FileInventory) -> FileInventory:
    """Give every test the same time and drop the overheads, to balance by number of tests."""
    tests = [test._replace(micros=UNKNOWN_MICROS) for test in file.tests]
    return _file(file.path, tests, (), NO_TIMINGS, file.uncut)


def _file(
    path: str,
    tests: Sequence[Entry],
    totals: Sequence[Entry],
    timings: FileTimings,
    uncut: frozenset[str],
) -> FileInventory:
    setups = {scope: to_micros(seconds) for scope, seconds in timings.setups.items()}
    return FileInventory(path, tests, totals, setups, uncut)
