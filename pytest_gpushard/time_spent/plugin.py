"""Measure what the tests spend on compiling, tuning and fixtures, and how busy the GPUs are."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.compilers import CompilerHooks
from pytest_gpushard.model import Usage
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.support.machine import usable_cores
from pytest_gpushard.time_spent import SPENT, Spent
from pytest_gpushard.time_spent.spans import FIXTURES, SHARED, Span, spent_in

_LEAST_FIXTURE_SECONDS = 0.1
"""Less is carried on to the next test, so that most quick tests add nothing to the receipt."""
_CACHE_VARIABLES = {
    "triton": "TRITON_CACHE_DIR",
    "inductor": "TORCHINDUCTOR_CACHE_DIR",
    "xla": "JAX_COMPILATION_CACHE_DIR",
    "cupy": "CUPY_CACHE_DIR",
}


class SpentRecorder(Feature):
    """Adds ``Spent`` to the attempts, in the process that runs them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._hooks = hooks = CompilerHooks()
        self._offset = walltime.now() - hooks.clock()
        self._shared: list[Span] = []
        self._carried = 0.0
        usual = os.path.join(".triton", "cache")
        self._triton_cache = os.environ.get(_CACHE_VARIABLES["triton"]) or usual
        for module in hooks.installers:
            run.when_imported(module, partial(hooks.install, module))
        run.config.add_cleanup(hooks.stop)
        run.events.shared_fixture_ran.listen(self._note_shared)
        run.events.attempt_ending.listen(self._attach)

    def _note_shared(self, name: str, start: float, end: float) -> None:
        self._shared.append((SHARED + name, start, end))

    def _attach(self, reports: Sequence[pytest.TestReport], start: float, end: float) -> None:
        first, last = reports[0], reports[-1]
        setup = first.duration if first.when == "setup" else 0.0
        teardown = last.duration if last.when == "teardown" else 0.0
        if (
            self._hooks.spans
            or self._shared
            or self._carried + setup + teardown >= _LEAST_FIXTURE_SECONDS
        ):
            spans = [(FIXTURES, start, start + setup), (FIXTURES, end - teardown, end)]
            self._record(spent_in([*spans, *self._take_spans()], start, end))
        else:  # Every quick test comes this way.
            self._carried += setup + teardown

    def _take_spans(self) -> list[Span]:
        hooks, spans, self._shared = self._hooks, self._shared, []
        # No setting of ours spares what a test compiles into a folder of its own.
        in_own_folder = any(self._triton_cache not in each for each in hooks.triton_folders)
        hooks.triton_folders.clear()
        while hooks.spans:  # Other threads may be adding to them.
            kind, start, end = hooks.spans.pop()
            if kind == "triton" and in_own_folder:
                kind = "other"
            spans.append((kind, start + self._offset, end + self._offset))
        return spans

    def _record(self, spent: Spent) -> None:
        self._carried += spent.fixtures
        if spent.compiling or spent.tuning or self._carried >= _LEAST_FIXTURE_SECONDS:
            rounded = Spent(
                round(self._carried, 4),
                round(spent.tuning, 4),
                _rounded(spent.compiling),
                round(spent.compiling_to_tune, 4),
                _rounded(spent.shared),
            )
            self._run.attach(SPENT, rounded)
            self._carried = 0.0


def _rounded(seconds: Mapping[str, float]) -> dict[str, float]:
    return {name: round(each, 4) for name, each in seconds.items()}


class UsageRecorder(Feature):
    """Records which savings the run has left unused, and at its end how busy the GPUs were."""

    def __init__(self, run: Run) -> None:
        self._run = run
        run.events.began.listen(lambda receipt, at_hand: self._begin())

    def _begin(self) -> None:
        run = self._run
        usage = Usage(
            unused=tuple(name for name, is_unused in self._savings().items() if is_unused),
            own_caches=tuple(
                kind for kind, name in _CACHE_VARIABLES.items() if name in run.environ
            ),
            cores=usable_cores(),
        )
        run.events.used(usage)  # A run that is killed has only this one.
        if run.devices:
            from pytest_gpushard.time_spent.gpu_load import GpuLoad

            load = GpuLoad(run.devices)
            run.config.add_cleanup(load.stop)
            run.events.closing.listen(
                lambda status: run.events.used(usage._replace(gpu_busy=load.busy_share))
            )

    def _savings(self) -> dict[str, bool]:
        """Return, for each saving, whether it is off and the other settings would let it work."""
        settings, typed = self._run.settings, self._run.config.known_args_namespace
        keeps_caches = settings.cache == "keep" and not settings.keep_cache
        return {
            "autotune": settings.autotune == "full",
            "cache-dir": keeps_caches and not settings.cache_dir,
            "compile-ahead": not settings.compile_ahead and settings.cache != "off",
            "preload": settings.preload == "off",
            "workers": getattr(typed, "numprocesses", None) not in ("auto", "logical"),
        }


def in_main_process(run: Run) -> Iterator[Feature]:
    """Record how the run uses its machine."""
    if run.runs_tests:
        yield UsageRecorder(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Record what each test's time goes to."""
    if run.runs_tests:
        yield SpentRecorder(run)
