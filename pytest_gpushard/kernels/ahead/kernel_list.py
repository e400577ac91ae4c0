"""Keep the list of the kernels that each test needs, and choose a shard's kernels from it.

``data/schemas/kernels.schema.json`` defines the format.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, zip_longest
from typing import Annotated, NamedTuple

from pytest_gpushard.decode import Range, encode
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.kernels.ahead import COMPILATIONS, Recipe
from pytest_gpushard.kernels.autotune import TUNINGS, Winners, refreshed_winners
from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.merge_api import Artifact, Kept, Refreshed, Results
from pytest_gpushard.model import Attempt, Selection, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.sharding.inventory import inventory_from_timings
from pytest_gpushard.sharding.plan import make_plan
from pytest_gpushard.support.paths import FileKeys
from pytest_gpushard.support.text import plural
from pytest_gpushard.timings import load_table

VERSION = 2
"""A list without winners has version 1, which every release reads."""
_FIX = "Delete it, and record a new one with --gpushard-compile-ahead."


@dataclass(frozen=True)
class KernelList:
    """The kernels of one config."""

    tests: Mapping[str, tuple[Recipe, ...]] = field(default_factory=dict)
    seconds: Mapping[Recipe, float] = field(default_factory=dict)
    """How long each took to compile, or 0 if it has only been seen to come from a cache."""
    only_timed: frozenset[Recipe] = frozenset()
    """Those that are needed only while the autotuner times them."""
    winners: Mapping[str, Winners] = field(default_factory=dict)
    """By the digest of a kernel's source, the configs that won for it."""

    def needed_by(self, keys: Iterable[str]) -> dict[Recipe, float]:
        """Return the kernels of these tests with their seconds, in the order of the tests."""
        return {each: self.seconds[each] for key in keys for each in self.tests.get(key, ())}


class _Kernel(NamedTuple):
    recipe: Recipe
    seconds: float = 0.0
    only_timed: bool = False
    """Only the autotuner needs it, to find that another config is faster."""


class _Config(NamedTuple):
    kernels: tuple[_Kernel, ...]
    tests: Mapping[str, tuple[Annotated[int, Range(0, 1e9)], ...]]
    """By key, places in ``kernels``."""
    winners: Mapping[str, Winners] = {}


class _Document(NamedTuple):
    configs: Mapping[str, _Config]


class KernelLists(Artifact):
    """Holds the kernel list of every config."""

    name, title = "kernels", "kernel list"

    def takes(self, results: Results) -> bool:
        recorded = (each.attachments for each in _attempts([results]) if each.attachments)
        return results.gives_timings and any(
            COMPILATIONS.name in each or TUNINGS.name in each for each in recorded
        )

    def refresh(
        self, old: Kept | None, groups: Sequence[Results], tables: Mapping[str, TimingTable]
    ) -> Refreshed:
        lists = parse(old)
        configs = {each.group.config for each in groups}
        for config in configs:
            attempts = _attempts(each for each in groups if each.group.config == config)
            table = tables.get(config, TimingTable())
            lists[config] = _refreshed(lists.get(config, KernelList()), attempts, table)
        kernels = plural(sum(len(lists[config].seconds) for config in configs), "kernel")
        tests = plural(sum(len(lists[config].tests) for config in configs), "test")
        summary = f"{kernels} of {tests}"
        if winners := sum(len(w.configs) for each in configs for w in lists[each].winners.values()):
            summary += f", and {plural(winners, 'autotune winner')}"
        return Refreshed(render(lists), summary)


def load_list(settings: Settings) -> KernelList:
    """Return this config's list, which may be empty. It has only what this run will need."""
    listed = parse(KernelLists().load(settings)).get(settings.config, KernelList())
    if settings.autotune == "full" or not listed.only_timed:
        return listed
    launched = {
        key: tuple(each for each in own if each not in listed.only_timed)
        for key, own in listed.tests.items()
    }
    return replace(listed, tests=launched)


def likely_tests(keys: Iterable[str], settings: Settings, selection: Selection) -> list[str]:
    """Return the keys that this shard probably runs, taking one from each file in turn."""
    by_file = defaultdict(list)
    for key in keys:
        by_file[split_key(key)[0]].append(key)
    in_turn = zip_longest(*(own for file, own in by_file.items() if selection.covers(file)))
    chosen = list(filter(None, chain.from_iterable(in_turn)))
    shard, num_shards = settings.position
    if num_shards == 1 or not chosen:
        return chosen
    table, files = load_table(settings, lambda _: None).table, FileKeys(settings.root)
    inventory = inventory_from_timings(
        table, lambda file: selection.covers(file) and files.exists(file), Globs(settings.alone)
    )
    plan = make_plan(inventory, num_shards, Globs(settings.together))
    return [key for key in chosen if plan.owner(*split_key(key)) == shard]


