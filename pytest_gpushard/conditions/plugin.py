"""Record the conditions of each failed attempt, and impose conditions on a try.

Every run has the ``Recorder``. A replay, a trial of bisect and the mode ``stress`` have the
``Stage`` in its place.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pytest

from pytest_gpushard.compat.pytest import is_skip
from pytest_gpushard.compat.seeding import route_entropy_of_numpy
from pytest_gpushard.conditions import CONDITIONS, SYMPTOMS, Conditions, Symptom
from pytest_gpushard.conditions.generators import Generators, States, states_from, with_states
from pytest_gpushard.conditions.seeds import PresentSeeds, Seeds, seed_from
from pytest_gpushard.gpu.health import is_out_of_memory
from pytest_gpushard.kernels.autotune.plugin import STEERING
from pytest_gpushard.model import Attempt
from pytest_gpushard.modes import STRESS
from pytest_gpushard.runner.api import Feature, Repeats, Run

PLAN = pytest.StashKey[Sequence[Conditions]]()
"""Set it before the plugin is configured, to try the test once in each of these conditions."""
STAGE = pytest.StashKey["Stage"]()
_NONE = Conditions()
_LIBRARIES = ("numpy.random", "torch")
_SET_UPS = 8
"""A fixture that has never worked keeps its error after this many failures, as it may be slow.

A search for the cause has tried every kind of memory by then.
"""
_Variant = tuple[object, int]
"""A fixture, and the number of its parameter."""


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Record the conditions, and impose those that this run is about."""
    if plan := run.config.stash.get(PLAN, None):
        yield PlannedStage(run, plan)
    elif run.settings.replay:
        from pytest_gpushard.rerun.plugin import replayed_failures

        yield ReplayStage(run, replayed_failures(run))
    elif run.group.mode == STRESS.name:
        # Other tests share a session's fixtures, which are slow and may not start twice.
        stage = run.config.stash[STAGE] = Stage(run, renews_session=False)
        yield stage
    else:
        yield Recorder(run)


class _Draws(NamedTuple):
    """Says what the set-up of a wider fixture has done with random numbers and configs."""

    states: States
    seeds: int
    request: Any
    is_varied: bool
    is_steered: bool
    """It has launched an autotuned kernel, with the config of its try."""
    is_retried: bool
    """It has failed, and the next try is not to get the error that pytest keeps."""


