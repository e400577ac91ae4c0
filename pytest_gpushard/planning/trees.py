"""Turn an inventory into one tree of work for each file."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pytest_gpushard.keys import Globs, function_of, join_key
from pytest_gpushard.planning.inventory import Entry, FileInventory, Inventory
from pytest_gpushard.planning.work import DeferredParts, Kind, Work, scope_of

MIN_MICROS = 100
"""pytest spends longer than this on any test, so tests recorded as 0 still spread out."""
SLICES_PER_SHARD = 200
"""How finely totals are sliced: a slice is at most this fraction of a shard's work."""
MAX_DEPTH = 16
"""Classes nested deeper than this are not cut."""


def build_trees(inventory: Inventory, num_shards: int, together: Globs) -> dict[str, Work]:
    slice_micros = MIN_MICROS
    if any(file.totals for file in inventory.files):
        total = sum(each.micros for file in inventory.files for each in (*file.tests, *file.totals))
        slice_micros = max(total // (num_shards * SLICES_PER_SHARD), MIN_MICROS)
    return {
        file.path: _Builder(file, inventory.workers, slice_micros, together).outline()
        for file in inventory.files
    }


def scopes_around(function: str) -> list[str]:
    """A function, its classes from the inside out, and the file, which is ``""``."""
    if "::" not in function:
        return [function, ""] if function else [""]
    parts = function.split("::", MAX_DEPTH)[:MAX_DEPTH]
    return ["::".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _deepest(names: Iterable[str]) -> int:
    """No function of these lies deeper."""
    return max([name.count("::") for name in names]) + 1


class _Builder(NamedTuple):
    file: FileInventory
    workers: int
    slice_micros: int
    together: Globs

    def outline(self) -> Work:
        """What ``build`` gives. Most files are never cut, so a plain one gets its parts later."""
        file = self.file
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
        parallel = sum([each if each > MIN_MICROS else MIN_MICROS for each in times])
        longest = self._leaf("test", Entry("", max(times), alone=False))
        all_tests = longest._replace(parallel=parallel, tests=len(names), units=len(names))
        return self._scope("", [all_tests], depth=0)._replace(parts=DeferredParts(self.build))

    def build(self) -> Work:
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
        scope = scope_of(name, parts, self._overhead(name, parts))
        if (
            name in self.file.uncut
            or depth == MAX_DEPTH
            or (self.together and self.together.covers(join_key(self.file.path, name)))
        ):
            return scope.as_unit()
        return scope

    def _overhead(self, scope: str, parts: list[Work]) -> int:
        ticks = 0 if scope else self.file.import_micros * self.workers
        if scope in self.file.setups:
            # Each worker that gets a test of the scope sets it up. A total is many tests.
            entries = sum(part.tests or self.workers for part in parts)
            ticks += self.file.setups[scope] * min(entries, self.workers)
        return ticks

    def _leaf(self, kind: Kind, entry: Entry) -> Work:
        name, micros, alone, repeats, _ = entry
        micros = max(micros, MIN_MICROS)
        if alone:
            serial = micros * repeats * self.workers
            return Work(kind, name, serial, 0, 0, repeats, 1, serial)
        parallel, span = micros * repeats, micros * self.workers
        return Work(kind, name, 0, parallel, span, repeats, 1, max(parallel, span))

    def _slices(self, total: Entry) -> list[Work]:
        count = max(-(-total.micros // self.slice_micros), 1)
        leaf = self._leaf("slice", total._replace(micros=total.micros // count))
        leaf = leaf._replace(tests=0, span=0, largest=leaf.ticks)
        return [leaf._replace(position=position) for position in range(count)]
