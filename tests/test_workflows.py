"""Lint the example workflows, and play their own ``run:`` lines against a GitHub look-alike."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.fakes.actions import Run
from tests.fakes.artifacts import FakeArtifacts
from tests.fakes.clocks import ClockedGpus
from tests.fakes.github import FakeGitHub

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workflows are for Linux")

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples" / "workflows"
GITLAB = EXAMPLES / "gitlab-ci.yml"
WORKFLOWS = sorted({*EXAMPLES.glob("*.yml"), *ROOT.glob(".github/workflows/*.yml")} - {GITLAB})

OPS = """
import os, pathlib, unittest

class TestOps(unittest.TestCase):
    def test_fixed(self): pass
    def test_broken(self): self.fail()

def test_add():
    assert (os.environ["GITHUB_RUN_ATTEMPT"], os.environ.get("TEST_CONFIG")) != ("1", "inductor") \\
        or os.environ["GITHUB_EVENT_NAME"] == "schedule"
"""
# Stands in for Triton, and for a pull request that changes what it generates.
COMPILING = """
import json, os, pathlib

def test_compile():
    folder = pathlib.Path(os.environ["TRITON_CACHE_DIR"], "VARIANT")
    folder.mkdir()
    (folder / "scale.json").write_text(json.dumps({"name": "scale", "num_warps": 4}))
    (folder / "scale.ttir").write_text("tt.func @scale")
    (folder / "scale.ptx").write_text(f"mul.f32 {os.environ['GITHUB_EVENT_NAME']};")

def test_backend():
    assert os.environ["GPUSHARD_CONFIG"] != "rocm"
"""
SPEED = """
import os, pathlib

def test_speed():
    (clock,) = pathlib.Path(os.environ["FAKE_GPU_SETTINGS"]).glob("*.locked")
    assert (clock.read_text().strip(), os.environ["ENABLE_TMA"]) == ("1275", "1")
