"""``gpushard merge``: verify the receipts, report on them and remember them."""

import gc
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import click

from pytest_gpushard.cli.common import echo_json, json_option, setting_options, settings_from, warn
from pytest_gpushard.environment import ci_run
from pytest_gpushard.history import open_history
from pytest_gpushard.model import RERUN_DISABLED, Receipt
from pytest_gpushard.receipts import find_receipts, read_receipt
from pytest_gpushard.receipts.reading import HeadlessReceiptError, NotAReceiptError
from pytest_gpushard.reports.junit import write_junit
from pytest_gpushard.reports.text import listing, plural
from pytest_gpushard.reports.verdict import headline, verdict_data, verdict_lines
from pytest_gpushard.settings import Settings
from pytest_gpushard.timings import load_table
from pytest_gpushard.timings.updating import update_timings
from pytest_gpushard.verify import Problem, Status, Verdict, failing_on_flakes, unseen_tests, verify

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@click.option("--junit", type=_FILE, help="Write one JUnit report, with one case for each test.")
@click.option("--update-timings", "update", is_flag=True, help="Refresh the timings file.")
@click.option(
    "--run",
    metavar="ID",
    help="The CI run to judge, or 'newest'. Without it: the current one, else the newest.",
)
@setting_options("timings", "dir", "fail-on-flaky")
@json_option
def merge(
    paths: tuple[Path, ...],
    junit: Path | None,
    update: bool,
    run: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Prove from the shards' receipts that each test ran once.

    PATHS are receipts, or folders to search for them. Without any: .gpushard/runs.

    \b
    Example:
        gpushard merge receipts/ --junit report.xml --update-timings
    """
    settings = settings_from(flags)
    settings_for = cache(lambda config: settings_from(flags | {"config": config}))
    receipts, unreadable = _read(paths or [settings.runs_dir] * settings.runs_dir.exists())
    verdict = verify(receipts, "" if run == "newest" else run or ci_run(os.environ), unreadable)
    verdict = failing_on_flakes(verdict, lambda config: settings_for(config).fail_on_flaky)
    unseen = _unseen(verdict, settings_for)
    if not as_json:
        for line in verdict_lines(verdict):
            click.echo(line)
    if junit:
        _write_junit(junit, verdict)
    notes = _remember(settings, settings_for, receipts, verdict, update=update)
    if as_json:
        echo_json(verdict_data(verdict) | {"unseen": unseen, "notes": notes})
    else:
        if unseen:
            title = f"The timings know {plural(len(unseen), 'test')} that no shard saw"
            notes[:0] = [f"{title}. Unless deleted, try --gpushard-collect=all.", *listing(unseen)]
        for line in notes:
            click.echo(line)
        colour = "green" if verdict.status is Status.PASSED else "red"
        click.secho(headline(verdict), fg=colour, bold=True)
    raise SystemExit(int(verdict.status))


def _read(paths: Sequence[Path]) -> tuple[list[Receipt], list[Problem]]:
    receipts, problems = [], []
    # Millions of records that all stay alive would only keep the collector busy.
    gc.disable()
    try:
        for path in find_receipts(paths):
            try:
                receipts.append(read_receipt(path, warn))
            except HeadlessReceiptError as error:
                cure = "Copy it again, or run its shard again and delete it."
                problems.append(Problem("unreadable-receipt", f"{error}.", cure))
            except NotAReceiptError:
                if path in paths:
                    raise
                warn(f"{path} is not a receipt, and is passed over.")
    finally:
        gc.enable()
    return receipts, problems


def _unseen(verdict: Verdict, settings_for: Callable[[str], Settings]) -> list[str]:
    unseen = []
    for each in verdict.groups:
        settings = settings_for(each.group.config)
        is_new = settings.timings is not None and not settings.timings.exists()
        is_narrowed = each.group.partial or each.group.mode == RERUN_DISABLED
        if each.is_complete and not is_narrowed and not is_new:
            table = load_table(settings, lambda _: None).table
            unseen += unseen_tests(each.receipts, table, each.group.selection)
    return list(dict.fromkeys(unseen))


def _write_junit(path: Path, verdict: Verdict) -> None:
    problems = [*verdict.problems, *(each for group in verdict.groups for each in group.problems)]
    write_junit(
        path,
        [group.receipts for group in verdict.groups],
        [(each.kind, f"{each.message} {each.cure}") for each in problems if each.kind != "not-run"],
        earlier=[receipt for group in verdict.groups for receipt in group.earlier],
    )


def _remember(
    settings: Settings,
    settings_for: Callable[[str], Settings],
    receipts: Sequence[Receipt],
    verdict: Verdict,
    *,
    update: bool,
) -> list[str]:
    """Add the receipts to the history and, if asked, refresh the timings. Returns what to say."""
    if not receipts:
        return []
    if not update and not _can_write(settings.state_dir):
        warn(f"cannot write to {settings.state_dir}, so no history is kept. Set --dir=FOLDER.")
        return []
    with open_history(settings.history_path) as history:
        history.add(receipts)
        history.prune(settings.history_runs)
        if not update:
            return []
        usable, notes = [], []
        for each in verdict.groups:
            if each.is_complete and each.group.mode == "normal" and not each.group.partial:
                usable.append(each.receipts)
            else:
                notes.append(
                    f"Timings not taken from {each.group.describe()}: "
                    "only complete runs of the normal mode count."
                )
        updates = update_timings(settings_for, usable, history.recent_seconds, warn)
    return notes + [
        f"{os.path.relpath(each.path)}: "
        f"{each.added:,} added, {each.changed:,} changed, {each.dropped:,} dropped."
        for each in updates
    ]


def _can_write(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)
