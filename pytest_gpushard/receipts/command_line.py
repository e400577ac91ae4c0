"""Describe a run's command line for its receipt, without its secrets.

A merge lets one receipt replace another only if both came from the same command.
"""

import argparse
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_gpushard.compat.pytest import declared_options
from pytest_gpushard.support.secrets import masked_words

_OUTPUT_GROUPS = {"terminal reporting", "logging"}
_OUTPUT_OPTIONS = {"basetemp", "capture", "debug", "setupshow", "cov_report"}
_OUTPUT_OPTIONS |= {"gpushard_dir", "gpushard_cache_dir"}
"""These change only what is written, and where."""
_RESUME = "gpushard_resume"
"""A resumed run goes on with the same command."""

_SCHEDULING_GROUPS = {"gpushard", "xdist", "rerunfailures", "cov", "timeout"}
_SCHEDULING_OPTIONS = {
    *("keyword", "markexpr", "ignore", "ignore_glob", "deselect", "pyargs", "rootdir", "maxfail"),
    *("lf", "failedfirst", "newfirst", "last_failed_no_failures", "cacheclear", "usepdb", "trace"),
    *("stepwise", "stepwise_skip", "stepwise_reset", "continue_on_collection_errors"),
    *("splits", "group", "shard_id", "num_shards"),
}
"""These choose and schedule tests, but do not change what a test does."""

_OUR_TEST_OPTIONS = {"gpushard_env", "gpushard_problems"}

_REPORTS = {
    "xmlpath": "--junitxml",
    "htmlpath": "--html",
    "report_log": "--report-log",
    "json_report": "--json-report-file",
    "log_file": "--log-file",
}
"""By option, the flag that names the file of a report."""

Option = tuple[str, ...]


class Options(NamedTuple):
    """Holds a command's options, each as its words, with the flag in its longest form."""

    of_tests: tuple[Option, ...]
    """The options that may change what a test does, such as a project's own ``--device=cuda``."""
    of_both: tuple[Option, ...]
    """The same, plus those that choose and schedule tests. Store only a digest: it is unmasked."""
    of_verdicts: tuple[Option, ...]
    """The options that may change a verdict, apart from our settings. They too are unmasked."""


def command_words(config: pytest.Config) -> list[str]:
    """Return pytest's arguments, after those in ``PYTEST_ADDOPTS``."""
    added = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    return [*added, *map(str, config.invocation_params.args)]


def with_options(arguments: Sequence[str], options: Sequence[str]) -> list[str]:
    """Return pytest's arguments with further options, which come last so that they win."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *options, *arguments[end:]]


def own_outputs(config: pytest.Config, folder: Path) -> list[str]:
    """Return the options that keep a replay from overwriting this run's reports and caches."""
    own = [f"--basetemp={folder / 'tmp'}", f"-olog_file={folder / 'log_file'}"]
    own += (f"{flag}={folder / x}" for x, flag in _REPORTS.items() if config.getoption(x, None))
    plugins = {"pytest_cov": "--no-cov", "cacheprovider": f"-ocache_dir={folder / 'cache'}"}
    return own + [flag for name, flag in plugins.items() if config.pluginmanager.has_plugin(name)]


def sort_options(config: pytest.Config, words: Sequence[str]) -> Options:
    """Sort the options in ``words`` by what they affect, and drop those that affect only output."""
    of_tests: list[Option] = []
    of_both: list[Option] = []
    of_verdicts: list[Option] = []

    class RecordOption(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, values: Any, *_: Any) -> None:
            group, name = self.metavar or "", self.dest
            if group in _OUTPUT_GROUPS or name in _OUTPUT_OPTIONS or name == _RESUME:
                return
            only_schedules = group in _SCHEDULING_GROUPS or name in _SCHEDULING_OPTIONS
            of_both.append(tuple(_spell(self.option_strings, values)))
            if not only_schedules or name in _OUR_TEST_OPTIONS:
                of_tests.append(masked_words(of_both[-1], os.environ))
            # A re-run often has another random seed.
            if (not only_schedules or group == "timeout") and name != "randomly_seed":
                of_verdicts.append(of_both[-1])

    # A copy of pytest's parser knows which words belong to which option.
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, fromfile_prefix_chars="@"
    )
    typed = " ".join(words)
    for group, action in declared_options(config):
        flags, nargs = action.option_strings, action.nargs
        # Copying every option is slow. An @file may hold any, and -xq holds two.
        if "@" not in typed and not any(flag.lstrip("-") in typed for flag in flags):
            continue
        with suppress(argparse.ArgumentError):
            copy = parser.add_argument(*flags, action=RecordOption, nargs=nargs, dest=action.dest)
            copy.metavar = group  # This carries the option's group to RecordOption.
    with suppress(argparse.ArgumentError):
        parser.parse_known_args(words)
    return Options(tuple(of_tests), tuple(of_both), tuple(of_verdicts))


def _spell(flags: Sequence[str], values: str | list[str] | None) -> list[str]:
    """Return an option's words in one form, however the user typed it."""
    flag = max(flags, key=len)
    if isinstance(values, str):
        return [f"{flag}={values}"] if flag.startswith("--") else [flag, values]
    return [flag, *(values or ())]
