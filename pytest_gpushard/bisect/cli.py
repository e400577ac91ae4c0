"""Define ``gpushard bisect``, which finds out why a test failed in a run."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pytest_gpushard.bisect.diagnosis import UNFINISHED, Diagnosis, Investigation
from pytest_gpushard.bisect.failure import find_failure
from pytest_gpushard.bisect.plugin import FILE
from pytest_gpushard.bisect.search import Steps
from pytest_gpushard.bisect.trials import trials_for
from pytest_gpushard.command import (
    Exit,
    echo_json,
    json_option,
    setting_options,
    settings_from,
    warn,
)
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.ranking import wilson_interval
from pytest_gpushard.history import record_explanation
from pytest_gpushard.keys import split_key
from pytest_gpushard.model import Explanation, Receipt
from pytest_gpushard.receipts import find_receipts, read_receipt
from pytest_gpushard.receipts.format import NotAReceiptError
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.chance import Tally
from pytest_gpushard.support.paths import key_from_argument
from pytest_gpushard.support.signals import interrupted_by_sigterm
from pytest_gpushard.support.text import listing, one_line, plural


@click.command()
@click.argument("test")
@click.argument("receipts", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "-n", "width", type=click.IntRange(1, 64), default=1, metavar="N", help="Run N trials at once."
)
@setting_options("time-budget", "preload", "dir")
@json_option
def bisect(test: str, receipts: tuple[Path, ...], width: int, as_json: bool, **flags: Any) -> None:
    """Find out why TEST failed: through earlier tests, by itself, or by which kind of chance.

    RECEIPTS are receipts, or folders to search for them. The default is .gpushard/runs. Exits 0
    with a verdict, and 3 if the time budget or an interrupt ends the search first.

    \b
    Example:
        gpushard bisect tests/test_dot.py::test_dot receipts/ -n 4
    """
    settings = settings_from(flags)
    if not receipts and settings.runs_dir.exists():
        receipts = (settings.runs_dir,)
    failure = find_failure(list(_read(receipts)), key_from_argument(test, settings.root))
    settings = settings_from(
        flags | {"config": failure.receipt.header.group.config, "store": "off"}
    )
    _say(
        f"{failure.attempt.key} failed after {_describe(failure.steps)}: {failure.attempt.message}"
    )
    with interrupted_by_sigterm(), trials_for(failure, settings, _Warner()) as trials:
        found = Investigation(failure, settings, trials, width, _Progress()).diagnose()
    if found.polluters:
        steps = " and ".join(map(_step, found.polluters))
        _remember(found.test, Explanation("polluted", (f"It fails after {steps}.",)), settings)
    elif found.cause:
        _remember(found.test, Explanation(found.cause, tuple(found.evidence)), settings)
    if as_json:
        echo_json(asdict(found) | {"rate": found.alone.rate})
    else:
        for line in _lines(found):
            click.echo(one_line(line))
    raise SystemExit(Exit.INCOMPLETE if found.verdict == UNFINISHED else Exit.OK)


def _remember(test: str, explanation: Explanation, settings: Settings) -> None:
    """Keep the cause for triage. A history that cannot be used must not cost the verdict."""
    try:
        record_explanation(settings.history_path, test, explanation)
    except GpushardError as error:
        warn(f"the cause was not recorded: {error}")


def _read(paths: Sequence[Path]) -> Iterator[Receipt]:
    for path in find_receipts(paths):
        # A file that the user named must be a receipt; one found in a folder need not.
        with suppress(*() if path in paths else (NotAReceiptError,)):
            yield read_receipt(path, lambda message: None)  # A run that died leaves it cut off.


def _say(line: str) -> None:
    click.echo(one_line(line), err=True)


class _Warner(set[str]):
    """Shows each warning once."""

    def __call__(self, message: str) -> None:
        if message not in self:
            self.add(message)
            warn(message)


class _Progress:
    """Says what is being tried, whenever that changes."""

    def __init__(self) -> None:
        self._last, self._trials = "", 0

    def __call__(self, batch: Sequence[Steps | None]) -> None:
        steps = batch[0]
        doing = f"after {_describe(steps)}" if steps else "alone"
        if steps is None:
            doing = "alone, with one thing varied at a time"
        elif len(steps) == 1:
            doing = f"after {_step(steps[0])}"
        if doing != self._last:
            _say(f"  trial {self._trials + 1}: {doing}")
        self._last, self._trials = doing, self._trials + len(batch)


def _step(step: str) -> str:
    return step if split_key(step)[1] else f"the import of {step}"


def _describe(steps: Sequence[str]) -> str:
    tests = sum(bool(split_key(step)[1]) for step in steps)
    imports = f" and the import of {plural(len(steps) - tests, 'file')}" * (tests < len(steps))
    return plural(tests, "test") + imports


def _failed(tally: Tally) -> str:
    return f"{tally.failures} of {plural(tally.trials, 'trial')}"


def _lines(found: Diagnosis) -> Iterator[str]:
    alone = f"It failed {_failed(found.alone)} alone"
    after_all = f"{alone}, and {_failed(found.after_all)} after all that came before it."
    if found.after_all is found.alone or not found.after_all.trials:
        after_all = f"{alone}."
    if found.after_polluters:
        yield f"polluted: {found.test} fails after"
        for step in found.polluters:
            yield f"  {step}" if split_key(step)[1] else f"  {step} is imported"
        yield f"{alone}, and {_failed(found.after_polluters)} after that."
        if found.changed:
            yield "Left changed:"
            yield from listing(
                f"{name}: {old} -> {new}" for name, (old, new) in found.changed.items()
            )
    elif found.verdict == "fails-alone":
        yield f"fails-alone: {found.test} needs no other test to fail. {alone}."
    elif found.verdict == "flaky-alone" and not found.alone.failures:
        yield f"flaky-alone: {found.test} fails by itself, but only in rare conditions."
    elif found.verdict == "flaky-alone":
        low, high = wilson_interval(found.alone.failures, found.alone.trials)
        yield f"flaky-alone: {found.test} fails at random, whatever runs before it."
        yield f"{alone}: a rate of {found.alone.rate:.0%}, probably {low:.0%} to {high:.0%}."
    elif found.verdict == "not-reproduced":
        yield f"not-reproduced: nothing here explains the failure of {found.test}."
        yield after_all
        yield (
            "What differs from the recorded run:"
            if found.differences
            else "No difference is known."
        )
        yield from listing(found.differences)
    else:
        yield f"unfinished: the search stopped after {plural(found.trials, 'trial')}. {after_all}"
        if found.suspects:
            yield f"The cause seems to be among these {_describe(found.suspects)}:"
            yield from listing(found.suspects)
        yield "To give it more time, raise --time-budget."
    if found.cause:
        yield f"Cause: {found.cause}"
        yield from listing(found.evidence, limit=20)
    if found.leftovers:
        yield "It passes alone once these files are as before the run. Undo them to check a fix:"
        yield from listing(found.leftovers)
    if found.command:
        if found.hash_seed is not None:
            yield f"The trials had PYTHONHASHSEED={found.hash_seed}, which orders their sets."
        if any(name.startswith(FILE) for name in found.changed):
            yield "The command below changes those files in your checkout. Restore them afterwards."
        yield "Reproduce it with:"
        yield f"  {found.command}"
