"""Define ``gpushard matrix``, which decides which jobs a workflow has."""

import json
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from pytest_gpushard.affected.selecting import foreseen_choice
from pytest_gpushard.command import setting_options, settings_from, warn
from pytest_gpushard.disabled.lists import closed_by
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.github.actions import MAX_JOBS, read_event, write_outputs
from pytest_gpushard.keys import Globs
from pytest_gpushard.matrix.pytorch import (
    NIGHTLY_CRON,
    OPT_OUT_LABEL,
    ListedJob,
    Rollout,
    Rules,
    Run,
    arc_label_prefix,
    enabled_experiments,
    filter_rows,
    label_prefix,
    parse_job_list,
    parse_rollout,
    step_outputs,
)
from pytest_gpushard.matrix.rows import MAX_BYTES, read_matrix
from pytest_gpushard.matrix.sizes import Sizer, assign, recorded_seconds, shard_counts
from pytest_gpushard.matrix.trigger import (
    Trigger,
    commit_subjects,
    first_comment,
    trigger_of,
    with_pull_request,
)
from pytest_gpushard.settings import Settings
from pytest_gpushard.sharding.cli import NoTimingsError, load_inventory, path_arguments
from pytest_gpushard.support.ci_env import ci_run
from pytest_gpushard.support.downloads import Unavailable, fetch, printable, read_source
from pytest_gpushard.support.files import read_text
from pytest_gpushard.support.text import duration, one_line, plural
from pytest_gpushard.timings import load_table

_RUNNERS = click.IntRange(min=1)


@click.group()
def matrix() -> None:
    """Decide which jobs a workflow has.

    Each command prints JSON, and also sets step outputs under GitHub Actions.

    \b
    Example:
        gpushard matrix shards --target-minutes 20
    """


@matrix.command(context_settings={"ignore_unknown_options": True})
@click.argument("pytest_arguments", nargs=-1, metavar="[PATHS]...", type=click.UNPROCESSED)
@click.option(
    "--target-minutes",
    required=True,
    type=click.FloatRange(min=0, min_open=True),
    help="How long the slowest shard may take.",
)
@click.option(
    "--max-runners",
    type=_RUNNERS,
    default=MAX_JOBS,
    help="The maximum number of jobs, over all configs.",
)
@click.option(
    "--config", "names", multiple=True, metavar="NAME", help="Only this config. Without it: all."
)
@setting_options("timings", "store", "select")
def shards(
    pytest_arguments: tuple[str, ...],
    target_minutes: float,
    max_runners: int,
    names: tuple[str, ...],
    **flags: Any,
) -> None:
    """Give each config the fewest shards that meet a time target.

    The step output is `matrix`. PATHS are as for `gpushard plan`.

    \b
    Example:
        gpushard matrix shards --target-minutes 20 --max-runners 8
    """
    paths = path_arguments(pytest_arguments)
    base = settings_from(flags, paths)
    if not math.isfinite(target_minutes):
        raise click.BadParameter("it must be a number of minutes.", param_hint="--target-minutes")
    for name in names:
        if base.configs and name not in base.configs:
            tables = ", ".join(base.configs)
            warn(f"config {name} has no table of its own. The tables are: {tables}.")
    chosen = names or base.configs or (base.config,)
    configs = {name: settings_from(flags | {"config": name}, paths) for name in chosen}
    choices = {name: foreseen_choice(settings, warn) for name, settings in configs.items()}
    for name, choice in choices.items():
        if choice and not choice.needs_a_job:
            click.echo(f"{name} gets no job, since no change affects its tests.", err=True)
            del configs[name]
    runners = min(max_runners, MAX_JOBS)
    if len(configs) > runners:
        raise GpushardError(
            f"{len(configs)} configs do not fit {plural(runners, 'runner')}. "
            "Raise --max-runners, or choose some with --config."
        )
    sizers = {}
    for name, settings in configs.items():
        try:
            inventory = load_inventory(settings, pytest_arguments, choices[name])
            sizers[name] = Sizer(inventory, Globs(settings.together))
        except NoTimingsError as error:
            warn(f"{name} gets one shard for now: {error}")
    target = target_minutes * 60
    # Each config without timings takes one runner, and the others share the rest.
    counts = shard_counts(sizers, target, runners - len(configs) + len(sizers))
    rows: list[dict[str, Any]] = []
    for name, settings in configs.items():
        total = counts.get(name, 1)
        # Only the job knows all that its selection depends on, such as its packages.
        is_known = name in sizers and not choices[name]
        digest = sizers[name].plan(total).digest if is_known else ""
        if name in sizers and sizers[name].seconds(total) > target:
            warn(_why_missed(name, sizers[name], total, target))
        rows += (_row(settings, shard, total, digest) for shard in range(1, total + 1))
    _emit({"include": rows})


