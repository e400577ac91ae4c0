"""Feed the scheduler from the queue, and tell the queue which tests have their verdict."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from typing import Any

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import join_key
from pytest_gpushard.live_queue.choice import Chooser, Layout, lay_out
from pytest_gpushard.live_queue.server import Member, QueueError, Server
from pytest_gpushard.model import Activity, Attempt, Header, Receipt, TimingTable
from pytest_gpushard.receipts.reuse import earlier_attempts
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.support.parameter_values import match_items
from pytest_gpushard.support.text import one_line, plural
from pytest_gpushard.work import Manifest, Phase, Round, SetupSeconds, Unit


class LiveQueue(Feature):
    """The controller's ``WorkSource``. It translates between the queue's units and our tests."""

    _now: Receipt
    _at_hand: Sequence[Receipt]
    _chooser: Chooser

    def __init__(self, run: Run, url: str) -> None:
        if not run.is_distributed:
            raise GpushardError("a queue needs an xdist worker. Add -n 1, or leave the queue out.")
        if run.group.partial:
            raise GpushardError(
                "--lf and --sw choose other tests on each machine, so they cannot share a queue. "
                "Leave them out: a re-run job takes only its failures from the queue."
            )
        self._run = run
        self._server = Server(url)  # Fail now, and not after minutes of collection.
        self._member: Member | None = None
        self._refusal = ""
        self._sources: dict[str, str] = {}
        self._keys: Sequence[str] = ()
        self._units: list[list[int]] = []
        """The tests of each of the queue's units, as places in our manifest."""
        self._unit_of: dict[str, int] = {}
        self._round = Round()
        self._to_repeat: dict[Round, list[int]] = {}
        self._awaited: dict[int, list[str]] = {}
        """By claimed unit, the keys of its tests that have no verdict yet."""
        self._revoked: set[int] = set()
        self._is_idle = False
        self._tally: Counter[str] = Counter()
        self._origins: dict[int, str] = {}
        run.use_source(self)
        run.events.began.listen(self._note_beginning)
        run.events.read.listen(lambda reads: self._sources.update(reads.digests))

    def join(
        self, manifest: Manifest, units: Mapping[Phase, Sequence[Unit]], setup: SetupSeconds
    ) -> Manifest:
        """Open the queue or find it. Return the manifest with the queue's id, and its test ids."""
        is_broken = any(file.status == "error" for file in manifest.files)
        if is_broken and not self._run.config.option.continue_on_collection_errors:
            # If it opened the queue, the healthy shards would be refused for having more tests.
            self._refusal = "a shard with an error in collection takes no tests from the queue."
            return manifest
        try:
            return self._join(manifest, units, setup)
        except QueueError as error:
            self._refusal = str(error)
            return manifest

    def claim(self) -> Sequence[int]:
        """Return tests of the present round. A re-run job gets those that it repeats first."""
        if units := self._to_repeat.pop(self._round, None):
            return self._hand_out(units, is_repeat=True)
        return self._hand_out(self._member.claim(*self._round)) if self._member else ()

    def claim_any_phase(self) -> Sequence[int]:
        """Return tests of any round, which then becomes the present one."""
        if self._to_repeat:
            self._round = min(self._to_repeat)
            return self.claim()
        if not self._member or not (units := self._member.claim(None)):
            return ()
        self._round = self._chooser.share_of(units[0]).round
        return self._hand_out(units)

    def may_have_more(self) -> bool:
        """Return whether another shard holds tests and may be dead."""
        return self._member is not None and self._member.may_get_more()

    def pop_revoked(self) -> Collection[int]:
        """Return the tests whose leases have expired."""
        if not self._member or not (units := self._member.pop_revoked()):
            return ()
        self._revoked.update(units)
        self._note_if_idle()
        self._run.warn(
            "this shard was silent for too long, so the queue gave its tests to the others. "
            "A test that had begun may run twice."
        )
        return {test for unit in units for test in self._units[unit]}

    def unfinished(self) -> list[str]:
        """Return the keys of the tests that are ours, and have no verdict."""
        ours = (keys for unit, keys in self._awaited.items() if unit not in self._revoked)
        return [key for keys in ours for key in keys]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        """Stop with the queue's error, once the tests that we hold have run."""
        result = yield
        if error := self._refusal or (self._member and self._member.error):
            self._run.events.doing(Activity("testing"))  # The queue may well have tests left.
            raise pytest.Session.Interrupted(one_line(f"gpushard: {error}"))
        self._run.events.doing(Activity("testing" if self.unfinished() else "idle"))
        return result

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._tally:
            parts = ", ".join(f"{count:,} {origin}" for origin, count in self._tally.items())
            line = f"ran {plural(self._tally.total(), 'test')} from the queue: {parts}"
            terminalreporter.write_line(f"gpushard: {line}")
        elif self._keys and self._member and not self._member.error and not self._awaited:
            terminalreporter.write_line(
                "gpushard: ran no test, since other shards or earlier attempts have taken them all"
            )

    def _note_beginning(self, now: Receipt, at_hand: Sequence[Receipt]) -> None:
        self._now, self._at_hand = now, at_hand

    def _join(
        self, manifest: Manifest, units: Mapping[Phase, Sequence[Unit]], setup: SetupSeconds
    ) -> Manifest:
        run, header = self._run, self._now.header
        name = queue_name(self._server, header, run.timings.table, self._sources)
        queue = self._server.open(name, lambda: lay_out(manifest, units, setup, run.worker_count))
        layout = queue.layout
        places = _places_in(manifest, layout)
        self._keys = [key for _, key in sorted(zip(places, layout.keys, strict=True))]
        self._units = [[places[test] for test in tests] for tests in layout.units]
        scopes = {test: u.scope for own in units.values() for u in own for test in u.tests}
        self._chooser = Chooser(
            layout, run.shard, run.group.num_shards, lambda at: setup(scopes[self._units[at][0]])
        )
        manifest = manifest._replace(keys=self._keys, plan=manifest.plan._replace(queue=queue.id))
        if finished := queue.sign_in(run.shard, header.id):
            manifest = self._go_on_from(finished, manifest)
        self._member = Member(queue, header.id, self._chooser)
        # These listeners come after the receipt's, so the queue never knows more than the receipt.
        run.events.attempted.listen(self._note_attempt)
        run.events.ended.listen(self._leave)
        return manifest

    def _go_on_from(self, finished: Mapping[str, Sequence[int]], manifest: Manifest) -> Manifest:
        """Set aside the units that this shard must run again. ``finished`` are by earlier run.

        The queue offers only what nobody has finished. So a re-run adds its shard's failures, and
        the results that it may not reuse. Return the manifest, which names the reused ones.
        """
        run, queue = self._run, manifest.plan.queue
        at_hand = [each for each in self._at_hand if each.plan and each.plan.queue == queue]
        found = run.reusable(self._now, at_hand)
        # Outside CI the same command may well be meant to run its tests again.
        if not run.settings.values.get("resume", bool(self._now.header.origin.run)):
            found = "--gpushard-resume is off"
        receipts = earlier_attempts(self._now.header, at_hand)
        unit_of = {self._keys[test]: unit for unit, own in enumerate(self._units) for test in own}
        failed = (a.key for each in receipts for a in each.attempts if a.fails_the_job)
        units = dict.fromkeys([*chain(*finished.values()), *map(unit_of.__getitem__, failed)])
        # A run whose receipt is missing may have failed a test that an earlier one passed.
        unseen = finished.keys() - {each.header.id for each in receipts}
        unknown = {unit for member in unseen for unit in finished[member]}
        reused: set[str] = set()
        for unit in units:
            keys = [self._keys[test] for test in self._units[unit]]
            if not isinstance(found, str) and unit not in unknown and found.keys.issuperset(keys):
                reused.update(keys)
            else:
                self._to_repeat.setdefault(self._chooser.share_of(unit).round, []).append(unit)
        if isinstance(found, str):
            return manifest._replace(resume_note=f"this shard repeats its earlier tests: {found}.")
        files = [
            file._replace(reused=tuple(n for n in file.owned if join_key(file.path, n) in reused))
            for file in manifest.files
        ]
        repeated = sum(len(self._units[unit]) for unit in units) - len(reused)
        return manifest._replace(
            files=files,
            plan=manifest.plan._replace(resumes=found.receipts if reused else ()),
            resume_note=found.describe(len(reused), repeated),
        )

    def _hand_out(self, units: Iterable[int], *, is_repeat: bool = False) -> list[int]:
        tests = []
        for unit in units:
            tests += self._units[unit]
            self._revoked.discard(unit)
            self._awaited[unit] = [self._keys[test] for test in self._units[unit]]
            self._unit_of |= dict.fromkeys(self._awaited[unit], unit)
            if is_repeat:
                self._origins[unit] = "again, after an earlier attempt"
            elif self._chooser.share_of(unit).shard == self._run.shard:
                self._origins[unit] = "planned for this shard"
            else:
                self._origins[unit] = "taken from other shards"
        self._note_if_idle()
        return tests

    def _note_if_idle(self) -> None:
        """Tell the receipt whether we hold tests. A death without any is the run's own doing."""
        is_idle = self._awaited.keys() <= self._revoked
        if is_idle != self._is_idle and self._origins:
            self._is_idle = is_idle
            self._run.events.doing(Activity("idle" if is_idle else "testing"))

    def _note_attempt(self, attempt: Attempt) -> None:
        assert self._member
        key, unit = attempt.key, self._unit_of[attempt.key]
        if not attempt.final:
            return
        self._tally[self._origins[unit]] += 1
        with suppress(KeyError, ValueError):  # A test can run twice after a lease has expired.
            self._awaited[unit].remove(key)
            if not self._awaited[unit]:
                del self._awaited[unit]
                self._member.finish(unit)
                self._note_if_idle()

    def _leave(self, status: int) -> None:
        assert self._member
        self._member.leave()
        self._server.close()


