"""Try each test in many conditions, and diagnose the first failure.

All tries of a test make one attempt. Its reports are those of the failure, or of the first try.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.conditions import CONDITIONS, DIRT, Conditions, Symptom
from pytest_gpushard.conditions.causes import CauseSearch, StoppedError, Try, result_of
from pytest_gpushard.conditions.plugin import STAGE
from pytest_gpushard.conditions.sameness import is_same_failure
from pytest_gpushard.conditions.seeds import seed_from
from pytest_gpushard.model import EXPLANATIONS, Attempt, Explanation
from pytest_gpushard.runner.api import Feature, Run, SharedKey, TryOnce
from pytest_gpushard.stress import STRESSED, Note, Stressed
from pytest_gpushard.stress.report import findings

Reports = list[pytest.TestReport]
_Counts = Callable[[Attempt], bool]
"""Says whether a try has ended in the failure in question."""

_NIGHT = SharedKey[str]("night")
"""What all seeds of this run derive from."""
_FILLS = tuple(DIRT)
_CONTROLS = 3
"""A test cannot be repeated if it fails this often in the conditions in which it first passed."""
_FIXED_SEEDS = 20
"""A test compares with fixed values if it fails under this many other seeds in a row."""
_GRACE_SECONDS = 60.0
"""A diagnosis may take this long even after the budget is used up."""


def in_main_process(run: Run) -> Iterator[Feature]:
    """Choose the night's seeds, and list the findings."""
    run.shared[_NIGHT] = str(run.started)
    # A re-run of the job gets the same seeds, so that it cannot pass by luck.
    run.events.began.listen(lambda receipt, _: _name_night(run, receipt.header.origin.run))
    if run.runs_tests:
        yield StressSummary(run)


def _name_night(run: Run, ci_run: str) -> None:
    run.shared[_NIGHT] = ci_run or run.shared[_NIGHT]


def where_tests_run(run: Run) -> list[Feature]:
    """Take over how each test is tried."""
    if not run.runs_tests:
        return []
    fixtures = SpentFixtures()
    run.seams.conduct = partial(_conduct, run, fixtures)
    return [fixtures]


class _Fixture(NamedTuple):
    name: str
    param_index: int
    node: pytest.Collector
    """The class or module for which it is set up."""


class SpentFixtures(Feature):
    """Knows the wider fixtures that stress has torn down, and that cannot be set up again."""

    def __init__(self) -> None:
        self._failing: set[_Fixture] = set()
        """Those whose last set-up in the present test has failed."""
        self._spent: set[_Fixture] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: Any) -> Generator[None, Any, Any]:
        if request.scope == "function":
            return (yield)
        fixture = _Fixture(request.fixturename, request.param_index, request.node)
        self._failing.add(fixture)
        value = yield
        self._failing.discard(fixture)
        return value

    def pytest_runtest_logstart(self) -> None:
        self._failing.clear()

    def give_up_on_failing(self) -> None:
        """Note that a fixture which fails now does so only because the test was repeated."""
        self._spent |= self._failing

    def needed_by(self, item: pytest.Item) -> str:
        """Return the name of a spent fixture that a test needs, or ""."""
        names = getattr(item, "fixturenames", ())
        indices = getattr(getattr(item, "callspec", None), "indices", {})
        for name, index, node in self._spent:
            if name in names and indices.get(name, 0) == index and node in item.listchain():
                return name
        return ""


def _conduct(run: Run, fixtures: SpentFixtures, item: pytest.Item, try_once: TryOnce) -> Reports:
    if name := fixtures.needed_by(item):
        item.add_marker(pytest.mark.skip(f"stress cannot set up the fixture {name} a second time"))
    if not item.get_closest_marker("skip"):
        if not run.is_timed(item):
            return _Stressing(run, fixtures, item, try_once).reports()
        run.attach(STRESSED, Stressed(1, "timed"))
    reports, _ = try_once()
    return reports


class _Tried(NamedTuple):
    reports: Reports
    attempt: Attempt
    conditions: Conditions
    symptom: Symptom

    @property
    def failed(self) -> bool:
        return self.attempt.failed


def _has_failed(attempt: Attempt) -> bool:
    return attempt.failed


