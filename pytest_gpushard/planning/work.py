"""A file, or a piece of one, as a tree that knows its cost and where it can be cut.

Costs are in *ticks*: microseconds of one worker. What occupies a whole shard, such as an import or
a serial test, costs its time multiplied by the worker count.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

Kind = Literal["scope", "bundle", "test", "slice"]

MAX_PARTS = 512
"""A wider scope is split into bundles, since each cut reads all the parts of what it cuts."""


class Work(NamedTuple):
    """A scope (file, class or function), a bundle of its parts, a test, or a slice of a total."""

    kind: Kind
    name: str
    serial: int
    """Ticks that overlap nothing, ``overhead`` included."""
    parallel: int
    span: int
    """The ticks that pass while the longest parallel test runs."""
    tests: int
    units: int
    """How many uncuttable units that hold tests lie in here."""
    largest: int
    """The cost of the dearest of them, with the overheads above it."""
    overhead: int = 0
    """Import and set-up, which each piece of this scope pays again."""
    parts: Sequence["Work"] = ()
    """Empty when this cannot be cut."""
    position: int = 0
    """Which of its scope's bundles or slices this is."""

    @property
    def cost(self) -> int:
        return self.serial + max(self.parallel, self.span)

    @property
    def ticks(self) -> int:
        """The cost if all workers were kept busy."""
        return self.serial + self.parallel

    def with_parts(self, parts: Sequence["Work"]) -> "Work":
        return _sum_up(self.kind, self.name, parts, self.overhead, self.position)

    def as_unit(self) -> "Work":
        """The same work, never to be cut."""
        return self._replace(parts=(), units=min(self.units, 1), largest=self.cost)

    def walk(self) -> Iterator["Work"]:
        pending = [self]
        while pending:
            work = pending.pop()
            yield work
            pending += work.parts


class DeferredParts(Sequence[Work]):
    """The parts of a tree that is built when they are first looked at."""

    def __init__(self, build: Callable[[], Work]) -> None:
        self._build = build

    @cached_property
    def _parts(self) -> Sequence[Work]:
        return self._build().parts

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Work]:
        return iter(self._parts)

    def __getitem__(self, index: Any) -> Any:
        return self._parts[index]


class Piece(NamedTuple):
    """Work to be placed. Pieces of one file and ``hand`` are better off on one shard."""

    file: str
    work: Work
    hand: int = 0


def scope_of(name: str, parts: Sequence[Work], overhead: int) -> Work:
    if len(parts) > MAX_PARTS:
        count = math.isqrt(len(parts))
        parts = [_sum_up("bundle", name, parts[each::count], 0, each) for each in range(count)]
    return _sum_up("scope", name, parts, overhead, 0)


def _sum_up(kind: Kind, name: str, parts: Sequence[Work], overhead: int, position: int) -> Work:
    serial = parallel = span = tests = units = largest = 0
    for part in parts:
        serial += part.serial
        parallel += part.parallel
        tests += part.tests
        units += part.units
        if part.span > span:
            span = part.span
        if part.largest > largest:
            largest = part.largest
    serial += overhead
    largest += overhead
    return Work(
        kind, name, serial, parallel, span, tests, units, largest, overhead, parts, position
    )


def join(first: Work, second: Work) -> Work:
    """Two pieces of one scope as one, which pays each overhead once."""
    parts = {(part.kind, part.name, part.position): part for part in first.parts}
    for part in second.parts:
        key = (part.kind, part.name, part.position)
        parts[key] = join(parts[key], part) if key in parts else part
    return first.with_parts(list(parts.values()))


def pull_out(work: Work, threshold: int) -> tuple[list[Work], Work | None]:
    """Each unit whose own cost reaches ``threshold`` as a piece by itself, and what is left."""
    if work.largest < threshold:
        return [], work
    if not work.parts:
        return [work], None
    pulled = []
    left = []
    for part in work.parts:
        units, rest = pull_out(part, threshold)
        pulled += [work.with_parts([unit]) for unit in units]
        if rest:
            left.append(rest)
    return pulled, work.with_parts(left) if left else None


def halve(work: Work) -> tuple[Work, Work]:
    """Two pieces of similar cost, cut as near the top as can be. Needs two units or more."""
    if len(work.parts) == 1:
        first, second = halve(work.parts[0])
        return work.with_parts([first]), work.with_parts([second])
    halves: tuple[list[Work], list[Work]] = ([], [])
    ticks = [0, 0]
    for part in work.parts:
        lighter = ticks.index(min(ticks))
        halves[lighter].append(part)
        ticks[lighter] += part.ticks
    return work.with_parts(halves[0]), work.with_parts(halves[1])
