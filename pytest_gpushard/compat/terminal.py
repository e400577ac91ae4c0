"""Our use of the private API of pytest's terminal writer."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import pytest


@contextmanager
def muted_terminal(config: pytest.Config) -> Iterator[None]:
    """Drop what pytest's terminal reporter writes during the block."""
    with pytest.MonkeyPatch.context() as patch:
        if config.pluginmanager.has_plugin("terminalreporter"):
            patch.setattr(config.get_terminal_writer(), "_file", io.StringIO())
        yield
