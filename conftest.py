"""Fixtures for the whole test suite."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["pytester"]

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

CORPUS = os.environ.get("GPUSHARD_CORPUS")
JOB_VARIABLES = (
    *("GPUSHARD_", "GITHUB_", "GITLAB_", "CI_", "BUILD", "CIRCLE_", "SEMAPHORE_", "BITBUCKET_"),
    *("SYSTEM_", "PYTORCH_TEST_", "SHARD_NUMBER", "NUM_TEST_SHARDS", "TEST_", "JOB_NAME"),
    *("PYTEST_XDIST_", "REENABLED_ISSUES"),
)


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch):
    """Hide the CI job that runs our tests from the runs that they start."""
    for name in [name for name in os.environ if name.startswith(JOB_VARIABLES)]:
        monkeypatch.delenv(name)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine whose only GPUs are the fake ones that the test gives it."""
    from tests.fakes.gpus import FakeMachine

    return FakeMachine(tmp_path / "machine", monkeypatch)


@pytest.fixture(scope="session")
def corpus():
    """The folder of other projects' real files, which stay out of this repository."""
    if not CORPUS or not Path(CORPUS).is_dir():
        pytest.skip("GPUSHARD_CORPUS does not name a folder of real-world files")
    return Path(CORPUS)


@pytest.fixture
def suite(pytester):
    """A small project to run pytest on."""
    from tests.suite import Suite

    return Suite(pytester)


@pytest.fixture
def gpushard(pytester):
    """Run the gpushard command in pytester's folder. Returns click's result."""
    from click.testing import CliRunner

    from pytest_gpushard.cli import main

    def run(*arguments):
        return CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)

    return run
