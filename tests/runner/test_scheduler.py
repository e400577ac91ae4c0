"""Drive the pure scheduler with simulated workers that crash, hang and retire at random."""

from collections import Counter, deque
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpushard.model import PlanRecord, TimingTable
from pytest_gpushard.runner.core import protocol
from pytest_gpushard.runner.core.balance import Costs, Machine, allocate
from pytest_gpushard.runner.core.scheduler import Scheduler
from pytest_gpushard.runner.core.slots import SchedulerConfig
from pytest_gpushard.work import (
    PARALLEL,
    REGRESSION,
    SERIAL,
    GpuMemory,
    Manifest,
    Needs,
    Observation,
)

TIMEOUT = 1000.0
GPUS = (0, 1, 2, 3, 4)
KILLED = protocol.ProcessEnd("was killed by SIGSEGV")
CLEAN = protocol.ProcessEnd("exited with status 0", is_clean=True)
IN_TESTS = ("crash", "hang", "poisoned", "oom", "failed")
ELSEWHERE = ("crash-starting", "crash-idle", "crash-leaving")


class FakeWorker:
    """Behaves like WorkerLoop. Commands and messages wait in queues, so that they can cross."""

    def __init__(self, name, start, world):
        self.name, self.slot, self.world = name, start.slot, world
        self.gpus = set(start.launch.devices)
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
            seen = Observation("failed" if fault else "passed", {"cause": cause}, 0.0, 1.0)
            waits = bool(fault and self.world.stop_after)
            self.say(protocol.Ended(seen, [], has_failed_report=bool(fault), awaits_answer=waits))
            self.state = "idle"


