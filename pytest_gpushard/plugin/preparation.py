"""Prepare a run that uses the plugin, before the first conftest is imported."""

import os
import sys
from argparse import Namespace

import pytest

from pytest_gpushard import skip_assertion_rewriting
from pytest_gpushard.affected import TRACING
from pytest_gpushard.caches import OUR_DEFAULTS
from pytest_gpushard.model import CONFIRMING
from pytest_gpushard.modes import mode_named
from pytest_gpushard.plugin.fixtures import START_NOTE
from pytest_gpushard.plugin.options import end_of_options
from pytest_gpushard.plugin.startup import OUTER_RUN
from pytest_gpushard.runner.api import as_usage_error, runs_tests
from pytest_gpushard.runner.reads import watch_reads
from pytest_gpushard.runner.receipt import StartNote
from pytest_gpushard.settings import Settings

_IN_PROCESS = ("usepdb", "trace", "setuponly", "setupplan", "setupshow", "showfixtures")
"""Options that show nothing from within a worker."""


def prepare(config: pytest.Config, args: list[str], settings: Settings) -> None:
    """Do what must precede the first conftest: set variables, leave a start note, choose ``-n``."""
    known = config.known_args_namespace
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in settings.env:
        patch.setenv(name, os.environ.get(name, value))
    if known.help or known.collectonly:
        return
    watch_reads(config)
    # A worker has its caches from the controller, but cannot tell yet that it is one.
    if OUTER_RUN not in os.environ:
        is_new_run = runs_tests(known) and not settings.replay
        if is_new_run:
            config.stash[START_NOTE] = StartNote(config, settings)
        if settings.cache != "keep" or settings.keep_cache:
            from pytest_gpushard.caches.plugin import kernel_caches

            with as_usage_error():
                kernel_caches(config, settings)
        elif settings.cache_dir and runs_tests(known):
            from pytest_gpushard.caches.plugin import cache_keeper

            cache_keeper(config, settings)
        if hasattr(known, "numprocesses"):
            _choose_workers(known, args, settings)
            if known.numprocesses in ("auto", "logical"):
                from pytest_gpushard.memory.plugin import AutoWorkers

                AutoWorkers(settings).register(config)
            if known.numprocesses and runs_tests(known):
                _prepare_controller(config, settings)
        # Tracing would only slow down the imports of a controller.
        if is_new_run and settings.select != "all" and not getattr(known, "numprocesses", None):
            _start_tracing(config)
        if settings.compile_ahead and runs_tests(known):
            from pytest_gpushard.kernels.plugin import compile_ahead

            compile_ahead(config, settings)


def prepare_worker(config: pytest.Config, *, learns: bool) -> None:
    """Do what must precede a worker's first conftest. It does not have the run's settings yet."""
    from pytest_gpushard.runner.channel import ImportReporter
    from pytest_gpushard.runner.devices import keep_one_jax_fraction

    skip_assertion_rewriting()  # A forked worker has not run the package's __init__.
    # As pytest-cov starts, it would erase the data of the workers that have ended.
    config.known_args_namespace.cov_append = True
    keep_one_jax_fraction()
    if os.environ.pop(TRACING, None):
        _start_tracing(config)
    if OUR_DEFAULTS in os.environ:
        from pytest_gpushard.caches.defaults import give_way_to_setdefault

        config.add_cleanup(give_way_to_setdefault())
    ImportReporter(config, learns=learns).register(config)


def _start_tracing(config: pytest.Config) -> None:
    from pytest_gpushard.affected.plugin import start_tracing

    start_tracing(config, watch_reads(config))


def _prepare_controller(config: pytest.Config, settings: Settings) -> None:
    from pytest_gpushard.runner.controller import UnusedLibraries
    from pytest_gpushard.runner.launcher import Launcher

    launcher = Launcher.of(config, settings)
    launcher.start_early()
    # Only where pytest is the whole program may we change how the process collects and exits.
    is_whole_program = list(config.invocation_params.args) == sys.argv[1:]
    if is_whole_program and (launcher.learns or launcher.libraries):
        UnusedLibraries().register(config)


def _choose_workers(known: Namespace, args: list[str], settings: Settings) -> None:
    """Add ``-n`` where the settings need it, to the arguments, which pytest-cov reads early."""
    # Only a test in another process can be killed at its timeout, or crash without ending the run.
    mode = mode_named(settings.mode)
    needs_recovery = settings.timeout or mode.repeats_tests
    # A test in this process could block a queue's heartbeat, or escape the mode's checker.
    needs_worker = (settings.queue_url or mode.wraps_workers) and runs_tests(known)
    is_open = known.numprocesses is None and not known.tx
    if settings.replay:
        if CONFIRMING in os.environ:  # It has the -n of the process that it repeats.
            return
        known.numprocesses = 1 if needs_worker else 0
    elif needs_worker and not known.numprocesses and not known.tx:
        known.numprocesses = 1  # Even for -n 0.
    elif needs_recovery and is_open and not any(vars(known).get(name) for name in _IN_PROCESS):
        known.numprocesses = 1
    else:
        return
    args.insert(end_of_options(args), f"-n{known.numprocesses}")