class Recorder(Feature):
    """Notes the generators' states as a test or a wider fixture begins.

    A test begins with its first function-scoped fixture. So its numbers are the same whether or
    not it was the one that set the wider fixtures up.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._generators = Generators(run.config.rootpath, run.config.option)
        self._seeds = PresentSeeds()
        self._steering = run.config.stash[STEERING]
        self._starts: list[States] = []
        """The first states of the test and of the fixtures that are being set up."""
        self._is_in_test = False
        self._may_have_new_generators = False
        self._fixtures: dict[pytest.FixtureDef[Any], _Draws] = {}
        self._torn_down: dict[pytest.FixtureDef[Any], _Draws] = {}
        """The fixtures that have ended with this attempt. Its record still needs them."""
        self._has_worked: set[_Variant] = set()
        self._last_words: tuple[object, ...] = ()
        for library in _LIBRARIES:
            run.when_imported(library, partial(self._follow, library))
        run.events.attempt_ending.listen(self._end_attempt)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            self._enter_test()
            return (yield)
        outer, shift = self._seeds.now, self._shift_for(fixturedef)
        launches = self._steering.launches
        self._begin(fixturedef.argname, shift)
        variant, is_retried = (fixturedef, request.param_index), False
        try:
            value = yield
        except BaseException as error:
            is_retried = not is_skip(error) and self._retries(variant)
            raise
        finally:
            seeds, used = self._seeds.now, self._end()
            self._seeds.now = outer
            is_steered = self._steering.launches > launches
            if used or seeds.digest or is_steered or is_retried:
                draws = _Draws(used, seeds.digest, request, bool(shift), is_steered, is_retried)
                self._fixtures[fixturedef] = draws
                fixturedef.addfinalizer(partial(self._note_teardown, fixturedef))
        self._has_worked.add(variant)
        self._generators.adopt(f"fixture {fixturedef.argname}", value)
        self._may_have_new_generators = True
        return value

    @pytest.hookimpl(tryfirst=True)  # Before pytest calls the test.
    def pytest_runtest_call(self) -> None:
        self._enter_test()

    def _note_teardown(self, fixture: pytest.FixtureDef[Any]) -> None:
        if draws := self._fixtures.pop(fixture, None):
            self._torn_down[fixture] = draws

    def _follow(self, library: str) -> None:
        self._generators.follow(library)
        if library == "numpy.random":
            with suppress(KeyError, AttributeError):  # It may be a suite's stand-in.
                self._run.config.add_cleanup(route_entropy_of_numpy(self._seeds))
        for start in self._starts:
            start |= self._generators.read() | start

    def _enter_test(self) -> None:
        if self._is_in_test:
            return
        self._is_in_test = True
        self._find_generators(self._run.item)
        self._begin("", self._shift_for(None))
        if self._run.worker:
            words = self._imposed(), self._starts[-1], self._of_fixtures()
            if words != self._last_words:
                self._last_words = words
                self._run.attach_if_killed(CONDITIONS, partial(with_states, *words))

    def _find_generators(self, item: pytest.Item | None) -> None:
        """Follow those among a test's parameters, and those that were made after its import."""
        if self._may_have_new_generators:
            self._may_have_new_generators = False
            self._generators.look_through(getattr(item, "module", None))
        for name, value in getattr(getattr(item, "callspec", None), "params", {}).items():
            self._generators.adopt(f"parameter {name}", value)

    def _shift_for(self, fixture: pytest.FixtureDef[Any] | None) -> int:
        return 0

    def _retries(self, fixture: _Variant) -> bool:
        return False

    def _imposed(self) -> Conditions:
        return _NONE

    def _begin(self, fixture: str, shift: int) -> None:
        self._seeds.now = Seeds()
        self._starts.append(self._generators.read())

    def _end(self) -> States:
        return self._generators.used_since(self._starts.pop()) | self._seeds.now.drawn

    def _fixtures_in_use(self) -> list[tuple[pytest.FixtureDef[Any], _Draws]]:
        names = getattr(self._run.item, "fixturenames", ())
        return [
            each for each in (self._torn_down | self._fixtures).items() if each[0].argname in names
        ]

    def _of_fixtures(self) -> dict[str, States]:
        return {of.argname: draws.states for of, draws in self._fixtures_in_use() if draws.states}

    def _conditions(self) -> Conditions:
        """Return the conditions of the try that has just ended. Call it once."""
        imposed = self._imposed()._replace(configs=self._steering.choices())
        return with_states(imposed, self._end() if self._starts else {}, self._of_fixtures())

    def _reset(self) -> None:
        self._is_in_test = False
        self._starts.clear()
        self._torn_down.clear()
        self._steering.forget()

    def _end_attempt(self, reports: Sequence[pytest.TestReport], *_: float) -> None:
        run = self._run
        for report in reports:
            # A failure in quarantine has been made to look like an xfail.
            if report.outcome in ("failed", "rerun") or (report.skipped and run.excuse()):
                if not run.attached(CONDITIONS) and (conditions := self._conditions()) != _NONE:
                    run.attach(CONDITIONS, conditions)
                break
        self._reset()


