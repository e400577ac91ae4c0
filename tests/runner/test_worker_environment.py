"""The devices, the port, the wrapper and the kernel caches that each worker is given."""

import os
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_gpushard.runner.devices import memory_fraction
from tests.fakes.clocks import ClockedGpus
from tests.fakes.gpus import FakeGpu

CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
MARKED = """
import os, time, pytest
AT_IMPORT = os.getenv("CUDA_VISIBLE_DEVICES")
@pytest.mark.parametrize("n", range(8))
def test_parallel(n):
    assert os.getenv("CUDA_VISIBLE_DEVICES") == AT_IMPORT
    time.sleep(0.05)
@pytest.mark.serial
def test_serial(): pass
@pytest.mark.gpus(2)
def test_two(): pass
@pytest.mark.gpus(n=4)
def test_four(): pass
"""


def test_only_the_callers_devices_are_shared_out(suite, machine, monkeypatch):
    machine.nvidia(5)
    monkeypatch.setenv(CUDA, "4,2,3")
    suite.write("test_a.py", MARKED)
    result = suite.run("--gpushard", "-n3", "-rs", isolated=True)
    result.assert_outcomes(passed=10, skipped=1)
    result.stdout.fnmatch_lines(["*needs 4 GPUs, and 3 can be seen*"])
    seen = {name: span.environ[CUDA] for name, span in suite.spans().items()}
    assert (seen.pop("test_serial"), seen.pop("test_two")) == ("4,2,3", "4,2")
    assert set(seen.values()) == {"2", "3", "4"}
    assert suite.receipt().header.device == "NVIDIA H100 80GB HBM3"


PAIRS = """
import glob, os, time, pytest
def test_parallel(): pass
@pytest.mark.gpus(2)
@pytest.mark.parametrize("n", range(2))
def test_pair(n):
    with open(f"{{n}}.port", "w") as file:
        file.write(os.environ["MASTER_PORT"])
    deadline = time.monotonic() + 60
    while len(glob.glob("*.port")) < {at_once}:
        assert time.monotonic() < deadline
        time.sleep(0.02)
@pytest.mark.serial
@pytest.mark.gpus(2)
def test_alone(): pass
"""


def test_tests_that_need_two_gpus_run_side_by_side_on_their_own(suite, machine, monkeypatch):
    monkeypatch.setenv(CUDA, "0,1,2,3,4")
    monkeypatch.delenv("MASTER_PORT", raising=False)
    suite.write("test_a.py", PAIRS.format(at_once=2))
    suite.run("--gpushard", "-n3").assert_outcomes(passed=4)
    spans = suite.spans()
    pair, alone = [spans["test_pair[0]"], spans["test_pair[1]"]], spans["test_alone"]
    assert {span.environ[CUDA] for span in pair} == {"0,1", "2,3"}
    assert len({int(file.read_text()) for file in suite.path.glob("*.port")} - {0}) == 2
    assert spans["test_parallel"].end < min(span.start for span in pair)
    assert (alone.environ[CUDA], max(span.end for span in pair) < alone.start) == ("0,1", True)
    assert [each.phase for each in suite.receipt().attempts] == ["parallel", *["serial"] * 3]


@pytest.mark.parametrize(
    "choice", ["os.environ['MASTER_PORT'] = '29500'", f"os.environ['{CUDA}'] = '0,1,2,3'"]
)
def test_they_take_turns_if_the_suite_fixes_the_port_or_the_gpus(
    suite, machine, monkeypatch, choice
):
    monkeypatch.setenv(CUDA, "0,1,2,3")
    suite.conftest(choice)
    suite.write("test_a.py", PAIRS.format(at_once=1))
    suite.run("--gpushard", "-n2", "-k", "pair", isolated=True).assert_outcomes(passed=2)
    assert len({span.pid for span in suite.spans().values()}) == 1
    assert ((suite.path / "0.port").read_text() == "29500") == ("PORT" in choice)


CHOOSING_LATE = """
import os, time, pytest
{module}
@pytest.fixture(scope="session", autouse=True)
def choose(): {fixture}
@pytest.mark.gpus(2)
@pytest.mark.parametrize("n", range(6))
def test_pair(n): time.sleep(0.2)
"""


@pytest.mark.parametrize(
    ("module", "fixture", "may_overlap"),
    [
        ("os.environ['MASTER_PORT'] = '29500'", "pass", 0),
        ("", "os.environ['MASTER_PORT'] = '29500'", 2),
        ("", f"os.environ['{CUDA}'] = '1,3'", 2),
    ],
)
def test_they_take_turns_once_a_worker_chooses(
    suite, machine, monkeypatch, module, fixture, may_overlap
):
    monkeypatch.setenv(CUDA, "0,1,2,3")
    suite.write("test_a.py", CHOOSING_LATE.format(module=module, fixture=fixture))
    suite.run("--gpushard", "-n2", isolated=True).assert_outcomes(passed=6)
    spans = sorted(suite.spans().values(), key=lambda span: span.start)[may_overlap:]
    assert all(first.end < second.start for first, second in pairwise(spans))


