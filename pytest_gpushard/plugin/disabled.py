"""Skip or quarantine the tests on the disabled lists, or run only them at night."""

import os
from dataclasses import dataclass
from datetime import datetime, timezone

import pytest

from pytest_gpushard.disabled.entries import Entry
from pytest_gpushard.disabled.loading import in_force, load_entries
from pytest_gpushard.disabled.matching import Matcher, file_of
from pytest_gpushard.disabled.platforms import Platform
from pytest_gpushard.disabled.reenabling import reenabled_issues
from pytest_gpushard.model import RERUN_DISABLED, ListedTest
from pytest_gpushard.workers.feature import Feature
from pytest_gpushard.workers.run import Run


@dataclass(frozen=True)
class _Lists:
    entries: list[Entry]
    in_force: list[Entry]
    device_types: frozenset[str]


def read_lists(run: Run) -> None:
    """Once for the run, so that all its workers go by the same lists."""
    settings = run.settings
    entries = load_entries(settings, run.warn)
    platform = Platform.detect(
        run.devices, os.environ, settings.config, settings.platform, settings.configs
    )
    today = datetime.now(timezone.utc).date()
    applying = in_force(entries, platform, reenabled_issues(os.environ, run.warn), today, run.warn)
    run.handover["disabled"] = _Lists(entries, applying, frozenset(platform.device_types))


class DisabledTests(Feature):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._lists: _Lists = run.handover["disabled"]
        self._matcher = Matcher(self._lists.entries, self._lists.device_types)
        self._in_force = set(map(id, self._lists.in_force))
        self._matched: set[int] = set()
        self._unread_files: set[str] = set()
        self._disabled: dict[pytest.Item, Entry] = {}
        self._is_nightly = run.settings.mode == RERUN_DISABLED
        run.selected.listen(self._apply)
        if self._is_nightly:
            run.wanted = self._disabled.__contains__

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """An entry for a test that a filter or another shard takes away is still no miss."""
        if entries := self._matcher.match(*self._run.locate(item)):
            self._matched.update(map(id, entries))
            if applying := [entry for entry in entries if id(entry) in self._in_force]:
                self._disabled[item] = min(applying, key=lambda entry: entry.action != "skip")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._unread_files.add(report.nodeid.partition("::")[0])

    def _apply(self, items: list[pytest.Item]) -> None:
        run = self._run
        for item, entry in self._disabled.items():
            why = " ".join(filter(None, (entry.reason, entry.issue))) or f"listed in {entry.place}"
            if self._is_nightly:
                run.excuses[item] = f"disabled: {why}"
            elif entry.action == "quarantine":
                run.excuses[item] = f"quarantined: {why}"
            else:
                item.add_marker(pytest.mark.skip(reason=f"disabled: {why}"))
        run.listed = [self._listed(entry) for entry in self._lists.entries if self._can_tell(entry)]

    def _can_tell(self, entry: Entry) -> bool:
        """Whether this run would have met the entry's test, if there were one."""
        if id(entry) in self._matched:
            return True
        run, file = self._run, file_of(entry)
        if run.group.selection.filters.node_ids:
            return False
        return file is None or run.group.selection.covers(file) or not run.file_keys.exists(file)

    def _listed(self, entry: Entry) -> ListedTest:
        return ListedTest(
            entry.test,
            matched=id(entry) in self._matched or file_of(entry) in self._unread_files,
            applies=id(entry) in self._in_force,
            action=entry.action,
            reason=entry.reason,
            issue=entry.issue,
            added=entry.added.isoformat() if entry.added else "",
        )