def _places_in(manifest: Manifest, layout: Layout) -> list[int]:
    """Return the place in our manifest of each of the queue's tests, or refuse other tests."""
    ours, theirs = Counter(manifest.keys), Counter(layout.keys)
    if ours != theirs:
        extra, lacking = ours - theirs, theirs - ours
        example = f"it has {next(iter(extra))}" if extra else f"it lacks {next(iter(lacking))}"
        raise QueueError(
            f"this shard collected other tests than the shard that opened the queue: {example}. "
            "Give every shard the same checkout and packages, and start a new CI run."
        )
    # An id such as case0 may stand for another value on each machine.
    values = {int(test): tuple(digests) for test, digests in layout.values.items()}
    return match_items(manifest._replace(keys=layout.keys, values=values), manifest)


def queue_name(
    server: Server, header: Header, timings: TimingTable, sources: Mapping[str, str]
) -> str:
    """Return the name for this run. ``sources`` are the digests of the project's files.

    The timings stand for the plan, whose own digest may depend on the collected tests. Those stay
    out of the name, so that a shard with other tests is noticed and refused.
    """
    origin = header.origin
    # Outside CI only the code tells one run from the next. In CI each job may generate files.
    code = [] if origin.run else sorted(sources.items())
    # A runner that has lost its GPU would drain the others' queue by skipping every test.
    machine = header.platform, bool(header.device)
    plan = {path: file.tests or file.totals for path, file in timings.files.items()}
    run = _digest([origin.run, origin.commit, code, asdict(header.group), machine, plan])
    # The second command of each job divides the suite anew, even if it is the same command.
    command = header.id if header.execution else _digest(header.options_without_seed)
    commands = server.enlist(f"{run}:commands:{header.shard}:{header.execution}", command)
    return f"{run}:{commands.index(command)}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def in_main_process(run: Run) -> Iterator[Feature]:
    """Take the tests from the queue, if this run is a shard."""
    if run.runs_tests and run.settings.queue_url:
        yield LiveQueue(run, run.settings.queue_url)
    elif run.runs_tests and run.group.mode_rules.rotates:
        run.warn("the queue is not used, since in this mode each shard has its own time budget.")
    elif run.runs_tests:
        run.warn("the queue is not used, since this run has no --shard.")
