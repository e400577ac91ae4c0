"""Timings and history keep themselves in a git branch, a folder or a bucket."""

import base64
import json
import lzma
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from importlib.util import find_spec

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.settings import Settings
from pytest_gpushard.store import backends
from pytest_gpushard.store import git as git_store
from pytest_gpushard.store.access import Addition, open_store
from pytest_gpushard.store.backends import Folder
from pytest_gpushard.store.index import StoredRun
from pytest_gpushard.support.git import git_output
from tests.fakes.git_server import git_server
from tests.fakes.guard import write_program
from tests.fakes.s3 import SECRET, prefix_only_server, s3_server
from tests.git import git
from tests.suite import together, wait_for


class Project:
    """A shallow clone of a real repository, and a clock that the test moves."""

    def __init__(self, suite, gpushard, monkeypatch, remote):
        self.suite, self.gpushard, self.monkeypatch, self.remote = (
            suite,
            gpushard,
            monkeypatch,
            remote,
        )
        self.tests = suite.files(4, 2)
        suite.write(".gitignore", "*.log\n__pycache__\nstdout\nstderr\n")
        self.now, self._runs = time.time() - 10_000, 0
        git("init", "-q", "--bare", "-b", "main", remote)
        git("init", "-q", "-b", "main")
        git("remote", "add", "origin", remote.as_uri())
        git("add", ".")
        self.commit()
        self.commit()
        git("push", "-q", "origin", "main")
        git("fetch", "-q", "--depth=1", "origin", "main")

    def commit(self):
        self.now += 100
        git("commit", "-q", "--allow-empty", "-m", "A change", date=self.now)

    def start_run(self, branch="main"):
        """Begin a CI run on machines that have kept nothing."""
        self._runs += 1
        self.monkeypatch.setenv("GITHUB_RUN_ID", str(self._runs))
        self.monkeypatch.setenv("GITHUB_REF_NAME", branch)
        shutil.rmtree(self.suite.path / ".gpushard", ignore_errors=True)

    def push(self):
        self.now += 100
        with self.monkeypatch.context() as patch:
            patch.setattr(walltime, "now", lambda: self.now)
            return self.gpushard("merge", "--push")

    def play(self, branch="main", *options):
        self.start_run(branch)
        self.suite.run("--gpushard", *options)
        return self.push()

    def timed_tests(self):
        shutil.rmtree(self.suite.path / ".gpushard" / "store", ignore_errors=True)
        self.suite.run("--shard=1/1")
        self.suite.ran()
        return self.suite.receipt().plan.timed


