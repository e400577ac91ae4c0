"""Compare each module that ``preload = "auto"`` vouches for with a fresh import of the real one.

They need torch and transformers, which only tox's environment ``vouched`` has.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from pytest_gpushard.known_libraries import SET_ON_FIRST_USE, VOUCHED
from pytest_gpushard.runner.preload.libraries import package_of

MISSING = sorted(name for name in set(map(package_of, VOUCHED)) if not find_spec(name))
pytestmark = [
    pytest.mark.usefixtures("no_shortcuts"),
    pytest.mark.skipif(
        sys.platform != "linux" or (bool(MISSING) and "REQUIRE_VOUCHED" not in os.environ),
        reason=f"needs Linux, and {', '.join(MISSING)}",
    ),
]

PROBE = """
import contextlib, importlib, json, logging, multiprocessing, os, random, signal, sys, types
import warnings
import pytest

def describe(value, depth=2):
    kind = type(value)
    if kind.__name__ == "lazy_import":  # A library's own handler may use the name after a fork.
        with contextlib.suppress(Exception):
            return describe(value.resolve(), depth)
    if kind is int and value > 1 << 40:
        return "an address"
    if kind.__name__ == "Stream" and kind.__module__.startswith("pytest_gpushard"):
        return describe(value.target)
    if kind in (str, bytes, int, float, bool, type(None)):
        return repr(value)
    if kind in (list, tuple, set, frozenset, dict) and depth:
        return sorted(str(describe(each, depth - 1)) for each in value)
    if kind is types.FunctionType:
        return f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
    return kind.__qualname__

def libraries():
    return {
        name: object.__getattribute__(module, "__dict__")
        for name, module in sys.modules.copy().items()
        if isinstance(module, types.ModuleType)
        and name.partition(".")[0] not in {*sys.stdlib_module_names, *BEFORE}
        and not name.startswith(("_cython", "cython_", "__mp_main__"))
    }

BEFORE = {name.partition(".")[0] for name in sys.modules}
SEEN = {}
random.seed(1)
for module in MODULES:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        importlib.import_module(module)
        SEEN[f"filters of {module}"] = [str(x) for x in warnings.filters if x not in filters]
    SEEN[f"warnings of {module}"] = sorted(str(each.message) for each in caught)
    SEEN[f"modules after {module}"] = sorted(libraries())
    SEEN[f"variables after {module}"] = sorted(x for x in os.environ if "GPUSHARD" not in x)
    SEEN[f"random after {module}"] = random.random()
    if torch := sys.modules.get("torch"):
        SEEN[f"torch after {module}"] = {
            name: describe(value) for name, value in vars(torch).items() if callable(value)
        }

@pytest.mark.parametrize("number", range(2))
def test(number, worker_id):
    import numpy, torch
    for module, namespace in libraries().items():
        for name, value in list(namespace.items()):
            if not name.startswith("__"):
                SEEN[f"{module}.{name}"] = describe(value)
    for name, logger in logging.root.manager.loggerDict.items():
        if isinstance(logger, logging.Logger) and name.partition(".")[0] not in BEFORE:
            SEEN[f"logger {name}"] = [logger.level, logger.propagate, describe(logger.handlers)]
    SEEN["import hooks"] = describe(sys.meta_path)
    SEEN["start method"] = multiprocessing.get_start_method(allow_none=True)
    SEEN["signals"] = [describe(signal.getsignal(x)) for x in (signal.SIGINT, signal.SIGTERM)]
    SEEN["threads"] = torch.get_num_threads()
    SEEN["product"] = (torch.ones(256, 256) @ torch.ones(256, 256)).sum().item()
    SEEN["torch's dice"] = torch.rand(1, dtype=torch.float64).item()
    SEEN["numpy's dice"] = numpy.random.random()
    with open(f"{worker_id}.json", "w") as file:
        json.dump(SEEN, file)
