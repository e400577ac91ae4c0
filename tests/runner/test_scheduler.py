"""Drive the pure scheduler with simulated workers that crash, hang and retire at random."""

from collections import Counter, deque
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpushard.model import Attempt, PlanRecord, TimingTable
from pytest_gpushard.runner.core import protocol
from pytest_gpushard.runner.core.balance import Costs
from pytest_gpushard.runner.core.scheduler import Scheduler, SchedulerConfig
from pytest_gpushard.work import PARALLEL, REGRESSION, SERIAL, Manifest

TIMEOUT = 1000.0
KILLED = protocol.ProcessEnd("was killed by SIGSEGV")
CLEAN = protocol.ProcessEnd("exited with status 0", is_clean=True)
IN_TESTS = ("crash", "hang", "poisoned", "oom", "failed")
ELSEWHERE = ("crash-starting", "crash-idle", "crash-leaving")


class FakeWorker:
    """Behaves like WorkerLoop. Commands and messages wait in queues, so that they can cross."""

    def __init__(self, name, slot, world):
        self.name, self.slot, self.world = name, slot, world
        self.commands, self.news, self.queue = deque(), deque(), deque()
        self.state = "starting"
        self.running = None
        self.is_stopping = self.has_all = self.has_asked = False
        self.next = self.saw_no_next = None
        self.decides_early = world.random.random() < 0.5
        self.ran = []

    def say(self, message):
        self.news.append(protocol.Received(self.name, message))

    def die(self):
        if self.state != "dead":
            self.state = "dead"
            self.news.append(protocol.Crashed(self.name, KILLED))

    def obey(self):
        _, command, arguments = self.commands.popleft()
        if self.state in ("dead", "finished"):
            return
        if command == "queue":
            assert not (self.has_all and arguments["items"])
            self.queue.extend(arguments["items"])
            self.has_all = arguments["is_all"]
        elif command == "shutdown":
            self.is_stopping = True
        elif command == "return_tests":
            free = set(self.queue) - {self.next}
            whole = [unit for unit in arguments["units"] if set(unit) <= free]
            returned = sorted(item for unit in whole for item in unit)
            self.queue = deque(item for item in self.queue if item not in returned)
            self.say(protocol.TestsReturned(returned, self.next))

    @property
    def can_work(self):
        if self.state in ("deciding", "ending"):
            return self._knows_next or not self.has_asked
        return self.state in ("starting", "testing") or (
            self.state == "idle" and (self.queue or self.is_stopping)
        )

    @property
    def _knows_next(self):
        return self.queue or self.has_all or self.is_stopping

    def work(self):
        happens = self.world.happens
        if self.state == "starting":
            if happens("crash-starting"):
                return self.die()
            self.say(protocol.Collected(self.world.manifest))
            self.news.append(protocol.Ready(self.name))
            self.state = "idle"
        elif self.state in ("deciding", "ending"):
            self._decide_next()
        elif self.state == "testing":
            self._end_test()
        elif self.is_stopping:
            if happens("crash-leaving"):
                return self.die()
            self.say(protocol.Finished())
            self.state = "finished"
        elif self.ran and happens("crash-idle"):
            self.die()
        else:
            assert self.next in (None, self.queue[0])
            self.running, self.next, self.has_asked = self.queue.popleft(), None, False
            if self.decides_early:
                self.state = "deciding"
            else:
                self._start_test("ending")
        return None

    def _decide_next(self):
        if not self._knows_next:
            self.has_asked = True
            self.say(protocol.AsksForNext(self.running))
        elif self.state == "deciding" and self.is_stopping:
            self.state = "idle"
        else:
            self.next = self.queue[0] if self.queue and not self.is_stopping else None
            if self.state == "deciding":
                self._start_test("testing")
            self.state, self.saw_no_next = "testing", self.next is None

    def _start_test(self, state):
        assert not self.saw_no_next, "its session fixtures have been torn down"
        self.state = state
        self.ran.append(self.running)
        self.world.note_start(self)
        key, rule = self.world.manifest.keys[self.running], protocol.RetryRule(reruns=1)
        self.say(protocol.Started(self.running, key, (key, 0, key), rule, TIMEOUT))

    def _end_test(self):
        fault = next((each for each in IN_TESTS if self.world.happens(each)), "")
        if fault == "oom" and self.world.phase != PARALLEL:
            fault = "failed"
        if fault == "crash":
            self.die()
        elif fault == "hang":
            self.state = "hung"
        else:
            if fault == "poisoned":
                self.is_stopping = True
                self.say(protocol.Retiring())
            cause = fault if fault in ("poisoned", "oom") else ""
            attempt = Attempt("", "failed" if fault else "passed", elapsed=1.0, cause=cause)
            self.say(protocol.Ended(self.running, attempt, [], has_failed_report=bool(fault)))
            self.state = "idle"


