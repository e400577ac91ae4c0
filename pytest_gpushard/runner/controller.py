"""Run the scheduler in xdist's controller: give it its inputs, and carry out its actions.

``GpushardScheduling`` stands where xdist expects its own scheduler. ``ControllerLoop`` passes each
action on: those about processes to the ``Pool``, and those about tests to the ``ReportForwarder``.
"""

import gc
import sys
from collections import Counter, deque
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.pytest import restore_subtest_parameters
from pytest_gpushard.compat.rerunfailures import set_rerun_counts
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import Reads
from pytest_gpushard.runner import failures
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.runner.channel import unpack_report
from pytest_gpushard.runner.core import protocol
from pytest_gpushard.runner.core.balance import Costs
from pytest_gpushard.runner.core.protocol import RetryDecision, Started
from pytest_gpushard.runner.core.scheduler import Scheduler
from pytest_gpushard.runner.core.slots import SchedulerConfig
from pytest_gpushard.runner.ending import stop_like_worker
from pytest_gpushard.runner.launcher import Launcher
from pytest_gpushard.runner.pool import Pool
from pytest_gpushard.runner.preload.quick_exit import finalise_at_exit
from pytest_gpushard.runner.preload.watch import LEFT_OUT
from pytest_gpushard.runner.review import allow_failure
from pytest_gpushard.work import Manifest, Observation, make_attempt

_MODES = ("load", "worksteal", "loadfile", "loadscope", "loadgroup")


class GpushardScheduling(Feature):
    """The pytest plugin of the controller. It also implements xdist's scheduler protocol.

    Tests and their results travel as our own messages, so xdist needs little of that protocol.
    """

    def __init__(self, run: Run) -> None:
        _refuse_what_we_cannot_honour(run.config)
        self._run = run
        self._loop = ControllerLoop(run)
        self._dispatcher = self._loop.scheduler.dispatcher
        self._launcher = Launcher.of(run.config, run.settings)
        self.nodes: list[Any] = []

    @pytest.hookimpl(tryfirst=True)  # Before any other scheduler, since the first answer wins.
    def pytest_xdist_make_scheduler(self, config: pytest.Config) -> "GpushardScheduling":
        for other in config.hook.pytest_xdist_make_scheduler.get_hookimpls():
            if other.plugin is not self and other.plugin_name != "dsession":
                self._run.warn(
                    f"the scheduler of {other.plugin_name} is not used. Keep tests on one worker "
                    "with xdist_group marks or --gpushard-together."
                )
        return self

    @pytest.hookimpl(tryfirst=True)  # Before pytest's own hook, which does not know "rerun".
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        has_reruns = self._run.config.pluginmanager.has_plugin("rerunfailures")
        if str(report.outcome) == "rerun" and not has_reruns:
            return "rerun", "R", "RERUN"
        return None

    @pytest.hookimpl(wrapper=True, trylast=True)  # Inside the wrappers of other plugins.
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        """Pass a worker's early end on, once the other workers have finished their tests."""
        try:
            return (yield)
        finally:
            if self._loop.scheduler.stopped_by:
                worker, stop = self._loop.scheduler.stopped_by
                self._run.events.stopped(stop)
                stop_like_worker(self._run.config, worker, stop)

    def pytest_testnodedown(self, node: Any) -> None:
        if left_out := getattr(node, "workeroutput", {}).get(LEFT_OUT):
            self._launcher.explain(*left_out)

    def pytest_terminal_summary(self, config: pytest.Config) -> None:
        if config.get_verbosity() > 0:
            for line in self._launcher.explanations:
                self._run.add_to_header(line)

    @property
    def collection_is_completed(self) -> bool:
        """Whether xdist should call ``schedule``."""
        return self._dispatcher.has_begun or self._dispatcher.all_have_collected

    @property
    def has_pending(self) -> bool:
        """Whether tests have been handed out."""
        return self._dispatcher.has_begun

    @property
    def tests_finished(self) -> bool:
        """Whether xdist's loop may end."""
        return self._dispatcher.is_finished

    def add_node(self, node: Any) -> None:
        """Do nothing, because the pool has known the node since before it started."""

    def add_node_collection(self, node: Any, ids: Sequence[str], *groups: object) -> None:
        """Note that a worker has finished collecting."""
        self._loop.handle(protocol.Ready(node.gateway.id))

    def schedule(self) -> None:
        """Hand out tests to the workers that wait for some."""
        is_first = not self._dispatcher.has_begun
        self._loop.handle(protocol.Begin())
        if is_first and self._run.events.queued.listeners and not self._run.source:
            self._run.events.queued(self._dispatcher.expected_order())


