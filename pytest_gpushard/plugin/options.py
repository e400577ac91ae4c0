"""Declare our command-line flags, and rewrite the short forms before pytest parses them.

``--shard`` and ``--num-shards`` are not declared, because other plugins own ``--num-shards`` and a
second declaration would break every run. They are rewritten to ``--gpushard-shard``.
"""

from argparse import SUPPRESS
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_gpushard.compat.pytest import has_option, read_setup
from pytest_gpushard.settings import Settings

_SHARD, _NUM_SHARDS = "--shard", "--num-shards"
_MAX_FILE_DEPTH = 10


def add_options(parser: pytest.Parser) -> None:
    """Declare ``--gpushard``, and a flag for each setting."""
    group = parser.getgroup("gpushard", "sharding and GPU testing (gpushard)")
    group.addoption(
        "--gpushard",
        action="store_true",
        # Stated, so that pytest 8 too has it among the options before they are parsed.
        default=False,
        help="Turn the plugin on without sharding. Each setting below also does, and can be "
        "given as GPUSHARD_NAME or under [tool.gpushard] in pyproject.toml. To turn a switch off, "
        "write it as in --gpushard-resume=false.",
    )
    for setting in Settings.declared().values():
        for flag, shape in setting.arguments():
            text = setting.help.replace("%", "%%") if flag == setting.flag else SUPPRESS
            group.addoption(flag, dest=setting.dest, default=None, help=text, **shape)


@contextmanager
def reading_arguments(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Iterator[None]:
    """Rewrite ``--shard`` while the first conftests load, and undo that if one declares it."""
    typed = list(args)
    rest, short = _take_short_forms(with_files_read(typed))
    if _SHARD in short and not has_option(parser, _SHARD):
        rest.insert(end_of_options(rest), f"--gpushard-shard={_joined(short)}")
        args[:] = rest
        # Until now pytest took "1/2" for a path, which would hide the testpaths' conftests.
        known = parser.parse_known_args(args)
        config.known_args_namespace.file_or_dir = known.file_or_dir
        config.known_args_namespace.gpushard_shard = known.gpushard_shard
    yield
    if _SHARD in short and has_option(parser, _SHARD):
        args[:] = typed
    elif short.keys() == {_NUM_SHARDS} and not has_option(parser, _NUM_SHARDS):
        raise pytest.UsageError("gpushard: --num-shards needs --shard I, this job's number.")
    elif len(short) == 2 and not _joined(short).endswith(f"/{short[_NUM_SHARDS]}"):
        raise pytest.UsageError(
            f"gpushard: --shard {short[_SHARD]} and --num-shards {short[_NUM_SHARDS]} both give "
            "the number of shards. Leave --num-shards out."
        )
    _check_rootdir(config, typed)


def _joined(short: dict[str, str]) -> str:
    shard = short[_SHARD]
    is_whole = _NUM_SHARDS not in short or "/" in shard or shard == "auto"
    return shard if is_whole else f"{shard}/{short[_NUM_SHARDS]}"


def end_of_options(args: Sequence[str]) -> int:
    """Return the index of ``--``, or else the length of the arguments."""
    return args.index("--") if "--" in args else len(args)


def with_files_read(args: Sequence[str], depth: int = 0) -> list[str]:
    """Put the lines of each ``@file`` in its place. pytest reports one that cannot be read."""
    words = []
    for word in args:
        lines = [word]
        if word.startswith("@") and depth < _MAX_FILE_DEPTH:
            with suppress(OSError, ValueError):
                lines = with_files_read(Path(word[1:]).read_text().splitlines(), depth + 1)
        words += lines
    return words


def _take_short_forms(args: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the other arguments, and the last value of each short form."""
    end = end_of_options(args)
    rest, short = [], {}
    words = iter(args[:end])
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in (_SHARD, _NUM_SHARDS):
            short[flag] = value if equals else next(words, "")
        else:
            rest.append(word)
    return [*rest, *args[end:]], short


def _check_rootdir(config: pytest.Config, args: Sequence[str]) -> None:
    """Refuse to run if pytest took the value of one of our flags for a path.

    pytest picks its rootdir before it knows our flags, and a moved rootdir changes every id.
    """
    flags = {each.flag for each in Settings.declared().values() if not each.is_switch}
    for flag, value in pairwise(args):
        if flag in flags and _exists(config, value):
            known, cwd = config.known_args_namespace, config.invocation_params.dir
            intended, _, _ = read_setup(
                cwd, known.file_or_dir, known.inifilename, known.rootdir, known.override_ini
            )
            if intended != config.rootpath:
                raise pytest.UsageError(
                    f"gpushard: pytest took {value} for a test path and moved its rootdir from "
                    f"{intended} to {config.rootpath}, which changes every test id. "
                    f"Write {flag}={value}, with the equals sign."
                )


def _exists(config: pytest.Config, value: str) -> bool:
    try:
        return (config.invocation_params.dir / value.partition("::")[0]).exists()
    except OSError:
        return False