def _row(settings: Settings, shard: int, total: int, digest: str) -> dict[str, Any]:
    """Return one shard's row of the matrix. Optional keys are left out when they are empty."""
    labels = settings.runner
    row = {
        "config": settings.config,
        "shard": shard,
        "num_shards": total,
        "runner": list(labels) if len(labels) > 1 else "".join(labels),
        "plan": digest,
    }
    extras = {
        "paths": [Path(os.path.relpath(path)).as_posix() for path in settings.paths],
        "env": dict(settings.env),
        "schedule": list(settings.schedule),
        "unstable": "unstable" if settings.optional else "",
    }
    return row | {name: value for name, value in extras.items() if value}


def _why_missed(name: str, sizer: Sizer, total: int, target: float) -> str:
    """Return a warning that says why a config misses the time target, and how to fix that."""
    outcome = f"{name} needs {duration(sizer.seconds(total))} on {plural(total, 'shard')}"
    longest = sizer.plan(total).longest
    if longest and (longest[1] > target or longest[1] > 0.9 * sizer.seconds(total)):
        return one_line(
            f"{outcome}, and more shards cannot meet the target: {longest[0]} alone takes "
            f"{duration(longest[1])}, before imports and fixtures. Split it, or raise the target."
        )
    return f"{outcome}, over the target of {duration(target)}. Raise --max-runners or the target."


@matrix.command()
@click.argument("benchmarks", metavar="LIST")
@click.option("--max-runners", type=_RUNNERS, required=True, help="The maximum number of jobs.")
@setting_options("config", "timings", "store")
def kernels(benchmarks: str, max_runners: int, **flags: Any) -> None:
    """Assign a comma-separated LIST of benchmarks to runners.

    The runners are balanced by the config's own timings. Without timings, the benchmarks are
    assigned round robin. The step output is `matrix`.

    \b
    Example:
        gpushard matrix kernels softmax,gemm,rms_norm --max-runners 2 --config h100
    """
    names = list(dict.fromkeys(filter(None, map(str.strip, benchmarks.split(",")))))
    if not names:
        raise GpushardError("the list names no benchmark. Write it as softmax,gemm.")
    settings = settings_from(flags)
    loaded = load_table(settings, lambda _: None)
    # Ignore the default config's times: another GPU may be slow at different kernels.
    seconds = recorded_seconds(names, loaded.table) if loaded.config == settings.config else {}
    jobs = assign(names, min(max_runners, MAX_JOBS), seconds)
    _emit({"kernels": [",".join(job) for job in jobs]})


def _emit(jobs: dict[str, Any]) -> None:
    """Print the matrix, and set it as the step output ``matrix``."""
    write_outputs(os.environ, {"matrix": json.dumps(jobs)})
    click.echo(json.dumps(jobs))


@matrix.command("filter")
@click.argument("matrix", metavar="FILE")
@click.option("--job-name", default="", metavar="NAME", help="Such as 'linux-cuda / test'.")
@click.option("--workflow", metavar="NAME", help="The workflow's name.")
@click.option("--label", "labels", multiple=True, metavar="NAME", help="A label. Repeatable.")
@click.option("--pr-body", "body", metavar="TEXT", help="The pull request's description.")
@click.option(
    "--pr-number",
    type=click.IntRange(min=1),
    help="Fetch this pull request's labels and description from GitHub.",
)
@click.option("--branch", metavar="NAME", help="The branch that is tested.")
@click.option("--tag", metavar="NAME", help="The tag that is tested.")
@click.option("--schedule", "cron", metavar="CRON", help="The cron that started the run.")
@click.option(
    "--nightly-cron",
    default=NIGHTLY_CRON,
    show_default=True,
    metavar="CRON",
    help="The cron whose runs check for leaks and rerun disabled tests.",
)
@click.option(
    "--selected-test-configs", default="", metavar="LIST", help="Keep only these configs."
)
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
    """Filter a matrix by labels, the schedule and the lists of jobs.

    FILE is in JSON or YAML. It may also be - for standard input, or the matrix itself. Under
    GitHub Actions, the event supplies what the options leave out, and the step outputs are
    PyTorch's: `test-matrix`, `is-test-matrix-empty`, `keep-going` and more.

    \b
    Example:
        gpushard matrix filter matrix.yml --job-name 'linux-cuda / test' --schedule '29 8 * * *'
    """
    rows = read_matrix(matrix)
    trigger = _trigger(labels, pr_number, **given)
    trigger = replace(trigger, body=body or trigger.body)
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
    descriptions = f"{trigger.body}\n{commit_subjects(os.environ, warn)}"
    reenabled = closed_by(descriptions, os.environ.get("GITHUB_REPOSITORY", ""))
    outputs = step_outputs(kept, trigger, job_name, reenabled)
    write_outputs(os.environ, outputs)
    click.echo(outputs["test-matrix"])


