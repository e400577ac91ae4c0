"""Define ``gpushard plan``, which shows the shards without running anything.

It makes the same plan that a pytest run would make before collection, but collects no tests.
"""

import argparse
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from pytest_gpushard.affected.choice import Choice
from pytest_gpushard.affected.selecting import foreseen_choice
from pytest_gpushard.command import echo_json, json_option, setting_options, settings_from, warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import Globs, normalize_key, split_key
from pytest_gpushard.model import Selection
from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.kinds import MAX_SHARDS
from pytest_gpushard.settings.project import find_project
from pytest_gpushard.sharding.inventory import Inventory, inventory_from_timings
from pytest_gpushard.sharding.plan import Plan, make_plan
from pytest_gpushard.support.paths import FileKeys, select
from pytest_gpushard.support.text import duration, one_line, plural
from pytest_gpushard.timings import load_table

_BAR_WIDTH = 36


class NoTimingsError(GpushardError):
    """Signals that there are no timings to make a plan from."""


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("pytest_arguments", nargs=-1, metavar="[PATHS]...", type=click.UNPROCESSED)
@click.option(
    "--num-shards", default=1, type=click.IntRange(1, MAX_SHARDS), help="How many shards."
)
@click.option(
    "--why", metavar="TEST", help="Explain why this test or file runs, and on which shard."
)
@setting_options("config", "timings", "store", "together", "serial", "regression", "select")
@json_option
def plan(
    pytest_arguments: tuple[str, ...], num_shards: int, why: str | None, as_json: bool, **flags: Any
) -> None:
    """Show how the timings split the tests into shards, without running them.

    It takes pytest's PATHS, --pyargs, --ignore and --ignore-glob, and the -k, -m and
    --deselect that the timings were recorded with.

    \b
    Example:
        gpushard plan --num-shards 4 --why tests/test_dot.py::test_dot
    """
    settings = settings_from(flags, path_arguments(pytest_arguments))
    choice = foreseen_choice(settings, warn)
    inventory = load_inventory(settings, pytest_arguments, choice)
    made = make_plan(inventory, num_shards, Globs(settings.together))
    data = _plan_data(made)
    if why:
        file, name = split_key(normalize_key(why))
        data["why"] = {"test": why, **_why(made, choice, file, name)}
    if as_json:
        echo_json(data)
    elif why:
        click.echo(one_line(data["why"]["reason"]))
    else:
        click.echo("\n".join(_bars(made)))


def _why(made: Plan, choice: Choice | None, file: str, name: str) -> dict[str, Any]:
    owner = {"shard": made.owner(file, name), "reason": made.explain(file, name)}
    if choice is None:
        return owner
    if cause := choice.first_reason(file, name):
        return owner | {
            "selected_by": cause,
            "reason": f"It runs, since {cause}. {owner['reason']}",
        }
    reason = f"It is left out: none of its inputs has changed since {choice.record.commit[:12]}."
    return {"shard": None, "selected_by": None, "reason": reason.replace(" since .", ".")}


def load_inventory(
    settings: Settings, arguments: Sequence[str], choice: Choice | None
) -> Inventory:
    """Return the recorded tests that the arguments and the choice select, with their times."""
    loaded = load_table(settings, warn)
    if loaded.path is None:
        raise NoTimingsError(
            f"there are no timings in {settings.root}. Run `pytest --gpushard`, then "
            "`gpushard merge --update-timings`; or use `gpushard timings import`."
        )
    keys, alone = FileKeys(settings.root), Globs(settings.alone)
    selection = selection_from(settings, arguments)
    if selection.filters != loaded.table.filters:
        warn(
            f"the timings were recorded with {loaded.table.filters.describe() or 'no filter'}. "
            "A run with other filters plans after collection, and gets another digest."
        )
    inventory = inventory_from_timings(
        loaded.table, lambda file: selection.covers(file) and keys.exists(file), alone
    )
    if not inventory.timed:
        warn(
            f"none of the selected files in {loaded.path} exists under {settings.root}, so this "
            "plans all that it lists, and a run gets another digest. Check the folder and paths."
        )
        inventory = inventory_from_timings(loaded.table, selection.covers, alone)
    if not inventory.timed:
        raise NoTimingsError(
            f"{loaded.path} has no times for config {settings.config} under "
            f"{', '.join(selection.paths)}. Record some with `gpushard merge --update-timings`."
        )
    return inventory.without(choice.unaffected()) if choice else inventory


def path_arguments(arguments: Sequence[str]) -> list[str]:
    """Return those of pytest's arguments that are paths, which can move its rootdir."""
    return _parse(arguments, argparse.Namespace())[1]


def selection_from(settings: Settings, arguments: Sequence[str]) -> Selection:
    """Return the selection that pytest would make from these arguments and the project's config."""
    cwd = Path.cwd()
    project = find_project(cwd, path_arguments(arguments))
    # Words in addopts that look like paths are more likely the values of other options.
    options, _ = _parse(project.addopts, argparse.Namespace())
    options, paths = _parse(arguments, options)
    if unknown := [each for each in paths if each.startswith("-")]:
        raise GpushardError(f"{unknown[0]} is not an option of this command. See --help.")
    paths = paths or list(map(str, settings.paths))
    if not paths and cwd == project.root:
        # Like pytest, use `testpaths` only when started in the rootdir.
        for pattern in project.testpaths:
            if options.pyargs:
                paths.append(pattern)
            else:
                paths += glob.glob(pattern, recursive=True)
    return select(
        FileKeys(settings.root),
        cwd,
        paths or ["."],
        pyargs=options.pyargs,
        ignore=options.ignore,
        ignore_globs=options.ignore_glob,
        keyword=options.k,
        markexpr=options.m,
        deselect=options.deselect,
    )


def _plan_data(made: Plan) -> dict[str, Any]:
    return {
        "version": 1,
        "digest": made.digest,
        "num_shards": made.num_shards,
        "shards": [
            {"shard": each.shard, "seconds": each.seconds, "tests": each.tests, "files": each.files}
            for each in made.loads
        ],
    }


def _bars(made: Plan) -> Iterator[str]:
    """Yield the lines of a bar chart of the shards' expected times."""
    slowest = max(load.seconds for load in made.loads)
    total = sum(load.seconds for load in made.loads)
    yield f"plan {made.digest}: {duration(slowest)} on the slowest shard, {duration(total)} in all"
    digits = len(str(made.num_shards))
    for load in made.loads:
        bar = "#" * round(_BAR_WIDTH * load.seconds / (slowest or 1))
        yield (
            f"shard {load.shard:>{digits}}  {bar:<{_BAR_WIDTH}}  {duration(load.seconds):>6}  "
            f"{plural(load.tests, 'test')} in {plural(load.files, 'file')}"
        )
    if made.longest and made.longest[1] > total / made.num_shards:
        unit, seconds = made.longest
        yield one_line(f"More shards will not help: {unit} alone takes {duration(seconds)}.")


def _parse(
    arguments: Sequence[str], given: argparse.Namespace
) -> tuple[argparse.Namespace, list[str]]:
    """Parse pytest's options for selecting tests into ``given``, and return the other words too."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--pyargs", action="store_true")
    for flag in ("-k", "-m"):
        parser.add_argument(flag, default="")
    for flag in ("--ignore", "--ignore-glob", "--deselect"):
        parser.add_argument(flag, action="append", default=[])
    try:
        return parser.parse_known_args(arguments, given)
    except argparse.ArgumentError as error:
        raise GpushardError(f"{error}.") from None
