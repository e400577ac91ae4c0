"""Put the tests in line, leave out those that the time budget does not reach, and say so."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Generator, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import UNCHECKED
from pytest_gpushard.rotation import LEFT_OUT, SOURCES, Tally
from pytest_gpushard.rotation.sources import SourceDigests
from pytest_gpushard.rotation.turns import Turns, load_turns, place_in_line
from pytest_gpushard.runner.api import Feature, Run, SharedKey
from pytest_gpushard.work import Manifest, Phase

_TURNS = SharedKey[Turns]("turns")
_OPENERS = SharedKey[set[str]]("openers")
_MOST_LISTED = 200


def in_main_process(run: Run) -> Iterator[Feature]:
    """Read the turns once, so that all workers agree, and account for the tests at the end."""
    try:
        run.shared[_TURNS] = load_turns(run.settings)
    except GpushardError as error:
        run.shared[_TURNS] = {}
        run.warn(f"{error} Every test counts as new.")
    if run.is_distributed:  # Only the controller knows the rounds of the large tests.
        run.events.collected.listen(partial(_share_openers, run))
    if run.runs_tests:
        yield Accounting(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Order the tests, and keep to the budget."""
    yield Rotation(run)


def _share_openers(run: Run, manifest: Manifest) -> None:
    """Name the first test of each round. It runs in any case, so that no round waits for ever."""
    backwards = reversed(list(enumerate(manifest.keys)))
    run.shared[_OPENERS] = set({manifest.round_of(at): key for at, key in backwards}.values())


class Rotation(Feature):
    """Runs the tests in the order of their turns, and skips those that would start too late."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._digests = SourceDigests()
        self._priorities: dict[pytest.Item, int] = {}
        self._deadlines: dict[Phase, float] = {}
        self._is_left_out = False
        run.seams.test_priorities = lambda item: self._priorities.get(item, 0)
        run.events.selected.listen(self._line_up)
        run.events.collected.listen(self._share_out_budget)
        run.events.attempt_ending.listen(lambda *_: self._attach())

    def _source_of(self, item: pytest.Item) -> str:
        return self._digests.of(item.path, self._run.locate(item)[1])

    def _line_up(self, items: list[pytest.Item]) -> None:
        turns, places = self._run.shared[_TURNS], {}
        for item in items:
            file, name = self._run.locate(item)
            places[item] = place_in_line(turns.get(file, {}).get(name), self._source_of(item))
        line = sorted(set(places.values()))
        self._priorities = {i: len(line) - bisect_right(line, at) for i, at in places.items()}

    def _share_out_budget(self, manifest: Manifest) -> None:
        """Have each phase leave the later ones their share, by their number of tests."""
        run, total = self._run, len(manifest.keys)
        sizes = Counter(manifest.round_of(test).phase for test in range(total))
        phases = sorted(sizes)
        for phase, tests in zip(phases, accumulate(map(sizes.__getitem__, phases)), strict=True):
            self._deadlines[phase] = run.started + run.settings.time_budget * tests / total
        if _OPENERS not in run.shared:
            _share_openers(run, manifest)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Before a mode's own hook starts on the test.
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        run = self._run
        is_late = walltime.now() >= self._deadlines[run.phase_of(item)]
        # A retry belongs to a turn that has begun.
        must_run = run.key(item) in run.shared[_OPENERS] or item in run.rules.first_failures
        self._is_left_out = is_late and not must_run
        if self._is_left_out:
            item.add_marker(pytest.mark.skip(reason=LEFT_OUT))
        return (yield)

    def _attach(self) -> None:
        if self._is_left_out:
            self._run.attach(UNCHECKED, LEFT_OUT)
        elif self._run.item:
            self._run.attach(SOURCES, self._source_of(self._run.item))


class Accounting(Feature):
    """Says how many tests were checked, and fails a run that has checked none."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tally = Tally()
        self._is_whole = False
        run.events.attempted.listen(self._tally.add)
        run.events.collected.listen(self._note_manifest)

    def _note_manifest(self, manifest: Manifest) -> None:
        # Of a shard or a resumed run, only the merge can tell whether anything was checked.
        self._is_whole = self._run.group.num_shards == 1 and not manifest.plan.resumes

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        result = yield
        if self._is_whole and self._tally.is_in_vain:
            self._run.events.failed("no test was checked, so this run fails.", "")
        return result

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        run, tally = self._run, self._tally
        counts, *rows = tally.lines(run.group.mode, _MOST_LISTED)
        for line in (*rows, f"gpushard: {counts}."):
            terminalreporter.write_line(line, yellow=tally.has_gaps)
        if tally.left_out and not run.shared[_TURNS]:
            terminalreporter.write_line(
                "  The next run starts with those left out if `gpushard merge` records this one, "
                "with --push or --update-timings."
            )
