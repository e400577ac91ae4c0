"""Define ``gpushard disabled triage``, which proposes tests to disable or enable."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from pytest_gpushard import walltime
from pytest_gpushard.command import (
    Exit,
    F,
    echo_json,
    json_option,
    setting_options,
    settings_from,
    warn,
    working,
)
from pytest_gpushard.disabled.cli.sync import open_tracker, tracker_options
from pytest_gpushard.disabled.matcher import file_of
from pytest_gpushard.disabled.triage.changes import IssueTarget, ListTarget, Target
from pytest_gpushard.disabled.triage.evidence import Evidence, gather
from pytest_gpushard.disabled.triage.review import review
from pytest_gpushard.disabled.triage.rules import Proposals, Thresholds
from pytest_gpushard.history.pulling import open_full_history
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.text import one_line
from pytest_gpushard.timings import moved_files

_THRESHOLDS = {
    "jobs": ("N", "Disable a test that was flaky in this many jobs."),
    "lookback_hours": ("HOURS", "Count only the flaky jobs of this many recent hours."),
    "default_branches": ("NAME", "Require a flaky job on this branch; '' accepts any. Repeatable."),
    "passes": ("N", "Enable a test with this many passes and no failure."),
    "healthy_days": ("DAYS", "Count the passes and failures of this many recent days."),
    "quiet_days": ("DAYS", "Leave an entry alone for this long after it changed."),
    "max_share": ("FRACTION", "Refuse to disable more of a config's tests than this at once."),
    "floor": ("N", "Allow this many tests to be disabled at once, whatever --max-share says."),
}


def _threshold_options(command: F) -> F:
    for name, (metavar, text) in reversed(_THRESHOLDS.items()):
        default = getattr(Thresholds(), name)
        command = click.option(
            "--default-branch" if name == "default_branches" else f"--{name.replace('_', '-')}",
            name,
            metavar=metavar,
            default=default,
            multiple=isinstance(default, tuple),
            show_default=True,
            help=text,
        )(command)
    return command


@click.command()
@click.option("--apply", is_flag=True, help="Edit the list, or open and close the issues.")
@setting_options("disabled", "store", "dir")
@tracker_options
@click.option(
    "--aggregate-from",
    metavar="N",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    help="This many newly flaky tests in one file share an issue.",
)
@_threshold_options
@json_option
@click.pass_context
def triage(
    context: click.Context,
    /,
    apply: bool,
    repo: str | None,
    labels: tuple[str, ...],
    max_wait: int,
    as_json: bool,
    **flags: Any,
) -> None:
    """Propose which flaky tests to disable, and which healthy ones to enable again.

    It works on the issues of --repo, or else on the one local list that the disabled setting
    names. For each test near a decision, it says what the test still waits for. Exits 1 when it
    refuses to disable a large share of the suite.

    The table [tool.gpushard.triage] in pyproject.toml changes the defaults of the thresholds.

    \b
    Example:
        gpushard disabled triage --disabled disabled-tests.json --apply
    """
    limits = {name: flags.pop(name) for name in (*_THRESHOLDS, "aggregate_from")}
    if repo and flags["disabled"]:
        raise click.UsageError("Give either --repo or --disabled.")
    settings = settings_from(flags)
    limits |= _configured(context, settings)
    limits["default_branches"] = tuple(filter(None, limits["default_branches"]))
    aggregate_from = limits.pop("aggregate_from")
    thresholds = Thresholds(**limits)
    now = walltime.now()
    evidence = _evidence(settings, thresholds.since(now))
    applied = []
    with ExitStack() as stack:
        target: Target
        if repo:
            tracker = stack.enter_context(open_tracker(repo, labels, max_wait))
            target = IssueTarget(tracker, aggregate_from, warn)
        else:
            target = ListTarget(_local_list(settings), warn)
        state = target.state()
        moves = moved_files(settings, filter(None, map(file_of, state.entries)))
        result = review(evidence, replace(state, moves=moves), thresholds, now)
        proposals = result.proposals
        if not as_json:
            _show(proposals, apply)
        if apply:
            for line in target.apply(result):
                applied.append(line)
                if not as_json:
                    click.echo(one_line(line))
    if as_json:
        echo_json({**asdict(proposals), "applied": applied})
    if proposals.refusal:
        click.echo(f"gpushard: {one_line(proposals.refusal)} (See --max-share.)", err=True)
        context.exit(Exit.FAILED)


def _configured(context: click.Context, settings: Settings) -> dict[str, Any]:
    """Return the thresholds of the ``triage`` setting that no option overrides, by parameter."""
    parameters = {option.opts[0]: str(option.name) for option in context.command.params}
    given = {parameters[f"--{key}"]: value for key, value in settings.triage}
    return {
        name: value
        for name, value in given.items()
        if context.get_parameter_source(name) is ParameterSource.DEFAULT
    }


def _evidence(settings: Settings, since: float) -> Evidence:
    with (
        working("Reading the history"),
        open_full_history(settings, partial(moved_files, settings)) as history,
    ):
        return gather(history, since=since)


def _local_list(settings: Settings) -> Path:
    paths = [source for source in settings.disabled if isinstance(source, Path)]
    if len(paths) != 1:
        raise click.UsageError("Name one JSON list with --disabled, or a repository with --repo.")
    return paths[0]


def _show(proposals: Proposals, apply: bool) -> None:
    rows = [("disable", each.key, each.evidence) for each in proposals.disable]
    rows += [("enable", each.test, each.evidence) for each in proposals.enable]
    for verb, test, evidence in rows:
        click.echo(f"{verb} {one_line(test)}\n  {one_line(evidence)}")
    for each in proposals.waiting:
        click.echo(f"waiting {one_line(each.test)}\n  {one_line(each.evidence)}")
        click.echo(one_line(f"  To be {each.decision}d, it needs {' and '.join(each.waits_for)}."))
    if not rows:
        click.echo("Nothing to disable or enable.")
    elif not apply:
        click.echo("Nothing was changed. Give --apply to carry this out.")
