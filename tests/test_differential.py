"""One varied suite gives the same results with and without the plugin.

``docs/migrating.md`` lists the deliberate differences, which this suite stays clear of.
"""

import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.fakes import FAKE_TORCH, TUNED_KERNEL, needs_triton

CONFTEST = """
def note(name):
    with open("setups.log", "a") as log:
        log.write(name + "\\n")

@pytest.fixture(scope="session", params=["small", "large"])
def model(request):
    note(f"model {request.param}")
    return request.param

@pytest.fixture(scope="module", params=[1, 2])
def batch(request):
    note(f"batch {request.module.__name__} {request.param}")

@pytest.fixture(scope="class")
def layer(request):
    note(f"layer {request.cls.__name__}")
"""
OUTCOMES = """
import logging, sys, unittest, warnings
import pytest
import kernels

@pytest.fixture
def bad_setup(): raise OSError("no device")
@pytest.fixture
def bad_teardown():
    yield
    raise OSError("still busy")

def test_passes(record_property):
    record_property("tflops", 312)
    record_property("shape", (2, 3))
    print("seed 1234")
    print("careful", file=sys.stderr)
    logging.getLogger().warning("slow path")
    warnings.warn("old kernel", DeprecationWarning)
    assert kernels.add(1, 2) == 3
def test_fails(): assert sum([1, 1]) == 3
def test_setup_error(bad_setup): pass
def test_teardown_error(bad_teardown): pass
def test_skips(): pytest.skip("not today")
@pytest.mark.xfail(reason="known")
def test_xfails(): assert 0
@pytest.mark.xfail(strict=True)
def test_strict(): pass
@pytest.mark.parametrize("text", ["a<b>&", "x::y", "é"])
def test_odd_ids(text): pass
@pytest.mark.serial
def test_alone(): kernels.sub(1, 1)

class TestUnit(unittest.TestCase):
    def test_passes(self): pass
    @unittest.expectedFailure
    def test_expected(self): self.fail()
"""
FIXTURES = """
def test_model(model): pass
def test_batch(batch): pass
class TestLayer:
    def test_1(self, layer): pass
    def test_2(self, layer): pass
"""
KERNELS = '''
def add(a, b):
    """
    >>> add(1, 1)
    2
    """
    return a + b
def sub(a, b):
    return a - b
def unused():
    return 0
'''
WITH_PLUGINS = """
import asyncio, time, pytest
SEEN = []
@pytest.mark.asyncio
async def test_async(): await asyncio.sleep(0)
@pytest.mark.timeout(0.5)
def test_slow(): time.sleep(30)
@pytest.mark.order(2)
@pytest.mark.dependency(depends=["test_first"])
def test_second(): assert SEEN
@pytest.mark.order(1)
@pytest.mark.dependency()
def test_first(): SEEN.append(1)
"""
PLUGINS = ("pytest_cov", "timeout", "randomly", "asyncio", "pytest_order", "dependency")
TAGS = {"failure", "error", "skipped"}
HTML = ("html", "html_fixtures", "metadata")


@pytest.fixture(autouse=True)
def project(suite):
    markers = "markers =\n serial\n order\n dependency"
    suite.write("pytest.ini", f"[pytest]\njunit_logging = all\njunit_family = xunit1\n{markers}")
    suite.conftest(CONFTEST)
    suite.write("kernels.py", KERNELS)
    suite.write("test_outcomes.py", OUTCOMES)
    suite.write("test_skipped.py", "import pytest\npytest.importorskip('no_such_module')")
    for number in range(4):
        suite.write(f"test_fixtures_{number}.py", FIXTURES)


def cases(path):
    """Return each case of a JUnit report, without what differs from run to run."""

    def text(element):
        # pytest-timeout prints the stack of every thread.
        lines = re.split(r"[+~]+ (?:Timeout|Stack of)", element.text or "")[0].splitlines()
        kept = [line for line in lines if line and not line.startswith("[gw")]
        return re.sub(r"0x[0-9a-f]+", "", "\n".join(kept))

    return Counter(
        (
            tuple(sorted((name, value) for name, value in case.items() if name != "time")),
            tuple((each.tag, str(each.attrib), text(each)) for each in list(case.iter())[1:]),
        )
        for case in ElementTree.parse(path).iter("testcase")
    )