"""

SHARED = {
    # It goes into the User-Agent of downloads.
    "transformers.utils.hub.SESSION_ID",
    # They name attributes of the modules that one process has wrapped.
    "torch.distributed._composable.contract.REGISTRY_KEY",
    "torch.distributed._composable.contract.STATE_KEY",
}
"""What new processes have for their own, and forked ones share. None can change a verdict."""


def probe(suite, *options):
    """Return what each of two workers saw."""
    suite.run("-n2", *options, isolated=True).assert_outcomes(passed=2)
    return [json.loads((suite.path / f"gw{number}.json").read_text()) for number in range(2)]


def differing(one, other):
    return {key for key in {*one, *other} if one.get(key) != other.get(key)}


def test_each_vouched_module_is_as_after_a_fresh_import(suite, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    suite.write("test_a.py", f"MODULES = {VOUCHED}\n{PROBE}")
    # The first run has nothing preloaded, and learns.
    fresh, other_fresh = probe(suite, "--gpushard")
    assert all(all(each.libraries.values()) for each in suite.receipt().workers)
    forked, other_forked = probe(suite, "--gpushard")
    preloaded = dict.fromkeys(VOUCHED, 0.0)
    assert [each.libraries for each in suite.receipt().workers] == [preloaded, preloaded]

    own = differing(fresh, other_fresh)
    assert {"torch's dice", "numpy's dice"} <= own
    assert {key: (fresh.get(key), forked.get(key)) for key in differing(fresh, forked) - own} == {}
    assert own - differing(forked, other_forked) <= SHARED


FIRST_USE = """
import importlib, sys, torch, triton

class Untouchable:
    def refuse(self, *arguments):
        touched.append(sys._getframe(1).f_code.co_filename)
    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __eq__ = refuse
    __hash__ = None

touched, value = [], Untouchable()
places = [
    (vars(sys.modules[module]), name)
    for module, names in NAMES.items()
    for name in names
    if name in vars(sys.modules[module])
]
usual = [namespace[name] for namespace, name in places]
for namespace, name in places:
    namespace[name] = value
references = sys.getrefcount(value)
for module in MODULES:
    importlib.import_module(module)
assert (touched, sys.getrefcount(value)) == ([], references)
assert all(namespace[name] is value for namespace, name in places)
for (namespace, name), each in zip(places, usual):
    namespace[name] = each

from pytest_gpushard.runner.preload.conditions import Conditions
conditions = Conditions({"torch"}, allows_first_use=True)
conditions.names.note(list(sys.modules))
torch.compile(lambda: None, backend="eager")
torch._logging.getArtifactLogger("torch._inductor.graph", "output_code")
assert list(conditions.names.patches()) and conditions.patch() == ""
torch._logging.set_logs(output_code=True)
assert conditions.patch().startswith("changes the logger")
"""


def test_no_vouched_import_depends_on_what_a_first_use_sets():
    program = f"MODULES, NAMES = {VOUCHED}, {SET_ON_FIRST_USE}\n{FIRST_USE}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


CHANGES = {
    "a variable that C reads": (
        "import os; os.environ['TRITON_INTERPRET'] = '1'\nimport triton.language as tl",
        "type(tl.cdiv).__name__ == 'InterpretedFunction'",
        "sets TRITON_INTERPRET",
    ),
    "a switch": (
        "import torch; torch.set_default_dtype(torch.float64)\nimport triton",
        "torch.ones(1).dtype == torch.float64",
        "changes torch.get_default_dtype()",
    ),
    "a default device": (
        "import torch; torch.set_default_device('meta')\nimport triton",
        "torch.ones(1).is_meta",
        "sets torch's default device",
    ),
}


@pytest.mark.parametrize(("imports", "claim", "reason"), CHANGES.values(), ids=list(CHANGES))
def test_a_change_before_an_import_is_noticed(suite, imports, claim, reason):
    suite.write("test_a.py", f"{imports}\ndef test(): assert {claim}")
    modules = "torch,triton" if "torch" in imports else "triton"
    result = suite.run("-n1", f"--gpushard-preload={modules}", isolated=True)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines([f"*triton is not preloaded, because the suite {reason}*"])


def test_a_submodule_that_the_suite_has_dropped_leaves_no_trace(suite):
    remembered = {"version": 1, "configs": {"default": {"libraries": ["torch", "torch._dynamo"]}}}
    suite.write(".gpushard/preload.json", json.dumps(remembered))
    suite.write(
        "test_a.py",
        """
        import torch
        torch.manual_seed(0)  # torch._dynamo wraps it in a function that imports torch._dynamo.
        def test(): assert not hasattr(torch.ops.c10d_functional, "all_reduce")
        def test_seed(): assert not hasattr(torch.manual_seed, "__wrapped__")
        """,
    )
    suite.run("-n1", "--gpushard", isolated=True).assert_outcomes(passed=2)
    assert suite.receipt().workers[-1].libraries["torch"] == 0.0
