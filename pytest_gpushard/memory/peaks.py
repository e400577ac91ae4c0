"""Keep the tests' peaks and the workers' footprints from run to run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.memory import FOOTPRINTS, MIB, PEAKS, Footprint, Mib, Peak
from pytest_gpushard.merge_api import Artifact, Kept, MergeFeature, Refreshed, Results
from pytest_gpushard.model import Attempt, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.text import plural
from pytest_gpushard.work import CONTEXT_BYTES, GpuMemory

VERSION = 1
_FIX = "Delete it, and the next merge records it again."
_LEAST_STEP_MIB = 64
_SLACK = 1.25
"""A recorded figure stays until it is too low, or this many times too high."""


class Recorded(NamedTuple):
    """The memory that one config takes, in MiB. 0 is unknown."""

    files: Mapping[str, Mapping[str, Mib]] = {}
    """By file and name, each test's peak."""
    context: Mib = 0
    """A usual worker's GPU memory outside the allocators."""
    host: Mib = 0
    """A usual worker's host memory."""
    most_host: Mib = 0
    """The largest worker's."""

    def on_the_gpu(self) -> GpuMemory:
        """Return what the scheduler must know."""
        peaks = {
            join_key(file, name): mib * MIB
            for file, tests in self.files.items()
            for name, mib in tests.items()
        }
        return GpuMemory(peaks, self.context * MIB or CONTEXT_BYTES)


class _Document(NamedTuple):
    configs: Mapping[str, Recorded]


class MemoryList(Artifact):
    """Holds what every config takes."""

    name, title = "memory", "list of memory peaks"

    def takes(self, results: Results) -> bool:
        # The other modes run a test several times over, or in other ways that change its peak.
        return results.group.mode_rules.gives_timings and any(map(PEAKS.of, results.finals))

    def refresh(
        self, old: Kept | None, groups: Sequence[Results], tables: Mapping[str, TimingTable]
    ) -> Refreshed:
        configs, changed = _parse(old), {each.group.config for each in groups}
        for results in groups:
            config = results.group.config
            configs[config] = _refreshed(configs.get(config, Recorded()), results)
        for config in changed & tables.keys():
            configs[config] = _pruned(configs[config], tables[config])
        tests = sum(len(own) for config in changed for own in configs[config].files.values())
        return Refreshed.of(_Document(configs), VERSION, f"the peaks of {plural(tests, 'test')}")


class MemoryReport(MergeFeature):
    """Keeps the list."""

    artifact = MemoryList()


def load_recorded(settings: Settings) -> Recorded:
    """Return what is recorded of this config, which may be nothing."""
    return _parse(MemoryList().load(settings)).get(settings.config, Recorded())


def _parse(kept: Kept | None) -> dict[str, Recorded]:
    return dict(kept.read(_Document, VERSION, _FIX).configs) if kept else {}


def _refreshed(old: Recorded, results: Results) -> Recorded:
    """Record a run. It may have chosen some tests, as with -k, so the others keep their peaks."""
    files = defaultdict(dict, {file: dict(tests) for file, tests in old.files.items()})
    for attempt in results.finals:
        if not attempt.passed:  # It may have ended before its peak.
            continue
        file, name = split_key(attempt.key)
        if peaks := PEAKS.of(attempt):
            files[file][name] = _next_peak(files[file].get(name, 0), max(peaks))
        else:
            files[file].pop(name, None)
    new = old._replace(files={file: tests for file, tests in files.items() if tests})
    workers = [each for own in results.attempts_by_shard.values() for each in _by_worker(own)]
    # A few chosen tests do not show how far a worker grows.
    if not workers or (old.host and not results.gives_timings):
        return new
    hosts = [each.host_mib for each in workers]
    contexts = [each.context_mib for each in workers if each.context_mib] or [old.context]
    return new._replace(
        context=settled(old.context, median_low(contexts)),
        host=settled(old.host, median_low(hosts)),
        most_host=settled(old.most_host, max(hosts)),
    )


def _by_worker(attempts: Iterable[Attempt]) -> Iterable[Footprint]:
    """Return the last footprint of each of a shard's workers."""
    return {each.worker: last for each in attempts for last in FOOTPRINTS.of(each)}.values()


def _next_peak(old: int, peak: Peak) -> int:
    if peak.at_most and 0 < old <= peak.mib:  # The bound agrees with what is known.
        return old
    return settled(old, peak.mib)


def settled(old: int, mib: int) -> int:
    """Return the figure to keep: the old one while it is close, or else the new one rounded up."""
    step = max(1 << max(mib.bit_length() - 5, 0), _LEAST_STEP_MIB)
    rounded = -(-mib // step) * step
    return old if rounded <= old <= rounded * _SLACK else rounded


def _pruned(recorded: Recorded, table: TimingTable) -> Recorded:
    """Forget the tests that the timings have forgotten."""
    if not table.files:
        return recorded
    files = {}
    for file in recorded.files.keys() & table.files.keys():
        timed, tests = table.files[file], recorded.files[file]
        if not timed.totals:  # Tests that are known only as a sum have no names there.
            tests = {name: mib for name, mib in tests.items() if name in timed.tests}
        if tests:
            files[file] = tests
    return recorded._replace(files=files)
