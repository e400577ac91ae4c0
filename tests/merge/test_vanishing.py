"""Tests do not vanish in silence: not with a GPU, a package, a matrix or a cut."""

import os
import shutil
from pathlib import Path

import pytest

from tests.merge.test_merge import problems
from tests.suite import together

ON_A_GPU = """
import os
def test_cpu(): pass
if os.getenv("CUDA_VISIBLE_DEVICES"):
    def test_cuda(): pass
"""


def record_timings(suite, gpushard, *arguments, **options):
    suite.run("--gpushard", *arguments, **options)
    assert gpushard("merge", "--update-timings").exit_code == 0
    shutil.rmtree(".gpushard/runs")
    suite.ran()


@pytest.mark.parametrize("lost", [[2], [1, 2]])
def test_a_lost_gpu_fails_the_merge_and_keeps_the_timings(suite, gpushard, monkeypatch, lost):
    suite.write("test_a.py", ON_A_GPU)
    suite.write("test_b.py", ON_A_GPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    record_timings(suite, gpushard)
    for shard in (1, 2):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if shard in lost else "0")
        assert suite.run(f"--shard={shard}/2").ret == 0
    code, found = problems(gpushard, "--update-timings")
    assert (code, found["lost-gpu"]["shards"]) == (3, lost)
    assert Path("gpushard-timings.json").read_text().count("test_cuda") == 2


