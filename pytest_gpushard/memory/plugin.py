"""Measure the tests' memory, give the scheduler what earlier runs measured, and choose ``-n``."""

import os
import sys
from collections import Counter
from collections.abc import Generator, Iterable
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import devices_in
from pytest_gpushard.memory import FOOTPRINTS, MIB, PEAKS, Footprint, Peak
from pytest_gpushard.memory.meters import (
    METERS,
    Meter,
    Use,
    context_bytes,
    host_bytes,
    most_resident,
)
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.machine import usable_cores, usable_memory
from pytest_gpushard.support.text import plural, whole_number
from pytest_gpushard.work import Manifest

if TYPE_CHECKING:
    from pytest_gpushard.memory.peaks import Recorded

_RECORDED = pytest.StashKey["Recorded"]()
_PROBLEM = pytest.StashKey[str]()
_CHOICE = pytest.StashKey[str]()
_COUNT_VARIABLES = ("PYTEST_XDIST_AUTO_NUM_WORKERS", "PYTHON_CPU_COUNT")
_GROWTH = 1.125
"""A footprint is attached again when the process has grown by this factor."""


class PeakRecorder(Feature):
    """Attaches each test's peak. It is registered once the suite imports a GPU library."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._meters: dict[str, Meter] = {}
        self._is_registered = False
        self._resident = -1

    def follow(self, package: str) -> None:
        """Start to read the allocator of a package that has been imported."""
        try:
            meter = self._meters[package] = METERS[package]()
        except Exception as error:  # Nothing that a library or a mock does may fail a test.
            self._give_up(package, error)
            return
        self._run.config.add_cleanup(meter.close)
        if not self._is_registered:
            self._is_registered = True
            self.register(self._run.config)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            self._attach([self._take(package) for package in list(self._meters)])

    def _take(self, package: str) -> Use:
        try:
            return self._meters[package].take()
        except Exception as error:
            self._give_up(package, error)
            return Use()

    def _give_up(self, package: str, error: Exception) -> None:
        self._meters.pop(package, None)
        self._run.warn(f"the GPU memory of {package} is not recorded: reading it raised {error!r}.")

    def _attach(self, uses: list[Use]) -> None:
        run = self._run
        if not (peak := sum(use.peak for use in uses)):
            return
        run.attach(PEAKS, Peak(_mib(peak), all(use.at_most for use in uses if use.peak)))
        if (resident := most_resident()) > self._resident * _GROWTH:
            self._resident = resident
            context = context_bytes(run.devices, sum(use.held for use in uses))
            run.attach(FOOTPRINTS, Footprint(_mib(host_bytes()), _mib(context)))


class AutoWorkers(Feature):
    """Answers for ``-n auto``, unless the user or another plugin does. Register it early."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_auto_num_workers(self, config: pytest.Config) -> int | None:
        from pytest_gpushard.memory.workers import choose_workers

        # A conftest's hook has come before this one. Those of other plugins come after it.
        plugins = config.pluginmanager
        others = plugins.subset_hook_caller(
            "pytest_xdist_auto_num_workers", [self, plugins.get_plugin("xdist")]
        )
        count: int | None = others(config=config)
        is_given = any(
            whole_number(os.environ.get(name, "")) is not None for name in _COUNT_VARIABLES
        )
        if count is not None or is_given or any("cpu_count=" in each for each in sys.orig_argv):
            return count
        recorded = _recorded(config, self._settings)
        devices = devices_in(os.environ) if recorded.files else []
        count, reason = choose_workers(
            usable_cores(),
            usable_memory(),
            [device.memory_bytes for device in devices],
            recorded,
            config.option.maxprocesses,
        )
        workers = plural(count, "worker")
        config.stash[_CHOICE] = f"-n {config.option.numprocesses} is {workers}, since {reason}"
        return count


def _recorded(config: pytest.Config, settings: Settings) -> "Recorded":
    """Return what earlier runs have recorded. It is read once, and a run can do without it."""
    from pytest_gpushard.memory.peaks import Recorded, load_recorded

    if _RECORDED not in config.stash:
        try:
            config.stash[_RECORDED] = load_recorded(settings)
        except GpushardError as error:
            config.stash[_RECORDED] = Recorded()
            config.stash[_PROBLEM] = f"{error} Tests start without regard to their memory."
    return config.stash[_RECORDED]


def _explain(run: Run, manifest: Manifest) -> None:
    """Say how ``-n`` was chosen, and which tests wait for room."""
    if problem := run.config.stash.get(_PROBLEM, ""):
        run.warn(problem)
    if choice := run.config.stash.get(_CHOICE, ""):
        run.add_to_header(choice)
    counts = Counter(needs.sharers for needs in manifest.needs.values() if needs.sharers)
    if counts:
        rounds = (f"{plural(counts[room], 'test')} with {room}" for room in sorted(counts))
        run.add_to_header(f"large tests run later, with fewer workers a GPU: {', '.join(rounds)}")


def _mib(size: int) -> int:
    return -(-size // MIB)


def in_main_process(run: Run) -> Iterable[Feature]:
    """Give the scheduler the recorded peaks, if workers may share a GPU."""
    if run.worker_count > 1 and run.devices:
        run.seams.gpu_memory = _recorded(run.config, run.settings).on_the_gpu()
    run.events.collected.listen(partial(_explain, run))
    return ()


def where_tests_run(run: Run) -> Iterable[Feature]:
    """Wait for a library whose allocator can be read."""
    recorder = PeakRecorder(run)
    for package in METERS:
        run.when_imported(package, partial(recorder.follow, package))
    return ()
