"""Keep this shard's tests, and leave the other shards' files unimported."""

from collections.abc import Collection, Generator, Sequence
from pathlib import Path

import pytest

from pytest_gpushard import _compat
from pytest_gpushard.environment import acknowledge_sharding
from pytest_gpushard.keys import Globs, join_key, split_key
from pytest_gpushard.model import Manifest, PlanRecord
from pytest_gpushard.planning import (
    CollectedTest,
    Plan,
    inventory_from_tests,
    inventory_from_timings,
    make_plan,
)
from pytest_gpushard.plugin.census import Census
from pytest_gpushard.plugin.set_parameters import SetWatcher
from pytest_gpushard.reports.text import plural
from pytest_gpushard.workers.feature import Feature
from pytest_gpushard.workers.run import Run

_BARELY_TIMED = 0.1


def plan_from_timings(run: Run) -> Plan | None:
    """The plan, where the timings describe this selection well enough to make it unseen."""
    table, selection = run.timings.table, run.group.selection
    if table.filters != selection.filters:
        return None
    inventory = inventory_from_timings(
        table,
        lambda file: selection.covers(file) and run.file_keys.exists(file),
        Globs(run.settings.alone),
    )
    if not inventory.timed:
        return None
    return make_plan(inventory, run.group.num_shards, Globs(run.settings.together))


class PlanGuard(Feature):
    """Refuses to start on bad timings or on another plan than the expected one."""

    def __init__(self, run: Run) -> None:
        self._expected = run.settings.expect_plan
        # Reading the timings here makes their faults a usage error, and not a worker's crash.
        self._timings = run.timings.path or "no timings"
        if self._expected and run.is_distributed and (plan := plan_from_timings(run)):
            self._check(plan.digest)
        run.collected.listen(lambda manifest: self._check(manifest.plan.digest))
        if "shard" in run.settings.values:
            acknowledge_sharding(run.settings.origins["shard"])

    def _check(self, digest: str) -> None:
        if self._expected and not digest.startswith(self._expected):
            raise pytest.UsageError(
                f"gpushard: expected plan {self._expected}, but this shard's is {digest} "
                f"(made with {self._timings}). Give it the timings, paths, filters and number "
                "of shards that the expected plan was made with."
            )


class Sharding(Feature):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._plan = plan_from_timings(run)
        self._timed = self._plan is not None
        self._skips_files = run.settings.collect == "own" and run.settings.mode == "normal"
        self._named_files = {split_key(key)[0] for key in run.group.selection.filters.node_ids}
        self._census = Census(run)
        self._census.register(run.config)
        if run.group.num_shards > 1 or run.is_worker:
            SetWatcher(self._census).register(run.config)
        self._described: tuple[list[pytest.Item], list[CollectedTest]] = ([], [])

    def pytest_sessionstart(self) -> None:
        # Otherwise each machine's own cache would decide what its plan is made from.
        if self._run.group.num_shards > 1:
            _compat.collect_in_full_under_last_failed(self._run.config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if not (isinstance(collector, pytest.File) and self._is_foreign(collector.path)):
            return None
        self._census.note_foreign(collector.path)
        # Under the file's own id, the --lf cache would forget that the file failed to import.
        return pytest.CollectReport(f"{collector.nodeid} (another shard)", "passed", None, [])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        """As the innermost wrapper, this sees what -k and -m left, before --lf chooses."""
        yield
        run = self._run
        run.selected(items)
        tests = self._describe(items)
        plan = self._plan = self._plan or self._plan_from_tests(tests)
        self._warn_if_barely_timed(tests)
        if run.group.num_shards == 1 and run.wanted is None:
            return
        owned: list[pytest.Item] = []
        others: list[pytest.Item] = []
        unwanted: list[pytest.Item] = []
        for item, test in zip(items, tests, strict=True):
            if run.wanted and not run.wanted(item):
                unwanted.append(item)
            elif plan.owner(test.file, test.name, uncut=test.uncut) == run.shard:
                owned.append(item)
            else:
                others.append(item)
        items[:] = owned
        self._census.note_others(others)
        if others or unwanted:
            config.hook.pytest_deselected(items=others + unwanted)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._plan is None:
            return
        run = self._run
        tests = self._describe(session.items)
        self._described = ([], [])
        foretells = self._timed and run.wanted is None
        record = PlanRecord(
            self._plan.digest,
            expected_seconds=self._plan.loads[run.shard - 1].seconds if foretells else None,
            timed=self._count_timed(tests),
        )
        keys = [join_key(file, name) for file, name, _, _ in tests]
        items = session.items
        phases = {place: run.phase_of(items[place]) for place in _places(items, run.phases)}
        excuses = {place: run.excuses[items[place]] for place in _places(items, run.excuses)}
        marked = enumerate(map(_groups_of, items if run.is_worker else ()))
        groups = {place: names for place, names in marked if names}
        files = self._census.records(tests)
        run.collected(Manifest(record, files, keys, phases, groups, excuses, run.listed))

    def _describe(self, items: list[pytest.Item]) -> list[CollectedTest]:
        if items != self._described[0]:
            self._described = (list(items), self._census.describe(items))
        return self._described[1]

    def _is_foreign(self, path: Path) -> bool:
        if not self._skips_files or self._plan is None:
            return False
        file = self._run.file_keys.key(path)
        return file not in self._named_files and not self._plan.collects(self._run.shard, file)

    def _plan_from_tests(self, tests: Sequence[CollectedTest]) -> Plan:
        run = self._run
        table, filters = run.timings.table, run.group.selection.filters
        if run.group.num_shards > 1 and run.timings.path is None:
            run.warn(
                "no timings yet, so shards are balanced by their number of tests. "
                "After this run: gpushard merge --update-timings"
            )
        elif run.group.num_shards > 1 and table.files and table.filters != filters:
            run.warn(
                f"every file is imported, as the timings were recorded with "
                f"{table.filters.describe() or 'no filter'} and this run has "
                f"{filters.describe() or 'none'}. Give a regular job its own --gpushard-config."
            )
        # With one shard and no timings there is nothing to decide, and nothing to foretell.
        inventory = inventory_from_tests(
            tests if table.files or run.group.num_shards > 1 else (), table
        )
        self._timed = inventory.timed
        return make_plan(inventory, run.group.num_shards, Globs(run.settings.together))

    def _count_timed(self, tests: Sequence[CollectedTest]) -> int:
        files = self._run.timings.table.files
        return sum(
            test.name in file.tests or bool(file.totals)
            for test in (tests if files else ())
            if (file := files.get(test.file))
        )

    def _warn_if_barely_timed(self, tests: Sequence[CollectedTest]) -> None:
        timings = self._run.timings
        if not timings.table.files or self._run.group.num_shards == 1:
            return
        if (timed := self._count_timed(tests)) < _BARELY_TIMED * len(tests):
            self._run.warn(
                f"only {timed:,} of {plural(len(tests), 'test')} have a time in {timings.path}, "
                f"which names {next(iter(timings.table.files))} where this run has "
                f"{tests[0].file}. Check the rootdir, or run: gpushard merge --update-timings"
            )


def _places(items: Sequence[pytest.Item], chosen: Collection[pytest.Item]) -> list[int]:
    return [place for place, item in enumerate(items) if item in chosen] if chosen else []


def _groups_of(item: pytest.Item) -> tuple[str, ...]:
    marks = item.iter_markers("xdist_group")
    return tuple(str(m.args[0] if m.args else m.kwargs.get("name", "default")) for m in marks)
