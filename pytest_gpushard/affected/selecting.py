"""Decide whether a run may leave tests out, for pytest and for the commands that plan for it."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from pytest_gpushard.affected.choice import Choice
from pytest_gpushard.affected.machine import Machine
from pytest_gpushard.affected.record import load_record
from pytest_gpushard.affected.tree import list_tree
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.github.branches import is_default_branch
from pytest_gpushard.model import Selection
from pytest_gpushard.modes import NORMAL
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.ci_env import detect_origin, is_ci


class Selecting(NamedTuple):
    """Holds what the record says, and whether the run may act on that."""

    choice: Choice | None
    whole_run: str
    """Why every test runs whatever has changed, or ""."""


def decide(
    settings: Settings,
    tree: Mapping[str, str],
    machine: Machine | None,
    warn: Warn,
    selection: Selection | None = None,
) -> Selecting:
    """Compare the newest record with the present. ``machine`` is None outside the test job."""
    if settings.mode != NORMAL.name:
        return Selecting(None, f"the mode is {settings.mode}")
    try:
        record = load_record(settings)
    except GpushardError as error:
        warn(str(error))
        return Selecting(None, "the record of the tests' inputs cannot be read")
    if record is None:
        how = "--push, on the default branch" if settings.store else "--update-timings"
        return Selecting(None, f"no inputs are recorded yet. Keep them with: gpushard merge {how}")
    choice = Choice(record, settings.root, tree, machine, selection)
    if settings.select == "audit":
        return Selecting(choice, "this is an audit")
    if is_ci(os.environ):
        branch = detect_origin(settings.root, os.environ).branch
        if is_default_branch(branch, settings.root, os.environ):
            return Selecting(choice, "this is the default branch")
    return Selecting(choice, "")


def foreseen_choice(settings: Settings, warn: Warn) -> Choice | None:
    """Return what a run leaves out if its machine is as recorded. None if it runs every test."""
    if settings.select != "affected":
        return None
    choice, whole_run = decide(settings, list_tree(settings.root), None, warn)
    return None if whole_run else choice
