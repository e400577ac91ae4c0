"""Keep every test, and each process that it starts, from changing a real GPU.

``forbid_setting`` holds for the whole session, and leaves real GPUs readable. ``hide_gpus`` comes
on top for all tests but those of ``test_real_gpu*.py``.
"""

import os
import shlex
import shutil
from pathlib import Path

from pytest_gpushard.gpu import nvml

SITE = Path(__file__).with_name("site")
LIBRARY = "libnvidia-ml.so.1"
REFUSAL = "the test suite forbids this call"

# Shell patterns. A call goes through only if each of its arguments matches one.
_READING_ARGUMENTS = {
    "nvidia-smi": "-L|-q|-x|-i|--id=*|--query-*|--format=*|--version|[0-9]*|GPU-*",
    "amd-smi": "static|list|metric|-e|-g|--json|--clock|--perf-level|[0-9]*",
    "rocm-smi": "--show*|vram|-d|--json|[0-9]*",
    "xpu-smi": "discovery|config|-d|-j|[0-9]*",
}
_REFUSE = f"echo '{REFUSAL}' >&2; exit 2"


def write_program(path, *lines):
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]), encoding="utf-8")
    path.chmod(0o755)


def forbid_setting(folder, monkeypatch):
    """Put tools that only read first on PATH, and take pynvml's setters from child processes."""
    write_program(folder / "sudo", _REFUSE)
    for name, patterns in _READING_ARGUMENTS.items():
        real = shutil.which(name)
        check = f'for each in "$@"; do case "$each" in {patterns}) ;; *) {_REFUSE};; esac; done'
        write_program(folder / name, check, f'exec {shlex.quote(real)} "$@"' if real else "exit 2")
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)


def write_dead_ends(folder):
    """Tools that refuse everything, and an NVML at which the loader gives up its search."""
    for name in ("sudo", *_READING_ARGUMENTS):
        write_program(folder / name, _REFUSE)
    (folder / LIBRARY).write_text("This is no library.\n" * 100, encoding="utf-8")


def hide_gpus(dead_ends, monkeypatch):
    monkeypatch.setenv("PATH", str(dead_ends), prepend=os.pathsep)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(dead_ends), prepend=os.pathsep)
    # This process read LD_LIBRARY_PATH when it started.
    monkeypatch.setattr(nvml, "LIBRARY", str(dead_ends / LIBRARY))
