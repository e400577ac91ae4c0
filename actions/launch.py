"""Become the command of an action: ``launch.py pytest ...`` or ``launch.py gpushard merge ...``.

The command keeps this process's id, which is the only one that GitHub signals to cancel a step.
``PYTEST_COMMAND`` replaces the word ``pytest``, and ``EXTRA_ARGUMENTS`` is appended. Quotes group
their words as in a shell, but nothing is expanded or run, so an action's input stays text.

Only the merge imports the plugin here, because the tests may run in another Python.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn


def fail(message: str) -> NoReturn:
    sys.exit(f"gpushard: {message}")


def words_of(variable: str, input_name: str) -> list[str]:
    """Take an input of the action out of the environment, and split it into words."""
    try:
        return shlex.split(os.environ.pop(variable, ""))
    except ValueError as error:
        fail(f"cannot split the action's input '{input_name}': {error}. Check its quotes.")


def trust_workspace() -> None:
    """Let this step's git commands read a workspace that another user owns, as in a container."""
    workspace = os.environ.get("GITHUB_WORKSPACE")
    if workspace and os.stat(workspace).st_uid != os.geteuid():
        count = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        os.environ[f"GIT_CONFIG_KEY_{count}"] = "safe.directory"
        os.environ[f"GIT_CONFIG_VALUE_{count}"] = os.path.realpath(workspace)
        os.environ["GIT_CONFIG_COUNT"] = str(count + 1)


def shard_roots() -> set[Path]:
    """Return the shards' rootdirs in this checkout. A path among their arguments can move one."""
    roots = set()
    for receipt in Path(".gpushard", "runs").rglob("*.jsonl"):
        try:
            with receipt.open("rb") as file:
                header = json.loads(file.readline(1 << 20))
            root = Path(os.path.relpath(header["root"], header["cwd"])).resolve()
        except (OSError, ValueError, LookupError, TypeError):
            continue  # The merge reports it.
        if root.is_relative_to(Path.cwd()) and root.is_dir():
            roots.add(root)
    return roots or {Path.cwd()}


def store_arguments(extra: list[str]) -> list[str]:
    """Return the arguments that make the merge record the run where the shards will look."""
    from pytest_gpushard.errors import GpushardError
    from pytest_gpushard.settings import Settings
    from pytest_gpushard.settings.loader import load_settings
    from pytest_gpushard.settings.project import find_project
    from pytest_gpushard.timings.update import target_path

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--store")
    if store := parser.parse_known_args(extra)[0].store:
        os.environ["GPUSHARD_STORE"] = store

    def settings_of(folder: Path) -> Settings:
        project = find_project(Path.cwd(), [str(folder)])
        return load_settings(project.root, Path.cwd(), project.flags, os.environ, is_shard=False)

    try:
        settings, *others = map(settings_of, sorted(shard_roots()))
        is_found_from_here = settings.store == settings_of(Path.cwd()).store
    except GpushardError as error:
        fail(str(error))
    if any(each.store != settings.store for each in others):
        fail("the shards' projects use different stores. Give each its own merge and 'name'.")
    if outputs := os.environ.get("GITHUB_OUTPUT"):
        with open(outputs, "a", encoding="utf-8") as file:
            print(f"timings={os.path.abspath(target_path(settings))}", file=file)
    named = [] if is_found_from_here else [f"--store={settings.store or 'off'}"]
    return [*named, "--push" if settings.store else "--update-timings"]


def main(program: str, *arguments: str) -> None:
    command = words_of("PYTEST_COMMAND", "command")
    start = command if command and program == "pytest" else [program]
    extra = words_of("EXTRA_ARGUMENTS", "args")
    trust_workspace()
    os.environ.setdefault("GPUSHARD_DEFAULT_STORE", "git")
    # Unlike a flag, a variable does not stop a job that has installed an older release.
    if kept := os.environ.pop("KEPT_KERNELS", ""):
        os.environ.setdefault("GPUSHARD_CACHE_DIR", kept)
    store = store_arguments(extra) if program == "gpushard" else []
    try:
        os.execvp(start[0], [*start, *arguments, *store, *extra])
    except OSError as error:
        fail(f"cannot start {start[0]}: {error.strerror}. Put it on PATH in an earlier step.")


if __name__ == "__main__":
    main(*sys.argv[1:])