def observe(suite, *options, beside=()):
    shutil.rmtree(".pytest_cache", ignore_errors=True)
    log = suite.write("setups.log", "")
    result = suite.run("--junitxml=out.xml", *options, beside=beside, isolated=True)
    seen = {
        "status": result.ret,
        "outcomes": result.parseoutcomes(),
        "cases": cases("out.xml"),
        "totals": re.search(r'errors=.* tests="\d+"', Path("out.xml").read_text())[0],
        "ran": sorted(suite.ran()),
    }
    return seen, Counter(log.read_text().splitlines())


def compare(suite, *options, beside=(), more=dict, preload="auto"):
    """Return the fixture set-ups of the run without the plugin, and of the run with it."""
    plain, plain_setups = observe(suite, "-pno:gpushard", *options, beside=beside)
    plain |= more()
    ours, our_setups = observe(suite, f"--gpushard-preload={preload}", *options, beside=beside)
    ours |= more()
    assert list(ours["cases"] - plain["cases"]) == list(plain["cases"] - ours["cases"])
    assert ours == plain
    return plain_setups, our_setups


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--doctest-modules --runxfail --tb=short -l --junit-prefix=gpu",
        "--import-mode=importlib -o pythonpath=. -W error::DeprecationWarning --capture=sys",
        "-k odd --deselect test_fixtures_0.py -vv -rA --durations=3",
        "--maxfail=2 --ff",
        "--sw",
    ],
)
@pytest.mark.usefixtures("no_shortcuts")
def test_without_workers(suite, options):
    plain, ours = compare(suite, *options.split())
    assert ours == plain


@pytest.mark.parametrize(
    ("options", "preload"),
    [
        ("-n1", "auto"),
        ("-n2", "off"),
        ("-n2 --dist=worksteal --doctest-modules", "click,requests"),
        ("-n8 --maxprocesses=2 --dist=loadscope --no-loadscope-reorder", "auto"),
        ("--tx=2*popen --dist=loadfile --max-worker-restart=0", "auto"),
    ],
)
@pytest.mark.usefixtures("no_shortcuts")
def test_with_workers(suite, options, preload):
    plain, ours = compare(suite, *options.split(), preload=preload)
    assert ours.keys() == plain.keys()
    # Which worker gets which test is open, but xdist's own way must not be much cheaper.
    assert ours["model small"] + ours["model large"] <= 2 + plain["model small"] * 3
    if options == "-n1":
        assert ours == plain


REGISTRY = """
import numpy, pytest, kernels
@pytest.mark.parametrize("name", sorted(getattr(kernels, "OPS", ())))
def test_registered(name): assert numpy.isfinite(kernels.OPS[name])
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
@pytest.mark.usefixtures("no_shortcuts")
def test_a_second_run_with_all_that_the_first_has_learned(suite, gpushard, monkeypatch, workers):
    """The timings, history, preload list and receipts are all there, and the suite has moved on."""

    def outcomes(path):
        return {
            (case.get("classname"), case.get("name")): {each.tag for each in case} & TAGS
            for case in ElementTree.parse(path).iter("testcase")
        }

    def run_shards(run):
        monkeypatch.setenv("GITHUB_RUN_ID", run)
        for shard in (1, 2):
            suite.run(f"--shard={shard}/2", workers, *learning, isolated=True)
        return gpushard("merge", "--junit=merged.xml", "--update-timings").exit_code

    learning = "--gpushard-resume", "--gpushard-order=failures-first", "--gpushard-repeat-new=2"
    learning += ("--gpushard-cache-dir=kept",)
    suite.write("test_a_ops.py", "import kernels\nkernels.OPS = {'add': 1}\ndef test_ops(): pass")
    suite.write("test_registry.py", REGISTRY)
    assert run_shards("1") == 1
    assert (suite.path / "gpushard-timings.json").exists()
    with open("test_a_ops.py", "a") as file:
        file.write("\nkernels.OPS |= {'add': float('nan'), 'mul': 2}")
    suite.write("kernels.py", KERNELS.replace("a + b", "a + b + 1"))
    assert run_shards("2") == 1
    suite.run("-pno:gpushard", "--junitxml=plain.xml", isolated=True)
    assert outcomes("merged.xml") == outcomes("plain.xml")
    assert outcomes("plain.xml")["test_registry", "test_registered[add]"] == {"failure"}


def test_a_queue(suite, valkey_server):
    queue = ("--shard=1/2", f"--gpushard-queue={valkey_server.url}")
    plain, plain_setups = observe(suite, "-pno:gpushard", "-n1")
    ours, our_setups = observe(suite, *queue)
    assert ours == plain
    assert our_setups.keys() == plain_setups.keys()
    # This shard goes through its own planned tests, and then through those of the other.
    assert all(our_setups[each] <= 2 * plain_setups[each] for each in plain_setups)


def test_compile_ahead(suite, monkeypatch):
    monkeypatch.setenv("GPUSHARD_COMPILE_AHEAD", "1")
    plain, ours = compare(suite)
    assert ours == plain


ON_THE_GPU = """
import pytest, torch
from tuned_kernel import OutOfResources, launch