class Stage(Recorder):
    """Imposes ``wanted`` on the next try. Call ``end_try`` after each."""

    def __init__(self, run: Run, *, renews_session: bool) -> None:
        from pytest_gpushard.conditions.imposing import Imposer

        super().__init__(run)
        self.wanted: Conditions | None = None
        self.measures = False
        """Whether to measure the error of a failed comparison."""
        self._renews_session = renews_session
        self._failed_set_ups: Counter[_Variant] = Counter()
        self._is_out_of_memory = False
        self._imposer = Imposer(self._seeds, run.warn)
        run.config.add_cleanup(self._imposer.close)
        for library in _LIBRARIES:
            run.when_imported(library, partial(self._imposer.follow, library))

    @pytest.hookimpl(tryfirst=True)  # Before pytest sets the fixtures up.
    def pytest_runtest_setup(self) -> None:
        """Begin a try. A wider fixture with other numbers or configs than wanted starts anew."""
        wanted = self.wanted or _NONE
        if self.wanted:
            self._imposer.begin(wanted, measures=self.measures)
            self._steering.steer(wanted.configs, wanted.turn)
        self._tear_down_stale()

    @pytest.hookimpl(wrapper=True, trylast=True)  # Within the capture of its output.
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        """End a fixture that this try has varied, so that a failure of that is this try's."""
        result = yield
        self._tear_down_stale()
        return result

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_call")
    def pytest_runtest_call_with_cure(self) -> Generator[None, Any, Any]:
        with self._imposer.calling():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo and is_out_of_memory(call.excinfo.value):
            self._is_out_of_memory = True
        return report

    def end_try(self, reports: Sequence[pytest.TestReport]) -> tuple[Conditions, Symptom]:
        """Return what the try really ran with, and how it failed."""
        conditions = self._conditions()
        seeds = self._seeds.now.digest + sum(draws.seeds for _, draws in self._fixtures_in_use())
        failed = next((each for each in reports if each.failed), None)
        crash = failed and getattr(failed.longrepr, "reprcrash", None)
        error = crash.message if crash else failed.longreprtext if failed else ""
        self.wanted, self._seeds.now = None, Seeds()
        self._may_have_new_generators = True  # A test may make one as it first needs it.
        symptom = self._imposer.end(error, seeds)._replace(is_out_of_memory=self._is_out_of_memory)
        self._is_out_of_memory = False
        self._reset()
        return conditions, symptom

    def bookmark(self) -> Callable[[], None]:
        """Return a function that takes the generators back to where they are now."""
        return partial(self._generators.write, self._generators.read())

    def _tear_down_stale(self) -> None:
        for fixture, draws in reversed(self._fixtures_in_use()):
            is_set_up = fixture in self._fixtures
            if is_set_up and self._renews(fixture) and self._is_stale(fixture.argname, draws):
                fixture.finish(draws.request)

    def _renews(self, fixture: pytest.FixtureDef[Any]) -> bool:
        return self._renews_session or fixture.scope in ("class", "module")

    def _is_stale(self, fixture: str, draws: _Draws) -> bool:
        wanted = self.wanted or _NONE
        is_of_its_try = draws.is_varied or draws.is_steered or draws.is_retried
        return is_of_its_try or bool(wanted.seed) or fixture in wanted.fixtures

    def _shift_for(self, fixture: pytest.FixtureDef[Any] | None) -> int:
        return (self.wanted or _NONE).seed if fixture is None or self._renews(fixture) else 0

    def _retries(self, fixture: _Variant) -> bool:
        """Count a failed set-up, and return whether the next try gets a new one."""
        self._failed_set_ups[fixture] += 1
        return fixture in self._has_worked or self._failed_set_ups[fixture] < _SET_UPS

    def _imposed(self) -> Conditions:
        return self._imposer.imposed if self.wanted else _NONE

    def _begin(self, fixture: str, shift: int) -> None:
        wanted, states = self.wanted or _NONE, {}
        self._seeds.now = Seeds()
        try:
            states = states_from(wanted.fixtures.get(fixture, {}) if fixture else wanted.generators)
            if states:
                self._generators.write(states)
        except Exception as error:
            self._run.warn(f"the recorded random state cannot be restored ({error!r}).")
        if shift:
            self._generators.seed(partial(seed_from, shift, fixture))
        self._seeds.now = Seeds(shift, fixture, states)
        self._starts.append(self._generators.read())


class ReplayStage(Stage):
    """Gives each test that had failed the conditions of that failure."""

    def __init__(self, run: Run, failures: dict[str, Attempt]) -> None:
        super().__init__(run, renews_session=False)
        self._recorded = {key: each for key, a in failures.items() for each in CONDITIONS.of(a)}
        # An earlier test may be the one that sets up a fixture of the failed test.
        fixtures = (pair for each in self._recorded.values() for pair in each.fixtures.items())
        self._of_others = Conditions(fixtures=dict(fixtures))

    def pytest_runtest_logstart(self) -> None:
        if self._recorded and self._run.item:
            self.wanted = self._recorded.get(self._run.key(self._run.item), self._of_others)

    def _is_stale(self, fixture: str, draws: _Draws) -> bool:
        # What earlier tests have done to a fixture may be the very cause of the failure.
        return draws.is_varied or bool((self.wanted or _NONE).seed)

    def _end_attempt(self, reports: Sequence[pytest.TestReport], *_: float) -> None:
        self.end_try(reports)


class PlannedStage(Stage):
    """Tries a test once in each of some conditions, and records how each try went."""

    def __init__(self, run: Run, plan: Sequence[Conditions]) -> None:
        super().__init__(run, renews_session=True)
        self._plan, self.measures = iter(plan), True
        run.seams.repeats = lambda item: Repeats(len(plan), has_time=lambda seconds: True)

    def pytest_runtest_logstart(self) -> None:
        self.wanted = next(self._plan, None)

    def _end_attempt(self, reports: Sequence[pytest.TestReport], *_: float) -> None:
        conditions, symptom = self.end_try(reports)
        self._run.attach(CONDITIONS, conditions)
        self._run.attach(SYMPTOMS, symptom)
