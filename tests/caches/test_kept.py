"""Keep, prune and share the folder, with files that stand in for the compilers' entries."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard import walltime
from pytest_gpushard.caches import kept
from pytest_gpushard.caches.compilers import COMPILERS, JAX, WHOLE_KEY
from pytest_gpushard.caches.kept import DAY, MONTH, RECENT_RUNS, KeptCaches, Ledger
from tests.runner.test_preload import libraries  # noqa: F401

KEPT = "--gpushard-cache-dir=kept"
USUAL = ("a", "b", "c", "d")


@pytest.fixture(autouse=True)
def no_caches_of_the_users(monkeypatch):
    for compiler in COMPILERS:
        for name in (*compiler.variables, *compiler.switches):
            monkeypatch.delenv(name, raising=False)


class Days:
    """Plays one run a day, with a compiler that keeps its entries as JAX does."""

    def __init__(self, root, monkeypatch):
        self.root, self.now = root, 2_000_000_000
        monkeypatch.setattr(walltime, "now", lambda: self.now)

    def run(self, *names, has_finished=True, is_narrowed=False, after=DAY):
        """Return the names of the entries that are left."""
        self.now += after
        caches = KeptCaches(self.root, {})
        self.place = caches.places["jax"]
        for name in names:
            file = self.place / f"{name}-{'0' * 64}-cache"
            assert file.read_text() if file.exists() else file.write_text("code")
        caches.close(has_finished=has_finished, is_narrowed=is_narrowed)
        return {each.name.partition("-")[0] for each in self.place.iterdir()}


@pytest.fixture
def days(tmp_path, monkeypatch):
    (probe := tmp_path / "probe").write_text("x")
    if not kept._records_reads(probe):
        pytest.skip("this file system records no access times")
    return Days(tmp_path / "kept", monkeypatch)


def test_what_recent_runs_did_not_use_goes_whatever_an_archive_did(days, tmp_path):
    days.run(*USUAL, "old")
    (days.place / "notes").write_text("not an entry")
    (days.root / f"mine-{'0' * 64}-cache").write_text("not in a cache")
    for number in range(RECENT_RUNS):
        assert "old" in {each.name[:3] for each in days.place.iterdir()}
        days.root = shutil.copytree(days.root, tmp_path / str(number), copy_function=shutil.copy)
        left = days.run(*USUAL)
    assert left == {*USUAL, "notes"}
    assert list(days.root.glob("mine-*"))


@pytest.mark.parametrize(
    ("names", "how"),
    [
        (["a"], {}),
        (["a"], {"is_narrowed": True, "after": 2 * MONTH}),
        ([], {"after": 2 * MONTH}),
        (["a", "b", "c"], {"has_finished": False}),
        (["a", "b", "c"], {"after": 60}),
    ],
    ids=["little", "selected", "nothing", "interrupted", "shards in turn"],
)
def test_these_runs_prune_nothing(days, names, how):
    days.run(*USUAL)
    for _ in range(2 * RECENT_RUNS):
        assert days.run(*names, **how) == set(USUAL)


def test_a_suite_that_has_shrunk_is_pruned_in_the_end(days):
    days.run(*USUAL)
    assert [days.run("a", after=MONTH) for _ in range(RECENT_RUNS)][-1] == {"a"}


def test_without_access_times_only_age_counts(days, monkeypatch):
    monkeypatch.setattr(kept, "_records_reads", lambda file: False)
    days.run(*USUAL)
    for _ in range(2 * RECENT_RUNS):
        assert days.run("new") == {*USUAL, "new"}
    assert days.run(after=MONTH - RECENT_RUNS * 2 * DAY + 1) == {"new"}


@given(st.lists(st.tuples(st.integers(0, 2 * MONTH), st.integers(0, 9), st.booleans())))
def test_no_run_prunes_what_the_last_runs_or_the_last_day_used(runs):
    ledger, times = Ledger(), [MONTH]
    for pause, entries, is_narrowed in runs:
        times.append(times[-1] + pause)
        limit = ledger.add_run(times[-1], entries, is_narrowed=is_narrowed)
        assert limit <= min(times[-1] - DAY, *times[-RECENT_RUNS:])


def test_two_runs_at_once_have_a_folder_each(tmp_path):
    first, second = KeptCaches(tmp_path, {}), KeptCaches(tmp_path, {})
    assert first.folder != second.folder
    for each in (first, second):
        each.close(has_finished=True, is_narrowed=False)
    third = KeptCaches(tmp_path, {})
    third.close(has_finished=True, is_narrowed=False)
    assert third.folder == first.folder


def test_what_a_killed_run_left_is_not_trusted_and_links_are_not_followed(days, tmp_path):
    days.run("a")
    (days.place / f"half-{'0' * 64}-cache").write_text("co")
    (own := tmp_path / "own" / "thesis").mkdir(parents=True)
    (days.place.parents[1] / "inductor" / "link").symlink_to(own.parent)
    assert days.run() == {"a"}
    assert own.exists()


def test_only_entries_with_a_whole_key_outlast_their_run(tmp_path):
    lasting = {
        ("cupy", f"{'a' * 40}.cubin"): "code",
        ("cupy", f"{'a' * 40}.cubin.{WHOLE_KEY}"): "",
        ("inductor", "ab/cab.main.so"): "code",
        ("triton", f"{'A' * 52}/__triton_launcher.so"): "code",
        ("triton", f"{'B' * 52}/__grp__triton_poi_fused_add_0.json"): "{}",
    }
    passing = {
        ("cupy", f"{'b' * 40}.cubin"): "code",
        ("cupy", f"{'c' * 40}.cubin.{WHOLE_KEY}"): "",
        ("inductor", "fxgraph/ab/graph"): "code",
        ("inductor", "aotautograd/graph"): "code",
        ("triton", f"{'C' * 52}/__grp__from_a_child_process.json"): "{}",
        ("triton", f"{'D' * 52}/add.autotune.json"): "{}",
    }
    caches = KeptCaches(tmp_path, {})
    paths = {key: caches.places[key[0]] / key[1] for key in lasting | passing}
    for key, text in (lasting | passing).items():
        paths[key].parent.mkdir(parents=True, exist_ok=True)
        paths[key].write_text(text)
    caches.close(has_finished=True, is_narrowed=False)
    KeptCaches(tmp_path, {}).close(has_finished=True, is_narrowed=False)
    assert {key for key, path in paths.items() if path.exists()} == set(lasting)


def test_each_build_of_a_compiler_has_its_own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    (record := tmp_path / "jaxlib-1.0.dist-info" / "RECORD").parent.mkdir()

    def build(*files):
        record.write_text("\n".join(files))
        return JAX.build()

    first = build("jaxlib/xla.so,sha256=a,1")
    assert build("jaxlib/xla.so,sha256=a,1", "../../bin/tool,sha256=b,1") == first
    assert build("jaxlib/xla.so,sha256=b,1") not in (first, None)
    assert build("__editable__.jaxlib-1.0.pth,sha256=a,1") is None


def test_the_variables_precede_the_conftest_and_spare_the_users(suite, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", "mine")
    suite.conftest("assert 'kept' in os.environ['JAX_COMPILATION_CACHE_DIR']")
    suite.write("test_a.py", "def test_a(): pass\ndef test_own(fresh_kernel_cache): pass")
    suite.run(KEPT).assert_outcomes(passed=2)
    environ = suite.spans()["test_a"].environ
    assert Path(environ["TRITON_CACHE_DIR"]).is_relative_to(suite.path / "kept")
    assert environ["CUPY_CACHE_DIR"] == "mine"
    assert "NUMBA_CACHE_DIR" not in environ
    assert "TRITON_CACHE_DIR" not in os.environ


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_the_variables_give_way_to_a_conftests_defaults(suite, workers):
    suite.conftest("""
        os.environ["TRITON_HOME"] = "home"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", "first")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", "second")
    """)
    # The controller does not load this one.
    suite.write("deep/__init__.py", "")
    suite.write("deep/conftest.py", "import os\nos.environ.setdefault('CUPY_CACHE_DIR', 'deep')")
    suite.write(
        "deep/test_a.py", "import os\ndef test_a(): os.environ.setdefault('GITHUB_JOB', 'a')"
    )
    usual = type(os.environ).setdefault
    with mock.patch.dict(os.environ):
        suite.run(KEPT, workers).assert_outcomes(passed=1)
    environ = suite.spans()["test_a"].environ
    assert (environ["JAX_COMPILATION_CACHE_DIR"], environ["CUPY_CACHE_DIR"]) == ("first", "deep")
    assert not {"TRITON_CACHE_DIR", *JAX.switches} & environ.keys()
    assert Path(environ["TORCHINDUCTOR_CACHE_DIR"]).is_relative_to(suite.path / "kept")
    assert "GITHUB_JOB" in suite.receipt_paths()[-1].read_text()  # It still counts as an input.
    assert type(os.environ).setdefault is usual


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_preloaded_library_sees_a_conftests_default(suite, libraries):  # noqa: F811
    libraries.write("heavy", "FOLDER = os.environ['CUPY_CACHE_DIR']")
    suite.conftest("os.environ.setdefault('CUPY_CACHE_DIR', 'mine')")
    suite.write("test_a.py", "import heavy\ndef test_a(): assert heavy.FOLDER == 'mine'")
    suite.run(KEPT, "-n1", "--gpushard-preload=heavy", isolated=True).assert_outcomes(passed=1)
    assert suite.spans()["test_a"].pid not in libraries.imports("heavy")


@pytest.mark.parametrize("cache", ["fresh", "off"])
def test_a_run_that_wants_empty_caches_leaves_the_folder_alone(suite, cache):
    suite.files(1, 1)
    suite.run(KEPT, f"--gpushard-cache={cache}").assert_outcomes(passed=1)
    assert not (suite.path / "kept").exists()


@pytest.mark.parametrize(
    ("file", "text", "warning"),
    [
        ("kept", "a file", "no kernels are kept"),
        ("kept/gpushard-caches-1/ledger.json", json.dumps({"version": 99}), "99"),
    ],
)
def test_a_folder_that_cannot_be_used_only_warns(suite, file, text, warning):
    suite.files(1, 1)
    path = suite.write(file, text)
    result = suite.run(KEPT)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines([f"*{warning}*Give --gpushard-cache-dir another folder*"])
    assert path.read_text() == text


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 1, "used": {"a": "b"}}'])
def test_a_damaged_ledger_is_begun_again(days, text):
    days.run("a")
    next(days.root.glob("*/ledger.json")).write_text(text)
    assert days.run("b") == {"b"}
