"""The mode stress, with the real NumPy and Triton."""

import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest

from pytest_gpushard.conditions import CONDITIONS
from pytest_gpushard.model import EXPLANATIONS
from pytest_gpushard.stress import STRESSED
from tests.fakes import needs_triton

STRESS = "--gpushard-mode=stress", "--tb=line"

# Each of these passes a plain run.
PLANTED = """
    import collections, functools, os, random, types, unittest
    import helper, numpy, pytest
    from numpy.random import seed

    OWN, RUNS = numpy.random.default_rng(0), collections.Counter()
    HOLDER = types.SimpleNamespace(own={"cpu": type("Own", (random.Random,), {})(0)})
    FULL = RuntimeError("rank 0 failed.\\nCUDA out of memory.")
    made_once = functools.cache(lambda: numpy.random.default_rng(0))

    @pytest.fixture(scope="module")
    def shared(): return random.Random(0).random()

    def test_seed_of_numpy():
        seed(0)
        numpy.testing.assert_allclose(numpy.random.rand(2), 0.5, rtol=0, atol=0.4)

    def test_seed_of_a_generator(): assert numpy.random.default_rng(0).random() > 0.3
    def test_seed_as_a_list(): assert numpy.random.RandomState([1, 2, 3]).rand() > 0.3
    def test_seed_of_a_global(): assert OWN.random() > 0.3
    def test_seed_of_an_attribute(): assert HOLDER.own["cpu"].random() > 0.3
    def test_seed_of_a_cache(): assert made_once().random() > 0.3
    @pytest.mark.parametrize("own", [random.Random(0)])
    def test_seed_of_a_parameter(own): assert own.random() > 0.3
    def test_seed_of_a_fixture(shared): assert shared > 0.3

    @pytest.fixture(scope="module")
    def checked_late():
        value = random.Random(0).random()
        yield
        assert value > 0.3

    def test_seed_of_a_teardown(checked_late): pass

    class TestCase(unittest.TestCase):
        def test_seed_in_a_subtest(self):
            with self.subTest(): assert random.Random(0).random() > 0.3

    def test_nondeterministic():
        RUNS["race"] += 1
        assert RUNS["race"] < 3 or os.urandom(1)[0] > 100

    def test_unknown():
        RUNS["worn"] += 1
        assert RUNS["worn"] < 3

    def test_unknown_that_seldom_passes():
        RUNS["seldom"] += 1
        assert RUNS["seldom"] in (1, 7)

    def is_lucky(name):
        # Count the tries from the first unlucky one on.
        lucky = random.Random(0).random() > 0.3
        RUNS[name] += bool(RUNS[name] or not lucky)
        return lucky

    def test_unknown_beside_another_error():
        lucky = is_lucky("error")
        if RUNS["error"] % 7 == 6: raise OSError("the disk is full")
        assert lucky

    def test_unknown_beside_another_assert():
        lucky = is_lucky("assert")
        assert RUNS["assert"] % 7 != 6
        assert lucky

    def test_unknown_on_a_crowded_gpu():
        RUNS["crowded"] += 1
        if RUNS["crowded"] % 3 == 0: raise ValueError("no launch") from FULL

    def test_seed_before_the_line_that_cannot_be_repeated():
        RUNS["early"] += 1
        drawn = random.Random(0).random()
        if RUNS["early"] == 2: RUNS["unlucky"] = drawn
        assert drawn != RUNS["unlucky"]
        assert RUNS["early"] == 1

    def test_nondeterministic_after_its_first_try():
        RUNS["lost"] += 1
        if RUNS["lost"] > 1:
            assert RUNS["lost"] % 5
            numpy.testing.assert_allclose(2.0 ** os.urandom(1)[0], 0, atol=0.1)

    def test_not_repeatable_with_changing_errors():
        RUNS["slots"] += 1
        name = "".join(chr(97 + each % 26) for each in os.urandom(8))
        if RUNS["slots"] > 8: raise RuntimeError("no slot is free")
        if RUNS["slots"] > 1: raise ValueError(f"{name} is registered already")

    def test_not_repeatable_with_fixed_values():
        RUNS["both"] += 1
        drawn = random.Random(0).random()
        assert drawn > 0.5
        assert drawn == 0.8444218515250481
        assert RUNS["both"] == 1

    def test_not_repeatable_with_a_growing_error():
        RUNS["sum"] += 1
        numpy.testing.assert_allclose(RUNS["sum"], 1)

    def test_seed_in_a_later_try_before_that_line():
        RUNS["later"] += 1
        drawn = random.Random(0).random()
        assert RUNS["later"] == 2 or drawn > 0.5
        assert RUNS["later"] == 1

    class TestUnrepeatable(unittest.TestCase):
        def test_seed_before_a_like_assertion(self):
            RUNS["like"] += 1
            self.assertEqual(random.Random(0).random() > 0.3, True)
            self.assertEqual(RUNS["like"], 1)

        @pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="the first failure ends it")
        def test_seed_after_a_subtest(self):
            RUNS["subtest"] += 1
            with self.subTest(): assert RUNS["subtest"] == 1
            with self.subTest(): assert random.Random(0).random() > 0.3

    def test_seed_in_a_helper_that_cannot_be_repeated(): helper.check_and_register()

    def test_nondeterministic_before_the_line_that_cannot_be_repeated():
        RUNS["racing"] += 1
        assert RUNS["racing"] < 4 or RUNS["racing"] % 4
        assert RUNS["racing"] == 1

    @pytest.fixture(scope="module")
    def racing():
        RUNS["set-up"] += 1
        assert RUNS["set-up"] % 2
        return random.random()

    def test_nondeterministic_fixture_that_fails_before_it_draws(racing): pass

    def test_fixed_values(shared): assert shared == random.Random(0).random() == 0.8444218515250481

    def test_not_repeatable():
        RUNS["once"] += 1
        assert RUNS["once"] == 1

    def test_right(): assert random.Random(0).random() == random.Random(0).random()

    @pytest.mark.xfail
    def test_xfail(): assert 0
"""
HELPER = """
    import random
    NAMES = []
    def check_and_register():
        assert random.Random(0).random() > 0.3
        assert not NAMES
        NAMES.append("op")
"""


