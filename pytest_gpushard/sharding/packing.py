"""Share files among shards, and cut a file only where balance needs it.

Packing starts by spreading long files over several shards, which limits the harm of stale timings.
A file's tests tend to slow down together, so a shard made of two or three long files drifts far
more than one made of many pieces.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_gpushard.sharding.trees import Piece, Work, halve, join, pull_out

_TOLERANCE = 100
"""A plan is balanced enough within 1/TOLERANCE of the ideal, if that is also within a second."""
_SEARCH_PRECISION = 200
"""If the ideal is out of reach, the search stops within 1/SEARCH_PRECISION of the best limit."""
_LONG_UNIT_FRACTIONS = (2, 4, 16, 64)
"""If a long unit finds no gap, units over 1/2 of a shard are placed first, then over 1/4, etc."""
_MAX_LONG_UNITS_PER_SHARD = 16
_PIECES_PER_SHARD = 16
"""A long file is spread in pieces of about 1/PIECES_PER_SHARD of a shard."""
_MIN_PIECE_SECONDS = 30
"""Shorter pieces are not worth repeating fixtures for, whose cost imported timings do not show."""
_ONE_FILE_IN = 10
"""Only the longest tenth of the files may be spread."""
_MAX_WASTE_PERCENT = 2
"""How much repeated set-ups may add to the time of a file that is spread."""


@dataclass(slots=True)
class Load:
    """Adds up the ticks of the work on one shard."""

    serial: int = 0
    parallel: int = 0
    span: int = 0

    @property
    def cost(self) -> int:
        """Return the serial ticks, plus the parallel ticks or the longest test if that is more."""
        return self.serial + max(self.parallel, self.span)

    def cost_with(self, work: Work) -> int:
        """Return what the cost would be after adding ``work``."""
        return self.serial + work.serial + max(self.parallel + work.parallel, self.span, work.span)

    def add(self, work: Work) -> None:
        """Add ``work`` to the load."""
        self.serial += work.serial
        self.parallel += work.parallel
        self.span = max(self.span, work.span)


@dataclass(slots=True)
class Shard:
    """Holds at most one piece of each file, and the load of all its pieces."""

    pieces: dict[str, Work] = field(default_factory=dict)
    load: Load = field(default_factory=Load)

    @property
    def units(self) -> int:
        """Return how many uncuttable units the shard holds."""
        return sum(piece.units for piece in self.pieces.values())

    def add(self, file: str, piece: Work) -> None:
        """Add a piece of a file, and join it to any piece of that file that is already here."""
        if held := self.pieces.get(file):
            piece = join(held, piece)
            self.load.serial -= held.serial
            self.load.parallel -= held.parallel
        self.pieces[file] = piece
        self.load.add(piece)

    def remove(self, file: str) -> Work:
        """Remove and return the shard's piece of a file."""
        piece = self.pieces.pop(file)
        self.load = Load()
        for each in self.pieces.values():
            self.load.add(each)
        return piece


