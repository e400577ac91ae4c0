"""Stop a run whose GPU is sick, so that its tests are not blamed.

``gpu/probe.py`` tries each NVIDIA GPU as the run starts, and again after an error that the GPU may
have caused. The run goes on meanwhile. So the verdict says since when its results are void.
"""

import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.gpu import Device, probe, visibility
from pytest_gpushard.gpu.health import is_driver_installed, mentions_the_gpu
from pytest_gpushard.model import Attempt, SickGpu
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.support.text import duration

_STOPPING = "gpushard: stopping, since a GPU is sick."
PROBE_SECONDS = 120.0
"""How long a probe may take. CUDA can take half a minute to start on a healthy machine."""
_GRACE_SECONDS = 0.2
"""A probe has this long even in a run that passes sooner."""


class SicknessWatch(Feature):
    """Probes the GPUs from the main process, and never makes a test wait for that."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._devices: Sequence[Device] = ()
        self._environ: Mapping[str, str] = {}
        self._session: pytest.Session | None = None
        self._probes: _Probes | None = None
        self._unexplained_since: float | None = None
        """When the first suspicious attempt began that no probe has followed yet."""
        self._has_only_passes = True
        self._has_lost_a_process = self._is_cancelled = False
        run.events.notable_attempt.listen(self._note_attempt)
        run.config.add_cleanup(self._cancel)

    @property
    def may_have_faulted(self) -> bool:
        """Whether a test may have killed its context on an NVIDIA GPU that is not sick."""
        return self._has_lost_a_process and self._probes is not None and not self._run.sick_gpu

    def pytest_sessionstart(self) -> None:
        self._devices = [d for d in self._run.devices if d.vendor == "nvidia" and d.is_identified]
        if self._devices and is_driver_installed():
            # Without workers, a test may have changed the variables by the time of a later probe.
            self._environ = {**os.environ, "CUDA_CACHE_DISABLE": "1"}
            self._start(since=0.0)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._has_only_passes &= report.passed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        self._session = session
        if self._run.sick_gpu:
            session.shouldfail = _STOPPING
            raise session.Failed(_STOPPING)
        return (yield)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest also calls this hook for errors in collection, which the GPU may have caused.
        self._is_cancelled = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(tryfirst=True)  # Before the exit status is settled.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._probes is None:
            return
        # Only a run that a sick GPU may have spoiled waits for the verdict.
        self._probes.ended.wait(self._probes.started + _GRACE_SECONDS - walltime.now())
        is_sound = self._has_only_passes and session.testscollected
        if (self._probes.have_met_trouble or not is_sound) and not self._is_cancelled:
            self._probes.ended.wait()
            self._probe_if_needed()
            self._probes.ended.wait()
        self._cancel()

    def _cancel(self) -> None:
        if self._probes:
            self._probes.cancel()

    def _note_attempt(self, attempt: Attempt) -> None:
        # A skip counts too, since most suites skip their tests when CUDA does not start.
        self._has_only_passes &= attempt.passed
        self._has_lost_a_process |= attempt.has_lost_its_process
        if self._unexplained_since is None and _is_suspicious(attempt):
            self._unexplained_since = attempt.started
        self._probe_if_needed()

    def _probe_if_needed(self) -> None:
        if self._unexplained_since is None or self._probes is None:
            return
        if self._probes.ended.is_set() and not self._run.sick_gpu:
            since, self._unexplained_since = self._unexplained_since, None
            self._start(since)

    def _start(self, since: float) -> None:
        def stop(device: Device, reason: str) -> None:
            self._stop(SickGpu(device.describe(), reason, round(since, 3)))

        seconds = max(PROBE_SECONDS, self._run.settings.start_timeout or 0.0)
        self._probes = _Probes(self._devices, self._environ, seconds, stop)

    def _stop(self, sick: SickGpu) -> None:
        """Record the verdict at once, from the probes' thread: a test may hang on that GPU."""
        run = self._run
        run.sick_gpu = sick
        run.events.sickened(sick)
        run.events.failed(
            f"this runner is sick. {sick.describe()}",
            "Tests that it may have spoiled count as not run. Run the job on another runner.\n"
            "To run without a GPU, set CUDA_VISIBLE_DEVICES to nothing.",
        )
        if self._session:
            self._session.shouldfail = _STOPPING


def _is_suspicious(attempt: Attempt) -> bool:
    if attempt.cause:
        return attempt.has_lost_its_process
    return attempt.failed and mentions_the_gpu(attempt.message)


class _Probes:
    """One probe for each GPU, side by side. A thread tells ``on_sick`` of the first sick GPU."""

    def __init__(
        self,
        devices: Sequence[Device],
        environ: Mapping[str, str],
        seconds: float,
        on_sick: Callable[[Device, str], None],
    ) -> None:
        self.started = walltime.now()
        self.ended = threading.Event()
        self.have_met_trouble = False
        self._is_cancelled = False
        self._processes: list[tuple[Device, subprocess.Popen[bytes]]] = []
        for device in devices:
            with suppress(OSError):  # A machine that is out of processes says nothing of its GPU.
                process = subprocess.Popen(
                    [sys.executable, "-IS", probe.__file__],
                    env={**environ, **visibility([device], environ)},
                    bufsize=0,  # A buffer would hide a line from ``poll``.
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
                self._processes.append((device, process))
        threading.Thread(
            target=self._watch, args=(seconds, on_sick), name="gpushard-probe", daemon=True
        ).start()

    def cancel(self) -> None:
        """Kill the probes. None is waited for, since one that is stuck in the driver never dies."""
        self._is_cancelled = True
        for _, process in self._processes:
            process.kill()

    def _watch(self, seconds: float, on_sick: Callable[[Device, str], None]) -> None:
        try:
            for device, process in self._processes:
                answer = self._answer_of(process, seconds)
                if answer.startswith(probe.SICK) and not self._is_cancelled:
                    on_sick(device, answer.removeprefix(probe.SICK))
                    break
        finally:
            self.cancel()
            self.ended.set()
        for _, process in self._processes:
            process.communicate()

    def _answer_of(self, process: "subprocess.Popen[bytes]", seconds: float) -> str:
        assert process.stdout
        output = select.poll()
        output.register(process.stdout, select.POLLIN)
        while output.poll(seconds * 1000):
            line = process.stdout.readline().decode(errors="replace").strip()
            if line != probe.AGAIN:
                return line
            self.have_met_trouble = True
        return f"{probe.SICK}one small kernel had not ended after {duration(seconds)}"
