"""Decide when a worker has failed, describe that, and choose the failures to retry elsewhere.

pytest-rerunfailures retries an ordinary failure inside the worker. The controller decides about
the others: a crash, a timeout, a dead GPU context, and running out of GPU memory.
"""

import re
from collections import Counter

from pytest_gpushard.model import Cause, FileRecord, Outcome
from pytest_gpushard.runner.core.protocol import CRASH_ERRORS, ProcessEnd, RetryDecision, RetryRule
from pytest_gpushard.runner.core.slots import Worker
from pytest_gpushard.support.parameter_values import function_with_other_values
from pytest_gpushard.support.text import duration
from pytest_gpushard.work import Findings, Manifest, Observation

EXIT_SECONDS = 10.0
"""How long a process may take to exit once its pytest has finished, or once it is killed."""
_LEAST_SECONDS = 30.0
"""However short the timeout is, a worker has this long to start and to leave."""
_START_SECONDS = 3600.0
"""How long a worker may take to start in a run without a timeout."""


def start_limit(timeout: float, start_timeout: float) -> float:
    """Return how long a worker may take to start and collect."""
    return start_timeout or (max(_LEAST_SECONDS, 10 * timeout) if timeout else _START_SECONDS)


def overdue(worker: Worker, now: float, timeout: float, start_timeout: float) -> str:
    """Return why a worker must be killed, or "" if it still has time. A limit of 0 is no limit."""
    if worker.activity:
        name, limit = "timeout", worker.timeout
    elif worker.state == "leaving":
        # Without a timeout, session fixtures may take as long as they like to end.
        if not timeout and not worker.has_ended_session:
            return ""
        name, limit = "time for leaving", max(timeout, _LEAST_SECONDS)
    elif worker.state == "starting" or (worker.state == "working" and worker.slot.queue):
        name, limit = "start-timeout", start_limit(timeout, start_timeout)
    else:
        return ""
    if limit and now - worker.since > limit:
        return f"was killed after {duration(limit)}, the {name}"
    return ""


def _broken_only_in(manifest: Manifest, other: Manifest) -> FileRecord | None:
    collected = {file.path for file in other.files if file.status == "collected"}
    return next((x for x in manifest.files if x.status == "error" and x.path in collected), None)


def collection_mismatch(name: str, expected: Manifest, found: Manifest) -> str:
    """Return how a worker's tests differ from the first worker's, or "" if they are the same."""
    expected_keys, found_keys = Counter(expected.keys), Counter(found.keys)
    if found_keys != expected_keys:
        if broken := _broken_only_in(found, expected):
            return f"only worker {name} failed to collect {broken.path}: {broken.message}"
        example = next(iter((found_keys - expected_keys) + (expected_keys - found_keys)))
        return (
            f"worker {name} collected other tests than the first worker, such as "
            f"{example}. Make the tests' ids the same in every process."
        )
    if function := function_with_other_values(expected, found):
        return (
            f"worker {name} has other values under this shard's ids of {function}. "
            "They come in a random order, as from a set. Use sorted() on them."
        )
    return ""


def observe_death(worker: Worker, end: ProcessEnd, now: float, *, is_allowed: bool) -> Observation:
    """Return what is known of a worker that died in a test, or in a teardown after one.

    ``is_allowed`` says whether a failure of that test cannot fail the job.
    """
    assert worker.last_test
    cause: Cause
    if worker.activity == "teardown":
        cause, doing = "teardown", "tearing down fixtures after"
    else:
        cause = "timeout" if worker.overdue else "crash"
        doing = "running a shared fixture of" if worker.in_shared_fixture else "running"
    if worker.overdue:
        message = f"worker {worker.name} hung and {worker.overdue}"
    else:
        message = f"worker {worker.name} crashed: it {end.description}"
    details = f"{message}\nwhile {doing} {worker.last_test.nodeid}\n\n{end.stacks}".strip()
    if worker.failure:
        details += f"\n\nThe test had already failed:\n{worker.failure}"
    line = max((worker.last_test.location[1] or 0) + 1, 0)
    findings: Findings = {"message": message, "details": details, "line": line, "cause": cause}
    if cause != "teardown":
        # Quarantine covers a test's own code, and no fixture that others share.
        findings["excused"] = is_allowed and not worker.in_shared_fixture
        findings["attachments"] = end.attachments
        findings["repeat"] = worker.last_test.retry.must_always_pass
    outcome: Outcome = "error" if cause == "teardown" else "failed"
    started, elapsed = round(worker.since, 3), round(now - worker.since, 3)
    return Observation(outcome, findings, started, elapsed)


