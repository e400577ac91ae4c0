"""Define ``gpushard merge``, which verifies the receipts, reports on them and records them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from pytest_gpushard import walltime
from pytest_gpushard.command import (
    counting,
    echo_json,
    json_option,
    setting_options,
    settings_from,
    warn,
    working,
)
from pytest_gpushard.keys import Globs
from pytest_gpushard.matrix.rows import read_matrix
from pytest_gpushard.merge.choosing import edits_since, root_of
from pytest_gpushard.merge.code_coverage import with_coverage
from pytest_gpushard.merge.earlier_runs import (
    Project,
    against_failed_tries,
    unseen_tests,
    with_new_skips,
    with_vanished_tests,
)
from pytest_gpushard.merge.features import FEATURES
from pytest_gpushard.merge.precedents import with_precedents
from pytest_gpushard.merge.record import HistoryFindings, push_run, record_baselines, record_history
from pytest_gpushard.merge.reports.exports import (
    export_junit,
    export_pytorch_results,
    export_results,
    verdict_data,
)
from pytest_gpushard.merge.reports.markdown import annotations, publish
from pytest_gpushard.merge.reports.page import Background, render_page
from pytest_gpushard.merge.reports.terminal import headline, verdict_lines
from pytest_gpushard.merge.verdict import Problem, Status, Verdict
from pytest_gpushard.merge.verify import against_matrix, failing_on_flakes, verify
from pytest_gpushard.model import Receipt
from pytest_gpushard.receipts import find_receipts, read_receipt
from pytest_gpushard.receipts.format import HeadlessReceiptError, NotAReceiptError
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import one_connection
from pytest_gpushard.support.ci_env import detect_origin
from pytest_gpushard.support.files import write_text
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.support.text import listing, one_line, plural

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@click.option("--junit", type=_FILE, help="Write one JUnit report, with one case for each test.")
@click.option("--html", type=_FILE, help="Write a self-contained HTML report.")
@click.option("--results", type=_FILE, help="Write the benchmark results as JSON.")
@click.option(
    "--pytorch-results", type=_FILE, help="Write the benchmark results in PyTorch's format (v3)."
)
@click.option(
    "--update-baseline", is_flag=True, help="Save the benchmark results as the new baselines."
)
@click.option("--update-timings", "update", is_flag=True, help="Refresh the timings file.")
@click.option("--push", is_flag=True, help="Add the run, and its timings, to the store.")
@click.option(
    "--run",
    metavar="ID",
    help="The CI run to verify, or 'newest'. The default is the current run, or else the newest.",
)
@click.option(
    "--matrix",
    metavar="FILE|JSON",
    help="The jobs that should have run. Unstable jobs may fail without failing the merge.",
)
@click.option(
    "--strict", is_flag=True, help="Also fail when known tests are gone from unchanged files."
)
@click.option(
    "--accept-skips", is_flag=True, help="Pass even if most tests that last passed now skip."
)
@click.option("--comment", is_flag=True, help="Keep one pull-request comment up to date.")
@setting_options("timings", "store", "baseline", "dir", "fail-on-flaky")
@json_option
def merge(
    paths: tuple[Path, ...],
    junit: Path | None,
    html: Path | None,
    results: Path | None,
    pytorch_results: Path | None,
    update: bool,
    push: bool,
    update_baseline: bool,
    run: str | None,
    matrix: str | None,
    strict: bool,
    accept_skips: bool,
    comment: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Prove from the shards' receipts that each test ran once.

    PATHS are receipts, or folders to search for them. The default is .gpushard/runs.

    \b
    Example:
        gpushard merge receipts/ --junit report.xml --html report.html --update-timings
    """
    settings = settings_from(flags)
    if push and not settings.store:
        raise click.UsageError(
            "--push needs a store. Give --store=git, a folder or a bucket's URL."
        )
    if not paths and settings.runs_dir.exists():
        paths = (settings.runs_dir,)
    receipts, unreadable = _read_receipts(paths)
    root = root_of(receipts, settings.root)
    project = Project(settings, lambda config: settings_from(flags | {"config": config}, root=root))
    click.get_current_context().with_resource(one_connection())

    verdict = _verify(receipts, unreadable, run, settings, root)
    verdict = verdict.checked(lambda group: replace(group, root=root))
    verdict = failing_on_flakes(verdict, lambda config: project.settings_for(config).fail_on_flaky)
    if strict:
        verdict = verdict.checked(lambda group: with_vanished_tests(group, project))
    verdict = verdict.checked(lambda group: with_new_skips(group, project, accept=accept_skips))
    verdict = against_failed_tries(verdict, settings)
    verdict = with_coverage(verdict, root, settings.state_dir, warn)
    if matrix is not None:
        verdict = against_matrix(verdict, read_matrix(matrix))
    verdict = with_precedents(verdict, project)
    unseen = unseen_tests(verdict, project)

    # These come before the history, so that an error in recording cannot take them away.
    for line in () if as_json else verdict_lines(verdict):
        click.echo(line)
    _export(junit, export_junit, verdict)
    _export(results, export_results, verdict)
    _export(pytorch_results, export_pytorch_results, verdict)

    with working("Updating the history"):
        verdict, findings = record_history(
            project, receipts, verdict, refresh_timings=update, find_recent_runs=bool(html)
        )
    _export(html, partial(_export_html, findings, project), verdict)
    notes = findings.notes
    if update_baseline:
        notes += record_baselines(project.settings_for, verdict)
    if push:
        with working("Pushing to the store"), collector_paused():
            notes.append(push_run(project, receipts, verdict))

    publish(verdict, os.environ, warn, comment=comment)
    for line in annotations(verdict, root, os.environ):
        click.echo(line, err=as_json)
    if as_json:
        echo_json(verdict_data(verdict) | {"unseen": unseen, "notes": notes})
    else:
        _show_summary(verdict, unseen, notes)
    raise SystemExit(int(verdict.status))