def _refuse_what_we_cannot_honour(config: pytest.Config) -> None:
    if config.option.dist not in _MODES:
        raise GpushardError(
            f"--dist={config.option.dist} does not run each test once. "
            f"Use one of: {', '.join(_MODES)}."
        )
    for spec in config.option.tx:
        if "popen" not in spec.rpartition("*")[2].split("//") or "via=" in spec:
            raise GpushardError(
                f"--tx={spec} is on another machine, where a hung worker cannot be stopped. "
                "Use -n here, and --shard to spread over machines."
            )


class ControllerLoop:
    """Connects the pure scheduler with the worker processes and with pytest."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.scheduler = Scheduler(_scheduler_config(run), Costs(run.timings.table), run.source)
        self._pool = Pool(run, self.scheduler.dispatcher, self.handle)
        self._pool.register(run.config)
        self._reports = ReportForwarder(run, self._pool)
        self._inputs: deque[protocol.Input] = deque()
        self._is_handling = False

    def handle(self, event: protocol.Input) -> None:
        """Handle an input. One that an action causes waits until that list of actions is done."""
        self._inputs.append(event)
        if self._is_handling:
            return
        self._is_handling = True
        try:
            while self._inputs:
                # Logging a failure may have reached --maxfail.
                if self._pool.xdist.is_stopping and not self.scheduler.dispatcher.is_stopping:
                    self._inputs.appendleft(protocol.Stopping())
                event = self._inputs.popleft()
                if isinstance(event, protocol.Received) and self.scheduler.listens_to(event.worker):
                    self._pass_on(event.worker, event.message)
                for action in self.scheduler.handle(event, walltime.now()):
                    self._perform(action)
        finally:
            self._is_handling = False

    def _perform(self, action: protocol.Action) -> None:
        run, pool = self._run, self._pool
        match action:
            case protocol.AnnounceStart():
                self._reports.announce_start(action)
            case protocol.Publish():
                decision = self._reports.publish(action)
                if action.awaits_answer:
                    self.handle(protocol.Published(action.worker, decision))
            case protocol.AnnounceTests():
                self._reports.announce_tests(action.manifest)
            case protocol.Start():
                pool.start(action)
            case protocol.Send():
                pool.send(action)
            case protocol.Kill():
                pool.kill(action)
            case protocol.Release():
                pool.release(action)
            case protocol.Warn():
                run.warn(action.message)
            case protocol.Fail():
                run.events.failed(action.message, action.details)
            case protocol.StopRun():
                pool.xdist.stop()
            case protocol.EnterPhase():
                run.enter_phase(action.phase)
            case protocol.Finish():
                run.events.phase_ended(run.phase)
                pool.xdist.release()

    def _pass_on(self, worker: str, message: protocol.Message) -> None:
        """Act on the messages that are meant for the user or the features, not the scheduler."""
        match message:
            case Reads():
                self._run.events.read(message)
            case protocol.Warned():
                self._run.warn(message.message)
            case protocol.DebuggerSays():
                self._run.running.pop(worker, None)  # No heartbeat while someone types.
                sys.stdout.write(message.text)
                sys.stdout.flush()
                if message.awaits_answer:
                    self._pool.send(protocol.Send(worker, "answer", {"line": self._read_line()}))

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
        allows_retries=not run.group.mode_rules.repeats_tests,
    )


class ReportForwarder:
    """Carries out the scheduler's actions that report on tests."""

    _manifest: Manifest

    def __init__(self, run: Run, pool: Pool) -> None:
        self._run = run
        self._pool = pool
        self._hook = run.config.hook
        self._attempts: Counter[int] = Counter()

    def announce_tests(self, manifest: Manifest) -> None:
        """Tell the features which tests this run has."""
        self._manifest = manifest
        self._run.events.collected(manifest)

    def announce_start(self, action: protocol.AnnounceStart) -> None:
        """Tell pytest and the heartbeat that an attempt has started."""
        started = action.started
        self._hook.pytest_runtest_logstart(nodeid=started.nodeid, location=started.location)
        self._run.running[action.worker] = (action.key, walltime.now())

    def publish(self, action: protocol.Publish) -> RetryDecision:
        """Log an attempt's reports and record it. Return what finally becomes of the test."""
        run, manifest = self._run, self._manifest
        worker, test, started, seen = action.worker, action.test, action.started, action.seen
        if action.reports is None:
            reports = [_report_of(started, seen)]
            # No worker has lived to make this text fit to be stored.
            details = failures.storable(seen.findings["details"], failures.MAX_DETAILS)
            seen.findings["details"] = details
        else:
            reports = [self._load(started, packed) for packed in action.reports]
        decision = action.decision or self._ask_plugins(action, reports)
        key, values = manifest.keys[test], manifest.values.get(test, ())
        if run.seams.verdict and decision != "late":
            seen = run.seams.verdict(worker, key, seen)
            if _says(seen) != _says(action.seen):
                seen.findings["details"] = failures.storable(_says(seen)[1], failures.MAX_DETAILS)
                if decision == "settled":
                    reports = [_report_of(started, seen)]
        if decision in ("retry-fresh", "retry-alone"):
            # As pytest-rerunfailures does, log only the failures of an attempt that is retried.
            reports = [report for report in reports if str(report.outcome) in ("failed", "rerun")]
            for report in reports:
                report.outcome = "rerun"  # type: ignore[assignment]
        for report in reports:
            if report.failed and seen.findings.get("excused"):
                allow_failure(report, manifest.allowed_failures[test])
            if hasattr(report, "rerun"):  # A fresh worker has counted from 0 again.
                vars(report)["rerun"] = self._attempts[test]
            self._pool.xdist.log_report(self._pool.node_of(worker), report)
        number = 1  # A late error is no further run of its test.
        if decision != "late":
            self._hook.pytest_runtest_logfinish(nodeid=started.nodeid, location=started.location)
            number = self._attempts[test] = self._attempts[test] + 1
        run.record(
            make_attempt(seen, key, worker, run.phase, number, decision == "settled", values)
        )
        return decision

    def _ask_plugins(
        self, action: protocol.Publish, reports: list[pytest.TestReport]
    ) -> RetryDecision:
        """Let a plugin ask for a retry, through the hook that xdist calls after a crash."""
        config, request = self._run.config, _RetryRequest(self._run.config)
        failed = next(report for report in reports if report.failed)
        reruns = action.started.retry.reruns
        set_rerun_counts(config, failed.nodeid, reruns, action.reruns_used)
        config.hook.pytest_handlecrashitem(crashitem=failed.nodeid, report=failed, sched=request)
        return "retry-fresh" if request.is_made else "settled"

    def _load(self, started: Started, packed: bytes) -> pytest.TestReport:
        data = unpack_report(packed) | {"nodeid": started.nodeid}
        report: pytest.TestReport = self._hook.pytest_report_from_serializable(
            config=self._run.config, data=data
        )
        restore_subtest_parameters(report, data)
        return report


class _RetryRequest:
    """What a plugin gets as the scheduler in ``pytest_handlecrashitem``."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_made = False

    def mark_test_pending(self, nodeid: str) -> None:
        self.is_made = True


def _says(seen: Observation) -> tuple[str, str]:
    return seen.outcome, seen.findings.get("details", "")


def _report_of(started: Started, seen: Observation) -> pytest.TestReport:
    """Return a report that no worker has sent, since it died or a feature has overruled it."""
    file, line, _ = started.location
    skip = (file, (line or 0) + 1, seen.findings.get("message", ""))
    return pytest.TestReport(
        started.nodeid,
        started.location,
        {},
        "failed" if seen.failed else "skipped",
        seen.findings["details"] if seen.failed else skip,
        "teardown" if seen.cause == "teardown" else "call",
        duration=seen.elapsed,
    )


class UnusedLibraries(Feature):
    """Hides what the conftests import from the garbage collector, as this process runs no test.

    Make it before the first conftest is loaded.
    """

    def __init__(self) -> None:
        finalise_at_exit()
        self._was_collecting = gc.isenabled()
        gc.disable()

    def pytest_configure(self) -> None:
        gc.freeze()
        if self._was_collecting:
            gc.enable()
