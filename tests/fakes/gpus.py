"""A machine whose only GPUs are fake, whatever the real one has."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_gpushard.gpu import health, nvml

TOOLS = ("nvidia-smi", "amd-smi", "rocm-smi", "xpu-smi")
VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    *("ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY", "ZE_ENABLE_PCI_ID_DEVICE_ORDER"),
    *("CUDA_DEVICE_ORDER", "ONEAPI_DEVICE_SELECTOR"),
)


@dataclass(frozen=True)
class FakeGpu:
    uuid: str
    name: str = "NVIDIA H100 80GB HBM3"
    memory_bytes: int = 80 << 30
    """With none, NVML says that the figure is not supported."""
    parent: int = -1
    """For a MIG instance, the place of its card in the list."""
    status: int = 0
    """NVML's return code when asked for its handle."""


class FakeMachine:
    """Starts with no GPU. Its tools shadow the real ones, here and in child processes.

    NVML's stand-in is for child processes alone, since a library cannot be unloaded from this
    one. Here, discovery finds no NVML at all.
    """

    def __init__(self, folder, monkeypatch, nvml_stand_in, no_cuda=None):
        """Machines that share the folder ``no_cuda`` can share a server of ``warm_python`` too."""
        self.folder = folder
        self._nvml_stand_in = nvml_stand_in
        self._monkeypatch = monkeypatch
        folder.mkdir(parents=True, exist_ok=True)
        for name in TOOLS:
            self.tool(name, {})
        for name in VARIABLES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        monkeypatch.setattr(nvml, "LIBRARY", str(folder / "absent.so"))
        # A real CUDA would not find a fake GPU, which the probe would then call sick.
        no_cuda = no_cuda or folder
        (no_cuda / "libcuda.so.1").write_text("This is no library.\n" * 100, encoding="utf-8")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(no_cuda), prepend=os.pathsep)
        monkeypatch.setattr(health, "DRIVER", str(folder / "absent.so"))

    def tool(self, name, answers):
        """Install a program. ``answers`` maps shell patterns of its arguments to text or JSON."""
        lines = ["#!/bin/sh", 'case "$*" in']
        for pattern, answer in answers.items():
            text = answer if isinstance(answer, str) else json.dumps(answer, indent=4)
            arguments = pattern.replace(" ", "\\ ")
            lines.append(f"{arguments}) printf '%s\\n' {shlex.quote(text)};;")
        program = self.folder / name
        program.write_text("\n".join([*lines, "*) exit 2;;", "esac\n"]), encoding="utf-8")
        program.chmod(0o755)

    def nvidia(self, gpus, *, init_status=0):
        """Show child processes these ``FakeGpu`` objects, or this many. Returns their UUIDs."""
        if isinstance(gpus, int):
            gpus = [FakeGpu(f"GPU-{n:08x}-aaaa-bbbb-cccc-dddddddddddd") for n in range(gpus)]
        rows = [f"{g.parent}|{g.status}|{g.memory_bytes}|9|0|{g.uuid}|{g.name}" for g in gpus]
        state = self.folder / "nvml.state"
        state.write_text("\n".join([str(init_status), *rows, ""]), encoding="utf-8")
        self._monkeypatch.setenv("FAKE_NVML_STATE", str(state))
        self._monkeypatch.setenv("LD_LIBRARY_PATH", str(self._nvml_stand_in()), prepend=os.pathsep)
        return [gpu.uuid for gpu in gpus]

    def cuda(self, fastest_first):
        """Give child processes a CUDA that has the cards with these UUIDs, in this order."""
        shutil.copy(self._nvml_stand_in() / "libnvidia-ml.so.1", self.folder / "libcuda.so.1")
        self._monkeypatch.setenv("LD_LIBRARY_PATH", str(self.folder), prepend=os.pathsep)
        digits = (uuid.removeprefix("GPU-").replace("-", "") for uuid in fastest_first)
        self._monkeypatch.setenv("FAKE_CUDA_CARDS", "".join(digits))

    def driver(self):
        """Give child processes the CUDA of ``cuda.c``. Returns its state file, and its log."""
        folder = self._nvml_stand_in() / "cuda"
        if not folder.exists():
            folder.mkdir()
            flags = ["-shared", "-fPIC", "-o", folder / "libcuda.so.1"]
            subprocess.run(["cc", *flags, Path(__file__).with_name("cuda.c")], check=True)
        state, log = self.folder / "cuda.state", self.folder / "cuda.log"
        log.touch()
        self._monkeypatch.setenv("FAKE_CUDA_STATE", str(state))
        self._monkeypatch.setenv("FAKE_CUDA_LOG", str(log))
        self._monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
        self._monkeypatch.setattr(health, "DRIVER", str(folder / "libcuda.so.1"))
        return state, log


def build_nvml(folder, *flags):
    """Compile the stand-in for NVML into ``folder``, and return that."""
    compiler = shutil.which("cc")
    if sys.platform != "linux" or compiler is None:
        pytest.skip("the stand-in for NVML needs Linux and a C compiler")
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_name("nvml.c")
    subprocess.run([compiler, "-shared", "-fPIC", *flags, "-o", library, source], check=True)
    return folder
