"""Turn each file of an inventory into a tree that knows its cost and where it can be cut.

Costs are in *ticks*, which are microseconds of one worker. Work that occupies a whole shard, such
as a serial test, costs its time multiplied by the number of workers.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pytest_gpushard.keys import MAX_DEPTH, Globs, function_of, join_key, scopes_around
from pytest_gpushard.sharding.inventory import Entry, FileInventory, Inventory

Kind = Literal["scope", "bundle", "test", "slice"]

_MAX_PARTS = 512
"""A wider scope is split into bundles, since each cut reads all the parts of what it cuts."""
_MIN_MICROS = 100
"""pytest spends longer than this on any test, so tests recorded as 0 still spread out."""
_SLICES_PER_SHARD = 200
"""How finely totals are sliced: a slice is at most this fraction of a shard's work."""


class Work(NamedTuple):
    """Represents one node of a file's tree.

    A node is a scope (a file, class or function), a bundle of a scope's parts, a test, or a slice
    of a scope's recorded total.
    """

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
    """The cost of the longest such unit, with the overheads of the scopes around it."""
    overhead: int = 0
    """The set-up of shared fixtures, which each piece of this scope pays again."""
    parts: Sequence["Work"] = ()
    """Empty when this cannot be cut."""
    position: int = 0
    """Which of its scope's bundles or slices this is."""

    @property
    def cost(self) -> int:
        """Return the ticks that this work takes on a shard of its own."""
        return self.serial + max(self.parallel, self.span)

    @property
    def ticks(self) -> int:
        """Return what the cost would be if all workers were kept busy."""
        return self.serial + self.parallel

    def with_parts(self, parts: Sequence["Work"]) -> "Work":
        """Return a piece of this scope that holds only ``parts``, and pays the full overhead."""
        return _sum_up(self.kind, self.name, parts, self.overhead, self.position)

    def as_unit(self) -> "Work":
        """Return the same work as one unit that cannot be cut."""
        return self._replace(parts=(), units=min(self.units, 1), largest=self.cost)

    def walk(self) -> Iterator["Work"]:
        """Yield this node and all nodes below it."""
        pending = [self]
        while pending:
            work = pending.pop()
            yield work
            pending += work.parts


class DeferredParts(Sequence[Work]):
    """Stands in for the parts of a tree, and builds them on first use."""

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
    """Holds all or part of a file, to be placed on a shard.

    ``portion`` numbers the pieces that a long file was spread into. The packer tries to keep each
    portion on one shard.
    """

    file: str
    work: Work
    portion: int = 0


