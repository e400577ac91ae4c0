"""Describe what a store holds, and decide what it keeps. This does no I/O."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, TypeVar

from pytest_gpushard.decode import OTHER_KEYS

VERSION = 1
MAX_RUN_BYTES = 120_000_000
"""For the runs of the default branch. The other runs get half as much again."""
MAX_TIMINGS_BYTES = 70_000_000
_MAX_VERSIONS = 1000
RE_RUN_SECONDS = 30 * 24 * 3600
"""How long GitHub lets a job be re-run."""
_RUNS_WITH_FAILURES = 20
_MAX_PUSHES = 100
CLOCK_SLACK = 60
"""By how many seconds two machines' clocks may differ."""

_File = TypeVar("_File", "StoredRun", "TimingsVersion")


@dataclass(frozen=True)
class StoredRun:
    """The receipts of one config and mode that one push added."""

    config: str
    mode: str
    started: float
    receipts: tuple[str, ...]
    """Their ids, each with its number of attempts."""
    run: str = ""
    """The CI run. Its re-runs are pushed separately, and count as the same run."""
    branch: str = ""
    is_default_branch: bool = False
    failed_files: tuple[str, ...] = ()
    file: str = ""
    size: int = 0


@dataclass(frozen=True)
class TimingsVersion:
    """One version of the timings. It serves the commits made after ``since``, up to ``until``."""

    file: str
    size: int
    since: float
    until: float | None = None
    commit_time: float = 0.0
    """The date of the commit whose run gave it."""

    def serves(self, commit_time: float) -> bool:
        """Return whether this was the newest version when a commit was made."""
        return self.since < commit_time and (self.until is None or commit_time <= self.until)


