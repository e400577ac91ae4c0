"""Run a worker's tests again from its receipt."""

import pytest


@pytest.fixture
def receipt(suite):
    """Of shard 1, where an order that collection would not give makes a test fail."""
    suite.write("test_a.py", "import os\ndef test_victim(): assert not os.path.exists('mess')")
    suite.write("test_b.py", "def test_culprit(): open('mess', 'w').close()")
    suite.write("test_0.py", "def test_later(): pass")
    suite.write("test_other.py", "open('imported', 'w').close()\ndef test(): pass")
    tests = ["test_a.py::test_victim", "test_b.py::test_culprit", "test_0.py::test_later"]
    suite.durations(dict.fromkeys(tests, 1) | {"test_other.py::test": 2.5})
    suite.conftest("def pytest_collection_modifyitems(items): items.reverse()")
    suite.write("pyproject.toml", "[tool.gpushard.configs.h100]\nenv = {GPU = 'h100'}")
    assert any(suite.run(f"--shard={n}/2", "--gpushard-config=h100", "-n1").ret for n in (1, 2))
    for name in ("mess", "imported", "ran.log", "spans.log"):
        (suite.path / name).unlink(missing_ok=True)
    suite.conftest("")
    return suite.receipt_paths()[-1]


def test_the_recorded_order_up_to_the_failure(suite, receipt):
    receipts = suite.receipt_paths()
    suite.run(f"--gpushard-replay={receipt}", "-n2").assert_outcomes(
        passed=1, failed=1, deselected=2
    )
    assert suite.ran() == ["test_b.py::test_culprit", "test_a.py::test_victim"]
    assert suite.spans()["test_victim"].environ["GPU"] == "h100"
    assert (suite.path / "imported").exists()
    assert suite.receipt_paths() == receipts


def test_another_end_and_bad_choices(suite, receipt):
    replay = f"--gpushard-replay={receipt}"
    suite.run(replay, "--gpushard-replay-until=test_0.py::test_later")
    assert len(suite.ran()) == 3
    for arguments, message in (
        ([replay, "--gpushard-replay-worker=gw9"], "Its workers are gw0"),
        ([replay, "--gpushard-replay-until=test_x.py::test"], "no attempt of"),
        ([replay, "-k", "culprit"], "was not collected"),
        (["--gpushard-replay=pytest.ini"], "not a receipt"),
    ):
        result = suite.run(*arguments)
        assert (result.ret, message in result.stderr.str()) == (pytest.ExitCode.USAGE_ERROR, True)

    # A test that is named runs alone, and features get its failed attempt.
    (suite.path / "mess").unlink()
    suite.conftest(
        """
        from pytest_gpushard.rerun.plugin import replayed_failures
        from pytest_gpushard.plugin.fixtures import RUN
        def pytest_terminal_summary(config):
            failures = replayed_failures(config.stash[RUN])
            print("replayed:", [(key, each.outcome) for key, each in failures.items()])
        """
    )
    replay = f"--gpushard-replay={receipt}"
    result = suite.run("test_a.py::test_victim", replay)
    result.assert_outcomes(passed=1)
    assert "replayed: [('test_a.py::test_victim', 'failed')]" in result.stdout.lines
    # This one ran after the first failure, where a replay of the order would end.
    result = suite.run("test_0.py::test_later", replay)
    result.assert_outcomes(passed=1)
    assert "replayed: []" in result.stdout.lines
    assert "no attempt of" in suite.run("test_other.py::test", replay).stderr.str()