def finals(suite):
    return {each.key.rpartition("::test_")[2]: each for each in suite.receipt().attempts}


def test_stress_fails_the_bugs_with_their_causes_and_only_notes_the_rest(suite, gpushard):
    suite.write("test_a.py", PLANTED)
    suite.write("helper.py", HELPER)
    result = suite.run(*STRESS, "--reruns=3", isolated=True)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "CAUSE *test_seed_of_numpy - seed: * times the tolerance (rtol=0, atol=0.4). *atol=*",
            "1 test failed under every other seed, *",
            "  test_a.py::test_fixed_values",
        ]
    )
    runs, attempts = Counter(suite.ran()), finals(suite)
    assert (runs["test_a.py::test_right"], runs["test_a.py::test_xfail"]) == (50, 1)
    assert len(attempts) == len(suite.receipt().attempts)
    if not hasattr(pytest, "Subtests"):
        assert attempts.pop("seed_after_a_subtest").outcome == "skipped"
    for name, attempt in attempts.items():
        cause = name.partition("_")[0]
        is_bug = cause in ("seed", "nondeterministic", "unknown")
        assert [each.cause for each in EXPLANATIONS.of(attempt)] == [cause] * is_bug, name
        assert attempt.failed == is_bug
    merged = gpushard("merge", "--update-timings", "--json")
    assert merged.exit_code == 1
    (group,) = json.loads(merged.stdout)["groups"]
    notes = {key: each["note"] for key, each in group["stress"].items() if each["note"]}
    assert notes == {
        "test_a.py::test_fixed_values": "fixed-values",
        "test_a.py::test_not_repeatable": "not-repeatable",
        "test_a.py::test_not_repeatable_with_changing_errors": "not-repeatable",
        "test_a.py::test_not_repeatable_with_a_growing_error": "not-repeatable",
        "test_a.py::test_not_repeatable_with_fixed_values": "not-repeatable",
    }
    assert not (suite.path / "gpushard-timings.json").exists()
    assert "test_a.py" not in gpushard("flaky").output


def test_failed_subtests_of_other_seeds_do_not_fail_a_test_with_fixed_values(suite):
    if not hasattr(pytest, "Subtests"):
        pytest.skip("this pytest has no subtests")
    suite.write(
        "test_a.py",
        """
        import random
        def test_fixed(subtests):
            with subtests.test(): assert random.Random(0).random() == 0.8444218515250481
        """,
    )
    assert suite.run(*STRESS, "--gpushard-repeats=3", "-n0").ret == 0
    assert STRESSED.of(finals(suite)["fixed"]) == ((3, "fixed-values"),)


