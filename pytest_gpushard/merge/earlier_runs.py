"""Check a verdict against what earlier merges recorded in the timings, history and store."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from pytest_gpushard.command import warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.history.packing import stored_receipts
from pytest_gpushard.history.store import FailedTry, open_history
from pytest_gpushard.keys import function_of, is_under, join_key, split_key
from pytest_gpushard.merge.re_runs import with_failed_tries
from pytest_gpushard.merge.verdict import GroupVerdict, Problem, Status, Verdict
from pytest_gpushard.model import Attempt, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Store, open_store
from pytest_gpushard.support.files import can_write, content_digest, decode, parse_json
from pytest_gpushard.support.text import plural
from pytest_gpushard.timings import LoadedTable, load_table, native
from pytest_gpushard.timings.moves import find_moves, missing
from pytest_gpushard.timings.update import tables_in


class Project:
    """Gives a merge each config's settings and timings, and the moved files, asking only once."""

    def __init__(self, settings: Settings, settings_for: Callable[[str], Settings]) -> None:
        self.settings = settings
        self.settings_for = cache(settings_for)
        self._loaded: dict[str, LoadedTable] = {}
        self._stored: dict[str, dict[str, TimingTable]] = {}
        self._asked: set[str] = set()
        self._moves: dict[str, str] = {}

    def timings(self, config: str) -> LoadedTable:
        """Return the timings that a config's shards read, which may be those of ``default``."""
        if config not in self._loaded:
            settings = self.settings_for(config)
            if settings.timings and not settings.timings.exists():  # This merge may write it.
                return LoadedTable(TimingTable())
            self._loaded[config] = load_table(settings, lambda _: None)
        return self._loaded[config]

    def own_timings(self, config: str) -> TimingTable:
        """Return the timings of this very config, or an empty table if it has none."""
        loaded = self.timings(config)
        return loaded.table if loaded.config == config else TimingTable()

    def newest_timings(self, config: str) -> TimingTable:
        """Return a config's last recorded timings.

        Shards read those that are older than the commit. That would miss an install that breaks
        between two runs of one commit, and would not show that its skips have been accepted.
        """
        settings = self.settings_for(config)
        if settings.store and not settings.timings:
            with open_store(settings) as store:
                if store.index.timings:
                    return self.stored_timings(store).get(config, TimingTable())
        return self.own_timings(config)

    def stored_timings(self, store: Store) -> dict[str, TimingTable]:
        """Return every config's table in the newest timings of a store that has some."""
        source = Path(store.index.timings[-1].file)
        if source.name not in self._stored:
            (data,) = store.read([source.name])
            document = parse_json(decode(data, source), source, native.FIX)
            self._stored[source.name] = tables_in(document, source, warn)
        return self._stored[source.name]

    def moves(self, paths: Iterable[str]) -> Mapping[str, str]:
        """Return the new path of each moved file by its old one, at least for ``paths``."""
        root = self.settings_for(self.settings.config).root
        if gone := missing(root, set(paths) - self._asked):
            self._asked |= gone
            table = TimingTable()
            with suppress(GpushardError):  # git may know of a move all the same.
                table = self.timings(self.settings.config).table
            self._moves |= find_moves(root, gone, table)
        return self._moves


def unseen_tests(verdict: Verdict, project: Project) -> list[str]:
    """Return the tests that are in the timings, but that a complete, full run did not collect.

    Such a test was deleted, or needs a package or device that the shards lacked.
    """
    unseen: list[str] = []
    for group in (each for each in verdict.groups if each.is_complete and each.is_whole_suite):
        settings = project.settings_for(group.group.config)
        try:
            table = project.timings(group.group.config).table
        except GpushardError as error:
            if settings.timings or not settings.store:
                raise
            warn(f"{error} Tests that no shard saw are not listed.")
            continue
        if table.files and table.filters == group.group.selection.filters:
            skipped = {file.path for file in group.files_with("skipped")}
            for path, keys in _uncollected(group, table):
                unseen += () if path in skipped else keys
    return list(dict.fromkeys(unseen))


