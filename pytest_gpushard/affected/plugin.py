"""Apply the setting ``select``: leave unaffected tests out, or else record each test's inputs."""

import sys
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_gpushard.affected import (
    ANY_NAME,
    CHILD,
    FILE,
    SURROUNDINGS,
    TRACES,
    TRACING,
    UNAFFECTED,
    UNSEEN_CALLS,
    Surroundings,
    Trace,
)
from pytest_gpushard.affected.tracer import Place, Tracer, by_file, can_trace
from pytest_gpushard.compat.pytest import fixtures_in_use
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import model_names
from pytest_gpushard.receipts.inputs import digest_of, module_files, relative_path
from pytest_gpushard.runner.api import Feature, Omission, Run, SharedKey
from pytest_gpushard.support.ci_env import platform_name
from pytest_gpushard.support.files import content_digest
from pytest_gpushard.work import Launch, Manifest, Read, ReadSource


class _Decision(NamedTuple):
    unaffected: Mapping[str, set[str]]
    """By file, the names of the tests that need not run."""
    since: str


_DECISION = SharedKey[_Decision]("selection")
_TRACING = pytest.StashKey["Tracing"]()


def start_tracing(config: pytest.Config, watcher: ReadSource) -> None:
    """Begin before the first conftest, though it is not yet known whether the trace is needed."""
    if can_trace() and _TRACING not in config.stash:
        try:
            tracing = config.stash[_TRACING] = Tracing(config, watcher)
        except GpushardError:  # The run says so, once it can.
            return
        config.add_cleanup(tracing.stop)


def in_main_process(run: Run) -> list[Feature]:
    """Decide once for all workers, and say what was decided."""
    from pytest_gpushard.affected.machine import Machine
    from pytest_gpushard.affected.selecting import decide
    from pytest_gpushard.affected.tree import list_tree

    tree = list_tree(run.config.rootpath)
    machine = Machine.of(run.inputs, model_names(run.devices), platform_name())
    if not can_trace():
        run.warn("select needs Python 3.12 or newer, so every test runs, and none is recorded.")
        run.shared[_DECISION] = _Decision({}, "")
        return []
    choice, whole_run = decide(run.settings, tree, machine, run.warn, run.group.selection)
    unaffected = choice.unaffected() if choice else {}
    run.shared[_DECISION] = _Decision(unaffected, choice.record.commit if choice else "")
    if unaffected and not whole_run:
        run.omit_tests()
    elif run.group.mode_rules.gives_timings:
        run.inputs = run.inputs._replace(tree=tree)
        if run.is_distributed:
            run.seams.launches.append(lambda phase: Launch(variables={TRACING: "1"}))
    if run.is_distributed and _TRACING in run.config.stash:
        run.config.stash[_TRACING].stop()
    reason = whole_run or (choice and choice.everything) or "every test is affected"
    run.events.collected.listen(partial(_announce, run, reason))
    return []


