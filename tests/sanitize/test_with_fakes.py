"""The mode sanitize, with a fake compute-sanitizer and a fake driver."""

import json
from pathlib import Path

import pytest

FAKES = Path(__file__).parents[1] / "fakes"
MODE = "--gpushard-mode=sanitize"
GPU = """
import ctypes

driver = ctypes.CDLL("libcuda.so.1")
driver.cuInit(0)

def launch(*findings):
    driver.launch("".join(each + "\\n" for each in findings).encode())

def run(*findings):
    launch(*findings)
    driver.cuCtxSynchronize()
"""


@pytest.fixture
def suite(suite, fake_sanitizer):
    suite.write("gpu.py", GPU)
    return suite


def verdicts(suite):
    return {each.key.partition("::")[2]: each for each in suite.receipt().attempts if each.final}


def test_only_findings_fail_a_test_and_nothing_hides_one(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import os, pathlib, subprocess, sys
        import pytest
        from gpu import launch, run

        def test_many(): run(*["write flood k.py:1"] * 120, "read other k.py:2")
        def test_unawaited(): launch("read late k.py:3")
        def test_right(): assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
        def test_failed_call(): run("api cuMemAlloc_v2")
        def test_graph(): raise RuntimeError("cannot capture")
        def test_skips(): pytest.skip("no")
        def test_gives_up(): pytest.xfail("no")

        @pytest.fixture
        def ends_badly():
            yield
            launch("write in_teardown")

        def test_teardown(ends_badly): pass

        @pytest.mark.xfail
        def test_xfail(): launch("write expected k.py:4"); assert False
        def test_quarantined(): launch("write listed k.py:5")
        def test_then_skips(): launch("write skipping k.py:6"); pytest.skip("no")

        def test_child():
            subprocess.run([sys.executable, "-Sc", "import gpu; gpu.run('read rank k.py:7')"])

        @pytest.mark.flaky(reruns=1)
        def test_retried(once=[]):
            if not once:
                once.append(launch("write once k.py:8"))
                assert False

        def test_before_crash(): pass

        def test_crash():
            os.system("sleep 100 &")  # The sanitizer waits for this.
            while True:
                run(*["write fatal k.py:9"] * 100)
        """,
    )
    entry = {"test": "test_a.py::test_quarantined", "action": "quarantine"}
    suite.write("disabled.json", json.dumps({"version": 1, "tests": [entry]}))
    result = suite.run(MODE, "--gpushard-disabled=disabled.json", "--junitxml=out.xml")
    result.assert_outcomes(failed=9, passed=3, skipped=3)
    found = {name: each.message for name, each in verdicts(suite).items() if each.fails_the_job}
    write, read = (
        f"Invalid __global__ {how} of size 4 bytes in kernel" for how in ("write", "read")
    )
    assert found == {
        "test_many": f"{write} flood at k.py:1, and 1 more finding",
        "test_unawaited": f"{read} late at k.py:3",
        "test_teardown": f"{write} in_teardown (build it with -lineinfo to see the line)",
        "test_xfail": f"{write} expected at k.py:4",
        "test_quarantined": f"{write} listed at k.py:5",
        "test_then_skips": f"{write} skipping at k.py:6",
        "test_child": f"{read} rank at k.py:7",
        "test_retried": f"{write} once at k.py:8",
        "test_crash": f"{write} fatal at k.py:9",
    }
    assert not suite.receipt().faults
    assert (suite.path / "out.xml").read_text().count("<failure") == 9
    account = [
        "*sanitize checked 12 of 15 tests, 2 could not be checked, 1 skipped*",
        "*NOT CHECKED test_a.py::test_graph - *RuntimeError: cannot capture",
    ]
    result.stdout.fnmatch_lines(["Invalid __global__ write of size 4 bytes (120 times)"])
    result.stdout.fnmatch_lines(["The test was stopped there, *", *account[::-1]])
    assert result.duration < 90
    merged = gpushard("merge")
    assert merged.exit_code == 1
    pytest.LineMatcher(merged.output.splitlines()).fnmatch_lines(account)

    replay = ("--gpushard-replay", suite.receipt_paths()[-1])
    suite.run(*replay).assert_outcomes(failed=1)


def test_a_worker_is_replaced_when_memory_is_low_or_the_sanitizer_is_in_doubt(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        from gpu import driver, run

        def test_some(): driver.take_memory(400)
        def test_more(): driver.take_memory(200)
        def test_doubt(): run("say Internal Sanitizer Error: Unable to allocate enough memory")
        def test_graph(): run("say Program hit cudaErrorStreamCaptureUnsupported"); assert False
        def test_last(): pass
        """,
    )
    result = suite.run(MODE, "-n0", "-x")
    assert result.ret == 0
    found = verdicts(suite)
    assert [each.worker for each in found.values()] == ["gw0", "gw0", "gw1", "gw2", "gw3"]
    assert "Unable to allocate enough memory" in found["test_doubt"].unchecked
    merged = gpushard("merge")
    assert merged.exit_code == 0
    assert "passed: 3 tests; 2 more not checked" in merged.output


def test_a_finding_outside_every_test_fails_the_run(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import atexit
        from gpu import launch, run

        launch("write at_import k.py:1")
        atexit.register(run, "read at_exit k.py:2")

        def test_right(): pass
        """,
    )
    result = suite.run(MODE)
    assert result.ret == 1
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        [
            "gpushard: * before a worker's first test: * kernel at_import at k.py:1.",
            "gpushard: * after test_a.py::test_right had ended: * kernel at_exit at k.py:2.",
        ]
    )
    assert gpushard("merge").exit_code == 1


def test_a_run_that_checks_nothing_fails(suite, gpushard):
    suite.write("test_a.py", "import os\ndef test_dies(): os._exit(1)")
    result = suite.run(MODE)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["NOT CHECKED test_a.py::test_dies - *crashed*"])
    result.stdout.fnmatch_lines(["gpushard: no test was checked, so this run fails."])
    assert gpushard("merge").exit_code == 1


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("PATH", "", "needs compute-sanitizer, which is not on PATH"),
        ("FAKE_SANITIZER_IS_BLIND", "1", "did not find an overrun that was planted"),
    ],
)
def test_a_missing_or_blind_checker_fails_the_run(
    suite, gpushard, monkeypatch, variable, value, words
):
    suite.files(1, 1)
    with monkeypatch.context() as patch:
        patch.setenv(variable, value)
        result = suite.run(MODE)
    assert (result.ret, suite.ran()) == (4, [])
    assert words in result.stderr.str()
    assert gpushard("merge").exit_code == 3
