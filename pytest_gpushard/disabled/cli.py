"""Define the ``gpushard disabled`` commands."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from pytest_gpushard import gpu, walltime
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
from pytest_gpushard.disabled import formats, typos
from pytest_gpushard.disabled.changes import IssueDestination, ListDestination
from pytest_gpushard.disabled.entries import BadEntry, Entry, Target, file_of, folded, parse_target
from pytest_gpushard.disabled.formats import parse_list
from pytest_gpushard.disabled.issues import (
    DEFAULT_LABEL,
    Tracker,
    entries_from_issues,
    replace_list,
)
from pytest_gpushard.disabled.lists import (
    Platform,
    Reenabled,
    expiry_problems,
    has_expired,
    label_problems,
    load_entries,
    parse,
    read_list,
    reenabled_issues,
)
from pytest_gpushard.disabled.triage import Evidence, Proposals, Thresholds, gather, review
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.github import MAX_WAIT, GitHub
from pytest_gpushard.history.packing import open_full_history
from pytest_gpushard.settings import Settings
from pytest_gpushard.support import downloads
from pytest_gpushard.support.text import one_line, plural
from pytest_gpushard.timings import load_table, moved_files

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


@click.group()
def disabled() -> None:
    """Show, edit and check the lists of disabled tests.

    \b
    Example:
        gpushard disabled list --disabled=disabled-tests.json
    """


@disabled.command("list")
@click.option("--here", is_flag=True, help="Show only the entries in force on this machine.")
@setting_options("disabled", "config", "platform", "dir")
@json_option
def list_(here: bool, as_json: bool, **flags: Any) -> None:
    """Show each entry, and what it does on this machine.

    \b
    Example:
        gpushard disabled list --here --platform rocm
    """
    settings = _settings_with_lists(flags)
    platform = _platform(settings)
    reenabled = reenabled_issues(os.environ, warn)
    entries = load_entries(settings, warn)
    for problem in label_problems(entries, platform):
        warn(problem)
    rows = [(each, _status(each, platform, reenabled)) for each in entries]
    active = [(each, status) for each, status in rows if status == each.action]
    shown = active if here else rows
    labels = sorted(platform.labels)
    if as_json:
        tests = [
            {**formats.as_row(each), "status": status, "place": each.place}
            for each, status in shown
        ]
        echo_json({"labels": labels, "tests": tests})
        return
    for each, status in shown:
        facts = [",".join(each.platforms), f"until {each.expires}" if each.expires else ""]
        details = "  ".join(filter(None, [each.test, *facts, each.reason, each.issue]))
        click.echo(one_line(f"{status:<10}  {details}"))
    click.echo(f"{_count(len(rows))}, {len(active):,} in force here ({', '.join(labels)}).")


@disabled.command()
@click.argument("tests", metavar="TEST...", nargs=-1, required=True)
@click.option("--reason", metavar="TEXT", help="Why the test is disabled.")
@click.option("--issue", metavar="URL|N", help="The issue that tracks it.")
@click.option(
    "--platform",
    "labels",
    metavar="LABEL",
    multiple=True,
    help="Disable the test only on this platform. The default is everywhere.",
)
@click.option("--expires", metavar="YYYY-MM-DD", help="The last day on which the entry applies.")
@click.option(
    "--quarantine/--skip",
    default=None,
    help="Run the test as an allowed failure, or skip it (the default).",
)
@setting_options("disabled")
def add(
    tests: tuple[str, ...],
    reason: str | None,
    issue: str | None,
    labels: tuple[str, ...],
    expires: str | None,
    quarantine: bool | None,
    **flags: Any,
) -> None:
    """Disable tests, or update the entries that have the same test and platforms.

    \b
    Example:
        gpushard disabled add tests/test_dot.py::test_tf32 --platform sm80 --issue 412
    """
    settings = _settings_with_lists(flags)
    path = _editable_list(settings)
    action = None
    if quarantine is not None:
        action = "quarantine" if quarantine else "skip"
    options = {"reason": reason, "issue": issue, "expires": expires, "action": action}
    given = {key: value for key, value in options.items() if value is not None}
    platforms = [label for each in labels for label in each.split(",")]
    try:
        wanted = [
            formats.entry_from({"test": test, "platforms": platforms, **given}, str(path))
            for test in tests
        ]
    except BadEntry as error:
        raise GpushardError(f"cannot add the entry: {error}.") from None
    with formats.editing(path) as entries:
        lines = [f"{_put(each, list(given), entries)} {each.test}" for each in wanted]
    for problem in _problems(wanted, settings) + _unknown_tests(wanted, settings):
        warn(problem)
    for line in lines:
        click.echo(one_line(line))


@disabled.command()
@click.argument("tests", metavar="[TEST]...", nargs=-1)
@click.option("--expired", is_flag=True, help="Remove every entry whose date has passed.")
@setting_options("disabled")
def remove(tests: tuple[str, ...], expired: bool, **flags: Any) -> None:
    """Enable tests again, on every platform. Give each TEST as the list has it.

    \b
    Example:
        gpushard disabled remove tests/test_dot.py::test_tf32
    """
    if not tests and not expired:
        raise click.UsageError("Name a test, or give --expired.")
    path = _editable_list(_settings_with_lists(flags))
    targets = {_target(test): test for test in tests}
    with formats.editing(path) as entries:
        listed = {_target(each.test) for each in entries}
        for target, test in targets.items():
            if target not in listed:
                raise GpushardError(
                    f"{path} has no entry {test!r}, so nothing was removed. "
                    "Copy its name from `gpushard disabled list`."
                )
        removed = {
            each: None
            for each in entries
            if _target(each.test) in targets or (expired and has_expired(each, walltime.today()))
        }
        entries[:] = [each for each in entries if each not in removed]
    for each in removed:
        click.echo(one_line(f"Removed {each.test}"))
    if not removed:
        click.echo("No entry has expired.")


@disabled.command()
@setting_options("disabled", "config", "platform")
@json_option
def check(as_json: bool, **flags: Any) -> None:
    """Exit with 1 on bad, repeated or expired entries, unknown labels or missing files.

    A test that is in neither its file nor the timings gets a warning. A URL is always
    downloaded, and its cached copy is never used.

    \b
    Example:
        gpushard disabled check --disabled=disabled-tests.json
    """
    settings = _settings_with_lists(flags)
    entries: list[Entry] = []
    problems: list[str] = []
    for source in dict.fromkeys(settings.disabled):
        if isinstance(source, Path):
            parsed = read_list(source, settings, warn)
        else:
            parsed = parse(downloads.fetch(source), downloads.printable(source))
        entries += parsed.entries
        problems += parsed.problems
    problems += _problems(entries, settings)
    warnings = _unknown_tests(entries, settings)
    if as_json:
        echo_json({"entries": len(entries), "problems": problems, "warnings": warnings})
    else:
        for warning in warnings:
            warn(warning)
        for problem in problems:
            click.echo(one_line(problem))
        counts = [_count(len(entries)), plural(len(problems), "problem")]
        if warnings:
            counts.append(plural(len(warnings), "warning"))
        click.echo(f"{', '.join(counts)}.")
    if problems:
        click.get_current_context().exit(Exit.FAILED)


def _tracker_options(command: F) -> F:
    """Add the options whose values ``_open_tracker`` takes."""
    command = click.option(
        "--max-wait",
        metavar="SECONDS",
        type=click.IntRange(0, 86_400),
        default=int(MAX_WAIT),
        show_default=True,
        help="The longest total time to wait for GitHub's rate limits.",
    )(command)
    command = click.option(
        "--label",
        "labels",
        metavar="NAME",
        multiple=True,
        default=[DEFAULT_LABEL],
        show_default=True,
        help="A label that makes an issue count, whoever opened it. Repeatable.",
    )(command)
    return click.option(
        "--repo", metavar="OWNER/NAME", help="The repository whose issues disable tests."
    )(command)


@contextmanager
def _open_tracker(repo: str, labels: Sequence[str], max_wait: int) -> Iterator[Tracker]:
    """Yield a tracker for the repository's issues, and close its connections afterwards."""
    if not all(label.strip() and "," not in label for label in labels):
        raise click.UsageError("Give --label once for each label, with no comma in it.")
    with GitHub(os.environ, warn, max_wait=max_wait) as github:
        yield Tracker(github, repo, labels)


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


