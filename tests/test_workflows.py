"""Lint the actions and the example workflows, and play them against look-alikes of CI systems."""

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

from tests.fakes import FAKE_TRITON_GPU, needs_triton, uv_project
from tests.fakes.actions import OURS, Run
from tests.fakes.artifacts import FakeArtifacts
from tests.fakes.clocks import ClockedGpus
from tests.fakes.github import REPO, TOKEN, FakeGitHub
from tests.fakes.gitlab import Pipeline
from tests.fakes.remote import Remote

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workflows are for Linux")

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples" / "workflows"
GITLAB = set(EXAMPLES.glob("gitlab-*.yml"))
WORKFLOWS = sorted({*EXAMPLES.glob("*.yml"), *ROOT.glob(".github/workflows/*.yml")} - GITLAB)
ACTIONS = sorted(ROOT.glob("actions/*/action.yml"))

# In the first attempt, this signals the step's first process, as GitHub does to cancel a job.
CANCELLED = """
import os, signal, time

def test_before(): pass

def test_cancelled():
    if os.environ["GITHUB_RUN_ATTEMPT"] == "1":
        os.kill(int(os.environ["RUNNER_STEP_PID"]), signal.SIGTERM)
        time.sleep(60)
"""
CRASH_AT_EXIT = """
import atexit, os

if os.environ["GITHUB_RUN_ATTEMPT"] == "1":
    atexit.register(os._exit, 139)
"""
IN_CONTAINER = """
import os, subprocess, sys

def test_where():
    assert sys.prefix == {prefix!r}
    assert os.stat(".").st_uid != os.geteuid()
    trusted = subprocess.check_output(["git", "config", "--get-all", "safe.directory"], text=True)
    assert trusted.splitlines() == [os.getcwd()]
"""
FAILS_AT_FIRST = """
import os

def test_b(): assert os.environ["GITHUB_RUN_ATTEMPT"] != "1"
"""
NIGHTLY = """
import os

KEPT = []

def test_fixed(): pass
def test_leaky(): KEPT.append(bytearray(8 << 20))
def test_retried(): assert "CI_FIRST_TRY" not in os.environ
"""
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
KERNEL = """
import triton, triton.language as tl, triton_gpu

@triton.jit
def fill(X): tl.store(X, 1.0)

def test_fill(): fill[(1,)](triton.MockTensor(tl.float32))
"""
# Stands in for JAX, and for a pull request that leaves something in its cache.
CACHING = """
import os, pathlib

def test_cache():
    folder = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
    found = sorted(each.read_text() for each in folder.iterdir())
    pathlib.Path("found.txt").write_text(" ".join([os.environ["GPUSHARD_AUTOTUNE"], *found]))
    event = os.environ.get("GITHUB_EVENT_NAME") or os.environ["CI_PIPELINE_SOURCE"]
    (folder / f"{event}-{'0' * 64}-cache").write_text(event)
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
def remote(project, tmp_path):
    return Remote(project.path, tmp_path / "remote.git")


@pytest.fixture
def stores(remote, tmp_path):
    """Returns the tips of the remote's git stores."""
    command = ["git", "ls-remote", tmp_path / "remote.git", "*gpushard*"]
    return lambda: subprocess.check_output(command, text=True).splitlines()


@pytest.fixture
def start(remote, github, tmp_path):
    return lambda *event, **options: Run(remote, tmp_path, *event, **options)


@pytest.fixture
def nightly(project, fake_sanitizer):
    """A leak, and a disabled test whose next rerun is enough to enable it."""
    project.write("test_ops.py", NIGHTLY)
    entry = {"test": "test_ops.py::test_fixed", "added": "2020-01-01"}
    project.write("disabled-tests.json", json.dumps({"version": 1, "tests": [entry]}))
    settings = "store = 'git'\ndisabled = ['disabled-tests.json']\nrepeats = 2"
    project.write("pyproject.toml", f"[tool.gpushard]\n{settings}")
    for name in ("nightly.yml", "gitlab-nightly.yml"):
        edit(project, name, "triage --apply", "triage --apply --passes 2")


