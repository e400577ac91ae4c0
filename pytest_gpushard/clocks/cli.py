"""Define ``gpushard clocks``, which lists and undoes the clock locks on this machine."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from pytest_gpushard.clocks.folder import lock_folder
from pytest_gpushard.clocks.lock import Finding, find_records, restore_leftovers, signals_deferred
from pytest_gpushard.command import Exit, echo_json, json_option, setting_options, settings_from
from pytest_gpushard.support.text import one_line


@click.group()
def clocks() -> None:
    """See and undo the GPU clock locks that runs have taken on this machine.

    \b
    Example:
        gpushard clocks status
    """


@clocks.command()
@setting_options("lock-dir", "config")
@json_option
def status(as_json: bool, **flags: Any) -> None:
    """List the clock locks that are recorded on this machine, and change nothing.

    Exits 1 if a dead run has left a GPU locked, or a record cannot be read.

    \b
    Example:
        gpushard clocks status --json
    """
    _report(find_records(lock_folder(settings_from(flags), os.environ)), as_json)


@clocks.command()
@setting_options("lock-dir", "config")
@json_option
def reset(as_json: bool, **flags: Any) -> None:
    """Restore the GPUs that dead runs have left locked.

    It does not touch a lock whose run is still going, or a lock that gpushard did not record, so
    it is safe in a CI step that always runs. Exits 1 if a GPU could not be restored.

    \b
    Example:
        gpushard clocks reset
    """
    with signals_deferred():
        findings = restore_leftovers(lock_folder(settings_from(flags), os.environ), os.environ)
    _report(findings, as_json)


def _report(findings: Sequence[Finding], as_json: bool) -> None:
    if as_json:
        echo_json({"locks": [asdict(finding) for finding in findings]})
    elif not findings:
        click.echo("gpushard: no clock lock is recorded on this machine.")
    else:
        for finding in findings:
            click.echo(one_line(f"gpushard: {finding}"))
    if any(finding.state in ("left", "failed", "unreadable") for finding in findings):
        raise click.exceptions.Exit(Exit.FAILED)
