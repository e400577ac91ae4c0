"""Sort tests into the parallel, serial and regression phases."""

from collections.abc import Generator
from typing import Any

import pytest

from pytest_gpushard.gpu import usable_at_once
from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.support.text import plural
from pytest_gpushard.work import PARALLEL, REGRESSION, SERIAL, Manifest, Phase


class PhaseSorter(Feature):
    """Gives each test its phase, from its marks and the settings, and orders the tests by phase."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._serial = Globs(run.settings.serial)
        self._regression = Globs(run.settings.regression)
        self._together = Globs(run.settings.together)
        run.events.selected.listen(self._sort)

    def _sort(self, items: list[pytest.Item]) -> None:
        """Give each test its phase. It runs before planning, since phases cost differently."""
        phases = self._run.rules.phases
        latest_of_unit: dict[str | None, Phase] = {}
        has_globs = bool(self._serial or self._regression)
        inherited: dict[int, set[str]] = {}
        for item in items:
            if (marks := inherited.get(id(item.parent))) is None:
                parents = item.listchain()[:-1]
                marks = inherited[id(item.parent)] = {
                    m.name for p in parents for m in p.own_markers
                }
            if item.own_markers:
                marks = marks | {mark.name for mark in item.own_markers}
            if (marks or has_globs) and (phase := self._phase_of(item, marks)) != PARALLEL:
                phases[item] = phase
                unit = self._together.unit_of(self._run.key(item))
                latest_of_unit[unit] = max(phase, latest_of_unit.get(unit, phase))
        latest_of_unit.pop(None, None)
        if not latest_of_unit:
            return
        # Tests that `together` binds all run in the latest phase of any of them.
        for item in items:
            if latest := latest_of_unit.get(self._together.unit_of(self._run.key(item))):
                phases[item] = latest

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Before the manifest is made.
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        """Order the tests by phase. By now no plugin shuffles them any more."""
        if self._run.rules.phases:
            session.items.sort(key=self._run.phase_of)
            if not self._run.worker:
                PhaseWalker(self._run).register(session.config)
        return (yield)

    def _phase_of(self, item: pytest.Item, marks: set[str]) -> Phase:
        phase = PARALLEL
        if "gpus" in marks:
            wanted, present = _gpus_wanted(item), len(usable_at_once(self._run.devices))
            if wanted > present:
                reason = f"needs {plural(wanted, 'GPU')}, and {present} can be seen"
                item.add_marker(pytest.mark.skip(reason=reason))
            phase = SERIAL._replace(gpus=wanted if wanted < present else 0)
        elif "serial" in marks or self._covers(self._serial, item):
            phase = SERIAL
        is_regression = "gpu_regression" in marks or self._covers(self._regression, item)
        return REGRESSION if is_regression else phase

    def _covers(self, globs: Globs, item: pytest.Item) -> bool:
        return bool(globs) and globs.covers(self._run.key(item))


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
        # One process cannot change its devices, so here gpus(n) is no phase of its own.
        if (phase := run.phase_of(item)).name != run.phase.name:
            for name, value in run.environment_of(phase).items():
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
