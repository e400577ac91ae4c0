"""Decide which features this process loads.

Without xdist, one process loads them all. With xdist, the workers load those that collect and run
tests, and the controller loads those that record and report. A feature that only some runs use is
imported where its condition holds.
"""

import os
from functools import partial
from pathlib import Path

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.benchmarks.plugin import ClockCheck, RegressionSummary
from pytest_gpushard.clocks.plugin import ClockGuard
from pytest_gpushard.compat.coverage import PytestCov
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.plugin import FlakySummary, NewTests
from pytest_gpushard.kernels.plugin import kernel_caches
from pytest_gpushard.model import CONFIRMING, LEAK_CHECK, RERUN_DISABLED
from pytest_gpushard.plugin.fixtures import RUN, START_NOTE
from pytest_gpushard.plugin.startup import mark_as_outer_run, runs_tests
from pytest_gpushard.runner.api import Feature, Run, WorkerConfig, as_usage_error
from pytest_gpushard.runner.attempts import AttemptObserver
from pytest_gpushard.runner.collection.phases import PhaseSorter, warn_of_idle_globs
from pytest_gpushard.runner.collection.sequence import Collection
from pytest_gpushard.runner.devices import device_features
from pytest_gpushard.runner.ending import CompletionCheck, interrupt_on_sigterm
from pytest_gpushard.runner.reads import UsedFiles
from pytest_gpushard.runner.receipt import ReceiptKeeper
from pytest_gpushard.runner.review import AllowedFailures, ReportReview, SubtestLetters
from pytest_gpushard.runner.terminal import Heartbeat, Terminal
from pytest_gpushard.settings import Settings
from pytest_gpushard.sharding.plugin import PlanGuard, PlannedOwnership


def load_features(config: pytest.Config, settings: Settings) -> None:
    """Create the ``Run``, and register the features that its settings ask for."""
    if config.option.help or config.option.markers or config.getoption("cacheshow", None):
        return
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = _default_paths(config, settings) or config.args
    note = config.stash.get(START_NOTE, None)
    run = config.stash[RUN] = Run(config, settings, note.header.started if note else walltime.now())
    if note:
        run.environ = note.environ
    with as_usage_error():
        features = _in_worker(run, run.worker) if run.worker else _in_main_process(run)
    if _repeats_new_tests(run):
        features += [NewTests(run)]
    for feature in features:
        feature.register(config)


def _default_paths(config: pytest.Config, settings: Settings) -> list[str]:
    if settings.replay:
        from pytest_gpushard.rerun.plugin import recorded_paths

        return recorded_paths(config, settings)
    return list(map(str, settings.paths))


def _in_worker(run: Run, worker: WorkerConfig) -> list[Feature]:
    from pytest_gpushard.runner.worker import WorkerLoop

    return [WorkerLoop(run, worker), *device_features(run), *_where_tests_run(run)]


def _in_main_process(run: Run) -> list[Feature]:
    mark_as_outer_run(run.config)
    run.config.add_cleanup(run.settings.hide_state_dir)
    features: list[Feature] = [Terminal(run), PlanGuard(run), RegressionSummary(run)]
    run.events.collected.listen(lambda manifest: warn_of_idle_globs(run, manifest))
    if run.settings.problems:
        from pytest_gpushard.benchmarks.plugin import read_problems

        read_problems(run)
    if _uses_lists(run):
        from pytest_gpushard.disabled.plugin import read_lists

        read_lists(run)
    if _orders_files(run):
        from pytest_gpushard.ordering.plugin import find_suspects

        find_suspects(run)
    if runs_tests(run.config.option):
        features += _around_the_tests(run)
    if not run.is_distributed:
        return [*features, *_where_tests_run(run)]
    from pytest_gpushard.runner.controller import GpushardScheduling

    return [*features, UsedFiles(run), GpushardScheduling(run)]