def _announce(run: Run, reason: str, manifest: Manifest) -> None:
    from pytest_gpushard.affected.report import unaffected_text

    if run.omits_tests:
        text = unaffected_text(manifest.unaffected, manifest.plan.unaffected_since)
        run.add_to_header(f"only affected tests run; {text}.")
    else:
        run.add_to_header(f"every test runs, since {reason}.")


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Leave tests out, or else trace them."""
    decision, tracing = run.shared[_DECISION], run.config.stash.get(_TRACING, None)
    if decision.unaffected:
        yield _Omitting(run, decision)
    if run.omits_tests or not run.group.mode_rules.gives_timings or not run.runs_tests:
        if tracing:
            tracing.stop()
    elif tracing:
        yield _Recording(run, tracing)
    elif can_trace():
        run.warn("the tests' inputs are not recorded, since tracing could not begin in time.")


class _Omitting(Feature):
    """Leaves out the units whose tests are all unaffected. An audit only marks them."""

    def __init__(self, run: Run, decision: _Decision) -> None:
        self._run, self._decision = run, decision
        self._found: set[pytest.Item] = set()
        run.seams.omission = Omission(self._find, decision.since)
        if not run.omits_tests:
            run.events.attempt_ending.listen(self._mark)

    def _find(self, units: Iterable[Sequence[pytest.Item]]) -> set[pytest.Item]:
        for unit in units:
            places = map(self._run.locate, unit)
            if all(name in self._decision.unaffected.get(file, ()) for file, name in places):
                self._found.update(unit)
        return self._found

    def _mark(self, *_: object) -> None:
        if self._run.item in self._found:
            self._run.attach(UNAFFECTED, self._decision.since)


class _Work(NamedTuple):
    """What has been run and read in some stretch of time."""

    places: set[Place]
    in_imports: set[Place]
    reads: set[str]

    @classmethod
    def none(cls) -> "_Work":
        return cls(set(), set(), set())


class Tracing:
    """Gathers what this process runs and reads."""

    def __init__(self, config: pytest.Config, watcher: ReadSource) -> None:
        self.watcher = watcher
        self.name_of = cache(partial(relative_path, root=config.rootpath))
        self.unwatched = [x for _, x in module_files() if self.watcher.is_in_project(x)]
        self.readers: defaultdict[str, set[Place]] = defaultdict(set)
        self.everywhere: set[str] = set()
        self.is_in_tests = False
        self._reads: set[str] = set()
        self._known: set[tuple[str, Place | None]] = set()
        self._tracer: Tracer | None = Tracer(self.watcher.is_in_project)
        self.watcher.listener = self._note

    def take(self) -> _Work:
        """Return what has happened since the last call."""
        if self._tracer is None:
            return _Work.none()
        for read, place in self._tracer.take_reads():
            self._note_once(read, place)
        reads, self._reads = self._reads, set()
        return _Work(*self._tracer.take(), reads)

    def stop(self) -> None:
        """Gather no more."""
        if self._tracer:
            self._tracer.stop()
        self._tracer = self.watcher.listener = None

    def _note(self, read: Read) -> None:
        assert self._tracer
        name = f"{read.kind}:{self.name_of(read.name) if read.kind == 'file' else read.name}"
        stack = [] if read.may_last else list(self._tracer.stack())
        if read.may_last or not (stack or self.is_in_tests):
            if name != CHILD:  # A plugin's own child runs none of the project's code.
                self._note_once(name, None)
            return
        self._reads.add(name)
        for place in stack:
            self._note_once(name, place)

    def _note_once(self, read: str, place: Place | None) -> None:
        if (read, place) not in self._known:
            self._known.add((read, place))
            if place:
                self.readers[read].add(place)
            else:
                self.everywhere.add(read)


class _Recording(Feature):
    """Attaches to each attempt what it has run and read. A wider fixture has a trace of its own."""

    def __init__(self, run: Run, tracing: Tracing) -> None:
        self._run, self._tracing = run, tracing
        self._open = [_Work.none()]
        """The work of the test, and then of each fixture that is being set up or torn down."""
        self._early: set[Place] = set()
        self._fixtures: list[str] = []
        self._sent: dict[tuple[object, ...], str] = {}
        self._files: set[str] = set()
        self._new_files: set[str] = set(tracing.unwatched)
        self._modules: dict[str, str] = {}
        self._module_count = 0
        run.events.attempt_ending.listen(self._end_attempt)

    @pytest.hookimpl(wrapper=True, trylast=True)  # After the hooks that prepare the loop.
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        work = self._tracing.take()
        self._early = work.places | work.in_imports
        self._tracing.is_in_tests = True
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        # Finalizers run last to first, so these two enclose the fixture's own.
        fixturedef.addfinalizer(partial(self._leave, fixturedef))
        self._enter()
        try:
            return (yield)
        finally:
            self._leave(fixturedef)
            fixturedef.addfinalizer(self._enter)

    @pytest.hookimpl(tryfirst=True)  # While pytest still knows the test's fixtures.
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        wider = (each for each in fixtures_in_use(item) if each.scope != "function")
        self._fixtures = list(map(_name_of, wider))
        # A pool forks only once, and its children then work for each later test too.
        if (module := sys.modules.get("multiprocessing")) and module.active_children():
            self._open[-1].reads.add(CHILD)

    def _charge(self) -> _Work:
        work, more = self._open[-1], self._tracing.take()
        work.places.update(more.places)
        work.in_imports.update(more.in_imports)
        work.reads.update(more.reads)
        return work

    def _enter(self) -> None:
        self._charge()
        self._open.append(_Work.none())

    def _leave(self, fixture: pytest.FixtureDef[Any]) -> None:
        work = self._charge()
        self._open.pop()
        if any(work):
            self._run.attach(TRACES, self._trace(_name_of(fixture), work))

    def _end_attempt(self, *_: object) -> None:
        work, item, fixtures = self._charge(), self._run.item, tuple(self._fixtures)
        self._open[-1], self._fixtures = _Work.none(), []
        if item and not isinstance(item, pytest.Function):  # pytest has read its code from a file.
            work.reads.update([FILE + self._tracing.name_of(str(item.path)), ANY_NAME])
        identity = (
            frozenset(work.places),
            frozenset(work.in_imports),
            frozenset(work.reads),
            fixtures,
        )
        if name := self._sent.get(identity):
            trace = Trace(name)
        else:
            trace = self._trace("", work)._replace(fixtures=fixtures)
            trace = trace._replace(name=self._sent.setdefault(identity, digest_of(trace)))
        self._run.attach(TRACES, trace)
        if (news := self._surroundings()) != Surroundings():
            self._run.attach(SURROUNDINGS, news)

    def _trace(self, name: str, work: _Work) -> Trace:
        files = {file for file, _ in work.places | work.in_imports}
        self._new_files |= files - self._files
        reads = work.reads | (files & {UNSEEN_CALLS})
        code, in_imports = (by_file(each, self._tracing.name_of) for each in work[:2])
        return Trace(name, code, tuple(sorted(reads)), in_imports=in_imports)

    def _surroundings(self) -> Surroundings:
        tracing, name_of, modules = self._tracing, self._tracing.name_of, {}
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            for name, file in module_files():
                if self._modules.get(name) != file:
                    self._modules[name] = file
                    if file.endswith(".py") and tracing.watcher.is_in_project(file):
                        modules[name] = name_of(file)
                        self._new_files.add(file)
        if not (modules or self._new_files or self._early or tracing.readers or tracing.everywhere):
            return Surroundings()
        files = (self._new_files | {file for file, _ in self._early}) - self._files
        self._files |= files
        sources = [x for x in files if x.endswith(".py") and not self._run.has_written(x)]
        news = Surroundings(
            modules,
            {name_of(file): content_digest(Path(file)) for file in sources},
            by_file(self._early, name_of),
            tuple(map(name_of, tracing.unwatched)),
            {read: by_file(places, name_of) for read, places in tracing.readers.items()},
            tuple(sorted(tracing.everywhere)),
        )
        for each in (self._new_files, self._early, tracing.readers, tracing.everywhere):
            each.clear()
        tracing.unwatched.clear()
        return news


def _name_of(fixture: pytest.FixtureDef[Any]) -> str:
    return f"fixture {fixture.argname} of {fixture.baseid}"
