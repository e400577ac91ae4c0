"""Turn overlapping spans of time into seconds, so that each moment counts once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from pytest_gpushard.time_spent import Spent

Span = tuple[str, float, float]
"""A kind, a start and an end."""

FIXTURES = "fixtures"
SHARED = "fixture "
"""A shared fixture's kind is this, and then its name."""


def spent_in(spans: Iterable[Span], start: float, end: float) -> Spent:
    """Return how the time from ``start`` to ``end`` was spent.

    Compiling counts before tuning, and tuning before fixtures. Among equals the innermost counts.
    """
    compiling: defaultdict[str, float] = defaultdict(float)
    shared: defaultdict[str, float] = defaultdict(float)
    fixtures = tuning = compiling_to_tune = 0.0
    for seconds, kinds in _stretches(spans, start, end):
        if compilers := [each for each in kinds if each != "tuning" and not _is_fixture(each)]:
            compiling[compilers[-1]] += seconds
            if "tuning" in kinds:
                compiling_to_tune += seconds
        elif "tuning" in kinds:
            tuning += seconds
        else:
            fixtures += seconds
            if names := [each.removeprefix(SHARED) for each in kinds if each != FIXTURES]:
                shared[names[-1]] += seconds
    return Spent(fixtures, tuning, dict(compiling), compiling_to_tune, dict(shared))


def _is_fixture(kind: str) -> bool:
    return kind == FIXTURES or kind.startswith(SHARED)


def _stretches(
    spans: Iterable[Span], start: float, end: float
) -> Iterator[tuple[float, list[str]]]:
    """Yield each stretch that any span covers, with their kinds from the outermost inwards."""
    clipped = ((kind, max(begin, start), min(finish, end)) for kind, begin, finish in spans)
    waiting = [each for each in clipped if each[1] < each[2]]
    waiting.sort(key=lambda each: (-each[1], each[2]))  # The next to open comes last.
    opened: list[Span] = []
    for left, right in pairwise(sorted({time for each in waiting for time in each[1:]})):
        opened = [each for each in opened if each[2] > left]
        while waiting and waiting[-1][1] <= left:
            opened.append(waiting.pop())
        if opened:
            yield right - left, [each[0] for each in opened]
