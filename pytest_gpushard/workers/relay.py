"""Pass a worker's attempts on to pytest, and decide which failures get another try."""

import marshal
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

import pytest

from pytest_gpushard import _compat, clock
from pytest_gpushard.model import RERUN_DISABLED, Attempt, Cause, Manifest
from pytest_gpushard.workers import failures
from pytest_gpushard.workers.excuses import excuse
from pytest_gpushard.workers.messages import Ended, Started, TeardownFailed
from pytest_gpushard.workers.pool import Pool
from pytest_gpushard.workers.run import Run
from pytest_gpushard.workers.worker import Worker

Fate = Literal["settled", "retrying", "retry-fresh", "retry-alone"]


class _RetryRequest:
    """What a plugin gets as the scheduler in ``pytest_handlecrashitem``."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.made = False

    def mark_test_pending(self, nodeid: str) -> None:
        self.made = True


class Relay:
    def __init__(self, run: Run, pool: Pool) -> None:
        self._run = run
        self._pool = pool
        self._hook = run.config.hook
        self._excuses: Mapping[int, str] = {}
        self._attempts: Counter[int] = Counter()
        self._failures: Counter[int] = Counter()
        run.collected.listen(self._note_excuses)

    def _note_excuses(self, manifest: Manifest) -> None:
        self._excuses = manifest.excuses

    def started(self, worker: Worker, message: Started) -> None:
        self._hook.pytest_runtest_logstart(nodeid=message.nodeid, location=message.location)
        self._run.running[worker.name] = (worker.keys[message.item], clock.now())

    def ended(self, worker: Worker, message: Ended) -> Fate:
        reports = [self._revive(data) for data in message.reports]
        return self._publish(worker, worker.test_of(message.item), message.attempt, reports)

    def teardown_failed(self, worker: Worker, message: TeardownFailed) -> None:
        self._pool.xdist.log_report(worker.node, self._revive(message.report))
        self._run.record(message.attempt._replace(phase=self._pool.phase.name))

    def died_in_test(self, worker: Worker) -> Fate:
        assert worker.last_test
        attempt, report = self._death(worker, "timeout" if worker.overdue else "crash")
        return self._publish(worker, worker.test_of(worker.last_test.item), attempt, [report])

    def died_in_teardown(self, worker: Worker) -> None:
        attempt, report = self._death(worker, "teardown")
        self._pool.xdist.log_report(worker.node, report)
        self._run.record(attempt._replace(final=False, phase=self._pool.phase.name))

    def _death(self, worker: Worker, cause: Cause) -> tuple[Attempt, pytest.TestReport]:
        started, late = worker.last_test, cause == "teardown"
        assert started
        doing = "tearing down fixtures after" if late else "running"
        exit = worker.process.describe_exit()
        what = f"hung and {worker.overdue}" if worker.overdue else f"crashed: it {exit}"
        message = f"worker {worker.name} {what}"
        text = f"{message}\nwhile {doing} {started.nodeid}\n\n{worker.process.stacks()}".strip()
        if worker.failure:
            text += f"\n\nThe test had already failed:\n{worker.failure}"
        elapsed = clock.now() - worker.since
        report = pytest.TestReport(
            started.nodeid,
            started.location,
            {},
            "failed",
            text,
            "teardown" if late else "call",
            duration=elapsed,
        )
        attempt = Attempt(
            worker.keys[started.item],
            "error" if late else "failed",
            round(worker.since, 3),
            round(elapsed, 3),
            worker=worker.name,
            message=message,
            details=failures.storable(text, failures.MAX_DETAILS),
            line=max((started.location[1] or 0) + 1, 0),
            cause=cause,
        )
        return attempt, report

    def _publish(
        self, worker: Worker, test: int, attempt: Attempt, reports: Sequence[pytest.TestReport]
    ) -> Fate:
        fate = self._fate(test, attempt, reports)
        if fate in ("retry-fresh", "retry-alone"):
            reports = [report for report in reports if str(report.outcome) in ("failed", "rerun")]
            for report in reports:
                report.outcome = "rerun"  # type: ignore[assignment]
        for report in reports:
            if report.failed and test in self._excuses and attempt.cause != "teardown":
                excuse(report, self._excuses[test])
            if hasattr(report, "rerun"):
                vars(report)["rerun"] = self._attempts[test]
            self._pool.xdist.log_report(worker.node, report)
        if reports and fate in ("retry-fresh", "retry-alone"):
            _compat.drop_junit_case(self._run.config, reports[0])
        if started := worker.last_test:
            self._hook.pytest_runtest_logfinish(nodeid=started.nodeid, location=started.location)
        self._attempts[test] += 1
        if attempt.failed and fate != "retry-alone":
            self._failures[test] += 1
        self._run.record(
            attempt._replace(
                final=fate == "settled",
                number=self._attempts[test],
                excused=test in self._excuses,
                phase=self._pool.phase.name,
            )
        )
        return fate

    def _fate(self, test: int, attempt: Attempt, reports: Sequence[pytest.TestReport]) -> Fate:
        if not attempt.final:
            return "retrying"
        failed = next((report for report in reports if report.failed), None)
        if failed is None or attempt.cause in ("", "teardown") or self._pool.xdist.is_stopping:
            return "settled"
        if self._run.settings.mode == RERUN_DISABLED:
            return "settled"
        if attempt.cause == "oom":
            return "retry-alone"
        _compat.count_earlier_failures(self._run.config, failed.nodeid, self._failures[test])
        request = _RetryRequest(self._run.config)
        self._hook.pytest_handlecrashitem(crashitem=failed.nodeid, report=failed, sched=request)
        return "retry-fresh" if request.made else "settled"

    def _revive(self, data: bytes) -> pytest.TestReport:
        report: pytest.TestReport = self._hook.pytest_report_from_serializable(
            config=self._run.config, data=marshal.loads(data)
        )
        return report
