"""Define ``gpushard merge``, which verifies the receipts, reports on them and records them."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import cache
from pathlib import Path
from typing import Any

import click

from pytest_gpushard import walltime
from pytest_gpushard.benchmarks.baselines import new_baselines, update_baselines
from pytest_gpushard.command import (
    counting,
    echo_json,
    json_option,
    setting_options,
    settings_from,
    warn,
    working,
)
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import Globs
from pytest_gpushard.matrix.rows import read_matrix
from pytest_gpushard.merge.code_coverage import with_coverage
from pytest_gpushard.merge.earlier_runs import against_failed_tries, against_last_passes, own_table
from pytest_gpushard.merge.features import FEATURES
from pytest_gpushard.merge.precedents import with_precedents
from pytest_gpushard.merge.push import push_run
from pytest_gpushard.merge.record import HistoryFindings, record_history
from pytest_gpushard.merge.reports.markdown import annotations, publish
from pytest_gpushard.merge.reports.page import Background, render_page
from pytest_gpushard.merge.reports.results import pytorch_records, results_data
from pytest_gpushard.merge.reports.terminal import headline, verdict_data, verdict_lines
from pytest_gpushard.merge.verify import (
    GroupVerdict,
    Problem,
    Status,
    Verdict,
    failing_on_flakes,
    unseen_tests,
    verify,
)
from pytest_gpushard.merge.verify.expected import against_matrix, jobs_of
from pytest_gpushard.merge.verify.lost_tests import gone_from_unchanged_files
from pytest_gpushard.model import Attempt, Origin, Receipt
from pytest_gpushard.receipts import find_receipts, read_receipt
from pytest_gpushard.receipts.format import HeadlessReceiptError, NotAReceiptError
from pytest_gpushard.receipts.inputs import file_digests
from pytest_gpushard.receipts.junit import write_junit
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.ci_env import detect_origin
from pytest_gpushard.support.files import content_digest, write_text
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.support.text import listing, one_line, plural
from pytest_gpushard.timings import load_table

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
    root = _root_of(receipts, settings.root)
    settings_for = cache(lambda config: settings_from(flags | {"config": config}, root=root))
    if run:
        verdict = verify(receipts, "" if run == "newest" else run, unreadable)
    else:
        here = detect_origin(settings.root, os.environ)
        verdict = verify(receipts, here.run, unreadable, here.commit, _edits(receipts, root, here))
    verdict = failing_on_flakes(verdict, lambda config: settings_for(config).fail_on_flaky)
    if strict:
        groups = [_check_strictly(each, settings_for(each.group.config)) for each in verdict.groups]
        verdict = replace(verdict, groups=groups)
    verdict = against_last_passes(verdict, settings_for, accept=accept_skips)
    verdict = against_failed_tries(verdict, settings)
    verdict = with_coverage(verdict, root, settings.state_dir, warn)
    if matrix is not None:
        verdict = against_matrix(verdict, jobs_of(read_matrix(matrix), "--matrix"))
    verdict = with_precedents(verdict, settings)
    unseen = _unseen(verdict, settings_for)
    if not as_json:
        for line in verdict_lines(verdict):
            click.echo(line)
    exports = {
        export_junit: junit,
        export_results: results,
        export_pytorch_results: pytorch_results,
    }
    for export, path in exports.items():
        if path:
            with working(f"Writing {path}"):
                export(path, verdict)
    with working("Updating the history"):
        verdict, findings = record_history(
            settings,
            settings_for,
            receipts,
            verdict,
            refresh_timings=update,
            find_recent_runs=bool(html),
        )
    if html:
        with working(f"Writing {html}"):
            export_html(html, verdict, findings, settings_for)
    notes = list(findings.notes)
    if update_baseline:
        notes += export_baselines(settings_for, verdict)
    status = int(verdict.status)
    if push:
        with working("Pushing to the store"), collector_paused():
            notes.append(push_run(settings, receipts, verdict))
    publish(verdict, os.environ, warn, comment=comment)
    for line in annotations(verdict, root, os.environ):
        click.echo(line, err=as_json)
    if as_json:
        echo_json(verdict_data(verdict) | {"unseen": unseen, "notes": notes})
    else:
        _show_summary(verdict, unseen, notes)
    raise SystemExit(int(status))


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


def _root_of(receipts: Sequence[Receipt], default: Path) -> Path:
    """Return the shards' rootdir in this checkout, which ``-c`` or a path may have moved.

    A receipt can move it only to a folder below ``default``.
    """
    headers = [each.header for each in receipts if each.header.root and each.header.cwd]
    if not headers:
        return default
    newest = max(headers, key=lambda header: header.started)
    on_another_machine = Path.cwd() / os.path.relpath(newest.root, newest.cwd)
    for root in (Path(os.path.normpath(each)) for each in (newest.root, on_another_machine)):
        is_below = root.is_relative_to(default) and root != Path.cwd() and os.path.isdir(root)
        if is_below or root == default:
            return root
    return default


def _edits(receipts: Sequence[Receipt], root: Path, here: Origin) -> dict[str, str]:
    """Return, by receipt id, what has changed since each run that was made in this checkout."""
    digest_now = cache(lambda path: content_digest(root / path))
    edits = {}
    for receipt in receipts:
        header, then = receipt.header, receipt.header.origin.commit
        if header.origin.run or header.root != str(root):
            continue
        opened_now = file_digests(root, receipt.opened)
        changed = [
            path for path, old in receipt.sources.items() if digest_now(path) not in ("", old)
        ]
        changed += (
            path
            for path, old in receipt.opened.items()
            if opened_now[path] != old and not _is_written_by_a_run(root / path, receipts)
        )
        # A "+" marks uncommitted changes. Committing those changes the commit but not the code.
        if then and "+" not in then and here.commit and not here.commit.startswith(then):
            changed.append("the commit")
        if changed:
            edits[header.id] = changed[0]
    return edits


def _is_written_by_a_run(path: Path, receipts: Sequence[Receipt]) -> bool:
    """Return whether a file last changed while tests ran, which makes it one of their outputs."""
    if not path.is_file():  # Tests also remove files, and jobs leave their reports in folders.
        return True
    written = path.stat().st_ctime
    return any(0 <= written - each.header.started <= each.seconds for each in receipts)


def _check_strictly(verdict: GroupVerdict, settings: Settings) -> GroupVerdict:
    """Add a problem for the known tests that are gone, or say why that cannot be checked."""
    group = verdict.group
    if not verdict.is_complete or not verdict.is_whole_suite:
        return verdict
    table = own_table(settings)
    if not table.files or table.filters != group.selection.filters:
        limit = "that no test is gone, since there are no timings for this config and filter."
        return verdict.with_unproved(limit)
    gone = gone_from_unchanged_files(
        verdict.receipts, table, lambda path: content_digest(settings.root / path)
    )
    return verdict.with_problems(*gone)


def _unseen(verdict: Verdict, settings_for: Callable[[str], Settings]) -> list[str]:
    """Return the tests that are in the timings, but that a complete, full run did not collect."""
    unseen = []
    for each in verdict.groups:
        settings = settings_for(each.group.config)
        is_new = settings.timings is not None and not settings.timings.exists()
        if each.is_complete and each.is_whole_suite and not is_new:
            try:
                table = load_table(settings, lambda _: None).table
            except GpushardError as error:
                if settings.timings or not settings.store:
                    raise
                warn(f"{error} Tests that no shard saw are not listed.")
                continue
            unseen += unseen_tests(each.receipts, table, each.group.selection)
    return list(dict.fromkeys(unseen))


def export_junit(path: Path, verdict: Verdict) -> None:
    """Write one JUnit report for all groups, including the problems that fail the merge."""
    problems = [*verdict.problems, *(each for group in verdict.groups for each in group.problems)]
    write_junit(
        path,
        [group.receipts for group in verdict.groups],
        [
            (each.kind, f"{each.message} {each.cure}")
            for each in problems
            if each.status and each.kind != "not-run"
        ],
        earlier=[receipt for group in verdict.groups for receipt in group.earlier],
    )


def export_html(
    path: Path, verdict: Verdict, findings: HistoryFindings, settings_for: Callable[[str], Settings]
) -> None:
    """Write the HTML report."""
    groups = [each.group for each in verdict.groups]
    background = Background(
        today=datetime.fromtimestamp(walltime.now(), timezone.utc).date(),
        recent_runs=findings.recent_runs,
        together={group: Globs(settings_for(group.config).together) for group in groups},
    )
    write_text(path, render_page(verdict, background))


def export_results(path: Path, verdict: Verdict) -> None:
    """Write the benchmark results as JSON."""
    write_text(path, json.dumps(results_data(verdict), indent=2) + "\n")


def export_pytorch_results(path: Path, verdict: Verdict) -> None:
    """Write the benchmark results as PyTorch's benchmark records."""
    write_text(path, json.dumps(pytorch_records(verdict, os.environ), indent=2) + "\n")


def export_baselines(settings_for: Callable[[str], Settings], verdict: Verdict) -> list[str]:
    """Save the benchmark results as each config's baselines, and return notes for the user."""
    by_config: defaultdict[str, list[Attempt]] = defaultdict(list)
    for each in verdict.groups:
        if each.group.mode_rules.gives_timings:
            by_config[each.group.config] += (a for r in each.receipts for a in r.attempts)
    notes = []
    for config, attempts in by_config.items():
        if fresh := new_baselines(attempts):
            path = update_baselines(settings_for(config), fresh)
            notes.append(f"{os.path.relpath(path)}: {plural(len(fresh), 'baseline')} written.")
    return notes or [
        "No baseline written: no run of the normal mode measured anything with gpu_benchmark."
    ]
