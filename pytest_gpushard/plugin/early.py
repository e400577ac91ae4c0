"""What must happen before the first conftest is imported and other plugins read the options."""

import os
from contextlib import suppress

import pytest

from pytest_gpushard.plugin.kernel_caches import kernel_caches
from pytest_gpushard.plugin.switch import OUTER_RUN, as_usage_error, settings_if_used

_IN_PROCESS = ("usepdb", "trace", "setuponly", "setupplan", "setupshow", "showfixtures")
"""Options that show nothing from within a worker."""


def prepare(config: pytest.Config, args: list[str]) -> None:
    known = config.known_args_namespace
    settings = None
    # A fault is reported later, once it is certain that --shard is ours.
    with suppress(pytest.UsageError):
        settings = settings_if_used(config, known)
    if settings is None:
        return
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in settings.env:
        patch.setenv(name, os.environ.get(name, value))
    if known.help or known.collectonly:
        return
    # A worker has its caches from the controller, but cannot tell yet that it is one.
    if OUTER_RUN not in os.environ:
        with as_usage_error():
            kernel_caches(config, settings)
        undecided = getattr(known, "numprocesses", 0) is None and not known.tx
        needs_recovery = settings.timeout or settings.mode == "rerun-disabled-tests"
        if needs_recovery and undecided and not any(vars(known).get(name) for name in _IN_PROCESS):
            known.numprocesses = 1
            args.insert(0, "-n1")
