"""Define ``gpushard timings``, which imports recorded durations and lists the slowest."""

import heapq
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pytest_gpushard.command import echo_json, json_option, setting_options, settings_from, warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import join_key
from pytest_gpushard.model import FileTimings
from pytest_gpushard.support.text import duration, one_line, plural
from pytest_gpushard.timings import load_table
from pytest_gpushard.timings.importer import Export, Lookup, import_timings, job_from
from pytest_gpushard.timings.native import MAX_WORKERS


@click.group()
def timings() -> None:
    """Import and inspect the durations that plans are made from.

    \b
    Example:
        gpushard timings show --top 5
    """


@timings.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=Path)
@click.option(
    "--job",
    metavar="NAME",
    help="The job in PyTorch's files. Without it: JOB_NAME, else BUILD_ENVIRONMENT.",
)
@click.option(
    "--prefix",
    metavar="FOLDER",
    default="test/",
    show_default=True,
    help="Where the paths in PyTorch's files start, seen from rootdir.",
)
@click.option(
    "--workers",
    metavar="N",
    type=click.IntRange(1, MAX_WORKERS),
    help="How many tests run side by side on a shard.",
)
@setting_options("config", "timings", "dir")
@json_option
def import_(
    files: tuple[Path, ...],
    job: str | None,
    prefix: str,
    workers: int | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Add other tools' durations to the timings.

    Each FILE is a pytest-split .test_durations, a JUnit XML report, or PyTorch's
    test-times.json or test-class-times.json. For PyTorch's, TEST_CONFIG names the config
    unless a setting does.

    \b
    Example:
        gpushard timings import reports/*.xml --workers 8
    """
    settings = settings_from(flags)
    exports = [Export.read(file) for file in files]
    implied = os.environ.get("TEST_CONFIG")
    if implied and "config" not in settings.values and any(each.is_pytorch for each in exports):
        settings = settings_from({**flags, "config": implied})
    lookup = Lookup(job or job_from(os.environ), settings.config, prefix)
    summary = import_timings(settings, exports, lookup, workers, warn)
    if as_json:
        echo_json({**asdict(summary), "path": str(summary.path)})
        return
    click.echo(
        f"Imported {_extent(summary.tests, summary.files)} "
        f"into {summary.path}, config {summary.config}."
    )


@timings.command()
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(min=1),
    default=10,
    show_default=True,
    help="How many tests and files to list.",
)
@setting_options("config", "timings", "store")
@json_option
def show(top: int, as_json: bool, **flags: Any) -> None:
    """List the slowest tests and files.

    A file's time includes its shared fixtures.

    \b
    Example:
        gpushard timings show --config h100 --top 20
    """
    settings = settings_from(flags)
    loaded = load_table(settings, warn)
    if loaded.path is None:
        raise GpushardError(
            f"{settings.root} has no timings. Record some with `pytest --gpushard` and "
            "`gpushard merge --update-timings`, or use `gpushard timings import`."
        )
    table = loaded.table
    files = {file: _seconds(each) for file, each in table.files.items()}
    tests = {
        join_key(file, name): seconds
        for file, each in table.files.items()
        for name, seconds in each.tests.items()
    }
    total = sum(files.values())
    slowest = {"tests": _slowest(tests.items(), top), "files": _slowest(files.items(), top)}
    if as_json:
        echo_json(
            {
                "path": str(loaded.path),
                "config": loaded.config,
                "updated": table.updated,
                "workers": table.workers,
                "filters": table.filters.describe(),
                "tests": len(tests),
                "files": len(files),
                "seconds": round(total, 4),
                **{
                    f"slowest_{kind}": [{"key": key, "seconds": round(s, 4)} for key, s in rows]
                    for kind, rows in slowest.items()
                },
            }
        )
        return
    facts = [_extent(len(tests), len(files)), duration(total), plural(table.workers, "worker")]
    facts.append(table.filters.describe())
    if table.updated:
        facts.append(f"updated {table.updated}")
    summary = ", ".join(filter(None, facts))
    click.echo(one_line(f"{loaded.path.name}, config {loaded.config}: {summary}"))
    for kind, rows in slowest.items():
        if rows:
            click.secho(f"\nSlowest {kind}", bold=True)
        for key, seconds in rows:
            click.echo(one_line(f"{duration(seconds):>12} {seconds / (total or 1):>6.1%}  {key}"))


def _extent(tests: int, files: int) -> str:
    """Describe how many tests and files there are. PyTorch's files have sums, but no tests."""
    if tests or not files:
        return f"{plural(tests, 'test')} in {plural(files, 'file')}"
    return f"the sums of {plural(files, 'file')}"


def _seconds(file: FileTimings) -> float:
    parts = (file.tests, file.totals, file.setups)
    return file.import_seconds + sum(sum(each.values()) for each in parts)


def _slowest(rows: Iterable[tuple[str, float]], top: int) -> list[tuple[str, float]]:
    return heapq.nsmallest(top, rows, key=lambda row: (-row[1], row[0]))