class World:
    """A controller that performs the scheduler's actions on fake workers, in a random order."""

    def __init__(self, manifest, slots, faults, seed, stop_after=None, source=None, room=None):
        """``room`` is a machine whose memory is known, and what the tests take of it."""
        self.machine, self.known = room or (Machine(slots, GPUS, GPUS), GpuMemory())
        self.manifest, self.faults, self.random = manifest, faults, Random(seed)
        self.stop_after, self.source = stop_after, source
        self.scheduler = Scheduler(
            SchedulerConfig(slots, timeout=TIMEOUT), Costs(TimingTable()), source
        )
        self.now, self.phase = 0.0, PARALLEL
        self.workers, self.launched, self.released = {}, [], []
        self.verdicts, self.failures, self.finishes = Counter(), [], 0
        self._inputs = deque()
        self.slots = slots
        self.scheduler.dispatcher.gpu_memory = self.known
        for start in self.scheduler.dispatcher.first_starts(self.machine):
            self._launch(start)
        self._drain()

    def happens(self, fault):
        return fault in self.faults and self.random.random() < 0.15

    def note_start(self, worker):
        assert self.phase >= self.manifest.phases.get(worker.running, PARALLEL)
        needs = self.manifest.round_of(worker.running).needs
        if needs.gpus:
            others = (each.gpus for each in self.workers.values() if each is not worker)
            assert len(worker.gpus) == needs.gpus
            assert all(map(worker.gpus.isdisjoint, others)), "its GPUs are its own"
        elif self.phase != PARALLEL:
            assert worker.gpus == set(self.machine.gpus)
        elif self.known.peaks:
            # A process keeps its context, and all that its largest test has taken, until it exits.
            held = [
                self.known.context + max(map(self._peak_of, each.ran), default=0)
                for each in self.workers.values()
                if each.gpus == worker.gpus
            ]
            taken = max(held) * len(held) if self.machine.caps_memory else sum(held)
            assert taken <= self.machine.memory or len(held) == 1
        if self.phase != PARALLEL and (needs.alone or not needs.gpus):
            assert len(self.workers) == 1
        assert worker.ran.count(worker.running) == 1, "a retry needs a fresh process"

    def _peak_of(self, test):
        return self.known.peaks.get(self.manifest.keys[test], 0)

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
        scheduler = self.scheduler.dispatcher
        if isinstance(event, protocol.Ready) and (
            scheduler.has_begun or scheduler.all_have_collected
        ):
            self._inputs.append(protocol.Begin())

    def _exit(self, event):
        self.released.remove(event)
        del self.workers[event.worker]
        self._inputs.append(event)

    def _launch(self, start):
        slot = start.slot
        assert slot < self.slots
        assert slot not in [each.slot for each in self.workers.values()], "its GPU is still in use"
        name = f"gw{len(self.launched)}"
        self.workers[name] = FakeWorker(name, start, self)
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
                self._launch(action)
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
        assert action.started.nodeid == self.manifest.keys[action.test]
        assert action.test in self.workers[action.worker].ran
        may_rerun = action.reruns_used < action.started.retry.reruns
        decision = action.decision or ("retry-fresh" if may_rerun else "settled")
        if decision == "settled":
            self.verdicts[action.test] += 1
            if self.verdicts.total() == self.stop_after:
                self._inputs.append(protocol.Stopping())
        if action.awaits_answer:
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
    some_gpus = st.builds(Needs, st.integers(1, 3), st.sampled_from([False, False, True]))
    needs = draw(st.dictionaries(tests, some_gpus, max_size=8))
    phases |= dict.fromkeys(needs, SERIAL)
    return Manifest(PlanRecord("plan"), [], keys, phases, groups, needs=needs)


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
    units = {(manifest.round_of(test), manifest.groups.get(test, test)) for test in manifest.phases}
    later = sum(
        1 if needs.alone else min(count, slots, len(GPUS) // needs.gpus)
        for (_, needs), count in Counter(own for own, _ in units).items()
    )
    assert len(world.launched) == slots + later
    assert all(each.saw_no_next for each in world.launched if each.ran)
    homes = {
        (manifest.groups[test], manifest.round_of(test), worker.name)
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


def parallel_only(manifest):
    return manifest._replace(phases={}, needs={})


@settings(max_examples=100)
@given(manifests(), slot_counts, st.sets(st.sampled_from(IN_TESTS)), seeds, st.data())
def test_tests_that_do_not_fit_never_share_a_gpu(manifest, slots, faults, seed, data):
    manifest, gpus = parallel_only(manifest), GPUS[: data.draw(st.integers(1, 2))]
    sizes = st.sampled_from([0, 1, 19, 25, 39, 60, 79, 90])
    known = GpuMemory({key: data.draw(sizes) for key in manifest.keys}, context=1)
    machine = Machine(slots, gpus, gpus, memory=80, caps_memory=data.draw(st.booleans()))
    source = data.draw(st.sampled_from([None, FakeSource(seed)]))
    world = World(manifest, slots, faults, seed, source=source, room=(machine, known))
    world.play()
    revoked = source.revoked if source else set()
    assert world.verdicts.keys() | revoked == set(range(len(manifest.keys)))
    assert (set(world.verdicts.values()) <= {1}, world.failures) == (True, [])
    if not faults and not source:
        for group in set(manifest.groups.values()):
            tied = sorted(test for test, own in manifest.groups.items() if own == group)
            assert tied in ([test for test in each.ran if test in tied] for each in world.launched)


@pytest.mark.parametrize(
    ("gib", "changes", "workers"),
    [
        ([17] * 30 + [3] * 30, {}, 4),
        ([70] + [1] * 30, {}, 4),
        ([45, 45] + [1] * 30, {}, 4 + 1),
        ([70] + [25] * 200, {}, 4 + 1 + 3),
        ([70] + [25] * 4, {}, 4 + 1),  # A round for the last of them would not pay.
        ([45] * 4, {"gpus": (0, 1)}, 4 + 2),
        ([45] * 4, {"gpus": (0, 1, 2, 3)}, 4),
        ([45] * 4, {"gpus": (0, 1, 2, 3), "spreads": False}, 4),
        ([45] * 4, {"memory": 0}, 4),
    ],
)
def test_workers_are_started_again_only_for_tests_that_do_not_fit(gib, changes, workers):
    peaks = {f"test_a.py::test_{number}": size << 30 for number, size in enumerate(gib)}
    machine = Machine(4, (0,), memory=80 << 30)._replace(**changes)
    world = World(
        Manifest(PlanRecord("plan"), [], [*peaks]), 4, (), 0, room=(machine, GpuMemory(peaks))
    )
    if changes.keys() & {"spreads", "memory"}:  # Nobody can tell what fits.
        world.known = GpuMemory()
    world.play()
    assert (len(world.launched), world.verdicts.total()) == (workers, len(gib))


@given(st.integers(1, 9), st.integers(1, 8), st.data())
def test_the_allocator_fills_the_machine_and_gives_no_gpu_twice(workers, count, data):
    gpus, wanted = tuple(range(count)), data.draw(st.integers(1, count))
    machine = Machine(workers, gpus, gpus)
    shares = [launch.devices for launch in allocate(Needs(wanted), machine)]
    assert len(shares) == min(workers, count // wanted)
    assert len({gpu for share in shares for gpu in share}) == wanted * len(shares)
    for doubt in ({"spreads": False}, {"pins": {1: (0,)}}, {"keeps_apart": False}):
        assert len(allocate(Needs(wanted), machine._replace(**doubt))) == 1


@given(st.integers(2, 9), st.integers(1, 8))
def test_the_allocator_spreads_parallel_workers_evenly(workers, count):
    launches = allocate(Needs(), Machine(workers, tuple(range(count))))
    users = Counter(launch.devices for launch in launches)
    assert (users.total(), len(users)) == (workers, min(workers, count))
    assert max(users.values()) - min(users.values()) <= 1
    assert all(launch.sharers == users[launch.devices] for launch in launches)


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
    ended = protocol.Received("gw1", protocol.Ended(Observation("passed", {}, 0.0), []))
    assert after(starts("gw1", 1), ended) == ["AnnounceStart", "Publish", "shutdown"]
    assert after(protocol.Received("gw1", protocol.Finished())) == ["Release"]
    assert after(protocol.Exited("gw1", CLEAN)) == ["Finish"]