def with_vanished_tests(group: GroupVerdict, project: Project) -> GroupVerdict:
    """Add a problem for the known tests that are gone from unchanged files, for ``--strict``."""
    if not group.is_complete or not group.is_whole_suite:
        return group
    table = project.own_timings(group.group.config)
    if not table.files or table.filters != group.group.selection.filters:
        limit = "that no test is gone, since there are no timings for this config and filter."
        return group.with_unproved(limit)
    root = project.settings_for(group.group.config).root
    digests = {path: digest for shard in group.shards for path, digest in shard.sources.items()}
    gone: list[str] = []
    for path, keys in _uncollected(group, table):
        digest = digests.get(path) or content_digest(root / path)
        # Timings without a digest cannot show an edit, so the file counts as unchanged.
        if digest and table.files[path].digest in ("", digest):
            gone += keys
    if not gone:
        return group
    message = (
        f"the timings know {plural(len(gone), 'test')} that no shard collected, "
        "in files that are not known to have changed."
    )
    fix = (
        "Look for a missing package or device. If the tests are meant to be gone, "
        "run `gpushard merge --update-timings` once without --strict."
    )
    return group.with_problems(Problem("vanished-tests", message, fix, tests=tuple(gone)))


def _uncollected(group: GroupVerdict, table: TimingTable) -> Iterator[tuple[str, list[str]]]:
    """Yield each selected file of the timings that has tests which no shard had, with those."""
    owned: defaultdict[str, set[str]] = defaultdict(set)
    for file in (file for shard in group.shards for file in shard.files):
        owned[file.path].update(file.owned)
    for path, known in table.files.items():
        keys = [join_key(path, name) for name in known.tests if name not in owned[path]]
        if keys and group.group.selection.covers(path):
            yield path, keys


def with_new_skips(verdict: GroupVerdict, project: Project, *, accept: bool) -> GroupVerdict:
    """Name the group's new skips. Unless accepted, they fail it if they outnumber the tests run.

    That problem also keeps the run out of the timings, so the skips cannot become the new normal.
    """
    if not verdict.is_whole_suite or not (_skips(verdict) or verdict.files_with("skipped")):
        return verdict
    try:
        table = project.newest_timings(verdict.group.config)
    except GpushardError as error:
        return _with_unknown_skips(verdict, str(error), accept=accept)
    reasons = _newly_skipped(verdict, table)
    verdict = replace(verdict, newly_skipped=reasons)
    if accept or not _are_most(len(reasons), verdict):
        return verdict
    message = (
        f"{plural(len(reasons), 'test')} passed in the last recorded run and now skipped, "
        f"while {_count_run(verdict):,} ran."
    )
    fix = (
        "Look for a broken install or device. If the skips are meant, give the merge "
        "--accept-skips, with --update-timings or --push to record them. A job that always skips "
        "more than others needs its own --gpushard-config."
    )
    problem = Problem("newly-skipped", message, fix, (), tuple(reasons), Status.FAILED)
    return verdict.with_problems(problem)


def _with_unknown_skips(verdict: GroupVerdict, cause: str, *, accept: bool) -> GroupVerdict:
    """Say that the timings cannot be read. Fail the group if they might have failed it."""
    may_be_most = _are_most(len(_skips(verdict)), verdict) or (
        verdict.is_complete and bool(verdict.files_with("skipped"))
    )
    if accept or not may_be_most:
        limit = "that no test has begun to skip, since the timings cannot be read."
        return verdict.with_unproved(limit)
    message = f"cannot tell whether most tests have begun to skip: {cause}"
    problem = Problem("unknown-skips", message, "Merge again, or give the merge --accept-skips.")
    return verdict.with_problems(problem)


