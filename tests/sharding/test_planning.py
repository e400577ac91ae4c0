"""Plans for suites whose right answer is known."""

import gc
import gzip
import json
import math
import os
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.model import FileTimings, TimingTable
from pytest_gpushard.sharding.inventory import inventory_from_tests, inventory_from_timings
from pytest_gpushard.sharding.plan import make_plan
from pytest_gpushard.timings.estimates import Estimator
from pytest_gpushard.work import CollectedTest


def times(pattern, count, seconds=1.0):
    return {pattern.format(number): seconds for number in range(count)}


def plan_for(files, num_shards, *, together=(), alone=(), **table):
    inventory = inventory_from_timings(TimingTable(files, **table), lambda _: True, Globs(alone))
    return make_plan(inventory, num_shards, Globs(together))


def plan_collected(names, num_shards, timings=None, **flags):
    table = TimingTable({"a.py": timings} if timings else {})
    tests = [CollectedTest("a.py", name, **flags) for name in names]
    return make_plan(inventory_from_tests(tests, table), num_shards)


def seconds(plan):
    return sorted(load.seconds for load in plan.loads)


def owners(plan, names, file="a.py", **flags):
    return {plan.owner(file, name, **flags) for name in names}


class TestCutting:
    def test_each_module_fixture_is_set_up_once(self):
        file = FileTimings(times("test_{}", 20, 0.02), setups={"": 0.5})
        plan = plan_for({f"test_{number}.py": file for number in range(24)}, 4)
        assert [load.files for load in plan.loads] == [6] * 4
        assert seconds(plan) == pytest.approx([5.4] * 4)

    def test_only_the_file_that_is_too_long_is_cut(self):
        files = {"a.py": FileTimings(times("t{}", 30)), "b.py": FileTimings(times("t{}", 10))}
        plan = plan_for(files, 2)
        assert seconds(plan) == [20, 20]
        assert plan.collects(1, "b.py") != plan.collects(2, "b.py")

    def test_a_cut_falls_between_classes_where_it_can(self):
        first, second = times("A::test_{}", 5), times("B::test[{}]", 5)
        plan = plan_for({"a.py": FileTimings(first | second)}, 2)
        assert {*map(len, (owners(plan, first), owners(plan, second)))} == {1}
        assert seconds(plan) == [5, 5]

    def test_each_piece_pays_its_fixtures_and_each_shard_the_imports_and_the_session(self):
        file = FileTimings(times("t{}", 10), import_seconds=2, setups={"": 1})
        assert seconds(plan_for({"a.py": file}, 2, session_seconds=4)) == [12, 12]

    def test_a_class_kept_together_is_set_up_once(self):
        file = FileTimings({"A::one": 0.1, "A::two": 0.1, "other": 1}, setups={"A": 6})
        plan = plan_for({"a.py": file}, 3, together=["a.py::A"])
        assert seconds(plan) == pytest.approx([0, 1, 6.2])
        assert plan.longest == ("a.py::A", pytest.approx(6.2))
        assert len(owners(plan, ["A::one", "A::two", "A::new"])) == 1

    def test_long_tests_inside_large_files_find_room(self):
        files = {f"{n}.py": FileTimings({"long": 6} | times("t{}", 20, 0.1)) for n in range(3)}
        files["wide.py"] = FileTimings(times("t{}", 160, 0.1))
        assert max(seconds(plan_for(files, 4))) <= 10 * 1.02

    @pytest.mark.parametrize("quick", [0, 0.001])
    def test_no_shard_is_empty_beside_a_few_slow_tests(self, quick):
        plan = plan_for({"a.py": FileTimings(times("q[{}]", 5, quick) | times("s{}", 2, 900))}, 7)
        assert [load.tests for load in plan.loads] == [1] * 7

    def test_a_function_parametrized_over_a_set_is_not_cut(self):
        names = times("test[{}]", 8)
        assert seconds(plan_for({"a.py": FileTimings(names, uncut={"test"})}, 2)) == [0, 8]
        assert seconds(plan_collected(names, 2, uncut=True)) == [0, 8]

    def test_collection_overrules_timings_that_cut_a_set(self):
        names = times("test[{}]", 8)
        plan = plan_for({"a.py": FileTimings(names)}, 2)
        assert len(owners(plan, names)) == 2
        assert len(owners(plan, names, uncut=True)) == 1

    @pytest.mark.parametrize("pattern", ["test[{}]", "test_{}"])
    def test_a_very_wide_scope_is_cut_evenly(self, pattern):
        names = times(pattern, 1501)
        plan = plan_collected(names, 4)
        sizes = Counter(plan.owner("a.py", name) for name in names)
        assert sorted(sizes.values()) == [375, 375, 375, 376]

    def test_a_total_is_sliced_in_proportion(self):
        files = {"a.py": FileTimings(totals={"": 300}), "b.py": FileTimings({"t": 100})}
        plan = plan_for(files, 2)
        shares = Counter(plan.owner("a.py", f"test_{number}") for number in range(3000))
        assert shares[plan.owner("b.py", "t")] == pytest.approx(1000, rel=0.1)
        assert len(owners(plan, times("test[{}]", 50))) == 1
        assert plan.longest == ("b.py::t", 100)