"""


@pytest.fixture
def github(monkeypatch):
    with FakeGitHub().install(monkeypatch) as fake:
        yield fake


@pytest.fixture
def project(suite):
    """A repository that has copied the examples."""
    shutil.copytree(EXAMPLES, suite.path / ".github" / "workflows")
    options = " ".join(suite.arguments())
    suite.write("pytest.ini", f"[pytest]\naddopts = {options}\n")
    suite.write("disabled-tests.json", "[]")
    return suite


@pytest.fixture
def start(project, github, tmp_path):
    return lambda *event, **options: Run(project.path, tmp_path, *event, **options)


def ran(*jobs):
    """The tests that the suite itself saw start, by their last names."""
    logs = (job.workspace / "ran.log" for job in jobs)
    lines = (line for log in logs if log.exists() for line in log.read_text().splitlines())
    return sorted(json.loads(line).rpartition("::")[2] for line in lines)


def pull_request(github, body=""):
    return {"pull_request": github.add_issue("A change", body, pull_request={})}


def steps_of(workflow):
    jobs = yaml.safe_load(workflow.read_text(encoding="utf-8"))["jobs"]
    return [step for job in jobs.values() for step in job.get("steps", ())]


def test_actionlint_passes(tmp_path):
    if not shutil.which("actionlint"):
        if os.environ.get("REQUIRE_TEST_TOOLS"):
            pytest.fail("REQUIRE_TEST_TOOLS is set, and actionlint is not on PATH: see .ci/run")
        pytest.skip("actionlint is not on PATH")
    # It finds the workflows that others call from the root of a repository.
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github" / "workflows").mkdir(parents=True)
    (tmp_path / ".github" / "actionlint.yaml").write_text(
        "self-hosted-runner: {labels: [gpu, H100]}"
    )
    for workflow in WORKFLOWS:
        shutil.copy(workflow, tmp_path / ".github" / "workflows")
    result = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda path: path.name)
def test_scripts_can_be_cancelled_and_hold_no_outside_text(workflow):
    for script in (step.get("run", "") for step in steps_of(workflow)):
        assert set(re.findall(r"\$\{\{ (.*?) \}\}", script)) <= {"matrix.shard"}
        assert script.count("pytest ") == script.count("exec pytest ")


def test_the_minimal_workflow_takes_15_lines():
    text = (EXAMPLES / "minimal.yml").read_text(encoding="utf-8")
    plumbing = r"(?m)^ {6}- (?:uses: actions/|run: pip install).*\n(?: {8}.*\n)*|^#.*\n"
    assert len(re.sub(plumbing, "", text).splitlines()) <= 15


def test_minimal(project, start):
    project.files(1, 3)
    project.write("tests/runtime/test_alone.py", "def test_alone(): pass")
    project.write("disabled-tests.json", '["test_0.py::test_2"]')
    run = start("push", {})
    assert run.play("minimal.yml"), run.log
    assert ran(*run.named("test")) == ["test_0", "test_1", "test_alone"]
    report = run.artifacts / "report-1"
    assert len(ElementTree.parse(report / "report.xml").findall(".//testcase")) == 4
    assert "test_alone" in (report / "gpushard-timings.json").read_text()


@pytest.fixture
def inductor(project, github):
    project.write("test_ops.py", OPS)
    project.write("test_more.py", "def test_mul(): pass")
    github.add_issue("DISABLED test_fixed (__main__.TestOps)")
    github.add_issue("DISABLED test_broken (__main__.TestOps)")
    project.write("pyproject.toml", "[tool.gpushard]\nrepeats = 2")


def test_inductor_for_a_pull_request_and_its_re_run(project, github, inductor, start):
    record = ["user", "9", "", "inductor", "linux-rocm", "test (inductor)"]
    project.write("jobs.json", json.dumps({"a job": record}))
    project.write("experiments.txt", "experiments: {lf: {rollout_perc: 100}}\n---")
    variables = {"DISABLED_JOBS": "jobs.json", "RUNNER_EXPERIMENTS": "experiments.txt"}
    run = start("pull_request", pull_request(github, "Fixes #1 [keep-going]"), variables=variables)
    assert not run.play("inductor.yml"), run.log
    assert "::error file=test_ops.py" in run.named("cuda/merge")[0].log, run.log
    assert run.named("rocm/test") == run.named("rocm/merge") == []
    (passed,) = (job for job in run.named("cuda/test") if job.passed)
    assert passed.runner == "lf.linux.g5.4xlarge.nvidia.gpu"

    # Neither newer timings nor a newer list may reach the shard that runs again.
    run.cache["timings-linux-cuda-1"] = b'{"test_more.py::test_mul": 500}'
    github.issues[2]["state"] = "closed"
    assert run.play("inductor.yml"), run.log
    assert passed in run.named("cuda/test")
    assert ran(*run.named("cuda/test")) == ["test_add", "test_fixed", "test_mul"]
    assert run.named("cuda/merge")[0].summary


def test_inductor_at_night(inductor, start):
    run = start("schedule", {"schedule": "29 8 * * *"})
    assert run.play("inductor.yml"), run.log
    for platform in ("cuda", "rocm"):
        jobs = run.named(f"{platform}/test")
        leak_checks = [job for job in jobs if "mem_leak_check" in job.row]
        reruns = [job for job in jobs if "rerun_disabled_tests" in job.row]
        assert len(leak_checks) == len(reruns) == len(jobs) / 2
        assert ran(*leak_checks) == ["test_add", "test_mul"]
        assert ran(*reruns) == ["test_broken"] * 2 + ["test_fixed"] * 2
    assert [key.rsplit("-", 2)[0] for key in run.cache] == [
        "history-linux-cuda",
        "history-linux-rocm",
    ]


def test_triton_at_night_and_then_for_a_pull_request(project, github, start, machine, monkeypatch):
    gpus = ClockedGpus(machine, monkeypatch, "nvml")
    shutil.copy(EXAMPLES / "triton.toml", project.path / "pyproject.toml")
    project.write("tests/unit/test_ops.py", COMPILING)
    project.write("tests/runtime/test_alone.py", "def test_alone(): pass")
    project.write("tests/regression/test_speed.py", SPEED)
    unit = {f"tests/unit/test_ops.py::test_{name}": 500 for name in ("compile", "backend")}
    rest = ("tests/runtime/test_alone.py::test_alone", "tests/regression/test_speed.py::test_speed")
    project.durations(unit | dict.fromkeys(rest, 400))

    night = start("schedule", {"schedule": "0 3 * * *"})
    assert night.play("triton.yml"), night.log
    jobs = night.named("test")
    assert [(job.row["config"], job.passed) for job in jobs] == [
        *[("h100", True)] * 2,
        ("rocm", False),
        ("xpu", True),
    ], night.log
    assert ran(*jobs[:2]) == ["test_alone", "test_backend", "test_compile", "test_speed"]
    assert (gpus.state(), github.writes) == ([{}], [])

    with FakeArtifacts(github) as artifacts:
        packed = (night.artifacts / "kernels-h100" / "kernels.tar.gz").read_bytes()
        artifacts.add("kernels-h100", {"kernels.tar.gz": packed}, event="schedule")
        run = start("pull_request", pull_request(github))
        assert run.play("triton.yml"), run.log
    assert [job.row["config"] for job in run.named("test")] == ["h100", "h100", "rocm"]
    verdict, kernels = (comment["body"] for comment in github.comments[1])
    assert "test_backend" in verdict
    assert "+mul.f32 pull_request;" in kernels


def test_helion(project, start):
    names = ["gemm", "softmax", "softmax_bwd"]
    tests = (f"def test_{name}(): pass\n" for name in [*names, "unasked"])
    project.write("benchmarks/test_kernels.py", "".join(tests))
    run = start("workflow_dispatch", {"inputs": {"kernels": ",".join(names), "max-runners": 2}})
    assert run.play("helion.yml"), run.log
    assert [ran(job) for job in run.named("benchmark")] == [
        ["test_gemm", "test_softmax_bwd"],
        ["test_softmax"],
    ]


def test_wave(project, start):
    problems = [
        {"kernelType": kind, "problem": {"M": m}} for kind in ("gemm", "conv") for m in (1, 2)
    ]
    project.write("problems.json", json.dumps(problems))
    project.write("benchmarks/test_all.py", "def test_problem(gpu_problem): pass")
    inputs = {"machine": "mi325", "backend": "all", "kernel": "gemm"}
    run = start("workflow_dispatch", {"inputs": inputs})
    assert run.play("wave.yml"), run.log
    assert ran(*run.named("benchmark")) == [f"test_problem[gemm-default-M_{m}]" for m in (1, 2)]


def test_gitlab(project):
    tests = project.files(1, 2)
    jobs = yaml.safe_load(GITLAB.read_text(encoding="utf-8"))
    total = jobs["test"]["parallel"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environ = os.environ | {"GITLAB_CI": "true", "CI_PIPELINE_ID": "1", "PATH": path}
    nodes = [{"CI_NODE_INDEX": f"{n + 1}", "CI_NODE_TOTAL": f"{total}"} for n in range(total)]
    for name, variables in [*(("test", node) for node in nodes), ("merge", {})]:
        script = "\n".join(jobs[name]["script"])
        subprocess.run(["bash", "-ec", script], env=environ | variables, check=True)
    assert sorted(project.ran()) == tests
    assert (project.path / jobs["merge"]["artifacts"]["reports"]["junit"]).exists()