def edit(project, name, old, new):
    """Change the project's copy of an example."""
    file = project.path / ".github" / "workflows" / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def ran(*jobs):
    """The tests that the suite itself saw start, by their last names."""
    logs = (job.workspace / "ran.log" for job in jobs)
    lines = (line for log in logs if log.exists() for line in log.read_text().splitlines())
    return sorted(json.loads(line).rpartition("::")[2] for line in lines)


def pull_request(github, body="", source=REPO):
    ends = {"head": {"repo": {"full_name": source}}, "base": {"repo": {"full_name": REPO}}}
    return {"pull_request": github.add_issue("A change", body, pull_request={}) | ends}


def load(file):
    return yaml.safe_load(file.read_text(encoding="utf-8"))


def steps_of(file):
    content = load(file)
    jobs = [content["runs"]] if "runs" in content else content["jobs"].values()
    return [step for job in jobs for step in job.get("steps", ())]


def as_workflow(action):
    """actionlint reads no action's steps, so make them those of a workflow."""
    inputs = {name: {"type": "string"} for name in load(action)["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": steps_of(action)}
    return yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}})


def require(tool):
    if not shutil.which(tool):
        if os.environ.get("REQUIRE_TEST_TOOLS"):
            pytest.fail(f"REQUIRE_TEST_TOOLS is set, and {tool} is not on PATH: see .ci/run")
        pytest.skip(f"{tool} is not on PATH")


def test_actionlint_passes(tmp_path):
    require("actionlint")
    # It finds the workflows that others call from the root of a repository.
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github" / "workflows").mkdir(parents=True)
    (tmp_path / ".github" / "actionlint.yaml").write_text(
        "self-hosted-runner: {labels: [gpu, H100]}"
    )
    # It checks an action's metadata, and the inputs given to it, only if the action is local.
    shutil.copytree(ROOT / "actions", tmp_path / "actions")
    texts = {each.name: OURS.sub(r"./\1", each.read_text(encoding="utf-8")) for each in WORKFLOWS}
    texts |= {f"action-{each.parent.name}.yml": as_workflow(each) for each in ACTIONS}
    for name, text in texts.items():
        (tmp_path / ".github" / "workflows" / name).write_text(text, encoding="utf-8")
    result = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("file", WORKFLOWS + ACTIONS, ids=lambda path: "/".join(path.parts[-2:]))
def test_scripts_can_be_cancelled_and_hold_no_outside_text(file):
    for script in (step.get("run", "") for step in steps_of(file)):
        assert set(re.findall(r"\$\{\{ (.*?) \}\}", script)) <= {"matrix.shard"}
        assert script.count("pytest ") == len(re.findall(r"exec (.*launch.py. )?pytest ", script))


def test_the_readme_shows_the_workflow_that_is_played():
    text = (EXAMPLES / "tests.yml").read_text(encoding="utf-8")
    assert f"```yaml\n{text}```" in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["tests.yml", "gitlab-ci.yml"])
def test_a_whole_workflow_takes_25_lines(name):
    assert len((EXAMPLES / name).read_text(encoding="utf-8").splitlines()) <= 25


@pytest.mark.parametrize("file", WORKFLOWS, ids=lambda path: path.name)
def test_no_workflow_wastes_a_gpu_or_loses_receipts_to_a_time_limit(file):
    workflow = load(file)
    events = workflow[True]  # YAML reads "on" so.
    if "pull_request" in events:
        assert events["push"]["branches"] == ["main"]
        assert "merge_group" in events
        assert "pull_request" in workflow["concurrency"]["cancel-in-progress"]
    for job in workflow["jobs"].values():
        assert "timeout-minutes" in job or job.get("runs-on") in (None, "ubuntu-latest")
    assert not any("timeout-minutes" in step for step in steps_of(file))


def test_an_input_is_split_into_words_and_never_run(tmp_path):
    def words(text):
        command = [sys.executable, ROOT / "actions" / "launch.py", "printf", "<%s>"]
        environ = os.environ | {"EXTRA_ARGUMENTS": text}
        return subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)

    assert words("-k 'a or b'\n$(id) *; `id`").stdout == "<-k><a or b><$(id)><*;><`id`>"
    unclosed = words("-k 'a")
    assert (unclosed.returncode, unclosed.stdout) == (1, "")
    assert "Check its quotes" in unclosed.stderr


