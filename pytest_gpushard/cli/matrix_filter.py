"""``gpushard matrix filter``: apply PyTorch's rules to a matrix."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from pytest_gpushard.ci.actions import MAX_JOBS, read_event, write_outputs
from pytest_gpushard.ci.filtering import NIGHTLY_CRON, Rules, filter_rows, step_outputs
from pytest_gpushard.ci.job_lists import ListedJob, parse_job_list
from pytest_gpushard.ci.lookups import commit_subjects, with_pull_request
from pytest_gpushard.ci.rows import read_matrix
from pytest_gpushard.ci.trigger import trigger_of
from pytest_gpushard.cli.common import settings_from, warn
from pytest_gpushard.disabled.reenabling import closed_by
from pytest_gpushard.downloads import Unavailable, read_source
from pytest_gpushard.errors import GpushardError


@click.command("filter")
@click.argument("matrix", metavar="FILE")
@click.option("--job-name", default="", metavar="NAME", help="Such as 'linux-cuda / test'.")
@click.option("--workflow", metavar="NAME", help="The workflow's name.")
@click.option("--label", "labels", multiple=True, metavar="NAME", help="A label. Repeatable.")
@click.option("--pr-body", "body", metavar="TEXT", help="The pull request's description.")
@click.option(
    "--pr-number", type=click.IntRange(min=1), help="Ask GitHub for its labels and description."
)
@click.option("--branch", metavar="NAME", help="The branch that is tested.")
@click.option("--tag", metavar="NAME", help="The tag that is tested.")
@click.option("--schedule", "cron", metavar="CRON", help="The cron that started the run.")
@click.option(
    "--nightly-cron",
    default=NIGHTLY_CRON,
    show_default=True,
    metavar="CRON",
    help="The one that checks for leaks and reruns disabled tests.",
)
@click.option("--selected-test-configs", default="", metavar="LIST", help="Keep only these.")
@click.option("--disabled-jobs", default="", metavar="PATH|URL", help="Jobs to remove.")
@click.option("--unstable-jobs", default="", metavar="PATH|URL", help="Jobs that may fail.")
def filter_matrix(
    matrix: str,
    job_name: str,
    labels: tuple[str, ...],
    body: str | None,
    pr_number: int | None,
    nightly_cron: str,
    selected_test_configs: str,
    disabled_jobs: str,
    unstable_jobs: str,
    **given: str | None,
) -> None:
    """Keep the rows that labels, the schedule and the lists of jobs call for.

    FILE is in JSON or YAML. It may also be - for standard input, or the matrix itself. Under
    GitHub Actions, the event supplies what the options leave out, and the step outputs are
    PyTorch's: `test-matrix`, `is-test-matrix-empty`, `keep-going` and more.

    \b
    Example:
        gpushard matrix filter matrix.yml --job-name 'linux-cuda / test' --schedule '29 8 * * *'
    """
    rows = read_matrix(matrix)
    known = trigger_of(read_event(os.environ), os.environ)
    trigger = replace(
        known,
        workflow=given["workflow"] or known.workflow,
        branch=given["branch"] or known.branch,
        tag=given["tag"] or known.tag,
        cron=given["cron"] or known.cron,
    )
    trigger = with_pull_request(trigger, pr_number, os.environ, warn)
    trigger = replace(trigger, labels=trigger.labels | set(labels), body=body or trigger.body)
    rules = Rules(
        job_name,
        set(filter(None, map(str.strip, selected_test_configs.lower().split(",")))),
        nightly_cron,
        _read_jobs(disabled_jobs),
        _read_jobs(unstable_jobs),
    )
    kept = filter_rows(rows, trigger, rules, warn)
    if len(kept) > MAX_JOBS:
        raise GpushardError(
            f"the filtered matrix has {len(kept):,} rows, and GitHub runs {MAX_JOBS} at most. "
            "Use fewer shards: the nightly cron can double them."
        )
    if not kept:
        warn("no row is left, so no test will run. Check the labels, schedule and disabled jobs.")
    claims = f"{trigger.body}\n{commit_subjects(os.environ, warn)}"
    reenabled = closed_by(claims, os.environ.get("GITHUB_REPOSITORY", ""))
    outputs = step_outputs(kept, trigger, job_name, reenabled)
    write_outputs(os.environ, outputs)
    click.echo(outputs["test-matrix"])


def _read_jobs(given: str) -> list[ListedJob]:
    if not given:
        return []
    source = given if given.startswith(("http://", "https://")) else Path(given)
    cache = settings_from({}).downloads_dir
    try:
        return read_source(source, cache, partial(parse_job_list, warn=warn), warn)
    except Unavailable as error:
        warn(f"{error} This list counts as empty.")
        return []
