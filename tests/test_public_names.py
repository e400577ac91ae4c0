"""The Python names that users may rely on, and what a run imports without using the plugin."""

import pkgutil
import subprocess
import sys
from importlib import metadata

import pytest

import pytest_gpushard


@pytest.mark.parametrize(
    "name",
    [
        "benchmarks.plugin:GpuBenchmark",
        "model:Measurement",
        "benchmarks.problems:Problem",
        "leaks:Probe",
        "leaks:ProbeOffError",
    ],
)
def test_a_released_type_stays_importable(name):
    assert isinstance(pkgutil.resolve_name(f"pytest_gpushard.{name}"), type)


def test_the_entry_points_stay():
    found = {
        (point.group, point.name, point.value)
        for point in metadata.distribution("pytest-gpushard").entry_points
    }
    assert found == {
        ("pytest11", "gpushard", "pytest_gpushard.plugin"),
        ("console_scripts", "gpushard", "pytest_gpushard.cli:main"),
    }


def test_the_package_runs_as_the_command():
    command = [sys.executable, "-m", "pytest_gpushard", "--version"]
    assert pytest_gpushard.__version__ in subprocess.check_output(command, text=True)


@pytest.mark.usefixtures("no_shortcuts")
def test_an_unused_run_loads_only_the_entry_point(pytester):
    pytester.makepyfile(
        """
        import sys
        def test_modules():
            ours = {name.partition(".")[2] for name in sys.modules if name.startswith("pytest_gpu")}
            assert ours == {"", "plugin", "plugin.hooks", "plugin.fixtures", "pyproject"}
        """
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GPUSHARD_DEFAULT_LOCK_DIR")
        pytester.run(sys.executable, "-m", "pytest").stdout.fnmatch_lines(["*1 passed*"])
