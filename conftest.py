"""Fixtures for the whole test suite."""

import functools
import gc
import importlib
import importlib.metadata
import os
import pkgutil
import shutil
import signal
import sys
import uuid
from contextlib import ExitStack, closing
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
NOT_IMPORTED = (
    *(".__main__", ".triton_recipes", ".triton_compiler", ".triton_tuner"),
    *(".triton_names", ".triton_keys"),
)
JOB_VARIABLES = (
    *("GPUSHARD_", "GITHUB_", "GITLAB_", "CI_", "BUILD", "CIRCLE_", "SEMAPHORE_", "BITBUCKET_"),
    *("SYSTEM_", "PYTORCH_TEST_", "SHARD_NUMBER", "NUM_TEST_SHARDS", "TEST_", "JOB_NAME"),
    *("PYTEST_XDIST_", "RUNNER_", "REENABLED_ISSUES"),
)


@pytest.fixture(scope="session", autouse=True)
def _imported_once(_gpus_are_read_only):
    """pytester forgets what a run in this process imports, so each would import it all again."""
    from tests.fakes.site import shortcuts

    for name in ("pytest_gpushard", "xdist"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            # Triton is slow to import, and its tests start their own processes.
            if not module.name.endswith(NOT_IMPORTED):
                importlib.import_module(module.name)
    for name in ("multiprocessing", "sqlite_utils"):
        importlib.import_module(name)
    gc.freeze()  # The collector need not visit these modules and our own tests again.
    gc.set_threshold(shortcuts.GC_THRESHOLD)


@pytest.fixture(scope="session", autouse=True)
def _own_temporary_folders(tmp_path_factory):
    """Beside ours, those of our tests' runs would make ours old, for a later run to delete."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path_factory.mktemp("inner")))
        yield


@pytest.fixture(autouse=True)
def _files_kept_only_on_failure(request):
    """Files are quick to delete before they reach the disk. A later run would need minutes."""
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        return
    fixtures = request.node.funcargs
    folders = [fixtures["pytester"].path] if "pytester" in fixtures else []
    folders += [fixtures["tmp_path"]] if "tmp_path" in fixtures else []
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)  # Or the next test could get this path, and meet stale caches.


@pytest.fixture(autouse=True)
def _shortcuts(request):
    from tests.fakes.site import shortcuts

    with pytest.MonkeyPatch.context() as patch:
        is_real = request.path.name.startswith("test_real_gpu")
        if not is_real and "no_shortcuts" not in request.fixturenames:
            patch.setenv(shortcuts.VARIABLE, "1")
            shortcuts.quicken_metadata(importlib.metadata.Distribution, patch.setattr)
        yield


@pytest.fixture(scope="session", autouse=True)
def _warm_python(_gpus_are_read_only):
    """Fork the pytest processes of the tests that take shortcuts from a server with the guards."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            from tests.fakes.site.warm_python import Servers

            servers = stack.enter_context(closing(Servers(os.environ["PYTHONPATH"])))
            servers.install(stack.enter_context(pytest.MonkeyPatch.context()).setattr)
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A job in a shell's background ignores SIGINT, and would pass that on to our processes."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def no_shortcuts():
    """Let the test's processes start and end as a user's do. See ``tests/fakes/site``."""


@pytest.fixture(autouse=True)
def _outside_any_job(_gpus_are_hidden, monkeypatch):
    """Hide the CI job that runs our tests from the runs that they start."""
    for name in [name for name in os.environ if name == "CI" or name.startswith(JOB_VARIABLES)]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session", autouse=True)
def _gpus_are_read_only(tmp_path_factory):
    from tests.fakes import guard
    from tests.fakes.site import read_only_nvml

    read_only_nvml.install()
    with pytest.MonkeyPatch.context() as patch:
        guard.forbid_setting(tmp_path_factory.mktemp("read-only-tools"), patch)
        yield


@pytest.fixture(scope="session")
def _dead_ends(tmp_path_factory):
    from tests.fakes import guard

    folder = tmp_path_factory.mktemp("dead-ends")
    guard.write_dead_ends(folder)
    return folder


@pytest.fixture(autouse=True)
def _gpus_are_hidden(request, _gpus_are_read_only, _dead_ends):
    from tests.fakes import guard

    # A patch of its own, which a test's monkeypatch.undo() leaves in place.
    with pytest.MonkeyPatch.context() as patch:
        if not request.path.name.startswith("test_real_gpu"):
            guard.hide_gpus(_dead_ends, patch)
        yield


@pytest.fixture(scope="session")
def _lock_dirs(tmp_path_factory):
    return tmp_path_factory.mktemp("locks")


@pytest.fixture(autouse=True)
def lock_dir(_outside_any_job, _lock_dirs, monkeypatch):
    """Where this test's runs keep leases and records. The variable turns no plugin on."""
    folder = _lock_dirs / uuid.uuid4().hex
    monkeypatch.setenv("GPUSHARD_DEFAULT_LOCK_DIR", str(folder))
    monkeypatch.setenv("TRITON_HOME", f"{folder}-triton")  # Leave the user's own cache alone.
    return folder


@pytest.fixture(scope="session")
def nvml_stand_in(tmp_path_factory):
    """A function that gives the folder of our libnvidia-ml.so.1, built when first asked for."""
    from tests.fakes.gpus import build_nvml

    return functools.cache(lambda: build_nvml(tmp_path_factory.mktemp("nvml")))


@pytest.fixture(scope="session")
def _no_cuda(tmp_path_factory):
    return tmp_path_factory.mktemp("no-cuda")


@pytest.fixture
def machine(tmp_path, monkeypatch, nvml_stand_in, _no_cuda):
    """A machine whose only GPUs are the fake ones that the test gives it."""
    from tests.fakes.gpus import FakeMachine

    return FakeMachine(tmp_path / "machine", monkeypatch, nvml_stand_in, _no_cuda)


@pytest.fixture(scope="session")
def _toolkit(tmp_path_factory):
    from tests.fakes.toolkit import build_toolkit

    return build_toolkit(tmp_path_factory.mktemp("toolkit"))


@pytest.fixture
def fake_sanitizer(_toolkit, monkeypatch):
    """Let the mode sanitize run, with a fake compute-sanitizer and a fake driver."""
    from tests.fakes.toolkit import install_toolkit

    install_toolkit(_toolkit, monkeypatch)


@pytest.fixture
def valkey_server(tmp_path):
    """A real server of this test's own."""
    from tests.fakes.valkey import ValkeyServer

    with ValkeyServer(tmp_path) as server:
        yield server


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