def _read_jobs(given: str) -> list[ListedJob]:
    """Read a list of jobs from a path or URL. A list that is unavailable counts as empty."""
    if not given:
        return []
    source = given if given.startswith(("http://", "https://")) else Path(given)
    cache = settings_from({}).downloads_dir
    try:
        return read_source(source, cache, partial(parse_job_list, warn=warn), warn)
    except Unavailable as error:
        warn(f"{error} This list counts as empty.")
        return []


@matrix.command("runner-prefix")
@click.argument("settings", required=False, metavar="[PATH|URL]")
@click.option(
    "--issue", metavar="OWNER/NAME#N", help="Read the settings from this issue's first comment."
)
@click.option(
    "--user",
    "users",
    multiple=True,
    metavar="LOGIN",
    help="Apply this user's opt-ins and opt-outs.",
)
@click.option("--branch", metavar="NAME", help="The branch that is tested.")
@click.option("--label", "labels", multiple=True, metavar="NAME", help="A label. Repeatable.")
@click.option(
    "--run-id", metavar="ID", help="The seed of the random rollout. Without it: the CI run's id."
)
@click.option("--eligible", multiple=True, metavar="NAME", help="Allow only these experiments.")
@click.option("--opt-out", multiple=True, metavar="NAME", help="Never use this experiment.")
@click.option("--canary", is_flag=True, help="Use the canary fleet: lf.c in place of lf.")
@click.option("--arc", is_flag=True, help="Give lf- or mt-, as PyTorch's ARC runners are named.")
def runner_prefix(
    settings: str | None,
    issue: str | None,
    users: tuple[str, ...],
    branch: str | None,
    labels: tuple[str, ...],
    run_id: str | None,
    eligible: tuple[str, ...],
    opt_out: tuple[str, ...],
    canary: bool,
    arc: bool,
) -> None:
    """Give the prefix of the runners' labels, from PyTorch's experiment settings.

    Under GitHub Actions, the event supplies what the options leave out. The step output is
    `label-type`. Settings that cannot be read turn on no experiment, and give a warning.

    \b
    Example:
        gpushard matrix runner-prefix experiments.txt --user octocat --run-id 42
    """
    if (settings is None) == (issue is None):
        raise click.UsageError("Give the settings either as PATH|URL or with --issue.")
    if arc and canary:
        raise click.UsageError("ARC runners have no canary fleet. Give either --arc or --canary.")
    try:
        rollout = _read_rollout(settings or "", issue)
        trigger = _trigger(labels, None, branch=branch)
    except GpushardError as error:
        warn(f"{error} No experiment is on.")
        rollout, trigger = Rollout({}, {}), Trigger()
    # GITHUB_ACTOR stays the same when someone else starts a re-run.
    people = users or (trigger.author, os.environ.get("GITHUB_ACTOR", ""))
    run = Run(run_id or ci_run(os.environ), trigger.branch, people, eligible, opt_out)
    enabled = [] if OPT_OUT_LABEL in trigger.labels else enabled_experiments(rollout, run)
    prefix = arc_label_prefix(enabled) if arc else label_prefix(enabled, warn, canary=canary)
    outputs = {"label-type": prefix}
    write_outputs(os.environ, outputs)
    click.echo(json.dumps(outputs))


def _read_rollout(settings: str, issue: str | None) -> Rollout:
    if issue is not None:
        return parse_rollout(first_comment(issue, os.environ, warn), issue, warn)
    if settings.startswith(("http://", "https://")):
        return parse_rollout(fetch(settings), printable(settings), warn)
    return parse_rollout(read_text(Path(settings), limit=MAX_BYTES), settings, warn)


def _trigger(labels: tuple[str, ...], pr_number: int | None, **given: str | None) -> Trigger:
    """Return what started the workflow. The options that were given override the event."""
    options: dict[str, Any] = {name: value for name, value in given.items() if value}
    trigger = replace(trigger_of(read_event(os.environ), os.environ), **options)
    trigger = with_pull_request(trigger, pr_number, os.environ, warn)
    return replace(trigger, labels=trigger.labels | set(labels))
