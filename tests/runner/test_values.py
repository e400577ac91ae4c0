"""An id is not a test: every parameter value runs, or the merge says why not."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.model import PlanRecord
from pytest_gpushard.support.parameter_values import match_items
from pytest_gpushard.work import Manifest
from tests.merge.test_merge import problems

SUITE = """
import collections, dataclasses, functools, os, random, pytest

class Plain:
    def __init__(self, n): self.n = n
class Slotted:
    __slots__ = ("n",)
    def __init__(self, n): self.n = n
class Array:
    shape, ndim, dtype = (3,), 1, "float32"
    def reshape(self, _): return self
    def __getitem__(self, _): return self
    def tolist(self): return [random.random()]
def closure(n): return lambda: n

MAKE, READ = {make}, {read}
NUMBERS = list(range(8))
# Each process has another order, as a set of objects would give it.
TURN = len(open("starts").read()) if os.path.exists("starts") else 0
open("starts", "a").write("xxx")
NUMBERS = NUMBERS[TURN % 8:] + NUMBERS[:TURN % 8] if {moves} else NUMBERS

@pytest.mark.parametrize("case", [MAKE(n) for n in NUMBERS], {ids})
def test(case):
    open("values", "a").write(f"{{READ(case)}} ")
    if READ(case) == 3 and os.getenv("CRASH"): os._exit(1)
"""
KINDS = {
    "tuple": ("lambda n: (n, 16)", "lambda c: c[0]"),
    "object": ("Plain", "lambda c: c.n"),
    "slots": ("Slotted", "lambda c: c.n"),
    "closure": ("closure", "lambda c: c()"),
    "keyword default": ("lambda n: lambda *, n=n: n", "lambda c: c()"),
    "partial": ("lambda n: functools.partial(getattr, Plain(n), 'n')", "lambda c: c()"),
    "dict with a set": ("lambda n: {'n': n, 'tags': set('abcdef')}", "lambda c: c['n']"),
    "beside a random array": ("lambda n: (n, Array())", "lambda c: c[0]"),
}


def write(suite, kind="tuple", moves=True, ids=""):
    make, read = KINDS.get(kind, kind)
    suite.write("test_a.py", SUITE.format(make=make, read=read, moves=moves, ids=ids))


def values():
    return sorted(map(int, Path("values").read_text().split()))


@pytest.mark.parametrize("kind", KINDS)
def test_shards_that_order_values_otherwise_fail_the_merge(suite, gpushard, kind):
    write(suite, kind)
    suite.shards(2)
    assert values() != list(range(8))
    code, found = problems(gpushard)
    assert (code, found["lost-values"]["tests"]) == (3, ["test_a.py::test"])


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_order_is_green(suite, gpushard, kind):
    write(suite, kind, moves=False)
    suite.shards(2)
    assert (values(), problems(gpushard)) == (list(range(8)), (0, {}))


def test_ids_of_ones_own_may_be_positions_too(suite, gpushard):
    write(suite, ("int", "int"), ids="ids=[f'case{n}' for n in range(8)]")
    suite.shards(2)
    assert list(problems(gpushard)[1]) == ["lost-values"]


@pytest.mark.parametrize("value", ["(random.random(),)", "(random.randrange(40),)", "object()"])
def test_values_that_cannot_be_compared_are_said_to_be_unproved(suite, gpushard, value):
    write(suite, (f"lambda n: {value}", "lambda c: 0"), moves=False)
    suite.shards(2)
    result = gpushard("merge", "--json")
    assert result.exit_code == 0
    assert "test_a.py::test" in json.loads(result.stdout)["groups"][0]["unproved"][0]


def test_a_retry_in_a_fresh_worker_runs_the_same_value(suite, gpushard, monkeypatch):
    monkeypatch.setenv("CRASH", "1")
    write(suite, "object")
    result = suite.run("--gpushard", "-n1", "--reruns=2", "--junitxml=out.xml")
    assert result.parseoutcomes() == {"passed": 7, "failed": 1, "rerun": 2}
    assert values() == sorted([*range(8), 3, 3])
    assert all(f'"test[case{n}]"' in Path("out.xml").read_text() for n in range(8))
    assert problems(gpushard) == (1, {})


def test_two_workers_run_each_value_once(suite):
    write(suite, "object")
    suite.write("test_a.py", Path("test_a.py").read_text().replace("TURN % 8", "3 * WORKER"))
    suite.conftest(
        "import builtins\nbuiltins.WORKER = int(os.getenv('PYTEST_XDIST_WORKER', '0')[-1])"
    )
    suite.run("--gpushard", "-n2").assert_outcomes(passed=8)
    assert values() == list(range(8))


def test_workers_share_a_hash_seed_that_their_tests_do_not_see(suite, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    suite.files(2, 1)
    suite.conftest("def pytest_runtest_call(): open('hashes', 'a').write(f\"{hash('a')} \")")
    suite.run("--gpushard-serial=test_1.py", "-n1").assert_outcomes(passed=2)
    first, second = Path("hashes").read_text().split()
    assert first == second
    assert "PYTHONHASHSEED" not in suite.spans()["test_0"].environ


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.randoms(), st.booleans())
def test_matching_pairs_equal_values_whatever_the_order(numbers, chance, has_noise):
    def manifest(order, noise):
        digests = {place: (str(n), noise + str(place)) for place, n in enumerate(order)}
        keys = [f"a.py::test[case{place}]" for place in range(len(order))]
        values = digests if has_noise else {place: d[:1] for place, d in digests.items()}
        return Manifest(PlanRecord(""), (), keys, values=values)

    other = chance.sample(numbers, len(numbers))
    items = match_items(manifest(numbers, "x"), manifest(other, "y"))
    assert sorted(items) == list(range(len(numbers)))
    assert [other[item] for item in items] == numbers


def test_a_later_worker_with_other_values_in_a_cut_function_stops_the_run(suite):
    write(suite, "object")
    result = suite.run("--shard=1/2", "-n1", "--gpushard-serial=test_a.py")
    assert (result.ret, "Use sorted()" in result.stdout.str()) == (1, True)
