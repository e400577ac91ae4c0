"""Every feature at once, on fake GPUs."""

import json

import pytest

from tests.everything import DISABLED, ON_THE_HOST, SETTINGS, TESTS, go_through_it_all
from tests.fakes.clocks import ClockedGpus
from tests.git import commit, git


@pytest.mark.parametrize("workers", [("-n0",), ("-n2", "--gpushard-timeout=120")])
def test_every_feature_together(suite, gpushard, machine, monkeypatch, workers):
    gpus = ClockedGpus(machine, monkeypatch, "nvml", 2)
    before = gpus.state()
    result = go_through_it_all(suite, gpushard, ON_THE_HOST, "--gpushard-clocks=1280", *workers)
    assert (result["clock"], result["tags"]) == ("1275 MHz", {"backend": "torch"})
    assert gpus.state() == before


LOGIN = """
    import os, pytest
    @pytest.mark.parametrize("token", [os.environ["HF_TOKEN"]])
    def test_login(token): raise OSError(f"401 for {token}")
"""


def test_a_pull_request_that_moves_a_suite_with_coverage_and_a_secret(suite, gpushard, monkeypatch):
    pytest.importorskip("pytest_cov")
    monkeypatch.setenv("HF_TOKEN", "hf_MadeUp0123456789")
    monkeypatch.setenv("GPUSHARD_STORE", str(suite.pytester.mkdir("store")))
    suite.write(".gitignore", "*.log\n__pycache__\n.coverage*\nrunpytest*\nstd*\nstore")
    suite.write("pyproject.toml", SETTINGS)
    suite.write("kernels.py", ON_THE_HOST)
    suite.write("old/test_ops.py", TESTS)
    suite.write("old/test_login.py", LOGIN)
    entries = [each | {"test": f"old/{each['test']}"} for each in DISABLED]
    suite.write("disabled.json", json.dumps({"version": 1, "tests": entries}))
    options = ("--gpushard-config=big", "--reruns=1", "-n2", "--cov=kernels", "--cov-fail-under=99")

    def run_and_merge():
        commit()
        suite.ran()
        for shard in (1, 2):
            suite.run(f"--shard={shard}/2", *options, beside=["pytest_cov"], isolated=True)
        merge = gpushard("merge", "--json", "--push").stdout
        assert "MadeUp" not in merge
        (group,) = json.loads(merge)["groups"]
        assert (group["coverage"]["percent"], group["problems"]) == (100, [])
        return group

    git("init", "-qb", "main")
    before = run_and_merge()
    git("checkout", "-qb", "topic")
    git("mv", "old", "new")
    after = run_and_merge()
    assert after["outcomes"] == before["outcomes"]
    (failure,) = after["failures"]
    assert failure["test"] == "new/test_login.py::test_login[***HF_TOKEN]"
    assert "also-fails" in json.dumps(after["precedents"])