def _around_the_tests(run: Run) -> list[Feature]:
    """Return the features that record and report, for a run that really runs tests."""
    config, settings = run.config, run.settings
    features: list[Feature] = [CompletionCheck(run), ClockGuard(run)]
    if not settings.replay:
        features += [ReceiptKeeper(run, settings.runs_dir, config.stash.get(START_NOTE, None))]
    elif CONFIRMING in os.environ:
        features += [ReceiptKeeper(run, Path(os.environ[CONFIRMING]), None)]
    if settings.queue_url:
        from pytest_gpushard.live_queue.plugin import LiveQueue

        features += [LiveQueue(run, settings.queue_url)]
    elif settings.queue and not settings.replay:
        run.warn("the queue is not used, since this run has no --shard.")
    if (settings.resume or run.has_source) and not settings.replay:
        from pytest_gpushard.rerun.plugin import Resume

        features += [Resume(run)]
    if (settings.resume or run.has_source or run.worker_count > 1) and not settings.replay:
        from pytest_gpushard.rerun.plugin import Confirmation

        features += [Confirmation(run)]
    if settings.shard and not settings.replay and (pytest_cov := PytestCov.of(config)):
        from pytest_gpushard.code_coverage.plugin import ShardCoverage

        features += [ShardCoverage(run, pytest_cov)]
    if settings.heartbeat:
        features += [Heartbeat(run)]
    if settings.mode == RERUN_DISABLED:
        from pytest_gpushard.disabled.plugin import RepeatSummary

        features += [RepeatSummary(run)]
    else:
        features += [FlakySummary(run)]
        if config.getoption("xmlpath", None):
            from pytest_gpushard.flaky.plugin import OneCasePerTest

            features += [OneCasePerTest(run)]
    if settings.mode == LEAK_CHECK:
        from pytest_gpushard.leaks.plugin import LeakSummary

        features += [LeakSummary(run)]
    interrupt_on_sigterm(config)
    if caches := kernel_caches(config, settings):
        run.seams.phase_environments.append(caches.environment)
    if settings.compile_ahead:
        from pytest_gpushard.kernels.plugin import compile_ahead

        features += [compile_ahead(config, settings).join(run)]
    if settings.timeout and not run.is_distributed:
        run.warn("the timeout is not enforced, since this run has no xdist worker (-n 1).")
    elif settings.timeout and config.getoption("capture", "") == "no":
        run.warn("-s shows nothing from a worker, which the timeout needs. Add -n 0.")
    return features


def _where_tests_run(run: Run) -> list[Feature]:
    """Return the features for a process that collects and runs tests."""
    features = [
        Collection(run, PlannedOwnership(run)),
        PhaseSorter(run),
        observer := AttemptObserver(run),
        ReportReview(run),
    ]
    run.events.selected.listen(partial(SubtestLetters.register_if_needed, run))
    if run.settings.clocks:
        features += [ClockCheck(run)]
    if run.settings.problems:
        from pytest_gpushard.benchmarks.plugin import Problems

        features += [Problems(run)]
    if _uses_lists(run):
        from pytest_gpushard.disabled.plugin import DisabledTests

        features += [DisabledTests(run), AllowedFailures(run)]
    if run.settings.mode == RERUN_DISABLED:
        from pytest_gpushard.disabled.plugin import NightlyRepeats

        features += [NightlyRepeats(run)]
    if run.settings.mode == RERUN_DISABLED or _repeats_new_tests(run):
        from pytest_gpushard.runner.repeater import Repeater

        features += [Repeater(run, observer)]
    if run.settings.mode == LEAK_CHECK:
        from pytest_gpushard.leaks.plugin import LeakCheck

        features += [LeakCheck(run)]
    if run.settings.compile_ahead and runs_tests(run.config.option):
        from pytest_gpushard.kernels.plugin import CompilationRecorder

        features += [CompilationRecorder(run)]
    if _orders_files(run):
        from pytest_gpushard.ordering.plugin import put_suspects_first

        put_suspects_first(run)
    if run.settings.replay:
        from pytest_gpushard.rerun.plugin import Replay

        features += [Replay(run)]
    elif run.settings.resume and not run.has_source:
        from pytest_gpushard.rerun.plugin import choose_reused

        run.seams.reuse = partial(choose_reused, run)
    return features


def _repeats_new_tests(run: Run) -> bool:
    return run.settings.repeat_new > 1 and not run.settings.replay


def _orders_files(run: Run) -> bool:
    # A replay must keep its recorded order.
    return run.settings.order == "failures-first" and not run.settings.replay


def _uses_lists(run: Run) -> bool:
    if run.settings.mode == RERUN_DISABLED and not run.settings.disabled:
        raise GpushardError(
            f"the mode {RERUN_DISABLED} has no list to take its tests from. "
            "Give --gpushard-disabled=PATH_OR_URL."
        )
    return bool(run.settings.disabled)
