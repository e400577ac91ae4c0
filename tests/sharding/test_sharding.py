"""Sharding, through real pytest runs."""

import json

import pytest

from tests.suite import together


@pytest.mark.parametrize("workers", [(), ("-n", "2")])
def test_each_test_runs_once_and_the_merge_proves_it(suite, gpushard, workers):
    tests = suite.files(3, 4)
    assert together(suite.shards(2, *workers)) == tests
    result = gpushard("merge", "--update-timings")
    assert result.exit_code == 0
    assert "passed: 12 tests ran exactly once" in result.output
    assert together(suite.shards(2, *workers)) == tests
    assert suite.receipt().plan.timed > 0
    assert gpushard("merge").exit_code == 0


def test_without_timings_sizes_differ_by_at_most_one(suite):
    suite.write(
        "test_a.py", "import pytest\n@pytest.mark.parametrize('n', range(8))\ndef test(n): pass"
    )
    assert [len(shard) for shard in suite.shards(2)] == [4, 4]
    assert sorted(len(shard) for shard in suite.shards(3)) == [2, 3, 3]


def test_no_shard_is_empty_beside_a_few_slow_tests(suite):
    tests = suite.files(2, 5)
    suite.durations({test: 100 if test.endswith("0") else 0.01 for test in tests})
    shards = suite.shards(7)
    assert all(shards)
    assert together(shards) == tests


def test_a_shard_left_without_tests_passes_but_an_empty_selection_does_not(suite, gpushard):
    tests = suite.files(1, 1)
    assert together(suite.shards(2)) == tests
    assert gpushard("merge").exit_code == 0
    assert suite.run("--shard=1/1", "-k", "nothing").ret == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "no test was selected" in gpushard("merge").output


def test_stale_timings_lose_nothing(suite, gpushard):
    tests = suite.files(4, 3)
    suite.durations({"test_0.py::test_0": 5, "test_1.py::test_gone": 3, "test_gone.py::test": 9})
    assert together(suite.shards(3)) == tests
    result = gpushard("merge")
    assert result.exit_code == 0
    assert "test_1.py::test_gone" in result.output


def test_what_remains_after_filters_is_balanced(suite):
    tests = suite.files(4, 4)
    suite.durations(dict.fromkeys(tests, 1))
    assert [len(shard) for shard in suite.shards(2, "-k", "test_0.py")] == [2, 2]
    assert [len(shard) for shard in suite.shards(2, "test_1.py")] == [2, 2]
    assert [len(shard) for shard in suite.shards(2, "--ignore=test_1.py")] == [6, 6]


def test_named_tests_are_sharded_before_and_after_timings(suite, gpushard):
    named = suite.files(2, 2)[::2]
    assert together(suite.shards(2, *named)) == named
    assert gpushard("merge", "--update-timings").exit_code == 0
    assert together(suite.shards(2, *named)) == named


def test_ids_that_do_not_match_the_timings_get_a_warning(suite):
    tests = suite.files(2, 2)
    suite.durations({f"tests/{test}": 1 for test in tests})
    assert together(suite.shards(2)) == tests
    suite.run("--shard=1/2").stdout.fnmatch_lines(
        ["*0% with timings*", "*only 0 of 4 tests have a time*tests/test_0.py*"]
    )


def test_a_class_kept_together_runs_in_order(suite):
    methods = "".join(f"    def test_{name}(self): pass\n" for name in "zyxw")
    suite.write("test_a.py", f"class TestChain:\n{methods}\ndef test_other(): pass")
    shards = suite.shards(2, "--gpushard-together=test_a.py::TestChain")
    assert [f"test_a.py::TestChain::test_{name}" for name in "zyxw"] in shards


def test_shared_fixtures_are_recorded_apart_from_tests(suite):
    suite.write(
        "test_a.py",
        """
        import time, pytest
        @pytest.fixture(scope="class")
        def slow():
            time.sleep(0.2)
            yield
            time.sleep(0.2)
        @pytest.mark.usefixtures("slow")
        class TestA:
            def test_1(self): pass
            def test_2(self): pass
        """,
    )
    suite.run("--gpushard")
    for attempt in suite.receipt().attempts:
        assert attempt.shared["class"] >= 0.2
        assert attempt.own_seconds == pytest.approx(attempt.elapsed - attempt.shared["class"])


