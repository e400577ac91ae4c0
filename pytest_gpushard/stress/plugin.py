"""Try each test in many conditions, and diagnose the first failure.

All tries of a test make one attempt. Its reports are those of the failure, or of the first try.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from traceback import walk_tb
from typing import Any, NamedTuple

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.conditions import CONDITIONS, DIRT, Conditions, Symptom
from pytest_gpushard.conditions.causes import CauseSearch, StoppedError, Try, result_of
from pytest_gpushard.conditions.plugin import STAGE
from pytest_gpushard.conditions.sameness import is_same_failure
from pytest_gpushard.conditions.seeds import seed_from
from pytest_gpushard.model import EXPLANATIONS, UNCHECKED, Attempt, Explanation
from pytest_gpushard.rotation import SPENT_FIXTURE
from pytest_gpushard.runner.api import Feature, Run, SharedKey, TryOnce
from pytest_gpushard.stress import STRESSED, Note, Stressed
from pytest_gpushard.stress.report import findings
from pytest_gpushard.support.paths import is_own

Reports = list[pytest.TestReport]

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
    places = FailurePlaces(run)
    run.seams.conduct = partial(_conduct, run, places)
    return [places, SpentFixtures(run)]


class _Place(NamedTuple):
    """An error's type, and the lines of the project in its traceback.

    It comes from the error itself, since what a report keeps of that depends on ``--tb``.
    """

    kind: str = ""
    lines: frozenset[tuple[str, int]] = frozenset()


def _place_of(error: BaseException, run: Run) -> _Place:
    root, test_file = run.config.rootpath, str(run.item and run.item.path)
    lines = ((frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__))
    own = (each for each in lines if each[0] == test_file or is_own(each[0], root))
    return _Place(type(error).__name__, frozenset(own))


class FailurePlaces(Feature):
    """Collects the places of a try's failures. With subtests, there may be several."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._places: set[_Place] = set()

    @pytest.hookimpl(wrapper=True, trylast=True)  # Before quarantine changes the outcome.
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo:
            self._places.add(_place_of(call.excinfo.value, self._run))
        return report

    def pytest_runtest_logstart(self) -> None:
        self._places.clear()

    def take(self) -> frozenset[_Place]:
        """Return the places since the last call. A failure without an error has an empty one."""
        places, self._places = self._places, set()
        return frozenset(places or [_Place()])


class SpentFixtures(Feature):
    """Skips the tests of a wider fixture that stress has torn down, and cannot set up again."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._since_it_worked: dict[pytest.FixtureDef[Any], set[_Place]] = {}
        """Where repeats have failed in each fixture since its last good set-up."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        try:
            value = yield
        except BaseException as error:
            places, place = (
                self._since_it_worked.get(fixturedef, set()),
                _place_of(error, self._run),
            )
            if self._run.is_confirming:
                places.add(place)
            elif place in places:
                self._run.attach(UNCHECKED, SPENT_FIXTURE)
                pytest.skip(f"stress cannot set up the fixture {fixturedef.argname} a second time")
            raise
        self._since_it_worked[fixturedef] = set()
        return value


def _conduct(run: Run, places: FailurePlaces, item: pytest.Item, try_once: TryOnce) -> Reports:
    if not item.get_closest_marker("skip"):
        if not run.is_timed(item):
            return _Stressing(run, places, item, try_once).reports()
        run.attach(STRESSED, Stressed(1, "timed"))
    reports, _ = try_once()
    return reports


class _Tried(NamedTuple):
    reports: Reports
    attempt: Attempt
    conditions: Conditions
    symptom: Symptom
    places: frozenset[_Place]

    @property
    def failed(self) -> bool:
        return self.attempt.failed


