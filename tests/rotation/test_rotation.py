"""Successive nights cover a suite that does not fit into one time budget."""

import json
from pathlib import Path

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.merge_api import Kept
from pytest_gpushard.rotation.sources import SourceDigests
from pytest_gpushard.rotation.turns import TurnList
from pytest_gpushard.runner.core.balance import assign
from pytest_gpushard.work import Unit

# Each test that runs takes 100 seconds, in the process that runs it.
SLOW = """
from pytest_gpushard import walltime

@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    result = yield
    if not item.get_closest_marker("skip"):
        walltime._EPOCH_OFFSET += 100
    return result
"""


@pytest.fixture
def night(suite, monkeypatch):
    """Run one night. Returns the result, and the names of the tests that ran, in order."""
    monkeypatch.setattr(walltime, "_EPOCH_OFFSET", walltime._EPOCH_OFFSET)
    suite.conftest(SLOW)

    def run(budget, *arguments):
        mode = ("--gpushard-mode=stress", "--gpushard-repeats=1", "-n0")
        result = suite.run(*mode, f"--gpushard-time-budget={budget}", *arguments)
        return result, "".join(dict.fromkeys(test[-1] for test in suite.ran()))

    return run


def write(suite, names, **bodies):
    tests = (f"def test_{name}(): {bodies.get(name, 'pass')}\n" for name in names)
    suite.write("test_a.py", "import pytest\n" + "".join(tests))


def test_nights_take_turns_with_failed_new_and_edited_tests_first(suite, night, gpushard):
    write(suite, "abcde")
    suite.run("--gpushard")
    gpushard("merge", "--update-timings")
    suite.ran()
    suite.receipt_paths()[0].unlink()

    result, ran = night(150)
    assert (result.ret, ran) == (0, "ab")
    result.stdout.fnmatch_lines(["gpushard: stress checked 2 of 5 tests, 3 left out by the time *"])
    merged = gpushard("merge", "--update-timings")
    assert merged.exit_code == 0
    assert merged.output.endswith("passed: 2 tests; 3 more not checked\n")
    (group,) = json.loads(gpushard("merge", "--json").stdout)["groups"]
    assert (group["checked"], group["not_checked"]) == (2, {})
    assert group["left_out"] == [f"test_a.py::test_{name}" for name in "cde"]

    def next_night(budget):
        ran = night(budget)[1]
        gpushard("merge", "--update-timings")
        return ran

    assert next_night(250) == "cde"
    write(suite, "abcdef", d="assert False")
    assert next_night(250) == "fda"
    assert next_night(250) == "dbc"
    write(suite, "abcdef", d="pytest.skip()")
    assert next_night(50) == "d"
    write(suite, "abcdef")
    assert next_night(50) == "d"
    assert night(150, "--gpushard-config=other")[1] == "ab"
    assert night(150)[1] == "ea"


def test_shards_and_workers_take_turns_through_a_store(suite, night, gpushard, tmp_path):
    write(suite, "abcdefgh")
    store = f"--gpushard-store={tmp_path / 'store'}"
    nights = []
    for workers in ("-n2", "-n0"):
        nights.append(night(90, "--shard=1/2", store, workers)[1])
        nights[-1] += night(90, "--shard=2/2", store)[1]
        merged = gpushard("merge", "--push", store.replace("gpushard-", ""))
        assert merged.exit_code == 0
        assert f"stress checked {len(nights[-1])} of 8 tests" in merged.output
    assert list(map(len, nights)) == [3, 2]
    assert not set(nights[0]) & set(nights[1])


def test_serial_tests_get_their_share_and_bound_tests_keep_their_order(suite, night, gpushard):
    write(suite, "abcdwxyz")
    serial = [f"--gpushard-serial=test_a.py::test_{name}" for name in "wxyz"]
    assert night(390, *serial)[1] == "abwx"
    gpushard("merge", "--update-timings")
    assert night(0, *serial)[1] == "cy"
    assert night(150, "--gpushard-together=test_a.py")[1] == "ab"


def test_every_worker_starts_with_the_tests_whose_turn_it_is():
    units = [Unit((test,), "test_a.py", 1.0, priority=int(test < 6)) for test in range(12)]
    for queue in assign(units, 2, lambda scope: 0.0):
        assert [unit.priority for unit in queue] == [1, 1, 1, 0, 0, 0]


def test_the_released_list_still_opens():
    text = (Path(__file__).parents[1] / "released/rotation.json").read_text()
    assert json.loads(TurnList().refresh(Kept(text, "it"), [], {}).data) == json.loads(text)


def test_a_merge_fails_if_no_shard_has_checked_a_test(suite, night, gpushard, valkey_server):
    write(suite, "abcd", **dict.fromkeys("abcd", "pytest.skip()"))
    suite.write("gpushard-rotation.json.gz", "damaged")
    for shard in (1, 2):
        result, _ = night(0, f"--shard={shard}/2", f"--gpushard-queue={valkey_server.url}")
        assert result.ret == 0
        assert "the queue is not used" in result.stdout.str()
        result.stdout.fnmatch_lines(["*gpushard-rotation.json.gz*Every test counts as new."])
    merged = gpushard("merge")
    assert merged.exit_code == 1
    assert "gpushard: no test was checked." in merged.output


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [
        ("one", "two", ["test_a[1]", "test_made"]),
        ("mark", "other", ["TestB::test_b", "test_made"]),
        ("kernel", "faster", ["test_a[1]", "TestB::test_b", "test_made"]),
        ("\nclass", "\n\n\nclass", []),
    ],
)
def test_an_edit_counts_for_the_tests_whose_code_it_is(tmp_path, old, new, edited):
    source = "kernel = 1\ndef test_a(): one\nclass TestB:\n    @mark\n    def test_b(self): pass\n"
    names, file, digests = ["test_a[1]", "TestB::test_b", "test_made"], tmp_path / "a.py", []
    for text in (source, source.replace(old, new)):
        file.write_text(text)
        digests.append({name: SourceDigests().of(file, name) for name in names})
    assert [name for name in names if digests[0][name] != digests[1][name]] == edited
