"""Become the command of an action: ``launch.py pytest ...`` or ``launch.py gpushard merge ...``.

The command keeps this process's id, which is the only one that GitHub signals to cancel a step.
``PYTEST_COMMAND`` replaces the word ``pytest``, and ``EXTRA_ARGUMENTS`` is appended. Quotes group
their words as in a shell, but nothing is expanded or run, so an action's input stays text.

Only the merge imports the plugin here, because the tests may run in another Python.
"""

from __future__ import annotations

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


def store_arguments() -> list[str]:
    """Return the arguments that make the merge record the run where the shards will look."""
    from pytest_gpushard.errors import GpushardError
    from pytest_gpushard.settings.loader import load_settings
    from pytest_gpushard.settings.project import find_project

    def store_of(root: Path) -> object:
        flags = find_project(Path.cwd(), [str(root)]).flags
        return load_settings(root, Path.cwd(), flags, os.environ, is_shard=False).store

    try:
        store, *others = {store_of(root) for root in shard_roots()}
        is_found_from_here = store == store_of(find_project(Path.cwd()).root)
    except GpushardError as error:
        fail(str(error))
    if others:
        fail("the shards' projects use different stores. Give each its own merge and 'name'.")
    named = [] if is_found_from_here else [f"--store={store or 'off'}"]
    return [*named, "--push" if store else "--update-timings"]


def main(program: str, *arguments: str) -> None:
    command = words_of("PYTEST_COMMAND", "command")
    start = command if command and program == "pytest" else [program]
    extra = words_of("EXTRA_ARGUMENTS", "args")
    trust_workspace()
    os.environ.setdefault("GPUSHARD_DEFAULT_STORE", "git")
    store = store_arguments() if program == "gpushard" else []
    try:
        os.execvp(start[0], [*start, *arguments, *store, *extra])
    except OSError as error:
        fail(f"cannot start {start[0]}: {error.strerror}. Put it on PATH in an earlier step.")


if __name__ == "__main__":
    main(*sys.argv[1:])
