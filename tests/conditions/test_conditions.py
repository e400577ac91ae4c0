"""A failure's random state is recorded, replayed, and varied by ``gpushard bisect``."""

import json
import shlex

import pytest

from pytest_gpushard.conditions import CONDITIONS

DRAWS = """
    import os, random
    import numpy, pytest

    OWN = numpy.random.default_rng()

    def note(*values):
        print(*values, file=open("drawn.log", "a"))

    @pytest.fixture(scope="module")
    def shared(): return random.random()

    def test_earlier(shared): numpy.random.normal()

    def test_draws(shared):
        note(shared, random.gauss(0, 1), numpy.random.normal(), OWN.random())
        note(numpy.random.default_rng().random())
        assert 0

    def test_draws_nothing(): assert 0

    def test_crashes():
        note(random.random(), numpy.random.rand())
        if os.path.exists("crash"): os._exit(1)
"""


def drawn(suite):
    lines = (suite.path / "drawn.log").read_text().splitlines()
    (suite.path / "drawn.log").unlink()
    return lines


def test_a_replay_draws_what_the_failure_drew_even_after_a_crash(suite):
    suite.write("test_a.py", DRAWS)
    crash = suite.write("crash", "")
    suite.run("--gpushard", "-n1", isolated=True).assert_outcomes(passed=1, failed=3)
    recorded, receipt = drawn(suite), suite.receipt()
    assert [bool(CONDITIONS.of(each)) for each in receipt.attempts] == [False, True, False, True]
    crash.unlink()
    tests = "test_a.py::test_draws", "test_a.py::test_crashes"
    suite.run(*tests, f"--gpushard-replay={receipt.source}", isolated=True)
    assert drawn(suite) == recorded
    suite.run(f"--gpushard-replay={receipt.source}", isolated=True)
    assert drawn(suite) == recorded[:2]


def test_a_damaged_state_gets_a_warning(suite):
    suite.write("test_a.py", "import random\ndef test(): assert random.random() > 1")
    suite.run("--gpushard")
    (path,) = suite.receipt_paths()
    state = CONDITIONS.of(suite.receipt().attempts[0])[0].generators["random"]
    path.write_text(path.read_text().replace(state, state[:100]))
    result = suite.run(f"--gpushard-replay={path}")
    result.assert_outcomes(failed=1)
    assert "the recorded random state cannot be restored" in result.stdout.str()


@pytest.mark.parametrize("failure", ["assert not is_unlucky", "is_unlucky and os._exit(1)"])
def test_bisect_names_the_seed_of_a_failure_of_stress_and_its_command_always_fails(
    suite, gpushard, failure, monkeypatch
):
    if "exit" in failure:  # Each crash costs a process.
        monkeypatch.setattr("pytest_gpushard.conditions.causes._SAME", 2)
        monkeypatch.setattr("pytest_gpushard.conditions.causes._SEEDS", 6)
        monkeypatch.setattr("pytest_gpushard.conditions.causes._TURNS", "BA")
    suite.write(
        "test_a.py",
        f"""
        import os, random
        def test():
            random.seed(0)
            is_unlucky = random.random() < 0.2
            {failure}
        """,
    )
    assert suite.run("--gpushard-mode=stress", "--gpushard-repeats=200").ret == 1
    found = json.loads(gpushard("bisect", "test_a.py::test", "--json").stdout)
    assert (found["verdict"], found["cause"]) == ("flaky-alone", "seed")
    assert suite.run(*shlex.split(found["command"])[1:], isolated=True).ret == 1
    suite.run("test_a.py::test").assert_outcomes(passed=1)


def test_on_a_gpu_bisect_looks_for_the_cause_of_a_test_that_always_fails(suite, gpushard, machine):
    machine.nvidia(1)
    suite.write(
        "test_a.py", "import random\ndef test(): random.seed(0); assert random.random() < .8"
    )
    suite.run("--gpushard", isolated=True)
    found = json.loads(gpushard("bisect", "test_a.py::test", "--json").stdout)
    assert (found["verdict"], found["cause"]) == ("fails-alone", "seed")


def test_recording_meets_no_mock_and_bears_any_global(suite):
    suite.write(
        "test_a.py",
        """
        from unittest.mock import patch
        import numpy.random, pytest

        class Unhashable(type):
            def __eq__(cls, other): return cls is other
        ODD = Unhashable("Odd", (), {})()

        @pytest.fixture(scope="module")
        def mocks():
            with patch("random.getstate") as one, patch("numpy.random.get_state") as other:
                yield one, other

        def test(mocks):
            with patch("os.getpid") as getpid: numpy.random.default_rng()
            assert not any(each.called for each in (*mocks, getpid))
        """,
    )
    suite.run("--gpushard", isolated=True).assert_outcomes(passed=1)


def test_a_replay_restores_the_seed_of_pytest_randomly(suite):
    pytest.importorskip("pytest_randomly")
    suite.write("test_a.py", DRAWS)
    # Being the last test, it also tears its wider fixture down.
    suite.run("test_a.py::test_draws", "--gpushard", beside=["randomly"])
    recorded = drawn(suite)
    suite.run(f"--gpushard-replay={suite.receipt().source}", beside=["randomly"])
    assert drawn(suite) == recorded