@disabled.command()
@_tracker_options
@click.option("--url", metavar="URL", help="A published list to mirror, in any supported format.")
@click.option("--output", metavar="FILE", type=Path, required=True, help="The list to replace.")
@click.option("--force", is_flag=True, help="Accept an empty list, or replace a broken FILE.")
@json_option
def sync(
    repo: str | None,
    labels: tuple[str, ...],
    max_wait: int,
    url: str | None,
    output: Path,
    force: bool,
    as_json: bool,
) -> None:
    """Build a list from open DISABLED issues, or mirror a published one.

    An issue counts if its author is an owner, member or collaborator, or if it carries the
    label. Uses GITHUB_TOKEN and GITHUB_API_URL. A failure leaves FILE unchanged.

    \b
    Example:
        gpushard disabled sync --repo acme/kernels --output disabled-tests.json
    """
    if repo and not url:
        with _open_tracker(repo, labels, max_wait) as tracker:
            entries = entries_from_issues(tracker, warn)
    elif url and not repo:
        entries = parse_list(downloads.fetch(url), downloads.printable(url), warn)
    else:
        raise click.UsageError("Give either --repo or --url.")
    changes = replace_list(output, entries, force=force)
    if as_json:
        echo_json(
            {
                "path": str(output),
                "entries": len(entries),
                "added": [_as_json(entry) for entry in changes.added],
                "removed": [_as_json(entry) for entry in changes.removed],
            }
        )
        return
    for sign, changed in (("-", changes.removed), ("+", changes.added)):
        for entry in changed:
            line = f"{sign} {entry.test}"
            if entry.platforms:
                line += f" on {', '.join(entry.platforms)}"
            if entry.issue:
                line += f" {entry.issue}"
            click.echo(one_line(line))
    click.echo(
        f"{output} holds {plural(len(entries), 'entry', 'entries')}: "
        f"{len(changes.added):,} added, {len(changes.removed):,} removed."
    )


