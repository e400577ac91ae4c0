"""Draw a scenario from a seed: a small suite, its faults, its options and its mishaps."""

import random
from dataclasses import dataclass, field

FAULTS = ("fail", "skip", "xfail", "crash", "exit", "kill", "hang", "dead", "stop")
DEADLY = ("crash", "exit", "kill", "hang")
TEST_POINTS = ("before", "setup", "call", "call", "call", "teardown", "after")
SHARED_POINTS = ("shared-setup", "shared-teardown")
PROCESS_POINTS = ("conftest", "import", "sessionfinish", "unconfigure", "atexit")
SCOPES = ("class", "module", "package", "session")
PARAMETERS = {
    "none": None,
    "plain": "[{values}]",
    "tuples": "[(v, 16) for v in [{values}]]",
    "set": "{{(v, 16) for v in [{values}]}}",
    "list of set": "list({{(v, 16) for v in [{values}]}})",
    # As with a set of objects, whose order follows their addresses.
    "shuffled": "shuffled([Case(v) for v in [{values}]])",
}
UNSTABLE_ORDERS = ("list of set", "shuffled")
MISHAPS = ("lost", "cut", "stale", "rerun", "second command", "kill controller")
QUEUE_MISHAPS = ("", "killed", "paused", "restarted server", "rerun", "lost")
TRIES = 3
WORLDS = ("package", "variable", "data", "code")
RESUMES = ("resume", "resume", "resume twice", "kill controller and resume")


@dataclass
class Function:
    file: str
    name: str
    parameters: str
    values: list
    fixtures: list
    mark: str
    in_class: bool
    quarantined: bool

    @property
    def labels(self):
        """What each of its tests calls itself in the log, whatever its id."""
        return [f"{self.name}:{value}" for value in self.values]

    @property
    def key(self):
        return f"{self.file}::{'TestAll::' * self.in_class}{self.name}"


@dataclass
class Scenario:
    seed: int
    functions: list
    shards: int
    workers: int
    options: list
    in_ci: bool
    has_timings: bool
    faults: list = field(default_factory=list)
    """Each has a point, a target, and what happens at each visit. The last entry repeats."""
    mishap: str = ""
    unlucky_shard: int = 1
    new: str = ""
    """The name of a function that is added after the timings are recorded."""
    has_queue: bool = False
    world: str = ""
    """The input that changes from "old" to "newer" after the first attempts."""
    needs: dict = field(default_factory=dict)
    """By label, the values of that input with which a test that reads it passes."""
    resumes_all: bool = True
    """False if only the unlucky shard is run again."""

    @property
    def must_be_green(self):
        is_unstable = any(each.parameters in UNSTABLE_ORDERS for each in self.functions)
        is_cut = is_unstable and self.shards > 1
        return (
            not self.faults
            and not self.world
            and self.mishap in ("", "rerun", "resume", "resume twice")
            and not is_cut
        )


def draw(seed):
    """Return the scenario of ``draw_still``, in which the world may change between attempts."""
    scenario, chance = draw_still(seed), random.Random(f"world {seed}")
    if any("pollute" in each["visits"] for each in scenario.faults):
        # Two workers might part the polluter from its victim, even in a full run.
        if scenario.workers < 2 and not scenario.has_queue:
            scenario.mishap = "resume"
    elif chance.random() < 0.35:
        _change_the_world(chance, scenario)
    return scenario


def _change_the_world(chance, scenario):
    scenario.world, scenario.resumes_all = chance.choice(WORLDS), chance.random() < 0.5
    scenario.mishap = "rerun" if scenario.has_queue else chance.choice(("rerun", *RESUMES))
    if chance.random() < 0.7:
        scenario.faults = []
    strict = [each for each in scenario.functions if each.mark != "xfail" and not each.quarantined]
    labels = [label for each in strict for label in each.labels]
    for label in chance.sample(labels, min(len(labels), chance.randint(1, 2))):
        scenario.needs[label] = chance.choice((["old"], ["old"], ["newer"], ["old", "newer"]))


