"""Turning the plugin on loses no data, and ignores no option."""

import json
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.merge.test_merge import problems

FLAKY = "TRIES = []\ndef test():\n TRIES.append(1)\n assert len(TRIES) > 1, 'first try'\n"


def test_coverage_outlives_a_replaced_worker(suite):
    pytest.importorskip("pytest_cov")
    suite.write("kernels.py", "def first():\n return 1\ndef second():\n return 2\n")
    suite.write(
        "test_a.py",
        """
        import kernels
        def test_1():
            kernels.first()
            raise RuntimeError("CUDA error: device-side assert triggered")
        def test_2(): kernels.second()
        """,
    )
    suite.write("pyproject.toml", "[tool.gpushard]\ntimeout = 60")
    result = suite.run("--cov=kernels", beside=["pytest_cov"], isolated=True)
    result.stdout.fnmatch_lines(["kernels.py*100%"])


def test_any_value_reaches_the_reports_as_its_text(suite, gpushard):
    if not find_spec("numpy"):  # An in-process pytest would unload it, and it loads only once.
        pytest.skip("needs numpy")
    suite.conftest(
        "@pytest.hookimpl(wrapper=True)\ndef pytest_runtest_makereport(item):\n"
        " report = yield\n report.extra_place = {'path': item.path}\n return report"
    )
    suite.write(
        "test_a.py",
        """
        import enum, pathlib, numpy
        class Kind(enum.Enum): GEMM = 1
        VALUES = [numpy.float64(0.25), numpy.int8(3), Kind.GEMM, pathlib.PurePosixPath("a/b"),
                  [numpy.float32(1)], numpy.str_("x"), bytearray(b"a"), 7, None]
        def test(record_property):
            for value in VALUES: record_property("value", value)
        """,
    )

    def values(path):
        return [each.get("value") for each in ElementTree.parse(path).iter("property")]

    suite.run("--junitxml=plain.xml", isolated=True)
    assert suite.run("--gpushard", "-n1", "--junitxml=ours.xml").ret == 0
    gpushard("merge", "--junit=merged.xml")
    assert values("ours.xml") == values("merged.xml") == values("plain.xml")
    assert values("ours.xml")[0] == "0.25"


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest has subtests from version 9")
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_subtests_keep_their_parameters(suite, gpushard, workers):
    suite.write(
        "test_a.py",
        """
        import pathlib
        def test(subtests):
            for size in (16, 32):
                with subtests.test(pathlib.Path("gemm"), size=size, dtype="half"):
                    assert size == 16
        """,
    )
    result = suite.run("--gpushard", workers)
    result.stdout.fnmatch_lines(["SUBFAILED[[]gemm] (size=32, dtype='half') test_a.py::test*"])
    merge = gpushard("merge", "--junit=merged.xml")
    assert "(size=32, dtype='half')" in merge.output
    assert "(size=32, dtype='half')" in Path("merged.xml").read_text()


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_flaky_test_has_one_case_in_pytests_report(suite, workers):
    suite.write("test_a.py", FLAKY + "def test_broken(): assert 0")
    suite.run("--gpushard", "--reruns=2", "--junitxml=out.xml", workers)
    report = ElementTree.parse("out.xml").find("testsuite")
    assert [[child.tag for child in case] for case in report] == [["flakyFailure"], ["failure"]]
    assert (report.get("tests"), report.get("failures")) == ("2", "1")


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_the_flaky_packages_retries_are_retries(suite, gpushard, workers):
    pytest.importorskip("flaky")
    suite.write("test_a.py", FLAKY.replace("def test", "import flaky\n@flaky.flaky\ndef test"))
    assert suite.run("--gpushard", workers, beside=["flaky"], isolated=True).ret == 0
    result = gpushard("merge")
    assert (result.exit_code, "first with: AssertionError: first try" in result.output) == (0, True)


def test_a_parametrized_session_fixture_is_not_rebuilt_for_each_file(suite):
    suite.conftest(
        "@pytest.fixture(scope='session', params='abcd')\n"
        "def model(): time.sleep(0.3); open('setups', 'a').write('x')"
    )
    for number in range(12):
        suite.write(f"test_{number}.py", "def test(model): pass")
    suite.run("--gpushard", "-n2").assert_outcomes(passed=48)
    assert 4 <= len(Path("setups").read_text()) <= 6


def by_worker(suite):
    order = {}
    for attempt in suite.receipt().attempts:
        order.setdefault(attempt.worker, []).append(attempt.key)
    return list(order.values())


@pytest.mark.parametrize("option", ["--ff", "--nf", "by a conftest"])
def test_a_chosen_order_holds_under_workers(suite, option):
    suite.durations(dict.fromkeys(suite.files(4, 3), 5) | {"test_z.py::test": 0.001})
    suite.write("test_z.py", "def test(): assert 0")
    if option == "--ff":
        suite.run()
    elif option != "--nf":
        suite.conftest("def pytest_collection_modifyitems(items): items.reverse()")
    suite.run("--gpushard", "-n2", option if option.startswith("-") else "-q")
    assert "test_z.py::test" in [tests[0] for tests in by_worker(suite)]


