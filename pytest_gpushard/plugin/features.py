"""List the features, and load those that this process needs.

Without xdist, one process loads every part. With xdist, the workers load the parts that collect
and run tests, and the controller loads those that record and report.
"""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.model import CONFIRMING
from pytest_gpushard.modes import LEAK_CHECK, RERUN_DISABLED, SANITIZE, STRESS
from pytest_gpushard.plugin.fixtures import RUN, START_NOTE
from pytest_gpushard.plugin.startup import mark_as_outer_run
from pytest_gpushard.runner.api import Feature, Run, as_usage_error
from pytest_gpushard.runner.attempts import AttemptObserver
from pytest_gpushard.runner.collection.phases import PhaseSorter, warn_of_idle_globs
from pytest_gpushard.runner.collection.sequence import Collection
from pytest_gpushard.runner.ending import CompletionCheck, interrupt_on_sigterm
from pytest_gpushard.runner.imports import ImportAnnouncer
from pytest_gpushard.runner.reads import UsedFiles
from pytest_gpushard.runner.receipt import ReceiptKeeper
from pytest_gpushard.runner.review import AllowedFailures, ReportReview, SubtestLetters
from pytest_gpushard.runner.sickness import SicknessWatch
from pytest_gpushard.runner.terminal import Heartbeat, Terminal
from pytest_gpushard.settings import Settings
from pytest_gpushard.sharding.plugin import PlanGuard, PlannedOwnership

FEATURES: dict[str, Callable[[Run], object]] = {
    "affected": lambda run: run.settings.select != "all" and not run.settings.replay,
    "benchmarks": lambda run: True,
    "clocks": lambda run: True,
    "live_queue": lambda run: run.settings.queue and not run.settings.replay,
    "rerun": lambda run: (
        run.settings.replay or run.settings.resume or run.has_source or run.worker_count > 1
    ),
    "code_coverage": lambda run: run.measures_coverage,
    "disabled": lambda run: run.settings.disabled or run.group.mode == RERUN_DISABLED.name,
    "ordering": lambda run: (
        run.settings.order == "failures-first"
        and not (run.settings.replay or run.group.mode_rules.rotates)
    ),
    "leaks": lambda run: run.group.mode == LEAK_CHECK.name,
    "caches": lambda run: (
        run.settings.cache != "keep" or run.settings.keep_cache or run.settings.cache_dir
    ),
    "kernels": lambda run: run.settings.compile_ahead,
    "kernels.autotune": lambda run: True,
    "conditions": lambda run: run.runs_tests,
    "rotation": lambda run: run.group.mode_rules.rotates and not run.settings.replay,
    "stress": lambda run: run.group.mode == STRESS.name and not run.settings.replay,
    "sanitize": lambda run: run.group.mode == SANITIZE.name,
    "memory": lambda run: run.runs_tests and (run.is_distributed or run.devices),
    "flaky": lambda run: True,
    "time_spent": lambda run: True,
}
"""By folder, whether a run uses the feature. Only then is its ``plugin.py`` imported.

That module defines ``in_main_process(run)``, ``where_tests_run(run)``, or both. Each returns the
objects to register with pytest. They are called in the order of this table.
"""


def load_features(config: pytest.Config, settings: Settings) -> None:
    """Create the ``Run``, and register the runner and the features that its settings ask for."""
    if config.option.help or config.option.markers or config.getoption("cacheshow", None):
        return
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = _default_paths(config, settings) or config.args
    note = config.stash.get(START_NOTE, None)
    run = config.stash[RUN] = Run(config, settings, note.header.started if note else walltime.now())
    if note:
        run.environ, run.packages = note.environ, note.packages
    with as_usage_error(), ExitStack() as stack:
        if settings.store:  # Several features read it, and each connection may be a fetch.
            from pytest_gpushard.store.access import one_connection

            stack.enter_context(one_connection())
        parts = list(_parts(run))
    for part in parts:
        part.register(config)


def _default_paths(config: pytest.Config, settings: Settings) -> list[str]:
    if settings.replay:
        from pytest_gpushard.rerun.plugin import recorded_paths

        return recorded_paths(config, settings)
    return list(map(str, settings.paths))


def _parts(run: Run) -> Iterator[Feature]:
    if run.worker:
        from pytest_gpushard.runner.devices import device_features
        from pytest_gpushard.runner.worker import WorkerLoop

        yield WorkerLoop(run, run.worker)
        yield from device_features(run)
    else:
        yield from _in_main_process(run)
    if run.worker or not run.is_distributed:
        yield from _where_tests_run(run)
    else:
        from pytest_gpushard.runner.controller import GpushardScheduling

        yield UsedFiles(run)
        yield GpushardScheduling(run)


def _in_main_process(run: Run) -> Iterator[Feature]:
    config, settings = run.config, run.settings
    mark_as_outer_run(config)
    config.add_cleanup(settings.hide_state_dir)
    yield Terminal(run)
    run.events.collected.listen(partial(warn_of_idle_globs, run))
    if run.runs_tests:
        yield CompletionCheck(run)
        if not settings.replay:
            yield ReceiptKeeper(run, settings.runs_dir, config.stash.get(START_NOTE, None))
            yield (gpus := SicknessWatch(run))
            run.events.closed.listen(partial(_name_faulting_kernels, run, gpus))
        elif CONFIRMING in os.environ:  # Only the run that started this replay reads its receipt.
            yield ReceiptKeeper(run, Path(os.environ[CONFIRMING]), None)
        if settings.heartbeat:
            yield Heartbeat(run)
        interrupt_on_sigterm(config)
        if settings.timeout and not run.is_distributed:
            run.warn("the timeout is not enforced, since this run has no xdist worker (-n 1).")
        elif settings.timeout and config.getoption("capture", "") == "no":
            run.warn("-s shows nothing from a worker, which the timeout needs. Add -n 0.")
    yield from _of_features(run, "in_main_process")
    yield PlanGuard(run)  # After the features, which may change what is planned.


def _name_faulting_kernels(run: Run, gpus: SicknessWatch, receipt: Path, status: int) -> None:
    # The sanitizer names the kernel by itself. Any other status says that the run was cut short.
    is_wanted = run.group.mode != SANITIZE.name and status in (0, 1)
    if gpus.may_have_faulted and is_wanted and run.can_be_replayed:
        from pytest_gpushard.runner.culprits import name_faulting_kernels

        name_faulting_kernels(run, receipt)


def _where_tests_run(run: Run) -> Iterator[Feature]:
    yield Collection(run, PlannedOwnership(run))
    yield PhaseSorter(run)
    yield (observer := AttemptObserver(run))
    yield ReportReview(run)
    if run.runs_tests:
        yield ImportAnnouncer(run)
    run.events.selected.listen(partial(SubtestLetters.register_if_needed, run))
    if run.settings.disabled:
        yield AllowedFailures(run)
    features = list(_of_features(run, "where_tests_run"))
    if run.seams.repeats or run.seams.conduct:  # It would cost time in every test.
        from pytest_gpushard.runner.repeater import Repeater

        yield Repeater(run, observer)
    yield from features


def _of_features(run: Run, part: str) -> Iterator[Feature]:
    for folder, is_used in FEATURES.items():
        if is_used(run):
            module = importlib.import_module(f"pytest_gpushard.{folder}.plugin")
            if hasattr(module, part):
                yield from getattr(module, part)(run)
