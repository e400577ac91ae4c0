"""Describe a scenario: a small suite, its faults, its options and its mishaps."""

from dataclasses import dataclass, field

DEADLY = ("crash", "exit", "kill", "hang")
PROCESS_POINTS = ("conftest", "import", "sessionfinish", "unconfigure", "atexit")
PARAMETERS = {
    "none": None,
    "plain": "[{values}]",
    "tuples": "[(v, 16) for v in [{values}]]",
    "set": "{{(v, 16) for v in [{values}]}}",
    "list of set": "list({{(v, 16) for v in [{values}]}})",
    # As with a set of objects, whose order follows their addresses.
    "shuffled": "shuffled([Case(v) for v in [{values}]])",
    # As with a set under another hash seed, except that every value is sure to get another id.
    "rotated": "rotated([(v, 16) for v in [{values}]])",
    "secret": "[f'{{v}}-{{TOKEN}}' for v in [{values}]]",
}
UNSTABLE_ORDERS = ("list of set", "shuffled", "rotated")
RESUMES = ("resume", "resume twice", "kill controller and resume")
TRIES = 3


@dataclass
class Function:
    name: str
    file: str = "test_a.py"
    parameters: str = "none"
    values: list = field(default_factory=lambda: ["v0"])
    fixtures: list = field(default_factory=list)
    mark: str = ""
    in_class: bool = False
    quarantined: bool = False
    gib: int = 0
    """The GPU memory that each of its tests takes."""

    @property
    def labels(self):
        """What each of its tests calls itself in the log, whatever its id."""
        return [f"{self.name}:{value}" for value in self.values]

    @property
    def key(self):
        return f"{self.file}::{'TestAll::' * self.in_class}{self.name}"


@dataclass
class Fault:
    point: str
    target: str
    visits: list
    """What happens at each visit of that point. The last entry repeats."""


@dataclass
class Scenario:
    functions: list
    shards: int = 1
    workers: int = 1
    options: list = field(default_factory=list)
    in_ci: bool = False
    has_timings: bool = False
    faults: list = field(default_factory=list)
    mishap: str = ""
    unlucky_shard: int = 1
    unlucky_test: str = ""
    """The label of the test in which a mishap kills or pauses the controller."""
    seed: int = 0
    """Chooses where a receipt is cut, and which victim of a polluter is bisected."""
    new: str = ""
    """The name of a function that is added after the timings are recorded."""
    moved: str = ""
    """A test file that moves into the folder ``moved`` after the timings are recorded."""
    has_queue: bool = False
    world: str = ""
    """The input that changes from "old" to "newer" after the first attempts."""
    needs: dict = field(default_factory=dict)
    """By label, the values of that input with which a test that reads it passes."""
    resumes_all: bool = True
    """False if only the unlucky shard is run again."""
    coverage: str = ""
    """With "full", the run must cover a module that has one line for each test. With "short", that
    module also has a line that no test runs."""
    autotune: str = ""
    """With a value for that setting, each test launches an autotuned kernel."""
    selects: bool = False
    """The world changes right after the earlier round, and only the affected tests run."""
    night: str = ""
    """The mode ``stress``, or ``sanitize`` with a fake sanitizer."""
    is_drawn: bool = False

    @property
    def varies_hash_seeds(self):
        """Whether each job draws a hash seed. Jobs that inherit ours start sooner, as forks."""
        return self.is_drawn or any(x.parameters in ("set", "list of set") for x in self.functions)

    @property
    def uses_memory(self):
        return any(each.gib for each in self.functions)

    @property
    def has_history(self):
        """Whether a merge has recorded an earlier round."""
        return self.has_timings and self.mishap != "stale"

    @property
    def labels(self):
        return [label for function in self.functions for label in function.labels]

    @property
    def must_be_green(self):
        is_unstable = any(each.parameters in UNSTABLE_ORDERS for each in self.functions)
        is_cut = is_unstable and self.shards > 1
        return (
            not self.faults
            and not self.world
            and self.mishap in ("", "rerun", "resume", "resume twice")
            and self.coverage != "short"
            and not is_cut
        )


def measured_source(scenario):
    """Return the text of the module whose coverage is measured: two lines for each function."""
    names = [label.replace(":", "_") for label in scenario.labels]
    if scenario.coverage == "short":
        names.append("never_called")
    return "".join(f"def {name}():\n    return 1\n" for name in names)


def source_of(file, functions):
    """Return the text of one test file."""
    lines = [
        "import pytest",
        "from conftest import TOKEN, Case, rotated, shuffled, visit",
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
