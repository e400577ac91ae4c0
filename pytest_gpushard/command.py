"""Provide what all commands share: settings, warnings, JSON output, exit codes and progress."""

import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import click

from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.loader import load_settings
from pytest_gpushard.settings.project import find_project
from pytest_gpushard.support.text import one_line

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_CLEAR_LINE = "\r\x1b[K"
_LINE_UP = "\x1b[A"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


class Exit(IntEnum):
    """Lists the exit codes of the ``gpushard`` command."""

    OK = 0
    FAILED = 1
    USAGE = 2
    INCOMPLETE = 3


def setting_options(*names: str) -> Callable[[F], F]:
    """Give a command ``--NAME`` and ``--gpushard-NAME`` for these settings.

    The command takes them as ``**flags`` and hands them to ``settings_from``.
    """

    def decorate(command: F) -> F:
        for name in reversed(names):
            setting = Settings.declared()[name]
            command = click.option(
                f"--{name}",
                setting.flag,
                name.replace("-", "_"),
                metavar=setting.metavar,
                help=setting.help,
                multiple=setting.repeatable,
                is_flag=setting.is_switch,
                default=None,
            )(command)
        return command

    return decorate


def settings_from(
    flags: dict[str, Any], paths: Sequence[str] = (), root: Path | None = None
) -> Settings:
    """Return the settings that pytest would read here, with the command's flags on top.

    ``paths`` are pytest's path arguments, which can move its rootdir. ``root`` replaces that.
    """
    given = {
        name.replace("_", "-"): value for name, value in flags.items() if value not in (None, ())
    }
    project = find_project(Path.cwd(), [str(root)] if root else paths)
    values = project.flags | given
    settings = load_settings(
        root or project.root, Path.cwd(), values, os.environ, is_shard="shard" in flags
    )
    if not settings.state_dir.exists():
        click.get_current_context().call_on_close(settings.hide_state_dir)
    return settings


def warn(message: str) -> None:
    """Print a warning to stderr, on a line of its own."""
    if sys.stderr.isatty():
        # A progress bar may be on this line. Its next step draws it again, below the warning.
        click.echo(_CLEAR_LINE, nl=False, err=True, color=True)
    click.echo(f"gpushard: warning: {one_line(message)}", err=True)


def echo_json(data: object) -> None:
    """Print ``data`` to stdout as indented JSON."""
    click.echo(json.dumps(data, indent=2))


def counting(things: Collection[T], label: str) -> Iterator[T]:
    """Yield ``things``, and show on a terminal how many of them are done."""
    with _progress_bar(things, label=label, show_pos=True) as bar:
        yield from bar


@contextmanager
def working(label: str) -> Iterator[None]:
    """Show ``label`` on a terminal during a step whose progress cannot be counted."""
    with _progress_bar((), label=label, bar_template="%(label)s ..."):
        yield


@contextmanager
def _progress_bar(things: Collection[T], **options: Any) -> Iterator[Iterable[T]]:
    """Wrap ``things`` in a progress bar if stderr is a terminal, and erase the bar afterwards."""
    if not sys.stderr.isatty():
        # click would still print the label, which does not belong in a log.
        yield things
        return
    try:
        with click.progressbar(things, file=sys.stderr, **options) as bar:
            yield bar
    finally:
        # click leaves the finished bar on the line above the cursor.
        click.echo(_LINE_UP + _CLEAR_LINE, nl=False, err=True, color=True)