def test_a_cancelled_shard_resumes_and_a_fork_reads_what_it_stored(project, github, stores, start):
    edit(project, "tests.yml", "-n 2 ", "")  # Workers are slow to start.
    project.write("test_a.py", CANCELLED)
    project.write("test_b.py", "def test_b(): pass")
    short = {f"test_a.py::test_{name}": 1 for name in ("before", "cancelled")}
    project.durations(short | {"test_b.py::test_b": 2})
    run = start("push", {})
    assert not run.play("tests.yml"), run.log
    (passed,) = (job for job in run.named("test") if job.passed)
    assert "received SIGTERM" in run.named("merge")[0].summary

    assert run.play("tests.yml"), run.log
    assert [ran(job) for job in run.named("test") if job is not passed] == [["test_cancelled"]]
    assert "3 tests ran" in run.named("merge")[0].summary
    report = run.artifacts / "gpushard.report.2"
    assert len(ElementTree.parse(report / "report.xml").findall(".//testcase")) == 3
    assert "test_cancelled" in (report / "report.html").read_text()
    assert TOKEN not in run.log
    files = filter(Path.is_file, run.folder.rglob("*"))
    assert [file for file in files if TOKEN.encode() in file.read_bytes()] == []

    (stored,) = stores()
    (project.path / ".test_durations").unlink()
    project.write("test_a.py", "def test_before(): pass\ndef test_cancelled(): pass")
    edit(project, "tests.yml", "[1, 2]", "[1]")
    fork = start("pull_request", pull_request(github, source="stranger/kernels"))
    assert fork.play("tests.yml"), fork.log
    assert "100% with timings" in fork.named("test")[0].log
    assert "from a fork may only read" in fork.named("merge")[0].log
    assert stores() == [stored]


def test_later_runs_find_mains_kernels_and_never_a_pull_requests(project, github, start):
    project.write("test_a.py", CACHING)
    edit(project, "tests.yml", "[1, 2]", "[1]")
    edit(project, "tests.yml", "args: -n 2 --reruns 2", "install: false")
    edit(project, "tests.yml", "if: always()", "if: failure()")  # The merge takes no part.

    def found_by(*event):
        run = start(*event)
        assert run.play("tests.yml"), run.log
        assert {each.suffix for each in run.artifacts.glob("*/*")} == {".jsonl"}
        return (run.named("test")[0].workspace / "found.txt").read_text().split()

    request = pull_request(github)
    assert found_by("push", {}) == ["reuse"]
    assert found_by("pull_request", request) == ["reuse", "push"]
    assert found_by("pull_request_target", request) == ["reuse", "push"]
    assert found_by("push", {}) == ["reuse", "push"]


def choose_keys(workspace, **variables):
    outputs = workspace / "outputs"
    outputs.write_text("")
    environ = os.environ | {"SHARD": "1/2", "GITHUB_OUTPUT": str(outputs)} | variables
    command = [sys.executable, "-B", ROOT / "actions" / "caches.py"]
    subprocess.run(command, cwd=workspace, env=environ, check=True)
    return dict(line.split("=") for line in outputs.read_text().splitlines())


@pytest.mark.parametrize(
    ("event", "ref", "is_checked_out", "saves"),
    [
        ("schedule", "refs/heads/main", True, True),
        ("pull_request", "refs/pull/1/merge", False, True),
        ("pull_request", "refs/heads/main", True, False),  # It has been merged.
        ("workflow_dispatch", "refs/heads/main", False, False),
        ("issue_comment", "refs/heads/main", True, False),
        ("workflow_run", "refs/heads/main", True, False),
    ],
)
def test_only_a_refs_own_code_saves_kernels(remote, tmp_path, event, ref, is_checked_out, saves):
    remote.check_out(sha := remote.commit(), workspace := tmp_path / "workspace")
    variables = {"GITHUB_EVENT_NAME": event, "GITHUB_REF": ref}
    outputs = choose_keys(workspace, GITHUB_SHA=sha if is_checked_out else "0" * 40, **variables)
    assert ("save" in outputs) == saves


def test_each_config_and_shard_has_a_key_and_a_kept_workspace_is_not_trusted(tmp_path):
    (left := tmp_path / ".gpushard" / "kernels-kept" / "of-a-pull-request").mkdir(parents=True)
    jobs = [{}, {"SHARD": "2/2"}, {"GPUSHARD_CONFIG": "rocm"}, {"JOB_INDEX": "3"}]
    assert len({choose_keys(tmp_path, **job)["job"] for job in jobs}) == len(jobs)
    assert not left.exists()