def crash_outside_tests(worker: Worker, end: ProcessEnd, when: str) -> str:
    """Return the message for a death that no test is to blame for."""
    after = ", after its last test" if worker.last_test else ""
    return f"worker {worker.name} crashed {when}{after}: it {worker.overdue or end.description}."


class Retries:
    """The record of each test's failures, and the rules that use it."""

    def __init__(self) -> None:
        self.reruns_used: Counter[int] = Counter()
        """By test, how many of its reruns it has used up."""
        self._first_messages: dict[int, str] = {}
        self._suspects: dict[int, str] = {}
        """The tests that met a dead context under cover of xfail or quarantine, and where."""

    def history_of(self, test: int) -> tuple[int, str] | None:
        """Return a test's used reruns and its first failure, or None if it has not failed."""
        if test not in self._first_messages:
            return None
        return self.reruns_used[test], self._first_messages[test]

    def decide(
        self, worker: Worker, test: int, seen: Observation, *, has_failed_report: bool
    ) -> RetryDecision | None:
        """Decide what follows a worker's last attempt at a test. None leaves it to the plugins."""
        assert worker.last_test
        if seen.cause in ("", "teardown"):
            return "settled"
        if not has_failed_report:
            # An xfail mark or quarantine covers a dead context only if this test killed it.
            # A fresh process shows whether it did.
            if seen.cause == "suspected" and test not in self._suspects:
                self._suspects[test] = worker.name
                return "retry-fresh"
            return "settled"
        if worker.in_shared_fixture == "teardown":
            return "settled"  # A retry of the test would not repeat that teardown.
        if not worker.may_retry:
            return "settled"
        if seen.cause in CRASH_ERRORS and not _allows(worker.last_test.retry, seen):
            return "settled"
        if seen.cause == "oom":
            return "retry-alone"
        if worker.last_test.retry.must_always_pass:
            return "settled"
        return None

    def note(
        self, worker: Worker, test: int, seen: Observation, decision: RetryDecision | None
    ) -> str:
        """Add an attempt to the record. Return the end of a reason to fail the run, or ""."""
        assert worker.last_test
        if seen.failed:
            self._first_messages.setdefault(test, seen.findings.get("message", ""))
            # A failure that other tests may have caused costs no rerun.
            if decision != "retry-alone" and test not in self._suspects:
                self.reruns_used[test] += 1
        # A suspect's worker retires, so an attempt on another one is the fresh process's.
        if self._suspects.get(test, worker.name) == worker.name:
            return ""
        first_worker = self._suspects.pop(test)
        if seen.cause in ("poisoned", *CRASH_ERRORS) or worker.last_test.retry.reruns:
            return ""
        return (
            f"met a dead GPU context on worker {first_worker}, but not in a fresh "
            "process. An earlier test may have killed that context, which neither xfail nor "
            "quarantine covers. Look at that worker's earlier tests, or allow --reruns."
        )


def _allows(rule: RetryRule, seen: Observation) -> bool:
    text = f"{CRASH_ERRORS[seen.cause].__name__}: {seen.findings['message']}"
    if any(re.search(pattern, text) for pattern in rule.never):
        return False
    return not rule.only or any(re.search(pattern, text) for pattern in rule.only)
