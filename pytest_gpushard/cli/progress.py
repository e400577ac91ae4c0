"""Show how far a long step has come on a terminal, and nothing in a log."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

import click

T = TypeVar("T")

_WIPE_LINE = "\r\x1b[K"


def counting(things: Collection[T], label: str) -> Iterator[T]:
    """Yields ``things``."""
    with working(label):
        for done, thing in enumerate(things):
            _show(f"{label} ({done:,} of {len(things):,})")
            yield thing


@contextmanager
def working(label: str) -> Iterator[None]:
    """For a step that cannot be counted."""
    _show(label)
    try:
        yield
    finally:
        wipe()


def wipe() -> None:
    """Clear the line, so that a message can take its place."""
    _show("")


def _show(text: str) -> None:
    if sys.stderr.isatty():
        click.echo(f"{_WIPE_LINE}{text}{' ...' * bool(text)}", nl=False, err=True, color=True)
