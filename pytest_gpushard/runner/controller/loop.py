"""Give the scheduler its inputs, and carry out its actions. All of it runs in the main thread."""

import sys
from collections import deque

from pytest_gpushard import walltime
from pytest_gpushard.model import RERUN_DISABLED, Reads
from pytest_gpushard.runner.api import Run
from pytest_gpushard.runner.controller.pool import Pool
from pytest_gpushard.runner.controller.reports import ReportForwarder
from pytest_gpushard.runner.core import actions, inputs, messages
from pytest_gpushard.runner.core.costs import Costs
from pytest_gpushard.runner.core.scheduler import Scheduler, SchedulerConfig


class ControllerLoop:
    """Connects the pure scheduler with the worker processes and with pytest."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.scheduler = Scheduler(_scheduler_config(run), Costs(run.timings.table), run.source)
        self._pool = Pool(run, self.scheduler, self.handle)
        self._pool.register(run.config)
        self._reports = ReportForwarder(run, self._pool)
        self._inputs: deque[inputs.Input] = deque()
        self._is_handling = False

    def handle(self, event: inputs.Input) -> None:
        """Handle an input. One that an action causes waits until that list of actions is done."""
        self._inputs.append(event)
        if self._is_handling:
            return
        self._is_handling = True
        try:
            while self._inputs:
                # Logging a failure may have reached --maxfail.
                if self._pool.xdist.is_stopping and not self.scheduler.is_stopping:
                    self._inputs.appendleft(inputs.Stopping())
                event = self._inputs.popleft()
                if isinstance(event, inputs.Received) and self.scheduler.listens_to(event.worker):
                    self._pass_on(event.worker, event.message)
                for action in self.scheduler.handle(event, walltime.now()):
                    self._perform(action)
        finally:
            self._is_handling = False

    def _perform(self, action: actions.Action) -> None:
        run, pool = self._run, self._pool
        match action:
            case actions.AnnounceStart():
                self._reports.announce_start(action)
            case actions.Publish():
                self.handle(inputs.Published(action.worker, self._reports.publish(action)))
            case actions.PublishTeardownError():
                self._reports.publish_teardown_error(action)
            case actions.AnnounceTests():
                self._reports.announce_tests(action.manifest)
            case actions.Start():
                pool.start(action.slot)
            case actions.Send():
                pool.send(action)
            case actions.Kill():
                pool.kill(action)
            case actions.Release():
                pool.release(action)
            case actions.Warn():
                run.warn(action.message)
            case actions.Fail():
                run.events.failed(action.message, action.details)
            case actions.StopRun():
                pool.xdist.stop()
            case actions.EnterPhase():
                run.enter_phase(action.phase)
            case actions.Finish():
                run.events.phase_ended(run.phase)
                pool.xdist.release()

    def _pass_on(self, worker: str, message: messages.Message) -> None:
        """Act on the messages that are meant for the user or the features, not the scheduler."""
        match message:
            case Reads():
                self._run.events.read(message)
            case messages.Warned():
                self._run.warn(message.message)
            case messages.DebuggerSays():
                self._run.running.pop(worker, None)  # No heartbeat while someone types.
                sys.stdout.write(message.text)
                sys.stdout.flush()
                if message.awaits_answer:
                    self._pool.send(actions.Send(worker, "answer", {"line": self._read_line()}))

    def _read_line(self) -> str:
        if capture := self._run.config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture(in_=True)
        try:
            return sys.stdin.readline()
        except OSError:
            return ""


def _scheduler_config(run: Run) -> SchedulerConfig:
    option, settings = run.config.option, run.settings
    return SchedulerConfig(
        slots=run.worker_count,
        dist=option.dist,
        together=settings.together,
        timeout=settings.timeout,
        start_timeout=settings.start_timeout or 0.0,
        max_crashes=None if option.maxworkerrestart is None else int(option.maxworkerrestart),
        allows_retries=settings.mode != RERUN_DISABLED,
    )