class _Stressing:
    """The tries of one test."""

    def __init__(
        self, run: Run, fixtures: SpentFixtures, item: pytest.Item, try_once: TryOnce
    ) -> None:
        self._run, self._fixtures, self._try_once = run, fixtures, try_once
        self._stage = run.config.stash[STAGE]
        self._seed_for = partial(seed_from, run.shared[_NIGHT], run.key(item))
        self._deadline = run.started + run.settings.time_budget
        self._wanted_tries = run.settings.repeats
        self._tries = 1
        self._note: Note = ""
        self._explanation: Explanation | None = None
        self._failures: dict[int, _Tried] = {}
        """The first failure at each line."""

    def reports(self) -> Reports:
        """Stress the test, and return the reports that count."""
        # The first try has the suite's own seeds and the autotuner's own winners.
        verdict = first = self._try(Conditions(fill=_FILLS[0]))
        rewind = self._stage.bookmark()
        if first.attempt.outcome == "passed":
            verdict = self._first_failure(first.conditions) or first
        if verdict.failed and self._run.draft.cause != "oom":  # That one is tried again, alone.
            self._report(verdict, self._explanation or self._explain(verdict))
        rewind()  # Later tests draw what they would after one run.
        self._run.attach(STRESSED, Stressed(self._tries, self._note))
        return verdict.reports

    def _first_failure(self, plain: Conditions) -> _Tried | None:
        while self._tries < self._wanted_tries:
            if walltime.now() >= self._deadline:
                self._note = self._note or "cut-short"
                break
            number = self._tries
            wanted = Conditions(seed=self._seed_for(number))
            if self._note == "fixed-values":
                wanted = plain._replace(configs=())
            tried = self._try(wanted._replace(turn=number, fill=_FILLS[number % len(_FILLS)]))
            # A test that cannot bear other seeds, or a second run, fails its second try.
            if tried.failed and number == 1 and wanted.seed and not self._is_over():
                if blamed := self._control(plain, tried):
                    self._tries += 1
                    return blamed
                if self._note == "not-repeatable":
                    break
                continue
            self._tries += 1
            if tried.failed:
                return tried
        return None

    def _control(self, plain: Conditions, failure: _Tried) -> _Tried | None:
        """Return the failure that shows a bug, or else note why the test has failed."""
        again = self._try_while(_has_failed, [plain] * _CONTROLS)
        if not again.failed:
            return self._unless_by_every_seed(plain, failure, _has_failed, "fixed-values")
        if self._is_over() or self._shows_a_bug(again):
            return again
        self._fixtures.give_up_on_failing()
        line = again.attempt.line

        def fails_elsewhere(attempt: Attempt) -> bool:
            return attempt.failed and attempt.line != line

        # Every repeat fails at that line, but a try may have met a bug before it came so far.
        for other in [each for each in self._failures.values() if fails_elsewhere(each.attempt)]:
            again = self._try(other.conditions)
            if self._is_over():
                return again
            if fails_elsewhere(again.attempt):
                return self._unless_by_every_seed(plain, other, fails_elsewhere, "not-repeatable")
        self._note = "not-repeatable"
        return None

    def _shows_a_bug(self, again: _Tried) -> bool:
        """Return whether a repeat fails for more than being a repeat. Any failure counts here.

        It may be a race that compiling has hidden, or a buffer that tuning has zeroed.
        """
        search = self._search(_has_failed)
        explanation = search.explain(again.conditions)
        if search.has_seen("passed"):
            return True  # Another error may have misled this search, so it is made anew.
        if explanation.cause != "unknown" or search.was_stopped:
            self._explanation = explanation
        return self._explanation is not None

    def _unless_by_every_seed(
        self, plain: Conditions, failure: _Tried, counts: _Counts, note: Note
    ) -> _Tried | None:
        """Return the failure, unless the test fails under all other seeds. Then give it a note."""
        seeds = [plain._replace(seed=self._seed_for(-n)) for n in range(_FIXED_SEEDS)]
        other = self._try_while(counts, seeds)
        if self._is_over():
            return other
        if not counts(other.attempt):
            return failure
        self._note = note
        return None

    def _try_while(self, counts: _Counts, plan: Sequence[Conditions]) -> _Tried:
        """Return the first try that does not count as a failure, or else the last."""
        for wanted in plan:
            if not counts((tried := self._try(wanted)).attempt) or self._is_over():
                break
        return tried

    def _explain(self, failure: _Tried) -> Explanation:
        search = self._search(partial(is_same_failure, failure.attempt))
        return search.explain(failure.conditions)

    def _search(self, counts: _Counts) -> CauseSearch:
        deadline = max(self._deadline, walltime.now() + _GRACE_SECONDS)

        def run_tries(plan: Sequence[Conditions]) -> list[Try]:
            tries = []
            for wanted in plan:
                self._check(deadline)
                tried = self._try(wanted, measures=True)
                self._check(deadline)
                result = result_of(tried.attempt, counts)
                tries.append(Try(result, tried.conditions, tried.symptom))
            return tries

        return CauseSearch(run_tries)

    def _check(self, deadline: float) -> None:
        """Raise ``StoppedError`` if the diagnosis cannot go on."""
        if self._run.is_poisoned:
            raise StoppedError("the GPU context is dead. `gpushard bisect` can go on from here")
        if self._run.draft.cause == "oom":
            self._run.draft.cause = ""  # That does not excuse the failure in hand.
            raise StoppedError("the GPU ran out of memory")
        if walltime.now() > deadline:
            raise StoppedError("the time budget was used up")

    def _is_over(self) -> bool:
        return self._run.is_poisoned or self._run.draft.cause == "oom"

    def _try(self, wanted: Conditions, *, measures: bool = False) -> _Tried:
        stage = self._stage
        stage.wanted, stage.measures = wanted, measures
        reports: Reports = []
        try:
            reports, attempt = self._try_once()
        finally:
            conditions, symptom = stage.end_try(reports)
        # Every config gets its turn, even if that takes more tries.
        turns = (len(each.others) + 1 for each in conditions.configs)
        self._wanted_tries = max([self._wanted_tries, *turns])
        tried = _Tried(reports, attempt, conditions, symptom)
        if tried.failed:
            self._failures.setdefault(attempt.line, tried)
        return tried

    def _report(self, failure: _Tried, explanation: Explanation) -> None:
        self._run.attach(CONDITIONS, failure.conditions)
        self._run.attach(EXPLANATIONS, explanation)
        lines = [f"This was try {self._tries}. Cause: {explanation.cause}.", *explanation.evidence]
        report = next(each for each in failure.reports if each.failed)
        report.sections.append(("gpushard stress", "\n".join(lines)))


class StressSummary(Feature):
    """Lists the causes and the notes at the end of the run."""

    def __init__(self, run: Run) -> None:
        self._finals: list[Attempt] = []
        run.events.notable_attempt.listen(self._note)

    def _note(self, attempt: Attempt) -> None:
        if attempt.final:
            self._finals.append(attempt)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if lines := list(findings(self._finals)):
            terminalreporter.section("stress")
            for line in lines:
                terminalreporter.write_line(line)
