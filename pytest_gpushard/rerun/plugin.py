"""Replay one worker's tests in their recorded order, or resume a shard where it failed.

Every run imports this module, so the rules for earlier attempts are imported only when needed.
"""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import normalize_key
from pytest_gpushard.model import CONFIRMING, Activity, Attempt, Receipt, Shard
from pytest_gpushard.receipts import find_receipts, read_receipt, receipts_at_hand
from pytest_gpushard.receipts.command_line import command_words, own_outputs, sort_options
from pytest_gpushard.runner.api import Feature, Reuse, Run, SharedKey
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.ci_env import detect_origin
from pytest_gpushard.support.commands import bisect_command
from pytest_gpushard.support.text import listing, one_line, plural

if TYPE_CHECKING:
    from pytest_gpushard.receipts.reuse import Reusable, Suspect

_RECEIPT = pytest.StashKey[Receipt]()
_REUSABLE: "SharedKey[Reusable | str]" = SharedKey("reusable")


def in_main_process(run: Run) -> Iterator[Feature]:
    """Read the earlier attempts, and confirm the passes that their order may have caused."""
    if run.runs_tests and not run.settings.replay:
        if run.settings.resume or run.has_source:
            yield Resume(run)
        yield Confirmation(run)


def where_tests_run(run: Run) -> Iterator[Feature]:
    """Choose the tests to replay, or those that a resumed run leaves out."""
    if run.settings.replay:
        yield Replay(run)
    elif run.settings.resume and not run.has_source:  # A queue leaves them out itself.
        run.seams.reuse = partial(choose_reused, run)


class Replay(Feature):
    """Keeps only the recorded tests that were asked for, and runs them in the same order."""

    def __init__(self, run: Run) -> None:
        self._run = run
        settings = run.settings
        receipt = _receipt(run.config, settings)
        # Consecutive attempts of one test are retries, so list that test once.
        keys = [key for key, _ in groupby(each.key for each in _replayed_attempts(run))]
        self._positions = {key: position for position, key in enumerate(keys)}
        self._last = keys[-1]
        # An import can cause the failure, so import exactly the files that the shard imported.
        self._imported = set(receipt.imported_files)
        run.seams.selections["a replay"] = lambda item: run.key(item) in self._positions
        given = sort_options(run.config, command_words(run.config)).of_tests
        self._missing_options = shlex.join(
            chain(*(o for o in receipt.header.options if o not in given))
        )
        if self._missing_options:
            run.warn(f"the recorded run also had these options: {self._missing_options}")
        commit = receipt.header.origin.commit
        if commit and commit != detect_origin(run.config.rootpath, os.environ).commit:
            run.warn(f"the receipt is of commit {commit[:12]}, and this checkout differs from it.")

    @pytest.hookimpl(tryfirst=True)  # Before pytest's own hook, which imports the file.
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        """Skip the import of a file that the recorded shard did not import."""
        is_file = isinstance(collector, pytest.File)
        if is_file and self._run.file_keys.key(collector.path) not in self._imported:
            return pytest.CollectReport(f"{collector.nodeid} (not replayed)", "passed", None, [])
        return None

    # After the wrapper that sorts tests by phase, and before xdist reports the collected tests.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        """Put the tests in their recorded order, and fail if the last one was not collected."""
        run = self._run
        session.items.sort(key=lambda item: self._positions.get(run.key(item), 0))
        missing = list(self._positions.keys() - set(map(run.key, session.items)))
        if self._last in missing and not session.testsfailed:
            fix = "Check out the receipt's commit, and leave out -k and -m."
            if self._missing_options:
                fix = f"Give the recorded run's options too: {one_line(self._missing_options)}"
            raise pytest.UsageError(
                f"gpushard: {self._last} was not collected, so it cannot be replayed. {fix}"
            )
        if missing:
            run.warn(
                f"{plural(len(missing), 'recorded test')} not collected, such as {min(missing)}."
            )
        return (yield)


def replayed_failures(run: Run) -> dict[str, Attempt]:
    """Return the failed attempt that this run replays for each test, by key.

    A replay that confirms a pass has none, since it asks only whether the order was to blame.
    """
    if not run.settings.replay or CONFIRMING in os.environ:
        return {}
    return _failures_among(_replayed_attempts(run))


def recorded_flags(config: pytest.Config, settings: Settings) -> dict[str, Any]:
    """Return the settings that give this run the recorded config and mode, without sharding."""
    group = _receipt(config, settings).header.group
    return {"config": group.config, "mode": group.mode, "shard": "1/1", "expect-plan": ""}


