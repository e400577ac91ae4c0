"""The processes of a run wait for each other's work, but not for one that has died or hangs."""

import subprocess
import sys
from contextlib import closing

import pytest

pytest.importorskip("fcntl")

from pytest_gpushard.kernels.ahead import triton_sharing
from pytest_gpushard.kernels.ahead.triton_sharing import Claim, build_once

HOLDER = """
import pathlib, sys
from pytest_gpushard.kernels.ahead.triton_sharing import Claim
print(Claim(pathlib.Path(sys.argv[1]), "kernel").take(), flush=True)
sys.stdin.read()
"""


def test_the_wait_ends_with_the_patience_that_the_holder_asked_for(tmp_path, monkeypatch):
    naps = []
    monkeypatch.setattr(triton_sharing, "sleep", naps.append)
    with closing(Claim(tmp_path, "kernel")) as hung, closing(Claim(tmp_path, "kernel")) as waiter:
        assert hung.take(3.0)
        assert not waiter.take()
    assert sum(naps) == pytest.approx(3.0, abs=0.1)


def test_a_claim_ends_with_its_process(tmp_path):
    def is_free(key):
        with closing(Claim(tmp_path, key)) as claim:
            return claim.take(wait=False)

    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert (is_free("kernel"), is_free("other")) == (False, True)
        holder.kill()
    assert is_free("kernel")


def test_without_the_shared_folder_each_process_builds_for_itself(tmp_path):
    assert build_once(tmp_path / "gone", "key", str(tmp_path / "copy"), lambda: "own") == "own"
