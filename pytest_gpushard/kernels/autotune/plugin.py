"""Apply the setting ``autotune`` to each test, and name the configs that a failure ran with."""

from collections.abc import Generator, Mapping
from typing import Any

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import model_names
from pytest_gpushard.kernels.ahead import COMPILATIONS
from pytest_gpushard.kernels.autotune import TUNINGS, Tuning, Winners
from pytest_gpushard.kernels.autotune.steering import Steering
from pytest_gpushard.runner.api import Feature, Run, SharedKey
from pytest_gpushard.support.text import listing

_WINNERS = SharedKey[Mapping[str, Winners]]("winners")
STEERING = pytest.StashKey[Steering]()


def in_main_process(run: Run) -> list[Feature]:
    """Read the recorded winners once, for all workers."""
    run.shared[_WINNERS] = {}
    if run.settings.autotune == "reuse" and run.runs_tests:
        from pytest_gpushard.kernels.ahead.kernel_list import load_list

        try:
            run.shared[_WINNERS] = load_list(run.settings).winners
        except GpushardError as error:
            run.warn(f"{error} Every kernel is tuned.")
    return []


def where_tests_run(run: Run) -> list[Feature]:
    """Wait for Triton, so that other suites pay nothing."""
    run.config.stash[STEERING] = Steering()
    run.when_imported("triton", lambda: _follow_triton(run))
    return []


def _follow_triton(run: Run) -> None:
    try:
        Autotuning(run).register(run.config)
    except Exception as error:  # It may be any release, or a suite's stand-in.
        if run.settings.autotune != "full":
            run.warn(f"this Triton is not as we know it ({error}), so every kernel is tuned.")


class Autotuning(Feature):
    """Connects Triton's autotuner with the running test."""

    def __init__(self, run: Run) -> None:
        from pytest_gpushard.kernels.autotune.triton_tuner import TunerHook

        self._run = run
        self._setting = run.settings.autotune
        self._steering = run.config.stash[STEERING]
        hook = TunerHook(self, self._steering, run.shared[_WINNERS], model_names(run.devices))
        run.config.add_cleanup(hook.stop)

    def strategy(self) -> str:
        """Return the setting, unless the test measures speed, which only real tuning gives."""
        run, item = self._run, self._run.item
        if self._setting == "full" or item is None:
            return self._setting
        return "full" if run.is_timed(item) else self._setting

    def compilations(self) -> int:
        """Return how many compilations the test has recorded so far."""
        return len(self._run.draft.attachments.get(COMPILATIONS.name, ()))

    def chose(self, tuning: Tuning, kernel: Any, since: int) -> None:
        """Attach a choice, and say which of the compilations that it needed has won."""
        digest = str(getattr(kernel, "hash", ""))
        names = [each.kernel for each in self._run.attached(COMPILATIONS)]
        launched = next((name for name in names if name and digest.startswith(name)), "")
        losers = tuple(name for name in names[since:] if name and name != launched)
        self._run.attach(TUNINGS, tuning._replace(launched=launched, losers=losers))

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # After the hooks that may fail the test.
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and (lines := self._steering.lines()):
            text = "\n".join(listing(lines, limit=20, indent=""))
            report.sections.append((f"autotune configs ({self.strategy()})", text))
        return report