@disabled.command()
@click.option("--apply", is_flag=True, help="Edit the list, or open and close the issues.")
@setting_options("disabled", "store", "dir")
@_tracker_options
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
    settings = settings_from(flags)
    # --repo overrides a list that only the project's settings name.
    if (repo and flags["disabled"]) or not (repo or settings.disabled):
        raise click.UsageError("Give either --repo or --disabled.")
    limits |= _configured(context, settings)
    limits["default_branches"] = tuple(filter(None, limits["default_branches"]))
    aggregate_from = limits.pop("aggregate_from")
    thresholds = Thresholds(**limits)
    now = walltime.now()
    evidence = _evidence(settings, thresholds.since(now))
    applied = []
    with ExitStack() as stack:
        target: IssueDestination | ListDestination
        if repo:
            tracker = stack.enter_context(_open_tracker(repo, labels, max_wait))
            target = IssueDestination(tracker, aggregate_from, warn)
        else:
            target = ListDestination(_editable_list(settings), warn)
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


def _as_json(entry: Entry) -> dict[str, object]:
    return {"test": entry.test, "issue": entry.issue, "platforms": entry.platforms}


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


def _show(proposals: Proposals, apply: bool) -> None:
    rows = [("disable", each.key, each.evidence, each.cause) for each in proposals.disable]
    rows += [("enable", each.test, each.evidence, "") for each in proposals.enable]
    for verb, test, evidence, cause in rows:
        click.echo(f"{verb} {one_line(test)}\n  {one_line(evidence)}")
        if cause:
            click.echo(one_line(f"  Cause: {cause}"))
    for victim in proposals.bisect:
        click.echo(f"bisect {one_line(victim.key)}\n  {one_line(victim.evidence)}")
        if victim.cause:
            advice = f"Cause: {victim.cause} Fix the polluter. This test stays enabled."
        else:
            advice = f"Likely polluted, so it stays enabled. Find the polluter: {victim.command}"
        click.echo(one_line(f"  {advice}"))
    for each in proposals.waiting:
        click.echo(f"waiting {one_line(each.test)}\n  {one_line(each.evidence)}")
        click.echo(one_line(f"  To be {each.decision}d, it needs {' and '.join(each.waits_for)}."))
    if not rows:
        click.echo("Nothing to disable or enable.")
    elif not apply:
        click.echo("Nothing was changed. Give --apply to carry this out.")


