"""Files that earlier releases wrote keep opening. Never edit those in ``released/``.

Its top holds the first form of each format. ``dedbdfa/`` holds those that this commit wrote
differently, with the project that it ran.
"""

import gzip
import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from pytest_gpushard.benchmarks.baselines import read_baselines
from pytest_gpushard.clocks.folder import parse_record, render_record
from tests.fakes import needs_triton
from tests.fakes.http import FakeServer
from tests.suite import together

RELEASED = Path(__file__).parent / "released"
DEDBDFA = RELEASED / "dedbdfa"
FLAKY = "test_a.py::test_flaky"
NOTES_A_LOADED_NUMPY = """
    if "_multiarray_umath" in pathlib.Path("/proc/self/maps").read_text():
        if "PYTEST_XDIST_WORKER" in os.environ:
            pathlib.Path("preloaded").touch()
"""


def released(name):
    return json.loads((RELEASED / name).read_text())


def with_keys_of(old, new):
    """``new`` without the keys that were added since."""
    if isinstance(old, dict):
        return {key: with_keys_of(old[key], new[key]) for key in old}
    if isinstance(old, list):
        return [with_keys_of(*pair) for pair in zip(old, new, strict=True)]
    return new


def assert_holds(new, name):
    """Check that ``new`` has all that a pinned JSON file has."""
    assert with_keys_of(released(name), new) == released(name)


def with_our_options(receipt):
    """Return a receipt's text with the one option that ``suite.run`` adds to its command."""
    last = '["-p","no:hypothesispytest"]'
    return receipt.read_text().replace(last, f'{last},["-p","no:unraisableexception"]')


class TestFirstForms:
    @pytest.fixture(autouse=True)
    def project(self, suite):
        shutil.copytree(RELEASED, suite.path, dirs_exist_ok=True, ignore=lambda *_: [DEDBDFA.name])
        suite.write("test_a.py", "def test_quarantined(): assert 0")
        suite.write("test_b.py", "def test_disabled(): assert 0")

    def test_receipts_merge_to_the_same_output(self, gpushard):
        result = gpushard("merge", "receipts", "--json", "--results=new.json")
        assert result.exit_code == 0
        old = released("merge.json")
        assert with_keys_of(old, json.loads(result.stdout)) == old
        old = released("results.json")
        assert with_keys_of(old, json.loads(Path("new.json").read_text())) == old

    def test_timings_give_a_stable_plan_and_take_an_update(self, gpushard):
        assert "plan 8eb24aa572ab" in gpushard("plan", "--num-shards=2").stdout
        assert (
            "0 added, 0 changed, 0 dropped"
            in gpushard("merge", "receipts", "--update-timings").stdout
        )
        old = released("gpushard-timings.json")
        del old["configs"]["default"]["updated"]  # The file gains the tests' outcomes.
        for file in old["configs"]["default"]["files"].values():
            del file["import_seconds"]  # They now count as start-up time.
        assert with_keys_of(old, json.loads(Path("gpushard-timings.json").read_text())) == old

    def test_the_history_keeps_its_flake_and_takes_new_runs(self, suite, gpushard):
        history = suite.write(".gpushard/history.db", "")
        history.write_bytes(gzip.decompress((RELEASED / "history.db.gz").read_bytes()))
        suite.run("--gpushard")
        assert gpushard("merge").exit_code == 1
        (flake,) = json.loads(gpushard("flaky", "--json").stdout)["configs"]["default"]["tests"]
        assert (flake["key"], flake["failures"], flake["attempts"]) == (
            "test_a.py::test_flaky",
            1,
            2,
        )
        assert not flake["likely_polluted"]

    def test_the_disabled_list_applies(self, suite):
        suite.run("--gpushard-disabled=disabled.json").assert_outcomes(skipped=1, xfailed=1)

    def test_the_copy_of_a_download_stands_in(self, suite):
        with FakeServer() as server:
            url = server.serve("/disabled.json", status=404)
            name = hashlib.sha256(url.encode()).hexdigest()[:32]
            suite.write(
                f".gpushard/downloads/{name}.json", (RELEASED / "download.json").read_text()
            )
            suite.run(f"--gpushard-disabled={url}").assert_outcomes(skipped=1, xfailed=1)

    def test_the_baseline_opens(self):
        ((subject, baseline),) = read_baselines(RELEASED / "gpushard-baseline.json").items()
        (row,) = released("gpushard-baseline.json")["baselines"]
        assert subject._asdict() | baseline._asdict() == row

    def test_the_clock_lock_record_opens(self):
        record = parse_record((RELEASED / "clock-lock.json").read_text(), "the record")
        old = released("clock-lock.json")
        assert with_keys_of(old, json.loads(render_record(record))) == old

    def test_the_kernel_diff_keeps_its_keys(self):
        """``test_kernels.py`` holds today's output against the sample."""
        sample = json.loads((RELEASED.parent.parent / "data/samples/kernel-diff.json").read_text())
        assert with_keys_of(released("kernel-diff.json"), sample) == released("kernel-diff.json")


