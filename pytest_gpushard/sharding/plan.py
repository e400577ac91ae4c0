"""Make a plan, which gives each shard's expected time and the owner of any test."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from pytest_gpushard.keys import Globs, function_of, join_key, scopes_around
from pytest_gpushard.sharding.inventory import NO_GLOBS, Inventory
from pytest_gpushard.sharding.packing import Shard, pack_by_count, pack_by_time
from pytest_gpushard.sharding.trees import Work, build_trees
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.timings.estimates import MICROS_PER_SECOND, UNKNOWN_MICROS

PLANNER_VERSION = 2
"""Part of every digest. Raise it with any change that can give a test another owner."""


class ShardLoad(NamedTuple):
    """Describes how much one shard is expected to run."""

    shard: int
    seconds: float
    """Expected wall time, with start-up, imports and fixtures."""
    tests: int
    """Tests known by name. Those known only as a total are not counted."""
    files: int


@collector_paused()
def make_plan(inventory: Inventory, num_shards: int, together: Globs = NO_GLOBS) -> "Plan":
    """Share the inventory among shards. The same arguments give the same plan in every process."""
    if num_shards < 1:
        raise ValueError(f"a plan needs at least one shard, not {num_shards}")
    files = build_trees(inventory, num_shards, together)
    if inventory.timed or not any(work.tests for work in files.values()):
        shards = pack_by_time(files, num_shards, inventory.workers * MICROS_PER_SECOND)
    else:
        shards = pack_by_count(files, num_shards, UNKNOWN_MICROS)
    return Plan(inventory, shards, together)


class Plan:
    """Gives every possible test exactly one owner, which always collects that test's file."""

    def __init__(self, inventory: Inventory, shards: Sequence[Shard], together: Globs) -> None:
        self.num_shards = len(shards)
        inputs = [PLANNER_VERSION, self.num_shards, together.patterns, inventory.fingerprint()]
        self.digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12]
        self._together = together
        self._ticks_per_second = inventory.workers * MICROS_PER_SECOND
        session = (inventory.session_micros + inventory.startup_micros) * inventory.workers
        self.loads = tuple(
            self._load(number, shard, session) for number, shard in enumerate(shards, 1)
        )
        self._pieces: dict[str, dict[int, Work]] = {}
        for number, shard in enumerate(shards, 1):
            for file, piece in shard.pieces.items():
                self._pieces.setdefault(file, {})[number] = piece
        self._cut_files: dict[str, CutFile] = {}

    @cached_property
    def longest(self) -> tuple[str, float] | None:
        """Return the key and seconds of the longest unit that cannot be cut, or None."""
        units = (
            (work.cost, file, work.name)
            for file, pieces in self._pieces.items()
            for piece in pieces.values()
            for work in piece.walk()
            if work.units and not work.parts and work.kind != "slice"
        )
        ticks, file, name = max(units, default=(0, "", ""))
        return (join_key(file, name), ticks / self._ticks_per_second) if ticks else None

    def owner(self, file: str, name: str, *, uncut: bool = False) -> int:
        """Return the shard that runs a test. With ``uncut``, a function's tests share one shard."""
        pieces = self._pieces.get(file)
        if pieces is None:
            return _stable_hash(_hashed_unit(file, name, self._together)) % self.num_shards + 1
        if len(pieces) == 1:
            return next(iter(pieces))
        return self._cut_file(file).rule(name, uncut=uncut).shard

    def collects(self, shard: int, file: str) -> bool:
        """Return whether the shard may own a test of this file, and so must collect it."""
        return file not in self._pieces or shard in self._pieces[file]

    def explain(self, file: str, name: str) -> str:
        """Return the reason for a test's shard, or for the file's shards if ``name`` is empty."""
        pieces = self._pieces.get(file)
        if pieces is None:
            return self._explain_unknown(file, name)
        if len(pieces) == 1:
            [(shard, piece)] = pieces.items()
            reason = ", as `together` demands" if self._together.covers(file) else ""
            return f"Shard {shard} runs all of {file} ({self._time(piece)}){reason}."
        cut = f"{file} is cut for balance among shards {self._list_shares(pieces)}."
        return f"{cut} {self._explain_within(file, name)}" if name else cut

    def _explain_unknown(self, file: str, name: str) -> str:
        unknown = f"The plan does not know {file}, so every shard collects it."
        if not name and not self._together.covers(file):
            return f"{unknown} A stable hash of each function's key picks its shard."
        unit = _hashed_unit(file, name, self._together)
        return f"{unknown} A stable hash of {unit} picks shard {self.owner(file, name)}."

    def _explain_within(self, file: str, name: str) -> str:
        shard, by, scope = self._cut_file(file).rule(name, uncut=False)
        if by == "test":
            return f"Shard {shard} was given {name} by name."
        if by == "slice":
            return (
                f"Only the total time of {scope or 'the file'} is known, and a stable hash of "
                f"{_hashed_unit(file, name, self._together)} falls in the share of shard {shard}."
            )
        if scope and self._together.covers(join_key(file, scope)):
            return f"Shard {shard} runs all of {scope}, as `together` demands."
        relation = "its function" if scope == function_of(name) else "its class"
        followed = f"{relation} {scope}" if scope else "its file"
        return f"{name} follows {followed} to shard {shard}, which has the largest share of that."

    def _list_shares(self, pieces: Mapping[int, Work]) -> str:
        return ", ".join(f"{shard} ({self._time(piece)})" for shard, piece in pieces.items())

    def _time(self, work: Work) -> str:
        return f"about {work.cost / self._ticks_per_second:.1f} s"

    def _cut_file(self, file: str) -> "CutFile":
        if file not in self._cut_files:
            self._cut_files[file] = CutFile(file, self._pieces[file], self._together)
        return self._cut_files[file]

    def _load(self, number: int, shard: Shard, session: int) -> ShardLoad:
        tests = sum(piece.tests for piece in shard.pieces.values())
        ticks = shard.load.cost + (session if shard.units else 0)
        return ShardLoad(number, ticks / self._ticks_per_second, tests, len(shard.pieces))


