"""Draw a scenario from a seed. A seed's scenario changes whenever this module does."""

import random
from dataclasses import replace

from tests.loop.scenario import (
    DEADLY,
    PARAMETERS,
    PROCESS_POINTS,
    RESUMES,
    TRIES,
    UNSTABLE_ORDERS,
    Fault,
    Function,
    Scenario,
)

FAULTS = ("fail", "skip", "xfail", "crash", "exit", "kill", "hang", "dead", "stop")
TEST_POINTS = ("before", "setup", "call", "call", "call", "teardown", "after")
SHARED_POINTS = ("shared-setup", "shared-teardown")
SCOPES = ("class", "module", "package", "session")
MISHAPS = ("lost", "cut", "stale", "rerun", "second command", "kill controller")
QUEUE_MISHAPS = ("", "killed", "paused", "restarted server", "rerun", "lost")
WORLDS = ("package", "variable", "data", "code")


def draw(seed):
    return replace(_draw(seed), is_drawn=True)


def _draw(seed):
    chance = random.Random(seed)
    functions = [_function(chance, number) for number in range(chance.randint(2, 5))]
    scenario = Scenario(
        functions,
        shards=chance.choice((1, 1, 2, 2, 3)),
        workers=chance.choice((0, 1, 1, 1, 2, 2)),
        in_ci=chance.random() < 0.5,
        has_timings=chance.random() < 0.4,
        seed=seed,
        coverage=chance.choice(("",) * 7 + ("full", "full", "short")),
    )
    scenario.faults = [_fault(chance, scenario) for _ in range(chance.choice((0, 1, 1, 1, 2, 3)))]
    scenario.unlucky_shard = chance.randint(1, scenario.shards)
    scenario.unlucky_test = chance.choice(scenario.labels)
    if chance.random() < 0.45:
        scenario.mishap = chance.choice(chance.choice((MISHAPS, RESUMES)))
    _add_options(chance, scenario)
    if scenario.has_history:
        _change_the_tests(chance, scenario)
    if chance.random() < 0.2:
        _add_queue(chance, scenario)
    if chance.random() < 0.1:
        _plant_polluter(chance, scenario)
    elif chance.random() < 0.35:
        _change_the_world(chance, scenario)
    _use_the_gpu(chance, scenario)
    if chance.random() < 0.12:
        return _at_night(chance, scenario)
    if chance.random() < 0.15:
        return _after_an_edit(chance, scenario)
    return scenario


def _add_options(chance, scenario):
    options = scenario.options
    options.append(f"--reruns={chance.choice((0, 1, 1, 2, 2))}")
    if scenario.workers:
        options.append(f"--dist={chance.choice(('load', 'load', 'loadfile', 'loadgroup'))}")
    options.append(f"--gpushard-preload={chance.choice(('auto', 'auto', 'off'))}")
    if chance.random() < 0.25:
        options.append("--gpushard-order=failures-first")
    # A CI run would need a commit's date, and these projects have no git.
    if chance.random() < 0.3 and not scenario.in_ci:
        options.append("--gpushard-store=../store")
    if chance.random() < 0.2:
        options += ["--gpushard-compile-ahead", "--gpushard-cache-dir=kept"]


def _use_the_gpu(chance, scenario):
    if chance.random() < 0.3:
        for function in scenario.functions:
            function.gib = chance.choice((0, 1, 30, 60))
    if chance.random() < 0.2:
        scenario.autotune = chance.choice(("reuse", "reuse", "first"))


def _after_an_edit(chance, scenario):
    """Select the tests that a changed input affects. Some of those that read it now fail."""
    world, labels = chance.choice(WORLDS), scenario.labels
    # Plain pytest knows nothing of quarantine.
    functions = [replace(each, quarantined=False, gib=0) for each in scenario.functions]
    readers = chance.sample(labels, min(len(labels), chance.randint(1, 2)))
    return Scenario(
        functions,
        shards=scenario.shards,
        workers=scenario.workers,
        has_timings=True,
        world=world,
        needs={label: chance.choice((["old"], ["old", "newer"])) for label in readers},
        selects=True,
    )


def _at_night(chance, scenario):
    """Run the suite in a mode that looks for hidden bugs, with one that only this mode shows."""
    night = Scenario(
        [each for each in scenario.functions if each.parameters not in UNSTABLE_ORDERS]
        or [Function("test_0")],
        shards=scenario.shards,
        workers=max(scenario.workers, 1),
        options=[f"--reruns={chance.choice((0, 2))}"],
        in_ci=scenario.in_ci,
        has_timings=scenario.has_timings,
        night=chance.choice(("stress", "sanitize")),
    )
    if chance.random() < 0.7:
        kind = "unlucky" if night.night == "stress" else "overrun"
        point = chance.choice(("setup", "call", "teardown"))
        night.faults = [Fault(point, chance.choice(night.labels), [kind])]
    return night