def build_trees(inventory: Inventory, num_shards: int, together: Globs) -> dict[str, Work]:
    """Return the tree of each file in the inventory, by path."""
    slice_micros = _MIN_MICROS
    if any(file.totals for file in inventory.files):
        total = sum(each.micros for file in inventory.files for each in (*file.tests, *file.totals))
        slice_micros = max(total // (num_shards * _SLICES_PER_SHARD), _MIN_MICROS)
    return {
        file.path: _Builder(file, inventory.workers, slice_micros, together).outline()
        for file in inventory.files
    }


class _Builder(NamedTuple):
    """Builds the tree of one file."""

    file: FileInventory
    workers: int
    slice_micros: int
    together: Globs

    def outline(self) -> Work:
        """Return the same tree as ``build``, but put off building the parts of a simple file.

        Most files are never cut, so their parts are not needed for packing.
        """
        file = self.file
        # The sum below holds only if every test is a unit of its own, with no class's fixtures.
        if (
            not file.tests
            or file.totals
            or file.uncut
            or self.together
            or file.setups.keys() - {""}
        ):
            return self.build()
        names, times, alone, repeats, _ = zip(*file.tests, strict=True)
        if any(alone) or max(repeats) > 1 or _deepest(names) >= MAX_DEPTH:
            return self.build()
        # Add up the file's cost directly, without making a leaf for each test.
        parallel = sum([each if each > _MIN_MICROS else _MIN_MICROS for each in times])
        longest = self._leaf("test", Entry("", max(times), alone=False))
        all_tests = longest._replace(parallel=parallel, tests=len(names), units=len(names))
        return self._scope("", [all_tests], depth=0)._replace(parts=DeferredParts(self.build))

    def build(self) -> Work:
        """Return the file's whole tree, built from the tests up to the file."""
        leaves: dict[str, list[Work]] = defaultdict(list)
        for test in self.file.tests:
            leaves[function_of(test.name)].append(self._leaf("test", test))
        for total in self.file.totals:
            leaves[function_of(total.name)] += self._slices(total)

        levels: list[dict[str, list[Work]]] = [defaultdict(list) for _ in range(MAX_DEPTH + 1)]
        for name, parts in leaves.items():
            scopes = scopes_around(name)
            levels[len(scopes) - 1][scopes[0]] += parts
        for depth in range(MAX_DEPTH, 0, -1):
            for name, parts in levels[depth].items():
                parent = scopes_around(name)[1] if depth > 1 else ""
                levels[depth - 1][parent].append(self._scope(name, parts, depth))
        return self._scope("", levels[0][""], depth=0)

    def _scope(self, name: str, parts: list[Work], depth: int) -> Work:
        # The sort is stable and ignores names, as parameter ids may differ in each process.
        parts.sort(key=lambda part: -part.serial - part.parallel)
        scope = _scope_of(name, parts, self._overhead(name, parts))
        if (
            name in self.file.uncut
            or depth == MAX_DEPTH
            or (self.together and self.together.covers(join_key(self.file.path, name)))
        ):
            return scope.as_unit()
        return scope

    def _overhead(self, scope: str, parts: list[Work]) -> int:
        if scope not in self.file.setups:
            return 0
        # Each worker that gets a test of the scope sets it up. A slice counts for all workers.
        entries = sum(part.tests or self.workers for part in parts)
        return self.file.setups[scope] * min(entries, self.workers)

    def _leaf(self, kind: Kind, entry: Entry) -> Work:
        name, micros, alone, repeats, _ = entry
        micros = max(micros, _MIN_MICROS)
        if alone:
            serial = micros * repeats * self.workers
            return Work(kind, name, serial, 0, 0, repeats, 1, serial)
        parallel, span = micros * repeats, micros * self.workers
        return Work(kind, name, 0, parallel, span, repeats, 1, max(parallel, span))

    def _slices(self, total: Entry) -> list[Work]:
        """Divide a recorded total into equal slices, so that shards can share its unnamed tests."""
        count = max(-(-total.micros // self.slice_micros), 1)
        leaf = self._leaf("slice", total._replace(micros=total.micros // count))
        leaf = leaf._replace(tests=0, span=0, largest=leaf.ticks)
        return [leaf._replace(position=position) for position in range(count)]


def _deepest(names: Iterable[str]) -> int:
    """Return an upper bound on how deeply the functions of these tests are nested."""
    return max([name.count("::") for name in names]) + 1


def _scope_of(name: str, parts: Sequence[Work], overhead: int) -> Work:
    """Return a scope made of ``parts``, which are grouped into bundles if there are very many."""
    if len(parts) > _MAX_PARTS:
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
    """Return two pieces of one scope as one piece, which pays each overhead once."""
    parts = {(part.kind, part.name, part.position): part for part in first.parts}
    for part in second.parts:
        key = (part.kind, part.name, part.position)
        parts[key] = join(parts[key], part) if key in parts else part
    return first.with_parts(list(parts.values()))


def pull_out(work: Work, threshold: int) -> tuple[list[Work], Work | None]:
    """Return a piece for each unit that costs ``threshold`` or more, and the work that is left."""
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
    """Cut work of two or more units into two pieces of similar cost, at the outermost level."""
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
