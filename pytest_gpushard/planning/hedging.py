"""Spread the longest files over several shards, as a hedge against stale timings.

A file's tests tend to slow down together, so a shard made of two or three long files drifts far
more than one made of many pieces.
"""

from collections import defaultdict
from collections.abc import Mapping

from pytest_gpushard.planning.work import Piece, Work

PIECES_PER_SHARD = 16
MIN_PIECE_SECONDS = 30
"""Shorter pieces would not repay the fixtures that imported timings cannot show."""
ONE_FILE_IN = 10
"""All other files are left whole."""
MAX_WASTE_PERCENT = 2
"""How much repeated imports and set-ups may add to a file's time."""


def hedge(files: Mapping[str, Work], num_shards: int, ticks_per_second: int) -> list[Piece]:
    """The pieces to pack: most files whole, and the longest dealt out by class and function."""
    shard_ticks = sum(work.ticks for work in files.values()) // num_shards
    size = max(shard_ticks // PIECES_PER_SHARD, MIN_PIECE_SECONDS * ticks_per_second)
    longest = set(sorted(files, key=lambda file: -files[file].ticks)[: len(files) // ONE_FILE_IN])
    pieces = []
    for file, work in files.items():
        # Hash slices of a total are too uncertain to serve as a hedge.
        count = min(-(-work.ticks // size), num_shards) if file in longest and work.tests else 1
        pieces += [Piece(file, each, hand) for hand, each in enumerate(_spread(work, count))]
    return pieces


def _spread(work: Work, count: int) -> list[Work]:
    """Up to ``count`` pieces, and fewer where their overheads would be too dear."""
    while count > 1:
        hands = list(_deal(work, [0] * count, work.ticks // count).values())
        if 100 * (sum(hand.ticks for hand in hands) - work.ticks) <= MAX_WASTE_PERCENT * work.ticks:
            return hands
        count //= 2
    return [work]


def _holds_scopes(work: Work) -> bool:
    return any(part.kind == "scope" or _holds_scopes(part) for part in work.parts)


def _deal(work: Work, held: list[int], size: int) -> dict[int, Work]:
    """Give each function, or each class that fits in ``size``, to the hand that holds least."""
    lightest = held.index(min(held))
    if held[lightest] + work.ticks <= size or not _holds_scopes(work):
        held[lightest] += work.ticks
        return {lightest: work}
    hands = defaultdict(list)
    for part in work.parts:
        for hand, piece in _deal(part, held, size).items():
            hands[hand].append(piece)
    return {hand: work.with_parts(parts) for hand, parts in hands.items()}