def test_committed_timings_and_a_crash_at_exit(project, stores, start):
    edit(project, "tests.yml", "-n 2 ", "")
    edit(project, "tests.yml", "[1, 2]", "[1]")
    project.write("pyproject.toml", "[tool.gpushard]\nstore = 'off'")
    project.files(1, 2)
    project.conftest(CRASH_AT_EXIT)
    run = start("push", {})
    assert not run.play("tests.yml"), run.log
    (merge,) = run.named("merge")
    assert "Python exited with status 139 after pytest had ended" in merge.log
    assert not merge.passed

    assert run.play_all_again("tests.yml"), run.log
    assert ran(*run.named("test")) == ["test_0", "test_1"]
    assert "test_1" in (run.artifacts / "gpushard.report.2" / "gpushard-timings.json").read_text()
    assert stores() == []


@pytest.fixture
def uv_site(tmp_path, monkeypatch):
    """The site-packages of the environment that ``uv run`` uses."""
    require("uv")
    places = {"UV_CACHE_DIR": tmp_path / "uv", "UV_PROJECT_ENVIRONMENT": tmp_path / "venv"}
    for name, value in (uv_project.OFFLINE | places).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    return uv_project.make_environment(tmp_path / "venv", sys.executable)


def test_the_readmes_workflow_in_a_container_with_uv(project, uv_site, start, tmp_path):
    if os.geteuid():
        pytest.skip("only root can give the workspace to another user")
    edit(project, "tests.yml", "[1, 2]", "[1]")
    edit(project, "tests.yml", "    steps:", "    container: cuda\n    steps:")
    edit(project, "tests.yml", "{args: -n 2 ", "{command: uv run pytest, args: -n 1 ")
    project.write("pyproject.toml", "[project]\nname = 'kernels'\nversion = '1'")
    project.write("test_a.py", IN_CONTAINER.format(prefix=str(tmp_path / "venv")))
    before = set(uv_site.glob("*.dist-info"))
    run = start("push", {}, source=uv_project.copy_actions(tmp_path))
    assert run.play("tests.yml"), run.log
    assert ran(*run.named("test")) == ["test_where"]
    assert "Pushed 1 receipt" in run.named("merge")[0].log
    assert set(uv_site.glob("*.dist-info")) ^ before == {uv_site / "pytest_gpushard-0.dist-info"}


def test_a_package_that_is_too_old_is_named_and_kept(uv_site, tmp_path):
    (metadata,) = uv_site.glob("pytest_xdist-*/METADATA")
    metadata.write_text(text := "Metadata-Version: 2.1\nName: pytest_xdist\nVersion: 3.6.1\n")
    command = [sys.executable, uv_project.copy_actions(tmp_path) / "actions" / "install.py", "test"]
    environ = os.environ | {"PYTEST_COMMAND": "venv/bin/pytest"}
    result = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert "pytest-xdist 3.6.1 is too old (it needs 3.8 or newer)" in result.stderr
    assert (result.returncode, metadata.read_text()) == (1, text)
    assert not list(uv_site.glob("*gpushard*"))


def test_the_merge_is_installed_beside_the_jobs_packages(uv_site, tmp_path):
    source = uv_project.copy_actions(tmp_path)
    backend = source / "backend.py"  # uv would download what only the job's environment has.
    backend.write_text(backend.read_text().replace("Requires-Dist: pytest>=8.4", ""))
    environ = os.environ | {"RUNNER_TEMP": str(tmp_path), "GITHUB_PATH": str(tmp_path / "paths")}
    command = [tmp_path / "venv" / "bin" / "python", source / "actions" / "install.py", "merge"]
    subprocess.run(command, cwd=tmp_path, env=environ, check=True)
    program = Path((tmp_path / "paths").read_text().strip(), "gpushard")
    assert "--push" in subprocess.check_output([program, "merge", "--help"], text=True)
    assert not list(uv_site.glob("*gpushard*"))