def _newly_skipped(verdict: GroupVerdict, table: TimingTable) -> dict[str, str]:
    """Return the reason for each new skip, by the test's key."""
    reasons = {}
    for attempt in _skips(verdict):
        path, name = split_key(attempt.key)
        if path in table.files and name in table.files[path].passed:
            reasons[attempt.key] = attempt.message
    selection, skipped = verdict.group.selection, verdict.files_with("skipped")
    # Nothing shows which of the tests that are gone another filter would select.
    if selection.filters == table.filters:
        collected = {attempt.key for attempt in verdict.finals}
        # With no device to make its cases from, a function has one case, which skips.
        ran = {function_of(each.key) for each in verdict.finals if each.outcome != "skipped"}
        emptied = {f: a.message for a in _skips(verdict) if (f := function_of(a.key)) not in ran}
        for path in {split_key(function)[0] for function in emptied} & table.files.keys():
            gone = {join_key(path, name) for name in table.files[path].passed} - collected
            reasons |= {key: emptied[f] for key in gone if (f := function_of(key)) in emptied}
        for file in skipped:
            # A conftest can skip its whole folder.
            paths = [file.path] if file.path in table.files else table.files
            for path in (p for p in paths if is_under(p, file.path) and selection.covers(p)):
                keys = {join_key(path, name) for name in table.files[path].passed} - collected
                reasons |= dict.fromkeys(keys, file.message)
    return dict(sorted(reasons.items()))


def _skips(verdict: GroupVerdict) -> list[Attempt]:
    """Return the skips that neither a disabled list nor a nightly mode has made."""
    skips = (each for each in verdict.finals if each.outcome == "skipped")
    return [each for each in skips if not (each.listed or each.unchecked)]


def _count_run(verdict: GroupVerdict) -> int:
    return sum(each.outcome != "skipped" for each in verdict.finals)


def _are_most(skips: int, verdict: GroupVerdict) -> bool:
    # An incomplete group fails anyway, and its missing tests may have run.
    return verdict.is_complete and skips > _count_run(verdict)


def against_failed_tries(verdict: Verdict, settings: Settings) -> Verdict:
    """Fail each group with a test that failed a try in an earlier attempt of its CI run.

    "Re-run all jobs" brings no receipts of earlier attempts, so only their merges' records tell.
    """
    groups = [each for each in verdict.groups if _may_follow_a_failed_try(each)]
    if not groups:
        return verdict
    run = groups[0].shards[0].header.origin.run
    tries: list[FailedTry] = []
    try:
        tries += _in_history(settings, run)
        tries += _in_store(settings, run)
    except GpushardError as error:
        if not any(_is_re_run(each) and _has_tries(each) for each in groups):
            warn(f"{error} Earlier attempts of this CI run are not checked.")
        else:
            message = f"cannot tell whether a test failed a try in an earlier attempt: {error}"
            problem = Problem("unknown-tries", message, "Merge again, or start a new CI run.")
            verdict = replace(verdict, problems=[*verdict.problems, problem])

    def judge(group: GroupVerdict) -> GroupVerdict:
        name, commits = group.group.describe(), {each.header.origin.commit for each in group.shards}
        failed = {t.key: t.message for t in tries if t.group == name and t.commit in commits}
        return with_failed_tries(group, failed, " in an earlier attempt of this CI run")

    return verdict.checked(judge)


def _may_follow_a_failed_try(group: GroupVerdict) -> bool:
    # Some CI systems count no attempts. In a re-run, newer timings may know the new tests.
    is_in_ci = bool(group.shards[0].header.origin.run)
    return is_in_ci and (_is_re_run(group) or _has_tries(group))


def _is_re_run(group: GroupVerdict) -> bool:
    return any(shard.header.origin.attempt > 1 for shard in group.shards)


def _has_tries(group: GroupVerdict) -> bool:
    return group.group.mode_rules.rotates or any(attempt.repeat for attempt in group.finals)


def _in_history(settings: Settings, run: str) -> list[FailedTry]:
    if not settings.history_path.is_file() or not can_write(settings.state_dir):
        return []
    with open_history(settings.history_path) as history:
        return history.failed_tries(run)


def _in_store(settings: Settings, run: str) -> list[FailedTry]:
    if not settings.store:
        return []
    with open_store(settings) as store:
        pushes = [each for each in store.index.runs if each.run == run]
        return [
            FailedTry(each.header.group.describe(), each.header.origin.commit, a.key, a.message)
            for receipts in stored_receipts(store, pushes)
            for each in receipts
            for a in each.attempts
            if each.is_failed_try(a)
        ]
