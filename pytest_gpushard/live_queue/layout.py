"""Number the units of work, so that each shard's part of a phase is one range of numbers."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from pytest_gpushard.model import PARALLEL, Manifest, Phase, SetupSeconds, Unit
from pytest_gpushard.support.files import MAX_BYTES
from pytest_gpushard.support.gc_pause import collector_paused

CLAIMS = 8
"""A claim is this part of the time that the run has left. Nobody can take claimed tests away, so
they must end in time even on a slow runner, or when the timings are far too low."""
_LEAST_SECONDS = 0.001
_SKIP_SECONDS = 0.01
_LONG_SHARE = 0.02
"""A unit is long if it takes this much of one worker's time."""


class Share(NamedTuple):
    """The units of one phase that the plan gives to one shard. They follow the previous share's."""

    shard: int
    phase: Phase
    workers: int
    stop: int


class Layout(NamedTuple):
    """What all shards of a queue agree on. A test is a place in ``keys``."""

    keys: Sequence[str]
    values: Mapping[str, Sequence[str]]
    """By test, the digests of the parameter values that its id does not show."""
    units: Sequence[Sequence[int]]
    seconds: Sequence[float]
    """For each unit. The first of a scope includes the set-up of its fixtures."""
    scope_stops: Sequence[int]
    """Where each stretch of units that share their fixtures ends."""
    shares: Sequence[Share]

    def pack(self) -> bytes:
        """Return the layout as the server keeps it."""
        return zlib.compress(json.dumps(self).encode(), 1)

    @staticmethod
    @collector_paused()
    def unpack(data: bytes) -> "Layout":
        """Return the layout that ``pack`` wrote, or raise ``ValueError``.

        Only zlib's checksum guards it, since checking each field would take most of the time.
        """
        try:
            *fields, shares = json.loads(zlib.decompressobj().decompress(data, MAX_BYTES))
            shares = [Share(shard, Phase(*phase), *rest) for shard, phase, *rest in shares]
            return Layout._make([*fields, shares])
        except (zlib.error, TypeError) as error:
            raise ValueError(error) from None


def lay_out(
    manifest: Manifest, units: Mapping[Phase, Sequence[Unit]], setup: SetupSeconds, workers: int
) -> Layout:
    """Return the layout, with each share in the order in which its units should run."""
    planned: defaultdict[tuple[int, Phase], list[Unit]] = defaultdict(list)
    for phase in units:
        for unit in units[phase]:
            planned[manifest.owners[unit.tests[0]], phase].append(unit)
    tests: list[list[int]] = []
    seconds: list[float] = []
    scope_stops, shares = [], []
    for (shard, phase), own in sorted(planned.items()):
        at_once = workers if phase == PARALLEL else 1
        if not manifest.keeps_order:
            own = _longest_first(own, at_once)
        for scope, stretch in groupby(own, lambda unit: unit.scope):
            extra = setup(scope)
            for unit in stretch:
                tests.append(list(unit.tests))
                seconds.append(round(max(unit.seconds + extra, _LEAST_SECONDS), 3))
                extra = 0.0
            scope_stops.append(len(tests))
        shares.append(Share(shard, phase, at_once, len(tests)))
    values = {str(test): digests for test, digests in manifest.values.items()}
    return Layout(manifest.keys, values, tests, seconds, scope_stops, shares)


def _longest_first(units: Sequence[Unit], workers: int) -> list[Unit]:
    """Order units file by file, so that short ones are left for the end, where they fill gaps.

    Files that took next to no time come first. Their tests were probably skipped, and may now take
    any time. If they do not, running them early costs nothing.
    """
    share = sum(unit.seconds for unit in units) / workers
    by_scope: defaultdict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        by_scope[unit.scope].append(unit)
    longest = {scope: max(unit.seconds for unit in own) for scope, own in by_scope.items()}
    for own in by_scope.values():
        # As without a queue, one worker keeps a file's order. So does a file that fits a claim.
        if workers > 1 and sum(unit.seconds for unit in own) > share / CLAIMS:
            bar = max(_LONG_SHARE * share, 2 * min(unit.seconds for unit in own))
            own.sort(key=lambda unit: -unit.seconds if unit.seconds > bar else 0.0)
    scopes = sorted(by_scope, key=lambda each: (longest[each] > _SKIP_SECONDS, -longest[each]))
    return [unit for scope in scopes for unit in by_scope[scope]]
