"""Decide which of pytest's items this shard runs, and describe them in a manifest.

The steps always come in this order:

1. pytest imports every file. ``ForeignFiles`` spares it making the items of other shards' files.
2. pytest and other plugins apply their filters, such as ``-k`` and ``-m``.
3. The ``selected`` event gives each test its phase, and applies the disabled lists.
   An ``Omission`` then takes out the tests that no change affects, so that the plan is of the rest.
4. ``ShardOwnership`` names each test's shard, and the other shards' tests are deselected.
   With a ``WorkSource`` they stay, since any of them may be handed to this shard.
5. The features' selections narrow the rest. They come last, so that they never change the plan.
6. In a resumed run, the tests that already have a result are deselected.
7. Priorities move some files to the front of each phase.
8. The ``collected`` event announces the manifest.
"""

from collections.abc import Generator, Mapping, Sequence

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.pytest import collect_in_full_under_last_failed
from pytest_gpushard.keys import function_of, join_key
from pytest_gpushard.runner.api import Feature, Omission, Reuse, Run, ShardOwnership
from pytest_gpushard.runner.collection.foreign_files import ForeignFiles
from pytest_gpushard.runner.collection.phases import unite_needs
from pytest_gpushard.runner.collection.recorder import CollectionRecorder, SetWatcher
from pytest_gpushard.runner.collection.ties import BoundTests, sort_by_priority
from pytest_gpushard.runner.fingerprints import Fingerprints
from pytest_gpushard.runner.reads import UsedFiles
from pytest_gpushard.work import CollectedTest, Manifest