def test_a_project_in_a_subfolder_runs_two_commands_and_keeps_its_store(project, stores, start):
    (project.path / "pytest.ini").unlink()
    project.write("python/pyproject.toml", "[tool.gpushard]\nstore = 'off'")
    project.write("python/test_a.py", "def test_a(): pass")
    project.write("python/test_b.py", FAILS_AT_FIRST)
    options = "working-directory: python, install: false"
    second = f"- uses: OWNER/pytest-gpushard/actions/test@main\n        with: {{{options}, args:"
    edit(project, "tests.yml", "[1, 2]", "[1]")
    edit(project, "tests.yml", "{result:", f"{{{options}, result:")
    steps = f"{{{options}, args: test_a.py}}\n      {second} test_b.py}}"
    edit(project, "tests.yml", "{args: -n 2 --reruns 2}", steps)
    run = start("push", {})
    assert not run.play("tests.yml"), run.log
    assert [len(list(each.iterdir())) for each in run.artifacts.glob("*.receipts.*")] == [1, 1]
    assert run.play("tests.yml"), run.log
    assert "install.py" not in run.log
    timings = (run.artifacts / "gpushard.report.2" / "gpushard-timings.json").read_text()
    assert set(json.loads(timings)["configs"]["default"]["files"]) == {"test_a.py", "test_b.py"}
    assert stores() == []


def test_a_kept_workspace_and_a_store_turned_off_by_an_argument(project, stores, start):
    project.write("python/pytest.ini", "[pytest]")
    project.write("python/test_a.py", "def test_a(): pass")
    test, stale = "- uses: OWNER/pytest-gpushard/actions/test", ".gpushard/runs/earlier/stale"
    edit(project, "tests.yml", "[1, 2]", "[1]")
    edit(project, "tests.yml", test, f"- run: mkdir -p {stale}\n      {test}")
    edit(project, "tests.yml", "-n 2 --reruns 2", "python --gpushard-store=off")
    edit(project, "tests.yml", "{result:", "{args: --store=off, result:")
    run = start("push", {})
    assert run.play("tests.yml"), run.log
    assert not (run.named("test")[0].workspace / stale).exists()
    assert (run.artifacts / "gpushard.report.1/python/gpushard-timings.json").is_file()
    assert stores() == []


def test_a_subproject_that_a_path_selects_keeps_its_store(project, stores, start, tmp_path):
    project.write("python/pytest.ini", "[pytest]")
    project.write("python/pyproject.toml", f"[tool.gpushard]\nstore = '{tmp_path / 'own'}'")
    project.write("python/test_a.py", "def test_a(): pass")
    (tmp_path / "own").mkdir()
    edit(project, "tests.yml", "[1, 2]", "[1]")
    edit(project, "tests.yml", "-n 2 --reruns 2", "python")
    run = start("push", {})
    assert run.play("tests.yml"), run.log
    assert list((tmp_path / "own").iterdir())
    assert stores() == []


def test_the_night_finds_a_leak_and_proposes_to_enable_a_test(project, nightly, remote, start):
    edit(project, "nightly.yml", "[1, 2]", "[1]")
    edit(project, "nightly.yml", "}}/2", "}}/1")
    run = start("schedule", {"schedule": "29 3 * * *"})
    assert not run.play("nightly.yml"), run.log
    for words in ("test_leaky", "stress checked", "sanitize checked"):
        assert words in run.named("merge")[0].summary
    assert json.loads(remote.read("gpushard-triage", "disabled-tests.json"))["tests"] == [], run.log
    assert "test_fixed" in remote.read("main", "disabled-tests.json")
    assert (run.folder / "gh.log").read_text().startswith("pr create --head gpushard-triage")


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
    assert set(ran(*run.named("cuda/test"))) == {"test_add", "test_fixed", "test_mul"}
    assert passed.runner == "lf.linux.g5.4xlarge.nvidia.gpu"

    # A newer list may not reach the shard that runs again.
    github.issues[2]["state"] = "closed"
    assert run.play("inductor.yml"), run.log
    assert passed in run.named("cuda/test")
    assert [ran(job) for job in run.named("cuda/test") if job is not passed] == [["test_add"]]
    assert run.named("cuda/merge")[0].summary


