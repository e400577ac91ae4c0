"""Define the ``gpushard`` command, which loads each subcommand on demand."""

import importlib
import inspect
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from itertools import islice
from typing import Any, TypeVar

import click

from pytest_gpushard import __version__
from pytest_gpushard.command import Exit
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.settings.kinds import SWITCH_ENDINGS

C = TypeVar("C", bound=click.Command)

_COMMANDS = {
    "plan": "sharding.cli",
    "merge": "merge.cli",
    "timings": "timings.cli",
    "flaky": "flaky.cli",
    "bisect": "bisect.cli",
    "disabled": "disabled.cli",
    "clocks": "clocks.cli",
    "matrix": "matrix.cli",
    "kernels": "kernels.cli",
    "doctor": "doctor",
}
"""The module that defines each command, in the order of ``--help``."""


class _WithSwitches(click.Command):
    """Lets ``=true`` or ``=false`` follow each switch, as in pytest. The last one given wins."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {flag: o for o in self.params if isinstance(o, click.Option) for flag in o.opts}
        switches: dict[str, bool] = {}
        plain: list[str] = []
        words = iter(args)
        for word in words:
            flag, equals, value = word.partition("=")
            option = options.get(flag)
            if option and option.name and option.is_flag and equals + value in SWITCH_ENDINGS:
                switches[option.name] = SWITCH_ENDINGS[equals + value]
            elif word == "--":
                plain += [word, *words]
            elif option and not equals:
                plain += [word, *islice(words, 1)]  # Its value may look like a switch.
            else:
                plain.append(word)
        rest = super().parse_args(ctx, plain)
        ctx.params.update(switches)
        return rest


class _Commands(click.Group):
    """Imports a command only when it is asked for, and shows our errors as messages."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with _ignoring_closed_pipes():
            return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"pytest_gpushard.{_COMMANDS[cmd_name]}"), cmd_name
        )
        return _in_our_style(command)

    def invoke(self, ctx: click.Context) -> Any:
        if os.environ.get("NO_COLOR"):
            ctx.color = False
        try:
            return super().invoke(ctx)
        except GpushardError as error:
            click.echo(f"gpushard: {error}", err=True)
            ctx.exit(Exit.USAGE)


def _in_our_style(command: C) -> C:
    """Give a command and its subcommands our switches, and move their examples to the end."""
    if type(command) is click.Command:
        command.__class__ = _WithSwitches  # type: ignore[assignment]
    description, marker, example = inspect.cleandoc(command.help or "").partition("\b\nExample")
    if marker:
        command.help, command.epilog = description.strip(), marker + example
    for each in getattr(command, "commands", {}).values():
        _in_our_style(each)
    return command


class _Output(io.FileIO):
    """Drops what it is given once nobody reads it, as in ``gpushard merge | head``.

    Otherwise the next line printed would end the command, without its files and with exit code 1.
    """

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


@contextmanager
def _ignoring_closed_pipes() -> Iterator[None]:
    """Replace stdout and stderr with streams that drop their text if their pipe is closed."""
    with ExitStack() as stack:
        for redirect, current, stream in (
            (redirect_stdout, sys.stdout, sys.__stdout__),
            (redirect_stderr, sys.stderr, sys.__stderr__),
        ):
            # A program that calls the command may have put a stream of its own there.
            if stream is None or stream is not current:
                continue
            stream.flush()
            tolerant = io.TextIOWrapper(
                io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False)),
                stream.encoding,
                stream.errors,
                line_buffering=True,
            )
            stack.callback(tolerant.flush)
            stack.enter_context(redirect(tolerant))
        yield


@_in_our_style
@click.group("gpushard", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpushard")
def main() -> None:
    """Plan shards, verify their receipts, and keep what they measured.

    Exits 0 when all is well, 1 when tests failed or things differ, 2 on bad usage or input,
    and 3 when shards are incomplete or inconsistent.

    To turn a switch off, write it as in --fail-on-flaky=false.

    \b
    Example:
        gpushard merge --update-timings
    """
