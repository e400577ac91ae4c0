"""A worker that is forked from a warm parent is as good as a new one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.runner.launcher import WarmParent
from pytest_gpushard.runner.preload.libraries import Project
from pytest_gpushard.runner.preload.parent import Setup
from pytest_gpushard.runner.process import WorkerProcess
from tests.suite import is_running, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


class Libraries:
    """Modules outside the project, each of which logs the processes that really import it."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text=""):
        file = self.folder / f"{name.replace('.', '/')}.py"
        file.parent.mkdir(exist_ok=True)
        log = f"with open('{self.folder / name}.log', 'a') as _log: print(os.getpid(), file=_log)"
        file.write_text(f"import os, sys, time\n{log}\n{textwrap.dedent(text)}")

    def imports(self, name):
        """The processes that have imported it since the last call."""
        log = self.folder / f"{name}.log"
        pids = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return list(map(int, pids))


@pytest.fixture
def libraries(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("libraries")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    return Libraries(folder)


def run(suite, *options, **more):
    return suite.run(*options, isolated=True, **more)


def warnings_of(result):
    return [line for line in result.outlines if line.startswith("gpushard: warning")]


def test_a_library_is_imported_once_for_all_workers_crashes_and_phases(suite, libraries):
    libraries.write("heavy", "OWN = [x for x in os.environ.items() if x[0].startswith('HEAVY_')]")
    suite.write(
        "test_a.py",
        """
        import heavy, os, pytest
        def test_crash(): os._exit(1)
        def test_one(): pass
        def test_two(): pass
        @pytest.mark.serial
        def test_alone(): pass
        """,
    )
    result = run(suite, "-n2", "--gpushard-preload=heavy", "--gpushard-cache=fresh")
    result.assert_outcomes(passed=3, failed=1)
    (parent,) = libraries.imports("heavy")
    assert not is_running(parent)
    workers = suite.receipt().workers
    assert {worker.phase for worker in workers} == {"parallel", "serial"}
    assert all(each.forked and each.launched <= each.ended for each in workers)
    assert all(each.import_seconds <= each.ready - each.launched for each in workers if each.ready)


def preloaded(suite):
    """The modules that the last run's workers had from their parent, and learned for the next."""
    return {name for each in suite.receipt().workers for name, x in each.libraries.items() if not x}


def test_vouched_libraries_are_learned_and_reach_a_fresh_checkout(suite, libraries, gpushard):
    libraries.write("transformers", "import inner; time.sleep(0.01)")
    libraries.write("inner")
    libraries.write("unvouched", "time.sleep(0.15)")
    libraries.write("triton")
    suite.write(
        "test_a.py",
        """
        import os, pytest, transformers, unvouched
        os.environ["SET_AFTERWARDS"] = "1"
        def test_one(): import triton
        @pytest.mark.serial
        def test_alone(): pass
        """,
    )
    run(suite, "-n1", "--gpushard").assert_outcomes(passed=2)
    # By the first worker and the parent. The serial phase's worker has it from the parent.
    assert len(libraries.imports("inner")) == 2
    gpushard("merge", "--update-timings")
    timings = json.loads((suite.path / "gpushard-timings.json").read_text())
    assert timings["configs"]["default"]["preload"] == ["transformers"]

    (suite.path / ".gpushard" / "preload.json").write_text("damaged")
    result = run(suite, "-n1", "--gpushard")
    result.assert_outcomes(passed=2)
    assert (len(libraries.imports("inner")), len(libraries.imports("unvouched"))) == (1, 4)
    assert (len(suite.receipt().workers), warnings_of(result)) == (2, [])


def test_a_stored_list_brings_back_no_unvouched_or_dropped_library(suite, libraries):
    libraries.write("core", "OPERATORS = []")
    libraries.write("triton", "import core; time.sleep(0.01)")
    for name in ("transformers", "vision"):
        libraries.write(name, "import core; core.OPERATORS.append(__name__)")
    old = {"libraries": ["vision", "triton", "transformers"], "refused": {"jax": "It is not."}}
    suite.write(".gpushard/preload.json", json.dumps({"version": 1, "configs": {"default": old}}))
    suite.write("test_a.py", "import triton\ndef test(): assert triton.core.OPERATORS == []")
    for workers in (2, 1):
        result = run(suite, "-n1", "--gpushard")
        result.assert_outcomes(passed=1)
        assert (len(suite.receipt().workers), warnings_of(result)) == (workers, [])
        assert (preloaded(suite), libraries.imports("vision")) == ({"triton"}, [])


IN_THE_PARENT = "'PYTEST_XDIST_WORKER' not in [*os.environ]"
UNSAFE = {
    "starts a thread": "import _thread; _thread.start_new_thread(time.sleep, (99,))",
    "reads PYTEST_XDIST_WORKER": "NAME = os.environ.get('PYTEST_XDIST_WORKER')",
    "opens /": "FILE = os.open(__file__, os.O_RDONLY)",
    "makes a temporary folder": "import tempfile; FOLDER = tempfile.TemporaryDirectory()",
    "configures the root logger": "import logging; logging.basicConfig(level=logging.INFO)",
    "makes a lock": "import multiprocessing; LOCK = multiprocessing.get_context('fork').Lock()",
    "fixes the start method": "import multiprocessing; multiprocessing.get_start_method()",
    "seeds the random module": "import random; random.seed(5)",
    "ends the process": f"if {IN_THE_PARENT}: os._exit(1)",
    "takes over 3": f"if {IN_THE_PARENT}: time.sleep(99)",
}


def test_a_module_that_is_unsafe_to_fork_is_left_out_with_a_reason(suite, libraries):
    names = [f"unsafe{number}" for number in range(len(UNSAFE))]
    for name, text in zip(names, UNSAFE.values(), strict=True):
        libraries.write(name, text)
    libraries.write("dependent", "import unsafe0")
    libraries.write("reaching", "import own")
    libraries.write("safe.__init__")
    libraries.write("safe.but_for_this", "import unsafe0")
    suite.write("own.py", "")
    names += ["dependent", "reaching", "missing", "safe", "safe.but_for_this"]
    suite.write(
        "test_a.py",
        f"import {', '.join(name for name in names if name != 'missing')}\n"
        "def test(): assert unsafe1.NAME == 'gw0'",
    )
    result = run(
        suite, "-n1", f"--gpushard-preload={','.join(names)}", "--gpushard-start-timeout=3"
    )
    result.assert_outcomes(passed=1)
    expected = [f"unsafe{n} is not preloaded, because it {why}" for n, why in enumerate(UNSAFE)]
    expected += ["dependent is not preloaded, because it needs unsafe0, which starts a thread"]
    expected += ["reaching is not preloaded, because it loads own, which is the project's own"]
    expected += ["missing is not preloaded, because it fails with ModuleNotFoundError"]
    expected += ["safe.but_for_this is not preloaded, because it needs unsafe0"]
    assert len(warnings_of(result)) == len(expected)
    result.stdout.fnmatch_lines([f"gpushard: warning: {line}*" for line in expected])
    assert suite.receipt().workers[0].forked
    assert len(libraries.imports("safe.__init__")) == 2  # With its submodule, and then alone.


def test_a_module_that_starts_cuda_is_left_out(suite, libraries):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    driver = libraries.folder / "libcuda.so.1"
    source = "int on; void cuInit() { on = 1; } int cuCtxGetCurrent() { return on ? 0 : 3; }"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run(compiler, input=source, text=True, check=True)
    libraries.write("patient", f"import ctypes; DRIVER = ctypes.CDLL('{driver}')")
    libraries.write("eager", "import patient; patient.DRIVER.cuInit()")
    suite.write(
        "test_a.py", "import patient\ndef test(): assert patient.DRIVER.cuCtxGetCurrent() == 3"
    )
    result = run(suite, "-n1", "--gpushard-preload=patient,eager")
    result.assert_outcomes(passed=1)
    (warning,) = warnings_of(result)
    assert "eager is not preloaded, because it starts CUDA" in warning
    assert len(libraries.imports("patient")) == 1


@pytest.mark.usefixtures("no_shortcuts")
def test_a_forked_worker_has_its_own_state(suite, libraries):
    if not find_spec("numpy"):
        pytest.skip("needs numpy")
    libraries.write(
        "heavy.__init__",
        """
        import logging, random, warnings
        print("heavy says hello")
        random.random()
        class Log: pass
        def patched(): return "own"
        DICE, SEEDED = random.Random(), random.Random(7)
        LOG = logging.Logger("heavy")
        LOG.addHandler(logging.StreamHandler())
        os.environ["SET_BY_HEAVY"] = "yes"
        sys.path.append("/vendored")
        warnings.warn("heavy is old", DeprecationWarning)
        warnings.filterwarnings("ignore", "noise")
        """,
    )
    libraries.write(
        "heavy.extra",
        """
        import heavy, warnings
        heavy.patched = lambda: "patched"
        warnings.warn("extra is old", stacklevel=2)
        """,
    )
    suite.write(
        "test_a.py",
        """
        import contextlib, io, os, random, sys, warnings, pytest
        assert "heavy" not in sys.modules and "SET_BY_HEAVY" not in os.environ
        own_roll, twin = random.random(), random.Random(5)
        random.seed(5)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            import heavy, numpy.random
        assert printed.getvalue() == "heavy says hello\\n"
        assert random.random() == [twin.random(), twin.random()][1]
        assert not hasattr(heavy, "extra") and heavy.patched() == "own"
        import heavy.extra
        assert heavy.patched() == "patched"
        warnings.warn("noise")

        @pytest.mark.parametrize("number", range(2))
        def test(number, record_property):
            assert os.environ["SET_BY_HEAVY"] == "yes" and "/vendored" in sys.path
            assert heavy.SEEDED.random() == random.Random(7).random()
            for roll in (own_roll, numpy.random.random(), heavy.DICE.random()):
                record_property("roll", roll)
            heavy.LOG.error("said by heavy")
            heavy.Log.file = open(f"unflushed{number}", "w")
            heavy.Log.file.write("last words")
        """,
    )
    preload = "--gpushard-preload=heavy,heavy.extra,numpy.random"
    result = run(suite, "-n2", preload, "--capture=sys", "-rP", "--dist=loadgroup")
    result.assert_outcomes(passed=2, warnings=4)
    assert len(libraries.imports("heavy.__init__")) == len(libraries.imports("heavy.extra")) == 1
    assert len({roll for each in suite.receipt().attempts for roll in each.properties}) == 6
    result.stdout.fnmatch_lines(["*heavy is old", "*Captured stderr call*", "said by heavy"])
    result.stdout.fnmatch_lines(["*test_a.py:*: UserWarning: extra is old"])
    assert [file.read_text() for file in suite.path.glob("unflushed*")] == ["last words"] * 2


def test_a_variable_that_the_root_conftest_sets_first_costs_no_worker(suite, libraries):
    libraries.write("heavy", "MODE = os.environ.get('MODE')")
    suite.conftest("os.environ['MODE'] = 'set'; import heavy")
    suite.write("test_a.py", "import heavy\ndef test(): assert heavy.MODE == 'set'")
    result = run(suite, "-n1", "--gpushard-preload=heavy")
    result.assert_outcomes(passed=1)
    assert (len(suite.receipt().workers), warnings_of(result)) == (1, [])


HOOK = """
class Hook:
    def find_spec(self, name, path=None, target=None): return None
sys.meta_path.insert(0, Hook())
"""
CHANGES = {
    "sets MODE": "os.putenv('MODE', 'set')",
    "installs an import hook": HOOK,
    "changes where backend is found": "sys.path.append(os.path.abspath('build'))",
    "adds an entry point to triton.backends": "sys.path.append(os.path.abspath('plugins'))",
    "puts a stand-in for backend in sys.modules": "sys.modules['backend'] = None",
    "changes the working folder": "os.chdir('build')",
    "puts a stand-in for stub in sys.modules": (
        "import importlib.machinery as m, importlib.util as u\n"
        "sys.modules['stub'] = u.module_from_spec(m.ModuleSpec('stub', None))"
    ),
    "changes platform.machine": "import platform; platform.machine = lambda: 'arm64'",
    "changes the logger transformers.x": "logging.getLogger('transformers.x').disabled = True",
    "changes triton.SWITCH": "triton.SWITCH = True",
    "changes the logger transformers": "logging.getLogger('transformers').setLevel(40)",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_library_sees_what_the_suite_changes_before_its_import(suite, libraries, change):
    libraries.write("triton", "SWITCH = False")
    libraries.write(
        "transformers",
        "import importlib.util; importlib.util.find_spec('backend'); PID = os.getpid()",
    )
    suite.write("build/backend.py", "")
    suite.write("plugins/more-1.dist-info/entry_points.txt", "[triton.backends]\nmore = more")
    suite.write(
        "test_a.py",
        f"import logging, os, sys, pytest, triton\n{CHANGES[change]}\nimport transformers\n"
        "def test(): assert transformers.PID == os.getpid()",
    )
    result = run(suite, "-n1", "--gpushard-preload=triton,transformers")
    result.assert_outcomes(passed=1)
    (warning,) = warnings_of(result)
    assert f"transformers is not preloaded, because the suite {change}" in warning
    # With "auto", the same change keeps it from being learned.
    run(suite, "-n1", "--gpushard").assert_outcomes(passed=1)
    assert [list(each.libraries) for each in suite.receipt().workers] == [["triton"]]


@pytest.mark.parametrize(
    ("statement", "change"),
    [
        ("torch.cuda.start()", ""),
        ("torch.jit.trace = lambda: None", "changes torch.jit.trace"),
        ("os.putenv('CUDA_MODULE_LOADING', 'EAGER')", "sets CUDA_MODULE_LOADING"),
    ],
)
def test_only_a_librarys_own_first_use_may_precede_a_vouched_import(
    suite, libraries, statement, change
):
    libraries.write("torch.__init__", "from torch import cuda, jit")
    libraries.write("torch.jit", "def trace(): pass")
    libraries.write(
        "torch.cuda",
        """
        default_generators = ()
        def start():
            global default_generators
            default_generators = (object(),)
            os.putenv("CUDA_MODULE_LOADING", "LAZY")
        """,
    )
    libraries.write("transformers")
    stored = {"version": 1, "configs": {"default": {"libraries": ["torch", "transformers"]}}}
    suite.write(".gpushard/preload.json", json.dumps(stored))
    suite.write(
        "test_a.py", f"import os, torch\n{statement}\nimport transformers\ndef test(): pass"
    )
    result = run(suite, "-n1", "--gpushard", "-v")
    result.assert_outcomes(passed=1)
    assert ("transformers" in preloaded(suite)) == (not change)
    said = f"gpushard: transformers is not preloaded, because the suite {change}"
    assert sum(line.startswith(said) for line in result.outlines) == bool(change)


def test_a_module_of_the_users_list_may_depend_on_a_first_use(suite, libraries):
    libraries.write("torch.__init__")
    libraries.write("torch.cuda", "default_generators = ()")
    libraries.write("heavy", "from torch.cuda import default_generators")
    suite.write(
        "test_a.py",
        "import torch.cuda\ntorch.cuda.default_generators = (1,)\nimport heavy\n"
        "def test(): assert heavy.default_generators == (1,)",
    )
    run(suite, "-n1", "--gpushard-preload=torch.cuda,heavy").assert_outcomes(passed=1)


def test_a_first_run_preloads_what_the_controllers_conftest_imports(suite, libraries):
    libraries.write("triton", "MODE = None; time.sleep(0.01)")
    libraries.write("transformers", "from triton import MODE")
    suite.conftest("import triton; triton.MODE = 'set'; import transformers")
    suite.write("test_a.py", "import transformers\ndef test(): assert transformers.MODE == 'set'")
    result = run(suite, "-n2", "--gpushard", "-v")
    result.assert_outcomes(passed=1)
    # By the controller and the parent, and by the controller and each worker.
    assert (len(libraries.imports("triton")), len(libraries.imports("transformers"))) == (2, 3)
    assert len(suite.receipt().workers) == 2
    result.stdout.fnmatch_lines(["*transformers is not preloaded, because*changes triton.MODE*"])


def test_a_first_runs_wrong_guess_costs_one_worker_once(suite, libraries):
    libraries.write("triton", "MODE = os.environ.get('MODE')")
    suite.conftest(
        "if 'PYTEST_XDIST_WORKER' in os.environ: os.environ['MODE'] = '1'\nimport triton"
    )
    suite.write("test_a.py", "import triton\ndef test(): assert triton.MODE == '1'")
    for workers in (2, 1):
        run(suite, "-n1", "--gpushard").assert_outcomes(passed=1)
        assert len(suite.receipt().workers) == workers


@pytest.mark.parametrize(
    ("conftest", "files", "reason"),
    [
        ("", ["def test(): import heavy.extra"], "the suite does not import it while"),
        ("", ["import heavy", "import heavy.extra"], "the first test file to use its package"),
        (
            "if 'PYTEST_XDIST_WORKER' in os.environ: os.environ['MODE'] = '1'; import heavy.extra",
            [""],
            "the suite sets MODE",
        ),
    ],
    ids=["within a test", "by a later file", "by the first conftest"],
)
def test_a_worker_gives_up_before_its_first_test_and_tidies_up(
    suite, libraries, conftest, files, reason
):
    libraries.write("heavy.__init__")
    libraries.write("heavy.extra")
    suite.conftest(
        "import atexit\n"
        "def pytest_configure(): os.mkdir(f'lock{os.getpid()}')\n"
        "def pytest_unconfigure(): os.rmdir(f'lock{os.getpid()}')\n"
        "os.mkdir(early := f'lock{os.getpid()}-early'); atexit.register(os.rmdir, early)\n"
        + conftest
    )
    for number, text in enumerate(files):
        suite.write(f"test_{number}.py", text)
    suite.write("test_z.py", "def test_z(): pass")
    result = run(suite, "-n2", "--gpushard-preload=heavy,heavy.extra", "--max-worker-restart=0")
    assert (result.ret, result.errlines, list(suite.path.glob("lock*"))) == (0, [], [])
    assert len(ran := suite.ran()) == len(set(ran)) == result.parseoutcomes()["passed"]
    (warning,) = warnings_of(result)
    assert reason in warning


def test_a_library_that_reads_its_device_and_cache_sees_the_workers_own(
    suite, libraries, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    libraries.write(
        "heavy",
        "NAMES = 'CUDA_VISIBLE_DEVICES', 'TRITON_CACHE_DIR'; SEEN = [*map(os.getenv, NAMES)]",
    )
    suite.write(
        "test_a.py",
        """
        import heavy, os, pytest
        @pytest.mark.parametrize("number", [0, 1, pytest.param(2, marks=pytest.mark.serial)])
        def test(number, record_property):
            assert heavy.SEEN == [os.environ[name] for name in heavy.NAMES]
            record_property("device", heavy.SEEN[0])
        """,
    )
    result = run(suite, "-n2", "--gpushard-preload=heavy", "--gpushard-cache=fresh")
    result.assert_outcomes(passed=3)
    receipt = suite.receipt()
    assert sorted(each.properties[0][1] for each in receipt.attempts) == ["0", "0,1", "1"]
    assert all(worker.forked for worker in receipt.workers)
    assert warnings_of(result) == []


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("shadowed", "changes where"),
        ("measured", "its coverage"),
        ("old", "makes an error"),
        ("checks", "register_assert_rewrite"),
    ],
)
def test_a_library_that_the_suite_shadows_measures_or_rejects_is_imported_afresh(
    suite, libraries, name, reason
):
    pytest.importorskip("pytest_cov")
    libraries.write("shadowed", "WHOSE = 'library'")
    libraries.write("measured", "VALUE = 1")
    libraries.write("old", "import warnings; warnings.warn('old', FutureWarning, stacklevel=2)")
    libraries.write("checks", "def check(x): assert x == 1")
    suite.conftest("pytest.register_assert_rewrite('checks')")
    suite.write("sub/shadowed.py", "WHOSE = 'suite'")
    suite.write(
        "sub/test_a.py",
        """
        import checks, measured, shadowed, pytest
        for _ in range(2):
            with pytest.raises(FutureWarning): import old
        def test():
            assert shadowed.WHOSE == "suite"
            with pytest.raises(AssertionError, match="2 == 1"): checks.check(2)
        """,
    )
    options = ["-Werror::FutureWarning", "--cov=measured", "--cov-fail-under=100"]
    result = run(suite, "-n1", f"--gpushard-preload={name}", *options, beside=["pytest_cov"])
    result.assert_outcomes(passed=1)
    (warning,) = warnings_of(result)
    assert (result.ret, reason in warning) == (0, True)


def test_the_run_goes_on_when_the_parent_is_killed(suite, libraries):
    libraries.write("heavy", "PARENT = os.getpid()")
    suite.write(
        "test_a.py",
        """
        import heavy, os, signal
        def test_one(): os.kill(heavy.PARENT, signal.SIGKILL)
        def test_two(): os._exit(1)
        def test_three(): pass
        """,
    )
    result = run(suite, "-n1", "--gpushard-preload=heavy")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*warning: the warm parent has failed*"])
    assert [worker.forked for worker in suite.receipt().workers] == [True, False]


def test_a_parent_that_stops_answering_is_given_up(tmp_path, monkeypatch):
    process = WorkerProcess(tmp_path, 0)
    parent = WarmParent(process, os.environ, Setup(Project(tmp_path), [], [], 60, os.getpid()))
    try:
        os.kill(process.popen.pid, signal.SIGSTOP)
        parent.preload(["heavy"])
        assert parent.take_refusals() == []
        later = walltime.now() + 200
        with monkeypatch.context() as patch:
            patch.setattr(walltime, "now", lambda: later)
            with pytest.raises(ConnectionError):
                parent.take_refusals()
    finally:
        parent.retire()
        process.wait_for_all(10)


def test_a_parent_that_is_still_importing_dies_with_its_controller(suite, libraries):
    libraries.write("heavy", "time.sleep(99)")
    suite.write("test_a.py", "def test(): pass")
    with suite.start("-n1", "--gpushard-preload=heavy") as controller:
        log = libraries.folder / "heavy.log"
        wait_for(lambda: log.exists() and log.read_text())
        controller.send_signal(signal.SIGKILL)
    (parent,) = libraries.imports("heavy")
    wait_for(lambda: not is_running(parent), 10)


def test_a_worker_that_gives_up_as_its_session_starts_finishes_that_session(suite, libraries):
    libraries.write("heavy")
    suite.conftest("""
        def pytest_sessionstart():
            if "PYTEST_XDIST_WORKER" in os.environ:
                os.mkdir("lock")
                os.environ["MODE"] = "1"
                import heavy
        def pytest_sessionfinish():
            if "PYTEST_XDIST_WORKER" in os.environ:
                os.rmdir("lock")
    """)
    suite.files(1, 1)
    run(suite, "-n1", "--gpushard-preload=heavy").assert_outcomes(passed=1)


@pytest.mark.usefixtures("no_shortcuts")
def test_the_collector_shows_a_librarys_objects_and_ends_suspended_code(suite, libraries):
    libraries.write("heavy", "CACHE = []")
    suite.write(
        "test_a.py",
        """
        import gc, heavy
        def hold(mark=__import__("os").mkdir):  # Python may clear the globals first.
            try:
                yield
            finally:
                mark("released")
        def test_held():
            heavy.CACHE.append(held := [])
            assert any(each is heavy.CACHE for each in gc.get_referrers(held))
            held += [held, generator := hold()]
            next(generator)
        """,
    )
    run(suite, "-n1", "--gpushard-preload=heavy").assert_outcomes(passed=1)
    assert (suite.path / "released").exists()


@pytest.mark.parametrize(
    ("body", "steps", "is_spared"),
    [
        ("while True: yield", 1, True),
        ("with open(os.devnull): yield", 0, True),
        ("with open(os.devnull): yield", 1, False),
        ("yield from iter([1, 2])", 1, False),
    ],
)
@pytest.mark.usefixtures("no_shortcuts")
def test_the_last_collections_are_spared_unless_a_generator_has_work_left(body, steps, is_spared):
    program = (
        "import atexit, gc, os\n"
        "atexit.register(lambda: print(gc.get_freeze_count() > 1000))\n"
        "from pytest_gpushard.runner.preload.quick_exit import finalise_at_exit\n"
        "finalise_at_exit()\n"
        f"def make():\n    {body}\n"
        f"kept = make()\nfor _ in range({steps}): next(kept)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{is_spared}\n"


def test_numpy_may_be_imported_before_the_library_that_preloads_it(suite, libraries):
    pytest.importorskip("numpy")
    libraries.write("heavy", "import numpy")
    suite.write("test_a.py", "import numpy\nimport heavy\ndef test(): pass")
    result = run(suite, "-n1", "--gpushard-preload=heavy")
    result.assert_outcomes(passed=1)
    assert warnings_of(result) == []


needs_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs `lazy import`")


@needs_lazy_imports
def test_a_forked_worker_and_its_parent_can_import_a_submodule_lazily(suite, libraries):
    libraries.write("heavy.__init__")
    libraries.write("heavy.one", "NUMBER = 1")
    libraries.write("heavy.two", "NUMBER = 2")
    libraries.write("user", "lazy from heavy import one\nNUMBER = one.NUMBER")
    suite.write(
        "test_a.py",
        """
        import user
        lazy from heavy import two
        def test(): assert (user.NUMBER, two.NUMBER) == (1, 2)
        """,
    )
    result = run(suite, "-n1", "--gpushard-preload=user")
    result.assert_outcomes(passed=1)
    assert warnings_of(result) == []


@needs_lazy_imports
@pytest.mark.parametrize(
    ("statement", "is_change"),
    [
        ("heavy.VALUE, heavy.inner", False),
        ("heavy.VALUE = ['another']", True),
        ("heavy.missing = 'a stand-in'", True),
    ],
)
def test_using_a_lazy_name_is_no_change_but_replacing_it_is(suite, libraries, statement, is_change):
    libraries.write("heavy", "lazy from inner import VALUE\nlazy import inner\nlazy import missing")
    libraries.write("inner", "VALUE = []")
    libraries.write("second", "import heavy")
    suite.write("test_a.py", f"import heavy\n{statement}\nimport second\ndef test(): pass")
    result = run(suite, "-n1", "--gpushard-preload=heavy,second")
    result.assert_outcomes(passed=1)
    assert ("because the suite changes heavy." in result.stdout.str()) == is_change
    assert len(warnings_of(result)) == is_change