def test_only_a_fixture_that_stress_has_used_up_skips_its_later_tests(suite):
    suite.write(
        "test_a.py",
        """
        import random, pytest
        NAMES = []
        def register(name):
            assert name not in NAMES
            NAMES.append(name)
            return random.random()

        @pytest.fixture(scope="module", params="ab")
        def shared(request): return register(request.param)
        @pytest.fixture(scope="module")
        def broken(): raise OSError
        @pytest.fixture
        def own(): return register("own")

        def test_broken(broken): pass
        def test_shared(shared): pass
        def test_own(own): pass
        def test_shared_again(shared): pass
        def test_own_again(own): pass
        def test_broken_again(broken): pass
        @pytest.mark.parametrize("shared", ["c"], indirect=True)
        def test_other_value(shared): assert 0
        @pytest.mark.parametrize("shared", ["d"])
        def test_no_fixture(shared): assert 0
        """,
    )
    result = suite.run(*STRESS, "-n0", "-rs")
    result.stdout.fnmatch_lines(["*stress cannot set up the fixture shared a second time"])
    assert {name: each.outcome for name, each in finals(suite).items()} == {
        **dict.fromkeys(["shared[a]", "shared[b]", "own"], "passed"),
        **dict.fromkeys(["broken", "broken_again", "own_again"], "error"),
        **dict.fromkeys(["shared_again[a]", "shared_again[b]"], "skipped"),
        **dict.fromkeys(["other_value[c]", "no_fixture[d]"], "failed"),
    }


def test_a_fixture_that_never_works_is_not_set_up_for_every_test(suite):
    suite.write(
        "test_a.py",
        """
        import unittest, pytest
        def set_up(error):
            with open("set-ups", "a") as log: print(type(error).__name__, file=log)
            raise error

        @pytest.fixture(scope="module", params=[OSError(), pytest.skip.Exception()])
        def shared(request): set_up(request.param)
        @pytest.mark.parametrize("n", range(3))
        def test_it(shared, n): pass

        class TestCase(unittest.TestCase):
            @classmethod
            def setUpClass(cls): set_up(unittest.SkipTest())
            def test_one(self): pass
            def test_two(self): pass
        """,
    )
    suite.run(*STRESS, "-n0").assert_outcomes(errors=3, skipped=5)
    set_ups = Counter((suite.path / "set-ups").read_text().split())
    assert set_ups == {"OSError": 8, "Skipped": 1, "SkipTest": 1}


def test_a_finding_does_not_fail_the_later_tests_of_a_used_up_fixture(suite):
    suite.write(
        "test_a.py",
        """
        import itertools, random, pytest
        SET_UPS = itertools.count()
        @pytest.fixture(scope="module")
        def shared():
            assert random.Random(0).random() > 0.3
            assert not next(SET_UPS)
        def test_first(shared): pass
        def test_later(shared): pass
        """,
    )
    suite.run(*STRESS, "-n0").assert_outcomes(errors=1, skipped=1)


