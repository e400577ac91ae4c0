"""A real uv environment, and a copy of the actions that installs into it with no network."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest_gpushard
from tests.fakes.actions import ROOT
from tests.fakes.guard import write_program

OFFLINE = {"UV_OFFLINE": "1", "UV_NO_INDEX": "1", "UV_NO_CONFIG": "1"}

# Stands in for hatchling, which would have to be downloaded.
_BACKEND = """
import pathlib, zipfile

def build_wheel(folder, *arguments, **options):
    name, info = "pytest_gpushard-0-py3-none-any.whl", "pytest_gpushard-0.dist-info"
    with zipfile.ZipFile(pathlib.Path(folder, name), "w") as wheel:
        for file in pathlib.Path("pytest_gpushard").rglob("*"):
            wheel.write(file)
        wheel.writestr(f"{info}/RECORD", "")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(
            f"{info}/METADATA",
            "Metadata-Version: 2.1\\nName: pytest-gpushard\\nVersion: 0\\n"
            "Requires-Dist: pytest>=8.4",
        )
        wheel.writestr(
            f"{info}/entry_points.txt",
            "[pytest11]\\ngpushard = pytest_gpushard.plugin\\n"
            "[console_scripts]\\ngpushard = pytest_gpushard.cli:main",
        )
    return name
"""


def copy_actions(folder):
    """Copy this repository as a runner does for an action, and return the copy."""
    source = folder / "_actions" / "pytest-gpushard"
    shutil.copytree(ROOT / "actions", source / "actions")
    shutil.copytree(Path(pytest_gpushard.__file__).parent, source / "pytest_gpushard")
    text = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("[project]")
    build = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
    (source / "pyproject.toml").write_text("".join([build, *text[1:]]), encoding="utf-8")
    (source / "backend.py").write_text(_BACKEND, encoding="utf-8")
    return source


def make_environment(folder, python):
    """Make an environment with our packages but pip and the plugin. Returns its site-packages."""
    command = ["uv", "venv", "--quiet", "--python", python, folder]
    subprocess.run(command, env=os.environ | OFFLINE, check=True)
    site = next(folder.glob("lib/*/site-packages"))
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "gpushard" in each.name or each.name.startswith(("pip", "_virtualenv", "__pycache__")):
            continue
        if each.suffix == ".dist-info":
            # With an empty RECORD, no installer can delete the originals through the links.
            shutil.copytree(each, site / each.name)
            (site / each.name / "RECORD").write_text("")
        else:
            (site / each.name).symlink_to(each)
    write_program(folder / "bin" / "pytest", f'exec {folder}/bin/python -m pytest "$@"')
    return site