@pytest.mark.parametrize("size", [60, 30, 1])
def test_kernel(size):
    torch.use(size)
    total = launch(size)
    print(total.block, total.is_timed, file=open("launches.log", "a"))
    assert total.value == size
def test_wrong_result():
    value = launch(2).value
    assert value == 3
def test_no_config_launches():
    with pytest.raises(OutOfResources): launch(101)
"""


@needs_triton
def test_recorded_peaks_and_the_shortcuts_of_autotuning(suite, gpushard, machine):
    def launches():
        return set(Path("launches.log").read_text().splitlines())

    def observed(*options):
        suite.write("launches.log", "")
        return observe(suite, "--tb=short", *options)[0]

    machine.nvidia(1)
    suite.write("torch.py", FAKE_TORCH.read_text())
    shutil.copy(TUNED_KERNEL, suite.path)
    suite.write("test_gpu.py", ON_THE_GPU)
    plain = observed("-pno:gpushard")
    assert observed("--shard=1/1") == plain
    assert launches() == {"4 True"}
    gpushard("merge", "--update-timings")
    assert observed("--gpushard-autotune=first") == plain
    assert launches() == {"2 False"}

    plain = observed("-pno:gpushard", "-n1")
    assert observed("--gpushard-autotune=reuse", "-n2") == plain
    assert launches() == {"4 False"}
    spans = suite.spans()
    assert spans["test_kernel[60]"].start > spans["test_kernel[1]"].end


def test_stress_changes_no_outcome_and_sets_no_fixture_up_again(suite):
    plain, plain_setups = observe(suite, "-pno:gpushard", "-n1")
    ours, our_setups = observe(suite, "--gpushard-mode=stress", "--gpushard-repeats=2", "--tb=no")
    assert (ours["status"], ours["totals"]) == (plain["status"], plain["totals"])
    assert ours["outcomes"] == plain["outcomes"]
    assert set(ours["ran"]) == set(plain["ran"])
    assert our_setups == plain_setups


def test_sanitize_runs_the_same_tests_and_fails_none_without_a_finding(suite, fake_sanitizer):
    plain, plain_setups = observe(suite, "-pno:gpushard", "-n1")
    ours, our_setups = observe(suite, "--gpushard-mode=sanitize")
    assert (plain["status"], ours["status"]) == (1, 0)
    assert (ours["ran"], our_setups) == (plain["ran"], plain_setups)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
def test_recording_changes_no_result_and_a_selection_keeps_every_failure(suite, gpushard):
    def failures(seen):
        return {(name, tag) for name, parts in seen["cases"] for tag, _, _ in parts if tag in TAGS}

    select = "--gpushard-select=affected", "--doctest-modules"
    assert observe(suite, *select) == observe(suite, "-pno:gpushard", "--doctest-modules")
    gpushard("merge", "--update-timings")
    suite.write("kernels.py", KERNELS.replace("a + b", "a + b + 1"))
    ours, plain = observe(suite, *select)[0], observe(suite, "-pno:gpushard", select[1])[0]
    assert failures(ours) == failures(plain)
    assert "test_outcomes.py::test_alone" in set(plain["ran"]) - set(ours["ran"])


def test_failures_first(suite, monkeypatch):
    # The other files are new to these timings, so they go ahead of this one.
    suite.durations({"test_fixtures_0.py::test": 1.0})
    monkeypatch.setenv("GPUSHARD_ORDER", "failures-first")
    plain, ours = compare(suite)
    assert ours.keys() == plain.keys()
    assert suite.receipt().attempts[0].key.startswith("test_fixtures_1.py")


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_an_error_in_collection(suite, workers):
    suite.write("test_broken.py", "1 / 0")
    plain, ours = compare(suite, workers, "--tb=line")
    assert ours.keys() == plain.keys()


@pytest.mark.parametrize("workers", ["-n0", "-n1", "-n2 --dist=loadfile --gpushard-timeout=60"])
def test_beside_popular_plugins(suite, monkeypatch, workers):
    for name in ("cov", "timeout", "randomly", "asyncio", "order", "dependency", "html"):
        pytest.importorskip(f"pytest_{name}")
    suite.write("test_plugins.py", WITH_PLUGINS)
    workers, _, timeout = workers.partition(" --gpushard-timeout=")
    monkeypatch.setenv("GPUSHARD_TIMEOUT", timeout)

    def reports():
        page = Path("report.html").read_text()
        return {
            "coverage": json.loads(Path("coverage.json").read_text())["files"],
            "html": sorted(re.findall(r'<span class="\w+">\d+ [\w ]+', page)),
        }

    options = ["--cov=kernels", "--cov-branch", "--cov-report=json", "--html=report.html"]
    options += ["--randomly-seed=7", "--tb=line", *workers.split()]
    compare(suite, *options, beside=(*PLUGINS, *HTML), more=reports)
    assert reports()["coverage"]["kernels.py"]["summary"]["missing_lines"] == 1
    assert reports()["html"]


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_merged_report_holds_what_pytests_own_does(suite, gpushard, workers):
    def summary(path):
        found = {}
        for case in ElementTree.parse(path).iter("testcase"):
            tags = {each.tag for each in case} & TAGS
            properties = [each.attrib for each in case.iter("property")]
            output = "".join(f"{e.tag}{e.text}" for e in case if e.tag.startswith("system"))
            words = [each for each in ("seed 1234", "careful", "slow path") if each in output]
            found[case.get("classname"), case.get("name")] = (tags, properties, words)
        return found

    suite.run("-pno:gpushard", "--junitxml=plain.xml")
    for shard in (1, 2):
        suite.run(f"--shard={shard}/2", workers)
    assert gpushard("merge", "--junit=merged.xml").exit_code == 1
    assert summary("merged.xml") == summary("plain.xml")


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_merged_coverage_is_that_of_one_full_run(suite, gpushard, workers):
    pytest.importorskip("pytest_cov")
    suite.write("ops/__init__.py", "")
    suite.write("ops/sign.py", "def sign(x):\n if x < 0:\n  x = -1\n return x\ndef debug():\n pass")
    suite.write("ops/unused.py", "UNUSED = 1")
    suite.write("ops/omitted.py", "OMITTED = 1")
    suite.write("ops/invalid.py", "def (")
    suite.write(".coveragerc", "[report]\nomit = ops/omitted.py\nexclude_also = def debug")
    for name, value in (("a", -2), ("b", 2)):
        suite.write(f"test_{name}_sign.py", f"from ops.sign import sign\ndef test(): sign({value})")
    options = ["--cov=ops", "--cov-branch", "--cov-report=json", workers]
    options += ["test_a_sign.py", "test_b_sign.py"]

    def report():
        found = json.loads(Path("coverage.json").read_text())
        Path("coverage.json").unlink()
        return found["files"], found["totals"]

    suite.run("-pno:gpushard", *options, beside=["pytest_cov"], isolated=True)
    plain = report()
    suite.shards(2, *options, beside=["pytest_cov"], isolated=True)
    assert report() != plain
    (group,) = json.loads(gpushard("merge", "--json").stdout)["groups"]
    assert report() == plain
    assert group["coverage"]["percent"] == plain[1]["percent_covered"]
