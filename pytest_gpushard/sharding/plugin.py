"""Make the plan, and tell collection which tests are this shard's."""

import os
from collections.abc import Mapping, Sequence

import pytest

from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.model import PlanRecord
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.sharding.inventory import inventory_from_tests, inventory_from_timings
from pytest_gpushard.sharding.plan import Plan, make_plan
from pytest_gpushard.support.ci_env import acknowledge_sharding
from pytest_gpushard.support.text import plural
from pytest_gpushard.work import CollectedTest

_BARELY_TIMED = 0.1
"""Warn when less than this share of the collected tests has a recorded time."""


class PlannedOwnership:
    """Tells collection which shard owns each test. It implements ``ShardOwnership``.

    With good timings the plan is made before collection, so that the files of other shards need
    no items. Otherwise it is made from the collected tests.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._plan = _plan_from_timings(run)
        self._timed = self._plan is not None
        self._collects_own = (
            run.settings.collect == "own"
            and run.group.mode_rules.gives_timings
            and not run.has_source
        )
        self._named_files = {split_key(key)[0] for key in run.group.selection.filters.node_ids}

    def plans_tests_in(self, file: str) -> bool:
        """Return whether this shard may own tests of a file, even if no group brings them."""
        if not self._collects_own or self._plan is None or file in self._named_files:
            return True
        return self._plan.collects(self._run.shard, file)

    def make_plan(
        self, tests: Sequence[CollectedTest], leaders: Mapping[int, CollectedTest]
    ) -> None:
        """Make the plan from the collected tests, unless the timings have already given one."""
        self._plan = self._plan or self._plan_from_tests(tests, leaders)
        self._warn_if_barely_timed(tests)

    def owner(self, test: CollectedTest, *, uncut: bool) -> int:
        """Return the number of the shard that runs a test."""
        assert self._plan
        return self._plan.owner(test.file, test.name, uncut=uncut)

    def describe(self, tests: Sequence[CollectedTest]) -> PlanRecord:
        """Return the plan's record for the receipt."""
        assert self._plan
        run, named = self._run, self._run.settings.timings
        can_predict = self._timed and not run.seams.selections and not run.has_source
        return PlanRecord(
            self._plan.digest,
            expected_seconds=self._plan.loads[run.shard - 1].seconds if can_predict else None,
            timed=self._count_timed(tests),
            device=run.timings.table.device if run.timings.config == run.group.config else "",
            timings=os.path.relpath(named, run.settings.root) if named else "",
        )

    def _plan_from_tests(
        self, tests: Sequence[CollectedTest], leaders: Mapping[int, CollectedTest]
    ) -> Plan:
        run = self._run
        table, filters = run.timings.table, run.group.selection.filters
        if run.group.num_shards > 1 and run.timings.path is None:
            how = "--push, on the default branch" if run.settings.store else "--update-timings"
            run.warn(
                "no timings yet, so shards are balanced by their number of tests. "
                f"After this run: gpushard merge {how}"
            )
        elif run.group.num_shards > 1 and table.files and table.filters != filters:
            run.warn(
                f"every test is collected, as the timings were recorded with "
                f"{table.filters.describe() or 'no filter'} and this run has "
                f"{filters.describe() or 'none'}. If this job runs regularly, give it "
                "its own --gpushard-config."
            )
        if leaders and not table.files:
            # Count each member of a group as its first test, whose shard runs the whole group.
            tests = [leaders.get(place, test) for place, test in enumerate(tests)]
        # With one shard and no timings, plan no tests: there is nothing to balance or predict.
        if run.group.num_shards == 1 and not table.files:
            tests = ()
        inventory = inventory_from_tests(tests, table)
        self._timed = inventory.timed
        return make_plan(inventory, run.group.num_shards, Globs(run.settings.together))

    def _count_timed(self, tests: Sequence[CollectedTest]) -> int:
        """Return how many tests have a recorded time, or lie in a file with a recorded total."""
        files = self._run.timings.table.files
        if not files:
            return 0
        return sum(
            test.name in file.tests or bool(file.totals)
            for test in tests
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


class PlanGuard(Feature):
    """Stops the run if the timings cannot be read, or if the plan is not the expected one."""

    def __init__(self, run: Run) -> None:
        self._expected = run.settings.expect_plan
        # Read the timings now, so that a bad file is a usage error instead of a worker's crash.
        self._timings = run.timings.path or "no timings"
        if self._expected and run.is_distributed and (plan := _plan_from_timings(run)):
            self._check(plan.digest)
        run.events.collected.listen(lambda manifest: self._check(manifest.plan.digest))
        if "shard" in run.settings.values:
            acknowledge_sharding(run.settings.origins["shard"])

    def _check(self, digest: str) -> None:
        if self._expected and not digest.startswith(self._expected):
            raise pytest.UsageError(
                f"gpushard: expected plan {self._expected}, but this shard's is {digest} "
                f"(made with {self._timings}). Give it the timings, paths, filters and number "
                "of shards that the expected plan was made with."
            )


def _plan_from_timings(run: Run) -> Plan | None:
    """Return a plan made before collection, or None if the timings do not fit this run's tests."""
    table, selection = run.timings.table, run.group.selection
    if table.filters != selection.filters or run.omits_tests:
        return None
    inventory = inventory_from_timings(
        table,
        lambda file: selection.covers(file) and run.file_keys.exists(file),
        Globs(run.settings.alone),
    )
    if not inventory.timed:
        return None
    return make_plan(inventory, run.group.num_shards, Globs(run.settings.together))