def draw_still(seed):
    """Add a new draw at the end, so that it changes no other draw of a seed."""
    chance = random.Random(seed)
    functions = [_function(chance, number) for number in range(chance.randint(2, 5))]
    shards, workers = chance.choice((1, 1, 2, 2, 3)), chance.choice((0, 1, 1, 1, 2, 2))
    options = [f"-n{workers}", f"--reruns={chance.choice((0, 1, 1, 2, 2))}"]
    if workers:
        options.append(f"--dist={chance.choice(('load', 'load', 'loadfile', 'loadgroup'))}")
    scenario = Scenario(
        seed, functions, shards, workers, options, chance.random() < 0.5, chance.random() < 0.3
    )
    scenario.faults = [_fault(chance, scenario) for _ in range(chance.choice((0, 1, 1, 1, 2, 3)))]
    if chance.random() < 0.25:
        scenario.mishap = chance.choice(MISHAPS)
    scenario.unlucky_shard = chance.randint(1, shards)
    options.append(f"--gpushard-preload={chance.choice(('auto', 'auto', 'off'))}")
    if chance.randrange(4) == 2 and not scenario.mishap:
        scenario.mishap = chance.choice(RESUMES)
    if chance.random() < 0.25:
        options.append("--gpushard-order=failures-first")
    # A CI run would need a commit's date, and these projects have no git.
    if chance.random() < 0.3 and not scenario.in_ci:
        options.append("--gpushard-store=../store")
    if chance.randrange(3) == 1 and scenario.has_timings and scenario.mishap != "stale":
        scenario.new = chance.choice(functions).name
        options.append(f"--gpushard-repeat-new={TRIES}")
        for fault in scenario.faults:
            if chance.random() < 0.5:  # It then strikes in a later try.
                fault["visits"].insert(0, "")
    if chance.random() < 0.2:
        options.append("--gpushard-compile-ahead")
    if seed % 10 in (5, 6):  # By the seed, since a queue changes what the other draws mean.
        _add_queue(chance, scenario)
    if seed % 20 in (9, 16):
        _plant_polluter(chance, scenario)
    return scenario


def _plant_polluter(chance, scenario):
    """Make one test fail all later ones in its process. Its id must mean the same in a trial."""
    # Only a worker records its hash seed, and a queue's ids follow that of another shard.
    has_seed = scenario.workers and not scenario.has_queue
    unstable = ("shuffled",) if has_seed else ("set", *UNSTABLE_ORDERS)
    stable = [each for each in scenario.functions if each.parameters not in unstable]
    if stable:
        label = chance.choice(chance.choice(stable[:2]).labels)
        scenario.faults = [{"point": "call", "target": label, "visits": ["pollute"]}]
        scenario.mishap = ""


def _add_queue(chance, scenario):
    scenario.has_queue, scenario.mishap = True, chance.choice(QUEUE_MISHAPS)
    scenario.shards = max(scenario.shards, chance.choice((2, 3)))
    scenario.workers = scenario.workers or 1
    del scenario.faults[1:]


def _function(chance, number):
    parameters = chance.choice(("none", "none", "none", *PARAMETERS))
    return Function(
        file=f"test_{chance.choice('ab')}.py",
        name=f"test_{number}",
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
    return {"point": point, "target": target, "visits": [first, then]}


def source_of(file, functions):
    """Return the text of one test file."""
    lines = [
        "import pytest",
        "from conftest import Case, shuffled, visit",
        f"visit('import', {file!r})",
    ]
    own = [each for each in functions if each.file == file]
    lines += [line for each in own if not each.in_class for line in _definition(each)]
    if methods := [line for each in own if each.in_class for line in _definition(each)]:
        lines += ["class TestAll:", *(f"    {line}" for line in methods)]
    return "\n".join(lines) + "\n"


def _definition(function):
    arguments = ["self"] * function.in_class + [f"{scope}_fixture" for scope in function.fixtures]
    if function.mark:
        yield f"@pytest.mark.{function.mark}"
    if template := PARAMETERS[function.parameters]:
        values = template.format(values=", ".join(map(repr, function.values)))
        yield f"@pytest.mark.parametrize('case', {values})"
        arguments.append("case")
    yield f"def {function.name}({', '.join([*arguments, 'body'])}): body()"