class World:
    """A controller that performs the scheduler's actions on fake workers, in a random order."""

    def __init__(self, manifest, slots, faults, seed, stop_after=None, source=None):
        self.manifest, self.faults, self.random = manifest, faults, Random(seed)
        self.stop_after, self.source = stop_after, source
        self.scheduler = Scheduler(
            SchedulerConfig(slots, timeout=TIMEOUT), Costs(TimingTable()), source
        )
        self.now, self.phase = 0.0, PARALLEL
        self.workers, self.launched, self.released = {}, [], []
        self.verdicts, self.failures, self.finishes = Counter(), [], 0
        self._inputs = deque()
        for slot in range(slots):
            self._launch(slot)
        self._drain()

    def happens(self, fault):
        return fault in self.faults and self.random.random() < 0.15

    def note_start(self, worker):
        assert self.phase >= self.manifest.phases.get(worker.running, PARALLEL)
        assert self.phase == PARALLEL or len(self.workers) == 1
        assert worker.ran.count(worker.running) == 1, "a retry needs a fresh process"

    def play(self):
        for _ in range(20_000):
            if self.finishes:
                return
            steps = [lambda event=event: self._exit(event) for event in self.released]
            for worker in self.workers.values():
                steps += [worker.obey] if worker.commands else []
                steps += [worker.work] if worker.can_work else []
                steps += [lambda worker=worker: self._hear(worker)] if worker.news else []
            self.now += 0.01 if steps else TIMEOUT / 3
            self.random.choice([*steps, self._tick])()
            self._drain()
        pytest.fail("the scheduler never finished")

    def _tick(self):
        # As in the controller, a tick comes after all the messages that were sent before it.
        if not any(worker.news for worker in self.workers.values()):
            living = [name for name, each in self.workers.items() if each.state != "dead"]
            self._inputs.append(protocol.Tick(living, self.now))

    def _hear(self, worker):
        event = worker.news.popleft()
        self._inputs.append(event)
        self._drain()
        scheduler = self.scheduler
        if isinstance(event, protocol.Ready) and (
            scheduler.has_begun or scheduler.all_have_collected
        ):
            self._inputs.append(protocol.Begin())

    def _exit(self, event):
        self.released.remove(event)
        del self.workers[event.worker]
        self._inputs.append(event)

    def _launch(self, slot):
        assert slot not in [each.slot for each in self.workers.values()], "its GPU is still in use"
        name = f"gw{len(self.launched)}"
        self.workers[name] = FakeWorker(name, slot, self)
        self.launched.append(self.workers[name])
        self._inputs.append(protocol.Launched(name, slot))

    def _drain(self):
        while self._inputs:
            for action in self.scheduler.handle(self._inputs.popleft(), self.now):
                self._perform(action)

    def _perform(self, action):
        assert not self.finishes
        match action:
            case protocol.Start():
                self._launch(action.slot)
            case protocol.Send():
                self.workers[action.worker].commands.append(action)
            case protocol.Kill():
                self.workers[action.worker].die()
            case protocol.Release():
                self.workers[action.worker].news.clear()
                self.workers[action.worker].state = "dead"
                end = None if action.has_crashed else CLEAN
                self.released.append(protocol.Exited(action.worker, end))
            case protocol.Publish():
                self._publish(action)
            case protocol.Fail():
                self.failures.append(action.message)
            case protocol.EnterPhase():
                assert not self.workers
                assert action.phase > self.phase or self.source
                self.phase = action.phase
            case protocol.Finish():
                assert not self.workers
                self.finishes += 1

    def _publish(self, action):
        assert action.attempt.key == self.manifest.keys[action.test]
        assert action.test in self.workers[action.worker].ran
        may_rerun = action.reruns_used < action.started.retry.reruns
        decision = action.decision or ("retry-fresh" if may_rerun else "settled")
        if decision == "settled":
            self.verdicts[action.test] += 1
            if self.verdicts.total() == self.stop_after:
                self._inputs.append(protocol.Stopping())
        self._inputs.append(protocol.Published(action.worker, decision))


@st.composite
def manifests(draw):
    files = draw(st.lists(st.integers(0, 3), max_size=25))
    keys = [f"test_{file}.py::test_{number}" for number, file in enumerate(sorted(files))]
    if not keys:
        return Manifest(PlanRecord("plan"), [], [])
    tests = st.sampled_from(range(len(keys)))
    phases = draw(st.dictionaries(tests, st.sampled_from([SERIAL, REGRESSION]), max_size=4))
    groups = draw(st.dictionaries(tests, st.sampled_from([("a",), ("b",)]), max_size=6))
    return Manifest(PlanRecord("plan"), [], keys, phases, groups)


slot_counts, seeds = st.integers(1, 4), st.integers(0, 1 << 30)