def test_the_tests_of_a_used_up_fixture_take_turns_from_night_to_night(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import itertools, random, pytest
        SET_UPS = itertools.count()
        @pytest.fixture(scope="module")
        def shared():
            if next(SET_UPS): raise OSError(f"port {next(SET_UPS)} is taken")
            return random.random()
        @pytest.mark.parametrize("n", range(3))
        def test_it(shared, n): pass
        """,
    )
    checked = []
    for _ in range(3):
        shutil.rmtree(suite.path / ".gpushard", ignore_errors=True)
        result = suite.run(*STRESS, "--gpushard-repeats=2", "-n1")
        result.stdout.fnmatch_lines(["*stress checked 1 of 3 tests, 2 could not be checked."])
        checked += [name for name, each in finals(suite).items() if each.passed]
        assert gpushard("merge", "--update-timings").exit_code == 0
    assert sorted(checked) == ["it[0]", "it[1]", "it[2]"]


def test_a_search_that_the_budget_has_stopped_excuses_no_failure(suite):
    suite.write(
        "test_a.py",
        """
        import itertools
        from pytest_gpushard import walltime
        RUNS = itertools.count(1)
        def test_slow():
            if (run := next(RUNS)) == 8:
                walltime.now = lambda real=walltime.now: real() + 7200
            assert run == 1
        """,
    )
    result = suite.run(*STRESS, "-n0", isolated=True)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["CAUSE *test_slow - unknown: *the time budget was used up."])


def test_the_budget_drops_no_failure_before_the_line_that_cannot_be_repeated(suite):
    suite.write(
        "test_a.py",
        """
        import itertools, random
        from pytest_gpushard import walltime
        RUNS, UNLUCKY = itertools.count(1), []
        def test_slow():
            drawn = random.Random(0).random()
            if (run := next(RUNS)) == 2:
                UNLUCKY.append(drawn)
                walltime.now = lambda real=walltime.now: real() + 7200
            assert drawn not in UNLUCKY
            assert run == 1
        """,
    )
    result = suite.run(*STRESS, "-n0", isolated=True)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["CAUSE *test_slow - seed: *"])


def test_the_budget_ends_the_tries_and_a_timed_test_runs_once(suite):
    suite.write(
        "test_a.py",
        """
        import pytest
        def test_plain(): pass
        @pytest.mark.gpu_regression
        def test_timed(): pass
        """,
    )
    assert suite.run(*STRESS, "--gpushard-time-budget=0.001", "-n0").ret == 0
    notes = {name: STRESSED.of(each) for name, each in finals(suite).items()}
    assert notes == {"plain": ((1, "cut-short"),), "timed": ((1, "timed"),)}


@needs_triton
def test_every_config_gets_a_turn_and_a_new_process_restores_the_wrong_one(
    suite, gpushard, monkeypatch
):
    shutil.copy(Path(__file__).parents[1] / "fakes" / "tuned_kernel.py", suite.path)
    suite.write(
        "test_a.py",
        """
        import pytest
        from tuned_kernel import launch
        @pytest.fixture(scope="module")
        def total(): return launch(7)
        def test_fixture(total): assert total.block != 2
        def test_wrong():
            total = launch(5)
            assert total.block != 2 or total.is_timed  # Tuning leaves the right output behind.
        def test_right(): assert launch(6).block != 1  # That one does not fit the GPU.
        """,
    )
    result = suite.run(*STRESS, "--gpushard-repeats=1", "-n0", isolated=True)
    result.stdout.fnmatch_lines(
        ["CAUSE *test_wrong - autotune-config: It fails when tuned_kernel.add runs with block: 2,*"]
    )
    attempts = finals(suite)
    assert EXPLANATIONS.of(attempts["fixture"])[0].cause == "autotune-config"
    assert STRESSED.of(attempts["right"]) == ((3, ""),)
    assert attempts["right"].passed
    assert CONDITIONS.of(attempts["wrong"])[0].configs[0].config.startswith("block: 2,")
    replay = f"--gpushard-replay={suite.receipt().source}"
    suite.run("test_a.py::test_wrong", replay, isolated=True).assert_outcomes(failed=1)
    monkeypatch.setenv("PYTEST_ADDOPTS", shlex.join(suite.arguments()))
    found = gpushard("bisect", "test_a.py::test_wrong", "--json")
    assert json.loads(found.stdout)["cause"] == "autotune-config"


def test_a_pass_in_a_re_run_does_not_make_up_for_a_finding(suite, gpushard, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    suite.write("test_a.py", "import os\ndef test(): assert not os.path.exists('unlucky')")
    arguments, unlucky = (*STRESS, "--gpushard-repeats=1", "-n0"), suite.write("unlucky", "")
    assert suite.run(*arguments).ret == gpushard("merge").exit_code == 1
    unlucky.unlink()
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    assert suite.run(*arguments).ret == 0
    merged = gpushard("merge")
    assert merged.exit_code == 1
    assert "1 test failed a try, and passed when the job ran again" in merged.output
    suite.receipt_paths()[0].unlink()  # As after "Re-run all jobs".
    assert "1 test failed a try in an earlier attempt" in gpushard("merge").output


@needs_triton
def test_a_kernel_with_one_config_needs_no_hashable_key(suite):
    shutil.copy(Path(__file__).parents[1] / "fakes" / "tuned_kernel.py", suite.path)
    suite.write(
        "test_a.py",
        """
        import numpy, triton
        from tuned_kernel import Autotuner, Launcher, Total, add
        def test_it():
            configs = [triton.Config({"block": 2})]
            tuner = Autotuner(Launcher(), add.arg_names, configs, ["size"], None, None, do_bench=id)
            tuner.run(Total(), numpy.ones(1))
        """,
    )
    suite.run("--gpushard-mode=stress", isolated=True).assert_outcomes(passed=1)
