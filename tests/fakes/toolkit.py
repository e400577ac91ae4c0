"""Put the fake compute-sanitizer, and the driver that it watches, where a run finds them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FAKES = Path(__file__).parent


def build_toolkit(folder):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in for the driver needs Linux and a C compiler")
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", FAKES / "sanitized_cuda.c"]
    subprocess.run([*build, "-o", folder / "libcuda.so.1"], check=True)
    tool = folder / "compute-sanitizer"
    tool.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{FAKES}/compute_sanitizer.py" "$@"\n')
    tool.chmod(0o755)
    return folder


def install_toolkit(folder, monkeypatch):
    for name in ("PATH", "LD_LIBRARY_PATH"):
        monkeypatch.setenv(name, str(folder), prepend=os.pathsep)