class Collection(Feature):
    """Runs those steps, in each process that collects tests."""

    def __init__(self, run: Run, ownership: ShardOwnership) -> None:
        self._run = run
        self._ownership = ownership
        self._recorder = CollectionRecorder(run)
        self._recorder.register(run.config)
        self._foreign_files = ForeignFiles(run, ownership, self._recorder)
        self._foreign_files.register(run.config)
        if run.group.num_shards > 1 or run.worker:
            SetWatcher(run, self._recorder).register(run.config)
        self._used_files = UsedFiles(run)
        self._used_files.register(run.config)
        self._fingerprints = Fingerprints()
        self._bound: BoundTests | None = None
        self._owned: list[pytest.Item] = []
        self._owners: dict[pytest.Item, int] = {}
        self._reuse = Reuse()
        self._is_deselecting = False
        self._described: tuple[list[pytest.Item], list[CollectedTest]] = ([], [])

    def pytest_sessionstart(self) -> None:
        # Otherwise each machine's own --lf cache would decide what its plan is made from.
        if self._run.group.num_shards > 1:
            collect_in_full_under_last_failed(self._run.config)

    @pytest.hookimpl(wrapper=True, trylast=True)  # After -k and -m, and before --lf's wrapper.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        run = self._run
        run.events.selected(items)
        self._bound = BoundTests(run, items)
        unite_needs(run, self._bound)
        for file, scope in self._bound.scopes:
            self._recorder.note_uncut(file, scope)
        if run.seams.omission:
            self._omit(items, run.seams.omission, self._bound)
        tests = self._describe(items)
        leaders = {}
        if run.group.num_shards > 1:
            leaders = self._bound.leaders(items, self._recorder.uncut)
        self._ownership.make_plan(tests, leaders)
        if run.group.num_shards == 1 and not run.seams.selections and not run.has_source:
            self._owned = list(items)  # No test needs to be asked for its owner.
        else:
            self._keep_own_tests(items, tests, leaders)
        if run.seams.reuse:
            plan = self._ownership.describe(()).digest
            self._reuse = run.seams.reuse(plan, self._bound.units(items, self._fingerprints.of))
            reused = set(self._reuse.items)
            items[:] = self._owned = [item for item in items if item not in reused]
            self._recorder.note_reused(self._reuse.items)
            self._deselect(self._reuse.items)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        # --sw chooses before we do, so its tests are not among the owned ones.
        if self._run.group.partial and not self._is_deselecting:
            self._recorder.note_left_out(items)

    @pytest.hookimpl(tryfirst=True)  # Before xdist tells the controller that collection is over.
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._bound is None:  # An error has cut the collection short.
            return
        items = session.items
        if items != self._owned:  # --lf or another plugin has dropped or moved some since.
            kept = set(items)
            self._recorder.note_left_out(item for item in self._owned if item not in kept)
        priorities = sort_by_priority(self._run, items, self._bound)
        manifest = self._manifest(items, self._bound)
        self._used_files.note(self._recorder.imported_paths)
        self._run.events.collected(manifest._replace(priorities=priorities))

    def _omit(self, items: list[pytest.Item], omission: Omission, bound: BoundTests) -> None:
        units = bound.units(items, self._fingerprints.of)
        found = omission.find(unit for unit in units if not any(map(bound.is_tied, unit)))
        if self._run.omits_tests:
            omitted = [item for item in items if item in found]
            items[:] = [item for item in items if item not in found]
            self._recorder.note_unaffected(omitted)
            self._deselect(omitted)

    def _keep_own_tests(
        self,
        items: list[pytest.Item],
        tests: Sequence[CollectedTest],
        leaders: Mapping[int, CollectedTest],
    ) -> None:
        """Deselect the tests of other shards, and those that a selection refuses."""
        run, owner, filters = self._run, self._ownership.owner, self._run.seams.selections.values()
        others: list[pytest.Item] = []
        unwanted: list[pytest.Item] = []
        has_source = run.has_source
        for place, item in enumerate(items):
            if filters and not all(accepts(item) for accepts in filters):
                unwanted.append(item)
                continue
            shard = owner(leaders.get(place, tests[place]), uncut=place in leaders)
            if has_source:
                self._owners[item] = shard
            (self._owned if has_source or shard == run.shard else others).append(item)
        items[:] = self._owned
        self._recorder.note_others(others)
        self._note_values_of_cut_functions(others)
        self._deselect(others + unwanted)

    def _deselect(self, items: Sequence[pytest.Item]) -> None:
        if items:
            self._is_deselecting = True
            self._run.config.hook.pytest_deselected(items=list(items))
            self._is_deselecting = False

    def _manifest(self, items: list[pytest.Item], bound: BoundTests) -> Manifest:
        run, rules = self._run, self._run.rules
        tests = self._describe(items)
        self._described = ([], [])
        groups = {at: tuple(bound.groups[items[at]]) for at in _places(items, bound.groups)}
        self._recorder.note_groups({items[at]: names for at, names in groups.items()})
        reused = self._reuse.items
        self._recorder.note_groups({i: bound.groups[i] for i in reused if i in bound.groups})
        if bound.whole_files:
            for at, test in enumerate(tests):
                if test.file in bound.whole_files:
                    groups[at] = (*groups.get(at, ()), test.file)
        files = self._recorder.records([*tests, *self._recorder.describe(reused)])
        startup = walltime.now() - run.started
        plan = self._ownership.describe(tests)._replace(selected_by=tuple(run.seams.selections))
        if run.seams.omission and run.omits_tests:
            plan = plan._replace(unaffected_since=run.seams.omission.since)
        if reused:  # The expected time is that of the whole shard.
            plan = plan._replace(expected_seconds=None, resumes=self._reuse.receipts)
        values = {}
        if run.worker:  # The controller compares them between workers.
            values = {at: d for at, d in enumerate(map(self._fingerprints.of, items)) if d}
        allowed = rules.allowed_failures
        return Manifest(
            plan._replace(startup_seconds=round(max(startup, 0.0), 3), imports_all=True),
            files,
            [join_key(file, name) for file, name, _, _ in tests],
            {at: run.phase_of(items[at]) for at in _places(items, rules.phases)},
            groups,
            {at: allowed[items[at]] for at in _places(items, allowed)},
            rules.listed,
            values,
            collection_note=self._foreign_files.note,
            resume_note=self._reuse.note,
            owners=[self._owners.get(item, run.shard) for item in items] if run.has_source else (),
        )

    def _note_values_of_cut_functions(self, others: Sequence[pytest.Item]) -> None:
        """Record parameter values, so that the merge can check that all shards saw the same."""
        if not others:
            return

        def function(item: pytest.Item) -> str:
            return function_of(self._run.key(item))

        if cut := set(map(function, others)).intersection(map(function, self._owned)):
            for item in (*self._owned, *others):
                if function(item) in cut and (digests := self._fingerprints.of(item)):
                    self._recorder.note_values(item, digests)

    def _describe(self, items: list[pytest.Item]) -> list[CollectedTest]:
        """Return the items as plain values. The last answer is kept, since it rarely changes."""
        if items != self._described[0]:
            self._described = (list(items), self._recorder.describe(items))
        return self._described[1]


def _places(items: Sequence[pytest.Item], chosen: Mapping[pytest.Item, object]) -> list[int]:
    """Return the indices of the items that are keys of ``chosen``."""
    if not chosen:
        return []
    return [place for place, item in enumerate(items) if item in chosen]