def _change_the_tests(chance, scenario):
    """Add a function or move a file. Either way, the run is to repeat exactly the new tests."""
    change, function = chance.choice(("", "new", "moved")), chance.choice(scenario.functions)
    if change:
        scenario.options.append(f"--gpushard-repeat-new={TRIES}")
    if change == "moved":
        scenario.moved = function.file
    elif change == "new":
        scenario.new = function.name
        for fault in scenario.faults:
            if chance.random() < 0.5:  # It then strikes in a later try.
                fault.visits.insert(0, "")


def _change_the_world(chance, scenario):
    scenario.world, scenario.resumes_all = chance.choice(WORLDS), chance.random() < 0.5
    scenario.mishap = "rerun" if scenario.has_queue else chance.choice(("rerun", *RESUMES))
    if chance.random() < 0.7:
        scenario.faults = []
    strict = [each for each in scenario.functions if each.mark != "xfail" and not each.quarantined]
    labels = [label for each in strict for label in each.labels]
    for label in chance.sample(labels, min(len(labels), chance.randint(1, 2))):
        scenario.needs[label] = chance.choice((["old"], ["old"], ["newer"], ["old", "newer"]))


def _plant_polluter(chance, scenario):
    """Make one test fail all later ones in its process. Its id must mean the same in a trial."""
    # Only a worker records its hash seed, and a queue's ids follow that of another shard.
    has_seed = scenario.workers and not scenario.has_queue
    unstable = ("shuffled", "rotated") if has_seed else ("set", *UNSTABLE_ORDERS)
    stable = [each for each in scenario.functions if each.parameters not in unstable]
    if stable:
        label = chance.choice(chance.choice(stable[:2]).labels)
        scenario.faults = [Fault("call", label, ["pollute"])]
        # Two workers might part the polluter from its victim, even in a full run.
        can_resume = scenario.workers < 2 and not scenario.has_queue
        scenario.mishap = chance.choice(("", "resume")) if can_resume else ""


def _add_queue(chance, scenario):
    scenario.has_queue, scenario.mishap = True, chance.choice(QUEUE_MISHAPS)
    scenario.shards = max(scenario.shards, chance.choice((2, 3)))
    if not scenario.workers:
        scenario.options.append("-n0")  # A queue makes one worker of that.
        scenario.workers = 1
    del scenario.faults[1:]


def _function(chance, number):
    parameters = chance.choice(("none", "none", "none", *PARAMETERS))
    return Function(
        name=f"test_{number}",
        file=f"test_{chance.choice('ab')}.py",
        parameters=parameters,
        values=[f"v{n}" for n in range(1 if parameters == "none" else chance.randint(2, 5))],
        fixtures=chance.sample(SCOPES, chance.choice((0, 1, 1, 2))),
        mark=chance.choice(("", "", "", "", "serial", "xfail", "xdist_group('g')", "flaky(1)")),
        in_class=chance.random() < 0.3,
        quarantined=chance.random() < 0.2,
    )


def _fault(chance, scenario):
    function = chance.choice(scenario.functions)
    where = chance.choice(("test",) * 5 + ("shared", "shared", "process"))
    kinds = FAULTS
    if where == "shared" and function.fixtures:
        point, target = chance.choice(SHARED_POINTS), chance.choice(function.fixtures)
        kinds = ("fail", "dead", *DEADLY)
    elif where == "process":
        point = chance.choice(PROCESS_POINTS)
        target = function.file if point == "import" else ""
        kinds = ("crash", "kill") if point == "atexit" else ("fail", "crash", "kill")
        if point in ("conftest", "import"):
            kinds += ("exit",)
    else:
        point, target = chance.choice(TEST_POINTS), chance.choice(function.labels)
        if point in ("before", "after"):
            kinds = ("fail", *DEADLY)
    if not scenario.workers:  # Only another process can end a hang.
        kinds = tuple(kind for kind in kinds if kind != "hang")
    first = chance.choice([kind for kind in kinds if kind not in ("skip", "xfail")])
    dodges = [kind for kind in kinds if kind in ("skip", "xfail")]
    then = chance.choice(["", "", first, chance.choice(kinds), *dodges])
    return Fault(point, target, [first, then])