@dataclass(frozen=True)
class Index:
    """The contents of a store. Runs and versions are listed oldest first."""

    version: int = VERSION
    runs: tuple[StoredRun, ...] = ()
    timings: tuple[TimingsVersion, ...] = ()
    first_timings: float | None = None
    """When the first version was made. An older commit has none, and a newer one must have one."""
    pushes: tuple[str, ...] = ()
    """A token of each recent push, by which its writer knows that it has landed."""
    artifacts: Annotated[Mapping[str, str], OTHER_KEYS] = field(default_factory=dict)
    """By name, the file that holds the newest version of each feature's data, if any.

    Where several versions are kept, each is also listed as ``NAME-TIME``, in milliseconds.
    """

    def render(self) -> bytes:
        """Return the index as JSON."""
        document = asdict(self)
        document |= document.pop("artifacts")
        return json.dumps(document, separators=(",", ":")).encode()

    @property
    def files(self) -> set[str]:
        """Return the names of the files that count."""
        files = {run.file for run in self.runs} | {each.file for each in self.timings}
        return files | set(filter(None, self.artifacts.values()))

    def with_artifact(self, name: str, file: str, now: float, keep: int) -> "Index":
        """Add the newest version of an artifact, and keep ``keep`` in all."""
        artifacts = {**self.artifacts, name: file}
        if keep > 1:
            for key in self._versions_of(name)[: 1 - keep]:
                del artifacts[key]
            artifacts[f"{name}-{now * 1000:015.0f}"] = file
        return replace(self, artifacts=artifacts)

    def artifact_for(self, name: str, commit_time: float | None) -> str | None:
        """Return the newest version's file, or with a commit's date one that no push changes.

        That is the newest version which is older than the commit, or else the oldest.
        """
        if commit_time is None or not (versions := self._versions_of(name)):
            return self.artifacts.get(name)
        older = [key for key in versions if key < f"{name}-{commit_time * 1000:015.0f}"]
        return self.artifacts[older[-1] if older else versions[0]]

    def _versions_of(self, name: str) -> list[str]:
        return sorted(key for key in self.artifacts if key.startswith(f"{name}-"))

    def takes_timings(self, now: float) -> bool:
        """Return whether a new version may be added, without crowding out those of recent commits.

        Half of the room fills at any pace. After that, versions come so seldom that the other
        half lasts for as long as a job can be re-run.
        """
        shares = [max(each.size / MAX_TIMINGS_BYTES, 1 / _MAX_VERSIONS) for each in self.timings]
        recent = (
            s for s, v in zip(shares, self.timings, strict=True) if v.since > now - RE_RUN_SECONDS
        )
        if sum(recent) < 0.45:
            return True
        return abs(now - self.timings[-1].since) >= 2 * shares[-1] * RE_RUN_SECONDS

    def has_later_timings(self, commit_time: float, now: float) -> bool:
        """Return whether the newest timings are of a later commit, whose date can be believed."""
        newest = self.timings[-1]
        return commit_time < newest.commit_time <= min(newest.since, now) + CLOCK_SLACK

    def newest_runs(self, keep: int) -> list[StoredRun]:
        """Return the newest ``keep`` runs of each config and mode, of any branch, oldest first."""
        return _newest(reversed(self.runs), keep, 2 * MAX_RUN_BYTES)[::-1]

    def with_runs(self, runs: Sequence[StoredRun], keep: int) -> "Index":
        """Add runs, and keep the newest ``keep`` of each config and mode, as far as they fit.

        The default branch has room of its own, and only its own pushes drop its runs.
        """
        every = sorted((*self.runs, *runs), key=lambda run: run.started, reverse=True)
        of_default = [run for run in every if run.is_default_branch]
        if any(run.is_default_branch for run in runs):
            of_default = _newest(of_default, keep, MAX_RUN_BYTES)
        others = _newest((r for r in every if not r.is_default_branch), keep, MAX_RUN_BYTES // 2)
        kept = sorted([*of_default, *others], key=lambda run: run.started, reverse=True)
        return replace(self, runs=tuple(reversed(kept)))

    def with_timings(self, new: TimingsVersion) -> "Index":
        """Add the newest version, and keep as many earlier ones as fit.

        The version that its own commit reads always stays, since a nightly job may test that
        commit for months.
        """
        earlier, first = list(self.timings), self.first_timings
        # A version that a wrong clock dated in the future would hold back all that follow it.
        # If the new one is older than its own commit, the wrong clock may be ours.
        if new.commit_time <= new.since + CLOCK_SLACK:
            earlier = [each for each in earlier if each.since <= new.since + CLOCK_SLACK]
        if first is None or not earlier:
            first = new.since
        if earlier:
            new = replace(new, since=max(new.since, earlier[-1].since))
            earlier[-1] = replace(earlier[-1], until=new.since)
        needed = [each for each in earlier if each.serves(new.commit_time)]
        others = [each for each in reversed(earlier) if each not in needed]
        kept = _within([new, *needed, *others][:_MAX_VERSIONS], MAX_TIMINGS_BYTES)
        return replace(
            self,
            timings=(*(each for each in earlier if each in kept or each in needed), new),
            first_timings=first,
        )

    def with_push(self, token: str) -> "Index":
        """Note a push."""
        return replace(self, pushes=(*self.pushes, token)[-_MAX_PUSHES:])


def _newest(runs: Iterable[StoredRun], keep: int, limit: int) -> list[StoredRun]:
    """Return the first ``keep`` runs of each config and mode, within ``limit`` bytes."""
    seen: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    kept = []
    for run in runs:
        series, name = seen[run.config, run.mode], run.run or run.file
        if name in series or len(series) < keep:
            series.add(name)
            is_recent = len(series) <= _RUNS_WITH_FAILURES
            kept.append(run if is_recent else replace(run, failed_files=()))
    return list(_within(kept, limit))


def _within(files: Sequence[_File], limit: int) -> Sequence[_File]:
    """Return the first files that fit the limit together, and at least one."""
    total = 0
    for count, file in enumerate(files):
        total += file.size
        if count and total > limit:
            return files[:count]
    return files
