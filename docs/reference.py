"""Write reference.md from the declarations in the code: ``python docs/reference.py``."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from pytest_gpushard import cli, plugin
from pytest_gpushard.benchmarks.plugin import GpuBenchmark
from pytest_gpushard.plugin import hooks
from pytest_gpushard.settings import Settings

PAGE = Path(__file__).with_suffix(".md")

_INTRODUCTION = """\
<!-- Generated. Edit the code, then run: python docs/reference.py -->

# Reference

[Settings](#settings) · [Markers](#markers) · [Fixtures](#fixtures) · [Hooks](#hooks) ·
[Commands](#commands)

## Settings

Start with [the eight settings that most teams need](settings.md). The setting `keep-cache` is the
flag `--gpushard-keep-cache`, the variable `GPUSHARD_KEEP_CACHE` and the key `keep-cache` under
`[tool.gpushard]`, and the others follow the same pattern. A value that ends in `...` is a list."""

_COMMANDS = """\
## Commands

A command's **Settings** line names the [settings](#settings) that it also takes as options. There,
`--store` is short for `--gpushard-store`, and so on."""

_VALUE_NAMES = {"integer range": "N", "float range": "NUMBER"}


def render() -> str:
    blocks = [_INTRODUCTION, _settings(), "## Markers", _markers(), "## Fixtures", *_fixtures()]
    blocks += ["## Hooks", *_hooks(), _COMMANDS]
    for path, command in commands():
        blocks += _command(path, command)
    return "\n\n".join(filter(None, blocks)) + "\n"


def commands(
    command: click.Command = cli.main, path: str = "gpushard"
) -> Iterator[tuple[str, click.Command]]:
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            if each := command.get_command(context, name):
                yield from commands(each, f"{path} {name}")


def _settings() -> str:
    rows = [
        (
            _code(name),
            _code("true|false" if each.is_switch else each.metavar + "..." * each.repeatable),
            _code("false" if each.is_switch else _default(each.default)),
            _prose(each.help),
        )
        for name, each in Settings.declared().items()
    ]
    return _table(("Setting", "Value", "Default", "Meaning"), rows)


def _markers() -> str:
    pairs = (line.removesuffix(" (gpushard).").split(": ", 1) for line in plugin._MARKERS)
    rows = [(_code(name), f"{text[0].upper()}{text[1:]}.") for name, text in pairs]
    return _table(("Marker", "Meaning"), rows)


def _fixtures() -> list[str]:
    rows = [(_code(name), _docstring(getattr(plugin, name))) for name in plugin.__all__]
    call = GpuBenchmark.__call__
    return [_table(("Fixture", "Meaning"), rows), *_function("gpu_benchmark", call)]


def _hooks() -> Iterator[str]:
    for name, hook in vars(hooks).items():
        if name.startswith("pytest_gpushard_"):
            yield from _function(name, hook)


def _function(name: str, function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters
    bare = [each.replace(annotation=each.empty) for n, each in parameters.items() if n != "self"]
    return [f"### `{name}{inspect.Signature(bare)}`", _docstring(function)]


def _command(path: str, command: click.Command) -> list[str]:
    arguments = [_argument(each) for each in command.params if isinstance(each, click.Argument)]
    options = [each for each in command.params if isinstance(each, click.Option)]
    # The table of settings has explained these already.
    settings = [each for each in options if each.opts[-1].startswith("--gpushard-")]
    own = [_option(each) for each in options if each not in settings]
    names = ", ".join(_code(each.opts[0]) for each in settings)
    examples = inspect.cleandoc((command.epilog or "").partition(":\n")[2])
    return [
        f"### `{path}`",
        f"Arguments: {_code(' '.join(arguments))}" if arguments else "",
        _prose(command.help or ""),
        _table(("Option", "Default", "Meaning"), own) if own else "",
        f"**Settings:** {names}" if names else "",
        f"```sh\n{examples}\n```",
    ]


def _argument(argument: click.Argument) -> str:
    name = (argument.name or "").upper()
    name = name if argument.required else f"[{name}]"
    return argument.metavar or name + "..." * (argument.nargs == -1)


def _option(option: click.Option) -> tuple[str, str, str]:
    flags = ", ".join([*option.opts, *option.secondary_opts])
    value = option.metavar or _VALUE_NAMES.get(option.type.name, option.type.name.upper())
    return (
        _code(flags if option.is_flag else f"{flags} {value}{'...' * option.multiple}"),
        "required" if option.required else _code(_default(option.default)),
        _prose(option.help or ""),
    )


def _default(value: object) -> str:
    """Versions of click differ in how they say that there is none."""
    if isinstance(value, list | tuple):
        return ", ".join(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    return value if isinstance(value, str) else f"{value:g}"


def _docstring(subject: object) -> str:
    return _prose(inspect.getdoc(subject) or "")


def _prose(text: str) -> str:
    """As Markdown, with bare flags set as code."""
    pieces = text.replace("``", "`").split("`")
    # Every second piece is code already.
    pieces[::2] = [re.sub(r"(?<![\w-])--[a-z][a-z=-]*", r"`\g<0>`", each) for each in pieces[::2]]
    return "`".join(pieces)


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