class Ruling(NamedTuple):
    """Names a test's shard, and the test, scope or sliced scope that decided it."""

    shard: int
    by: Literal["test", "scope", "slice"]
    name: str


def _hashed_unit(file: str, name: str, together: Globs) -> str:
    """Return the key whose hash picks a test's shard: its ``together`` unit, else its function."""
    function = join_key(file, function_of(name))
    return together.unit_of(function) or function


def _stable_hash(key: str) -> int:
    """Return a hash that, unlike ``hash()``, is the same in every process."""
    digest = hashlib.sha256(key.encode("utf-8", "surrogatepass")).digest()
    return int.from_bytes(digest[:8], "big")


class CutFile:
    """Finds the owners of the tests in a file that lies on several shards."""

    def __init__(self, file: str, pieces: Mapping[int, Work], together: Globs) -> None:
        self._file = file
        self._together = together
        self._tests: dict[str, int] = {}
        self._slices: dict[str, dict[int, int]] = defaultdict(dict)
        shares: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for shard, piece in pieces.items():
            for work in piece.walk():
                if work.kind == "test":
                    self._tests[work.name] = shard
                elif work.kind == "slice":
                    self._slices[work.name][work.position] = shard
                elif work.kind == "scope":
                    shares[work.name].append((-work.ticks, shard))
        self._scopes = {name: min(each)[1] for name, each in shares.items()}

    def rule(self, name: str, *, uncut: bool) -> Ruling:
        """Return a test's shard, decided by its name or else by the innermost scope that is known.

        If that scope is itself cut, the shard with most of its time gets the test. If only the
        scope's total is known, a hash picks one of its slices.
        """
        if not uncut and name in self._tests:
            return Ruling(self._tests[name], "test", name)
        scope = next(each for each in scopes_around(function_of(name)) if each in self._scopes)
        if slices := self._slices.get(scope):
            position = _stable_hash(_hashed_unit(self._file, name, self._together)) % len(slices)
            return Ruling(slices[position], "slice", scope)
        return Ruling(self._scopes[scope], "scope", scope)