@settings(max_examples=200)
@given(manifests(), slot_counts, st.sets(st.sampled_from(IN_TESTS)), seeds)
def test_each_test_gets_one_verdict_whatever_happens_in_tests(manifest, slots, faults, seed):
    world = World(manifest, slots, faults, seed)
    world.play()
    assert world.verdicts == Counter(range(len(manifest.keys)))
    assert world.failures == []


@settings(max_examples=200)
@given(manifests(), slot_counts, st.sets(st.sampled_from(IN_TESTS + ELSEWHERE)), seeds)
def test_a_test_lacks_its_verdict_only_in_a_run_that_fails(manifest, slots, faults, seed):
    world = World(manifest, slots, faults, seed)
    world.play()
    assert set(world.verdicts.values()) <= {1}
    assert len(world.verdicts) == len(manifest.keys) or world.failures


class FakeSource:
    """Hands out units in any order and of any phase. It revokes some, and makes others late."""

    def __init__(self, seed):
        self.random, self.revoked, self.handed_out = Random(seed), set(), []

    def join(self, manifest, units, setup):
        self.units = [unit.tests for own in units.values() for unit in own]
        self.random.shuffle(self.units)
        return manifest

    def claim(self):
        count = self.random.randint(0, 3)
        claimed, self.units = self.units[:count], self.units[count:]
        self.handed_out += claimed
        return [test for unit in claimed for test in unit]

    claim_any_phase = claim

    def may_have_more(self):
        return bool(self.units)

    def pop_revoked(self):
        if not self.handed_out or self.random.random() > 0.05:
            return ()
        self.revoked.update(unit := self.handed_out.pop())
        return unit


@settings(max_examples=200)
@given(manifests(), slot_counts, st.sets(st.sampled_from(IN_TESTS)), seeds)
def test_each_claimed_test_gets_one_verdict_unless_it_is_revoked(manifest, slots, faults, seed):
    source = FakeSource(seed)
    world = World(manifest, slots, faults, seed, source=source)
    world.play()
    assert world.verdicts.keys() | source.revoked == set(range(len(manifest.keys)))
    assert set(world.verdicts.values()) <= {1}
    assert world.failures == []


@given(manifests(), slot_counts, seeds)
def test_without_faults_each_test_runs_once_and_groups_stay_together(manifest, slots, seed):
    world = World(manifest, slots, (), seed)
    world.play()
    assert sorted(test for each in world.launched for test in each.ran) == list(
        range(len(manifest.keys))
    )
    assert len(world.launched) == slots + len(set(manifest.phases.values()))
    assert all(each.saw_no_next for each in world.launched if each.ran)
    homes = {
        (manifest.groups[test], manifest.phases.get(test), worker.name)
        for worker in world.launched
        for test in worker.ran
        if test in manifest.groups
    }
    assert len(homes) == len({home[:2] for home in homes})


@given(manifests(), slot_counts, st.sets(st.sampled_from(IN_TESTS)), seeds)
def test_a_stopped_run_ends_and_enters_no_further_phase(manifest, slots, faults, seed):
    parallel = [test for test in range(len(manifest.keys)) if test not in manifest.phases]
    world = World(manifest, slots, faults - {"oom"}, seed, stop_after=1)
    world.play()
    assert set(world.verdicts.values()) <= {1}
    assert world.phase == PARALLEL or not parallel


def test_the_example_in_the_schedulers_docstring():
    manifest = Manifest(PlanRecord("plan"), [], ["test_a.py::one", "test_a.py::two"])
    scheduler = Scheduler(SchedulerConfig(slots=1), Costs(TimingTable()))

    def after(*events):
        taken = [action for event in events for action in scheduler.handle(event, 0.0)]
        return [getattr(action, "command", type(action).__name__) for action in taken]

    def collects(name):
        collected = protocol.Received(name, protocol.Collected(manifest))
        return protocol.Launched(name, 0), collected, protocol.Ready(name)

    def starts(name, item):
        started = protocol.Started(item, "", ("", 0, ""), protocol.RetryRule(), 0.0)
        return protocol.Received(name, started)

    assert after(*collects("gw0"), protocol.Begin()) == ["AnnounceTests", "queue"]
    assert after(starts("gw0", 0)) == ["AnnounceStart"]
    assert after(protocol.Crashed("gw0", KILLED)) == ["Publish", "Release"]
    assert after(protocol.Published("gw0", "settled")) == []
    assert after(protocol.Exited("gw0")) == ["Start"]
    assert after(*collects("gw1"), protocol.Tick(["gw1"], 0.0)) == ["queue"]
    ended = protocol.Received("gw1", protocol.Ended(1, Attempt("", "passed"), []))
    assert after(starts("gw1", 1), ended) == ["AnnounceStart", "Publish"]
    assert after(protocol.Published("gw1", "settled")) == ["shutdown"]
    assert after(protocol.Received("gw1", protocol.Finished())) == ["Release"]
    assert after(protocol.Exited("gw1", CLEAN)) == ["Finish"]
