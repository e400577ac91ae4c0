"""The plugin's fixtures, which work whether or not the plugin is turned on."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpushard.benchmarks.plugin import GpuBenchmark
    from pytest_gpushard.benchmarks.problems import Problem
    from pytest_gpushard.runner.api import Run
    from pytest_gpushard.runner.receipt import StartNote

RUN: pytest.StashKey[Run] = pytest.StashKey()
START_NOTE: pytest.StashKey[StartNote] = pytest.StashKey()


@pytest.fixture
def fresh_kernel_cache(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Path:
    """Point the kernel compilers at empty caches for this test. Gives the folder above them."""
    from pytest_gpushard.caches import empty_caches

    folder = tmp_path_factory.mktemp("kernels")
    for name, value in empty_caches(folder, os.environ).items():
        monkeypatch.setenv(name, value)
    return folder


@pytest.fixture
def gpu_benchmark(request: pytest.FixtureRequest) -> GpuBenchmark:
    """Time a kernel and compare it with its baseline: ``gpu_benchmark(fn, flops=...)``."""
    from pytest_gpushard.benchmarks.plugin import GpuBenchmark

    return GpuBenchmark(request.node, request.config.stash.get(RUN, None))


@pytest.fixture
def gpu_problem() -> Problem:
    """Each problem of ``--gpushard-problems`` in turn."""
    pytest.skip("no benchmark problems were given: use --gpushard-problems=PATH_OR_URL")
