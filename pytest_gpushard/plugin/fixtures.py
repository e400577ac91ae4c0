"""The plugin's fixtures. They work whether or not it is turned on."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def fresh_kernel_cache(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Path:
    """Point the kernel compilers at empty caches for this test. Gives the folder above them."""
    from pytest_gpushard.kernels.caches import empty_caches

    folder = tmp_path_factory.mktemp("kernels")
    for name, value in empty_caches(folder, os.environ).items():
        monkeypatch.setenv(name, value)
    return folder