def recorded_paths(config: pytest.Config, settings: Settings) -> list[str]:
    """Return the recorded run's paths as pytest arguments, and turn on ``--pyargs`` if needed."""
    paths = []
    for path in _receipt(config, settings).header.group.selection.paths:
        if (config.rootpath / path).exists():
            paths.append(str(config.rootpath / path))
        else:
            # The receipt names a path outside rootdir from the top of its package.
            config.option.pyargs = True
            paths.append(path.removesuffix(".py").replace("/", "."))
    return paths


def _replayed_attempts(run: Run) -> list[Attempt]:
    """Return the attempts of the tests that the arguments name, or else those of one worker."""
    settings, named = run.settings, run.group.selection.filters.node_ids
    receipt = _receipt(run.config, settings)
    if not named or settings.replay_worker or settings.replay_until:
        return _worker_sequence(receipt, settings.replay_worker, settings.replay_until)
    prefixes = tuple(name + rest for name in named for rest in ("[", "::"))
    attempts = [a for a in receipt.attempts if a.key in named or a.key.startswith(prefixes)]
    if not attempts:
        raise GpushardError(f"{receipt.source} has no attempt of {named[0]}. Check the test's id.")
    return attempts


def _failures_among(attempts: Iterable[Attempt]) -> dict[str, Attempt]:
    """Return each test's first failure. One that its neighbours caused is the last resort."""
    failures: dict[str, Attempt] = {}
    for each in sorted((a for a in attempts if a.failed), key=lambda a: a.is_victim):
        failures.setdefault(each.key, each)
    return failures


def _worker_sequence(receipt: Receipt, worker: str | None, until: str | None) -> list[Attempt]:
    """Return the attempts of one worker, in order.

    The list ends at the test ``until``. Without it, the list ends at the first failure, or at the
    worker's last test if none failed.
    """
    workers = list(dict.fromkeys(attempt.worker for attempt in receipt.attempts))
    if not workers:
        raise GpushardError(f"{receipt.source} records no test. Name another receipt.")
    if worker is not None and worker not in workers:
        known = ", ".join(filter(None, workers)) or "none: it ran without xdist"
        raise GpushardError(f"{receipt.source} has no worker {worker}. Its workers are {known}.")
    attempts = [each for each in receipt.attempts if worker in (None, each.worker)]

    if until is None:
        # Prefer a failure that failed the job to one that was retried or allowed.
        failures = [a for a in attempts if a.fails_the_job] or [a for a in attempts if a.failed]
        until = failures[0].key if failures else None
    if until is not None:
        tries = [each for each in attempts if each.key == normalize_key(until)]
        if not tries:
            raise GpushardError(f"{receipt.source} has no attempt of {until}. Check the test's id.")
        last = _failures_among(tries).get(tries[0].key, tries[0])
        attempts = [a for a in attempts[: attempts.index(last) + 1] if a.worker == last.worker]
    elif worker is None and len(workers) > 1:
        raise GpushardError(
            f"no test failed in {receipt.source}. Name one with --gpushard-replay-until, or one "
            f"of {', '.join(workers)} with --gpushard-replay-worker."
        )
    return attempts


def _receipt(config: pytest.Config, settings: Settings) -> Receipt:
    """Return the receipt to replay, which is read only once."""
    if _RECEIPT not in config.stash:
        assert settings.replay
        if settings.replay.is_dir():
            names = ", ".join(each.name for each in find_receipts([settings.replay])[:20])
            raise GpushardError(f"{settings.replay} is a folder. Name one receipt: {names}.")
        # Ignore warnings: a job that died leaves a truncated receipt, and replay is meant for it.
        config.stash[_RECEIPT] = read_receipt(settings.replay, lambda _: None)
    return config.stash[_RECEIPT]


