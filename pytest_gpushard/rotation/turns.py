"""Keep from night to night when each test had its turn, and work out whose turn is next."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_gpushard.keys import split_key
from pytest_gpushard.merge_api import Artifact, Kept, MergeFeature, Refreshed, Results
from pytest_gpushard.model import Attempt, TimingTable
from pytest_gpushard.rotation import SOURCES, WAITING, Tally
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.text import plural

VERSION = 1
_FIX = "Delete it, and the rotation starts again."
_MOST_LISTED = 30
_FAILED, _NEW_OR_EDITED, _WAITING = range(3)


class Turn(NamedTuple):
    """Describes the last run in which the time budget reached a test."""

    night: float
    """When that run began its tests, in seconds since 1970."""
    source: str = ""
    """A digest of the test's code. It is empty if the test's process died."""
    failed: bool = False
    """The test has failed, and has not passed since."""


Turns = Mapping[str, Mapping[str, Turn]]
"""By file and name, each test's last turn."""


class _Document(NamedTuple):
    configs: Mapping[str, Mapping[str, Turns]]
    """By config, mode, file and name, each test's last turn."""


def place_in_line(last: Turn | None, source: str) -> tuple[int, float]:
    """Return a key by which the tests sort in the order in which they are checked."""
    if last is None:
        return _NEW_OR_EDITED, 0.0
    if last.failed:
        return _FAILED, last.night
    if last.source not in ("", source):
        return _NEW_OR_EDITED, last.night
    return _WAITING, last.night


class TurnList(Artifact):
    """Holds the turns of every config and mode."""

    name, title = "rotation", "list of checked tests"

    def takes(self, results: Results) -> bool:
        return results.group.mode_rules.rotates and bool(results.finals)

    def refresh(
        self, old: Kept | None, groups: Sequence[Results], tables: Mapping[str, TimingTable]
    ) -> Refreshed:
        configs = defaultdict(dict, {name: dict(modes) for name, modes in _parse(old).items()})
        for results in groups:
            modes, mode = configs[results.group.config], results.group.mode
            modes[mode] = _refreshed(modes.get(mode, {}), results)
        turns = sum(each.unchecked not in WAITING for results in groups for each in results.finals)
        return Refreshed.of(_Document(configs), VERSION, f"the turns of {plural(turns, 'test')}")


class RotationReport(MergeFeature):
    """Says how many tests were checked, and keeps the list."""

    artifact = TurnList()

    def lines(self, results: Results) -> Iterable[str]:
        if not results.group.mode_rules.rotates:
            return ()
        return Tally.of(results.finals).lines(results.group.mode, _MOST_LISTED)

    def data(self, results: Results) -> Mapping[str, Any]:
        if not results.group.mode_rules.rotates:
            return {}
        tally = Tally.of(results.finals)
        return {
            "checked": tally.checked,
            "left_out": tally.left_out,
            "not_checked": tally.not_checked,
        }


def load_turns(settings: Settings) -> Turns:
    """Return the recorded turns of this config and mode, which may be none."""
    return _parse(TurnList().load(settings)).get(settings.config, {}).get(settings.mode, {})


def _parse(kept: Kept | None) -> Mapping[str, Mapping[str, Turns]]:
    return kept.read(_Document, VERSION, _FIX).configs if kept else {}


def _refreshed(old: Turns, results: Results) -> Turns:
    # The tests of one run share their night, and so keep their order among each other.
    night = round(min(attempt.started for attempt in results.finals), 3)
    files: defaultdict[str, dict[str, Turn]] = defaultdict(dict)
    for file, tests in old.items():
        # A run lists every test that it selected, even those that it leaves out. Any other is gone.
        is_listed = results.lists_all_tests_of(file)
        files[file] = {n: turn for n, turn in tests.items() if not is_listed or turn.night > night}
    for attempt in results.finals:
        file, name = split_key(attempt.key)
        if turn := _next_turn(old.get(file, {}).get(name), attempt, night):
            files[file][name] = turn
    return {file: tests for file, tests in files.items() if tests}


def _next_turn(last: Turn | None, attempt: Attempt, night: float) -> Turn | None:
    if attempt.unchecked in WAITING or (last and last.night > night):
        return last
    # A test that skips or cannot be checked has had its turn too, or it would hold up the others.
    still_fails = bool(last and last.failed) and attempt.outcome == "skipped" and not attempt.listed
    return Turn(night, "".join(SOURCES.of(attempt)[:1]), attempt.fails_the_job or still_fails)