def test_tied_tests_with_different_needs_keep_their_process_and_order(suite, machine, monkeypatch):
    monkeypatch.setenv(CUDA, "0,1,2,3")
    suite.write(
        "test_a.py",
        """
        import pytest
        pytestmark = pytest.mark.xdist_group("tied")
        @pytest.mark.serial
        @pytest.mark.gpus(2)
        def test_a(): pass
        @pytest.mark.gpus(2)
        def test_b(): pass
        @pytest.mark.gpus(3)
        def test_c(): pass
        """,
    )
    suite.run("--gpushard", "-n2").assert_outcomes(passed=3)
    assert suite.ran() == [f"test_a.py::test_{name}" for name in "abc"]
    assert len({(span.pid, span.environ[CUDA]) for span in suite.spans().values()}) == 1
    assert suite.spans()["test_c"].environ[CUDA] == "0,1,2"


def test_a_lone_worker_gets_no_port(suite, monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    suite.files(1, 1)
    suite.run("--gpushard", "-n1").assert_outcomes(passed=1)
    assert "MASTER_PORT" not in suite.spans()["test_0"].environ


WISH = """
from pytest_gpushard.plugin.fixtures import RUN
from pytest_gpushard.work import Launch
@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    session.config.stash[RUN].seams.launches.append(lambda phase: {})
"""


@pytest.mark.parametrize("rest", [(), ("sh", "-c", '"$@"; exit $?', "sh")], ids=["exec", "child"])
def test_a_worker_within_a_wrapper_is_watched_like_any_other(suite, rest):
    suite.conftest(WISH.format(f"Launch(wrapper=('env', f'WRAPPED={{phase.name}}', *{rest}))"))
    suite.write(
        "test_a.py",
        """
        import os, time, pytest
        def test_wrapped(): assert os.environ["WRAPPED"] == "parallel"
        def test_exits(): os._exit(7)
        @pytest.mark.serial
        @pytest.mark.timeout(1)
        def test_hangs(): time.sleep(60 * (os.environ["WRAPPED"] == "serial"))
        """,
    )
    result = suite.run("-n1", "--gpushard-timeout=60", "-pno:timeout", isolated=True)
    result.assert_outcomes(passed=1, failed=2)
    _, exits, hangs = suite.receipt().attempts
    assert exits.message.endswith("exited with status 7")
    assert (hangs.cause, " in test_hangs" in hangs.details) == ("timeout", True)
    assert not any(worker.forked for worker in suite.receipt().workers)


@pytest.mark.parametrize("variable", [CUDA, "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"])
def test_without_a_vendors_tool_the_callers_list_is_trusted(suite, machine, monkeypatch, variable):
    monkeypatch.setenv(variable, "2,3")
    suite.write("test_a.py", MARKED)
    suite.run("--gpushard", "-n2", "-k", "parallel").assert_outcomes(passed=8, deselected=0)
    assert {span.environ[variable] for span in suite.spans().values()} == {"2", "3"}


@pytest.fixture
def spread(suite, machine):
    """Run a test on each of several workers. Returns the output, and their variables in order."""
    suite.write("test_a.py", "\n".join(f"def test_{n}(): meet()" for n in range(3)) + MEET)

    def run(*arguments, workers=2):
        tests = [f"test_a.py::test_{n}" for n in range(workers)]
        result = suite.run("--gpushard", *(arguments or ["-n2"]), *tests)
        assert result.ret == 0
        spans = suite.spans().values()
        environs = sorted((s.environ for s in spans), key=lambda e: e["PYTEST_XDIST_WORKER"])
        names = (CUDA, ROCR, HIP, "GPUSHARD_MEMORY_FRACTION")
        return result.stdout.str(), [{n: e[n] for n in names if n in e} for e in environs]

    return run


MEET = """
import glob, os, time
def meet():
    open(os.environ["PYTEST_XDIST_WORKER"] + ".here", "w").close()
    deadline = time.monotonic() + 60
    while len(glob.glob("*.here")) < int(os.environ["PYTEST_XDIST_WORKER_COUNT"]):
        assert time.monotonic() < deadline
        time.sleep(0.02)
"""
CHOOSE = """
def choose():
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        number = int(worker[2:])
        {}
"""
MOMENTS = {
    "import": "choose()",
    "configure": "def pytest_configure(): choose()",
    "collection": "def pytest_collection_modifyitems(): choose()",
    "session-fixture": "@pytest.fixture(scope='session', autouse=True)\ndef gpu(): choose()",
    "function-fixture": "@pytest.fixture(autouse=True)\ndef _a_gpu(): choose()",
}
FIX = 'Set devices = "all"'


@pytest.mark.parametrize("moment", MOMENTS.values(), ids=MOMENTS)
def test_a_suite_that_spreads_workers_too_is_warned_once(suite, spread, monkeypatch, moment):
    monkeypatch.setenv(CUDA, "0,1")
    choice = f"os.environ['{CUDA}'] = str(number % len(os.environ['{CUDA}'].split(',')))"
    suite.conftest(CHOOSE.format(choice) + moment)
    output, seen = spread()
    assert seen == [{CUDA: "0"}, {CUDA: "0"}]
    assert (output.count(f"warning: the suite sets {CUDA}"), output.count(FIX)) == (1, 1)


def test_with_all_devices_the_suite_spreads_its_workers(suite, spread, monkeypatch):
    monkeypatch.setenv(CUDA, "0,1")
    suite.conftest(CHOOSE.format(f"os.environ['{CUDA}'] = str(1 - number)") + "choose()")
    output, seen = spread("-n2", "--gpushard-devices=all")
    assert (seen, "warning" in output) == ([{CUDA: "1"}, {CUDA: "0"}], False)


@pytest.mark.parametrize(
    ("given", "variable"), [({}, CUDA), ({}, ROCR), ({ROCR: "0,1"}, HIP)], ids=str
)
def test_no_amd_variable_of_ours_outlasts_the_suites_choice(
    suite, spread, machine, monkeypatch, given, variable
):
    ClockedGpus(machine, monkeypatch, "amd-smi", 2)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    suite.conftest(CHOOSE.format(f"os.environ['{variable}'] = str(1 - number)") + "choose()")
    assert spread()[1] == [given | {variable: "1"}, given | {variable: "0"}]


def test_amd_workers_stay_within_both_of_the_callers_lists(spread, machine, monkeypatch):
    ClockedGpus(machine, monkeypatch, "amd-smi", 4)
    monkeypatch.setenv(ROCR, "0,1,2,3")
    monkeypatch.setenv(CUDA, "2,3")
    output, seen = spread()
    assert seen == [{ROCR: "0,1,2,3", CUDA: "2"}, {ROCR: "0,1,2,3", CUDA: "3"}]
    assert "warning" not in output


def test_a_test_that_patches_the_variable_for_itself_is_no_choice(suite, machine, monkeypatch):
    monkeypatch.setenv(CUDA, "0,1")
    test = f"def test(n, monkeypatch): monkeypatch.setenv('{CUDA}', '')"
    suite.write("test_a.py", f"import pytest\n@pytest.mark.parametrize('n', range(6))\n{test}")
    result = suite.run("--gpushard", "-n2")
    result.assert_outcomes(passed=6)
    result.stdout.no_fnmatch_line("*gpushard: warning*")


def test_other_workers_avoid_the_gpu_that_a_spec_names(spread, machine, monkeypatch):
    ClockedGpus(machine, monkeypatch, "amd-smi", 2)
    specs = [f"--tx=popen//env:{CUDA}=1", "--tx=popen"]
    output, seen = spread("--dist=load", *specs)
    assert (seen, "warning" in output) == ([{CUDA: "1"}, {HIP: "0"}], False)


def test_memory_is_shared_as_the_specs_place_the_workers(suite, spread, monkeypatch):
    monkeypatch.setenv(CUDA, "0,1,2")
    suite.conftest(
        f"""
        def pytest_xdist_setupnodes(specs):
            for spec, gpu in zip(specs, "221"):
                spec.env["{CUDA}"] = gpu
        """
    )
    shared = {CUDA: "2", "GPUSHARD_MEMORY_FRACTION": "0.45"}
    assert spread("-n3", "--gpushard-memory-share", workers=3)[1] == [shared, shared, {CUDA: "1"}]


def test_a_spec_that_leaves_a_test_too_few_gpus_stands_with_a_warning(suite, machine, monkeypatch):
    monkeypatch.setenv(CUDA, "0,1,2")
    suite.write("test_a.py", MARKED)
    result = suite.run("--gpushard", "--dist=load", f"--tx=popen//env:{CUDA}=1", "-k", "two")
    assert suite.spans()["test_two"].environ[CUDA] == "1"
    result.stdout.fnmatch_lines(["*warning: a test marked gpus(2) runs with 1 GPU, since*"])


@pytest.mark.parametrize("moment", ["configure", "session-fixture", "function-fixture"])
def test_using_the_workers_number_as_an_index_is_explained(suite, machine, monkeypatch, moment):
    monkeypatch.setenv(CUDA, "0,1")
    error = "raise RuntimeError('CUDA error: invalid device ordinal')"
    suite.conftest(CHOOSE.format(error) + MOMENTS[moment])
    suite.files(2, 1)
    result = suite.run("--gpushard", "-n2")
    assert result.ret != 0
    result.stdout.fnmatch_lines([f"*warning: the suite asked for a GPU that its worker*{FIX}*"])


def test_cards_that_cannot_be_told_apart_get_a_warning(suite, machine, monkeypatch):
    machine.nvidia([FakeGpu("GPU-a", "Tesla T4"), FakeGpu("GPU-b")])
    machine.cuda([])
    monkeypatch.setenv(CUDA, "0")
    suite.files(1, 1)
    result = suite.run("--gpushard", isolated=True)
    result.stdout.fnmatch_lines(["*warning: the NVIDIA cards differ*PCI_BUS_ID*"])


def test_a_whole_card_does_not_count_beside_a_mig_instance(suite, machine):
    machine.nvidia([FakeGpu("GPU-a"), FakeGpu("MIG-x", parent=0), FakeGpu("GPU-b")])
    suite.write("test_a.py", MARKED)
    result = suite.run("--gpushard", "-rs", "-k", "two", isolated=True)
    result.stdout.fnmatch_lines(["*needs 2 GPUs, and 1 can be seen*"])


def test_gpu_tests_skip_where_there_is_none(suite, machine):
    suite.write("test_a.py", MARKED)
    suite.run("--gpushard", "-k", "two or four").assert_outcomes(skipped=2, deselected=9)


def test_a_memory_share_reaches_torch(suite, machine):
    assert memory_fraction(80 << 30, 3) == 0.32
    machine.nvidia(1)
    suite.write(
        "torch.py",
        """
        class cuda:
            limits = []
            is_available = device_count = lambda: 1
            set_per_process_memory_fraction = lambda *given: cuda.limits.append(given)
        """,
    )
    suite.write("test_a.py", "import torch\ndef test(): assert torch.cuda.limits == [(0.49, 0)]")
    suite.run("--gpushard-memory-share", "-n2", isolated=True).assert_outcomes(passed=1)


@pytest.mark.parametrize(("fits_alone", "status"), [(True, 0), (False, 1)])
def test_out_of_memory_beside_others_is_tried_again_alone(suite, fits_alone, status):
    suite.files(1, 4)
    suite.write(
        "test_big.py",
        f"""
        import os
        def test():
            if not ({fits_alone} and open("ran.log").read().count("big") > 1):
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        """,
    )
    assert suite.run("--gpushard", "-n2").ret == status
    tries = [(a.phase, a.cause, a.final) for a in suite.receipt().attempts if "big" in a.key]
    assert tries == [("parallel", "oom", False), ("serial", "", True)]


CACHES = """
import os, pathlib, pytest
def use():
    cache = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
    assert not any(cache.iterdir())
    (cache / "kernel").touch()
def test_parallel(): use()
@pytest.mark.serial
def test_serial(): use()
def test_own(fresh_kernel_cache): use()
"""


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_each_phase_has_an_empty_cache_and_the_users_is_left(suite, monkeypatch, workers):
    users = suite.write("mine/kernel", "precious")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(users.parent))
    suite.conftest("assert 'wave' in os.environ['WAVE_CACHE_DIR'], 'set before any import'")
    suite.write("test_a.py", CACHES)
    suite.run("--gpushard-cache=fresh", workers).assert_outcomes(passed=3)
    environ = suite.spans()["test_serial"].environ
    assert not Path(environ["TRITON_CACHE_DIR"]).exists()
    assert not {"JAX_COMPILATION_CACHE_DIR", "WAVE_CACHE_ON"} & environ.keys()
    assert users.read_text() == "precious"
    assert os.environ["TRITON_CACHE_DIR"] == str(users.parent)


def test_a_kept_cache_stays_and_is_not_reused(suite):
    suite.write("test_a.py", CACHES)
    for _ in range(2):
        suite.run("--gpushard-cache=off", "--gpushard-keep-cache=kept").assert_outcomes(passed=3)
    assert len(list(suite.path.glob("kept/*/triton/kernel"))) == 4
    assert suite.spans()["test_parallel"].environ["WAVE_CACHE_ON"] == "0"


def test_by_default_no_cache_is_touched(suite, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    suite.files(1, 1)
    suite.run("--gpushard", "-n1")
    assert "TRITON_CACHE_DIR" not in suite.spans()["test_0"].environ
