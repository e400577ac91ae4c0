"""Install the actions' copy of pytest-gpushard: ``install.py test`` or ``install.py merge``.

For the tests, it goes into the Python that ``PYTEST_COMMAND`` starts, and replaces no package.
For the merge, it goes into a new environment. Any Python 3.8 or newer can run this script.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple

from launch import fail, trust_workspace, words_of

ACTIONS = Path(__file__).resolve().parent
SOURCE = ACTIONS.parent
PLUGIN = "pytest-gpushard"
_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?")


class Environment(NamedTuple):
    """A Python and its packages, as ``gpushard_probe`` reports them."""

    python: str
    version: str
    packages: dict[str, str]
    plugin_source: str
    has_pip: bool

    @property
    def has_own_plugin(self) -> bool:
        """Return whether the project installed the plugin, and not an earlier job's action."""
        return PLUGIN in self.packages and "/_actions/" not in self.plugin_source


def probe(command: list[str]) -> Environment:
    """Run a command that loads ``gpushard_probe``, and return what it found."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "facts.json")
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ACTIONS)]))
        try:
            subprocess.run(command, env=dict(os.environ, PYTHONPATH=path, PROBE_FILE=str(file)))
        except OSError as error:
            fail(f"cannot start {command[0]}: {error.strerror}. Correct the input 'command'.")
        if not file.exists():
            fail(
                "the input 'command' did not start pytest. Install pytest in an earlier step. "
                f"If the command hides PYTHONPATH, install {PLUGIN} too and set 'install: false'."
            )
        return Environment(**json.loads(file.read_text(encoding="utf-8")))


def own_environment() -> Environment:
    return probe([sys.executable, str(ACTIONS / "gpushard_probe.py")])


def check_versions(python: str, packages: dict[str, str]) -> None:
    """Stop if Python, or any of the packages, is older than ``pyproject.toml`` allows."""

    def numbers(version: str) -> list[int]:
        release = re.match(r"[\d.]*", version)[0]
        return [*map(int, re.findall(r"\d+", release)), 0, 0, 0][:3]

    # Python has no TOML parser before 3.11. The installer checks what these patterns miss.
    text = (SOURCE / "pyproject.toml").read_text(encoding="utf-8")
    least = dict(re.findall(r'^    "([\w-]+)>=([\d.]+)",$', text, re.MULTILINE))
    least["Python"] = re.search(r'requires-python = ">=([\d.]+)"', text)[1]
    found = dict(packages, python=python)
    too_old = [
        f"{name} {found[name.lower()]} is too old (it needs {version} or newer)"
        for name, version in least.items()
        if numbers(found.get(name.lower(), version)) < numbers(version)
    ]
    if too_old:
        fail(f"cannot install {PLUGIN}: {', '.join(too_old)}. Upgrade that in your project.")


def install(target: Environment, pins: dict[str, str]) -> None:
    """Install the plugin and the packages that it lacks, and keep ``pins`` as they are."""
    if target.has_pip:
        installer = [target.python, "-m", "pip", "install"]
    elif shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", target.python]
        installer += ["--reinstall-package", PLUGIN]
    else:
        installer = [sys.executable, "-m", "pip", "--python", target.python, "install"]
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "installed.txt")
        constraints.write_text(
            "".join(
                f"{name}=={version}\n"
                for name, version in pins.items()
                # An installer refuses the whole file for one version that it cannot parse.
                if name != PLUGIN and _VERSION.fullmatch(version)
            )
        )
        if subprocess.run([*installer, "--constraint", str(constraints), str(SOURCE)]).returncode:
            fail(
                f"cannot add {PLUGIN} to {target.python}, for the reason above. "
                "The action replaces no package, so upgrade any that conflicts in your project."
            )


def install_for_tests() -> None:
    command = words_of("PYTEST_COMMAND", "command") or ["pytest"]
    if command == ["pytest"] and not shutil.which("pytest"):
        target = own_environment()  # The plugin brings pytest.
    else:
        target = probe([*command, "-p", "gpushard_probe"])
    check_versions(target.version, target.packages)
    if target.has_own_plugin:
        print(f"gpushard: using the project's own {PLUGIN} {target.packages[PLUGIN]}.")
    else:
        install(target, target.packages)


def install_for_merge() -> None:
    outer = own_environment()
    if outer.has_own_plugin:
        print(f"gpushard: using the job's own {PLUGIN} {outer.packages[PLUGIN]}.")
        return
    check_versions(outer.version, {})
    folder = Path(tempfile.mkdtemp(prefix="gpushard-", dir=os.environ["RUNNER_TEMP"]))
    venv.create(folder, symlinks=True)
    # It also sees the job's packages, such as pip and those for a bucket.
    theirs = [site.getusersitepackages(), *site.getsitepackages()]
    site_packages = next(folder.glob("lib/*/site-packages"))
    lines = "".join(f"{each}\n" for each in theirs if each in sys.path)
    (site_packages / "job.pth").write_text(lines, encoding="utf-8")
    install(outer._replace(python=str(folder / "bin" / "python")), {})
    with open(os.environ["GITHUB_PATH"], "a", encoding="utf-8") as file:
        print(folder / "bin", file=file)


if __name__ == "__main__":
    trust_workspace()
    {"test": install_for_tests, "merge": install_for_merge}[sys.argv[1]]()