class TestCommitDedbdfa:
    @pytest.fixture(autouse=True)
    def project(self, suite):
        shutil.copytree(DEDBDFA, suite.path, dirs_exist_ok=True)
        for source in (DEDBDFA / "project").iterdir():
            shutil.copy(source, source.stem)

    @pytest.fixture
    def rerun(self, suite, monkeypatch):
        """A function that brings a CI run's first receipts, as its second attempt finds them."""

        def bring(folder):
            for receipt in (DEDBDFA / folder).iterdir():
                origin = json.loads(receipt.read_text().splitlines()[0])["origin"]
                if origin["attempt"] == 1:
                    suite.write(f".gpushard/runs/{receipt.name}", with_our_options(receipt))
            monkeypatch.setenv("GITHUB_RUN_ID", origin["run"])
            monkeypatch.setenv("GITHUB_SHA", origin["commit"])
            monkeypatch.setenv("GITHUB_JOB", "test")
            monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")

        return bring

    @pytest.mark.parametrize("folder", ["workers", "resumed", "queued", "compiled"])
    def test_receipts_merge_to_the_same_output(self, gpushard, folder):
        result = gpushard("merge", folder, "--json", "--html=report.html", "--junit=report.xml")
        assert (result.exit_code, result.stderr) == (0, "")
        assert_holds(json.loads(result.stdout), f"dedbdfa/{folder}.json")

    def test_a_failed_run_can_be_resumed(self, suite, gpushard, rerun):
        rerun("resumed")
        assert gpushard("merge").exit_code == 1
        assert FLAKY in together(suite.shards(2, "-n1", "--gpushard-resume"))
        assert gpushard("merge").exit_code == 0

    def test_a_run_that_meets_the_keys_of_a_queue_loses_no_test(
        self, suite, gpushard, rerun, valkey_server
    ):
        """It joins that queue, or else opens another and leaves the old keys as they are."""
        rerun("queued")
        assert gpushard("merge").exit_code == 1
        client = valkey_server.client()
        for key, value in released("dedbdfa/queue-keys.json").items():
            if isinstance(value, dict):
                client.hset(key, mapping={name: value[name].encode("latin-1") for name in value})
            elif isinstance(value, list):
                client.rpush(key, *value)
            else:
                client.set(key, value)
        kept = {key: client.dump(key) for key in [*client.keys("*:log:*"), *client.keys("*:queue")]}
        queue = f"--gpushard-queue={valkey_server.url}"
        assert FLAKY in together(suite.shards(2, queue, "--gpushard-resume"))
        assert gpushard("merge").exit_code == 0
        assert {key: client.dump(key) for key in kept} == kept

    def test_timings_are_used_and_survive_an_update(self, suite, gpushard):
        shown = json.loads(gpushard("timings", "show", "--json").stdout)
        assert (shown["tests"], shown["files"], shown["workers"]) == (7, 2, 2)
        shards = [{test.partition("::")[2] for test in own} for own in suite.shards(2)]
        assert any({"test_first", "test_second"} <= own for own in shards)
        assert gpushard("merge").exit_code == 0
        shutil.rmtree(".gpushard/runs")
        suite.run("--gpushard-config=another")
        assert "8 added" in gpushard("merge", "--update-timings").stdout
        timings = json.loads(Path("gpushard-timings.json").read_text())
        assert_holds(timings, "dedbdfa/gpushard-timings.json")

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux preloads")
    @pytest.mark.parametrize("source", ["preload.json", "gpushard-timings.json"])
    def test_the_slow_libraries_are_preloaded(self, suite, source):
        if source == "preload.json":
            suite.write(".gpushard/preload.json", Path(source).read_text())
            Path("gpushard-timings.json").unlink()
        suite.conftest(NOTES_A_LOADED_NUMPY)
        suite.run("--gpushard", "-n1", isolated=True).assert_outcomes(passed=7, skipped=1)
        assert Path("preloaded").exists()

    def test_the_history_gives_the_same_ranking_and_takes_new_runs(self, suite, gpushard):
        history = suite.write(".gpushard/history.db", "")
        history.write_bytes(gzip.decompress(Path("history.db.gz").read_bytes()))
        assert_holds(json.loads(gpushard("flaky", "--json").stdout), "dedbdfa/flaky.json")
        suite.run("--gpushard")
        assert gpushard("merge").exit_code == 0
        (flake,) = json.loads(gpushard("flaky", "--json").stdout)["configs"]["default"]["tests"]
        assert (flake["failures"], flake["attempts"]) == (3, 7)

    def test_the_store_gives_its_runs_and_timings_and_takes_a_push(
        self, suite, gpushard, monkeypatch
    ):
        Path("gpushard-timings.json").unlink()
        monkeypatch.setenv("GPUSHARD_STORE", "store")
        monkeypatch.setenv("CI_COMMIT_TIMESTAMP", "2026-12-29T16:05:07+00:00")  # After its pushes.
        ranking = json.loads(gpushard("flaky", "--json").stdout)
        assert_holds(ranking, "dedbdfa/flaky.json")
        assert json.loads(gpushard("timings", "show", "--json").stdout)["tests"] == 8
        suite.shards(2)
        assert "Pushed 2 receipts" in gpushard("merge", "--push").stdout
        ranking = json.loads(gpushard("flaky", "--json", "--dir=elsewhere").stdout)
        (flake,) = ranking["configs"]["default"]["tests"]
        assert (flake["failures"], flake["attempts"]) == (3, 7)

    @needs_triton
    def test_the_kernel_lists_are_compiled_ahead(self, gpushard, monkeypatch, tmp_path):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("GPUSHARD_CONFIG", "kernels")
        assert json.loads(gpushard("kernels", "compile", "--json").stdout)["compiled"] == 1
        Path("gpushard-kernels.json.gz").unlink()
        stored = json.loads(gpushard("kernels", "compile", "--json", "--store=store").stdout)
        assert stored["cached"] == 1