class _Stressing:
    """The tries of one test."""

    def __init__(
        self, run: Run, places: FailurePlaces, item: pytest.Item, try_once: TryOnce
    ) -> None:
        self._run, self._places, self._try_once = run, places, try_once
        self._stage = run.config.stash[STAGE]
        self._seed_for = partial(seed_from, run.shared[_NIGHT], run.key(item))
        self._deadline = run.started + run.settings.time_budget
        self._wanted_tries = run.settings.repeats
        self._tries = 1
        self._note: Note = ""
        self._explanation: Explanation | None = None
        self._failures: Counter[frozenset[_Place]] = Counter()
        """Where the tries with the suite's own seeds have failed."""
        self._cannot_repeat: frozenset[_Place] = frozenset()
        """Where every repeat fails. A try that comes so far has found no bug."""

    def reports(self) -> Reports:
        """Stress the test, and return the reports that count."""
        # The first try has the suite's own seeds and the autotuner's own winners.
        verdict = first = self._try(Conditions(fill=_FILLS[0]))
        rewind = self._stage.bookmark()
        if first.attempt.outcome == "passed":
            verdict = self._first_failure(first.conditions) or first
        if verdict.failed and self._run.draft.cause != "oom":  # That one is tried again, alone.
            self._report(verdict, self._explanation or self._explain(verdict))
        elif self._cannot_repeat and not verdict.failed:
            self._note = "not-repeatable"
        rewind()  # Later tests draw what they would after one run.
        self._run.attach(STRESSED, Stressed(self._tries, self._note))
        return verdict.reports

    def _first_failure(self, plain: Conditions) -> _Tried | None:
        while self._tries < self._wanted_tries:
            if walltime.now() >= self._deadline:
                self._note = self._note or "cut-short"
                break
            tried = self._try(self._next_conditions(plain))
            # A test that cannot bear other seeds, or a second run, fails its second try.
            while self._tries == 1 and self._counts(tried):
                if self._note == "fixed-values" or self._is_over():
                    break
                if blamed := self._control(plain, tried):
                    self._tries += 1
                    return blamed
                tried = self._try(self._next_conditions(plain))
            self._tries += 1
            if self._counts(tried):
                return tried
        return None

    def _next_conditions(self, plain: Conditions) -> Conditions:
        number = self._tries
        wanted = Conditions(seed=self._seed_for(number))
        if self._note == "fixed-values":
            wanted = plain._replace(configs=())
        return wanted._replace(turn=number, fill=_FILLS[number % len(_FILLS)])

    def _counts(self, tried: _Tried) -> bool:
        """Return whether a try has failed, other than as every repeat does."""
        return tried.failed and (self._is_over() or not tried.places <= self._cannot_repeat)

    def _control(self, plain: Conditions, failure: _Tried) -> _Tried | None:
        """Return the failure that shows a bug, or else learn why the test has failed."""
        again = self._try_while_failing([plain] * _CONTROLS)
        if not self._counts(again):
            return self._unless_by_every_seed(plain, failure)
        if self._is_over() or self._cannot_repeat or self._shows_a_bug(again):
            return again
        ((self._cannot_repeat, _),) = self._failures.most_common(1)
        return None

    def _shows_a_bug(self, again: _Tried) -> bool:
        """Return whether a repeat fails for more than being a repeat. Any failure counts here.

        It may be a race that compiling has hidden, or a buffer that tuning has zeroed.
        """
        search = self._search(lambda attempt: attempt.failed)
        explanation = search.explain(again.conditions)
        if search.has_seen("passed"):
            return True  # Another error may have misled this search, so it is made anew.
        if explanation.cause != "unknown" or search.was_stopped:
            self._explanation = explanation
        return self._explanation is not None

    def _unless_by_every_seed(self, plain: Conditions, failure: _Tried) -> _Tried | None:
        """Return the failure, unless the test fails under all other seeds. Then give it a note."""
        seeds = [plain._replace(seed=self._seed_for(-n)) for n in range(_FIXED_SEEDS)]
        other = self._try_while_failing(seeds)
        if self._is_over():
            return other
        if not self._counts(other):
            return failure
        self._note = "fixed-values"
        return None

    def _try_while_failing(self, plan: Sequence[Conditions]) -> _Tried:
        """Return the first try that does not count as a failure, or else the last."""
        for wanted in plan:
            if not self._counts(tried := self._try(wanted)) or self._is_over():
                break
        return tried

    def _explain(self, failure: _Tried) -> Explanation:
        search = self._search(partial(is_same_failure, failure.attempt))
        return search.explain(failure.conditions)

    def _search(self, is_the_failure: Callable[[Attempt], bool]) -> CauseSearch:
        deadline = max(self._deadline, walltime.now() + _GRACE_SECONDS)

        def run_tries(plan: Sequence[Conditions]) -> list[Try]:
            tries = []
            for wanted in plan:
                self._check(deadline)
                tried = self._try(wanted, measures=True)
                self._check(deadline)
                result = result_of(tried.attempt, is_the_failure)
                if tried.failed and not self._counts(tried):
                    result = "passed"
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
        tried = _Tried(reports, attempt, conditions, symptom, self._places.take())
        if tried.failed and not wanted.seed:
            self._failures[tried.places] += 1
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