@pytest.fixture
def project(suite, gpushard, monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GPUSHARD_STORE", "git")
    monkeypatch.setattr(git_store, "_PAUSES", (0, 0))
    return Project(suite, gpushard, monkeypatch, tmp_path / "remote.git")


@pytest.fixture(scope="module")
def bucket_variables(tmp_path_factory):
    if not (shutil.which("weed") and find_spec("s3fs")):
        assert not os.environ.get("REQUIRE_TEST_TOOLS"), "weed or s3fs is missing"
        pytest.skip("needs SeaweedFS's weed command, and s3fs")
    with s3_server(tmp_path_factory.mktemp("s3")) as variables:

        def is_up():
            with socket.socket() as client:
                port = int(variables["AWS_ENDPOINT_URL"].rpartition(":")[2])
                return client.connect_ex(("127.0.0.1", port)) == 0

        wait_for(is_up)
        make = "import s3fs; s3fs.S3FileSystem().mkdir('ours')"
        subprocess.run([sys.executable, "-c", make], env=os.environ | variables, check=True)
        yield variables


def use(kind, request, monkeypatch, tmp_path):
    """Name a new store of this kind in the environment."""
    place = {"git": "git:data", "folder": str(tmp_path / "store")}.get(kind)
    if kind == "bucket":
        for name, value in request.getfixturevalue("bucket_variables").items():
            monkeypatch.setenv(name, value)
        place = f"s3://ours/{uuid.uuid4().hex}"
    monkeypatch.setenv("GPUSHARD_STORE", place)
    return place


def index_of(project, place="git"):
    with open_store(Settings(project.suite.path, {"store": place})) as store:
        return store.index


@pytest.mark.parametrize("kind", ["git", "folder"])
def test_shards_and_re_runs_read_one_version(project, suite, kind, request, monkeypatch, tmp_path):
    use(kind, request, monkeypatch, tmp_path)
    checkout = git("status", "--porcelain"), git("for-each-ref"), git("config", "--local", "-l")
    first = project.play()
    assert (first.exit_code, "with new timings" in first.output) == (0, True)
    assert "has this run already" in project.push().output
    assert (
        git("status", "--porcelain"),
        git("for-each-ref"),
        git("config", "--local", "-l"),
    ) == checkout
    assert project.timed_tests() == 0  # The commit is older than those timings.

    new = suite.write("test_new.py", "def test(): pass")
    project.commit()
    project.start_run()
    suite.run("--shard=1/2")
    ran, kept = suite.ran(), shutil.move(suite.path / ".gpushard" / "runs", tmp_path / "kept")
    assert "with new timings" in project.play().output  # Another run lands between the shards.
    suite.ran()
    monkeypatch.setenv("GITHUB_RUN_ID", "2")
    shutil.rmtree(suite.path / ".gpushard")
    suite.run("--shard=2/2")
    assert together([ran, suite.ran()]) == sorted([*project.tests, f"{new.name}::test"])
    assert project.gpushard("merge", kept, ".gpushard/runs").exit_code == 0
    assert project.timed_tests() == 8
    project.commit()
    assert project.timed_tests() == 9


def test_flakes_count_from_every_branch_and_timings_from_the_default_one(
    project, suite, monkeypatch
):
    monkeypatch.setenv("DEPLOY_TOKEN", "a-long-secret")
    suite.write(
        "test_flaky.py",
        """
        import os
        tries = []
        def test():
            tries.append(1)
            if len(tries) == 1: raise ValueError(os.environ["DEPLOY_TOKEN"])
        """,
    )
    assert "only from the default branch" in project.play("topic", "--reruns=1").output
    project.commit()
    assert project.timed_tests() == 0
    project.play("main", "--reruns=1")
    project.start_run()
    result = project.gpushard("flaky", "--json")
    (flake,) = json.loads(result.stdout)["configs"]["default"]["tests"]
    assert (flake["key"], flake["failures"]) == ("test_flaky.py::test", 2)
    assert "ValueError: ***" in result.stdout


def test_a_resumed_run_adds_only_its_own_attempts(project, suite, monkeypatch):
    suite.write("test_flaky.py", "import os\ndef test(): assert os.getenv('GITHUB_RUN_ATTEMPT')")
    assert project.play("main", "--gpushard-resume").exit_code == 1
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    suite.run("--gpushard", "--gpushard-resume").assert_outcomes(passed=1)
    assert project.push().exit_code == 0
    project.start_run()
    (flake,) = json.loads(project.gpushard("flaky", "--json").stdout)["configs"]["default"]["tests"]
    assert (flake["failures"], flake["attempts"]) == (1, 2)
    assert [run.receipts[0][-2:] for run in index_of(project).runs] == [":9", ":1"]


def test_a_fresh_machine_starts_with_what_failed_on_its_branch(project, suite):
    suite.write("test_3.py", "def test(): assert False")
    git("add", ".")
    project.commit()
    project.play("topic")
    for branch, first in (("topic", "test_3.py::test"), ("other", "test_0.py::test_0")):
        project.start_run(branch)
        git("update-ref", "refs/remotes/origin/main", "HEAD")
        suite.ran()
        suite.run("--gpushard-order=failures-first")
        assert suite.ran()[0] == first


def test_committed_timings_serve_until_the_store_has_some(project, suite):
    project.start_run()
    suite.run("--gpushard")
    project.gpushard("merge", "--update-timings")
    assert project.timed_tests() == 8
    project.play("main", "--gpushard-config=other")
    project.commit()
    (suite.path / "gpushard-timings.json").unlink()
    assert project.timed_tests() == 8  # The first version took the other configs over.


def test_a_fork_reads_and_skips_its_push(project, tmp_path, monkeypatch):
    project.play()
    project.commit()
    sides = {"head": {"repo": {"full_name": "fork/a"}}, "base": {"repo": {"full_name": "us/a"}}}
    (tmp_path / "event.json").write_text(json.dumps({"pull_request": sides}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
    result = project.play()
    assert (result.exit_code, "may only read" in result.output) == (0, True)
    assert (project.timed_tests(), len(index_of(project).runs)) == (8, 1)


def test_a_shard_that_cannot_reach_the_store_fails_and_shows_no_credential(project, suite):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"http://bot:hunter2-token@127.0.0.1:{closed.getsockname()[1]}/a.git"
    git("remote", "set-url", "origin", url)
    shard = suite.run("--shard=1/2")
    assert (shard.ret, suite.ran()) == (pytest.ExitCode.USAGE_ERROR, [])
    shard.stderr.fnmatch_lines(["*cannot use the store git: git says*"])
    project.start_run()
    whole = suite.run("--gpushard")
    whole.assert_outcomes(passed=8)
    whole.stdout.fnmatch_lines(["*warning: cannot use the store*"])
    merge = project.push()
    assert (merge.exit_code, "Not pushed" in merge.output) == (0, True)
    assert "8 tests ran exactly once" in merge.output
    files = [each.read_bytes() for each in (suite.path / ".gpushard").rglob("*.*")]
    texts = [shard.stderr.str(), whole.stdout.str(), merge.output, *map(str, files)]
    assert not any("hunter2" in text for text in texts)


def test_the_checkouts_credentials_reach_the_remote(project, tmp_path):
    header = f"basic {base64.b64encode(b'bot:token').decode()}"
    with git_server(project.remote, header) as url:
        git("remote", "set-url", "origin", url)
        assert "Not pushed" in project.play().output
        # actions/checkout keeps them in a file that only the checkout's own config includes.
        git("config", "-f", tmp_path / "secret", "http.extraheader", f"AUTHORIZATION: {header}")
        git("config", f"includeIf.gitdir:{project.suite.path}/.git.path", tmp_path / "secret")
        assert "Pushed 1 receipt" in project.push().output
        project.commit()
        assert project.timed_tests() == 8


def test_a_branch_with_other_files_is_never_replaced(project, monkeypatch):
    monkeypatch.setenv("GPUSHARD_STORE", "git:main")
    before = git("ls-remote", "origin")
    assert "holds other files" in project.play().output
    assert git("ls-remote", "origin") == before


def test_a_file_named_like_an_index_does_not_make_a_branch_ours(project, suite, monkeypatch):
    monkeypatch.setenv("GPUSHARD_STORE", "git:main")
    for name in ("search-index.json", "00000001-index.json"):
        suite.write(name, '{"version": 1}')
        git("add", name)
        project.commit()
        git("push", "-q", "origin", "main")
        before = git("ls-remote", "origin")
        assert "holds other files" in project.play().output
        assert git("ls-remote", "origin") == before


def test_a_store_in_the_old_branch_moves_to_where_clones_do_not_look(project, monkeypatch):
    monkeypatch.setenv("GPUSHARD_STORE", "git:gpushard-data")
    project.play()
    project.commit()
    monkeypatch.setenv("GPUSHARD_STORE", "Git")
    assert project.timed_tests() == 8
    project.play()
    git("push", "-q", "origin", ":gpushard-data")
    git("-C", project.remote, "gc", "-q", "--prune=now")
    refs = git("ls-remote", "--refs", "origin").split()[1::2]
    assert refs == [
        "refs/gpushard/data",
        "refs/heads/main",
    ]
    assert (project.timed_tests(), len(index_of(project).runs)) == (8, 2)


def test_a_bad_gateway_is_tried_again(project):
    faults = ["upload-pack", "upload-pack", "receive-pack"]
    with git_server(project.remote, "basic abc", faults) as url:
        git("remote", "set-url", "origin", url)
        git("config", "http.extraheader", "Authorization: basic abc")
        project.start_run()
        assert project.suite.run("--shard=1/2").ret == 0
        assert "Pushed 1 receipt" in project.play().output
    assert not faults


def test_a_refused_push_is_a_warning_everywhere(project, tmp_path, monkeypatch):
    (project.remote / "hooks").mkdir(exist_ok=True)
    write_program(project.remote / "hooks" / "pre-receive", "echo commits must be signed; exit 1")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    result = project.play()
    assert (result.exit_code, "::warning title=gpushard::Not pushed" in result.output) == (0, True)
    assert "commits must be signed" in (tmp_path / "summary.md").read_text()


def test_a_local_run_does_not_ask_the_remote(project, suite):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        git("remote", "set-url", "origin", f"http://127.0.0.1:{silent.getsockname()[1]}/a.git")
        suite.run("--gpushard-order=failures-first").assert_outcomes(passed=8)
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.parametrize(("ours", "usual"), [("sha256", "sha1"), ("sha1", "sha256")])
def test_the_store_takes_the_projects_hash(tmp_path, monkeypatch, ours, usual):
    git("init", "-q", "--bare", f"--object-format={ours}", tmp_path / "remote")
    git("init", "-q", f"--object-format={ours}", tmp_path / "work")
    git("-C", tmp_path / "work", "remote", "add", "origin", "../remote")
    monkeypatch.setenv("GIT_DEFAULT_HASH", usual)
    assert add(Settings(tmp_path / "work", {"store": "git"}), 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_only_the_projects_checkout_is_trusted_if_another_user_owns_it(project, suite, tmp_path):
    git("init", "-q", tmp_path / "other")
    (tmp_path / "other" / "project").mkdir()
    subprocess.run(["chown", "-R", "1001", suite.path, tmp_path / "other"], check=True)
    assert "with new timings" in project.play().output
    trusted = git_output(suite.path, "config", "--global", "--get-all", "safe.directory")
    assert trusted.decode().splitlines() == [str(suite.path)]
    os.chown(tmp_path / "other" / "project", 1002, -1)
    assert not git_output(tmp_path / "other" / "project", "rev-parse", "--git-dir")


@pytest.mark.parametrize(
    ("name", "event", "commit"),
    [
        ("issue_comment", {"issue": {"pull_request": {}}}, None),
        ("workflow_run", {"workflow_run": {"event": "pull_request", "head_branch": "main"}}, None),
        ("workflow_dispatch", {}, "a" * 40),
    ],
)
def test_other_code_does_not_pass_as_main(project, tmp_path, monkeypatch, name, event, commit):
    (tmp_path / "event.json").write_text(json.dumps(event))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
    monkeypatch.setenv("GITHUB_EVENT_NAME", name)
    monkeypatch.setenv("GITHUB_SHA", commit or git("rev-parse", "HEAD"))
    assert "only from the default branch" in project.play().output


def test_another_branch_drops_no_run_of_main(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSHARD_STORE", str(tmp_path / "store"))
    project.play(), project.play()
    monkeypatch.setenv("GPUSHARD_HISTORY_RUNS", "1")
    project.play("topic"), project.play("other")
    branches = [run.branch for run in index_of(project, tmp_path / "store").runs]
    assert branches == ["main", "main", "topic", "other"]


@pytest.mark.parametrize("is_the_clock_wrong", [False, True])
def test_a_future_date_freezes_nothing(project, suite, tmp_path, monkeypatch, is_the_clock_wrong):
    monkeypatch.setenv("GPUSHARD_STORE", str(tmp_path / "store"))
    git("commit", "--allow-empty", "-m", "Next year", date=project.now + 3e7)
    project.now += 3e7 * is_the_clock_wrong
    project.play()
    project.now -= 3e7 * is_the_clock_wrong
    suite.write("test_new.py", "def test(): pass")
    project.commit()
    project.play()
    project.commit()
    assert project.timed_tests() == 9


def test_a_push_masks_the_ids_that_only_the_merge_knows_as_secret(project, suite, tmp_path):
    project.monkeypatch.setenv("GPUSHARD_STORE", str(tmp_path / "store"))
    test = "import pytest\n@pytest.mark.parametrize('a', ['hunter2-x'])\ndef test(a): pass"
    suite.write("test_id.py", test)
    project.start_run()
    suite.run("--gpushard")
    project.monkeypatch.setenv("DB_PASSWORD", "hunter2-x")
    assert "with new timings" in project.push().output
    stored = b"".join(lzma.decompress(each.read_bytes()) for each in tmp_path.glob("store/*.xz"))
    assert (b"hunter2" in stored, stored.count(b"[***DB_PASSWORD]")) == (False, 2)


@pytest.mark.parametrize("kind", ["git", "folder", "fsspec"])
def test_a_file_that_is_too_large_is_refused(project, tmp_path, monkeypatch, kind):
    if kind == "fsspec":
        pytest.importorskip("fsspec")
    place = {"git": "git", "folder": tmp_path / "store", "fsspec": (tmp_path / "store").as_uri()}
    assert add(Settings(project.suite.path, {"store": place[kind]}), 1)
    for module in (git_store, backends):
        monkeypatch.setattr(module, "MAX_FILE_BYTES", 10)
    with pytest.raises(GpushardError, match="more than the limit"):
        index_of(project, place[kind])


WRITER = """
import sys
from pathlib import Path
from pytest_gpushard.settings.loader import load_settings
from pytest_gpushard.store.access import Addition, open_store
from pytest_gpushard.store.index import StoredRun

with open_store(load_settings(Path.cwd(), Path.cwd(), {"store": sys.argv[1]}, {})) as store:
    print(flush=True), input()
    def prepare():
        (old,) = store.read([store.index.timings[-1].file]) if store.index.timings else [b""]
        run = StoredRun("default", "normal", 1.0, (sys.argv[2],))
        return Addition([(run, sys.argv[2].encode())], old + sys.argv[2].encode())
    assert store.add(prepare, 200)
"""


@pytest.mark.parametrize("kind", ["git", "folder", "bucket"])
def test_writers_at_once_lose_nothing(project, kind, request, monkeypatch, tmp_path):
    place = use(kind, request, monkeypatch, tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, place, x], **pipes) for x in "abcd"]
    for writer in writers:  # Each has read the empty store.
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    assert [writer.communicate() and writer.returncode for writer in writers] == [0] * 4
    check = f"""{WRITER.partition("    print")[0]}
    runs = b"".join(store.read([run.file for run in store.index.runs]))
    assert sorted(runs) == sorted(*store.read([store.index.timings[-1].file])) == list(b"abcd")"""
    subprocess.run([sys.executable, "-c", check, place], check=True)


def test_a_bucket_keeps_timings_and_its_secret(project, suite, request, monkeypatch, tmp_path):
    use("bucket", request, monkeypatch, tmp_path)
    command = [sys.executable, "-m", "pytest_gpushard", "merge", "--push"]
    suite.run("--gpushard-store=off")
    assert "with new timings" in subprocess.check_output(command, text=True)
    git("commit", "--allow-empty", "-m", "Later", date=time.time() + 2)
    suite.run("--shard=1/2", isolated=True).stdout.fnmatch_lines(["*100% with timings*"])
    result = suite.run("--shard=1/2", "--gpushard-store=s3://mistyped/store", isolated=True)
    result.stderr.fnmatch_lines(["*no bucket named mistyped*"])
    assert SECRET not in result.stderr.str()


def test_a_role_that_is_limited_to_a_prefix_can_start_a_store():
    pytest.importorskip("s3fs")
    with prefix_only_server("ours", "ci/") as (variables, refused):
        command = [sys.executable, "-c", WRITER, "s3://ours/ci", "a"]
        subprocess.run(command, input=b"\n", env=os.environ | variables, check=True)
    assert "PUT" not in refused


def add(settings, started, keep=200):
    run = StoredRun("default", "normal", started, (str(started),))
    with open_store(settings) as store:
        return store.add(lambda: Addition([(run, b"[]")], b"{}"), keep)


def test_a_killed_push_damages_nothing_and_old_files_go(tmp_path, monkeypatch):
    settings = Settings(tmp_path, {"store": tmp_path / "store"})
    add(settings, 1)
    write = Folder._write

    def die_before_the_index(self, name, data):
        if "index" in name:
            raise KeyboardInterrupt
        write(self, name, data)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "_write", die_before_the_index)
        with pytest.raises(KeyboardInterrupt):
            add(settings, 2)
    (tmp_path / "store" / "notes.txt").write_text("Not ours")
    for started in (3, 4, 5):
        add(settings, started, keep=3)
    assert add(settings, 1, keep=3) is None
    with open_store(settings) as store:
        assert [run.started for run in store.index.runs] == [3, 4, 5]
        names = {name for name in os.listdir(tmp_path / "store") if "index" not in name}
        assert names == store.index.files | {"lock", "notes.txt"}


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"version": 2}', "has format version 2"),
        ('{"version": 1, "runs": [{"config": 1}]}', "config.*Restore the store"),
        ('{"version": 1, "timings": [{"file": "../a", "size": 1, "since": 1}]}', "no file of a"),
        ('{"version": 1, "ru', "is truncated"),
    ],
)
def test_a_newer_or_damaged_store_is_refused_untouched(tmp_path, index, message):
    (tmp_path / "00000007-index.json").write_text(index)
    with pytest.raises(GpushardError, match=message):
        add(Settings(tmp_path, {"store": tmp_path}), 1)
    assert os.listdir(tmp_path) == ["00000007-index.json"]


def test_a_missing_share_is_no_empty_store_and_a_dropped_version_is_not_replaced(
    project, suite, monkeypatch, tmp_path
):
    monkeypatch.setenv("GPUSHARD_STORE", str(tmp_path / "share" / "store"))
    assert suite.run("--shard=1/2").ret == pytest.ExitCode.USAGE_ERROR
    (tmp_path / "share").mkdir()
    project.play()
    project.commit()
    (file,) = (tmp_path / "share" / "store").glob("*index.json")
    index = json.loads(file.read_text())
    index["timings"][0]["since"] = project.now + 1
    file.write_text(json.dumps(index))
    suite.run("--shard=1/2").stderr.fnmatch_lines(["*no longer has the timings of this commit*"])