class TestSpreadingLongFiles:
    @staticmethod
    def shards_of_longest(scale=1, **timings):
        files = {f"{n}.py": FileTimings(times("t{}", 10, 10 * scale)) for n in range(38)}
        files["a.py"] = FileTimings(times("t{}", 20, 10 * scale), **timings)
        plan = plan_for(files, 2)
        return sum(plan.collects(shard, "a.py") for shard in (1, 2))

    def test_a_long_file_is_spread(self):
        assert self.shards_of_longest() == 2

    def test_not_when_its_pieces_would_be_short(self):
        assert self.shards_of_longest(scale=0.1) == 1

    def test_not_when_its_fixtures_are_dear(self):
        assert self.shards_of_longest(setups={"": 100}) == 1


class TestWorkers:
    def test_serial_time_is_not_divided(self):
        file = FileTimings(times("t{}", 8) | {"marked": 3, "named": 2}, alone={"marked"})
        assert seconds(plan_for({"a.py": file}, 1, alone=["a.py::named"], workers=4)) == [7]

    def test_a_shard_cannot_beat_its_longest_test(self):
        assert seconds(plan_for({"a.py": FileTimings({"a": 9, "b": 1})}, 1, workers=4)) == [9]

    def test_serial_tests_keep_clear_of_a_long_parallel_one(self):
        file = FileTimings({"long": 10} | times("s{}", 10), alone=set(times("s{}", 10)))
        assert seconds(plan_for({"a.py": file}, 2, workers=4)) == [10, 10]


class TestNewcomers:
    def test_a_new_parameter_joins_its_function(self):
        plan = plan_for({"a.py": FileTimings(times("x[{}]", 4) | times("y[{}]", 4))}, 2)
        assert plan.owner("a.py", "x[new]") == plan.owner("a.py", "x[0]")
        assert plan.owner("a.py", "y[new]") == plan.owner("a.py", "y[0]")

    def test_an_unknown_file_is_collected_everywhere_and_spread_by_function(self):
        plan = plan_for({}, 3)
        assert all(plan.collects(shard, "a.py") for shard in (1, 2, 3))
        assert owners(plan, times("test_{}", 40)) == {1, 2, 3}
        assert len(owners(plan, times("test[{}]", 40))) == 1

    def test_a_file_with_no_tests_has_one_owner(self):
        plan = plan_for({"a.py": FileTimings()}, 3)
        assert [s for s in (1, 2, 3) if plan.collects(s, "a.py")] == [plan.owner("a.py", "new")]
        assert plan.longest is None

    def test_deeply_nested_names_are_planned(self):
        names = times("A::" * 5000 + "test_{}", 4)
        assert len(owners(plan_for({"a.py": FileTimings(names)}, 2), names)) == 1


class TestEstimates:
    def test_the_nearest_relatives_give_the_estimate(self):
        files = {
            "a.py": FileTimings({"f[1]": 1, "f[2]": 3, "g": 8}),
            "b.py": FileTimings({"h": 12}),
        }
        estimator = Estimator(TimingTable(files))
        keys = ["a.py::f[1]", "a.py::f[9]", "a.py::new", "new.py::f[1]"]
        assert [estimator.seconds(*split_key(key)) for key in keys] == [1, 2, 4, 6]
        assert [estimator.recorded(*split_key(key)) for key in keys] == [1, None, None, None]

    def test_a_total_is_shared_among_its_collected_tests(self):
        timings = FileTimings(totals={"A": 12, "": 12})
        plan = plan_collected([*times("A::t{}", 6), "plain"], 2, timings)
        assert sorted((load.tests, load.seconds) for load in plan.loads) == [(1, 12), (6, 12)]

    @pytest.mark.parametrize("impossible", [math.nan, math.inf, -1, 1.6e9])
    def test_an_impossible_time_skews_nothing(self, impossible):
        timings = FileTimings({"a": 1, "b": impossible})
        assert seconds(plan_for({"a.py": timings}, 1)) == [1]
        assert seconds(plan_collected("ab", 1, timings)) == [2]

    def test_timings_of_other_files_do_not_count_as_timed(self):
        table = TimingTable({"tests/a.py": FileTimings({"t": 1})})
        assert not inventory_from_tests([CollectedTest("a.py", "t")], table).timed
        assert not inventory_from_timings(table, lambda _: False).timed
        assert inventory_from_timings(table, lambda _: True).timed