def _settings_with_lists(flags: dict[str, Any]) -> Settings:
    settings = settings_from(flags)
    if not settings.disabled:
        raise GpushardError(
            "no list is named. Give --disabled=PATH, or set `disabled` under [tool.gpushard]."
        )
    return settings


def _editable_list(settings: Settings) -> Path:
    paths = {source for source in settings.disabled if isinstance(source, Path)}
    if len(paths) != 1:
        raise GpushardError(
            f"the settings name {len(paths)} local lists. Choose one to edit with --disabled=PATH."
        )
    return paths.pop()


def _put(new: Entry, fields: list[str], entries: list[Entry]) -> str:
    """Add an entry, or copy ``fields`` to the entry that has the same test and platforms.

    Return "Added", "Updated" or "Kept".
    """
    target = _target(new.test)
    for index, old in enumerate(entries):
        if folded(old.platforms) == folded(new.platforms) and _target(old.test) == target:
            entries[index] = replace(old, **{name: getattr(new, name) for name in fields})
            return "Kept" if entries[index] == old else "Updated"
    entries.append(replace(new, added=walltime.today()))
    return "Added"


def _problems(entries: list[Entry], settings: Settings) -> list[str]:
    # Leave out this machine's GPUs and variables, so that every machine finds the same problems.
    platform = Platform.detect((), {}, settings.config, settings.platform, settings.configs)
    problems = label_problems(entries, platform)
    problems += expiry_problems(entries, walltime.today())
    seen: dict[Entry, Entry] = {}
    moves = moved_files(settings, filter(None, map(file_of, entries)))
    for entry in entries:
        first = seen.setdefault(entry, entry)
        if first is not entry:
            problems.append(f"{entry.place}: it repeats {first.place}. Remove one of them.")
        elif (file := file_of(entry)) and not os.path.exists(settings.root / file):
            nearest = moves.get(file) or typos.nearest_path(settings.root, file)
            fix = f"Did you mean {nearest!r}?" if nearest else "Correct or remove the entry."
            problems.append(f"{entry.place}: {file} is not in {settings.root}. {fix}")
    return problems


def _unknown_tests(entries: list[Entry], settings: Settings) -> list[str]:
    try:
        # The loader's warnings are about planning, which these commands do not do.
        timings = load_table(settings, lambda message: None).table.files
    except GpushardError as error:
        warn(f"{error} Test names are checked without the timings.")
        timings = {}
    return typos.unknown_tests(entries, settings.root, timings)


def _platform(settings: Settings) -> Platform:
    devices = gpu.visible_devices(os.environ)
    return Platform.detect(
        devices, os.environ, settings.config, settings.platform, settings.configs
    )


def _status(entry: Entry, platform: Platform, reenabled: Reenabled) -> str:
    """Return the entry's action if it applies here, or else a word for why it does not."""
    if has_expired(entry, walltime.today()):
        return "expired"
    if not platform.holds(entry):
        return "elsewhere"
    if reenabled.covers(entry):
        return "reenabled"
    return entry.action


def _target(test: str) -> Target:
    try:
        return parse_target(test.strip())
    except BadEntry as error:
        raise GpushardError(f"{error}.") from None


def _count(entries: int) -> str:
    return plural(entries, "entry", "entries")