def test_no_loadscope_reorder_holds(suite):
    for number in range(1, 5):
        suite.write(
            f"test_{number}.py", "".join(f"def test_{n}(): pass\n" for n in range(number**2))
        )
    suite.run("--gpushard", "-n2", "--dist=loadscope", "--no-loadscope-reorder")
    firsts = [[test[:6] for test in tests[:5]] for tests in by_worker(suite)]
    assert all(files == sorted(files) for files in firsts)
    assert ["test_1", *["test_2"] * 4] in firsts


def test_a_timeout_mark_replaces_the_setting(suite):
    suite.write(
        "test_a.py",
        """
        import time, pytest
        @pytest.mark.timeout(30)
        def test_longer(): time.sleep(2.2)
        @pytest.mark.timeout(timeout=0.3)
        def test_shorter(): time.sleep(1)
        """,
    )
    suite.run("--gpushard-timeout=2").assert_outcomes(passed=1, failed=1)
    assert [each.outcome for each in suite.receipt().attempts] == ["passed", "failed"]


@pytest.mark.usefixtures("no_shortcuts")
def test_a_breakpoint_works_under_a_timeout(suite):
    suite.write("pyproject.toml", "[tool.gpushard]\ntimeout = 1")
    suite.write("test_a.py", "def test():\n size = 6\n breakpoint()\n")
    typed = b"p size * 7\n!import time; time.sleep(1.5)\nprint(size * 11)\nc\n"
    result = suite.pytester.run(sys.executable, "-m", "pytest", *suite.arguments(), stdin=typed)
    result.stdout.fnmatch_lines(["(Pdb) 42", "*(Pdb) 66", "*1 passed*"])


def test_later_workers_keep_their_number_below_the_count(suite):
    suite.files(3, 1)
    suite.write("test_dies.py", "import os\ndef test_1(): os._exit(1)\ndef test_after(): pass")
    suite.write("test_last.py", "def test_alone(): pass")
    suite.run("-n2", "--dist=loadfile", "--gpushard-serial=test_last.py")
    assert {span.environ["PYTEST_XDIST_WORKER"] for span in suite.spans().values()} <= {
        "gw0",
        "gw1",
    }


def test_a_notebook_is_never_cut(suite, gpushard):
    suite.conftest(
        """
        class Cell(pytest.Item):
            def runtest(self): exec(self.name, self.parent.names)
        class Notebook(pytest.File):
            def collect(self):
                self.names = {}
                return [Cell.from_parent(self, name=line) for line in self.path.read_text().split()]
        def pytest_collect_file(file_path, parent):
            if file_path.suffix == ".ipynb":
                return Notebook.from_parent(parent, path=file_path)
        """
    )
    suite.write("demo.ipynb", "a=1 b=a c=b d=c e=d f=e")
    suite.shards(2, "-n2")
    assert gpushard("merge").output.endswith("passed: 6 tests ran exactly once\n")


def test_the_printed_commands_reproduce_a_failure(suite, gpushard, monkeypatch):
    suite.conftest(
        "def pytest_addoption(parser): parser.addoption('--dtype', default='float')\n"
        "def pytest_generate_tests(metafunc):\n"
        " metafunc.parametrize('dtype', [metafunc.config.getoption('dtype')])"
    )
    suite.write("test_a.py", "def test_1(dtype): pass\ndef test_2(dtype): assert dtype == 'float'")
    for shard in (1, 2):
        suite.run(f"--shard={shard}/2", "--dtype", "half", "--junitxml=out.xml")
    receipt = suite.receipt_paths()[-1]
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    before = gpushard("merge").output
    assert (
        "FAILED test_a.py::test_2[half] - AssertionError: assert 'half' == 'float' (shard 2)"
        in before
    )
    (command,) = [e for e in Path("summary.md").read_text().splitlines() if e.startswith("pytest ")]
    assert "junit" not in command
    suite.run(*shlex.split(command)[1:]).assert_outcomes(failed=1)
    assert gpushard("merge").output.endswith("failed: 1 of 2 tests failed\n")
    assert "--dtype=half" in suite.run(f"--gpushard-replay={receipt}").stderr.str()