class TestDigest:
    def test_every_input_changes_it(self):
        file = FileTimings({"t": 1})
        changes = {
            "tests": {"t": 2},
            "setups": {"": 1},
            "totals": {"": 1},
            "alone": {"t"},
            "uncut": {"t"},
        }
        options = {"together": ["x"], "workers": 2, "session_seconds": 1}
        plans = [plan_for({"a.py": file}, 2), plan_for({"a.py": file}, 3)]
        plans += [plan_for({"b.py": file}, 2)]
        plans += [plan_for({"a.py": replace(file, **{k: v})}, 2) for k, v in changes.items()]
        plans += [plan_for({"a.py": file}, 2, **{k: v}) for k, v in options.items()]
        assert len({plan.digest for plan in plans}) == len(plans)

    def test_the_date_does_not(self):
        assert plan_for({}, 2, updated="2026-01-01").digest == plan_for({}, 2).digest

    def test_the_hash_seed_changes_nothing(self):
        script = (
            "from pytest_gpushard.model import TimingTable\n"
            "from pytest_gpushard.sharding.inventory import inventory_from_tests\n"
            "from pytest_gpushard.sharding.plan import make_plan\n"
            "from pytest_gpushard.work import CollectedTest\n"
            "tests = {CollectedTest(f'{n % 3}.py', f't{n % 7}[{n}]') for n in range(60)}\n"
            "plan = make_plan(inventory_from_tests(tests, TimingTable()), 4)\n"
            "asked = sorted(tests) + [(f'new{n}.py', 't') for n in range(9)]\n"
            "print(plan.digest, [plan.owner(*test[:2]) for test in asked])"
        )
        environments = [{**os.environ, "PYTHONHASHSEED": seed} for seed in "12"]
        runs = [
            subprocess.check_output([sys.executable, "-c", script], env=e) for e in environments
        ]
        assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("a.py", "a.py is cut for balance among shards"),
        ("a.py::t[0]", "was given t[0] by name"),
        ("a.py::t[new]", "follows its function t"),
        ("a.py::new", "follows its file"),
        ("a.py::Kept::one", "all of Kept, as `together` demands"),
        ("b.py::t", "runs all of b.py (about 1.0 s)"),
        ("c.py::t", "Only the total time of the file is known"),
        ("new.py", "every shard collects it"),
        ("new.py::t[1]", "A stable hash of new.py::t picks"),
    ],
)
def test_explanations_give_the_reason_and_the_shard(key, reason):
    files = {
        "a.py": FileTimings(times("t[{}]", 40) | {"Kept::one": 1}),
        "b.py": FileTimings({"t": 1}),
        "c.py": FileTimings(totals={"": 40}),
    }
    plan = plan_for(files, 4, together=["a.py::Kept"])
    file, name = split_key(key)
    assert reason in plan.explain(file, name)
    assert not name or f"shard {plan.owner(file, name)}" in plan.explain(file, name).lower()


@pytest.mark.parametrize("suite", ["localstack", "sbi", "verilog-pcie"])
def test_real_suites_are_balanced(corpus, suite):
    recorded = json.loads(gzip.decompress((corpus / f"durations/{suite}.json.gz").read_bytes()))
    tests = defaultdict(dict)
    for key, duration in recorded.items():
        file, name = split_key(key)
        tests[file][name] = duration
    plan = plan_for({file: FileTimings(each) for file, each in tests.items()}, 16)
    loads = Counter()
    for key, duration in recorded.items():
        loads[plan.owner(*split_key(key))] += duration
    assert max(loads.values()) <= 1.02 * max(sum(recorded.values()) / 16, *recorded.values())


def test_a_refused_plan_leaves_the_garbage_collector_running():
    with pytest.raises(ValueError, match="at least one shard"):
        plan_for({}, 0)
    assert gc.isenabled()
