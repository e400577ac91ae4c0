"""Number the units of work, and choose those that a shard claims next."""

import json
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from pytest_gpushard.support.files import MAX_BYTES
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.work import PARALLEL, Manifest, Needs, Phase, Round, SetupSeconds, Unit

CLAIMS = 8
"""A claim is this part of the time that the run has left. Nobody can take claimed tests away, so
they must end in time even on a slow runner, or when the timings are far too low."""
_LEAST_SECONDS = 0.001
_SKIP_SECONDS = 0.01
_LONG_SHARE = 0.02
"""A unit is long if it takes this much of one worker's time."""


class Share(NamedTuple):
    """The units of one round that the plan gives to one shard. They follow the previous share's."""

    shard: int
    phase: Phase
    workers: int
    stop: int
    needs: Needs = Needs()

    @property
    def round(self) -> Round:
        """Return the round of its units."""
        return Round(self.phase, self.needs)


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
            # An older layout has no needs, and a third field in each phase.
            shares = [
                Share(shard, Phase(*phase[:2]), workers, stop, *(Needs(*each) for each in needs))
                for shard, phase, workers, stop, *needs in shares
            ]
            return Layout._make([*fields, shares])
        except (zlib.error, TypeError) as error:
            raise ValueError(error) from None


def lay_out(
    manifest: Manifest, units: Mapping[Phase, Sequence[Unit]], setup: SetupSeconds, workers: int
) -> Layout:
    """Return the layout, with each share in the order in which its units should run."""
    planned: defaultdict[tuple[int, Phase, Needs], list[Unit]] = defaultdict(list)
    for phase in units:
        for unit in units[phase]:
            planned[manifest.owners[unit.tests[0]], phase, unit.needs].append(unit)
    tests: list[list[int]] = []
    seconds: list[float] = []
    scope_stops, shares = [], []
    for (shard, phase, needs), own in sorted(planned.items()):
        # Whether a later phase has room for two tests depends on the machine, so count on one.
        at_once = min(workers, needs.sharers or workers) if phase == PARALLEL else 1
        if not manifest.keeps_order:
            own = _longest_first(own, at_once)
        for scope, stretch in groupby(own, lambda unit: unit.scope):
            extra = setup(scope)
            for unit in stretch:
                tests.append(list(unit.tests))
                seconds.append(round(max(unit.seconds + extra, _LEAST_SECONDS), 3))
                extra = 0.0
            scope_stops.append(len(tests))
        shares.append(Share(shard, phase, at_once, len(tests), needs))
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


class Open(NamedTuple):
    """A range of units that nobody holds."""

    start: int
    stop: int
    is_returned: bool = False
    """A shard claimed these units, and then left or died."""


class Chooser:
    """Chooses for one shard. ``setup`` gives the seconds to set up the fixtures of a unit."""

    def __init__(
        self, layout: Layout, shard: int, num_shards: int, setup: Callable[[int], float]
    ) -> None:
        self._layout, self._shard, self._num_shards, self._setup = layout, shard, num_shards, setup
        self._sums = list(accumulate(layout.seconds, initial=0.0))
        self._share_stops = [share.stop for share in layout.shares]

    def share_of(self, unit: int) -> Share:
        """Return the share that holds a unit."""
        return self._layout.shares[bisect_right(self._share_stops, unit)]

    def choose(
        self,
        ranges: Iterable[Open],
        phase: Phase | None,
        needs: Needs | None = None,
        *,
        skip: int = 0,
    ) -> range:
        """Return the start of one of the ranges, or nothing. ``None`` stands for any.

        Returned units come first, then the shard's own, then those of whoever has most left. A
        shard with more left than that takes nothing, and so moves on to its own next phase.
        ``skip`` passes over that many ranges, and starts again after the last.
        """
        parts = list(self._by_share(ranges))
        left: defaultdict[int, float] = defaultdict(float)
        for part, share in parts:
            left[share.shard] += (self._sums[part.stop] - self._sums[part.start]) / share.workers
        own_left = left[self._shard]
        offers = [
            (not part.is_returned, share.shard != self._shard, -left[share.shard], part)
            for part, share in parts
            if phase in (None, share.phase)
            and needs in (None, share.needs)
            and (part.is_returned or share.shard == self._shard or left[share.shard] > own_left)
        ]
        if not offers:
            return range(0)
        part = sorted(offers)[skip % len(offers)][-1]
        seconds = sum(left.values()) / self._num_shards / CLAIMS
        return range(part.start, self._end_of_claim(part, seconds))

    def _by_share(self, ranges: Iterable[Open]) -> Iterator[tuple[Open, Share]]:
        """Yield each range up to the end of its share. The rest is offered once that is claimed."""
        for each in ranges:
            share = self.share_of(each.start)
            yield each._replace(stop=min(each.stop, share.stop)), share

    def _end_of_claim(self, part: Open, seconds: float) -> int:
        """Return where about this many seconds end. Cut a file only if its fixtures are cheap."""
        sums, stops = self._sums, self._layout.scope_stops
        start, stop = part.start, part.stop
        end = max(bisect_right(sums, sums[start] + seconds, start, stop + 1) - 1, start + 1)
        if end == stop:
            return stop
        scope = bisect_right(stops, end)
        if scope and stops[scope - 1] > start:
            return stops[scope - 1]
        setup, stop = self._setup(start), min(stop, stops[scope])
        end = bisect_left(sums, sums[start] + setup, end, stop)
        return stop if sums[stop] - sums[end] <= setup else end