def test_a_config_of_its_own_may_run_without_a_gpu(suite, gpushard, monkeypatch):
    suite.write("test_a.py", ON_A_GPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    record_timings(suite, gpushard)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    suite.run("--gpushard-config=cpu")
    assert problems(gpushard, "--strict") == (0, {})


def test_a_variable_does_not_hide_a_broken_driver(suite, gpushard, monkeypatch):
    suite.files(2, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    tool = suite.write("bin/nvidia-smi", "#!/bin/sh\necho '0, GPU-a, H100, 81559, 580.1, 9.0'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)
    suite.run("--shard=1/2")
    tool.write_text("#!/bin/sh\nexit 9")
    suite.run("--shard=2/2")
    assert problems(gpushard)[1]["lost-gpu"]["shards"] == [2]


@pytest.mark.parametrize(
    ("source", "conftest"),
    [
        ("if not os.getenv('GONE'):\n def test_it(): pass", ""),
        ("os.getenv('GONE') and pytest.importorskip('no_triton')\ndef test_it(): pass", ""),
        ("def test_it(): pass", "collect_ignore = ['test_a.py'] * len(os.getenv('GONE', ''))"),
    ],
)
def test_strict_fails_for_tests_gone_from_unchanged_files(
    suite, gpushard, monkeypatch, source, conftest
):
    suite.files(1, 2)
    suite.conftest(conftest)
    suite.write("test_a.py", f"import os, pytest\n{source}")
    record_timings(suite, gpushard)
    monkeypatch.setenv("GONE", "1")
    suite.shards(2)
    assert problems(gpushard) == (0, {})
    code, found = problems(gpushard, "--strict", "--update-timings")
    assert (code, found["vanished-tests"]["tests"]) == (3, ["test_a.py::test_it"])
    assert "test_it" in Path("gpushard-timings.json").read_text()


def test_strict_lets_edited_and_deleted_files_lose_tests(suite, gpushard):
    suite.files(3, 2)
    record_timings(suite, gpushard)
    suite.write("test_0.py", "def test_0(): pass")
    Path("test_1.py").unlink()
    suite.shards(2)
    assert problems(gpushard, "--strict") == (0, {})


GITLAB = {"GITLAB_CI": "true", "CI_NODE_INDEX": "1", "CI_NODE_TOTAL": "2"}
AZURE = {"SYSTEM_JOBPOSITIONINPHASE": "1", "SYSTEM_TOTALJOBSINPHASE": "2"}


@pytest.mark.parametrize(
    ("variables", "status"),
    [
        (GITLAB | {"CI_JOB_NAME": "test: [a100, 3.12]"}, 4),
        (GITLAB | {"CI_JOB_NAME": "test: [gpu] 1/2"}, 0),
        (AZURE | {"SYSTEM_PARALLELEXECUTIONTYPE": "MultiConfiguration"}, 4),
        (AZURE | {"SYSTEM_PARALLELEXECUTIONTYPE": "MultiMachine"}, 0),
    ],
)
def test_auto_takes_no_matrix_for_shards(suite, monkeypatch, variables, status):
    suite.files(1, 2)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = suite.run("--shard=auto")
    assert (result.ret, "matrix" in result.stderr.str()) == (status, status == 4)


def shards_of(shards, part):
    return {number for number, shard in enumerate(shards) for test in shard if part in test}


@pytest.mark.parametrize(
    ("dist", "timings"),
    [
        ("loadfile", "none"),
        ("loadfile", "unaware"),
        ("loadscope", "unaware"),
        ("loadscope", "aware"),
    ],
)
def test_dist_keeps_its_units_on_one_shard(suite, gpushard, dist, timings):
    methods = "".join(f"  def test_{n}(self): pass\n" for n in range(3))
    suite.write("test_a.py", f"class TestA:\n{methods}class TestB:\n{methods}")
    if timings != "none":
        record_timings(suite, gpushard, *[f"--dist={dist}"] * (timings == "aware"))
    shards = suite.shards(3, f"--dist={dist}", "-n1")
    assert len(together(shards)) == 6
    parts = ["test_a.py"] if dist == "loadfile" else ["TestA", "TestB"]
    assert all(len(shards_of(shards, part)) == 1 for part in parts)
    assert problems(gpushard) == (0, {})


GROUPED = """
import builtins, pytest
@pytest.mark.xdist_group("model")
def test_bound_{name}():
    if not hasattr(builtins, "model") and "{name}" == "b": pytest.skip("no model")
    builtins.model = True
def test_free(): pass
"""


def test_a_group_across_files_stays_on_one_shard(suite, gpushard):
    for name in "ab":
        suite.write(f"test_{name}.py", GROUPED.format(name=name))
    for _ in ("without timings", "with them"):
        assert len(shards_of(suite.shards(2, "-n1"), "bound")) == 1
        assert problems(gpushard, "--update-timings") == (0, {})


DEPENDENT = """
import pytest
@pytest.mark.dependency(name="built")
def test_0(): pass
@pytest.mark.dependency(depends=["built"])
def test_1(): pass
"""


def test_dependencies_stay_together_within_and_across_files(suite, gpushard):
    pytest.importorskip("pytest_dependency")
    suite.write("test_a.py", DEPENDENT)
    suite.write(
        "test_b.py",
        "import pytest\n@pytest.mark.dependency(depends=['built'], scope='session')\n"
        "def test_2(): pass\n",
    )
    suite.files(2, 2)
    for _ in ("without timings", "with them"):
        assert len(together(suite.shards(3, "-n2", beside=["dependency"]))) == 7
        assert problems(gpushard, "--update-timings") == (0, {})


def test_a_dependency_that_a_new_process_forgot_fails_the_merge(suite, gpushard):
    pytest.importorskip("pytest_dependency")
    suite.write("test_a.py", DEPENDENT)
    suite.run("--gpushard-serial=*::test_1", "-n1", beside=["dependency"])
    assert problems(gpushard)[1]["cut-group"]["tests"] == ["test_a.py::test_1"]


@pytest.mark.parametrize("workers", [[], ["-n1"]])
@pytest.mark.parametrize(("step", "skipped", "status"), [(-1, "bad", 1), (1, "good", 0)])
def test_a_failed_value_is_followed_to_its_new_id(
    suite, gpushard, monkeypatch, workers, step, skipped, status
):
    suite.write(
        "test_a.py",
        f"""
        import os, pytest
        AGAIN = os.path.exists("again")
        @pytest.mark.parametrize("case", [("bad",), ("good",)][::{step} if AGAIN else 1])
        def test(case):
            if AGAIN and case == ({skipped!r},):
                pytest.skip("busy")
            assert AGAIN or case == ("good",)
        """,
    )
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_RUN_ID", "7")
    for attempt in "12":
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", attempt)
        suite.run("--gpushard", *workers)
        (suite.path / "again").touch()
    found_status, found = problems(gpushard)
    assert (found_status, "failed-then-skipped" in found) == (status, bool(status))


def test_a_function_whose_list_of_devices_is_now_empty_has_begun_to_skip(suite, gpushard):
    source = (
        "import os, pytest\n@pytest.mark.parametrize('on', [] if os.path.exists('x') else 'ab')"
    )
    suite.write("test_a.py", f"{source}\ndef test_it(on): pass")
    record_timings(suite, gpushard)
    suite.write("x", "")
    suite.shards(2)
    assert len(problems(gpushard)[1]["newly-skipped"]["tests"]) == 2
