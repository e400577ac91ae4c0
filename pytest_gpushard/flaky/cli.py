"""Define ``gpushard flaky``, which ranks the flaky tests, or shows one test's recent results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

from pytest_gpushard.command import echo_json, json_option, setting_options, settings_from, working
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.ranking import (
    FlakyTest,
    find_test,
    rank_flaky,
    recent_results,
    results_data,
    results_lines,
)
from pytest_gpushard.history import History
from pytest_gpushard.history.packing import open_full_history
from pytest_gpushard.model import Explanation
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.commands import bisect_command
from pytest_gpushard.support.text import one_line, plural
from pytest_gpushard.timings import moved_files


@click.command()
@click.argument("test", required=False)
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="How many tests, or results of TEST, to list for each config.",
)
@setting_options("config", "store", "dir")
@json_option
def flaky(test: str | None, top: int, as_json: bool, **flags: Any) -> None:
    """Rank the flaky tests in the history by how often they fail.

    With TEST, show that test's recent results. TEST is a node id, or its end.
    Every config is listed, unless --config names one.

    \b
    Example:
        gpushard flaky --config h100 --top 5
        gpushard flaky tests/test_dot.py::test_dot
    """
    settings, config = settings_from(flags), flags["config"]
    if test is not None:
        _show_test(test, settings, config, top, as_json=as_json)
        return
    path = settings.history_path
    with _history(settings) as history:
        ranking = rank_flaky(history, config)
    if config is not None and not ranking:
        raise GpushardError(
            f"{path} has no runs of the config {config!r}. Leave out --config to see those it has."
        )
    if as_json:
        echo_json({"configs": {name: _data(tests, top) for name, tests in ranking.items()}})
        return
    sections = ("\n".join(_lines(name, tests, top)) for name, tests in ranking.items())
    click.echo("\n\n".join(sections) or "The history has no runs that could show a flake.")


def _show_test(
    test: str, settings: Settings, config: str | None, top: int, *, as_json: bool
) -> None:
    with _history(settings) as history:
        key = find_test(test, history.keys_by_id().values(), settings.root)
        results = recent_results(history, config, [key])[key]
        explanation = history.explanations().get(key)
    if config is not None and not results:
        raise GpushardError(
            f"{key} has not passed or failed on the config {config!r}. "
            "Leave out --config to see the others."
        )
    if as_json:
        echo_json(results_data(key, results, top) | _cause_data(explanation))
    else:
        name, *tables = results_lines(key, results, top)
        click.echo("\n".join([name, *_cause_lines(explanation, ""), *tables]))


def _cause_lines(explanation: Explanation | None, indent: str) -> Iterator[str]:
    if explanation:
        yield one_line(f"{indent}cause: {explanation.describe()}")


def _cause_data(explanation: Explanation | None) -> dict[str, object]:
    return explanation._asdict() if explanation else {"cause": None, "evidence": []}


def _lines(config: str, tests: Sequence[FlakyTest], top: int) -> Iterator[str]:
    if not tests:
        yield f"{one_line(config)}: no flaky tests"
        return
    lost = f"{_minutes_lost(tests):,.1f} minutes lost"
    yield click.style(f"{one_line(config)}: {plural(len(tests), 'flaky test')}, {lost}", bold=True)
    yield f"{'rate':>8} {'95% interval':>16} {'failed':>13} {'minutes':>8}  test"
    for test in tests[:top]:
        interval = "{:.1%} to {:.1%}".format(*test.interval)
        failed = f"{test.failures:,} of {test.attempts:,}"
        yield (
            f"{test.rate:>8.1%} {interval:>16} {failed:>13} "
            f"{_minutes_lost([test]):>8.1f}  {one_line(test.key)}"
        )
        yield from _cause_lines(test.explanation, " " * 11)
        if test.likely_polluted and not test.explanation:
            yield one_line(f"{'':>11}likely polluted: {bisect_command(test.key)}")
    if len(tests) > top:
        yield f"  and {len(tests) - top:,} more; raise --top to see them"


def _data(tests: Sequence[FlakyTest], top: int) -> dict[str, object]:
    return {
        "flaky": len(tests),
        "minutes_lost": round(_minutes_lost(tests), 4),
        "tests": [
            {
                "key": test.key,
                "rate": round(test.rate, 6),
                "interval": [round(end, 6) for end in test.interval],
                "failures": test.failures,
                "attempts": test.attempts,
                "jobs": test.jobs,
                "minutes_lost": round(_minutes_lost([test]), 4),
                "last_seen": test.last_seen,
                "message": test.message,
                "likely_polluted": test.likely_polluted,
                "bisect": bisect_command(test.key) if test.likely_polluted else None,
                **_cause_data(test.explanation),
            }
            for test in tests[:top]
        ],
    }


def _minutes_lost(tests: Sequence[FlakyTest]) -> float:
    return sum(test.seconds_lost for test in tests) / 60


@contextmanager
def _history(settings: Settings) -> Iterator[History]:
    find_moves = partial(moved_files, settings)
    with working("Reading the history"), open_full_history(settings, find_moves) as history:
        yield history
