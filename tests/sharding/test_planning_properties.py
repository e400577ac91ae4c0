"""What holds of every plan."""

import operator
from collections import Counter, defaultdict
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.keys import MAX_DEPTH, Globs, function_of, join_key
from pytest_gpushard.model import FileTimings, TimingTable
from pytest_gpushard.sharding.inventory import (
    inventory_from_tests,
    inventory_from_timings,
)
from pytest_gpushard.sharding.plan import make_plan
from pytest_gpushard.sharding.trees import build_trees
from pytest_gpushard.work import CollectedTest

SCOPES = ["", "A", "A::Inner", "B"]
FUNCTIONS = ["f", "g", "A", "A::f", "A::g", "A::Inner::f", "B::f"]
PARAMETERS = ["", "[0]", "[1]", "[2]", "[a::b]", "[", "[\udc80]"]
PATTERNS = ["a.py", "sub", "*.py::A", "**::A::Inner", "b.py::f", "*::*::g", "a.py::f[0]"]

paths = st.sampled_from(["a.py", "b.py", "sub/a.py", "sub/c.py"])
names = st.sampled_from([function + each for function in FUNCTIONS for each in PARAMETERS])
seconds = st.sampled_from([0, 0.001, 1, 60]) | st.floats(0, 20)
by_scope = st.dictionaries(st.sampled_from(SCOPES), seconds, max_size=2)
file_timings = st.builds(
    FileTimings,
    tests=st.dictionaries(names, seconds, max_size=20),
    import_seconds=seconds,
    setups=by_scope,
    totals=by_scope,
    alone=st.frozensets(names, max_size=5),
    uncut=st.frozensets(st.sampled_from(FUNCTIONS), max_size=1),
)
# Only one file in ten is spread as a long file, so some tables need many.
fillers = st.sampled_from([{}, {f"filler_{number}.py": FileTimings() for number in range(30)}])
recorded_files = st.builds(operator.or_, st.dictionaries(paths, file_timings), fillers)
tables = st.builds(TimingTable, recorded_files, workers=st.integers(1, 4))
suites = st.lists(
    st.builds(CollectedTest, paths, names, st.booleans(), st.just(False)), min_size=1, max_size=60
)
globs = st.builds(Globs, st.lists(st.sampled_from(PATTERNS), max_size=2))
shard_counts = st.integers(1, 9)


def keep_all(file):
    return True


def backwards(table):
    def flip(mapping):
        return dict(reversed(mapping.items()))

    files = {
        path: replace(f, tests=flip(f.tests), setups=flip(f.setups), totals=flip(f.totals))
        for path, f in table.files.items()
    }
    return replace(table, files=flip(files))


def opened(work):
    return work._replace(parts=[opened(part) for part in work.parts])


@given(
    st.dictionaries(names | st.just("A::" * MAX_DEPTH + "f") | st.just("A::" * 20 + "g"), seconds),
    seconds,
    st.dictionaries(st.just(""), seconds) | by_scope,
    st.integers(1, 4),
)
def test_a_tree_built_on_demand_equals_one_built_at_once(tests, imports, setups, workers):
    table = TimingTable({"a.py": FileTimings(tests, imports, setups)}, workers)
    inventory = inventory_from_timings(table, keep_all)
    on_demand = build_trees(inventory, 2, Globs())["a.py"]
    at_once = build_trees(inventory, 2, Globs(["another.py"]))["a.py"]
    assert opened(on_demand) == opened(at_once)


@given(suites, tables, globs, shard_counts, st.sampled_from(FUNCTIONS), st.booleans())
def test_each_test_runs_exactly_once(suite, stale, together, num_shards, over_set, collect_first):
    """Each shard plans for itself, from inputs in its own order, and sees only its own files."""
    suite = [test._replace(uncut=function_of(test.name) == over_set) for test in suite]
    ran = Counter()
    digests = set()
    shards_of_unit = defaultdict(set)
    for shard in range(1, num_shards + 1):
        suite, stale = suite[::-1], backwards(stale)
        if collect_first:
            inventory = inventory_from_tests(suite, stale)
        else:
            inventory = inventory_from_timings(stale, keep_all)
        plan = make_plan(inventory, num_shards, together)
        digests.add(plan.digest)
        for test in suite:
            file, name, _, uncut = test
            if plan.collects(shard, file) and plan.owner(file, name, uncut=uncut) == shard:
                ran[test] += 1
                if unit := together.unit_of(join_key(file, name)):
                    shards_of_unit[unit].add(shard)
                if uncut:
                    shards_of_unit[file, over_set].add(shard)
    assert ran == Counter(suite)
    assert len(digests) == 1
    assert all(len(shards) == 1 for shards in shards_of_unit.values())


@given(suites, tables, globs, shard_counts)
def test_loads_count_the_tests_that_shards_own(suite, table, together, num_shards):
    plan = make_plan(inventory_from_tests(suite, table), num_shards, together)
    owned = Counter(plan.owner(test.file, test.name) for test in suite)
    assert [load.tests for load in plan.loads] == [owned[n + 1] for n in range(num_shards)]


@given(suites, tables, shard_counts)
def test_no_shard_is_empty_while_tests_suffice(suite, table, num_shards):
    files = {path: replace(file, uncut=frozenset()) for path, file in table.files.items()}
    plan = make_plan(inventory_from_tests(suite, replace(table, files=files)), num_shards)
    busy = sum(load.tests > 0 for load in plan.loads)
    assert busy == min(num_shards, len({test[:2] for test in suite}))


@given(suites, shard_counts)
def test_without_timings_sizes_differ_by_at_most_one(suite, num_shards):
    distinct = {test[:2]: test for test in suite}.values()
    plan = make_plan(inventory_from_tests(distinct, TimingTable()), num_shards)
    sizes = [load.tests for load in plan.loads]
    assert max(sizes) - min(sizes) <= 1


@given(suites, tables, shard_counts, st.lists(st.uuids(), min_size=8, max_size=8, unique=True))
def test_ids_that_vary_move_no_other_function(suite, table, num_shards, ids):
    outcomes = []
    for drawn in (ids[:4], ids[4:]):
        varying = [CollectedTest("a.py", f"f[{each}]") for each in drawn]
        plan = make_plan(inventory_from_tests(suite + varying, table), num_shards)
        others = [test for test in suite if (test.file, function_of(test.name)) != ("a.py", "f")]
        outcomes.append((plan.digest, [plan.owner(test.file, test.name) for test in others]))
    assert outcomes[0] == outcomes[1]