def _read_receipts(paths: Sequence[Path]) -> tuple[list[Receipt], list[Problem]]:
    """Return the receipts under ``paths``, and a problem for each that cannot be read."""
    receipts, problems = [], []
    # Millions of records that all stay alive would only keep the garbage collector busy.
    with collector_paused():
        for path in counting(find_receipts(paths), "Reading receipts"):
            try:
                receipts.append(read_receipt(path, warn))
            except HeadlessReceiptError as error:
                fix = "Copy it again, or run its shard again and delete it."
                problems.append(Problem("unreadable-receipt", f"{error}.", fix))
            except NotAReceiptError:
                # A file that the user named must be a receipt; one found in a folder need not.
                if path in paths:
                    raise
                warn(f"{path} is not a receipt, so it is ignored.")
    return receipts, problems


def _verify(
    receipts: list[Receipt],
    problems: list[Problem],
    run: str | None,
    settings: Settings,
    root: Path,
) -> Verdict:
    """Verify the run that ``--run`` names, or else the one that fits this job and checkout."""
    if run:
        return verify(receipts, "" if run == "newest" else run, problems)
    here = detect_origin(settings.root, os.environ)
    return verify(receipts, here.run, problems, here.commit, edits_since(receipts, root, here))


def _export(path: Path | None, write: Callable[[Path, Verdict], None], verdict: Verdict) -> None:
    if path:
        with working(f"Writing {path}"), collector_paused():
            write(path, verdict)


def _export_html(findings: HistoryFindings, project: Project, path: Path, verdict: Verdict) -> None:
    groups = [each.group for each in verdict.groups]
    background = Background(
        today=walltime.today(),
        recent_runs=findings.recent_runs,
        together={group: Globs(project.settings_for(group.config).together) for group in groups},
    )
    write_text(path, render_page(verdict, background))


def _show_summary(verdict: Verdict, unseen: list[str], notes: list[str]) -> None:
    """Print the unseen tests, the features' summaries, the notes and lastly the headline."""
    lines = []
    if unseen:
        title = f"The timings know {plural(len(unseen), 'test')} that no shard saw"
        lines += [f"{title}. Unless deleted, look for a missing package.", *listing(unseen)]
    for each in reversed(verdict.groups):
        lines += (line for feature in FEATURES for line in feature.summary(each))
    for line in (*lines, *notes):
        click.echo(one_line(line))
    colour = "green" if verdict.status is Status.PASSED else "red"
    click.secho(headline(verdict), fg=colour, bold=True)