def test_inductor_at_night(inductor, remote, start):
    run = start("schedule", {"schedule": "29 8 * * *"})
    assert run.play("inductor.yml"), run.log
    for platform in ("cuda", "rocm"):
        jobs = run.named(f"{platform}/test")
        leak_checks = [job for job in jobs if "mem_leak_check" in job.row]
        reruns = [job for job in jobs if "rerun_disabled_tests" in job.row]
        assert len(leak_checks) == len(reruns) == len(jobs) / 2
        assert ran(*leak_checks) == ["test_add", "test_mul"]
        assert ran(*reruns) == ["test_broken"] * 2 + ["test_fixed"] * 2
    assert remote.branches() == ["gpushard-linux-cuda", "gpushard-linux-rocm", "main"]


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


@needs_triton
def test_a_cpu_job_compiles_for_the_gpu_job(project, start, gpushard):
    shutil.copy(FAKE_TRITON_GPU, project.path)
    project.write("test_a.py", KERNEL)
    project.write("pyproject.toml", "[tool.gpushard]\nstore = 'off'")
    project.run("--gpushard-compile-ahead", isolated=True).assert_outcomes(passed=1)
    assert gpushard("merge", "--update-timings").exit_code == 0
    (project.path / "compiled.log").unlink()
    for old, new in (("[1, 2]", "[1]"), ("}}/2", "}}/1"), ("-n 4 ", "")):
        edit(project, "compile-ahead.yml", old, new)
    run = start("push", {})
    assert run.play("compile-ahead.yml"), run.log
    assert "Compiled 1 kernel ahead" in run.named("compile")[0].log
    assert "1 of 1 Triton kernel ready" in run.named("merge")[0].summary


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


def test_gitlab_resumes_a_retried_job(project, remote, stores, tmp_path):
    project.write("test_ops.py", NIGHTLY)
    shutil.copy(EXAMPLES / "gitlab-ci.yml", project.path / ".gitlab-ci.yml")
    pipeline = Pipeline(remote, tmp_path, "push")
    assert not pipeline.play(CI_FIRST_TRY="1"), pipeline.log
    (failed,) = (name for name in ("test 1/2", "test 2/2") if not pipeline.jobs[name].passed)
    assert pipeline.play(), pipeline.log
    assert ran(pipeline.jobs[failed]) == ["test_retried"]
    report = pipeline.jobs["merge"].artifacts / "report.xml"
    assert len(ElementTree.parse(report).findall(".//testcase")) == 3
    assert len(stores()) == 1


def test_gitlab_keeps_the_kernels_for_the_next_pipeline(project, remote, tmp_path):
    project.write("test_a.py", CACHING)
    main = (EXAMPLES / "gitlab-ci.yml").read_text(encoding="utf-8")
    project.write(".gitlab-ci.yml", main.replace("parallel: 2", "parallel: 1"))

    def found_by(source, **variables):
        pipeline = Pipeline(remote, tmp_path, source)
        del pipeline.specs["merge"]
        assert pipeline.play(**variables), pipeline.log
        return (pipeline.jobs["test 1/1"].workspace / "found.txt").read_text().split()

    assert found_by("push") == ["reuse"]
    # A fork's branch may be named like ours.
    assert found_by("merge_request_event", CI_MERGE_REQUEST_IID="7") == ["reuse", "push"]
    assert found_by("push") == ["reuse", "push"]


def test_gitlab_at_night(project, nightly, remote, tmp_path):
    main = (EXAMPLES / "gitlab-ci.yml").read_text(encoding="utf-8")
    one_shard = main.replace("parallel: 2", "parallel: 1")
    project.write(".gitlab-ci.yml", f"include: gitlab-nightly.yml\n{one_shard}")
    shutil.copy(project.path / ".github" / "workflows" / "gitlab-nightly.yml", project.path)
    assert list(Pipeline(remote, tmp_path, "push").specs) == ["test", "merge"]
    pipeline = Pipeline(remote, tmp_path, "schedule")
    del pipeline.specs["test"], pipeline.specs["merge"]  # The test above plays them.
    assert not pipeline.play(), pipeline.log
    failed = [name for name, job in pipeline.jobs.items() if not job.passed]
    assert failed == ["leak-check 1/1", "nightly-merge"], pipeline.log
    assert json.loads(remote.read("gpushard-triage", "disabled-tests.json"))["tests"] == []