@pytest.mark.parametrize(
    "values", ["set('abcdefgh')", "list(set('abcdefgh'))", "{(c,) for c in 'abcdefgh'}"]
)
@pytest.mark.filterwarnings("ignore")
def test_sets_of_parameters_under_other_hash_seeds(suite, gpushard, monkeypatch, values):
    suite.write(
        "test_a.py",
        f"""
        import pytest
        @pytest.mark.parametrize("value", {values})
        def test_set(value):
            with open("values", "a") as log:
                log.write(value[0])
        """,
    )
    for shard in (1, 2):
        monkeypatch.setenv("PYTHONHASHSEED", str(shard))
        assert suite.run(f"--shard={shard}/2", isolated=True).ret == 0
    assert sorted((suite.path / "values").read_text()) == list("abcdefgh")
    assert gpushard("merge").exit_code == 0


CHANGING_IDS = """
import uuid, pytest
@pytest.mark.parametrize("value", [uuid.uuid4().hex for _ in range(4)])
def test_changing(value): pass
"""


def test_changing_ids_stay_with_their_function(suite, gpushard):
    suite.write("test_changing.py", CHANGING_IDS)
    suite.files(1, 4)
    for _ in range(2):
        assert len(together(suite.shards(2, "--gpushard-together=test_changing.py"))) == 8
        assert gpushard("merge", "--update-timings").exit_code == 0


def test_changing_ids_that_were_cut_are_detected(suite, gpushard):
    suite.write("test_changing.py", CHANGING_IDS)
    suite.shards(2)
    result = gpushard("merge")
    assert result.exit_code == 3
    assert "--gpushard-together" in result.output