def _attempts(groups: Iterable[Results]) -> list[Attempt]:
    return [a for each in groups for own in each.attempts_by_shard.values() for a in own]


def render(lists: Mapping[str, KernelList]) -> bytes:
    """Return the lists as JSON. The same lists always give the same bytes."""
    configs = {}
    for config, own in lists.items():
        places = {recipe: place for place, recipe in enumerate(sorted(own.seconds))}
        kernels = [{"recipe": asdict(each), "seconds": own.seconds[each]} for each in places]
        for each in own.only_timed:
            kernels[places[each]]["only_timed"] = True
        configs[config] = {
            "kernels": kernels,
            "tests": {key: [places[each] for each in own.tests[key]] for key in own.tests},
            "winners": encode(own.winners),
        }
    version = VERSION if any(own.winners for own in lists.values()) else 1
    document = {"version": version, "configs": configs}
    return json.dumps(document, separators=(",", ":"), sort_keys=True).encode()


def parse(kept: Kept | None) -> dict[str, KernelList]:
    """Return every config's list in a document."""
    if kept is None:
        return {}
    configs = kept.read(_Document, VERSION, _FIX).configs
    try:
        return {
            config: KernelList(
                {key: tuple(kernels[at].recipe for at in places) for key, places in tests.items()},
                {each.recipe: each.seconds for each in kernels},
                frozenset(each.recipe for each in kernels if each.only_timed),
                winners,
            )
            for config, (kernels, tests, winners) in configs.items()
        }
    except IndexError:
        problem = "a test names a kernel that is not listed"
        raise GpushardError(f"{kept.source}: {problem}. {_FIX}") from None


def _refreshed(old: KernelList, attempts: Sequence[Attempt], table: TimingTable) -> KernelList:
    """Return a list with these attempts recorded, and only the tests that the timings know."""
    recipes: dict[str, Recipe] = {}
    measured: dict[Recipe, float] = {}
    for each in (each for attempt in attempts for each in COMPILATIONS.of(attempt)):
        if each.recipe:
            recipes[each.kernel] = each.recipe
            if not each.cached:
                measured[each.recipe] = float(f"{each.seconds:.2g}")
    has_recorded = any(map(COMPILATIONS.of, attempts))  # Without compile-ahead, only winners are.
    # A test that did not pass may have ended before it needed all its kernels.
    passed = {attempt.key for attempt in attempts if attempt.passed and has_recorded}
    needs = {key: list(own) for key, own in old.tests.items() if key not in passed}
    if any(each.how != "tuned" for attempt in attempts for each in TUNINGS.of(attempt)):
        # This run left tuning out, and the next one that tunes needs those kernels again.
        for key in passed & old.tests.keys():
            needs[key] = [each for each in old.tests[key] if each in old.only_timed]
    for attempt in attempts:
        own = (recipes[each.kernel] for each in COMPILATIONS.of(attempt) if each.kernel in recipes)
        needs.setdefault(attempt.key, []).extend(own)
    tests = {}
    for key, needed in needs.items():
        file, name = split_key(key)
        if needed and file in table.files and name in table.files[file].tests:
            tests[key] = tuple(dict.fromkeys(needed))
    # The first cost stays, so that the file changes only when the kernels do.
    costs = {r: old.seconds.get(r) or measured.get(r, 0.0) for own in tests.values() for r in own}
    lost, launched = (
        {recipes[name] for name in names if name in recipes} for names in _contest(attempts)
    )
    only_timed = (old.only_timed | lost).difference(launched).intersection(costs)
    return KernelList(tests, costs, only_timed, refreshed_winners(old.winners, attempts, table))


def _contest(attempts: Iterable[Attempt]) -> tuple[set[str], set[str]]:
    """Return the compilations that lost some tuning, and those that a test really launched."""
    lost, launched = set[str](), set[str]()
    for attempt in attempts:
        tunings = TUNINGS.of(attempt)
        losers = {name for each in tunings for name in each.losers}
        lost |= losers
        launched |= {each.kernel for each in COMPILATIONS.of(attempt)} - losers
        launched |= {each.launched for each in tunings}
    return lost, launched
