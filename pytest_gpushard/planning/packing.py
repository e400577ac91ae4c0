"""Share files out among shards, cutting only those that balance needs."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_gpushard.planning.work import Work, halve, join, pull_out

TOLERANCE = 100
"""No file is cut to gain less than one part in this many."""
LONG_UNIT_FRACTIONS = (2, 4, 16, 64)
"""When whole files leave no gap for a long unit, units over these fractions of a shard go first."""


@dataclass(slots=True)
class Load:
    """Work added up. Its cost is the serial part, plus the parallel part or the longest test."""

    serial: int = 0
    parallel: int = 0
    span: int = 0

    @property
    def cost(self) -> int:
        return self.serial + max(self.parallel, self.span)

    def cost_with(self, work: Work) -> int:
        return self.serial + work.serial + max(self.parallel + work.parallel, self.span, work.span)

    def add(self, work: Work) -> None:
        self.serial += work.serial
        self.parallel += work.parallel
        self.span = max(self.span, work.span)


@dataclass(slots=True)
class Shard:
    pieces: dict[str, Work] = field(default_factory=dict)
    load: Load = field(default_factory=Load)

    @property
    def units(self) -> int:
        return sum(piece.units for piece in self.pieces.values())

    def add(self, file: str, piece: Work) -> None:
        if held := self.pieces.get(file):
            piece = join(held, piece)
            self.load.serial -= held.serial
            self.load.parallel -= held.parallel
        self.pieces[file] = piece
        self.load.add(piece)

    def remove(self, file: str) -> Work:
        piece = self.pieces.pop(file)
        self.load = Load()
        for each in self.pieces.values():
            self.load.add(each)
        return piece


def pack_by_time(files: Mapping[str, Work], num_shards: int) -> list[Shard]:
    """Search for the lowest limit on a shard's cost under which everything fits."""
    best = _pack_whole(files, num_shards)
    mean = -(-sum(work.ticks for work in files.values()) // num_shards)
    too_low = max([mean, *(work.largest for work in files.values())])
    limit = too_low + too_low // TOLERANCE
    while limit < _slowest(best):
        if shards := _pack_under(files, [limit] * num_shards):
            best = shards
        else:
            too_low = limit
        if _slowest(best) - too_low <= too_low // TOLERANCE + 1:
            break
        limit = (too_low + _slowest(best)) // 2
    _fill_empty(best)
    return best


def pack_by_count(files: Mapping[str, Work], num_shards: int, ticks_per_test: int) -> list[Shard]:
    """Shards that differ by at most one test, unless uncuttable units forbid it."""
    size, extra = divmod(sum(work.tests for work in files.values()), num_shards)
    limits = [(size + (index < extra)) * ticks_per_test for index in range(num_shards)]
    if shards := _pack_under(files, limits, exact=True):
        _fill_empty(shards)
        return shards
    return pack_by_time(files, num_shards)


def _slowest(shards: Sequence[Shard]) -> int:
    return max(shard.load.cost for shard in shards)


def _pack_whole(files: Mapping[str, Work], num_shards: int) -> list[Shard]:
    """Longest file first, each on the shard with the least work."""
    shards = [Shard() for _ in range(num_shards)]
    lightest = [(0, index) for index in range(num_shards)]
    for file, work in sorted(files.items(), key=lambda item: -item[1].cost):
        ticks, index = lightest[0]
        shards[index].add(file, work)
        heapq.heapreplace(lightest, (ticks + work.ticks, index))
    return shards


def _pack_under(
    files: Mapping[str, Work], limits: Sequence[int], *, exact: bool = False
) -> list[Shard] | None:
    thresholds = [max(limits) // fraction for fraction in LONG_UNIT_FRACTIONS]
    if exact:
        thresholds.append(min(work.largest for work in files.values()) + 1 if files else 1)
    tried = -1
    for threshold in (None, *thresholds):
        first, rest = _long_units_apart(files, threshold)
        if len(first) == tried:
            continue
        tried = len(first)
        packer = _Packer(limits, slack=0 if exact else max(limits) // (2 * TOLERANCE))
        if packer.place(first) and packer.place(rest):
            return packer.shards
    return None


Piece = tuple[str, Work]


def _long_units_apart(
    files: Mapping[str, Work], threshold: int | None
) -> tuple[list[Piece], list[Piece]]:
    if threshold is None:
        return [], list(files.items())
    first, rest = [], []
    for file, work in files.items():
        units, left = pull_out(work, threshold)
        first += [(file, unit) for unit in units]
        if left:
            rest.append((file, left))
    return first, rest


class _Packer:
    """One try at keeping each shard under its limit."""

    def __init__(self, limits: Sequence[int], slack: int) -> None:
        self.shards = [Shard() for _ in limits]
        self._limits = limits
        self._slack = slack
        self._room = list(limits)
        self._holders: dict[str, set[int]] = {}

    def place(self, pieces: Sequence[Piece]) -> bool:
        """Place the dearest piece first. What is cut off one waits its turn again."""
        queue = [(-work.cost, order, file, work) for order, (file, work) in enumerate(pieces)]
        heapq.heapify(queue)
        while queue:
            _, order, file, work = heapq.heappop(queue)
            for index in self._candidates(file, work):
                taken, left = self._take(index, work)
                if taken:
                    self._add(index, file, taken)
                    break
            else:
                return False
            if left:
                heapq.heappush(queue, (-left.cost, order, file, left))
        return True

    def _candidates(self, file: str, work: Work) -> Iterator[int]:
        """A shard that has some of the file and room for this piece, then all by their room."""
        for index in sorted(self._holders.get(file, ())):
            if self.shards[index].load.cost_with(work) <= self._limits[index]:
                yield index
        yield self._room.index(max(self._room))
        yield from sorted(range(len(self._room)), key=lambda index: -self._room[index])[1:]

    def _take(self, index: int, work: Work) -> tuple[Work | None, Work | None]:
        load = self.shards[index].load
        trial = Load(load.serial, load.parallel, load.span)
        return _cut(work, trial, self._limits[index], self._slack)

    def _add(self, index: int, file: str, work: Work) -> None:
        shard = self.shards[index]
        shard.add(file, work)
        self._room[index] = self._limits[index] - shard.load.serial - shard.load.parallel
        self._holders.setdefault(file, set()).add(index)


def _cut(work: Work, load: Load, limit: int, slack: int) -> tuple[Work | None, Work | None]:
    """What of ``work`` fits under the limit, and what does not. Adds the first to ``load``.

    Whole parts are preferred. Another is cut only while more than ``slack`` would stay unused.
    """
    if load.cost_with(work) <= limit:
        load.add(work)
        return work, None
    if not work.parts or load.cost + work.overhead > limit:
        return None, work
    load.serial += work.overhead
    taken, too_long, left = [], [], []
    for part in work.parts:
        if load.cost_with(part) <= limit:
            load.add(part)
            taken.append(part)
        else:
            too_long.append(part)
    for part in too_long:
        rest: Work | None = part
        if part.parts and (not taken or limit - load.serial - load.parallel > slack):
            some, rest = _cut(part, load, limit, slack)
            if some:
                taken.append(some)
        if rest:
            left.append(rest)
    if not taken:
        load.serial -= work.overhead
        return None, work
    return work.with_parts(taken), work.with_parts(left)


def _fill_empty(shards: Sequence[Shard]) -> None:
    """Give each shard with no test some of the slowest one that has units to spare."""
    donors = [(-shard.load.cost, index) for index, shard in enumerate(shards) if shard.units > 1]
    heapq.heapify(donors)
    for index, shard in enumerate(shards):
        if not donors:
            return
        if shard.units:
            continue
        _, donor = heapq.heappop(donors)
        shard.add(*_spare_piece(shards[donor]))
        for each in (donor, index):
            if shards[each].units > 1:
                heapq.heappush(donors, (-shards[each].load.cost, each))


def _spare_piece(donor: Shard) -> Piece:
    with_tests = [file for file, piece in donor.pieces.items() if piece.units]
    file = max(with_tests, key=lambda file: donor.pieces[file].cost)
    piece = donor.remove(file)
    if len(with_tests) == 1:
        kept, piece = halve(piece)
        donor.add(file, kept)
    return file, piece