def test_our_options_can_be_asked_for_in_a_plain_run(suite):
    suite.write(
        "test_a.py",
        """
        import pytest
        def test(pytestconfig):
            assert pytestconfig.getoption("--gpushard-mode") is None
            assert pytestconfig.option.gpushard_fail_on_flaky is None
            with pytest.raises(ValueError): pytestconfig.getoption("--gpushard-typo")
        """,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GPUSHARD_DEFAULT_LOCK_DIR")
        suite.pytester.runpytest_inprocess("-pno:asyncio").assert_outcomes(passed=1)


def test_nightly_repeats_keep_a_teardown_error(suite, gpushard):
    suite.write(
        "test_a.py",
        "import pytest\n@pytest.fixture(scope='module')\ndef shared():\n yield\n"
        " raise OSError('stuck')\ndef test(shared): pytest.skip()",
    )
    suite.write("list.txt", "test_a.py::test")
    result = suite.run("--gpushard-disabled=list.txt", "--gpushard-mode=rerun-disabled-tests")
    assert (result.ret, "OSError: stuck" in result.stdout.str()) == (1, True)
    assert gpushard("merge").exit_code == 1


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_shard_in_a_file_of_arguments(suite, workers):
    suite.files(1, 4)
    suite.write("args.txt", "--shard\n1\n--num-shards=2\n")
    suite.run("@args.txt", workers).assert_outcomes(passed=2)


@pytest.mark.parametrize("how", ["argument", "PYTEST_ADDOPTS", "path"])
def test_timings_are_written_where_they_are_read(suite, gpushard, monkeypatch, how):
    suite.write("sub/pytest.ini", "[pytest]")
    suite.write("sub/test_a.py", "def test_1(): pass\ndef test_2(): pass")
    options = {"argument": ["-c", "sub/pytest.ini", "sub"], "path": ["sub"]}.get(how, ["sub"])
    if how == "PYTEST_ADDOPTS":
        monkeypatch.setenv(how, "-c sub/pytest.ini --gpushard-dir=state")
    suite.shards(2, *options)
    receipts = [] if how == "PYTEST_ADDOPTS" else ["sub/.gpushard/runs"]
    assert gpushard("merge", *receipts, "--update-timings").exit_code == 0
    plan = json.loads(gpushard("plan", "--num-shards=2", "--json", "sub").stdout)
    suite.run("--shard=1/2", *options).stdout.fnmatch_lines([f"*{plan['digest']}, 100% with*"])


def test_settings_in_addopts_reach_the_commands(suite, gpushard):
    suite.files(1, 1)
    suite.write("times.json", "{}")
    suite.write("pytest.ini", "[pytest]\naddopts = --gpushard-timings=times.json")
    suite.run()
    gpushard("merge", "--update-timings")
    assert "test_0" in Path("times.json").read_text()


def test_a_merge_says_when_the_shards_read_another_file(suite, gpushard):
    suite.files(1, 1)
    suite.write("times.json", "{}")
    suite.run("--gpushard-timings=times.json")
    assert "--timings=times.json" in gpushard("merge", "--update-timings").output


def test_every_import_is_charged_to_every_shard(suite, gpushard):
    suite.write("library.py", "import time\ntime.sleep(1.5)")
    suite.write("rare.py", "import time\ntime.sleep(0.4)")
    for name in "abcd":
        suite.write(
            f"test_{name}.py", f"import library{', rare' * (name == 'd')}\ndef test(): pass"
        )
    suite.run("--gpushard")
    gpushard("merge", "--update-timings")
    table = json.loads(Path("gpushard-timings.json").read_text())["configs"]["default"]
    assert table["startup_seconds"] >= 1.8
    suite.run("--shard=2/2")
    assert suite.receipt().plan.expected_seconds >= 1.8


def test_the_local_flow_survives_a_typo_and_a_red_shard(suite, gpushard, monkeypatch):
    suite.files(3, 2)
    suite.conftest("def pytest_runtest_call(): assert not os.getenv('OUTAGE')")
    suite.write("pyproject.toml", "[tool.gpushard]")
    for typo in (["-k", "tpyo"], ["tset_0.py"], ["--shard=1/2", "-m", "tpyo"]):
        suite.run(*typo)
    suite.run("--shard=1/2")
    monkeypatch.setenv("OUTAGE", "1")
    suite.run("--shard=2/2")
    assert gpushard("merge", "--update-timings").exit_code == 1
    monkeypatch.delenv("OUTAGE")
    suite.run("--shard=2/2")
    assert problems(gpushard, "--update-timings") == (0, {})
    assert Path("gpushard-timings.json").exists()


def test_a_small_run_still_counts_when_it_shows_a_new_failure(suite, gpushard, monkeypatch):
    suite.files(1, 2)
    suite.conftest("def pytest_runtest_call(): assert not os.getenv('OUTAGE')")
    suite.shards(2)
    monkeypatch.setenv("OUTAGE", "1")
    suite.run("--gpushard", "-k", "test_1")
    assert gpushard("merge").exit_code == 1


def test_a_merge_hides_the_folder_that_it_makes_from_git(suite, gpushard):
    suite.files(1, 1)
    suite.run("--gpushard-dir=elsewhere")
    gpushard("merge", "elsewhere")
    assert Path(".gpushard/.gitignore").read_text() == Path("elsewhere/.gitignore").read_text()


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest's subtests")
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_progress_letters_are_not_a_tests_output(suite, workers):
    suite.write(
        "test_a.py",
        """
        import unittest
        class TestSub(unittest.TestCase):
            def test(self):
                for number in range(3):
                    with self.subTest(number): self.assertNotEqual(number, 1)
        """,
    )
    result = suite.run("--gpushard", "-q", "--reruns=1", workers, isolated=True)
    assert result.parseoutcomes()["rerun"] == 1
    result.stdout.no_fnmatch_line("*Captured stdout*")
