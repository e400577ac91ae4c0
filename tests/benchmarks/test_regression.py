"""The regression phase, baselines, problems and exported results."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.benchmarks.baselines import (
    Baseline,
    Subject,
    baseline_of,
    compare,
    read_baselines,
    update_baselines,
)
from pytest_gpushard.benchmarks.problems import parse_problems
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.model import Measurement
from pytest_gpushard.settings import Settings
from tests.schemas import validate
from tests.suite import together

DATA = Path(__file__).parents[2] / "data"
PROBLEMS = f"--gpushard-problems={DATA / 'samples/problems.json'}"
SPEED = """
import os, time, pytest
@pytest.mark.gpu_regression
def test_kernel(gpu_benchmark):
    result = gpu_benchmark(lambda: time.sleep(float(os.environ["SECONDS"])), bytes=1e6, tolerance=1)
    assert result.bytes_per_second == 1e6 / result.median
    assert not os.getenv("WRONG")
"""


def valid(path, schema):
    data = json.loads(Path(path).read_text())
    validate(data, json.loads((DATA / f"schemas/{schema}.schema.json").read_text()))
    return data


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_regression_tests_run_last(suite, workers):
    for name in "abc":
        suite.write(f"test_{name}.py", "def test(): pass")
    suite.run("--gpushard-regression=test_a.py", "--gpushard-serial=test_b.py", workers)
    assert [(a.key[5], a.phase) for a in suite.receipt().attempts] == [
        ("c", "parallel"),
        ("b", "serial"),
        ("a", "regression"),
    ]


def test_the_life_of_a_baseline(suite, gpushard, monkeypatch):
    def run(seconds, *options):
        monkeypatch.setenv("SECONDS", str(seconds))
        return suite.run("--gpushard", *options)

    suite.write("test_speed.py", SPEED)
    first = run(0.02)
    assert first.ret == 0
    first.stdout.fnmatch_lines(["*test_kernel: * ms, spread*GB/s on cpu, unlocked; no baseline"])
    assert gpushard("merge", "--update-baseline").exit_code == 0
    (baseline,) = valid("gpushard-baseline.json", "baseline")["baselines"]
    assert baseline["median"] >= 0.02

    slower = run(0.15, "-n1", "--reruns=1")
    assert slower.parseoutcomes() == {"failed": 1, "rerun": 1}
    slower.stdout.fnmatch_lines(["Slower than its baseline: * ms against * ms (+*%) on cpu*"])
    assert "SLOWER" in gpushard("merge").output
    faster = run(0.001)
    assert faster.ret == 0
    faster.stdout.fnmatch_lines(["*stale baseline: -*"])

    monkeypatch.setenv("WRONG", "1")
    run(0.001)
    assert "No baseline written" in gpushard("merge", "--update-baseline").output


def test_the_fixtures_work_with_the_plugin_off(suite, monkeypatch):
    monkeypatch.setenv("SECONDS", "0")
    suite.write("test_speed.py", SPEED + "def test_problem(gpu_problem): pass")
    suite.run("--strict-markers").assert_outcomes(passed=1, skipped=1)


def test_problems_are_selected_sharded_and_exported(suite, gpushard, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "77")
    monkeypatch.setenv("GITHUB_SHA", "c0ffee")
    suite.write(
        "test_speed.py",
        """
        import pytest
        @pytest.mark.parametrize("backend", ["wave", "torch"])
        def test(gpu_benchmark, gpu_problem, backend):
            gpu_benchmark(lambda: None, flops=gpu_problem["M"])
        @pytest.mark.gpu_problems("attention")
        def test_one_kind(gpu_problem): assert gpu_problem.kernel_type == "attention"
        """,
    )
    suite.run(PROBLEMS, "-k", "one_kind", "-n1", "--gpushard-dir=other").assert_outcomes(passed=1)
    suite.ran()
    ran = together(suite.shards(2, PROBLEMS, "-k", "gemm and wave", "--gpushard-tag=backend=wave"))
    assert len(ran) == 2
    assert "gemm-square-K_512-M_512-N_512-dtype_f16" in ran[0]

    assert gpushard("merge", "--results=ours.json", "--pytorch-results=v3.json").exit_code == 0
    ours = valid("ours.json", "results")["results"]
    assert {(r["commit"], r["clock"], r["flops"]) for r in ours} == {
        ("c0ffee", "unlocked", 512),
        ("c0ffee", "unlocked", 8192),
    }
    records = json.loads(Path("v3.json").read_text())
    assert len(records) == 4
    for record in records:
        assert (record["schema_version"], record["workflow_id"]) == ("v3", 77)
        assert (record["model"]["type"], record["model"]["backend"]) == ("gemm", "wave")
        assert all(isinstance(value, str) for value in record["model"]["extra_info"].values())


parameters = st.dictionaries(
    st.text(max_size=3), st.integers(0, 3) | st.text(max_size=3), max_size=3
)


@given(st.lists(parameters, min_size=1, max_size=8))
def test_ids_are_distinct_and_do_not_depend_on_order(shapes):
    rows = [{"kernelType": "gemm", "problem": shape} for shape in shapes]
    forward, backward = (parse_problems(json.dumps(each), "p") for each in (rows, rows[::-1]))
    assert {each.id: each.problem for each in forward} == {e.id: e.problem for e in backward}
    assert len({each.id for each in forward}) == len(
        {json.dumps(s, sort_keys=True) for s in shapes}
    )


@pytest.mark.parametrize("text", ["[]", "<html>", '[{"kernelType": "gemm"}]', "[7]"])
def test_bad_problems_stop_the_run(suite, text):
    suite.write("problems.json", text)
    assert suite.run("--gpushard-problems=problems.json").ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize(
    ("median", "spread", "comparison"),
    [(1.04, 0, "same"), (1.06, 0, "slower"), (1.06, 0.2, "same"), (0.94, 0, "faster")],
)
def test_a_change_must_exceed_tolerance_and_noise(median, spread, comparison):
    assert compare(Measurement(median, spread, 9), Baseline(1.0), 0.05).comparison == comparison


def test_baseline_files(tmp_path):
    sample = valid(DATA / "samples/baseline.json", "baseline")
    path = tmp_path / "baseline.json"
    path.write_text(json.dumps(sample), encoding="utf-16")
    assert list(read_baselines(path).values()) == [Baseline(0.00025, 0.004)]
    for old, new, message in (
        ("0.00025", "NaN", 'item 1 of "baselines"'),
        ('": 1,', '": 2,', "Upgrade"),
    ):
        path.write_text(json.dumps(sample).replace(old, new))
        with pytest.raises(GpushardError, match=message):
            read_baselines(path)


def test_what_would_turn_a_check_off_gets_a_warning(suite):
    suite.write(
        "test_a.py", "import pytest\n@pytest.mark.gpu_problems('gem')\ndef test(gpu_problem): pass"
    )
    result = suite.run(PROBLEMS, "--gpushard-baseline=typo.json")
    result.stdout.fnmatch_lines(["*typo.json does not exist*", "*type gem*only attention, gemm."])


def test_problem_types_match_whatever_their_case_and_spaces(suite):
    kinds = ("flash attention", "FlashAttention", "flash attention ", "gemm")
    problems = [{"kernelType": kind, "problem": {"M": m}} for m, kind in enumerate(kinds)]
    suite.write("problems.json", json.dumps(problems))
    marker = "@pytest.mark.gpu_problems('Flash Attention')"
    suite.write("test_a.py", f"import pytest\n{marker}\ndef test(gpu_problem): pass")
    suite.run("--gpushard-problems=problems.json").assert_outcomes(passed=3)


def test_a_baselines_device_matches_whatever_its_case_and_spaces(tmp_path):
    typed = Subject("a.py::test", "", "nvidia  h100 ", "1280MHz")
    measured = Subject("a.py::test", "", "NVIDIA H100", "1280 MHz")
    settings = Settings(tmp_path, {})
    baselines = read_baselines(update_baselines(settings, {typed: Baseline(1.0)}))
    assert baseline_of(measured, baselines) == Baseline(1.0)
    assert baseline_of(measured._replace(device="NVIDIA H200"), baselines) is None
    path = update_baselines(settings, {measured: Baseline(2.0)})
    assert read_baselines(path) == {measured: Baseline(2.0)}