class Resume(Feature):
    """Finds what a run may reuse, and keeps the failed tries of its earlier attempts."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._failed_tries: set[str] = set()
        run.events.began.listen(self._read_earlier_attempts)

    def _read_earlier_attempts(self, now: Receipt, at_hand: Sequence[Receipt]) -> None:
        from pytest_gpushard.receipts.reuse import earlier_attempts, other_code

        run = self._run
        self._failed_tries = {
            attempt.key
            for receipt in earlier_attempts(now.header, at_hand)
            if (tries := [each for each in receipt.attempts if receipt.is_failed_try(each)])
            and not other_code(Shard.of(receipt), now)
            for attempt in tries
        }
        if self._failed_tries and run.settings.repeat_new > 1 and not run.group.mode_rules.rotates:
            run.events.attempted.listen(self._refuse_late_pass)
        if not run.has_source:  # What a queue may reuse depends on which queue it joins.
            run.shared[_REUSABLE] = run.reusable(now, at_hand)

    def _refuse_late_pass(self, attempt: Attempt) -> None:
        """Fail the run if a new test that failed a try now passes, which shows it to be flaky."""
        key = attempt.key
        if key in self._failed_tries and attempt.final and attempt.passed and not attempt.excused:
            self._run.events.failed(
                f"the new test {key} failed a try in an earlier attempt, and under "
                "repeat-new no pass makes up for that. Fix or quarantine it.",
                "",
            )


def choose_reused(run: Run, plan: str, units: Iterable[Sequence[pytest.Item]]) -> Reuse:
    """Return the tests that need not run again. If one test of a unit must run, all of them do."""
    if _REUSABLE not in run.shared:  # This run writes no receipt, as under --collect-only.
        return Reuse()
    found = run.shared[_REUSABLE]
    if not isinstance(found, str) and found.plan != plan:
        found = f"the earlier attempt had another plan, {found.plan}"
    if isinstance(found, str):
        return Reuse(note=f"nothing to resume, so every test runs: {found}.")

    def is_settled(item: pytest.Item) -> bool:
        key = run.key(item)
        return counts[key] == 1 and (key in found.keys or (key in found.skipped and _skips(item)))

    units = list(units)
    counts = Counter(run.key(item) for unit in units for item in unit)
    items = [item for unit in units if all(map(is_settled, unit)) for item in unit]
    note = found.describe(len(items), counts.total() - len(items))
    return Reuse(items, found.receipts if items else (), note)


def _skips(item: pytest.Item) -> bool:
    """Return whether a mark surely skips this test. A condition given as text is not evaluated."""
    conditions = (each for mark in item.iter_markers("skipif") for each in mark.args)
    return bool(item.get_closest_marker("skip")) or any(each is True for each in conditions)


class Confirmation(Feature):
    """Replays each process in which a test failed that has now passed without the tests before it.

    That happens when a shard is resumed, and when a test that ran out of memory is tried alone.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_needed = False
        run.events.began.listen(self._note_beginning)
        run.events.closing.listen(self._confirm_if_needed)
        run.events.collected.listen(lambda manifest: self._need_if(manifest.plan.resumes))
        run.events.notable_attempt.listen(lambda attempt: self._need_if(attempt.cause == "oom"))

    def _note_beginning(self, now: Receipt, at_hand: Sequence[Receipt]) -> None:
        self._id, self._at_hand = now.header.id, at_hand

    def _need_if(self, reason: object) -> None:
        self._is_needed |= bool(reason)

    def _confirm_if_needed(self, status: int) -> None:
        """Replay only now, since until its end the suite may hold a lock, a port or the GPU."""
        if not self._is_needed or status not in (0, 1) or not self._run.can_be_replayed:
            return
        try:
            for own in receipts_at_hand(self._run.settings.runs_dir, lambda h: h.id == self._id):
                self._confirm_all(own)
        except KeyboardInterrupt:
            self._fail("the replay was interrupted.", "")

    def _fail(self, message: str, details: str) -> None:
        self._run.events.failed(message, details)
        self._say(message, *listing(details.splitlines(), limit=60))

    def _say(self, message: str, *more: str) -> None:
        print(one_line(f"gpushard: {message}"), *more, sep="\n", flush=True)

    def _confirm_all(self, own: Receipt) -> None:
        from pytest_gpushard.receipts.reuse import earlier_attempts, order_suspects, resumed

        passed = {each.key for each in own.attempts if each.final and each.passed}
        suspects = order_suspects(resumed(own, earlier_attempts(own.header, self._at_hand)).runs)
        by_process = defaultdict(list)
        for key, suspect in suspects.items():
            if key in passed:
                by_process[suspect.receipt.source, suspect.attempt.worker].append(suspect)
        for together in by_process.values():
            self._confirm(together)

    def _confirm(self, suspects: Sequence["Suspect"]) -> None:
        from pytest_gpushard.rerun.confirm import Command, confirm

        run, last = self._run, max(suspects, key=lambda each: each.place)
        self._say(
            f"{last.attempt.key} had failed after {plural(last.place, 'other test')}, "
            "so it must also pass in a replay of that order"
        )
        config = run.config
        command = Command(
            list(map(str, config.invocation_params.args)),
            run.environ,
            config.invocation_params.dir,
            has_xdist=hasattr(config.option, "numprocesses"),
            outputs_in=partial(own_outputs, config),
        )
        for key, doubt, details in confirm(suspects, command):
            if doubt:
                fix = bisect_command(key, os.path.relpath(last.receipt.source))
                self._fail(f"{key} passes alone, but {doubt}. Find out why: {fix}", details)
            else:
                run.events.doing(Activity("replayed", key))
                self._say(f"{key} passed there too")
