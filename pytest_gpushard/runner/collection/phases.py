"""Give each test its phase and its needs, from its marks and the settings.

A test marked ``gpus(n)`` belongs to the serial phase, where it has its GPUs to itself.
"""

from collections.abc import Generator
from functools import reduce
from typing import Any

import pytest

from pytest_gpushard.gpu import usable_at_once
from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.runner.collection.ties import BoundTests
from pytest_gpushard.support.text import plural
from pytest_gpushard.work import ALONE, REGRESSION, SERIAL, Launch, Manifest, Needs, Round


class PhaseSorter(Feature):
    """Gives each test its round, and orders the tests by phase."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._serial = Globs(run.settings.serial)
        self._regression = Globs(run.settings.regression)
        self._together = Globs(run.settings.together)
        run.events.selected.listen(self._sort)

    def _sort(self, items: list[pytest.Item]) -> None:
        """Give each test its phase. It runs before planning, since phases cost differently."""
        key = self._run.key
        of_unit: dict[str | None, Round] = {}
        has_globs = bool(self._serial or self._regression)
        parent, inherited = None, set[str]()
        for item in items:
            if item.parent is not parent:  # Most tests have the parent of the one before.
                parent = item.parent
                inherited = {m.name for p in item.listchain()[:-1] for m in p.own_markers}
            marks = inherited
            if item.own_markers:
                marks = marks | {mark.name for mark in item.own_markers}
            if (marks or has_globs) and (own := self._round_of(item, marks)):
                self._assign(item, own)
                unit = self._together.unit_of(key(item))
                of_unit[unit] = _for_both(own, of_unit.get(unit, own))
        of_unit.pop(None, None)
        if not of_unit:
            return
        # Tests that `together` binds all run in a round that suits each of them.
        for item in items:
            if common := of_unit.get(self._together.unit_of(key(item))):
                self._assign(item, common)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Before the manifest is made.
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        """Order the tests by phase. By now no plugin shuffles them any more."""
        if self._run.rules.phases:
            session.items.sort(key=self._run.phase_of)
            if not self._run.worker:
                PhaseWalker(self._run).register(session.config)
        return (yield)

    def _round_of(self, item: pytest.Item, marks: set[str]) -> Round | None:
        """Return a test's round, or None for the parallel one."""
        is_serial = "serial" in marks or self._covers(self._serial, item)
        needs = ALONE if is_serial else None
        if "gpus" in marks:
            wanted, present = _gpus_wanted(item), self._gpus
            if wanted > present:
                reason = f"needs {plural(wanted, 'GPU')}, and {present} can be seen"
                item.add_marker(pytest.mark.skip(reason=reason))
            needs = Needs(wanted, alone=is_serial or 2 * wanted > present)
        if "gpu_regression" in marks or self._covers(self._regression, item):
            return Round(REGRESSION, ALONE)
        return None if needs is None else Round(SERIAL, needs)

    def _assign(self, item: pytest.Item, own: Round) -> None:
        phase, needs = own
        # One that needs every GPU can use the worker of the other tests that run alone.
        if phase == REGRESSION or (needs.gpus and needs.gpus >= self._gpus):
            needs = ALONE
        self._run.rules.phases[item], self._run.rules.needs[item] = phase, needs

    @property
    def _gpus(self) -> int:
        return len(usable_at_once(self._run.devices))

    def _covers(self, globs: Globs, item: pytest.Item) -> bool:
        return bool(globs) and globs.covers(self._run.key(item))


def unite_needs(run: Run, bound: BoundTests) -> None:
    """Give the tied tests of the serial phase the same needs, so that they share a process."""
    needs = run.rules.needs
    serial = [item for item, phase in run.rules.phases.items() if phase == SERIAL]
    for unit in bound.units(serial, has_hidden_values=lambda item: False):
        common = reduce(_both_needs, (needs[item] for item in unit))
        needs |= dict.fromkeys(unit, common)


def _both_needs(one: Needs, other: Needs) -> Needs:
    if ALONE in (one, other):  # Such a test sees every GPU.
        return ALONE
    return Needs(max(one.gpus, other.gpus), alone=one.alone or other.alone)


def _for_both(one: Round, other: Round) -> Round:
    """Return the later phase, with the greater needs."""
    return Round(max(one.phase, other.phase), _both_needs(one.needs, other.needs))


def _gpus_wanted(item: pytest.Item) -> int:
    mark = next(item.iter_markers("gpus"))
    given = [*mark.args, *mark.kwargs.values()]
    if len(given) != 1 or type(given[0]) is not int or given[0] < 1:
        raise pytest.UsageError(
            f"gpushard: the gpus marker of {item.nodeid} needs one whole number from 1: gpus(2)."
        )
    return given[0]


class PhaseWalker(Feature):
    """Announces each phase when its first test is reached, in a run without xdist."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._patch = pytest.MonkeyPatch()
        run.config.add_cleanup(self._patch.undo)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Before the attempt's clock starts.
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        run = self._run
        if (phase := run.phase_of(item)) != run.phase:
            for name, value in run.launch_in(phase, Launch()).variables.items():
                self._patch.setenv(name, value)
            run.enter_phase(phase)
        return (yield)

    @pytest.hookimpl(tryfirst=True)  # Before the exit status is checked: unlocking can fail.
    def pytest_sessionfinish(self) -> None:
        self._run.events.phase_ended(self._run.phase)


def warn_of_idle_globs(run: Run, manifest: Manifest) -> None:
    """Warn when a ``serial``, ``regression`` or ``together`` glob matches no file.

    The tests that it was meant for would silently run beside the others.
    """
    settings = run.settings
    for name in ("serial", "regression", "together"):
        for pattern in Globs(settings.values.get(name, ())).patterns:
            path = split_key(pattern)[0]
            if any(map(Globs([path]).covers, (file.path for file in manifest.files))):
                continue
            # The table also speaks of files that this run was not asked for.
            is_elsewhere = "/" not in path or _exists(run, path)
            if not (is_elsewhere and settings.origins[name].startswith("[")):
                run.warn(
                    f"the {name} glob {pattern!r} matches no file of this run. "
                    f"Globs start at the rootdir, {settings.root}."
                )


def _exists(run: Run, path: str) -> bool:
    try:
        return any(run.settings.root.glob(path))
    except (ValueError, NotImplementedError):
        return False