def pack_by_time(files: Mapping[str, Work], num_shards: int, ticks_per_second: int) -> list[Shard]:
    """Return shards that take about equally long.

    Whole pieces are tried first. If that is not balanced enough, search for the lowest limit on a
    shard's cost under which everything fits.
    """
    pieces = _spread_long_files(files, num_shards, ticks_per_second)
    best = _pack_whole(pieces, num_shards)
    mean = -(-sum(piece.work.ticks for piece in pieces) // num_shards)
    too_low = max([mean, *(piece.work.largest for piece in pieces)])
    tolerance = step = min(too_low // _TOLERANCE, ticks_per_second) + 1
    while _slowest(best) > too_low + tolerance:
        limit = too_low + min(step, (_slowest(best) - too_low + 1) // 2)
        thresholds = [limit // fraction for fraction in _LONG_UNIT_FRACTIONS]
        packer = _pack_under(pieces, [limit] * num_shards, thresholds, limit // _TOLERANCE)
        if packer.unplaced:
            too_low = limit
            tolerance = max(tolerance, limit // _SEARCH_PRECISION)
            step = max(2 * step, tolerance, packer.unplaced // num_shards)
        else:
            best = packer.shards
    _fill_empty(best)
    return best


def pack_by_count(files: Mapping[str, Work], num_shards: int, ticks_per_test: int) -> list[Shard]:
    """Return shards that differ by at most one test, unless uncuttable units prevent it."""
    size, extra = divmod(sum(work.tests for work in files.values()), num_shards)
    limits = [(size + (index < extra)) * ticks_per_test for index in range(num_shards)]
    pieces = [Piece(file, work) for file, work in files.items()]
    packer = _pack_under(pieces, limits, thresholds=[2 * ticks_per_test], slack=0)
    if packer.unplaced:
        return pack_by_time(files, num_shards, ticks_per_test)
    _fill_empty(packer.shards)
    return packer.shards


def _fill_empty(shards: Sequence[Shard]) -> None:
    """Give each empty shard some work from the slowest shard that has more than one unit."""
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


def _spare_piece(donor: Shard) -> tuple[str, Work]:
    """Take the donor's longest file, or half of it if no other file of the donor has tests."""
    with_tests = [file for file, piece in donor.pieces.items() if piece.units]
    file = max(with_tests, key=lambda file: donor.pieces[file].cost)
    piece = donor.remove(file)
    if len(with_tests) == 1:
        kept, piece = halve(piece)
        donor.add(file, kept)
    return file, piece


def _slowest(shards: Sequence[Shard]) -> int:
    return max(shard.load.cost for shard in shards)


def _pack_whole(pieces: Sequence[Piece], num_shards: int) -> list[Shard]:
    """Place each piece uncut, longest first, on the lightest shard that has none of its file."""
    shards = [Shard() for _ in range(num_shards)]
    lightest = [(0, index) for index in range(num_shards)]
    for file, work, _ in sorted(pieces, key=lambda piece: -piece.work.cost):
        passed = []
        while file in shards[lightest[0][1]].pieces:
            passed.append(heapq.heappop(lightest))
        ticks, index = heapq.heappop(lightest)
        shards[index].add(file, work)
        for entry in (*passed, (ticks + work.ticks, index)):
            heapq.heappush(lightest, entry)
    return shards


def _pack_under(
    pieces: Sequence[Piece], limits: Sequence[int], thresholds: Sequence[int], slack: int
) -> "_Packer":
    """Try to fit the pieces under ``limits``. Return the first try that fits, else the last one."""
    for first, rest in _orders(pieces, thresholds, _MAX_LONG_UNITS_PER_SHARD * len(limits)):
        packer = _Packer(limits, slack)
        packer.place(first)
        packer.place(rest)
        # Another order helps only when the room is there, but in gaps of the wrong size.
        if not 0 < packer.unplaced <= packer.room:
            break
    return packer


def _orders(
    pieces: Sequence[Piece], thresholds: Sequence[int], most: int
) -> Iterator[tuple[Sequence[Piece], Sequence[Piece]]]:
    """Yield pairs of pieces to place first and pieces to place afterwards.

    The first pair gives nothing priority. Each later pair puts more of the long units first.
    """
    yield [], pieces
    tried = 0
    for threshold in thresholds:
        first, rest = [], []
        for file, work, portion in pieces:
            units, left = pull_out(work, threshold)
            first += [Piece(file, unit, portion) for unit in units]
            if left:
                rest.append(Piece(file, left, portion))
        if len(first) > most:
            return
        if len(first) > tried:
            tried = len(first)
            yield first, rest


class _Packer:
    """Makes one try at keeping each shard under its limit."""

    def __init__(self, limits: Sequence[int], slack: int) -> None:
        self.shards = [Shard() for _ in limits]
        self.unplaced = 0
        """The ticks of the work that did not fit."""
        self._limits = limits
        self._slack = slack
        self._room = list(limits)
        self._holders: dict[tuple[str, int], set[int]] = defaultdict(set)

    @property
    def room(self) -> int:
        """Return the ticks that are still free on all shards together."""
        return sum(self._room)

    def place(self, pieces: Sequence[Piece]) -> None:
        """Place the pieces, longest first. Any part that does not fit is queued again."""
        queue = [(-piece.work.cost, order, piece) for order, piece in enumerate(pieces)]
        heapq.heapify(queue)
        while queue and not self.unplaced:
            _, order, piece = heapq.heappop(queue)
            for index in self._candidates(piece):
                trial = replace(self.shards[index].load)
                taken, left = _cut(piece.work, trial, self._limits[index], self._slack)
                if taken:
                    self._add(index, piece._replace(work=taken))
                    break
            else:
                self.unplaced += piece.work.ticks
            if left:
                heapq.heappush(queue, (-left.cost, order, piece._replace(work=left)))
        self.unplaced += sum(piece.work.ticks for _, _, piece in queue)

    def _candidates(self, piece: Piece) -> Iterator[int]:
        """Yield the indexes of the shards to try for a piece, best first.

        Shards that hold part of the piece and can take the rest come first. Then come all shards,
        from the most room to the least.
        """
        for index in sorted(self._holders[piece.file, piece.portion]):
            if self.shards[index].load.cost_with(piece.work) <= self._limits[index]:
                yield index
        yield self._room.index(max(self._room))
        yield from sorted(range(len(self._room)), key=lambda index: -self._room[index])[1:]

    def _add(self, index: int, piece: Piece) -> None:
        shard = self.shards[index]
        shard.add(piece.file, piece.work)
        self._room[index] = self._limits[index] - shard.load.serial - shard.load.parallel
        self._holders[piece.file, piece.portion].add(index)


def _cut(work: Work, load: Load, limit: int, slack: int) -> tuple[Work | None, Work | None]:
    """Split ``work`` into what fits under the limit and the rest, and add the first to ``load``.

    Whole parts are taken first. A part is cut only if nothing was taken yet, or if more than
    ``slack`` would stay unused.
    """
    if load.cost_with(work) <= limit:
        load.add(work)
        return work, None
    if not work.parts or load.cost + work.overhead > limit:
        return None, work
    load.serial += work.overhead
    taken, too_long, left = [], [], []
    room = limit - load.serial - load.parallel
    for part in work.parts:
        # The second condition implies the first, but the first rejects most parts more cheaply.
        if part.serial + part.parallel <= room and load.cost_with(part) <= limit:
            load.add(part)
            room -= part.ticks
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


def _spread_long_files(
    files: Mapping[str, Work], num_shards: int, ticks_per_second: int
) -> list[Piece]:
    """Return the pieces to pack: most files whole, and the longest split by class and function."""
    shard_ticks = sum(work.ticks for work in files.values()) // num_shards
    size = max(shard_ticks // _PIECES_PER_SHARD, _MIN_PIECE_SECONDS * ticks_per_second)
    longest = set(sorted(files, key=lambda file: -files[file].ticks)[: len(files) // _ONE_FILE_IN])
    pieces = []
    for file, work in files.items():
        count = 1
        # A file known only by its total is not spread: the times of its slices are too uncertain.
        if file in longest and work.tests:
            count = min(-(-work.ticks // size), num_shards)
        pieces += [Piece(file, each, portion) for portion, each in enumerate(_spread(work, count))]
    return pieces


def _spread(work: Work, count: int) -> list[Work]:
    """Split ``work`` into ``count`` pieces, or fewer if repeating its overheads costs too much."""
    while count > 1:
        portions = list(_assign(work, [0] * count, work.ticks // count).values())
        if (
            100 * (sum(portion.ticks for portion in portions) - work.ticks)
            <= _MAX_WASTE_PERCENT * work.ticks
        ):
            return portions
        count //= 2
    return [work]


def _holds_scopes(work: Work) -> bool:
    return any(part.kind == "scope" or _holds_scopes(part) for part in work.parts)


def _assign(work: Work, held: list[int], size: int) -> dict[int, Work]:
    """Give each function, or each class that fits in ``size``, to the lightest portion.

    ``held`` has each portion's ticks so far, and is updated. Return the work of each portion.
    """
    lightest = held.index(min(held))
    if held[lightest] + work.ticks <= size or not _holds_scopes(work):
        held[lightest] += work.ticks
        return {lightest: work}
    portions = defaultdict(list)
    for part in work.parts:
        for portion, piece in _assign(part, held, size).items():
            portions[portion].append(piece)
    return {portion: work.with_parts(parts) for portion, parts in portions.items()}
