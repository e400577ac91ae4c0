"""The live queue's balance beside a fixed plan and pytest-split, and its cost for each test.

Needs valkey-server or redis-server, valkey, pytest-split, and GPUSHARD_CORPUS as for balance.py.
The simulation claims from a real server with the real code, and only its clock is made up.

It plans 8 shards from a suite's older timings, and plays the newer ones. Tests have no fixtures,
and shards have one worker. A figure is the last finish divided by the ideal, at which all runners
would end together, over 21 draws with balance.py's noise. Uneven runners start at times that are
spread over a third of the run, and one is half as fast. The queue runs files that were recorded as
skipped first, a rule that came from localstack's data.

As a check, three real pytest processes sleep through 120 tests on uneven runners. For the cost, 64
client processes take 100,000 tests of 50 ms from the server on loopback.
"""

import heapq
import json
import multiprocessing
import random
import shutil
import socket
import statistics
import subprocess
import sys
import time
import uuid
from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple

from balance import STALE_SUITES, gpushard_owners, read_corpus, split_owners, with_noise
from common import check_targets, print_table, run_gpushard, scratch_project

from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.live_queue.choice import Chooser, lay_out
from pytest_gpushard.live_queue.server import Member, Server
from pytest_gpushard.model import FileTimings, PlanRecord, TimingTable
from pytest_gpushard.runner.core.balance import Costs, make_units
from pytest_gpushard.work import PARALLEL, Manifest

SHARDS, DRAWS = 8, 21
EVEN, UNEVEN = "together, equal", "spread, one slow"
TARGETS = {EVEN: 1.02, UNEVEN: 1.05}
CLIENTS, TESTS, MAX_MILLISECONDS = 64, 100_000, 1.0
TEST_SECONDS = 0.05
MAX_DISAGREEMENT = 0.05


class Runner(NamedTuple):
    start: float
    speed: float