def test_a_frozen_clock_does_not_reach_the_timings(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import time, _pytest.timing
        def test(monkeypatch):
            for name in ("time", "perf_counter", "monotonic"):
                monkeypatch.setattr(time, name, lambda: 1.6e9)
                monkeypatch.setattr(_pytest.timing, name, lambda: 1.6e9, raising=False)
        """,
    )
    suite.run("--gpushard", isolated=True)
    assert 0 <= suite.receipt().attempts[0].elapsed < 60


def test_groups_are_recorded_under_their_plain_ids(suite):
    suite.write(
        "test_a.py",
        """
        import pytest
        @pytest.mark.xdist_group("g")
        @pytest.mark.parametrize("to", ["a@b"])
        def test(to): pass
        """,
    )
    suite.run("--gpushard", "-n1", "--dist=loadgroup").assert_outcomes(passed=1)
    assert [attempt.key for attempt in suite.receipt().attempts] == ["test_a.py::test[a@b]"]


def test_doctests_beside_ordinary_tests(suite, gpushard):
    for name in "ab":
        suite.write(f"test_{name}.py", '"""\n>>> 1\n1\n"""\ndef test(): pass')
    for _ in range(2):
        assert len(set(together(suite.shards(2, "--doctest-modules")))) == 4
        assert gpushard("merge", "--update-timings").exit_code == 0


def test_last_failed_keeps_the_plan_and_the_entries_of_skipped_files(suite):
    suite.write("test_a.py", "def test_1(): assert 0\ndef test_2(): pass")
    suite.write("test_b.py", "def test_1(): pass\ndef test_2(): pass")
    digests = set()
    for shard in ("1/2", "2/2"):
        for last_failed in ((), ("--lf",)):
            suite.run(f"--shard={shard}", *last_failed)
            digests.add(suite.receipt().plan.digest)
    assert len(digests) == 1

    suite.durations({"test_a.py::test_1": 1, "test_b.py::test_1": 1})
    suite.write("test_a.py", "import nowhere")
    suite.run()
    for shard in ("1/2", "2/2"):
        suite.run(f"--shard={shard}")
        assert "test_a.py" in json.loads(
            (suite.path / ".pytest_cache/v/cache/lastfailed").read_text()
        )


def test_keys_outside_rootdir_start_from_the_package(suite, gpushard, tmp_path, monkeypatch):
    for folder in ("one", "two"):
        (tmp_path / "far" / folder).mkdir(parents=True)
        (tmp_path / "far" / folder / "__init__.py").touch()
        (tmp_path / "far" / folder / "test_same.py").write_text("def test(): pass")
    (tmp_path / "far" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        suite.shards(2, "--pyargs", "far")
        assert gpushard("merge", "--update-timings").exit_code == 0
    files = suite.receipt().files
    assert sorted(file.path for file in files) == ["far/one/test_same.py", "far/two/test_same.py"]
    assert sorted(file.status for file in files) == ["collected", "foreign"]
    planned = json.loads(gpushard("plan", "--num-shards=2", "--pyargs", "far", "--json").stdout)
    assert planned["digest"] == suite.receipt().plan.digest


@pytest.mark.parametrize("workers", [(), ("-n1",)])
def test_expect_plan(suite, gpushard, workers):
    suite.durations(dict.fromkeys(suite.files(2, 2), 1))
    digest = json.loads(gpushard("plan", "--num-shards=2", "--json").stdout)["digest"]
    assert suite.run("--shard=1/2", f"--gpushard-expect-plan={digest}", *workers).ret == 0
    suite.ran()
    for other in (["--shard=1/3"], ["--shard=1/2", "-k", "test_0"]):
        result = suite.run(*other, f"--gpushard-expect-plan={digest}", *workers)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines([f"*expected plan {digest}*"])
    assert suite.ran() == []


@pytest.mark.parametrize("options", [(), ("-q",), ("-n1",), ("-q", "-n1")])
def test_header_and_last_line(suite, options):
    suite.durations(dict.fromkeys(suite.files(2, 2), 1.5))
    result = suite.run("--shard=2/2", *options)
    assert len([line for line in result.outlines if line.startswith("gpushard")]) == 3
    result.stdout.fnmatch_lines(
        [
            "gpushard: shard 2/2 has 2 tests in 1 file, 3.00s expected",
            "gpushard: plan ????????????, 100% with timings (.test_durations), 1 file left to*",
            "gpushard: shard 2/2 took *s, 3.00s expected",
        ]
    )


def test_plan_draws_bars_and_explains(suite, gpushard):
    suite.durations(dict.fromkeys(suite.files(2, 2), 1.5))
    assert gpushard("plan", "--num-shards=2").stdout.count("#" * 30) == 2
    why = json.loads(gpushard("plan", "--num-shards=2", "--why=test_1.py::test_0", "--json").stdout)
    assert "test_1.py::test_0" in suite.shards(2)[why["why"]["shard"] - 1]


def test_plan_without_timings_says_how_to_get_them(suite, gpushard):
    result = gpushard("plan", "--num-shards=2")
    assert result.exit_code == 2
    assert "--update-timings" in result.output


def test_a_test_that_a_plugin_makes_up_is_in_the_receipt(suite, gpushard):
    """Linters add items for files that no collector has met."""
    suite.files(1, 1)
    suite.conftest(
        """
        class Ini(pytest.File):
            def collect(self): return []

        class Lint(pytest.Item):
            def runtest(self): pass

        def pytest_collection_modifyitems(session, items):
            path = session.path / "pytest.ini"
            items.append(Lint.from_parent(Ini.from_parent(session, path=path), name="lint"))
        """
    )
    suite.shards(2)
    assert "passed: 2 tests ran exactly once" in gpushard("merge").output


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_only_asserts_that_may_run_here_are_rewritten(suite, monkeypatch, mode):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "")
    note = "\nopen('rewritten.log', 'a').write(f'{__name__[-1]}' * ('@pytest_ar' in globals()))"
    suite.write("test_a.py", "def test_a(n=2): assert n == 2" + note)
    suite.write("test_b.py", "def test_b(): assert True" + note)
    suite.write("test_c.py", "import test_a\ndef test_c(): test_a.test_a(1)" + note)
    suite.write("test_d.py", "def helper(): assert True\ndef test_d(): pass" + note)
    suite.durations({f"test_{n}.py::test_{n}": 5 if n == "c" else 1 for n in "abcd"})
    result = suite.run("--shard=1/2", f"--import-mode={mode}", "-opythonpath=.", isolated=True)
    assert (suite.ran(), "assert 1 == 2" in result.stdout.str()) == (["test_c.py::test_c"], True)
    assert set((suite.path / "rewritten.log").read_text()) == {"a", "c", "d"}
    (suite.path / "rewritten.log").unlink()
    suite.run("--shard=2/2", f"--import-mode={mode}", "-opythonpath=.", isolated=True)
    assert "b" in (suite.path / "rewritten.log").read_text()


@pytest.mark.parametrize(
    "source",
    [
        "class TestA(unittest.TestCase):\n"
        "    def __init__(self, *a): super().__init__(*a); fill(0)\n    def test_a(self): pass",
        "@pytest.mark.parametrize('n', [0], ids=fill)\ndef test_a(n): pass",
        "@pytest.fixture(params=[0], ids=fill)\ndef n(): pass\ndef test_a(n): pass",
    ],
    ids=["an instance", "ids", "a fixture's ids"],
)
def test_code_that_collection_runs_is_run_on_every_shard(suite, source):
    suite.write("registry.py", "OPS = []\ndef fill(value): OPS.append(value)")
    suite.write("test_a.py", f"import pytest, unittest\nfrom registry import fill\n{source}")
    suite.write("test_b.py", "from registry import OPS\ndef test_b(): assert not OPS")
    suite.durations({"test_a.py::test_a": 1, "test_b.py::test_b": 5})
    suite.run("--shard=1/2").assert_outcomes(failed=1)