@contextmanager
def server_on_loopback():
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        sys.exit("This benchmark needs valkey-server or redis-server.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if b"Ready to accept" in line)
        try:
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


def layout_for(recorded, owners):
    files = defaultdict(dict)
    for key, seconds in recorded.items():
        file, name = split_key(key)
        files[file][name] = seconds
    costs = Costs(TimingTable({file: FileTimings(tests) for file, tests in files.items()}))
    manifest = Manifest(PlanRecord(""), [], list(owners), owners=list(owners.values()))
    units = make_units(manifest, dict(enumerate(map(costs.test, owners))), "load", Globs(()))
    return lay_out(manifest, {PARALLEL: units}, costs.setup, 1)


def member_of(queue, shard, num_shards):
    return Member(queue, str(shard), Chooser(queue.layout, shard, num_shards, lambda unit: 0.0))


def simulate(url, layout, actual, runners):
    """Return the last finish, and on how many shards a file ran on average."""
    queue = Server(url).open(uuid.uuid4().hex, lambda: layout)
    members = [member_of(queue, shard, len(runners)) for shard in range(1, len(runners) + 1)]
    idle = sorted((runner.start, at, []) for at, runner in enumerate(runners))
    last, ran, pairs = 0.0, [], set()
    while idle:
        now, at, finished = heapq.heappop(idle)
        for unit in finished:
            members[at].finish(unit)
        if units := members[at].claim(PARALLEL):
            keys = [layout.keys[test] for unit in units for test in layout.units[unit]]
            ran += keys
            pairs |= {(split_key(key)[0], at) for key in keys}
            end = now + sum(map(actual.get, keys)) / runners[at].speed
            last = max(last, end)
            heapq.heappush(idle, (end, at, units))
        else:
            members[at].leave(is_clean=True)
    assert sorted(ran) == sorted(actual)
    return last, len(pairs) / len({file for file, _ in pairs})


def fixed_finish(owners, actual, runners):
    loads = Counter()
    for key, shard in owners.items():
        loads[shard] += actual[key]
    pairs = zip(sorted(loads), runners, strict=True)
    return max(runner.start + loads[shard] / runner.speed for shard, runner in pairs)


def ideal_finish(actual, runners):
    """When all would end if work could be divided at will, or else when the longest test would."""
    work = sum(actual.values()) + sum(each.start * each.speed for each in runners)
    return max(work / sum(each.speed for each in runners), *actual.values())


def draw_runners(kind, actual, count, seed):
    """Starts are spread evenly over a third of the run, which itself gets longer by that."""
    if kind == EVEN:
        return [Runner(0.0, 1.0)] * count
    chance = random.Random(seed)
    shares = chance.sample([at / (count - 1) / 3 for at in range(count)], count)
    speeds = chance.sample([0.5] + [1.0] * (count - 1), count)
    pairs = list(zip(shares, speeds, strict=True))
    run = sum(actual.values()) / sum(speed * (1 - share) for share, speed in pairs)
    return [Runner(share * run, speed) for share, speed in pairs]


def spread(ratios):
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compare_balance(url):
    rows, targets = [], {}
    for suite in STALE_SUITES:
        older, actual = (read_corpus(f"durations/{suite}{age}.json.gz") for age in (".older", ""))
        ratios, files = defaultdict(lambda: defaultdict(list)), defaultdict(list)
        for seed in range(DRAWS):
            recorded = with_noise(older, seed)
            plan = gpushard_owners(recorded, actual, SHARDS)
            peer = split_owners("least_duration", recorded, actual, SHARDS)
            for kind in TARGETS:
                runners = draw_runners(kind, actual, SHARDS, seed)
                last, shards_per_file = simulate(url, layout_for(recorded, plan), actual, runners)
                ends = [last, *(fixed_finish(each, actual, runners) for each in (plan, peer))]
                for column, end in enumerate(ends):
                    ratios[kind][column].append(end / ideal_finish(actual, runners))
                files[kind].append(shards_per_file)
        for kind, target in TARGETS.items():
            cells = map(spread, ratios[kind].values())
            rows.append([suite, kind, *cells, f"{statistics.median(files[kind]):.2f}"])
            ours = statistics.median(ratios[kind][0])
            targets[f"{suite}, {kind}: {ours:.3f}, at most {target}"] = ours <= target
    print_table(["suite", "runners", "queue", "fixed", "pytest-split", "shards per file"], rows)
    return targets


SLEEPER = """
import json, os, pathlib, time
import pytest

@pytest.fixture
def sleep(request):
    run = json.loads(pathlib.Path("run.json").read_text())
    time.sleep(run["seconds"][request.node.nodeid] / float(os.environ["SPEED"]))
    with open("ends.log", "a") as log:
        print(time.time(), file=log)

def pytest_collection_finish():
    time.sleep(max(float(os.environ["START"]) - time.time(), 0))
"""


def compare_with_real_processes(url):
    """Three real shards sleep through 120 tests. Their start-up is over before the clock starts."""
    chance = random.Random(0)
    keys = [f"tests/test_{file}.py::test_{test}" for file in range(12) for test in range(10)]
    recorded = {key: 0.2 * chance.lognormvariate(0, 0.8) for key in keys}
    actual = {key: seconds * chance.lognormvariate(0, 0.4) for key, seconds in recorded.items()}
    runners = draw_runners(UNEVEN, actual, 3, 0)
    layout = layout_for(recorded, gpushard_owners(recorded, keys, 3))
    simulated = simulate(url, layout, actual, runners)[0] / ideal_finish(actual, runners)
    with scratch_project() as project:
        (project / "conftest.py").write_text(SLEEPER)
        (project / ".test_durations").write_text(json.dumps(recorded))
        (project / "run.json").write_text(json.dumps({"seconds": actual}))
        for file, name in map(split_key, keys):
            with (project / file).open("a") as source:
                print(f"def {name}(sleep): pass", file=source)
        began = time.time() + 5
        shards = [
            subprocess.Popen(
                [sys.executable, "-m", "pytest", f"--shard={at}/3", f"--gpushard-queue={url}"],
                cwd=project,
                env={"START": str(began + runner.start), "SPEED": str(runner.speed)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            for at, runner in enumerate(runners, 1)
        ]
        assert [each.wait() for each in shards] == [0, 0, 0]
        run_gpushard(project, "merge")
        last = max(map(float, (project / "ends.log").read_text().split())) - began
    real = last / ideal_finish(actual, runners)
    verdict = f"real processes give {real:.3f}, and their simulation {simulated:.3f}"
    return {verdict: abs(real - simulated) <= MAX_DISAGREEMENT}


def drain(url, shard, barrier, results):
    """Join, and run tests that are long enough for each to be reported in a call of its own."""
    started = time.process_time()
    member = member_of(Server(url).open("cost", None), shard, CLIENTS)
    barrier.wait()
    count, waited = 0, 0.0
    while True:
        asked = time.perf_counter()
        units = member.claim(PARALLEL)
        waited += time.perf_counter() - asked
        if not units:
            break
        for unit in units:
            time.sleep(TEST_SECONDS)
            member.finish(unit)
        count += len(units)
    member.leave(is_clean=True)
    used = time.process_time() - started
    barrier.wait()  # Exiting would take the cores from the clients that still run.
    results.put((count, waited, used, member.error))


def measure_cost(url):
    import valkey

    def server_seconds():
        used = valkey.Valkey.from_url(url).info("cpu")
        return used["used_cpu_user"] + used["used_cpu_sys"]

    chance = random.Random(0)
    keys = [f"test_{test // 200}.py::test_{test}" for test in range(TESTS)]
    recorded = {key: chance.lognormvariate(-2, 1) for key in keys}
    owners = gpushard_owners(recorded, keys, CLIENTS)
    before = server_seconds()
    Server(url).open("cost", lambda: layout_for(recorded, owners))
    barrier, results = multiprocessing.Barrier(CLIENTS), multiprocessing.Queue()
    for shard in range(1, CLIENTS + 1):
        multiprocessing.Process(target=drain, args=(url, shard, barrier, results)).start()
    counts, waits, cpu, errors = zip(*(results.get() for _ in range(CLIENTS)), strict=True)
    assert (sum(counts), any(errors)) == (TESTS, False)
    seconds = [sum(waits), sum(cpu), server_seconds() - before]
    waiting, clients, server = (1000 * each / TESTS for each in seconds)
    print()
    print_table(
        ["ms for each test: waiting for a claim", "CPU of all clients", "CPU of the server"],
        [[f"{each:.3f}" for each in (waiting, clients, server)]],
    )
    cost = max(waiting, clients + server)  # A client uses CPU time while it waits.
    return {f"{cost:.2f} ms for each test, under {MAX_MILLISECONDS}": cost < MAX_MILLISECONDS}


def main():
    with server_on_loopback() as url:
        cost = measure_cost(url)
        print()
        check_targets(compare_balance(url) | compare_with_real_processes(url) | cost)


if __name__ == "__main__":
    main()
